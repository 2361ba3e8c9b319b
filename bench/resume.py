"""What resuming, sharding and tracking the state cost.

python -m bench.resume [--rounds 9]
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from bench.measure import Contender, make_parser, print_table, warm_seconds
from bench.workloads import ALL_WORKLOADS, Workload
from gpuloader import Dataset
from gpuloader._kernels import load_all_kernels
from gpuloader._loader.cursor import Pass
from gpuloader._plan.state import PassCount
from gpuloader.torch import Loader

_BATCHES_TO_COUNT = 1_000_000


def measure(workload: Workload, root: Path, rounds: int) -> dict[str, str]:
    """Return a workload's column of the table."""
    files = workload.files(root)
    dataset = Dataset(files * 10)  # ten times over, so that an epoch has many windows
    tenth = Dataset(files)

    def make_loader(**sharding: int) -> Loader:
        return Loader(dataset, workload.batch_size, shuffle=True, device="cpu", **sharding)

    late_loader = make_loader()
    late_loader.skip(len(late_loader) * 95 // 100)
    late_state = late_loader.state_dict()
    route = late_loader._route()

    def resume_for_one_batch(**sharding: int) -> Iterable[Any]:
        loader = make_loader(**sharding)
        loader.load_state_dict(late_state)
        return islice(loader, 1)

    def plan_one_rank() -> Iterable[Any]:
        plan = make_loader(rank=1, world_size=10)._plan_next_epoch().plan
        return chain(plan.slices(), *(window.blocks for window in plan.windows()))

    def count_dummy_batches() -> Iterable[Any]:
        new_pass = Pass(route, PassCount(0, 0), _BATCHES_TO_COUNT)
        return new_pass.count_batches(repeat(None, _BATCHES_TO_COUNT))

    contenders: dict[str, Contender] = {
        "first batch": lambda: islice(make_loader(), 1),
        "resume": resume_for_one_batch,
        "resume on 3 ranks": lambda: resume_for_one_batch(rank=1, world_size=3),
        "one of 10 ranks": lambda: make_loader(rank=1, world_size=10),
        "a tenth alone": lambda: Loader(tenth, workload.batch_size, shuffle=True, device="cpu"),
        "planning": plan_one_rank,
        "counting": count_dummy_batches,
    }
    seconds = warm_seconds(contenders, rounds)
    resume_ratio = seconds["resume"] / seconds["first batch"]
    reshard_ratio = seconds["resume on 3 ranks"] / seconds["first batch"]
    sharding_ratio = seconds["one of 10 ranks"] / seconds["a tenth alone"]
    planning_share = seconds["planning"] / seconds["one of 10 ranks"]
    seconds_to_count_a_batch = seconds["counting"] / _BATCHES_TO_COUNT
    seconds_to_load_a_batch = seconds["a tenth alone"] / (workload.rows / workload.batch_size)
    counting_share = seconds_to_count_a_batch / seconds_to_load_a_batch
    return {
        "first batch, ms": f"{seconds['first batch'] * 1e3:.0f}",
        "resuming at 95% ÷ first batch": f"{resume_ratio:.2f}",
        "resuming at 95%, on 3 ranks ÷ first batch": f"{reshard_ratio:.2f}",
        "one of 10 ranks ÷ as many rows unsharded": f"{sharding_ratio:.2f}",
        "planning that share ÷ loading it": f"{planning_share:.1%}",
        "counting a batch ÷ loading one": f"{counting_share:.3%}",
    }


def main() -> None:
    parser = make_parser(__doc__, ALL_WORKLOADS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.set_defaults(only=["scalar", "clicks", "sessions", "big-groups"])
    options = parser.parse_args()
    load_all_kernels()
    columns = {
        f"`{name}`": measure(ALL_WORKLOADS[name], options.data, options.rounds)
        for name in options.only
    }
    print_table("Times, shuffled, from Parquet to torch tensors", columns)


if __name__ == "__main__":
    main()
