"""Whole-dataset passes: a function over many items, on threads, with a bar if that takes long."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any, TypeVar

from gpuloader.workers import Workers

_QUIET_SECONDS = 2
_QUIET_ITEMS = 1000

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_with_progress(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int, doing: str
) -> list[Result]:
    """The results in order. The error that is raised is that of the earliest item."""
    results: list[Result] = []
    bar: Any = None
    began, workers = monotonic(), Workers(threads)
    try:
        inline = threads == 1 or len(items) == 1
        for result in map(function, items) if inline else _ahead(workers, function, items, threads):
            results.append(result)
            if bar is not None:
                bar.update()
            elif len(items) >= _QUIET_ITEMS or monotonic() - began > _QUIET_SECONDS:
                from tqdm import tqdm

                bar = tqdm(desc=doing, total=len(items), initial=len(results), leave=False)
    finally:
        workers.close()
        if bar is not None:
            bar.close()
    return results


def _ahead(
    workers: Workers, function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> Iterator[Result]:
    tasks = (workers.submit(partial(function, item)) for item in items)
    running = deque(islice(tasks, 4 * threads))
    while running:
        running.extend(islice(tasks, 1))
        yield workers.result(running.popleft())
