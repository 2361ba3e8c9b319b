"""One pass on a GPU.

A task waits, on its own background thread, for the device work that it queued. So whatever a task
receives is complete, whatever it drops is idle, and a block that reaches the training loop can be
read on any stream, by any framework, with no further ordering. Tables from cuDF, whose memory is
not ordered by our streams, are held until that wait is over.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import cupy
import numpy as np

from gpuloader._devices.base import Backend, Cutter, Workload, out_of_memory
from gpuloader._devices.cpu.device import CpuDevice
from gpuloader._devices.cuda.backend import CudaBackend
from gpuloader._devices.cuda.flattening import FlatteningBackend, flat_schema, text_schema
from gpuloader._devices.cuda.memory import PassMemory
from gpuloader._devices.cuda.streams import wait_for, work_on
from gpuloader._table import Schema, TensorTable, unnested
from gpuloader._table.arena import ArenaTable, as_arena, layout_of_table
from gpuloader._table.devices import keeping_alive
from gpuloader._table.rows import to_plain

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


class CudaDevice:
    """Making and closing it calls nothing of CUDA. Its first task runs `check` on the GPU."""

    def __init__(
        self,
        ordinal: int,
        schema: Schema,
        workload: Workload,
        kept_apart: Collection[str] = (),
        advice: str = "",
        check: Callable[[int], None] | None = None,
    ) -> None:
        self.ordinal: int | None = ordinal
        self.nvtx = cupy.cuda.nvtx if hasattr(cupy.cuda.nvtx, "RangePush") else None
        self._workload, self._advice, self._check = workload, advice, check
        self._has_text = any(field.is_text for field in schema.values())
        self._memory = PassMemory(ordinal, workload)
        self._starting, self._has_started = threading.Lock(), False
        weakref.finalize(self, self._memory.close)  # a pass that is collected cannot always close

        flat = flat_schema(schema)
        self.text_backend = CpuDevice(text_schema(schema)).backend
        self.kernels = CudaBackend(flat, self._memory, kept_apart)
        self.cutter: Cutter = self.kernels
        self.backend: Backend = self.kernels
        if flat != schema:
            self.backend = FlatteningBackend(schema, self.kernels, self.text_backend)

    def reading(self) -> AbstractContextManager[None]:
        return self._task(is_filling=False)

    def filling(self) -> AbstractContextManager[None]:
        return self._task(is_filling=True)

    def upload(self, piece: TensorTable) -> TensorTable:
        """Move the columns of numbers that are on the host, into one allocation."""
        if isinstance(piece, ArenaTable) and not self._has_text:
            return self._memory.upload(piece)
        piece = to_plain(piece)
        on_host = {name: column for name, column in piece.items() if _is_on_host(column)}
        if not on_host:
            return piece
        table = TensorTable._unchecked(on_host, piece.num_rows)
        uploaded = self._memory.upload(as_arena(table, layout_of_table(table)))
        if len(uploaded) == len(piece):
            return uploaded
        return TensorTable._unchecked({**piece, **uploaded}, piece.num_rows)

    def note_reader(self, handle: int | None, stream: Any) -> None:
        """The loop queues work on this stream. A handle of None stands for any stream at all."""
        self._memory.loop_streams.add(handle, stream)

    def close(self) -> None:
        self._memory.close()

    @contextmanager
    def _task(self, is_filling: bool) -> Iterator[None]:
        with self._explaining_memory():
            self._start()
            gpu = self._memory.gpu
            stream = gpu.filling if is_filling else gpu.reading
            with stream, cupy.cuda.using_allocator(gpu.pool.malloc), keeping_alive():
                try:
                    if is_filling:
                        self._memory.reclaim()
                    yield
                finally:
                    wait_for(stream)

    def _start(self) -> None:
        assert self.ordinal is not None
        work_on(self.ordinal)
        with self._starting:
            if not self._has_started:
                if self._check:
                    self._check(self.ordinal)
                self._memory.open()
                self._has_started = True

    @contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, cupy.cuda.runtime.CUDARuntimeError) as error:
            if getattr(error, "status", _OUT_OF_MEMORY) != _OUT_OF_MEMORY:
                raise
            raise out_of_memory(self.ordinal, self._workload.buffer_bytes, self._advice) from error


def _is_on_host(column: Any) -> bool:
    """Whether it has numbers there. Text is Arrow's at this stage."""
    return isinstance(unnested(column)[0], np.ndarray)
