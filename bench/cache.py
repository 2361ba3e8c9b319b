"""Loading from a cache on disk, beside the hand loop, Arrow's `take` and a plain copy.

    python -m bench.cache [--rounds 5] [--only clicks]

"First epoch" opens the cache anew, and so checks every checksum; the other rows use an open one.
"""

from __future__ import annotations

import multiprocessing
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from bench.baselines import hand_loop, plain_copy
from bench.measure import Cells, ignore_read_only_warning, make_parser, print_table, warm_seconds
from bench.workloads import WORKLOADS, Workload
from gpuloader import Dataset
from gpuloader._kernels import load_all_kernels
from gpuloader.torch import Loader

# The pairs of contenders whose speeds are compared: ours, then the baseline.
RATIOS = [
    ("shuffled", "hand loop"),
    ("first epoch, shuffled", "hand loop"),
    ("shuffled", "plain copy"),
    ("in order", "plain copy"),
    ("global", "`take`"),
]
SHARING_PROCESSES = 4


def permute_with_take(table: pa.Table) -> Iterator[pa.Table]:
    yield table.take(np.random.default_rng(0).permutation(table.num_rows))


def build_cache(files: list[Path], parent: Path) -> list[Dataset]:
    """Build a cache in a new folder, so that no run finds the cache of an earlier one."""
    return [Dataset(files).cache(tempfile.mkdtemp(dir=parent))]


def measure(workload: Workload, files: list[Path], folder: Path, rounds: int) -> dict[str, str]:
    """Return a workload's column: speeds, their ratios, and the cache's cost in time and space."""
    cache_folder = folder / "kept"
    cached = Dataset(files).cache(cache_folder)
    table = pq.read_table(files).combine_chunks()
    array_bytes = cached[:].nbytes
    make_loader = partial(Loader, batch_size=workload.batch_size, device="cpu")
    contenders = {
        "plain copy": plain_copy(array_bytes),
        "hand loop": partial(hand_loop, files, workload.batch_size, shuffle=True),
        "`take`": partial(permute_with_take, table),
        "in order": partial(make_loader, cached),
        "shuffled": partial(make_loader, cached, shuffle=True),
        "first epoch, shuffled": partial(make_loader, cache_folder, shuffle=True),
        "global": partial(make_loader, cached, shuffle="global"),
    }
    seconds = warm_seconds(contenders, rounds)
    column = {name: f"{workload.rows / seconds[name] / 1e6:.1f}" for name in contenders}
    for ours, theirs in RATIOS:
        column[f"{ours} ÷ {theirs}"] = f"**{seconds[theirs] / seconds[ours]:.2f}**"

    scratch = folder / "built"
    scratch.mkdir()
    contenders = {
        "build": partial(build_cache, files, scratch),
        "epoch": partial(make_loader, files, shuffle=True),
    }
    seconds = warm_seconds(contenders, rounds=2)
    shutil.rmtree(scratch)
    column["time to build ÷ an uncached epoch"] = f"**{seconds['build'] / seconds['epoch']:.2f}**"

    disk_bytes = sum(path.stat().st_size for path in cache_folder.glob("*/*"))
    column["size ÷ the arrays'"] = f"{disk_bytes / array_bytes:.4f}"
    return column


def measure_opening(files: list[Path], folder: Path) -> Cells:
    """Cache the files once and ten times over, in `folder/1` and `folder/10`, and time opening."""
    columns = {}
    for copies in (1, 10):
        path = folder / str(copies)
        rows = len(Dataset(files * copies).cache(path))
        seconds = warm_seconds({"open": lambda path=path: [Dataset(path)]}, rounds=9)
        columns[f"{rows:,} rows"] = {"ms to open": f"{seconds['open'] * 1e3:.2f}"}
    return columns


def charged_share(path: Path, barrier: Any) -> float:
    """Load a cache, and return the share of its resident pages that this process is charged for."""
    loader = Loader(path, 8192, device="cpu", world_size=1)
    deque(loader, maxlen=0)
    # Every process must have the files mapped while any of them looks at its memory.
    barrier.wait()
    mappings = [
        mapping for mapping in psutil.Process().memory_maps() if mapping.path.endswith(".arrow")
    ]
    barrier.wait()
    del loader
    return sum(mapping.pss for mapping in mappings) / sum(mapping.rss for mapping in mappings)


def mean_charged_share(path: Path) -> float:
    """Return the mean `charged_share` of several processes that load one cache together."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(SHARING_PROCESSES) as pool:
        barrier = manager.Barrier(SHARING_PROCESSES)
        shares = pool.starmap(charged_share, [(path, barrier)] * SHARING_PROCESSES, chunksize=1)
    return np.mean(shares)


def main() -> None:
    parser = make_parser(__doc__, WORKLOADS)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    load_all_kernels()
    ignore_read_only_warning()
    columns = {}
    for name in options.only:
        files = WORKLOADS[name].files(options.data)
        with tempfile.TemporaryDirectory(dir=options.data) as folder:
            columns[f"`{name}`"] = measure(WORKLOADS[name], files, Path(folder), options.rounds)
    print_table("Millions of rows a second, to torch tensors", columns)

    with tempfile.TemporaryDirectory(dir=options.data) as folder:
        files = WORKLOADS["scalar"].files(options.data)
        print_table("Opening", measure_opening(files, Path(folder)))
        share = mean_charged_share(Path(folder, "1"))
        print(
            f"\nOf the pages that {SHARING_PROCESSES} processes read, each is charged {share:.0%}."
        )


if __name__ == "__main__":
    main()
