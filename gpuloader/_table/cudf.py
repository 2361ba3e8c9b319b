"""Views cuDF's columns as CuPy arrays, with no copy and no trip through the host.

It goes through pylibcudf, since cuDF's own `values` turns integers with nulls into floats.
"""

from __future__ import annotations

from typing import Any

import cupy
import numpy as np
import pylibcudf as plc

from gpuloader._table.device_table import DeviceColumn
from gpuloader._table.ragged import Array
from gpuloader._table.schema import Field


def column_from_cudf(column: Any, field: Field, is_exact: bool = False) -> DeviceColumn:
    """View a `plc.Column`, which must be ready on the current stream.

    Pass `is_exact` for a column that a reader has just made. `DeviceColumn` says what it means.
    """
    if not field.is_list:
        return DeviceColumn(
            _view_numbers(column, field.dtype), _null_mask(column), is_exact=is_exact
        )
    if not column.size():  # may have no children at all
        return DeviceColumn(cupy.empty(0, field.dtype), None, cupy.zeros(1, np.int32))
    # A sliced list column keeps all of its parent's offsets and items.
    lists = column.list_view()
    first_row = column.offset()
    all_offsets = _view_numbers(lists.offsets(), np.dtype(np.int32))
    offsets = all_offsets[first_row : first_row + column.size() + 1]
    items = lists.child()
    values = _view_numbers(items, field.dtype)
    return DeviceColumn(values, _null_mask(items), offsets, _null_mask(column), is_exact)


def require_empty_null_lists(column: DeviceColumn) -> None:
    """Raise a `ValueError` if a null list spans items, since a batch shows it as empty.

    cuDF's readers never make such lists, but a user's frame may have them.
    """
    if column.offsets is not None and column.null_lists is not None:
        lengths = column.offsets[1:] - column.offsets[:-1]
        if cupy.where(column.null_lists, lengths, np.int32(0)).any():
            raise ValueError("it has null lists that hold items")


def _view_numbers(column: Any, dtype: np.dtype[Any]) -> Array:
    """View the data buffer of a column of numbers. The view keeps the column alive."""
    if not column.size():
        return cupy.empty(0, dtype)
    found = column.type().id()
    type_name = "BOOL8" if dtype.kind == "b" else dtype.name.upper()
    if found != getattr(plc.TypeId, type_name):
        raise TypeError(f"cuDF has {found!r} where {dtype} was expected")
    # The buffer is plain bytes, which know nothing of the column's type or slice.
    data = column.data()
    memory = cupy.cuda.UnownedMemory(data.ptr, data.size, column)
    start = cupy.cuda.MemoryPointer(memory, column.offset() * dtype.itemsize)
    return cupy.ndarray((column.size(),), dtype, start)


def _null_mask(column: Any) -> Array | None:
    """Return an array that is True at the nulls, or None if there are none."""
    if not column.null_count():
        return None
    is_null = plc.unary.is_null(column, stream=cupy.cuda.get_current_stream())
    return _view_numbers(is_null, np.dtype(bool))
