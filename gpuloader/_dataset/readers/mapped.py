"""Another reader's rows, transformed a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpuloader._base.errors import error_context
from gpuloader._base.stats import timing
from gpuloader._base.workers import Background
from gpuloader._dataset.readers.base import (
    LaneDemand,
    PassSettings,
    Reader,
    digest,
    piece_bounds,
    trim_pieces,
    whole_pieces,
)
from gpuloader._dataset.steps import Chain, Transform, TransformStep
from gpuloader._plan import Slice
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._table import Array, Column, Schema, TensorTable
from gpuloader._table.devices import using_device
from gpuloader._table.rows import no_rows, to_plain

_SAMPLE_ROWS = 64


def sample_of(reader: Reader) -> TensorTable:
    """A few rows, to learn what a transform makes of them."""
    with using_device(reader.device):
        return to_plain(reader.take(np.arange(min(reader.rows, _SAMPLE_ROWS))))


class MappedReader(Reader):
    def __init__(self, parent: Reader, step: TransformStep) -> None:
        super().__init__(step.schema, parent)
        self.is_random |= step.is_random
        self._step, self._reading = step, PassSettings(0, 0)
        self._depth = self._count_maps(parent)
        self._fused = parent.fuse(step)
        if self._fused and step.growth <= 1:
            self.decoded_share = self._fused.decoded_share
        if step.is_ours and step.growth <= 1:
            self.held_share = (self._fused or parent).held_share
        self._set_partitions(parent.partition_rows, parent.partition_bytes * max(step.growth, 1))

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        if self._fused:
            return self._fused.read(slice_, piece_rows, background)
        wider = whole_pieces(self, slice_, piece_rows)
        first = int(self.first_rows[slice_.partition])
        starts = (first + start for start, _ in piece_bounds(wider, piece_rows))
        pieces = self.parents[0].read(wider, piece_rows, background)

        def apply(piece: TensorTable, start: int) -> TensorTable:
            with error_context(self.describe(slice_.partition)):
                return self._apply(piece, start)

        return trim_pieces(map(apply, pieces, starts), wider, slice_)

    def best_piece_rows(self, partition: int, allowed: int) -> int:
        return self._fused.best_piece_rows(partition, allowed) if self._fused else allowed

    def bytes_among_many(self, slice_: Slice) -> float:
        # What a user's function makes of a row might depend on the rows that come with it.
        if self.is_random or not self._step.is_ours:
            return math.inf
        if self._fused:
            return self._fused.bytes_among_many(slice_)
        return self.parents[0].bytes_among_many(slice_) * max(self._step.growth, 1)

    def read_many(self, slices: Sequence[Slice], background: Background) -> Iterator[TensorTable]:
        def apply(piece: TensorTable) -> TensorTable:
            try:
                return self._apply(piece, 0)
            except Exception:
                for slice_ in slices:  # one by one, so that the error names its file
                    list(self.read(slice_, slice_.stop, background))
                raise

        if self._fused:
            return self._fused.read_many(slices, background)
        return map(apply, self.parents[0].read_many(slices, background))

    def fuse(self, step: TransformStep) -> Reader | None:
        return self._fused.fuse(step) if self._fused else None

    def describe(self, partition: int) -> str:
        return self.parents[0].describe(partition)

    def take(self, rows: Array) -> TensorTable:
        if not len(rows):
            return no_rows(self.schema)
        position = digest([np.ascontiguousarray(rows)]) if self.is_random else ""
        return self._apply(self.parents[0].take(rows), position)

    def most_lanes(self, demand: LaneDemand) -> float:
        return (self._fused or self.parents[0]).most_lanes(demand)

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        return self._rebuilt([self.parents[0].repartition(rows, any_order)])

    def in_source_order(self) -> Reader:
        return self._rebuilt([self.parents[0].in_source_order()])

    def project(self, names: Collection[str]) -> Reader:
        if self._step.leaves_alone(names):
            return self.parents[0].project(names)
        return self

    def for_pass(self, reading: PassSettings) -> Reader:
        # A transform gets rows where they are kept, so that it sees one kind of array.
        reader = self._over([self.parents[0].for_pass(reading._replace(cudf_piece_bytes=None))])
        reader._reading, reader._demand = reading, reading.demand
        if reading.demand and self._fused:
            reader._fused = reader.parents[0].fuse(self._step)
        return reader

    def selected_columns(self) -> list[SelectedColumn] | None:
        return super().selected_columns() if isinstance(self._step.transform, _Choice) else None

    def state_fingerprint(self) -> Iterable[bytes]:
        return [b"mapped"]

    def cache_key_parts(self) -> Iterator[Any]:
        yield self._step.transform
        yield from self.parents[0].cache_key_parts()

    def _rebuilt(self, parents: Sequence[Reader]) -> Reader:
        return self if parents[0] is self.parents[0] else MappedReader(parents[0], self._step)

    def _apply(self, table: TensorTable, position: int | str) -> TensorTable:
        seed, epoch = self._reading.seed, self._reading.epoch
        with timing("transform"):
            table = self._step.apply(table, (seed, epoch, "map", self._depth, position))
        return table if self.device is None else table._on(self.device)

    @classmethod
    def _count_maps(cls, reader: Reader) -> int:
        return isinstance(reader, MappedReader) + sum(map(cls._count_maps, reader.parents))


def mapped(reader: Reader, transform: Any) -> Reader:
    singles = unchained([transform], reader)
    with using_device(reader.device):
        sample = sample_of(reader)
        for single in singles:
            step = TransformStep(single, reader.schema, sample)
            reader, sample = MappedReader(reader, step), step.sample._on(reader.device)
    return reader


def unchained(transforms: Sequence[Any], reader: Reader) -> list[Any]:
    """The transforms that are to run on `reader`, with each chain replaced by its own."""
    if transforms and isinstance(transforms[0], Chain):
        transforms[0]._require_same_inputs(reader.selected_columns() or [])
    return [
        single
        for transform in transforms
        for single in (transform._transforms if isinstance(transform, Chain) else [transform])
    ]


def with_only(reader: Reader, names: list[str]) -> Reader:
    """Exactly these columns, in this order, where `project` may keep others too."""
    reader = reader.project(names)
    if list(reader.schema) == names:
        return reader
    return mapped(reader, _Choice(names))


class _Choice(Transform):
    def __init__(self, names: list[str]) -> None:
        self._names = names

    def _schema(self, given: Schema) -> Schema:
        return Schema(given[name] for name in self._names)

    def _cache_key_parts(self) -> Any:
        return {"_names": self._names}

    def _fields(self, schema: Schema) -> Mapping[str, None]:
        return {name: None for name in schema if name not in self._names}

    def _columns(self, table: TensorTable) -> Mapping[str, Column]:
        return {}
