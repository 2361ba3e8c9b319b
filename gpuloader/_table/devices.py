"""Finds which device an array is on, and moves it to another.

A device is a CUDA ordinal, or None for the host.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any, Literal

import numpy as np

from gpuloader._base.errors import one_line

# What `keep_alive` has been given within the current `keep_alive_scope`, if there is one.
_KEPT_ALIVE: ContextVar[list[object] | None] = ContextVar("kept alive", default=None)


def parse_device(device: Any) -> int | Literal["current"] | None:
    """Parse "cpu", "cuda" or "cuda:1", or torch's or TensorFlow's spelling of one.

    A GPU without a number gives "current".
    """
    match = re.fullmatch(r"/?(?:device:)?(cpu|cuda|gpu)(?::([0-9]+))?", str(device).lower())
    if not match:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    kind, ordinal = match.groups()
    if kind == "cpu":
        return None
    return int(ordinal) if ordinal else "current"


def ordinal_of(device: Any) -> int | None:
    """Parse a device's name and return its ordinal. It is an error if the GPU cannot be used."""
    parsed = parse_device(device)
    if parsed is None:
        return None
    if parsed == "current":
        return require_cuda().cuda.runtime.getDevice()
    require_cuda(parsed)
    return parsed


def device_name(device: int | None) -> str:
    return "cpu" if device is None else f"cuda:{device}"


def why_no_cupy() -> str | None:
    """Return why CuPy cannot be used at all, or None if it can. It does not start CUDA."""
    try:
        import cupy  # noqa: F401
    except ImportError as error:
        if error.name == "cupy":
            return "CuPy is not installed; install the extra gpuloader[cuda12] or gpuloader[cuda13]"
        return f"CuPy does not import ({one_line(error)})"
    if _is_numpy_too_old(np.__version__):
        return "NumPy is older than 2.1; install the extra gpuloader[cuda12] or gpuloader[cuda13]"
    return None


@cache
def _is_numpy_too_old(numpy_version: str) -> bool:
    # The CUDA kernels are checked against a reference that uses NumPy's array API.
    return np.lib.NumpyVersion(numpy_version) < "2.1.0"


def why_no_cuda(device: int = 0) -> str | None:
    """Return why CuPy cannot use `device`, or None if it can."""
    if reason := why_no_cupy():
        return reason
    import cupy

    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return f"CuPy finds no GPU ({error})"
    return None if device < count else f"CuPy finds only {count} GPU(s)"


def require_cuda(device: int = 0) -> Any:
    """Return the `cupy` module, or raise an error that says why `device` cannot be used."""
    if reason := why_no_cuda(device):
        raise ValueError(f"cannot use {device_name(device)}: {reason}")
    import cupy

    return cupy


def is_on_gpu(array: Any) -> bool:
    return not isinstance(array, np.ndarray) and hasattr(array, "__cuda_array_interface__")


def as_array(data: Any) -> Any:
    """Return `data` as a NumPy array, or as a CuPy array if it is on a GPU."""
    if not is_on_gpu(data):
        return np.asarray(data)
    cupy = require_cuda()
    if isinstance(data, cupy.ndarray):
        return data
    # `asarray` copies to the current GPU, so the data's GPU is made current.
    ordinal = None
    if hasattr(data, "__dlpack__"):
        _, ordinal = data.__dlpack_device__()
    with cupy.cuda.Device(ordinal):
        return cupy.asarray(data)


def device_of(array: Any) -> int | None:
    return None if isinstance(array, np.ndarray) else array.device.id


def common_device(arrays: Mapping[str, Any]) -> int | None:
    """Return the device that all the named arrays are on. Several devices are an error."""
    name_by_device = {device_of(array): name for name, array in arrays.items()}
    if len(name_by_device) > 1:
        places = [
            f"{name!r} is on {device_name(device)}" for device, name in name_by_device.items()
        ]
        raise ValueError(f"{' and '.join(places)}; move the columns to one device")
    return next(iter(name_by_device), None)


def namespace_of(array: Any) -> Any:
    """Return the module that works on `array`: `numpy` or `cupy`."""
    if isinstance(array, np.ndarray):
        return np
    import cupy

    return cupy


def to_device(array: Any, device: int | None) -> Any:
    """Return `array` on `device`, copied if necessary, and ready on the current stream there."""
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
    """Move an array that must outlive the pass to a GPU, outside the pass's memory pool."""
    cupy = require_cuda(device)
    with cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc):
        return to_device(array, device)


def using_device(device: int | None) -> AbstractContextManager[Any]:
    """Return a context manager that makes `device` current. For the host it does nothing."""
    return nullcontext() if device is None else require_cuda(device).cuda.Device(device)


@contextmanager
def keep_alive_scope() -> Iterator[None]:
    """Hold whatever this thread passes to `keep_alive`, until the `with` statement ends."""
    token = _KEPT_ALIVE.set([])
    try:
        yield
    finally:
        _KEPT_ALIVE.reset(token)


def is_keeping_alive() -> bool:
    """Return whether this thread is within a `keep_alive_scope`."""
    return _KEPT_ALIVE.get() is not None


def keep_alive(owner: object) -> None:
    """Hold `owner` until the current `keep_alive_scope` ends.

    It is for memory that queued GPU work reads, and that its library would reuse once dropped.
    """
    if (owners := _KEPT_ALIVE.get()) is not None:
        owners.append(owner)


def to_dlpack(array: Any) -> Any:
    """Return a DLPack capsule for an array that is complete, so that no stream waits for it."""
    return array.__dlpack__() if isinstance(array, np.ndarray) else array.__dlpack__(stream=-1)
