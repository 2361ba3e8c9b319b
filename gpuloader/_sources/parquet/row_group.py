"""Decoding one row group of a Parquet file with Arrow."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, repeat

import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader._base.errors import DataError, UnreadableError, one_line
from gpuloader._base.workers import Background
from gpuloader._sources.parquet.footers import ParquetFile
from gpuloader._sources.parquet.ranges import RangeReader
from gpuloader._sources.pieces import in_pieces
from gpuloader._table.device_table import with_columns

# Without a read buffer, streaming would first load every compressed column whole.
_STREAM_BUFFER_BYTES = 1 << 16
_ALL_STREAM_BUFFERS_BYTES = 1 << 24
# Arrow opens a reader for each column before it uses any, so a wide row group takes several calls.
_COLUMNS_PER_CALL = 256


class ArrowRowGroupReader:
    """Reads one row group with Arrow, once, in pieces of `piece_rows`.

    Args:
        slots_by_column: The leaves to read, for each column that the file stores.
        shared_reader: The reader of a remote file's bytes, if our own decoder has one already.
    """

    def __init__(
        self,
        file: ParquetFile,
        index: int,
        slots_by_column: dict[str, list[int]],
        piece_rows: int,
        background: Background,
        shared_reader: RangeReader | None = None,
    ) -> None:
        self._file = file
        self._index = index
        self._slots_by_column = slots_by_column
        self._piece_rows = piece_rows
        self._background = background
        self._shared_reader = shared_reader
        self._is_streamed = piece_rows < file.rows[index]

    def read_pieces(
        self, columns: list[str], microsecond_columns: Collection[str]
    ) -> Iterator[pa.Table]:
        """Start any downloads, and return an iterator over the pieces.

        A column that the file lacks comes from its Hive folders, or else is null. INT96 timestamps
        are in nanoseconds, except in `microsecond_columns`.
        """
        stored = list(self._slots_by_column)
        tables = self._start_reading(stored, range_reader=self._shared_reader)
        int96_columns = [name for name in stored if name in self._file.layout.int96_columns]
        if int96_columns:
            in_microseconds = self._start_reading(int96_columns, int96_unit="us")
            # Unlike a generator's loop, `map` keeps no reference to the tables that it has passed.
            tables = map(_resolve_int96, tables, in_microseconds, repeat(microsecond_columns))
        absent = [name for name in columns if name not in self._slots_by_column]
        return self._finish_pieces(tables, absent)

    def _finish_pieces(self, tables: Iterator[pa.Table], absent: list[str]) -> Iterator[pa.Table]:
        """Add the `absent` columns to each table, and give Arrow's errors a place and a remedy."""
        total_rows = self._file.rows[self._index]
        hive_keys = self._file.keys
        try:
            for start in range(0, total_rows, self._piece_rows):
                rows = min(self._piece_rows, total_rows - start)
                constants = {name: pa.repeat(hive_keys.get(name), rows) for name in absent}
                # The table gets no name, so that this frame does not keep it alive. There is none
                # if the file stores no wanted column.
                yield with_columns(next(tables, pa.table({})), constants)
            deque(tables, maxlen=0)  # exhausting the iterator closes the file
        except MemoryError:
            raise
        except (pa.ArrowException, OSError) as error:
            self._file.require_unchanged()
            if isinstance(error, DataError) or getattr(error, "errno", None):
                raise
            name = self._find_undecodable_column()
            column = "" if name is None else f"column {name!r} of "
            remedy = "restore or rewrite the file, or leave it out"
            if "Expected all lists to be of size" in str(error):
                remedy = "if a fixed-size list is null there, upgrade pyarrow to version 27"
            raise UnreadableError(
                f"{self._file.name}: {column}row group {self._index} cannot be decoded "
                f"({one_line(error)}); {remedy}"
            ) from None

    def _find_undecodable_column(self) -> str | None:
        """Decode the columns one by one, since Arrow does not say which one it failed on."""
        for name in self._slots_by_column:
            try:
                deque(self._start_reading([name]), maxlen=0)
            except (pa.ArrowException, OSError):
                return name
        return None

    def _slots_of(self, columns: list[str]) -> list[int]:
        return [slot for name in columns for slot in self._slots_by_column[name]]

    def _start_reading(
        self, columns: list[str], int96_unit: str = "ns", range_reader: RangeReader | None = None
    ) -> Iterator[pa.Table]:
        """Start the downloads of stored columns at once, and return an iterator that decodes."""
        slots = self._slots_of(columns)
        if not slots:
            return iter(())
        if range_reader is None and self._file.store.is_remote:
            range_reader = RangeReader(
                self._file, self._index, slots, self._background, streams=self._is_streamed
            )
        leaves_by_call = []
        for start in range(0, len(columns), _COLUMNS_PER_CALL):
            call_slots = self._slots_of(columns[start : start + _COLUMNS_PER_CALL])
            leaves_by_call.append(self._file.layout.indices[call_slots].tolist())
        return self._decode_pieces(leaves_by_call, int96_unit, range_reader)

    def _decode_pieces(
        self, leaves_by_call: list[list[int]], int96_unit: str, range_reader: RangeReader | None
    ) -> Iterator[pa.Table]:
        """Decode leaf columns, which are given by their indices in the file."""

        def verify_and_rename(decoded: pa.Table | pa.RecordBatch) -> pa.Table:
            # The file is checked after the read, so that a change in the middle of it shows too.
            if range_reader:
                range_reader.verify()
            else:
                self._file.require_unchanged()
            table = pa.table(decoded) if self._is_streamed else decoded
            renames = self._file.layout.renames
            return renames.rename_table(table) if renames else table

        leaves = list(chain.from_iterable(leaves_by_call))
        buffer_size = min(_STREAM_BUFFER_BYTES, _ALL_STREAM_BUFFERS_BYTES // len(leaves))
        reader = pq.ParquetReader()  # reading changes a reader, so threads cannot share one
        if range_reader:
            source = pa.PythonFile(range_reader, "r")
        else:
            source = pa.OSFile(os.fsencode(self._file.path))
        with source:
            reader.open(
                source,
                metadata=self._file.footer(),
                pre_buffer=False,
                buffer_size=buffer_size if self._is_streamed else 0,
                coerce_int96_timestamp_unit=int96_unit,
                page_checksum_verification=True,
            )
            # A thread for each row group is faster than Arrow's own thread for each column.
            if self._is_streamed:
                record_batches = reader.iter_batches(
                    self._piece_rows, [self._index], leaves, use_threads=False
                )
                yield from in_pieces(map(verify_and_rename, record_batches), self._piece_rows)
                return
            read = partial(reader.read_row_group, self._index, use_threads=False)
            holder = [verify_and_rename(_concat_columns(list(map(read, leaves_by_call))))]
        # While this frame is suspended, it must hold neither the reader nor the table.
        del reader, read
        yield holder.pop()


def _concat_columns(tables: list[pa.Table]) -> pa.Table:
    if len(tables) == 1:
        return tables[0]
    names = [name for table in tables for name in table.column_names]
    columns = [column for table in tables for column in table.columns]
    return pa.table(columns, names)


def _resolve_int96(
    table: pa.Table, in_microseconds: pa.Table, microsecond_columns: Collection[str]
) -> pa.Table:
    """Take the `microsecond_columns` from a second reading, and check the other INT96 columns.

    In nanoseconds, Arrow lets a far date wrap around. The reading in microseconds shows that.
    """
    replacements = {}
    for name in in_microseconds.column_names:
        if name in microsecond_columns:
            replacements[name] = in_microseconds[name]
            continue
        try:
            in_microseconds[name].cast(table[name].type)
        except pa.ArrowInvalid:
            raise DataError(
                f"column {name!r} has times outside the years 1677 to 2262, which int64 "
                f"nanoseconds cannot hold; load it with dtypes={{{name!r}: 'datetime64[us]'}}"
            ) from None
    return with_columns(table, replacements)
