"""`gpuloader profile`."""

from __future__ import annotations

import importlib
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import click
import numpy as np
from tqdm import tqdm

from gpuloader import Schema
from gpuloader.cli.shared import LOADER_MODULES, data_options, number, open_dataset, print_pairs
from gpuloader.errors import needs_extra
from gpuloader.loader import DEFAULT_BUFFER_BYTES
from gpuloader.table import nested

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def size(text: str) -> int:
    match = re.fullmatch(r"([0-9]+) ?([kmg]?)(i?b)?", str(text).lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512M or 2G")
    return int(match[1]) * _UNITS[match[2]]


@click.command(context_settings={"show_default": True})
@data_options
@click.option("--batch-size", type=click.IntRange(min=1), default=8192, help="Rows in a batch.")
@click.option("--framework", type=click.Choice(list(LOADER_MODULES)), default="none")
@click.option("--shuffle/--no-shuffle", default=False, help="Mix row groups and rows.")
@click.option("--device", help="cpu, cuda or cuda:N; by default as for a loader.")
@click.option("--fill-null", type=number, help="A value for nulls.")
@click.option("--buffer-bytes", type=size, default=DEFAULT_BUFFER_BYTES, help="Or 512M, 2G, ...")
@click.option("--threads", type=click.IntRange(min=1), help="Background threads.")
@click.option("--html", type=click.Path(dir_okay=False), help="Write a pyinstrument report here.")
def profile(
    paths: tuple[str, ...],
    columns: tuple[str, ...],
    storage_options: Any,
    as_json: bool,
    framework: str,
    fill_null: float | None,
    html: str | None,
    **settings: Any,
) -> None:
    """Load one epoch of PATH as fast as possible, and report where the time goes."""
    started = perf_counter()
    _load_footer_kernel()
    began = perf_counter()
    dataset = open_dataset(paths, columns, fill_null=fill_null, storage_options=storage_options)
    opened = perf_counter()
    make_loader = partial(importlib.import_module(LOADER_MODULES[framework]).Loader, **settings)
    make_loader(_sample(dataset.schema)).peek()  # loads the kernels, off the clock
    startup = perf_counter() - opened + began - started

    with _html_report(html) if html else nullcontext():
        report = _measure(partial(make_loader, dataset), opened - began, quiet=as_json)
    report = {**settings, "framework": framework, **report, "startup_seconds": startup}
    if as_json:
        click.echo(json.dumps(report))
    else:
        _print(report)


def _load_footer_kernel() -> None:
    from gpuloader.sources.thrift import read_chunks

    read_chunks(bytes(2), 0, 0, np.zeros(0, np.int64))


def _sample(schema: Schema) -> dict[str, Any]:
    """One row of zeros."""
    columns = {}
    for name, field in schema.items():
        zeros = np.zeros((1, *field.shape), str if field.is_text else field.dtype)
        columns[name] = nested(zeros, [np.arange(2)] * field.depth)
    return columns


def _measure(make_loader: Callable[[], Any], open_seconds: float, quiet: bool) -> dict[str, Any]:
    first_batch = None
    with tqdm(unit="batch", leave=False, disable=quiet) as progress:
        began = perf_counter()
        loader = make_loader()
        open_seconds += perf_counter() - began
        progress.total = len(loader)
        began = perf_counter()
        for _ in loader:
            if first_batch is None:
                first_batch = open_seconds + perf_counter() - began
            progress.update()
        loop_seconds = perf_counter() - began
    stats, seconds = loader.stats, open_seconds + loop_seconds
    stages = {
        "open": open_seconds,
        "decode": stats.decode,
        "gather": stats.gather,
        "handover": loop_seconds - stats.wait,  # the loop does nothing else
    }
    return {
        "device": loader.device,
        "rows": stats.rows,
        "batches": len(loader),
        "seconds": seconds,
        "rows_per_second": stats.rows / seconds,
        "megabytes_per_second": stats.bytes / 1e6 / seconds,
        "first_batch_seconds": first_batch,
        "peak_memory_bytes": peak_memory(),
        "stage_shares": {stage: spent / sum(stages.values()) for stage, spent in stages.items()},
    }


def peak_memory() -> int | None:
    """The most this process has had resident, in bytes, where the system tells."""
    status = Path("/proc/self/status")
    # On Linux, `getrusage` would count the parent's peak from before the fork too.
    if status.exists() and (peak := re.search(r"VmHWM:\s*([0-9]+)", status.read_text())):
        return int(peak[1]) * 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


@contextmanager
def _html_report(path: str) -> Iterator[None]:
    with needs_extra("profile", "pyinstrument"):
        from pyinstrument import Profiler

    # Opened first, so that a bad path costs no epoch, but emptied only when there is a report.
    with open(path, "a", encoding="utf-8") as file:
        with Profiler() as profiler:
            yield
        file.truncate(0)
        file.write(profiler.output_html())


def _print(report: dict[str, Any]) -> None:
    first, peak = report["first_batch_seconds"], report["peak_memory_bytes"]
    print_pairs(
        [
            ("device", report["device"]),
            ("epoch", "{rows:,} rows in {batches:,} batches, {seconds:.3f} s".format(**report)),
            ("rows/s", f"{report['rows_per_second']:,.0f}"),
            ("MB/s", f"{report['megabytes_per_second']:,.0f}"),
            ("first batch", "none" if first is None else f"{first * 1e3:,.1f} ms"),
            ("peak memory", "unknown" if peak is None else f"{peak / 1e6:,.0f} MB, whole process"),
            ("start-up", f"{report['startup_seconds']:.1f} s for imports and kernels, not counted"),
            ("", ""),
            ("stage", "share of the work"),
            *(
                (stage, f"{share:4.0%} {'#' * round(share * 40)}")
                for stage, share in report["stage_shares"].items()
            ),
        ]
    )
