"""The values of one page, in each encoding that the decoder takes.

A page's values lie between `at` and `stop`. It has `total` of them, of which the first `skip` are
passed over and the next `count`, at least one, are wanted. Each function returns a status.
"""

from __future__ import annotations

from typing import Any

from numba import int32, int64, uint8, uint32

from gpuloader._kernels.compiler import subroutine
from gpuloader._kernels.intrinsics import array_at, copy_bytes, load, move_16
from gpuloader._kernels.parquet.convert import convert
from gpuloader._kernels.parquet.delta import decode_deltas
from gpuloader._kernels.parquet.hybrid import decode_levels, unpack_bits
from gpuloader._kernels.parquet.records import (
    BOOLEAN,
    BYTE_STREAM_SPLIT,
    DAMAGED,
    DELTA_BINARY_PACKED,
    DELTA_BYTE_ARRAY,
    DELTA_LENGTH_BYTE_ARRAY,
    INT32,
    INT64,
    NEEDS_MORE_ROOM,
    OK,
    PLAIN,
    RLE,
    UINT32,
    UNFIT_VALUE,
    UNKNOWN_ENCODING,
)


@subroutine
def decode_numbers(
    leaf: Any,
    encoding: int,
    at: int,
    stop: int,
    wanted: tuple[int, int, int],
    stored: int,
    out: int,
) -> int:
    """Write them to `out`, converted. `stored` is scratch space, of 16 bytes for each value."""
    (total, skip, count), width = wanted, leaf.stored_width
    is_integer = leaf.stored_type in (INT32, UINT32, INT64)
    if leaf.stored_type == BOOLEAN and encoding == PLAIN:
        if at + (total + 7 >> 3) > stop:
            return DAMAGED
        unpack_bits(at, skip + count, stored)
    elif leaf.stored_type == BOOLEAN and encoding == RLE:
        end = at + 4 + load(at, uint32(0))
        if end > stop or not decode_levels(at + 4, end, 1, skip + count, stored):
            return DAMAGED
    elif encoding == PLAIN:
        if at + total * width > stop:
            return DAMAGED
        stored = at
    elif encoding == BYTE_STREAM_SPLIT and leaf.stored_type != BOOLEAN:
        if at + total * width != stop:
            return DAMAGED
        _join_streams(at + skip, total, width, count, stored + skip * width)
    elif encoding == DELTA_BINARY_PACKED and is_integer:
        if decode_deltas(at, stop, 8 * width, total, stored) > stop:
            return DAMAGED
        if width == 4:
            wide = array_at(stored, total, int64(0))
            stored += 8 * total
            narrow = array_at(stored, total, int32(0))
            for i in range(total):
                narrow[i] = wide[i]
    else:
        return UNKNOWN_ENCODING
    return OK if convert(leaf, stored + skip * width, count, out) else UNFIT_VALUE


@subroutine
def _join_streams(at: int, total: int, width: int, count: int, out: int) -> None:
    """`BYTE_STREAM_SPLIT` stores every value's first byte, then every second byte, and so on."""
    if width == 4:
        words = array_at(out, count, uint32(0))
        for i in range(count):
            words[i] = _four_bytes(at + i, total)
    elif width == 8:
        long_words = array_at(out, count, int64(0))
        for i in range(count):
            long_words[i] = (
                _four_bytes(at + i, total) | _four_bytes(at + i + 4 * total, total) << 32
            )
    else:
        joined = array_at(out, count * width, uint8(0))
        for byte in range(width):
            stream = array_at(at + byte * total, count, uint8(0))
            for i in range(count):
                joined[i * width + byte] = stream[i]


@subroutine
def _four_bytes(at: int, stride: int) -> int:
    low = int64(load(at, uint8(0))) | int64(load(at + stride, uint8(0))) << 8
    high = int64(load(at + 2 * stride, uint8(0))) | int64(load(at + 3 * stride, uint8(0))) << 8
    return low | high << 16


@subroutine
def append_byte_arrays(
    leaf: Any,
    encoding: int,
    at: int,
    stop: int,
    wanted: tuple[int, int, int],
    stored: int,
    entries: Any,
    text: Any,
) -> int:
    """Add the first `skip + count` to the `entries`, which are offsets into the buffer `text`.

    `entries` must have room for them. `stored` is scratch space, of 16 bytes for each value.
    """
    total, count = wanted[0], wanted[1] + wanted[2]
    lengths, prefixes = array_at(stored, total, total), array_at(stored + 8 * total, total, total)
    if encoding == DELTA_BYTE_ARRAY:
        at = decode_deltas(at, stop, 32, total, stored + 8 * total)
    if encoding in (DELTA_BYTE_ARRAY, DELTA_LENGTH_BYTE_ARRAY):
        at = decode_deltas(at, stop, 32, total, stored)
    elif encoding != PLAIN:
        return UNKNOWN_ENCODING

    ends = array_at(entries.address + 8 * (entries.length + 1), count, total)
    origin, capacity, fixed_length = text.address, text.capacity, leaf.stored_width
    end = previous = text.length
    for i in range(count):
        if at > stop:
            return DAMAGED
        if encoding != PLAIN:
            length = int64(int32(lengths[i]))
        elif fixed_length:
            length = fixed_length
        else:
            length, at = int64(load(at, int32(0))), at + 4
        prefix = int64(int32(prefixes[i])) if encoding == DELTA_BYTE_ARRAY else 0
        if length < 0 or at + length > stop or not 0 <= prefix <= end - previous:
            return DAMAGED
        if fixed_length and prefix + length != fixed_length:
            return DAMAGED
        if end + prefix + length > capacity:
            return NEEDS_MORE_ROOM
        if prefix:
            copy_bytes(origin + end, origin + previous, prefix)
        copy_text(origin + end + prefix, at, length)
        previous, end, at = end, end + prefix + length, at + length
        ends[i] = end
    entries.length, text.length = entries.length + count, end
    return OK


@subroutine
def copy_text(target: int, source: int, length: int) -> None:
    """Both buffers must have their slack."""
    if length <= 16:
        move_16(target, source)
    else:
        copy_bytes(target, source, length)
