"""Runs a loader in the workers of a `DataLoader`, and keeps it in step with its copies there.

Workers are handed a copy, by a fork or a pickle, and the original is never iterated. So just before
either, the original catches up with what earlier workers have done. Worker 0 reports that when it
is asked for its first batch, which is only after all its siblings have been started.
"""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import torch

from gpuloader._base.cores import cores_for_rank
from gpuloader._loader.adapter import FrameworkLoader
from gpuloader._loader.cursor import Cursor
from gpuloader._loader.feed import FeedKeeper
from gpuloader._loader.ranks import Ranks, detect_ranks
from gpuloader._plan.state import PassStart, StartingPoint

from ._torch_callers import Callers

# The indices of the integers that a cursor shares with its copies in workers.
_NEXT_PASS = 0  # from the workers: the pass after the one that they last began, or 0 for no news
_MOVES = 1  # from the original: how often it has been moved
_MOVED_TO = 2  # from the original: the pass that it was last moved to the start of
_MID_EPOCH = -1  # in `_MOVED_TO`, for a place that persistent workers cannot follow


@dataclass
class WorkerPass:
    """A worker's part of the pass that begins at `start`, and how many batches it has given."""

    start: StartingPoint
    taken: int


class SharedCursor(Cursor):
    """The torch loader's cursor, which talks to its copies in workers through shared memory.

    Attributes:
        ranks, callers: What the original found when it was last copied. A spawned worker has no
            process group to ask, nor the original's call stack.
        trainer_epoch: The latest epoch that Lightning has announced.
        loaded_trainer_epoch: That of a loaded state, until the loader is moved again.
        worker_pass: In a worker, its latest pass.
        loaded_worker_steps: In a worker, how many batches to skip in its next pass, after a resume.
        was_run_by_workers: Whether workers ran the latest pass, so that the state is unknown.
    """

    def __init__(self, upcoming: StartingPoint) -> None:
        super().__init__(upcoming)
        self.ranks = Ranks(0, 1)
        self.callers = Callers()
        self.trainer_epoch: int | None = None
        self.loaded_trainer_epoch: int | None = None
        self.worker_pass: WorkerPass | None = None
        self.loaded_worker_steps = 0
        self.was_run_by_workers = False
        self._shared: torch.Tensor | None = None
        self._owner_pid = os.getpid()
        self._moves = 0
        _CURSORS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        self.before_copying()
        attributes = {
            "ranks": self.ranks,
            "callers": self.callers,
            "_shared": self._shared,
            "_moves": self._moves,
            "_owner_pid": 0,  # the copy does not own the shared memory
        }
        return SharedCursor, (self.upcoming,), attributes

    def before_copying(self) -> None:
        """Records what a worker will need. It is called before each fork and each pickle."""
        if is_in_worker():
            return
        self.catch_up()
        self.ranks = detect_ranks()
        self.callers = Callers.from_stack()
        if self._shared is None:
            self._shared = torch.tensor([0, self._moves, 0], device="cpu").share_memory_()

    def catch_up(self) -> None:
        if is_in_worker():
            return
        if self._owner_pid != os.getpid():  # the memory is another rank's, or a pickled loader's
            self._owner_pid = os.getpid()
            self._shared = None
        if self._shared is None:
            return
        if next_pass := int(self._shared[_NEXT_PASS]):
            self._shared.numpy()[_NEXT_PASS] = 0
            self.was_run_by_workers = True
            super().move_to(PassStart(next_pass))

    def move_to(self, start: StartingPoint) -> None:
        self.catch_up()
        super().move_to(start)
        self.loaded_trainer_epoch = None
        if is_in_worker():
            return
        self.was_run_by_workers = False
        self._moves += 1
        if self._shared is not None:
            shared = self._shared.numpy()
            shared[_MOVED_TO] = _number_for_workers(start)
            shared[_MOVES] = self._moves

    def begin_worker_pass(self) -> WorkerPass:
        """Returns a worker's next pass. A persistent worker follows the original's `set_epoch`."""
        assert self._shared is not None
        shared = self._shared.tolist()
        is_persistent = self.worker_pass is not None
        if is_persistent and shared[_MOVES] != self._moves:
            self._moves = shared[_MOVES]
            self.upcoming = PassStart(shared[_MOVED_TO])
        self.worker_pass = WorkerPass(self.upcoming, taken=self.loaded_worker_steps)
        self.loaded_worker_steps = 0
        self.upcoming = PassStart(self.upcoming.pass_number + 1)
        return self.worker_pass

    def report_pass(self, start: StartingPoint) -> None:
        """Tells the original, from a worker, that the pass at `start` has begun."""
        assert self._shared is not None
        self._shared.numpy()[_NEXT_PASS] = start.pass_number + 1


class WorkerAwareLoader(FrameworkLoader):
    """A base class that runs a pass either in this process or in a `DataLoader`'s workers."""

    _cursor_class = SharedCursor
    _cursor: SharedCursor
    _pins_memory: bool

    def _pass_in_this_process(self) -> Iterator[Any]:
        self._cursor.catch_up()
        self._cursor.was_run_by_workers = False
        return self._new_pass()

    def _pass_in_worker(
        self, worker_pass: WorkerPass, worker_id: int, num_workers: int
    ) -> Generator[Any, None, None]:
        """Yields this worker's part of the rank's batches."""
        cursor = self._cursor
        if worker_pass.start.pass_number == _MID_EPOCH:
            raise RuntimeError(
                "persistent workers cannot follow a loaded state; make a new DataLoader"
            )
        self._refuse_second_sharding(cursor.callers, cursor.ranks)
        if worker_id == 0:
            cursor.callers.warn_of_hidden_state()
            cursor.report_pass(worker_pass.start)
        loader = self._copy_for_worker(worker_pass.start)
        loader._threads = self._threads or max(cores_for_rank() // num_workers, 1)

        # The worker skips some of the pass's batches, and then takes `[first:stop:stride]`.
        steps = loader._next_pass().steps
        if self._planner.shuffle:
            # Each worker takes consecutive batches, and reads only those.
            skipped = steps * worker_id // num_workers + worker_pass.taken
            end_step = steps * (worker_id + 1) // num_workers
            first = 0
            stride = 1
        else:
            # Workers take turns. To keep the file order, each must read it all and keep its turns.
            skipped = worker_pass.taken * num_workers
            end_step = steps
            first = worker_id
            stride = num_workers
        stop = max(end_step - skipped, 0)
        loader.skip(skipped)
        route = loader._route()

        def epochs_and_steps() -> Iterator[tuple[int, int]]:
            return islice(route.epochs_and_steps(), first, stop, stride)

        # The functions of `map` run only on the batches that this worker keeps.
        unmapped = copy.copy(loader)
        unmapped._map_functions = ()
        with closing(unmapped._new_pass()) as batches:
            kept = islice(batches, first, stop, stride)
            for batch in loader._apply_maps(kept, epochs_and_steps, gpu=None):
                worker_pass.taken += 1
                yield batch

    def _copy_for_worker(self, start: StartingPoint) -> Self:
        """Returns a copy that loads the rank's pass from `start`, on the host."""
        loader = copy.copy(self)
        loader._cursor = SharedCursor(start)
        loader._feed_keeper = FeedKeeper()
        loader._given_ranks = self._given_ranks or self._cursor.ranks
        loader._given_device = self._given_device or "cpu"  # CUDA does not survive a fork
        loader._pins_memory = False
        return loader

    def _refuse_second_sharding(self, callers: Callers, ranks: Ranks) -> None:
        if callers.is_accelerate and not self._given_ranks and ranks.world_size > 1:
            raise RuntimeError(
                "Accelerate would shard this loader's batches again, and drop rows; pass the "
                "loader itself to accelerator.prepare, not a DataLoader around it"
            )


def is_in_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def _number_for_workers(start: StartingPoint) -> int:
    """Returns a place as the one integer that goes into `_MOVED_TO`."""
    if isinstance(start, PassStart):
        return start.pass_number
    return _MID_EPOCH if start.legs else start.epoch


_CURSORS: weakref.WeakSet[SharedCursor] = weakref.WeakSet()


def _before_fork() -> None:
    for cursor in list(_CURSORS):
        cursor.before_copying()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
