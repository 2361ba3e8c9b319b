"""What an epoch still owes, after being run in legs with different world or batch sizes.

A position is a place in the order that the epoch's first leg would emit, rank after rank. Each leg
lays the positions that are owed end to end, and shares them out as if they were the whole data.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from gpuloader._plan.sharding import Share, share_of


class Leg(NamedTuple):
    world_size: int
    batch_size: int
    steps: int  # taken so far

    def share(self, rows: int, rank: int, drop_last: bool, shuffled: bool) -> Share:
        return share_of(
            rows, self.batch_size, rank, self.world_size, drop_last=drop_last, shuffled=shuffled
        )


class Line:
    """Stretches of integers, end to end."""

    def __init__(self, stretches: Iterable[range]) -> None:
        self._stretches = list(filter(None, stretches))
        self._starts = list(accumulate(map(len, self._stretches), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def cut(self, start: int, stop: int) -> Iterator[range]:
        index = bisect_right(self._starts, start) - 1
        while start < stop:
            first = self._starts[index]
            yield self._stretches[index][start - first : stop - first]
            start, index = self._starts[index + 1], index + 1


def owed_after(rows: int, legs: Sequence[Leg], drop_last: bool, shuffled: bool) -> Line:
    owed = Line([range(rows)])
    for leg in legs:
        shares = [leg.share(len(owed), rank, drop_last, shuffled) for rank in range(leg.world_size)]
        if leg.steps > shares[0].steps:
            raise ValueError(
                f"{leg.steps} steps cannot have been taken where there are {shares[0].steps}"
            )
        stops = [*(share.start for share in shares[1:]), len(owed)]
        owed = Line(
            stretch
            for share, stop in zip(shares, stops, strict=True)
            for stretch in owed.cut(share.start + share.rows_before(leg.steps), stop)
        )
    return owed
