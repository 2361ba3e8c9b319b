"""Time and memory at the extremes: a huge row group, a huge list column, many columns, many files.

    python -m bench.scale [--only row-group list-items columns files]

Each figure is one epoch in a fresh process, with a buffer of 256 MiB and 2 threads, checked against
the sum that the data was written with. Each case has a small size too, to show how costs grow.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from multiprocessing.pool import Pool
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from bench.measure import Cells, add_row, fresh_process_pool, make_parser, print_table
from gpuloader import Dataset, Loader, Ragged
from gpuloader._cli.profile import peak_memory
from gpuloader._kernels import load_all_kernels


def write_one_row_group(folder: Path, mebibytes: int) -> int:
    """Write one row group of that size, with 8 columns of random int64."""
    rng = np.random.default_rng(0)
    row_bytes = 8 * 8
    rows = (mebibytes << 20) // row_bytes
    columns = {f"c{i}": rng.integers(0, 1 << 32, rows) for i in range(8)}
    table = pa.table(columns)
    with pq.ParquetWriter(folder / "0.parquet", table.schema) as writer:
        writer.write_table(table, row_group_size=rows)
    return int(columns["c0"].sum())


def write_long_lists(folder: Path, millions: int) -> int:
    """Write that many million items, in lists of 1,000. One column chunk holds them all."""
    values = np.random.default_rng(0).integers(0, 4, 1_000_000, np.int8)
    million_items = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, 1000), values)
    table = pa.table({"c0": pa.chunked_array([million_items] * millions)})
    pq.write_table(table, folder / "0.parquet", row_group_size=len(table))
    return int(values.sum()) * millions


def write_many_columns(folder: Path, num_columns: int) -> int:
    """Write ten copies of a file with 1,000 rows and that many columns."""
    num_files = 10
    columns = np.random.default_rng(0).integers(0, 1000, (num_columns, 1000)).astype(np.float32)
    table = pa.table({f"c{i}": column for i, column in enumerate(columns)})
    for number in range(num_files):
        pq.write_table(table, folder / f"{number}.parquet", use_dictionary=False)
    return int(columns[0].sum()) * num_files


def write_many_files(folder: Path, num_files: int) -> int:
    """Write that many copies of a file with 100 rows, 100 to a Hive folder."""
    values = np.arange(100)
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({f"c{i}": values for i in range(10)}), sink)
    content = sink.getvalue().to_pybytes()
    for number in range(num_files):
        day_folder = folder / f"day={number // 100}"
        day_folder.mkdir(exist_ok=True)
        (day_folder / f"{number}.parquet").write_bytes(content)
    return int(values.sum()) * num_files


class Case(NamedTuple):
    """One extreme shape of data, at a small and a large size."""

    write: Callable[[Path, int], int]  # takes a folder and a size, and returns the sum of `c0`
    label: str
    sizes: tuple[int, int]
    batch_size: int


CASES = {
    "row-group": Case(write_one_row_group, "one row group of {:,} MiB", (512, 2048), 8192),
    "list-items": Case(write_long_lists, "{:,} million list items", (550, 2200), 1024),
    "columns": Case(write_many_columns, "{:,} columns, 10,000 rows", (5000, 20_000), 128),
    "files": Case(write_many_files, "{:,} files", (2500, 10_000), 1024),
}


class EpochResult(NamedTuple):
    """What an epoch cost, and the sum of the column `c0` that it loaded."""

    open_seconds: float
    load_seconds: float
    added_mib: int
    total: int


def run_epoch(folder: Path, warm_up_file: Path, batch_size: int, shuffle: bool) -> EpochResult:
    """Open a folder and load one epoch. Imports and kernels are loaded beforehand."""
    warnings.filterwarnings("ignore", "the shuffle's mix is weak")
    Loader(warm_up_file, 1, shuffle=True, device="cpu").peek()
    load_all_kernels()
    settings = {"shuffle": shuffle, "buffer_bytes": 256 << 20, "threads": 2, "device": "cpu"}
    total = 0
    memory_before = psutil.Process().memory_info().rss
    start = time.perf_counter()
    dataset = Dataset(folder)
    opened_at = time.perf_counter()
    for batch in Loader(dataset, batch_size, **settings):
        column = batch["c0"]
        values = column.values if isinstance(column, Ragged) else column
        total += int(values.sum())
    end = time.perf_counter()
    added_mib = (peak_memory() - memory_before) >> 20
    return EpochResult(opened_at - start, end - opened_at, added_mib, total)


def prepare_data(case: Case, size: int, root: Path) -> tuple[Path, int]:
    """Return a case's folder, which is written on first use, and the sum of its column `c0`."""
    shape = case.write.__name__.removeprefix("write_")
    folder = root / f"{shape}-{size}"
    sum_file = folder / "_sum"
    if not sum_file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        total = case.write(folder, size)
        sum_file.write_text(str(total))
    return folder, int(sum_file.read_text())


def measure(case: Case, size: int, root: Path, warm_up_file: Path, pool: Pool) -> dict[str, str]:
    """Return the row of one case at one size, with an epoch in order and a shuffled one."""
    folder, expected = pool.apply(prepare_data, (case, size, root))
    row = {}
    for order, shuffle in [("in order", False), ("shuffled", True)]:
        result = pool.apply(run_epoch, (folder, warm_up_file, case.batch_size, shuffle))
        if result.total != expected:
            raise SystemExit(f"{folder}, {order}: the sum is {result.total}, not {expected}")
        row["open, s"] = f"{result.open_seconds:.2f}"  # the later of the two is shown
        row[f"{order}, s"] = f"{result.load_seconds:.1f}"
        row[f"{order}, MiB"] = str(result.added_mib)
    return row


def main() -> None:
    parser = make_parser(__doc__, CASES)
    options = parser.parse_args()
    options.data.mkdir(parents=True, exist_ok=True)
    warm_up_file = options.data / "warm-up.parquet"
    pq.write_table(pa.table({"a": [1], "b": [2], "c": [[3]], "d": np.float32([4])}), warm_up_file)

    columns: Cells = {}
    with fresh_process_pool() as pool:
        for name in options.only:
            case = CASES[name]
            for size in case.sizes:
                row = measure(case, size, options.data, warm_up_file, pool)
                add_row(columns, case.label.format(size), row)
    print_table("Seconds, and MiB added at the peak", columns)


if __name__ == "__main__":
    main()
