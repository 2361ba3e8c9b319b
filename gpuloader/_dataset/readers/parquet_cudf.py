"""Parquet through cuDF, with the host's decoders for the columns and row groups that it leaves."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuloader._base.allowance import TooHeavyError
from gpuloader._base.errors import error_context, one_line
from gpuloader._base.workers import Background, no_background
from gpuloader._dataset.readers.parquet import ParquetReader
from gpuloader._dataset.readers.source import SourceReader
from gpuloader._plan import Slice
from gpuloader._sources import BaseSource
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.parquet.cudf import calls
from gpuloader._sources.parquet.footers import FileSchema
from gpuloader._table import Field, TensorTable, unnested
from gpuloader._table.devices import is_on_gpu, ordinal_of
from gpuloader._table.rows import concat, to_plain

# cuDF copies a file's whole footer each time that a call names the file.
_MOST_FOOTER_BYTES = 64 << 20


class _Kind(NamedTuple):
    """Row groups can share a call if this is the same. `names` are the columns for cuDF."""

    layout: FileSchema
    names: tuple[str, ...]


class _ColumnsByDecoder(NamedTuple):
    """`gpu` only casts and fills what cuDF has read. `host` reads the other columns, if any."""

    gpu: SourceReader
    host: ParquetReader | None


class CudfParquetReader(ParquetReader):
    """For one pass. It must be read on the GPU's own threads, which have made it current."""

    def __init__(
        self,
        source: BaseSource,
        selected: list[SelectedColumn],
        row_index: str | None,
        piece_bytes: int,
    ) -> None:
        super().__init__(source, selected, row_index)
        self._piece_bytes = piece_bytes
        self._served = self.served_by_cudf()
        self._halves: dict[tuple[str, ...], _ColumnsByDecoder] = {}

    def best_piece_rows(self, partition: int, allowed: int) -> int:
        return allowed

    def bytes_among_many(self, slice_: Slice) -> float:
        file, index = self._parquet.row_groups[slice_.partition]
        if not self._may_take(slice_.partition):
            return math.inf
        stored_bytes = self._served[file.layout].bytes_of(file.chunks.values[index])
        return float(max(self.partition_bytes[slice_.partition], stored_bytes))

    def read_many(self, slices: Sequence[Slice], background: Background) -> Iterator[TensorTable]:
        return map(self._read_together, [slices])

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        if not self._may_take(slice_.partition):
            return super().read(slice_, piece_rows, background)
        if piece_rows < self.partition_rows[slice_.partition]:
            return self._read_large(slice_, piece_rows)
        return self.read_many([slice_], background)

    def _may_take(self, partition: int) -> bool:
        file, _ = self._parquet.row_groups[partition]
        return self._is_whole(partition) and not file.store.is_remote

    def _kind_of(self, partition: int) -> _Kind:
        file, index = self._parquet.row_groups[partition]
        with error_context(file.name):
            return _Kind(file.layout, self._served[file.layout].names_in(file, index))

    def _read_together(self, slices: Sequence[Slice]) -> TensorTable:
        return _joined([self._read_call(kind, run) for kind, run in self._calls(slices)])

    def _calls(self, slices: Sequence[Slice]) -> list[tuple[_Kind, list[Slice]]]:
        found: list[tuple[_Kind, list[Slice]]] = []
        last_file, footer_bytes = None, 0
        for slice_ in slices:
            file, _ = self._parquet.row_groups[slice_.partition]
            kind = self._kind_of(slice_.partition)
            is_another_file, last_file = file is not last_file, file
            footer_bytes += file.parsed_footer_bytes * is_another_file
            is_full = is_another_file and footer_bytes > _MOST_FOOTER_BYTES
            if not found or found[-1][0] != kind or is_full:
                found.append((kind, []))
                footer_bytes = file.parsed_footer_bytes
            found[-1][1].append(slice_)
        return found

    def _read_call(self, kind: _Kind, slices: list[Slice]) -> TensorTable:
        failure = None
        if kind.names:
            try:
                return self._with_cudf(kind, slices)
            except (MemoryError, TooHeavyError):
                raise
            except Exception as error:
                failure = _described(error)
        # The host also words a bad file's error, so that it is the same on any device.
        table = _on_host(self, slices)
        _warn_of(failure)
        return table

    def _with_cudf(self, kind: _Kind, slices: list[Slice]) -> TensorTable:
        gpu, host = self._halves_for(kind.names)
        row_groups = [self._parquet.row_groups[slice_.partition] for slice_ in slices]
        table = calls.read_whole(row_groups, self._fields_of(kind))
        stretches = _stretches(slices, self.partition_rows)
        parts = [concat([gpu._convert(table.slice(at.start, len(at)), 0) for at in stretches])]
        if host:
            parts.append(_on_host(host, slices))
        return self._all_columns(parts, slices)

    def _read_large(self, slice_: Slice, piece_rows: int) -> Iterator[TensorTable]:
        kind, failure = self._kind_of(slice_.partition), None
        if kind.names:
            try:
                for piece in self._pieces_with_cudf(kind, slice_, piece_rows):
                    slice_ = slice_._replace(start=slice_.start + piece.num_rows)
                    yield piece
                return
            except (MemoryError, TooHeavyError):
                raise
            except Exception as error:
                failure = _described(error)
        for piece in super().read(slice_, piece_rows, no_background):
            _warn_of(failure)
            yield piece

    def _pieces_with_cudf(
        self, kind: _Kind, slice_: Slice, piece_rows: int
    ) -> Iterator[TensorTable]:
        (gpu, host), (partition, start, _) = self._halves_for(kind.names), slice_
        file, index = self._parquet.row_groups[partition]
        fields = self._fields_of(kind)
        tables = calls.read_in_pieces(file, index, fields, piece_rows, self._piece_bytes)
        streams = [gpu._converted(tables, slice_, piece_rows)]
        if host:
            streams.append(host.read(slice_, piece_rows, no_background))
        for parts in zip(*streams, strict=True):
            stop = start + parts[0].num_rows
            yield self._all_columns(parts, [Slice(partition, start, stop)])
            start = stop

    def _all_columns(self, parts: Sequence[TensorTable], slices: list[Slice]) -> TensorTable:
        """The parts side by side, and any row numbers."""
        columns = {name: column for part in parts for name, column in to_plain(part).items()}
        if self._row_index is not None:
            firsts = self._first_stored_rows
            rows = [firsts[at] + np.arange(start, stop) for at, start, stop in slices]
            columns.update(self._numbers(np.concatenate(rows)))
        in_order = {name: columns[name] for name in self.schema}
        return TensorTable._unchecked(in_order, parts[0].num_rows)

    def _fields_of(self, kind: _Kind) -> dict[str, Field]:
        return {name: self._served[kind.layout].fields[name] for name in kind.names}

    def _halves_for(self, names: tuple[str, ...]) -> _ColumnsByDecoder:
        if names not in self._halves:
            paths = {(name,) for name in names}
            served = [column for column in self._selected if column.path in paths]
            others = [column for column in self._selected if column.path not in paths]
            host = ParquetReader(self.source, others, None) if others else None
            self._halves[names] = _ColumnsByDecoder(SourceReader(self.source, served, None), host)
        return self._halves[names]


def _on_host(reader: ParquetReader, slices: list[Slice]) -> TensorTable:
    """As one piece. It goes by the base class, whatever `reader` would do itself."""
    if all(ParquetReader.bytes_among_many(reader, each) < math.inf for each in slices):
        return next(ParquetReader.read_many(reader, slices, no_background))
    rows = reader.partition_rows
    streams = (
        ParquetReader.read(reader, each, rows[each.partition], no_background) for each in slices
    )
    return concat(list(map(next, streams)))


def _stretches(slices: list[Slice], partition_rows: list[int]) -> list[range]:
    """Where the slices lie among their row groups, laid end to end. Neighbours are merged."""
    found: list[range] = []
    first = 0
    for partition, start, stop in slices:
        goes_on = found and found[-1].stop == first + start
        found.append(range(found.pop().start if goes_on else first + start, first + stop))
        first += partition_rows[partition]
    return found


def _joined(tables: list[TensorTable]) -> TensorTable:
    """End to end, though a column may be on the host in some and on the GPU in others."""
    if len(tables) > 1 and len(set(map(_places_of, tables))) > 1:
        tables = [to_plain(table)._on(ordinal_of("cuda")) for table in tables]
    return concat(tables)


def _places_of(table: TensorTable) -> tuple[bool, ...]:
    return tuple(is_on_gpu(unnested(column)[0]) for column in table.values())


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {one_line(error)}"


def _warn_of(failure: str | None) -> None:
    if failure:
        message = f"cuDF could not read a row group, so the host does ({failure})"
        warnings.warn(message, stacklevel=1)
