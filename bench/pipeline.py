"""The first batch, growth with the data, waiting, and the GIL.

    python -m bench.pipeline [--rounds 3] [--only clicks]

Ten times the data is the same files listed ten times. The GIL's share needs py-spy.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from bench.baselines import decode
from bench.measure import parser_for, print_table, race
from bench.workloads import WORKLOADS, Workload
from gpuloader._kernels import load_all_kernels
from gpuloader.torch import Loader

SAMPLES_A_SECOND = 200
SLOWDOWN = 2  # a training step takes this many times as long as loading its batch


def first_seconds(make: Any, rounds: int, count: int = 1) -> float:
    """The median. The clock stops before the pass is closed."""
    runs = []
    for _ in range(2 * rounds + 1):
        began, batches = time.perf_counter(), iter(make())
        deque(islice(batches, count), maxlen=1)
        runs.append(time.perf_counter() - began)
        batches.close()
    return sorted(runs)[rounds]


def waiting_share(loader: Loader, step_seconds: float) -> float:
    """The steps sleep, as a loop does while a GPU works."""
    batches = iter(loader)
    next(batches)
    began, before = time.perf_counter(), loader.stats.wait
    due = began
    for _ in batches:
        due = max(due, time.perf_counter() - 1e-3) + step_seconds  # a sleep lasts too long
        time.sleep(max(due - time.perf_counter(), 0))
    return (loader.stats.wait - before) / (time.perf_counter() - began)


def gil_share(files: list[Path], batch_size: int) -> str:
    """Of the background threads' working time, the part in which they hold it."""
    if not (spy := shutil.which("py-spy", path=Path(sys.executable).parent)):
        return "no py-spy"
    code = f"""if True:
        import collections, sys, time
        from gpuloader.torch import Loader
        loader = Loader(sys.argv[1:], {batch_size}, shuffle=True, device="cpu")
        collections.deque(loader, maxlen=1)
        print("ready", flush=True)
        while True:
            collections.deque(loader, maxlen=1)
    """
    with subprocess.Popen([sys.executable, "-c", code, *files], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        samples = []
        for flags in (["--gil"], []):
            with tempfile.NamedTemporaryFile("r") as file:
                settings = f"record -f raw -d 3 -r {SAMPLES_A_SECOND} -p {child.pid} -o {file.name}"
                subprocess.run([spy, *settings.split(), *flags], check=True, capture_output=True)
                stacks = (line.rsplit(" ", 1) for line in file if "_run (" in line)
                samples.append(sum(int(count) for _, count in stacks))
        child.kill()
    return f"{samples[0] / samples[1]:.0%}"


def measure(workload: Workload, files: list[Path], rounds: int) -> dict[str, str]:
    load = partial(Loader, batch_size=workload.batch_size, device="cpu")
    loader, many = load(files * 10, shuffle=True), files * 10
    window = next(load(files, shuffle=True)._plan_next_epoch().plan.windows())
    column = {}
    for name, shuffle, groups in [
        ("shuffled ÷ decoding a window", True, -(-window.stop // workload.row_group_rows)),
        ("in order ÷ decoding a row group", False, 1),
    ]:
        ours = first_seconds(partial(load, files, shuffle=shuffle), rounds)
        theirs = first_seconds(partial(decode, files), rounds, groups)
        column[f"first batch {name}"] = f"**{ours / theirs:.2f}** ({ours * 1e3:.0f} ms)"

    epochs = {f"{n}": partial(load, files * n, shuffle=True) for n in (1, 10)}
    seconds = {name: each.warm for name, each in race(epochs, 1).items()}
    column["time for a row, at 10x ÷ at 1x"] = f"{seconds['10'] / 10 / seconds['1']:.2f}"
    share = waiting_share(loader, SLOWDOWN * seconds["10"] / len(loader))
    column["waiting, after the first batch"] = f"{share:.2%}"
    return column | {"workers' time with the GIL": gil_share(many, workload.batch_size)}


def main() -> None:
    parser = parser_for(__doc__, WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    load_all_kernels()
    workloads = {f"`{name}`": WORKLOADS[name] for name in options.only}
    columns = {n: measure(w, w.files(options.data), options.rounds) for n, w in workloads.items()}
    print_table("From Parquet to torch tensors", columns)


if __name__ == "__main__":
    main()
