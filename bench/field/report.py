"""The field's results as tables and as a chart."""

from __future__ import annotations

from pathlib import Path
from statistics import median
from typing import Any

from bench.field.contenders import CONTENDERS
from bench.measure import print_table

Results = dict[str, dict[str, Any]]


def summary(runs: dict[str, dict[str, list[dict[str, Any]]]]) -> dict[str, Results]:
    """By workload and contender. Speeds are in millions of rows a second."""
    return {
        workload: {name: _summary(own[name]) for name in CONTENDERS if name in own}
        for workload, own in runs.items()
    }


def _summary(runs: list[dict[str, Any]]) -> dict[str, Any]:
    merged = {key: [run[key] for run in runs if key in run] for run in runs for key in run}
    if "error" in merged:
        return {"error": merged["error"][0]}
    rows = merged["rows"][0]
    speeds = [rows / seconds / 1e6 for seconds in merged["seconds"]]
    figures = {
        "median": median(speeds),
        "slowest": min(speeds),
        "fastest": max(speeds),
        "cold": rows / median(filter(None, merged["cold_seconds"])) / 1e6,
        "first_batch_ms": median(merged["first_batch"]) * 1e3,
    }
    rounded = {key: float(f"{value:.3g}") for key, value in figures.items()}
    return {"rows": rows, **rounded, "peak_mib": merged.get("peak_mib", [None])[0]}


def _ratios(results: Results, key: str) -> dict[str, float | None]:
    speeds = {name: each[key] for name, each in results.items() if key in each}

    def over(ours: str, *theirs: str) -> float | None:
        best = max((speeds.get(name, 0) for name in theirs), default=0)
        return speeds[ours] / best if ours in speeds and best else None

    peers = {name: each.is_cached for name, each in CONTENDERS.items() if each.role == "peer"}
    streaming = [name for name in peers if not peers[name]]
    return {
        "÷ the fastest other": over("gpuloader", "hand loop", *streaming),
        "÷ the fastest library": over("gpuloader", *streaming),
        "÷ Merlin": over("gpuloader", "Merlin"),
        "÷ decode": over("gpuloader", "decode"),
        "cached ÷ the fastest cached library": over("gpuloader, cached", *filter(peers.get, peers)),
        "cached ÷ hand loop": over("gpuloader, cached", "hand loop"),
        "cached ÷ plain copy": over("gpuloader, cached", "plain copy"),
    }


def print_report(report: dict[str, Any]) -> None:
    workloads = {f"`{name}`": results for name, results in report["workloads"].items()}

    def table(title: str, cell: Any, limits: bool) -> None:
        names = [n for n, each in CONTENDERS.items() if limits or each.role != "limit"]
        columns = {
            workload: {n: "fails" if "error" in own[n] else cell(own[n]) for n in names if n in own}
            for workload, own in workloads.items()
        }
        print_table(title, columns)

    def speed(each: dict[str, Any]) -> str:
        return f"{each['median']:g} ±{(each['fastest'] - each['slowest']) / 2 / each['median']:.0%}"

    table("Millions of rows a second: the median, and half the range", speed, True)
    ratios = {}
    for workload, own in workloads.items():
        warm, cold = _ratios(own, "median"), _ratios(own, "cold")
        ratios[workload] = {k: f"**{v:.3g}** ({cold[k]:.3g})" if v else "" for k, v in warm.items()}
    print_table("Our speed over theirs: warm (cold)", ratios)
    table(
        "First batch in ms / MiB added",
        lambda e: f"{e['first_batch_ms']:g} / {e['peak_mib']}",
        False,
    )
    steps = {name: f"{median(runs):.0f}" for name, runs in report["training"].items()}
    print_table("A small click model", {"steps a second": steps})
    for workload, own in workloads.items():
        for name in (name for name in own if "error" in own[name]):
            print(f"{name} on {workload}: {own[name]['error']}")


def draw(report: dict[str, Any], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9})
    workloads = {n: own for n, own in report["workloads"].items() if n in ("clicks", "sessions")}
    figure, axes = plt.subplots(
        1, len(workloads), figsize=(9, 2.6), layout="constrained", squeeze=False
    )
    for axis, (workload, own) in zip(axes[0], workloads.items(), strict=True):
        roles = {n: CONTENDERS[n].role for n in own if not CONTENDERS[n].is_cached}
        speeds = {n: own[n].get("median", 0) for n, role in roles.items() if role != "limit"}
        names = sorted(speeds, key=speeds.get)
        colours = ["#1f77b4" if roles[name] == "ours" else "#b0b0b0" for name in names]
        bars = axis.barh(names, [speeds[name] for name in names], color=colours)
        axis.bar_label(
            bars, [f"{speeds[n]:g}" if speeds[n] else "cannot" for n in names], padding=3
        )
        axis.set(title=workload, xlabel="millions of rows a second, shuffled, from Parquet")
        axis.spines[["top", "right"]].set_visible(False)
        axis.margins(x=0.12)
    figure.savefig(path, metadata={"Date": None})
