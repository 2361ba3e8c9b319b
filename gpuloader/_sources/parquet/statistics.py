"""The statistics in a Parquet footer, except those that are impossible or known to be unreliable.

Arrow's own pruning believes nearly all statistics, and aborts the process on some.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader._sources.parquet.footers import parse_with_arrow
from gpuloader._sources.parquet.thrift import FlatStruct, FooterWalker, read_flat_struct
from gpuloader._table import Leaf, Path
from gpuloader._table.leaves import item_of, leaves_in

# The field ids of `Statistics`, and the values of `Type` in order, as `parquet.thrift` has them.
_LEGACY_MAX = 1
_LEGACY_MIN = 2
_NULL_COUNT = 3
_MAX = 5
_MIN = 6
_PHYSICAL_TYPES = (
    "BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE", "BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY",
)  # fmt: skip

# The `struct` format of a bound, by its physical type and the NumPy kind of its values.
_NUMBER_FORMATS = {
    ("BOOLEAN", "b"): "<?",
    ("INT32", "i"): "<i",
    ("INT32", "u"): "<I",
    ("INT64", "i"): "<q",
    ("INT64", "u"): "<Q",
    ("FLOAT", "f"): "<f",
    ("DOUBLE", "f"): "<d",
}


class _WriterBug(NamedTuple):
    """Before the version `fixed_in`, a writer got statistics wrong in columns with these traits."""

    fixed_in: tuple[int, ...]
    traits: set[str]


# A column has one of these traits, by the NumPy kind of its values, or else "text". It may also be
# "categorical" or have a "dictionary page".
_TRAITS_BY_KIND = {"b": "bool", "i": "signed", "u": "unsigned", "f": "float"}
_ALL_COLUMNS = {*_TRAITS_BY_KIND.values(), "text"}
_NEVER = (1 << 30,)
# By the writer's name. A writer that gives no version counts as older than any.
_WRITER_BUGS = {
    # These compared everything as signed, and let a NaN spoil the bounds.
    "parquet-mr": _WriterBug((1, 10), {"unsigned", "float", "text"}),
    "parquet-cpp": _WriterBug((1, 4), {"unsigned", "float", "text"}),
    # Old parquet-mr sometimes left its name out, while it still overwrote the bounds of text.
    "": _WriterBug(_NEVER, {"text"}),
    # It misordered text, and counted no nulls in a column of only nulls.
    "parquet-rs": _WriterBug((6,), _ALL_COLUMNS),
    # Early Polars, which wrote maximums that were too small.
    "arrow2": _WriterBug(_NEVER, _ALL_COLUMNS),
    "polars": _WriterBug((1,), {"unsigned", "categorical"}),
    # It orders values as their categories are ordered.
    "fastparquet-python": _WriterBug(_NEVER, {"dictionary page"}),
}
# Before this version, Arrow took a categorical column's statistics from its first chunk alone.
_ARROW_CATEGORICALS_FIXED_IN = (12,)
_ARROW_WRITERS = ("parquet-cpp", "parquet-cpp-arrow")


class Statistics(NamedTuple):
    """What is known of one column in one row group. The defaults mean that nothing is.

    `bounds` enclose the values that are neither null nor NaN, and say nothing of a zero's sign.
    """

    may_have_nulls: bool = True
    may_have_values: bool = True
    bounds: tuple[pa.Scalar, pa.Scalar] | None = None


def trusted_statistics(
    tail: bytes, schema: pa.Schema, is_wanted: Callable[[Path], bool]
) -> Iterator[tuple[Leaf, list[Statistics]]]:
    """Yield each wanted leaf outside any list, with its statistics by row group, if trustworthy.

    `tail` must be a valid footer. `schema` has that footer's leaves in order, under any names, and
    may have more after them.
    """
    leaves = {
        index: leaf
        for index, leaf in enumerate(leaves_in(schema))
        if not leaf.levels and leaf.separable and is_wanted(leaf.path)
    }
    if not leaves:
        return
    reader = parse_with_arrow(tail)
    metadata = reader.metadata
    stored_leaves = [(field, leaf) for field in reader.schema_arrow for leaf in leaves_in([field])]
    footer = FooterWalker(metadata.num_row_groups, metadata.num_columns).walk(tail)
    unreliable = _unreliable_traits(footer.created_by)
    for index, leaf in leaves.items():
        if index >= footer.num_columns:  # this leaf and the rest are not in the file
            return
        field, stored_leaf = stored_leaves[index]
        if stored_leaf.type != leaf.type or unreliable & _traits_of(field, leaf):
            continue
        column = pq.ParquetSchema(metadata).column(index)
        parser = _StatisticsParser(leaf.type, column, footer.has_column_orders)
        chunks = footer.chunks_of_column(index)
        has_dictionary_page = (chunk["dictionary_page_offset"] for chunk in chunks)
        if "dictionary page" in unreliable and any(has_dictionary_page):
            continue
        yield leaf, [parser.parse(tail, chunk) for chunk in chunks]


def _unreliable_traits(created_by: str) -> set[str]:
    """Return the traits of the columns whose statistics this writer is known to get wrong."""
    name, _, _ = created_by.lower().partition(" ")
    match = re.search(r" version v?(\d{1,9}(\.\d{1,9})*)", created_by)
    version = tuple(map(int, match[1].split("."))) if match else ()
    traits: set[str] = set()
    bug = _WRITER_BUGS.get(name)
    if bug and version < bug.fixed_in:
        traits |= bug.traits
    if name in _ARROW_WRITERS and version < _ARROW_CATEGORICALS_FIXED_IN:
        traits.add("categorical")
    return traits


def _traits_of(field: pa.Field, leaf: Leaf) -> set[str]:
    """Return the traits, as `_WRITER_BUGS` names them, that a leaf of `field` has by its type."""
    item = item_of(leaf.type)
    kind = item.dtype.kind if item else ""
    traits = {_TRAITS_BY_KIND.get(kind, "text")}
    if _has_dictionary(field.type):
        traits.add("categorical")
    return traits


def _has_dictionary(arrow_type: pa.DataType) -> bool:
    children = (arrow_type.field(index).type for index in range(arrow_type.num_fields))
    return pa.types.is_dictionary(arrow_type) or any(map(_has_dictionary, children))


class _StatisticsParser:
    """Parses and checks the statistics of one column's chunks."""

    def __init__(
        self, arrow_type: pa.DataType, column: pq.ColumnSchema, has_column_order: bool
    ) -> None:
        self._type = arrow_type
        self._has_column_order = has_column_order
        self._physical_type = _PHYSICAL_TYPES.index(column.physical_type)
        self._is_required = column.max_definition_level == 0
        # Bounds are used only for text, and for numbers that have a format.
        self._is_text = False
        self._number_format: str | None = None
        # Too many writers have misordered decimals for their bounds to be used.
        item = None if pa.types.is_decimal(arrow_type) else item_of(arrow_type)
        if item:
            self._is_text = item.dtype.hasobject
            self._number_format = _NUMBER_FORMATS.get((column.physical_type, item.dtype.kind))
        if column.physical_type == "INT32" and arrow_type == pa.date64():
            self._number_format = None  # stored in days, but read in milliseconds

    def parse(self, tail: bytes, chunk: dict[str, int]) -> Statistics:
        """Return a chunk's statistics. If any of them is impossible, none is believed."""
        if not chunk["statistics_start"] or chunk["type"] != self._physical_type:
            return Statistics()
        try:
            fields = read_flat_struct(tail, chunk["statistics_start"])
            null_count = self._null_count(fields, chunk)
            bounds = self._bounds(fields)
        except (ValueError, OverflowError, struct.error):
            return Statistics()
        # A count of None is unknown, which leaves both possible.
        return Statistics(
            may_have_nulls=null_count != 0,
            may_have_values=null_count != chunk["num_values"],
            bounds=bounds,
        )

    def _null_count(self, fields: FlatStruct, chunk: dict[str, int]) -> int | None:
        count = fields.get(_NULL_COUNT)
        if count is None:
            return 0 if self._is_required else None
        if self._is_required:
            lowest = highest = 0
        else:
            lowest = max(chunk["null_items"], 0)  # from the histogram of definition levels
            highest = chunk["num_values"]
            if _MAX in fields or _LEGACY_MAX in fields:
                highest -= 1  # a maximum shows that there is a value
        if not isinstance(count, int) or not lowest <= count <= highest:
            raise ValueError("the count of nulls is impossible")
        return count

    def _bounds(self, fields: FlatStruct) -> tuple[pa.Scalar, pa.Scalar] | None:
        if not (self._is_text or self._number_format):
            return None
        current = self._decode_bounds(fields.get(_MIN), fields.get(_MAX))
        legacy = self._decode_bounds(fields.get(_LEGACY_MIN), fields.get(_LEGACY_MAX))
        if current and legacy and current != legacy:
            raise ValueError("the two copies of the bounds differ")
        # The current fields are in the order that the footer names. The legacy ones are in signed
        # order, so they hold only for a signed type, or if they are equal.
        if current and self._has_column_order:
            low, high = current
        elif legacy:
            low, high = legacy
            is_signed = not (self._is_text or pa.types.is_unsigned_integer(self._type))
            if not (is_signed or low == high):
                return None
        else:
            return None
        if not low <= high:
            raise ValueError("the bounds are the wrong way round, or NaN")
        return pa.scalar(low, self._type), pa.scalar(high, self._type)

    def _decode_bounds(
        self, low: int | bytes | None, high: int | bytes | None
    ) -> tuple[Any, Any] | None:
        """Return two bounds as numbers, or as bytes for text, or None unless both are there."""
        if not (isinstance(low, bytes) and isinstance(high, bytes)):
            return None
        if not self._number_format:
            return low, high
        (low_number,) = struct.unpack(self._number_format, low)
        (high_number,) = struct.unpack(self._number_format, high)
        return low_number, high_number
