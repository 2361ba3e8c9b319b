"""The plan's randomness: counter hashes, so no library's generator or version affects an order."""

from __future__ import annotations

import hashlib
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROUNDS = 8
MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
FNV_BASIS, FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3
SPLIT_MIX = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def derive_keys(*purpose: int | str) -> tuple[int, ...]:
    """`ROUNDS` 32-bit keys. Purposes that differ at all, as seeds 1 and 2 do, share nothing."""
    digest = hashlib.sha256("/".join(map(str, purpose)).encode()).digest()
    return struct.unpack(f"<{ROUNDS}I", digest)


def hash16(counters: Any, key: Any) -> Any:
    """16 random bits for each int64 counter below 2**32."""
    mixed = ((counters ^ key) * MULTIPLIERS[0]) & 0xFFFFFFFF
    return (((mixed ^ (mixed >> 15)) * MULTIPLIERS[1]) >> 16) & 0xFFFF


@dataclass(frozen=True)
class Permutation:
    """A random order of `range(size)`, any stretch of which can be computed on its own.

    It is a Feistel network over a grid just larger than `size`; a result that falls outside is
    fed back in until it lands inside. Unlike a Fisher-Yates shuffle this needs no memory and no
    serial pass, so each block works out its own rows, on any thread or device.
    """

    size: int
    keys: tuple[int, ...]

    MAX_SIZE = 1 << 30

    @property
    def grid(self) -> tuple[int, int]:
        """Bits of the low digit, and values of the high one. Below 8 by 8 it would be biased."""
        low_bits = max(3, self.size.bit_length() // 2)
        return low_bits, max(8, -(-self.size >> low_bits))

    def at(self, positions: Any, xp: Any = np) -> Any:
        """The items at `positions`, an int64 array of the array-API namespace `xp`."""
        items = self._scramble(positions)
        while xp.any(outside := items >= self.size):
            items = xp.where(outside, self._scramble(items), items)
        return items

    def whole(self) -> NDArray[np.int64]:
        """The items at all positions. It is quicker than `at`, since each hash is a table."""
        low_bits, height = self.grid
        width = 1 << low_bits
        hashes = hash16(np.arange(max(width, height)), np.array(self.keys)[:, None])
        high, low = np.divmod(np.arange(width * height), width)
        for high_steps, low_steps in zip(hashes[::2] * height >> 16, hashes[1::2], strict=True):
            high = (high + high_steps[low]) % height
            low = (low + low_steps[high]) & width - 1
        scrambled = high << low_bits | low
        items = scrambled[: self.size].copy()
        while len(outside := (items >= self.size).nonzero()[0]):
            items[outside] = scrambled[items[outside]]
        return items

    def _scramble(self, items: Any) -> Any:
        low_bits, height = self.grid
        mask = (1 << low_bits) - 1
        high, low = items >> low_bits, items & mask
        for index in range(0, ROUNDS, 2):
            high = (high + (hash16(low, self.keys[index]) * height >> 16)) % height
            low = (low + hash16(high, self.keys[index + 1])) & mask
        return high << low_bits | low


def stratified_order(count: int, *purpose: int | str) -> NDArray[np.int64]:
    """A random order of `range(count)` in which any run of neighbours covers the range evenly.

    Files are often sorted by time or label, so a window should draw from all stretches of them.
    This is a merge sort that riffles: each half is ordered, then the two are dealt together, with
    chance deciding between items that are equally far through their halves.
    """
    order = slots = np.arange(count, dtype=np.int64)
    for level in reversed(range((count - 1).bit_length())):
        halves = (slots << level + 1) // max(count, 1)
        sizes = np.bincount(halves)
        ranks = slots - (np.cumsum(sizes) - sizes)[halves]
        first, second = derive_keys(*purpose, level)[:2]
        chance = hash16(slots, first) << 16 | hash16(slots, second)
        progress = (ranks << 32 | chance) // sizes[halves]
        order = order[np.argsort(halves >> 1 << 32 | progress, kind="stable")]
    return order
