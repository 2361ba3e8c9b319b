"""Snappy's raw format. Arrow has it too, but calling that would take the GIL for every page.

    stream  := varint(uncompressed_size) (literal | copy)*
    literal := tag(length - 1 : 6 bits, 00) byte{length}
             | tag(59 + n : 6 bits, 00) (length - 1 : n bytes) byte{length}        for n up to 4
    copy    := tag(offset >> 8 : 3 bits, length - 4 : 3 bits, 01) (offset & 0xFF : 1 byte)
             | tag(length - 1 : 6 bits, 10) (offset : 2 bytes)
             | tag(length - 1 : 6 bits, 11) (offset : 4 bytes)

A tag is one byte, shown from its highest bits down. A copy repeats `length` bytes of the output,
from `offset` bytes back. The caller must ensure that the input and the output have their slack.
"""

from __future__ import annotations

import numpy as np
from numba import int64, uint32

from gpuloader._kernels.compiler import subroutine
from gpuloader._kernels.intrinsics import copy_bytes, load, load_byte, move_16, store
from gpuloader._kernels.parquet.varint import read_varint

_ELEMENT_TYPE_MASK = 0b11
_LITERAL, _COPY_1, _COPY_2 = 0b00, 0b01, 0b10
_MAX_LENGTH_IN_TAG = 60  # of a literal
_MAX_COPY_LENGTH = 64


def _parse_tag(tag: int) -> tuple[int, int, int, int]:
    """Return an element's size in the stream, its length, and a base and a mask for its offset.

    The offset is the base plus the masked bytes after the tag. It is 0 for a literal.
    """
    element_type = tag & _ELEMENT_TYPE_MASK
    upper_bits = tag >> 2
    if element_type == _LITERAL:
        length = upper_bits + 1
        return 1 + length, length, 0, 0
    if element_type == _COPY_1:
        return 2, (upper_bits & 0b111) + 4, (tag >> 5) << 8, 0xFF
    if element_type == _COPY_2:
        return 3, upper_bits + 1, 0, 0xFFFF
    return 5, upper_bits + 1, 0, 0xFFFFFFFF


_TAGS = np.array([_parse_tag(tag) for tag in range(256)], np.int64)
_ELEMENT_SIZES, _LENGTHS, _OFFSET_BASES, _OFFSET_MASKS = _TAGS.T.copy()


@subroutine
def decompress_snappy(start: int, stop: int, out: int, uncompressed_size: int) -> bool:
    """Decompress a whole stream, and return whether it gave exactly `uncompressed_size` bytes."""
    declared_size, address = read_varint(start, stop)
    out_stop = out + uncompressed_size
    read_to, written_to = _decode_elements(address, stop, out, out_stop)
    return read_to == stop and written_to == out_stop and declared_size == uncompressed_size


@subroutine
def decompress_snappy_prefix(start: int, stop: int, out: int, max_size: int) -> int:
    """Decompress up to `max_size` bytes of a stream that may be cut off.

    Returns how many of them are sure to be right.
    """
    _, address = read_varint(start, stop)
    _, written_to = _decode_elements(address, stop, out, out + max_size)
    return written_to - out - _MAX_COPY_LENGTH  # the last element may have been cut


@subroutine
def _decode_elements(address: int, stop: int, out: int, out_stop: int) -> tuple[int, int]:
    """Decode literals and copies until the input or the output ends.

    Returns how far it has read, or 0 if an element did not fit, and how far it has written.
    """
    out_start = out
    while address < stop and out < out_stop:
        tag = uint32(load_byte(address))
        after_tag = load(address + 1, int64)
        length = _LENGTHS[tag]
        is_copy = (tag & _ELEMENT_TYPE_MASK) != _LITERAL
        offset = _OFFSET_BASES[tag] + (after_tag & _OFFSET_MASKS[tag])

        # Short literals and copies alternate unpredictably, so one path takes both, with no branch
        # on `is_copy`. A literal's offset is 0, and passes both of the tests on it.
        is_short = length <= 16
        has_no_overlap = offset >= length * is_copy
        is_within_output = offset <= out - out_start
        if is_short & has_no_overlap & is_within_output:
            move_16(out, (out - offset) if is_copy else (address + 1))
            address += _ELEMENT_SIZES[tag]
        elif is_copy:
            if not 0 < offset <= out - out_start:
                return 0, out
            _copy_from_output(out, offset, length)
            address += _ELEMENT_SIZES[tag]
        else:
            length_bytes = max(length - _MAX_LENGTH_IN_TAG, 0)
            if length_bytes:
                length_mask = (1 << (8 * length_bytes)) - 1
                length = (after_tag & length_mask) + 1
            address += 1 + length_bytes
            available = max(min(length, stop - address, out_stop - out), 0)
            copy_bytes(out, address, available)
            if available < length:
                return 0, out + available
            address += length
        out += length
    return address, out


@subroutine
def _copy_from_output(out: int, offset: int, length: int) -> None:
    """Copy from `offset` bytes back. It may overlap itself, so no step is longer than `offset`."""
    if offset >= 16:
        for done in range(0, length, 16):
            move_16(out + done, out + done - offset)
    elif offset >= 4:
        for done in range(0, length, 4):
            store(out + done, load(out + done - offset, uint32))
    else:
        for done in range(length):
            copy_bytes(out + done, out + done - offset, 1)
