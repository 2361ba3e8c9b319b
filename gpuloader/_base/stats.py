"""Where a pass's time goes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeVar

STAGES = "read", "decode", "gather", "transform", "transfer"

Function = TypeVar("Function", bound=Callable[..., Any])

_running = threading.local()  # `clock`, and `inner`: the seconds of the stages inside this one


@dataclass(kw_only=True)
class Stats:
    """Totals for a pass so far. The stages are in seconds, summed over the background threads.

    Attributes:
        rows, bytes: In the batches that are ready or handed over.
        read: Waiting for bytes from a disk or a network, and checking a cache's.
        decode: Decompressing and converting. Arrow's own reads of local files count here.
        gather: Shuffling, and cutting into batches.
        transform: In `map` and in the loader's `transforms`.
        transfer: Copying to a GPU, and waiting for it to finish decoding.
        wait: For which the loop stood waiting. Near zero, it means that the loader keeps up.
        fallbacks: The Parquet columns that Arrow decoded in the place of our faster decoder, each
            with the reason.

    >>> batches = list(loader := Loader({"x": [1, 2, 3]}, 2))
    >>> loader.stats.rows, loader.stats.bytes
    (3, 24)
    """

    rows: int = 0
    bytes: int = 0
    read: float = 0.0
    decode: float = 0.0
    gather: float = 0.0
    transform: float = 0.0
    transfer: float = 0.0
    wait: float = 0.0
    fallbacks: dict[str, str] = field(default_factory=dict)


class Clock:
    """With CuPy's `nvtx`, each stage is also a range in Nsight."""

    def __init__(self, nvtx: Any = None) -> None:
        self.stats, self._nvtx, self._lock = Stats(), nvtx, threading.Lock()

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Time in a stage within it counts for that one alone."""
        outer, earlier = getattr(_running, "clock", None), getattr(_running, "inner", 0.0)
        _running.clock, _running.inner, began = self, 0.0, perf_counter()
        if self._nvtx:
            self._nvtx.RangePush(f"gpuloader {stage}")
        try:
            yield
        finally:
            if self._nvtx:
                self._nvtx.RangePop()
            spent = perf_counter() - began
            with self._lock:
                setattr(self.stats, stage, getattr(self.stats, stage) + spent - _running.inner)
            _running.clock, _running.inner = outer, earlier + spent


def timing(stage: str) -> AbstractContextManager[None]:
    """On the clock of the pass that this thread works for, if there is one."""
    clock: Clock | None = getattr(_running, "clock", None)
    return clock.timing(stage) if clock else nullcontext()


def on_this_clock(stage: str) -> Callable[[Function], Function]:
    """A decorator for work that this thread may hand to another, which is timed as its own."""
    clock: Clock | None = getattr(_running, "clock", None)
    return clock.timing(stage) if clock else lambda function: function


def note_fallbacks(reasons: Mapping[str, str]) -> None:
    """In the stats of the pass that this thread works for, if there is one."""
    if clock := getattr(_running, "clock", None):
        clock.stats.fallbacks.update(reasons)
