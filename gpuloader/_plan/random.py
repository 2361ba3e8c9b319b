"""Random orders made from hashes of counters, so that no library's version affects them."""

from __future__ import annotations

import hashlib
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROUNDS = 8  # of the Feistel network
MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)  # of MurmurHash3's 32-bit finaliser
# The constants of 64-bit FNV-1a and of SplitMix64, which hash column values.
FNV_BASIS = 0xCBF29CE484222325
FNV_PRIME = 0x100000001B3
SPLITMIX64_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def derive_keys(*purpose: int | str) -> tuple[int, ...]:
    """Returns `ROUNDS` 32-bit keys. Close purposes, such as seeds 1 and 2, get unrelated keys."""
    digest = hashlib.sha256("/".join(map(str, purpose)).encode()).digest()
    return struct.unpack(f"<{ROUNDS}I", digest)


def hash16(counters: Any, key: Any) -> Any:
    """Returns 16 random bits for each int64 counter below 2**32."""
    mixed = ((counters ^ key) * MULTIPLIERS[0]) & 0xFFFFFFFF
    mixed = (mixed ^ (mixed >> 15)) * MULTIPLIERS[1]
    return (mixed >> 16) & 0xFFFF


@dataclass(frozen=True)
class Permutation:
    """A random order of `range(size)`, any part of which can be computed on its own.

    It is a Feistel network over a grid just larger than `size`. A result that falls outside is
    fed back in until it lands inside (cycle walking). Unlike a Fisher-Yates shuffle this needs no
    memory and no serial pass, so each block works out its own rows, on any thread or device.
    """

    size: int
    keys: tuple[int, ...]

    MAX_SIZE = 1 << 30

    @property
    def grid(self) -> tuple[int, int]:
        """The bits of an item's low digit, and the number of values of its high digit.

        The grid is at least 8 by 8, since a smaller one would be biased.
        """
        low_bits = max(3, self.size.bit_length() // 2)
        width = 1 << low_bits
        height = (self.size + width - 1) // width
        return low_bits, max(8, height)

    def at(self, positions: Any, xp: Any = np) -> Any:
        """Returns the items at `positions`, an int64 array of the array-API namespace `xp`."""
        items = self._scramble(positions)
        while xp.any(is_outside := items >= self.size):
            items = xp.where(is_outside, self._scramble(items), items)
        return items

    def whole(self) -> NDArray[np.int64]:
        """Returns the items at all positions. It is quicker than `at`, as it tabulates hashes."""
        low_bits, height = self.grid
        width = 1 << low_bits
        low_mask = width - 1
        hashes_by_round = hash16(np.arange(max(width, height)), np.array(self.keys)[:, None])
        high_shifts = (hashes_by_round[::2] * height) >> 16
        low_shifts = hashes_by_round[1::2]

        high, low = np.divmod(np.arange(width * height), width)
        for high_shift, low_shift in zip(high_shifts, low_shifts, strict=True):
            high = (high + high_shift[low]) % height
            low = (low + low_shift[high]) & low_mask
        scrambled = (high << low_bits) | low

        items = scrambled[: self.size].copy()
        while len(outside := np.flatnonzero(items >= self.size)):
            items[outside] = scrambled[items[outside]]
        return items

    def _scramble(self, items: Any) -> Any:
        """Runs the Feistel network once. Each round shifts one digit by a hash of the other."""
        low_bits, height = self.grid
        low_mask = (1 << low_bits) - 1
        high = items >> low_bits
        low = items & low_mask
        for index in range(0, ROUNDS, 2):
            high_shift = (hash16(low, self.keys[index]) * height) >> 16  # scaled to the height
            high = (high + high_shift) % height
            low = (low + hash16(high, self.keys[index + 1])) & low_mask
        return (high << low_bits) | low


def stratified_order(count: int, *purpose: int | str) -> NDArray[np.int64]:
    """Returns a random order of `range(count)` in which any run of neighbours covers it evenly.

    Files are often sorted by time or label, so a window should draw from all parts of them. This
    works like a merge sort that riffles: each half is ordered, and then the two are interleaved.
    Chance decides between items that are equally far through their halves.
    """
    slots = np.arange(count, dtype=np.int64)
    order = slots
    levels = (count - 1).bit_length()
    for level in reversed(range(levels)):
        # The slots are cut into equal halves, and halves 2k and 2k + 1 are merged.
        half_count = 2 << level
        halves = slots * half_count // max(count, 1)
        half_sizes = np.bincount(halves)
        half_starts = np.cumsum(half_sizes) - half_sizes
        index_in_half = slots - half_starts[halves]

        high_key, low_key = derive_keys(*purpose, level)[:2]
        jitter = (hash16(slots, high_key) << 16) | hash16(slots, low_key)
        # How far through its half each slot is, as a 32-bit fraction.
        progress = ((index_in_half << 32) | jitter) // half_sizes[halves]
        pairs = halves // 2
        order = order[np.argsort((pairs << 32) | progress, kind="stable")]
    return order
