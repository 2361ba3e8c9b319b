"""Supplies the batches of one epoch, or of one epoch after another with no wait between them."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from gpuloader._base.stats import Stats
from gpuloader._loader.block import Block
from gpuloader._loader.cursor import Pass
from gpuloader._loader.planner import PlannedEpoch
from gpuloader._loader.route import Route
from gpuloader._loader.scheduler import Scheduler
from gpuloader._plan.state import Position

# Blocks keep up with the loop if it waits for at most this fraction of the time it spends on them.
_MAX_WAITING_FRACTION = 0.1


class _StartedEpoch(NamedTuple):
    """An epoch's plan, and the scheduler that runs it."""

    planned: PlannedEpoch
    scheduler: Scheduler


class Feed:
    """Turns the blocks of a route's epochs into `batches`. Making it starts the first epoch.

    Args:
        start_epoch: Makes the scheduler of an epoch.
        batches_of: Cuts a block into batches.
        note_use: Is called before a block's first batch, and after its last.
        note_stats: Is given the stats of each epoch as that begins.
        is_endless: Whether to go on from each epoch to the next.
    """

    def __init__(
        self,
        route: Route,
        start_epoch: Callable[[PlannedEpoch], Scheduler],
        batches_of: Callable[[Block], Iterable[Any]],
        note_use: Callable[[Scheduler, Block], None],
        note_stats: Callable[[Stats], None],
        is_endless: bool,
    ) -> None:
        self._route = route
        self._start_epoch = start_epoch
        self._batches_of = batches_of
        self._note_use = note_use
        self._note_stats = note_stats
        self._is_endless = is_endless
        # The epoch that is being handed out, and the next once that has started.
        self._epochs = [_StartedEpoch(route.first, start_epoch(route.first))]
        self._seconds_waiting = 0.0
        self._seconds_in_loop = 0.0
        self.is_closed = False
        self.batches: Iterator[Any] = chain.from_iterable(self._batches_by_block())

    def close(self) -> None:
        self.is_closed = True
        self.batches = iter(())
        for epoch in list(self._epochs):
            epoch.scheduler.close()

    def _batches_by_block(self) -> Iterator[Iterable[Any]]:
        while True:
            planned, scheduler = self._epochs[0]
            self._note_stats(scheduler.stats)
            steps_left = planned.plan.steps_left
            for block in self._measure_waits(scheduler.blocks()):
                # In an epoch's last window, the memory for the window after it is free.
                is_last_window = steps_left <= planned.plan.last_window_steps
                if self._is_endless and is_last_window and self._keeps_up:
                    self._start_next_epoch()
                steps_left -= len(block.sizes)
                batches = self._batches_of(block)
                self._note_use(scheduler, block)
                yield batches
                self._note_use(scheduler, block)
            if not self._is_endless:
                return
            self._start_next_epoch()
            self._epochs.pop(0)
            scheduler.close()

    @property
    def _keeps_up(self) -> bool:
        """Whether the loop rarely waits. If it does, work on the next epoch would slow this one."""
        return self._seconds_waiting <= _MAX_WAITING_FRACTION * self._seconds_in_loop

    def _measure_waits(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Yields the blocks, and adds up the time spent waiting for them and using them.

        The wait for an epoch's first block is not counted, since an early start removes it.
        """
        asked_at = None
        for block in blocks:
            given_at = time.perf_counter()
            if asked_at is not None:
                self._seconds_waiting += given_at - asked_at
            yield block
            asked_at = time.perf_counter()
            self._seconds_in_loop += asked_at - given_at

    def _start_next_epoch(self) -> None:
        """Starts the epoch after the current one, unless it has started already."""
        if len(self._epochs) > 1:
            return
        current_epoch = self._epochs[0].planned.start.epoch
        planned = self._route.plan(Position(epoch=current_epoch + 1))
        scheduler = self._start_epoch(planned)
        self._epochs.append(_StartedEpoch(planned, scheduler))
        if self.is_closed:  # by another thread, meanwhile
            scheduler.close()
        scheduler.start_early()


class _FeedInUse(NamedTuple):
    """A feed, the latest pass to draw on it, and the settings and process that it was made in."""

    feed: Feed
    latest_pass: Pass
    settings: Hashable
    pid: int


class FeedKeeper:
    """Keeps the feed of a loader with `steps` between passes, for the next to go on with."""

    def __init__(self) -> None:
        self._kept: _FeedInUse | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return FeedKeeper, ()

    def __del__(self) -> None:
        if self._kept:
            self._kept.feed.close()

    def keep(self, feed: Feed, latest_pass: Pass, settings: Hashable) -> None:
        self._kept = _FeedInUse(feed, latest_pass, settings, os.getpid())

    def take(self, start: Position, settings: Hashable) -> Feed | None:
        """Returns the feed, if its next batch is the one at `start` and its `settings` match."""
        kept = self._kept
        self._kept = None
        if kept is None:
            return None
        if kept.latest_pass.taken < kept.latest_pass.steps:
            return None  # that pass still owns the feed, and will close it
        is_at_start = kept.latest_pass.next_start == start
        has_same_settings = kept.settings == settings and kept.pid == os.getpid()
        if is_at_start and has_same_settings and not kept.feed.is_closed:
            return kept.feed
        kept.feed.close()
        return None
