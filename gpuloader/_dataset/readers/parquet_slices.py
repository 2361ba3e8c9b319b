"""Parquet in a pass with lanes, which takes slices from all over the row groups."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from types import ModuleType

import numpy as np

from gpuloader._base.errors import error_context
from gpuloader._base.workers import Background, no_background
from gpuloader._dataset.readers.base import Reader
from gpuloader._dataset.readers.bounded_cache import BoundedCache, SharedResult
from gpuloader._dataset.readers.parquet import ParquetReader, decoder_kernels
from gpuloader._dataset.readers.parquet_access import (
    keeps_all_rows,
    parquet_in,
    replace_parquet,
    slots_to_fetch,
)
from gpuloader._dataset.readers.pass_settings import LaneDemand, PassSettings
from gpuloader._dataset.readers.pieces import piece_bounds, take_from_pieces
from gpuloader._dataset.readers.source import SourceReader
from gpuloader._plan import Slice
from gpuloader._plan.lanes import ENOUGH_LANES
from gpuloader._sources import BaseSource, FilteredSource
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.parquet.decoder.dictionaries import KeptDictionaries, dictionary_bytes
from gpuloader._sources.parquet.decoder.plan import DecodePlan
from gpuloader._sources.parquet.decoder.reading import SUPPORTED_CODECS
from gpuloader._sources.parquet.decoder.slices import SliceDecoder
from gpuloader._sources.parquet.local_copy import LocalCopy
from gpuloader._table import Array, TensorTable
from gpuloader._table.rows import concat

# A slice decompresses whole pages and dictionaries, which is partly wasted. Lanes may waste one
# byte for each that they give, or this many if that is what it takes to have `ENOUGH_LANES`.
_MAX_WASTE_RATIO = 2
# This much of a slice's waste is not counted, since Python's own work on one takes about as long.
_FREE_WASTE_BYTES = 2 << 20
# Local copies to keep beyond one for each lane, since lanes pass from one row group to the next.
_SPARE_COPIES = 4
_FILTER_PIECE_ROWS = 1 << 16
_POSITION_BYTES = 4  # assumed for each row that a filter keeps
# A row group's dictionaries that are smaller than this are quicker to read again than to keep.
_MIN_DICTIONARY_BYTES = 1 << 16


def make_source_reader(
    source: BaseSource, selected: list[SelectedColumn], row_index: str | None
) -> SourceReader:
    """Return a reader of these columns, of the class that suits the source's format."""
    reader_class = SlicingParquetReader if parquet_in(source) else SourceReader
    return reader_class(source, selected, row_index)


class SlicingParquetReader(ParquetReader):
    """A Parquet reader that can begin in the middle of a row group.

    Under a `LaneDemand`, a slice is decoded from just its own pages, or else cut from a row group
    that is kept decoded. Without one, it reads as `ParquetReader` does.
    """

    def __init__(
        self, source: BaseSource, selected: list[SelectedColumn], row_index: str | None
    ) -> None:
        super().__init__(source, selected, row_index)
        # Each item of these two weighs 1. All passes share the page tables.
        self._page_tables = BoundedCache(0)
        self._local_copies = BoundedCache(0)

    def max_lanes(self, demand: LaneDemand) -> float:
        seek_bytes = np.average(self._seek_bytes, weights=self.partition_rows) if self.rows else 0
        waste_per_slice = max(seek_bytes - _FREE_WASTE_BYTES, 1e-9)
        window_bytes = demand.share * self._held_total
        cheap_lanes = window_bytes / waste_per_slice
        tolerable_lanes = min(_MAX_WASTE_RATIO * cheap_lanes, ENOUGH_LANES)
        return max(super().max_lanes(demand), cheap_lanes, tolerable_lanes)

    def for_pass(self, settings: PassSettings) -> Reader:
        if settings.cudf_piece_bytes and not settings.demand:
            # Imported here, since cuDF is optional.
            from gpuloader._dataset.readers.parquet_cudf import CudfParquetReader

            return CudfParquetReader(
                self.source, self._selected, self._row_index, settings.cudf_piece_bytes
            )
        reader = super().for_pass(settings)
        if settings.demand:
            assert isinstance(reader, SlicingParquetReader)
            reader._page_tables.capacity = 2 * settings.demand.lanes
            reader._local_copies = BoundedCache(settings.demand.lanes + _SPARE_COPIES)
        return reader

    def read_many_bytes(self, slice_: Slice) -> float:
        whole_bytes = super().read_many_bytes(slice_)
        if not self._will_revisit(slice_):
            return whole_bytes
        if not self._reads_by_pages(slice_.partition):
            return math.inf
        return whole_bytes * (slice_.stop - slice_.start) / self.partition_rows[slice_.partition]

    def read_many(self, slices: Sequence[Slice], background: Background) -> Iterator[TensorTable]:
        if not any(map(self._will_revisit, slices)):
            return super().read_many(slices, background)
        streams = []
        for run in _ascending_runs(slices):
            if self._reads_by_pages(run[0].partition):
                streams.append(self._read_by_pages([run], background))
            else:
                streams.append(super().read_many(run, background))
        # Each stream has one piece, so this lazily gives one piece of them all.
        return map(concat, zip(*streams, strict=True))

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        if not self._will_revisit(slice_):
            return super().read(slice_, piece_rows, background)
        if not self._reads_by_pages(slice_.partition):
            return self._read_with_cursor(slice_, piece_rows, background)
        bounds = piece_bounds(slice_, piece_rows)
        slices_by_piece = [[Slice(slice_.partition, start, stop)] for start, stop in bounds]
        return self._read_by_pages(slices_by_piece, background)

    @cached_property
    def _seek_bytes(self) -> Array:
        """For each partition, the bytes that a slice decompresses beyond its own rows.

        Like all of a filtered partition's sizes, they are scaled by the share of rows that is kept.
        """
        parquet = self._parquet
        wasted = parquet.seek_bytes([column.path for column in self._selected], SUPPORTED_CODECS)
        kept_share = np.divide(self.partition_rows, np.maximum(parquet.partition_rows, 1))
        return wasted * kept_share

    def _reads_by_pages(self, partition: int) -> bool:
        """Tell whether each slice of this partition is decoded from its own pages.

        Where a row group is little larger than its pages, keeping it decoded is cheaper.
        """
        if not (self._demand and decoder_kernels()):
            return False
        slice_bytes = self._demand.share * self._held_total / self._demand.lanes
        return self._seek_bytes[partition] < slice_bytes or not self._can_keep_whole(partition)

    def _read_by_pages(
        self, slices_by_piece: list[list[Slice]], background: Background
    ) -> Iterator[TensorTable]:
        """Return a piece for each list of ascending slices. All must be of one partition."""
        last_slice = slices_by_piece[-1][-1]
        local_copy = self._start_local_copy(last_slice, background)
        return map(partial(self._decode_piece, local_copy), slices_by_piece)

    def _start_local_copy(self, slice_: Slice, background: Background) -> LocalCopy | None:
        """Return the local copy of a slice's remote row group, starting its download if need be."""
        partition = slice_.partition
        file, index = self._parquet.row_groups[partition]
        if not file.store.is_remote:
            return None
        slots = slots_to_fetch(self.source, self._source_columns, partition)
        if not slots:
            return None
        make = partial(LocalCopy, file, index, slots, background)
        progress = slice_.stop / self.partition_rows[partition]
        return self._local_copies.get(partition, make, weight=1, progress=progress)

    def _decode_piece(self, local_copy: LocalCopy | None, slices: list[Slice]) -> TensorTable:
        """Decode ascending slices of one partition. Arrow's columns come through a cursor."""
        kernels = decoder_kernels()
        assert kernels
        partition = slices[0].partition
        source = self.source
        if local_copy is not None:
            parquet = self._parquet.with_local_copy(partition, local_copy.download_all())
            source = replace_parquet(source, parquet)
        reasons = self._schema_reasons([partition])
        decode = partial(self._decode_filtered, kernels, source, slices)
        with error_context(self.describe(partition)):
            tables, assignment = self._decode_or_fall_back(decode, reasons)
        if assignment.arrow_reader:
            arrow_reader = assignment.arrow_reader.with_source(source)
            tables.append(self._read_with_arrow(arrow_reader, slices))
        return self._join_columns(tables, assignment, partition)

    def _read_with_arrow(self, arrow_reader: SourceReader, slices: list[Slice]) -> TensorTable:
        """Read slices through cursors that this reader keeps. It changes `arrow_reader`."""
        arrow_reader._demand = self._demand
        arrow_reader._lane_cache = self._lane_cache
        pieces: list[TensorTable] = []
        for slice_ in slices:
            rows = slice_.stop - slice_.start
            pieces += arrow_reader._read_with_cursor(slice_, rows, no_background)
        return concat(pieces)

    def _decode_filtered(
        self, kernels: ModuleType, source: BaseSource, slices: list[Slice], plan: DecodePlan
    ) -> TensorTable:
        """Decode slices that count only the rows that a filter keeps, if there is one."""
        partition = slices[0].partition
        if keeps_all_rows(self.source, partition):
            return self._decode_unfiltered(kernels, source, slices, plan)
        assert isinstance(source, FilteredSource)
        kept_rows = self._kept_rows(source, slices[-1])
        rows = np.concatenate([kept_rows[start:stop] for _, start, stop in slices]).astype(np.int64)
        first_row = int(rows[0])
        stop_row = int(rows[-1]) + 1
        # Decode a little at a time, since the rows that are filtered out take memory too.
        step = max(self.piece_rows(partition) // 4, len(rows))
        stored_slices = (
            Slice(partition, start, min(start + step, stop_row))
            for start in range(first_row, stop_row, step)
        )
        pieces = (
            self._decode_unfiltered(kernels, source, [slice_], plan) for slice_ in stored_slices
        )
        return next(take_from_pieces(pieces, first_row, [rows]))

    def _kept_rows(self, source: FilteredSource, slice_: Slice) -> Array:
        """Return the rows that the filter keeps in a slice's row group. They are cached."""
        partition = slice_.partition

        def run_filter() -> Array:
            pieces = source.positions_kept(partition, _FILTER_PIECE_ROWS, no_background)
            arrays = [kept + index * _FILTER_PIECE_ROWS for index, kept in enumerate(pieces)]
            smallest_dtype = np.min_scalar_type(self._parquet.partition_rows[partition])
            return np.concatenate(arrays).astype(smallest_dtype)

        rows = self.partition_rows[partition]
        result = self._lane_cache.get(
            key=("positions", partition),
            make=SharedResult[Array],
            weight=_POSITION_BYTES * rows,
            progress=slice_.stop / rows,
        )
        return result.get(run_filter)

    def _decode_unfiltered(
        self, kernels: ModuleType, source: BaseSource, slices: list[Slice], plan: DecodePlan
    ) -> TensorTable:
        """Decode slices that count all of a row group's rows, from just their own pages."""
        partition = slices[0].partition
        _, starts, stops = zip(*slices, strict=True)
        parquet = parquet_in(source)
        assert parquet
        file, index = parquet.locate_row_group(partition)
        decoder = SliceDecoder(kernels, plan, file, index)

        key = (partition, plan.leaves_in(file.layout).slots.tobytes())
        progress = stops[-1] / file.rows[index]
        result = self._page_tables.get(key, SharedResult[Array], weight=1, progress=progress)
        page_table = result.get(decoder.page_table)
        dictionaries = None
        size = dictionary_bytes(page_table)
        if size >= _MIN_DICTIONARY_BYTES:
            make = partial(KeptDictionaries, len(plan.selected))
            dictionaries = self._lane_cache.get_if_room(("dictionaries", key), make, size, progress)

        table = decoder.decode_slices(page_table, starts, stops, dictionaries)
        if self._row_index_column is None:
            return table
        return self._row_index_column.append_to(table, plan, slices)


def _ascending_runs(slices: Sequence[Slice]) -> list[list[Slice]]:
    """Group neighbouring slices that one sweep over a partition's pages gives in that order."""
    runs = [[slices[0]]]
    for slice_ in slices[1:]:
        previous = runs[-1][-1]
        if previous.partition != slice_.partition or previous.stop > slice_.start:
            runs.append([])
        runs[-1].append(slice_)
    return runs
