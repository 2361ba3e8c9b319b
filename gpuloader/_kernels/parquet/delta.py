"""The encoding `DELTA_BINARY_PACKED`, which also holds the lengths of delta-encoded byte arrays.

    values    := header block*
    header    := varint(block_size) varint(num_miniblocks) varint(total_count) zigzag(first_value)
    block     := zigzag(min_delta) byte(bit_width){num_miniblocks} miniblock*
    miniblock := block_size / num_miniblocks numbers of bit_width bits, lowest bit first

Each value after the first is the one before it, plus `min_delta`, plus its number in the miniblock.
"""

from __future__ import annotations

from numba import int64

from gpuloader._kernels.compiler import subroutine
from gpuloader._kernels.intrinsics import array_at, load, load_byte, shift_right_logical
from gpuloader._kernels.parquet.varint import read_varint, read_zigzag

_MAX_BLOCK_SIZE = 1 << 24


@subroutine
def decode_deltas(address: int, stop: int, max_bit_width: int, count: int, out: int) -> int:
    """Write the values as int64, and return the address after them.

    That is past `stop` if they are malformed, or if there are not exactly `count`. The caller must
    ensure that `count` is at least 1, and that `out` has room for that many.
    """
    block_size, address = read_varint(address, stop)
    num_miniblocks, address = read_varint(address, stop)
    total_count, address = read_varint(address, stop)
    value, address = read_zigzag(address, stop)
    if total_count != count or not 0 < num_miniblocks <= block_size <= _MAX_BLOCK_SIZE:
        return stop + 1
    # The format has a multiple of 128 values in a block, and of 32 in a miniblock.
    if block_size % 128 or block_size % (32 * num_miniblocks):
        return stop + 1

    miniblock_size = block_size // num_miniblocks
    values = array_at(out, count, int64)
    values[0] = value
    done = 1
    while done < count:
        min_delta, bit_widths = read_zigzag(address, stop)
        address = bit_widths + num_miniblocks
        for miniblock in range(num_miniblocks):
            if done == count or address > stop:
                break
            bit_width = load_byte(bit_widths + miniblock)
            packed = address
            address += (miniblock_size // 8) * bit_width
            if address > stop or bit_width > max_bit_width:
                return stop + 1
            mask = shift_right_logical(-1, 64 - bit_width) if bit_width else 0
            target = values[done : done + miniblock_size]
            for i in range(len(target)):
                first_bit = i * bit_width
                first_byte = packed + (first_bit >> 3)
                shift = first_bit & 7
                bits = shift_right_logical(load(first_byte, int64), shift)
                if bit_width + shift > 64:  # it reaches into a ninth byte
                    bits |= load_byte(first_byte + 8) << (64 - shift)
                value += min_delta + (bits & mask)
                target[i] = value
            done += len(target)
        if address > stop:
            break
    return address
