"""Parquet through cuDF, with the host's decoders for the columns and row groups that it leaves."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuloader._base.allowance import AllowanceExceededError
from gpuloader._base.errors import error_context, one_line
from gpuloader._base.workers import Background, no_background
from gpuloader._dataset.readers.parquet import ParquetReader
from gpuloader._dataset.readers.parquet_access import keeps_all_rows
from gpuloader._dataset.readers.source import SourceReader
from gpuloader._plan import Slice
from gpuloader._sources import BaseSource
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.parquet.cudf import calls
from gpuloader._sources.parquet.footers import FileSchema
from gpuloader._table import Field, TensorTable, unnest
from gpuloader._table.devices import is_on_gpu, ordinal_of
from gpuloader._table.rows import concat, to_plain

# The limit for one call, since cuDF copies a file's whole footer each time that a call names it.
_MAX_FOOTER_BYTES = 64 << 20


class _CudfCallKey(NamedTuple):
    """What row groups must have in common to share a call: a schema, and the columns for cuDF."""

    layout: FileSchema
    names: tuple[str, ...]


class _CudfCall(NamedTuple):
    """The slices that one call to cuDF reads."""

    key: _CudfCallKey
    slices: list[Slice]


class _ReadersByDevice(NamedTuple):
    """A reader's columns, divided between the GPU and the host.

    Attributes:
        gpu: It only casts and fills the columns that cuDF has read.
        host: It reads the other columns, and is None if there are none.
    """

    gpu: SourceReader
    host: ParquetReader | None


class CudfParquetReader(ParquetReader):
    """A reader for one pass, which decodes on a GPU. If cuDF fails, the host reads and warns.

    It must be read on the GPU's own threads, which have made that GPU current.
    """

    def __init__(
        self,
        source: BaseSource,
        selected: list[SelectedColumn],
        row_index: str | None,
        piece_bytes: int,
    ) -> None:
        super().__init__(source, selected, row_index)
        self._piece_bytes = piece_bytes
        self._columns_by_layout = self.cudf_columns_by_layout()
        self._readers_by_names: dict[tuple[str, ...], _ReadersByDevice] = {}

    def best_piece_rows(self, partition: int, allowed: int) -> int:
        return allowed

    def read_many_bytes(self, slice_: Slice) -> float:
        if not self._suits_cudf(slice_.partition):
            return math.inf
        file, index = self._parquet.row_groups[slice_.partition]
        bytes_before_casts = self._columns_by_layout[file.layout].bytes_of(
            file.chunks.values[index]
        )
        return float(max(self.partition_bytes[slice_.partition], bytes_before_casts))

    def read_many(self, slices: Sequence[Slice], background: Background) -> Iterator[TensorTable]:
        return map(self._read_as_one_piece, [slices])  # `map` puts the work off until it is needed

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        if not self._suits_cudf(slice_.partition):
            return super().read(slice_, piece_rows, background)
        if piece_rows < self.partition_rows[slice_.partition]:
            return self._read_large_slice(slice_, piece_rows)
        return self.read_many([slice_], background)

    def _suits_cudf(self, partition: int) -> bool:
        file, _ = self._parquet.row_groups[partition]
        return keeps_all_rows(self.source, partition) and not file.store.is_remote

    def _call_key(self, partition: int) -> _CudfCallKey:
        file, index = self._parquet.row_groups[partition]
        with error_context(file.name):
            names = self._columns_by_layout[file.layout].names_in(file, index)
        return _CudfCallKey(file.layout, names)

    # Row groups that are decoded whole

    def _read_as_one_piece(self, slices: Sequence[Slice]) -> TensorTable:
        tables = [self._read_call(call) for call in self._group_into_calls(slices)]
        return _concat_across_devices(tables)

    def _group_into_calls(self, slices: Sequence[Slice]) -> list[_CudfCall]:
        """Group neighbouring slices that have the same key, up to a limit on their footers."""
        planned: list[_CudfCall] = []
        previous_file = None
        footer_bytes = 0
        for slice_ in slices:
            file, _ = self._parquet.row_groups[slice_.partition]
            key = self._call_key(slice_.partition)
            is_full = False
            if file is not previous_file:
                previous_file = file
                footer_bytes += file.parsed_footer_bytes
                is_full = footer_bytes > _MAX_FOOTER_BYTES
            if not planned or planned[-1].key != key or is_full:
                planned.append(_CudfCall(key, []))
                footer_bytes = file.parsed_footer_bytes
            planned[-1].slices.append(slice_)
        return planned

    def _read_call(self, call: _CudfCall) -> TensorTable:
        """Read with cuDF, or on the host if cuDF fails or can read none of the columns."""
        failure = None
        if call.key.names:
            try:
                return self._read_call_with_cudf(call)
            except (MemoryError, AllowanceExceededError):
                raise
            except Exception as error:
                failure = _describe_error(error)
        # The host also words a bad file's error, so that it is the same on any device.
        table = _read_on_host(self, call.slices)
        _warn_if_failed(failure)
        return table

    def _read_call_with_cudf(self, call: _CudfCall) -> TensorTable:
        readers = self._readers_for(call.key.names)
        row_groups = [self._parquet.row_groups[slice_.partition] for slice_ in call.slices]
        decoded = calls.read_whole(row_groups, self._stored_fields(call.key))
        converted = (
            readers.gpu._convert_table(decoded.slice(rows.start, len(rows)), 0)
            for rows in _ranges_in_row_groups(call.slices, self.partition_rows)
        )
        tables = [concat(list(converted))]
        if readers.host:
            tables.append(_read_on_host(readers.host, call.slices))
        return self._join_devices(tables, call.slices)

    # Row groups that are decoded in pieces

    def _read_large_slice(self, slice_: Slice, piece_rows: int) -> Iterator[TensorTable]:
        """Yield pieces from cuDF. If it fails, the host goes on from the piece that failed."""
        key = self._call_key(slice_.partition)
        rest = slice_
        failure = None
        if key.names:
            try:
                for piece in self._read_pieces_with_cudf(key, slice_, piece_rows):
                    rest = rest._replace(start=rest.start + piece.num_rows)
                    yield piece
                return
            except (MemoryError, AllowanceExceededError):
                raise
            except Exception as error:
                failure = _describe_error(error)
        for piece in super().read(rest, piece_rows, no_background):
            _warn_if_failed(failure)
            yield piece

    def _read_pieces_with_cudf(
        self, key: _CudfCallKey, slice_: Slice, piece_rows: int
    ) -> Iterator[TensorTable]:
        readers = self._readers_for(key.names)
        file, index = self._parquet.row_groups[slice_.partition]
        fields = self._stored_fields(key)
        decoded = calls.read_in_pieces(file, index, fields, piece_rows, self._piece_bytes)
        streams = [readers.gpu._converted(decoded, slice_, piece_rows)]
        if readers.host:
            streams.append(readers.host.read(slice_, piece_rows, no_background))
        start = slice_.start
        for tables in zip(*streams, strict=True):
            stop = start + tables[0].num_rows
            yield self._join_devices(tables, [Slice(slice_.partition, start, stop)])
            start = stop

    # The two devices

    def _join_devices(self, tables: Sequence[TensorTable], slices: list[Slice]) -> TensorTable:
        """Put the GPU's columns, the host's and any row numbers side by side."""
        columns = {name: column for table in tables for name, column in to_plain(table).items()}
        if self._row_index_column is not None:
            columns.update(self._row_index_column.for_slices(slices))
        in_order = {name: columns[name] for name in self.schema}
        return TensorTable._unchecked(in_order, tables[0].num_rows)

    def _stored_fields(self, key: _CudfCallKey) -> dict[str, Field]:
        """Return the columns for cuDF as the files store them."""
        fields = self._columns_by_layout[key.layout].fields
        return {name: fields[name] for name in key.names}

    def _readers_for(self, cudf_names: tuple[str, ...]) -> _ReadersByDevice:
        if cudf_names not in self._readers_by_names:
            paths = {(name,) for name in cudf_names}
            on_gpu = [column for column in self._selected if column.path in paths]
            on_host = [column for column in self._selected if column.path not in paths]
            self._readers_by_names[cudf_names] = _ReadersByDevice(
                gpu=SourceReader(self.source, on_gpu, None),
                host=ParquetReader(self.source, on_host, None) if on_host else None,
            )
        return self._readers_by_names[cudf_names]


def _read_on_host(reader: ParquetReader, slices: list[Slice]) -> TensorTable:
    """Read slices as one piece with `ParquetReader`'s methods, even if `reader` overrides them."""
    if all(ParquetReader.read_many_bytes(reader, slice_) < math.inf for slice_ in slices):
        return next(ParquetReader.read_many(reader, slices, no_background))
    pieces = []
    for slice_ in slices:
        partition_rows = reader.partition_rows[slice_.partition]
        pieces.append(next(ParquetReader.read(reader, slice_, partition_rows, no_background)))
    return concat(pieces)


def _ranges_in_row_groups(slices: list[Slice], partition_rows: list[int]) -> list[range]:
    """Return where the slices lie once their row groups are end to end. Neighbours are merged."""
    ranges: list[range] = []
    first_row = 0
    for partition, start, stop in slices:
        rows = range(first_row + start, first_row + stop)
        if ranges and ranges[-1].stop == rows.start:
            ranges[-1] = range(ranges[-1].start, rows.stop)
        else:
            ranges.append(rows)
        first_row += partition_rows[partition]
    return ranges


def _concat_across_devices(tables: list[TensorTable]) -> TensorTable:
    """Concatenate tables, though a column may be on the host in some and on the GPU in others."""
    if len(tables) > 1 and len(set(map(_columns_on_gpu, tables))) > 1:
        tables = [to_plain(table)._on(ordinal_of("cuda")) for table in tables]
    return concat(tables)


def _columns_on_gpu(table: TensorTable) -> tuple[bool, ...]:
    """Tell for each column whether it is on a GPU."""
    return tuple(is_on_gpu(values) for values, _ in map(unnest, table.values()))


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {one_line(error)}"


def _warn_if_failed(failure: str | None) -> None:
    if failure:
        message = f"cuDF could not read a row group, so the host does ({failure})"
        warnings.warn(message, stacklevel=1)
