"""The kernels behind `Hash`. `_table/rows/hashing.py` has the same in NumPy."""

from __future__ import annotations

from numpy import int64, uint64

from gpuloader._kernels.compiler import kernel
from gpuloader._kernels.intrinsics import array_at, byte_at, shift_right
from gpuloader._kernels.records import Int64s
from gpuloader._plan.random import FNV_BASIS, FNV_PRIME, SPLIT_MIX


@kernel
def hash_text(data: int, offsets: int, out: Int64s) -> None:
    """FNV-1a, of 64 bits. There must be one more offset than results, all within `data`."""
    borders = array_at(offsets, len(out) + 1, data)
    for i in range(len(out)):
        state = uint64(FNV_BASIS)
        for at in range(data + borders[i], data + borders[i + 1]):
            state = (state ^ uint64(byte_at(at))) * uint64(FNV_PRIME)
        out[i] = int64(state)


@kernel
def mix_words(words: Int64s, key: int, buckets: int) -> None:
    """SplitMix64's finaliser, in place. Unless `buckets` is 0, the remainder by it is kept."""
    for i in range(len(words)):
        word = words[i] + key
        word = int64(uint64(word ^ shift_right(word, 30)) * uint64(SPLIT_MIX[0]))
        word = int64(uint64(word ^ shift_right(word, 27)) * uint64(SPLIT_MIX[1]))
        words[i] = word ^ shift_right(word, 31)
    if buckets:
        for i in range(len(words)):
            words[i] = int64(uint64(words[i]) % uint64(buckets))
