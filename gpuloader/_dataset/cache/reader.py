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
from gpuloader._dataset.cache.shelf import Shelf
from gpuloader._dataset.readers import Demand, Reader, Reading
from gpuloader._dataset.readers.base import cuts_of, digest
from gpuloader._plan import Slice
from gpuloader._sources.columns.selection import Selected
from gpuloader._table import Array, Schema, TensorTable
from gpuloader._table.rows import (
    concat,
    no_rows,
    plain,
    select_columns,
    slice_rows,
    stored,
    take_from,
)
from gpuloader._table.stored import records_of


class Cached(Reader):
    """One that is expected to hold everything is seekable. Others keep their source's partitions.

    That is settled from metadata, so the order of an epoch does not depend on what is held.
    """

    def __init__(self, shelf: Shelf, is_whole: bool) -> None:
        super().__init__(shelf.manifest.schema)
        self.shelf, self.is_seekable = shelf, is_whole
        self.device = shelf.store.device
        self._source = shelf.parent  # for rows that do not fit
        self.is_stored = self.device is None
        self.is_in_memory = is_whole
        self.fills_blocks = self.is_stored and is_whole
        self._borders = np.array(shelf.manifest.borders, np.int64)
        if is_whole or shelf.parent is None:
            self._set_partitions(np.diff(self._borders), np.array(shelf.manifest.part_bytes))
        else:
            self._set_partitions(shelf.parent.partition_rows, shelf.parent.partition_bytes)

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        first, borders = int(self.first_rows[slice_.partition]), self.shelf.manifest.borders
        for start, stop in cuts_of(slice_, piece_rows):
            start, stop = first + start, first + stop
            wanted = range(bisect_right(borders, start) - 1, bisect_left(borders, stop))
            if (parts := self.shelf.fetch(wanted, background)) is None:
                rest = slice_._replace(start=start - first)
                yield from self._from_source(rest, piece_rows, background)
                return
            tables = []
            for index, part in zip(wanted, parts, strict=True):
                begins, ends = borders[index : index + 2]
                own = max(start, begins) - begins, min(stop, ends) - begins
                table = slice_rows(self.shelf.checked(index, part, *own), *own)
                tables.append(select_columns(table, self.schema))
            yield concat(tables)

    def take(self, rows: Array) -> TensorTable:
        return self._take(rows, False) if self.is_seekable else super().take(rows)

    def take_block(self, rows: Array) -> TensorTable:
        return self._take(rows, True)

    def _take(self, numbers: Array, as_plain: bool) -> TensorTable:
        if not len(numbers):
            return no_rows(self.schema)
        which, rows = self.shelf.locator.locate(numbers.copy())
        is_needed = np.zeros(len(self._borders), bool)
        is_needed[which] = True
        wanted = np.flatnonzero(is_needed).tolist()
        if (parts := self.shelf.fetch(wanted)) is None:
            assert self.shelf.parent
            table = self._like_ours(self.shelf.parent.take(numbers.astype(np.int64)))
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
            tables = list(map(self.shelf.checked, wanted, parts, lows.tolist(), highs.tolist()))
        return select_columns(take_from(self._narrowed(tables), which, rows, as_plain), self.schema)

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        if not self.is_seekable:
            return self
        ends = pairwise(self.shelf.manifest.borders)
        cuts = [np.linspace(a, b, -(-(b - a) // rows) + 1)[1:].round() for a, b in ends]
        borders = np.concatenate([[0], *cuts]).astype(np.int64)
        reader = copy.copy(self)
        reader._set_partitions(np.diff(borders), np.diff(self.bytes_before(borders)))
        return reader

    def most_lanes(self, demand: Demand) -> float:
        if self.is_seekable or self._source is None:
            return math.inf
        return self._source.most_lanes(demand)

    def for_pass(self, reading: Reading) -> Reader:
        reader = copy.copy(self)
        if reading.demand and self._source and not self.is_seekable:
            reader._source = self._source.for_pass(reading._replace(cudf_piece_bytes=None))
        return reader

    def project(self, names: Collection[str]) -> Reader:
        reader = copy.copy(self)
        reader.schema = Schema(self.schema[name] for name in names)
        return reader

    def require_fills(self) -> None:
        if self.shelf.parent:
            self.shelf.parent.require_fills()

    def selected_columns(self) -> list[Selected] | None:
        selected = self.shelf.parent.selected_columns() if self.shelf.parent else None
        return selected and [column for column in selected if column.batch_name in self.schema]

    def state_fingerprint(self) -> Iterable[bytes]:
        manifest = self.shelf.manifest
        return [repr(("cached", manifest.data, manifest.borders, self.is_seekable)).encode()]

    def digest_of_columns(self) -> str:
        return digest([repr((self.shelf.manifest.columns, list(self.schema))).encode()])

    def cache_key_parts(self) -> Iterator[Any]:
        yield list(self.schema)
        if key := self.shelf.manifest.key:
            yield key
        else:
            assert self.shelf.parent
            yield from self.shelf.parent.cache_key_parts()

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
            pieces = (parent.take(first + np.arange(*cut)) for cut in cuts_of(slice_, piece_rows))
            return map(self._like_ours, pieces)
        return map(self._like_ours, parent.read(slice_, piece_rows, background))

    def _like_ours(self, table: TensorTable) -> TensorTable:
        table = plain(table)._on(self.device)
        return select_columns(stored(table) if self.is_stored else table, self.schema)
