"""One pass over a plan: decode pieces ahead, fill blocks from them, hand the blocks out in order.

The training thread does all the scheduling, each time it comes for a block. So nothing polls,
and a slow consumer stops the threads simply by not asking.
"""

from __future__ import annotations

import math
import sys
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from gpuloader._base.allowance import Allowance, TooHeavyError
from gpuloader._base.memory import release_unused
from gpuloader._base.workers import FETCH_THREADS, Task, Workers
from gpuloader._dataset.readers import LaneDemand, PermutedReader, Reader
from gpuloader._dataset.readers.base import piece_bounds
from gpuloader._loader.block import Block
from gpuloader._loader.builder import BlockBuilder
from gpuloader._loader.heavy import HeavyWindows
from gpuloader._plan import Plan, Slice, Window
from gpuloader._plan.budget import Budget
from gpuloader._plan.legs import Line
from gpuloader._table import TensorTable

_PASSES_TO_WARN_OF = 4


class _ScheduledPiece(NamedTuple):
    """Rows `start` to `stop` of the plan's slices, decoded or on their way."""

    start: int
    stop: int
    task: Task


class Scheduler:
    def __init__(
        self,
        plan: Plan,
        reader: Reader,
        budget: Budget,
        builder: BlockBuilder,
        threads: int,
        frugal_reader: Callable[[], Reader],
    ) -> None:
        """`frugal_reader` makes one of the same rows that keeps nothing between slices."""
        self.stats, self.device = builder.clock.stats, builder.device
        self.delivery = builder.delivery
        self._plan = plan
        self._reader = reader
        self._budget = budget
        self._builder = builder
        self._threads = threads
        self._workers = Workers(threads)
        self._fetchers = Workers(FETCH_THREADS)  # none starts unless a source is remote
        self._fragments: list[Task] = []
        self._frugal_reader = frugal_reader
        self._heavy: HeavyWindows | None = None
        self._allowance = self._new_allowance()
        self._has_warned = self._is_closed = self._is_early = False
        self._early_tasks: Iterator[Task] | None = None

    def start_early(self) -> None:
        """Have the first block made while the epoch before ends, and read nothing beyond it."""
        self._is_early = True
        self._early_tasks = _with_first_submitted(self._block_tasks(read_ahead=True))

    def blocks(self, read_ahead: bool = True) -> Iterator[Block]:
        """Where rows are too heavy for the usual way, it goes on as if resumed there."""
        plan, steps = self._plan, 0
        while steps < plan.steps_left:
            try:
                for block in self._usual_blocks(read_ahead):
                    steps += len(block.sizes)
                    yield block
                return
            except TooHeavyError:
                pass
            self._drop_tasks()
            for block in self._heavy_blocks(plan.after(steps)):
                steps += len(block.sizes)
                self._count(block)
                yield block
            self._plan = plan.after(steps)

    def _count(self, block: Block) -> int:
        """Returns its bytes."""
        nbytes = block.nbytes
        self.stats.rows += sum(block.sizes)
        self.stats.bytes += nbytes
        return nbytes

    def _usual_blocks(self, read_ahead: bool) -> Iterator[Block]:
        tasks, self._early_tasks = self._early_tasks or self._block_tasks(read_ahead), None
        # Only two at first: with padding, a block's size is not known until one has been filled.
        waiting = deque(islice(tasks, 1 + read_ahead))
        while waiting:
            block = self._wait_for(waiting.popleft())
            room = min(self._budget.blocks_ahead(self._count(block)), self._threads + 1)
            waiting.extend(islice(tasks, max(room - len(waiting), 0) * read_ahead))
            yield block

    def _heavy_blocks(self, plan: Plan) -> Iterator[Block]:
        self._heavy = self._heavy or HeavyWindows(
            self._frugal_reader(), self._budget, self._builder
        )
        next_block = partial(next, self._heavy.blocks(plan), None)
        while block := self._wait_for(self._workers.submit(next_block)):
            if plan.shuffle and self._heavy.passes > _PASSES_TO_WARN_OF and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    "some lists or text take far more memory than the files' metadata says, so a "
                    f"window is decoded {self._heavy.passes} times to stay within buffer_bytes; "
                    "for speed, rewrite the files with `gpuloader convert`, or call cache(path)",
                    stacklevel=1,
                )
            yield block

    def _drop_tasks(self) -> None:
        """With them go all pieces that have been read ahead."""
        self._workers.stop()
        self._workers.close()
        self._workers, self._fragments = Workers(self._threads), []
        self._allowance = self._new_allowance()
        if self._is_closed:
            self._workers.stop()
        release_unused()

    def _new_allowance(self) -> Allowance | None:
        """Rows in memory need none, and random ones must be read in their usual company."""
        reader = self._reader
        if reader.is_in_memory or reader.is_row_major or reader.is_random:
            return None
        has_uneven_rows = any(field.is_list or field.is_text for field in reader.schema.values())
        return Allowance(self._budget.excess_bytes) if has_uneven_rows else None

    def first_block(self) -> Block:
        return next(self.blocks(read_ahead=False))

    def close(self) -> None:
        self._is_closed = True
        self._early_tasks = None  # they refer back to the scheduler, and hold a window
        self._workers.stop()
        if all([self._fetchers.close(), self._workers.close()]) and not sys.is_finalizing():
            self.device.close()

    def _wait_for(self, task: Task) -> Block:
        with self._builder.clock.timing("wait"):
            return self._workers.result(task)

    def _block_tasks(self, read_ahead: bool) -> Iterator[Task]:
        reader = self._reader
        if (
            isinstance(reader, PermutedReader)
            and reader.fills_blocks
            and self._builder.takes_tables
        ):
            return self._taking_tasks(reader)
        if not self._builder.bucketing and (table := reader.resident) is not None:
            return self._resident_tasks(table)
        return self._reading_tasks(read_ahead)

    def _rows_to_read(self) -> Line:
        firsts = self._reader.first_rows.tolist()
        return Line(range(firsts[at] + a, firsts[at] + b) for at, a, b in self._plan.slices())

    def _resident_tasks(self, table: TensorTable) -> Iterator[Task]:
        """A table on a GPU needs no pieces: a window only lists its stretches of it."""
        whole = self._workers.submit(partial(self._builder.stage, iter([table])))
        line = self._rows_to_read()
        for window in self._plan.windows():
            runs = list(line.cut(window.start, window.stop))
            join = partial(self._builder.join_runs, runs, window.order)
            yield from self._gather_tasks(window, self._workers.submit(join, [whole]))

    def _taking_tasks(self, reader: PermutedReader) -> Iterator[Task]:
        """A true permutation of a cache needs no window: each block takes its own rows."""
        line = self._rows_to_read()
        for window in self._plan.windows():
            take = partial(reader.block, list(line.cut(window.start, window.stop)))
            yield self._workers.submit(partial(self._builder.take, take, *window.blocks))

    def _reading_tasks(self, read_ahead: bool) -> Iterator[Task]:
        room_made: list[Task] = []
        unfinished: list[Task] = []  # of the last window's blocks
        unread, pieces, read_to = self._pieces(room_made), deque[_ScheduledPiece](), 0
        for window in self._plan.windows():
            if window.order and window.start:
                # What is read ahead now takes the last window's memory, so it waits for those.
                room_made[:] = [self._workers.submit(_do_nothing, unfinished, urgent=True)]
            unfinished = []
            while pieces and pieces[0].stop <= window.start:
                passed = pieces.popleft().start
                if self._allowance:
                    self._allowance.release(passed)
            while read_to < window.stop:
                pieces.append(next(unread))
                read_to = pieces[-1].stop
            inputs = [piece.task for piece in pieces if piece.start < window.stop]
            tasks = self._fill_tasks(window, inputs, skip=window.start - pieces[0].start)
            # Before the read-ahead, which could otherwise take every thread first.
            tasks = _with_first_submitted(tasks)
            if self._is_early:
                self._is_early = False
                unfinished += yield from _followed(islice(tasks, 1))

            # A shuffle needs the whole next window; in order, it is enough to keep the threads fed.
            limit = window.stop + max(self._budget.window_rows, window.stop - window.start)
            ahead = self._threads + 1 + FETCH_THREADS * self._fetchers.has_started
            most = math.inf if window.order else len(inputs) + ahead
            while read_ahead and read_to < limit and len(pieces) < most:
                if (piece := next(unread, None)) is None:
                    break
                pieces.append(piece)
                read_to = pieces[-1].stop
                del piece
            unfinished += yield from _followed(tasks)

    def _pieces(self, room_made: list[Task]) -> Iterator[_ScheduledPiece]:
        """The slices' pieces in order. One that is asked for is decoded after `room_made`."""
        read = self._builder.stage if self._plan.shuffle else self._builder.read
        position = 0
        previous: list[Task] = []
        is_one_stream = self._is_one_stream()
        for slices in self._slices_by_task():
            if len(slices) > 1:
                tables = self._reader.read_many(slices, self._fetchers.submit)
                sizes = [sum(slice_.stop - slice_.start for slice_ in slices)]
            else:
                partition, reader = slices[0].partition, self._reader
                if self._heavy and position == 0 and not self._plan.lanes:
                    reader = self._heavy.reader  # the usual one would skip through the heavy rows
                piece_rows = reader.best_piece_rows(partition, self._budget.piece_rows(partition))
                tables = reader.read(slices[0], piece_rows, self._fetchers.submit)
                sizes = [stop - start for start, stop in piece_bounds(slices[0], piece_rows)]
            # A reader goes on from where its last piece ended, so each waits for the one before.
            previous = previous if is_one_stream else []
            row_bytes = sum(self._budget.expected_bytes(at, b - a) for at, a, b in slices) / sum(
                sizes
            )
            for rows in sizes:
                piece = _weighed(tables, self._allowance, position, rows * row_bytes)
                previous = [self._workers.submit(partial(read, piece), previous + room_made)]
                yield _ScheduledPiece(position, position + rows, previous[0])
                position += rows

    def _is_one_stream(self) -> bool:
        """Whether each slice goes on in a source where the last one ended, and so must wait."""
        if self._plan.lanes:
            return self._plan.lanes == 1
        demand = LaneDemand(1, 1, self._budget.keep_bytes)
        return self._reader.has_own_borders and self._reader.most_lanes(demand) < 2

    def _slices_by_task(self) -> Iterator[list[Slice]]:
        """Small neighbours together, so that the fixed cost of a task is shared."""
        most = self._budget.task_bytes(self._threads)
        room = min(self._budget.first_task_bytes, most)
        held: list[Slice] = []
        held_bytes = 0.0
        for slice_ in self._plan.slices():
            size = self._reader.bytes_among_many(slice_)
            if held and held_bytes + size > self._room_for(held[-1], slice_, room):
                yield held
                held, held_bytes, room = [], 0, min(2 * room, most)
            held.append(slice_)
            held_bytes += size
        if held:
            yield held

    def _room_for(self, last: Slice, following: Slice, usual: int) -> int:
        """Lanes' slices go together if they can share a partition's dictionaries."""
        rows = self._reader.partition_rows
        if not self._plan.lanes or all(b - a == rows[at] for at, a, b in (last, following)):
            return usual
        is_further_on = last.partition == following.partition and last.stop <= following.start
        return self._budget.slices_task_bytes if is_further_on else -1

    def _fill_tasks(self, window: Window, pieces: list[Task], skip: int) -> Iterator[Task]:
        submit = partial(self._workers.submit, urgent=True)
        if window.order is None:
            for batches in window.blocks:
                yield submit(partial(self._builder.copy, batches, skip), pieces)
        else:
            joined = submit(
                partial(self._builder.join, skip, window.order, window.first_sizes), pieces
            )
            yield from self._gather_tasks(window, joined)

    def _gather_tasks(self, window: Window, joined: Task) -> Iterator[Task]:
        submit = partial(self._workers.submit, urgent=True)
        for batches in window.blocks:
            if not batches.sizes:
                self._fragments.append(submit(partial(self._builder.fragment, batches), [joined]))
                continue
            inputs, self._fragments = [joined, *self._fragments], []
            yield submit(partial(self._builder.gather, batches), inputs)


def _with_first_submitted(tasks: Iterator[Task]) -> Iterator[Task]:
    # The `iter` lets go of the list, which would keep that task's block alive until the end.
    return chain(iter(list(islice(tasks, 1))), tasks)


def _followed(tasks: Iterator[Task]) -> Generator[Task, None, list[Task]]:
    """Yields the tasks, and returns those that are not done yet."""
    unfinished: list[Task] = []
    for task in tasks:
        # Those that are done are let go, since each would keep its block alive.
        unfinished = [each for each in (*unfinished, task) if not each.done]
        yield task
    return unfinished


def _do_nothing(*_results: object) -> None:
    pass


def _weighed(
    tables: Iterator[TensorTable], allowance: Allowance | None, position: int, expected_bytes: float
) -> Iterator[TensorTable]:
    """For one piece, which goes by its position."""

    def weigh(allowance: Allowance) -> TensorTable:
        with allowance.decoding(position):
            table = next(tables)
        allowance.claim(position, table.nbytes - expected_bytes)
        return table

    return tables if allowance is None else map(weigh, [allowance])
