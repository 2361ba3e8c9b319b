"""Whole-dataset passes: a function over many items, on threads, with a bar if that takes long."""

from __future__ import annotations

import sys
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
        yield from map(workers.result, run_ahead(tasks, deque(), 4 * threads))


def with_progress(results: Iterable[Result], total: int | None, doing: str) -> Iterator[Result]:
    """Pass the results on, and show a bar if there are many or they take long."""
    if not can_draw_bars():
        yield from results
        return
    bar: Any = None
    began = monotonic()
    try:
        for done, result in enumerate(results, 1):
            if bar is not None:
                bar.update()
            elif (total or 0) >= _QUIET_ITEMS or monotonic() - began > _QUIET_SECONDS:
                bar = progress_bar(desc=doing, total=total, initial=done)
            yield result
    finally:
        if bar is not None:
            bar.close()


def can_draw_bars() -> bool:
    """Whether standard error is a terminal or a notebook. In a pipe or a log, a bar is noise."""
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    try:
        return is_notebook or sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is absent or closed
        return False


def progress_bar(is_wanted: bool = True, **options: Any) -> Any:
    """A `tqdm` bar, which draws nothing unless it `can_draw_bars`."""
    from tqdm import tqdm

    if not (is_wanted and can_draw_bars()):
        options["disable"] = True  # left unset otherwise, so that TQDM_DISABLE works
    return tqdm(leave=False, **options)


def run_ahead(tasks: Iterator[Item], running: deque[Item], count: int) -> Iterator[Item]:
    """Each of `tasks`, once `count` more have been started. Those wait in `running`."""
    running.extend(islice(tasks, count))
    while running:
        running.extend(islice(tasks, 1))
        yield running.popleft()
