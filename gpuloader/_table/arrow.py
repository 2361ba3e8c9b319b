"""Converts Arrow arrays to columns, and back."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._table.casting import cast_and_fill, rescale
from gpuloader._table.device_table import DeviceColumn
from gpuloader._table.leaves import LISTS, NUMBER_DTYPES, Path, item_of, leaves_of
from gpuloader._table.nesting import (
    as_fixed_size_lists,
    as_single_array,
    descend,
    find_wrong_length,
    flatten_equal_lists,
    nulls_of,
    split_lists,
    view_numbers,
)
from gpuloader._table.ragged import Array, Column, Ragged, nest
from gpuloader._table.schema import Field


class ColumnWithMasks(NamedTuple):
    """A column, and its null masks if they were asked for.

    The first mask tells which rows were null. Each level of lists adds one, going inwards.
    """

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
    """Convert the leaf of `data` at `path` to the column that `field` describes.

    The result may share the memory of `data`, and be read-only. Text stays an Arrow array.

    Args:
        fill: The value for nulls.
        masked: Whether to return null masks too.
        is_dense: Whether `dense=` gave the field its shape. A null list then needs a `fill`.
    """
    if isinstance(data, DeviceColumn):
        if is_dense and data.offsets is not None:
            data = _densify_on_device(data, field, fill)
        found = next(leaves_of(field.name, data.type)).field()
        if (found.shape, found.depth) != (field.shape, field.depth) or field.is_text:
            raise _type_mismatch(data.type, field)
        return ColumnWithMasks(data.to_column(field, fill), data.masks() if masked else [])

    # Most columns are numbers that need no conversion, so they get a fast path.
    if not (field.depth or field.shape or masked or data.null_count) and data.num_chunks == 1:
        has_dtype = data.type.id in NUMBER_DTYPES and NUMBER_DTYPES[data.type.id] == field.dtype
        if has_dtype and len(data) and field.dtype != bool:
            return ColumnWithMasks(view_numbers(data.chunk(0), field.dtype), [])

    # The outer lists vary in length, and each becomes a level of offsets.
    array, path = descend(as_single_array(data), path[1:])
    levels: list[Array] = []
    masks = []
    for _ in range(field.depth):
        _require_lists(array, field)
        if masked:
            masks.append(nest(_null_mask(nulls_of(array), (len(array),)), levels))
        offsets, items = split_lists(array)
        levels.append(offsets)
        array, path = descend(items, path)

    # The inner lists have a fixed size, and each becomes an axis of the values.
    shape = (len(array), *field.shape)
    nulls = nulls_of(array)
    for size in field.shape:
        _require_lists(array, field)
        if is_dense and nulls is not None and fill is None:
            raise null_in_dense_column(field)
        if (length := find_wrong_length(array, size, nulls)) is not None:
            raise _wrong_length(field, size, length, is_dense)
        array, path = descend(flatten_equal_lists(array, size, nulls), path)
        item_nulls = nulls_of(array)
        if nulls is None:
            nulls = item_nulls
        elif item_nulls is None:
            nulls = nulls.repeat(size)  # all the items of a null list are null
        else:
            nulls = nulls.repeat(size) | item_nulls

    if field.is_text:
        values = _convert_text(array, field, fill)
    else:
        values = cast_and_fill(_convert_numbers(array, nulls, field), nulls, field, fill)
        values = values.reshape(shape)
    if masked:
        masks.append(nest(_null_mask(nulls, shape), levels))
    return ColumnWithMasks(nest(values, levels), masks)


def column_to_arrow(column: Column) -> pa.Array:
    """Convert a column on the host to Arrow. Each further axis becomes a fixed-size list."""
    if isinstance(column, Ragged):
        return pa.LargeListArray.from_arrays(column.offsets, column_to_arrow(column.values))
    if column.dtype.kind in "SUT":  # Arrow would cut these at a zero byte
        column = column.astype(object)
    items = pa.array(np.ascontiguousarray(column).reshape(-1))
    return as_fixed_size_lists(items, column.shape)


def null_in_dense_column(field: Field) -> DataError:
    """Build the error for a null list in a column that `dense=` names."""
    return DataError(
        f"column {field.name!r} is null or absent in some row, where dense= needs an array; give "
        f"a value for its items, as in fill_null={{{field.name!r}: 0}}, or leave such rows out "
        "with filter="
    )


def _wrong_length(field: Field, size: int, length: int, is_dense: bool) -> DataError:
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


def _densify_on_device(lists: DeviceColumn, field: Field, fill: Any) -> DeviceColumn:
    """Check that all the lists have the field's length, and turn them into an axis."""
    size = field.shape[0]
    if fill is None and lists.null_lists is not None and lists.null_lists.any():
        raise null_in_dense_column(field)
    lengths = lists.lengths()
    wrong_lengths = lengths[lengths != size]
    if len(wrong_lengths):
        raise _wrong_length(field, size, int(wrong_lengths[0]), is_dense=True)
    return lists.to_dense(size)


def _null_mask(nulls: Array | None, shape: tuple[int, ...]) -> Array:
    return np.zeros(shape, bool) if nulls is None else nulls.reshape(shape)


def _require_lists(array: pa.Array, field: Field) -> None:
    if not (isinstance(array.type, LISTS) or pa.types.is_null(array.type)):
        raise _type_mismatch(array.type, field)


def _type_mismatch(found: pa.DataType, field: Field) -> DataError:
    return DataError(f"column {field.name!r} has {found} where the schema has {field.type}")


def _convert_text(array: pa.Array, field: Field, fill: Any) -> pa.Array:
    """Return text as Arrow's large strings or large binary, with its nulls filled."""
    item = item_of(array.type)
    is_text = item is not None and item.dtype.hasobject
    if not (is_text or pa.types.is_null(array.type)):
        raise _type_mismatch(array.type, field)
    try:
        array = array.cast(pa.large_binary())
        if field.kind != "binary":
            array = array.cast(pa.large_string())  # validates the UTF-8, which no reader does
    except pa.ArrowInvalid:
        raise DataError(
            f"column {field.name!r} has text that is not UTF-8; load it with "
            f"dtypes={{{field.name!r}: bytes}}"
        ) from None
    return array if fill is None or not array.null_count else array.fill_null(fill)


def _convert_numbers(array: pa.Array, nulls: Array | None, field: Field) -> Array:
    """Return the values as a NumPy array, in the field's time unit but not yet in its dtype.

    The value at a null is arbitrary.
    """
    arrow_type = array.type
    if arrow_type.id in NUMBER_DTYPES:
        return view_numbers(array, NUMBER_DTYPES[arrow_type.id])
    if pa.types.is_null(arrow_type):
        return np.zeros(len(array), field.dtype)
    item = item_of(arrow_type)
    if item is None:
        raise _type_mismatch(arrow_type, field)
    if item.unit:
        return rescale(view_numbers(array, item.dtype), nulls, item.unit, field)
    if pa.types.is_decimal(arrow_type) and field.dtype.kind == "f":
        return _decimals_as_floats(array)
    # What is left is text, or decimals that must not be rounded on their way to integers.
    dtype = np.dtype(np.float64) if field.dtype.kind == "f" else field.dtype
    try:
        return view_numbers(array.cast(pa.from_numpy_dtype(dtype)), dtype)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DataError(
            f"column {field.name!r} cannot be cast to {field.dtype} ({error}); "
            "choose another type in dtypes="
        ) from None


def _decimals_as_floats(array: pa.Array) -> Array:
    """Convert each decimal to the nearest float64, which Arrow's own cast can miss."""
    decimal = array.type
    fits_int64 = decimal.byte_width >= 8 and decimal.precision <= 18 and 0 <= decimal.scale <= 18
    if fits_int64:
        words = np.frombuffer(array.buffers()[1], np.int64)
        low_words = words[:: decimal.byte_width // 8]
        unscaled = low_words[array.offset : array.offset + len(array)]
        if unscaled.min() >= -(2**53) and unscaled.max() <= 2**53:
            return unscaled / float(10**decimal.scale)  # two exact floats, so one rounding
    return view_numbers(array.cast(pa.large_string()).cast(pa.float64()), np.dtype(np.float64))
