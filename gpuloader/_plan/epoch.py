"""Plans one rank's epoch, or the rest of it.

The partitions are laid end to end in the epoch's order, and each rank's shard is a range of those
rows. A shard is cut into windows, each shuffled by a permutation, and each window into blocks of
consecutive batches. Where a window would hold too few partitions to mix well, it is filled from
`Lanes` instead.

The epoch's first leg (see `legs.py`) fixes the windows for good. A later leg takes what is left of
them, so one of its batches may be put together from fragments of several windows.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, groupby, pairwise
from operator import attrgetter
from typing import Literal, NamedTuple, TypeAlias

from gpuloader._plan.lanes import Lanes, Slice
from gpuloader._plan.legs import Leg, RangeChain, remaining_positions
from gpuloader._plan.random import Permutation, derive_keys, stratified_order
from gpuloader._plan.sharding import Shard

Shuffle: TypeAlias = bool | Literal["local"]

_FIRST_BLOCK_DIVISOR = 16  # a small first block is this many times shorter than the others


class BlockPlan(NamedTuple):
    """The rows of a window that complete one block.

    Attributes:
        start: Where the rows begin in the window's order.
        rows: How many there are.
        sizes: The sizes of the block's batches. If it is empty, the rows are only a **fragment**
            of a batch, and go in front of the next rows.
        step: The step of the block's first batch.
    """

    start: int
    rows: int
    sizes: list[int]
    step: int


class Window(NamedTuple):
    """Rows `start` to `stop` of a plan's slices, and how to emit them.

    Attributes:
        order: The shuffle of the rows, or None to keep them in order.
        first_leg_sizes: The sizes of the batches that the epoch's first leg would make of them.
    """

    start: int
    stop: int
    order: Permutation | None
    blocks: Iterator[BlockPlan]
    first_leg_sizes: list[int]


class _WindowPart(NamedTuple):
    """Consecutive `positions` of a shard that lie in one `window`. Both count in the epoch."""

    window: range
    positions: range
    shard_row: int  # how many of the shard's rows come before them


@dataclass(frozen=True)
class Plan:
    """One rank's work in an epoch: `slices` says what to read, and `windows` how to emit it.

    Attributes:
        legs: The epoch's legs so far. The plan continues the last.
        window_steps: The most batches in a window, at the first leg's batch size.
        block_steps: The most batches in a block.
        whole_blocks: Whether to plan the block that the leg stopped in from that block's start.
        starts_small: Whether to begin with a small block, so that the first batch comes sooner.
        lanes: How many lanes fill each window, or 0 to read partitions whole.
    """

    partition_rows: Sequence[int]
    shuffle: Shuffle
    seed: int
    epoch: int
    drop_last: bool
    legs: tuple[Leg, ...]
    rank: int
    window_steps: int
    block_steps: int
    whole_blocks: bool = False
    starts_small: bool = True
    lanes: int = 0

    @cached_property
    def shard(self) -> Shard:
        """This rank's shard in the last leg."""
        return self._shard_in(self.legs[-1], len(self._leg_positions), self.rank)

    @property
    def steps_taken(self) -> int:
        """The number of batches that the last leg has emitted already."""
        return self.legs[-1].steps

    @property
    def steps_left(self) -> int:
        return self.shard.steps - self.steps_taken

    @property
    def last_window_steps(self) -> int:
        """An estimate of the number of batches in the last window.

        It is rough for a later leg, which has the first leg's windows but another batch size.
        """
        window_count = _divide_up(self.shard.steps, self.window_steps)
        return self.shard.steps // max(window_count, 1)

    def after(self, steps: int) -> Plan:
        """Returns the plan of what is left once `steps` more steps have been taken."""
        *earlier_legs, last_leg = self.legs
        return replace(self, legs=(*earlier_legs, last_leg.after(steps)))

    def slices(self) -> Iterator[Slice]:
        """Returns the slices to read, in order. Windows count rows through them end to end."""
        if not self.lanes:
            return self._slices_without_lanes()
        lanes = Lanes(self.partition_rows, self.lanes, self.seed, self.epoch, "lanes")
        return chain.from_iterable(map(lanes.slices, self._remaining_windows()))

    def windows(self) -> Iterator[Window]:
        """Returns the windows that have rows left to emit, in order."""
        return self._shuffled_windows() if self.shuffle else self._unshuffled_windows()

    def _slices_without_lanes(self) -> Iterator[Slice]:
        # Empty partitions stay out of the draw, so they change no order.
        partitions = [partition for partition, rows in enumerate(self.partition_rows) if rows]
        if self.shuffle is True:
            order = stratified_order(len(partitions), self.seed, self.epoch, "partitions")
            partitions = [partitions[index] for index in order.tolist()]
        row_counts = (self.partition_rows[partition] for partition in partitions)
        starts = list(accumulate(row_counts, initial=0))

        for positions in self._positions_to_read():
            first_index = bisect_right(starts, positions.start) - 1
            stop_index = bisect_right(starts, positions.stop - 1)
            for index in range(first_index, stop_index):
                start = max(positions.start, starts[index])
                stop = min(positions.stop, starts[index + 1])
                yield Slice(partitions[index], start - starts[index], stop - starts[index])

    def _positions_to_read(self) -> list[range]:
        """Returns the positions of all remaining windows or, in order, of all remaining blocks."""
        if self.shuffle:
            # Merged, so that a partition which reaches into the next window is read only once.
            return _merge_adjacent(self._remaining_windows())
        first_block = next(self._block_steps_between(0, self.shard.steps), None)
        first_step = self.shard.steps if first_block is None else first_block.start
        return list(self._shard_positions(first_step))

    def _unshuffled_windows(self) -> Iterator[Window]:
        """Yields a window for each block, since nothing is gained by waiting for more rows."""
        start = 0
        for steps in self._block_steps_between(0, self.shard.steps):
            sizes = self.shard.batch_sizes(steps.start, steps.stop)
            block = BlockPlan(0, sum(sizes), sizes, steps.start)
            stop = start + block.rows
            yield Window(start, stop, None, iter([block]), sizes)
            start = stop

    def _shuffled_windows(self) -> Iterator[Window]:
        start = 0
        for parts in self._parts_by_window:
            window = parts[0].window
            keys = derive_keys(self.seed, self.epoch, "window", window.start)
            order = Permutation(len(window), keys)
            blocks = chain.from_iterable(map(self._blocks_of, parts))
            stop = start + len(window)
            yield Window(start, stop, order, blocks, self._first_leg_sizes(window))
            start = stop

    @cached_property
    def _leg_positions(self) -> RangeChain:
        """The positions that the earlier legs have left for the last one, on all ranks."""
        rows = sum(self.partition_rows)
        return remaining_positions(rows, self.legs[:-1], self.drop_last, bool(self.shuffle))

    def _shard_in(self, leg: Leg, rows: int, rank: int) -> Shard:
        return leg.shard(rows, rank, self.drop_last, bool(self.shuffle))

    def _shard_positions(self, first_step: int) -> Iterator[range]:
        """Returns the positions of this rank's batches from `first_step` on."""
        shard = self.shard
        start = shard.start + shard.rows_before(first_step)
        stop = shard.start + shard.rows_before(shard.steps)
        return self._leg_positions.between(start, stop)

    @cached_property
    def _first_leg_shards(self) -> list[Shard]:
        first_leg = self.legs[0]
        rows = sum(self.partition_rows)
        return [self._shard_in(first_leg, rows, rank) for rank in range(first_leg.world_size)]

    def _first_leg_rank(self, position: int) -> int:
        """Returns the rank whose shard had `position` in the first leg."""
        return bisect_right(self._first_leg_shards, position, key=attrgetter("start")) - 1

    def _first_leg_sizes(self, window: range) -> list[int]:
        shard = self._first_leg_shards[self._first_leg_rank(window.start)]
        first_step = shard.step_of(window.start - shard.start)
        stop_step = shard.step_of(window.stop - shard.start)
        return shard.batch_sizes(first_step, stop_step)

    def _first_leg_windows(self, first_rank: int) -> Iterator[range]:
        """Yields the positions of each window of the first leg's shards, from `first_rank` on."""
        for shard in self._first_leg_shards[first_rank:]:
            for first_step, stop_step in split_evenly(0, shard.steps, self.window_steps):
                start = shard.rows_before(first_step)
                # The rows that `drop_last` will leave out take part in the last window's shuffle.
                stop = shard.rows if stop_step == shard.steps else shard.rows_before(stop_step)
                yield range(shard.start + start, shard.start + stop)

    @cached_property
    def _parts_by_window(self) -> list[list[_WindowPart]]:
        """The parts of this rank's shard that have rows left to emit, grouped by window."""
        rows_taken = self.shard.rows_before(self.steps_taken)
        parts = []
        shard_row = 0
        for positions in self._shard_positions(0):
            for window in self._first_leg_windows(self._first_leg_rank(positions.start)):
                if window.start >= positions.stop:
                    break
                start = max(window.start, positions.start)
                stop = min(window.stop, positions.stop)
                overlap = range(start, stop)
                if overlap and shard_row + len(overlap) > rows_taken:
                    parts.append(_WindowPart(window, overlap, shard_row))
                shard_row += len(overlap)
        return [list(group) for _, group in groupby(parts, attrgetter("window"))]

    def _remaining_windows(self) -> list[range]:
        """Returns the positions of each window that has rows left to emit."""
        return [parts[0].window for parts in self._parts_by_window]

    def _blocks_of(self, part: _WindowPart) -> Iterator[BlockPlan]:
        """Yields the blocks of one part of a window. A later leg may cut batches at its ends.

        start      whole_start                whole_stop   stop
        |   head   |       whole batches      |   tail     |
        """
        shard = self.shard
        # Rows count from the shard's start. Adding `to_window` gives a row of the window's order.
        start = part.shard_row
        stop = start + len(part.positions)
        first_step = shard.step_of(start - 1) + 1
        stop_step = shard.step_of(stop)
        whole_start = shard.rows_before(first_step)
        whole_stop = shard.rows_before(stop_step)
        to_window = part.positions.start - part.window.start - start

        head_step = first_step - 1
        if start < whole_start and head_step >= self.steps_taken:
            completes_batch = whole_start <= stop
            sizes = shard.batch_sizes(head_step, first_step) if completes_batch else []
            head_rows = min(whole_start, stop) - start
            yield BlockPlan(start + to_window, head_rows, sizes, head_step)

        for steps in self._block_steps_between(first_step, stop_step):
            sizes = shard.batch_sizes(steps.start, steps.stop)
            block_start = shard.rows_before(steps.start)
            yield BlockPlan(block_start + to_window, sum(sizes), sizes, steps.start)

        if whole_start <= whole_stop < stop:
            yield BlockPlan(whole_stop + to_window, stop - whole_stop, [], stop_step)

    def _block_steps_between(self, first_step: int, stop_step: int) -> Iterator[range]:
        """Yields the steps of each block that is not finished yet.

        The borders are those of an uninterrupted run, wherever it is resumed.
        """
        taken = self.steps_taken
        for first, stop in split_evenly(first_step, stop_step, self.block_steps):
            if stop <= taken:
                continue
            if first > taken or self.whole_blocks:
                yield range(first, stop)
                continue
            # This is the first block to be built.
            small_stop = taken + max(self.block_steps // _FIRST_BLOCK_DIVISOR, 1)
            if self.starts_small and small_stop < stop:
                yield range(taken, small_stop)
                yield range(small_stop, stop)
            else:
                yield range(taken, stop)


def split_evenly(start: int, stop: int, max_length: int) -> Iterator[tuple[int, int]]:
    """Returns the start and stop of each part of a range, which differ in length by one at most.

    Filling each part up to `max_length` would leave a small last window, which would mix poorly.
    """
    length = stop - start
    count = _divide_up(length, max_length)
    borders = (start + length * index // max(count, 1) for index in range(count + 1))
    return pairwise(borders)


def _divide_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def _merge_adjacent(ranges: list[range]) -> list[range]:
    merged: list[range] = []
    for current in ranges:
        if merged and merged[-1].stop == current.start:
            merged[-1] = range(merged[-1].start, current.stop)
        else:
            merged.append(current)
    return merged
