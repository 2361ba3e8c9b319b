"""Parquet's mix of repeated and bit-packed runs, in which levels and dictionary indices come.

Each function reads `count` numbers from the bytes between `at` and `stop`.
"""

from __future__ import annotations

from typing import Any

from numpy import int64, uint8, uint32

from gpuloader._kernels.compiler import (
    array_at,
    kernel,
    load,
    prefetch,
    scratch,
    size_of,
    store,
    trailing_zeros,
    unpack_8,
)
from gpuloader._kernels.parquet.headers import varint

_MAX_BITS = 28
_AT_ONCE = 1024


@kernel
def _word(at: int) -> int:
    return load(at, int64(0))


@kernel
def _run(at: int, stop: int, bits: int, count: int) -> tuple[int, int, int, int]:
    """Its length up to `count` (0 if bad), its value (-1 if packed), and where its bytes lie."""
    header, at = varint(at, stop)
    is_packed = header & 1
    length = min(header >> 1 << 3 * is_packed, count)
    end = at + ((header >> 1) * bits if is_packed else bits + 7 >> 3)
    if end > stop:
        return 0, 0, at, end
    return length, -1 if is_packed else _word(at) & (1 << 8 * (end - at)) - 1, at, end


@kernel
def are_all(at: int, stop: int, bits: int, count: int, wanted: int) -> bool:
    length, value, _, _ = _run(at, stop, bits, count)
    return length == count and value == wanted


@kernel
def look_up(
    at: int, stop: int, bits: int, count: int, table: int, entries: int, word: Any, out: int
) -> bool:
    """Write the entries of `table` that the numbers name. Gives whether all was in order."""
    width, known, tile = size_of(word), array_at(table, entries, word), scratch()
    if not count or bits > _MAX_BITS:
        return not count
    while count:
        length, value, start, at = _run(at, stop, bits, count)
        if not length or value >= entries:
            return False
        if value >= 0:
            array_at(out, length, word)[:] = known[value]
        for first in range(0, length if value < 0 else 0, _AT_ONCE):
            indices, highest = array_at(tile, min(length - first, _AT_ONCE), uint32(0)), uint32(0)
            for eight in range(len(indices) + 7 >> 3):
                prefetch(out + (first + _AT_ONCE + eight * 8) * width)
                unpack_8(tile + eight * 32, start + ((first >> 3) + eight) * bits, bits)
            for i in range(len(indices)):
                highest = max(highest, indices[i])
            if highest >= entries:
                return False
            values = array_at(out + first * width, len(indices), word)
            for i in range(len(indices)):
                values[i] = known[indices[i]]
        out, count = out + length * width, count - length
    return at == stop


@kernel
def levels(at: int, stop: int, bits: int, count: int, out: int) -> bool:
    """Write them as bytes."""
    while count:
        length, value, start, at = _run(at, stop, bits, count)
        if not length or value >> bits > 0:
            return False
        if value >= 0:
            array_at(out, length, uint8(0))[:] = value
        else:
            for first in range(0, length, 8):
                packed = _word(start + (first >> 3) * bits)
                for i in range(8):
                    store(out + first + i, uint8(packed >> i * bits & (1 << bits) - 1))
        out, count = out + length, count - length
    return True


@kernel
def zeros(at: int, stop: int, count: int, place: int, room: int, out: int) -> int:
    """Of one-bit numbers, write the places of the zeros, counted from `place`. Gives how many."""
    found = 0
    while count:
        length, value, start, at = _run(at, stop, 1, count)
        if not length or value > 1 or (not value and found + length > room):
            return -1
        if not value:
            places = array_at(out + found * 8, length, place)
            for i in range(length):
                places[i] = place + i
            found += length
        elif value < 0:
            for first in range(0, length, 56):
                marks = ~_word(start + (first >> 3)) & (1 << min(length - first, 56)) - 1
                while marks:
                    if found == room:
                        return -1
                    store(out + found * 8, place + first + trailing_zeros(marks))
                    marks, found = marks & marks - 1, found + 1
        place, count = place + length, count - length
    return found
