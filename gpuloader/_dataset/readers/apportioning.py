"""Sharing a sequence of items out in given proportions, evenly along its whole length.

Everything here is a function of an item's position alone, so any part of the sequence can be worked
out without the rest. Splits, mixes and resamples are built on it. The rounding decides which rows a
seed picks, and must not change.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuloader._table import Array

_NEAREST = 0.5  # the phase that rounds a count to the nearest integer


class GroupAssignment(NamedTuple):
    """For each item, the group that it goes to and its position within that group."""

    groups: Array
    positions: Array


def assign_groups(
    positions: Array, shares: Sequence[float], phases: Sequence[Array] | None = None
) -> GroupAssignment:
    """Assign the items at these positions to groups, in proportion to `shares`.

    Each group takes its share of what the earlier ones left, and the last takes the rest. For
    each group but the last, `phases` may give a number in [0, 1) for each item, which is added to
    the group's running count before that is rounded down.
    """
    last_group = len(shares) - 1
    groups = np.full(len(positions), last_group)
    is_unassigned = np.ones(len(positions), bool)
    for group in range(last_group):
        phase = _NEAREST if phases is None else phases[group]
        taken_before = _count_in_first_group(positions, shares[group:], phase)
        taken_through = _count_in_first_group(positions + 1, shares[group:], phase)
        is_taken = is_unassigned & (taken_through > taken_before)
        # An item that is not taken is renumbered among those that are left.
        positions = np.where(is_unassigned, positions - taken_before, positions)
        positions = np.where(is_taken, taken_before, positions)
        groups[is_taken] = group
        is_unassigned &= ~is_taken
    return GroupAssignment(groups, positions)


def count_in_group_before(shares: Sequence[float], group: int, positions: Array) -> Array:
    """Count the items before each of these positions that go to one group."""
    for earlier in range(group):
        positions = positions - _count_in_first_group(positions, shares[earlier:], _NEAREST)
    if group == len(shares) - 1:
        return positions
    return _count_in_first_group(positions, shares[group:], _NEAREST)


def group_sizes(total: int, shares: Sequence[float]) -> list[int]:
    """Return how many of `total` items each group gets."""
    end = np.array([total])
    return [int(count_in_group_before(shares, group, end)[0]) for group in range(len(shares))]


def copies_at(copies: Array | int, items: Array | int, positions: Array) -> Array:
    """Spread `copies` evenly over `items`, and count those of the item at each position."""
    return copies_before(copies, items, positions + 1) - copies_before(copies, items, positions)


def copies_before(copies: Array | int, items: Array | int, positions: Array) -> Array:
    """Spread `copies` evenly over `items`, and count those of all items before each position."""
    per_item, remainder = np.divmod(copies, items)
    from_remainder = np.floor(positions / items * remainder + _NEAREST).astype(np.int64)
    return per_item * positions + from_remainder


def _count_in_first_group(positions: Array, shares: Sequence[float], phase: Array | float) -> Array:
    """Count the items before each position that go to the first of `shares`."""
    total = sum(shares)
    fraction = shares[0] / total if total else 0.0
    return np.floor(positions * fraction + phase).astype(np.int64)
