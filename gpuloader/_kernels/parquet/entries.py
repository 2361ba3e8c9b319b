"""Kernels that finish coded columns: their entries become one table, and their codes ids or text.

`first_buffers` has the index of each column's first buffer. The kernels check nothing. The caller
must ensure that every code names one of its column's entries, as `decode_columns` leaves them.
"""

from __future__ import annotations

from numba import int64, uint8, uint32

from gpuloader._kernels.compiler import kernel
from gpuloader._kernels.intrinsics import array_at, copy_bytes
from gpuloader._kernels.parquet.hybrid import take_entries
from gpuloader._kernels.parquet.records import (
    CODES,
    ENTRIES,
    ENTRY_BYTES,
    NULL_CODE,
    TEXT_NULLS,
    TEXT_OFFSETS,
    VALUES,
    Buffers,
)
from gpuloader._kernels.parquet.values import copy_text
from gpuloader._kernels.records import Int64s


@kernel
def concat_entries(
    first_buffers: Int64s, buffers: Buffers, is_text: bool, out: Int64s, out_text: int
) -> None:
    """Concatenate the columns' entries: numbers or offsets in `out`, and any bytes in `out_text`.

    The caller must ensure that both have room for them, and `out` for one more if it has offsets.
    """
    extra_offset = 1 if is_text else 0
    num_entries = 0
    text_bytes = 0  # it stays 0 for numbers
    for first_buffer in first_buffers:
        entries = buffers[first_buffer + ENTRIES]
        entry_bytes = buffers[first_buffer + ENTRY_BYTES]
        source = array_at(entries.address, entries.length + extra_offset, int64)
        target = out[num_entries:]
        for i in range(len(source)):
            target[i] = source[i] + text_bytes
        num_entries += entries.length
        if is_text:
            copy_bytes(out_text + text_bytes, entry_bytes.address, entry_bytes.length)
            text_bytes += entry_bytes.length


@kernel
def take_ids(
    first_buffers: Int64s,
    buffers: Buffers,
    first_entries: Int64s,
    ids: int,
    finds_min: bool,
    min_ids: Int64s,
) -> None:
    """Write the int64 id of each code to `VALUES`. The caller must ensure that they have room.

    `ids` is the address of an id for each of the concatenated entries, and `first_entries` has the
    index of each column's first among those. With `finds_min`, each column's item of `min_ids` is
    lowered to the least id that it got.
    """
    for index in range(len(first_buffers)):
        codes = buffers[first_buffers[index] + CODES]
        out = buffers[first_buffers[index] + VALUES]
        indices = array_at(codes.address, codes.length, uint32)
        take_entries(ids + 8 * first_entries[index], indices, int64, out.address)
        if finds_min:
            values = array_at(out.address, codes.length, int64)
            min_id = min_ids[index]
            for i in range(len(values)):
                min_id = min(min_id, values[i])
            min_ids[index] = min_id


@kernel
def measure_text(first_buffers: Int64s, buffers: Buffers, keeps_nulls: Int64s) -> None:
    """Write each column's `TEXT_OFFSETS` and `TEXT_NULLS`, and set the length of its `VALUES`.

    The caller must ensure that the first two have room for all the codes.
    """
    for index in range(len(first_buffers)):
        column = buffers[first_buffers[index] :]
        count = column[CODES].length
        codes = array_at(column[CODES].address, count, uint32)
        entry_offsets = array_at(column[ENTRIES].address, column[ENTRIES].length + 1, int64)
        offsets = array_at(column[TEXT_OFFSETS].address, count + 1, int64)
        is_null = array_at(column[TEXT_NULLS].address, count, uint8)
        text_bytes = 0
        for i in range(count):
            offsets[i] = text_bytes
            text_bytes += entry_offsets[codes[i] + 1] - entry_offsets[codes[i]]
            is_null[i] = (codes[i] == NULL_CODE) & (keeps_nulls[index] != 0)
        offsets[count] = text_bytes
        column[VALUES].length = text_bytes


@kernel
def expand_text(first_buffers: Int64s, buffers: Buffers) -> None:
    """Write the bytes of each code's entry to `VALUES`.

    The caller must ensure that `VALUES` has room for the length that `measure_text` gave it.
    """
    for first_buffer in first_buffers:
        column = buffers[first_buffer:]
        out = column[VALUES].address
        entry_bytes = column[ENTRY_BYTES].address
        entry_offsets = array_at(column[ENTRIES].address, column[ENTRIES].length + 1, int64)
        for code in array_at(column[CODES].address, column[CODES].length, uint32):
            length = entry_offsets[code + 1] - entry_offsets[code]
            copy_text(out, entry_bytes + entry_offsets[code], length)
            out += length
