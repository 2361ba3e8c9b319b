"""Every peer, on every workload: shuffled, to torch tensors.

    python -m bench.field [--rounds 3] [--only clicks] [--contenders Merlin] [--json F] [--chart F]

The first run installs the peers. It needs the extras `torch` and `bench`.
"""

from __future__ import annotations

import json
import os
import random
import subprocess
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from bench.baselines import hand_loop
from bench.field.checksum import checksum
from bench.field.contenders import CONTENDERS
from bench.field.environments import QUIET_VARIABLES, python_of
from bench.field.report import Runs, Summaries, draw_chart, print_report, summarize
from bench.field.worker import RESULT_PREFIX
from bench.measure import ignore_read_only_warning, make_parser
from bench.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[2]
PUBLIC_DATA = ROOT.parent / "shared" / "data"
WORKLOADS_WITH_LISTS = {"list", "mixed", "sessions", "rees46"}
WARM_UP_FRACTION = 1 / 500


class PublicWorkload(NamedTuple):
    """A folder of small public files, as their makers wrote them, that is listed many times."""

    folder: str
    copies: int
    batch_size: int


PUBLIC_WORKLOADS = {
    "criteo": PublicWorkload("criteo-spark", copies=64, batch_size=8192),
    "rees46": PublicWorkload("rees46-sessions", copies=8, batch_size=1024),
}


class Data(NamedTuple):
    """What a contender is given to load."""

    files: tuple[Path, ...]
    batch_size: int


def prepare_data(name: str, fraction: float, root: Path) -> Data:
    """Return a fraction of a workload. Its files are written, or linked, on first use."""
    if name in WORKLOADS:
        workload = replace(WORKLOADS[name], rows=int(WORKLOADS[name].rows * fraction))
        return Data(tuple(workload.files(root)), workload.batch_size)

    public = PUBLIC_WORKLOADS[name]
    originals = sorted((PUBLIC_DATA / public.folder).rglob("*.parquet")) * public.copies
    num_files = max(int(len(originals) * fraction), 1)
    folder = root / f"{name}-{num_files}"
    folder.mkdir(parents=True, exist_ok=True)
    links = [folder / f"{i}.parquet" for i in range(num_files)]
    for link, original in zip(links, originals[:num_files], strict=True):
        if not link.exists():
            link.symlink_to(original)
    return Data(tuple(links), public.batch_size)


@cache
def expected_checksum(data: Data) -> list[int]:
    return checksum(hand_loop(list(data.files), batch_size=65_536, shuffle=False))


def run_worker(contender: str, jobs: list[dict[str, Any]], root: Path) -> list[dict[str, Any]]:
    """Run jobs in a contender's environment, and return the result of each."""
    python = python_of(CONTENDERS[contender].environment, root)
    process = subprocess.run(
        [python, "-m", "bench.field.worker", contender],
        input=json.dumps(jobs, default=str),
        env={**os.environ, **QUIET_VARIABLES, "HF_HOME": str(root / "huggingface")},
        capture_output=True,
        text=True,
        cwd=ROOT,
    )
    results = [
        json.loads(line.removeprefix(RESULT_PREFIX))
        for line in process.stdout.splitlines()
        if line.startswith(RESULT_PREFIX)
    ]
    if len(results) != len(jobs):
        raise RuntimeError(f"{contender} crashed:\n{process.stderr}")
    return results


def run_task(contender: str, task: str, workloads: list[str], root: Path) -> list[dict[str, Any]]:
    """Run one of the worker's tasks on each workload. A wrong checksum becomes an error."""
    settings = CONTENDERS[contender]
    inputs = []
    jobs = []
    for name in workloads:
        fraction = settings.list_fraction if name in WORKLOADS_WITH_LISTS else settings.fraction
        data = prepare_data(name, fraction, root)
        sample = prepare_data(name, WARM_UP_FRACTION, root)
        inputs.append(data)
        jobs.append({"task": task, "sample": sample.files, **data._asdict()})

    results = run_worker(contender, jobs, root)
    for result, data in zip(results, inputs, strict=True):
        result["rows"] = sum(pq.read_metadata(path).num_rows for path in data.files)
        found = result.pop("checksum", None)
        if found is not None and found != expected_checksum(data):
            rows_found, _ = found
            result["error"] = f"wrong checksum, of {rows_found:,} rows"
    return results


def measure_loading(contenders: list[str], workloads: list[str], rounds: int, root: Path) -> Runs:
    """Time the contenders in a new order in each round. The first round also checks their rows."""
    runs: Runs = defaultdict(lambda: defaultdict(list))
    rng = random.Random(0)
    round_tasks = ["check"] + ["time"] * (rounds - 1)
    for round_task in round_tasks:
        for contender in rng.sample(contenders, len(contenders)):
            # A limit makes no batches, so it has nothing to check.
            task = "time" if CONTENDERS[contender].role == "limit" else round_task
            remaining = [name for name in workloads if not has_failed(runs[name][contender])]
            results = run_task(contender, task, remaining, root)
            for name, result in zip(remaining, results, strict=True):
                runs[name][contender].append(result)
                print(f"{contender}, {name}: {result}", flush=True)
    return runs


def has_failed(results: list[dict[str, Any]]) -> bool:
    return any("error" in result for result in results)


def measure_training(clicks: Summaries, rounds: int, root: Path) -> dict[str, list[float]]:
    """Return a small model's steps a second in each round, by where its batches come from.

    Of the peers, only the one that streamed `clicks` fastest takes part. With none, nothing is run.
    """
    peers = [name for name in clicks if CONTENDERS[name].role == "peer"]
    streaming_peers = [name for name in peers if not CONTENDERS[name].is_cached]
    if not streaming_peers:
        return {}
    fastest_peer = max(streaming_peers, key=lambda name: clicks[name].get("median", 0))

    # Each row's label, with its contender and the worker's task.
    contenders = ["gpuloader", "gpuloader, cached", "hand loop", fastest_peer]
    cases = {name: (name, "train") for name in contenders}
    cases["batches made in advance"] = ("gpuloader", "train on ready batches")
    speeds = defaultdict(list)
    for _ in range(rounds):
        for label, (contender, task) in cases.items():
            (result,) = run_task(contender, task, ["clicks"], root)
            speeds[label].append(round(result["steps"], 1))
    return speeds


def main() -> None:
    workloads = list(WORKLOADS)
    if PUBLIC_DATA.exists():
        workloads.extend(PUBLIC_WORKLOADS)
    parser = make_parser(__doc__, workloads)
    parser.add_argument("--rounds", type=int, default=3, help="at least 2")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("at least 2 rounds are needed, since the first has no cold time")
    ignore_read_only_warning()
    root = options.data.absolute()

    runs = measure_loading(options.contenders, options.only, options.rounds, root)
    summaries = summarize(runs)
    training = measure_training(summaries.get("clicks", {}), options.rounds, root)
    report = {"workloads": summaries, "training": training}
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    if options.chart:
        draw_chart(report, options.chart)
    print_report(report)


if __name__ == "__main__":
    main()
