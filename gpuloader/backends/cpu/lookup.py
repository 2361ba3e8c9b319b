"""A hash table with linear probing. A slot is a word and its place, which is -1 if it is empty."""

from __future__ import annotations

from typing import Any

from numpy import int64, uint64

from gpuloader.backends.cpu.compiler import kernel, prefetch
from gpuloader.table import Array

_AHEAD = 16


@kernel
def _home(slots: Array, word: Any) -> Any:
    mixed = uint64(word) * uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> uint64(32)) * uint64(0x9E3779B97F4A7C15)
    return mixed >> uint64(24) & uint64(len(slots) - 1)


@kernel
def _next(slots: Array, slot: Any) -> Any:
    return slot + uint64(1) & uint64(len(slots) - 1)


@kernel
def _start(slots: Array, words: Array, i: int) -> Any:
    """The slot to try first for word `i`. It also asks for a later word's."""
    later = _home(slots, words[uint64(min(i + _AHEAD, len(words) - 1))])
    prefetch(int64(slots.ctypes.data) + int64(later) * 16)
    return _home(slots, words[uint64(i)])


@kernel
def fill(slots: Array, words: Array) -> None:
    for i in range(len(words)):
        slot = _start(slots, words, i)
        while slots[slot, 1] >= 0:
            slot = _next(slots, slot)
        slots[slot, 0], slots[slot, 1] = words[i], i


@kernel
def find_words(slots: Array, words: Array, first: int, absent: int, out: Array) -> None:
    for i in range(len(words)):
        slot = _start(slots, words, i)
        while slots[slot, 1] >= 0 and slots[slot, 0] != words[i]:
            slot = _next(slots, slot)
        out[i] = slots[slot, 1] + first if slots[slot, 1] >= 0 else absent


@kernel
def find_text(
    slots: Array,
    hashes: Array,
    data: Array,
    offsets: Array,
    known: Array,
    known_offsets: Array,
    first: int,
    absent: int,
    out: Array,
) -> None:
    """Equal hashes are not taken on trust: the bytes are compared too."""
    for i in range(len(hashes)):
        slot, start, size = _start(slots, hashes, i), offsets[i], offsets[i + 1] - offsets[i]
        out[i] = absent
        while slots[slot, 1] >= 0:
            place = slots[slot, 1]
            if slots[slot, 0] == hashes[i]:
                theirs = known_offsets[uint64(place)]
                same = 0 if known_offsets[uint64(place + 1)] - theirs == size else -1
                while (
                    0 <= same < size and data[uint64(start + same)] == known[uint64(theirs + same)]
                ):
                    same += 1
                if same == size:
                    out[i] = place + first
                    break
            slot = _next(slots, slot)
