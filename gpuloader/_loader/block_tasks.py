"""Submits the tasks that build a plan's blocks, window by window."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from gpuloader._base.workers import FETCH_THREADS, Task
from gpuloader._loader.block import Block
from gpuloader._loader.builder import BlockBuilder, JoinedWindow, StagedPiece
from gpuloader._loader.piece_tasks import Piece, PieceQueue, TaskContext
from gpuloader._plan import Window
from gpuloader._plan.legs import RangeChain
from gpuloader._table import AnyTable, TensorTable


class BlockTasks:
    """The tasks for one plan. Each method yields a task for each block, in order.

    A task is submitted only when it is asked for, along with those that it depends on.
    """

    def __init__(self, context: TaskContext, builder: BlockBuilder) -> None:
        self._context = context
        self._builder = builder
        self._workers = context.workers
        self._fragments: list[Task[TensorTable]] = []  # of the next batch, from earlier windows

    def from_reader_ranges(self) -> Iterator[Task[Block]]:
        """Has the reader gather each block's rows, as a global shuffle of a cache can."""
        reader_rows = self._reader_rows()
        for window in self._context.plan.windows():
            (batches,) = window.blocks  # the reader shuffles, so the plan goes in order
            ranges = list(reader_rows.between(window.start, window.stop))
            take_rows = partial(self._context.reader.take_ranges, ranges)
            yield self._workers.submit(partial(self._builder.take, take_rows, batches))

    def from_gpu_table(self, table: TensorTable) -> Iterator[Task[Block]]:
        """Gathers blocks from a table on a GPU. A window only lists its ranges of that table."""
        staged = self._workers.submit(partial(self._builder.stage, iter([table])))
        reader_rows = self._reader_rows()
        for window in self._context.plan.windows():
            ranges = list(reader_rows.between(window.start, window.stop))
            join = partial(self._builder.join_runs, ranges, window.order)
            yield from self._gather_blocks(window, self._workers.submit(join, [staged]))

    def from_pieces(self, read_ahead: bool, is_early: bool) -> Iterator[Task[Block]]:
        """Decodes the plan's slices into pieces, and builds the blocks from those.

        If it `is_early`, reading ahead starts only when the second block is asked for.
        """
        if self._context.plan.shuffle:
            staged_pieces = PieceQueue(self._context, self._builder.stage)
            return self._fill_windows(staged_pieces, self._shuffle_window, read_ahead, is_early)
        pieces = PieceQueue(self._context, self._builder.read)
        return self._fill_windows(pieces, self._copy_window, read_ahead, is_early)

    def _reader_rows(self) -> RangeChain:
        """Returns the reader's number for each row of the plan's slices."""
        first_rows = self._context.reader.first_rows.tolist()
        return RangeChain(
            range(first_rows[partition] + start, first_rows[partition] + stop)
            for partition, start, stop in self._context.plan.slices()
        )

    def _fill_windows(
        self,
        pieces: PieceQueue[Piece],
        build_blocks: Callable[[Window, list[Task[Piece]], int], Iterator[Task[Block]]],
        read_ahead: bool,
        is_early: bool,
    ) -> Iterator[Task[Block]]:
        unfinished: list[Task[Block]] = []  # of the previous window
        for window in self._context.plan.windows():
            if window.order is not None and window.start > 0:
                # What is read from now on takes the previous window's memory, so it must wait
                # until that window's blocks are built.
                pieces.set_barrier(self._workers.submit(_do_nothing, unfinished, urgent=True))
            unfinished = []

            pieces.drop_before(window.start)
            inputs = pieces.tasks_until(window.stop)
            skip = window.start - pieces.first_position
            # The first block goes before the read-ahead, which could otherwise take every thread.
            tasks = submit_first(build_blocks(window, inputs, skip))
            if is_early:
                is_early = False
                unfinished += yield from _track_unfinished(islice(tasks, 1))
            if read_ahead:
                self._read_ahead(pieces, window, len(inputs))
            unfinished += yield from _track_unfinished(tasks)

    def _read_ahead(self, pieces: PieceQueue[Piece], window: Window, window_pieces: int) -> None:
        """Reads the whole next window for a shuffle. In order, it only keeps the threads busy."""
        context = self._context
        next_window_rows = max(context.budget.window_rows, window.stop - window.start)
        max_pieces = math.inf
        if window.order is None:
            max_pieces = window_pieces + context.threads + 1
            if context.fetchers.has_started:
                max_pieces += FETCH_THREADS
        pieces.read_ahead(window.stop + next_window_rows, max_pieces)

    def _copy_window(
        self, window: Window, pieces: list[Task[AnyTable]], skip: int
    ) -> Iterator[Task[Block]]:
        for batches in window.blocks:
            copy = partial(self._builder.copy, batches, skip)
            yield self._workers.submit(copy, pieces, urgent=True)

    def _shuffle_window(
        self, window: Window, pieces: list[Task[StagedPiece]], skip: int
    ) -> Iterator[Task[Block]]:
        assert window.order is not None
        join = partial(self._builder.join, skip, window.order, window.first_leg_sizes)
        yield from self._gather_blocks(window, self._workers.submit(join, pieces, urgent=True))

    def _gather_blocks(self, window: Window, joined: Task[JoinedWindow]) -> Iterator[Task[Block]]:
        for batches in window.blocks:
            if not batches.sizes:
                fragment = partial(self._builder.fragment, batches)
                self._fragments.append(self._workers.submit(fragment, [joined], urgent=True))
                continue
            inputs: list[Task[Any]] = [joined, *self._fragments]
            self._fragments = []
            yield self._workers.submit(partial(self._builder.gather, batches), inputs, urgent=True)


def submit_first(tasks: Iterator[Task[Block]]) -> Iterator[Task[Block]]:
    """Returns the same tasks, with the first one submitted already."""
    first = list(islice(tasks, 1))
    # The `iter` lets go of the list, which would keep that task's block alive until the end.
    return chain(iter(first), tasks)


def _track_unfinished(
    tasks: Iterator[Task[Block]],
) -> Generator[Task[Block], None, list[Task[Block]]]:
    """Yields the tasks, and then returns those that are not done yet."""
    unfinished: list[Task[Block]] = []
    for task in tasks:
        # Those that are done are let go, since each would keep its block alive.
        unfinished = [earlier for earlier in (*unfinished, task) if not earlier.done]
        yield task
    return unfinished


def _do_nothing(*_results: object) -> None:
    pass
