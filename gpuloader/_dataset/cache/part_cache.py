"""A cache's parts: which there are, opening them, and building those that are absent or damaged."""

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
from gpuloader._base.waiting import acquire, hold_lock
from gpuloader._base.workers import Background, no_background
from gpuloader._dataset.cache.manifest import Manifest
from gpuloader._dataset.cache.part import DamagedCacheError, Part
from gpuloader._dataset.cache.stores import PartStore
from gpuloader._dataset.readers import Reader
from gpuloader._table import AnyTable, TensorTable
from gpuloader._table.devices import using_device
from gpuloader._table.rows import concat, copy_column, slice_rows, to_plain, to_row_major
from gpuloader._table.rows.order import Locator


def part_borders(parent: Reader, part_bytes: int) -> list[int]:
    """Return each part's first row, followed by the number of rows.

    Small partitions are joined and large ones split, for parts of a quarter to twice `part_bytes`.
    """
    borders = [0]
    pending_bytes = 0  # since the last border
    bounds = pairwise(parent.first_rows.tolist())
    for (start, stop), partition_bytes in zip(bounds, parent.partition_bytes.tolist(), strict=True):
        if partition_bytes > 2 * part_bytes:
            rows = stop - start
            count = min(partition_bytes // part_bytes, rows)
            borders += [start + rows * index // count for index in range(count + 1)]
            pending_bytes = 0
        else:
            pending_bytes += partition_bytes
            if pending_bytes >= part_bytes // 4:
                borders.append(stop)
                pending_bytes = 0
    return sorted({*borders, parent.rows})


class PartCache:
    """The parts of one cache, which all its readers share. Parts go by their index.

    Attributes:
        folder: The folder of the cache within its store.
        parent: The reader that parts are built from. If it is None, none can be built.
        jobs: Ranges of parts that are built together, because they share a partition of `parent`.
    """

    def __init__(
        self, store: PartStore, folder: str, manifest: Manifest, parent: Reader | None
    ) -> None:
        self.store = store
        self.folder = folder
        self.manifest = manifest
        self.parent = parent
        self.jobs = [] if parent is None else _group_into_jobs(manifest, parent)
        self._open_parts: dict[int, Part] = {}
        self._refused_jobs: set[range] = set()  # the store did not keep their parts
        self._locks: dict[tuple[int, range], threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PartCache, (self.store, self.folder, self.manifest, self.parent)

    @cached_property
    def locator(self) -> Locator:
        """The table that finds each row's part."""
        return Locator(np.array(self.manifest.borders, np.int64))

    def stored_name(self, index: int) -> str:
        return f"{self.folder}/{self.manifest.file_name(index)}"

    def load(self, index: int) -> Part | None:
        """Open a part from the store, or return None if it is absent. Nothing is built."""
        start, stop = self.manifest.borders[index : index + 2]
        return self.store.load(self.stored_name(index), self.manifest.schema, stop - start)

    def get_parts(
        self, indices: Iterable[int], background: Background = no_background
    ) -> list[Part] | None:
        """Return these parts, building any that are absent, or None if one does not fit."""
        # Threads that need the same parts share the work out, before they wait for each other.
        first_try = {index: self._get_part(index, background, wait=False) for index in indices}
        parts = []
        for index, part in first_try.items():
            if part is None:
                part = self._get_part(index, background, wait=True)
            if part is not None:
                parts.append(part)
        return parts if len(parts) == len(first_try) else None

    def verified_table(self, index: int, part: Part, start: int, stop: int) -> AnyTable:
        """Return the part's whole table, with rows `start` to `stop` verified or else rebuilt."""
        try:
            with timing("read"):
                part.verify_rows(start, stop)
        except DamagedCacheError as error:
            with hold_lock(self._job_lock(index)):
                with suppress(DamagedCacheError):  # another thread or process may have rebuilt it
                    latest = self.load(index)
                    if latest is not None:
                        latest.verify_rows(start, stop)
                        self._keep_open(index, latest)
                        return latest.table
                part = self._rebuild(index, error)
        return part.table

    def build_tables(
        self, indices: range, background: Background = no_background
    ) -> Iterator[AnyTable]:
        """Yield the table of each of these parts, from one pass over the parent's rows."""
        assert self.parent
        borders = self.manifest.borders[indices.start : indices.stop + 1]
        pieces = self.parent.read_range(borders[0], borders[-1], background)
        leftover: list[TensorTable] = []  # the end of a piece that reaches into the next part
        for start, stop in pairwise(borders):
            tables = leftover
            missing_rows = stop - start - sum(table.num_rows for table in tables)
            with using_device(self.parent.device):
                while missing_rows > 0:
                    tables.append(to_plain(next(pieces))._on_host())
                    missing_rows -= tables[-1].num_rows
            surplus_rows = -missing_rows
            last_rows = tables[-1].num_rows
            cut = last_rows - surplus_rows
            leftover = [slice_rows(tables[-1], cut, last_rows)] if surplus_rows else []
            tables[-1] = slice_rows(tables[-1], 0, cut)
            yield self._to_stored_form(concat(tables))

    def _to_stored_form(self, table: TensorTable) -> AnyTable:
        """Lay a part out as its store needs: row-major on the host, and with views copied.

        A view would keep more memory alive than it counts for, and text must start at its buffer.
        """
        if self.store.device is not None:
            columns = {name: copy_column(column) for name, column in table.items()}
            return TensorTable._unchecked(columns, table.num_rows)
        stored = to_row_major(table)
        names_in_records = {name for names in stored.records for name in names}
        for name, field in self.manifest.schema.items():
            needs_copy = field.is_text or not self.store.copies_tables
            if needs_copy and name not in names_in_records:
                stored._columns[name] = copy_column(stored[name])
        return stored

    def _get_part(self, index: int, background: Background, wait: bool) -> Part | None:
        """Open or build a part. None if it does not fit, or, without `wait`, if its job is busy."""
        part = self._open_parts.get(index)
        if part is not None:
            return part
        lock = self._job_lock(index)
        if wait:
            acquire(lock)
        elif not lock.acquire(blocking=False):
            return None
        try:
            part = self._open_parts.get(index)  # another thread may have opened it meanwhile
            if part is None:
                part = self.load(index)
            if part is None:
                part = self._build_missing(index, background)
            if part is not None:
                self._keep_open(index, part)
            return part
        except DamagedCacheError as error:
            return self._rebuild(index, error)
        finally:
            lock.release()

    def _build_missing(self, index: int, background: Background) -> Part | None:
        """Build and store the job of an absent part. Return the part, if the store kept it."""
        if self.parent is None:
            raise DamagedCacheError("it is missing")
        job = self._job_of(index)
        # The size is only an estimate, so try if even half of it would fit.
        may_fit = self.store.has_room(self.manifest.part_bytes[index] / 2)
        if job in self._refused_jobs or not may_fit:
            return None
        for built, table in zip(job, self.build_tables(job, background), strict=True):
            self.store.save(self.stored_name(built), table)
            if self.load(built) is None:
                self._refused_jobs.add(job)
                break
        return self.load(index)

    def _rebuild(self, index: int, error: DamagedCacheError) -> Part:
        """Replace a damaged part, with a warning. Without a parent, raise instead."""
        problem = f"{self.store.describe(self.stored_name(index))} is damaged: {error}"
        if self.parent is None:
            raise DamagedCacheError(
                f"{problem}; `gpuloader cache verify --remove` it, and build the cache again"
            ) from None
        warnings.warn(f"{problem}; it is made anew", stacklevel=1)
        (table,) = self.build_tables(range(index, index + 1))
        self.store.save(self.stored_name(index), table)
        self._open_parts.pop(index, None)
        return Part(table)

    def _keep_open(self, index: int, part: Part) -> None:
        if self.store.keeps_parts_open:
            self._open_parts[index] = part

    def _job_of(self, index: int) -> range:
        if not self.jobs:
            return range(index, index + 1)
        return self.jobs[bisect_right(self.jobs, index, key=lambda job: job.start) - 1]

    def _job_lock(self, index: int) -> threading.Lock:
        # Each process has its own, since a lock held at a fork is never released in the child.
        return self._locks.setdefault((os.getpid(), self._job_of(index)), threading.Lock())


def _group_into_jobs(manifest: Manifest, parent: Reader) -> list[range]:
    """Begin a job at each part that begins where one of the parent's partitions does."""
    part_starts = manifest.borders[:-1]
    first_parts = np.flatnonzero(np.isin(part_starts, parent.first_rows)).tolist()
    return [range(first, stop) for first, stop in pairwise([*first_parts, len(part_starts)])]
