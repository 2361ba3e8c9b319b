"""This module makes the CPU builds of torch, TensorFlow and JAX report the simulated GPUs."""

import sys
from types import SimpleNamespace

from tests.stand_ins import machine


def show_gpus():
    """Make the GPUs visible to the framework loaders that have been imported."""
    if "gpuloader.torch" in sys.modules:
        sys.modules["gpuloader.torch"].torch = _TorchWithGpus()
    if "tensorflow" in sys.modules:
        tf = sys.modules["tensorflow"]
        gpus = [f"GPU:{index}" for index in range(machine.GPUS)]
        tf.config.list_physical_devices = lambda kind=None: gpus if kind else []
        tf.config.get_visible_devices = lambda kind: gpus
        tf.config.get_logical_device_configuration = lambda gpu: None
        tf.config.experimental.set_memory_growth = _set_memory_growth
    if "gpuloader.jax" in sys.modules:
        sys.modules["gpuloader.jax"]._Jax.why_no_gpu = lambda self, device: None


def _set_memory_growth(gpu, enable):
    machine.state.growing[gpu] = enable


class _TorchWithGpus:
    """This is the `torch` module with a `cuda` whose current device and stream are CuPy's."""

    def __init__(self):
        import cupy

        self.cuda = SimpleNamespace(
            is_available=lambda: True,
            device_count=lambda: machine.GPUS,
            current_device=cupy.cuda.runtime.getDevice,
            current_stream=lambda gpu: _as_torch_stream(cupy.cuda.get_current_stream(gpu)),
        )

    def __getattr__(self, name):
        return getattr(sys.modules["torch"], name)


def _as_torch_stream(stream):
    # It holds CuPy's stream, since torch never destroys one of its own.
    return SimpleNamespace(cuda_stream=stream.ptr, owner=stream)
