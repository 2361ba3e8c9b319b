"""CRC-32, which Spark puts on every page. zlib has it too, but calling that would take the GIL.

Tables are slow, so most of a page is folded away first. The CRC's polynomial divides
x^300 + x^155 + x^117 + x^89 + 1, and so also that with x^64 for x. A 64-bit word can therefore be
dropped if it is XORed into the words 145, 183, 211 and 300 places on, and such loops vectorise.
"""

from __future__ import annotations

import numpy as np
from numba import int64, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import subroutine
from gpuloader._kernels.intrinsics import (
    array_at,
    byte_at,
    copy_bytes,
    load,
    scratch,
    set_bytes,
    store,
)
from gpuloader._kernels.records import SCRATCH_BYTES

_REACH = 300  # words
_STEP = 128  # words at a time, which must be fewer than the nearest distance
_ALL_ONES = 0xFFFFFFFF


def _tables() -> Array:
    """Row `n` has the remainder of each byte followed by `n` zeros."""
    tables = np.zeros((8, 256), np.uint32)
    remainders = np.arange(256, dtype=np.uint32)
    for table in tables:
        for _ in range(8):
            remainders = remainders >> 1 ^ (remainders & 1) * np.uint32(0xEDB88320)
        table[:] = remainders
    return tables


_TABLES = _tables()


@subroutine
def crc32(at: int, stop: int) -> int:
    """Of the bytes from `at` to `stop`."""
    steps = ((stop - at) // 8 - _REACH) // _STEP
    if steps < _REACH // _STEP + 1:
        return _with_tables(_ALL_ONES, at, stop) ^ _ALL_ONES

    # The latest words that were dropped. The first stands in for the CRC's starting value.
    history = scratch()
    set_bytes(history, 0, 8 * _REACH)
    store(history, int64(_ALL_ONES))
    end = history + 8 * _REACH
    for _ in range(steps):
        if end + 8 * (_STEP + _REACH) > history + SCRATCH_BYTES:
            copy_bytes(history, end - 8 * _REACH, 8 * _REACH)
            end = history + 8 * _REACH
        _fold(at, end, end, _STEP)
        at, end = at + 8 * _STEP, end + 8 * _STEP

    # The next words are kept, so they add nothing to the history.
    set_bytes(end, 0, 8 * _REACH)
    kept = scratch()
    _fold(at, end, kept, _REACH)
    crc = _with_tables(0, kept, kept + 8 * _REACH)
    return _with_tables(crc, at + 8 * _REACH, stop) ^ _ALL_ONES


@subroutine
def _fold(source: int, end: int, out: int, count: int) -> None:
    """Write `count` words, each with those XORed in that the history, up to `end`, owes it."""
    words, folded = array_at(source, count, count), array_at(out, count, count)
    first, second = array_at(end - 8 * 145, count, count), array_at(end - 8 * 183, count, count)
    third, fourth = array_at(end - 8 * 211, count, count), array_at(end - 8 * 300, count, count)
    for i in range(count):
        folded[i] = words[i] ^ first[i] ^ second[i] ^ third[i] ^ fourth[i]


@subroutine
def _with_tables(crc: int, at: int, stop: int) -> int:
    while at + 8 <= stop:
        word, crc = load(at, int64(0)) ^ crc, 0
        for byte in range(8):
            crc ^= _TABLES[7 - byte, uint64(word >> 8 * byte & 255)]
        at += 8
    for address in range(at, stop):
        crc = crc >> 8 ^ _TABLES[0, uint64((crc ^ byte_at(address)) & 255)]
    return crc
