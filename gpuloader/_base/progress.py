"""Maps a function over many items on threads, with a progress bar if that takes long."""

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

# A bar appears after this long, or at once for this many items.
_QUIET_SECONDS = 2
_QUIET_ITEMS = 1000
_TASKS_AHEAD_PER_THREAD = 4

Item = TypeVar("Item")
Result = TypeVar("Result")
# Maps a function over items on a cluster, in order. The string is the label of the progress bar.
RunJobs: TypeAlias = Callable[[Callable[[Any], Any], Sequence[Any], str], Iterator[Any]]


def map_with_progress(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int, doing: str | None
) -> list[Result]:
    """Return `function(item)` for each item, in order. `doing` labels the bar, and None hides it.

    If several items fail, the error of the earliest one is raised.
    """
    results = map_on_threads(function, items, threads)
    return list(with_progress(results, len(items), doing) if doing else results)


def map_on_threads(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order, while threads work a few items ahead."""
    if threads == 1 or len(items) == 1:
        yield from map(function, items)
        return
    with closing(Workers(threads)) as workers:
        tasks = (workers.submit(partial(function, item)) for item in items)
        started = run_ahead(tasks, deque(), _TASKS_AHEAD_PER_THREAD * threads)
        yield from map(workers.result, started)


def with_progress(results: Iterable[Result], total: int | None, doing: str) -> Iterator[Result]:
    """Yield the results, and show a bar if there are many or they take long."""
    if not can_draw_bars():
        yield from results
        return
    bar: Any = None
    has_many_items = total is not None and total >= _QUIET_ITEMS
    began = monotonic()
    try:
        for done, result in enumerate(results, 1):
            if bar is not None:
                bar.update()
            elif has_many_items or monotonic() - began > _QUIET_SECONDS:
                bar = progress_bar(desc=doing, total=total, initial=done)
            yield result
    finally:
        if bar is not None:
            bar.close()


def can_draw_bars() -> bool:
    """Return whether standard error is a terminal or a notebook. In a log, a bar is noise."""
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    try:
        return is_notebook or sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is absent or closed
        return False


def progress_bar(is_wanted: bool = True, **options: Any) -> Any:
    """Return a `tqdm` bar. It is disabled if it is not wanted or bars cannot be drawn."""
    from tqdm import tqdm

    if not (is_wanted and can_draw_bars()):
        options["disable"] = True  # left unset otherwise, so that TQDM_DISABLE works
    return tqdm(leave=False, **options)


def run_ahead(tasks: Iterator[Item], running: deque[Item], count: int) -> Iterator[Item]:
    """Yield each task once the next `count` have been started.

    Drawing a task from `tasks` starts it. Those started but not yet yielded are kept in `running`.
    """
    running.extend(islice(tasks, count))
    while running:
        running.extend(islice(tasks, 1))
        yield running.popleft()
