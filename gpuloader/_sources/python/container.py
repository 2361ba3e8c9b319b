"""The source for any object with `__len__` and `__getitem__`, such as a map-style dataset."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._sources.base import SeekableSource, Sizes
from gpuloader._sources.pieces import measure_leaf
from gpuloader._sources.python.rows import rows_to_table
from gpuloader._table import Array, Field, Leaf, Path, leaves_in
from gpuloader._table.device_table import with_columns

_SAMPLE_ROWS = 64
_MAX_PYTHON_ROWS = 4096  # how many rows are held as Python objects at once


class ContainerSource(SeekableSource):
    """A source that fetches rows from a container by their index.

    Types and sizes come from a sample. A later row that does not fit those types is an error.

    Args:
        object_columns: The columns that may hold any Python values.
        cast_columns: The columns whose type the user has given.
    """

    def __init__(
        self, container: Any, object_columns: Collection[str], cast_columns: Collection[str]
    ) -> None:
        self._container = container
        self._object_columns = object_columns
        self._cast_columns = cast_columns
        num_rows = len(container)
        super().__init__(num_rows, _MAX_PYTHON_ROWS)
        step = num_rows // _SAMPLE_ROWS + 1
        self._sample_table = self._fetch_rows(range(0, num_rows, step))
        self.schema = self._sample_table.schema
        self._sample_leaves = {leaf.path: leaf for leaf in leaves_in(self.schema)}

    def describe(self, partition: int | None = None) -> str:
        return f"the {type(self._container).__name__}"

    def take(self, rows: Array, columns: list[str]) -> pa.Table:
        table = self._fetch_rows(rows.tolist())
        self._require_sampled_types(table)
        absent = (name for name in self.schema.names if name not in table.schema.names)
        return with_columns(table, {name: pa.nulls(table.num_rows) for name in absent})

    def sizes(self, path: Path, field: Field) -> Sizes:
        sample = self._sample_table
        values, text_bytes = measure_leaf(sample[path[0]], path)
        values_per_row = values / sample.num_rows
        text_bytes_per_row = text_bytes / sample.num_rows
        return Sizes(
            [rows * values_per_row for rows in self.partition_rows],
            [rows * text_bytes_per_row for rows in self.partition_rows],
        )

    def _fetch_rows(self, indices: Iterable[int]) -> pa.Table:
        if hasattr(self._container, "__getitems__"):
            rows = self._container.__getitems__(list(indices))
        else:
            rows = [self._container[index] for index in indices]
        return rows_to_table(rows, self._object_columns)

    def _require_sampled_types(self, table: pa.Table) -> None:
        """Raise an error if the table has a leaf that the sample lacks, or has in another type."""
        for leaf in leaves_in(table.schema):
            if leaf.is_untyped:
                continue
            sampled = self._sample_leaves.get(leaf.path)
            if sampled is None:
                raise DataError(f"a row has {leaf.name!r}, which others lack; give it to all")
            if leaf.name in self._cast_columns:
                continue
            if sampled.is_untyped or not _is_safe_cast(table[leaf.path[0]], leaf, sampled):
                raise DataError(
                    f"column {leaf.name!r} is {sampled.type} in some rows and {leaf.type} in "
                    "others; give its type in dtypes="
                )


def _is_safe_cast(column: pa.ChunkedArray, leaf: Leaf, target: Leaf) -> bool:
    """Return whether reading `leaf` as `target` is sure to keep each value, or to refuse it."""
    item = leaf.item()
    target_item = target.item()
    if item.kind != target_item.kind:
        return False
    if target_item.dtype.kind != "f" or item.dtype == target_item.dtype:
        return True

    # What is left is a cast to a float, which may round without an error.
    if item.dtype.kind == "f":
        return item.dtype.itemsize < target_item.dtype.itemsize
    is_nested = bool(leaf.levels) or len(leaf.path) > 1
    if is_nested:
        return False
    try:
        column.cast(target.type)
    except pa.ArrowInvalid:
        return False
    return True
