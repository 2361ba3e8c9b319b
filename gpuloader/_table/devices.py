"""Where arrays live. A device is a CUDA ordinal, or None for the host."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any, Literal

import numpy as np

from gpuloader._base.errors import one_line

_HELD: ContextVar[list[object] | None] = ContextVar("held", default=None)


def parse_device(device: Any) -> int | Literal["current"] | None:
    """From "cpu", "cuda" or "cuda:1", or torch's or TensorFlow's spelling of one."""
    match = re.fullmatch(r"/?(?:device:)?(cpu|cuda|gpu)(?::([0-9]+))?", str(device).lower())
    if not match:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if match[1] == "cpu":
        return None
    return int(match[2]) if match[2] else "current"


def ordinal_of(device: Any) -> int | None:
    """As `parse_device`, of a device that can be used now."""
    if (parsed := parse_device(device)) is None:
        return None
    cupy = require_cuda(0 if parsed == "current" else parsed)
    return cupy.cuda.runtime.getDevice() if parsed == "current" else parsed


def device_name(device: int | None) -> str:
    return "cpu" if device is None else f"cuda:{device}"


def why_no_cupy() -> str | None:
    """What keeps us from using CuPy at all, if anything does. It does not start CUDA."""
    try:
        import cupy  # noqa: F401
    except ImportError as error:
        if error.name == "cupy":
            return "CuPy is not installed; install the extra gpuloader[cuda12] or gpuloader[cuda13]"
        return f"CuPy does not import ({one_line(error)})"
    if _is_too_old(np.__version__):
        return "NumPy is older than 2.1; install the extra gpuloader[cuda12] or gpuloader[cuda13]"
    return None


@cache
def _is_too_old(numpy_version: str) -> bool:
    return np.lib.NumpyVersion(numpy_version) < "2.1.0"  # the kernels' check is in the array API


def why_no_cuda(device: int = 0) -> str | None:
    """What keeps CuPy from using `device`, if anything does."""
    if reason := why_no_cupy():
        return reason
    import cupy

    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return f"CuPy finds no GPU ({error})"
    return None if device < count else f"CuPy finds only {count} GPU(s)"


def require_cuda(device: int = 0) -> Any:
    """CuPy, or an error that says why `device` cannot be used."""
    if reason := why_no_cuda(device):
        raise ValueError(f"cannot use {device_name(device)}: {reason}")
    import cupy

    return cupy


def is_on_gpu(array: Any) -> bool:
    return not isinstance(array, np.ndarray) and hasattr(array, "__cuda_array_interface__")


def as_array(data: Any) -> Any:
    """A NumPy array, or a CuPy array for what is on a GPU."""
    if not is_on_gpu(data):
        return np.asarray(data)
    cupy = require_cuda()
    if isinstance(data, cupy.ndarray):
        return data
    # `asarray` would copy it to the current GPU, if it is on another.
    with cupy.cuda.Device(data.__dlpack_device__()[1] if hasattr(data, "__dlpack__") else None):
        return cupy.asarray(data)


def device_of(array: Any) -> int | None:
    return None if isinstance(array, np.ndarray) else array.device.id


def common_device(arrays: Mapping[str, Any]) -> int | None:
    names = {device_of(array): name for name, array in arrays.items()}
    if len(names) > 1:
        places = " and ".join(f"{name!r} is on {device_name(each)}" for each, name in names.items())
        raise ValueError(f"{places}; move the columns to one device")
    return next(iter(names), None)


def namespace_of(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return np
    import cupy

    return cupy


def to_device(array: Any, device: int | None) -> Any:
    """`array` on `device`, ready on that device's current stream."""
    if device_of(array) == device:
        return array
    if not isinstance(array, np.ndarray):
        with array.device:
            array = array.get()
    if device is None:
        return array
    cupy = require_cuda(device)
    with cupy.cuda.Device(device):
        return cupy.asarray(array, blocking=True)


def to_device_unpooled(array: Any, device: int) -> Any:
    """As `to_device`, but not in memory from a pass's own pool, since it outlives the pass."""
    cupy = require_cuda(device)
    with cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc):
        return to_device(array, device)


def using_device(device: int | None) -> AbstractContextManager[Any]:
    """Makes `device` the current one."""
    return nullcontext() if device is None else require_cuda(device).cuda.Device(device)


@contextmanager
def keeping_alive() -> Iterator[None]:
    """What this thread passes to `keep_alive` stays alive until the block ends."""
    token = _HELD.set([])
    try:
        yield
    finally:
        _HELD.reset(token)


def is_keeping_alive() -> bool:
    return _HELD.get() is not None


def keep_alive(owner: object) -> None:
    """For memory that queued work reads, and that its library would reuse once it is dropped."""
    if (held := _HELD.get()) is not None:
        held.append(owner)


def to_dlpack(array: Any) -> Any:
    """A capsule for an array that is complete, so that no stream needs to wait for it."""
    return array.__dlpack__() if isinstance(array, np.ndarray) else array.__dlpack__(stream=-1)
