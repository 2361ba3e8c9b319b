"""What resuming, sharding and tracking the state cost.

python -m bench.resume [--rounds 9]
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from bench.measure import Contender, parser_for, print_table, race
from bench.workloads import USER_WORKLOADS, WORKLOADS, Workload
from gpuloader import Dataset
from gpuloader._kernels import load_all_kernels
from gpuloader._loader.cursor import Pass
from gpuloader._plan.state import PassCount
from gpuloader.torch import Loader

ALL_WORKLOADS = WORKLOADS | USER_WORKLOADS
_COUNTED = 1_000_000


def costs(workload: Workload, root: Path, rounds: int) -> dict[str, str]:
    # Ten times over, so that an epoch has many windows.
    data, tenth = Dataset(workload.files(root) * 10), Dataset(workload.files(root))

    def loader(**ranks: int) -> Loader:
        return Loader(data, workload.batch_size, shuffle=True, device="cpu", **ranks)

    late = loader()
    late.skip(len(late) * 95 // 100)
    state = late.state_dict()

    def resumed(**ranks: int) -> Iterable[Any]:
        each = loader(**ranks)
        each.load_state_dict(state)
        return islice(each, 1)

    def planning() -> Iterable[Any]:
        plan = loader(rank=1, world_size=10)._plan_next_epoch().plan
        return chain(plan.slices(), *(window.blocks for window in plan.windows()))

    route = late._route()
    contenders: dict[str, Contender] = {
        "first batch": lambda: islice(loader(), 1),
        "at 95%": resumed,
        "at 95%, on 3 ranks": lambda: resumed(rank=1, world_size=3),
        "one of 10 ranks": lambda: loader(rank=1, world_size=10),
        "a tenth alone": lambda: Loader(tenth, workload.batch_size, shuffle=True, device="cpu"),
        "planning": planning,
        "counting": lambda: Pass(route, PassCount(0, 0), _COUNTED).count_batches(
            repeat(None, _COUNTED)
        ),
    }
    seconds = {name: each.warm for name, each in race(contenders, rounds).items()}
    per_batch = seconds["a tenth alone"] / (workload.rows / workload.batch_size)
    planned = seconds["planning"] / seconds["one of 10 ranks"]
    sharded = seconds["one of 10 ranks"] / seconds["a tenth alone"]
    return {
        "first batch, ms": f"{seconds['first batch'] * 1e3:.0f}",
        **{
            f"resuming {name} ÷ first batch": f"{seconds[name] / seconds['first batch']:.2f}"
            for name in ("at 95%", "at 95%, on 3 ranks")
        },
        "one of 10 ranks ÷ as many rows unsharded": f"{sharded:.2f}",
        "planning that share ÷ loading it": f"{planned:.1%}",
        "counting a batch ÷ loading one": f"{seconds['counting'] / _COUNTED / per_batch:.3%}",
    }


def main() -> None:
    parser = parser_for(__doc__, ALL_WORKLOADS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.set_defaults(only=["scalar", "clicks", "sessions", "big-groups"])
    options = parser.parse_args()
    load_all_kernels()
    columns = {
        f"`{name}`": costs(ALL_WORKLOADS[name], options.data, options.rounds)
        for name in options.only
    }
    print_table("Times, shuffled, from Parquet to torch tensors", columns)


if __name__ == "__main__":
    main()
