"""Arrow arrays to columns and back."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._table.casting import cast_and_fill, rescale
from gpuloader._table.device_table import DeviceColumn
from gpuloader._table.leaves import LISTS, NUMBER_DTYPES, Path, item_of, leaves_of
from gpuloader._table.nesting import (
    as_single_array,
    descend,
    fixed_lists,
    items_of_equal_lists,
    nulls_of,
    other_length,
    raw_numbers,
    split_lists,
)
from gpuloader._table.ragged import Array, Column, Ragged, nested
from gpuloader._table.schema import Field


class ColumnWithMasks(NamedTuple):
    """If asked for, `masks` says what was null: among the rows, then at each level inside."""

    column: Column
    masks: list[Column]


def column_from_arrow(
    data: pa.ChunkedArray | DeviceColumn,
    path: Path,
    field: Field,
    fill: Any = None,
    masked: bool = False,
    is_dense: bool = False,
) -> ColumnWithMasks:
    """The leaf of `data` at `path`, as `field` describes it.

    The result may share the memory of `data`, and be read-only. Text stays an Arrow array.
    It `is_dense` if `dense=` gave it its shape. A null list is then an error unless it has a fill.
    """
    if isinstance(data, DeviceColumn):
        if is_dense and data.offsets is not None:
            data = _equal_lists_on_device(data, field, fill)
        found = next(leaves_of(field.name, data.type)).field()
        if (found.shape, found.depth) != (field.shape, field.depth) or field.is_text:
            raise _mismatch(data.type, field)
        return ColumnWithMasks(data.to_column(field, fill), data.masks() if masked else [])

    if not (field.depth or field.shape or masked or data.null_count) and data.num_chunks == 1:
        is_plain = data.type.id in NUMBER_DTYPES and NUMBER_DTYPES[data.type.id] == field.dtype
        if is_plain and len(data) and field.dtype != bool:  # most columns, so worth a short cut
            return ColumnWithMasks(raw_numbers(data.chunk(0), field.dtype), [])

    array, path = descend(as_single_array(data), path[1:])
    levels: list[Array] = []
    masks = []
    for _ in range(field.depth):
        _require_lists(array, field)
        if masked:
            masks.append(nested(_mask(nulls_of(array), (len(array),)), levels))
        offsets, items = split_lists(array)
        levels.append(offsets)
        array, path = descend(items, path)

    shape, nulls = (len(array), *field.shape), nulls_of(array)
    for size in field.shape:
        _require_lists(array, field)
        if is_dense and nulls is not None and fill is None:
            raise null_in_dense_column(field)
        if (length := other_length(array, size, nulls)) is not None:
            raise _uneven(field, size, length, is_dense)
        array, path = descend(items_of_equal_lists(array, size, nulls), path)
        own = nulls_of(array)
        nulls = own if nulls is None else nulls.repeat(size) | (False if own is None else own)

    if field.is_text:
        values = _text(array, field, fill)
    else:
        values = cast_and_fill(_numbers(array, nulls, field), nulls, field, fill).reshape(shape)
    if masked:
        masks.append(nested(_mask(nulls, shape), levels))
    return ColumnWithMasks(nested(values, levels), masks)


def column_to_arrow(column: Column) -> pa.Array:
    if isinstance(column, Ragged):
        return pa.LargeListArray.from_arrays(column.offsets, column_to_arrow(column.values))
    if column.dtype.kind in "SUT":  # Arrow would cut these at a zero byte
        column = column.astype(object)
    items = pa.array(np.ascontiguousarray(column).reshape(-1))
    return fixed_lists(items, column.shape)


def null_in_dense_column(field: Field) -> DataError:
    return DataError(
        f"column {field.name!r} is null or absent in some row, where dense= needs an array; give "
        f"a value for its items, as in fill_null={{{field.name!r}: 0}}, or leave such rows out "
        "with filter="
    )


def _uneven(field: Field, size: int, length: int, is_dense: bool) -> DataError:
    if not is_dense:
        return DataError(
            f"column {field.name!r} has a list that is not {size} long, as its schema says; "
            "correct the schema or the data"
        )
    return DataError(
        f"column {field.name!r} has a list of length {length} where its shape "
        f"{list(field.shape)} needs {size}; leave such rows out with filter=, or leave the column "
        "out of dense= and use transforms.Pad"
    )


def _equal_lists_on_device(lists: DeviceColumn, field: Field, fill: Any) -> DeviceColumn:
    size = field.shape[0]
    if fill is None and lists.null_lists is not None and lists.null_lists.any():
        raise null_in_dense_column(field)
    if len(others := (lengths := lists.lengths())[lengths != size]):
        raise _uneven(field, size, int(others[0]), is_dense=True)
    return lists.as_rows_of(size)


def _mask(nulls: Array | None, shape: tuple[int, ...]) -> Array:
    return np.zeros(shape, bool) if nulls is None else nulls.reshape(shape)


def _require_lists(array: pa.Array, field: Field) -> None:
    if not (isinstance(array.type, LISTS) or pa.types.is_null(array.type)):
        raise _mismatch(array.type, field)


def _mismatch(found: pa.DataType, field: Field) -> DataError:
    return DataError(f"column {field.name!r} has {found} where the schema has {field.type}")


def _text(array: pa.Array, field: Field, fill: Any) -> pa.Array:
    found = item_of(array.type)
    if not (pa.types.is_null(array.type) or (found and found.dtype.hasobject)):
        raise _mismatch(array.type, field)
    try:
        array = array.cast(pa.large_binary())
        if field.kind != "binary":
            array = array.cast(pa.large_string())  # checks the UTF-8, which no reader has
    except pa.ArrowInvalid:
        raise DataError(
            f"column {field.name!r} has text that is not UTF-8; load it with "
            f"dtypes={{{field.name!r}: bytes}}"
        ) from None
    return array if fill is None or not array.null_count else array.fill_null(fill)


def _numbers(array: pa.Array, nulls: Array | None, field: Field) -> Array:
    """The values, in any dtype but in the field's unit. Under a null lies anything."""
    kind = array.type
    if kind.id in NUMBER_DTYPES:
        return raw_numbers(array, NUMBER_DTYPES[kind.id])
    if pa.types.is_null(kind):
        return np.zeros(len(array), field.dtype)
    if not (found := item_of(kind)):
        raise _mismatch(kind, field)
    if found.unit:
        return rescale(raw_numbers(array, found.dtype), nulls, found.unit, field)
    if pa.types.is_decimal(kind) and field.dtype.kind == "f":
        return _decimals_as_floats(array)
    # Text, or decimals that must not be rounded on their way to integers.
    dtype = np.dtype(np.float64) if field.dtype.kind == "f" else field.dtype
    try:
        return raw_numbers(array.cast(pa.from_numpy_dtype(dtype)), dtype)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DataError(
            f"column {field.name!r} cannot be cast to {field.dtype} ({error}); "
            "choose another type in dtypes="
        ) from None


def _decimals_as_floats(array: pa.Array) -> Array:
    """Each to the nearest float, which Arrow's own cast can miss."""
    kind = array.type
    if kind.byte_width >= 8 and kind.precision <= 18 and 0 <= kind.scale <= 18:
        words = np.frombuffer(array.buffers()[1], np.int64)
        digits = words[:: kind.byte_width // 8][array.offset :][: len(array)]
        if digits.min() >= -(2**53) and digits.max() <= 2**53:
            return digits / float(10**kind.scale)  # two exact floats, so one rounding
    return raw_numbers(array.cast(pa.large_string()).cast(pa.float64()), np.dtype(np.float64))
