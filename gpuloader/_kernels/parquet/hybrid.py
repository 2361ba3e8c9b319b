"""The hybrid of run-length encoding and bit-packing, which holds levels and dictionary indices.

    runs   := run*
    run    := varint(length << 1) value | varint(groups << 1 | 1) packed
    value  := one number, in as few whole bytes as hold the bit width
    packed := 8 * groups numbers, lowest bit first

Each function reads runs from the bytes between `at` and `stop`, and tells whether they were sound.
"""

from __future__ import annotations

from typing import Any

from numpy import int64, uint8, uint16, uint32, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import subroutine
from gpuloader._kernels.intrinsics import (
    array_at,
    bits_to_bytes,
    byte_at,
    load,
    scratch,
    set_bytes,
    shift_right,
    store,
    trailing_zeros,
    unpack_8,
)

_MAX_INDEX_BITS = 28
_AT_ONCE = 1024  # indices; twice as many fit in a kernel's scratch space, with room to spare
_PACKED = -1
_EVERY_BYTE = 0x0101010101010101


@subroutine
def varint(at: int, stop: int) -> tuple[int, int]:
    """A number of up to 64 bits, and the address after it: past `stop` if there is none."""
    number = 0
    for shift in range(0, 70, 7):
        if at >= stop:
            break
        byte = byte_at(at)
        number |= (byte & 127) << shift
        at += 1
        if byte < 128:
            return number, at
    return 0, stop + 1


@subroutine
def _next_run(at: int, stop: int, bit_width: int) -> tuple[int, int, int, int]:
    """Its length (0 if it is unsound), its value or `_PACKED`, and where its bytes lie."""
    if at < stop and byte_at(at) < 128:
        header, start = byte_at(at), at + 1
    else:
        header, start = varint(at, stop)
    if shift_right(header, 32):
        return 0, 0, start, start
    if header & 1:
        groups = header >> 1
        length, end = 8 * groups, start + groups * bit_width
        return length if end <= stop else 0, _PACKED, start, end
    value_bytes = (bit_width + 7) // 8
    if start + value_bytes > stop:
        return 0, 0, start, start
    value = load(start, int64(0)) & (1 << 8 * value_bytes) - 1
    return header >> 1, value, start, start + value_bytes


@subroutine
def are_all(at: int, stop: int, bit_width: int, count: int, wanted: int) -> bool:
    """Whether the first run alone shows that `count` numbers are all `wanted`."""
    length, value, _, _ = _next_run(at, stop, bit_width)
    return length >= count and value == wanted


@subroutine
def unpack_bits(source: int, count: int, out: int) -> None:
    """Write `count` bits as bytes."""
    for done in range(0, count, 64):
        bits_to_bytes(out + done, load(source + (done >> 3), int64(0)))


@subroutine
def decode_levels(at: int, stop: int, bit_width: int, count: int, out: int) -> bool:
    """Write `count` numbers of up to 7 bits as bytes."""
    while count > 0:
        length, value, start, at = _next_run(at, stop, bit_width)
        if not length or value >> bit_width > 0:
            return False
        length = min(length, count)
        if value != _PACKED and length <= 32:
            for done in range(0, 32, 8):
                store(out + done, value * _EVERY_BYTE)
        elif value != _PACKED:
            set_bytes(out, value, length)
        elif bit_width == 1:
            unpack_bits(start, length, out)
        else:
            for group in range(length + 7 >> 3):
                packed = load(start + group * bit_width, int64(0))
                store(out + 8 * group, _one_to_a_byte(packed, bit_width))
        out, count = out + length, count - length
    return True


@subroutine
def _one_to_a_byte(packed: int, bit_width: int) -> int:
    """Move eight packed numbers apart: into halves, then quarters, then bytes."""
    mask = (1 << 4 * bit_width) - 1
    packed = packed & mask | (packed >> 4 * bit_width & mask) << 32
    mask = ((1 << 2 * bit_width) - 1) * 0x0000000100000001
    packed = packed & mask | (packed >> 2 * bit_width & mask) << 16
    mask = ((1 << bit_width) - 1) * 0x0001000100010001
    return packed & mask | (packed >> bit_width & mask) << 8


@subroutine
def find_zeros(at: int, stop: int, count: int, room: int, out: int) -> int:
    """Of `count` one-bit numbers, write the places of the zeros as int64, up to `room` of them.

    Returns how many there are, or -1 if there are too many or the runs are unsound.
    """
    found = place = 0
    while place < count:
        length, value, start, at = _next_run(at, stop, 1)
        length = min(length, count - place)
        if not length or value > 1 or (value == 0 and found + length > room):
            return -1
        if value == 0:
            places = array_at(out + found * 8, length, place)
            for i in range(length):
                places[i] = place + i
            found += length
        elif value == _PACKED:
            for done in range(0, length, 56):
                zeros = ~load(start + (done >> 3), int64(0)) & (1 << min(length - done, 56)) - 1
                while zeros:
                    if found == room:
                        return -1
                    store(out + found * 8, place + done + trailing_zeros(zeros))
                    zeros, found = zeros & zeros - 1, found + 1
        place += length
    return found


@subroutine
def decode_indices(
    at: int, stop: int, skip: int, count: int, dictionary: tuple[int, int, int], out: int
) -> bool:
    """Pass over `skip` dictionary indices, and write the entries of the next `count`.

    `dictionary` is an address, a number of entries and their width. With a width of 0, it has the
    code of its first entry in place of an address, and codes are written, as uint32.
    """
    if at >= stop or byte_at(at) > _MAX_INDEX_BITS:
        return False
    bit_width, at = byte_at(at), at + 1
    width = dictionary[2] or 4
    # Runs can be short, so their indices are collected before they are looked up.
    tile, held = scratch(), 0
    while count > 0:
        length, value, start, at = _next_run(at, stop, bit_width)
        if not length:
            return False
        done = min(skip, length)
        skip -= done
        while done < length and count > 0:
            step = min(length - done, count, _AT_ONCE)
            target = tile + 4 * held
            if value != _PACKED:
                repeats = array_at(target, step, uint32(0))
                for i in range(step):
                    repeats[i] = value
            elif done & 7:  # a slice begins inside a group
                step = 1
                unpack_8(target, start + (done >> 3) * bit_width, bit_width)
                store(target, load(target + 4 * (done & 7), uint32(0)))
            else:
                source = start + (done >> 3) * bit_width
                for group in range(step + 7 >> 3):
                    unpack_8(target + 32 * group, source + group * bit_width, bit_width)
            held, done, count = held + step, done + step, count - step
            if held >= _AT_ONCE or not count:
                if not _look_up(array_at(tile, held, uint32(0)), dictionary, out):
                    return False
                out, held = out + held * width, 0
    return True


@subroutine
def _look_up(indices: Array, dictionary: tuple[int, int, int], out: int) -> bool:
    address, entries, width = dictionary
    highest = uint32(0)
    for i in range(len(indices)):
        highest = max(highest, indices[i])
    if highest >= entries:
        return False
    if width == 0:
        codes = array_at(out, len(indices), uint32(0))
        for i in range(len(indices)):
            codes[i] = indices[i] + uint32(address)
    elif width == 1:
        take_words(address, indices, uint8(0), out)
    elif width == 2:
        take_words(address, indices, uint16(0), out)
    elif width == 4:
        take_words(address, indices, uint32(0), out)
    else:
        take_words(address, indices, uint64(0), out)
    return True


@subroutine
def take_words(table: int, indices: Array, word: Any, out: int) -> None:
    """Write the entries of `table`, of the type of `word`, that `indices` name. All must exist."""
    entries, values = array_at(table, 0, word), array_at(out, len(indices), word)
    for i in range(len(indices)):
        values[i] = entries[indices[i]]
