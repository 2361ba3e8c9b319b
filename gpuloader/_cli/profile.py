"""`gpuloader profile`, which times one epoch and reports where the time goes."""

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
from gpuloader._cli.advice import column_shares, give_advice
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
from gpuloader._table import nest

_SHOWN_COLUMNS = 5
_BAR_WIDTH = 40
_TEXT_WIDTH = 100
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def size(text: str) -> int:
    """Parse a number of bytes, such as 512M. click shows this function's name in the help."""
    match = re.fullmatch(r"([0-9]+) ?([kmg]?)(i?b)?", str(text).lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512M or 2G")
    digits, unit, _ = match.groups()
    return int(digits) * _UNITS[unit]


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
    **loader_options: Any,
) -> None:
    """Load one epoch of PATH as fast as possible, and report where the time goes."""
    began = perf_counter()
    if setting("GPULOADER_KERNELS") != "never":
        load_all_kernels()  # even for a sample, since the whole job would use them
    startup_seconds = perf_counter() - began

    began = perf_counter()
    dataset = open_dataset(paths, columns, fill_null=fill_null, storage_options=storage_options)
    open_seconds = perf_counter() - began

    began = perf_counter()
    loader_class = importlib.import_module(LOADER_MODULES[framework]).Loader
    make_loader = partial(loader_class, **loader_options)
    make_loader(_dummy_rows(dataset.schema)).peek()  # starts the framework before the timed epoch
    startup_seconds += perf_counter() - began

    with _html_report(html) if html else nullcontext():
        measurements = _measure_epoch(partial(make_loader, dataset), open_seconds, quiet=as_json)
    report = {
        **loader_options,
        "framework": framework,
        **measurements,
        "startup_seconds": startup_seconds,
    }
    if with_advice:
        shares = column_shares(dataset)
        buffer_bytes = loader_options["buffer_bytes"]
        report["column_shares"] = shares
        report["advice"] = list(give_advice(dataset, shares, make_loader, buffer_bytes))
    if as_json:
        click.echo(json.dumps(report))
    else:
        _print_report(report)


def _dummy_rows(schema: Schema) -> dict[str, Any]:
    """Make two rows of zeros with this schema, in lists of uneven length."""
    columns = {}
    for name, field in schema.items():
        zeros = np.zeros((2, *field.shape), str if field.is_text else field.dtype)
        offsets = np.array([0, 0, 2])
        columns[name] = nest(zeros, [offsets] * field.depth)
    return columns


def _measure_epoch(
    make_loader: Callable[[], Any], open_seconds: float, quiet: bool
) -> dict[str, Any]:
    """Time one epoch, and return its part of the report.

    `open_seconds` is what opening the dataset took. Making the loader counts as opening too.
    """
    first_batch_seconds = None
    with progress_bar(is_wanted=not quiet, unit="batch") as progress:
        began = perf_counter()
        loader = make_loader()
        open_seconds += perf_counter() - began
        progress.total = len(loader)
        began = perf_counter()
        for _ in loader:
            if first_batch_seconds is None:
                first_batch_seconds = open_seconds + perf_counter() - began
            progress.update()
        loop_seconds = perf_counter() - began

    stats = loader.stats
    stage_seconds = {"open": open_seconds}
    for stage in STAGES:
        if spent := getattr(stats, stage):
            stage_seconds[stage] = spent
    stage_seconds["handover"] = loop_seconds - stats.wait  # the loop does nothing else
    all_stages = sum(stage_seconds.values())
    seconds = open_seconds + loop_seconds
    return {
        "device": loader.device,
        "rows": stats.rows,
        "batches": len(loader),
        "seconds": seconds,
        "rows_per_second": stats.rows / seconds,
        "megabytes_per_second": stats.bytes / 1e6 / seconds,
        "first_batch_seconds": first_batch_seconds,
        "peak_memory_bytes": peak_memory(),
        "fallbacks": stats.fallbacks,
        "stage_shares": {stage: spent / all_stages for stage, spent in stage_seconds.items()},
    }


def peak_memory() -> int | None:
    """Return this process's peak resident memory in bytes, or None if the system does not tell."""
    status = Path("/proc/self/status")
    # On Linux, `getrusage` would count the parent's peak from before the fork too.
    if status.exists():
        match = re.search(r"VmHWM:\s*(?P<kibibytes>[0-9]+)", status.read_text())
        if match:
            return int(match["kibibytes"]) * 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


@contextmanager
def _html_report(path: str) -> Iterator[None]:
    """Profile the body with pyinstrument, and write its report to `path`."""
    with needs_extra("profile", "pyinstrument"):
        from pyinstrument import Profiler

    # Opened first, so that a bad path costs no epoch, but emptied only when there is a report.
    with open(path, "a", encoding="utf-8") as file:
        with Profiler() as profiler:
            yield
        file.truncate(0)
        file.write(profiler.output_html())


def _print_report(report: dict[str, Any]) -> None:
    first_batch_seconds = report["first_batch_seconds"]
    first_batch = "none" if first_batch_seconds is None else f"{first_batch_seconds * 1e3:,.1f} ms"
    peak_bytes = report["peak_memory_bytes"]
    memory = "unknown" if peak_bytes is None else f"{peak_bytes / 1e6:,.0f} MB, whole process"
    blank_line = ("", "")
    lines = [
        ("device", report["device"]),
        ("epoch", "{rows:,} rows in {batches:,} batches, {seconds:.3f} s".format(**report)),
        ("rows/s", f"{report['rows_per_second']:,.0f}"),
        ("MB/s", f"{report['megabytes_per_second']:,.0f}"),
        ("first batch", first_batch),
        ("peak memory", memory),
        ("start-up", f"{report['startup_seconds']:.1f} s for imports and kernels, not counted"),
        blank_line,
        ("stage", "share of the work"),
        *_bar_chart(report["stage_shares"]),
    ]
    if shares := report.get("column_shares"):
        largest = dict(islice(shares.items(), _SHOWN_COLUMNS))
        lines += [blank_line, ("column", "share of decoding"), *_bar_chart(largest)]
    print_pairs(lines)
    for paragraph in [*_describe_fallbacks(report["fallbacks"]), *report.get("advice", ())]:
        click.echo("\n" + textwrap.fill(printable(paragraph), _TEXT_WIDTH))


def _describe_fallbacks(fallbacks: dict[str, str]) -> Iterator[str]:
    """Yield a sentence for each reason why columns were left to Arrow's decoder."""
    names_by_reason = defaultdict(list)
    for name, reason in fallbacks.items():
        names_by_reason[reason].append(repr(name))
    for reason, names in names_by_reason.items():
        shown = ", ".join(names[:_SHOWN_COLUMNS])
        if len(names) > _SHOWN_COLUMNS:
            shown += f" and {len(names) - _SHOWN_COLUMNS} more"
        yield f"Arrow's slower decoder reads {shown}: {reason}."


def _bar_chart(shares: dict[str, float]) -> list[tuple[str, str]]:
    lines = []
    for name, share in shares.items():
        bar = "#" * round(share * _BAR_WIDTH)
        lines.append((name, f"{share:4.0%} {bar}"))
    return lines
