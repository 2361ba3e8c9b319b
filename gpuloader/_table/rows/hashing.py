"""64-bit hashes of values, which are the same in every process, release and device."""

from __future__ import annotations

from types import ModuleType

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import address_of, empty
from gpuloader._kernels import compiled_kernels
from gpuloader._plan.random import FNV_BASIS, FNV_PRIME, SPLITMIX64_MULTIPLIERS, derive_keys
from gpuloader._table import Array
from gpuloader._table.devices import namespace_of
from gpuloader._table.floats import cast_exactly
from gpuloader._table.nesting import nulls_of
from gpuloader._table.text import text_buffers

_FEW_VALUES = 32
_FLOAT64_PRECISION = 53  # bits


def hash_values(values: Array, *purpose: int | str, buckets: int = 0) -> Array:
    """Return a uint64 hash of each value, modulo `buckets` unless that is 0.

    `purpose` seeds the hash. Equal integers hash alike whatever their dtypes, as do equal floats.
    """
    is_on_host = isinstance(values, pa.Array | np.ndarray)
    kernels = compiled_kernels(values.nbytes) if is_on_host else None
    # Each value first becomes a uint64 word, in a new array. Equal values get equal words.
    if isinstance(values, pa.Array):
        words = _text_words(values, kernels)
    elif values.dtype.kind == "f":
        floats = cast_exactly(values, np.float64) + 0.0  # turns -0.0 into 0.0
        is_nan = floats != floats
        floats = namespace_of(values).where(is_nan, np.nan, floats)  # one bit pattern for all NaNs
        words = floats.view(np.uint64)
    else:
        words = values.astype(np.uint64)

    high, low = derive_keys(*purpose)[:2]
    key = (high << 32) | low
    if kernels:
        words = np.ascontiguousarray(words)
        signed_key, signed_buckets = np.array([key, buckets], np.uint64).view(np.int64).tolist()
        kernels.mix_words(words.reshape(-1).view(np.int64), signed_key, signed_buckets)
        return words
    # This is SplitMix64's finaliser, which is one to one.
    words = words + np.uint64(key)
    for shift, multiplier in zip((30, 27), SPLITMIX64_MULTIPLIERS, strict=True):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(multiplier)
    words = words ^ (words >> np.uint64(31))
    return words % np.uint64(buckets) if buckets else words


def _text_words(text: pa.Array, kernels: ModuleType | None) -> Array:
    """Return the FNV-1a hash of each value's bytes, and 0 for a null."""
    data, offsets = text_buffers(text)
    words = empty((len(text),), np.uint64)
    if kernels:
        kernels.hash_text(address_of(data), address_of(offsets), words.view(np.int64))
    else:
        _hash_text_with_numpy(data, offsets, words)
    if (nulls := nulls_of(text)) is not None:
        words[nulls] = 0
    return words


def _hash_text_with_numpy(data: Array, offsets: Array, words: Array) -> None:
    """Fill `words` with the FNV-1a hashes of text, without the kernels.

    It hashes one byte of every value at a time, until so few are left that Python is quicker.
    """
    words[:] = FNV_BASIS
    lengths = np.diff(offsets)
    position = 0
    unfinished = np.flatnonzero(lengths)
    while len(unfinished) > _FEW_VALUES:
        next_bytes = data[offsets[unfinished] + position]
        words[unfinished] = (words[unfinished] ^ next_bytes) * np.uint64(FNV_PRIME)
        position += 1
        unfinished = unfinished[lengths[unfinished] > position]
    for index in unfinished.tolist():
        word = int(words[index])
        for byte in data[offsets[index] + position : offsets[index + 1]].tobytes():
            word = ((word ^ byte) * FNV_PRIME) % 2**64
        words[index] = word


def hash_to_unit_interval(values: Array, *purpose: int | str) -> Array:
    """Hash each value to a float that is at least 0 and below 1."""
    top_bits = hash_values(values, *purpose) >> np.uint64(64 - _FLOAT64_PRECISION)
    return top_bits / float(1 << _FLOAT64_PRECISION)
