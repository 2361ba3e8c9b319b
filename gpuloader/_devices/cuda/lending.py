"""Lends device memory to the training loop, and takes it back when that is safe.

A dropped batch may still be read by work that the loop has queued. So its memory is set aside, and
goes back to the pool only once that work has run.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from typing import Any, NamedTuple

import cupy

from gpuloader._devices.cuda.streams import DevicePointer, record_event

_PER_THREAD_STREAM = 2  # cudaStreamPerThread: a different stream in each thread that names it


class LoopStreams:
    """The streams on which the loop reads one pass's batches."""

    def __init__(self) -> None:
        self._streams: dict[int | None, Any] = {}

    def add(self, handle: int | None, stream: Any) -> None:
        """Record a stream, and keep it alive. A handle of None stands for any stream at all."""
        if handle == _PER_THREAD_STREAM:
            handle = None
        self._streams[handle] = stream

    def record_events(self) -> list[Any] | None:
        """Record an event on each stream. It returns None if the streams are not all known."""
        handles = list(self._streams)  # a copy, since the loop's thread may add one
        known_handles = [handle for handle in handles if handle is not None]
        if len(known_handles) < len(handles):
            return None
        return list(map(record_event, known_handles))


class _Loan:
    """The owner of an allocation's arrays. When the last of them dies, it queues the allocation."""

    def __init__(
        self,
        pointer: DevicePointer,
        streams: LoopStreams,
        dropped: deque[tuple[DevicePointer, LoopStreams]],
    ) -> None:
        self._pointer = pointer
        self._streams = streams
        self._dropped = dropped

    def __del__(self) -> None:
        self._dropped.append((self._pointer, self._streams))


class _PendingFree(NamedTuple):
    """Dropped allocations, and the events after which they are idle.

    `events` is None if the loop's streams are unknown. Only a wait for the whole device then tells.
    """

    pointers: list[DevicePointer]
    nbytes: int
    events: list[Any] | None

    def is_idle(self) -> bool:
        return self.events is not None and all(event.done for event in self.events)


class Lender:
    """Allocates from a pool, and returns dropped memory once the loop's work on it has run."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._dropped: deque[tuple[DevicePointer, LoopStreams]] = deque()
        self._pending: list[_PendingFree] = []
        self._lock = threading.Lock()

    def lend(self, size: int, streams: LoopStreams) -> DevicePointer:
        """Allocate memory that the loop may read on `streams`."""
        pointer = self._pool.malloc(size)
        loan = _Loan(pointer, streams, self._dropped)
        memory = cupy.cuda.UnownedMemory(pointer.ptr, size, loan, pointer.device_id)
        return cupy.cuda.MemoryPointer(memory, 0)

    def reclaim(self, max_bytes: int, max_untracked_bytes: int) -> None:
        """Return idle memory to the pool, and wait for more while over `max_bytes` are pending.

        Memory that no event tracks never comes back without a wait, so it has a limit of its own.
        """
        with self._lock:
            self._pending += self._track_dropped()
            # An allocation goes back to the pool as its pointer is dropped.
            self._pending = [pending for pending in self._pending if not pending.is_idle()]
            untracked_bytes = sum(pending.nbytes for pending in self._pending if not pending.events)
            if untracked_bytes > max_untracked_bytes:
                self._wait_for_device()
            while sum(pending.nbytes for pending in self._pending) > max_bytes:
                self._wait_for_oldest()

    def _track_dropped(self) -> list[_PendingFree]:
        """Empty the queue of dropped allocations, and record events on each pass's streams."""
        pointers_by_streams = defaultdict(list)
        while self._dropped:
            pointer, streams = self._dropped.popleft()
            pointers_by_streams[streams].append(pointer)
        pending = []
        for streams, pointers in pointers_by_streams.items():
            nbytes = sum(pointer.mem.size for pointer in pointers)
            pending.append(_PendingFree(pointers, nbytes, streams.record_events()))
        return pending

    def _wait_for_oldest(self) -> None:
        events = self._pending[0].events
        if events is None:
            self._wait_for_device()
            return
        for event in events:
            event.synchronize()
        del self._pending[0]

    def _wait_for_device(self) -> None:
        cupy.cuda.runtime.deviceSynchronize()
        self._pending.clear()
