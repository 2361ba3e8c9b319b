"""One rank's epoch, or the rest of it.

The partitions are laid end to end in the epoch's order, which makes a line of rows. A rank's
share is a stretch of that line. The share is cut into windows, each mixed by a permutation,
and each window into blocks of consecutive batches. Where a window would hold too few partitions to
mix well, it is filled from `Lanes` instead.

The epoch's first leg fixes the windows for good. A later leg takes what is left of them, so one
of its batches may come in fragments from several.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, groupby, pairwise
from typing import Literal, NamedTuple, TypeAlias

from gpuloader._plan.lanes import Lanes, Slice
from gpuloader._plan.legs import Leg, Line, owed_after
from gpuloader._plan.random import Permutation, derive_keys, stratified_order
from gpuloader._plan.sharding import Share

Shuffle: TypeAlias = bool | Literal["local"]

_FIRST_BLOCK_PART = 16


class BlockPlan(NamedTuple):
    """`rows` rows from `start` in a window's order, which complete a block of batches of `sizes`.

    With no `sizes`, they are a fragment, and go in front of the next rows. `step` is that of the
    block's first batch.
    """

    start: int
    rows: int
    sizes: list[int]
    step: int


class Window(NamedTuple):
    """Rows `start` to `stop` of the slices, emitted in `order` (None: as they lie).

    `first_sizes` are those of the batches that the epoch's first leg would make of it.
    """

    start: int
    stop: int
    order: Permutation | None
    blocks: Iterator[BlockPlan]
    first_sizes: list[int]


class _WindowPart(NamedTuple):
    """Positions within one window, which come `before` rows into the share."""

    window: range
    positions: range
    before: int


@dataclass(frozen=True)
class Plan:
    """`slices`, end to end, are what the rank reads; `windows` says how to emit it.

    The last of the `legs` is the one to go on with. `window_steps` are of the first. With
    `whole_blocks`, the block that the leg stopped in is planned from its start. If it
    `starts_small`, the first batch comes sooner, from a small block. With no `lanes`, partitions
    are read whole.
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
    def share(self) -> Share:
        return self._share_in(self.legs[-1], len(self._owed), self.rank)

    @property
    def steps_left(self) -> int:
        return self.share.steps - self.legs[-1].steps

    @property
    def last_window_steps(self) -> int:
        """About how many there are. A later leg has the first one's windows, in its own steps."""
        windows = -(-self.share.steps // self.window_steps)
        return self.share.steps // max(windows, 1)

    def after(self, steps: int) -> Plan:
        """What is left once so many more steps have been taken."""
        last = self.legs[-1]
        return replace(self, legs=(*self.legs[:-1], last._replace(steps=last.steps + steps)))

    def slices(self) -> Iterator[Slice]:
        if not self.lanes:
            return self._slices_end_to_end()
        lanes = Lanes(self.partition_rows, self.lanes, self.seed, self.epoch, "lanes")
        return chain.from_iterable(lanes.slices(parts[0].window) for parts in self._parts_by_window)

    def _slices_end_to_end(self) -> Iterator[Slice]:
        # Empty partitions stay out of the draw, so they change no order.
        partitions = [index for index, rows in enumerate(self.partition_rows) if rows]
        if self.shuffle is True:
            order = stratified_order(len(partitions), self.seed, self.epoch, "partitions")
            partitions = [partitions[index] for index in order.tolist()]
        starts = list(accumulate((self.partition_rows[each] for each in partitions), initial=0))
        if self.shuffle:
            stretches = _merged([parts[0].window for parts in self._parts_by_window])
        else:
            first_step, _ = next(self._block_cuts(0, self.share.steps), (self.share.steps, 0))
            stretches = list(self._positions(first_step))
        for stretch in stretches:
            for index in range(
                bisect_right(starts, stretch.start) - 1, bisect_right(starts, stretch[-1])
            ):
                first, stop = starts[index], min(stretch.stop, starts[index + 1])
                yield Slice(partitions[index], max(stretch.start - first, 0), stop - first)

    def windows(self) -> Iterator[Window]:
        start = 0
        if not self.shuffle:
            # Nothing is gained by waiting for more rows than a block needs.
            for steps in self._block_cuts(0, self.share.steps):
                sizes = self.share.batch_sizes(*steps)
                block = BlockPlan(0, sum(sizes), sizes, steps[0])
                yield Window(start, start := start + block.rows, None, iter([block]), sizes)
            return
        for parts in self._parts_by_window:
            window = parts[0].window
            order = Permutation(
                len(window), derive_keys(self.seed, self.epoch, "window", window.start)
            )
            blocks, sizes = self._blocks(parts), self._first_sizes(window)
            yield Window(start, start := start + len(window), order, blocks, sizes)

    @cached_property
    def _owed(self) -> Line:
        return owed_after(
            sum(self.partition_rows), self.legs[:-1], self.drop_last, bool(self.shuffle)
        )

    def _share_in(self, leg: Leg, rows: int, rank: int) -> Share:
        return leg.share(rows, rank, self.drop_last, bool(self.shuffle))

    def _positions(self, first_step: int) -> Iterator[range]:
        share = self.share
        return self._owed.cut(
            *(share.start + share.rows_before(s) for s in (first_step, share.steps))
        )

    @cached_property
    def _first_shares(self) -> list[Share]:
        first, rows = self.legs[0], sum(self.partition_rows)
        return [self._share_in(first, rows, rank) for rank in range(first.world_size)]

    def _first_sizes(self, window: range) -> list[int]:
        shares = self._first_shares
        share = shares[bisect_right(shares, window.start, key=lambda each: each.start) - 1]
        return share.batch_sizes(
            *(share.step_of(end - share.start) for end in (window.start, window.stop))
        )

    @cached_property
    def _parts_by_window(self) -> list[list[_WindowPart]]:
        """Those that have rows still to emit."""
        shares = self._first_shares
        parts, before, done = [], 0, self.share.rows_before(self.legs[-1].steps)
        for positions in self._positions(0):
            rank = bisect_right(shares, positions.start, key=lambda share: share.start) - 1
            for window in (each for share in shares[rank:] for each in self._windows_of(share)):
                if window.start >= positions.stop:
                    break
                own = range(max(window.start, positions.start), min(window.stop, positions.stop))
                if own and before + len(own) > done:
                    parts.append(_WindowPart(window, own, before))
                before += len(own)
        return [list(group) for _, group in groupby(parts, lambda part: part.window)]

    def _windows_of(self, share: Share) -> Iterator[range]:
        for first_step, stop_step in even_cuts(0, share.steps, self.window_steps):
            # Rows to be dropped take part in the last window's draw.
            stop = share.rows if stop_step == share.steps else share.rows_before(stop_step)
            yield range(share.start + share.rows_before(first_step), share.start + stop)

    def _blocks(self, parts: list[_WindowPart]) -> Iterator[BlockPlan]:
        share, done = self.share, self.legs[-1].steps
        for window, positions, start in parts:
            stop, shift = start + len(positions), positions.start - window.start - start
            first_step, stop_step = share.step_of(start - 1) + 1, share.step_of(stop)
            whole_start, whole_stop = share.rows_before(first_step), share.rows_before(stop_step)
            if start < whole_start and first_step > done:
                sizes = share.batch_sizes(first_step - 1, first_step) if whole_start <= stop else []
                yield BlockPlan(
                    start + shift, min(whole_start, stop) - start, sizes, first_step - 1
                )
            for steps in self._block_cuts(first_step, stop_step):
                sizes = share.batch_sizes(*steps)
                yield BlockPlan(share.rows_before(steps[0]) + shift, sum(sizes), sizes, steps[0])
            if whole_start <= whole_stop < stop:
                yield BlockPlan(whole_stop + shift, stop - whole_stop, [], stop_step)

    def _block_cuts(self, first_step: int, stop_step: int) -> Iterator[tuple[int, int]]:
        """The borders are those of the unbroken run, wherever it is resumed."""
        done = self.legs[-1].steps
        for first, stop in even_cuts(first_step, stop_step, self.block_steps):
            if first > done or (stop > done and self.whole_blocks):
                yield first, stop
            elif stop > done:
                early = done + max(self.block_steps // _FIRST_BLOCK_PART, 1)
                if self.starts_small and early < stop:
                    yield done, early
                    yield early, stop
                else:
                    yield done, stop


def even_cuts(start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    """Stretches of equal length, within one: a small last window would mix poorly."""
    count = -(-(stop - start) // most)
    return pairwise(start + (stop - start) * index // max(count, 1) for index in range(count + 1))


def _merged(stretches: list[range]) -> list[range]:
    """Neighbours as one, so that a partition which reaches over their border is read once."""
    merged: list[range] = []
    for each in stretches:
        is_next = merged and merged[-1].stop == each.start
        merged.append(range(merged.pop().start, each.stop) if is_next else each)
    return merged
