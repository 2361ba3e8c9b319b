"""Copies runs of bytes in host memory, by address."""

from __future__ import annotations

import ctypes

from gpuloader._kernels import compiled_kernels
from gpuloader._table import Array


def copy_runs(sources: Array, targets: Array, sizes: Array) -> None:
    """Copy `sizes[i]` bytes from the address `sources[i]` to the address `targets[i]`."""
    if kernels := compiled_kernels():
        kernels.copy_runs(sources, targets, sizes)
        return
    runs = zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True)
    for source, target, size in runs:
        ctypes.memmove(target, source, size)
