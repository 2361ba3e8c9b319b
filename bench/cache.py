"""Loading from a cache on disk, beside the hand loop, Arrow's `take` and a plain copy.

    python -m bench.cache [--rounds 5] [--only clicks]

"First epoch" opens the cache anew, and so checks every checksum; the other rows use an open one.
"""

from __future__ import annotations

import multiprocessing
import shutil
import tempfile
import warnings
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
from bench.measure import parser_for, print_table, race
from bench.workloads import WORKLOADS, Workload
from gpuloader import Dataset
from gpuloader._kernels import load_all_kernels
from gpuloader.torch import Loader

RATIOS = [
    ("shuffled", "hand loop"),
    ("first epoch, shuffled", "hand loop"),
    ("shuffled", "plain copy"),
    ("in order", "plain copy"),
    ("global", "`take`"),
]


def take(table: pa.Table) -> Iterator[pa.Table]:
    yield table.take(np.random.default_rng(0).permutation(table.num_rows))


def build(files: list[Path], folder: Path) -> list[Dataset]:
    return [Dataset(files).cache(tempfile.mkdtemp(dir=folder))]


def measure(workload: Workload, files: list[Path], folder: Path, rounds: int) -> dict[str, str]:
    cached = Dataset(files).cache(folder / "kept")
    table = pq.read_table(files).combine_chunks()
    raw_bytes = cached[:].nbytes
    load = partial(Loader, batch_size=workload.batch_size, device="cpu")
    contenders = {
        "plain copy": plain_copy(raw_bytes),
        "hand loop": partial(hand_loop, files, workload.batch_size, True),
        "`take`": partial(take, table),
        "in order": partial(load, cached),
        "shuffled": partial(load, cached, shuffle=True),
        "first epoch, shuffled": partial(load, folder / "kept", shuffle=True),
        "global": partial(load, cached, shuffle="global"),
    }
    seconds = {name: each.warm for name, each in race(contenders, rounds).items()}
    column = {name: f"{workload.rows / each / 1e6:.1f}" for name, each in seconds.items()}
    for ours, theirs in RATIOS:
        column[f"{ours} ÷ {theirs}"] = f"**{seconds[theirs] / seconds[ours]:.2f}**"

    (folder / "built").mkdir()
    contenders = {"build": partial(build, files, folder / "built")}
    times = race(contenders | {"epoch": partial(load, files, shuffle=True)}, 2)
    shutil.rmtree(folder / "built")
    column["time to build ÷ an uncached epoch"] = (
        f"**{times['build'].warm / times['epoch'].warm:.2f}**"
    )
    size = sum(path.stat().st_size for path in (folder / "kept").glob("*/*"))
    return column | {"size ÷ the arrays'": f"{size / raw_bytes:.4f}"}


def opening(files: list[Path], folder: Path) -> dict[str, dict[str, str]]:
    columns = {}
    for times in (1, 10):
        rows = len(Dataset(files * times).cache(path := folder / str(times)))
        (seconds,) = race({"open": lambda path=path: [Dataset(path)]}, 9).values()
        columns[f"{rows:,} rows"] = {"ms to open": f"{seconds.warm * 1e3:.2f}"}
    return columns


def mapped_share(path: Path, barrier: Any) -> float:
    """Of the cache's pages that this process has used, the part that it is charged for."""
    deque(loader := Loader(path, 8192, device="cpu", world_size=1), maxlen=0)
    barrier.wait()
    maps = [each for each in psutil.Process().memory_maps() if each.path.endswith(".arrow")]
    barrier.wait()
    del loader
    return sum(each.pss for each in maps) / sum(each.rss for each in maps)


def main() -> None:
    parser = parser_for(__doc__, WORKLOADS)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    load_all_kernels()
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    columns = {}
    for name in options.only:
        files = WORKLOADS[name].files(options.data)
        with tempfile.TemporaryDirectory(dir=options.data) as folder:
            columns[f"`{name}`"] = measure(WORKLOADS[name], files, Path(folder), options.rounds)
    print_table("Millions of rows a second, to torch tensors", columns)

    with tempfile.TemporaryDirectory(dir=options.data) as folder:
        print_table("Opening", opening(WORKLOADS["scalar"].files(options.data), Path(folder)))
        context = multiprocessing.get_context("spawn")
        with context.Manager() as manager, context.Pool(4) as pool:
            shares = pool.starmap(mapped_share, [(Path(folder, "1"), manager.Barrier(4))] * 4, 1)
        print(f"\nOf the pages that 4 processes read, each is charged {np.mean(shares):.0%}.")


if __name__ == "__main__":
    main()
