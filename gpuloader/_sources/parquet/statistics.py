"""The statistics in a Parquet footer, less those that are impossible or known to be unreliable.

Arrow's own pruning believes nearly all of them, and aborts the process on some.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader._kernels.parquet.footer import CHUNK_FIELDS
from gpuloader._sources.parquet.thrift import FooterWalker, read_flat_struct
from gpuloader._table import Leaf, Path
from gpuloader._table.leaves import item_of, leaves_in

# The fields of `Statistics`, and the values of `Type` in order, as `parquet.thrift` has them.
_LEGACY_MAX, _LEGACY_MIN, _NULL_COUNT, _MAX, _MIN = 1, 2, 3, 5, 6
_PHYSICAL_TYPES = (
    "BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE", "BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY",
)  # fmt: skip

# How a bound is stored, by its physical type and the NumPy kind of its values.
_NUMBER_FORMATS = {
    ("BOOLEAN", "b"): "<?",
    ("INT32", "i"): "<i",
    ("INT32", "u"): "<I",
    ("INT64", "i"): "<q",
    ("INT64", "u"): "<Q",
    ("FLOAT", "f"): "<f",
    ("DOUBLE", "f"): "<d",
}

_ALL_COLUMNS = {"bool", "signed", "unsigned", "float", "text"}
_NEVER = (1 << 30,)
# For each writer, the version that mended its statistics, and the columns that were wrong before.
# A writer that gives no version counts as older than any.
_KNOWN_FAULTS: dict[str, tuple[tuple[int, ...], set[str]]] = {
    # These compared everything as signed, and let a NaN spoil the bounds.
    "parquet-mr": ((1, 10), {"unsigned", "float", "text"}),
    "parquet-cpp": ((1, 4), {"unsigned", "float", "text"}),
    # Old parquet-mr sometimes left its name out, while it still overwrote the bounds of text.
    "": (_NEVER, {"text"}),
    "parquet-rs": ((6,), _ALL_COLUMNS),  # misordered text, and counted no nulls among only nulls
    "arrow2": (_NEVER, _ALL_COLUMNS),  # early Polars, which wrote maximums that were too small
    "polars": ((1,), {"unsigned", "categorical"}),
    "fastparquet-python": (_NEVER, {"dictionary page"}),  # goes by the order of the categories
}
# Before this version, Arrow took a categorical column's statistics from its first chunk alone.
_ARROW_WRITERS, _ARROW_MENDED_CATEGORIES = ("parquet-cpp", "parquet-cpp-arrow"), (12,)


class Statistics(NamedTuple):
    """What is known of one column in one row group. The defaults say nothing.

    `bounds` enclose the values that are neither null nor NaN, and say nothing of a zero's sign.
    """

    may_have_nulls: bool = True
    may_have_values: bool = True
    bounds: tuple[pa.Scalar, pa.Scalar] | None = None


def trusted_statistics(
    tail: bytes, schema: pa.Schema, is_wanted: Callable[[Path], bool]
) -> Iterator[tuple[Leaf, list[Statistics]]]:
    """For each wanted leaf that is in no list, its statistics by row group.

    `tail` is a sound footer. `schema` has its leaves in order, under any names, and perhaps more.
    """
    leaves = {
        index: leaf
        for index, leaf in enumerate(leaves_in(schema))
        if not leaf.levels and leaf.separable and is_wanted(leaf.path)
    }
    if not leaves:
        return
    reader = pq.ParquetReader()
    reader.open(pa.BufferReader(tail), pre_buffer=False)
    metadata, stored_schema = reader.metadata, reader.schema_arrow
    footer = FooterWalker((metadata.num_row_groups, metadata.num_columns)).walk(tail)
    faults = _faults_of(footer.created_by)
    stored_leaves = [(field, leaf) for field in stored_schema for leaf in leaves_in([field])]
    for index, leaf in leaves.items():
        if index >= footer.chunks.shape[2]:
            return
        field, stored_leaf = stored_leaves[index]
        if stored_leaf.type != leaf.type or not faults.isdisjoint(_traits(field, leaf)):
            continue
        column = _ColumnStatistics(
            leaf.type, pq.ParquetSchema(metadata).column(index), footer.has_orders
        )
        numbers = footer.chunks[:, :, index].T.tolist()
        chunks = [dict(zip(CHUNK_FIELDS, row, strict=True)) for row in numbers]
        if not ("dictionary page" in faults and any(c["dictionary_page_offset"] for c in chunks)):
            yield leaf, [column.statistics(tail, chunk) for chunk in chunks]


def _faults_of(created_by: str) -> set[str]:
    """The traits of the columns whose statistics this writer is known to get wrong."""
    name = created_by.lower().partition(" ")[0]
    number = re.search(r" version v?(\d{1,9}(\.\d{1,9})*)", created_by)
    version = tuple(map(int, number[1].split("."))) if number else ()
    mended, traits = _KNOWN_FAULTS.get(name, ((), set()))
    faults = set(traits) if version < mended else set()
    if name in _ARROW_WRITERS and version < _ARROW_MENDED_CATEGORIES:
        faults.add("categorical")
    return faults


def _traits(field: pa.Field, leaf: Leaf) -> set[str]:
    """The words by which `_KNOWN_FAULTS` knows this leaf of `field`."""
    item = item_of(leaf.type)
    kinds = {"b": "bool", "i": "signed", "u": "unsigned", "f": "float"}
    traits = {kinds.get(item.dtype.kind if item else "", "text")}
    if _has_dictionary(field.type):
        traits.add("categorical")
    return traits


def _has_dictionary(kind: pa.DataType) -> bool:
    children = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_dictionary(kind) or any(map(_has_dictionary, children))


class _ColumnStatistics:
    """Reads the statistics of one column's chunks."""

    def __init__(self, arrow_type: pa.DataType, stored: pq.ColumnSchema, has_order: bool) -> None:
        self._type, self._has_order = arrow_type, has_order
        self._physical_type = _PHYSICAL_TYPES.index(stored.physical_type)
        self._is_required = stored.max_definition_level == 0
        # Too many writers have misordered decimals for their bounds to be used.
        item = None if pa.types.is_decimal(arrow_type) else item_of(arrow_type)
        self._is_text = bool(item and item.dtype.hasobject)
        self._number_format = item and _NUMBER_FORMATS.get((stored.physical_type, item.dtype.kind))
        if stored.physical_type == "INT32" and arrow_type == pa.date64():
            self._number_format = None  # stored in days, but read in milliseconds

    def statistics(self, tail: bytes, chunk: dict[str, int]) -> Statistics:
        """If anything is impossible, nothing is believed."""
        if not chunk["statistics_start"] or chunk["type"] != self._physical_type:
            return Statistics()
        try:
            fields = read_flat_struct(tail, chunk["statistics_start"])
            nulls = self._null_count(fields, chunk)
            bounds = self._bounds(fields)
        except (ValueError, OverflowError, struct.error):
            return Statistics()
        return Statistics(nulls != 0, nulls != chunk["num_values"], bounds)

    def _null_count(self, fields: dict[int, Any], chunk: dict[str, int]) -> int | None:
        count = fields.get(_NULL_COUNT, 0 if self._is_required else None)
        if count is None:
            return None
        if self._is_required:
            least = most = 0
        else:
            # Bounds show that there is a value, and the counts by level may show nulls.
            has_bounds = _MAX in fields or _LEGACY_MAX in fields
            least, most = max(chunk["null_items"], 0), chunk["num_values"] - has_bounds
        if not isinstance(count, int) or not least <= count <= most:
            raise ValueError("the count of nulls is impossible")
        return count

    def _bounds(self, fields: dict[int, Any]) -> tuple[pa.Scalar, pa.Scalar] | None:
        if not (self._is_text or self._number_format):
            return None
        current = self._decoded(fields.get(_MIN), fields.get(_MAX))
        legacy = self._decoded(fields.get(_LEGACY_MIN), fields.get(_LEGACY_MAX))
        if current and legacy and current != legacy:
            raise ValueError("the two copies of the bounds differ")
        # The legacy fields are in signed order. The others are in the order that the footer names.
        is_signed = not (self._is_text or pa.types.is_unsigned_integer(self._type))
        if current and self._has_order:
            low, high = current
        elif legacy and (is_signed or legacy[0] == legacy[1]):
            low, high = legacy
        else:
            return None
        if not low <= high:
            raise ValueError("the bounds are the wrong way round, or NaN")
        return pa.scalar(low, self._type), pa.scalar(high, self._type)

    def _decoded(self, low: Any, high: Any) -> tuple[Any, Any] | None:
        if not (isinstance(low, bytes) and isinstance(high, bytes)):
            return None
        if not self._number_format:
            return low, high
        return struct.unpack(self._number_format, low) + struct.unpack(self._number_format, high)
