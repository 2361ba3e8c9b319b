"""Another reader's rows, transformed a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpuloader._base.errors import error_context
from gpuloader._base.stats import timing
from gpuloader._base.workers import Background
from gpuloader._dataset.readers.base import Reader
from gpuloader._dataset.readers.digests import short_digest
from gpuloader._dataset.readers.pass_settings import LaneDemand, PassSettings
from gpuloader._dataset.readers.pieces import piece_bounds, trim_pieces
from gpuloader._dataset.steps import Chain, Rng, Transform, TransformStep
from gpuloader._plan import Slice
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._table import AnyTable, Array, Column, Schema, TensorTable
from gpuloader._table.devices import using_device
from gpuloader._table.rows import empty_table, to_plain

_SAMPLE_ROWS = 64


def sample_of(reader: Reader) -> TensorTable:
    """Return the first few rows, to learn what a transform makes of them."""
    with using_device(reader.device):
        return to_plain(reader.take(np.arange(min(reader.rows, _SAMPLE_ROWS))))


class MappedReader(Reader):
    """A view that applies one transform to its parent's rows, and has the same partitions.

    If the parent can `fuse` the transform into its decoding, slices are read that way.
    """

    def __init__(self, parent: Reader, step: TransformStep) -> None:
        super().__init__(step.schema, parent)
        self.is_random |= step.is_random
        self._step = step
        self._pass_settings = PassSettings(seed=0, epoch=0)
        self._earlier_maps = _count_maps(parent)  # so that each map has random numbers of its own
        self._fused = parent.fuse(step)
        if self._fused and step.growth <= 1:
            self.decoded_share = self._fused.decoded_share
        if step.is_builtin and step.growth <= 1:
            self.held_share = self._decoding_reader.held_share
        self._set_partitions(parent.partition_rows, parent.partition_bytes * max(step.growth, 1))

    @property
    def _decoding_reader(self) -> Reader:
        return self.parents[0] if self._fused is None else self._fused

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[AnyTable]:
        if self._fused:
            return self._fused.read(slice_, piece_rows, background)
        widened = self._widen_if_random(slice_, piece_rows)
        first_row = int(self.first_rows[slice_.partition])
        piece_starts = (first_row + start for start, _ in piece_bounds(widened, piece_rows))
        pieces = self.parents[0].read(widened, piece_rows, background)

        def apply(piece: AnyTable, piece_start: int) -> TensorTable:
            with error_context(self.describe(slice_.partition)):
                return self._apply(piece, piece_start)

        return trim_pieces(map(apply, pieces, piece_starts), widened, slice_)

    def best_piece_rows(self, partition: int, allowed: int) -> int:
        return self._fused.best_piece_rows(partition, allowed) if self._fused else allowed

    def read_many_bytes(self, slice_: Slice) -> float:
        # What a user's function makes of a row might depend on the rows that come with it.
        if self.is_random or not self._step.is_builtin:
            return math.inf
        if self._fused:
            return self._fused.read_many_bytes(slice_)
        return self.parents[0].read_many_bytes(slice_) * max(self._step.growth, 1)

    def read_many(self, slices: Sequence[Slice], background: Background) -> Iterator[AnyTable]:
        if self._fused:
            return self._fused.read_many(slices, background)

        def apply(piece: AnyTable) -> TensorTable:
            try:
                return self._apply(piece, 0)
            except Exception:
                # Read the slices again one by one, so that the error names its file.
                for slice_ in slices:
                    list(self.read(slice_, slice_.stop, background))
                raise

        return map(apply, self.parents[0].read_many(slices, background))

    def fuse(self, step: TransformStep) -> Reader | None:
        return self._fused.fuse(step) if self._fused else None

    def describe(self, partition: int) -> str:
        return self.parents[0].describe(partition)

    def take(self, rows: Array) -> TensorTable:
        if not len(rows):
            return empty_table(self.schema)
        rows_id = short_digest([np.ascontiguousarray(rows)]) if self.is_random else ""
        return self._apply(self.parents[0].take(rows), rows_id)

    def max_lanes(self, demand: LaneDemand) -> float:
        return self._decoding_reader.max_lanes(demand)

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        return self._rebuild_on([self.parents[0].repartition(rows, any_order)])

    def in_source_order(self) -> Reader:
        return self._rebuild_on([self.parents[0].in_source_order()])

    def project(self, names: Collection[str]) -> Reader:
        if self._step.leaves_unchanged(names):
            return self.parents[0].project(names)
        return self

    def for_pass(self, settings: PassSettings) -> Reader:
        # Without cuDF, a transform gets rows where they are kept, and so sees one kind of array.
        parent = self.parents[0].for_pass(settings._replace(cudf_piece_bytes=None))
        reader = self._with_parents([parent])
        reader._pass_settings = settings
        reader._demand = settings.demand
        if settings.demand and self._fused:
            reader._fused = parent.fuse(self._step)
        return reader

    def selected_columns(self) -> list[SelectedColumn] | None:
        if isinstance(self._step.transform, _SelectColumns):
            return super().selected_columns()
        return None

    def state_fingerprint(self) -> Iterable[bytes]:
        return [b"mapped"]

    def cache_key_parts(self) -> Iterator[object]:
        yield self._step.transform
        yield from self.parents[0].cache_key_parts()

    def _rebuild_on(self, parents: Sequence[Reader]) -> Reader:
        if parents[0] is self.parents[0]:
            return self
        return MappedReader(parents[0], self._step)

    def _apply(self, table: AnyTable, rows_id: int | str) -> TensorTable:
        """Transform a table. `rows_id` tells which rows it has, to seed a random transform."""
        settings = self._pass_settings
        purpose = (settings.seed, settings.epoch, "map", self._earlier_maps, rows_id)
        with timing("transform"):
            table = self._step.apply(table, purpose)
        return table if self.device is None else table._on(self.device)


def _count_maps(reader: Reader) -> int:
    """Count the `MappedReader`s in a tree of readers."""
    in_parents = sum(map(_count_maps, reader.parents))
    return in_parents + 1 if isinstance(reader, MappedReader) else in_parents


def with_transform(reader: Reader, transform: Any) -> Reader:
    """Return the reader of `Dataset.map`. Each transform of a chain becomes a view of its own."""
    transforms = flatten_chains([transform], reader)
    with using_device(reader.device):
        sample = sample_of(reader)
        for single_transform in transforms:
            step = TransformStep(single_transform, reader.schema, sample)
            sample = step.sample._on(reader.device)
            reader = MappedReader(reader, step)
    return reader


def flatten_chains(transforms: Sequence[Any], reader: Reader) -> list[Any]:
    """List the transforms that are to run on `reader`, with each `Chain` replaced by its members.

    A chain that comes first is checked against the way in which the reader loads its columns.
    """
    if transforms and isinstance(transforms[0], Chain):
        transforms[0]._require_same_inputs(reader.selected_columns() or [])
    flattened: list[Any] = []
    for transform in transforms:
        if isinstance(transform, Chain):
            flattened += transform._transforms
        else:
            flattened.append(transform)
    return flattened


def project_exactly(reader: Reader, names: list[str]) -> Reader:
    """Return a reader of just these columns, in this order. `Reader.project` may keep others."""
    reader = reader.project(names)
    if list(reader.schema) == names:
        return reader
    return with_transform(reader, _SelectColumns(names))


class _SelectColumns(Transform):
    """A transform that keeps the columns `names`, in that order, and drops the rest."""

    _name_in_cache_key = "_Choice"

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def _schema(self, given: Schema) -> Schema:
        return Schema(given[name] for name in self._names)

    def _cache_key_parts(self) -> Any:
        return {"_names": self._names}

    def _fields(self, schema: Schema) -> Mapping[str, None]:
        return {name: None for name in schema if name not in self._names}

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        return {}
