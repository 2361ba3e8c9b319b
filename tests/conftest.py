"""Tests that use the `device` fixture run on the CPU and on a simulated GPU, by both routes.

With `--gpu`, only they run, and on the real one.
"""

import gc
import os
import shutil
import sys
from types import SimpleNamespace

import pytest

from gpuloader import _kernels
from gpuloader._loader.placement import why_no_cudf
from gpuloader._table.devices import require_cuda
from tests.helpers import SHARED_DATA
from tests.stand_ins import cuda, cudf, cupy, machine, pylibcudf

ROUTES = ["arrow", "cudf"]


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the device tests on a real GPU")


def pytest_configure(config):
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if config.getoption("gpu"):
        require_cuda()
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(config, items):
    if config.getoption("gpu"):
        items[:] = [
            item
            for item in items
            if "gpu" in getattr(item, "fixturenames", ()) or _is_on_a_gpu(item)
        ]


def _is_on_a_gpu(item):
    return hasattr(item, "callspec") and item.callspec.params.get("device") in ROUTES


@pytest.fixture(autouse=True)
def kernels(request, monkeypatch):
    """Test data is small, and would never meet the kernels. Most tests therefore ask for them.

    Those marked `defaults`, and those on the "arrow" route, get what a fresh process would.
    """
    route = getattr(request.node, "callspec", None) and request.node.callspec.params.get("device")
    monkeypatch.delenv("GPULOADER_KERNELS", raising=False)
    monkeypatch.setattr(_kernels, "_bytes_without_kernels", 0)
    uses_defaults = route in ("arrow", "small job") or request.node.get_closest_marker("defaults")
    monkeypatch.setattr(_kernels, "_are_in_use", not uses_defaults)


@pytest.fixture
def shared_data():
    if not SHARED_DATA.exists():
        pytest.skip("no public data beside the checkout")
    return SHARED_DATA


@pytest.fixture
def simulated(monkeypatch, request):
    """Put the stand-ins in place of CuPy and cuDF, and let the frameworks see their GPUs."""
    if request.config.getoption("gpu"):
        pytest.skip("this needs the simulated GPU")
    if not shutil.which("c++"):
        pytest.skip("the simulated GPU needs a C++ compiler")
    modules = {"cupy": cupy, "cupy.cuda": cuda, "pylibcudf": pylibcudf, "cudf": cudf}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    if adapter := sys.modules.get("gpuloader.torch"):
        monkeypatch.setattr(adapter, "torch", _TorchWithGpus(adapter.torch))
    if tf := sys.modules.get("tensorflow"):
        gpus = [f"GPU:{index}" for index in range(machine.GPUS)]
        growing = {}
        monkeypatch.setattr(
            tf.config, "list_physical_devices", lambda kind=None: gpus if kind else []
        )
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: gpus)
        monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda gpu: None)
        monkeypatch.setattr(tf.config.experimental, "set_memory_growth", growing.__setitem__)
        machine.state.growing = growing
    if adapter := sys.modules.get("gpuloader.jax"):
        monkeypatch.setattr(adapter._Jax, "why_no_gpu", lambda self, device: None)
    machine.state.reset()
    yield machine.state
    gc.collect(0)
    for pool in (cuda._default_pool, pylibcudf._resource):
        pool.free_all_blocks()
    assert not machine.state.overruns, "something wrote outside its allocation"
    assert not machine.state.counts["launch on the default stream", True]


class _TorchWithGpus:
    cuda = SimpleNamespace(
        is_available=lambda: True,
        current_device=cuda.runtime.getDevice,
        current_stream=lambda gpu: SimpleNamespace(cuda_stream=cuda.get_current_stream(gpu).ptr),
    )

    def __init__(self, torch):
        self._torch = torch

    def __getattr__(self, name):
        return getattr(self._torch, name)


@pytest.fixture
def gpu(request):
    """CuPy: the real one with `--gpu`, or else the stand-in."""
    if not request.config.getoption("gpu"):
        request.getfixturevalue("simulated")
    return require_cuda()


@pytest.fixture(params=["cpu", "small job", *ROUTES])
def device(request, monkeypatch):
    """The name of the device that loaders now take by default."""
    if request.param not in ROUTES:
        return "cpu"
    request.getfixturevalue("gpu")
    monkeypatch.setenv("GPULOADER_CUDF", "1" if request.param == "cudf" else "0")
    if request.param == "cudf" and (reason := why_no_cudf()):
        pytest.skip(reason)
    return "cuda:0"
