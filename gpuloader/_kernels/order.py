"""Which row of which piece comes at each position of a window."""

from __future__ import annotations

from typing import Any

from numpy import uint32, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import array_at, scratch
from gpuloader._kernels.records import Int64s, UInt32s
from gpuloader._plan.random import MULTIPLIERS, ROUNDS

_AT_ONCE = 512  # positions, so that the rounds work in the nearest cache


@subroutine
def _hash16(counter: Any, key: Any) -> Any:
    mixed = uint32(uint32(counter ^ key) * uint32(MULTIPLIERS[0]))
    return uint32(uint32(uint32(mixed ^ mixed >> 15) * uint32(MULTIPLIERS[1])) >> 16)


@subroutine
def _scramble(highs: Array, lows: Array, keys: Array, low_bits: int, height: int) -> None:
    # Every step is cut to 32 bits, and the rounds are the outer loop, so that it vectorises.
    mask, limit = uint32((1 << low_bits) - 1), uint32(height)
    for index in range(0, ROUNDS, 2):
        high_key, low_key = keys[index], keys[index + 1]
        for i in range(len(lows)):
            high = uint32(highs[i] + (uint32(_hash16(lows[i], high_key) * limit) >> 16))
            highs[i] = high = min(high, uint32(high - limit))
            lows[i] = uint32(lows[i] + _hash16(high, low_key)) & mask


@kernel
def permute(size: int, keys: UInt32s, low_bits: int, height: int, start: int, out: UInt32s) -> None:
    """`Permutation.at` for the positions from `start` on, which must be below `size`."""
    highs, mask = array_at(scratch(), _AT_ONCE, uint32(0)), (1 << low_bits) - 1
    for first in range(0, len(out), _AT_ONCE):
        lows = out[first : first + _AT_ONCE]
        for i in range(len(lows)):
            highs[i], lows[i] = start + first + i >> low_bits, start + first + i & mask
        _scramble(highs[: len(lows)], lows, keys, low_bits, height)
        highest = 0
        for i in range(len(lows)):
            lows[i] += highs[i] << low_bits
            highest = max(highest, lows[i])
        for i in range(len(lows) if highest >= size else 0):
            while lows[i] >= size:
                lows[i] &= mask
                _scramble(highs[i : i + 1], lows[i : i + 1], keys, low_bits, height)
                lows[i] += highs[i] << low_bits


@kernel
def locate(starts: Int64s, guesses: Int64s, shift: int, rows: UInt32s, pieces: UInt32s) -> None:
    """Turn window `rows` into rows of `pieces`.

    Every row must be below `starts[-1]`, and `guesses[row >> shift]` no later than its piece.
    """
    for i in range(len(rows)):
        row = rows[i]
        piece = guesses[uint64(row >> shift)]
        while row >= starts[uint64(piece + 1)]:
            piece += 1
        pieces[i] = piece
        rows[i] = row - starts[uint64(piece)]
