"""Tracks where a loader is in its run, as its passes hand out batches."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from itertools import compress, repeat
from operator import length_hint
from typing import Any, Protocol, TypeVar

from gpuloader._base.stats import Stats
from gpuloader._loader.route import Route
from gpuloader._plan.state import PassCount, Position, StartingPoint

Batch = TypeVar("Batch")


class Closable(Protocol):
    """A feed or a scheduler, which must be stopped when its loader is closed."""

    def close(self) -> None: ...


class Pass:
    """The batches of one `for` loop, and how many of them have been taken.

    For a loader with `steps`, a whole pass has `steps_per_pass` batches, and `count` says where
    this one begins. Otherwise both are None, and the pass is the rest of an epoch.

    Attributes:
        steps: How many batches it gives, from where it begins.
    """

    def __init__(self, route: Route, count: PassCount | None, steps_per_pass: int | None) -> None:
        self.route = route
        self._count = count
        if count and steps_per_pass:
            self.steps = max(steps_per_pass - count.steps, 0)
        else:
            self.steps = route.first.plan.steps_left
        # `compress` uses one of these up for each batch, which counts without running Python code.
        self._tokens: Iterator[bool] = repeat(True, self.steps)

    @property
    def steps_skipped(self) -> int:
        """The number of its batches that a loaded state or `skip` has passed over."""
        if self._count:
            return self._count.steps
        return self.route.first.start.steps_done

    @property
    def taken(self) -> int:
        """The number of batches that it has given so far."""
        return self.steps - length_hint(self._tokens)

    def count_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Returns the same batches, and adds each to `taken` as it is handed over."""
        return compress(batches, self._tokens)

    def after(self, batches: int) -> Position:
        """Returns the place after so many of its batches."""
        position = self.route.after(batches)
        if self._count is None:
            return position
        count = PassCount(self._count.number, self._count.steps + batches)
        return position._replace(pass_count=count)

    def next_start_after(self, batches: int) -> Position:
        """Returns where the next pass starts, if this one stops after so many batches."""
        if self._count is None:
            return Position(epoch=self.route.first.start.epoch + 1)
        count = PassCount(self._count.number + 1, steps=0)
        return self.route.after(batches)._replace(pass_count=count)

    @property
    def next_start(self) -> Position:
        """Where the next pass starts, if this one is read to its end."""
        return self.next_start_after(self.steps)


class Cursor:
    """All the mutable state of a loader. The loaders that `map` derives from it share this.

    Attributes:
        upcoming: Where the next pass starts, if the current one is read to its end.
        current: The pass that has begun and not run out, if any. The state is a place in it.
        unconsumed: The pass whose batches a consumer may still hold, even if it has run out.
        running: The feeds and schedulers that may still have threads.
    """

    def __init__(self, upcoming: StartingPoint) -> None:
        self.upcoming = upcoming
        self.current: Pass | None = None
        self.unconsumed: Pass | None = None
        self.has_started = False
        self.has_warned_of_abandoned_pass = False
        self.stats = Stats()
        self.running: weakref.WeakSet[Closable] = weakref.WeakSet()
        self.gpus_used: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursor, (self.next_start,)

    @property
    def next_start(self) -> StartingPoint:
        """Where the next pass starts, if the current one goes no further."""
        current = self.current
        return current.next_start_after(current.taken) if current else self.upcoming

    @property
    def is_pass_abandoned(self) -> bool:
        """Whether the current pass has batches that were not taken."""
        # A loop that counts steps takes the last batch and asks for no more. That is whole too.
        return self.current is not None and self.current.taken < self.current.steps

    def catch_up(self) -> None:
        """Learns what copies of the loader in other processes have done, if there can be any."""

    def move_to(self, start: StartingPoint) -> None:
        """Makes the next pass begin at `start`, and forgets the current one."""
        self.upcoming = start
        self.current = None
        self.unconsumed = None

    def begin(self, new_pass: Pass) -> None:
        self.upcoming = new_pass.next_start
        self.current = new_pass
        self.unconsumed = new_pass

    def end(self, finished_pass: Pass) -> None:
        if self.current is finished_pass:
            self.current = None

    def undo(self, probe: Pass) -> None:
        """Makes the next pass start where `probe` did, if nothing has happened since that began."""
        if self.current is probe:
            self.move_to(probe.after(0))

    def note_stats(self, stats: Stats) -> None:
        self.stats = stats
