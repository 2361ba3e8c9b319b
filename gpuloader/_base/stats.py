"""Measures how long each stage of a pass takes."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

STAGES = "read", "decode", "gather", "transform", "transfer"


class _ThreadTiming(threading.local):
    """The state of the stage that this thread is timing."""

    clock: Clock | None = None
    nested_seconds = 0.0  # spent so far in stages inside the current one


_this_thread = _ThreadTiming()


@dataclass(kw_only=True)
class Stats:
    """Totals for a pass so far. The stages are in seconds, summed over the background threads.

    Attributes:
        rows, bytes: The size of the batches that are ready or handed over.
        read: Waiting for bytes from a disk or a network, and checking a cache's.
        decode: Decompressing and converting. Arrow's own reads of local files count here.
        gather: Shuffling, and cutting into batches.
        transform: Running `map` and the loader's `transforms`.
        transfer: Copying to a GPU, and waiting for it to finish decoding.
        wait: How long the loop waited for batches. Near zero, it means that the loader keeps up.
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
    """Adds the time of each stage to the `Stats` of one pass.

    Given CuPy's `nvtx` module, it also marks each stage as a range in Nsight.
    """

    def __init__(self, nvtx: Any = None) -> None:
        self.stats = Stats()
        self.nvtx = nvtx
        self.lock = threading.Lock()

    def timing(self, stage: str) -> _StageTimer:
        """Time a `with` statement as `stage`. Time in a nested stage counts only for that one."""
        return _StageTimer(self, stage)


class _StageTimer:
    """The context manager that times one stage."""

    __slots__ = ("_began", "_clock", "_outer_clock", "_outer_nested_seconds", "_stage")

    def __init__(self, clock: Clock, stage: str) -> None:
        self._clock = clock
        self._stage = stage

    def __enter__(self) -> None:
        self._outer_clock = _this_thread.clock
        self._outer_nested_seconds = _this_thread.nested_seconds
        _this_thread.clock = self._clock
        _this_thread.nested_seconds = 0.0
        self._began = perf_counter()
        if self._clock.nvtx:
            self._clock.nvtx.RangePush(f"gpuloader {self._stage}")

    def __exit__(self, *exception: object) -> None:
        clock = self._clock
        if clock.nvtx:
            clock.nvtx.RangePop()
        seconds = perf_counter() - self._began
        with clock.lock:
            vars(clock.stats)[self._stage] += seconds - _this_thread.nested_seconds
        _this_thread.clock = self._outer_clock
        _this_thread.nested_seconds = self._outer_nested_seconds + seconds


def current_clock() -> Clock | None:
    """Return the clock of the pass that this thread works for, if there is one."""
    return _this_thread.clock


def timing(stage: str, clock: Clock | None = None) -> AbstractContextManager[None]:
    """Time a stage on `clock`, or else on this thread's. Without either, nothing is timed."""
    clock = clock or _this_thread.clock
    return clock.timing(stage) if clock else nullcontext()


def note_fallbacks(reasons: Mapping[str, str]) -> None:
    """Record, by column name, why Arrow decoded some columns in the current pass."""
    if _this_thread.clock:
        _this_thread.clock.stats.fallbacks.update(reasons)
