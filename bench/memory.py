"""Peak memory of a shuffled epoch, at 1 and 10 times the data, with a fast and a slow consumer.

    python -m bench.memory [--buffer-mib 256] [--threads 2]

Each figure is from a fresh process: its peak resident memory over an epoch, less what it held
after imports and loading the kernels. Ten times the data is the same files listed ten times.
"""

from __future__ import annotations

import time
from pathlib import Path

import psutil

from bench.measure import Cells, fresh_process_pool, make_parser, print_table
from bench.workloads import WORKLOADS
from gpuloader import Loader
from gpuloader._cli.profile import peak_memory
from gpuloader._kernels import load_all_kernels

SLOW_BYTES_PER_SECOND = 200e6  # several times slower than the loader on every workload


def added_mib(name: str, files: list[Path], is_slow: bool, settings: dict[str, int]) -> int:
    """Return the MiB that a shuffled epoch adds to this process at its peak."""
    workload = WORKLOADS[name]
    # A tiny load comes first, so that late imports are not counted.
    Loader(workload.table(100), 10, shuffle=True, device="cpu").peek()
    load_all_kernels()
    before = psutil.Process().memory_info().rss
    for batch in Loader(files, workload.batch_size, shuffle=True, device="cpu", **settings):
        if is_slow:
            time.sleep(batch.nbytes / SLOW_BYTES_PER_SECOND)
    return (peak_memory() - before) >> 20


def main() -> None:
    parser = make_parser(__doc__, WORKLOADS)
    parser.add_argument("--buffer-mib", type=int, default=256)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    settings = {"buffer_bytes": options.buffer_mib << 20, "threads": options.threads}

    columns: Cells = {}
    with fresh_process_pool() as pool:
        for name in options.only:
            files = WORKLOADS[name].files(options.data)
            column = {}
            for consumer in ("fast", "slow"):
                is_slow = consumer == "slow"
                for copies in (1, 10):
                    mebibytes = pool.apply(added_mib, (name, files * copies, is_slow, settings))
                    column[f"{copies}x, {consumer} consumer"] = str(mebibytes)
            columns[f"`{name}`"] = column
    print_table(
        f"MiB added, buffer of {options.buffer_mib} MiB, {options.threads} threads", columns
    )


if __name__ == "__main__":
    main()
