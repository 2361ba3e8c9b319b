"""`gpuloader profile`."""

from __future__ import annotations

import importlib
import json
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import click
import numpy as np

from gpuloader import Schema
from gpuloader._base.errors import needs_extra
from gpuloader._base.progress import progress_bar
from gpuloader._base.settings import setting
from gpuloader._base.stats import STAGES
from gpuloader._cli.advice import advice, column_shares
from gpuloader._cli.shared import (
    LOADER_MODULES,
    data_options,
    number,
    open_dataset,
    print_pairs,
    printable,
)
from gpuloader._kernels import load_all_kernels
from gpuloader._loader.base import DEFAULT_BUFFER_BYTES
from gpuloader._table import nested

_SHOWN_COLUMNS = 5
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
@click.option("--advice/--no-advice", "with_advice", default=True, help="Try remedies on a sample.")
def profile(
    paths: tuple[str, ...],
    columns: tuple[str, ...],
    storage_options: Any,
    as_json: bool,
    framework: str,
    fill_null: float | None,
    html: str | None,
    with_advice: bool,
    **settings: Any,
) -> None:
    """Load one epoch of PATH as fast as possible, and report where the time goes."""
    started = perf_counter()
    if setting("GPULOADER_KERNELS") != "never":
        load_all_kernels()  # even for a sample, since the whole job would use them
    began = perf_counter()
    dataset = open_dataset(paths, columns, fill_null=fill_null, storage_options=storage_options)
    opened = perf_counter()
    make_loader = partial(importlib.import_module(LOADER_MODULES[framework]).Loader, **settings)
    make_loader(_sample(dataset.schema)).peek()  # starts the framework, off the clock
    startup = perf_counter() - opened + began - started

    with _html_report(html) if html else nullcontext():
        report = _measure(partial(make_loader, dataset), opened - began, quiet=as_json)
    report = {**settings, "framework": framework, **report, "startup_seconds": startup}
    if with_advice:
        shares = report["column_shares"] = column_shares(dataset)
        report["advice"] = list(advice(dataset, shares, make_loader, settings["buffer_bytes"]))
    if as_json:
        click.echo(json.dumps(report))
    else:
        _print(report)


def _sample(schema: Schema) -> dict[str, Any]:
    """Two rows of zeros, in lists of uneven length."""
    columns = {}
    for name, field in schema.items():
        zeros = np.zeros((2, *field.shape), str if field.is_text else field.dtype)
        columns[name] = nested(zeros, [np.array([0, 0, 2])] * field.depth)
    return columns


def _measure(make_loader: Callable[[], Any], open_seconds: float, quiet: bool) -> dict[str, Any]:
    first_batch = None
    with progress_bar(is_wanted=not quiet, unit="batch") as progress:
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
        **{stage: getattr(stats, stage) for stage in STAGES if getattr(stats, stage)},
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
        "fallbacks": stats.fallbacks,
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
    columns = dict(islice(report.get("column_shares", {}).items(), _SHOWN_COLUMNS))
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
            *_bars(report["stage_shares"]),
            *([("", ""), ("column", "share of decoding")] if columns else []),
            *_bars(columns),
        ]
    )
    for sentence in [*_on_fallbacks(report["fallbacks"]), *report.get("advice", ())]:
        click.echo("\n" + textwrap.fill(printable(sentence), 100))


def _on_fallbacks(fallbacks: dict[str, str]) -> Iterator[str]:
    by_reason = defaultdict(list)
    for name, reason in fallbacks.items():
        by_reason[reason].append(repr(name))
    for reason, names in by_reason.items():
        more = f" and {len(names) - _SHOWN_COLUMNS} more" if len(names) > _SHOWN_COLUMNS else ""
        yield f"Arrow's slower decoder reads {', '.join(names[:_SHOWN_COLUMNS])}{more}: {reason}."


def _bars(shares: dict[str, float]) -> list[tuple[str, str]]:
    return [(name, f"{share:4.0%} {'#' * round(share * 40)}") for name, share in shares.items()]
