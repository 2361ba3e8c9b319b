"""Finding the pages of column chunks. A header is in Thrift's compact protocol."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import byte_at, kernel

DATA, DICTIONARY, DATA_V2 = 0, 2, 3
PLAIN, PLAIN_DICTIONARY, RLE, RLE_DICTIONARY = 0, 2, 3, 8
UNUSUAL, FULL = -1, -2
_MAX_PAGE_BYTES, _MAX_PAGE_VALUES = 1 << 28, 1 << 25


def _record(names: str) -> np.dtype[Any]:
    return np.dtype([(name, np.int64) for name in names.split()])


# `at` is an address. `inflated`, if not 0, is that of what follows the levels, decompressed.
PAGE = _record(
    "kind size stored crc values encoding repetition_bytes definition_bytes is_compressed "
    "at inflated"
)
CHUNK = _record(
    # What it is. `empty` is the definition level of an empty list, and -1 for scalars.
    "width codec defined empty "
    # Where its bytes are, and after how many levels to stop.
    "start stop wanted "
    # What `find_pages` finds.
    "first_page stop_page levels "
    # Where its arrays go, and for how many rows they have room.
    "values offsets valid_values valid_rows room "
    # What `decode` finds.
    "count rows null_values null_rows"
)


@kernel
def varint(at: int, stop: int) -> tuple[int, int]:
    """A number below 2**35, and the address after it: past `stop` if there is none."""
    number = 0
    for shift in range(0, 35, 7):
        if at >= stop:
            break
        number |= (byte_at(at) & 127) << shift
        at += 1
        if byte_at(at - 1) < 128:
            return number, at
    return 0, stop + 1


@kernel
def _header(at: int, stop: int, fields: Array) -> int:
    """Where it ends. `fields[0]` gets its numbers, and `fields[1]` those of the struct within."""
    fields[:] = -1
    depth = marks = 0  # the latest field of each open struct, a byte for each
    while depth >= 0 and at < stop:
        kind, step, at, number = byte_at(at) & 15, byte_at(at) >> 4, at + 1, 0
        marks += step
        field = marks & 255
        if not kind:
            depth, marks = depth - 1, marks >> 8
        elif not step or field >= fields.shape[1] or depth > 3:
            return UNUSUAL
        elif kind == 12:
            depth, marks = depth + 1, marks << 8
        elif kind == 8:
            number, at = varint(at, stop)
            at += number
        elif kind in (1, 2, 5, 6):
            if kind > 2:
                number, at = varint(at, stop)
            if depth < 2:
                fields[depth, field] = (number >> 1) ^ -(number & 1) if kind > 2 else 2 - kind
                if (depth, field) == (0, 4):
                    fields[0, 4] &= 0xFFFFFFFF  # a checksum, so that -1 can mean none
        else:
            return UNUSUAL
    return at if depth < 0 else stop + 1


@kernel
def _describe(page: Any, own: Array, inner: Array) -> bool:
    """Whether it is a page that we can decode."""
    page.kind, page["size"], page.stored, page.crc = own[1], own[2], own[3], own[4]
    page.values, page.encoding, page.is_compressed, page.inflated = inner[1], inner[2], 1, 0
    page.definition_bytes = page.repetition_bytes = 0
    if page.kind == DATA_V2:
        page.encoding, page.is_compressed = inner[4], inner[7] != 0
        page.definition_bytes, page.repetition_bytes = inner[5], inner[6]
    levels = page.definition_bytes + page.repetition_bytes
    return (
        page.kind in (DATA, DICTIONARY, DATA_V2)
        and page.encoding in (PLAIN, PLAIN_DICTIONARY, RLE_DICTIONARY)
        and 0 <= page.values <= _MAX_PAGE_VALUES
        and min(page.definition_bytes, page.repetition_bytes) >= 0
        and levels <= min(page["size"], page.stored)
        and page["size"] <= _MAX_PAGE_BYTES
    )


@kernel
def find_pages(chunks: Array, pages: Array) -> int:
    """List each chunk's whole pages, until they have the levels wanted. Gives how many in all."""
    count, fields = 0, np.empty((2, 32), np.int64)
    for chunk in chunks:
        at, chunk.first_page, chunk.levels = chunk.start, count, 0
        while chunk.levels < chunk.wanted:
            if count == len(pages):
                return FULL
            page = pages[count]
            page.at = _header(at, chunk.stop, fields)
            if page.at > chunk.stop:
                break
            if page.at == UNUSUAL or not _describe(page, fields[0], fields[1]):
                return UNUSUAL
            if page.kind == DICTIONARY and count > chunk.first_page:
                return UNUSUAL
            if page.kind == DATA and (
                (chunk.defined and fields[1, 3] != RLE)
                or (chunk.empty >= 0 and fields[1, 4] != RLE)
            ):
                return UNUSUAL
            at = page.at + page.stored
            if at > chunk.stop:
                break
            chunk.levels += page.values * (page.kind != DICTIONARY)
            count += 1
        chunk.stop_page = count
    return count
