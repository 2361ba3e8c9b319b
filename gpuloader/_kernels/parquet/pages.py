"""Finding the pages in the bytes that have been read of some column chunks.

    column-chunk := dictionary-page? data-page*
    page         := PageHeader byte{compressed_size}                              page_header.py

The header of a data page counts its values, with nulls. Outside lists, those are its rows.
"""

from __future__ import annotations

from numba import int64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import array_at, stack_scratch
from gpuloader._kernels.parquet.page_header import (
    MALFORMED_HEADER,
    NUM_HEADER_FIELDS,
    describe_page,
    is_intact,
    read_header,
)
from gpuloader._kernels.parquet.records import (
    DAMAGED,
    DICTIONARY_PAGE,
    KEPT_DICTIONARY,
    KEPT_OPEN_PAGE,
    KEPT_PAGES_PER_CHUNK,
    NEEDS_MORE_PAGES,
    NO_PAGE,
    OK,
    PLAIN_DICTIONARY,
    RLE_DICTIONARY,
    ChunkRecord,
    Chunks,
    LeafRecord,
    Leaves,
    Pages,
)


@kernel
def find_pages(chunks: Chunks, kept_pages: Pages, leaves: Leaves, pages: Pages) -> int:
    """List each chunk's kept pages and the whole ones in its `data`, as far as they are wanted.

    The cursor moves past a dictionary, and past pages that are known to end before `start_row`.
    Returns the number of pages, or -1 if `pages` is too short. It must then be called again on the
    original chunks.

    The caller must ensure that the `data_bytes` from each `data` are readable, and that
    `kept_pages` has `KEPT_PAGES_PER_CHUNK` records for each chunk.
    """
    num_pages = 0
    fields = array_at(stack_scratch(), NUM_HEADER_FIELDS, int64)
    for index in range(len(chunks)):
        chunk = chunks[index]
        leaf = leaves[chunk.leaf]
        chunk_kept_pages = kept_pages[KEPT_PAGES_PER_CHUNK * index :]
        chunk.first_page = num_pages
        chunk.missing_bytes = 0
        if num_pages + KEPT_PAGES_PER_CHUNK >= len(pages):
            return -1
        if chunk.has_dictionary:
            pages[num_pages] = chunk_kept_pages[KEPT_DICTIONARY]
            num_pages += 1
        status, num_pages = _list_pages(chunk, chunk_kept_pages, leaf, pages, num_pages, fields)
        chunk.status = status
        if num_pages == len(pages):
            return -1
        if status != OK:
            num_pages = chunk.first_page
        chunk.stop_page = num_pages
        _summarise_pages(chunk, leaf, pages)
    return num_pages


@subroutine
def _list_pages(
    chunk: ChunkRecord,
    kept_pages: Array,
    leaf: LeafRecord,
    pages: Array,
    num_pages: int,
    fields: Array,
) -> tuple[int, int]:
    """Append one chunk's wanted pages, and return its status and the new number of pages."""
    address = chunk.data
    stop = chunk.data + chunk.data_bytes
    address_to_position = chunk.position - chunk.data
    values_seen = chunk.values_before
    has_enough = False
    is_open_page_next = chunk.open_values > 0
    while values_seen < chunk.num_values and not has_enough and num_pages < len(pages):
        page = pages[num_pages]
        if is_open_page_next:
            pages[num_pages] = kept_pages[KEPT_OPEN_PAGE]
            is_open_page_next = False
        else:
            page.levels = read_header(address, stop, fields)
            if page.levels == MALFORMED_HEADER:
                return DAMAGED, num_pages
            if page.levels > stop:
                break
            status = describe_page(page, fields, leaf, chunk.codec)
            if status != OK:
                return status, num_pages
            page_stop = page.levels + page.compressed_size
            if page.type != DICTIONARY_PAGE:
                chunk.largest_page_bytes = max(chunk.largest_page_bytes, page_stop - address)
            if page_stop > stop:
                chunk.missing_bytes = page_stop - stop
                break
            page.next_position = page_stop + address_to_position
            address = page_stop

        is_wanted = page.num_values > 0
        if page.type == DICTIONARY_PAGE:
            if values_seen or num_pages > chunk.first_page:  # it must be the first page
                return DAMAGED, num_pages
            chunk.position = page.next_position
            is_wanted = True
        elif leaf.max_rep_level:
            # Only levels tell the rows of lists, so one page more than the estimate is listed.
            has_enough = values_seen >= chunk.wanted_values
            values_seen += page.num_values
        else:
            values_seen += page.num_values
            has_enough = values_seen >= chunk.stop_row
            if values_seen <= chunk.start_row:
                chunk.position = page.next_position
                chunk.rows_before = chunk.values_before = values_seen
                is_wanted = False
        if values_seen > chunk.num_values:
            return DAMAGED, num_pages
        if is_wanted:
            if not page.is_kept and not is_intact(page, fields):
                return DAMAGED, num_pages
            num_pages += 1

    if has_enough or values_seen >= chunk.num_values:
        return OK, num_pages
    if stop + address_to_position == chunk.stop_position:  # there is no more to read
        return DAMAGED, num_pages
    if leaf.max_rep_level:  # decoding will tell whether these pages have the rows after all
        return OK, num_pages
    return NEEDS_MORE_PAGES, num_pages


@subroutine
def _summarise_pages(chunk: ChunkRecord, leaf: LeafRecord, pages: Array) -> None:
    """Set the chunk's `dictionary_page`, `open_page` and `found_bytes`.

    A dictionary is left out of its pages once the writer has given up using it.
    """
    chunk.dictionary_page = chunk.open_page = NO_PAGE
    chunk_pages = pages[chunk.first_page : chunk.stop_page]
    num_data_pages = len(chunk_pages)
    if len(chunk_pages) and chunk_pages[0].type == DICTIONARY_PAGE:
        num_data_pages -= 1
        may_be_used = num_data_pages == 0
        for page in chunk_pages[1:]:
            may_be_used |= page.encoding in (RLE_DICTIONARY, PLAIN_DICTIONARY)
        if may_be_used:
            chunk.dictionary_page = chunk.first_page
        else:
            chunk.first_page += 1

    # Among several pages of lists, only decoding tells which one the slice ends in.
    if num_data_pages == 1 or (num_data_pages and not leaf.max_rep_level):
        chunk.open_page = chunk.stop_page - 1
    chunk.found_bytes = 0
    for page in pages[chunk.first_page : chunk.stop_page]:
        chunk.found_bytes += page.uncompressed_size
