"""Importing, the kernel cache and the example. `ci/package` checks the wheel."""

import re
import shutil

import pytest

from tests.helpers import ROOT, run_python, run_script

SHUFFLE = """
    import sys
    sys.path.insert(0, sys.argv[1])
    import gpuloader
    from gpuloader._kernels import gather as kernels
    assert gpuloader.__file__.startswith(sys.argv[1])
    batch = gpuloader.Loader({"x": [1, 2, 3]}, 3, shuffle=True).peek()
    print(sorted(batch["x"].tolist()), sum(kernels.permute.stats.cache_hits.values()))
"""


@pytest.fixture
def checkout(tmp_path):
    for name in ("gpuloader", "frameworks", "examples"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, tmp_path / "checkout" / name, ignore=ignore)
    return tmp_path / "checkout"


def test_import_loads_nothing_heavy():
    result = run_script("import sys, gpuloader; print(*sys.modules)")
    heavy = {"torch", "tensorflow", "jax", "numba", "pandas", "polars", "click", "dask", "cupy"}
    assert set(result.stdout.split()) & {"gpuloader", *heavy} == {"gpuloader"}


def test_kernels_are_cached_on_disk(checkout):
    assert run_script(SHUFFLE, checkout).stdout == "[1, 2, 3] 0\n"
    assert run_script(SHUFFLE, checkout).stdout == "[1, 2, 3] 1\n"


def test_kernels_work_where_nothing_is_writable(checkout):
    # A file in a folder's place stops root too, which permissions would not.
    blocker = checkout / "gpuloader" / "_kernels" / "__pycache__"
    blocker.touch()
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocker))
    result = run_script(SHUFFLE, checkout, **nowhere)
    assert result.stdout == "[1, 2, 3] 0\n", result.stderr


def test_the_example_learns_from_its_own_data(checkout):
    result = run_python(checkout / "examples" / "next_item.py", "--epochs=3")
    assert "generated sessions" in result.stdout, result.stderr
    first, second, third = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert first > second > third
    assert third < 0.6 * first
