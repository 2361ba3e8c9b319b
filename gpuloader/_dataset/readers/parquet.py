"""Parquet through our own decoder, with Arrow for the columns and jobs that it leaves."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np

from gpuloader._base.errors import error_context
from gpuloader._base.settings import setting
from gpuloader._base.stats import note_fallbacks
from gpuloader._base.workers import Background
from gpuloader._dataset.readers.base import Reader
from gpuloader._dataset.readers.parquet_access import (
    RowIndexColumn,
    keeps_all_rows,
    parquet_in,
    replace_parquet,
    start_downloads,
)
from gpuloader._dataset.readers.parquet_fallback import DecoderAssignment, assign_decoders
from gpuloader._dataset.readers.parquet_pieces import SequentialPieceDecoder
from gpuloader._dataset.readers.pieces import piece_bounds
from gpuloader._dataset.readers.source import SourceReader
from gpuloader._dataset.readers.source_sizes import (
    ARROW_STRING_BYTES,
    PYTHON_OBJECT_BYTES,
    largest_share,
)
from gpuloader._dataset.steps import TransformStep
from gpuloader._kernels import compiled_kernels
from gpuloader._plan import Slice
from gpuloader._sources import BaseSource
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.parquet.cudf.columns import CudfColumns
from gpuloader._sources.parquet.decoder.chunks import ChunkDecoder
from gpuloader._sources.parquet.decoder.plan import DecodePlan, FallBackToArrow
from gpuloader._sources.parquet.decoder.reading import RowGroupInput
from gpuloader._sources.parquet.footers import FileSchema
from gpuloader._sources.parquet.ranges import RangeReader
from gpuloader._sources.parquet.source import ParquetSource
from gpuloader._table import Array, TensorTable
from gpuloader._table.arena import ArrayLayout, layout_of_schema, merge_columns
from gpuloader._table.rows import concat
from gpuloader._table.weights import require_loadable_rows

_REASON_SMALL_JOB = "the job is too small to be worth the kernels"
_REASON_TURNED_OFF = "GPULOADER_DECODER or GPULOADER_KERNELS says so"
# Without our decoder, a column chunk takes about as long as this many bytes, however small it is.
_BYTES_PER_CHUNK = 8 << 10
# Pieces of a large row group should stay in the processor's cache, yet span a few pages.
_CACHED_PIECE_BYTES = 16 << 20
_MIN_PIECE_BYTES_PER_COLUMN = 1 << 18


class ParquetReader(SourceReader):
    """A reader that uses our decoder for the columns that it can read, and Arrow for the rest.

    Both give the same tables. If ours gives a column up part of the way through a slice, that
    column goes to Arrow, and both decoders start again at the piece that failed.

    Throughout, `reasons` says why Arrow must read some columns, by their index in `_selected`, and
    `downloads` has the bytes of remote partitions, which the two decoders share.
    """

    def __init__(
        self, source: BaseSource, selected: list[SelectedColumn], row_index: str | None
    ) -> None:
        super().__init__(source, selected, row_index)
        self._decoded_bytes = self.partition_bytes  # less the Python strings that `fuse` saves
        # Text and ids are worked out from the entries of a column chunk's dictionary.
        self._maps_dictionaries = any(column.field.is_text for column in selected)
        self._assignments: dict[frozenset[tuple[int, str]], DecoderAssignment] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leave plans out of copies and pickles: they hold addresses, and depend on fused steps."""
        state = super().__getstate__()
        state.pop("_array_layout", None)
        return state | {"_assignments": {}}

    def work_bytes(self) -> int:
        column_chunks = len(self._selected) * len(self.partition_rows)
        return super().work_bytes() + _BYTES_PER_CHUNK * column_chunks

    def fuse(self, step: TransformStep) -> Reader | None:
        """Fuse a step that only turns columns into ids, unless an earlier one has changed them."""
        if step.id_map is None:
            return None
        names = set(step.transform.columns)
        unchanged_names = {column.batch_name for column in self._selected}
        for earlier in self._fused_steps:
            unchanged_names.difference_update(earlier.transform.columns)
        if not names <= unchanged_names:
            return None

        reader = copy.copy(self)
        reader.schema = step.schema
        reader._fused_steps = (*self._fused_steps, step)
        reader._maps_dictionaries = True
        # These columns' text is now neither made into Python strings nor held in a window.
        strings, text_bytes = self._count_text(names)
        reader._decoded_bytes = np.maximum(self._decoded_bytes - PYTHON_OBJECT_BYTES * strings, 1)
        reader.decoded_share = largest_share(reader._decoded_bytes, self.partition_bytes)
        reader._set_held_bytes(self._held_bytes - ARROW_STRING_BYTES * strings - text_bytes)
        return reader

    def _count_text(self, names: Collection[str]) -> tuple[Array, Array]:
        """Count the strings in these columns, and their bytes, for each partition."""
        strings = np.zeros(len(self.partition_rows), np.int64)
        text_bytes = np.zeros(len(self.partition_rows), np.int64)
        for column in self._selected:
            if column.field.is_text and column.batch_name in names:
                sizes = self.source.sizes(column.path, column.field)
                strings += np.array(sizes.values, np.int64)
                text_bytes += np.array(sizes.text_bytes, np.int64)
        is_empty = self.partition_bytes == 0
        strings[is_empty] = 0
        text_bytes[is_empty] = 0
        return strings, text_bytes

    def best_piece_rows(self, partition: int, allowed: int) -> int:
        partition_rows = self.partition_rows[partition]
        decoded_bytes = max(int(self._decoded_bytes[partition]), 1)
        # More rows fit if they decode to less than `partition_bytes`.
        rows = max(allowed * int(self.partition_bytes[partition]) // decoded_bytes, allowed)
        # Each piece goes over all the entries of a dictionary, so few large pieces are then best.
        if rows >= partition_rows or self._maps_dictionaries or not decoder_kernels():
            return rows
        piece_bytes = max(_CACHED_PIECE_BYTES, _MIN_PIECE_BYTES_PER_COLUMN * len(self._selected))
        cached_rows = max(piece_bytes * partition_rows // decoded_bytes, 1)
        return min(rows, cached_rows)

    def cudf_columns_by_layout(self) -> dict[FileSchema, CudfColumns]:
        """Return the columns that cuDF can decode, for each schema among the files."""
        layouts = (stack.layout for stack in self._parquet.layout_groups)
        return {layout: CudfColumns(layout, self._selected) for layout in layouts}

    @property
    def _parquet(self) -> ParquetSource:
        """The source beneath any filter."""
        parquet = parquet_in(self.source)
        assert parquet
        return parquet

    @cached_property
    def _array_layout(self) -> ArrayLayout:
        return layout_of_schema(self.schema)

    @cached_property
    def _row_index_column(self) -> RowIndexColumn | None:
        if self._row_index is None:
            return None
        return RowIndexColumn(self._row_index, self._parquet)

    # Many small slices as one piece

    def read_many_bytes(self, slice_: Slice) -> float:
        if not keeps_all_rows(self.source, slice_.partition) or not decoder_kernels():
            return math.inf
        return float(self._decoded_bytes[slice_.partition])

    def read_many(self, slices: Sequence[Slice], background: Background) -> Iterator[TensorTable]:
        partitions = [slice_.partition for slice_ in slices]
        downloads = start_downloads(self.source, self._source_columns, partitions, background)

        def only_piece() -> Iterator[TensorTable]:
            yield self._decode_many(slices, downloads, background)

        return only_piece()

    def _decode_many(
        self, slices: Sequence[Slice], downloads: dict[int, RangeReader], background: Background
    ) -> TensorTable:
        kernels = compiled_kernels()
        assert kernels
        partitions, starts, stops = zip(*slices, strict=True)
        parquet = self._parquet

        def decode(plan: DecodePlan) -> TensorTable:
            row_groups = []
            for partition in partitions:
                file, index = parquet.row_groups[partition]
                row_groups.append(RowGroupInput(file, index, downloads.get(partition)))
            return ChunkDecoder(kernels, plan, row_groups).decode(starts, stops)

        tables, assignment = self._decode_or_fall_back(decode, self._schema_reasons(partitions))
        if assignment.arrow_reader:
            arrow_reader = self._with_downloads(assignment.arrow_reader, downloads)
            pieces: list[TensorTable] = []
            for slice_ in slices:
                partition_rows = self.partition_rows[slice_.partition]
                pieces += arrow_reader.read(slice_, partition_rows, background)
            tables.append(concat(pieces))
            pieces.clear()
        if self._row_index_column and assignment.plan:
            tables.append(self._row_index_column.for_slices(slices))
        downloads.clear()  # so that the caller's suspended frame keeps no bytes alive
        return self._join_columns(tables, assignment)

    # One slice in pieces

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        kernels = decoder_kernels(self._work_bytes_of(slice_))
        if kernels is None:
            return self._noting_fallback(super().read(slice_, piece_rows, background))
        partition = slice_.partition
        downloads = {}
        if piece_rows >= self._parquet.partition_rows[partition]:  # or else it is streamed
            downloads = start_downloads(self.source, self._source_columns, [partition], background)
        return self._read_pieces(kernels, slice_, piece_rows, downloads, background)

    def _work_bytes_of(self, slice_: Slice) -> float:
        """Estimate the cost of reading a slice, which includes the rows before it."""
        share = slice_.stop / self.partition_rows[slice_.partition]
        chunk_overhead = _BYTES_PER_CHUNK * len(self._selected)
        return share * self.partition_bytes[slice_.partition] + chunk_overhead

    def _noting_fallback(self, pieces: Iterator[TensorTable]) -> Iterator[TensorTable]:
        """Yield pieces that Arrow reads entirely, once the loader's statistics have the reason."""
        is_turned_off = (
            setting("GPULOADER_DECODER") == "arrow" or setting("GPULOADER_KERNELS") == "never"
        )
        reason = _REASON_TURNED_OFF if is_turned_off else _REASON_SMALL_JOB
        note_fallbacks({column.batch_name: reason for column in self._selected})
        yield from pieces

    def _read_pieces(
        self,
        kernels: ModuleType,
        slice_: Slice,
        piece_rows: int,
        downloads: dict[int, RangeReader],
        background: Background,
    ) -> Iterator[TensorTable]:
        """Yield a slice's pieces, each joined from a piece of either decoder."""
        partition, next_row, stop = slice_
        reasons = self._schema_reasons([partition])
        while next_row < stop:  # it goes round again only after a fallback
            rest = Slice(partition, next_row, stop)
            assignment = self._assignment_for(reasons)
            streams = []
            if assignment.plan:
                decoder = SequentialPieceDecoder(
                    kernels,
                    assignment.plan,
                    self.source,
                    self._row_index_column,
                    piece_rows,
                    downloads,
                    background,
                )
                streams.append(decoder.decode(rest))
            if assignment.arrow_reader:
                arrow_reader = self._with_downloads(assignment.arrow_reader, downloads)
                streams.append(arrow_reader.read(rest, piece_rows, background))
            try:
                for _, piece_stop in piece_bounds(rest, piece_rows):
                    with error_context(self.describe(partition)):
                        tables = list(map(next, streams))
                    next_row = piece_stop
                    if next_row == stop:  # so that this suspended frame keeps no bytes alive
                        streams.clear()
                        downloads.clear()
                    yield self._join_columns(tables, assignment, partition)
            except FallBackToArrow as fallback:
                reasons |= assignment.reasons_in(fallback)

    # The two decoders

    def _schema_reasons(self, partitions: Sequence[int]) -> dict[int, str]:
        """Return the reasons for the columns that these partitions' schemas already rule out."""
        plan = self._assignment_for({}).plan
        assert plan
        row_groups = self._parquet.row_groups
        layouts = set()
        for partition in partitions:
            file, _ = row_groups[partition]
            layouts.add(file.layout)
        reasons: dict[int, str] = {}
        for layout in layouts:
            reasons |= plan.leaves_in(layout).reasons
        return reasons

    def _assignment_for(self, reasons: Mapping[int, str]) -> DecoderAssignment:
        key = frozenset(reasons.items())
        if key not in self._assignments:
            # With `setdefault`, threads that race all use the same plan.
            self._assignments.setdefault(key, assign_decoders(self, reasons))
        return self._assignments[key]

    def _decode_or_fall_back(
        self, decode: Callable[[DecodePlan], TensorTable], reasons: dict[int, str]
    ) -> tuple[list[TensorTable], DecoderAssignment]:
        """Call `decode` until it succeeds, each time without the columns that it gave up.

        It returns a list with the table, or an empty one if no column was left, and the assignment
        that held in the end.
        """
        while True:
            assignment = self._assignment_for(reasons)
            if assignment.plan is None:
                return [], assignment
            try:
                return [decode(assignment.plan)], assignment
            except FallBackToArrow as fallback:
                reasons = reasons | assignment.reasons_in(fallback)

    def _with_downloads(
        self, arrow_reader: SourceReader, downloads: Mapping[int, RangeReader]
    ) -> SourceReader:
        """Return a reader that takes its bytes from `downloads`, and does not fetch them again."""
        if not downloads:
            return arrow_reader
        parquet = self._parquet.with_range_readers(downloads)
        return arrow_reader.with_source(replace_parquet(self.source, parquet))

    def _join_columns(
        self, tables: list[TensorTable], assignment: DecoderAssignment, partition: int | None = None
    ) -> TensorTable:
        """Put the decoders' tables side by side. Given their `partition`, check the rows' sizes.

        It empties `tables`, so that a caller's suspended frame keeps no piece alive.
        """
        note_fallbacks(assignment.reasons_by_name)
        table = tables[0] if len(tables) == 1 else merge_columns(self._array_layout, tables)
        tables.clear()
        if partition is not None:
            with error_context(self.describe(partition)):
                require_loadable_rows(table)
        return table


def decoder_kernels(work_bytes: float = 0) -> ModuleType | None:
    """Return the kernels for our decoder, or None if it is turned off or the job is too small."""
    return None if setting("GPULOADER_DECODER") == "arrow" else compiled_kernels(work_bytes)
