"""From pages to the buffers of Arrow arrays."""

from __future__ import annotations

from typing import Any

from numpy import int64, uint8, uint32, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import (
    array_at,
    byte_at,
    copy_bytes,
    kernel,
    load,
    size_of,
    store,
)
from gpuloader._kernels.parquet import runs
from gpuloader._kernels.parquet.headers import DATA_V2, DICTIONARY, PLAIN
from gpuloader._kernels.parquet.snappy import inflate

SNAPPY = 1


@kernel
def decode(chunks: Array, pages: Array, dictionary: int, page_bytes: int, levels: int) -> bool:
    """Whether all went well. The addresses are of scratch space for any one page."""
    for chunk in chunks:
        chunk.count = chunk.rows = chunk.null_values = chunk.null_rows = entries = 0
        for page in pages[chunk.first_page : chunk.stop_page]:
            if page.kind == DICTIONARY:
                entries = page.values
                if entries * chunk.width > page["size"] or not _unwrap(chunk, page, dictionary):
                    return False
            elif not (
                _unwrap(chunk, page, page_bytes)
                and _decode_page(chunk, page, page_bytes, levels, dictionary, entries)
            ):
                return False
        if chunk.empty < 0:
            chunk.rows = chunk.count
            continue
        store(chunk.offsets + chunk.rows * 8, chunk.count)
        if load(chunk.offsets, int64(0)):  # it began in the middle of a list
            return False
    return True


@kernel
def _unwrap(chunk: Any, page: Any, out: int) -> bool:
    bare = page.repetition_bytes + page.definition_bytes
    copy_bytes(out, page.at, bare)
    at, size = page.inflated or page.at + bare, page["size"] - bare
    if chunk.codec == SNAPPY and page.is_compressed:
        return not size or inflate(at, page.at + page.stored, out + bare, size)
    if not page.inflated and page.stored != page["size"]:
        return False
    copy_bytes(out + bare, at, size)
    return True


@kernel
def _section(page: Any, at: int, stop: int, is_there: bool, declared: int) -> tuple[int, int]:
    """Where some levels begin and end."""
    if page.kind == DATA_V2 or not is_there:
        return at, at + declared
    return at + 4, at + 4 + (load(at, at) & 0xFFFFFFFF if at <= stop else 0)


@kernel
def _decode_page(chunk: Any, page: Any, at: int, levels: int, table: int, entries: int) -> bool:
    stop, is_list, count, bits = at + page["size"], chunk.empty >= 0, page.values, 1
    bits += chunk.defined > 1
    repeats, at = _section(page, at, stop, is_list, page.repetition_bytes)
    repeats_end = at
    defined, at = _section(page, at, stop, chunk.defined > 0, page.definition_bytes)
    if at > stop:
        return False
    is_full = not chunk.defined or runs.are_all(defined, at, bits, count, chunk.defined)
    if not (is_full or runs.levels(defined, at, bits, count, levels)):
        return False

    if is_list:
        offsets, room = chunk.offsets + chunk.rows * 8, chunk.room - chunk.rows
        rows = runs.zeros(repeats, repeats_end, count, chunk.count, room, offsets)
        if rows >= 0 and not is_full:
            count = _without_empty_lists(chunk, offsets, rows, levels, count)
        if min(rows, count) < 0:
            return False
        chunk.rows += rows
    present = count
    if not is_full:
        present, beyond, highest = 0, 0, chunk.defined
        for level in array_at(levels, count, uint8(0)):
            present, beyond = present + (level == highest), beyond + (level > highest)
        if beyond:
            return False

    out = chunk.values + chunk.count * chunk.width
    if page.encoding == PLAIN:
        if at + present * chunk.width > stop:
            return False
        copy_bytes(out, at, present * chunk.width)
    elif not (
        runs.look_up(at + 1, stop, byte_at(at), present, table, entries, uint32(0), out)
        if chunk.width == 4
        else runs.look_up(at + 1, stop, byte_at(at), present, table, entries, uint64(0), out)
    ):
        return False
    if present < count:
        if chunk.width == 4:
            _spread(chunk, levels, present, count, uint32(0))
        else:
            _spread(chunk, levels, present, count, uint64(0))
    chunk.count += count
    return True


@kernel
def _without_empty_lists(chunk: Any, offsets: int, rows: int, levels: int, count: int) -> int:
    """An empty or null list has a level but no value. Gives how many levels are left."""
    dropped = 0
    for row in range(rows):
        place = load(offsets + row * 8, int64(0))
        level = byte_at(levels + place - chunk.count)
        store(offsets + row * 8, place - dropped)
        dropped += level <= chunk.empty
        if level < chunk.empty:
            if not chunk.null_rows:
                _set_bits(chunk.valid_rows, chunk.room)
            _clear_bit(chunk.valid_rows, chunk.rows + row, True)
            chunk.null_rows += 1
    kept, empty = 0, chunk.empty
    for i in range(count):
        level = byte_at(levels + i)
        store(levels + kept, uint8(level))
        kept += level > empty
    return kept if kept + dropped == count else -1


@kernel
def _spread(chunk: Any, levels: int, present: int, count: int, word: Any) -> None:
    """Move a page's values to their places among its nulls."""
    width, first, defined, valid = size_of(word), chunk.count, chunk.defined, chunk.valid_values
    if not chunk.null_values:
        _set_bits(valid, chunk.levels)
    chunk.null_values += count - present
    out = chunk.values + first * width
    for i in range(count - 1, -1, -1):
        is_null = byte_at(levels + i) != defined
        present -= not is_null
        store(out + i * width, word if is_null else load(out + present * width, word))
        _clear_bit(valid, first + i, is_null)


@kernel
def _set_bits(bits: int, count: int) -> None:
    array_at(bits, count + 7 >> 3, uint8(0))[:] = 255


@kernel
def _clear_bit(bits: int, place: int, whether: bool) -> None:
    at = bits + (place >> 3)
    store(at, uint8(byte_at(at) & ~(int64(whether) << (place & 7))))
