"""Parquet in passes that take slices from all over its row groups."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from types import ModuleType

import numpy as np

from gpuloader._base.errors import error_context
from gpuloader._base.workers import Background, no_background
from gpuloader._dataset.readers.base import LaneDemand, PassSettings, Reader, picked, piece_bounds
from gpuloader._dataset.readers.keeping import Keeper, Once
from gpuloader._dataset.readers.parquet import ParquetReader, decoder_kernels, parquet_in
from gpuloader._dataset.readers.source import SourceReader
from gpuloader._plan import Slice
from gpuloader._plan.lanes import ENOUGH_LANES
from gpuloader._sources import BaseSource, FilteredSource
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.parquet.decoder.chunks import OUR_CODECS
from gpuloader._sources.parquet.decoder.dictionaries import KeptDictionaries, dictionary_bytes
from gpuloader._sources.parquet.decoder.plan import DecodePlan, FallBackToArrow
from gpuloader._sources.parquet.decoder.slices import SliceDecoder
from gpuloader._sources.parquet.local_copy import LocalCopy
from gpuloader._table import Array, TensorTable
from gpuloader._table.arena import side_by_side
from gpuloader._table.rows import concat

# A slice decompresses whole pages and dictionaries, which is partly wasted. Lanes may waste one
# byte for each that they give, or this many if that is what it takes to have `ENOUGH_LANES`.
_MOST_WASTE = 2
_FREE_WASTE_BYTES = 2 << 20  # of a slice; Python's own work on one takes about as long
_SPARE_COPIES = 4  # beyond one for each lane, since lanes pass from one row group to the next
_FILTER_ROWS = 1 << 16
_MIN_DICTIONARY_BYTES = 1 << 16  # of a row group; less is quicker to read again than to keep


def reader_of(
    source: BaseSource, selected: list[SelectedColumn], row_index: str | None
) -> SourceReader:
    reader_class = SlicingParquetReader if parquet_in(source) else SourceReader
    return reader_class(source, selected, row_index)


class SlicingParquetReader(ParquetReader):
    """Under a `LaneDemand`, a slice is decoded from its own pages, or cut from a kept row group."""

    def __init__(
        self, source: BaseSource, selected: list[SelectedColumn], row_index: str | None
    ) -> None:
        super().__init__(source, selected, row_index)
        self._page_tables = Keeper(0)  # they outlive a pass
        self._copies = Keeper(0)

    def most_lanes(self, demand: LaneDemand) -> float:
        rows = np.array(self.partition_rows)
        seek_bytes = np.average(self._seek_bytes, weights=rows) if self.rows else 0
        window_bytes = demand.share * self._held_total
        cheap = window_bytes / max(seek_bytes - _FREE_WASTE_BYTES, 1e-9)
        affordable = min(_MOST_WASTE * cheap, ENOUGH_LANES)
        return max(super().most_lanes(demand), cheap, affordable)

    def for_pass(self, reading: PassSettings) -> Reader:
        if reading.cudf_piece_bytes and not reading.demand:
            # Imported here, since cuDF is optional.
            from gpuloader._dataset.readers.parquet_cudf import CudfParquetReader

            columns = self._selected, self._row_index
            return CudfParquetReader(self.source, *columns, reading.cudf_piece_bytes)
        reader = super().for_pass(reading)
        if reading.demand:
            assert isinstance(reader, SlicingParquetReader)
            reader._page_tables.capacity = 2 * reading.demand.lanes
            reader._copies = Keeper(reading.demand.lanes + _SPARE_COPIES)
        return reader

    def bytes_among_many(self, slice_: Slice) -> float:
        whole_bytes = super().bytes_among_many(slice_)
        if not self._is_cut(slice_):
            return whole_bytes
        if not self._goes_by_pages(slice_.partition):
            return math.inf
        return whole_bytes * (slice_.stop - slice_.start) / self.partition_rows[slice_.partition]

    def read_many(self, slices: Sequence[Slice], background: Background) -> Iterator[TensorTable]:
        if not any(map(self._is_cut, slices)):
            return super().read_many(slices, background)
        streams = [
            self._read_by_pages([run], background)
            if self._goes_by_pages(run[0].partition)
            else super().read_many(run, background)
            for run in _rising_runs(slices)
        ]
        return map(concat, zip(*streams, strict=True))

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        if not self._is_cut(slice_):
            return super().read(slice_, piece_rows, background)
        if not self._goes_by_pages(slice_.partition):
            return self._read_kept(slice_, piece_rows, background)
        cuts = piece_bounds(slice_, piece_rows)
        return self._read_by_pages([[Slice(slice_.partition, *cut)] for cut in cuts], background)

    @cached_property
    def _seek_bytes(self) -> Array:
        """For each partition, what a slice costs beyond its own rows. A filter thins that out."""
        parquet = self._parquet
        wasted = parquet.seek_bytes([column.path for column in self._selected], OUR_CODECS)
        return wasted * np.divide(self.partition_rows, np.maximum(parquet.partition_rows, 1))

    def _goes_by_pages(self, partition: int) -> bool:
        """Where a row group is little larger than its pages, keeping it decoded is cheaper."""
        if not (self._demand and decoder_kernels()):
            return False
        slice_bytes = self._demand.share * self._held_total / self._demand.lanes
        return self._seek_bytes[partition] < slice_bytes or not self._fits_whole(partition)

    def _read_by_pages(
        self, pieces: list[list[Slice]], background: Background
    ) -> Iterator[TensorTable]:
        """Each piece has rising slices, and all are of one partition."""
        partition, _, stop = pieces[-1][-1]
        file, index = self._parquet.row_groups[partition]
        copy = None
        if file.store.is_remote and (slots := self._slots_to_fetch(partition)):
            make = partial(LocalCopy, file, index, slots, background)
            copy = self._copies.get(partition, make, 1, stop / self.partition_rows[partition])
        return map(partial(self._piece_by_pages, copy), pieces)

    def _piece_by_pages(self, copy: LocalCopy | None, slices: list[Slice]) -> TensorTable:
        kernels, partition = decoder_kernels(), slices[0].partition
        assert kernels
        source = self._source_with(partition, copy)
        reasons, tables = self._known_reasons([partition]), list[TensorTable]()
        with error_context(self.describe(partition)):
            while (division := self._divide(reasons)).plan and not tables:
                try:
                    tables.append(self._decode_kept_rows(kernels, division.plan, source, slices))
                except FallBackToArrow as fallback:
                    reasons |= {division.indices[at]: why for at, why in fallback.reasons.items()}
        if division.arrow:
            arrow = division.arrow.over(source)
            arrow._demand, arrow._keeper = self._demand, self._keeper
            streams = (
                arrow._read_kept(each, each.stop - each.start, no_background) for each in slices
            )
            tables.append(concat(list(chain.from_iterable(streams))))
        return self._finish(tables, division, partition)

    def _source_with(self, partition: int, copy: LocalCopy | None) -> BaseSource:
        if copy is None:
            return self.source
        parquet = self._parquet.with_copy(partition, copy.complete())
        return self.source.over(parquet) if isinstance(self.source, FilteredSource) else parquet

    def _decode_kept_rows(
        self, kernels: ModuleType, plan: DecodePlan, source: BaseSource, slices: list[Slice]
    ) -> TensorTable:
        """The slices count the rows that a filter keeps, if there is one."""
        partition = slices[0].partition
        if self._is_whole(partition):
            return self._decode_slices(kernels, plan, source, slices)
        assert isinstance(source, FilteredSource)
        kept = self._positions_kept(source, slices[-1])
        rows = np.concatenate([kept[start:stop] for _, start, stop in slices]).astype(np.int64)
        first, stop = int(rows[0]), int(rows[-1]) + 1
        # The rows that are passed over take memory too.
        step = max(self.piece_rows(partition) // 4, len(rows))
        stored = (Slice(partition, at, min(at + step, stop)) for at in range(first, stop, step))
        pieces = (self._decode_slices(kernels, plan, source, [slice_]) for slice_ in stored)
        return next(picked(pieces, first, [rows]))

    def _positions_kept(self, source: FilteredSource, slice_: Slice) -> Array:
        def find() -> Array:
            pieces = source.positions_kept(slice_.partition, _FILTER_ROWS, no_background)
            shifted = [rows + index * _FILTER_ROWS for index, rows in enumerate(pieces)]
            return np.concatenate(shifted).astype(np.min_scalar_type(stored_rows))

        stored_rows = self._parquet.partition_rows[slice_.partition]
        rows = self.partition_rows[slice_.partition]
        key: Hashable = "positions", slice_.partition
        return self._keeper.get(key, Once[Array], 4 * rows, slice_.stop / rows).get(find)

    def _decode_slices(
        self, kernels: ModuleType, plan: DecodePlan, source: BaseSource, slices: list[Slice]
    ) -> TensorTable:
        (partition, *_), starts, stops = zip(*slices, strict=True)
        parquet = parquet_in(source)
        assert parquet
        file, index = parquet.place_of(partition)
        decoder = SliceDecoder(kernels, plan, file, index)
        key = partition, plan.leaves_in(file.layout).slots.tobytes()
        progress = stops[-1] / file.rows[index]
        page_table = self._page_tables.get(key, Once[Array], 1, progress).get(decoder.page_table)
        dictionaries = None
        if (size := dictionary_bytes(page_table)) >= _MIN_DICTIONARY_BYTES:
            make = partial(KeptDictionaries, len(plan.selected))
            dictionaries = self._keeper.get_if_room(("dictionaries", key), make, size, progress)
        table = decoder.decode_slices(page_table, starts, stops, dictionaries)
        if self._row_index is None:
            return table
        rows = np.concatenate(list(map(np.arange, starts, stops)))
        numbers = self._numbers(rows + self._first_stored_rows[partition])
        return side_by_side(plan.layout.with_integers(self._row_index), [table, numbers])


def _rising_runs(slices: Sequence[Slice]) -> list[list[Slice]]:
    """Neighbours together, where one pass over a partition's pages gives them in that order."""
    runs = [[slices[0]]]
    for slice_ in slices[1:]:
        last = runs[-1][-1]
        if last.partition != slice_.partition or last.stop > slice_.start:
            runs.append([])
        runs[-1].append(slice_)
    return runs
