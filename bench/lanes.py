"""What lanes cost: a shuffled epoch with default settings, beside one of whole row groups.

    python -m bench.lanes [--times 1 10] [--rounds 2] [--writer duckdb]

Each workload's files are listed several times. With more row groups, fewer lanes share each one.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from bench.hand_loops import HASH_BUCKETS
from bench.measure import Cells, make_parser, print_table, warm_seconds
from bench.workloads import ALL_WORKLOADS, WRITERS, Workload
from gpuloader import Dataset, Loader
from gpuloader._kernels import load_all_kernels
from gpuloader._loader import mixing
from gpuloader.transforms import Hash


def speed_with_lanes(workload: Workload, files: list[Path], rounds: int) -> float:
    """Return the speed with lanes, as a share of the speed without them."""

    def default_loader() -> Loader:
        dataset = Dataset(files, fill_null=0 if workload.has_nulls else None)
        if workload.hashed_columns:
            dataset = dataset.map(Hash(workload.hashed_columns, HASH_BUCKETS))
        return Loader(dataset, workload.batch_size, shuffle=True, device="cpu")

    def without_lanes() -> Iterator[Any]:
        with patch.object(mixing, "is_worth_slicing", return_value=False):
            yield from default_loader()

    seconds = warm_seconds({"default": default_loader, "whole": without_lanes}, rounds)
    return seconds["whole"] / seconds["default"]


def main() -> None:
    parser = make_parser(__doc__, ALL_WORKLOADS)
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--writer", choices=WRITERS, default="pyarrow")
    parser.set_defaults(only=["big-groups", "sessions", "list"])
    options = parser.parse_args()

    load_all_kernels()
    columns: Cells = {}
    for name in options.only:
        workload = ALL_WORKLOADS[name]
        column = columns.setdefault(f"`{name}`", {})
        for times in options.times:
            files = workload.files(options.data, options.writer) * times
            speed = speed_with_lanes(workload, files, options.rounds)
            column[f"files listed {times} times"] = f"{speed:.2f}"
    print_table("Speed by default ÷ with whole row groups", columns)


if __name__ == "__main__":
    main()
