"""Finding the columns that have nulls which their type cannot hold, and no `fill_null`."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpuloader._base.errors import DataError
from gpuloader._sources import BaseSource
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._table import Field
from gpuloader._table.arrow import column_from_arrow
from gpuloader._table.casting import UnfilledError


class UnfilledColumn(NamedTuple):
    """A column that needs a fill, and one partition in which it has a null."""

    column: SelectedColumn
    partition: int


def unfilled_in_metadata(
    source: BaseSource, selected: list[SelectedColumn]
) -> list[UnfilledColumn]:
    """Return the columns that the source's metadata shows to need a fill."""

    def has_rows(partition: int) -> bool:
        return source.partition_rows[partition] > 0

    unfilled = []
    for column in filter(_refuses_nulls, selected):
        for partition in source.partitions_with_nulls(column.path, column.field, has_rows):
            unfilled.append(UnfilledColumn(column, partition))
            break
    return unfilled


def unfilled_in_tables(tables: list[Any], selected: list[SelectedColumn]) -> list[Field]:
    """Return the columns that need a fill in any of these tables of the source."""
    return [
        column.field for column in selected if any(_needs_fill(column, table) for table in tables)
    ]


def _refuses_nulls(column: SelectedColumn) -> bool:
    is_bool_or_integer = column.field.dtype.kind in "biu"
    has_values = 0 not in column.field.shape
    return column.fill is None and is_bool_or_integer and has_values


def _needs_fill(column: SelectedColumn, table: Any) -> bool:
    try:
        column_from_arrow(table[column.path[0]], column.path, column.field, column.fill)
    except DataError as error:
        return isinstance(error, UnfilledError)
    return False
