"""CRC-32, which Spark puts on every page. zlib has it too, but calling that would take the GIL.

Lookup tables are slow, so most of a page is folded away first. The CRC's polynomial divides

    x^300 + x^155 + x^117 + x^89 + 1

and so also that with x^64 for x. A 64-bit word can therefore be dropped if it is XORed into the
words 145, 183, 211 and 300 places on, and such loops vectorise. Only the last words of a page go
through the tables.
"""

from __future__ import annotations

import numpy as np
from numba import int64, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import subroutine
from gpuloader._kernels.intrinsics import (
    array_at,
    copy_bytes,
    load,
    load_byte,
    set_bytes,
    stack_scratch,
    store,
)
from gpuloader._kernels.records import SCRATCH_BYTES

_POLYNOMIAL = 0xEDB88320  # with its bits reversed
_ALL_ONES = 0xFFFFFFFF
_HISTORY_WORDS = 300  # the farthest distance
_HISTORY_BYTES = 8 * _HISTORY_WORDS
_STEP_WORDS = 128  # folded at a time, which must be fewer than the nearest distance
_STEP_BYTES = 8 * _STEP_WORDS
_MIN_STEPS = _HISTORY_WORDS // _STEP_WORDS + 1  # enough to fill the history


def _make_tables() -> Array:
    """Return tables for slicing by 8: row `n` has the remainder of each byte and then `n` zeros."""
    tables = np.zeros((8, 256), np.uint32)
    remainders = np.arange(256, dtype=np.uint32)
    for table in tables:
        for _ in range(8):
            lowest_bits = remainders & 1
            remainders = (remainders >> 1) ^ (lowest_bits * np.uint32(_POLYNOMIAL))
        table[:] = remainders
    return tables


_TABLES = _make_tables()


@subroutine
def crc32(start: int, stop: int) -> int:
    """Return the CRC of the bytes from `start` to `stop`."""
    num_steps = ((stop - start) // 8 - _HISTORY_WORDS) // _STEP_WORDS
    if num_steps < _MIN_STEPS:
        return _update_with_tables(_ALL_ONES, start, stop) ^ _ALL_ONES

    # The latest words that were dropped. The first stands in for the CRC's starting value.
    history = stack_scratch()
    set_bytes(history, 0, _HISTORY_BYTES)
    store(history, int64(_ALL_ONES))
    history_end = history + _HISTORY_BYTES
    address = start
    for _ in range(num_steps):
        if history_end + _STEP_BYTES + _HISTORY_BYTES > history + SCRATCH_BYTES:
            copy_bytes(history, history_end - _HISTORY_BYTES, _HISTORY_BYTES)
            history_end = history + _HISTORY_BYTES
        _fold(address, history_end, history_end, _STEP_WORDS)
        address += _STEP_BYTES
        history_end += _STEP_BYTES

    # The next words are not dropped, so they add only zeros to the history.
    set_bytes(history_end, 0, _HISTORY_BYTES)
    last_words = stack_scratch()
    _fold(address, history_end, last_words, _HISTORY_WORDS)
    crc = _update_with_tables(0, last_words, last_words + _HISTORY_BYTES)
    return _update_with_tables(crc, address + _HISTORY_BYTES, stop) ^ _ALL_ONES


@subroutine
def _fold(source: int, history_end: int, out: int, count: int) -> None:
    """Write `count` words, each XORed with the dropped words at the four distances before it."""
    words = array_at(source, count, int64)
    folded = array_at(out, count, int64)
    back_145 = array_at(history_end - 8 * 145, count, int64)
    back_183 = array_at(history_end - 8 * 183, count, int64)
    back_211 = array_at(history_end - 8 * 211, count, int64)
    back_300 = array_at(history_end - 8 * 300, count, int64)
    for i in range(count):
        folded[i] = words[i] ^ back_145[i] ^ back_183[i] ^ back_211[i] ^ back_300[i]


@subroutine
def _update_with_tables(crc: int, address: int, stop: int) -> int:
    while address + 8 <= stop:
        word = load(address, int64) ^ crc
        crc = 0
        for index in range(8):
            byte = (word >> (8 * index)) & 0xFF
            crc ^= _TABLES[7 - index, uint64(byte)]
        address += 8
    for byte_address in range(address, stop):
        byte = (crc ^ load_byte(byte_address)) & 0xFF
        crc = (crc >> 8) ^ _TABLES[0, uint64(byte)]
    return crc
