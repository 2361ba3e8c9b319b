"""`gpuloader doctor`."""

from __future__ import annotations

import importlib
import os
import platform
import tempfile
import warnings
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader import Dataset, Loader, __version__
from gpuloader._base.cores import cores_for_rank
from gpuloader._cli.shared import LOADER_MODULES, print_pairs, printable
from gpuloader._loader.cudf_rule import is_cudf_forced, why_too_many
from gpuloader._loader.placement import choose_device, why_no_cudf
from gpuloader._table.devices import device_name, why_no_cuda

_PACKAGES = "numpy pyarrow numba torch tensorflow jax cupy pylibcudf cudf dask dask_cudf"


@click.command()
def doctor() -> int:
    """Show what is installed, which route a loader would take, and whether it works."""
    distributions = metadata.packages_distributions()
    versions = {
        package: ", ".join(sorted({f"{name} {metadata.version(name)}" for name in names}))
        for package in _PACKAGES.split()
        if (names := distributions.get(package))
    }
    print_pairs(
        [
            ("gpuloader", f"{__version__} on Python {platform.python_version()}"),
            *((package, versions.get(package, "not installed")) for package in _PACKAGES.split()),
        ]
    )
    click.echo()
    gpus = _describe_gpus()
    loaders = _loaders()
    print_pairs([("CUDA", why_no_cuda() or _cuda_versions()), *gpus])
    click.echo()
    print_pairs([(f"{name} loader", _route(loader)) for name, loader in loaders.items()])
    click.echo()

    failed = any(isinstance(loader, Exception) for loader in loaders.values())
    with tempfile.TemporaryDirectory() as folder:
        dataset = _sample(Path(folder, "sample.parquet"))
        for name, loader in loaders.items():
            if isinstance(loader, Exception):
                continue
            # GPUs first: TensorFlow would reserve them whole if it started for the CPU's sake.
            for device in [*range(len(gpus) or _gpus_without_cupy(loader)), None]:
                reason = None if device is None else loader._consumer.why_no_gpu(device)
                verdict = f"skipped: {reason}" if reason else _check(loader, dataset, device)
                failed |= verdict.startswith("FAILED")
                click.echo(printable(f"a small epoch, {name} on {device_name(device)}: {verdict}"))
        for device in range(len(gpus)) if gpus and not why_no_cudf() else ():
            verdict = _check_cudf(dataset, device)
            failed |= verdict.startswith("FAILED")
            click.echo(printable(f"a small epoch, cuDF on {device_name(device)}: {verdict}"))
    return int(failed)


def _loaders() -> dict[str, Any]:
    """The loader class for each framework that is installed, or the error that importing gave."""
    loaders: dict[str, Any] = {}
    for name, module in LOADER_MODULES.items():
        try:
            loaders["plain" if name == "none" else name] = importlib.import_module(module).Loader
        except Exception as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == name):
                loaders[name] = error
    return loaders


def _cuda_versions() -> str:
    from cupy.cuda import runtime

    numbers = {"driver": runtime.driverGetVersion(), "runtime": runtime.runtimeGetVersion()}
    return ", ".join(f"{name} {each // 1000}.{each % 1000 // 10}" for name, each in numbers.items())


def _describe_gpus() -> list[tuple[str, str]]:
    if why_no_cuda():
        return []
    from cupy.cuda import runtime

    return [
        (
            device_name(index),
            f"{gpu['name'].decode()}, sm_{gpu['major']}{gpu['minor']}, "
            f"{gpu['totalGlobalMem'] / 2**30:.0f} GiB",
        )
        for index, gpu in enumerate(
            map(runtime.getDeviceProperties, range(runtime.getDeviceCount()))
        )
    ]


def _gpus_without_cupy(loader: Any) -> int:
    """To how many the framework can copy blocks itself."""
    consumer = loader._consumer
    return next(n for n in count() if not consumer.copies_blocks or consumer.why_no_gpu(n))


def _route(loader: Any) -> str:
    if isinstance(loader, Exception):
        return f"FAILED to import: {loader}"
    device, builds_on, reason = choose_device(None, loader._consumer)
    if device is None:
        tip = ". Pass device='cuda' for GPU batches, which need no CuPy"
        return f"cpu ({reason}); the host decodes{tip * bool(_gpus_without_cupy(loader))}"
    if builds_on is None:
        return f"{device_name(device)} ({reason}); the host decodes"
    return f"{device_name(device)} ({reason}); {_decoder()}"


def _decoder() -> str:
    if why := why_no_cudf():
        return f"the host decodes ({why})"
    if is_cudf_forced():
        return "cuDF decodes all the Parquet that it can"
    if why := why_too_many(cores_for_rank()):
        return f"the host decodes ({why}; GPULOADER_CUDF=always overrules that)"
    return "cuDF decodes large local Parquet where it should be faster, and the host the rest"


def _sample(path: Path) -> Dataset:
    rows = range(2000)
    columns = {
        "id": pa.array(rows, pa.int64()),
        "score": pa.array([None if row % 9 == 0 else row / 4 for row in rows], pa.float32()),
        "items": pa.array([list(range(row, row + row % 5)) for row in rows]),
    }
    pq.write_table(pa.table(columns), path, row_group_size=300)
    return Dataset(path, fill_null=-1)


def _check(loader: Any, dataset: Dataset, device: int | None) -> str:
    def epoch(make: Any, device: str) -> list[dict[str, Any]]:
        batches = make(dataset, 64, shuffle=True, device=device)
        flat = (batch[0] if isinstance(batch, tuple) else batch.to_dict() for batch in batches)
        return [{name: _as_list(tensor) for name, tensor in batch.items()} for batch in flat]

    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", module="gpuloader")
            found, expected = epoch(loader, device_name(device)), epoch(Loader, "cpu")
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {error}"
    if found != expected or sorted(row for batch in found for row in batch["id"]) != [*range(2000)]:
        return "FAILED: the batches are wrong"
    return f"ok, with a warning: {caught[0].message}" if caught else "ok"


def _check_cudf(dataset: Dataset, device: int) -> str:
    """The sample is too small for cuDF to take it unasked."""
    before = os.environ.get("GPULOADER_CUDF", "")
    os.environ["GPULOADER_CUDF"] = "always"
    try:
        return _check(Loader, dataset, device)
    finally:
        os.environ["GPULOADER_CUDF"] = before


def _as_list(tensor: Any) -> list[Any]:
    return (tensor if hasattr(tensor, "tolist") else np.asarray(tensor)).tolist()
