"""A choice of rows, as row numbers that never fall."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial

import numpy as np

from gpuloader._dataset.readers.base import digest
from gpuloader._dataset.readers.keeping import Keeper, Once
from gpuloader._plan import Permutation
from gpuloader._plan.random import derive_keys
from gpuloader._table import Array
from gpuloader._table.rows.order import Locator, permuted

STRETCH = 1 << 16  # rows that are drawn together, and whose places fit in two bytes
# Up to here, picks are known by their rows, and so alike however they were asked for.
_FEW_ROWS = 1 << 22
_KEPT_PLACES = 1 << 24


class Picks(ABC):
    """`is_drawn` says that looking a row up may cost the drawing of its stretch."""

    is_drawn = False

    @staticmethod
    def of(rows: Array | range) -> Picks:
        if isinstance(rows, range):
            return RangePicks(rows)
        stop = rows[-1] + 1 if len(rows) else 0
        return ListedPicks(np.split(rows, np.searchsorted(rows, range(STRETCH, stop, STRETCH))))

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, ranks: Array) -> Array: ...

    @abstractmethod
    def count_below(self, rows: Array) -> Array:
        """How many picks are lower than each of these rows, which never fall."""

    @abstractmethod
    def _counts(self) -> Array:
        """How many picks each stretch has."""

    @abstractmethod
    def _places_in(self, stretch: int) -> Array:
        """Its picks, counted from its start, as uint16."""

    def others(self, rows: int) -> Picks:
        """Of that many rows, those that are not picked."""

        def stretches() -> Iterator[Array]:
            listed = len(self._counts())
            for index, start in enumerate(range(0, rows, STRETCH)):
                places = np.arange(min(STRETCH, rows - start))
                yield np.delete(places, self._places_in(index)) if index < listed else places

        return ListedPicks(stretches())

    @cached_property
    def digest(self) -> bytes:
        """Of all the rows. Caches' keys and states of version 1 have it."""
        counts = np.trim_zeros(self._counts(), "b")
        state = hashlib.sha256(counts)
        for stretch in np.flatnonzero(counts).tolist():
            state.update(self._places_in(stretch))
        return state.hexdigest()[:16].encode()

    @property
    def quick_digest(self) -> bytes:
        """One that costs nothing for each row."""
        return self.digest


class RangePicks(Picks):
    def __init__(self, rows: range) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, ranks: Array) -> Array:
        return self._rows.start + ranks.astype(np.int64) * self._step

    def count_below(self, rows: Array) -> Array:
        return np.clip(-((self._rows.start - rows) // self._step), 0, len(self))

    @property
    def quick_digest(self) -> bytes:
        return (
            self.digest
            if len(self) <= _FEW_ROWS
            else repr((self._rows[0], self._step, len(self))).encode()
        )

    @property
    def _step(self) -> int:
        return self._rows.step if len(self) > 1 else 1

    def _counts(self) -> Array:
        stop = self._rows[-1] + 1 if self._rows else 0
        return np.diff(self.count_below(np.arange(0, stop + STRETCH, STRETCH)))

    def _places_in(self, stretch: int) -> Array:
        first, stop = self.count_below(np.array([stretch, stretch + 1]) * STRETCH)
        return self[np.arange(first, stop)].astype(np.uint16)


class ListedPicks(Picks):
    """Two bytes for each pick."""

    def __init__(self, stretches: Iterable[Array]) -> None:
        """For each `STRETCH` of rows, the places of the picks within it."""
        places = [each.astype(np.uint16, copy=False) for each in stretches]
        self._before = np.cumsum([0, *map(len, places)], dtype=np.int64)
        self._places = np.concatenate([np.zeros(0, np.uint16), *places])

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, ranks: Array) -> Array:
        if len(ranks) < STRETCH // 16:
            stretches = np.searchsorted(self._before, ranks, "right") - 1
        else:
            stretches = self._locator.locate(ranks.astype(np.int64))[0].astype(np.int64)
        return stretches * STRETCH + self._places[ranks]

    def count_below(self, rows: Array) -> Array:
        stretches = np.minimum(rows // STRETCH, len(self._before) - 1)
        counts, ends = self._before[stretches], [*self._before[1:], len(self)]
        for index, (row, stretch) in enumerate(zip(rows.tolist(), stretches.tolist(), strict=True)):
            own = self._places[counts[index] : ends[stretch]]
            counts[index] += own.searchsorted(np.uint16(row % STRETCH))
        return counts

    @cached_property
    def _locator(self) -> Locator:
        return Locator(self._before)

    def _counts(self) -> Array:
        return np.diff(self._before)

    def _places_in(self, stretch: int) -> Array:
        return self._places[self._before[stretch] : self._before[stretch + 1]]


class DrawnPicks(Picks):
    """A random choice that is worked out a stretch at a time, when it is needed.

    The rows are put in a line that is shuffled within stretches. `dealt_before` gives, for any
    places in that line, how many picks go to the places before each. So a stretch's count is known
    without shuffling it.
    """

    is_drawn = True

    def __init__(
        self, rows: int, dealt_before: Callable[[Array], Array], *purpose: int | str
    ) -> None:
        self._rows, self._dealt_before, self._purpose = rows, dealt_before, purpose
        self._before = dealt_before(np.append(np.arange(0, rows, STRETCH), rows))
        self._kept = Keeper(_KEPT_PLACES)
        self._counted: tuple[Array, Array] = self._before[:0], self._before[:0]

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, ranks: Array) -> Array:
        ranks = ranks.astype(np.int64, copy=False)
        if (ranks[1:] < ranks[:-1]).any():
            # A true permutation asks for rows from everywhere, again and again.
            if len(ranks) >= len(self._before) > 2:
                return self._listed[ranks]
            order = np.argsort(ranks)
            rows = np.empty_like(ranks)
            rows[order] = self[ranks[order]]
            return rows
        rows, done = np.empty_like(ranks), 0
        while done < len(ranks):
            stretch = int(self._before.searchsorted(ranks[done], "right")) - 1
            stop = int(ranks.searchsorted(self._before[stretch + 1]))
            rows[done:stop] = self._places_in(stretch)[ranks[done:stop] - self._before[stretch]]
            rows[done:stop] += stretch * STRETCH
            done = stop
        return rows

    def count_below(self, rows: Array) -> Array:
        known_rows, known_counts = self._counted
        if np.array_equal(rows, known_rows):  # each loader asks for the same borders again
            return known_counts
        stretches = np.where(rows < self._rows, rows // STRETCH, len(self._before) - 1)
        counts, places = self._before[stretches], rows % STRETCH
        inner = np.flatnonzero((places > 0) & (rows < self._rows))
        for members in np.split(inner, np.flatnonzero(np.diff(stretches[inner])) + 1):
            if len(members):
                times = self._times_picked(int(stretches[members[0]]), int(places[members[-1]]))
                counts[members] += _sums_of_first(times, places[members])
        self._counted = rows, counts
        return counts

    def others(self, rows: int) -> Picks:
        return DrawnPicks(rows, partial(_not_dealt_before, self._dealt_before), *self._purpose)

    @property
    def quick_digest(self) -> bytes:
        if self._rows <= _FEW_ROWS:
            return self.digest
        return digest([repr(self._purpose).encode(), self._before, self._places_in(0)]).encode()

    @cached_property
    def _listed(self) -> ListedPicks:
        return ListedPicks(map(self._draw, range(len(self._before) - 1)))

    def _counts(self) -> Array:
        return np.diff(self._before)

    def _places_in(self, stretch: int) -> Array:
        weight = max(self._before[stretch + 1] - self._before[stretch], STRETCH // 4)
        once: Once[Array] = self._kept.get(stretch, Once, weight, 0)
        return once.get(partial(self._draw, stretch))

    def _draw(self, stretch: int) -> Array:
        times = self._times_picked(stretch, min(STRETCH, self._rows - stretch * STRETCH))
        if times.max() <= 1:
            return np.flatnonzero(times.astype(bool)).astype(np.uint16)
        return np.repeat(np.arange(len(times), dtype=np.uint16), times)

    def _times_picked(self, stretch: int, count: int) -> Array:
        """For the first `count` rows of a stretch."""
        start = stretch * STRETCH
        order = Permutation(min(STRETCH, self._rows - start), derive_keys(*self._purpose, start))
        times = np.diff(self._dealt_before(np.arange(start, start + order.size + 1)))
        return times.take(permuted(order, 0, count))


def _not_dealt_before(dealt_before: Callable[[Array], Array], places: Array) -> Array:
    return places - dealt_before(places)


def _sums_of_first(numbers: Array, counts: Array) -> Array:
    """The counts never fall, and the last is that of all the numbers."""
    return numbers.sum() if len(counts) == 1 else numbers.cumsum()[counts - 1]
