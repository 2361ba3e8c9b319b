"""Decoding one row group from its start with our decoder, a piece at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from gpuloader._base.workers import Background
from gpuloader._dataset.readers.parquet_access import RowIndexColumn, keeps_all_rows, parquet_in
from gpuloader._dataset.readers.pieces import piece_bounds, take_from_pieces
from gpuloader._plan import Slice
from gpuloader._sources import BaseSource, FilteredSource
from gpuloader._sources.parquet.decoder.chunks import ChunkDecoder
from gpuloader._sources.parquet.decoder.plan import DecodePlan
from gpuloader._sources.parquet.decoder.reading import RowGroupInput
from gpuloader._sources.parquet.ranges import RangeReader
from gpuloader._sources.parquet.source import ParquetSource
from gpuloader._table import Array, TensorTable


@dataclass
class SequentialPieceDecoder:
    """A decoder of a plan's columns and any row numbers, in the pieces that `Reader.read` gives.

    `downloads` has the bytes of those remote partitions that are fetched whole. Other remote
    partitions are streamed.
    """

    kernels: ModuleType
    plan: DecodePlan
    source: BaseSource
    row_index_column: RowIndexColumn | None
    piece_rows: int
    downloads: Mapping[int, RangeReader]
    background: Background

    def decode(self, slice_: Slice) -> Iterator[TensorTable]:
        """Yield the pieces of a slice, which counts the rows that any filter keeps.

        It raises `FallBackToArrow` if our decoder gives a column up.
        """
        partition = slice_.partition
        parquet = parquet_in(self.source)
        assert parquet
        if keeps_all_rows(self.source, partition):
            yield from self._decode_unfiltered(parquet, slice_)
            return
        assert isinstance(self.source, FilteredSource)
        source = self.source.over(parquet.with_range_readers(self.downloads))
        kept_positions = source.positions_kept(partition, self.piece_rows, self.background)
        row_arrays = _rows_of_filtered_pieces(kept_positions, slice_, self.piece_rows)
        row_group = Slice(partition, 0, parquet.partition_rows[partition])
        yield from take_from_pieces(self._decode_unfiltered(parquet, row_group), 0, row_arrays)

    def _decode_unfiltered(self, parquet: ParquetSource, slice_: Slice) -> Iterator[TensorTable]:
        piece_rows = self.piece_rows
        file, index = parquet.row_groups[slice_.partition]
        is_streamed = piece_rows < file.rows[index]
        download = self.downloads.get(slice_.partition)
        if file.store.is_remote and download is None:
            slots = self.plan.leaves_in(file.layout).slots.tolist()
            download = RangeReader(file, index, slots, self.background, streams=True, keeps=True)
        decoder = ChunkDecoder(self.kernels, self.plan, [RowGroupInput(file, index, download)])

        def decode_piece(start: int, stop: int) -> TensorTable:
            table: TensorTable = decoder.decode([start], [stop], more_may_follow=stop < slice_.stop)
            if is_streamed:
                decoder.release_bytes()
            if slice_.stop - stop > 2 * piece_rows:
                decoder.require_small_pages(piece_rows)
            if self.row_index_column is None:
                return table
            piece = Slice(slice_.partition, start, stop)
            return self.row_index_column.append_to(table, self.plan, [piece])

        # Skip a piece at a time, since skipping reads the bytes that it passes over.
        for row in range(piece_rows, slice_.start, piece_rows):
            decoder.skip_to(row)
            decoder.release_bytes()
        for start, stop in piece_bounds(slice_, piece_rows):
            yield decode_piece(start, stop)  # unnamed, so that this frame keeps no piece alive


def _rows_of_filtered_pieces(
    kept_positions: Iterator[Array], slice_: Slice, piece_rows: int
) -> Iterator[Array]:
    """Yield for each piece of a filtered slice the numbers that its rows have in the row group.

    `kept_positions` has an array for each `piece_rows` unfiltered rows, counted from their start.
    """
    buffer = np.zeros(0, np.int64)  # numbers in the row group, of consecutive filtered rows
    buffer_start = 0  # the filtered row that the buffer begins with
    unfiltered_start = 0  # where the next of `kept_positions` counts from
    for start, stop in piece_bounds(slice_, piece_rows):
        while buffer_start + len(buffer) < stop:
            passed = min(start - buffer_start, len(buffer))
            more_rows = next(kept_positions).astype(np.int64) + unfiltered_start
            buffer = np.concatenate([buffer[passed:], more_rows])
            buffer_start += passed
            unfiltered_start += piece_rows
        yield buffer[start - buffer_start : stop - buffer_start]
