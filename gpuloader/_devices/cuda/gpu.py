"""What a process keeps for each GPU: two streams, a memory pool and pinned buffers.

They are never destroyed, since a CuPy pool that dies before its blocks leaks them, and since it
keeps its free blocks by stream. Their memory is given back on request, and when no pass has run for
a while. All CUDA calls are made on background threads, whose current device is ours to set.
"""

from __future__ import annotations

import atexit
import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, Literal, NamedTuple

import cupy

from gpuloader._devices.cuda.lending import Lender
from gpuloader._devices.cuda.staging import StagingBuffer
from gpuloader._devices.cuda.streams import new_stream, use_gpu

IDLE_SECONDS = 10.0  # without a pass, after which the memory is given back

_gpus: dict[int, Gpu] = {}
_gpus_lock = threading.Lock()


class Slabs(NamedTuple):
    """The sizes of the large allocations from which a pass's pieces and blocks are cut."""

    pieces: list[int]
    blocks: list[int]


class Gpu:
    """The streams and memory that all passes on one GPU share.

    Pieces are made on the `reading_stream`, and blocks on the `filling_stream`.
    """

    def __init__(self, ordinal: int) -> None:
        self.reading_stream = new_stream()
        self.filling_stream = new_stream()
        # A pool of our own, so that we give back what we took and nothing of the user's.
        self.pool = cupy.cuda.MemoryPool()
        self.lender = Lender(self.pool)
        self._ordinal = ordinal
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._passes: dict[object, Slabs] = {}
        self._reserved_piece_bytes = 0
        self._reserved_block_bytes = 0
        self._staging_buffers: dict[str, StagingBuffer] = {}
        self._last_used = monotonic()
        self._is_exiting = False
        self._requests: SimpleQueue[Future[None]] = SimpleQueue()  # to free unused memory
        threading.Thread(target=self._serve_requests, name="GPU memory", daemon=True).start()
        atexit.register(self._stop)

    def begin_pass(self, key: object, slabs: Slabs) -> None:
        """Reserve a pass's memory now, so that its later needs do not depend on its timing."""
        with self._lock:
            self._passes[key] = slabs
            running = list(self._passes.values())  # a copy, since `end_pass` takes no lock
            is_alone = len(running) == 1
            piece_bytes = sum(sum(pass_slabs.pieces) for pass_slabs in running)
            if piece_bytes > self._reserved_piece_bytes:
                self._reserved_piece_bytes = piece_bytes
                self._reserve(self.reading_stream, slabs.pieces, is_alone)
            block_bytes = sum(sum(pass_slabs.blocks) for pass_slabs in running)
            if block_bytes > self._reserved_block_bytes:
                self._reserved_block_bytes = block_bytes
                self._reserve(self.filling_stream, slabs.blocks, is_alone)

    def end_pass(self, key: object) -> None:
        """Forget a pass. It takes no lock and makes no CUDA call, as the collector may call it."""
        self._last_used = monotonic()
        self._passes.pop(key, None)

    def staging_buffer(self, direction: Literal["up", "down"], slot_bytes: int) -> StagingBuffer:
        """Return the pinned buffer for one direction, with slots of at least `slot_bytes`."""
        with self._lock:
            buffer = self._staging_buffers.get(direction)
            if buffer is None or buffer.slot_bytes < slot_bytes:
                self._staging_buffers[direction] = StagingBuffer(slot_bytes)
            return self._staging_buffers[direction]

    def give_back(self) -> None:
        """Free all memory that is not in use. It waits for work that reads dropped batches."""
        if os.getpid() == self._pid and not self._is_exiting:
            done = Future[None]()
            self._requests.put(done)
            done.result()

    def _reserve(self, stream: Any, sizes: list[int], is_alone: bool) -> None:
        """Make the pool hold a free slab of each size for `stream`, if there is room."""
        if is_alone:
            self.pool.free_all_blocks(stream)  # smaller slabs, which these replace
        # The pass may fit in less, and if it does not, it will say so.
        with stream, suppress(MemoryError):
            slabs = [self.pool.malloc(size) for size in sizes]
            slabs.clear()  # the pool keeps them

    def _serve_requests(self) -> None:
        """Free unused memory on request, and when the GPU is idle. It has a thread of its own."""
        use_gpu(self._ordinal)
        while True:
            try:
                request = self._requests.get(timeout=IDLE_SECONDS / 2)
            except Empty:
                is_idle = not self._passes and monotonic() - self._last_used >= IDLE_SECONDS
                if not is_idle:
                    continue
                request = Future()  # no one waits for it: the next pass will meet any error itself
            try:
                self._free_unused()
                request.set_result(None)
            except Exception as error:
                request.set_exception(error)

    def _free_unused(self) -> None:
        with self._lock:
            if not self._is_exiting:
                self.lender.reclaim(max_bytes=0, max_untracked_bytes=0)
                self.pool.free_all_blocks()
                self._staging_buffers.clear()
                self._reserved_piece_bytes = 0
                self._reserved_block_bytes = 0

    def _stop(self) -> None:
        """Keep the background thread out of CUDA from now on.

        A thread that is inside CUDA when Python finalises may abort the process.
        """
        if os.getpid() == self._pid:
            with self._lock:
                self._is_exiting = True


def gpu_at(ordinal: int) -> Gpu:
    """Return the `Gpu` with this ordinal, which must be this thread's current device."""
    with _gpus_lock:
        if ordinal not in _gpus:
            _gpus[ordinal] = Gpu(ordinal)
        return _gpus[ordinal]


def give_back(ordinal: int) -> None:
    """Free a GPU's unused memory, if any pass has run on it."""
    if ordinal in _gpus:
        _gpus[ordinal].give_back()
