"""The hybrid of run-length encoding and bit-packing, which holds levels and dictionary indices.

    runs           := (rle-run | bit-packed-run)*
    rle-run        := varint(run_length << 1) repeated-value
    repeated-value := one number, in as few whole bytes as hold bit_width
    bit-packed-run := varint((num_groups << 1) | 1) group{num_groups}
    group          := 8 numbers of bit_width bits, lowest bit first, which take bit_width bytes

    dictionary-indices := byte(bit_width) runs

The functions read runs from the bytes between `address` and `stop`, and fail if those are
malformed. The caller must ensure that `out` has room for the numbers that it asks for, and slack.
"""

from __future__ import annotations

from typing import NamedTuple

from numba import int64, uint8, uint16, uint32, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import subroutine
from gpuloader._kernels.intrinsics import (
    array_at,
    bits_to_bytes,
    load,
    load_byte,
    set_bytes,
    shift_right_logical,
    stack_scratch,
    store,
    trailing_zeros,
    unpack_8,
)
from gpuloader._kernels.parquet.records import CODE_BYTES
from gpuloader._kernels.parquet.varint import read_varint
from gpuloader._kernels.records import NumberType

_MAX_INDEX_BIT_WIDTH = 28  # the most that `unpack_8` takes
_TILE_INDICES = 1024  # twice as many fit in the stack's scratch space, with room to spare
_BIT_PACKED = -1  # in place of a run's repeated value
_SHORT_RUN_LENGTH = 32
_BITS_PER_LOAD = 56  # whole bytes, and few enough that a mask of them fits an int64
_ONE_IN_EVERY_BYTE = 0x0101010101010101


class ChunkDictionary(NamedTuple):
    """A column chunk's decoded dictionary.

    Attributes:
        base: The address of the entries, or for a coded column, the code of the first.
        entry_width: In bytes, or 0 for a coded column.
    """

    base: int
    num_entries: int
    entry_width: int


@subroutine
def _read_run(address: int, stop: int, bit_width: int) -> tuple[int, int, int, int]:
    """Return a run's length, its repeated value or `_BIT_PACKED`, and its data's start and stop.

    The length is 0 if the run is malformed.
    """
    if address < stop and load_byte(address) < 0x80:  # most headers take one byte
        header = load_byte(address)
        data_start = address + 1
    else:
        header, data_start = read_varint(address, stop)
    if shift_right_logical(header, 32):
        return 0, 0, data_start, data_start

    if header & 1:
        num_groups = header >> 1
        data_stop = data_start + num_groups * bit_width
        run_length = (8 * num_groups) if data_stop <= stop else 0
        return run_length, _BIT_PACKED, data_start, data_stop

    value_bytes = (bit_width + 7) // 8
    data_stop = data_start + value_bytes
    if data_stop > stop:
        return 0, 0, data_start, data_start
    run_length = header >> 1
    value_mask = (1 << (8 * value_bytes)) - 1
    return run_length, load(data_start, int64) & value_mask, data_start, data_stop


@subroutine
def is_one_run_of(address: int, stop: int, bit_width: int, count: int, expected: int) -> bool:
    """Return whether the first run alone shows that `count` numbers all equal `expected`."""
    run_length, value, _, _ = _read_run(address, stop, bit_width)
    return run_length >= count and value == expected


@subroutine
def unpack_bits(source: int, count: int, out: int) -> None:
    """Write `count` bits as bytes, 64 at a time. The caller must ensure that the bits are there."""
    for done in range(0, count, 64):
        bits_to_bytes(out + done, load(source + (done >> 3), int64))


@subroutine
def decode_levels(address: int, stop: int, bit_width: int, count: int, out: int) -> bool:
    """Write `count` numbers of up to 7 bits as bytes, and return whether the runs were valid."""
    while count > 0:
        run_length, value, data, address = _read_run(address, stop, bit_width)
        if not run_length or (value >> bit_width) > 0:
            return False
        run_length = min(run_length, count)
        if value != _BIT_PACKED and run_length <= _SHORT_RUN_LENGTH:
            # A fixed number of stores is quicker than a call. The excess is overwritten or slack.
            for done in range(0, _SHORT_RUN_LENGTH, 8):
                store(out + done, value * _ONE_IN_EVERY_BYTE)
        elif value != _BIT_PACKED:
            set_bytes(out, value, run_length)
        elif bit_width == 1:
            unpack_bits(data, run_length, out)
        else:
            for group in range((run_length + 7) >> 3):
                packed = load(data + group * bit_width, int64)
                store(out + 8 * group, _unpack_group_to_bytes(packed, bit_width))
        out += run_length
        count -= run_length
    return True


@subroutine
def _unpack_group_to_bytes(word: int, bit_width: int) -> int:
    """Move eight packed numbers apart, until each has a byte of the word to itself."""
    # Four go to each half of the word.
    mask = (1 << (4 * bit_width)) - 1
    upper = (word >> (4 * bit_width)) & mask
    word = (word & mask) | (upper << 32)
    # Two go to each quarter.
    mask = ((1 << (2 * bit_width)) - 1) * 0x0000000100000001
    upper = (word >> (2 * bit_width)) & mask
    word = (word & mask) | (upper << 16)
    # One goes to each byte.
    mask = ((1 << bit_width) - 1) * 0x0001000100010001
    upper = (word >> bit_width) & mask
    return (word & mask) | (upper << 8)


@subroutine
def find_zeros(address: int, stop: int, count: int, max_zeros: int, out: int) -> int:
    """Write the indices of the zeros among `count` one-bit numbers, as int64.

    Returns how many there are, or -1 if that is more than `max_zeros` or the runs are malformed.
    """
    num_zeros = 0
    run_start = 0
    while run_start < count:
        run_length, value, data, address = _read_run(address, stop, 1)
        run_length = min(run_length, count - run_start)
        if not run_length or value > 1:
            return -1
        if value == 0:
            if num_zeros + run_length > max_zeros:
                return -1
            indices = array_at(out + num_zeros * 8, run_length, int64)
            for i in range(run_length):
                indices[i] = run_start + i
            num_zeros += run_length
        elif value == _BIT_PACKED:
            for done in range(0, run_length, _BITS_PER_LOAD):
                num_bits = min(run_length - done, _BITS_PER_LOAD)
                zero_bits = ~load(data + (done >> 3), int64) & ((1 << num_bits) - 1)
                while zero_bits:
                    if num_zeros == max_zeros:
                        return -1
                    store(out + num_zeros * 8, run_start + done + trailing_zeros(zero_bits))
                    zero_bits &= zero_bits - 1  # clears the lowest bit that is set
                    num_zeros += 1
        run_start += run_length
    return num_zeros


@subroutine
def decode_indices(
    address: int, stop: int, skip: int, count: int, dictionary: ChunkDictionary, out: int
) -> bool:
    """Pass over `skip` dictionary indices, and write the entries that the next `count` name.

    For a coded column it writes their codes. Returns whether the runs and the indices were valid.
    """
    if address >= stop or load_byte(address) > _MAX_INDEX_BIT_WIDTH:
        return False
    bit_width = load_byte(address)
    address += 1
    out_width = dictionary.entry_width if dictionary.entry_width else CODE_BYTES
    # Runs can be short, so their indices are collected in a tile before they are looked up.
    tile = stack_scratch()
    num_collected = 0
    while count > 0:
        run_length, value, data, address = _read_run(address, stop, bit_width)
        if not run_length:
            return False
        done = min(skip, run_length)
        skip -= done
        while done < run_length and count > 0:
            step = min(run_length - done, count, _TILE_INDICES)
            target = tile + 4 * num_collected
            first_group, index_in_group = done >> 3, done & 7
            if value != _BIT_PACKED:
                repeats = array_at(target, step, uint32)
                for i in range(step):
                    repeats[i] = value
            elif index_in_group:  # a slice begins inside a group, so go singly up to the next
                step = 1
                unpack_8(target, data + first_group * bit_width, bit_width)
                store(target, load(target + 4 * index_in_group, uint32))
            else:
                source = data + first_group * bit_width
                for group in range((step + 7) >> 3):
                    unpack_8(target + 32 * group, source + group * bit_width, bit_width)
            num_collected += step
            done += step
            count -= step
            if num_collected >= _TILE_INDICES or not count:
                if not _look_up(array_at(tile, num_collected, uint32), dictionary, out):
                    return False
                out += num_collected * out_width
                num_collected = 0
    return True


@subroutine
def _look_up(indices: Array, dictionary: ChunkDictionary, out: int) -> bool:
    """Write the entries or codes that `indices` name, and return whether they all exist."""
    max_index = uint32(0)
    for i in range(len(indices)):
        max_index = max(max_index, indices[i])
    if max_index >= dictionary.num_entries:
        return False
    if dictionary.entry_width == 0:
        codes = array_at(out, len(indices), uint32)
        for i in range(len(indices)):
            codes[i] = indices[i] + uint32(dictionary.base)
    elif dictionary.entry_width == 1:
        take_entries(dictionary.base, indices, uint8, out)
    elif dictionary.entry_width == 2:
        take_entries(dictionary.base, indices, uint16, out)
    elif dictionary.entry_width == 4:
        take_entries(dictionary.base, indices, uint32, out)
    else:
        take_entries(dictionary.base, indices, uint64, out)
    return True


@subroutine
def take_entries(table: int, indices: Array, dtype: NumberType, out: int) -> None:
    """Write the entries of `table` that `indices` name. The caller must ensure that all exist."""
    entries = array_at(table, 0, dtype)  # an unsigned index never looks at the length
    values = array_at(out, len(indices), dtype)
    for i in range(len(indices)):
        values[i] = entries[indices[i]]
