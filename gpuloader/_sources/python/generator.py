"""Turns the rows or tables that a generator yields into tables of about a partition's size."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from gpuloader._sources.python.rows import row_as_mapping, rows_to_table
from gpuloader._sources.python.spool import PARTITION_BYTES
from gpuloader._table import TensorTable
from gpuloader._table.dataframes import named_columns, to_table

# How many rows are held as Python objects at once. Their size is unknown at first, so the limit
# starts small and grows.
_FIRST_ROW_LIMIT = 16
_MAX_ROW_LIMIT = 1 << 14
_MAX_GROWTH = 8


def items_to_tables(items: Iterable[Any], object_columns: Collection[str]) -> Iterator[pa.Table]:
    """Yield the items, each a row or a table, as tables of at most about a partition's size.

    `object_columns` names the columns that may hold any Python values.
    """
    rows = []
    row_limit = _FIRST_ROW_LIMIT
    for item in items:
        is_mapping_row = isinstance(item, Mapping) and not isinstance(item, TensorTable)
        columns = None if is_mapping_row else named_columns(item)
        if columns is None:
            # A generator may yield one dict or array again and again, with other contents.
            row = item if is_mapping_row else row_as_mapping(item)
            rows.append({key: _copy_value(value) for key, value in row.items()})
            if len(rows) < row_limit:
                continue

        # The rows have reached their limit, or must go before the table that has come.
        if rows:
            table = rows_to_table(rows, object_columns)
            yield table
            rows_that_fit = _rows_per_partition(len(rows), table.nbytes)
            row_limit = min(rows_that_fit, _MAX_GROWTH * row_limit, _MAX_ROW_LIMIT)
            rows = []
        if columns is not None:
            table = to_table(columns, object_columns)
            if not isinstance(table, pa.Table):
                raise TypeError("it yields data on a GPU; move that to the host")
            step = _rows_per_partition(table.num_rows, table.nbytes)
            for start in range(0, max(table.num_rows, 1), step):
                yield table.slice(start, step)
    if rows:
        yield rows_to_table(rows, object_columns)


def _rows_per_partition(num_rows: int, num_bytes: int) -> int:
    """Return how many rows fill a partition, if `num_rows` of them take `num_bytes`."""
    return PARTITION_BYTES * num_rows // max(num_bytes, 1) + 1


def _copy_value(value: Any) -> Any:
    """Copy one value of a row.

    It descends into plain dicts and tuples, and into lists that begin with a list, a dict or an
    array. Anything else gets a shallow copy, so a list of numbers costs no Python call for each.
    """
    if type(value) is dict:
        return {key: _copy_value(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(map(_copy_value, value))
    if type(value) is list and value:
        is_nested = type(value[0]) in (list, dict) or getattr(value[0], "ndim", 0) > 0
        if is_nested:
            return list(map(_copy_value, value))
    if isinstance(value, str | int | float | None):
        return value
    if hasattr(value, "data_ptr"):  # a torch tensor, whose shallow copy would share its memory
        return value.clone()
    return copy.copy(value)
