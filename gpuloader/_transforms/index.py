"""Looks up, counts and sorts keys, which are integers or text.

The kernels work on **words**: an int64 for each key. An integer is its own word. So is text of up
to seven bytes, and longer text gets a hash.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._base.memory import address_of, empty
from gpuloader._kernels import LARGE_JOB_BYTES, compiled_kernels, expect_job
from gpuloader._table import Array, Field
from gpuloader._table.devices import device_of, namespace_of, to_device, to_device_unpooled
from gpuloader._table.nesting import as_single_array, nulls_of

# A dict is quicker than a kernel for so few values, and takes some 100 bytes for each key.
_FEW_VALUES = 32
_MAX_KEYS_IN_DICT = 1 << 16
_TEXT_BYTES_IN_WORD = 7


class _SortedKeys(NamedTuple):
    """The keys on a GPU in ascending order, and the position that each has in the index."""

    keys: Array
    positions: Array


def as_keys(values: Any, what: str) -> pa.Array:
    """Convert integers or text to an Arrow array of int64, uint64, large strings or large binary.

    `what` names the values in errors.
    """
    try:
        array = _as_arrow_array(values)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise TypeError(f"{what} must be a list of integers or of strings ({error})") from None
    found = array.type
    if found == pa.uint64():
        return array
    if pa.types.is_integer(found) or pa.types.is_boolean(found) or pa.types.is_null(found):
        return array.cast(pa.int64())
    if found in (pa.string(), pa.large_string(), pa.string_view()):
        return array.cast(pa.large_string())
    if found in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return array.cast(pa.large_binary())
    raise TypeError(f"{what} must be integers or strings, not {found}")


def _as_arrow_array(values: Any) -> pa.Array:
    if isinstance(values, str | bytes | set | Mapping):
        raise TypeError(f"it is a {type(values).__name__}")
    if hasattr(values, "__cuda_array_interface__"):
        values = values.get()
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = pa.array(values)
    return as_single_array(values) if isinstance(values, pa.ChunkedArray) else values


def key_type(field: Field) -> pa.DataType:
    """Return the Arrow type that `as_keys` gives for the values of a column."""
    if field.is_text:
        return pa.large_string() if field.kind == "string" else pa.large_binary()
    return pa.uint64() if field.dtype == np.uint64 else pa.int64()


def first_repeat(keys: pa.Array) -> int | None:
    """Return the position of the first key that equals an earlier one, or None if none does."""
    if len(keys.unique()) == len(keys):
        return None
    # Keys get their codes in order of first appearance. So up to the first repeat, each key's code
    # is its position.
    codes = keys.dictionary_encode().indices.to_numpy()
    return int((codes != np.arange(len(keys))).argmax())


class Index:
    """Finds the positions of values among some distinct keys.

    It keeps a hash table on the host, and a sorted copy of the keys on each GPU that needs one.
    Arrow's `index_in` would build its table anew for every block.

    Args:
        what: The name of the keys in errors.
        are_distinct: Whether the caller has already checked that no key is repeated.
    """

    def __init__(self, keys: pa.Array, what: str, are_distinct: bool = False) -> None:
        if keys.null_count:
            raise ValueError(f"{what} has a null; leave it out")
        repeat = None if are_distinct else first_repeat(keys)
        if repeat is not None:
            key = keys[repeat].as_py()
            raise DataError(f"{what} has {key!r} more than once; each needs one id")
        self.keys = keys
        self._what = what
        # Each of these is made when it is first needed.
        self._hash_table: Array | None = None
        self._key_addresses = (0, 0)
        self._position_by_key: dict[Any, int] | None = None
        self._sorted_by_gpu: dict[int, _SortedKeys] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.keys, self._what, True)

    def accepts(self, field: Field) -> bool:
        """Return whether a column's values have the type of the keys."""
        return not len(self.keys) or key_type(field) == self.keys.type

    def prepare_for_few_values(self) -> None:
        """Make small lookups quick, for serving. Arrow would hash all the keys for each request."""
        if len(self.keys) > _MAX_KEYS_IN_DICT:
            expect_job(LARGE_JOB_BYTES)  # switches to the kernels
        elif self._position_by_key is None:
            keys = self.keys.to_pylist()
            self._position_by_key = {key: position for position, key in enumerate(keys)}

    def find(self, values: Array, first_id: int, absent: int) -> Array:
        """Return an int64 for each flat value: `first_id` plus its position, or else `absent`."""
        is_text = isinstance(values, pa.Array)
        if not len(self.keys):
            xp = np if is_text else namespace_of(values)
            return xp.full(len(values), absent, np.int64)
        device = None if is_text else device_of(values)
        if device is not None:
            return self._find_on_gpu(values, device, first_id, absent)
        positions = self._position_by_key
        if positions is not None and len(values) <= _FEW_VALUES:
            keys = values.to_pylist() if is_text else values.tolist()
            ids = [first_id + positions[key] if key in positions else absent for key in keys]
            return np.array(ids, np.int64)
        # Arrow would hash all the keys for each call, so they count towards the size of the job.
        # If there is a hash table, the kernels are in use already.
        job_bytes = values.nbytes + self.keys.nbytes if self._hash_table is None else 0
        kernels = compiled_kernels(job_bytes)
        if kernels is None:
            return self._find_with_arrow(values, first_id, absent)
        return self._find_with_kernels(kernels, values, first_id, absent)

    def _find_with_kernels(
        self, kernels: ModuleType, values: Array, first_id: int, absent: int
    ) -> Array:
        if self._hash_table is None:
            self._build_hash_table(kernels)
        if not isinstance(values, pa.Array):
            ids = empty((len(values),), np.int64)
            words = np.ascontiguousarray(values.astype(np.int64, copy=False))
            kernels.find_words(self._hash_table, address_of(words), first_id, absent, ids)
            return ids
        words, positions = empty((2, len(values)), np.int64)
        text = _text_addresses(values)
        kernels.text_to_words(*text, words)
        adds_keys = False
        kernels.find_text(
            self._hash_table, words, *text, *self._key_addresses, adds_keys, positions
        )
        ids = np.where(positions < 0, absent, positions + first_id)
        if values.null_count:
            ids[nulls_of(values)] = absent
        return ids

    def _build_hash_table(self, kernels: ModuleType) -> None:
        if pa.types.is_integer(self.keys.type):
            words = _words(kernels, self.keys.to_numpy())
        else:
            words = _words(kernels, self.keys)
            self._key_addresses = _text_addresses(self.keys)
        hash_table = _empty_hash_table(len(self.keys))
        kernels.insert_words(hash_table, words)
        self._hash_table = hash_table  # last, since other threads use it as soon as it is set

    def _find_with_arrow(self, values: Array, first_id: int, absent: int) -> Array:
        import pyarrow.compute as pc

        if not isinstance(values, pa.Array):
            values = pa.array(values.astype(self.keys.type.to_pandas_dtype(), copy=False))
        positions = pc.index_in(values, self.keys).fill_null(-1).to_numpy().astype(np.int64)
        return np.where(positions < 0, absent, positions + first_id)

    def _find_on_gpu(self, values: Array, device: int, first_id: int, absent: int) -> Array:
        if device not in self._sorted_by_gpu:
            keys = self.keys.to_numpy()
            order = np.argsort(keys)
            self._sorted_by_gpu[device] = _SortedKeys(
                to_device_unpooled(keys[order], device), to_device_unpooled(order, device)
            )
        sorted_keys, positions = self._sorted_by_gpu[device]
        xp = namespace_of(values)
        values = values.astype(sorted_keys.dtype, copy=False)
        nearest = xp.minimum(xp.searchsorted(sorted_keys, values), len(sorted_keys) - 1)
        return xp.where(sorted_keys[nearest] == values, positions[nearest] + first_id, absent)


def count_text(text: pa.Array, weights: Array | None) -> pa.Table:
    """Count the distinct values of text that has no nulls, as the columns `value` and `count`."""
    kernels = compiled_kernels(text.nbytes)
    if kernels is None:
        encoded = text.dictionary_encode()
        counts = np.bincount(encoded.indices.to_numpy(), weights, len(encoded.dictionary))
        return pa.table({"value": encoded.dictionary, "count": counts.astype(np.int64)})
    hash_table = _empty_hash_table(len(text) * 2 // 3)  # has room even if all are distinct
    # The text is looked up in itself, which gives each value the position where it first occurs.
    first_positions = empty((len(text),), np.int64)
    addresses = _text_addresses(text)
    words = _words(kernels, text)
    adds_keys = True
    kernels.find_text(hash_table, words, *addresses, *addresses, adds_keys, first_positions)
    counts = np.bincount(first_positions, weights)
    distinct = np.flatnonzero(counts)
    return pa.table({"value": text.take(distinct), "count": counts[distinct].astype(np.int64)})


def argsort_keys(keys: pa.Array) -> Array:
    """Return the indices that sort distinct keys."""
    import pyarrow.compute as pc

    if pa.types.is_integer(keys.type):
        return np.argsort(keys.to_numpy())
    kernels = compiled_kernels(keys.nbytes)
    if kernels is None:
        return pc.sort_indices(keys).to_numpy().astype(np.int64)
    # Arrow compares text slowly, and short text sorts as its words do. So the keys are sorted by
    # the words of their prefixes, and Arrow only breaks the ties.
    prefixes = pc.binary_slice(keys.cast(pa.large_binary()), 0, _TEXT_BYTES_IN_WORD)
    words = _words(kernels, prefixes)
    order = np.argsort(words)
    equals_next = np.diff(words[order]) == 0
    tied = np.flatnonzero(np.r_[equals_next, False] | np.r_[False, equals_next])
    tied_indices = order[tied]
    order[tied] = tied_indices[pc.sort_indices(keys.take(tied_indices)).to_numpy()]
    return order


def first_flagged_value(values: Array, flags: Array) -> Any:
    """Return the first value whose flag is True as a Python object, for an error message."""
    value = values[int(to_device(flags, None).argmax())]
    return value.as_py() if isinstance(values, pa.Array) else value.item()


def _empty_hash_table(key_count: int) -> Array:
    """Return a table that `key_count` keys fill less than half. A slot is a word and a position."""
    slot_count = 2 * 2 ** key_count.bit_length()
    slots = empty((slot_count, 2), np.int64)
    slots.fill(-1)
    return slots


def _words(kernels: ModuleType, values: Array) -> Array:
    """Return the word of each integer or text value."""
    if not isinstance(values, pa.Array):
        return values.astype(np.int64)
    words = empty((len(values),), np.int64)
    kernels.text_to_words(*_text_addresses(values), words)
    return words


def _text_addresses(text: pa.Array) -> tuple[int, int]:
    """Return the addresses of the bytes and of the offsets. Neither is read if there is no text."""
    _, offsets, data = text.buffers()
    data_address = data.address if data else 0
    offsets_address = offsets.address + 8 * text.offset if offsets else 0
    return data_address, offsets_address
