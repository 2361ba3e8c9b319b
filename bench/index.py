"""Opening very many files, with and without an index.

    python -m bench.index [--only parquet filter csv] [--files 100000]

Each figure is from a fresh process. The files are hard links, 100 to a Hive folder, and each has
100 rows of 10 columns. "Loader" is making one for rank 0 of 8 and taking its `state_dict()`.
"""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from bench.measure import Cells, add_row, fresh_process_pool, make_parser, print_table
from gpuloader import Dataset, Loader

SUFFIX_BY_CASE = {"parquet": "parquet", "filter": "parquet", "csv": "csv"}
_FILES_PER_FOLDER = 100
_LINKS_PER_FILE = 10_000  # file systems allow only so many


class OpenResult(NamedTuple):
    """The times to make a dataset and then a loader, and the digest of the data that they saw."""

    dataset_seconds: float
    loader_seconds: float
    digest: str


def write_files(root: Path, suffix: str, num_files: int) -> Path:
    """Return the folder of files, which is written on first use."""
    folder = root / f"index-{suffix}-{num_files}"
    if (folder / "_SUCCESS").exists():
        return folder
    write_table = pq.write_table if suffix == "parquet" else pyarrow.csv.write_csv
    table = pa.table({f"c{i}": np.arange(100) for i in range(10)})
    for number in range(num_files):
        path = folder / f"day={number // _FILES_PER_FOLDER}" / f"{number}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if number % _LINKS_PER_FILE == 0:
            original = path
            write_table(table, path)
        else:
            os.link(original, path)
    (folder / "_SUCCESS").touch()
    return folder


def time_opening(folder: Path, is_filtered: bool, index: Path | None) -> OpenResult:
    """Open the folder and make a loader. An `index` that does not exist yet is built."""
    start = time.perf_counter()
    row_filter = pc.field("c0") < 50 if is_filtered else None
    dataset = Dataset(folder, filter=row_filter, index=index)
    opened_at = time.perf_counter()
    state = Loader(dataset, 1024, shuffle=True, rank=0, world_size=8, device="cpu").state_dict()
    end = time.perf_counter()
    return OpenResult(opened_at - start, end - opened_at, state["data"])


def main() -> None:
    parser = make_parser(__doc__, SUFFIX_BY_CASE)
    parser.add_argument("--files", type=int, default=100_000)
    options = parser.parse_args()
    columns: Cells = {}
    with fresh_process_pool() as pool:
        for case in options.only:
            folder = write_files(options.data, SUFFIX_BY_CASE[case], options.files)
            is_filtered = case == "filter"
            index = folder / f"_{case}.index"
            index.unlink(missing_ok=True)
            without_index = pool.apply(time_opening, (folder, is_filtered, None))
            building_index = pool.apply(time_opening, (folder, is_filtered, index))
            with_index = pool.apply(time_opening, (folder, is_filtered, index))
            if without_index.digest != with_index.digest:
                raise SystemExit(f"{folder}: the index gives other data")
            row = {
                "no index, s": f"{without_index.dataset_seconds:.2f}",
                "building, s": f"{building_index.dataset_seconds:.2f}",
                "with it, s": f"{with_index.dataset_seconds:.2f}",
                "Loader, s": f"{with_index.loader_seconds:.2f}",
                "index, MB": f"{index.stat().st_size / 1e6:.2f}",
            }
            add_row(columns, case, row)
    print_table(f"Opening {options.files:,} files", columns)


if __name__ == "__main__":
    main()
