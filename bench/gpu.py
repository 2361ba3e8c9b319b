"""Shuffled torch batches on a GPU, from data on it and from Parquet by each route.

    python -m bench.gpu [--only clicks sessions]

The clock covers building the dataset and loader and one whole epoch, as in `bench.speed`.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch

from bench.measure import Contender, parser_for, print_table, race
from bench.workloads import WORKLOADS, Workload
from gpuloader import TensorTable
from gpuloader._loader.placement import why_no_cudf
from gpuloader.torch import Loader


def epoch(source: Any, batch_size: int, cudf: bool = False, **settings: Any) -> Iterator[Any]:
    os.environ["GPULOADER_CUDF"] = str(int(cudf))
    for features, _ in Loader(source, batch_size, shuffle=True, **{"device": "cuda", **settings}):
        yield features


def copied_by_hand(files: list[Path], batch_size: int) -> Iterator[Any]:
    for features in epoch(files, batch_size, device="cpu"):
        yield {name: tensor.cuda() for name, tensor in features.items()}


def measure(workload: Workload, files: list[Path], has_cudf: bool, rounds: int) -> dict[str, str]:
    resident, size = TensorTable.from_arrow(pq.read_table(files)).to("cuda"), workload.batch_size
    contenders: dict[str, Contender] = {
        "on the GPU": partial(epoch, resident, size),
        "on the GPU, one window": partial(epoch, resident, size, buffer_bytes=1 << 33),
        "Parquet, CPU batches and `.cuda()`": partial(copied_by_hand, files, size),
        "Parquet, Arrow": partial(epoch, files, size),
    }
    if has_cudf:
        contenders["Parquet, cuDF"] = partial(epoch, files, size, cudf=True)
    return {
        name: f"{workload.rows / seconds.warm / 1e6:.1f} ({seconds.warm:.3f} s)"
        for name, seconds in race(contenders, rounds).items()
    }


def main() -> None:
    parser = parser_for(__doc__, WORKLOADS)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    if reason := why_no_cudf():
        print(f"SKIPPED the cuDF route: {reason}")
    print_table(
        f"{torch.cuda.get_device_name()}: millions of rows a second (and the epoch's time), warm",
        {
            f"`{name}`": measure(
                WORKLOADS[name], WORKLOADS[name].files(options.data), not reason, options.rounds
            )
            for name in options.only
        },
    )


if __name__ == "__main__":
    main()
