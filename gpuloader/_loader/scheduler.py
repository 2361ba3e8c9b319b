"""Runs one plan: it has blocks built ahead on the background threads, and hands them out in order.

The training thread does all the scheduling, each time it comes for a block. So nothing polls,
and a slow consumer stops the threads simply by not asking.
"""

from __future__ import annotations

import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from gpuloader._base.allowance import AllowanceExceededError
from gpuloader._base.memory import release_unused
from gpuloader._base.workers import FETCH_THREADS, Result, Task, Workers
from gpuloader._dataset.readers import Reader
from gpuloader._loader.block import Block
from gpuloader._loader.block_tasks import BlockTasks, submit_first
from gpuloader._loader.builder import BlockBuilder
from gpuloader._loader.heavy import HeavyWindows
from gpuloader._loader.piece_tasks import TaskContext
from gpuloader._plan import Plan
from gpuloader._plan.budget import Budget

_MAX_DECODES_WITHOUT_WARNING = 4  # of one heavy window


class Scheduler:
    """Owns the threads and the device of one epoch.

    Args:
        make_frugal_reader: Makes a reader of the same rows that keeps nothing between slices. It is
            called only if some rows turn out to be too heavy.
    """

    def __init__(
        self,
        plan: Plan,
        reader: Reader,
        budget: Budget,
        builder: BlockBuilder,
        threads: int,
        make_frugal_reader: Callable[[], Reader],
    ) -> None:
        self.stats = builder.clock.stats
        self.device = builder.device
        self.delivery = builder.delivery
        self._plan = plan
        self._reader = reader
        self._budget = budget
        self._builder = builder
        self._threads = threads
        self._make_frugal_reader = make_frugal_reader
        self._workers = Workers(threads)
        self._fetchers = Workers(FETCH_THREADS)  # none starts unless a source is remote
        self._early_tasks: Iterator[Task[Block]] | None = None
        self._heavy: HeavyWindows | None = None
        self._has_warned = False
        self._is_closed = False

    def start_early(self) -> None:
        """Has the first block built while the previous epoch ends, and reads nothing beyond it."""
        tasks = self._block_tasks(self._plan, read_ahead=True, is_early=True)
        self._early_tasks = submit_first(tasks)

    def blocks(self, read_ahead: bool = True) -> Iterator[Block]:
        """Yields the plan's blocks. Without `read_ahead`, it stops after the first usual one.

        Where rows prove too heavy, all tasks are dropped and `HeavyWindows` builds a window's
        blocks. The usual way then takes over again, as if the epoch had been resumed there.
        """
        rest = self._plan
        steps = 0
        while steps < self._plan.steps_left:
            try:
                for block in self._usual_blocks(rest, read_ahead):
                    steps += len(block.sizes)
                    yield block
                return
            except AllowanceExceededError:
                pass  # go on outside the handler, so that the traceback's frames are freed
            self._drop_tasks()
            for block in self._heavy_blocks(self._plan.after(steps)):
                steps += len(block.sizes)
                yield block
            rest = self._plan.after(steps)

    def first_block(self) -> Block:
        return next(self.blocks(read_ahead=False))

    def close(self) -> None:
        """Stops the threads and, if it could wait for them, closes the device."""
        self._is_closed = True
        self._early_tasks = None  # they hold a window
        self._workers.stop()
        fetchers_ended = self._fetchers.close()
        workers_ended = self._workers.close()
        if fetchers_ended and workers_ended and not sys.is_finalizing():
            self.device.close()

    def _block_tasks(
        self, plan: Plan, read_ahead: bool, is_early: bool = False
    ) -> Iterator[Task[Block]]:
        """Chooses how the blocks get their rows, and returns a task for each block."""
        heavy_reader = self._heavy.reader if self._heavy else None
        context = TaskContext(
            plan,
            self._reader,
            self._budget,
            self._threads,
            self._workers,
            self._fetchers,
            heavy_reader,
        )
        tasks = BlockTasks(context, self._builder)
        if self._reader.can_take_ranges and self._builder.accepts_host_tables:
            return tasks.from_reader_ranges()
        gpu_table = None if self._builder.bucketing else self._reader.gpu_table
        if gpu_table is not None:
            return tasks.from_gpu_table(gpu_table)
        return tasks.from_pieces(read_ahead, is_early)

    def _usual_blocks(self, plan: Plan, read_ahead: bool) -> Iterator[Block]:
        tasks = self._early_tasks or self._block_tasks(plan, read_ahead)
        self._early_tasks = None
        # Only two at first: with padding, a block's size is not known until one has been filled.
        submitted = deque(islice(tasks, 2 if read_ahead else 1))
        while submitted:
            block = self._wait_for(submitted.popleft())
            block_bytes = block.nbytes
            self._add_to_stats(block, block_bytes)
            if read_ahead:
                max_submitted = min(self._budget.blocks_ahead(block_bytes), self._threads + 1)
                submitted.extend(islice(tasks, max(max_submitted - len(submitted), 0)))
            yield block

    def _heavy_blocks(self, plan: Plan) -> Iterator[Block]:
        if self._heavy is None:
            self._heavy = HeavyWindows(self._make_frugal_reader(), self._budget, self._builder)
        next_block: Callable[[], Block | None] = partial(next, self._heavy.blocks(plan), None)
        while block := self._wait_for(self._workers.submit(next_block)):
            if plan.shuffle:
                self._warn_of_repeated_decoding(self._heavy.times_decoded)
            self._add_to_stats(block, block.nbytes)
            yield block

    def _warn_of_repeated_decoding(self, times_decoded: int) -> None:
        if times_decoded > _MAX_DECODES_WITHOUT_WARNING and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "some lists or text take far more memory than the files' metadata says, so a "
                f"window is decoded {times_decoded} times to stay within buffer_bytes; "
                "for speed, rewrite the files with `gpuloader convert`, or call cache(path)",
                stacklevel=1,
            )

    def _drop_tasks(self) -> None:
        """Replaces the workers, which frees all tasks and the pieces that were read ahead."""
        self._workers.close()
        self._workers = Workers(self._threads)
        if self._is_closed:  # by another thread, meanwhile
            self._workers.stop()
        release_unused()

    def _add_to_stats(self, block: Block, block_bytes: int) -> None:
        self.stats.rows += sum(block.sizes)
        self.stats.bytes += block_bytes

    def _wait_for(self, task: Task[Result]) -> Result:
        with self._builder.clock.timing("wait"):
            return self._workers.result(task)
