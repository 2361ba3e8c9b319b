"""Drawing ids at random, uniformly or by weight, and leaving some out."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._base.memory import empty
from gpuloader._table import Array
from gpuloader._transforms.index import Index

# So many draws at a time keep NumPy's temporary arrays in the processor's cache.
_DRAWS_AT_ONCE = 1 << 14
# A draw that is refused this often is made directly from the ids that its row allows.
_MOST_REDRAWS = 32


class Sampler:
    """Draws from `ids`, in proportion to `weights` if there are any. A draw takes constant time."""

    def __init__(self, ids: range, weights: Array | None) -> None:
        self._ids = ids
        self._probabilities = None if weights is None else weights / weights.sum()

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        """Independent draws, as int64."""
        drawn = empty(shape, np.int64)
        flat = drawn.reshape(-1)
        for start in range(0, len(flat), _DRAWS_AT_ONCE):
            part = flat[start : start + _DRAWS_AT_ONCE]
            np.add(self._draw_places(len(part), rng), self._ids.start, out=part)
        return drawn

    def redraw_excluded(
        self, drawn: Array, rows: Array, excluded: Exclusions, rng: np.random.Generator
    ) -> None:
        """Replace each of the flat `drawn` ids that is excluded for its row in `rows`."""
        pending = np.flatnonzero(excluded.contains(rows, drawn))
        for _ in range(_MOST_REDRAWS):
            if not len(pending):
                return
            drawn[pending] = self.draw((len(pending),), rng)
            pending = pending[excluded.contains(rows[pending], drawn[pending])]
        for row in np.unique(rows[pending]).tolist():
            places = pending[rows[pending] == row]
            drawn[places] = self._draw_others(excluded.of_row(row), len(places), rng)

    def log_probabilities(self, ids: Array) -> Array:
        """The log of each id's chance in one draw, as float32. It is 0 for an id that has none."""
        places = ids.astype(np.int64) - self._ids.start
        is_known = (places >= 0) & (places < len(self._ids))
        result = empty(ids.shape, np.float32)
        if self._probabilities is None:
            return np.multiply(is_known, -np.log(len(self._ids)), out=result)
        return np.multiply(is_known, self._logs.take(places, mode="clip"), out=result)

    @cached_property
    def _logs(self) -> Array:
        probabilities: Array = self._probabilities
        return np.log(np.where(probabilities > 0, probabilities, 1)).astype(np.float32)

    @cached_property
    def _alias_table(self) -> Array:
        return _alias_table(self._probabilities)

    def _draw_places(self, count: int, rng: np.random.Generator) -> Array:
        if self._probabilities is None:
            return rng.integers(len(self._ids), size=count)
        # The high bits of one random number choose a slot, and the low 32 bits choose within it.
        draws = rng.integers(len(self._ids) << 32, size=count)
        slots = draws >> 32
        entries = self._alias_table.take(slots)
        is_alias = (draws & 0xFFFFFFFF) >= (entries & 0xFFFFFFFF)
        return slots + is_alias * (entries >> 32)

    def _draw_others(self, excluded: Array, count: int, rng: np.random.Generator) -> Array:
        weights = np.ones(len(self._ids))
        if self._probabilities is not None:
            weights = self._probabilities.copy()
        weights[excluded - self._ids.start] = 0
        if not weights.any():
            raise DataError(
                "the positives include every id that could be drawn, so there is no negative; "
                "leave such rows out with filter=, or leave out exclude="
            )
        return rng.choice(len(weights), count, p=weights / weights.sum()) + self._ids.start


class Exclusions:
    """The ids that may not be drawn for each row, as a set of (row, id) pairs."""

    def __init__(self, rows: Array, ids: Array, drawable: range) -> None:
        ids = ids.astype(np.int64, copy=False)
        matters = (ids >= drawable.start) & (ids < drawable.stop)
        pairs = np.sort(_pairs(rows[matters], ids[matters]))
        self._pairs = pairs[np.diff(pairs, prepend=-1) != 0]
        self._index = Index(pa.array(self._pairs), "the positives", are_distinct=True)

    def contains(self, rows: Array, ids: Array) -> Array:
        return self._index.find(_pairs(rows, ids), 0, -1) >= 0

    def of_row(self, row: int) -> Array:
        start, stop = np.searchsorted(self._pairs, [row << 32, (row + 1) << 32])
        return self._pairs[start:stop] & 0xFFFFFFFF


def _pairs(rows: Array, ids: Array) -> Array:
    return rows << 32 | ids


def _alias_table(probabilities: Array) -> Array:
    """Walker's alias table, with an int64 for each slot.

    Each slot is drawn equally often, and then gives its own id or one other, its alias. The low 32
    bits of an entry are the chance of its own id, and the high bits are the distance to the alias.

    An id whose weight is below the mean is light, and the rest of its slot goes to a heavy id. The
    heavy ids serve the light ones in turn. One that has given away more than its surplus leaves
    that much of its own slot to the next. Running sums find all of this without a loop.
    """
    shares = probabilities * len(probabilities)
    is_heavy = shares >= min(shares.max(), 1)  # rounding may put equal weights just below 1
    light, heavy = np.flatnonzero(~is_heavy), np.flatnonzero(is_heavy)
    deficits = np.r_[0, np.cumsum(1 - shares[light])]
    surpluses = np.cumsum(np.maximum(shares[heavy] - 1, 0))

    aliases = np.empty(len(shares), np.int64)
    donors = np.searchsorted(surpluses, deficits[:-1], "right")
    aliases[light] = heavy.take(donors, mode="clip")
    aliases[heavy] = np.r_[heavy[1:], heavy[-1]]
    given = deficits.take(np.searchsorted(deficits, surpluses), mode="clip")
    shares[heavy] = 1 - (given - surpluses)

    chances = np.clip(shares * 2.0**32, 0, 0xFFFFFFFF).astype(np.int64)
    return (aliases - np.arange(len(shares))) << 32 | chances
