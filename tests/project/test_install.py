"""Importing stays light, and the kernel cache is safe. `ci/package` checks the wheel."""

import re
import shutil
import textwrap

import pytest

from gpuloader import Dataset
from tests.helpers import ROOT, run_python, run_script, write

NOTICE = "compiling kernels"
# This script needs one small kernel, `permute`. Its argument is the checkout to import from.
SCRIPT_WITH_A_KERNEL = """
    import sys
    sys.path.insert(0, sys.argv[1])
    import numpy, gpuloader
    assert gpuloader.__file__.startswith(sys.argv[1])
    part, _ = gpuloader.Dataset({"x": range(8)}).split([0.5, 0.5])
    print(part._reader._selection_vector[numpy.arange(4)].tolist())
"""


def has_to_compile(checkout, setup="", **environment):
    """Return whether a new process compiles a kernel, and check that the kernel works.

    `setup` is code that the process runs first.
    """
    script = textwrap.dedent(setup) + textwrap.dedent(SCRIPT_WITH_A_KERNEL)
    no_other_caches = {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(checkout / "user-cache")}
    environment = no_other_caches | environment
    result = run_script(script, checkout, GPULOADER_KERNELS="always", **environment)
    part, _ = Dataset({"x": range(8)}).split([0.5, 0.5])
    assert result.stdout == f"{part.column('x').tolist()}\n", result.stderr
    return NOTICE in result.stderr


@pytest.fixture
def checkout(tmp_path):
    """A copy of the package that has no cached kernels. It keeps Python's bytecode, for speed."""
    for name in ("gpuloader", "frameworks"):
        ignore = shutil.ignore_patterns("*.nbc")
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
        from gpuloader import Dataset, Loader, _cli
        from gpuloader.transforms import Hash, Pad, Vocabulary
        data = Dataset(sys.argv[1])
        steps = [Vocabulary.fit(data, "word"), Pad("items", 3), Hash("id", 9)]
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
    path = write(tmp_path / "x.parquet", {"a": [1], "b": [[0.5]]})
    modules = run_script(script, path).stdout.split()
    assert "pyarrow" in modules
    assert "pandas" not in modules


def test_a_large_job_says_once_that_it_compiles(tmp_path):
    script = """
        import gpuloader, numpy
        list(gpuloader.Loader({"x": numpy.ones(9_000_000)}, 1 << 20))  # 72 MB is a large job
    """
    for expected_notices in (1, 0):
        result = run_script(script, NUMBA_CACHE_DIR=str(tmp_path))
        assert result.returncode == 0, result.stderr
        assert result.stderr.count(NOTICE) == expected_notices


def test_a_damaged_kernel_cache_costs_a_recompile(checkout):
    assert has_to_compile(checkout)
    assert not has_to_compile(checkout)
    (cached_kernel,) = checkout.rglob("permute-*.nbc")
    with_a_flipped_bit = bytearray(cached_kernel.read_bytes())
    with_a_flipped_bit[2000] ^= 1
    for damaged in (b"", with_a_flipped_bit):
        cached_kernel.write_bytes(damaged)
        assert has_to_compile(checkout)
    assert not has_to_compile(checkout)


def test_a_change_to_a_file_that_a_kernel_imports_costs_a_recompile(checkout):
    assert has_to_compile(checkout)
    with open(checkout / "gpuloader" / "_plan" / "random.py", "a") as source:
        source.write("# changed")
    assert has_to_compile(checkout)


def test_kernels_import_only_in_ways_that_the_stamp_follows():
    """A cached kernel's stamp covers the files that it finds in `from gpuloader... import`."""
    for path in (ROOT / "gpuloader" / "_kernels").rglob("*.py"):
        source = path.read_text()
        for module, names in re.findall(r"^from (gpuloader\S*) import (.*)", source, re.MULTILINE):
            is_package = ROOT.joinpath(*module.split(".")).is_dir()
            assert not is_package, (path, names)
        assert not re.search(r"^import gpuloader|^from \.", source, re.MULTILINE), path


def test_kernels_work_where_nothing_is_writable_or_the_disk_is_full(checkout):
    limit_file_sizes = """
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))
    """
    assert has_to_compile(checkout, limit_file_sizes, PYTHONDONTWRITEBYTECODE="1")
    assert not list(checkout.rglob("*.nbc"))
    # A file in a folder's place stops root too, which permissions would not.
    not_a_folder = checkout / "not-a-folder"
    not_a_folder.touch()
    assert has_to_compile(checkout, NUMBA_CACHE_DIR=str(not_a_folder))


def test_compile_leaves_nothing_for_a_job_to_compile(tmp_path):
    result = run_python("-m", "gpuloader", "compile")
    assert re.fullmatch(r"[0-9]+ kernels are ready, after .* s\n", result.stdout), result.stderr
    script = """
        import sys
        from gpuloader import Dataset, Loader
        from gpuloader.transforms import Hash, Pad
        data = Dataset(sys.argv[1]).map(Hash("word", 9))
        list(Loader(data, 1, shuffle=True, transforms=Pad("items", 2)))
    """
    path = write(tmp_path / "x.parquet", {"word": ["a"], "items": [[1]]}, compression="zstd")
    result = run_script(script, path, GPULOADER_KERNELS="always")
    assert (result.returncode, result.stderr) == (0, "")
