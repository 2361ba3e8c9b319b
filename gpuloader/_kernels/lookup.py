"""A hash table with linear probing. A slot is a word and its place, which is -1 if it is empty.

The number of slots must be a power of two, and some must stay empty. Text is the address of its
bytes and that of its offsets, which must lie within the bytes.
"""

from __future__ import annotations

from typing import Any

from numpy import int64, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import array_at, byte_at, load, prefetch
from gpuloader._kernels.records import Int64s, Matrix

_AHEAD = 16


@subroutine
def _home(slots: Array, word: Any) -> Any:
    mixed = uint64(word) * uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> uint64(32)) * uint64(0x9E3779B97F4A7C15)
    return mixed >> uint64(24) & uint64(len(slots) - 1)


@subroutine
def _next(slots: Array, slot: Any) -> Any:
    return slot + uint64(1) & uint64(len(slots) - 1)


@subroutine
def _start(slots: Array, words: Array, i: int) -> Any:
    """The slot to try first for word `i`. It also asks for a later word's."""
    later = _home(slots, words[uint64(min(i + _AHEAD, len(words) - 1))])
    prefetch(int64(slots.ctypes.data) + int64(later) * 16)
    return _home(slots, words[uint64(i)])


@kernel
def words_of_text(data: int, text_offsets: int, words: Int64s) -> None:
    """Up to 7 bytes are their own word, which is not negative. Longer text gets a hash that is."""
    offsets = array_at(text_offsets, len(words) + 1, data)
    for i in range(len(words)):
        at, size, word = data + offsets[i], offsets[i + 1] - offsets[i], 0
        if size < 8:
            for place in range(size):
                word = word << 8 | byte_at(at + place)
            words[i] = word << 8 * (7 - size) + 3 | size
            continue
        for place in range(0, size, 8):
            word = (word ^ load(at + min(place, size - 8), at)) * 0x2545F4914F6CDD1D + size
            word ^= word >> 29 & (1 << 35) - 1
        words[i] = word | -1 << 63


@subroutine
def _are_same(ours: int, size: int, theirs: int, their_size: int) -> bool:
    """For text of 8 bytes or more."""
    differs = size ^ their_size
    for place in range(0, 0 if differs else size, 8):
        differs |= load(ours + min(place, size - 8), size) ^ load(
            theirs + min(place, size - 8), size
        )
    return not differs


@kernel
def fill_slots(slots: Matrix, words: Int64s) -> None:
    for i in range(len(words)):
        slot = _start(slots, words, i)
        while slots[slot, 1] >= 0:
            slot = _next(slots, slot)
        slots[slot, 0], slots[slot, 1] = words[i], i


@kernel
def find_words(slots: Matrix, values: int, first: int, absent: int, out: Int64s) -> None:
    words = array_at(values, len(out), values)
    for i in range(len(words)):
        slot = _start(slots, words, i)
        while slots[slot, 1] >= 0 and slots[slot, 0] != words[i]:
            slot = _next(slots, slot)
        out[i] = slots[slot, 1] + first if slots[slot, 1] >= 0 else absent


@kernel
def find_text(
    slots: Matrix,
    words: Int64s,
    data: int,
    text_offsets: int,
    known: int,
    known_offsets: int,
    adds: bool,
    out: Int64s,
) -> None:
    """Each text's place among the `known`, or -1. If it `adds`, the text is itself the known."""
    offsets = array_at(text_offsets, len(words) + 1, data)
    ends = array_at(known_offsets, len(slots), data)
    for i in range(len(words)):
        slot, size = _start(slots, words, i), offsets[i + 1] - offsets[i]
        while slots[slot, 1] >= 0:
            if slots[slot, 0] == words[i]:  # equal hashes are not taken on trust
                place = slots[slot, 1]
                if size < 8 or _are_same(
                    data + offsets[i], size, known + ends[place], ends[place + 1] - ends[place]
                ):
                    break
            slot = _next(slots, slot)
        if adds and slots[slot, 1] < 0:
            slots[slot, 0], slots[slot, 1] = words[i], i
        out[i] = slots[slot, 1]
