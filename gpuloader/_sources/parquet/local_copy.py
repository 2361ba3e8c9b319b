"""A copy of a remote row group on the local disk, kept while slices of it are being read.

Without a copy, each slice would take a request for each column, and more to find its pages.
"""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from functools import partial

import pyarrow.parquet as pq

from gpuloader._base.stats import timing
from gpuloader._base.waiting import hold_lock
from gpuloader._base.workers import Background
from gpuloader._sources.parquet.footers import ParquetFile
from gpuloader._sources.parquet.ranges import ByteRange, request_ranges
from gpuloader._sources.storage.stores import Store


class LocalCopy(ParquetFile):
    """A sparse file with some column chunks at the offsets that they have in the remote file.

    Making one starts the downloads. The file has no name on the disk, so not even a killed process
    leaves it behind.
    """

    def __init__(
        self, remote: ParquetFile, row_group: int, slots: list[int], background: Background
    ) -> None:
        self.layout = remote.layout
        self.rows = remote.rows
        self.chunk_table = remote.chunk_table
        self.name = remote.name
        self.keys = remote.keys
        self.size = remote.size
        self._remote = remote

        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.store = Store()
        self.path = f"/dev/fd/{self._file.fileno()}"

        ranges = request_ranges(remote, row_group, slots)
        self._locks = {byte_range: threading.Lock() for byte_range in ranges}
        self._missing = set(ranges)
        self._error: Exception | None = None
        self._is_verified = False
        for byte_range in self._locks:
            background(partial(self._download, byte_range))

    def download_all(self) -> LocalCopy:
        """Wait for the downloads, and return this file. Nothing may be read from it before."""
        for byte_range in self._locks:
            self._download(byte_range)
        if not self._is_verified:
            self._remote.require_reads_current()
            self._is_verified = True
        return self

    def read(self, start: int, stop: int) -> bytes:
        return os.pread(self._file.fileno(), stop - start, start)

    def footer(self) -> pq.FileMetaData:
        return self._remote.footer()

    def require_unchanged(self) -> None:
        """Do nothing, since the remote file was checked when the downloads ended."""

    def _download(self, byte_range: ByteRange) -> None:
        """Download a range, or wait for the thread that is doing so."""
        with timing("read"), hold_lock(self._locks[byte_range]):
            if self._error is not None:
                raise self._error
            if byte_range not in self._missing:
                return
            start, stop = byte_range
            try:
                self._write(memoryview(self._remote.read(start, stop)), start)
            except Exception as error:
                self._error = error  # the store has already retried, so no other thread should
                raise
            self._missing.remove(byte_range)

    def _write(self, data: memoryview, position: int) -> None:
        try:
            os.ftruncate(self._file.fileno(), self.size)
            while data:
                written = os.pwrite(self._file.fileno(), data, position)
                data = data[written:]
                position += written
        except OSError as error:
            raise OSError(
                error.errno,
                f"a row group of {self.name} cannot be kept in {tempfile.gettempdir()} while it is "
                f"shuffled ({error.strerror}); set TMPDIR to a disk with more room",
            ) from None
