"""What a pass keeps in memory between one slice of a partition and the next."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gpuloader._plan.lanes import MAX_LANES
from gpuloader._table import TensorTable
from gpuloader._table.rows import concat, slice_rows, to_plain

Item = TypeVar("Item")

# An entry is stale once each of the others could have been used this many times since its last use.
_STALE_ROUNDS = 4
_OPTIONAL_STALE_ROUNDS = 2  # the same for an optional entry, which is cheaper to lose


@dataclass
class _BoundedCacheEntry:
    """An item, with what decides when it is evicted."""

    item: Any
    declared_weight: float
    progress: float = 0
    last_use: int = 0
    is_optional: bool = False

    @property
    def weight(self) -> float:
        """The declared weight, unless a partition turns out to hold more than its metadata said."""
        if isinstance(self.item, PartitionCursor):
            return max(self.declared_weight, self.item.nbytes)
        return self.declared_weight


class BoundedCache:
    """A thread-safe cache of items that are costly to make again, up to a total weight.

    It always has room for one item. It is empty after a pickle or a fork.

    Lanes take turns, so the least recently used item is the next that is needed, and the worst to
    evict. This evicts optional items, then stale ones, then the one whose partition has been read
    furthest.
    """

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self._reset()

    def _reset(self) -> None:
        self._entries: dict[Hashable, _BoundedCacheEntry] = {}
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._uses = 0  # the clock by which entries grow stale

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundedCache, (self.capacity,)

    def get(self, key: Hashable, make: Callable[[], Item], weight: float, progress: float) -> Item:
        """Return the item for `key`. If it is absent, evict others as needed and `make` it.

        `make` runs under the lock, so it must be quick; for slow work, make a `SharedResult`.
        `progress` is how far through its partition this use goes, from 0 to 1.
        """
        with self._lock_for_process():
            self._uses += 1
            if key not in self._entries:
                self._evict_for(weight)
                self._entries[key] = _BoundedCacheEntry(make(), weight)
            entry = self._entries[key]
            entry.progress = progress
            entry.last_use = self._uses
            return entry.item

    def get_if_room(
        self, key: Hashable, make: Callable[[], Item], weight: float, progress: float
    ) -> Item | None:
        """Return an optional item, which only saves time, or None if there is no room to make it.

        The arguments are those of `get`. Only stale optional items are evicted for it, and it is
        removed once its partition has been read to the end.
        """
        is_last_use = progress >= 1
        with self._lock_for_process():
            self._uses += 1
            if key not in self._entries:
                self._evict_stale_optional_items()
                if is_last_use or self._total_weight() + weight > self.capacity:
                    return None
                self._entries[key] = _BoundedCacheEntry(make(), weight, is_optional=True)
            entry = self._entries.pop(key) if is_last_use else self._entries[key]
            entry.progress = progress
            entry.last_use = self._uses
            return entry.item

    def _lock_for_process(self) -> threading.RLock:
        if self._pid != os.getpid():  # a lock that was held at a fork would never be released
            self._reset()
        return self._lock

    def _total_weight(self) -> float:
        return sum(entry.weight for entry in self._entries.values())

    def _evict_for(self, weight: float) -> None:
        def eviction_priority(key: Hashable) -> tuple[bool, bool, float]:
            entry = self._entries[key]
            is_stale = self._uses - entry.last_use > _STALE_ROUNDS * len(self._entries)
            return entry.is_optional, is_stale, entry.progress

        total = weight + self._total_weight()
        while self._entries and total > self.capacity:
            victim = max(self._entries, key=eviction_priority)
            total -= self._entries.pop(victim).weight

    def _evict_stale_optional_items(self) -> None:
        uses_per_round = max(len(self._entries), MAX_LANES)
        oldest_use = self._uses - _OPTIONAL_STALE_ROUNDS * uses_per_round
        self._entries = {
            key: entry
            for key, entry in self._entries.items()
            if not entry.is_optional or entry.last_use >= oldest_use
        }


class SharedResult(Generic[Item]):
    """A result that the first thread to need it computes, while the others wait."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._results: list[Item] = []  # empty until it is computed

    def get(self, compute: Callable[[], Item]) -> Item:
        with self._lock:
            if not self._results:
                self._results.append(compute())
            return self._results[0]


class PartitionCursor:
    """A position in a partition that can be decoded only from its start.

    It holds the piece that it has reached, whose size is `nbytes`. `open_pieces` returns all the
    partition's pieces, and is called again if an earlier row is asked for.
    """

    def __init__(self, open_pieces: Callable[[], Iterator[TensorTable]], num_rows: int) -> None:
        self._open_pieces = open_pieces
        self._num_rows = num_rows
        self.nbytes = 0
        self._lock = threading.Lock()
        self._rewind()

    def read(self, start: int, stop: int) -> TensorTable:
        """Return rows `start` to `stop` of the partition."""
        with self._lock:
            if start < self._piece_start:
                self._rewind()
            tables = []
            while start < stop:
                while start >= self._piece_stop:
                    self._advance()
                end = min(stop, self._piece_stop)
                offset = self._piece_start
                tables.append(slice_rows(self._piece, start - offset, end - offset))
                start = end
        return concat(tables)

    def _rewind(self) -> None:
        self._pieces = self._open_pieces()
        self._piece_start = self._piece_stop = 0

    def _advance(self) -> None:
        try:
            self._piece = to_plain(next(self._pieces))
        except BaseException:
            # The next caller then rewinds, and so gets this error too.
            self._piece_start = self._piece_stop = self._num_rows
            raise
        self.nbytes = self._piece.nbytes
        self._piece_start = self._piece_stop
        self._piece_stop += self._piece.num_rows
        if self._piece_stop == self._num_rows:
            self._pieces = iter(())  # closes the file
