"""Kernels that prepare pages for decompression by Arrow, and that keep decompressed copies.

Arrow decompresses zstd and gzip. A call for each page would take the GIL each time, so all of a
task's pages are made into one stream, which both formats allow:

    zstd-stream     := (frame | skippable-frame)*
    skippable-frame := uint32(0x184D2A50) uint32(size) byte{size}
    gzip-stream     := member*

Those pages are left with their `body` counted from the start of the decompressed stream, and with
the negative of their codec. The caller must ensure that `find_pages` has listed them.
"""

from __future__ import annotations

from numba import uint32

from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import copy_bytes, store
from gpuloader._kernels.parquet.records import GZIP, SNAPPY, UNCOMPRESSED, ZSTD, Chunks, Pages
from gpuloader._kernels.parquet.snappy import decompress_snappy
from gpuloader._kernels.records import Int64s

_SKIPPABLE_MAGIC = 0x184D2A50
_SKIPPABLE_HEADER_BYTES = 8


@kernel
def chain_zstd_frames(
    chunks: Chunks, num_row_groups: int, pages: Pages, data_stop: int
) -> tuple[int, int, int]:
    """Turn all that lies between zstd bodies into skippable frames, so that nothing need be copied.

    The frames' headers overwrite the starts of page headers, which are longer and have been read.
    Returns where the stream starts and stops, which is within the slack, and its uncompressed size.

    The caller must ensure that the chunks lie as `plan_reads` laid them out, up to `data_stop`, and
    take under 4 GiB.
    """
    stream_start = 0
    last_frame_stop = 0
    uncompressed_size = 0
    for row_group in range(num_row_groups):
        for index in range(row_group, len(chunks), num_row_groups):
            for page in pages[chunks[index].first_page : chunks[index].stop_page]:
                if page.codec != ZSTD:
                    continue
                if stream_start:
                    _write_skippable_header(last_frame_stop, page.body)
                else:
                    stream_start = page.body
                last_frame_stop = page.levels + page.compressed_size
                levels_size = page.body - page.levels
                page.body = uncompressed_size
                page.codec = -ZSTD
                uncompressed_size += page.uncompressed_size - levels_size
    if not stream_start:
        return data_stop, data_stop, 0
    stream_stop = data_stop + _SKIPPABLE_HEADER_BYTES
    _write_skippable_header(last_frame_stop, stream_stop)
    return stream_start, stream_stop, uncompressed_size


@subroutine
def _write_skippable_header(start: int, stop: int) -> None:
    store(start, uint32(_SKIPPABLE_MAGIC))
    store(start + 4, uint32(stop - start - _SKIPPABLE_HEADER_BYTES))


@kernel
def join_gzip_members(chunks: Chunks, pages: Pages, out: int) -> tuple[int, int]:
    """Concatenate the gzip bodies, and return the stream's compressed and uncompressed size.

    The caller must ensure that `out` has room for all the chunks' bytes.
    """
    compressed_size = uncompressed_size = 0
    for chunk in chunks:
        for page in pages[chunk.first_page : chunk.stop_page]:
            if page.codec != GZIP:
                continue
            levels_size = page.body - page.levels
            copy_bytes(out + compressed_size, page.body, page.compressed_size - levels_size)
            page.body = uncompressed_size
            page.codec = -GZIP
            compressed_size += page.compressed_size - levels_size
            uncompressed_size += page.uncompressed_size - levels_size
    return compressed_size, uncompressed_size


@kernel
def keep_pages(pages: Pages, outs: Int64s) -> None:
    """Copy each page, uncompressed, to its address in `outs`, and point its record at the copy.

    The record of a damaged page stays as it is. The caller must ensure that each output has room
    for the page's `uncompressed_size`, and that any codec but snappy has been undone.
    """
    for index in range(len(pages)):
        page = pages[index]
        out = outs[index]
        levels_size = page.rep_levels_size + page.def_levels_size
        body = out + levels_size
        body_size = page.uncompressed_size - levels_size
        copy_bytes(out, page.levels, levels_size)
        if page.codec != SNAPPY:
            copy_bytes(body, page.body, body_size)
        elif not decompress_snappy(page.body, page.levels + page.compressed_size, body, body_size):
            continue
        page.levels = out
        page.body = body
        page.codec = UNCOMPRESSED
        page.is_kept = 1
