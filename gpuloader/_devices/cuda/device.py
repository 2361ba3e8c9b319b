"""A GPU as a `Device`, and the rule that keeps a pass's tasks free of races.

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

from gpuloader._devices.base import Cutter, ShufflingBackend, Workload, out_of_memory
from gpuloader._devices.cpu.device import CpuDevice
from gpuloader._devices.cuda.backend import CudaBackend
from gpuloader._devices.cuda.flattening import FlatteningBackend, flat_schema, text_schema
from gpuloader._devices.cuda.memory import PassMemory
from gpuloader._devices.cuda.streams import use_gpu, wait_for
from gpuloader._table import AnyTable, Column, Schema, TensorTable, unnest
from gpuloader._table.arena import ArenaTable, as_arena, layout_of_table
from gpuloader._table.devices import keep_alive_scope
from gpuloader._table.rows import to_plain

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


class CudaDevice:
    """One pass on a GPU.

    Making and closing it make no CUDA call. Its first task calls `check` with the GPU's ordinal.
    """

    def __init__(
        self,
        ordinal: int,
        schema: Schema,
        workload: Workload,
        separate_columns: Collection[str] = (),
        advice: str = "",
        check: Callable[[int], None] | None = None,
    ) -> None:
        self.ordinal: int | None = ordinal
        self.nvtx = cupy.cuda.nvtx if hasattr(cupy.cuda.nvtx, "RangePush") else None
        self._workload = workload
        self._advice = advice
        self._check = check
        self._has_text = any(field.is_text for field in schema.values())
        self._memory = PassMemory(ordinal, workload)
        self._start_lock = threading.Lock()
        self._has_started = False
        weakref.finalize(self, self._memory.close)  # a pass that is collected cannot always close

        gpu_schema = flat_schema(schema)
        cuda_backend = CudaBackend(gpu_schema, self._memory, separate_columns)
        self.text_backend = CpuDevice(text_schema(schema)).backend
        self.cutter: Cutter = cuda_backend
        self.backend: ShufflingBackend[Any, Any] = cuda_backend
        if gpu_schema != schema:
            self.backend = FlatteningBackend(schema, cuda_backend, self.text_backend)

    def reading(self) -> AbstractContextManager[None]:
        return self._task(is_filling=False)

    def filling(self) -> AbstractContextManager[None]:
        return self._task(is_filling=True)

    def upload(self, piece: AnyTable) -> TensorTable:
        """Copy the columns of numbers that are on the host to one allocation on the GPU."""
        if isinstance(piece, ArenaTable) and not self._has_text:
            return self._memory.upload(piece)
        piece = to_plain(piece)
        on_host = {name: column for name, column in piece.items() if _has_numbers_on_host(column)}
        if not on_host:
            return piece
        table = TensorTable._unchecked(on_host, piece.num_rows)
        uploaded = self._memory.upload(as_arena(table, layout_of_table(table)))
        if len(uploaded) == len(piece):
            return uploaded
        return TensorTable._unchecked({**piece, **uploaded}, piece.num_rows)

    def add_loop_stream(self, handle: int | None, stream: Any) -> None:
        """The loop queues work on this stream. A handle of None stands for any stream at all."""
        self._memory.loop_streams.add(handle, stream)

    def close(self) -> None:
        self._memory.close()

    @contextmanager
    def _task(self, is_filling: bool) -> Iterator[None]:
        """Run a task on our stream and memory pool, and then wait for the work that it queued."""
        with self._explain_out_of_memory():
            self._start()
            gpu = self._memory.gpu
            stream = gpu.filling_stream if is_filling else gpu.reading_stream
            with stream, cupy.cuda.using_allocator(gpu.pool.malloc), keep_alive_scope():
                try:
                    if is_filling:
                        self._memory.reclaim()
                    yield
                finally:
                    wait_for(stream)

    def _start(self) -> None:
        """Make the GPU current on this thread. The first call also checks it and opens memory."""
        assert self.ordinal is not None
        use_gpu(self.ordinal)
        with self._start_lock:
            if not self._has_started:
                if self._check:
                    self._check(self.ordinal)
                self._memory.open()
                self._has_started = True

    @contextmanager
    def _explain_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, cupy.cuda.runtime.CUDARuntimeError) as error:
            status = getattr(error, "status", _OUT_OF_MEMORY)  # a `MemoryError` has none
            if status != _OUT_OF_MEMORY:
                raise
            raise out_of_memory(self.ordinal, self._workload.buffer_bytes, self._advice) from error


def _has_numbers_on_host(column: Column) -> bool:
    values, _ = unnest(column)
    return isinstance(values, np.ndarray)  # text is an Arrow array at this stage
