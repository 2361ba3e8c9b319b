"""Fixed costs: the first batch in a fresh container, compiling, and an epoch of a tiny table.

python -m bench.startup FOLDER [--rounds 9]
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from bench.measure import clock, print_table
from gpuloader.torch import Loader

SCRIPTS = {
    "the first shuffled batch": (
        "import gpuloader\nnext(iter(gpuloader.Loader({0!r}, 1024, shuffle=True)))"
    ),
    "`pq.read_table` of the folder": "import pyarrow.parquet as pq; pq.read_table({0!r})",
    "`pq.ParquetFile(...).read()` of each file": (
        "import glob, pyarrow.parquet as pq\n"
        "for path in glob.glob({0!r} + '/*.parquet'): pq.ParquetFile(path).read()"
    ),
}


def seconds_with_no_kernels(*arguments: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        environment, began = {**os.environ, "NUMBA_CACHE_DIR": empty}, time.perf_counter()
        subprocess.run(
            [sys.executable, *arguments], env=environment, check=True, capture_output=True
        )
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="of small Parquet files")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    commands = {name: ("-c", code.format(str(options.folder))) for name, code in SCRIPTS.items()}
    commands["`gpuloader inspect`"] = "-m", "gpuloader", "inspect", str(options.folder)
    runs = [
        [seconds_with_no_kernels(*command) for command in commands.values()]
        for _ in range(options.rounds)
    ]
    rows = {
        name: f"{seconds:.2f} s"
        for name, seconds in zip(commands, np.median(runs, axis=0), strict=True)
    }
    rows["`gpuloader compile`"] = f"{seconds_with_no_kernels('-m', 'gpuloader', 'compile'):.0f} s"

    loader = Loader({f"x{index}": np.arange(1000) for index in range(10)}, 100, shuffle=True)
    seconds = statistics.median(clock(partial(iter, loader)) for _ in range(200))
    rows["a later shuffled epoch of 1,000 rows and 10 columns in memory"] = (
        f"{seconds * 1e3:.2f} ms"
    )
    print_table("Medians", {"": rows})


if __name__ == "__main__":
    main()
