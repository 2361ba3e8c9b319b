"""The encoding `DELTA_BINARY_PACKED`, which also holds the lengths of delta-encoded byte arrays.

numbers := header block*
header  := varint(block size) varint(miniblocks in a block) varint(count) zigzag(first number)
block   := zigzag(least delta) bit width of each miniblock, miniblock*
"""

from __future__ import annotations

from numpy import int64

from gpuloader._kernels.compiler import subroutine
from gpuloader._kernels.intrinsics import array_at, byte_at, load, shift_right
from gpuloader._kernels.parquet.hybrid import varint

_MAX_BLOCK_SIZE = 1 << 24


@subroutine
def zigzag(at: int, stop: int) -> tuple[int, int]:
    """As `varint`, for a number with a sign."""
    number, at = varint(at, stop)
    return shift_right(number, 1) ^ -(number & 1), at


@subroutine
def decode_deltas(at: int, stop: int, max_bit_width: int, count: int, out: int) -> int:
    """Write the numbers as int64. There must be `count`, and it must be at least one.

    Returns the address after them, which is past `stop` if they are unsound.
    """
    block_size, at = varint(at, stop)
    miniblocks, at = varint(at, stop)
    total, at = varint(at, stop)
    number, at = zigzag(at, stop)
    if total != count or not 0 < miniblocks <= block_size <= _MAX_BLOCK_SIZE:
        return stop + 1
    if block_size % 128 or block_size % (32 * miniblocks):
        return stop + 1
    miniblock_size, numbers = block_size // miniblocks, array_at(out, count, count)
    numbers[0], done = number, 1
    while done < count:
        least, bit_widths = zigzag(at, stop)
        at = bit_widths + miniblocks
        for miniblock in range(miniblocks):
            if done == count or at > stop:
                break
            bit_width, packed = byte_at(bit_widths + miniblock), at
            at += miniblock_size // 8 * bit_width
            if at > stop or bit_width > max_bit_width:
                return stop + 1
            mask = shift_right(-1, 64 - bit_width) if bit_width else 0
            target = numbers[done : done + miniblock_size]
            for i in range(len(target)):
                address, shift = packed + (i * bit_width >> 3), i * bit_width & 7
                bits = shift_right(load(address, int64(0)), shift)
                if bit_width + shift > 64:
                    bits |= byte_at(address + 8) << 64 - shift
                number += least + (bits & mask)
                target[i] = number
            done += len(target)
        if at > stop:
            break
    return at
