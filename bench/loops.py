"""A shuffled epoch of every workload, beside the pyarrow and Polars loops that users write.

    python -m bench.loops [--rounds 3] [--only wide hub] [--writer duckdb]
                          [--frameworks | --threads]

"Warm" and "cold" are as in `bench.speed`.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from bench.hand_loops import HASH_BUCKETS, polars_decode, polars_loop, pyarrow_loop
from bench.measure import (
    Cells,
    Contender,
    add_row,
    ignore_read_only_warning,
    make_parser,
    print_table,
    race,
    warm_seconds,
)
from bench.workloads import ALL_WORKLOADS, WRITERS, Workload
from gpuloader import Dataset
from gpuloader._kernels import load_all_kernels
from gpuloader.transforms import Hash

DECODE = "Polars' decode"


def make_loader(
    workload: Workload, files: list[Path], framework: str = "torch", threads: int | None = None
) -> Iterable[Any]:
    """Open the files' folder, and return a shuffling loader for the given framework."""
    dataset = Dataset(files[0].parent, fill_null=0 if workload.has_nulls else None)
    if workload.hashed_columns:
        dataset = dataset.map(Hash(workload.hashed_columns, HASH_BUCKETS))
    loader_class = importlib.import_module(f"gpuloader.{framework}").Loader
    return loader_class(dataset, workload.batch_size, shuffle=True, device="cpu", threads=threads)


def compare_with_loops(workload: Workload, files: list[Path], rounds: int) -> dict[str, str]:
    """Return the speeds of the loader, the hand loops and a bare decode, and their ratios."""
    loader = make_loader(workload, files)
    num_batches = sum(1 for _ in loader)
    is_complete = num_batches == len(loader) and loader.stats.rows == workload.rows
    if not is_complete or loader.stats.fallbacks:
        raise SystemExit(f"{workload.name}: not all was loaded by our decoder: {loader.stats}")

    loops: dict[str, Contender] = {"Polars loop": partial(polars_loop, workload, files)}
    if not workload.hashed_columns:
        loops["pyarrow loop"] = partial(pyarrow_loop, workload, files)
    contenders = {
        "ours": partial(make_loader, workload, files),
        DECODE: partial(polars_decode, files),
        **loops,
    }
    seconds = race(contenders, rounds)

    row = dict.fromkeys(["ours", "pyarrow loop", "Polars loop", DECODE], "")
    for name in contenders:
        row[name] = f"{workload.rows / seconds[name].warm / 1e6:.3g}"
    ours = seconds["ours"]
    warm_ratio = min(seconds[name].warm for name in loops) / ours.warm
    cold_ratio = min(seconds[name].cold for name in loops) / ours.cold
    row["÷ faster loop"] = f"**{warm_ratio:.2f}** ({cold_ratio:.2f})"
    row["÷ decode"] = f"{seconds[DECODE].warm / ours.warm:.2f}"
    return row


def compare_frameworks(workload: Workload, files: list[Path], rounds: int) -> dict[str, str]:
    """Return the speeds into TensorFlow and JAX, each divided by the speed into torch."""
    import jax

    # Without 64-bit types, JAX could not hold the timestamps.
    jax.config.update("jax_enable_x64", workload.name == "events")
    contenders = {
        framework: partial(make_loader, workload, files, framework)
        for framework in ("torch", "tensorflow", "jax")
    }
    seconds = warm_seconds(contenders, rounds)
    return {
        "TensorFlow ÷ torch": f"{seconds['torch'] / seconds['tensorflow']:.2f}",
        "JAX ÷ torch": f"{seconds['torch'] / seconds['jax']:.2f}",
    }


def compare_threads(workload: Workload, files: list[Path], rounds: int) -> dict[str, str]:
    """Return the speed with two threads, divided by the speed with one."""
    contenders = {
        "one": partial(make_loader, workload, files, threads=1),
        "two": partial(make_loader, workload, files, threads=2),
    }
    seconds = warm_seconds(contenders, rounds)
    return {"two threads ÷ one": f"{seconds['one'] / seconds['two']:.2f}"}


def main() -> None:
    parser = make_parser(__doc__, ALL_WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--writer", choices=WRITERS, default="pyarrow")
    parser.add_argument("--frameworks", action="store_true", help="compare them instead")
    parser.add_argument("--threads", action="store_true", help="compare one and two instead")
    options = parser.parse_args()
    ignore_read_only_warning()
    load_all_kernels()

    if options.frameworks:
        compare = compare_frameworks
    elif options.threads:
        compare = compare_threads
    else:
        compare = compare_with_loops
    columns: Cells = {}
    for name in options.only:
        workload = ALL_WORKLOADS[name]
        files = workload.files(options.data, options.writer)
        add_row(columns, f"`{name}`", compare(workload, files, options.rounds))
    print_table("Rates are millions of rows a second; ratios are warm (cold)", columns)


if __name__ == "__main__":
    main()
