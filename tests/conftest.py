"""The options and fixtures that all tests share.

Tests that use the `device` fixture run on the CPU, and on a GPU by both routes.
What needs a GPU runs only with `--simulated-gpu` or, on a real one, `--gpu`. Nothing else runs
then, since CuPy cannot be unloaded and every loader would take the GPU.
"""

import gc
import os
from types import SimpleNamespace

import pytest

from gpuloader import _kernels
from gpuloader._loader.placement import why_no_cudf
from gpuloader._table.devices import require_cuda
from tests import stand_ins
from tests.helpers import SHARED_DATA
from tests.remote_stores import hub, moto_port, quick_retries_and_no_aws, remote  # noqa: F401
from tests.stand_ins import memory, pylibcudf, queues

ROUTES = ["arrow", "cudf"]


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the device tests on a real GPU")
    parser.addoption(
        "--simulated-gpu",
        action="store_true",
        help="run the device tests on the CuPy in GPULOADER_CUDA_PACKAGES, with no GPU",
    )
    parser.addoption("--no-pooling", action="store_true", help="for compute-sanitizer")


class _FailuresAtOnce:
    """Prints each failure as it happens, since a run on a GPU may be cut off before its summary."""

    def __init__(self, config):
        self._config = config

    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self._config.pluginmanager.get_plugin("terminalreporter")
            terminal.write_line(f"\nFAILED {report.nodeid}\n{report.longreprtext}")


def _turn_pooling_off():
    cupy = require_cuda()

    def malloc(size):
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)

    unpooled = SimpleNamespace(malloc=malloc, free_all_blocks=lambda stream=None: None)
    cupy.cuda.set_allocator(None)
    cupy.cuda.MemoryPool = lambda: unpooled


def pytest_configure(config):
    if config.getoption("no_pooling"):
        _turn_pooling_off()
    if config.getoption("gpu") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_FailuresAtOnce(config))
    # Tests run side by side, and OpenMP's idle threads would spin on each other's cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if config.getoption("gpu"):
        require_cuda()
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if config.getoption("simulated_gpu"):
        try:
            stand_ins.install()
        except ModuleNotFoundError as error:
            raise pytest.UsageError(
                f"{error}; set GPULOADER_CUDA_PACKAGES as ci/cuda does"
            ) from None
    if config.getoption("gpu") or config.getoption("simulated_gpu"):
        from gpuloader._devices.cuda import gpu

        gpu.IDLE_SECONDS = 86_400  # or one test's memory would be freed while another counts


def _route_of(item):
    """Return the parameter of a test's `device` fixture, or None if it has none."""
    return item.callspec.params.get("device") if hasattr(item, "callspec") else None


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        fixtures = getattr(item, "fixturenames", ())
        if "simulated" in fixtures:
            return config.getoption("simulated_gpu")
        if "torch_alone" in fixtures:  # it has a stand-in of its own
            return not config.getoption("simulated_gpu")
        has_gpu = config.getoption("gpu") or config.getoption("simulated_gpu")
        needs_gpu = "gpu" in fixtures or _route_of(item) in ROUTES
        return has_gpu == needs_gpu

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_collection_finish():
    # The frameworks have made a million objects by now, and each full collection would visit all.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def kernels(request, monkeypatch):
    """Turn the kernels on, since test data is too small to meet them otherwise.

    Tests marked `defaults`, or on the routes "arrow" and "small job", run as a fresh process would.
    """
    route = _route_of(request.node)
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
def simulated():
    """The state of the simulated GPUs, counted from the start of the test."""
    state = stand_ins.install()  # again, for the frameworks that the tests have imported
    import cupy

    state.reset()
    yield state
    queues.finish()
    gc.collect(0)
    for pool in (cupy.get_default_memory_pool(), pylibcudf._resource()):
        pool.free_all_blocks()
    memory.check_guards()
    assert not state.overruns, "something wrote outside its allocation"
    assert not state.counts["launch on the default stream", True]


@pytest.fixture
def gpu(request):
    """CuPy, on a real GPU or on the simulated ones."""
    if not request.config.getoption("gpu"):
        request.getfixturevalue("simulated")
    return require_cuda()


@pytest.fixture(params=["cpu", "small job", *ROUTES])
def device(request, monkeypatch):
    """The name of the device that loaders now take by default."""
    if request.param not in ROUTES:
        return "cpu"
    request.getfixturevalue("gpu")
    monkeypatch.setenv("GPULOADER_CUDF", "always" if request.param == "cudf" else "0")
    if request.param == "cudf" and (reason := why_no_cudf()):
        pytest.skip(reason)
    return "cuda:0"
