"""The row-major table that a cache stores, and that a shuffle can gather from as it is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from gpuloader._table.ragged import Array, Column
from gpuloader._table.tensor_table import TensorTable

# Arrays of shape `[rows, columns]`, each keyed by the names of its columns.
Records: TypeAlias = Mapping[tuple[str, ...], Array]


class RowMajorTable(TensorTable):
    """A table whose scalar columns are stored row by row.

    It differs from a plain table in two ways. Some scalar columns are strided views of `records`.
    And the offsets of a flat list of numbers may span just a part of its values. `rows.to_plain`
    undoes both, so no user sees one.
    """

    __slots__ = ("records",)

    def __init__(self, columns: Mapping[str, Column], records: Records, num_rows: int) -> None:
        """`columns` gives the order. Its entries for the columns in `records` are ignored."""
        self._columns = dict(columns)
        self._num_rows = num_rows
        self.records = records
        for names, array in records.items():
            self._columns.update(zip(names, array.T, strict=True))


def records_of(table: TensorTable) -> Records:
    """Return the records of a row-major table. Any other table has none."""
    return table.records if isinstance(table, RowMajorTable) else {}


def table_like(
    table: TensorTable, columns: dict[str, Column], records: Records, rows: int
) -> TensorTable:
    """Build a table that is row-major if `table` is, and plain otherwise."""
    if isinstance(table, RowMajorTable):
        return RowMajorTable(columns, records, rows)
    return TensorTable._unchecked(columns, rows)
