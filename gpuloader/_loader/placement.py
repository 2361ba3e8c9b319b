"""Chooses the device that a loader uses, and gives the reason for the choice.

Asking CUDA or JAX about GPUs starts them, after which a process can no longer fork or join a
cluster. So a new loader calls only `require_possible_device` and `may_use_cupy`, and a pass does
the rest. A function called `why_...` returns what stands in the way, or None if nothing does.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpuloader._base.errors import one_line
from gpuloader._base.settings import setting
from gpuloader._table import Array
from gpuloader._table.devices import (
    device_name,
    device_of,
    parse_device,
    to_device,
    why_no_cuda,
    why_no_cupy,
)


class Placement(NamedTuple):
    """The `device` that batches are on, and the one that blocks are built on. None is the host."""

    device: int | None
    builds_on: int | None
    reason: str


class Consumer:
    """Describes the library that reads the batches. This class is CuPy, and frameworks extend it.

    Attributes:
        memory_advice: What to add to the error when the GPU is out of memory.
        copies_blocks: Whether it can take blocks from the host to a GPU itself, without CuPy.
        needs_alignment: Whether each batch on a GPU must start on a multiple of 64 bytes.
    """

    memory_advice = ""
    copies_blocks = False
    needs_alignment = False

    def why_never_gpu(self, device: int) -> str | None:
        """Returns why the library cannot use a GPU, as far as is known without starting CUDA."""
        return None

    def why_no_gpu(self, device: int) -> str | None:
        """Returns why the library cannot use a GPU. It may start CUDA."""
        return self.why_never_gpu(device)

    def current_gpu(self) -> int:
        import cupy

        return cupy.cuda.runtime.getDevice()

    def prepare(self) -> None:
        """Is called when a loader is made that may use a GPU."""

    def why_32_bits(self) -> str | None:
        """Returns what to say of a value that needs 64 bits, if the library has only 32."""
        return None

    def current_stream(self, device: int) -> tuple[int | None, Any]:
        """Returns the stream's handle (None if unknown), and an object that keeps it alive."""
        import cupy

        stream = cupy.cuda.get_current_stream(device)
        return stream.ptr, stream

    def capture_stream(self, device: int) -> Callable[[], None]:
        """Returns a function that puts another thread on the stream that this one is on now."""
        _, stream = self.current_stream(device)
        return partial(self.use_stream, device, stream)

    def use_stream(self, device: int, stream: Any) -> None:
        """Puts this thread on a stream that `current_stream` gave, if it gave one."""
        if stream is not None:
            import cupy

            cupy.cuda.Device(device).use()
            stream.use()

    def values_on_host(self, tensor: Any) -> Array:
        """Returns a batch's tensor as a NumPy array, or the values of a ragged tensor."""
        return to_device(tensor, None)

    def tensor_beside(self, array: Array, other: Any) -> Any:
        """Returns a NumPy array as a tensor, on the device of the `other` tensor."""
        return to_device(array, device_of(other))


def require_possible_device(requested: Any, consumer: Consumer, data_device: int | None) -> None:
    """Raises an error for a `device` argument that is bound to fail."""
    if data_device is not None:
        choose_device(requested, consumer, data_device)  # such data has started CUDA already
        return
    device = None if requested is None else parse_device(requested)
    if device is None:
        return
    reason = None if consumer.copies_blocks else _why_cupy_is_unused()
    reason = reason or consumer.why_never_gpu(0 if device == "current" else device)
    if reason:
        raise _unusable_device(requested, reason)


def may_use_cupy(requested: Any) -> bool:
    """Returns whether data on the host may be batched with CuPy, given the `device` argument."""
    allows_gpu = requested is None or parse_device(requested) is not None
    return allows_gpu and not _why_cupy_is_unused()


def choose_device(requested: Any, consumer: Consumer, data_device: int | None = None) -> Placement:
    """Returns the placement for a `device` argument, and for data that is on `data_device`."""
    if data_device is not None:
        return _place_gpu_data(requested, consumer, data_device)
    if requested is None:
        return _place_by_default(consumer)
    return _place_as_requested(requested, consumer)


def _place_by_default(consumer: Consumer) -> Placement:
    """Places host data on the current GPU if it can be used, and otherwise on the host."""
    # The checks that do not start CUDA come first.
    reason = consumer.why_never_gpu(0) or _why_cupy_is_unused()
    reason = reason or consumer.why_no_gpu(0) or why_no_cuda()
    if reason:
        return Placement(None, None, reason)
    gpu = consumer.current_gpu()
    return Placement(gpu, gpu, "it is the current GPU")


def _place_as_requested(requested: Any, consumer: Consumer) -> Placement:
    """Places host data. Without CuPy, the host builds blocks if the consumer can copy them."""
    device = parse_device(requested)
    if device is None:
        return Placement(None, None, "it was asked for")
    gpu = 0 if device == "current" else device
    why_not_cupy = _why_cupy_is_unused() or why_no_cuda(gpu)
    reason = None if consumer.copies_blocks else why_not_cupy
    reason = reason or consumer.why_no_gpu(gpu)
    if reason:
        raise _unusable_device(requested, reason)
    if device == "current":
        gpu = consumer.current_gpu()
    return Placement(gpu, None if why_not_cupy else gpu, "it was asked for")


def _place_gpu_data(requested: Any, consumer: Consumer, data_device: int) -> Placement:
    """Places data that is on a GPU already, which can only be batched there."""
    device = data_device if requested is None else parse_device(requested)
    if device is not None:
        gpu = 0 if device == "current" else device
        if reason := consumer.why_no_gpu(gpu):
            raise _unusable_device(requested or device_name(gpu), reason)
    if device != "current" and device != data_device:
        raise ValueError(
            f"the data is on {device_name(data_device)} and is batched there, not on "
            f"{device_name(device)}; leave device out, or move the data first"
        )
    reason = "the data is there" if requested is None else "it was asked for"
    return Placement(data_device, data_device, reason)


def _why_cupy_is_unused() -> str | None:
    return "GPULOADER_CUPY is 0" if setting("GPULOADER_CUPY") == "0" else why_no_cupy()


def _unusable_device(requested: Any, reason: str) -> ValueError:
    return ValueError(f"cannot use device {str(requested)!r}: {reason}")


def why_no_cudf() -> str | None:
    """Returns what keeps cuDF from decoding at all, if anything does. It imports pylibcudf."""
    if setting("GPULOADER_CUDF") == "0":
        return "GPULOADER_CUDF is 0"
    try:
        import pylibcudf  # noqa: F401
    except Exception as error:  # a mismatched RAPIDS install fails in many ways
        if isinstance(error, ModuleNotFoundError) and error.name == "pylibcudf":
            return "cuDF is not installed; the extras rapids12 and rapids13 bring it"
        return f"pylibcudf does not import ({one_line(error)})"
    return None
