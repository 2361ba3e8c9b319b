"""What views cost on a source of very many rows.

    python -m bench.views [--rows 10000000000]

The source makes its rows as they are asked for, in partitions of a million. Each figure is from a
fresh process, and covers making the view and taking a shuffled first batch on rank 1 of 8.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Sequence

import numpy as np
import psutil
import pyarrow as pa

from bench.measure import fresh_process_pool, print_table
from gpuloader import Dataset, Loader, Source, mix
from gpuloader._cli.profile import peak_memory
from gpuloader._kernels import load_all_kernels

PARTITION_ROWS = 1_000_000
VIEWS: dict[str, Callable[[Dataset], Dataset]] = {
    "no view": lambda data: data,
    "slice": lambda data: data.subset(slice(1000, None, 2)),
    "split": lambda data: data.split([0.9, 0.1])[0],
    "resample": lambda data: data.resample(len(data) // 2, each_epoch=True),
    "mix": lambda data: mix([data, data], [3, 1], num_rows=len(data)),
}


class Numbers(Source):
    """A source whose one column holds each row's number."""

    schema = pa.schema({"id": pa.int64()})

    def __init__(self, rows: int) -> None:
        self.partition_rows = (PARTITION_ROWS,) * (rows // PARTITION_ROWS)

    def read(self, partition: int, columns: Sequence[str]) -> pa.Table:
        return pa.table({"id": np.arange(PARTITION_ROWS) + partition * PARTITION_ROWS})


def measure(view: str, rows: int) -> dict[str, str]:
    """Return the time and memory to make a view, and the time to its first batch."""
    load_all_kernels()
    memory_before = psutil.Process().memory_info().rss
    start = time.perf_counter()
    dataset = VIEWS[view](Dataset(Numbers(rows)))
    made_at = time.perf_counter()
    added_mib = (peak_memory() - memory_before) >> 20
    Loader(dataset, 8192, shuffle=True, rank=1, world_size=8, device="cpu").peek()
    end = time.perf_counter()
    return {
        "making it, s": f"{made_at - start:.2f}",
        "making it, MiB": str(added_mib),
        "first batch, s": f"{end - made_at:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10**10)
    rows = parser.parse_args().rows
    with fresh_process_pool() as pool:
        columns = {view: pool.apply(measure, (view, rows)) for view in VIEWS}
    print_table(f"{rows:,} rows", columns)


if __name__ == "__main__":
    main()
