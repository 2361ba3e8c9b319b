"""Walking down an Arrow array to one leaf: through encodings, structs and lists of any flavour."""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import empty
from gpuloader._table.leaves import NUMBER_DTYPES, Path
from gpuloader._table.ragged import Array


def as_single_array(data: pa.ChunkedArray) -> pa.Array:
    if data.num_chunks == 1:
        return data.chunk(0)
    # Together, the chunks' dictionaries may have more entries than their indices can count.
    is_dictionary = isinstance(data.type, pa.DictionaryType)
    return (data.cast(data.type.value_type) if is_dictionary else data).combine_chunks()


def descend(array: pa.Array, path: Path) -> tuple[pa.Array, Path]:
    """Follow the struct fields in `path` as far as the next list or the leaf, and give the rest.

    What is absent or wholly null comes back as Arrow's null type, which suits any column.
    """
    while array.null_count < len(array):
        kind = array.type
        if kind.id in NUMBER_DTYPES:
            return array, path
        if isinstance(kind, pa.FixedShapeTensorType):
            array = _tensors_as_lists(array)
        elif isinstance(kind, pa.BaseExtensionType):
            array = array.storage
        elif isinstance(kind, pa.DictionaryType):
            array = array.dictionary_decode()
        elif isinstance(kind, pa.RunEndEncodedType):
            import pyarrow.compute as pc

            array = pc.run_end_decode(array)
        elif isinstance(kind, pa.MapType):
            entries = pa.StructArray.from_arrays(array.values.flatten(), ["key", "value"])
            array = _around(entries, pa.list_(entries.type), array, buffers=2)
        elif isinstance(kind, pa.StructType) and path:
            if (index := kind.get_field_index(path[0])) < 0:
                break
            # `flatten` hands a null struct down to its fields.
            array, path = (
                (array.flatten()[index] if array.null_count else array.field(index)),
                path[1:],
            )
        else:
            return array, path
    return pa.nulls(len(array)), path


def split_lists(array: pa.Array) -> tuple[Array, pa.Array]:
    """Offsets from 0, and the items that they span. A null list is an empty one."""
    if isinstance(array.type, pa.LargeListType) and len(array) and not array.null_count:
        stored = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, array.offset * 8)
        if not stored[0]:
            return stored, array.values.slice(0, stored[-1])
    offsets = empty((len(array) + 1,), np.int64)
    if pa.types.is_null(array.type):
        offsets[:] = 0
        return offsets, pa.nulls(0)
    if isinstance(array.type, pa.ListType | pa.LargeListType) and not array.null_count:
        stored = raw_numbers(array.offsets, NUMBER_DTYPES[array.offsets.type.id])
        np.subtract(stored, stored[0], out=offsets)
        return offsets, array.values.slice(stored[0], offsets[-1])
    # A null list may still span items; `flatten` leaves those out.
    offsets[0] = 0
    np.cumsum(array.value_lengths().fill_null(0).to_numpy(), out=offsets[1:])
    return offsets, array.flatten()


def other_length(array: pa.Array, size: int, nulls: Array | None) -> int | None:
    """The first length that is not `size`, among the lists that `nulls` does not mark."""
    if pa.types.is_null(array.type) or getattr(array.type, "list_size", None) == size:
        return None
    lengths = np.diff(split_lists(array)[0])
    others = lengths[lengths != size if nulls is None else (lengths != size) & ~nulls]
    return int(others[0]) if len(others) else None


def items_of_equal_lists(array: pa.Array, size: int, nulls: Array | None) -> pa.Array:
    """`size` items for each row, those of a null row too. No list may have an `other_length`."""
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
    return array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None


def raw_numbers(array: pa.Array, dtype: np.dtype[np.generic]) -> Array:
    """The data buffer, nulls or not: `to_numpy` makes floats of nulls, and imports pandas."""
    rows, skipped, data = len(array), array.offset, array.buffers()[1]
    if dtype.kind == "b":
        bits = np.frombuffer(data, np.uint8, offset=skipped // 8)
        unpacked = np.unpackbits(bits[: rows // 8 + 2], bitorder="little")
        return unpacked[skipped % 8 :][:rows].view(bool)
    return np.frombuffer(data, dtype, rows, skipped * dtype.itemsize)


def fixed_lists(items: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    """`items` as `shape[0]` rows of fixed-size lists."""
    for axis in reversed(range(1, len(shape))):
        rows, list_type = math.prod(shape[:axis]), pa.list_(items.type, shape[axis])
        items = pa.Array.from_buffers(list_type, rows, [None], children=[items])
    return items


def _tensors_as_lists(array: pa.Array) -> pa.Array:
    kind, storage = array.type, array.storage
    shape, items = (storage.offset + len(storage), *kind.shape), storage.values
    if kind.permutation:
        order = np.arange(math.prod(shape)).reshape(shape)
        order = order.transpose(0, *(axis + 1 for axis in kind.permutation))
        shape, items = order.shape, items.take(order.ravel())
    rows = fixed_lists(items, shape)
    return (
        _around(rows.values, rows.type, storage, buffers=1)
        if kind.shape
        else items[storage.offset :]
    )


def _around(child: pa.Array, kind: pa.DataType, like: pa.Array, buffers: int) -> pa.Array:
    """Lists that have the nulls and offsets of `like`."""
    own = like.buffers()[:buffers]
    return pa.Array.from_buffers(kind, len(like), own, offset=like.offset, children=[child])
