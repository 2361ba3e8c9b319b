"""CuPy's arrays. Work is queued on the current stream; only explicit reads reach the host."""

import ctypes
import math
import operator
import weakref

import numpy as np

from tests.stand_ins import cuda, machine


class ndarray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None):
        memptr = memptr or cuda.alloc(math.prod(shape) * np.dtype(dtype).itemsize)
        self._mem = memptr.mem
        # A view of the raw bytes. Queued work holds these, and so does not keep the memory ours.
        self._raw = np.ndarray(shape, dtype, self._mem._bytes, memptr.ptr - self._mem.ptr)

    def _view(self, raw):
        view = object.__new__(ndarray)
        view._mem, view._raw = self._mem, raw
        return view

    shape = property(lambda self: self._raw.shape)
    dtype = property(lambda self: self._raw.dtype)
    size = property(lambda self: self._raw.size)
    ndim = property(lambda self: self._raw.ndim)
    nbytes = property(lambda self: self._raw.nbytes)
    device = property(lambda self: cuda.Device(self._mem.device_id))

    @property
    def data(self):
        return cuda.MemoryPointer(self._mem, self._raw.ctypes.data - self._mem.ptr)

    @property
    def __cuda_array_interface__(self):
        return self._raw.__array_interface__

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __len__(self):
        return len(self._raw)

    def __getitem__(self, key):
        if isinstance(key, ndarray):
            if key.dtype == bool:
                return asarray(self.get()[key.get()])
            return _computed(operator.getitem, self, key)
        return self._view(self._raw[key, ...] if isinstance(key, int) else self._raw[key])

    def __setitem__(self, key, value):
        copyto(self[key], value)

    def reshape(self, *shape):
        assert self._raw.flags.c_contiguous
        return self._view(self._raw.reshape(*shape))

    def get(self):
        with self.device:
            cuda.get_current_stream().synchronize()
        return self._raw.copy()

    def tolist(self):
        return self.get().tolist()

    def item(self):
        return self.get().item()

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        if not copy and self.dtype == dtype:
            return self
        return _computed(lambda raw: raw.astype(dtype), self)

    def copy(self):
        return _computed(np.copy, self)

    def min(self):
        return _computed(np.min, self)

    def max(self):
        return _computed(np.max, self)

    def any(self):
        return _computed(np.any, self)

    def view(self, dtype=None):
        return self._view(self._raw.view(dtype))

    def __dlpack_device__(self):
        return self._raw.__dlpack_device__()

    def __dlpack__(self, *, stream=None):
        """As host memory, so that the real torch and TensorFlow can take it."""
        assert self._raw.flags.c_contiguous
        if stream != -1:  # the consumer's stream would wait for ours, but the host must
            assert self.data.ptr % 256 == 0
            self.get()
        machine.count("dlpack")
        exported = self._raw[...]
        weakref.finalize(exported, lambda memory: None, self._mem)
        return exported.__dlpack__()


def _operator(function, is_reflected=False):
    if is_reflected:
        return lambda self, other: _computed(function, other, self)
    return lambda self, other: _computed(function, self, other)


for _name in "add sub mul truediv mod and or xor rshift eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(ndarray, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
ndarray.__rsub__ = _operator(operator.sub, is_reflected=True)


def _raw(operand):
    assert not isinstance(operand, np.ndarray), "a host array was passed to a device operation"
    if not isinstance(operand, ndarray):
        return operand
    assert operand._mem.device_id == machine.current.gpu, "the array is on another device"
    return operand._raw


def _queue(work):
    machine.count("launch")
    stream = cuda.get_current_stream()
    if not stream.ptr:
        machine.count("launch on the default stream")
    stream._queue.add(work)


def _computed(function, *operands):
    raws = [_raw(operand) for operand in operands]
    with np.errstate(all="ignore"):
        blanks = (np.zeros_like(raw) if isinstance(raw, np.ndarray) else raw for raw in raws)
        like = np.asarray(function(*blanks))  # for its shape and type
    result = ndarray(like.shape, like.dtype)
    target = result._raw
    _queue(lambda: np.copyto(target, function(*raws)))
    return result


def empty(shape, dtype=float):
    return ndarray((shape,) if isinstance(shape, int) else shape, dtype)


def zeros(shape, dtype=float):
    return asarray(np.zeros(shape, dtype))


def ones(shape, dtype=float):
    return asarray(np.ones(shape, dtype))


def asarray(a, dtype=None, order=None, *, blocking=False):
    if isinstance(a, ndarray):
        return a
    staged = np.array(a, dtype)
    result = ndarray(staged.shape, staged.dtype)
    target, stream = result._raw, cuda.get_current_stream()
    stream._queue.add(lambda: np.copyto(target, staged))
    if blocking:
        stream.synchronize()
    return result


def ascontiguousarray(a):
    return a if a._raw.flags.c_contiguous else _computed(np.copy, a)


def copyto(dst, src, casting="same_kind", where=None):
    target, source, mask = _raw(dst), _raw(src), True if where is None else _raw(where)
    _queue(lambda: np.copyto(target, source, where=mask))


def where(condition, x=None, y=None):
    return _computed(np.where, condition, x, y)


def cumsum(a):
    return _computed(np.cumsum, a)


def arange(start):
    return asarray(np.arange(start))


def full(shape, fill_value, dtype=None):
    return asarray(np.full(shape, fill_value, dtype))


def concatenate(tup):
    return _computed(lambda *raws: np.concatenate(raws), *tup)


def stack(tup, axis=0):
    return _computed(lambda *raws: np.stack(raws, axis), *tup)


def searchsorted(a, v, side="left"):
    return _computed(lambda rising, values: np.searchsorted(rising, values, side), a, v)


def minimum(x, y, /):
    return _computed(np.minimum, x, y)


def maximum(x, y, /):
    return _computed(np.maximum, x, y)


def log1p(x, /):
    return _computed(np.log1p, x)


def get_default_memory_pool():
    return cuda._default_pool


def trunc(x, /):
    return _computed(np.trunc, x)


def isfinite(x, /):
    return _computed(np.isfinite, x)


class RawKernel:
    """The real CUDA source, compiled for the host."""

    def __init__(self, code, name):
        self._run = getattr(machine.compile_for_host(code), f"run_{name}")

    def __call__(self, grid, block, args):
        assert min(*grid, *block) > 0 and grid[1] < 65536 and block[0] <= 1024
        assert all(isinstance(each, ndarray | np.int64) for each in args)
        assert all(_raw(each).flags.c_contiguous for each in args if isinstance(each, ndarray))
        words = [each.data.ptr if isinstance(each, ndarray) else int(each) for each in args]
        shape = (ctypes.c_uint * 3)(*grid, *block)

        def run():
            assert not self._run(shape, (ctypes.c_int64 * len(words))(*words), len(words))

        _queue(run)
