"""Windows that draw on the whole of the data, however few and large its partitions are.

The rows are cut into equal **lanes**, and each window takes the next few rows of every lane:

    rows    |  lane 0  |  lane 1  |  lane 2  |
    window   2 2 0 0 1 1 0 1 1 2 2 0 1 1 2 2 0 0

A lane goes through its partitions in a random order, from a random row, and wraps around. It reads
on where it left off, so a reader has only as many places open as there are lanes.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from gpuloader._plan.legs import Line
from gpuloader._plan.random import derive_keys, stratified_order

MOST_LANES = 32
ENOUGH_LANES = 8  # with fewer places in a window, sorted data stays nearly sorted


class Slice(NamedTuple):
    """Rows `start` to `stop` of a partition."""

    partition: int
    start: int
    stop: int


class Lanes:
    def __init__(self, partition_rows: Sequence[int], count: int, *purpose: int | str) -> None:
        self._count = count
        self._first_rows = list(accumulate(partition_rows, initial=0))
        lengths = (self._rows_dealt(lane, self._first_rows[-1]) for lane in range(count))
        borders = pairwise(accumulate(lengths, initial=0))
        # Evenly spread starts, or lanes would keep in step through files that are sorted alike.
        turns = stratified_order(count, *purpose, "starts").tolist()
        self._lines = []
        for lane, (start, stop) in enumerate(borders):
            chance = derive_keys(*purpose, "start", lane)[0]
            skipped = (stop - start) * (turns[lane] << 32 | chance) // (count << 32)
            line = self._shuffled(start, stop, *purpose, lane)
            self._lines.append(Line([*line.cut(skipped, len(line)), *line.cut(0, skipped)]))

    def slices(self, window: range) -> list[Slice]:
        """What fills these positions of the epoch. Slices of one partition come together."""
        stretches: list[range] = []
        for lane, line in enumerate(self._lines):
            start, stop = (self._rows_dealt(lane, end) for end in (window.start, window.stop))
            stretches += line.cut(start, stop)

        if self._count > 1:  # a single lane may be a stream, which is best read in its own order
            stretches.sort(key=lambda stretch: stretch.start)

        slices: list[Slice] = []
        for rows in stretches:
            partition = bisect_right(self._first_rows, rows.start) - 1
            start = rows.start - self._first_rows[partition]
            stop = start + len(rows)
            if slices and (slices[-1].partition, slices[-1].stop) == (partition, start):
                start = slices.pop().start
            slices.append(Slice(partition, start, stop))
        return slices

    def _rows_dealt(self, lane: int, positions: int) -> int:
        """How many of the epoch's first positions a lane fills."""
        return (positions + self._count - 1 - lane) // self._count

    def _shuffled(self, start: int, stop: int, *purpose: int | str) -> Line:
        """Those rows, with their partitions in a random order."""
        first, last = (bisect_right(self._first_rows, row) for row in (start, stop - 1))
        borders = [start, *self._first_rows[first:last], stop]
        # Empty partitions stay out of the draw, so they change no order.
        parts = [range(*ends) for ends in pairwise(borders) if ends[0] < ends[1]]
        return Line(parts[index] for index in stratified_order(len(parts), *purpose).tolist())
