"""The host as a `Device`."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gpuloader._devices.base import Cutter, ShufflingBackend
from gpuloader._devices.cpu.backend import HostCutter, KernelBackend, NumpyBackend
from gpuloader._kernels import compiled_kernels
from gpuloader._table import AnyTable, Schema


class CpuDevice:
    """One pass on the host. Work is done when a call returns, so nothing needs synchronising."""

    nvtx: Any = None
    ordinal: int | None = None

    def __init__(self, schema: Schema, separate_columns: Collection[str] = ()) -> None:
        self.backend: ShufflingBackend[Any, Any]
        if kernels := compiled_kernels():
            self.backend = KernelBackend(kernels, schema, separate_columns)
        else:
            self.backend = NumpyBackend()
        self.text_backend = self.backend
        self.cutter: Cutter = HostCutter()

    def reading(self) -> AbstractContextManager[None]:
        return nullcontext()

    def filling(self) -> AbstractContextManager[None]:
        return nullcontext()

    def upload(self, piece: AnyTable) -> AnyTable:
        return piece

    def add_loop_stream(self, handle: int | None, stream: Any) -> None:
        pass

    def close(self) -> None:
        pass
