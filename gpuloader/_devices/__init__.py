"""The copying, for each kind of device. `reference` says in plain array code what it must do."""

from __future__ import annotations

from collections.abc import Collection

from gpuloader._devices.base import Backend, Device, Grids, Order, Restarted
from gpuloader._devices.cpu.device import CpuDevice
from gpuloader._table import Schema

__all__ = ["Backend", "Device", "Grids", "Order", "Restarted", "open_device"]


def open_device(
    ordinal: int | None, schema: Schema, targets: Collection[str], buffer_bytes: int, advice: str
) -> Device:
    """A device for one pass. `advice` is added to the error if a GPU's memory runs out."""
    if ordinal is None:
        # Loops often keep the targets, which must not keep the features alive.
        return CpuDevice(schema, kept_apart=targets)
    # Imported here, since CuPy is optional.
    from gpuloader._devices.cuda.check import check_kernels
    from gpuloader._devices.cuda.device import CudaDevice

    device = CudaDevice(ordinal, schema, buffer_bytes, advice)
    with device.explaining_memory():
        check_kernels(ordinal)
    return device
