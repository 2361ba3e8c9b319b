"""64-bit hashes of values, the same in every process, release and device."""

from __future__ import annotations

from types import ModuleType

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import address_of, empty
from gpuloader._kernels import compiled_kernels
from gpuloader._plan.random import FNV_BASIS, FNV_PRIME, SPLIT_MIX, derive_keys
from gpuloader._table import Array
from gpuloader._table.devices import namespace_of
from gpuloader._table.floats import cast_exactly
from gpuloader._table.nesting import nulls_of
from gpuloader._table.text import bytes_of

_FEW_VALUES = 32


def hash_values(values: Array, *purpose: int | str, buckets: int = 0) -> Array:
    """As uint64, and below `buckets` unless that is 0.

    An integer's hash does not depend on its dtype, nor a float's on its own.
    """
    is_text = isinstance(values, pa.Array)
    kernels = compiled_kernels(values.nbytes) if is_text or isinstance(values, np.ndarray) else None
    if is_text:
        words = _text_words(values, kernels)
    elif values.dtype.kind == "f":
        floats = cast_exactly(values, np.float64) + 0.0  # makes one zero of the two
        words = namespace_of(values).where(floats != floats, np.nan, floats).view(np.uint64)
    else:
        words = values.astype(np.uint64)
    high, low = derive_keys(*purpose)[:2]
    key = high << 32 | low
    if kernels:
        words = np.ascontiguousarray(words)
        signed_key, signed_buckets = np.array([key, buckets], np.uint64).view(np.int64).tolist()
        kernels.mix_words(words.reshape(-1).view(np.int64), signed_key, signed_buckets)
        return words
    # SplitMix64's finaliser, which is one to one.
    words = words + np.uint64(key)
    for shift, multiplier in zip((30, 27), SPLIT_MIX, strict=True):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(multiplier)
    words = words ^ (words >> np.uint64(31))
    return words % np.uint64(buckets) if buckets else words


def _text_words(text: pa.Array, kernels: ModuleType | None) -> Array:
    """FNV-1a of each value's bytes, and 0 for a null."""
    data, offsets = bytes_of(text)
    words = empty((len(text),), np.uint64)
    if kernels:
        kernels.hash_text(address_of(data), address_of(offsets), words.view(np.int64))
    else:
        _hash_text_with_numpy(data, offsets, words)
    if (nulls := nulls_of(text)) is not None:
        words[nulls] = 0
    return words


def _hash_text_with_numpy(data: Array, offsets: Array, words: Array) -> None:
    """A byte of every value at a time, until so few go on that Python is the quicker."""
    words[:] = FNV_BASIS
    lengths, done = np.diff(offsets), 0
    unfinished = np.flatnonzero(lengths)
    while len(unfinished) > _FEW_VALUES:
        words[unfinished] = (words[unfinished] ^ data[offsets[unfinished] + done]) * np.uint64(
            FNV_PRIME
        )
        done += 1
        unfinished = unfinished[lengths[unfinished] > done]
    for index in unfinished.tolist():
        word = int(words[index])
        for byte in data[offsets[index] + done : offsets[index + 1]].tobytes():
            word = (word ^ byte) * FNV_PRIME % 2**64
        words[index] = word


def hash_to_unit_interval(values: Array, *purpose: int | str) -> Array:
    """For each value, a number from 0 up to 1."""
    return (hash_values(values, *purpose) >> np.uint64(11)) / float(1 << 53)
