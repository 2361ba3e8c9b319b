"""Rows per second beside the baselines, and the cost of a tiny batch.

    python -m bench.speed [--rounds 9] [--only clicks sessions]

The clock covers building the dataset and loader and one whole epoch. In each round, every
contender runs three times in a row, in a random order of contenders; figures are medians over
the rounds. "Warm" is the best of the three runs. "Cold" is the first, which may have to get its
memory back from the system.
"""

from __future__ import annotations

import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import tensorflow as tf
import torch

import gpuloader.tensorflow
import gpuloader.torch
from bench.baselines import decode, hand_loop
from bench.measure import Contender, parser_for, print_table, race
from bench.workloads import WORKLOADS, Workload
from gpuloader._kernels import load_all_kernels

LOADERS = {"torch": gpuloader.torch.Loader, "TensorFlow": gpuloader.tensorflow.Loader}


def loaders(source: list[Path] | pa.Table, batch_size: int, shuffle: bool) -> dict[str, Contender]:
    order = "shuffled" if shuffle else "in order"
    contenders: dict[str, Contender] = {
        f"hand loop, {order}": partial(hand_loop, source, batch_size, shuffle)
    }
    for name, loader in LOADERS.items():
        contenders[f"{name}, {order}"] = partial(
            loader, source, batch_size, shuffle=shuffle, device="cpu"
        )
    return contenders


def throughput(workload: Workload, source: list[Path] | pa.Table, rounds: int) -> dict[str, str]:
    contenders = {"decode": partial(decode, source)} if isinstance(source, list) else {}
    for shuffle in (False, True):
        contenders |= loaders(source, workload.batch_size, shuffle)
    seconds = race(contenders, rounds)
    column = {name: f"{workload.rows / each.warm / 1e6:.1f}" for name, each in seconds.items()}
    for ours, theirs in [
        ("torch, shuffled", "hand loop, shuffled"),
        ("torch, in order", "decode"),
        ("TensorFlow, shuffled", "torch, shuffled"),
        ("TensorFlow, in order", "torch, in order"),
    ]:
        if theirs in seconds:
            warm, cold = np.divide(seconds[theirs], seconds[ours])
            column[f"{ours} ÷ {theirs.split(',')[0]}"] = f"**{warm:.2f}** ({cold:.2f})"
    return column


def tiny_batches(workload: Workload, rows: int, rounds: int) -> dict[str, str]:
    """Microseconds for each tensor of a batch of 10 rows from memory, all costs included."""
    table = workload.table(rows)
    tensors = rows // 10 * len(LOADERS["torch"](table, 10).peek()[0])
    arrays = [np.zeros(16, np.int64)] * tensors
    tf_from_dlpack = tf.experimental.dlpack.from_dlpack
    contenders: dict[str, Contender] = {
        "torch `from_dlpack`": lambda: map(torch.from_dlpack, arrays),
        "TensorFlow `from_dlpack`": lambda: (tf_from_dlpack(a.__dlpack__()) for a in arrays),
        **loaders(table, 10, shuffle=True),
    }
    seconds = {name: each.warm for name, each in race(contenders, rounds).items()}
    column = {name: f"{each / tensors * 1e6:.2f}" for name, each in seconds.items()}
    for name in LOADERS:
        ratio = seconds[f"{name}, shuffled"] / seconds[f"{name} `from_dlpack`"]
        column[f"{name} ÷ `from_dlpack`"] = f"**{ratio:.2f}**"
    return column


def main() -> None:
    parser = parser_for(__doc__, WORKLOADS)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    workloads, rounds = {f"`{name}`": WORKLOADS[name] for name in options.only}, options.rounds
    # The hand loop wraps Arrow's read-only buffers, as users do.
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")

    began = time.perf_counter()
    for workload in workloads.values():
        gpuloader.Loader(workload.table(100), 10, shuffle=True, device="cpu").peek()
    load_all_kernels()
    print(f"Off the clock: {time.perf_counter() - began:.1f} s to import numba and load kernels.")

    print_table(
        "From Parquet, millions of rows a second; ratios are warm (cold)",
        {name: throughput(w, w.files(options.data), rounds) for name, w in workloads.items()},
    )
    print_table(
        "From memory, millions of rows a second; ratios are warm (cold)",
        {
            name: throughput(w, w.table(w.rows), rounds)
            for name, w in workloads.items()
            if w.name in ("scalar", "list", "mixed")
        },
    )
    print_table(
        "Batches of 10 from memory, microseconds for each tensor",
        {
            f"`{name}`, {rows:,} rows": tiny_batches(WORKLOADS[name], rows, 2 * rounds)
            for name, rows in (("scalar", 100_000), ("list", 100_000), ("list", 4_000))
            if name in options.only
        },
    )


if __name__ == "__main__":
    main()
