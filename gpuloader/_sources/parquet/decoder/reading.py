"""Getting pages into memory: reading their bytes, undoing zstd and gzip, and copying them out.

    page := header version-2-levels? compressed(body)

The kernels undo snappy themselves, as they decode.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import address_of
from gpuloader._base.stats import timing
from gpuloader._kernels.parquet.records import GZIP, SNAPPY, UNCOMPRESSED, ZSTD
from gpuloader._sources.parquet.decoder import memory
from gpuloader._sources.parquet.decoder.plan import FallBackToArrow
from gpuloader._sources.parquet.footers import ParquetFile
from gpuloader._sources.parquet.ranges import RangeReader
from gpuloader._table import Array

SUPPORTED_CODECS = frozenset({UNCOMPRESSED, SNAPPY, GZIP, ZSTD})
_OTHER_CODEC_NAMES = {3: "LZO", 4: "Brotli", 5: "LZ4", 7: "LZ4"}
_MAX_READ_BYTES = 1 << 31


class DamagedPagesError(Exception):
    """The pages of some columns cannot be read or decompressed."""


class RowGroupInput(NamedTuple):
    """A row group, and if its file is remote, the reader that fetches it."""

    file: ParquetFile
    row_group: int
    remote: RangeReader | None


class PageReader:
    """A reader of pages from some row groups, local or remote.

    Attributes:
        is_local: Whether the kernels read the files themselves.
        paths: For each row group, the `path` of its `RANGE` records. That is the address of its
            file's path if `is_local`, and otherwise the row group's index.
    """

    def __init__(
        self, kernels: ModuleType, row_groups: Sequence[RowGroupInput], codecs: Array
    ) -> None:
        """Raise `FallBackToArrow` if `codecs`, by column and row group, has any that we lack."""
        self._kernels = kernels
        self._row_groups = row_groups
        self._codecs = set(codecs.ravel().tolist())
        if not self._codecs <= SUPPORTED_CODECS:
            raise FallBackToArrow(_reasons_for_other_codecs(codecs))

        has_remote = any(source.remote for source in row_groups)
        self.is_local = hasattr(os, "pread") and not has_remote
        files = dict.fromkeys(source.file for source in row_groups)
        self._c_paths = {file: os.fsencode(file.path) + b"\0" for file in files}
        if self.is_local:
            addresses = [address_of(self._c_paths[source.file]) for source in row_groups]
            self.paths = np.array(addresses, np.int64)
        else:
            self.paths = np.arange(len(row_groups), dtype=np.int64)

    def read(self, ranges: Array, size: int) -> pa.Buffer:
        """Read `RANGE` records into a new buffer of `size` bytes. Each `out` is an offset in it."""
        if size >= _MAX_READ_BYTES:
            raise DamagedPagesError
        data = memory.allocate_buffer(size)
        if self.is_local:
            ranges["out"] += data.address
            with timing("read"):
                if not self._kernels.read_ranges(ranges):
                    raise DamagedPagesError
        else:
            self._read_in_python(ranges, np.frombuffer(data, np.uint8))
        return data

    def _read_in_python(self, ranges: Array, target: Array) -> None:
        for index, position, size, out in ranges.tolist():
            file, _, remote = self._row_groups[index]
            stop = position + size
            parts = remote.views(position, stop) if remote else [file.read(position, stop)]
            if sum(map(len, parts)) != size:
                raise DamagedPagesError
            for part in parts:
                target[out : out + len(part)] = np.frombuffer(part, np.uint8)
                out += len(part)

    def decompress(
        self, chunks: Array, pages: Array, data: pa.Buffer, size: int
    ) -> list[pa.Buffer]:
        """Decompress the zstd and gzip pages in the first `size` bytes of `data`.

        Those pages then point into the returned buffers, which the caller must keep alive.
        """
        kernels = self._kernels
        bodies = {}
        if GZIP in self._codecs:
            stream = memory.allocate_buffer(size)
            stop, uncompressed_size = kernels.join_gzip_members(chunks, pages, stream.address)
            bodies[GZIP] = _decompress_stream("gzip", stream, 0, stop, uncompressed_size)
        if ZSTD in self._codecs:
            base = data.address
            start, stop, uncompressed_size = kernels.chain_zstd_frames(
                chunks, len(self._row_groups), pages, base + size
            )
            bodies[ZSTD] = _decompress_stream(
                "zstd", data, start - base, stop - base, uncompressed_size
            )
        # The kernels have negated those pages' codec, and made their `body` an offset.
        for codec, buffer in bodies.items():
            pages["body"][pages["codec"] == -codec] += buffer.address
        return list(bodies.values())

    def require_unchanged(self) -> None:
        """Raise an error if any of the files has changed."""
        for source in self._row_groups:
            if source.remote:
                source.remote.verify()
        for file in self._c_paths:
            if not file.store.is_remote:
                file.require_unchanged()


def copy_pages(kernels: ModuleType, pages: Array, indices: Array) -> tuple[Array, pa.Buffer]:
    """Copy some pages, uncompressed, to a buffer that can outlive the slice that read them.

    Returns new `PAGE` records and that buffer. The record of a damaged page is not `is_kept`.
    """
    copies = pages.take(indices)
    addresses, owner = memory.allocate_jointly(copies["uncompressed_size"])
    kernels.keep_pages(copies, addresses)
    return copies, owner


def _decompress_stream(
    codec: str, buffer: pa.Buffer, start: int, stop: int, uncompressed_size: int
) -> pa.Buffer:
    try:
        return memory.decompress(codec, buffer, start, stop, uncompressed_size)
    except (pa.ArrowInvalid, OSError):
        raise DamagedPagesError from None


def _reasons_for_other_codecs(codecs: Array) -> dict[int, str]:
    reasons = {}
    for column, column_codecs in enumerate(codecs.tolist()):
        for codec in set(column_codecs) - SUPPORTED_CODECS:
            name = _OTHER_CODEC_NAMES.get(codec, "an unknown codec")
            reasons[column] = f"it is compressed with {name}"
    return reasons
