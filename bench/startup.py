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

from bench.measure import print_table, time_once
from gpuloader.torch import Loader

# The programs that are timed, by their rows' labels.
SCRIPTS = {
    "the first shuffled batch": (
        "import gpuloader\nnext(iter(gpuloader.Loader({folder!r}, 1024, shuffle=True)))"
    ),
    "`pq.read_table` of the folder": "import pyarrow.parquet as pq; pq.read_table({folder!r})",
    "`pq.ParquetFile(...).read()` of each file": (
        "import glob, pyarrow.parquet as pq\n"
        "for path in glob.glob({folder!r} + '/*.parquet'): pq.ParquetFile(path).read()"
    ),
}
TINY_EPOCHS = 200


def time_fresh_python(*arguments: str) -> float:
    """Return the seconds that a new Python process takes, with no kernel compiled yet."""
    with tempfile.TemporaryDirectory() as empty_cache:
        environment = {**os.environ, "NUMBA_CACHE_DIR": empty_cache}
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, *arguments], env=environment, check=True, capture_output=True
        )
        return time.perf_counter() - start


def time_tiny_epoch() -> float:
    """Return the median seconds of a shuffled epoch of a tiny table in memory."""
    table = {f"x{i}": np.arange(1000) for i in range(10)}
    loader = Loader(table, 100, shuffle=True)
    return statistics.median(time_once(partial(iter, loader)) for _ in range(TINY_EPOCHS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="of small Parquet files")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    folder = str(options.folder)
    commands = {label: ["-c", code.format(folder=folder)] for label, code in SCRIPTS.items()}
    commands["`gpuloader inspect`"] = ["-m", "gpuloader", "inspect", folder]

    runs: dict[str, list[float]] = {label: [] for label in commands}
    for _ in range(options.rounds):
        for label, arguments in commands.items():
            runs[label].append(time_fresh_python(*arguments))
    column = {label: f"{statistics.median(seconds):.2f} s" for label, seconds in runs.items()}

    compile_seconds = time_fresh_python("-m", "gpuloader", "compile")
    column["`gpuloader compile`"] = f"{compile_seconds:.0f} s"
    epoch_ms = time_tiny_epoch() * 1e3
    column["a later shuffled epoch of 1,000 rows and 10 columns in memory"] = f"{epoch_ms:.2f} ms"
    print_table("Medians", {"": column})


if __name__ == "__main__":
    main()
