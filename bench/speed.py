"""Rows per second beside the baselines, and the cost of a tiny batch.

    python -m bench.speed [--rounds 9] [--only clicks sessions]

The clock covers building the dataset and loader and one whole epoch. In each round, every
contender runs three times in a row, in a random order of contenders; figures are medians over
the rounds. "Warm" is the best of the three runs. "Cold" is the first, which may have to get its
memory back from the system.
"""

from __future__ import annotations

import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import tensorflow as tf
import torch

import gpuloader.tensorflow
import gpuloader.torch
from bench.baselines import decode, hand_loop
from bench.measure import (
    Contender,
    ignore_read_only_warning,
    make_parser,
    print_table,
    race,
    warm_seconds,
)
from bench.workloads import WORKLOADS, Workload
from gpuloader._kernels import load_all_kernels

LOADERS = {"torch": gpuloader.torch.Loader, "TensorFlow": gpuloader.tensorflow.Loader}
# The pairs of contenders whose speeds are compared: ours, then the baseline.
RATIOS = [
    ("torch, shuffled", "hand loop, shuffled"),
    ("torch, in order", "decode"),
    ("TensorFlow, shuffled", "torch, shuffled"),
    ("TensorFlow, in order", "torch, in order"),
]
IN_MEMORY_WORKLOADS = "scalar", "list", "mixed"
TINY_BATCH_SIZE = 10
TINY_BATCH_CASES = [("scalar", 100_000), ("list", 100_000), ("list", 4_000)]  # workload and rows


def loading_contenders(
    source: list[Path] | pa.Table, batch_size: int, shuffle: bool
) -> dict[str, Contender]:
    """Return the hand loop, and our loader for each framework."""
    order = "shuffled" if shuffle else "in order"
    contenders: dict[str, Contender] = {
        f"hand loop, {order}": partial(hand_loop, source, batch_size, shuffle)
    }
    for framework, loader_class in LOADERS.items():
        contenders[f"{framework}, {order}"] = partial(
            loader_class, source, batch_size, shuffle=shuffle, device="cpu"
        )
    return contenders


def throughput(workload: Workload, source: list[Path] | pa.Table, rounds: int) -> dict[str, str]:
    """Return each contender's millions of rows a second, and the ratios between them."""
    contenders: dict[str, Contender] = {}
    if isinstance(source, list):
        contenders["decode"] = partial(decode, source)
    for shuffle in (False, True):
        contenders |= loading_contenders(source, workload.batch_size, shuffle)
    seconds = race(contenders, rounds)
    column = {name: f"{workload.rows / seconds[name].warm / 1e6:.1f}" for name in contenders}
    for ours, theirs in RATIOS:
        if theirs in seconds:
            warm_ratio = seconds[theirs].warm / seconds[ours].warm
            cold_ratio = seconds[theirs].cold / seconds[ours].cold
            baseline = theirs.partition(",")[0]
            column[f"{ours} ÷ {baseline}"] = f"**{warm_ratio:.2f}** ({cold_ratio:.2f})"
    return column


def tiny_batch_costs(workload: Workload, rows: int, rounds: int) -> dict[str, str]:
    """Return the microseconds for each tensor of a tiny batch from memory, all costs included."""
    table = workload.table(rows)
    features, _ = gpuloader.torch.Loader(table, TINY_BATCH_SIZE).peek()
    num_batches = rows // TINY_BATCH_SIZE
    num_tensors = num_batches * len(features)
    # The baseline only wraps as many arrays as an epoch has tensors.
    arrays = [np.zeros(16, np.int64)] * num_tensors
    tf_from_dlpack = tf.experimental.dlpack.from_dlpack
    contenders: dict[str, Contender] = {
        "torch `from_dlpack`": lambda: map(torch.from_dlpack, arrays),
        "TensorFlow `from_dlpack`": lambda: (
            tf_from_dlpack(array.__dlpack__()) for array in arrays
        ),
        **loading_contenders(table, TINY_BATCH_SIZE, shuffle=True),
    }
    seconds = warm_seconds(contenders, rounds)
    column = {name: f"{seconds[name] / num_tensors * 1e6:.2f}" for name in contenders}
    for framework in LOADERS:
        ratio = seconds[f"{framework}, shuffled"] / seconds[f"{framework} `from_dlpack`"]
        column[f"{framework} ÷ `from_dlpack`"] = f"**{ratio:.2f}**"
    return column


def main() -> None:
    parser = make_parser(__doc__, WORKLOADS)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    workloads = {name: WORKLOADS[name] for name in options.only}
    ignore_read_only_warning()

    start = time.perf_counter()
    for workload in workloads.values():
        gpuloader.Loader(workload.table(100), 10, shuffle=True, device="cpu").peek()
    load_all_kernels()
    print(f"Off the clock: {time.perf_counter() - start:.1f} s to import numba and load kernels.")

    columns = {}
    for name, workload in workloads.items():
        columns[f"`{name}`"] = throughput(workload, workload.files(options.data), options.rounds)
    print_table("From Parquet, millions of rows a second; ratios are warm (cold)", columns)

    columns = {
        f"`{name}`": throughput(workload, workload.table(workload.rows), options.rounds)
        for name, workload in workloads.items()
        if name in IN_MEMORY_WORKLOADS
    }
    print_table("From memory, millions of rows a second; ratios are warm (cold)", columns)

    columns = {
        f"`{name}`, {rows:,} rows": tiny_batch_costs(workloads[name], rows, 2 * options.rounds)
        for name, rows in TINY_BATCH_CASES
        if name in workloads
    }
    print_table("Batches of 10 from memory, microseconds for each tensor", columns)


if __name__ == "__main__":
    main()
