"""Rows from a cache, or from its source where they do not fit."""

from __future__ import annotations

import copy
import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from gpuloader._base.workers import Background
from gpuloader._dataset.cache.part_cache import PartCache
from gpuloader._dataset.readers import LaneDemand, PassSettings, Reader
from gpuloader._dataset.readers.base import digest, piece_bounds
from gpuloader._plan import Slice
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._table import Array, Schema, TensorTable
from gpuloader._table.row_major import records_of
from gpuloader._table.rows import (
    concat,
    no_rows,
    select_columns,
    slice_rows,
    take_from,
    to_plain,
    to_row_major,
)


class CachedReader(Reader):
    """One that is expected to hold everything is seekable. Others keep their source's partitions.

    That is settled from metadata, so the order of an epoch does not depend on what is held.
    """

    def __init__(self, part_cache: PartCache, is_whole: bool) -> None:
        super().__init__(part_cache.manifest.schema)
        self.part_cache, self.is_seekable = part_cache, is_whole
        self.device = part_cache.store.device
        self._source = part_cache.parent  # for rows that do not fit
        self.is_row_major = self.device is None
        self.is_in_memory = is_whole
        self.fills_blocks = self.is_row_major and is_whole
        self._borders = np.array(part_cache.manifest.borders, np.int64)
        if is_whole or part_cache.parent is None:
            self._set_partitions(np.diff(self._borders), np.array(part_cache.manifest.part_bytes))
        else:
            self._set_partitions(
                part_cache.parent.partition_rows, part_cache.parent.partition_bytes
            )

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        first, borders = int(self.first_rows[slice_.partition]), self.part_cache.manifest.borders
        for start, stop in piece_bounds(slice_, piece_rows):
            start, stop = first + start, first + stop
            wanted = range(bisect_right(borders, start) - 1, bisect_left(borders, stop))
            if (parts := self.part_cache.fetch(wanted, background)) is None:
                rest = slice_._replace(start=start - first)
                yield from self._from_source(rest, piece_rows, background)
                return
            tables = []
            for index, part in zip(wanted, parts, strict=True):
                begins, ends = borders[index : index + 2]
                own = max(start, begins) - begins, min(stop, ends) - begins
                table = slice_rows(self.part_cache.checked(index, part, *own), *own)
                tables.append(select_columns(table, self.schema))
            yield concat(tables)

    def take(self, rows: Array) -> TensorTable:
        return self._take(rows, False) if self.is_seekable else super().take(rows)

    def take_block(self, rows: Array) -> TensorTable:
        return self._take(rows, True)

    def _take(self, numbers: Array, as_plain: bool) -> TensorTable:
        if not len(numbers):
            return no_rows(self.schema)
        which, rows = self.part_cache.locator.locate(numbers.copy())
        is_needed = np.zeros(len(self._borders), bool)
        is_needed[which] = True
        wanted = np.flatnonzero(is_needed).tolist()
        if (parts := self.part_cache.fetch(wanted)) is None:
            assert self.part_cache.parent
            table = self._like_ours(self.part_cache.parent.take(numbers.astype(np.int64)))
            if as_plain:  # a copy, since a block must be aligned and its own
                return take_from([table], which * 0, np.arange(len(rows)), as_plain)
            return table
        if len(wanted) <= wanted[-1]:
            which = (np.cumsum(is_needed, dtype=np.uint32) - 1)[which]
        tables = [part.table for part in parts]
        if not all(part.is_checked for part in parts):
            lows, highs = np.full(len(parts), rows.max()), np.zeros(len(parts), np.int64)
            np.minimum.at(lows, which, rows)
            np.maximum.at(highs, which, rows + 1)
            tables = list(
                map(self.part_cache.checked, wanted, parts, lows.tolist(), highs.tolist())
            )
        return select_columns(take_from(self._narrowed(tables), which, rows, as_plain), self.schema)

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        if not self.is_seekable:
            return self
        ends = pairwise(self.part_cache.manifest.borders)
        cuts = [np.linspace(a, b, -(-(b - a) // rows) + 1)[1:].round() for a, b in ends]
        borders = np.concatenate([[0], *cuts]).astype(np.int64)
        reader = copy.copy(self)
        reader._set_partitions(np.diff(borders), np.diff(self.bytes_before(borders)))
        return reader

    def most_lanes(self, demand: LaneDemand) -> float:
        if self.is_seekable or self._source is None:
            return math.inf
        return self._source.most_lanes(demand)

    def for_pass(self, reading: PassSettings) -> Reader:
        reader = copy.copy(self)
        if reading.demand and self._source and not self.is_seekable:
            reader._source = self._source.for_pass(reading._replace(cudf_piece_bytes=None))
        return reader

    def project(self, names: Collection[str]) -> Reader:
        reader = copy.copy(self)
        reader.schema = Schema(self.schema[name] for name in names)
        return reader

    def require_fills(self) -> None:
        if self.part_cache.parent:
            self.part_cache.parent.require_fills()

    def selected_columns(self) -> list[SelectedColumn] | None:
        selected = self.part_cache.parent.selected_columns() if self.part_cache.parent else None
        return selected and [column for column in selected if column.batch_name in self.schema]

    def state_fingerprint(self) -> Iterable[bytes]:
        manifest = self.part_cache.manifest
        return [repr(("cached", manifest.data, manifest.borders, self.is_seekable)).encode()]

    def digest_of_columns(self) -> str:
        return digest([repr((self.part_cache.manifest.columns, list(self.schema))).encode()])

    def cache_key_parts(self) -> Iterator[Any]:
        yield list(self.schema)
        if key := self.part_cache.manifest.key:
            yield key
        else:
            assert self.part_cache.parent
            yield from self.part_cache.parent.cache_key_parts()

    def _narrowed(self, tables: list[TensorTable]) -> list[TensorTable]:
        """Without the columns and records that are not wanted at all."""
        if len(self.schema) == len(tables[0]):
            return tables
        groups = (g for g in records_of(tables[0]) if any(name in self.schema for name in g))
        names = dict.fromkeys([*self.schema, *(name for group in groups for name in group)])
        return [select_columns(table, names) for table in tables]

    def _from_source(
        self, slice_: Slice, piece_rows: int, background: Background
    ) -> Iterator[TensorTable]:
        parent = self._source
        assert parent
        if self.is_seekable:  # the estimate was too low
            first = self.first_rows[slice_.partition]
            pieces = (
                parent.take(first + np.arange(*cut)) for cut in piece_bounds(slice_, piece_rows)
            )
            return map(self._like_ours, pieces)
        return map(self._like_ours, parent.read(slice_, piece_rows, background))

    def _like_ours(self, table: TensorTable) -> TensorTable:
        table = to_plain(table)._on(self.device)
        return select_columns(to_row_major(table) if self.is_row_major else table, self.schema)
