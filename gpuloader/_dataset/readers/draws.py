"""Splits and resamples. They depend on the rows' order and the seed, not on the partitions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat

import numpy as np

from gpuloader._base.errors import DataError, unknown_column
from gpuloader._dataset.readers.base import Reader
from gpuloader._dataset.readers.dealing import dealt, random_places, spread
from gpuloader._dataset.readers.passes import over_partitions
from gpuloader._dataset.readers.picks import STRETCH, Picks
from gpuloader._table import Array, TensorTable
from gpuloader._table.rows.hashing import chances, hashed


def split(
    reader: Reader, shares: Sequence[float], seed: int, stratify: str | None, by: str | None
) -> list[Picks]:
    if stratify is not None and by is not None:
        raise ValueError("pass stratify or by, not both: a key's rows may be of several classes")
    parts: list[list[Array]] = [[] for _ in shares]
    for hands in _hands(reader, shares, seed, stratify, by):
        for hand, part in enumerate(parts):
            part.append(np.flatnonzero(hands == hand).astype(np.uint16))
    return list(map(Picks, parts))


def resample(
    reader: Reader, rows: int, seed: int, weights: str | Array | None, balance: str | None
) -> Picks:
    if weights is not None and balance is not None:
        raise ValueError("pass weights or balance, not both")
    if rows and not reader.rows:
        raise ValueError(f"there are no rows to draw {rows} from")
    if balance is not None:
        return _balanced(reader, balance, rows, seed)
    if weights is not None:
        return _weighted(reader, weights, rows, seed)
    places = random_places(reader.rows, seed, "resample")
    return _picks(map(spread, places, repeat(rows), repeat(reader.rows)))


def _hands(
    reader: Reader, shares: Sequence[float], seed: int, stratify: str | None, by: str | None
) -> Iterator[Array]:
    """For each stretch of rows, the part of the split that each goes to."""
    if by is not None:
        borders = np.cumsum(shares)[:-1] / sum(shares)
        for keys in _keys(reader, by, "by"):
            yield np.searchsorted(borders, chances(keys, seed, "split"), "right")
    elif stratify is None:
        for places in random_places(reader.rows, seed, "split"):
            yield dealt(places, shares)[0]
    else:
        for keys, places in _places_in_classes(reader, stratify, "stratify", seed):
            # Or else classes of one row would all go the same way.
            phases = [chances(keys, seed, "phase", hand) for hand in range(len(shares) - 1)]
            yield dealt(places, shares, phases)[0]


def _balanced(reader: Reader, column: str, rows: int, seed: int) -> Picks:
    sizes: Counter[int] = Counter()
    for keys in _keys(reader, column, "balance"):
        distinct, own = np.unique(keys, return_counts=True)
        sizes.update(dict(zip(distinct.tolist(), own.tolist(), strict=True)))
    classes = np.array(sorted(sizes), np.uint64)
    among = np.array([sizes[key] for key in classes.tolist()])
    quotas = spread(np.arange(len(classes)), rows, max(len(classes), 1))

    def counts() -> Iterator[Array]:
        for keys, places in _places_in_classes(reader, column, "balance", seed):
            index = np.searchsorted(classes, keys)
            yield spread(places, quotas[index], among[index])

    return _picks(counts())


def _weighted(reader: Reader, weights: str | Array, rows: int, seed: int) -> Picks:
    """Systematic sampling: a row comes its expected number of times, rounded up or down."""

    def running_totals() -> Iterator[tuple[Array, Array]]:
        total = 0.0
        stretches = _weights(reader, weights)
        for own, places in zip(
            stretches, random_places(reader.rows, seed, "resample"), strict=True
        ):
            order = places % STRETCH
            totals = np.cumsum(np.r_[total, own[order]])
            total = totals[-1]
            yield order, totals

    whole = max((totals[-1] for _, totals in running_totals()), default=0)
    if not 0 < whole < np.inf:
        raise DataError(f"weights add up to {whole}; some must be above 0, and their sum finite")

    def counts() -> Iterator[Array]:
        for order, totals in running_totals():
            own = np.empty(len(order), np.int64)
            own[order] = np.diff(np.floor(totals / whole * rows + 0.5))
            yield own

    return _picks(counts())


def _picks(counts: Iterable[Array]) -> Picks:
    return Picks(np.repeat(np.arange(len(each), dtype=np.uint16), each) for each in counts)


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
    reader: Reader, column: str, argument: str, seed: int
) -> Iterator[tuple[Array, Array]]:
    """For each stretch, its rows' classes, and their places in a shuffled line of their class."""
    seen: Counter[int] = Counter()
    shuffled = random_places(reader.rows, seed, argument)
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
    return _stretches(reader, column, argument, lambda values: hashed(values, "key"))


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
