"""Rows from a cache, or from the reader that it caches where they do not fit."""

from __future__ import annotations

import copy
import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from gpuloader._base.workers import Background
from gpuloader._dataset.cache.part import Part
from gpuloader._dataset.cache.part_cache import PartCache
from gpuloader._dataset.readers import LaneDemand, PassSettings, Reader
from gpuloader._dataset.readers.digests import short_digest
from gpuloader._dataset.readers.pieces import piece_bounds, piece_row_numbers
from gpuloader._plan import Slice
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._table import AnyTable, Array, Schema, TensorTable
from gpuloader._table.row_major import records_of
from gpuloader._table.rows import (
    concat,
    empty_table,
    select_columns,
    slice_rows,
    take_from,
    take_plain_from,
    to_plain,
    to_row_major,
)


class CachedReader(Reader):
    """A reader of a cache's parts. The reader that is cached is not among its `parents`.

    A cache that is expected to hold all its rows is seekable, and its parts are its partitions.
    Any other keeps the partitions of the reader that it caches. That is decided from metadata, so
    the order of an epoch does not depend on what is held.
    """

    def __init__(self, part_cache: PartCache, holds_all_rows: bool) -> None:
        super().__init__(part_cache.manifest.schema)
        self.part_cache = part_cache
        self.device = part_cache.store.device
        self.is_seekable = holds_all_rows
        self.is_in_memory = holds_all_rows
        self.is_row_major = self.device is None
        self.can_take_block = self.is_row_major and holds_all_rows
        self._uncached = part_cache.parent  # it reads the rows that do not fit
        manifest = part_cache.manifest
        if holds_all_rows or self._uncached is None:
            self._set_partitions(np.diff(manifest.borders), np.array(manifest.part_bytes))
        else:
            self._set_partitions(self._uncached.partition_rows, self._uncached.partition_bytes)

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[AnyTable]:
        first_row = int(self.first_rows[slice_.partition])
        borders = self.part_cache.manifest.borders
        for piece_start, piece_stop in piece_bounds(slice_, piece_rows):
            start = first_row + piece_start
            stop = first_row + piece_stop
            indices = range(bisect_right(borders, start) - 1, bisect_left(borders, stop))
            parts = self.part_cache.get_parts(indices, background)
            if parts is None:
                rest = slice_._replace(start=piece_start)
                yield from self._read_uncached(rest, piece_rows, background)
                return
            tables = []
            for index, part in zip(indices, parts, strict=True):
                part_start, part_stop = borders[index : index + 2]
                begin = max(start, part_start) - part_start
                end = min(stop, part_stop) - part_start
                table = self.part_cache.verified_table(index, part, begin, end)
                tables.append(select_columns(slice_rows(table, begin, end), self.schema))
            yield concat(tables)

    def _read_uncached(
        self, slice_: Slice, piece_rows: int, background: Background
    ) -> Iterator[AnyTable]:
        uncached = self._uncached
        assert uncached
        if self.is_seekable:
            # The size was underestimated. The partitions are not those of `uncached`.
            row_arrays = piece_row_numbers(slice_, piece_rows, self.first_rows[slice_.partition])
            pieces: Iterator[AnyTable] = map(uncached.take, row_arrays)
        else:
            pieces = uncached.read(slice_, piece_rows, background)
        return map(self._to_cached_form, pieces)

    def _to_cached_form(self, table: AnyTable) -> AnyTable:
        """Give uncached rows the device, layout and columns that cached rows have."""
        table = to_plain(table)._on(self.device)
        if self.is_row_major:
            table = to_row_major(table)
        return select_columns(table, self.schema)

    def take(self, rows: Array) -> AnyTable:
        if not self.is_seekable:
            return super().take(rows)
        return select_columns(take_from(*self._locate(rows)), self.schema)

    def take_block(self, rows: Array) -> TensorTable:
        return select_columns(take_plain_from(*self._locate(rows)), self.schema)

    def _locate(self, rows: Array) -> tuple[Sequence[AnyTable], Array, Array]:
        """Return tables that hold these rows, and each row's table and its number in that."""
        if not len(rows):
            return [empty_table(self.schema)], rows, rows
        # `locate` may overwrite its argument.
        part_of_row, row_in_part = self.part_cache.locator.locate(rows.copy())
        is_needed = np.zeros(len(self.part_cache.manifest.borders), bool)
        is_needed[part_of_row] = True
        indices = np.flatnonzero(is_needed).tolist()
        parts = self.part_cache.get_parts(indices)
        if parts is None:
            assert self.part_cache.parent
            table = self._to_cached_form(self.part_cache.parent.take(rows.astype(np.int64)))
            return [table], np.zeros(len(rows), np.uint32), np.arange(len(rows))

        # From here on, a row's part is its place in `parts`.
        skips_some_part = indices[-1] >= len(indices)
        if skips_some_part:
            place_of_part = np.cumsum(is_needed, dtype=np.uint32) - 1
            part_of_row = place_of_part[part_of_row]
        if all(part.is_verified for part in parts):
            tables = [part.table for part in parts]
        else:
            tables = self._verified_tables(indices, parts, part_of_row, row_in_part)
        return self._drop_unused_columns(tables), part_of_row, row_in_part

    def _verified_tables(
        self, indices: list[int], parts: list[Part], part_of_row: Array, row_in_part: Array
    ) -> list[AnyTable]:
        """Return the parts' tables, each verified from its lowest wanted row to its highest."""
        starts = np.full(len(parts), row_in_part.max())
        stops = np.zeros(len(parts), np.int64)
        np.minimum.at(starts, part_of_row, row_in_part)
        np.maximum.at(stops, part_of_row, row_in_part + 1)
        verify = self.part_cache.verified_table
        return list(map(verify, indices, parts, starts.tolist(), stops.tolist()))

    def _drop_unused_columns(self, tables: list[AnyTable]) -> list[AnyTable]:
        """Drop the columns that `project` left out, but keep a record whole if any is used."""
        if len(self.schema) == len(tables[0]):
            return tables
        names = dict.fromkeys(self.schema)
        for record_names in records_of(tables[0]):
            if any(name in self.schema for name in record_names):
                names |= dict.fromkeys(record_names)
        return [select_columns(table, names) for table in tables]

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        """Cut each part into equal partitions of at most `rows`, if the cache is seekable."""
        if not self.is_seekable:
            return self
        stops_by_part = []
        for start, stop in pairwise(self.part_cache.manifest.borders):
            count = (stop - start + rows - 1) // rows
            stops_by_part.append(np.linspace(start, stop, count + 1)[1:].round())
        borders = np.concatenate([[0], *stops_by_part]).astype(np.int64)
        reader = copy.copy(self)
        reader._set_partitions(np.diff(borders), np.diff(self.bytes_before(borders)))
        return reader

    def max_lanes(self, demand: LaneDemand) -> float:
        if self.is_seekable or self._uncached is None:
            return math.inf
        return self._uncached.max_lanes(demand)

    def for_pass(self, settings: PassSettings) -> Reader:
        reader = copy.copy(self)
        if settings.demand and self._uncached and not self.is_seekable:
            reader._uncached = self._uncached.for_pass(settings._replace(cudf_piece_bytes=None))
        return reader

    def project(self, names: Collection[str]) -> Reader:
        reader = copy.copy(self)
        reader.schema = Schema(self.schema[name] for name in names)
        return reader

    def require_fills(self) -> None:
        if self.part_cache.parent:
            self.part_cache.parent.require_fills()

    def selected_columns(self) -> list[SelectedColumn] | None:
        parent = self.part_cache.parent
        selected = None if parent is None else parent.selected_columns()
        if selected is None:
            return None
        return [column for column in selected if column.batch_name in self.schema]

    def state_fingerprint(self) -> Iterable[bytes]:
        manifest = self.part_cache.manifest
        return [repr(("cached", manifest.data_digest, manifest.borders, self.is_seekable)).encode()]

    def digest_of_columns(self) -> str:
        manifest = self.part_cache.manifest
        return short_digest([repr((manifest.columns_digest, list(self.schema))).encode()])

    def cache_key_parts(self) -> Iterator[object]:
        yield list(self.schema)
        key = self.part_cache.manifest.key
        if key:
            yield key
        else:  # a cache in memory has no key
            assert self.part_cache.parent
            yield from self.part_cache.parent.cache_key_parts()
