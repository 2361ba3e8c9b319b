"""Casts between float32 and float64 that are exact on a GPU too.

CuPy compiles every kernel to flush float32 subnormals to zero. The kernels here therefore convert
subnormals through their bits.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from gpuloader._base.arrays import Array

_THREADS = 256
KERNEL_SOURCE = r"""
#define KERNEL extern "C" __global__ void
#define INDEX ((long long)blockIdx.x * blockDim.x + threadIdx.x)

// A subnormal's bits count steps of 2^-149.
KERNEL widen(const float* source, double* target, long long count) {
  if (INDEX >= count) return;
  unsigned bits = ((const unsigned*)source)[INDEX], steps = bits & 0x7FFFFFFFu;
  double subnormal = steps * (bits >> 31 ? -0x1p-149 : 0x1p-149);
  target[INDEX] = steps < 0x800000u ? subnormal : (double)source[INDEX];
}

KERNEL narrow(const double* source, float* target, long long count) {
  if (INDEX >= count) return;
  double value = source[INDEX];
  if (fabs(value) < 0x1p-126) {
    unsigned sign = ((const unsigned long long*)source)[INDEX] >> 63 << 31;
    ((unsigned*)target)[INDEX] = sign | (unsigned)rint(fabs(value) * 0x1p149);
  } else {
    target[INDEX] = (float)value;
  }
}
"""
_KERNEL_NAMES = {("float32", "float64"): "widen", ("float64", "float32"): "narrow"}


def cast_exactly(values: Array, dtype: Any) -> Array:
    """Return a copy as `dtype`, with the values that NumPy's `astype` gives."""
    if isinstance(values, np.ndarray) or not values.size:
        return values.astype(dtype)
    kernel_name = _KERNEL_NAMES.get((values.dtype.name, np.dtype(dtype).name))
    if kernel_name is None:
        return values.astype(dtype)
    import cupy

    result = cupy.empty(values.shape, dtype)
    thread_blocks = (values.size + _THREADS - 1) // _THREADS
    arguments = cupy.ascontiguousarray(values), result, np.int64(values.size)
    _kernel(kernel_name)((thread_blocks,), (_THREADS,), arguments)
    return result


@cache
def _kernel(name: str) -> Any:
    import cupy

    return cupy.RawKernel(KERNEL_SOURCE, name)
