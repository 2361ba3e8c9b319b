"""The first batch, growth with the data, waiting, and the GIL.

    python -m bench.pipeline [--rounds 3] [--only clicks]

Ten times the data is the same files listed ten times. The GIL's share needs py-spy.
"""

from __future__ import annotations

import math
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from functools import partial
from itertools import islice
from pathlib import Path

from bench.baselines import decode
from bench.measure import Contender, make_parser, print_table, warm_seconds
from bench.workloads import WORKLOADS, Workload
from gpuloader._kernels import load_all_kernels
from gpuloader.torch import Loader

SAMPLES_PER_SECOND = 200
SAMPLING_SECONDS = 3
SLOWDOWN = 2  # a training step takes this many times as long as loading its batch
MAX_CATCH_UP_SECONDS = 1e-3

# The program that py-spy samples. Its arguments are the files.
ENDLESS_EPOCHS = """
import collections, sys, time
from gpuloader.torch import Loader
loader = Loader(sys.argv[1:], {batch_size}, shuffle=True, device="cpu")
collections.deque(loader, maxlen=1)
print("ready", flush=True)
while True:
    collections.deque(loader, maxlen=1)
"""


def seconds_to_first(contender: Contender, rounds: int, count: int = 1) -> float:
    """Return the median time to the first `count` items. Closing the pass is not timed."""
    runs = []
    for _ in range(2 * rounds + 1):
        start = time.perf_counter()
        batches = iter(contender())
        deque(islice(batches, count), maxlen=1)
        runs.append(time.perf_counter() - start)
        batches.close()
    return statistics.median(runs)


def waiting_share(loader: Loader, step_seconds: float) -> float:
    """Return the share of an epoch, after its first batch, in which the loop waits for a batch.

    The steps sleep, as a loop does while a GPU works.
    """
    batches = iter(loader)
    next(batches)
    start = time.perf_counter()
    wait_before = loader.stats.wait
    step_end = start
    for _ in batches:
        # A sleep lasts longer than was asked, so the next one is shortened to catch up.
        step_start = max(step_end, time.perf_counter() - MAX_CATCH_UP_SECONDS)
        step_end = step_start + step_seconds
        time.sleep(max(step_end - time.perf_counter(), 0))
    return (loader.stats.wait - wait_before) / (time.perf_counter() - start)


def count_worker_samples(py_spy: str, pid: int, *flags: str) -> int:
    """Sample a process with py-spy, and count the samples that are of the loader's threads."""
    with tempfile.NamedTemporaryFile("r") as file:
        command = [py_spy, "record", "-f", "raw", "-p", str(pid), "-o", file.name]
        command += ["-d", str(SAMPLING_SECONDS), "-r", str(SAMPLES_PER_SECOND), *flags]
        subprocess.run(command, check=True, capture_output=True)
        # Each line is a stack, then a space, and then how often that stack was seen.
        worker_lines = [line for line in file if "_run (" in line]
    return sum(int(line.rpartition(" ")[2]) for line in worker_lines)


def gil_share(files: list[Path], batch_size: int) -> str:
    """Return the share of the background threads' working time in which they hold the GIL."""
    py_spy = shutil.which("py-spy", path=Path(sys.executable).parent)
    if not py_spy:
        return "no py-spy"
    code = ENDLESS_EPOCHS.format(batch_size=batch_size)
    with subprocess.Popen([sys.executable, "-c", code, *files], stdout=subprocess.PIPE) as child:
        child.stdout.readline()  # waits for the first epoch to end
        samples_with_gil = count_worker_samples(py_spy, child.pid, "--gil")
        all_samples = count_worker_samples(py_spy, child.pid)
        child.kill()
    return f"{samples_with_gil / all_samples:.0%}" if all_samples else "no samples"


def measure(workload: Workload, files: list[Path], rounds: int) -> dict[str, str]:
    """Return a workload's column of the table."""
    make_loader = partial(Loader, batch_size=workload.batch_size, device="cpu")
    tenfold_files = files * 10
    tenfold_loader = make_loader(tenfold_files, shuffle=True)
    first_window = next(make_loader(files, shuffle=True)._plan_next_epoch().plan.windows())
    row_groups_in_window = math.ceil(first_window.stop / workload.row_group_rows)
    column = {}
    for label, shuffle, row_groups in [
        ("shuffled ÷ decoding a window", True, row_groups_in_window),
        ("in order ÷ decoding a row group", False, 1),
    ]:
        ours = seconds_to_first(partial(make_loader, files, shuffle=shuffle), rounds)
        theirs = seconds_to_first(partial(decode, files), rounds, count=row_groups)
        column[f"first batch {label}"] = f"**{ours / theirs:.2f}** ({ours * 1e3:.0f} ms)"

    epochs = {
        "1x": partial(make_loader, files, shuffle=True),
        "10x": partial(make_loader, tenfold_files, shuffle=True),
    }
    seconds = warm_seconds(epochs, rounds=1)
    column["time for a row, at 10x ÷ at 1x"] = f"{seconds['10x'] / 10 / seconds['1x']:.2f}"
    step_seconds = SLOWDOWN * seconds["10x"] / len(tenfold_loader)
    column["waiting, after the first batch"] = f"{waiting_share(tenfold_loader, step_seconds):.2%}"
    column["workers' time with the GIL"] = gil_share(tenfold_files, workload.batch_size)
    return column


def main() -> None:
    parser = make_parser(__doc__, WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    load_all_kernels()
    columns = {}
    for name in options.only:
        workload = WORKLOADS[name]
        columns[f"`{name}`"] = measure(workload, workload.files(options.data), options.rounds)
    print_table("From Parquet to torch tensors", columns)


if __name__ == "__main__":
    main()
