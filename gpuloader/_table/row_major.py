"""The row-major table that a cache stores, and that a shuffle can gather from as it is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias, TypeVar, cast

from gpuloader._table.ragged import Array, Column
from gpuloader._table.tensor_table import TensorTable

# Arrays of shape `[rows, columns]`, each keyed by the names of its columns.
Records: TypeAlias = Mapping[tuple[str, ...], Array]


class RowMajorTable(Mapping[str, Any]):
    """A table on the host whose scalar columns are stored row by row.

    It is not a `TensorTable`, for two reasons. Some scalar columns are strided views of `records`.
    And the offsets of a flat list of numbers may span just a part of its values. `rows.to_plain`
    converts it to one.
    """

    __slots__ = ("_columns", "num_rows", "records")

    def __init__(self, columns: Mapping[str, Column], records: Records, num_rows: int) -> None:
        """`columns` gives the order. Its entries for the columns in `records` are ignored."""
        self._columns = dict(columns)
        self.num_rows = num_rows
        self.records = records
        for names, array in records.items():
            self._columns.update(zip(names, array.T, strict=True))

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self._columns.values())

    def __getitem__(self, name: str) -> Any:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


# What a reader gives: a cache's rows are row-major, and all others are plain.
AnyTable: TypeAlias = TensorTable | RowMajorTable
# For a function whose result has the form of its argument.
TableT = TypeVar("TableT", bound=AnyTable)


def records_of(table: AnyTable) -> Records:
    """Return the records of a row-major table. A plain table has none."""
    return table.records if isinstance(table, RowMajorTable) else {}


def table_like(table: TableT, columns: dict[str, Column], records: Records, rows: int) -> TableT:
    """Build a table that is row-major if `table` is, and plain otherwise."""
    if isinstance(table, RowMajorTable):
        return cast("TableT", RowMajorTable(columns, records, rows))
    return cast("TableT", TensorTable._unchecked(columns, rows))
