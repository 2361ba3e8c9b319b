"""cuDF's columns as CuPy arrays, with no copy and no trip through the host.

It goes through pylibcudf, since cuDF's own `values` turns integers with nulls into floats.
"""

from __future__ import annotations

from typing import Any

import cupy
import numpy as np
import pyarrow as pa
import pylibcudf as plc

from gpuloader._table.device_table import DeviceColumn
from gpuloader._table.leaves import NUMBER_DTYPES
from gpuloader._table.ragged import Array
from gpuloader._table.schema import Field


def served_field(name: str, arrow_type: pa.DataType) -> Field | None:
    """The field of a column of numbers or of lists of them; None for what Arrow must convert."""
    is_list = pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type)
    dtype = NUMBER_DTYPES.get((arrow_type.value_type if is_list else arrow_type).id)
    return None if dtype is None or dtype == np.float16 else Field(name, dtype, depth=int(is_list))


def column_from_cudf(column: Any, field: Field) -> DeviceColumn:
    """View a `plc.Column`, which must be ready on the current stream."""
    if not field.is_list:
        return DeviceColumn(_numbers(column, field.dtype), _nulls(column))
    if not column.size():  # may have no children at all
        return DeviceColumn(cupy.empty(0, field.dtype), None, cupy.zeros(1, np.int32))
    # A sliced list column keeps all of its parent's offsets and items.
    lists, first = column.list_view(), column.offset()
    offsets = _numbers(lists.offsets(), np.dtype(np.int32))[first : first + column.size() + 1]
    # cuDF's own null lists are empty, which is just what a batch makes of them.
    if (nulls := _nulls(column)) is not None:
        spanned = cupy.where(nulls, offsets[1:] - offsets[:-1], np.int32(0))
        if spanned.any():
            raise ValueError("it has null lists that hold items")
    items = lists.child()
    return DeviceColumn(_numbers(items, field.dtype), _nulls(items), offsets, nulls)


def _numbers(column: Any, dtype: np.dtype[Any]) -> Array:
    if not column.size():
        return cupy.empty(0, dtype)
    found = column.type().id()
    if found != getattr(plc.TypeId, "BOOL8" if dtype.kind == "b" else dtype.name.upper()):
        raise TypeError(f"cuDF has {found!r} where {dtype} was expected")
    # The buffer is plain bytes, which know nothing of the column's type or slice.
    data = column.data()
    memory = cupy.cuda.UnownedMemory(data.ptr, data.size, column)
    start = cupy.cuda.MemoryPointer(memory, column.offset() * dtype.itemsize)
    return cupy.ndarray((column.size(),), dtype, start)


def _nulls(column: Any) -> Array | None:
    if not column.null_count():
        return None
    marks = plc.unary.is_null(column, stream=cupy.cuda.get_current_stream())
    return _numbers(marks, np.dtype(bool))
