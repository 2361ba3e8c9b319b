"""Row numbers that never fall, in two bytes each."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from gpuloader._dataset.readers.base import digest
from gpuloader._table import Array
from gpuloader._table.rows.order import Locator

STRETCH = 1 << 16


class Picks:
    def __init__(self, stretches: Iterable[Array]) -> None:
        """For each `STRETCH` of rows, the places of the picks within it."""
        places = [each.astype(np.uint16, copy=False) for each in stretches]
        self._before = np.cumsum([0, *map(len, places)], dtype=np.int64)
        self._places = np.concatenate([np.zeros(0, np.uint16), *places])

    @classmethod
    def of(cls, rows: Array | range) -> Picks:
        stop = rows[-1] + 1 if len(rows) else 0
        if isinstance(rows, range):
            ends = [len(range(rows.start, end, rows.step)) for end in range(0, stop, STRETCH)]
            runs = (rows[a:b] for a, b in zip(ends, [*ends[1:], None], strict=False))
            return cls(np.arange(run.start, run.stop, run.step) for run in runs)
        return cls(np.split(rows, np.searchsorted(rows, range(STRETCH, stop, STRETCH))))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, ranks: Array) -> Array:
        if len(ranks) < STRETCH // 16:
            stretches = np.searchsorted(self._before, ranks, "right") - 1
        else:
            stretches = self._locator.locate(ranks.astype(np.int64))[0].astype(np.int64)
        return stretches * STRETCH + self._places[ranks]

    @cached_property
    def _locator(self) -> Locator:
        return Locator(self._before)

    def count_below(self, rows: Array) -> Array:
        stretches = np.minimum(rows // STRETCH, len(self._before) - 1)
        counts, ends = self._before[stretches], [*self._before[1:], len(self)]
        for index, (row, stretch) in enumerate(zip(rows.tolist(), stretches.tolist(), strict=True)):
            own = self._places[counts[index] : ends[stretch]]
            counts[index] += own.searchsorted(np.uint16(row % STRETCH))
        return counts

    def others(self, rows: int) -> Picks:
        """Of that many rows, those that are not picked."""
        own = iter(np.split(self._places, self._before[1:-1]))
        sizes = (min(STRETCH, rows - start) for start in range(0, rows, STRETCH))
        return Picks(np.delete(np.arange(size), next(own, [])) for size in sizes)

    @cached_property
    def digest(self) -> bytes:
        counts = np.trim_zeros(np.diff(self._before), "b")
        return digest([counts, self._places]).encode()
