"""Anything with `__len__` and `__getitem__`."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._sources.base import SeekableSource, Sizes
from gpuloader._sources.pieces import measure
from gpuloader._sources.python.rows import table_of
from gpuloader._table import Array, Field, Path, leaves_in
from gpuloader._table.device_table import with_columns

_SAMPLE_ROWS = 64
_MOST_ROWS = 4096  # as Python objects at once


class ContainerSource(SeekableSource):
    """Types and sizes come from a sample. A later row that does not fit them is an error."""

    def __init__(self, container: Any, objects: Collection[str], cast: Collection[str]) -> None:
        self._container, self._objects, self._cast = container, objects, cast
        super().__init__(rows := len(container), _MOST_ROWS)
        self._sampled = self._table(range(0, rows, rows // _SAMPLE_ROWS + 1))
        self.schema = self._sampled.schema
        self._leaves = {leaf.path: leaf for leaf in leaves_in(self.schema)}

    def describe(self, partition: int | None = None) -> str:
        return f"the {type(self._container).__name__}"

    def take(self, rows: Array, columns: list[str]) -> pa.Table:
        return self._conforming(self._table(rows.tolist()))

    def sizes(self, path: Path, field: Field) -> Sizes:
        each = (size / self._sampled.num_rows for size in measure(self._sampled[path[0]], path))
        return Sizes(*([rows * size for rows in self.partition_rows] for size in each))

    def _table(self, rows: Iterable[int]) -> pa.Table:
        if hasattr(self._container, "__getitems__"):
            return table_of(self._container.__getitems__(list(rows)), self._objects)
        return table_of([self._container[row] for row in rows], self._objects)

    def _conforming(self, table: pa.Table) -> pa.Table:
        for leaf in leaves_in(table.schema):
            known = self._leaves.get(leaf.path)
            if leaf.is_untyped or (known and leaf.name in self._cast):
                continue
            if known is None:
                raise DataError(f"a row has {leaf.name!r}, which others lack; give it to all")
            if known.is_untyped or not _may_become(table[leaf.path[0]], leaf, known):
                raise DataError(
                    f"column {leaf.name!r} is {known.type} in some rows and {leaf.type} in "
                    "others; give its type in dtypes="
                )
        absent = (name for name in self.schema.names if name not in table.schema.names)
        return with_columns(table, {name: pa.nulls(table.num_rows) for name in absent})


def _may_become(column: pa.ChunkedArray, found: Any, known: Any) -> bool:
    """Whether the casts that reading makes are sure to keep each value, or to refuse it."""
    old, new = found.item(), known.item()
    if old.kind != new.kind or new.dtype.kind != "f" or old.dtype == new.dtype:
        return old.kind == new.kind
    if old.dtype.kind == "f" or found.levels or len(found.path) > 1:
        return old.dtype.kind == "f" and old.dtype.itemsize < new.dtype.itemsize
    try:
        return column.cast(known.type) is not None
    except pa.ArrowInvalid:
        return False
