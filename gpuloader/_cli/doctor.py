"""`gpuloader doctor`, which checks the installation by loading a sample on each device."""

from __future__ import annotations

import importlib
import os
import platform
import tempfile
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader import Dataset, Loader, __version__
from gpuloader._base.cores import cores_for_rank
from gpuloader._cli.shared import LOADER_MODULES, print_pairs, printable
from gpuloader._loader.cudf_rule import is_cudf_forced, why_host_threads_win
from gpuloader._loader.placement import choose_device, why_no_cudf
from gpuloader._table.devices import device_name, why_no_cuda

_PACKAGES = (
    "numpy", "pyarrow", "numba", "torch", "tensorflow", "jax",
    "cupy", "pylibcudf", "cudf", "dask", "dask_cudf",
)  # fmt: skip
_SAMPLE_ROWS = 2000


@click.command()
def doctor() -> int:
    """Show what is installed, which route a loader would take, and whether it works."""
    print_pairs(_describe_packages())
    click.echo()
    gpus = _describe_gpus()
    loaders = _import_loaders()
    print_pairs([("CUDA", why_no_cuda() or _cuda_versions()), *gpus])
    click.echo()
    print_pairs([(f"{name} loader", _route(loader)) for name, loader in loaders.items()])
    click.echo()

    imported = {
        name: loader for name, loader in loaders.items() if not isinstance(loader, Exception)
    }
    has_failed = len(imported) < len(loaders)
    with tempfile.TemporaryDirectory() as folder:
        dataset = _write_sample(Path(folder, "sample.parquet"))
        for name, device, result in _run_checks(imported, dataset, len(gpus)):
            if result.startswith("FAILED"):
                has_failed = True
            click.echo(printable(f"a small epoch, {name} on {device_name(device)}: {result}"))
    return 1 if has_failed else 0


def _describe_packages() -> list[tuple[str, str]]:
    """Return each package of interest, with the distributions and versions that provide it."""
    distributions = metadata.packages_distributions()
    lines = [("gpuloader", f"{__version__} on Python {platform.python_version()}")]
    for package in _PACKAGES:
        versions = {f"{name} {metadata.version(name)}" for name in distributions.get(package, ())}
        lines.append((package, ", ".join(sorted(versions)) or "not installed"))
    return lines


def _import_loaders() -> dict[str, Any]:
    """Return the loader class of each installed framework, or the error that importing it gave."""
    loaders: dict[str, Any] = {}
    for framework, module in LOADER_MODULES.items():
        try:
            loader_class = importlib.import_module(module).Loader
        except Exception as error:
            is_absent = isinstance(error, ModuleNotFoundError) and error.name == framework
            if not is_absent:
                loaders[framework] = error
        else:
            loaders["plain" if framework == "none" else framework] = loader_class
    return loaders


def _cuda_versions() -> str:
    from cupy.cuda import runtime

    driver_version = _format_cuda_version(runtime.driverGetVersion())
    runtime_version = _format_cuda_version(runtime.runtimeGetVersion())
    return f"driver {driver_version}, runtime {runtime_version}"


def _format_cuda_version(version: int) -> str:
    """Format a version that CUDA gives as 1000 * major + 10 * minor."""
    major, rest = divmod(version, 1000)
    return f"{major}.{rest // 10}"


def _describe_gpus() -> list[tuple[str, str]]:
    """Return a name and a description of each GPU that CuPy can use."""
    if why_no_cuda():
        return []
    from cupy.cuda import runtime

    lines = []
    for device in range(runtime.getDeviceCount()):
        properties = runtime.getDeviceProperties(device)
        model = properties["name"].decode()
        architecture = f"sm_{properties['major']}{properties['minor']}"
        gibibytes = properties["totalGlobalMem"] / 2**30
        lines.append((device_name(device), f"{model}, {architecture}, {gibibytes:.0f} GiB"))
    return lines


def _count_gpus_without_cupy(loader_class: Any) -> int:
    """Count the GPUs to which a loader's framework can copy blocks itself."""
    consumer = loader_class._consumer
    count = 0
    while consumer.copies_blocks and not consumer.why_no_gpu(count):
        count += 1
    return count


def _route(loader: Any) -> str:
    """Say which device a loader class would choose, why, and what would decode for it."""
    if isinstance(loader, Exception):
        return f"FAILED to import: {loader}"
    device, builds_on, reason = choose_device(None, loader._consumer)
    if device is None:
        description = f"cpu ({reason}); the host decodes"
        if _count_gpus_without_cupy(loader):
            description += ". Pass device='cuda' for GPU batches, which need no CuPy"
        return description
    decoder = "the host decodes" if builds_on is None else _describe_decoder()
    return f"{device_name(device)} ({reason}); {decoder}"


def _describe_decoder() -> str:
    """Say what decodes for a loader that builds its blocks on a GPU."""
    if reason := why_no_cudf():
        return f"the host decodes ({reason})"
    if is_cudf_forced():
        return "cuDF decodes all the Parquet that it can"
    if reason := why_host_threads_win(cores_for_rank()):
        return f"the host decodes ({reason}; GPULOADER_CUDF=always overrules that)"
    return "cuDF decodes large local Parquet where it should be faster, and the host the rest"


def _write_sample(path: Path) -> Dataset:
    """Write a small Parquet file with nulls and lists, and open it."""
    rows = range(_SAMPLE_ROWS)
    columns = {
        "id": pa.array(rows, pa.int64()),
        "score": pa.array([None if row % 9 == 0 else row / 4 for row in rows], pa.float32()),
        "items": pa.array([list(range(row, row + row % 5)) for row in rows]),
    }
    pq.write_table(pa.table(columns), path, row_group_size=300)
    return Dataset(path, fill_null=-1)


def _run_checks(
    loader_classes: dict[str, Any], dataset: Dataset, cupy_gpus: int
) -> Iterator[tuple[str, int | None, str]]:
    """Check each loader on each device, and then cuDF. Yield each name, device and result.

    The device None is the CPU.
    """
    for name, loader_class in loader_classes.items():
        # GPUs first: TensorFlow would reserve them whole if it started for the CPU's sake.
        for device in range(cupy_gpus or _count_gpus_without_cupy(loader_class)):
            if reason := loader_class._consumer.why_no_gpu(device):
                yield name, device, f"skipped: {reason}"
            else:
                yield name, device, _check_loader(loader_class, dataset, device)
        yield name, None, _check_loader(loader_class, dataset, None)
    if cupy_gpus and not why_no_cudf():
        for device in range(cupy_gpus):
            yield "cuDF", device, _check_cudf(dataset, device)


def _check_loader(loader_class: Any, dataset: Dataset, device: int | None) -> str:
    """Compare an epoch with the plain loader's on the CPU. A failure begins with "FAILED"."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", module="gpuloader")
            batches = _load_epoch(loader_class, dataset, device_name(device))
            expected = _load_epoch(Loader, dataset, "cpu")
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {error}"
    if batches != expected or not _has_every_row_once(batches):
        return "FAILED: the batches are wrong"
    return f"ok, with a warning: {caught[0].message}" if caught else "ok"


def _check_cudf(dataset: Dataset, device: int) -> str:
    """Check the plain loader with cuDF forced, since the sample is too small to get it unasked."""
    previous = os.environ.get("GPULOADER_CUDF", "")
    os.environ["GPULOADER_CUDF"] = "always"
    try:
        return _check_loader(Loader, dataset, device)
    finally:
        os.environ["GPULOADER_CUDF"] = previous


def _load_epoch(loader_class: Any, dataset: Dataset, device: str) -> list[dict[str, list[Any]]]:
    """Return the batches of a shuffled epoch, with each tensor as a Python list."""
    batches = []
    for batch in loader_class(dataset, 64, shuffle=True, device=device):
        # A framework's loader gives the features first in a tuple. The plain one gives a table.
        tensors = batch[0] if isinstance(batch, tuple) else batch.to_dict()
        batches.append({name: _to_list(tensor) for name, tensor in tensors.items()})
    return batches


def _has_every_row_once(batches: list[dict[str, list[Any]]]) -> bool:
    ids = [row for batch in batches for row in batch["id"]]
    return sorted(ids) == list(range(_SAMPLE_ROWS))


def _to_list(tensor: Any) -> list[Any]:
    if hasattr(tensor, "tolist"):
        return tensor.tolist()
    return np.asarray(tensor).tolist()
