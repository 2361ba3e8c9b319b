"""Peak memory of a shuffled epoch, at 1 and 10 times the data, with a fast and a slow consumer.

    python -m bench.memory [--buffer-mib 256] [--threads 2]

Each figure is from a fresh process: its peak resident memory over an epoch, less what it held
after imports and loading the kernels. Ten times the data is the same files listed ten times.
"""

from __future__ import annotations

import multiprocessing
import time
from pathlib import Path

import psutil

from bench.measure import parser_for, print_table
from bench.workloads import WORKLOADS
from gpuloader import Loader
from gpuloader._cli.profile import peak_memory
from gpuloader._kernels import load_all_kernels

SLOW_BYTES_PER_SECOND = 200e6  # several times slower than the loader on every workload


def added_mib(name: str, files: list[Path], slow: bool, settings: dict[str, int]) -> int:
    workload = WORKLOADS[name]
    Loader(workload.table(100), 10, shuffle=True, device="cpu").peek()
    load_all_kernels()
    before = psutil.Process().memory_info().rss
    for batch in Loader(files, workload.batch_size, shuffle=True, device="cpu", **settings):
        if slow:
            time.sleep(batch.nbytes / SLOW_BYTES_PER_SECOND)
    return (peak_memory() - before) >> 20


def main() -> None:
    parser = parser_for(__doc__, WORKLOADS)
    parser.add_argument("--buffer-mib", type=int, default=256)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    settings = {"buffer_bytes": options.buffer_mib << 20, "threads": options.threads}

    columns: dict[str, dict[str, str]] = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in options.only:
            column = columns[f"`{name}`"] = {}
            files = WORKLOADS[name].files(options.data)
            for times, slow in [(1, False), (10, False), (1, True), (10, True)]:
                label = f"{times}x, {'slow' if slow else 'fast'} consumer"
                column[label] = str(pool.apply(added_mib, (name, files * times, slow, settings)))
    print_table(
        f"MiB added, buffer of {options.buffer_mib} MiB, {options.threads} threads", columns
    )


if __name__ == "__main__":
    main()
