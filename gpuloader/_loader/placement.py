"""Which device a loader uses and which library decodes for it, each with its reason."""

from __future__ import annotations

from typing import Any

from gpuloader._base.errors import one_line
from gpuloader._base.settings import setting
from gpuloader._table.devices import device_name, parse_device, why_no_cuda


class Consumer:
    """What the loader must know of the library that reads its batches. This one is CuPy."""

    memory_advice = ""

    def why_no_gpu(self, device: int) -> str | None:
        return None

    def current_gpu(self) -> int:
        import cupy

        return cupy.cuda.runtime.getDevice()

    def prepare(self, device: int) -> None:
        """Called when a loader is made for `device`."""

    def why_32_bits(self) -> str | None:
        """What to say of a value that needs 64 bits, if the library has only 32."""
        return None

    def current_stream(self, device: int) -> tuple[int | None, Any]:
        """The stream's handle (None if it cannot be known), and an object that keeps it alive."""
        import cupy

        stream = cupy.cuda.get_current_stream(device)
        return stream.ptr, stream


def choose_device(
    wanted: Any, consumer: Consumer, data_device: int | None = None
) -> tuple[int | None, str]:
    if wanted is None and data_device is None:
        if reason := consumer.why_no_gpu(0) or why_no_cuda():
            return None, reason
        return consumer.current_gpu(), "it is the current GPU"

    device = data_device if wanted is None else parse_device(wanted)
    if device is not None:
        ordinal = 0 if device == "current" else device
        if reason := why_no_cuda(ordinal) or consumer.why_no_gpu(ordinal):
            raise ValueError(f"cannot use device {str(wanted or device_name(ordinal))!r}: {reason}")
        if device == "current":
            device = consumer.current_gpu() if data_device is None else data_device
    if data_device not in (None, device):
        raise ValueError(
            f"the data is on {device_name(data_device)} and is batched there, not on "
            f"{device_name(device)}; leave device out, or move the data first"
        )
    return device, "the data is there" if wanted is None else "it was asked for"


def why_no_cudf() -> str | None:
    """Why Parquet for a GPU is decoded by Arrow on the host, if it is."""
    if setting("GPULOADER_CUDF") == "0":
        return "GPULOADER_CUDF is 0"
    try:
        import pylibcudf  # noqa: F401
    except Exception as error:  # a mismatched RAPIDS install fails in many ways
        if isinstance(error, ModuleNotFoundError) and error.name == "pylibcudf":
            return "cuDF is not installed; the extras rapids12 and rapids13 bring it"
        return f"pylibcudf does not import ({one_line(error)})"
    return None
