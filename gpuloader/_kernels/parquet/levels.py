"""Finding the sections of a data page, and the rows that its repetition levels start.

    page-v1 := compressed((uint32(size) rep-levels)? (uint32(size) def-levels)? values)
    page-v2 := rep-levels? def-levels? compressed(values)

Levels are runs (`hybrid.py`), and are absent if their maximum is 0. The header of a version-2 page
gives their sizes. We call the compressed part a page's **body**. The caller must ensure that
`scratch` is as large as `size_buffers` makes it for the page.
"""

from __future__ import annotations

from typing import NamedTuple

from numba import uint8, uint32

from gpuloader._kernels.compiler import subroutine
from gpuloader._kernels.intrinsics import array_at, load, store
from gpuloader._kernels.parquet.hybrid import decode_levels, find_zeros
from gpuloader._kernels.parquet.lists import count_equal, highest_level
from gpuloader._kernels.parquet.records import (
    DATA_PAGE_V2,
    SNAPPY,
    LeafRecord,
    PageRecord,
    ScratchRecord,
)
from gpuloader._kernels.parquet.snappy import decompress_snappy


class PageSections(NamedTuple):
    """The addresses at which a data page's levels start and stop, and its values start."""

    rep_start: int
    rep_stop: int
    def_start: int
    def_stop: int
    values_start: int


@subroutine
def uncompressed_body(page: PageRecord, scratch: ScratchRecord) -> tuple[int, int]:
    """Return where a page's body starts and stops, with snappy undone, or 0 and 0 if that fails.

    The caller must ensure that any other codec has been undone.
    """
    size = page.uncompressed_size - page.rep_levels_size - page.def_levels_size
    if page.codec != SNAPPY:
        return page.body, page.body + size
    if decompress_snappy(page.body, page.levels + page.compressed_size, scratch.page, size):
        return scratch.page, scratch.page + size
    return 0, 0


@subroutine
def bit_width_of(max_level: int) -> int:
    bit_width = 0
    while max_level >> bit_width:
        bit_width += 1
    return bit_width


@subroutine
def find_sections(
    page: PageRecord, leaf: LeafRecord, body_start: int, body_stop: int
) -> PageSections:
    """Find a data page's levels and values.

    The caller must refuse the page if `values_start` is past `body_stop`.
    """
    if page.type == DATA_PAGE_V2:
        rep_stop = page.levels + page.rep_levels_size
        def_stop = rep_stop + page.def_levels_size
        return PageSections(page.levels, rep_stop, rep_stop, def_stop, body_start)

    rep_start = rep_stop = def_start = address = body_start
    if leaf.max_rep_level:
        rep_start = address + 4
        rep_stop = rep_start + load(address, uint32)
        address = rep_stop
    if leaf.max_def_level and address <= body_stop:
        def_start = address + 4
        address = def_start + load(address, uint32)
    return PageSections(rep_start, rep_stop, def_start, address, address)


@subroutine
def find_row_starts(
    leaf: LeafRecord, start: int, stop: int, num_values: int, max_rows: int, scratch: ScratchRecord
) -> int:
    """Write the index of each repetition level that is 0 to `scratch.row_starts`.

    For nested lists, the levels are left in `scratch.rep_levels`. Returns the number of rows, or -1
    if that is more than `max_rows` or the levels are malformed.
    """
    if leaf.max_rep_level == 1:
        return find_zeros(start, stop, num_values, max_rows, scratch.row_starts)
    bit_width = bit_width_of(leaf.max_rep_level)
    if not decode_levels(start, stop, bit_width, num_values, scratch.rep_levels):
        return -1
    rep_levels = array_at(scratch.rep_levels, num_values, uint8)
    if highest_level(rep_levels) > leaf.max_rep_level or count_equal(rep_levels, 0) > max_rows:
        return -1
    num_rows = 0
    for index in range(num_values):
        # With no branch: every index is written, and is overwritten unless it starts a row.
        store(scratch.row_starts + 8 * num_rows, index)
        num_rows += rep_levels[index] == 0
    return num_rows
