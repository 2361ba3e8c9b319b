"""The calls to cuDF's Parquet reader.

The tables that it returns are copied at once into the caller's memory, and are then ready on the
current stream. So no work of ours reads cuDF's memory later, and no other thread has to free it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter

import cupy
import pylibcudf as plc

from gpuloader._devices.cuda.streams import wait_for
from gpuloader._sources.parquet.cudf.streams import exclusive_stream
from gpuloader._sources.parquet.footers import ParquetFile
from gpuloader._sources.parquet.thrift import TRAILER_BYTES
from gpuloader._table import Field
from gpuloader._table.cudf import column_from_cudf
from gpuloader._table.device_table import DeviceTable

RowGroups = Sequence[tuple[ParquetFile, int]]  # each is a file, and the row group's index in it


def read_whole(row_groups: RowGroups, fields: Mapping[str, Field]) -> DeviceTable:
    """Read row groups of one layout into one table, in the order given."""
    options, footers = _options_and_footers(row_groups, fields)
    with exclusive_stream() as stream:
        result = plc.io.parquet.read_parquet(options, stream=stream, parquet_metadatas=footers)
        table = _copy_from_cudf(result.tbl, result.column_names(), fields, stream, is_exact=True)
    for file in {file for file, _ in row_groups}:
        file.require_unchanged()
    if table.num_rows != sum(file.rows[index] for file, index in row_groups):
        raise RuntimeError("it gave another number of rows than the footers have")
    return table


def read_in_pieces(
    file: ParquetFile, index: int, fields: Mapping[str, Field], rows: int, piece_bytes: int
) -> Iterator[DeviceTable]:
    """Read one row group in pieces of `rows`, of which the last may be shorter."""
    options, footers = _options_and_footers([(file, index)], fields)
    with exclusive_stream() as stream:
        reader = plc.io.parquet.ChunkedParquetReader(
            options,
            stream=stream,
            chunk_read_limit=piece_bytes,
            pass_read_limit=2 * piece_bytes,
            parquet_metadatas=footers,
        )
        # The reader's chunks are limited in bytes, so they have to be cut again by rows.
        pending = None
        while reader.has_next():
            chunk = reader.read_chunk()
            file.require_unchanged()
            names = chunk.column_names()
            if pending is None:
                pending = chunk.tbl
            else:
                pending = plc.concatenate.concatenate([pending, chunk.tbl], stream)
            del chunk
            while pending.num_rows() >= rows:
                piece, pending = plc.copying.split(pending, [rows], stream)
                yield _copy_from_cudf(piece, names, fields, stream)
                del piece
        if pending is not None and pending.num_rows():
            yield _copy_from_cudf(pending, names, fields, stream)


def _options_and_footers(
    row_groups: RowGroups, fields: Mapping[str, Field]
) -> tuple[plc.io.parquet.ParquetReaderOptions, list[plc.io.FileMetaData]]:
    """Return the reader's options, and a parsed footer for each of its sources.

    cuDF keeps the order of the sources, and of each one's row groups. So a file becomes another
    source each time that the order comes back to it.
    """
    files = []
    indices_by_source = []
    for file, run in groupby(row_groups, key=itemgetter(0)):
        files.append(file)
        indices_by_source.append([index for _, index in run])
    sources = plc.io.SourceInfo([file.path for file in files])
    builder = plc.io.parquet.ParquetReaderOptions.builder(sources)
    options = builder.use_pandas_metadata(False).ignore_missing_columns(False).build()
    options.set_column_names(list(fields))
    options.set_row_groups(indices_by_source)
    return options, [file.footer_for("cuDF", _parse_footer) for file in files]


def _parse_footer(tail: bytes) -> plc.io.FileMetaData:
    return plc.io.FileMetaData.from_bytes(tail[:-TRAILER_BYTES])


def _copy_from_cudf(
    table: plc.Table,
    names: list[str],
    fields: Mapping[str, Field],
    stream: cupy.cuda.Stream,
    is_exact: bool = False,
) -> DeviceTable:
    """Copy a table that cuDF is making on `stream`. Once this returns, `table` may be dropped."""
    columns = dict(zip(names, table.columns(), strict=True))
    with stream:
        views = {
            name: column_from_cudf(columns[name], field, is_exact) for name, field in fields.items()
        }
    # This thread waits. The current stream must not, since other threads have work for it.
    wait_for(stream)
    try:
        return DeviceTable(views).copy()
    finally:
        wait_for(cupy.cuda.get_current_stream())
