"""A cache's parts: which there are, opening them, and making those that are absent or damaged."""

from __future__ import annotations

import os
import threading
import warnings
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from gpuloader._base.stats import timing
from gpuloader._base.waiting import acquire, holding
from gpuloader._base.workers import Background, no_background
from gpuloader._dataset.cache.manifest import Manifest
from gpuloader._dataset.cache.part import DamagedCacheError, Part
from gpuloader._dataset.cache.stores import PartStore
from gpuloader._dataset.readers import Reader
from gpuloader._table import TensorTable
from gpuloader._table.devices import using_device
from gpuloader._table.row_major import records_of
from gpuloader._table.rows import concat, copy_column, slice_rows, to_plain, to_row_major
from gpuloader._table.rows.order import Locator


def part_borders(parent: Reader, size: int) -> list[int]:
    """Small partitions are joined and large ones split, for parts of a quarter to twice `size`."""
    borders, weight = [0], 0
    stretches = pairwise(parent.first_rows.tolist())
    for (start, stop), own in zip(stretches, parent.partition_bytes.tolist(), strict=True):
        if own > 2 * size:
            count = min(own // size, stop - start)
            borders += [start + (stop - start) * index // count for index in range(count + 1)]
            weight = 0
        elif (weight := weight + own) >= size // 4:
            borders.append(stop)
            weight = 0
    return sorted({*borders, parent.rows})


class PartCache:
    """All the readers of one cache share this. With no `parent`, nothing can be made anew.

    Parts are made a **job** at a time: those that share one of the parent's partitions.
    """

    def __init__(
        self, store: PartStore, folder: str, manifest: Manifest, parent: Reader | None
    ) -> None:
        self.store, self.folder, self.manifest, self.parent = store, folder, manifest, parent
        starts = manifest.borders[:-1]
        firsts = np.flatnonzero(np.isin(starts, parent.first_rows)).tolist() if parent else []
        self.jobs = [range(*ends) for ends in pairwise([*firsts, len(starts)])]
        self._open: dict[int, Part] = {}
        self._declined: set[range] = set()
        self._locks: dict[tuple[int, range], threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PartCache, (self.store, self.folder, self.manifest, self.parent)

    @cached_property
    def locator(self) -> Locator:
        return Locator(np.array(self.manifest.borders, np.int64))

    def name_of(self, part: int) -> str:
        return f"{self.folder}/{self.manifest.name_of(part)}"

    def load(self, part: int) -> Part | None:
        start, stop = self.manifest.borders[part : part + 2]
        return self.store.load(self.name_of(part), self.manifest.schema, stop - start)

    def fetch(
        self, parts: Iterable[int], background: Background = no_background
    ) -> list[Part] | None:
        """None if there is no room for one of them."""
        # Threads that need the same parts share the work out, before they wait for each other.
        found = {part: self._get(part, background, wait=False) for part in parts}
        whole = [each or self._get(part, background, wait=True) for part, each in found.items()]
        return list(filter(None, whole)) if all(whole) else None

    def checked(self, index: int, part: Part, start: int, stop: int) -> TensorTable:
        """The part's table, in which those rows are sound."""
        try:
            with timing("read"):
                part.prepare(start, stop)
        except DamagedCacheError as error:
            with holding(self._lock_of(index)):
                with suppress(DamagedCacheError):  # another thread or process may have mended it
                    if latest := self.load(index):
                        latest.prepare(start, stop)
                        return self._keep(index, latest).table
                part = self._mended(index, error)
        return part.table

    def make(self, parts: range, background: Background = no_background) -> Iterator[TensorTable]:
        assert self.parent
        borders = self.manifest.borders[parts.start : parts.stop + 1]
        pieces, rest = self.parent.span(borders[0], borders[-1], background), list[TensorTable]()
        for start, stop in pairwise(borders):
            with using_device(self.parent.device):
                held, count = rest, sum(each.num_rows for each in rest)
                while count < stop - start:
                    held.append(to_plain(next(pieces))._on_host())
                    count += held[-1].num_rows
            cut = held[-1].num_rows - (count - (stop - start))
            rest = [slice_rows(held[-1], cut, held[-1].num_rows)] if count > stop - start else []
            yield self._compact(concat([*held[:-1], slice_rows(held[-1], 0, cut)]))

    def _compact(self, table: TensorTable) -> TensorTable:
        """A view would keep more alive than it counts for, and text must start at its buffer."""
        if self.store.device is not None:
            columns = {name: copy_column(column) for name, column in table.items()}
            return TensorTable._unchecked(columns, table.num_rows)
        table = to_row_major(table)
        grouped = {name for names in records_of(table) for name in names}
        for name, field in self.manifest.schema.items():
            if name not in grouped and (field.is_text or not self.store.copies):
                table._columns[name] = copy_column(table[name])
        return table

    def _get(self, index: int, background: Background, wait: bool) -> Part | None:
        if part := self._open.get(index):
            return part
        lock = self._lock_of(index)
        if wait:
            acquire(lock)
        elif not lock.acquire(blocking=False):
            return None
        try:
            part = self._open.get(index) or self.load(index) or self._filled(index, background)
            return part and self._keep(index, part)
        except DamagedCacheError as error:
            return self._mended(index, error)
        finally:
            lock.release()

    def _filled(self, index: int, background: Background) -> Part | None:
        if self.parent is None:
            raise DamagedCacheError("it is missing")
        job = self._job_of(index)
        if job in self._declined or not self.store.has_room(self.manifest.part_bytes[index] / 2):
            return None
        for part, table in zip(job, self.make(job, background), strict=True):
            self.store.save(self.name_of(part), table)
            if self.load(part) is None:
                self._declined.add(job)
                break
        return self.load(index)

    def _mended(self, index: int, error: DamagedCacheError) -> Part:
        problem = f"{self.store.describe(self.name_of(index))} is damaged: {error}"
        if self.parent is None:
            raise DamagedCacheError(
                f"{problem}; `gpuloader cache verify --remove` it, and build the cache again"
            ) from None
        warnings.warn(f"{problem}; it is made anew", stacklevel=1)
        (table,) = self.make(range(index, index + 1))
        self.store.save(self.name_of(index), table)
        self._open.pop(index, None)
        return Part(table)

    def _keep(self, index: int, part: Part) -> Part:
        if self.store.is_at_hand:
            self._open[index] = part
        return part

    def _job_of(self, index: int) -> range:
        if not self.jobs:
            return range(index, index + 1)
        return self.jobs[bisect_right(self.jobs, index, key=lambda job: job.start) - 1]

    def _lock_of(self, index: int) -> threading.Lock:
        # A lock that was held at a fork would never be released in the child.
        return self._locks.setdefault((os.getpid(), self._job_of(index)), threading.Lock())
