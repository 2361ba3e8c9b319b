"""Where a pass's time goes."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

STAGES = "read", "decode", "gather", "transform", "transfer"


class _Running(threading.local):
    clock: Clock | None = None
    inner = 0.0  # the seconds of the stages inside the present one


_running = _Running()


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
        self.stats, self.nvtx, self.lock = Stats(), nvtx, threading.Lock()

    def timing(self, stage: str) -> _Stage:
        """Time in a stage within it counts for that one alone."""
        return _Stage(self, stage)


class _Stage:
    __slots__ = ("_began", "_clock", "_earlier", "_name", "_outer")

    def __init__(self, clock: Clock, name: str) -> None:
        self._clock, self._name = clock, name

    def __enter__(self) -> None:
        self._outer, self._earlier = _running.clock, _running.inner
        _running.clock, _running.inner, self._began = self._clock, 0.0, perf_counter()
        if self._clock.nvtx:
            self._clock.nvtx.RangePush(f"gpuloader {self._name}")

    def __exit__(self, *exception: object) -> None:
        clock = self._clock
        if clock.nvtx:
            clock.nvtx.RangePop()
        spent = perf_counter() - self._began
        with clock.lock:
            vars(clock.stats)[self._name] += spent - _running.inner
        _running.clock, _running.inner = self._outer, self._earlier + spent


def current_clock() -> Clock | None:
    """That of the pass that this thread works for, if there is one."""
    return _running.clock


def timing(stage: str, clock: Clock | None = None) -> AbstractContextManager[None]:
    """On `clock`, or else on the current one."""
    clock = clock or _running.clock
    return clock.timing(stage) if clock else nullcontext()


def note_fallbacks(reasons: Mapping[str, str]) -> None:
    if _running.clock:
        _running.clock.stats.fallbacks.update(reasons)
