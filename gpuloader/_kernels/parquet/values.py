"""The values of one page, in each encoding that the decoder takes but dictionary indices.

    PLAIN, booleans         := one bit for each, lowest bit first
    PLAIN, byte arrays      := (int32(length) byte{length})*, with no lengths if they are fixed
    PLAIN, any other type   := the values, end to end
    RLE, booleans           := uint32(size) runs                                     hybrid.py
    BYTE_STREAM_SPLIT       := every value's first byte, then every second byte, and so on
    DELTA_BINARY_PACKED     := deltas(values)                                        delta.py
    DELTA_LENGTH_BYTE_ARRAY := deltas(lengths) the bytes of all the values
    DELTA_BYTE_ARRAY        := deltas(prefix lengths) deltas(suffix lengths) the suffixes' bytes

A prefix is the start of the value before. Nulls are not stored. The caller must ensure that at
least one value is wanted, and that `scratch` has 16 bytes for each value of the page.
"""

from __future__ import annotations

from typing import NamedTuple

from numba import int32, int64, uint8, uint32

from gpuloader._kernels.compiler import subroutine
from gpuloader._kernels.intrinsics import array_at, copy_bytes, load, load_byte, move_16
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
    UNKNOWN_ENCODING,
    VALUE_DOES_NOT_FIT,
    BufferRecord,
    LeafRecord,
)

_LENGTH_BIT_WIDTH = 32  # of a byte array


class StoredCounts(NamedTuple):
    """A page stores `total` values. The first `skipped` are passed over, and `wanted` follow."""

    total: int
    skipped: int
    wanted: int


@subroutine
def decode_numbers(
    leaf: LeafRecord,
    encoding: int,
    start: int,
    stop: int,
    counts: StoredCounts,
    scratch: int,
    out: int,
) -> int:
    """Write the wanted values in the leaf's target type, and return a status.

    The caller must ensure that `out` has room for them.
    """
    total, skipped, wanted = counts
    width = leaf.stored_width
    is_integer = leaf.stored_type in (INT32, UINT32, INT64)
    # Each branch leaves the page's values at `plain`, end to end, with a byte for a boolean.
    plain = scratch
    if leaf.stored_type == BOOLEAN and encoding == PLAIN:
        if start + ((total + 7) >> 3) > stop:
            return DAMAGED
        unpack_bits(start, skipped + wanted, plain)
    elif leaf.stored_type == BOOLEAN and encoding == RLE:
        runs_start = start + 4
        runs_stop = runs_start + load(start, uint32)
        if runs_stop > stop or not decode_levels(runs_start, runs_stop, 1, skipped + wanted, plain):
            return DAMAGED
    elif encoding == PLAIN:
        if start + total * width > stop:
            return DAMAGED
        plain = start
    elif encoding == BYTE_STREAM_SPLIT and leaf.stored_type != BOOLEAN:
        if start + total * width != stop:
            return DAMAGED
        _join_byte_streams(start + skipped, total, width, wanted, plain + skipped * width)
    elif encoding == DELTA_BINARY_PACKED and is_integer:
        if decode_deltas(start, stop, 8 * width, total, scratch) > stop:
            return DAMAGED
        if width == 4:
            plain = scratch + 8 * total
            wide = array_at(scratch, total, int64)
            narrow = array_at(plain, total, int32)
            for i in range(total):
                narrow[i] = wide[i]
    else:
        return UNKNOWN_ENCODING
    return OK if convert(leaf, plain + skipped * width, wanted, out) else VALUE_DOES_NOT_FIT


@subroutine
def _join_byte_streams(start: int, stride: int, width: int, count: int, out: int) -> None:
    """Write `count` values of `BYTE_STREAM_SPLIT`, whose bytes lie `stride` apart."""
    if width == 4:
        words = array_at(out, count, uint32)
        for i in range(count):
            words[i] = _join_four_bytes(start + i, stride)
    elif width == 8:
        long_words = array_at(out, count, int64)
        for i in range(count):
            low = _join_four_bytes(start + i, stride)
            high = _join_four_bytes(start + i + 4 * stride, stride)
            long_words[i] = low | (high << 32)
    else:
        out_bytes = array_at(out, count * width, uint8)
        for byte in range(width):
            stream = array_at(start + byte * stride, count, uint8)
            for i in range(count):
                out_bytes[i * width + byte] = stream[i]


@subroutine
def _join_four_bytes(address: int, stride: int) -> int:
    low = load_byte(address) | (load_byte(address + stride) << 8)
    high = load_byte(address + 2 * stride) | (load_byte(address + 3 * stride) << 8)
    return low | (high << 16)


@subroutine
def append_byte_arrays(
    leaf: LeafRecord,
    encoding: int,
    address: int,
    stop: int,
    counts: StoredCounts,
    scratch: int,
    entries: BufferRecord,
    text: BufferRecord,
) -> int:
    """Append the skipped and the wanted values to `text`, and their offsets to `entries`.

    Returns a status. The caller must ensure that `entries` has room for them.
    """
    total = counts.total
    count = counts.skipped + counts.wanted
    lengths = array_at(scratch, total, int64)
    prefix_lengths = array_at(scratch + 8 * total, total, int64)
    if encoding == DELTA_BYTE_ARRAY:
        address = decode_deltas(address, stop, _LENGTH_BIT_WIDTH, total, scratch + 8 * total)
    if encoding in (DELTA_BYTE_ARRAY, DELTA_LENGTH_BYTE_ARRAY):
        address = decode_deltas(address, stop, _LENGTH_BIT_WIDTH, total, scratch)
    elif encoding != PLAIN:
        return UNKNOWN_ENCODING

    ends = array_at(entries.address + 8 * (entries.length + 1), count, int64)
    # These are read once, since the compiler must assume that any store may change a record.
    text_address = text.address
    capacity = text.capacity
    fixed_length = leaf.stored_width
    end = text.length
    previous_start = end
    for i in range(count):
        if address > stop:
            return DAMAGED
        # Lengths are int32 in the format, so sums of their deltas wrap at 32 bits.
        if encoding != PLAIN:
            length = int64(int32(lengths[i]))
        elif fixed_length:
            length = fixed_length
        else:
            length = int64(load(address, int32))
            address += 4
        prefix_length = int64(int32(prefix_lengths[i])) if encoding == DELTA_BYTE_ARRAY else 0
        if length < 0 or address + length > stop:
            return DAMAGED
        if not 0 <= prefix_length <= end - previous_start:
            return DAMAGED
        if fixed_length and prefix_length + length != fixed_length:
            return DAMAGED
        if end + prefix_length + length > capacity:
            return NEEDS_MORE_ROOM

        if prefix_length:
            copy_bytes(text_address + end, text_address + previous_start, prefix_length)
        copy_text(text_address + end + prefix_length, address, length)
        address += length
        previous_start = end
        end = end + prefix_length + length
        ends[i] = end
    entries.length += count
    text.length = end
    return OK


@subroutine
def copy_text(target: int, source: int, length: int) -> None:
    """Copy a string, a short one in one fixed step. Both buffers must have their slack."""
    if length <= 16:
        move_16(target, source)
    else:
        copy_bytes(target, source, length)
