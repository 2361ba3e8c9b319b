"""Readying pages for decompression, and keeping them decompressed.

Arrow decompresses zstd and gzip. A call for each page would take the GIL each time, so all of a
task's pages are made into one stream. Those pages are left with their `body` counted from the start
of the result, and with the negative of their codec. `find_pages` must have listed them.
"""

from __future__ import annotations

from numba import uint32

from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import copy_bytes, store
from gpuloader._kernels.parquet.records import GZIP, SNAPPY, UNCOMPRESSED, ZSTD, Chunks, Pages
from gpuloader._kernels.parquet.snappy import decompress_snappy
from gpuloader._kernels.records import Int64s

_SKIPPABLE_FRAME, _SKIPPABLE_HEADER_BYTES = 0x184D2A50, 8


@kernel
def chain_zstd_frames(
    chunks: Chunks, row_groups: int, pages: Pages, stop: int
) -> tuple[int, int, int]:
    """Mark all that lies between zstd bodies as frames to skip, so that nothing need be copied.

    The marks overwrite the starts of page headers, which are longer and have been read. The chunks
    must lie as `plan_reads` laid them out, up to `stop`, and take under 4 GiB. Returns where the
    stream starts and ends, which is within the slack, and its size once decompressed.
    """
    start = end = size = 0
    for group in range(row_groups):
        for index in range(group, len(chunks), row_groups):
            for page in pages[chunks[index].first_page : chunks[index].stop_page]:
                if page.codec == ZSTD:
                    if start:
                        _mark_skippable(end, page.body)
                    start, end = start or page.body, page.levels + page.compressed_size
                    body_size = page.uncompressed_size - (page.body - page.levels)
                    page.body, page.codec = size, -ZSTD
                    size += body_size
    if not start:
        return stop, stop, 0
    _mark_skippable(end, stop + _SKIPPABLE_HEADER_BYTES)
    return start, stop + _SKIPPABLE_HEADER_BYTES, size


@subroutine
def _mark_skippable(start: int, stop: int) -> None:
    store(start, uint32(_SKIPPABLE_FRAME))
    store(start + 4, uint32(stop - start - _SKIPPABLE_HEADER_BYTES))


@kernel
def join_gzip_members(chunks: Chunks, pages: Pages, out: int) -> tuple[int, int]:
    """Copy the gzip bodies end to end. `out` needs room for all the chunks' bytes.

    Returns the sizes before and after decompression.
    """
    compressed_size = uncompressed_size = 0
    for chunk in chunks:
        for page in pages[chunk.first_page : chunk.stop_page]:
            if page.codec == GZIP:
                levels_size = page.body - page.levels
                copy_bytes(out + compressed_size, page.body, page.compressed_size - levels_size)
                page.body, page.codec = uncompressed_size, -GZIP
                compressed_size += page.compressed_size - levels_size
                uncompressed_size += page.uncompressed_size - levels_size
    return compressed_size, uncompressed_size


@kernel
def keep_pages(pages: Pages, outs: Int64s) -> None:
    """Move pages, uncompressed, to room of their `uncompressed_size`. A damaged one stays as it is.

    Any codec but snappy must have been undone.
    """
    for index in range(len(pages)):
        page, out = pages[index], outs[index]
        levels_size = page.rep_levels_size + page.def_levels_size
        body, body_size = out + levels_size, page.uncompressed_size - levels_size
        copy_bytes(out, page.levels, levels_size)
        if page.codec != SNAPPY:
            copy_bytes(body, page.body, body_size)
        elif not decompress_snappy(page.body, page.levels + page.compressed_size, body, body_size):
            continue
        page.levels, page.body, page.codec, page.is_kept = out, body, UNCOMPRESSED, 1
