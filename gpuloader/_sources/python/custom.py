"""The wrapper around a user's own `Source`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from gpuloader._base.arguments import whole_number
from gpuloader._sources.base import BaseSource
from gpuloader._sources.interface import Source
from gpuloader._table.checking import validate_arrow_offsets


class CustomSource(BaseSource):
    """Adapts a user's `Source` to the internal interface, and checks the tables that it returns.

    It uses only the public members, so no other name in the user's class has any effect.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        name = type(source).__name__
        if not isinstance(getattr(source, "schema", None), pa.Schema):
            raise TypeError(f"{name} needs a `schema` that is a pyarrow.Schema")
        partition_rows: Any = getattr(source, "partition_rows", None)
        if not hasattr(partition_rows, "__len__"):
            raise TypeError(f"{name} needs `partition_rows`, a list of each partition's rows")
        self.schema = source.schema
        self.partition_rows = [
            whole_number(f"{name}.partition_rows", rows, 0) for rows in partition_rows
        ]

    def read(self, partition: int, columns: list[str]) -> pa.Table:
        return _validate_table(self._source.read(partition, columns), columns)

    def stream(self, partition: int, columns: list[str], rows: int) -> Iterator[pa.Table]:
        tables = self._source.stream(partition, columns, rows)
        # Unlike a generator, `map` keeps no table alive after it has given it.
        return map(partial(_validate_table, columns=columns), tables)

    def count_values(self, column: str) -> Sequence[int]:
        return self._source.count_values(column)

    def describe(self, partition: int | None = None) -> str:
        return self._source.describe(partition)


def _validate_table(table: object, columns: list[str]) -> pa.Table:
    """Return `table`, or raise an error if it is no Arrow table or `columns` have bad offsets."""
    if not isinstance(table, pa.Table):
        raise TypeError(f"it gave a {type(table).__name__}; return a pyarrow.Table")
    wanted = set(columns)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name in wanted:
            validate_arrow_offsets(name, column)
    return table
