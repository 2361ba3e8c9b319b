"""Selection vectors: sorted row numbers, perhaps with repeats, in compact forms.

The rows that are selected from are cut into **segments** of 65,536, so that a row's offset within
its segment fits in two bytes.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial

import numpy as np

from gpuloader._dataset.readers.bounded_cache import BoundedCache, SharedResult
from gpuloader._dataset.readers.digests import short_digest
from gpuloader._dataset.steps import Purpose
from gpuloader._plan import Permutation
from gpuloader._plan.random import derive_keys
from gpuloader._table import Array
from gpuloader._table.rows.order import Locator, permutation_rows

SEGMENT_ROWS = 1 << 16
# Up to this size a quick digest is the full one, so equal rows match however they were asked for.
_MAX_FULLY_DIGESTED_ROWS = 1 << 22
_MIN_LOCATOR_LOOKUPS = SEGMENT_ROWS // 16  # fewer are found by a binary search
_MAX_CACHED_OFFSETS = 1 << 24
_MIN_SEGMENT_WEIGHT = SEGMENT_ROWS // 4  # which bounds the number of cached segments


class SelectionVector(ABC):
    """A sorted sequence of row numbers, which is indexed like an array. Rows may repeat.

    Attributes:
        is_lazy: Whether looking an entry up may mean drawing its whole segment first.
    """

    is_lazy = False

    @staticmethod
    def of(rows: Array | range) -> SelectionVector:
        """Return the vector of these rows, which must be sorted."""
        if isinstance(rows, range):
            return RangeSelectionVector(rows)
        stop = rows[-1] + 1 if len(rows) else 0
        cuts = np.searchsorted(rows, range(SEGMENT_ROWS, stop, SEGMENT_ROWS))
        return ExplicitSelectionVector(np.split(rows, cuts))

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, indices: Array) -> Array:
        """Return the row numbers at these indices, which may come in any order."""

    @abstractmethod
    def count_below(self, rows: Array) -> Array:
        """Count the entries that are lower than each of these rows, which must be sorted."""

    @abstractmethod
    def _segment_counts(self) -> Array:
        """Return the number of entries in each segment."""

    @abstractmethod
    def _segment_offsets(self, segment: int) -> Array:
        """Return a segment's entries, counted from its start, as uint16."""

    def complement(self, total_rows: int) -> SelectionVector:
        """Return the rows below `total_rows` that are not selected."""

        def unselected_offsets() -> Iterator[Array]:
            segment_count = len(self._segment_counts())
            for segment, start in enumerate(range(0, total_rows, SEGMENT_ROWS)):
                offsets = np.arange(min(SEGMENT_ROWS, total_rows - start))
                if segment < segment_count:
                    offsets = np.delete(offsets, self._segment_offsets(segment))
                yield offsets

        return ExplicitSelectionVector(unselected_offsets())

    @cached_property
    def digest(self) -> bytes:
        """A hash of all the entries. Cache keys and states of version 1 hold it."""
        counts = np.trim_zeros(self._segment_counts(), "b")
        hasher = hashlib.sha256(counts)
        for segment in np.flatnonzero(counts).tolist():
            hasher.update(self._segment_offsets(segment))
        return hasher.hexdigest()[:16].encode()

    @property
    def quick_digest(self) -> bytes:
        """A hash that does not list a large vector, unless that is listed already."""
        return self.digest


class RangeSelectionVector(SelectionVector):
    """The rows of a `range` with a positive step, which take no memory."""

    def __init__(self, rows: range) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, indices: Array) -> Array:
        return self._rows.start + indices.astype(np.int64) * self._step

    def count_below(self, rows: Array) -> Array:
        steps_rounded_up = -((self._rows.start - rows) // self._step)
        return np.clip(steps_rounded_up, 0, len(self))

    @property
    def quick_digest(self) -> bytes:
        if len(self) <= _MAX_FULLY_DIGESTED_ROWS:
            return self.digest
        return repr((self._rows[0], self._step, len(self))).encode()

    @property
    def _step(self) -> int:
        """The range's step. With one row or none, that could be too large for int64."""
        return self._rows.step if len(self) > 1 else 1

    def _segment_counts(self) -> Array:
        stop = self._rows[-1] + 1 if self._rows else 0
        return np.diff(self.count_below(np.arange(0, stop + SEGMENT_ROWS, SEGMENT_ROWS)))

    def _segment_offsets(self, segment: int) -> Array:
        first, stop = self.count_below(np.array([segment, segment + 1]) * SEGMENT_ROWS)
        return self[np.arange(first, stop)].astype(np.uint16)  # the cast leaves the offsets


class ExplicitSelectionVector(SelectionVector):
    """Rows that are listed one by one, at two bytes each."""

    def __init__(self, segments: Iterable[Array]) -> None:
        """Take an array for each segment, of its selected rows or of their offsets within it."""
        offsets = [segment.astype(np.uint16, copy=False) for segment in segments]
        # The index of each segment's first entry, followed by the length.
        self._first_indices = np.cumsum([0, *map(len, offsets)], dtype=np.int64)
        self._offsets = np.concatenate([np.zeros(0, np.uint16), *offsets])

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, indices: Array) -> Array:
        if len(indices) < _MIN_LOCATOR_LOOKUPS:
            segments = np.searchsorted(self._first_indices, indices, "right") - 1
        else:
            segments, _ = self._locator.locate(indices.astype(np.int64))
            segments = segments.astype(np.int64)
        return segments * SEGMENT_ROWS + self._offsets[indices]

    def count_below(self, rows: Array) -> Array:
        # Rows beyond the last segment fall in an empty one that follows it.
        segments = np.minimum(rows // SEGMENT_ROWS, len(self._first_indices) - 1)
        stop_indices = [*self._first_indices[1:], len(self)]
        counts = self._first_indices[segments]
        for index, (row, segment) in enumerate(zip(rows.tolist(), segments.tolist(), strict=True)):
            offsets = self._offsets[self._first_indices[segment] : stop_indices[segment]]
            counts[index] += offsets.searchsorted(np.uint16(row % SEGMENT_ROWS))
        return counts

    @cached_property
    def _locator(self) -> Locator:
        return Locator(self._first_indices)

    def _segment_counts(self) -> Array:
        return np.diff(self._first_indices)

    def _segment_offsets(self, segment: int) -> Array:
        return self._offsets[self._first_indices[segment] : self._first_indices[segment + 1]]


class RandomSelectionVector(SelectionVector):
    """A random selection from `total_rows` rows, drawn a segment at a time when it is needed.

    Each row has a position, which is its number after a shuffle within its segment. For any
    positions, `count_before` returns how many entries go to all the positions before each. So the
    number of a segment's entries is known without shuffling it. `purpose` seeds the shuffles.
    """

    is_lazy = True

    def __init__(
        self, total_rows: int, count_before: Callable[[Array], Array], *purpose: int | str
    ) -> None:
        self._total_rows = total_rows
        self._count_before = count_before
        self._purpose = purpose
        segment_bounds = np.append(np.arange(0, total_rows, SEGMENT_ROWS), total_rows)
        # The index of each segment's first entry, followed by the length.
        self._first_indices = count_before(segment_bounds)
        self._num_segments = len(segment_bounds) - 1
        self._drawn_segments = BoundedCache(_MAX_CACHED_OFFSETS)
        # The last argument and result of `count_below`, as a pair so that threads see both at once.
        nothing = self._first_indices[:0]
        self._last_counted: tuple[Array, Array] = nothing, nothing

    def __len__(self) -> int:
        return int(self._first_indices[-1])

    def __getitem__(self, indices: Array) -> Array:
        indices = indices.astype(np.int64, copy=False)
        is_sorted = (indices[1:] >= indices[:-1]).all()
        if is_sorted:
            return self._look_up_sorted(indices)
        # A global shuffle asks for rows from every segment, again and again, so list them once.
        if self._num_segments > 1 and len(indices) > self._num_segments:
            return self._explicit[indices]
        order = np.argsort(indices)
        rows = np.empty_like(indices)
        rows[order] = self._look_up_sorted(indices[order])
        return rows

    def _look_up_sorted(self, indices: Array) -> Array:
        rows = np.empty_like(indices)
        start = 0
        while start < len(indices):
            segment = int(self._first_indices.searchsorted(indices[start], "right")) - 1
            stop = int(indices.searchsorted(self._first_indices[segment + 1]))
            local_indices = indices[start:stop] - self._first_indices[segment]
            rows[start:stop] = self._segment_offsets(segment)[local_indices]
            rows[start:stop] += segment * SEGMENT_ROWS  # apart, since the offsets are uint16
            start = stop
        return rows

    def count_below(self, rows: Array) -> Array:
        last_rows, last_counts = self._last_counted
        if np.array_equal(rows, last_rows):  # each loader asks for the same rows again
            return last_counts
        is_before_end = rows < self._total_rows
        segments = np.where(is_before_end, rows // SEGMENT_ROWS, self._num_segments)
        offsets = rows % SEGMENT_ROWS
        counts = self._first_indices[segments]
        # Only a row in the middle of a segment needs that segment to be shuffled.
        in_middle = np.flatnonzero(is_before_end & (offsets > 0))
        segment_changes = np.flatnonzero(np.diff(segments[in_middle])) + 1
        for group in np.split(in_middle, segment_changes):
            if len(group):
                repeats = self._repeats(int(segments[group[0]]), int(offsets[group[-1]]))
                counts[group] += _prefix_sums(repeats, offsets[group])
        self._last_counted = rows, counts
        return counts

    def complement(self, total_rows: int) -> SelectionVector:
        count_before = partial(_count_unselected_before, self._count_before)
        return RandomSelectionVector(total_rows, count_before, *self._purpose)

    @property
    def quick_digest(self) -> bytes:
        if self._total_rows <= _MAX_FULLY_DIGESTED_ROWS:
            return self.digest
        parts = [repr(self._purpose).encode(), self._first_indices, self._segment_offsets(0)]
        return short_digest(parts).encode()

    @cached_property
    def _explicit(self) -> ExplicitSelectionVector:
        return ExplicitSelectionVector(map(self._draw_segment, range(self._num_segments)))

    def _segment_counts(self) -> Array:
        return np.diff(self._first_indices)

    def _segment_offsets(self, segment: int) -> Array:
        count = self._first_indices[segment + 1] - self._first_indices[segment]
        weight = max(count, _MIN_SEGMENT_WEIGHT)
        result: SharedResult[Array]
        result = self._drawn_segments.get(segment, SharedResult, weight, progress=0)
        return result.get(partial(self._draw_segment, segment))

    def _draw_segment(self, segment: int) -> Array:
        segment_rows = min(SEGMENT_ROWS, self._total_rows - segment * SEGMENT_ROWS)
        repeats = self._repeats(segment, segment_rows)
        if repeats.max() <= 1:  # a faster way to the same result
            return np.flatnonzero(repeats.astype(bool)).astype(np.uint16)
        return np.repeat(np.arange(len(repeats), dtype=np.uint16), repeats)

    def _repeats(self, segment: int, count: int) -> Array:
        """Return how many times each of the first `count` rows of a segment is selected."""
        start = segment * SEGMENT_ROWS
        permutation = segment_permutation(self._total_rows, start, self._purpose)
        positions = np.arange(start, start + permutation.size + 1)
        repeats_by_position = np.diff(self._count_before(positions))
        return repeats_by_position.take(permutation_rows(permutation, 0, count))


def segment_permutation(total_rows: int, start: int, purpose: Purpose) -> Permutation:
    """Return the shuffle of the segment that begins at row `start`."""
    return Permutation(min(SEGMENT_ROWS, total_rows - start), derive_keys(*purpose, start))


def _count_unselected_before(count_before: Callable[[Array], Array], positions: Array) -> Array:
    return positions - count_before(positions)


def _prefix_sums(numbers: Array, lengths: Array) -> Array:
    """Sum the prefixes of these lengths, which are sorted and end with `len(numbers)`."""
    if len(lengths) == 1:
        return numbers.sum()
    return numbers.cumsum()[lengths - 1]
