"""The host as a `Device`. Its work is done when a call returns, so there is nothing to order."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gpuloader._devices.cpu.backend import CpuBackend
from gpuloader._table import Schema, TensorTable


class CpuDevice:
    nvtx: Any = None

    def __init__(self, schema: Schema) -> None:
        self.backend = CpuBackend(schema)

    def reading(self) -> AbstractContextManager[None]:
        return nullcontext()

    def filling(self) -> AbstractContextManager[None]:
        return nullcontext()

    def upload(self, piece: TensorTable) -> TensorTable:
        return piece

    def note_reader(self, handle: int | None, stream: Any) -> None:
        pass

    def close(self) -> None:
        pass
