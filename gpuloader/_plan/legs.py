"""Finds the rows that remain of an epoch that was resumed at other world or batch sizes.

A **leg** is a part of an epoch that is run at one world size and batch size. A **position** is an
index into the order in which the first leg would emit the rows, rank after rank. Each later leg
lays the remaining positions end to end, and shards them as if they were the whole dataset.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from gpuloader._plan.sharding import Shard, shard_of


class Leg(NamedTuple):
    """A part of an epoch at one world size and batch size. States store the fields in order."""

    world_size: int
    batch_size: int
    steps: int  # taken so far

    def shard(self, rows: int, rank: int, drop_last: bool, shuffled: bool) -> Shard:
        """Returns a rank's shard, given the number of rows that remain when the leg begins."""
        return shard_of(
            rows, self.batch_size, rank, self.world_size, drop_last=drop_last, shuffled=shuffled
        )

    def after(self, steps: int) -> Leg:
        """Returns the leg with `steps` more steps taken."""
        return self._replace(steps=self.steps + steps)


class RangeChain:
    """A sequence of integers, stored as ranges that are laid end to end."""

    def __init__(self, ranges: Iterable[range]) -> None:
        self._ranges = list(filter(None, ranges))  # without the empty ones
        self._starts = list(accumulate(map(len, self._ranges), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def between(self, start: int, stop: int) -> Iterator[range]:
        """Yields the items from index `start` up to `stop`, as ranges."""
        index = bisect_right(self._starts, start) - 1
        while start < stop:
            offset = self._starts[index]
            yield self._ranges[index][start - offset : stop - offset]
            index += 1
            start = self._starts[index]


def remaining_positions(
    rows: int, legs: Sequence[Leg], drop_last: bool, shuffled: bool
) -> RangeChain:
    """Returns the positions of an epoch of `rows` rows that none of the `legs` has emitted."""
    remaining = RangeChain([range(rows)])
    for leg in legs:
        shards = [
            leg.shard(len(remaining), rank, drop_last, shuffled) for rank in range(leg.world_size)
        ]
        if leg.steps > shards[0].steps:
            raise ValueError(
                f"{leg.steps} steps cannot have been taken where there are {shards[0].steps}"
            )
        # The last shard also keeps the rows that `drop_last` left out, for the next leg to use.
        stops = [shard.start for shard in shards[1:]] + [len(remaining)]
        unused: list[range] = []
        for shard, stop in zip(shards, stops, strict=True):
            unused += remaining.between(shard.start + shard.rows_before(leg.steps), stop)
        remaining = RangeChain(unused)
    return remaining
