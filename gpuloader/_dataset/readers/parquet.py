"""Parquet through our own decoder, with Arrow for the columns and jobs that it leaves."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gpuloader._base.errors import error_context
from gpuloader._base.settings import setting
from gpuloader._base.stats import note_fallbacks
from gpuloader._base.workers import Background
from gpuloader._dataset.readers.base import Reader, picked, piece_bounds
from gpuloader._dataset.readers.source import ARROW_STRING_BYTES, PYTHON_OBJECT_BYTES, SourceReader
from gpuloader._dataset.steps import TransformStep
from gpuloader._kernels import compiled_kernels
from gpuloader._plan import Slice
from gpuloader._sources import BaseSource, FilteredSource
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.parquet.cudf.columns import ServedColumns
from gpuloader._sources.parquet.decoder.chunks import ChunkDecoder, RowGroupBytes
from gpuloader._sources.parquet.decoder.plan import NOT_STORED, DecodePlan, FallBackToArrow
from gpuloader._sources.parquet.footers import FileSchema
from gpuloader._sources.parquet.ranges import RangeReader
from gpuloader._sources.parquet.source import ParquetSource
from gpuloader._table import Array, TensorTable
from gpuloader._table.arena import ArrayLayout, layout_of_schema, side_by_side
from gpuloader._table.rows import concat
from gpuloader._table.weights import require_loadable_rows

SMALL_JOB = "the job is too small to be worth the kernels"
_TURNED_OFF = "GPULOADER_DECODER or GPULOADER_KERNELS says so"
# Without our decoder, a column chunk takes about as long as this many bytes, however small it is.
_BYTES_PER_CHUNK = 8 << 10
# Pieces of a large row group should stay in the processor's cache, yet span a few pages.
_CACHED_PIECE_BYTES, _PIECE_BYTES_PER_COLUMN = 16 << 20, 1 << 18


def parquet_in(source: BaseSource) -> ParquetSource | None:
    inner = source.unfiltered if isinstance(source, FilteredSource) else source
    return inner if isinstance(inner, ParquetSource) else None


class _Division(NamedTuple):
    """The columns as they are shared between the decoders. `indices` are those of the plan's."""

    plan: DecodePlan | None
    indices: list[int]
    arrow: SourceReader | None
    reasons: dict[str, str]


class ParquetReader(SourceReader):
    """Both decoders give the same tables. If ours gives a column up, both start again there."""

    def __init__(
        self, source: BaseSource, selected: list[SelectedColumn], row_index: str | None
    ) -> None:
        super().__init__(source, selected, row_index)
        self._decoded_bytes = self.partition_bytes  # less any Python strings that steps spare
        self._has_entries = any(column.field.is_text for column in selected)
        self._divisions: dict[frozenset[tuple[int, str]], _Division] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Plans hold addresses, and a copy may get other steps."""
        state = super().__getstate__()
        state.pop("_layout", None)
        return state | {"_divisions": {}}

    def work_bytes(self) -> int:
        return super().work_bytes() + _BYTES_PER_CHUNK * len(self._selected) * len(
            self.partition_rows
        )

    def fuse(self, step: TransformStep) -> Reader | None:
        mapped = {name for earlier in self._steps for name in earlier.transform.columns}
        columns = {column.batch_name: column for column in self._selected}
        if not step.id_map or not set(step.transform.columns) <= columns.keys() - mapped:
            return None
        reader = copy.copy(self)
        reader.schema, reader._steps, reader._has_entries = step.schema, (*self._steps, step), True
        texts = [
            columns[name]
            for name in mapped.union(step.transform.columns)
            if columns[name].field.is_text
        ]
        strings = sum(np.asarray(self.source.sizes(text.path, text.field).values) for text in texts)
        reader._decoded_bytes = np.maximum(self.partition_bytes - PYTHON_OBJECT_BYTES * strings, 1)
        shares = reader._decoded_bytes / np.maximum(self.partition_bytes, 1)
        reader.decoded_share = float(shares[self.partition_bytes > 0].max(initial=0)) or 1
        reader._set_held_bytes(self._held_bytes - self._held_as_text(step.transform.columns))
        return reader

    def _held_as_text(self, names: Collection[str]) -> Array:
        """For each partition, what a window no longer holds once these columns are ids."""
        spared = np.zeros(len(self.partition_rows), np.int64)
        for column in self._selected:
            if column.field.is_text and column.batch_name in names:
                values, text_bytes = self.source.sizes(column.path, column.field)
                spared += ARROW_STRING_BYTES * np.array(values, np.int64)
                spared += np.array(text_bytes, np.int64)
        return spared * (self.partition_bytes > 0)

    def best_piece_rows(self, partition: int, allowed: int) -> int:
        decoded_bytes = max(int(self._decoded_bytes[partition]), 1)
        rows = max(allowed * int(self.partition_bytes[partition]) // decoded_bytes, allowed)
        # Each piece goes over all the entries of a coded column, so those want large ones.
        if rows >= self.partition_rows[partition] or self._has_entries or not decoder_kernels():
            return rows
        piece_bytes = max(_CACHED_PIECE_BYTES, _PIECE_BYTES_PER_COLUMN * len(self._selected))
        return min(rows, max(piece_bytes * self.partition_rows[partition] // decoded_bytes, 1))

    def bytes_among_many(self, slice_: Slice) -> float:
        if not self._is_whole(slice_.partition) or not decoder_kernels():
            return math.inf
        return float(self._decoded_bytes[slice_.partition])

    def read_many(self, slices: Sequence[Slice], background: Background) -> Iterator[TensorTable]:
        remotes = self._fetch([slice_.partition for slice_ in slices], background)
        return self._read_many(slices, remotes, background)

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        kernels = decoder_kernels(self._work_in(slice_))
        if kernels is None:
            return self._read_with_arrow(super().read(slice_, piece_rows, background))
        if piece_rows < self._parquet.partition_rows[slice_.partition]:
            return self._read_pieces(kernels, slice_, piece_rows, {}, background)
        return self._read_pieces(
            kernels, slice_, piece_rows, self._fetch([slice_.partition], background), background
        )

    def served_by_cudf(self) -> dict[FileSchema, ServedColumns]:
        layouts = (stack.layout for stack in self._parquet.stacks)
        return {layout: ServedColumns(layout, self._selected) for layout in layouts}

    @property
    def _parquet(self) -> ParquetSource:
        parquet = parquet_in(self.source)
        assert parquet
        return parquet

    @cached_property
    def _layout(self) -> ArrayLayout:
        return layout_of_schema(self.schema)

    def _row_group(self, partition: int, remote: RangeReader | None) -> RowGroupBytes:
        file, index = self._parquet.row_groups[partition]
        return RowGroupBytes(file, index, remote)

    def _is_whole(self, partition: int) -> bool:
        return not isinstance(self.source, FilteredSource) or self.source.is_whole(partition)

    def _work_in(self, slice_: Slice) -> float:
        share = slice_.stop / self.partition_rows[slice_.partition]
        return share * self.partition_bytes[slice_.partition] + _BYTES_PER_CHUNK * len(
            self._selected
        )

    def _read_with_arrow(self, tables: Iterator[TensorTable]) -> Iterator[TensorTable]:
        is_chosen = (
            setting("GPULOADER_DECODER") == "arrow" or setting("GPULOADER_KERNELS") == "never"
        )
        names = (column.batch_name for column in self._selected)
        note_fallbacks(dict.fromkeys(names, _TURNED_OFF if is_chosen else SMALL_JOB))
        yield from tables

    def _fetch(self, partitions: list[int], background: Background) -> dict[int, RangeReader]:
        """Start to download the remote row groups, whole, for both decoders."""
        remotes: dict[int, RangeReader] = {}
        parquet = self._parquet
        for sharers in _fetched_together(parquet, partitions) if parquet.is_remote else ():
            if slots := self._slots_to_fetch(sharers[0]):
                file = parquet.row_groups[sharers[0]][0]
                indices = [parquet.row_groups[partition][1] for partition in sharers]
                remote = RangeReader(file, indices, slots, background, streams=False, keeps=True)
                remotes |= dict.fromkeys(sharers, remote)
        return remotes

    def _slots_to_fetch(self, partition: int) -> list[int]:
        names = self._columns
        if isinstance(self.source, FilteredSource) and not self._is_whole(partition):
            names = [*names, *self.source.inputs]
        by_name = self._parquet.slots_to_read(partition, names)
        return [slot for slots in by_name.values() for slot in slots]

    def _read_many(
        self, slices: Sequence[Slice], remotes: dict[int, RangeReader], background: Background
    ) -> Iterator[TensorTable]:
        kernels, (partitions, starts, stops) = compiled_kernels(), zip(*slices, strict=True)
        assert kernels
        row_groups = [
            self._row_group(partition, remotes.get(partition)) for partition in partitions
        ]
        reasons, tables = self._known_reasons(partitions), list[TensorTable]()
        while (division := self._divide(reasons)).plan and not tables:
            try:
                tables.append(
                    ChunkDecoder(kernels, division.plan, row_groups).decode(starts, stops)
                )
            except FallBackToArrow as fallback:
                reasons |= {division.indices[index]: why for index, why in fallback.reasons.items()}
        if division.arrow:
            arrow = self._sharing(division.arrow, remotes)
            pieces = (
                arrow.read(slice_, self.partition_rows[slice_.partition], background)
                for slice_ in slices
            )
            tables.append(concat([piece for listed in pieces for piece in listed]))
        if self._row_index is not None and division.plan:
            firsts = self._first_stored_rows[list(partitions)]
            tables.append(
                self._numbers(np.concatenate(list(map(np.arange, firsts + starts, firsts + stops))))
            )
        del row_groups
        remotes.clear()
        yield self._finish(tables, division)

    def _read_pieces(
        self,
        kernels: ModuleType,
        slice_: Slice,
        piece_rows: int,
        remotes: dict[int, RangeReader],
        background: Background,
    ) -> Iterator[TensorTable]:
        partition, start, stop = slice_
        reasons = self._known_reasons([partition])
        while start < stop:
            division, rest, streams = self._divide(reasons), Slice(partition, start, stop), []
            if division.plan:
                streams.append(
                    self._decode(kernels, division.plan, rest, piece_rows, remotes, background)
                )
            if division.arrow:
                streams.append(
                    self._sharing(division.arrow, remotes).read(rest, piece_rows, background)
                )
            try:
                for _, end in piece_bounds(rest, piece_rows):
                    with error_context(self.describe(partition)):
                        tables = list(map(next, streams))
                    start = end
                    if end == stop:  # so that this suspended frame keeps no bytes alive
                        streams.clear()
                        remotes.clear()
                    yield self._finish(tables, division, partition)
            except FallBackToArrow as fallback:
                reasons |= {division.indices[index]: why for index, why in fallback.reasons.items()}

    def _decode(
        self,
        kernels: ModuleType,
        plan: DecodePlan,
        slice_: Slice,
        piece_rows: int,
        remotes: Mapping[int, RangeReader],
        background: Background,
    ) -> Iterator[TensorTable]:
        """The plan's columns and any row numbers, cut as `read` must."""
        partition, source = slice_.partition, self.source
        if self._is_whole(partition):
            yield from self._decode_unfiltered(
                kernels, plan, slice_, piece_rows, remotes, background
            )
            return
        assert isinstance(source, FilteredSource)
        kept = source.over(self._parquet.sharing(remotes)).positions_kept(
            partition, piece_rows, background
        )
        whole = Slice(partition, 0, self._parquet.partition_rows[partition])
        pieces = self._decode_unfiltered(kernels, plan, whole, piece_rows, remotes, background)
        yield from picked(pieces, 0, _recut(kept, slice_, piece_rows))

    def _decode_unfiltered(
        self,
        kernels: ModuleType,
        plan: DecodePlan,
        slice_: Slice,
        piece_rows: int,
        remotes: Mapping[int, RangeReader],
        background: Background,
    ) -> Iterator[TensorTable]:
        file, index = self._parquet.row_groups[slice_.partition]
        remote, is_streamed = remotes.get(slice_.partition), piece_rows < file.rows[index]
        if file.store.is_remote and remote is None:
            slots = plan.leaves_in(file.layout).slots.tolist()
            remote = RangeReader(file, index, slots, background, streams=True, keeps=True)
        decoder = ChunkDecoder(kernels, plan, [RowGroupBytes(file, index, remote)])
        # A piece at a time, since it reads the bytes that it passes over.
        for row in range(piece_rows, slice_.start, piece_rows):
            decoder.skip_to(row)
            decoder.release_bytes()
        first_row = int(self._first_stored_rows[slice_.partition])
        for start, stop in piece_bounds(slice_, piece_rows):
            tables: list[TensorTable] = [
                decoder.decode([start], [stop], goes_on=stop < slice_.stop)
            ]
            if is_streamed:
                decoder.release_bytes()
            if slice_.stop - stop > 2 * piece_rows:
                decoder.require_small_pages(piece_rows)
            if self._row_index is not None:
                tables.append(self._numbers(np.arange(first_row + start, first_row + stop)))
                tables = [side_by_side(plan.layout.with_integers(self._row_index), tables)]
            yield tables.pop()

    @cached_property
    def _first_stored_rows(self) -> Array:
        """Of each partition, before any filter."""
        return np.cumsum([0, *self._parquet.partition_rows])

    def _numbers(self, rows: Array) -> TensorTable:
        """The column of row numbers for these stored rows."""
        assert self._row_index is not None
        if deletions := self._parquet.deletions:
            rows = deletions.renumbered(rows)
        return TensorTable._unchecked(
            {self._row_index: rows.astype(np.int64, copy=False)}, len(rows)
        )

    def _finish(
        self, tables: list[TensorTable], division: _Division, partition: int | None = None
    ) -> TensorTable:
        """One table of these, which it takes out of the list."""
        note_fallbacks(division.reasons)
        table = tables[0] if len(tables) == 1 else side_by_side(self._layout, tables)
        tables.clear()
        if partition is not None:
            with error_context(self.describe(partition)):
                require_loadable_rows(table)
        return table

    def _known_reasons(self, partitions: Sequence[int]) -> dict[int, str]:
        """For the columns that these partitions' schemas rule out."""
        plan, reasons = self._divide({}).plan, dict[int, str]()
        assert plan
        for layout in {self._parquet.row_groups[partition][0].layout for partition in partitions}:
            reasons |= plan.leaves_in(layout).reasons
        return reasons

    def _divide(self, reasons: Mapping[int, str]) -> _Division:
        key = frozenset(reasons.items())
        if key not in self._divisions:
            indices = [index for index in range(len(self._selected)) if index not in reasons]
            id_maps = {
                name: step.id_map
                for step in self._steps
                if step.id_map
                for name in step.transform.columns
            }
            plan = (
                DecodePlan([self._selected[index] for index in indices], id_maps)
                if indices
                else None
            )
            left = [self._selected[index] for index in sorted(reasons)]
            arrow = self._with_only(left, None if plan else self._row_index) if left else None
            shown = {
                self._selected[index].batch_name: why
                for index, why in reasons.items()
                if why != NOT_STORED
            }
            self._divisions.setdefault(key, _Division(plan, indices, arrow, shown))
        return self._divisions[key]

    def _with_only(self, selected: list[SelectedColumn], row_index: str | None) -> SourceReader:
        reader = SourceReader(self.source, selected, row_index)
        reader._steps = self._steps
        return reader

    def _sharing(self, arrow: SourceReader, remotes: Mapping[int, RangeReader]) -> SourceReader:
        if not remotes:
            return arrow
        parquet = self._parquet.sharing(remotes)
        return arrow.over(
            self.source.over(parquet) if isinstance(self.source, FilteredSource) else parquet
        )


def decoder_kernels(work_bytes: float = 0) -> ModuleType | None:
    return None if setting("GPULOADER_DECODER") == "arrow" else compiled_kernels(work_bytes)


def _fetched_together(parquet: ParquetSource, partitions: list[int]) -> list[list[int]]:
    """The remote partitions, each alone, or by file where the store limits its requests."""
    groups: dict[Any, list[int]] = {}
    for partition in dict.fromkeys(partitions):
        file, _ = parquet.row_groups[partition]
        if file.store.is_remote:
            key = file if file.store.is_rate_limited else partition
            groups.setdefault(key, []).append(partition)
    return list(groups.values())


def _recut(kept: Iterator[Array], slice_: Slice, piece_rows: int) -> Iterator[Array]:
    """From the positions kept in each unfiltered piece, the rows of each filtered piece."""
    held, first, passed = np.zeros(0, np.int64), 0, 0
    for start, stop in piece_bounds(slice_, piece_rows):
        while first + len(held) < stop:
            unwanted = min(start - first, len(held))
            held = np.concatenate([held[unwanted:], next(kept).astype(np.int64) + passed])
            first, passed = first + unwanted, passed + piece_rows
        yield held[start - first : stop - first]
