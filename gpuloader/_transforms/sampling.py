"""Draws ids at random, uniformly or by weight, with some ids excluded for each row."""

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
# A draw that hits an excluded id this often is made directly from the ids that its row allows.
_MAX_REDRAWS = 32
# Several arrays here pack two numbers into an int64, as `(high << 32) | low`.
_LOW_BITS = 0xFFFFFFFF


class Sampler:
    """Draws from `ids`, in proportion to `weights` if there are any. A draw takes constant time."""

    def __init__(self, ids: range, weights: Array | None) -> None:
        self._ids = ids
        self._probabilities = None if weights is None else weights / weights.sum()

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        """Return independent draws, as int64."""
        drawn = empty(shape, np.int64)
        flat = drawn.reshape(-1)
        for start in range(0, len(flat), _DRAWS_AT_ONCE):
            part = flat[start : start + _DRAWS_AT_ONCE]
            np.add(self._draw_positions(len(part), rng), self._ids.start, out=part)
        return drawn

    def redraw_excluded(
        self, drawn: Array, rows: Array, excluded: Exclusions, rng: np.random.Generator
    ) -> None:
        """Replace each of the flat `drawn` ids that is excluded for its row in `rows`."""
        pending = np.flatnonzero(excluded.contains(rows, drawn))
        for _ in range(_MAX_REDRAWS):
            if not len(pending):
                return
            drawn[pending] = self.draw((len(pending),), rng)
            pending = pending[excluded.contains(rows[pending], drawn[pending])]
        for row in np.unique(rows[pending]).tolist():
            in_row = pending[rows[pending] == row]
            drawn[in_row] = self._draw_allowed(excluded.ids_of_row(row), len(in_row), rng)

    def log_probabilities(self, ids: Array) -> Array:
        """Return the log of each id's chance in one draw, as float32, or 0 if it has no chance."""
        positions = ids.astype(np.int64) - self._ids.start
        is_drawable = (positions >= 0) & (positions < len(self._ids))
        if self._probabilities is None:
            logs = -np.log(len(self._ids))
        else:
            logs = self._log_probabilities.take(positions, mode="clip")
        # Multiplying by the mask zeroes the other ids, in one pass and straight into the result.
        return np.multiply(is_drawable, logs, out=empty(ids.shape, np.float32))

    @cached_property
    def _log_probabilities(self) -> Array:
        probabilities: Array = self._probabilities
        return np.log(np.where(probabilities > 0, probabilities, 1)).astype(np.float32)

    @cached_property
    def _alias_table(self) -> Array:
        return _build_alias_table(self._probabilities)

    def _draw_positions(self, count: int, rng: np.random.Generator) -> Array:
        """Draw positions within the range of ids."""
        if self._probabilities is None:
            return rng.integers(len(self._ids), size=count)
        # The high bits of one random number choose a slot, and the low 32 bits choose within it.
        draws = rng.integers(len(self._ids) << 32, size=count)
        slots = draws >> 32
        entries = self._alias_table.take(slots)
        takes_alias = (draws & _LOW_BITS) >= (entries & _LOW_BITS)
        distances_to_alias = entries >> 32
        return slots + takes_alias * distances_to_alias  # unlike `np.where`, it does not branch

    def _draw_allowed(self, excluded: Array, count: int, rng: np.random.Generator) -> Array:
        """Draw from the ids that are not `excluded`, in time that grows with all the ids."""
        if self._probabilities is None:
            weights = np.ones(len(self._ids))
        else:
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
        is_drawable = (ids >= drawable.start) & (ids < drawable.stop)
        pairs = np.sort(_pack_pairs(rows[is_drawable], ids[is_drawable]))
        is_first = np.diff(pairs, prepend=-1) != 0
        self._pairs = pairs[is_first]
        self._index = Index(pa.array(self._pairs), "the positives", are_distinct=True)

    def contains(self, rows: Array, ids: Array) -> Array:
        """Return whether `ids[i]` is excluded for `rows[i]`, for each `i`."""
        return self._index.find(_pack_pairs(rows, ids), first_id=0, absent=-1) >= 0

    def ids_of_row(self, row: int) -> Array:
        start, stop = np.searchsorted(self._pairs, [_pack_pairs(row, 0), _pack_pairs(row + 1, 0)])
        return self._pairs[start:stop] & _LOW_BITS


def _pack_pairs(high: Array, low: Array) -> Array:
    return (high << 32) | low


def _build_alias_table(probabilities: Array) -> Array:
    """Build Walker's alias table, with an int64 for each slot.

    Each slot is drawn equally often, and then gives its own id or one other, its alias. The low 32
    bits of an entry are the chance of its own id, and the high bits are the distance to the alias.

    An id whose weight is below the mean is light, and the rest of its slot goes to a heavy id. The
    heavy ids fill the light ones' slots in turn. One that has given away more than its surplus
    leaves that much of its own slot to the next. Running sums find all of this without a loop.
    """
    shares = probabilities * len(probabilities)  # in slots, so that the mean is 1
    is_heavy = shares >= min(shares.max(), 1)  # rounding may put equal weights just below 1
    light = np.flatnonzero(~is_heavy)
    heavy = np.flatnonzero(is_heavy)
    running_deficits = np.r_[0, np.cumsum(1 - shares[light])]
    running_surpluses = np.cumsum(np.maximum(shares[heavy] - 1, 0))

    # A light id's alias is the first heavy id that still has some surplus.
    aliases = np.empty(len(shares), np.int64)
    donors = np.searchsorted(running_surpluses, running_deficits[:-1], "right")
    aliases[light] = heavy.take(donors, mode="clip")

    # A heavy id's alias is the next heavy id, which makes up for what it gave beyond its surplus.
    aliases[heavy] = np.r_[heavy[1:], heavy[-1]]
    lights_filled = np.searchsorted(running_deficits, running_surpluses)
    overdrafts = running_deficits.take(lights_filled, mode="clip") - running_surpluses
    shares[heavy] = 1 - overdrafts

    chances = np.clip(shares * 2.0**32, 0, _LOW_BITS).astype(np.int64)
    distances_to_alias = aliases - np.arange(len(shares))
    return _pack_pairs(distances_to_alias, chances)
