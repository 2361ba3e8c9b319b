"""What a pass keeps of a partition between one slice of it and the next."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gpuloader._plan.lanes import MOST_LANES
from gpuloader._table import TensorTable
from gpuloader._table.rows import concat, slice_rows, to_plain

Item = TypeVar("Item")

# An item is stale once each of the others could have been used this often since.
_STALE_ROUNDS = 4
_OPTIONAL_ROUNDS = 2  # the same for an optional item, which is cheaper to lose


@dataclass
class _KeptItem:
    item: Any
    weight: float
    progress: float = 0
    last_use: int = 0
    is_optional: bool = False

    @property
    def real_weight(self) -> float:
        """Metadata may have promised less than a partition turns out to hold."""
        return max(self.weight, self.item.nbytes if isinstance(self.item, OpenPartition) else 0)


class Keeper:
    """Items that are costly to make again, up to a total weight. It always has room for one.

    Lanes take turns, so dropping the least recently used item would drop the next that is needed.
    It drops optional items, then stale ones, then the one whose partition has been read furthest.
    """

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self._reset()

    def _reset(self) -> None:
        self._entries: dict[Hashable, _KeptItem] = {}
        self._lock, self._process, self._uses = threading.RLock(), os.getpid(), 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Keeper, (self.capacity,)

    def get(self, key: Hashable, make: Callable[[], Item], weight: float, progress: float) -> Item:
        """`make` must be quick. `progress` is how far through its partition this use goes."""
        with self._own_lock():
            self._uses += 1
            if key not in self._entries:
                self._make_room(weight)
                self._entries[key] = _KeptItem(make(), weight)
            entry = self._entries[key]
            entry.progress, entry.last_use = progress, self._uses
            return entry.item

    def get_if_room(
        self, key: Hashable, make: Callable[[], Item], weight: float, progress: float
    ) -> Item | None:
        """As `get`, for an optional item: one that only saves time. None if there is no room.

        It drops only optional items that are stale. An item goes once its partition has been read.
        """
        with self._own_lock():
            self._uses += 1
            if key not in self._entries:
                oldest_use = self._uses - _OPTIONAL_ROUNDS * max(len(self._entries), MOST_LANES)
                self._entries = {
                    other: entry
                    for other, entry in self._entries.items()
                    if not entry.is_optional or entry.last_use >= oldest_use
                }
                if progress >= 1 or self._total_weight() + weight > self.capacity:
                    return None
                self._entries[key] = _KeptItem(make(), weight, is_optional=True)
            entry = self._entries.pop(key) if progress >= 1 else self._entries[key]
            entry.progress, entry.last_use = progress, self._uses
            return entry.item

    def _own_lock(self) -> threading.RLock:
        if self._process != os.getpid():  # a lock that was held at a fork would never be released
            self._reset()
        return self._lock

    def _total_weight(self) -> float:
        return sum(entry.real_weight for entry in self._entries.values())

    def _make_room(self, weight: float) -> None:
        def uselessness(key: Hashable) -> tuple[bool, bool, float]:
            entry = self._entries[key]
            is_stale = self._uses - entry.last_use > _STALE_ROUNDS * len(self._entries)
            return entry.is_optional, is_stale, entry.progress

        total = weight + self._total_weight()
        while self._entries and total > self.capacity:
            total -= self._entries.pop(max(self._entries, key=uselessness)).real_weight


class Once(Generic[Item]):
    """A result that the first thread to need it works out, while the others wait."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._results: list[Item] = []

    def get(self, make: Callable[[], Item]) -> Item:
        with self._lock:
            if not self._results:
                self._results.append(make())
            return self._results[0]


class OpenPartition:
    """A partition that can be decoded only from its start. It holds the piece that it has reached.

    `open_pieces` gives them all, and is called again if an earlier row is asked for.
    """

    def __init__(self, open_pieces: Callable[[], Iterator[TensorTable]], num_rows: int) -> None:
        self._open_pieces, self._num_rows = open_pieces, num_rows
        self.nbytes = 0
        self._lock = threading.Lock()
        self._rewind()

    def rows(self, start: int, stop: int) -> TensorTable:
        with self._lock:
            if start < self._start:
                self._rewind()
            tables = []
            while start < stop:
                while start >= self._stop:
                    self._advance()
                end = min(stop, self._stop)
                tables.append(slice_rows(self._piece, start - self._start, end - self._start))
                start = end
        return concat(tables)

    def _rewind(self) -> None:
        self._pieces, self._start, self._stop = self._open_pieces(), 0, 0

    def _advance(self) -> None:
        try:
            self._piece = to_plain(next(self._pieces))
        except BaseException:
            self._start = self._stop = self._num_rows  # so the next caller gets this error too
            raise
        self.nbytes = self._piece.nbytes
        self._start, self._stop = self._stop, self._stop + self._piece.num_rows
        if self._stop == self._num_rows:
            self._pieces = iter(())  # closes the file
