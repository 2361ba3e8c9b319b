"""Importing, the kernel cache and the example. `ci/package` checks the wheel."""

import re
import shutil
import textwrap

import pytest

from gpuloader import Dataset
from tests.helpers import ROOT, run_python, run_script, write

NOTICE = "compiling kernels"
# It needs one small kernel.
PERMUTE = """
    import sys
    sys.path.insert(0, sys.argv[1])
    import gpuloader
    assert gpuloader.__file__.startswith(sys.argv[1])
    part, _ = gpuloader.Dataset({"x": range(8)}).split([0.5, 0.5])
    print(part._reader._selection_vector[numpy.arange(4)].tolist())
"""


def compiles(folder, before="", **environment):
    """Whether a process that needs a kernel has to compile it."""
    script = f"import numpy\n{textwrap.dedent(before)}\n{textwrap.dedent(PERMUTE)}"
    unset = {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(folder / "users")}
    result = run_script(script, folder, GPULOADER_KERNELS="always", **unset | environment)
    assert (
        result.stdout == f"{Dataset({'x': range(8)}).split([0.5, 0.5])[0].column('x').tolist()}\n"
    ), result.stderr
    return NOTICE in result.stderr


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


def test_small_jobs_and_inspect_do_without_numba(tmp_path):
    columns = {"id": range(9000), "items": [[1, 2], []] * 4500, "word": ["a", "bc"] * 4500}
    script = """
        import sys
        from gpuloader import Dataset, Loader, _cli, transforms as t
        data = Dataset(sys.argv[1])
        steps = [t.Vocabulary.fit(data, "word"), t.Pad("items", 3), t.Hash("id", 9)]
        for dataset in (data, data.split([0.8, 0.2], stratify="word")[0], data.cache()):
            assert len(list(Loader(dataset, 99, shuffle=True, transforms=steps))) > 70
        _cli._commands(["inspect", sys.argv[1]], standalone_mode=False)
        assert "numba" not in sys.modules
    """
    result = run_script(script, write(tmp_path / "x.parquet", columns))
    assert (result.returncode, result.stderr) == (0, "")


def test_a_first_batch_of_numbers_needs_no_pandas(tmp_path):
    script = """
        import sys, gpuloader
        gpuloader.Loader(sys.argv[1], 1, shuffle=True).peek()
        print(*sys.modules)
    """
    modules = run_script(
        script, write(tmp_path / "x.parquet", {"a": [1], "b": [[0.5]]})
    ).stdout.split()
    assert "pyarrow" in modules and "pandas" not in modules


def test_a_large_job_says_once_that_it_compiles(tmp_path):
    script = (
        "import gpuloader, numpy; list(gpuloader.Loader({'x': numpy.ones(9_000_000)}, 1 << 20))"
    )
    runs = [run_script(script, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert [(run.returncode, run.stderr.count(NOTICE)) for run in runs] == [(0, 1), (0, 0)]


def test_a_damaged_kernel_cache_costs_a_recompile(checkout):
    assert [compiles(checkout), compiles(checkout)] == [True, False]
    (cached,) = checkout.rglob("permute-*.nbc")
    sound = cached.read_bytes()
    flipped = sound[:2000] + bytes([sound[2000] ^ 1]) + sound[2001:]
    for damaged in (b"", flipped):
        cached.write_bytes(damaged)
        assert compiles(checkout)
    assert not compiles(checkout)


def test_a_constant_from_another_file_is_in_the_stamp(checkout):
    assert compiles(checkout)
    with open(checkout / "gpuloader" / "_plan" / "random.py", "a") as source:
        source.write("# changed")
    assert compiles(checkout)


def test_kernels_import_only_in_ways_that_the_stamp_follows():
    for path in (ROOT / "gpuloader" / "_kernels").rglob("*.py"):
        for module, names in re.findall(
            r"^from (gpuloader\S*) import (.*)", path.read_text(), re.M
        ):
            assert not ROOT.joinpath(*module.split(".")).is_dir(), (path, names)
        assert not re.search(r"^import gpuloader|^from \.", path.read_text(), re.M), path


def test_kernels_work_where_nothing_is_writable_or_the_disk_is_full(checkout):
    full = """
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))
    """
    assert compiles(checkout, full, PYTHONDONTWRITEBYTECODE="1")
    assert not list(checkout.rglob("*.nbc"))
    # A file in a folder's place stops root too, which permissions would not.
    (blocker := checkout / "blocker").touch()
    assert compiles(checkout, NUMBA_CACHE_DIR=str(blocker))


def test_compile_leaves_nothing_for_a_job_to_compile(tmp_path):
    result = run_python("-m", "gpuloader", "compile")
    assert re.fullmatch(r"[0-9]+ kernels are ready, after .* s\n", result.stdout), result.stderr
    script = """
        import sys
        from gpuloader import Dataset, Loader, transforms as t
        data = Dataset(sys.argv[1]).map(t.Hash("word", 9))
        list(Loader(data, 1, shuffle=True, transforms=t.Pad("items", 2)))
    """
    path = write(tmp_path / "x.parquet", {"word": ["a"], "items": [[1]]}, compression="zstd")
    result = run_script(script, path, GPULOADER_KERNELS="always")
    assert (result.returncode, result.stderr) == (0, "")


def test_the_example_learns_from_its_own_data(checkout):
    result = run_python(checkout / "examples" / "next_item.py", "--epochs=3")
    assert "generated sessions" in result.stdout, result.stderr
    first, second, third = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert first > second > third
    assert third < 0.75 * first
