"""A hash table with linear probing, from integers or strings to their indices.

A key is a **word** of 64 bits: an integer itself, or what `text_to_words` makes of a string. A slot
has a word and that key's index, which is -1 if the slot is empty. Strings are passed as two
addresses: that of their bytes, and that of their int64 offsets.

The kernels check nothing. The caller must ensure that the number of slots is a power of two, that
some slots stay empty, and that offsets lie within their bytes.
"""

from __future__ import annotations

from numba import int64, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import array_at, load, load_byte, prefetch, shift_right_logical
from gpuloader._kernels.records import Int64s, Matrix

_WORD, _INDEX = 0, 1  # the fields of a slot
_SLOT_BYTES = 16
_PREFETCH_DISTANCE = 16  # keys
_SLOT_MULTIPLIER = 0x9E3779B97F4A7C15
_TEXT_MULTIPLIER = 0x2545F4914F6CDD1D
_LENGTH_BITS = 3  # in the word of a short string
_SIGN_BIT = -(1 << 63)


@subroutine
def _home_slot(slots: Array, word: int) -> int:
    """Return the slot at which probing for a word starts, as uint64."""
    mixed = uint64(word) * uint64(_SLOT_MULTIPLIER)
    mixed = (mixed ^ (mixed >> uint64(32))) * uint64(_SLOT_MULTIPLIER)
    return (mixed >> uint64(24)) & uint64(len(slots) - 1)


@subroutine
def _next_slot(slots: Array, slot: int) -> int:
    return (slot + uint64(1)) & uint64(len(slots) - 1)


@subroutine
def _start_probing(slots: Array, words: Array, i: int) -> int:
    """Return the home slot of word `i`, and prefetch that of a later word."""
    ahead = uint64(min(i + _PREFETCH_DISTANCE, len(words) - 1))
    later_slot = _home_slot(slots, words[ahead])
    prefetch(int64(slots.ctypes.data) + int64(later_slot) * _SLOT_BYTES)
    return _home_slot(slots, words[uint64(i)])


@kernel
def text_to_words(data: int, offsets_address: int, words: Int64s) -> None:
    """Write a word for each string.

    A string of up to 7 bytes is packed whole, with its length, into a word that is not negative. A
    longer one gets a hash that is negative.
    """
    offsets = array_at(offsets_address, len(words) + 1, int64)
    for i in range(len(words)):
        start = data + offsets[i]
        length = offsets[i + 1] - offsets[i]
        word = 0
        if length < 8:
            for offset in range(length):
                word = (word << 8) | load_byte(start + offset)
            unused_bits = 8 * (7 - length)
            words[i] = (word << (unused_bits + _LENGTH_BITS)) | length
            continue
        for offset in range(0, length, 8):
            # The last 8 bytes may overlap those before, so that nothing past the end is read.
            eight_bytes = load(start + min(offset, length - 8), int64)
            word = (word ^ eight_bytes) * _TEXT_MULTIPLIER + length
            word ^= shift_right_logical(word, 29)
        words[i] = word | _SIGN_BIT


@subroutine
def _are_strings_equal(left: int, left_length: int, right: int, right_length: int) -> bool:
    """Compare two strings, which must have 8 bytes or more."""
    if left_length != right_length:
        return False
    differing_bits = 0
    for offset in range(0, left_length, 8):
        start = min(offset, left_length - 8)
        differing_bits |= load(left + start, int64) ^ load(right + start, int64)
    return not differing_bits


@kernel
def insert_words(slots: Matrix, words: Int64s) -> None:
    """Insert each word with its index, without looking for duplicates."""
    for i in range(len(words)):
        slot = _start_probing(slots, words, i)
        while slots[slot, _INDEX] >= 0:
            slot = _next_slot(slots, slot)
        slots[slot, _WORD] = words[i]
        slots[slot, _INDEX] = i


@kernel
def find_words(slots: Matrix, words_address: int, first_id: int, absent: int, out: Int64s) -> None:
    """Write `first_id` plus the index of each integer, or `absent` if the table lacks it.

    The caller must ensure that there is an int64 at `words_address` for each result.
    """
    words = array_at(words_address, len(out), int64)
    for i in range(len(words)):
        slot = _start_probing(slots, words, i)
        while slots[slot, _INDEX] >= 0 and slots[slot, _WORD] != words[i]:
            slot = _next_slot(slots, slot)
        index = slots[slot, _INDEX]
        out[i] = (index + first_id) if index >= 0 else absent


@kernel
def find_text(
    slots: Matrix,
    words: Int64s,
    data: int,
    offsets_address: int,
    key_data: int,
    key_offsets_address: int,
    inserts_missing: bool,
    out: Int64s,
) -> None:
    """Write the index of each string among the table's keys, or -1 if the table lacks it.

    `words` must be what `text_to_words` gives for the strings. With `inserts_missing`, the keys
    must be the strings themselves, and each result is the index of its string's first occurrence.
    """
    offsets = array_at(offsets_address, len(words) + 1, int64)
    key_offsets = array_at(key_offsets_address, len(slots), int64)
    for i in range(len(words)):
        slot = _start_probing(slots, words, i)
        length = offsets[i + 1] - offsets[i]
        while slots[slot, _INDEX] >= 0:
            if slots[slot, _WORD] == words[i]:
                if length < 8:  # the word is the whole string
                    break
                index = slots[slot, _INDEX]
                key_start = key_data + key_offsets[index]
                key_length = key_offsets[index + 1] - key_offsets[index]
                if _are_strings_equal(data + offsets[i], length, key_start, key_length):
                    break
            slot = _next_slot(slots, slot)
        if inserts_missing and slots[slot, _INDEX] < 0:
            slots[slot, _WORD] = words[i]
            slots[slot, _INDEX] = i
        out[i] = slots[slot, _INDEX]
