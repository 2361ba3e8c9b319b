"""Which device a loader uses and which library decodes for it, each with its reason.

Asking CUDA or JAX about GPUs starts them, after which a process can no longer fork or join a
cluster. So a new loader calls only `require_possible` and `may_use_cupy`, and a pass does the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpuloader._base.errors import one_line
from gpuloader._base.settings import setting
from gpuloader._loader.delivery import Aligning, Delivery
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
    """`device` is where the batches are, and `builds_on` where their blocks are made."""

    device: int | None
    builds_on: int | None
    reason: str


class Consumer:
    """What the loader must know of the library that reads its batches. This one is CuPy.

    Attributes:
        copies_blocks: Whether it can take blocks from the host to a GPU itself, without CuPy.
        needs_alignment: Whether each batch on a GPU must start on a multiple of 64 bytes.
    """

    memory_advice = ""
    copies_blocks = needs_alignment = False

    def why_never_gpu(self, device: int) -> str | None:
        """As much of `why_no_gpu` as can be told without starting CUDA."""
        return None

    def why_no_gpu(self, device: int) -> str | None:
        return self.why_never_gpu(device)

    def current_gpu(self) -> int:
        import cupy

        return cupy.cuda.runtime.getDevice()

    def prepare(self) -> None:
        """Called when a loader is made that may use a GPU."""

    def why_32_bits(self) -> str | None:
        """What to say of a value that needs 64 bits, if the library has only 32."""
        return None

    def current_stream(self, device: int) -> tuple[int | None, Any]:
        """The stream's handle (None if it cannot be known), and an object that keeps it alive."""
        import cupy

        stream = cupy.cuda.get_current_stream(device)
        return stream.ptr, stream

    def stream_setter(self, device: int) -> Callable[[], None]:
        """What puts another thread on the stream that this one is on now."""
        return partial(self.use_stream, device, self.current_stream(device)[1])

    def use_stream(self, device: int, stream: Any) -> None:
        """Put this thread on a stream that `current_stream` gave, if it gave one."""
        if stream is not None:
            import cupy

            cupy.cuda.Device(device).use()
            stream.use()

    def values_on_host(self, tensor: Any) -> Array:
        """A batch's tensor as a NumPy array. Of a ragged tensor, that is its values."""
        return to_device(tensor, None)

    def tensor_beside(self, array: Array, other: Any) -> Any:
        """A NumPy array as a tensor, on the device of the `other` tensor."""
        return to_device(array, device_of(other))

    def delivery(self, placement: Placement) -> Delivery:
        is_aligning = self.needs_alignment and placement.builds_on is not None
        return Aligning() if is_aligning else Delivery()


def require_possible(wanted: Any, consumer: Consumer, data_device: int | None) -> None:
    """Refuse a device that is bound to fail."""
    if data_device is not None:
        choose_device(wanted, consumer, data_device)  # such data has started CUDA already
    elif wanted is not None and (device := parse_device(wanted)) is not None:
        reason = None if consumer.copies_blocks else _why_cupy_is_unused()
        if reason := reason or consumer.why_never_gpu(0 if device == "current" else device):
            raise _unusable(wanted, reason)


def may_use_cupy(wanted: Any) -> bool:
    """For data on the host."""
    return (wanted is None or parse_device(wanted) is not None) and not _why_cupy_is_unused()


def choose_device(wanted: Any, consumer: Consumer, data_device: int | None = None) -> Placement:
    if wanted is None and data_device is None:
        reason = consumer.why_never_gpu(0) or _why_cupy_is_unused()
        if reason := reason or consumer.why_no_gpu(0) or why_no_cuda():
            return Placement(None, None, reason)
        current = consumer.current_gpu()
        return Placement(current, current, "it is the current GPU")

    device = data_device if wanted is None else parse_device(wanted)
    without_cupy = None
    if device is not None:
        ordinal = 0 if device == "current" else device
        if data_device is None:
            without_cupy = _why_cupy_is_unused() or why_no_cuda(ordinal)
        reason = None if consumer.copies_blocks else without_cupy
        if reason := reason or consumer.why_no_gpu(ordinal):
            raise _unusable(wanted or device_name(ordinal), reason)
        if device == "current":
            device = consumer.current_gpu() if data_device is None else data_device
    if data_device not in (None, device):
        raise ValueError(
            f"the data is on {device_name(data_device)} and is batched there, not on "
            f"{device_name(device)}; leave device out, or move the data first"
        )
    reason = "the data is there" if wanted is None else "it was asked for"
    return Placement(device, None if without_cupy else device, reason)


def _why_cupy_is_unused() -> str | None:
    return "GPULOADER_CUPY is 0" if setting("GPULOADER_CUPY") == "0" else why_no_cupy()


def _unusable(wanted: Any, reason: str) -> ValueError:
    return ValueError(f"cannot use device {str(wanted)!r}: {reason}")


def why_no_cudf() -> str | None:
    """What keeps cuDF from decoding at all, if anything does. It imports pylibcudf."""
    if setting("GPULOADER_CUDF") == "0":
        return "GPULOADER_CUDF is 0"
    try:
        import pylibcudf  # noqa: F401
    except Exception as error:  # a mismatched RAPIDS install fails in many ways
        if isinstance(error, ModuleNotFoundError) and error.name == "pylibcudf":
            return "cuDF is not installed; the extras rapids12 and rapids13 bring it"
        return f"pylibcudf does not import ({one_line(error)})"
    return None
