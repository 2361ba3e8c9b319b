"""Splits and resamples. They depend on the rows' order and the seed, not on the partitions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from gpuloader._base.errors import DataError, unknown_column
from gpuloader._dataset.readers.base import Reader
from gpuloader._dataset.readers.dealing import (
    dealt,
    dealt_before,
    random_places,
    spread,
    spread_before,
)
from gpuloader._dataset.readers.passes import over_partitions
from gpuloader._dataset.readers.picks import STRETCH, DrawnPicks, ListedPicks, Picks
from gpuloader._dataset.readers.redrawn import RedrawnReader, purpose_in, require_fixed_rows
from gpuloader._dataset.readers.subset import subset_of
from gpuloader._dataset.readers.weighted import with_weights
from gpuloader._plan.random import derive_keys
from gpuloader._table import Array, TensorTable
from gpuloader._table.rows.hashing import hash_to_unit_interval, hash_values


def split(
    reader: Reader, shares: Sequence[float], seed: int, stratify: str | None, by: str | None
) -> list[Picks]:
    if stratify is not None and by is not None:
        raise ValueError("pass stratify or by, not both: a key's rows may be of several classes")
    require_fixed_rows(reader, "a split")
    if stratify is None and by is None:
        counters = (partial(dealt_before, shares, hand) for hand in range(len(shares)))
        return [DrawnPicks(reader.rows, before, seed, "split") for before in counters]
    parts: list[list[Array]] = [[] for _ in shares]
    for hands in _hands(reader, shares, seed, stratify, by):
        for hand, part in enumerate(parts):
            part.append(np.flatnonzero(hands == hand).astype(np.uint16))
    return list(map(ListedPicks, parts))


def resampled(
    reader: Reader,
    rows: int,
    seed: int,
    weights: str | Array | None,
    balance: str | None,
    weight_column: str | None,
    each_epoch: bool,
) -> Reader:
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
        # Later epochs must not see what the caller does to the array meanwhile.
        is_kept = each_epoch and not isinstance(weights, str)
        weights = np.array(weights) if is_kept else weights
        draw = _WeightedDraw(reader, rows, seed, weights, each_epoch)
    else:
        draw = _Draw(reader, rows, seed)
    first_picks = draw.picks(0)
    if weight_column is not None:
        reader = with_weights(reader, weight_column, draw.correcting_weights())
    first = subset_of(reader, first_picks)
    return RedrawnReader(partial(_drawn_for, reader, draw), first) if each_epoch else first


def _drawn_for(reader: Reader, draw: _Draw, epoch: int) -> Reader:
    return subset_of(reader.for_epoch(epoch), draw.picks(epoch))


def _hands(
    reader: Reader, shares: Sequence[float], seed: int, stratify: str | None, by: str | None
) -> Iterator[Array]:
    """For each stretch of rows, the part of the split that each goes to."""
    if by is not None:
        borders = np.cumsum(shares)[:-1] / sum(shares)
        for keys in _keys(reader, by, "by"):
            yield np.searchsorted(borders, hash_to_unit_interval(keys, seed, "split"), "right")
    elif stratify is not None:
        for keys, places in _places_in_classes(reader, stratify, "stratify", seed, 0):
            # Or else classes of one row would all go the same way.
            phases = [
                hash_to_unit_interval(keys, seed, "phase", hand) for hand in range(len(shares) - 1)
            ]
            yield dealt(places, shares, phases)[0]


class _Draw:
    """Of `rows` rows, all equally likely."""

    def __init__(self, reader: Reader, rows: int, seed: int) -> None:
        self._reader, self._rows, self._seed = reader, rows, seed

    def picks(self, epoch: int) -> Picks:
        before = partial(spread_before, self._rows, max(self._reader.rows, 1))
        return DrawnPicks(self._reader.rows, before, *purpose_in(epoch, self._seed, "resample"))

    def correcting_weights(self) -> Array:
        """1 over the number of times that a row is expected: for each row, or one for them all."""
        return np.array(self._reader.rows / max(self._rows, 1), np.float32)


class _BalancedDraw(_Draw):
    def __init__(self, reader: Reader, rows: int, seed: int, column: str) -> None:
        super().__init__(reader, rows, seed)
        sizes: Counter[int] = Counter()
        for keys in _keys(reader, column, "balance"):
            distinct, own = np.unique(keys, return_counts=True)
            sizes.update(dict(zip(distinct.tolist(), own.tolist(), strict=True)))
        self._column, self._classes = column, np.array(sorted(sizes), np.uint64)
        self._sizes = np.array([sizes[key] for key in self._classes.tolist()])
        self._quotas = spread(np.arange(len(sizes)), rows, max(len(sizes), 1))

    def picks(self, epoch: int) -> Picks:
        def counts() -> Iterator[Array]:
            stretches = _places_in_classes(self._reader, self._column, "balance", self._seed, epoch)
            for keys, places in stretches:
                index = np.searchsorted(self._classes, keys)
                yield spread(places, self._quotas[index], self._sizes[index])

        return _picks(counts())

    def correcting_weights(self) -> Array:
        stretches = _keys(self._reader, self._column, "balance")
        expected = self._quotas / self._sizes
        return _inverses(expected[np.searchsorted(self._classes, keys)] for keys in stretches)


class _WeightedDraw(_Draw):
    """Systematic sampling: a row comes its expected number of times, rounded up or down."""

    def __init__(
        self, reader: Reader, rows: int, seed: int, weights: str | Array, each_epoch: bool
    ) -> None:
        super().__init__(reader, rows, seed)
        self._weights, self._each_epoch = weights, each_epoch

    def picks(self, epoch: int) -> Picks:
        # The sum's rounding depends on the order, and the last row must end exactly on it.
        whole = max((totals[-1] for _, totals in self._running_totals(epoch)), default=0)
        if not 0 < whole < np.inf:
            raise DataError(
                f"weights add up to {whole}; some must be above 0, and their sum finite"
            )
        self._total = whole
        # Round weights often add up to exactly one half, where a float's error can move a pick to
        # the next row. A fixed draw keeps that phase, since its seed has always picked those rows.
        chance = (derive_keys(self._seed, epoch, "phase")[0] >> 12) + 0.5
        phase = chance / (1 << 20) if self._each_epoch else 0.5

        def counts() -> Iterator[Array]:
            for order, totals in self._running_totals(epoch):
                own = np.empty(len(order), np.int64)
                own[order] = np.diff(np.floor(totals / whole * self._rows + phase))
                yield own

        return _picks(counts())

    def correcting_weights(self) -> Array:
        """After `picks`."""
        stretches = _weights(self._reader, self._weights)
        return _inverses(weights / self._total * self._rows for weights in stretches)

    def _running_totals(self, epoch: int) -> Iterator[tuple[Array, Array]]:
        total = 0.0
        shuffled = random_places(self._reader.rows, *purpose_in(epoch, self._seed, "resample"))
        for own, places in zip(_weights(self._reader, self._weights), shuffled, strict=True):
            order = places % STRETCH
            totals = np.cumsum(np.r_[total, own[order]])
            total = totals[-1]
            yield order, totals


def _inverses(stretches: Iterable[Array]) -> Array:
    with np.errstate(divide="ignore", over="ignore"):  # for rows that are never drawn
        inverses = [(1 / numbers).astype(np.float32) for numbers in stretches]
    return np.concatenate([np.zeros(0, np.float32), *inverses])


def _picks(counts: Iterable[Array]) -> Picks:
    return ListedPicks(np.repeat(np.arange(len(each), dtype=np.uint16), each) for each in counts)


def _weights(reader: Reader, weights: str | Array) -> Iterator[Array]:
    if isinstance(weights, str):
        if weights in reader.schema and reader.schema[weights].is_text:
            raise ValueError(f"weights: column {weights!r} is text; to even it out, use balance=")
        stretches = _stretches(reader, weights, "weights", partial(np.asarray, dtype=np.float64))
    elif np.shape(weights := np.asarray(weights, np.float64)) == (reader.rows,):
        stretches = (weights[at : at + STRETCH] for at in range(0, reader.rows, STRETCH))
    else:
        raise ValueError(f"weights must be a column's name, or {reader.rows} numbers")
    for own in stretches:
        if not (is_valid := (own >= 0) & (own < np.inf)).all():
            raise DataError(f"weights: one is {own[~is_valid][0]}; each must be finite and not < 0")
        yield own


def _places_in_classes(
    reader: Reader, column: str, argument: str, seed: int, epoch: int
) -> Iterator[tuple[Array, Array]]:
    """For each stretch, its rows' classes, and their places in a shuffled line of their class."""
    seen: Counter[int] = Counter()
    shuffled = random_places(reader.rows, *purpose_in(epoch, seed, argument))
    for keys, mixed in zip(_keys(reader, column, argument), shuffled, strict=True):
        order = mixed % STRETCH
        order = order[np.argsort(keys[order], kind="stable")]
        classes, starts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
        earlier = np.array([seen[key] for key in classes.tolist()])
        seen.update(dict(zip(classes.tolist(), sizes.tolist(), strict=True)))
        places = np.empty(len(keys), np.int64)
        places[order] = np.arange(len(keys)) + np.repeat(earlier - starts, sizes)
        yield keys, places


def _keys(reader: Reader, column: str, argument: str) -> Iterator[Array]:
    return _stretches(reader, column, argument, lambda values: hash_values(values, "key"))


def _stretches(
    reader: Reader, column: str, argument: str, convert: Callable[[Array], Array]
) -> Iterator[Array]:
    if column not in reader.schema:
        raise unknown_column(column, reader.schema, argument, "the dataset")
    if (field := reader.schema[column]).is_list or field.shape:
        raise ValueError(f"{argument}: column {column!r} is {field.type}, not one value a row")

    def converted(pieces: Iterator[TensorTable]) -> list[Array]:
        return [convert(piece[column]) for piece in pieces]

    held = None
    for arrays in over_partitions(reader, [column], converted, f"Reading {column}"):
        held = np.concatenate(arrays if held is None else [held, *arrays])
        while len(held) >= STRETCH:
            yield held[:STRETCH]
            held = held[STRETCH:]
    if held is not None and len(held):
        yield held
