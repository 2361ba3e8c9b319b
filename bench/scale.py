"""Time and memory at the extremes: a huge row group, a huge list column, many columns, many files.

    python -m bench.scale [--only row-group list-items columns files]

Each figure is one epoch in a fresh process, with a buffer of 256 MiB and 2 threads, checked against
the sum that the data was written with. Each case has a small size too, to show how costs grow.
"""

from __future__ import annotations

import multiprocessing
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from bench.measure import parser_for, print_table
from gpuloader import Dataset, Loader, Ragged
from gpuloader._cli.profile import peak_memory
from gpuloader._kernels import load_all_kernels


def one_row_group(folder: Path, megabytes: int) -> int:
    rng, rows = np.random.default_rng(0), (megabytes << 20) // 64
    columns = {f"c{index}": rng.integers(0, 1 << 32, rows) for index in range(8)}
    with pq.ParquetWriter(folder / "0.parquet", pa.table(columns).schema) as writer:
        writer.write_table(pa.table(columns), row_group_size=rows)
    return int(columns["c0"].sum())


def long_lists(folder: Path, millions: int) -> int:
    """One row group, and so one column chunk, holds all the items."""
    values = np.random.default_rng(0).integers(0, 4, 1_000_000, np.int8)
    million = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, 1000), values)
    table = pa.table({"c0": pa.chunked_array([million] * millions)})
    pq.write_table(table, folder / "0.parquet", row_group_size=len(table))
    return int(values.sum()) * millions


def many_columns(folder: Path, columns: int) -> int:
    grid = np.random.default_rng(0).integers(0, 1000, (columns, 1000)).astype(np.float32)
    table = pa.table({f"c{index}": column for index, column in enumerate(grid)})
    for number in range(10):
        pq.write_table(table, folder / f"{number}.parquet", use_dictionary=False)
    return int(grid[0].sum()) * 10


def many_files(folder: Path, files: int) -> int:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({f"c{index}": np.arange(100) for index in range(10)}), sink)
    content = sink.getvalue().to_pybytes()
    for number in range(files):
        (folder / f"day={number // 100}").mkdir(exist_ok=True)
        (folder / f"day={number // 100}" / f"{number}.parquet").write_bytes(content)
    return sum(range(100)) * files


class Case(NamedTuple):
    write: Callable[[Path, int], int]  # gives the sum of the column `c0`
    label: str
    sizes: tuple[int, int]
    batch_size: int


CASES = {
    "row-group": Case(one_row_group, "one row group of {:,} MiB", (512, 2048), 8192),
    "list-items": Case(long_lists, "{:,} million list items", (550, 2200), 1024),
    "columns": Case(many_columns, "{:,} columns, 10,000 rows", (5000, 20_000), 128),
    "files": Case(many_files, "{:,} files", (2500, 10_000), 1024),
}


def epoch(
    folder: Path, warm_up: Path, batch_size: int, shuffle: bool
) -> tuple[float, float, int, int]:
    warnings.filterwarnings("ignore", "the shuffle's mix is weak")
    Loader(warm_up, 1, shuffle=True, device="cpu").peek()
    load_all_kernels()
    before, total, began = psutil.Process().memory_info().rss, 0, time.perf_counter()
    dataset = Dataset(folder)
    opened = time.perf_counter()
    settings = {"shuffle": shuffle, "buffer_bytes": 256 << 20, "threads": 2, "device": "cpu"}
    for batch in Loader(dataset, batch_size, **settings):
        column = batch["c0"]
        total += int((column.values if isinstance(column, Ragged) else column).sum())
    return opened - began, time.perf_counter() - opened, (peak_memory() - before) >> 20, total


def written(case: Case, size: int, root: Path) -> tuple[Path, int]:
    folder = root / f"{case.write.__name__}-{size}"
    if not (folder / "_sum").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "_sum").write_text(str(case.write(folder, size)))
    return folder, int((folder / "_sum").read_text())


def main() -> None:
    parser = parser_for(__doc__, CASES)
    options = parser.parse_args()
    options.data.mkdir(parents=True, exist_ok=True)
    warm_up = options.data / "warm-up.parquet"
    pq.write_table(pa.table({"a": [1], "b": [2], "c": [[3]], "d": np.float32([4])}), warm_up)

    table: dict[str, dict[str, str]] = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case, size in ((CASES[name], n) for name in options.only for n in CASES[name].sizes):
            folder, expected = pool.apply(written, (case, size, options.data))
            for shuffle, order in ((False, "in order"), (True, "shuffled")):
                arguments = folder, warm_up, case.batch_size, shuffle
                opening, seconds, mebibytes, total = pool.apply(epoch, arguments)
                if total != expected:
                    raise SystemExit(f"{folder}, {order}: the sum is {total}, not {expected}")
                figures = {"open, s": f"{opening:.2f}", f"{order}, s": f"{seconds:.1f}"}
                for heading, figure in (figures | {f"{order}, MiB": str(mebibytes)}).items():
                    table.setdefault(heading, {})[case.label.format(size)] = figure
    print_table("Seconds, and MiB added at the peak", table)


if __name__ == "__main__":
    main()
