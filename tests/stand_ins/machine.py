"""Two simulated GPUs that run queued work as late as CUDA's rules allow.

Nothing runs until a host thread waits for it, and then only that stream and what its events
depend on. Freed memory is overwritten as early as the rules allow. So a missing wait shows as
wrong data.
"""

import ctypes
import functools
import itertools
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import Counter, deque
from pathlib import Path

import numpy as np

GPUS = 2
POISON, GUARD = 0xAB, 0xCD

lock = threading.RLock()
queues = weakref.WeakValueDictionary()  # by handle
allocations = weakref.WeakValueDictionary()  # by address
_totals = Counter()
_handles = itertools.count(100)


class State:
    """What tests set and read. `counts` is by (event, whether a loader's thread caused it)."""

    def reset(self):
        self.counts = Counter()
        self.ranges = []  # NVTX: a name for each start, and None for each end
        self.used_gpus = set()
        self.capacity = float("inf")
        self.peak_bytes = 0
        self.overruns = []
        self.ignored_waits = ()  # names of functions whose waits do nothing


state = State()
state.reset()


class Current(threading.local):
    def __init__(self):
        self.gpu, self.streams, self.allocator = 0, {}, None


current = Current()


def count(event):
    with lock:
        state.counts[event, threading.current_thread().name == "gpuloader"] += 1


def wait_is_ignored():
    frame = sys._getframe()
    while frame and "stand_ins" in frame.f_code.co_filename:
        frame = frame.f_back
    callers = [each.f_code.co_name for each in (frame, frame and frame.f_back) if each]
    return any(name in state.ignored_waits for name in callers)


class Queue:
    def __init__(self, gpu):
        self.gpu, self.handle = gpu, next(_handles)
        self.waiting, self.added, self.done = deque(), 0, 0
        queues[self.handle] = self

    def add(self, work):
        with lock:
            self.waiting.append(work)
            self.added += 1
            busy.add(self)  # a destroyed stream still finishes its work

    def run(self, up_to=None):
        with lock, np.errstate(all="ignore"):
            while self.done < (self.added if up_to is None else up_to):
                self.done += 1
                self.waiting.popleft()()
            if not self.waiting:
                busy.discard(self)


busy = set()
default_queues = [Queue(gpu) for gpu in range(GPUS)]


def queue_of(handle):
    return default_queues[current.gpu] if handle in (0, 1) else queues[handle]


def run_everything(gpu):
    # Default streams last: they stand for the training loop, which is slow.
    with lock:
        for queue in sorted(busy, key=lambda queue: (queue in default_queues, queue.handle)):
            if queue.gpu == gpu:
                queue.run()


def bytes_in_use():
    return _totals["bytes"]


class Allocation:
    """cudaMalloc and cudaFree."""

    def __init__(self, size):
        self.gpu, self.size = current.gpu, size
        self.padded = np.full(size + 512, GUARD, np.uint8)
        start = 64 + -(self.padded.ctypes.data + 64) % 256
        self.bytes = self.padded[start : start + size]
        self.bytes[:] = POISON
        self.ptr = self.bytes.ctypes.data
        with lock:
            state.used_gpus.add(self.gpu)
            allocations[self.ptr] = self
            _totals["bytes"] += size
            state.peak_bytes = max(state.peak_bytes, bytes_in_use())

    def __del__(self):
        if sys.is_finalizing():
            return
        run_everything(self.gpu)  # cudaFree waits for the device
        with lock:
            _totals["bytes"] -= self.size
        self.bytes[:] = GUARD
        if (self.padded != GUARD).any():
            state.overruns.append(self.size)


def allocation_at(address):
    with lock:
        return allocations.get(address) or next(
            each for each in allocations.values() if 0 <= address - each.ptr < each.size
        )


HOST_PRELUDE = """
#define __global__
#define __device__ static inline
static struct { unsigned x, y; } blockIdx, threadIdx, gridDim, blockDim;
typedef unsigned long long word;
static void atomicMin(word* at, word value) { if (value < *at) *at = value; }
static void atomicMax(word* at, word value) { if (value > *at) *at = value; }

// Threads run backwards, so that none can lean on those before it.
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


@functools.cache
def compile_for_host(source):
    names = [line.split()[1].split("(")[0] for line in source.splitlines() if line[:7] == "KERNEL "]
    entry = 'extern "C" int run_NAME(unsigned* s, word* a, int n) { return launch(NAME, s, a, n); }'
    entries = [entry.replace("NAME", name) for name in names]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernels.so")
        subprocess.run(
            ["c++", "-std=c++17", "-O2", "-shared", "-fPIC", "-xc++", "-", "-o", library],
            input="\n".join(["#include <tuple>", HOST_PRELUDE, source, *entries]),
            text=True,
            check=True,
        )
        return ctypes.PyDLL(str(library))
