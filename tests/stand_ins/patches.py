"""This module patches CuPy itself, for what the simulated runtime cannot do from beneath it.

The patches compile kernels, poison the memory that pools keep, and export arrays through DLPack.
"""

import ctypes
import functools

import cuda.pathfinder
import cupy
from cupy.cuda import function, memory_hook, pinned_memory

from tests.stand_ins import host_kernels, machine, memory, numpy_kernels, queues, runtime
from tests.stand_ins.machine import state

_DL_CPU = 1  # DLPack's device type for the host
_DL_NO_SYNCHRONIZATION = -1  # a consumer passes this as its stream to ask for no wait

_real_dlpack = cupy.ndarray.__dlpack__
_real_free_pinned = pinned_memory.PooledPinnedMemory.free
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def apply():
    cuda.pathfinder.find_nvidia_header_directory = lambda library: "unused"
    cupy.cuda.compiler._compile_module_with_cache = lambda source, *_, **__: _Module(source)
    # These are compiled into CuPy, and would bypass the runtime.
    cupy._core.set_routine_accelerators([])
    cupy._core.set_reduction_accelerators([])

    runtime.before_each_call.append(_Poisoner().watch_this_thread)
    pinned_memory.PooledPinnedMemory.free = _poison_and_free_pinned
    pinned_memory.PooledPinnedMemory.__del__ = _poison_and_free_pinned

    cupy.ndarray.__dlpack__ = _dlpack_on_the_host
    cupy.ndarray.__dlpack_device__ = lambda array: (_DL_CPU, 0)

    cupy.cuda.nvtx.RangePush = lambda message: state.ranges.append(message)
    cupy.cuda.nvtx.RangePop = lambda: state.ranges.append(None)


class _Module(function.Module):
    """This stands in for a compiled CUDA module. It only keeps the source."""

    def __init__(self, source):
        self._source = source

    def get_function(self, name):
        return _Kernel(self._source, name)


class _Kernel(function.Function):
    """This stands in for a compiled kernel. A launch queues a function that runs on the host."""

    def __init__(self, source, name):
        self._source = source
        self._name = name

    def __call__(self, grid, block, args, stream=None, enable_cooperative_groups=False):
        """Launch a `RawKernel`."""
        machine.count("raw launch")
        work = host_kernels.prepare_launch(self._source, self._name, grid, block, args)
        _launch(work, stream)

    def linear_launch(self, size, args, shared_mem=0, block_max_size=128, stream=None, *_):
        """Launch one of CuPy's own kernels."""
        work = numpy_kernels.prepare_launch(self._source, self._name, args)
        _launch(work, stream)


def _launch(work, stream):
    stream = stream or cupy.cuda.get_current_stream()
    runtime.launch(work, stream.ptr)


class _Poisoner(cupy.cuda.MemoryHook):
    """This hook overwrites a freed block as early as its next user could."""

    def __init__(self):
        # The queue of each block, by address. A freed block goes back to the free list of the
        # stream that allocated it.
        self._queues = {}

    def watch_this_thread(self):
        memory_hook.get_memory_hooks()["poisoner"] = self

    def malloc_postprocess(self, mem_ptr, **_):
        if mem_ptr:  # there is none if the pool ran out of memory
            self._queues[mem_ptr] = queues.queue_of(cupy.cuda.get_current_stream().ptr)

    def free_preprocess(self, mem_ptr, mem_size, **_):
        contents = memory.view(mem_ptr, mem_size)
        queue = self._queues.pop(mem_ptr)
        queue.when_done(functools.partial(contents.fill, memory.POISON))


def _poison_and_free_pinned(block, is_shutting_down=cupy._util.is_shutting_down):
    if is_shutting_down():
        return
    if block.ptr:
        ctypes.memset(block.ptr, memory.POISON, block.size)
    _real_free_pinned(block)


def _dlpack_on_the_host(array, *, stream=None, max_version=None, **_):
    """Return CuPy's own capsule, marked as host memory for the frameworks' CPU builds."""
    assert array.flags.c_contiguous
    machine.count("dlpack")
    capsule = _real_dlpack(array, stream=stream)
    if stream != _DL_NO_SYNCHRONIZATION:
        assert array.data.ptr % 256 == 0
        # The consumer's stream would wait for ours, but here the host must.
        queues.queue_of(cupy.cuda.get_current_stream().ptr).run()
    # A DLTensor starts with a pointer to its data, and then the type and number of its device.
    device_address = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    device = (ctypes.c_int32 * 2).from_address(device_address)
    device[:] = _DL_CPU, 0
    return capsule
