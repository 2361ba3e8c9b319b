"""Checks of the offsets that a user's code hands us, since kernels follow them without looking."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError, one_line
from gpuloader._table.devices import device_of, namespace_of, to_device, using_device
from gpuloader._table.ragged import (
    Array,
    Column,
    Ragged,
    checked_array,
    checked_offsets,
    nested,
    require_spanning,
    unnested,
)

_OFFSET_DTYPES = {
    **dict.fromkeys([pa.string().id, pa.binary().id], np.int32),
    **dict.fromkeys([pa.large_string().id, pa.large_binary().id], np.int64),
    **dict.fromkeys([pa.list_(pa.int8()).id, pa.map_(pa.int8(), pa.int8()).id], np.int32),
    pa.large_list(pa.int8()).id: np.int64,
}
_VIEWS = {pa.string_view().id, pa.binary_view().id}


def checked_lists(columns: Mapping[str, Any], waits_for_gpu: bool = True) -> dict[str, Any]:
    """`columns`, with each `Ragged` checked anew, since its parts can be changed once it is made.

    Offsets on a GPU come to the host in one copy. Unless it `waits_for_gpu`, they are not read.
    """
    checked = dict(columns)
    on_gpu: list[tuple[str, Ragged]] = []
    for name, column in columns.items():
        if not isinstance(column, Ragged):
            continue
        try:
            checked[name] = _with_arrays_checked(column)
        except ValueError as error:
            raise _broken(name, error) from None
        for level in _levels(checked[name]):
            if device_of(level.offsets) is None:
                _require_spanning(name, level, level.offsets)
            elif waits_for_gpu:
                on_gpu.append((name, level))
    if on_gpu:
        copies = _on_host([level.offsets for _, level in on_gpu])
        for (name, level), offsets in zip(on_gpu, copies, strict=True):
            _require_spanning(name, level, offsets)
    return checked


def require_sound_offsets(name: str, column: pa.Array | pa.ChunkedArray) -> None:
    """Arrow builds arrays without reading their offsets.

    Its own full check would also read all text, and refuse some values that we can load.
    """
    if pa.types.is_primitive(column.type):
        return
    try:
        column.validate()  # the first and last offsets, and the sizes of the buffers
        for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
            _require_rising(chunk)
    except (ValueError, IndexError) as error:
        raise DataError(
            f"column {name!r} is not a valid Arrow array ({one_line(error)}); mend the code that "
            "builds it"
        ) from None


def _with_arrays_checked(column: Ragged) -> Column:
    values, levels = unnested(column)
    values = checked_array(values, "values")
    return nested(values, [checked_offsets(offsets, device_of(values)) for offsets in levels])


def _levels(column: Column) -> Iterator[Ragged]:
    while isinstance(column, Ragged):
        yield column
        column = column.values


def _on_host(arrays: list[Array]) -> list[Array]:
    device = device_of(arrays[0])
    with using_device(device):
        joined = namespace_of(arrays[0]).concatenate([to_device(array, device) for array in arrays])
    return np.split(to_device(joined, None), np.cumsum([len(array) for array in arrays[:-1]]))


def _require_spanning(name: str, level: Ragged, offsets: Array) -> None:
    try:
        require_spanning(offsets, len(level.values))
    except ValueError as error:
        raise _broken(name, error) from None


def _broken(name: str, error: ValueError) -> DataError:
    return DataError(
        f"column {name!r} is a broken Ragged: {error}; whatever changes its values must change "
        "its offsets to match"
    )


def _require_rising(array: pa.Array) -> None:
    kind = array.type
    if not len(array) or pa.types.is_primitive(kind):
        return
    if dtype := _OFFSET_DTYPES.get(kind.id):
        offsets = np.frombuffer(array.buffers()[1], dtype, array.offset + len(array) + 1)
        offsets = offsets[array.offset :]
        if (offsets[1:] < offsets[:-1]).any():
            raise ValueError("offsets must never decrease")
        if kind.num_fields:
            _require_rising(array.values[offsets[0] : offsets[-1]])
    elif isinstance(kind, pa.FixedSizeListType):
        size = kind.list_size
        _require_rising(array.values.slice(array.offset * size, len(array) * size))
    elif isinstance(kind, pa.StructType):
        for index in range(kind.num_fields):
            _require_rising(array.field(index))
    elif isinstance(kind, pa.DictionaryType):
        _require_rising(array.dictionary)  # decoding checks the indices
    elif isinstance(kind, pa.BaseExtensionType):
        _require_rising(array.storage)
    elif kind.id in _VIEWS:
        array.view(pa.binary_view()).validate(full=True)
    elif isinstance(kind, pa.ListViewType | pa.LargeListViewType | pa.RunEndEncodedType):
        array.validate(full=True)
