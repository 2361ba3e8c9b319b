"""The kernels behind `Hash`. `_table/rows/hashing.py` has the same in NumPy."""

from __future__ import annotations

from numba import int64, uint64

from gpuloader._kernels.compiler import kernel
from gpuloader._kernels.intrinsics import array_at, load_byte, shift_right_logical
from gpuloader._kernels.records import Int64s
from gpuloader._plan.random import FNV_BASIS, FNV_PRIME, SPLITMIX64_MULTIPLIERS


@kernel
def hash_text(data: int, offsets_address: int, out: Int64s) -> None:
    """Write the 64-bit FNV-1a hash of each string.

    The caller must ensure that there is one more int64 offset than results, all within `data`.
    """
    offsets = array_at(offsets_address, len(out) + 1, int64)
    for i in range(len(out)):
        state = uint64(FNV_BASIS)
        for address in range(data + offsets[i], data + offsets[i + 1]):
            state = (state ^ uint64(load_byte(address))) * uint64(FNV_PRIME)
        out[i] = int64(state)


@kernel
def mix_words(words: Int64s, key: int, buckets: int) -> None:
    """Add `key` to each word and apply SplitMix64's finaliser, in place.

    If `buckets` is not 0, each result is then reduced to its unsigned remainder by `buckets`.
    """
    for i in range(len(words)):
        word = words[i] + key
        word ^= shift_right_logical(word, 30)
        word = int64(uint64(word) * uint64(SPLITMIX64_MULTIPLIERS[0]))
        word ^= shift_right_logical(word, 27)
        word = int64(uint64(word) * uint64(SPLITMIX64_MULTIPLIERS[1]))
        words[i] = word ^ shift_right_logical(word, 31)
    if buckets:
        for i in range(len(words)):
            words[i] = int64(uint64(words[i]) % uint64(buckets))
