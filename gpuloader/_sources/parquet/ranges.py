"""A remote file as a decoder sees it: the byte ranges of some row groups, fetched ahead."""

from __future__ import annotations

import threading
from bisect import bisect_right
from functools import partial

from gpuloader._base.stats import timing
from gpuloader._base.waiting import holding
from gpuloader._base.workers import Background
from gpuloader._sources.parquet.footers import ParquetFile
from gpuloader._table import Array

_MAX_PART_BYTES = 8 << 20
_MIN_PART_BYTES = 1 << 18
_STREAMING_BYTES = 32 << 20  # for one part of every column


class _RangePart:
    """One request. Its bytes are dropped once all the wanted ones have been read."""

    def __init__(self, start: int, stop: int, continues: bool) -> None:
        self.start, self.stop, self.unread = start, stop, stop - start
        self.continues = continues  # a column that an earlier part began
        self.lock = threading.Lock()
        self.was_asked_for = False
        self.data: bytes | None = None
        self.error: Exception | None = None


class RangeReader:
    """A file object for one decoding thread.

    A row group that is read whole is fetched at once. If it `streams`, each column is fetched a
    part ahead of where it is read. If it `keeps` its parts, they can be read again until they are
    released, and closing the reader leaves them alone.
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
        spans = _spans_of(file, row_groups, slots)
        self._keeps = keeps
        self._file, self._background = file, background
        self._position = 0
        self._verifying = threading.Lock()
        self._is_verified = True
        most = _STREAMING_BYTES // len(spans) if streams else _MAX_PART_BYTES
        most = min(max(most, _MIN_PART_BYTES), _MAX_PART_BYTES)
        self._parts = _cut(spans, most, file.store.max_gap_bytes)
        self._pending: set[_RangePart] = set()
        self._ask_for([part for part in self._parts if not (streams and part.continues)])

    def verify(self) -> None:
        """See that the file was still the one that was opened when the last bytes came."""
        with holding(self._verifying):
            if not self._is_verified:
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
        """The bytes from `start` to `stop`, in the pieces in which they came, with no copy."""
        stop = min(stop, self._file.size)
        parts, pieces = self._parts, []
        index = max(bisect_right(parts, start, key=lambda part: part.start) - 1, 0)
        while (
            start < stop and index < len(parts) and parts[index].start <= start < parts[index].stop
        ):
            part, index = parts[index], index + 1
            if index < len(parts) and parts[index].continues and not parts[index].was_asked_for:
                self._ask_for([parts[index]])
            if (data := self._fetch(part)) is None:
                break
            pieces.append(memoryview(data)[start - part.start : stop - part.start])
            start += len(pieces[-1])
            part.unread -= 0 if self._keeps else len(pieces[-1])
            if part.unread <= 0:
                part.data = None
        if start < stop:  # Arrow reads past a column in files from some old writers
            pieces.append(memoryview(self._file.read(start, stop)))
            self._is_verified = False
        return pieces

    def release(self, needed_starts: Array, needed_stops: Array) -> None:
        """Drop the parts that have none of these ranges."""
        for part in self._parts:
            if part.data and not ((needed_starts < part.stop) & (needed_stops > part.start)).any():
                part.unread, part.data = 0, None

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        for part in () if self._keeps else self._parts:
            part.unread, part.data, part.error = 0, None, None

    def _ask_for(self, parts: list[_RangePart]) -> None:
        self._pending.update(parts)
        for part in parts:
            part.was_asked_for = True
            self._background(partial(self._prefetch, part))

    def _prefetch(self, part: _RangePart) -> None:
        self._fetch(part)
        self._pending.discard(part)
        if not self._pending:
            self.verify()

    def _fetch(self, part: _RangePart) -> bytes | None:
        with timing("read"), holding(part.lock):
            if part.error is not None:
                raise part.error
            if part.data is None and part.unread > 0:
                try:
                    part.data = self._file.read(part.start, part.stop)
                except Exception as error:
                    part.error = error  # its retries are spent
                    raise
                self._is_verified = False
            return part.data


def requests_for(file: ParquetFile, row_group: int, slots: list[int]) -> list[tuple[int, int]]:
    """The byte ranges in which these columns are fetched, if they are wanted whole."""
    parts = _cut(_spans_of(file, row_group, slots), _MAX_PART_BYTES, file.store.max_gap_bytes)
    return [(part.start, part.stop) for part in parts]


def _spans_of(
    file: ParquetFile, row_groups: int | list[int], slots: list[int]
) -> list[tuple[int, int]]:
    starts = file.chunks.start[row_groups][..., slots].ravel()
    stops = file.chunks.stop[row_groups][..., slots].ravel()
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


def _cut(spans: list[tuple[int, int]], most: int, max_gap: int) -> list[_RangePart]:
    """Requests of up to `most` bytes: large columns are split, and small neighbours joined."""
    parts: list[_RangePart] = []
    for start, stop in sorted(spans):
        last = parts[-1] if parts else None
        is_near = last and not last.continues and 0 <= start - last.stop <= max_gap
        if last and is_near and stop - last.start <= most:
            last.stop, last.unread = stop, last.unread + stop - start
        else:
            parts += (
                _RangePart(at, min(at + most, stop), at > start) for at in range(start, stop, most)
            )
    return parts
