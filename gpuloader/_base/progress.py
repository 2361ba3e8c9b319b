"""Whole-dataset passes: a function over many items, on threads, with a bar if that takes long."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any, TypeAlias, TypeVar

from gpuloader._base.workers import Workers

_QUIET_SECONDS = 2
_QUIET_ITEMS = 1000

Item = TypeVar("Item")
Result = TypeVar("Result")
# Takes a job, its items and a label for the bar. It runs them on a cluster, and keeps their order.
RunJobs: TypeAlias = Callable[[Callable[[Any], Any], Sequence[Any], str], Iterator[Any]]


def map_with_progress(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int, doing: str | None
) -> list[Result]:
    """The results in order. The error that is raised is that of the earliest item."""
    results = on_threads(function, items, threads)
    return list(with_progress(results, len(items), doing) if doing else results)


def on_threads(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> Iterator[Result]:
    """The results in order, worked out a few ahead."""
    if threads == 1 or len(items) == 1:
        yield from map(function, items)
        return
    with closing(Workers(threads)) as workers:
        tasks = (workers.submit(partial(function, item)) for item in items)
        yield from map(workers.result, ahead(tasks, deque(), 4 * threads))


def with_progress(results: Iterable[Result], total: int | None, doing: str) -> Iterator[Result]:
    bar: Any = None
    began = monotonic()
    try:
        for done, result in enumerate(results, 1):
            if bar is not None:
                bar.update()
            elif (total or 0) >= _QUIET_ITEMS or monotonic() - began > _QUIET_SECONDS:
                from tqdm import tqdm

                bar = tqdm(desc=doing, total=total, initial=done, leave=False)
            yield result
    finally:
        if bar is not None:
            bar.close()


def ahead(tasks: Iterator[Item], running: deque[Item], count: int) -> Iterator[Item]:
    """Each of `tasks`, once `count` more have been started. Those wait in `running`."""
    running.extend(islice(tasks, count))
    while running:
        running.extend(islice(tasks, 1))
        yield running.popleft()
