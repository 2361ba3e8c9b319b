"""The devices that build blocks: the host and CUDA GPUs.

`base` declares what a device must do, and `reference` does it in plain array code.
"""

from __future__ import annotations

from collections.abc import Collection

from gpuloader._devices.base import (
    Backend,
    BatchOffsets,
    Cutter,
    Device,
    Grids,
    Order,
    ResidentBackend,
    ShufflingBackend,
    StagedRows,
    WindowRows,
    Workload,
)
from gpuloader._devices.cpu.device import CpuDevice
from gpuloader._table import Schema

__all__ = [
    "Backend",
    "BatchOffsets",
    "Cutter",
    "Device",
    "Grids",
    "Order",
    "ResidentBackend",
    "ShufflingBackend",
    "StagedRows",
    "WindowRows",
    "Workload",
    "open_device",
    "release_gpu_memory",
]


def open_device(
    ordinal: int | None, schema: Schema, targets: Collection[str], workload: Workload, advice: str
) -> Device:
    """Return a device for one pass. `advice` ends the error if a GPU's memory runs out.

    Loops often keep the `targets`, which therefore do not share memory with the features.
    """
    if ordinal is None:
        return CpuDevice(schema, separate_columns=targets)
    # Imported here, since CuPy is optional.
    from gpuloader._devices.cuda.check import check_kernels
    from gpuloader._devices.cuda.device import CudaDevice

    return CudaDevice(ordinal, schema, workload, targets, advice, check_kernels)


def release_gpu_memory(ordinal: int) -> None:
    """Free the memory that passes have left on a GPU for the next one."""
    from gpuloader._devices.cuda import gpu

    gpu.give_back(ordinal)
