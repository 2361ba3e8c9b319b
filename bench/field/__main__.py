"""Every peer, on every workload: shuffled, to torch tensors.

    python -m bench.field [--rounds 3] [--only clicks] [--contenders Merlin] [--json F] [--chart F]

The first run installs the peers. It needs the extras `torch` and `bench`.
"""

from __future__ import annotations

import json
import os
import random
import subprocess
import warnings
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from bench.baselines import hand_loop
from bench.field.checksum import checksum
from bench.field.contenders import CONTENDERS
from bench.field.environments import QUIET, python_of
from bench.field.report import draw, print_report, summary
from bench.measure import parser_for
from bench.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[2]
PUBLIC = ROOT.parent / "shared" / "data"
# Small files, as their makers wrote them: the folder, how often it is listed, and the batch size.
REAL = {"criteo": ("criteo-spark", 64, 8192), "rees46": ("rees46-sessions", 8, 1024)}
WITH_LISTS = {"list", "mixed", "sessions", "rees46"}


class Data(NamedTuple):
    files: tuple[Path, ...]
    batch_size: int


def data_of(name: str, part: float, root: Path) -> Data:
    if name in WORKLOADS:
        workload = replace(WORKLOADS[name], rows=int(WORKLOADS[name].rows * part))
        return Data(tuple(workload.files(root)), workload.batch_size)
    folder, times, batch_size = REAL[name]
    originals = sorted((PUBLIC / folder).rglob("*.parquet")) * times
    originals = originals[: max(int(len(originals) * part), 1)]
    links = [root / f"{name}-{len(originals)}" / f"{n}.parquet" for n in range(len(originals))]
    links[0].parent.mkdir(parents=True, exist_ok=True)
    for link, original in zip(links, originals, strict=True):
        if not link.exists():
            link.symlink_to(original)
    return Data(tuple(links), batch_size)


@cache
def expected(data: Data) -> list[int]:
    return checksum(hand_loop(list(data.files), 65_536, False))


def run(contender: str, tasks: list[tuple[str, str]], root: Path) -> list[dict[str, Any]]:
    """Each task is a kind and a workload."""
    settings, jobs, given = CONTENDERS[contender], [], []
    for task, name in tasks:
        part = settings.slow_on_lists if name in WITH_LISTS else settings.slow
        given.append(data := data_of(name, part, root))
        sample = data_of(name, 1 / 500, root).files
        jobs.append({"task": task, "sample": sample, **data._asdict()})
    done = subprocess.run(
        [python_of(settings.environment, root), "-m", "bench.field.worker", contender],
        input=json.dumps(jobs, default=str),
        env={**os.environ, **QUIET, "HF_HOME": str(root / "huggingface")},
        capture_output=True,
        text=True,
        cwd=ROOT,
    )
    results = [json.loads(s[7:]) for s in done.stdout.splitlines() if s.startswith("RESULT ")]
    if len(results) != len(jobs):
        raise RuntimeError(f"{contender} crashed:\n{done.stderr}")
    for result, data in zip(results, given, strict=True):
        result["rows"] = sum(pq.read_metadata(path).num_rows for path in data.files)
        if "checksum" in result and (found := result.pop("checksum")) != expected(data):
            result["error"] = f"wrong checksum, of {found[0]:,} rows"
    return results


def main() -> None:
    parser = parser_for(__doc__, [*WORKLOADS, *(REAL if PUBLIC.exists() else ())])
    parser.add_argument("--rounds", type=int, default=3, help="at least 2")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path)
    options, turns = parser.parse_args(), random.Random(0)
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    root, runs = options.data.absolute(), defaultdict(lambda: defaultdict(list))

    for first in ["check", *["time"] * (options.rounds - 1)]:
        for contender in turns.sample(options.contenders, len(options.contenders)):
            task = "time" if CONTENDERS[contender].role == "limit" else first
            names = [n for n in options.only if not any("error" in r for r in runs[n][contender])]
            results = run(contender, [(task, name) for name in names], root)
            for name, result in zip(names, results, strict=True):
                runs[name][contender].append(result)
                print(f"{contender}, {name}: {result}", flush=True)
    report = {"workloads": summary(runs), "training": defaultdict(list)}

    speeds = {n: each.get("median", 0) for n, each in report["workloads"].get("clicks", {}).items()}
    peers = [n for n in speeds if CONTENDERS[n].role == "peer" and not CONTENDERS[n].is_cached]
    if peers:
        cases = {name: (name, "train") for name in ("gpuloader", "gpuloader, cached", "hand loop")}
        best = max(peers, key=speeds.get)
        cases[best] = best, "train"
        cases["batches made in advance"] = "gpuloader", "ahead"
        for case in list(cases) * options.rounds:
            (result,) = run(cases[case][0], [(cases[case][1], "clicks")], root)
            report["training"][case].append(round(result["steps"], 1))
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    if options.chart:
        draw(report, options.chart)
    print_report(report)


if __name__ == "__main__":
    main()
