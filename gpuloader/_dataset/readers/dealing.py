"""Dealing a line of items out in given proportions, evenly all along it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np

from gpuloader._dataset.readers.picks import STRETCH
from gpuloader._plan import Permutation
from gpuloader._plan.random import derive_keys
from gpuloader._table import Array
from gpuloader._table.rows.order import permuted


def dealt(
    places: Array, shares: Sequence[float], phases: Sequence[Array] | None = None
) -> tuple[Array, Array]:
    """The hand that gets each of these places in the line, and its place in that hand.

    Each hand takes its share of what the earlier ones left. A phase, from 0 up to 1, says where
    in the rounding each place's line begins.
    """
    hands = np.full(len(places), len(shares) - 1)
    is_open = np.ones(len(places), bool)
    for hand, phase in zip(range(len(shares) - 1), phases or repeat(0.5), strict=False):
        before = _count(places, shares[hand:], phase)
        is_taken = is_open & (_count(places + 1, shares[hand:], phase) > before)
        places = np.where(is_taken, before, places - before * is_open)
        hands[is_taken] = hand
        is_open &= ~is_taken
    return hands, places


def dealt_before(shares: Sequence[float], hand: int, places: Array) -> Array:
    """How many of the items before each of these places go to one hand."""
    for earlier in range(hand):
        places = places - _count(places, shares[earlier:], 0.5)
    return places if hand == len(shares) - 1 else _count(places, shares[hand:], 0.5)


def hand_sizes(total: int, shares: Sequence[float]) -> list[int]:
    return [int(dealt_before(shares, hand, np.array([total]))[0]) for hand in range(len(shares))]


def spread(places: Array, count: Array | int, among: Array | int) -> Array:
    """How many of `count` things each of these places gets, of `among` places in a line."""
    return spread_before(count, among, places + 1) - spread_before(count, among, places)


def spread_before(count: Array | int, among: Array | int, places: Array) -> Array:
    """How many of them the places before each get."""
    each, left = np.divmod(count, among)
    return each * places + np.floor(places / among * left + 0.5).astype(np.int64)


def random_places(rows: int, *purpose: int | str) -> Iterator[Array]:
    """For each stretch of rows, their places in a line that is shuffled within stretches."""
    for start in range(0, rows, STRETCH):
        order = Permutation(min(STRETCH, rows - start), derive_keys(*purpose, start))
        yield permuted(order, 0, order.size).astype(np.int64) + start


def _count(places: Array, shares: Sequence[float], phase: Array | float) -> Array:
    """How many of the items before each place go to the first of `shares`."""
    return np.floor(places * (shares[0] / (sum(shares) or 1)) + phase).astype(np.int64)
