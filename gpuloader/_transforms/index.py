"""Where each of many values lies among some distinct ones."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._base.memory import address_of, empty
from gpuloader._kernels import LARGE_JOB_BYTES, compiled_kernels, expect_job
from gpuloader._table import Array, Field
from gpuloader._table.devices import device_of, namespace_of, to_device, to_device_unpooled
from gpuloader._table.nesting import as_single_array, nulls_of

# A dict is quicker than a kernel for so few values, and takes some 100 bytes for each key.
_FEW_VALUES, _MOST_KEYS_IN_DICT = 32, 1 << 16


def as_keys(values: Any, what: str) -> pa.Array:
    """As int64, uint64, or Arrow's large strings or binary."""
    try:
        if isinstance(values, str | bytes | set | Mapping):
            raise TypeError(f"it is a {type(values).__name__}")
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            values = pa.array(
                values.get() if hasattr(values, "__cuda_array_interface__") else values
            )
        array = as_single_array(values) if isinstance(values, pa.ChunkedArray) else values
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

    def __init__(self, keys: pa.Array, what: str, are_distinct: bool = False) -> None:
        if keys.null_count:
            raise ValueError(f"{what} has a null; leave it out")
        if not are_distinct and len(keys.unique()) < len(keys):
            counted = keys.value_counts()
            twice = counted.field(0)[int(counted.field(1).to_numpy().argmax())].as_py()
            raise DataError(f"{what} has {twice!r} more than once; each needs one id")
        self.keys, self._what = keys, what
        self._slots: Array | None = None
        self._key_addresses: tuple[int, ...] = ()
        self._dict: dict[Any, int] | None = None
        self._on_gpus: dict[int, tuple[Array, Array]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.keys, self._what, True)

    def suits(self, field: Field) -> bool:
        return not len(self.keys) or key_type(field) == self.keys.type

    def prepare_for_few_values(self) -> None:
        """For serving, where Arrow would hash all the keys anew for each request."""
        if len(self.keys) > _MOST_KEYS_IN_DICT:
            expect_job(LARGE_JOB_BYTES)
        elif self._dict is None:
            self._dict = {key: place for place, key in enumerate(self.keys.to_pylist())}

    def find(self, values: Array, first: int, absent: int) -> Array:
        """For flat values, `first` plus their places, or `absent`, as int64."""
        is_text = isinstance(values, pa.Array)
        if not len(self.keys):
            return (np if is_text else namespace_of(values)).full(len(values), absent, np.int64)
        if not is_text and (device := device_of(values)) is not None:
            return self._find_on_gpu(values, device, first, absent)
        if self._dict is not None and len(values) <= _FEW_VALUES:
            listed = values.to_pylist() if is_text else values.tolist()
            places = [self._dict.get(value, absent - first) + first for value in listed]
            return np.array(places, np.int64)
        # Arrow has to hash all the keys for each call. Once there are slots, that is settled.
        kernels = compiled_kernels(values.nbytes + self.keys.nbytes if self._slots is None else 0)
        if kernels is None:
            found = self._find_with_arrow(values)
            return np.where(found < 0, absent, found + first)
        return self._find_with_kernels(kernels, values, first, absent)

    def _find_with_kernels(
        self, kernels: ModuleType, values: Array, first: int, absent: int
    ) -> Array:
        if self._slots is None:
            slots = _empty_slots(len(self.keys))
            is_integer = pa.types.is_integer(self.keys.type)
            kernels.fill_slots(
                slots, _words(kernels, self.keys.to_numpy() if is_integer else self.keys)
            )
            self._key_addresses = () if is_integer else _where(self.keys)
            self._slots = slots
        if not isinstance(values, pa.Array):
            found = empty((len(values),), np.int64)
            words = np.ascontiguousarray(values.astype(np.int64, copy=False))
            kernels.find_words(self._slots, address_of(words), first, absent, found)
            return found
        words, found = empty((2, len(values)), np.int64)
        addresses = _where(values)
        kernels.words_of_text(*addresses, words)
        kernels.find_text(self._slots, words, *addresses, *self._key_addresses, False, found)
        found = np.where(found < 0, absent, found + first)
        if values.null_count:
            found[nulls_of(values)] = absent
        return found

    def _find_with_arrow(self, values: Array) -> Array:
        import pyarrow.compute as pc

        if not isinstance(values, pa.Array):
            values = pa.array(values.astype(self.keys.type.to_pandas_dtype(), copy=False))
        return pc.index_in(values, self.keys).fill_null(-1).to_numpy().astype(np.int64)

    def _find_on_gpu(self, values: Array, device: int, first: int, absent: int) -> Array:
        if device not in self._on_gpus:
            order = np.argsort(keys := self.keys.to_numpy())
            self._on_gpus[device] = (
                to_device_unpooled(keys[order], device),
                to_device_unpooled(order, device),
            )
        (rising, places), xp = self._on_gpus[device], namespace_of(values)
        values = values.astype(rising.dtype, copy=False)
        nearest = xp.minimum(xp.searchsorted(rising, values), len(rising) - 1)
        return xp.where(rising[nearest] == values, places[nearest] + first, absent)


def counted_text(text: pa.Array, weights: Array | None) -> pa.Table:
    """Its distinct values, which must not be null, as columns `value` and `count`."""
    kernels = compiled_kernels(text.nbytes)
    if kernels is None:
        encoded = text.dictionary_encode()
        counts = np.bincount(encoded.indices.to_numpy(), weights, len(encoded.dictionary))
        return pa.table({"value": encoded.dictionary, "count": counts.astype(np.int64)})
    slots = _empty_slots(len(text) * 2 // 3)  # room even if all are distinct
    firsts = empty((len(text),), np.int64)
    kernels.find_text(slots, _words(kernels, text), *_where(text), *_where(text), True, firsts)
    counts = np.bincount(firsts, weights)
    found = np.flatnonzero(counts)
    return pa.table({"value": text.take(found), "count": counts[found].astype(np.int64)})


def rising_order(keys: pa.Array) -> Array:
    """Of distinct keys. Arrow compares text slowly, and short text sorts as its words do."""
    import pyarrow.compute as pc

    if pa.types.is_integer(keys.type):
        return np.argsort(keys.to_numpy())
    if (kernels := compiled_kernels(keys.nbytes)) is None:
        return pc.sort_indices(keys).to_numpy().astype(np.int64)
    beginnings = _words(kernels, pc.binary_slice(keys.cast(pa.large_binary()), 0, 7))
    order = np.argsort(beginnings)
    is_next_alike = np.diff(beginnings[order]) == 0
    tied = np.flatnonzero(np.r_[is_next_alike, False] | np.r_[False, is_next_alike])
    order[tied] = order[tied][pc.sort_indices(keys.take(order[tied])).to_numpy()]
    return order


def _empty_slots(values: int) -> Array:
    slots = empty((2 << values.bit_length(), 2), np.int64)
    slots.fill(-1)
    return slots


def first_where(values: Array, marks: Array) -> Any:
    """For an error message."""
    place = int(to_device(marks, None).argmax())
    return values[place].as_py() if isinstance(values, pa.Array) else values[place].item()


def _words(kernels: ModuleType, values: Array) -> Array:
    if not isinstance(values, pa.Array):
        return values.astype(np.int64)
    words = empty((len(values),), np.int64)
    kernels.words_of_text(*_where(values), words)
    return words


def _where(text: pa.Array) -> tuple[int, int]:
    """The addresses of its bytes and of its offsets. The kernels read neither if it is empty."""
    _, offsets, data = text.buffers()
    return (data.address if data else 0), (offsets.address + 8 * text.offset if offsets else 0)
