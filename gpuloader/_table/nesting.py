"""Walks down an Arrow array to one leaf, through encodings, structs and every type of list."""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import empty
from gpuloader._table.leaves import NUMBER_DTYPES, Path
from gpuloader._table.ragged import Array


def as_single_array(data: pa.ChunkedArray) -> pa.Array:
    """Combine the chunks into one array. A single chunk is not copied."""
    if data.num_chunks == 1:
        return data.chunk(0)
    if isinstance(data.type, pa.DictionaryType):
        # Together, the chunks' dictionaries may have more entries than their indices can count.
        data = data.cast(data.type.value_type)
    return data.combine_chunks()


def descend(array: pa.Array, path: Path) -> tuple[pa.Array, Path]:
    """Follow the struct fields in `path` to the next list or to the leaf.

    Returns that array, and the rest of the path. An array that is absent or wholly null comes back
    with Arrow's null type, which suits any column.
    """
    while array.null_count < len(array):
        arrow_type = array.type
        if arrow_type.id in NUMBER_DTYPES:
            return array, path
        if isinstance(arrow_type, pa.FixedShapeTensorType):
            array = _tensors_as_lists(array)
        elif isinstance(arrow_type, pa.BaseExtensionType):
            array = array.storage
        elif isinstance(arrow_type, pa.DictionaryType):
            array = array.dictionary_decode()
        elif isinstance(arrow_type, pa.RunEndEncodedType):
            import pyarrow.compute as pc

            array = pc.run_end_decode(array)
        elif isinstance(arrow_type, pa.MapType):
            entries = pa.StructArray.from_arrays(array.values.flatten(), ["key", "value"])
            array = _replace_child(array, pa.list_(entries.type), entries)
        elif isinstance(arrow_type, pa.StructType) and path:
            index = arrow_type.get_field_index(path[0])
            if index < 0:
                break
            # Unlike `field`, `flatten` hands a null struct down to its fields.
            array = array.flatten()[index] if array.null_count else array.field(index)
            path = path[1:]
        else:
            return array, path
    return pa.nulls(len(array)), path


def split_lists(array: pa.Array) -> tuple[Array, pa.Array]:
    """Return int64 offsets from 0, and the items that they span. A null list becomes empty."""
    if isinstance(array.type, pa.LargeListType) and len(array) and not array.null_count:
        stored = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, array.offset * 8)
        if stored[0] == 0:  # Arrow's offsets can be used without a copy
            return stored, array.values.slice(0, stored[-1])
    offsets = empty((len(array) + 1,), np.int64)
    if pa.types.is_null(array.type):
        offsets[:] = 0
        return offsets, pa.nulls(0)
    if isinstance(array.type, pa.ListType | pa.LargeListType) and not array.null_count:
        stored = view_numbers(array.offsets, NUMBER_DTYPES[array.offsets.type.id])
        np.subtract(stored, stored[0], out=offsets)
        return offsets, array.values.slice(stored[0], offsets[-1])
    # A null list may still span items; `flatten` leaves those out.
    offsets[0] = 0
    np.cumsum(array.value_lengths().fill_null(0).to_numpy(), out=offsets[1:])
    return offsets, array.flatten()


def find_wrong_length(array: pa.Array, size: int, nulls: Array | None) -> int | None:
    """Return the first length that is not `size` among the lists that are not null, if any."""
    if pa.types.is_null(array.type) or getattr(array.type, "list_size", None) == size:
        return None
    offsets, _ = split_lists(array)
    lengths = np.diff(offsets)
    is_wrong = lengths != size
    if nulls is not None:
        is_wrong &= ~nulls
    wrong_lengths = lengths[is_wrong]
    return int(wrong_lengths[0]) if len(wrong_lengths) else None


def flatten_equal_lists(array: pa.Array, size: int, nulls: Array | None) -> pa.Array:
    """Return `size` items for each row, even for a null one.

    Every list that is not null must have that size, which `find_wrong_length` checks.
    """
    if pa.types.is_null(array.type):
        return pa.nulls(len(array) * size)
    if getattr(array.type, "list_size", None) == size:
        return array.values.slice(array.offset * size, len(array) * size)
    offsets, items = split_lists(array)
    if nulls is None:
        return items
    positions = (offsets[:-1, None] + np.arange(size)).reshape(-1)
    return items.take(pa.array(positions, mask=nulls.repeat(size)))


def nulls_of(array: pa.Array) -> Array | None:
    """Return a NumPy array that is True at the nulls, or None if there are none."""
    return array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None


def view_numbers(array: pa.Array, dtype: np.dtype[np.generic]) -> Array:
    """View an array's data buffer in NumPy, ignoring its nulls. Bools are unpacked to a copy.

    Arrow's `to_numpy` would make floats of integers that have nulls, and would import pandas.
    """
    rows = len(array)
    _, data, *_ = array.buffers()
    if dtype.kind == "b":
        first_byte, first_bit = divmod(array.offset, 8)
        # Two spare bytes cover the partial ones at either end.
        packed = np.frombuffer(data, np.uint8, offset=first_byte)[: rows // 8 + 2]
        bits = np.unpackbits(packed, bitorder="little")
        return bits[first_bit : first_bit + rows].view(bool)
    return np.frombuffer(data, dtype, rows, array.offset * dtype.itemsize)


def as_fixed_size_lists(items: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    """Group flat `items` into `shape[0]` rows, with a fixed-size list for each further axis."""
    for axis in reversed(range(1, len(shape))):
        rows = math.prod(shape[:axis])
        list_type = pa.list_(items.type, shape[axis])
        items = pa.Array.from_buffers(list_type, rows, [None], children=[items])
    return items


def _tensors_as_lists(array: pa.Array) -> pa.Array:
    """Convert Arrow's fixed-shape tensors to nested fixed-size lists, in their logical order."""
    tensor_type = array.type
    storage = array.storage
    items = storage.values  # they include those of any rows before the array's offset
    shape = (storage.offset + len(storage), *tensor_type.shape)
    if tensor_type.permutation:
        positions = np.arange(math.prod(shape)).reshape(shape)
        positions = positions.transpose(0, *(axis + 1 for axis in tensor_type.permutation))
        shape = positions.shape
        items = items.take(positions.ravel())
    if not tensor_type.shape:
        return items[storage.offset :]
    rows = as_fixed_size_lists(items, shape)
    return _replace_child(storage, rows.type, rows.values)


def _replace_child(lists: pa.Array, list_type: pa.DataType, child: pa.Array) -> pa.Array:
    """Return an array of `list_type` with the nulls and offsets of `lists`, around `child`."""
    buffers = lists.buffers()[: list_type.num_buffers]
    return pa.Array.from_buffers(
        list_type, len(lists), buffers, offset=lists.offset, children=[child]
    )
