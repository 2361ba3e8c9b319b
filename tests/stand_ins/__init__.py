"""This package simulates two GPUs under the real CuPy, for machines that have none.

CuPy's pools, arrays, streams, events and DLPack are its own. The CUDA runtime beneath them is
ours, as are cuDF and RMM. A script needs only `install()`, before anything imports CuPy.

- `machine`: the settings that tests change, and the counters that they read.
- `queues`: streams, whose work runs as late as it may.
- `memory`: device and pinned memory, on the host.
- `runtime`: CUDA's functions, which `forwarding` makes CuPy call.
- `host_kernels` and `numpy_kernels`: gpuloader's kernels and CuPy's, run on the host.
- `patches`: the few changes to CuPy itself.
- `frameworks`: torch, TensorFlow and JAX, made to see the GPUs.
- `cudf`, `pylibcudf` and `rmm`: the parts of those packages that gpuloader calls.
"""

import functools
import os
import sys

from tests.stand_ins import cudf, forwarding, frameworks, machine, pylibcudf, rmm, runtime


def install():
    """Install the simulated GPUs, and return `machine.state`.

    Only the framework loaders that have been imported by now will see the GPUs.
    """
    _install_cupy_and_cudf()
    frameworks.show_gpus()
    return machine.state


@functools.cache
def _install_cupy_and_cudf():
    assert "cupy" not in sys.modules, "CuPy's runtime cannot be replaced once CuPy is imported"
    packages = os.environ.get("GPULOADER_CUDA_PACKAGES")
    if packages:
        sys.path.append(packages)
    from cupy_backends.cuda.api import runtime as real_runtime

    forwarding.replace(real_runtime, runtime.FUNCTIONS)
    from tests.stand_ins import patches  # this imports CuPy

    patches.apply()
    sys.modules.update(cudf=cudf, pylibcudf=pylibcudf, rmm=rmm)
