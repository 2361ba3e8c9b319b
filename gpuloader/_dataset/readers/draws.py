"""Splits and resamples. They depend on the rows' order and the seed, and not on the partitions.

They work on one segment of `SEGMENT_ROWS` rows at a time, so that their memory is bounded. A
**class** is the rows that have one value in a column, and its key is the hash of that value.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from gpuloader._base.errors import DataError, unknown_column
from gpuloader._dataset.readers.apportioning import (
    assign_groups,
    copies_at,
    copies_before,
    count_in_group_before,
)
from gpuloader._dataset.readers.base import Reader
from gpuloader._dataset.readers.passes import map_partitions
from gpuloader._dataset.readers.redrawn import RedrawnReader, purpose_for_epoch, require_fixed_rows
from gpuloader._dataset.readers.selection_vector import (
    SEGMENT_ROWS,
    ExplicitSelectionVector,
    RandomSelectionVector,
    SelectionVector,
    segment_permutation,
)
from gpuloader._dataset.readers.subset import subset_of
from gpuloader._dataset.readers.weighted import with_weights
from gpuloader._dataset.steps import Purpose
from gpuloader._plan.random import derive_keys
from gpuloader._table import Array, TensorTable
from gpuloader._table.rows.hashing import hash_to_unit_interval, hash_values
from gpuloader._table.rows.order import permutation_rows

_KEY_BITS = 32  # in each number that `derive_keys` returns
_PHASE_BITS = 20


def split(
    reader: Reader, shares: Sequence[float], seed: int, stratify: str | None, by: str | None
) -> list[SelectionVector]:
    """Return the rows of each part of `Dataset.split`."""
    if stratify is not None and by is not None:
        raise ValueError("pass stratify or by, not both: a key's rows may be of several classes")
    require_fixed_rows(reader, "a split")
    if by is not None:
        assignments = _assign_splits_by_key(reader, shares, seed, by)
    elif stratify is not None:
        assignments = _assign_stratified_splits(reader, shares, seed, stratify)
    else:
        counters = [partial(count_in_group_before, shares, part) for part in range(len(shares))]
        return [RandomSelectionVector(reader.rows, counter, seed, "split") for counter in counters]

    segments_by_part: list[list[Array]] = [[] for _ in shares]
    for part_of_row in assignments:
        for part, segments in enumerate(segments_by_part):
            segments.append(np.flatnonzero(part_of_row == part).astype(np.uint16))
    return [ExplicitSelectionVector(segments) for segments in segments_by_part]


def _assign_splits_by_key(
    reader: Reader, shares: Sequence[float], seed: int, column: str
) -> Iterator[Array]:
    """Yield each row's part, a segment at a time. It follows from the value in `column` alone."""
    thresholds = np.cumsum(shares)[:-1] / sum(shares)
    for keys in _class_keys(reader, column, "by"):
        yield np.searchsorted(thresholds, hash_to_unit_interval(keys, seed, "split"), "right")


def _assign_stratified_splits(
    reader: Reader, shares: Sequence[float], seed: int, column: str
) -> Iterator[Array]:
    """Yield each row's part, a segment at a time, so that every class is split by `shares`."""
    for keys, positions in _positions_in_classes(reader, column, "stratify", seed, epoch=0):
        # Each class rounds differently, or classes of one row would all go to the same part.
        phases = [
            hash_to_unit_interval(keys, seed, "phase", part) for part in range(len(shares) - 1)
        ]
        yield assign_groups(positions, shares, phases).groups


def resample(
    reader: Reader,
    rows: int,
    seed: int,
    weights: str | Array | None,
    balance: str | None,
    weight_column: str | None,
    each_epoch: bool,
) -> Reader:
    """Return the reader of `Dataset.resample`."""
    if weights is not None and balance is not None:
        raise ValueError("pass weights or balance, not both")
    if rows and not reader.rows:
        raise ValueError(f"there are no rows to draw {rows} from")
    if weights is not None or balance is not None:
        require_fixed_rows(reader, "a draw by weights or balance")

    draw: _Draw
    if balance is not None:
        draw = _BalancedDraw(reader, rows, seed, balance)
    elif weights is not None:
        if each_epoch and not isinstance(weights, str):
            weights = np.array(weights)  # a copy, since the caller may change it between epochs
        draw = _WeightedDraw(reader, rows, seed, weights, each_epoch)
    else:
        draw = _UniformDraw(reader, rows, seed)

    first_selection = draw.select(epoch=0)
    if weight_column is not None:
        reader = with_weights(reader, weight_column, draw.correcting_weights())
    first_epoch = subset_of(reader, first_selection)
    if each_epoch:
        return RedrawnReader(partial(_subset_for_epoch, reader, draw), first_epoch)
    return first_epoch


def _subset_for_epoch(reader: Reader, draw: _Draw, epoch: int) -> Reader:
    return subset_of(reader.for_epoch(epoch), draw.select(epoch))


class _Draw(ABC):
    """A way to draw `sample_rows` of a reader's rows, with repeats where they are needed."""

    def __init__(self, reader: Reader, sample_rows: int, seed: int) -> None:
        self._reader = reader
        self._sample_rows = sample_rows
        self._seed = seed

    @abstractmethod
    def select(self, epoch: int) -> SelectionVector:
        """Return the rows that are drawn in this epoch."""

    @abstractmethod
    def correcting_weights(self) -> Array:
        """Return 1 over the number of times that a row is expected. Call `select` first.

        The result has a float32 for each of the reader's rows, or is one scalar for them all.
        """


class _UniformDraw(_Draw):
    """A draw in which all rows are equally likely."""

    def select(self, epoch: int) -> SelectionVector:
        counter = partial(copies_before, self._sample_rows, max(self._reader.rows, 1))
        purpose = purpose_for_epoch(epoch, self._seed, "resample")
        return RandomSelectionVector(self._reader.rows, counter, *purpose)

    def correcting_weights(self) -> Array:
        return np.array(self._reader.rows / max(self._sample_rows, 1), np.float32)


class _BalancedDraw(_Draw):
    """A draw that gives each class an equal quota of rows."""

    def __init__(self, reader: Reader, sample_rows: int, seed: int, column: str) -> None:
        super().__init__(reader, sample_rows, seed)
        sizes: Counter[int] = Counter()
        for keys in _class_keys(reader, column, "balance"):
            distinct, counts = np.unique(keys, return_counts=True)
            sizes.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
        self._column = column
        self._sorted_keys = np.array(sorted(sizes), np.uint64)
        self._class_sizes = np.array([sizes[key] for key in self._sorted_keys.tolist()])
        self._quotas = copies_at(sample_rows, max(len(sizes), 1), np.arange(len(sizes)))

    def select(self, epoch: int) -> SelectionVector:
        return _selection_from_counts(self._counts_by_segment(epoch))

    def _counts_by_segment(self, epoch: int) -> Iterator[Array]:
        segments = _positions_in_classes(self._reader, self._column, "balance", self._seed, epoch)
        for keys, positions in segments:
            classes = np.searchsorted(self._sorted_keys, keys)
            yield copies_at(self._quotas[classes], self._class_sizes[classes], positions)

    def correcting_weights(self) -> Array:
        expected = self._quotas / self._class_sizes
        segments = _class_keys(self._reader, self._column, "balance")
        return _reciprocals(expected[np.searchsorted(self._sorted_keys, keys)] for keys in segments)


class _WeightedDraw(_Draw):
    """Systematic sampling: a row comes its expected number of times, rounded up or down.

    The rows are shuffled, and their weights are laid end to end. Evenly spaced points along the
    whole length then select them.
    """

    def __init__(
        self, reader: Reader, sample_rows: int, seed: int, weights: str | Array, each_epoch: bool
    ) -> None:
        super().__init__(reader, sample_rows, seed)
        self._weights = weights
        self._each_epoch = each_epoch

    def select(self, epoch: int) -> SelectionVector:
        # The sum's rounding depends on the order, and the last row must end exactly on it.
        total = max((totals[-1] for _, totals in self._running_totals(epoch)), default=0)
        if not 0 < total < np.inf:
            raise DataError(
                f"weights add up to {total}; some must be above 0, and their sum finite"
            )
        self._total_weight = total
        return _selection_from_counts(self._counts_by_segment(epoch, total))

    def correcting_weights(self) -> Array:
        segments = _weight_segments(self._reader, self._weights)
        return _reciprocals(
            weights / self._total_weight * self._sample_rows for weights in segments
        )

    def _counts_by_segment(self, epoch: int, total: float) -> Iterator[Array]:
        phase = self._phase(epoch)
        for order, totals in self._running_totals(epoch):
            drawn_before = np.floor(totals / total * self._sample_rows + phase)
            counts = np.empty(len(order), np.int64)
            counts[order] = np.diff(drawn_before)
            yield counts

    def _phase(self, epoch: int) -> float:
        """Return the offset of the sampling points, strictly between 0 and 1.

        Round weights often add up to exactly one half, where a float's error can move a point to
        the next row. A fixed draw keeps that phase, since its seed has always picked those rows.
        """
        if not self._each_epoch:
            return 0.5
        random_bits = derive_keys(self._seed, epoch, "phase")[0] >> (_KEY_BITS - _PHASE_BITS)
        return (random_bits + 0.5) / (1 << _PHASE_BITS)

    def _running_totals(self, epoch: int) -> Iterator[tuple[Array, Array]]:
        """Yield each segment's shuffled order, and the running total of the weights in that order.

        The totals begin with that of the earlier segments, so they outnumber the rows by one.
        """
        segments = _weight_segments(self._reader, self._weights)
        purpose = purpose_for_epoch(epoch, self._seed, "resample")
        orders = _shuffled_orders(self._reader.rows, purpose)
        total = 0.0
        for weights, order in zip(segments, orders, strict=True):
            totals = np.cumsum(np.r_[total, weights[order]])
            total = totals[-1]
            yield order, totals


def _reciprocals(segments: Iterable[Array]) -> Array:
    with np.errstate(divide="ignore", over="ignore"):  # for rows that are never drawn
        reciprocals = [(1 / numbers).astype(np.float32) for numbers in segments]
    return np.concatenate([np.zeros(0, np.float32), *reciprocals])


def _selection_from_counts(segments: Iterable[Array]) -> SelectionVector:
    """Select each row as many times as its count says."""
    return ExplicitSelectionVector(
        np.repeat(np.arange(len(counts), dtype=np.uint16), counts) for counts in segments
    )


def _shuffled_orders(rows: int, purpose: Purpose) -> Iterator[Array]:
    """Yield a random order for each segment's rows, numbered from the segment's start."""
    for start in range(0, rows, SEGMENT_ROWS):
        permutation = segment_permutation(rows, start, purpose)
        yield permutation_rows(permutation, 0, permutation.size).astype(np.int64)


def _weight_segments(reader: Reader, weights: str | Array) -> Iterator[Array]:
    """Yield the checked weights as float64, a segment at a time."""
    if isinstance(weights, str):
        if weights in reader.schema and reader.schema[weights].is_text:
            raise ValueError(f"weights: column {weights!r} is text; to even it out, use balance=")
        as_float = partial(np.asarray, dtype=np.float64)
        segments = _column_segments(reader, weights, "weights", as_float)
    else:
        array = np.asarray(weights, np.float64)
        if array.shape != (reader.rows,):
            raise ValueError(f"weights must be a column's name, or {reader.rows} numbers")
        starts = range(0, reader.rows, SEGMENT_ROWS)
        segments = (array[start : start + SEGMENT_ROWS] for start in starts)
    for segment in segments:
        is_valid = (segment >= 0) & (segment < np.inf)
        if not is_valid.all():
            invalid = segment[~is_valid][0]
            raise DataError(f"weights: one is {invalid}; each must be finite and not < 0")
        yield segment


def _positions_in_classes(
    reader: Reader, column: str, argument: str, seed: int, epoch: int
) -> Iterator[tuple[Array, Array]]:
    """Yield for each segment its rows' class keys, and each row's position within its class.

    Positions go on from one segment to the next, and are shuffled within each.
    """
    seen: Counter[int] = Counter()
    orders = _shuffled_orders(reader.rows, purpose_for_epoch(epoch, seed, argument))
    for keys, shuffled in zip(_class_keys(reader, column, argument), orders, strict=True):
        by_class = shuffled[np.argsort(keys[shuffled], kind="stable")]
        classes, starts, sizes = np.unique(keys[by_class], return_index=True, return_counts=True)
        seen_before = np.array([seen[key] for key in classes.tolist()])
        seen.update(dict(zip(classes.tolist(), sizes.tolist(), strict=True)))
        positions = np.empty(len(keys), np.int64)
        positions[by_class] = np.arange(len(keys)) + np.repeat(seen_before - starts, sizes)
        yield keys, positions


def _class_keys(reader: Reader, column: str, argument: str) -> Iterator[Array]:
    return _column_segments(reader, column, argument, lambda values: hash_values(values, "key"))


def _column_segments(
    reader: Reader, column: str, argument: str, convert: Callable[[Array], Array]
) -> Iterator[Array]:
    """Yield a scalar column's values after `convert`, a segment at a time.

    `argument` is the name by which the user passed the column, for errors.
    """
    if column not in reader.schema:
        raise unknown_column(column, reader.schema, argument, "the dataset")
    field = reader.schema[column]
    if field.is_list or field.shape:
        raise ValueError(f"{argument}: column {column!r} is {field.type}, not one value a row")

    def convert_pieces(pieces: Iterator[TensorTable]) -> list[Array]:
        return [convert(piece[column]) for piece in pieces]

    pending = None
    for arrays in map_partitions(reader, [column], convert_pieces, f"Reading {column}"):
        pending = np.concatenate(arrays if pending is None else [pending, *arrays])
        while len(pending) >= SEGMENT_ROWS:
            yield pending[:SEGMENT_ROWS]
            pending = pending[SEGMENT_ROWS:]
    if pending is not None and len(pending):
        yield pending
