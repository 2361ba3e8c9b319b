"""The base class of views that are defined by `take`: mixes, packings and reorderings."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Collection, Iterator

import numpy as np

from gpuloader._base.workers import Background
from gpuloader._dataset.readers.base import PIECE_BYTES, Reader
from gpuloader._dataset.readers.pass_settings import LaneDemand, PassSettings
from gpuloader._dataset.readers.pieces import piece_row_numbers, trim_pieces
from gpuloader._plan import Slice
from gpuloader._table import AnyTable, Array, Schema

# If a parent cannot seek, each of the view's partitions decodes some rows only to skip them.
# The partitions are then made this many times larger than was asked.
_UNSEEKABLE_PARTITION_FACTOR = 16
# Even in a pass without lanes, this many threads may be in different partitions of the view.
_IMPLICIT_LANES = 8


class TakeBasedReader(Reader):
    """A view that reads by calling its own `take`, and so can be partitioned at any row."""

    def __init__(self, schema: Schema, rows: int, row_bytes: float, *parents: Reader) -> None:
        super().__init__(schema, *parents)
        self.has_unaligned_partitions = not self.is_seekable
        self._set_equal_partitions(rows, max(int(PIECE_BYTES / row_bytes), 1), row_bytes)

    @abstractmethod
    def take(self, rows: Array) -> AnyTable: ...

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[AnyTable]:
        widened = self._widen_if_random(slice_, piece_rows)
        row_arrays = piece_row_numbers(widened, piece_rows, self.first_rows[slice_.partition])
        pieces = (self.take(rows) for rows in row_arrays)
        return trim_pieces(pieces, widened, slice_)

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        if not self.is_seekable:
            rows *= _UNSEEKABLE_PARTITION_FACTOR
        reader = copy.copy(self)
        reader._set_equal_partitions(self.rows, rows, self.row_bytes)
        return reader

    def for_full_scan(self, size: int = PIECE_BYTES) -> Reader:
        if not self.is_seekable:
            size //= _UNSEEKABLE_PARTITION_FACTOR  # which `repartition` multiplies back
        return super().for_full_scan(size)

    def project(self, names: Collection[str]) -> Reader:
        reader = self._with_parents(parent.project(names) for parent in self.parents)
        reader.schema = reader.parents[0].schema
        return reader

    def for_pass(self, settings: PassSettings) -> Reader:
        reader = self._with_parents(
            parent.for_pass(self._settings_for_parent(index, settings))
            for index, parent in enumerate(self.parents)
        )
        reader._demand = settings.demand
        return reader

    def max_lanes(self, demand: LaneDemand) -> float:
        return min(
            parent.max_lanes(self._demand_on_parent(index, demand))
            for index, parent in enumerate(self.parents)
        )

    def _settings_for_parent(self, index: int, settings: PassSettings) -> PassSettings:
        """Return a parent's settings, which always have a demand unless the view can seek.

        Even in a pass without lanes, each piece resumes a parent's partition where the last piece
        left it.
        """
        if self.is_seekable:
            return settings
        demand = settings.demand
        if demand is None:
            total_pieces = max(_UNSEEKABLE_PARTITION_FACTOR * len(self.partition_rows), 1)
            share = min(_IMPLICIT_LANES / total_pieces, 1)
            demand = LaneDemand(_IMPLICIT_LANES, share, settings.keep_bytes)
        return settings._replace(demand=self._demand_on_parent(index, demand))

    def _demand_on_parent(self, index: int, demand: LaneDemand) -> LaneDemand:
        """Return what a demand on this view amounts to for one of its parents."""
        return demand

    def _set_equal_partitions(self, total_rows: int, partition_rows: int, row_bytes: float) -> None:
        row_counts = np.diff([*range(0, total_rows, partition_rows), total_rows])
        self._set_partitions(row_counts, row_counts * row_bytes)
