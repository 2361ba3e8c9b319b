"""A table in the form that a cache keeps, which a shuffle can gather from as it is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from gpuloader._table.ragged import Array, Column
from gpuloader._table.tensor_table import TensorTable

Records: TypeAlias = Mapping[tuple[str, ...], Array]


class RowMajorTable(TensorTable):
    """It never reaches a user: `rows.plain` undoes both ways in which it is odd.

    Some scalar columns are strided views of `records`, which are `[rows, columns]` arrays by their
    columns' names. And the offsets of a flat list of numbers may span just a part of its values.
    """

    __slots__ = ("records",)

    def __init__(self, columns: Mapping[str, Column], records: Records, num_rows: int) -> None:
        """`columns` gives the order; its entries for the `records` are ignored."""
        self._columns, self.records, self._num_rows = dict(columns), records, num_rows
        for names, array in records.items():
            self._columns.update(zip(names, array.T, strict=True))


def records_of(table: TensorTable) -> Records:
    return table.records if isinstance(table, RowMajorTable) else {}


def like(
    table: TensorTable, columns: dict[str, Column], records: Records, rows: int
) -> TensorTable:
    """A table that is `RowMajorTable` if `table` is."""
    if isinstance(table, RowMajorTable):
        return RowMajorTable(columns, records, rows)
    return TensorTable._unchecked(columns, rows)
