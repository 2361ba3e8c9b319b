"""This module compiles gpuloader's CUDA source for the host, and runs it a thread at a time."""

import ctypes
import functools
import re

import cupy
import numpy as np

from tests.stand_ins import machine, memory
from tests.stand_ins.compiler import compile_library

# These are CUDA's limits on a launch.
_MAX_GRID_HEIGHT = 65_535
_MAX_THREADS_PER_BLOCK = 1024

_PRELUDE = """
#define __global__
#define __device__ static inline
static struct { unsigned x, y; } blockIdx, threadIdx, gridDim, blockDim;
typedef unsigned long long word;
static void atomicMin(word* at, word value) { if (value < *at) *at = value; }
static void atomicMax(word* at, word value) { if (value > *at) *at = value; }

// Threads run backwards, so that none can depend on those before it.
template <typename... Parameters>
static int launch(void (*kernel)(Parameters...), unsigned* shape, word* arguments, int count) {
  static_assert(((sizeof(Parameters) == 8) && ...));
  if (count != sizeof...(Parameters)) return 1;
  gridDim = {shape[0], shape[1]}, blockDim = {shape[2], 1};
  for (blockIdx.y = gridDim.y; blockIdx.y--;)
    for (blockIdx.x = gridDim.x; blockIdx.x--;)
      for (threadIdx.x = blockDim.x; threadIdx.x--;) {
        word* next = arguments;
        std::apply(kernel, std::tuple<Parameters...>{(Parameters)*next++...});
      }
  return 0;
}
"""
_ENTRY = """
extern "C" int run_NAME(unsigned* shape, word* arguments, int count) {
  return launch(NAME, shape, arguments, count);
}
"""


@functools.cache
def _library(source):
    """Compile CUDA source into a library with a function `run_<name>` for each kernel."""
    kernel_names = re.findall(r"(?m)^KERNEL (\w+)", source)
    entries = [_ENTRY.replace("NAME", name) for name in kernel_names]
    includes = ["#include <math.h>", "#include <tuple>"]
    return compile_library("\n".join([*includes, _PRELUDE, source, *entries]))


def prepare_launch(source, name, grid, block, arguments):
    """Check a launch, and return a function that runs the kernel."""
    assert min(*grid, *block) > 0
    assert len(grid) <= 2
    assert len(block) == 1
    grid_width = grid[0]
    grid_height = grid[1] if len(grid) == 2 else 1
    threads_per_block = block[0]
    assert grid_height <= _MAX_GRID_HEIGHT
    assert threads_per_block <= _MAX_THREADS_PER_BLOCK

    shape = (ctypes.c_uint * 3)(grid_width, grid_height, threads_per_block)
    words = (ctypes.c_int64 * len(arguments))(*map(_as_word, arguments))
    kernel = getattr(_library(source), f"run_{name}")

    def run():
        status = kernel(shape, words, len(words))
        assert status == 0, f"{name} takes another number of arguments"

    return run


def _as_word(argument):
    """Return the 64 bits that a kernel gets for an argument: an address, or an integer's value."""
    if isinstance(argument, cupy.ndarray):
        assert argument.flags.c_contiguous, "a raw kernel ignores strides"
        assert argument.device.id == machine.current.gpu, "the array is on another device"
        return memory.view_of(argument).ctypes.data if argument.size else argument.data.ptr
    assert isinstance(argument, np.int64 | np.uint64), "every parameter is 64 bits wide"
    return int(argument)
