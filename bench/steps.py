"""What `steps` and `consumed` cost, in a loop that does nothing else, and what `steps` saves.

python -m bench.steps [--rounds 15] [--steps 1000]
"""

from __future__ import annotations

import math
import random
import statistics
import time
from collections import deque
from itertools import chain, islice, repeat
from pathlib import Path

from bench.measure import make_parser, print_table
from bench.workloads import ALL_WORKLOADS, Workload
from gpuloader import Dataset
from gpuloader._kernels import load_all_kernels
from gpuloader.torch import Loader

_TIMED_EPOCHS = 6
_TIMED_STATES = 1000
_SLOWDOWN = 4  # the slower loop's step takes this many times as long as loading its batch


def seconds_per_batch(loader: Loader, epoch_batches: int) -> float:
    """Return the mean time of a batch over several epochs, and close the loader."""
    timed_batches = _TIMED_EPOCHS * epoch_batches
    with loader:
        batches = chain.from_iterable(repeat(loader))
        # The clock starts after a first epoch, so that as much has been read ahead at both ends.
        deque(islice(batches, epoch_batches), maxlen=0)
        start = time.perf_counter()
        deque(islice(batches, timed_batches), maxlen=0)
        return (time.perf_counter() - start) / timed_batches


def longest_wait(loader: Loader, epoch_batches: int, step_seconds: float) -> float:
    """Return the longest wait for a batch in the second and third epochs of a loop that sleeps."""
    waits = []
    with loader:
        batches = chain.from_iterable(repeat(loader))
        for _ in range(3 * epoch_batches):
            start = time.perf_counter()
            next(batches)
            waits.append(time.perf_counter() - start)
            time.sleep(step_seconds)
    return max(waits[epoch_batches:])


def seconds_per_state(loader: Loader, steps: int) -> float:
    """Return the mean time of `state_dict(consumed=...)` after a pass of `steps` batches."""
    with loader:
        deque(loader, maxlen=0)
        start = time.perf_counter()
        for _ in range(_TIMED_STATES):
            loader.state_dict(consumed=steps - 1)
        return (time.perf_counter() - start) / _TIMED_STATES


def measure(workload: Workload, root: Path, rounds: int, steps: int) -> dict[str, str]:
    """Return a workload's column of the table."""
    dataset = Dataset(workload.files(root))
    epoch_batches = math.ceil(len(dataset) / workload.batch_size)

    def make_loader(steps: int | None) -> Loader:
        return Loader(dataset, workload.batch_size, shuffle=True, steps=steps, device="cpu")

    # A batch's time in each round, by the setting of `steps`. None gives plain epochs.
    times: dict[int | None, list[float]] = {None: [], steps: []}
    rng = random.Random(0)
    for _ in range(rounds):
        for setting in rng.sample(list(times), len(times)):
            times[setting].append(seconds_per_batch(make_loader(setting), epoch_batches))
    ratios = [stepped / plain for stepped, plain in zip(times[steps], times[None], strict=True)]
    lower_quartile, median, upper_quartile = statistics.quantiles(ratios)
    plain_batch_seconds = statistics.median(times[None])

    state_seconds = seconds_per_state(make_loader(steps), steps)
    pass_seconds = steps * plain_batch_seconds
    step_seconds = _SLOWDOWN * plain_batch_seconds
    plain_wait = longest_wait(make_loader(None), epoch_batches, step_seconds)
    wait_with_steps = longest_wait(make_loader(steps), epoch_batches, step_seconds)
    return {
        f"time with `steps={steps}` ÷ plain epochs": f"{median:.2f}",
        "the quartiles of that": f"{lower_quartile:.2f} to {upper_quartile:.2f}",
        "a slower loop's longest wait, plain, ms": f"{plain_wait * 1e3:.0f}",
        "the same with `steps`, ms": f"{wait_with_steps * 1e3:.0f}",
        "a state with `consumed`, µs": f"{state_seconds * 1e6:.0f}",
        "one such state ÷ a pass": f"{state_seconds / pass_seconds:.3%}",
    }


def main() -> None:
    parser = make_parser(__doc__, ALL_WORKLOADS)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=1000)
    parser.set_defaults(only=["scalar", "clicks", "sessions"])
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("quartiles need at least 2 rounds")
    load_all_kernels()
    columns = {
        f"`{name}`": measure(ALL_WORKLOADS[name], options.data, options.rounds, options.steps)
        for name in options.only
    }
    print_table("Times, shuffled, from Parquet to torch tensors", columns)


if __name__ == "__main__":
    main()
