"""Decoding one row group of a Parquet file: with our own decoder where it can, or with Arrow."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import closing
from functools import partial
from itertools import islice, repeat
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader._base.errors import DataError, UnreadableError, one_line
from gpuloader._base.settings import setting
from gpuloader._base.stats import timing
from gpuloader._base.workers import Background
from gpuloader._sources.parquet.footers import ParquetFile
from gpuloader._sources.parquet.pages.shapes import CODECS, Shape, UnusualError
from gpuloader._sources.parquet.ranges import RangeReader
from gpuloader._sources.pieces import in_pieces
from gpuloader._table.device_table import with_columns

# Without a read buffer, streaming would first load every compressed column whole.
_STREAM_BUFFER_BYTES = 1 << 16
_ALL_STREAM_BUFFERS_BYTES = 1 << 24
# Arrow opens a reader for each column before it uses any.
_COLUMNS_AT_ONCE = 256
# In a column, on average. With fewer, our decoder loses more in Python than it gains.
OWN_DECODER_VALUES = 1 << 14


class RowGroup:
    """One reading, `rows` at a time. `stored` has the slots to read, by column name."""

    def __init__(
        self,
        file: ParquetFile,
        index: int,
        stored: dict[str, list[int]],
        rows: int,
        background: Background,
    ) -> None:
        self._file, self._index, self._stored, self._rows = file, index, stored, rows
        self._background = background
        self._is_streamed = rows < file.rows[index]

    def tables(self, columns: list[str], microseconds: Collection[str]) -> Iterator[pa.Table]:
        """What the file lacks comes from its folders' names, or else is null."""
        tables = self._decoding_quickly()
        if times := [name for name in self._stored if name in self._file.layout.int96]:
            tables = map(_checked_int96, tables, self._decoding(times, "us"), repeat(microseconds))
        absent = [name for name in columns if name not in self._stored]
        return self._explained(tables, absent)

    def _explained(self, tables: Iterator[pa.Table], absent: list[str]) -> Iterator[pa.Table]:
        total, keys = self._file.rows[self._index], self._file.keys
        try:
            for start in range(0, total, self._rows):
                rows = min(self._rows, total - start)
                more = {name: pa.repeat(keys.get(name), rows) for name in absent}
                yield with_columns(next(tables, pa.table({})), more)
            deque(tables, maxlen=0)  # closes the file
        except MemoryError:
            raise
        except (pa.ArrowException, OSError) as error:
            self._file.require_unchanged()
            if isinstance(error, DataError) or getattr(error, "errno", None):
                raise
            raise UnreadableError(
                f"{self._file.name}: {self._culprit()}row group {self._index} cannot be decoded "
                f"({one_line(error)}); restore or rewrite the file, or leave it out"
            ) from None

    def _culprit(self) -> str:
        """Arrow does not say which column it failed on."""
        for name in self._stored:
            try:
                deque(self._decoding([name]), maxlen=0)
            except (pa.ArrowException, OSError):
                return f"column {name!r} of "
        return ""

    def _decoding_quickly(self) -> Iterator[pa.Table]:
        file, columns = self._file, list(self._stored)
        codecs, known = file.chunks.codec[self._index].tolist(), file.layout.shapes
        shapes = {n: s for n in columns if (s := known.get(n)) and codecs[s.slot] in CODECS}
        # In pieces, our decoder reads some bytes twice.
        is_costly = file.store.is_remote and self._is_streamed
        values = file.chunks.values[self._index, [shape.slot for shape in shapes.values()]]
        is_costly |= values.sum() < OWN_DECODER_VALUES * len(shapes)
        if not shapes or is_costly or setting("GPULOADER_DECODER") == "arrow":
            return self._decoding(columns)
        return self._with_own_decoder(shapes, self._remote(columns))

    def _with_own_decoder(
        self, shapes: dict[str, Shape], remote: RangeReader | None
    ) -> Iterator[pa.Table]:
        from gpuloader._sources.parquet.pages.reader import pieces  # numba is slow to load

        def read(start: int, target: memoryview) -> None:
            with timing("read"):
                source.seek(start)
                if source.readinto(target) != len(target):
                    raise UnusualError

        def table_of(columns: dict[str, Any]) -> pa.Table:
            (remote.verify if remote else self._file.require_unchanged)()
            return with_columns(next(others), columns) if rest else pa.table(columns)

        def like_ours(table: pa.Table) -> pa.Table:
            return with_columns(table, {n: table[n].cast(each.type) for n, each in shapes.items()})

        rest = [name for name in self._stored if name not in shapes]
        others, given = self._decoding(rest, remote=remote), 0
        try:
            with closing(remote or open(self._file.path, "rb", 0)) as source:
                own = map(table_of, pieces(self._file, self._index, shapes, self._rows, read))
                for _ in range(0, self._file.rows[self._index], self._rows):
                    yield next(own)
                    given += 1
        except UnusualError:
            others = islice(self._decoding(list(self._stored)), given, None)
            others = map(like_ours, others) if given else others
        yield from others

    def _remote(self, columns: list[str]) -> RangeReader | None:
        """It starts the downloads."""
        file, slots = self._file, [slot for name in columns for slot in self._stored[name]]
        if not file.store.is_remote:
            return None
        ends = (each[self._index, slots].tolist() for each in (file.chunks.start, file.chunks.stop))
        return RangeReader(file, list(zip(*ends, strict=True)), self._is_streamed, self._background)

    def _decoding(
        self, columns: list[str], int96_unit: str = "ns", remote: RangeReader | None = None
    ) -> Iterator[pa.Table]:
        if not any(self._stored[name] for name in columns):
            return iter(())
        file, remote = self._file, remote or self._remote(columns)
        groups = [
            file.layout.indices[[slot for name in group for slot in self._stored[name]]].tolist()
            for group in (
                columns[at : at + _COLUMNS_AT_ONCE]
                for at in range(0, len(columns), _COLUMNS_AT_ONCE)
            )
        ]
        return self._decoded(groups, int96_unit, remote)

    def _decoded(
        self, groups: list[list[int]], int96_unit: str, remote: RangeReader | None
    ) -> Iterator[pa.Table]:
        def verified(table: Any) -> pa.Table:
            # After the read, so that a change in the middle of it shows too.
            (remote.verify if remote else self._file.require_unchanged)()
            return pa.table(table) if self._is_streamed else table

        leaves = [leaf for group in groups for leaf in group]
        buffer_size = min(_STREAM_BUFFER_BYTES, _ALL_STREAM_BUFFERS_BYTES // len(leaves))
        # Reading changes a reader, so threads cannot share one.
        path, reader = os.fsencode(self._file.path), pq.ParquetReader()
        with pa.PythonFile(remote, "r") if remote else pa.OSFile(path) as source:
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
                batches = reader.iter_batches(self._rows, [self._index], leaves, use_threads=False)
                yield from in_pieces(map(verified, batches), self._rows)
                return
            read = partial(reader.read_row_group, self._index, use_threads=False)
            whole = [verified(_side_by_side(list(map(read, groups))))]
        del reader, read
        yield whole.pop()  # from a frame that holds neither the file nor the table


def _side_by_side(tables: list[pa.Table]) -> pa.Table:
    if len(tables) == 1:
        return tables[0]
    names = [name for table in tables for name in table.column_names]
    return pa.table([column for table in tables for column in table.columns], names)


def _checked_int96(table: pa.Table, coarse: pa.Table, microseconds: Collection[str]) -> pa.Table:
    """In nanoseconds Arrow lets a far date wrap around, which a second reading shows."""
    for name in coarse.column_names:
        try:
            if name not in microseconds:
                coarse[name].cast(table[name].type)
        except pa.ArrowInvalid:
            raise DataError(
                f"column {name!r} has times outside the years 1677 to 2262, which int64 "
                f"nanoseconds cannot hold; load it with dtypes={{{name!r}: 'datetime64[us]'}}"
            ) from None
    return with_columns(table, {n: coarse[n] for n in coarse.column_names if n in microseconds})
