"""Opening very many files, with and without an index.

    python -m bench.index [--only parquet filter csv] [--files 100000]

Each figure is from a fresh process. The files are hard links, 100 to a Hive folder, and each has
100 rows of 10 columns. "Loader" is making one for rank 0 of 8 and taking its `state_dict()`.
"""

from __future__ import annotations

import multiprocessing
import os
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from bench.measure import parser_for, print_table
from gpuloader import Dataset, Loader

CASES = {"parquet": "parquet", "filter": "parquet", "csv": "csv"}  # and their files' suffixes
_LINKS_TO_A_FILE = 10_000  # file systems allow only so many


def written(root: Path, suffix: str, files: int) -> Path:
    folder = root / f"index-{suffix}-{files}"
    if (folder / "_SUCCESS").exists():
        return folder
    table = pa.table({f"c{index}": np.arange(100) for index in range(10)})
    for number in range(files):
        path = folder / f"day={number // 100}" / f"{number}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if number % _LINKS_TO_A_FILE == 0:
            original = path
            (pq.write_table if suffix == "parquet" else pyarrow.csv.write_csv)(table, path)
        else:
            os.link(original, path)
    (folder / "_SUCCESS").touch()
    return folder


def opening(folder: Path, is_filtered: bool, index: Path | None) -> tuple[float, float, str]:
    """Seconds for the dataset and for a loader, and the digest of the data."""
    began = time.perf_counter()
    dataset = Dataset(folder, filter=pc.field("c0") < 50 if is_filtered else None, index=index)
    opened = time.perf_counter()
    state = Loader(dataset, 1024, shuffle=True, rank=0, world_size=8, device="cpu").state_dict()
    return opened - began, time.perf_counter() - opened, state["data"]


def main() -> None:
    parser = parser_for(__doc__, CASES)
    parser.add_argument("--files", type=int, default=100_000)
    options = parser.parse_args()
    table: dict[str, dict[str, str]] = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case in options.only:
            folder = written(options.data, CASES[case], options.files)
            index = folder / f"_{case}.index"
            index.unlink(missing_ok=True)
            without, building, indexed = (
                pool.apply(opening, (folder, case == "filter", path))
                for path in (None, index, index)
            )
            if without[2] != indexed[2]:
                raise SystemExit(f"{folder}: the index gives other data")
            figures = {
                "no index, s": without[0],
                "building, s": building[0],
                "with it, s": indexed[0],
                "Loader, s": indexed[1],
                "index, MB": index.stat().st_size / 1e6,
            }
            for heading, figure in figures.items():
                table.setdefault(heading, {})[case] = f"{figure:.2f}"
    print_table(f"Opening {options.files:,} files", table)


if __name__ == "__main__":
    main()
