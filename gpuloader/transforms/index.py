"""Where each of many values lies among some distinct ones."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader.errors import DataError
from gpuloader.table import Array, Field
from gpuloader.table.devices import device_of, kept_on, moved, namespace_of
from gpuloader.table.nesting import joined, nulls_of
from gpuloader.table.text import bytes_of


def as_keys(values: Any, what: str) -> pa.Array:
    """As int64, uint64, or Arrow's large strings or binary."""
    try:
        if isinstance(values, str | bytes | set):
            raise TypeError(f"it is a {type(values).__name__}")
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            values = pa.array(
                values.get() if hasattr(values, "__cuda_array_interface__") else values
            )
        array = joined(values) if isinstance(values, pa.ChunkedArray) else values
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise TypeError(f"{what} must be a list of integers or of strings ({error})") from None
    kind = array.type
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind):
        return array if kind == pa.uint64() else array.cast(pa.int64())
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return array.cast(pa.large_string())
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return array.cast(pa.large_binary())
    raise TypeError(f"{what} must be integers or strings, not {kind}")


def key_type(field: Field) -> pa.DataType:
    if field.is_text:
        return pa.large_string() if field.kind == "string" else pa.large_binary()
    return pa.uint64() if field.dtype == np.uint64 else pa.int64()


class Index:
    """A hash table on the host, and a sorted copy on each GPU that asks.

    Arrow's `index_in` would build its table anew for every block.
    """

    def __init__(self, keys: pa.Array, what: str) -> None:
        if keys.null_count:
            raise ValueError(f"{what} has a null; leave it out")
        if len(keys.unique()) < len(keys):
            counted = keys.value_counts()
            twice = counted.field(0)[int(counted.field(1).to_numpy().argmax())].as_py()
            raise DataError(f"{what} has {twice!r} more than once; each needs one id")
        self.keys, self._what = keys, what
        self._on_gpus: dict[int, tuple[Array, Array]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.keys, self._what)

    def suits(self, field: Field) -> bool:
        return not len(self.keys) or key_type(field) == self.keys.type

    def find(self, values: Array, first: int, absent: int) -> Array:
        """For flat values, `first` plus their places, or `absent`, as int64."""
        from gpuloader.backends.cpu import lookup

        is_text = isinstance(values, pa.Array)
        if not len(self.keys):
            return (np if is_text else namespace_of(values)).full(len(values), absent, np.int64)
        if not is_text and (device := device_of(values)) is not None:
            return self._find_on_gpu(values, device, first, absent)
        found = np.empty(len(values), np.int64)
        if not is_text:
            lookup.find_words(self._slots, _words(values), first, absent, found)
            return found
        known = bytes_of(self.keys)
        lookup.find_text(
            self._slots, _words(values), *bytes_of(values), *known, first, absent, found
        )
        if (nulls := nulls_of(values)) is not None:
            found[nulls] = absent
        return found

    @cached_property
    def _slots(self) -> Array:
        from gpuloader.backends.cpu import lookup

        slots = np.full((2 << len(self.keys).bit_length(), 2), -1, np.int64)
        is_text = not pa.types.is_integer(self.keys.type)
        lookup.fill(slots, _words(self.keys if is_text else self.keys.to_numpy()))
        return slots

    def _find_on_gpu(self, values: Array, device: int, first: int, absent: int) -> Array:
        if device not in self._on_gpus:
            order = np.argsort(keys := self.keys.to_numpy())
            self._on_gpus[device] = kept_on(keys[order], device), kept_on(order, device)
        (rising, places), xp = self._on_gpus[device], namespace_of(values)
        values = values.astype(rising.dtype, copy=False)
        nearest = xp.minimum(xp.searchsorted(rising, values), len(rising) - 1)
        return xp.where(rising[nearest] == values, places[nearest] + first, absent)


def first_where(values: Array, marks: Array) -> Any:
    """For an error message."""
    place = int(moved(marks, None).argmax())
    return values[place].as_py() if isinstance(values, pa.Array) else values[place].item()


def _words(values: Array) -> Array:
    if not isinstance(values, pa.Array):
        return values.astype(np.int64, copy=False)
    from gpuloader.backends.cpu import kernels

    words = np.empty(len(values), np.uint64)
    kernels.hash_text(*bytes_of(values), words)
    return words.view(np.int64)
