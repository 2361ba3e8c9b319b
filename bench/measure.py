"""Timing contenders against each other, and printing the result."""

from __future__ import annotations

import argparse
import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

DEFAULT_DATA = Path(__file__).with_name("data")


Contender = Callable[[], Iterable[Any]]


class Seconds(NamedTuple):
    warm: float
    cold: float


def parser_for(doc: str, cases: Collection[str]) -> argparse.ArgumentParser:
    """With the options that every benchmark over files has."""
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--data", type=Path, default=DEFAULT_DATA, help="where the files are kept")
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    return parser


def clock(contender: Contender) -> float:
    began = time.perf_counter()
    deque(contender(), maxlen=1)  # holds the latest batch, as a loop variable does
    return time.perf_counter() - began


def race(contenders: dict[str, Contender], rounds: int) -> dict[str, Seconds]:
    runs: dict[str, list[Seconds]] = {name: [] for name in contenders}
    turns = random.Random(0)
    for _ in range(rounds):
        for name in turns.sample(list(contenders), len(contenders)):
            three = [clock(contenders[name]) for _ in range(3)]
            runs[name].append(Seconds(warm=min(three), cold=three[0]))
    return {name: Seconds(*map(statistics.median, zip(*runs[name], strict=True))) for name in runs}


def print_table(title: str, columns: dict[str, dict[str, str]]) -> None:
    """Markdown, ready for the docs."""
    if not columns:
        return
    rows = [["", *columns], ["---", *("--:" for _ in columns)]]
    for label in next(iter(columns.values())):
        rows.append([label, *(column[label] for column in columns.values())])
    print(f"\n{title}\n")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows), flush=True)
