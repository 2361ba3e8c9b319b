"""Finishing coded columns: their entries become one table, and their codes ids or text.

`columns` has the first buffer of each column. `first_entries` has the place of each one's entries
in the common table, and then the end. Every code must name one of its column's entries.
"""

from __future__ import annotations

from numpy import int64, uint8, uint32

from gpuloader._kernels.compiler import kernel
from gpuloader._kernels.intrinsics import array_at, copy_bytes
from gpuloader._kernels.parquet.hybrid import take_words
from gpuloader._kernels.parquet.records import (
    CODES,
    ENTRIES,
    ENTRY_BYTES,
    TEXT_NULLS,
    TEXT_OFFSETS,
    VALUES,
    Buffers,
)
from gpuloader._kernels.parquet.values import copy_text
from gpuloader._kernels.records import Int64s


@kernel
def pack_entries(columns: Int64s, buffers: Buffers, is_text: bool, out: Int64s, text: int) -> None:
    """Lay the entries end to end: numbers or offsets in `out`, and any bytes in `text`."""
    count = text_bytes = 0
    for column in columns:
        entries, entry_bytes = buffers[column + ENTRIES], buffers[column + ENTRY_BYTES]
        source = array_at(entries.address, entries.length + is_text, int64(0))
        target = out[count:]
        for i in range(len(source)):
            target[i] = source[i] + text_bytes
        count += entries.length
        if is_text:
            copy_bytes(text + text_bytes, entry_bytes.address, entry_bytes.length)
            text_bytes += entry_bytes.length


@kernel
def take_ids(
    columns: Int64s, buffers: Buffers, first_entries: Int64s, ids: int, checks: bool, lowest: Int64s
) -> None:
    """Write the int64 id of each code to `VALUES`, which must have room for them.

    If it `checks`, each column's `lowest` id is lowered to that of its values.
    """
    for index in range(len(columns)):
        codes, out = buffers[columns[index] + CODES], buffers[columns[index] + VALUES]
        indices = array_at(codes.address, codes.length, uint32(0))
        take_words(ids + 8 * first_entries[index], indices, int64(0), out.address)
        values, least = (
            array_at(out.address, codes.length if checks else 0, int64(0)),
            lowest[index],
        )
        for i in range(len(values)):
            least = min(least, values[i])
        lowest[index] = least


@kernel
def measure_text(columns: Int64s, buffers: Buffers, keeps_nulls: Int64s) -> None:
    """Write `TEXT_OFFSETS` and `TEXT_NULLS`, which must have room, and the length of `VALUES`."""
    for index in range(len(columns)):
        column = buffers[columns[index] :]
        count, total = column[CODES].length, 0
        codes = array_at(column[CODES].address, count, uint32(0))
        entries = array_at(column[ENTRIES].address, column[ENTRIES].length + 1, int64(0))
        offsets = array_at(column[TEXT_OFFSETS].address, count + 1, int64(0))
        is_null = array_at(column[TEXT_NULLS].address, count, uint8(0))
        for i in range(count):
            offsets[i] = total
            total += entries[codes[i] + 1] - entries[codes[i]]
            is_null[i] = (codes[i] == 0) & (keeps_nulls[index] != 0)
        offsets[count] = column[VALUES].length = total


@kernel
def expand_text(columns: Int64s, buffers: Buffers) -> None:
    """Write the bytes that `measure_text` counted to `VALUES`, which must have room for them."""
    for first_buffer in columns:
        column = buffers[first_buffer:]
        out, text = column[VALUES].address, column[ENTRY_BYTES].address
        entries = array_at(column[ENTRIES].address, column[ENTRIES].length + 1, int64(0))
        for code in array_at(column[CODES].address, column[CODES].length, uint32(0)):
            length = entries[code + 1] - entries[code]
            copy_text(out, text + entries[code], length)
            out += length
