"""Fills windows from the whole dataset, however few and large its partitions are.

The rows are cut into equal **lanes**, and each window takes the next few rows of every lane:

    rows    |  lane 0  |  lane 1  |  lane 2  |
    window   2 2 0 0 1 1 0 1 1 2 2 0 1 1 2 2 0 0

A lane goes through its partitions in a random order, from a random row, and wraps around. It
continues where it left off, so a reader has only as many places open as there are lanes.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

from gpuloader._plan.legs import RangeChain
from gpuloader._plan.random import derive_keys, stratified_order

MAX_LANES = 32
ENOUGH_LANES = 8  # with fewer places in a window, sorted data stays nearly sorted


class Slice(NamedTuple):
    """Rows `start` to `stop` of a partition."""

    partition: int
    start: int
    stop: int


class Lanes:
    """The lanes of one epoch. `purpose` seeds their order."""

    def __init__(self, partition_rows: Sequence[int], count: int, *purpose: int | str) -> None:
        self._count = count
        self._first_rows = list(accumulate(partition_rows, initial=0))
        total_rows = self._first_rows[-1]
        lane_lengths = (self._rows_from_lane(lane, total_rows) for lane in range(count))
        lane_bounds = pairwise(accumulate(lane_lengths, initial=0))
        # Each lane starts in another of `count` equal strata of its length. Otherwise lanes could
        # keep in step through files that are sorted alike.
        strata = stratified_order(count, *purpose, "starts").tolist()

        self._lane_rows: list[RangeChain] = []
        for lane, (start, stop) in enumerate(lane_bounds):
            # A fixed-point number of strata, with a random 32-bit fraction.
            fraction = derive_keys(*purpose, "start", lane)[0]
            strata_skipped = (strata[lane] << 32) | fraction
            rows_skipped = (stop - start) * strata_skipped // (count << 32)
            rows = self._shuffle_partitions(start, stop, *purpose, lane)
            rotated = [*rows.between(rows_skipped, len(rows)), *rows.between(0, rows_skipped)]
            self._lane_rows.append(RangeChain(rotated))

    def slices(self, window: range) -> list[Slice]:
        """Returns the slices that fill these positions of the epoch, grouped by partition."""
        row_ranges: list[range] = []
        for lane, lane_rows in enumerate(self._lane_rows):
            start = self._rows_from_lane(lane, window.start)
            stop = self._rows_from_lane(lane, window.stop)
            row_ranges += lane_rows.between(start, stop)

        if self._count > 1:  # a single lane may be a stream, which is best read in its own order
            row_ranges.sort(key=attrgetter("start"))

        slices: list[Slice] = []
        for rows in row_ranges:
            partition = bisect_right(self._first_rows, rows.start) - 1
            start = rows.start - self._first_rows[partition]
            stop = start + len(rows)
            if slices and slices[-1].partition == partition and slices[-1].stop == start:
                start = slices.pop().start  # merge the two
            slices.append(Slice(partition, start, stop))
        return slices

    def _rows_from_lane(self, lane: int, positions: int) -> int:
        """Returns how many of the epoch's first `positions` a lane fills. Lanes take turns."""
        return (positions + self._count - 1 - lane) // self._count

    def _shuffle_partitions(self, start: int, stop: int, *purpose: int | str) -> RangeChain:
        """Returns rows `start` to `stop` of the dataset, with their partitions in random order."""
        first_border = bisect_right(self._first_rows, start)
        stop_border = bisect_right(self._first_rows, stop - 1)
        borders = [start, *self._first_rows[first_border:stop_border], stop]
        # Empty partitions stay out of the draw, so they change no order.
        row_ranges = [range(begin, end) for begin, end in pairwise(borders) if begin < end]
        order = stratified_order(len(row_ranges), *purpose).tolist()
        return RangeChain(row_ranges[index] for index in order)
