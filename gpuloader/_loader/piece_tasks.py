"""Submits the tasks that decode a plan's slices into pieces, and keeps the pieces for windows.

A **position** here counts rows through the plan's slices, laid end to end.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from gpuloader._base.allowance import Allowance
from gpuloader._base.workers import Task, Workers
from gpuloader._dataset.readers import LaneDemand, Reader
from gpuloader._dataset.readers.pieces import piece_bounds
from gpuloader._plan import Plan, Slice
from gpuloader._plan.budget import Budget
from gpuloader._table import AnyTable

# A decoded piece: a table, or for a shuffle a `StagedPiece`.
Piece = TypeVar("Piece")


class TaskContext(NamedTuple):
    """What an epoch's tasks work from, and the threads that they run on.

    Attributes:
        threads: The number of `workers`.
        fetchers: The threads that download from remote stores.
        heavy_reader: If the plan resumes after heavy windows, the reader that read those.
    """

    plan: Plan
    reader: Reader
    budget: Budget
    threads: int
    workers: Workers
    fetchers: Workers
    heavy_reader: Reader | None


class _SubmittedPiece(NamedTuple, Generic[Piece]):
    """The task that decodes the rows at positions `start` to `stop`."""

    start: int
    stop: int
    task: Task[Piece]


class PieceQueue(Generic[Piece]):
    """The pieces that the current window and later ones need, decoded or on their way.

    `read` is called on a worker with an iterator of tables, and must decode the next one.
    """

    def __init__(self, context: TaskContext, read: Callable[..., Piece]) -> None:
        self._allowance = _allowance_for(context.reader, context.budget)
        self._barrier: list[Task[Any]] = []
        # This generator must not refer to the queue, or only the cycle collector could free pieces.
        self._unsubmitted = _submit_pieces(context, read, self._allowance, self._barrier)
        self._pieces: deque[_SubmittedPiece[Piece]] = deque()
        self._submitted_rows = 0

    @property
    def first_position(self) -> int:
        """The position at which the first piece in the queue starts."""
        return self._pieces[0].start

    def set_barrier(self, task: Task[Any]) -> None:
        """Makes the pieces that are submitted from now on wait for `task`."""
        self._barrier[:] = [task]

    def drop_before(self, position: int) -> None:
        """Lets go of the pieces that end at or before `position`."""
        while self._pieces and self._pieces[0].stop <= position:
            start = self._pieces.popleft().start
            if self._allowance:
                self._allowance.release(start)

    def tasks_until(self, position: int) -> list[Task[Piece]]:
        """Returns the tasks of the pieces that start before `position`, submitting any missing."""
        while self._submitted_rows < position:
            self._append(next(self._unsubmitted))
        return [piece.task for piece in self._pieces if piece.start < position]

    def read_ahead(self, position: int, max_pieces: float) -> None:
        """Submits further pieces until they reach `position`, or the queue has `max_pieces`."""
        while self._submitted_rows < position and len(self._pieces) < max_pieces:
            piece = next(self._unsubmitted, None)
            if piece is None:
                return
            self._append(piece)

    def _append(self, piece: _SubmittedPiece[Piece]) -> None:
        self._pieces.append(piece)
        self._submitted_rows = piece.stop


def _allowance_for(reader: Reader, budget: Budget) -> Allowance | None:
    """Returns a limit on how much heavier than expected the pieces may be, if one is needed.

    Rows in memory need none. Rows with random values get none, since their values depend on which
    rows are read with them.
    """
    if reader.is_in_memory or reader.is_row_major or reader.is_random:
        return None
    has_uneven_rows = any(field.is_list or field.is_text for field in reader.schema.values())
    return Allowance(budget.excess_bytes) if has_uneven_rows else None


def _submit_pieces(
    context: TaskContext,
    read: Callable[..., Piece],
    allowance: Allowance | None,
    barrier: list[Task[Any]],
) -> Iterator[_SubmittedPiece[Piece]]:
    """Submits each piece when it is asked for. It also waits for what is in `barrier` then."""
    is_one_stream = _is_one_stream(context)
    expected_bytes = context.budget.expected_bytes
    position = 0
    previous: list[Task[Any]] = []
    for slices in _group_slices(context):
        tables, piece_sizes = _open_slices(context, slices, is_first=position == 0)
        total_bytes = sum(expected_bytes(index, stop - start) for index, start, stop in slices)
        row_bytes = total_bytes / sum(piece_sizes)
        if not is_one_stream:
            previous = []
        for rows in piece_sizes:
            source = tables
            if allowance is not None:
                source = _next_within_allowance(tables, allowance, position, rows * row_bytes)
            # A reader goes on from where its last piece ended, so each waits for the one before.
            previous = [context.workers.submit(partial(read, source), previous + barrier)]
            yield _SubmittedPiece(position, position + rows, previous[0])
            position += rows


def _is_one_stream(context: TaskContext) -> bool:
    """Returns whether each slice goes on in a source where the last one ended, and so must wait."""
    if context.plan.lanes:
        return context.plan.lanes == 1
    demand = LaneDemand(1, 1, context.budget.keep_bytes)
    return context.reader.has_unaligned_partitions and context.reader.max_lanes(demand) < 2


def _open_slices(
    context: TaskContext, slices: list[Slice], is_first: bool
) -> tuple[Iterator[AnyTable], list[int]]:
    """Returns an iterator that decodes the slices' pieces, and the number of rows in each piece."""
    reader = context.reader
    if len(slices) > 1:
        rows = sum(slice_.stop - slice_.start for slice_ in slices)
        return reader.read_many(slices, context.fetchers.submit), [rows]

    (slice_,) = slices
    if is_first and context.heavy_reader is not None and not context.plan.lanes:
        reader = context.heavy_reader  # the usual one would have to skip through the heavy rows
    max_rows = context.budget.piece_rows(slice_.partition)
    piece_rows = reader.best_piece_rows(slice_.partition, max_rows)
    tables = reader.read(slice_, piece_rows, context.fetchers.submit)
    return tables, [stop - start for start, stop in piece_bounds(slice_, piece_rows)]


def _group_slices(context: TaskContext) -> Iterator[list[Slice]]:
    """Groups small consecutive slices, so that they share the fixed cost of a task.

    The limit on a group's bytes starts small, and doubles with each group.
    """
    max_limit = context.budget.task_bytes(context.threads)
    limit = min(context.budget.first_task_bytes, max_limit)
    group: list[Slice] = []
    group_bytes = 0.0
    for slice_ in context.plan.slices():
        slice_bytes = context.reader.read_many_bytes(slice_)
        if group and group_bytes + slice_bytes > _group_limit(context, group[-1], slice_, limit):
            yield group
            group = []
            group_bytes = 0
            limit = min(2 * limit, max_limit)
        group.append(slice_)
        group_bytes += slice_bytes
    if group:
        yield group


def _group_limit(context: TaskContext, last: Slice, following: Slice, usual_limit: int) -> int:
    """Returns the most bytes that a group may have if `following` joins it, or -1 if it may not.

    Lanes' slices go together only if they can share a partition's dictionaries.
    """
    if not context.plan.lanes:
        return usual_limit
    partition_rows = context.reader.partition_rows
    last_is_whole = last.stop - last.start == partition_rows[last.partition]
    following_is_whole = following.stop - following.start == partition_rows[following.partition]
    if last_is_whole and following_is_whole:
        return usual_limit
    is_further_on = last.partition == following.partition and last.stop <= following.start
    return context.budget.slices_task_bytes if is_further_on else -1


def _next_within_allowance(
    tables: Iterator[AnyTable], allowance: Allowance, position: int, expected_bytes: float
) -> Iterator[AnyTable]:
    """Returns an iterator of just the next table, which claims its excess bytes when it is read."""

    def decode(allowance: Allowance) -> AnyTable:
        with allowance.decoding(position):
            table = next(tables)
        allowance.claim(position, table.nbytes - expected_bytes)
        return table

    # Unlike a generator, `map` does not keep the table alive once it has been taken.
    return map(decode, [allowance])
