"""A shuffled epoch of every workload, beside the pyarrow and Polars loops that users write.

    python -m bench.loops [--rounds 3] [--only wide hub] [--writer duckdb]
                          [--frameworks | --threads]

"Warm" and "cold" are as in `bench.speed`.
"""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.hand_loops import BUCKETS, polars_decode, polars_loop, pyarrow_loop
from bench.measure import Contender, parser_for, print_table, race
from bench.workloads import USER_WORKLOADS, WORKLOADS, WRITERS, Workload
from gpuloader import Dataset
from gpuloader._kernels import load_all_kernels
from gpuloader.transforms import Hash

ALL_WORKLOADS = WORKLOADS | USER_WORKLOADS


def epoch(
    workload: Workload, files: list[Path], framework: str = "torch", threads: int | None = None
) -> Iterable[Any]:
    dataset = Dataset(files[0].parent, fill_null=0 if workload.has_nulls else None)
    if workload.hashed:
        dataset = dataset.map(Hash(workload.hashed, BUCKETS))
    loader = importlib.import_module(f"gpuloader.{framework}").Loader
    return loader(dataset, workload.batch_size, shuffle=True, device="cpu", threads=threads)


def beside_the_loops(workload: Workload, files: list[Path], rounds: int) -> dict[str, str]:
    loader = epoch(workload, files)
    loops: dict[str, Contender] = {"Polars loop": partial(polars_loop, workload, files)}
    if not workload.hashed:
        loops["pyarrow loop"] = partial(pyarrow_loop, workload, files)
    steps = sum(1 for _ in loader)
    if steps != len(loader) or loader.stats.rows != workload.rows or loader.stats.fallbacks:
        raise SystemExit(f"{workload.name}: not all was loaded by our decoder: {loader.stats}")

    others = {
        "ours": partial(epoch, workload, files),
        "Polars' decode": partial(polars_decode, files),
    }
    seconds = race(others | loops, rounds)
    row = {
        name: f"{workload.rows / seconds[name].warm / 1e6:.3g}" if name in seconds else ""
        for name in ("ours", "pyarrow loop", "Polars loop", "Polars' decode")
    }
    warm, cold = np.min([seconds[name] for name in loops], axis=0) / seconds["ours"]
    row["÷ faster loop"] = f"**{warm:.2f}** ({cold:.2f})"
    decode = seconds["Polars' decode"].warm
    row["÷ decode"] = f"{decode / seconds['ours'].warm:.2f}"
    return row


def by_framework(workload: Workload, files: list[Path], rounds: int) -> dict[str, str]:
    import jax

    # Without it, JAX could not hold the timestamps.
    jax.config.update("jax_enable_x64", workload.name == "events")
    names = {"torch": "torch", "tensorflow": "TensorFlow", "jax": "JAX"}
    seconds = race({name: partial(epoch, workload, files, name) for name in names}, rounds)
    base = seconds.pop("torch").warm
    return {f"{names[name]} ÷ torch": f"{base / each.warm:.2f}" for name, each in seconds.items()}


def by_threads(workload: Workload, files: list[Path], rounds: int) -> dict[str, str]:
    seconds = race({str(n): partial(epoch, workload, files, threads=n) for n in (1, 2)}, rounds)
    return {"two threads ÷ one": f"{seconds['1'].warm / seconds['2'].warm:.2f}"}


def main() -> None:
    parser = parser_for(__doc__, ALL_WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--writer", choices=WRITERS, default="pyarrow")
    parser.add_argument("--frameworks", action="store_true", help="compare them instead")
    parser.add_argument("--threads", action="store_true", help="compare one and two instead")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    load_all_kernels()

    measure = (
        by_framework if options.frameworks else by_threads if options.threads else beside_the_loops
    )
    columns: dict[str, dict[str, str]] = {}
    for name in options.only:
        workload = ALL_WORKLOADS[name]
        row = measure(workload, workload.files(options.data, options.writer), options.rounds)
        for heading, figure in row.items():
            columns.setdefault(heading, {})[f"`{name}`"] = figure
    print_table("Rates are millions of rows a second; ratios are warm (cold)", columns)


if __name__ == "__main__":
    main()
