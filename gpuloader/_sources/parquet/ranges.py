"""Reading column chunks from a remote file, in range requests that are made ahead of time."""

from __future__ import annotations

import threading
from bisect import bisect_right
from functools import partial
from typing import TypeAlias

from gpuloader._base.stats import timing
from gpuloader._base.waiting import hold_lock
from gpuloader._base.workers import Background
from gpuloader._sources.parquet.footers import ParquetFile
from gpuloader._table import Array

_MAX_PART_BYTES = 8 << 20
_MIN_PART_BYTES = 1 << 18
_STREAMING_BYTES = 32 << 20  # for one part of every column

ByteRange: TypeAlias = tuple[int, int]  # start and stop


class _RangePart:
    """The bytes of one range request. They are dropped once all the wanted ones have been read."""

    def __init__(self, start: int, stop: int, is_continuation: bool) -> None:
        self.start = start
        self.stop = stop
        self.unread_bytes = stop - start
        self.is_continuation = is_continuation  # of a column chunk that an earlier part began
        self.lock = threading.Lock()
        self.is_requested = False
        self.data: bytes | None = None
        self.error: Exception | None = None


class RangeReader:
    """A file object that prefetches the column chunks of some row groups, for one decoding thread.

    Args:
        streams: Whether to fetch each chunk one part ahead of where it is being read. Otherwise
            all parts are fetched at once.
        keeps: Whether parts can be read again until `release` drops them. Closing the reader then
            leaves them alone. Otherwise a part is dropped as soon as it has been read.
    """

    closed = False

    def __init__(
        self,
        file: ParquetFile,
        row_groups: int | list[int],
        slots: list[int],
        background: Background,
        *,
        streams: bool,
        keeps: bool = False,
    ) -> None:
        self._file = file
        self._background = background
        self._keeps_parts = keeps
        self._position = 0
        self._verify_lock = threading.Lock()
        self._is_verified = True
        self._pending: set[_RangePart] = set()

        chunks = _chunk_ranges(file, row_groups, slots)
        part_bytes = _MAX_PART_BYTES
        if streams:
            bytes_per_chunk = _STREAMING_BYTES // len(chunks)
            part_bytes = min(max(bytes_per_chunk, _MIN_PART_BYTES), _MAX_PART_BYTES)
        self._parts = _plan_parts(chunks, part_bytes, file.store.max_gap_bytes)
        if streams:
            self._request([part for part in self._parts if not part.is_continuation])
        else:
            self._request(self._parts)

    def verify(self) -> None:
        """Raise an error if the file had changed since opening when the latest bytes arrived."""
        with hold_lock(self._verify_lock):
            if not self._is_verified:
                # Set before the check, so that bytes that arrive during it are checked again.
                self._is_verified = True
                try:
                    self._file.require_reads_current()
                except BaseException:
                    self._is_verified = False
                    raise

    def read(self, count: int) -> bytes:
        start = self._position
        self._position = min(start + count, self._file.size)
        return b"".join(self.views(start, self._position))

    def views(self, start: int, stop: int) -> list[memoryview]:
        """Return the bytes from `start` to `stop` with no copy, as one view for each request."""
        stop = min(stop, self._file.size)
        parts = self._parts
        views = []
        index = max(bisect_right(parts, start, key=lambda part: part.start) - 1, 0)
        while start < stop and index < len(parts):
            part = parts[index]
            if not part.start <= start < part.stop:
                break
            index += 1
            if index < len(parts):
                next_part = parts[index]
                if next_part.is_continuation and not next_part.is_requested:
                    self._request([next_part])
            data = self._fetch(part)
            if data is None:
                break
            view = memoryview(data)[start - part.start : stop - part.start]
            views.append(view)
            start += len(view)
            if not self._keeps_parts:
                part.unread_bytes -= len(view)
            if part.unread_bytes <= 0:
                part.data = None
        if start < stop:  # Arrow reads past a column chunk in files from some old writers
            views.append(memoryview(self._file.read(start, stop)))
            self._is_verified = False
        return views

    def release(self, needed_starts: Array, needed_stops: Array) -> None:
        """Drop the fetched parts that overlap none of these ranges."""
        for part in self._parts:
            if not part.data:
                continue
            overlaps = (needed_starts < part.stop) & (needed_stops > part.start)
            if not overlaps.any():
                part.unread_bytes = 0
                part.data = None

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = (0, self._position, self._file.size)  # for SEEK_SET, SEEK_CUR and SEEK_END
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        if self._keeps_parts:
            return
        for part in self._parts:
            part.unread_bytes = 0
            part.data = None
            part.error = None

    def _request(self, parts: list[_RangePart]) -> None:
        """Start fetching these parts in the background."""
        self._pending.update(parts)
        for part in parts:
            part.is_requested = True
            self._background(partial(self._prefetch, part))

    def _prefetch(self, part: _RangePart) -> None:
        self._fetch(part)
        self._pending.discard(part)
        if not self._pending:
            self.verify()

    def _fetch(self, part: _RangePart) -> bytes | None:
        """Return a part's bytes, fetching them if no thread has, or None if it was dropped."""
        with timing("read"), hold_lock(part.lock):
            if part.error is not None:
                raise part.error
            if part.data is None and part.unread_bytes > 0:
                try:
                    part.data = self._file.read(part.start, part.stop)
                except Exception as error:
                    part.error = error  # the store has already retried, so no other thread should
                    raise
                self._is_verified = False
            return part.data


def request_ranges(file: ParquetFile, row_group: int, slots: list[int]) -> list[ByteRange]:
    """Return the range requests that fetch these column chunks whole."""
    chunks = _chunk_ranges(file, row_group, slots)
    parts = _plan_parts(chunks, _MAX_PART_BYTES, file.store.max_gap_bytes)
    return [(part.start, part.stop) for part in parts]


def _chunk_ranges(
    file: ParquetFile, row_groups: int | list[int], slots: list[int]
) -> list[ByteRange]:
    starts = file.chunks.start[row_groups][..., slots].ravel()
    stops = file.chunks.stop[row_groups][..., slots].ravel()
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


def _plan_parts(chunks: list[ByteRange], max_bytes: int, max_gap_bytes: int) -> list[_RangePart]:
    """Plan requests of up to `max_bytes`: large chunks are split, and small neighbours merged."""
    parts: list[_RangePart] = []
    for start, stop in sorted(chunks):
        if parts:
            last = parts[-1]
            is_near = 0 <= start - last.stop <= max_gap_bytes
            has_room = stop - last.start <= max_bytes
            if is_near and has_room and not last.is_continuation:
                last.stop = stop
                last.unread_bytes += stop - start  # the gap is fetched, but never read
                continue
        for part_start in range(start, stop, max_bytes):
            part_stop = min(part_start + max_bytes, stop)
            parts.append(_RangePart(part_start, part_stop, is_continuation=part_start > start))
    return parts
