"""Parquet decoded on the GPU.

This uses pylibcudf alone: importing `cudf` would swap CuPy's allocator for the whole process.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import cupy
import pylibcudf as plc

from gpuloader._base.settings import setting
from gpuloader._base.workers import Background
from gpuloader._sources.base import BaseSource
from gpuloader._sources.parquet.footers import ParquetFile
from gpuloader._sources.parquet.source import ParquetSource
from gpuloader._table import Field
from gpuloader._table.cudf import column_from_cudf, served_field
from gpuloader._table.device_table import DeviceTable

_CODECS = {0, 1, 2, 6}  # none, snappy, gzip and zstd
# In Thrift's compact form: a page header's three integers, then a fourth, which is the checksum.
_HEADER_WITH_CHECKSUM = re.compile(rb"(\x15[\x80-\xff]*[\x00-\x7f]){3}\x15")


class CudfParquetSource(BaseSource):
    """Columns that cuDF cannot serve, and row groups that it fails on, go through Arrow."""

    def __init__(
        self, parquet: ParquetSource, fields: Mapping[str, Field], piece_bytes: int
    ) -> None:
        self._fields = fields
        self._parquet = parquet
        self._piece_bytes = piece_bytes
        self.schema, self.partition_rows = parquet.schema, parquet.partition_rows

    def describe(self, partition: int | None = None) -> str:
        return self._parquet.describe(partition)

    def read(self, partition: int, columns: list[str]) -> Any:
        return next(self.stream(partition, columns, self.partition_rows[partition]))

    def pieces(
        self, partition: int, columns: list[str], rows: int, background: Background
    ) -> Iterator[Any]:
        if self._parquet.row_groups[partition][0].store.is_remote:
            return self._parquet.pieces(partition, columns, rows, background)
        return self.stream(partition, columns, rows)

    def stream(self, partition: int, columns: list[str], rows: int) -> Iterator[Any]:
        fields = self._served(partition, columns)
        others = [name for name in columns if name not in fields]
        delivered, failure = 0, ""
        if fields:
            try:
                on_host = self._parquet.stream(partition, others, rows)
                for table in self._with_cudf(partition, fields, rows):
                    if others:
                        piece = next(on_host)
                        table.columns.update((name, piece[name]) for name in others)
                    self._parquet.row_groups[partition][0].require_unchanged()
                    yield table
                    delivered += 1
                return
            except MemoryError:
                raise
            except Exception as error:
                failure = f"{type(error).__name__}: {error}"
        # Arrow also decides what a damaged file's error is, so that it is the same on any device.
        for table in islice(self._parquet.stream(partition, columns, rows), delivered, None):
            if failure:
                warnings.warn(
                    f"cuDF could not read a row group, so Arrow does ({failure})", stacklevel=1
                )
            yield table

    def _served(self, partition: int, columns: list[str]) -> dict[str, Field]:
        file, index = self._parquet.row_groups[partition]
        file.require_unchanged()
        served = {}
        for name in columns:
            wanted = self._fields.get(name)
            # cuDF would take a dot for a path into a struct.
            if wanted is None or "." in name or name not in file.layout.leaves:
                continue
            field = served_field(name, file.layout.schema.field(name).type)
            if field and (field.depth, field.shape) == (wanted.depth, wanted.shape):
                chunk = index, file.layout.slots[name,]
                if file.chunks.codec[chunk] in _CODECS and not _needs_checking(file, chunk):
                    served[name] = field
        return served

    def _with_cudf(self, partition: int, fields: dict[str, Field], rows: int) -> Iterator[Any]:
        file, index = self._parquet.row_groups[partition]
        builder = plc.io.parquet.ParquetReaderOptions.builder(plc.io.SourceInfo([file.path]))
        options = builder.use_pandas_metadata(False).ignore_missing_columns(False).build()
        options.set_column_names(list(fields))
        options.set_row_groups([[index]])
        stream = cupy.cuda.get_current_stream()

        if rows >= self.partition_rows[partition]:
            whole = plc.io.parquet.read_parquet(options, stream=stream)
            yield _viewed(whole.tbl, whole.column_names(), fields)
            return
        reader = plc.io.parquet.ChunkedParquetReader(
            options,
            stream=stream,
            chunk_read_limit=self._piece_bytes,
            pass_read_limit=2 * self._piece_bytes,
        )
        # Its chunks are bounded in bytes, and have to be cut anew to `rows` each.
        rest = None
        while reader.has_next():
            chunk = reader.read_chunk()
            names, table = chunk.column_names(), chunk.tbl
            rest = table if rest is None else plc.concatenate.concatenate([rest, table], stream)
            while rest.num_rows() >= rows:
                piece, rest = plc.copying.split(rest, [rows], stream)
                yield _viewed(piece, names, fields)
        if rest is not None and rest.num_rows():
            yield _viewed(rest, names, fields)


def _needs_checking(file: ParquetFile, chunk: tuple[int, int]) -> bool:
    """cuDF verifies no checksums, so pages that have them are Arrow's unless the user opts out."""
    if setting("GPULOADER_CUDF") == "unchecked":
        return False
    start, stop = int(file.chunks.start[chunk]), int(file.chunks.stop[chunk])
    return bool(_HEADER_WITH_CHECKSUM.match(file.read(start, min(stop, start + 20))))


def _viewed(table: Any, names: list[str], fields: dict[str, Field]) -> DeviceTable:
    columns = dict(zip(names, table.columns(), strict=True))
    return DeviceTable({name: column_from_cudf(columns[name], fields[name]) for name in fields})
