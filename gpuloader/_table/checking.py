"""Validates the offsets that come from a user's code, since kernels follow them unchecked."""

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
    as_column_array,
    as_offsets,
    nest,
    unnest,
    validate_offsets,
)

# By Arrow's type id, which does not depend on the type of a list's items.
_OFFSET_DTYPES = {
    pa.string().id: np.int32,
    pa.binary().id: np.int32,
    pa.large_string().id: np.int64,
    pa.large_binary().id: np.int64,
    pa.list_(pa.int8()).id: np.int32,
    pa.map_(pa.int8(), pa.int8()).id: np.int32,
    pa.large_list(pa.int8()).id: np.int64,
}
_TEXT_VIEW_IDS = {pa.string_view().id, pa.binary_view().id}


def validate_ragged_columns(
    columns: Mapping[str, Any], waits_for_gpu: bool = True
) -> dict[str, Any]:
    """Return `columns` with each `Ragged` validated again, since its arrays can be changed.

    Offsets on a GPU come to the host in one copy. If `waits_for_gpu` is False, they are not read.
    """
    checked = dict(columns)
    on_gpu: list[tuple[str, Ragged]] = []
    for name, column in columns.items():
        if not isinstance(column, Ragged):
            continue
        try:
            checked[name] = _with_checked_arrays(column)
        except ValueError as error:
            raise _broken_ragged(name, error) from None
        for level in _levels(checked[name]):
            if device_of(level.offsets) is None:
                _validate_level(name, level, level.offsets)
            elif waits_for_gpu:
                on_gpu.append((name, level))
    if on_gpu:
        copies = _copy_to_host([level.offsets for _, level in on_gpu])
        for (name, level), offsets in zip(on_gpu, copies, strict=True):
            _validate_level(name, level, offsets)
    return checked


def validate_arrow_offsets(name: str, column: pa.Array | pa.ChunkedArray) -> None:
    """Raise a `DataError` if an Arrow column has invalid offsets at any level.

    Arrow builds arrays without reading their offsets. Its own full check would also read all text,
    and refuse some values that we can load.
    """
    if pa.types.is_primitive(column.type):
        return
    try:
        column.validate()  # the first and last offsets, and the sizes of the buffers
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        for chunk in chunks:
            _require_monotonic_offsets(chunk)
    except (ValueError, IndexError) as error:
        raise DataError(
            f"column {name!r} is not a valid Arrow array ({one_line(error)}); mend the code that "
            "builds it"
        ) from None


def _with_checked_arrays(column: Ragged) -> Column:
    """Rebuild a `Ragged` from arrays whose types and devices have been checked."""
    values, levels = unnest(column)
    values = as_column_array(values, "values")
    return nest(values, [as_offsets(offsets, device_of(values)) for offsets in levels])


def _levels(column: Column) -> Iterator[Ragged]:
    """Yield a `Ragged` and each one inside it, from the outermost in."""
    while isinstance(column, Ragged):
        yield column
        column = column.values


def _copy_to_host(arrays: list[Array]) -> list[Array]:
    """Copy flat GPU arrays to the host in one transfer."""
    device = device_of(arrays[0])
    with using_device(device):
        joined = namespace_of(arrays[0]).concatenate([to_device(array, device) for array in arrays])
    split_points = np.cumsum([len(array) for array in arrays[:-1]])
    return np.split(to_device(joined, None), split_points)


def _validate_level(name: str, level: Ragged, offsets: Array) -> None:
    try:
        validate_offsets(offsets, len(level.values))
    except ValueError as error:
        raise _broken_ragged(name, error) from None


def _broken_ragged(name: str, error: ValueError) -> DataError:
    return DataError(
        f"column {name!r} is a broken Ragged: {error}; whatever changes its values must change "
        "its offsets to match"
    )


def _require_monotonic_offsets(array: pa.Array) -> None:
    """Raise a `ValueError` if offsets decrease in the array, or in any array inside it."""
    arrow_type = array.type
    if not len(array) or pa.types.is_primitive(arrow_type):
        return
    if dtype := _OFFSET_DTYPES.get(arrow_type.id):
        offsets = np.frombuffer(array.buffers()[1], dtype, array.offset + len(array) + 1)
        offsets = offsets[array.offset :]
        if (offsets[1:] < offsets[:-1]).any():
            raise ValueError("offsets must never decrease")
        if arrow_type.num_fields:  # a list or a map, and not text
            _require_monotonic_offsets(array.values[offsets[0] : offsets[-1]])
    elif isinstance(arrow_type, pa.FixedSizeListType):
        size = arrow_type.list_size
        _require_monotonic_offsets(array.values.slice(array.offset * size, len(array) * size))
    elif isinstance(arrow_type, pa.StructType):
        for index in range(arrow_type.num_fields):
            _require_monotonic_offsets(array.field(index))
    elif isinstance(arrow_type, pa.DictionaryType):
        _require_monotonic_offsets(array.dictionary)  # decoding checks the indices
    elif isinstance(arrow_type, pa.BaseExtensionType):
        _require_monotonic_offsets(array.storage)
    elif arrow_type.id in _TEXT_VIEW_IDS:
        array.view(pa.binary_view()).validate(full=True)
    elif isinstance(arrow_type, pa.ListViewType | pa.LargeListViewType | pa.RunEndEncodedType):
        array.validate(full=True)
