"""What the benchmarks share: their options, timing contenders, and printing tables."""

from __future__ import annotations

import argparse
import multiprocessing
import multiprocessing.pool
import random
import statistics
import time
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

DEFAULT_DATA = Path(__file__).with_name("data")
RUNS_PER_ROUND = 3

# A function to be timed. The time includes iterating over what it returns.
Contender = Callable[[], Iterable[Any]]
# The text of a table's cells, by column heading and then by row label.
Cells = dict[str, dict[str, str]]


class Seconds(NamedTuple):
    """A contender's time: `warm` is the best run of a round, and `cold` is the first."""

    warm: float
    cold: float


class Comparison(NamedTuple):
    """Two ways to do the same work, and the label of the row that compares their speeds."""

    label: str
    ours: Contender
    theirs: Contender

    def speedup(self, rounds: int) -> float:
        """Time both, and return our warm speed divided by theirs."""
        seconds = warm_seconds({"ours": self.ours, "theirs": self.theirs}, rounds)
        return seconds["theirs"] / seconds["ours"]


def make_parser(docstring: str, cases: Collection[str]) -> argparse.ArgumentParser:
    """Return a parser with the options that every benchmark over files has."""
    parser = argparse.ArgumentParser(description=docstring.splitlines()[0])
    parser.add_argument("--data", type=Path, default=DEFAULT_DATA, help="where the files are kept")
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    return parser


def ignore_read_only_warning() -> None:
    """Silence torch's warning about Arrow's read-only buffers, which the hand loops wrap."""
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def fresh_process_pool() -> multiprocessing.pool.Pool:
    """Return a pool that runs each task in a new process, one at a time."""
    return multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)


def time_once(contender: Contender) -> float:
    """Return the seconds that it takes to call a contender and exhaust its result."""
    start = time.perf_counter()
    deque(contender(), maxlen=1)  # holds the latest batch, as a loop variable does
    return time.perf_counter() - start


def race(contenders: dict[str, Contender], rounds: int) -> dict[str, Seconds]:
    """Return each contender's median times. They take turns in a new order in each round."""
    warm: dict[str, list[float]] = {name: [] for name in contenders}
    cold: dict[str, list[float]] = {name: [] for name in contenders}
    rng = random.Random(0)
    for _ in range(rounds):
        for name in rng.sample(list(contenders), len(contenders)):
            runs = [time_once(contenders[name]) for _ in range(RUNS_PER_ROUND)]
            warm[name].append(min(runs))
            cold[name].append(runs[0])
    return {
        name: Seconds(warm=statistics.median(warm[name]), cold=statistics.median(cold[name]))
        for name in contenders
    }


def warm_seconds(contenders: dict[str, Contender], rounds: int) -> dict[str, float]:
    """Race the contenders, and return only their warm times."""
    return {name: seconds.warm for name, seconds in race(contenders, rounds).items()}


def add_row(columns: Cells, label: str, row: dict[str, str]) -> None:
    """Add a row, which is given by column heading, to a table."""
    for heading, cell in row.items():
        columns.setdefault(heading, {})[label] = cell


def print_table(title: str, columns: Cells) -> None:
    """Print a table as Markdown, ready for the docs. Its rows are those of the first column."""
    if not columns:
        return
    header = ["", *columns]
    alignments = ["---"] + ["--:"] * len(columns)
    rows = [header, alignments]
    first_column = next(iter(columns.values()))
    for label in first_column:
        rows.append([label, *(column[label] for column in columns.values())])
    print(f"\n{title}\n")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows), flush=True)
