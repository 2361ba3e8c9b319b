"""Kernels that find which row of which piece comes at each position of a window.

`Permutation` in `_plan/random.py` is the plain reference. It is a Feistel network over a position's
two digits: a low one of `low_bits` bits, and a high one below `height`.
"""

from __future__ import annotations

from numba import uint32, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import array_at, stack_scratch
from gpuloader._kernels.records import Int64s, UInt32s
from gpuloader._plan.random import MULTIPLIERS, ROUNDS

_TILE_POSITIONS = 512  # permuted at a time, so that the rounds work in the first-level cache


@subroutine
def _hash16(counter: int, key: int) -> int:
    """Return the plan's `hash16` of one counter, as uint32."""
    mixed = uint32(uint32(counter ^ key) * uint32(MULTIPLIERS[0]))
    mixed = uint32(mixed ^ (mixed >> 15))
    mixed = uint32(mixed * uint32(MULTIPLIERS[1]))
    return uint32(mixed >> 16)


@subroutine
def _scramble(highs: Array, lows: Array, keys: Array, low_bits: int, height: int) -> None:
    """Run the Feistel network on the digits of some positions, in place."""
    # Every step is cut to 32 bits, and the rounds are the outer loop, so that it vectorises.
    low_mask = uint32((1 << low_bits) - 1)
    modulus = uint32(height)
    for index in range(0, ROUNDS, 2):
        high_key, low_key = keys[index], keys[index + 1]
        for i in range(len(lows)):
            step = uint32(_hash16(lows[i], high_key) * modulus) >> 16
            high = uint32(highs[i] + step)
            # This is `high % modulus` with no division: a negative difference wraps to a large one.
            high = min(high, uint32(high - modulus))
            highs[i] = high
            lows[i] = uint32(lows[i] + _hash16(high, low_key)) & low_mask


@kernel
def permute(size: int, keys: UInt32s, low_bits: int, height: int, start: int, out: UInt32s) -> None:
    """Write `Permutation.at` of the positions from `start` on.

    The caller must ensure that they are all below `size`, and that there are `ROUNDS` keys.
    """
    highs = array_at(stack_scratch(), _TILE_POSITIONS, uint32)
    low_mask = (1 << low_bits) - 1
    for first in range(0, len(out), _TILE_POSITIONS):
        items = out[first : first + _TILE_POSITIONS]
        lows = items  # the output holds the low digits until the high ones are added
        for i in range(len(items)):
            position = start + first + i
            highs[i] = position >> low_bits
            lows[i] = position & low_mask
        _scramble(highs[: len(items)], lows, keys, low_bits, height)
        max_item = 0
        for i in range(len(items)):
            items[i] = lows[i] + (highs[i] << low_bits)
            max_item = max(max_item, items[i])
        if max_item < size:
            continue

        # An item that falls outside is fed back in until it lands inside.
        for i in range(len(items)):
            while items[i] >= size:
                lows[i] = items[i] & low_mask
                _scramble(highs[i : i + 1], lows[i : i + 1], keys, low_bits, height)
                items[i] = lows[i] + (highs[i] << low_bits)


@kernel
def locate(starts: Int64s, guesses: Int64s, shift: int, rows: UInt32s, pieces: UInt32s) -> None:
    """Write the piece of each of a window's `rows`, and make the row relative to that piece.

    `starts` has each piece's first row, and then the end. The caller must ensure that every row is
    below that end, and that `guesses[row >> shift]` is no later than the row's piece.
    """
    for i in range(len(rows)):
        row = rows[i]
        piece = guesses[uint64(row >> shift)]
        while row >= starts[uint64(piece + 1)]:
            piece += 1
        pieces[i] = piece
        rows[i] = row - starts[uint64(piece)]
