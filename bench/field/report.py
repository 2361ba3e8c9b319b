"""The field's results as tables and as a chart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from bench.field.contenders import CONTENDERS
from bench.measure import print_table

Runs = dict[str, dict[str, list[dict[str, Any]]]]  # each round's result, by workload and contender
Summary = dict[str, Any]  # one contender's figures on one workload, or its error
Summaries = dict[str, Summary]  # by contender

_CHARTED_WORKLOADS = "clicks", "sessions"
_BLUE = "#1f77b4"
_GREY = "#b0b0b0"


def summarize(runs: Runs) -> dict[str, Summaries]:
    """Return a summary for each workload and contender. Speeds are millions of rows a second."""
    summaries = {}
    for workload, results in runs.items():
        names = [name for name in CONTENDERS if name in results]
        summaries[workload] = {name: _summarize_rounds(results[name]) for name in names}
    return summaries


def _summarize_rounds(results: list[dict[str, Any]]) -> Summary:
    """Reduce one contender's rounds on one workload to a summary, or to their first error."""
    values = defaultdict(list)
    for result in results:
        for key, value in result.items():
            values[key].append(value)
    if "error" in values:
        return {"error": values["error"][0]}

    rows = values["rows"][0]
    speeds = [rows / seconds / 1e6 for seconds in values["seconds"]]
    # The round that checks the rows has no cold time, and is the only one that measures memory.
    cold_seconds = [seconds for seconds in values["cold_seconds"] if seconds is not None]
    peak_mib = values["peak_mib"][0] if "peak_mib" in values else None
    figures = {
        "median": median(speeds),
        "slowest": min(speeds),
        "fastest": max(speeds),
        "cold": rows / median(cold_seconds) / 1e6,
        "first_batch_ms": median(values["first_batch"]) * 1e3,
    }
    rounded = {key: float(f"{value:.3g}") for key, value in figures.items()}
    return {"rows": rows, **rounded, "peak_mib": peak_mib}


def _speed_ratios(summaries: Summaries, key: str) -> dict[str, float | None]:
    """Return our speed over others', by the figure `key`. It is None where a side has no figure."""
    speeds = {name: summary[key] for name, summary in summaries.items() if key in summary}

    def ratio(ours: str, others: list[str]) -> float | None:
        fastest = max((speeds.get(name, 0) for name in others), default=0)
        if ours not in speeds or not fastest:
            return None
        return speeds[ours] / fastest

    peers = [name for name, contender in CONTENDERS.items() if contender.role == "peer"]
    streaming_peers = [name for name in peers if not CONTENDERS[name].is_cached]
    cached_peers = [name for name in peers if CONTENDERS[name].is_cached]
    return {
        "÷ the fastest other": ratio("gpuloader", ["hand loop", *streaming_peers]),
        "÷ the fastest library": ratio("gpuloader", streaming_peers),
        "÷ Merlin": ratio("gpuloader", ["Merlin"]),
        "÷ decode": ratio("gpuloader", ["decode"]),
        "cached ÷ the fastest cached library": ratio("gpuloader, cached", cached_peers),
        "cached ÷ hand loop": ratio("gpuloader, cached", ["hand loop"]),
        "cached ÷ plain copy": ratio("gpuloader, cached", ["plain copy"]),
    }


def _ratio_column(summaries: Summaries) -> dict[str, str]:
    """Return a workload's ratios as text: warm, and then cold in brackets."""
    warm = _speed_ratios(summaries, "median")
    cold = _speed_ratios(summaries, "cold")
    column = {}
    for label in warm:
        column[label] = f"**{warm[label]:.3g}** ({cold[label]:.3g})" if warm[label] else ""
    return column


def _format_speed(summary: Summary) -> str:
    half_range = (summary["fastest"] - summary["slowest"]) / 2
    return f"{summary['median']:g} ±{half_range / summary['median']:.0%}"


def _format_first_batch_and_memory(summary: Summary) -> str:
    return f"{summary['first_batch_ms']:g} / {summary['peak_mib']}"


def _print_contenders(
    title: str,
    workloads: dict[str, Summaries],
    names: list[str],
    format_cell: Callable[[Summary], str],
) -> None:
    """Print a table with a column for each workload, and a row for each of `names` that ran."""
    columns = {}
    for workload, summaries in workloads.items():
        column = {}
        for name in names:
            if name in summaries:
                summary = summaries[name]
                column[name] = "fails" if "error" in summary else format_cell(summary)
        columns[workload] = column
    print_table(title, columns)


def print_report(report: dict[str, Any]) -> None:
    """Print all the tables, and then each error."""
    workloads = {f"`{name}`": summaries for name, summaries in report["workloads"].items()}
    title = "Millions of rows a second: the median, and half the range"
    _print_contenders(title, workloads, list(CONTENDERS), _format_speed)

    ratios = {workload: _ratio_column(summaries) for workload, summaries in workloads.items()}
    print_table("Our speed over theirs: warm (cold)", ratios)

    loaders = [name for name, contender in CONTENDERS.items() if contender.role != "limit"]
    title = "First batch in ms / MiB added"
    _print_contenders(title, workloads, loaders, _format_first_batch_and_memory)

    steps = {name: f"{median(speeds):.0f}" for name, speeds in report["training"].items()}
    print_table("A small click model", {"steps a second": steps})

    for workload, summaries in workloads.items():
        for name, summary in summaries.items():
            if "error" in summary:
                print(f"{name} on {workload}: {summary['error']}")


def draw_chart(report: dict[str, Any], path: Path) -> None:
    """Save a bar chart of the speeds from Parquet, with a panel for each charted workload."""
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9})
    workloads = [name for name in report["workloads"] if name in _CHARTED_WORKLOADS]
    figure, panels = plt.subplots(
        1, len(workloads), figsize=(9, 2.6), layout="constrained", squeeze=False
    )
    for panel, workload in zip(panels[0], workloads, strict=True):
        _draw_panel(panel, workload, report["workloads"][workload])
    figure.savefig(path, metadata={"Date": None})


def _draw_panel(panel: Any, workload: str, summaries: Summaries) -> None:
    """Draw a bar for each contender that makes batches straight from the files."""
    speeds = {
        name: summary.get("median", 0)
        for name, summary in summaries.items()
        if CONTENDERS[name].role != "limit" and not CONTENDERS[name].is_cached
    }
    names = sorted(speeds, key=speeds.get)
    colours = [_BLUE if CONTENDERS[name].role == "ours" else _GREY for name in names]
    labels = [f"{speeds[name]:g}" if speeds[name] else "cannot" for name in names]
    bars = panel.barh(names, [speeds[name] for name in names], color=colours)
    panel.bar_label(bars, labels, padding=3)
    panel.set(title=workload, xlabel="millions of rows a second, shuffled, from Parquet")
    panel.spines[["top", "right"]].set_visible(False)
    panel.margins(x=0.12)
