"""`gpuloader convert`, which rewrites files of any format as one Parquet file."""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import click
import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader._base.errors import DataError, error_context, one_line
from gpuloader._base.progress import progress_bar
from gpuloader._base.workers import no_background
from gpuloader._cli.shared import one_path_or_list, printable, require_known_columns, split_names
from gpuloader._sources import BaseSource, open_source
from gpuloader._sources.filtered import FilteredSource
from gpuloader._sources.storage.writing import atomic_write
from gpuloader._table.casting import as_item
from gpuloader.formats import Csv

ROW_GROUP_BYTES = 24 << 20
_PIECE_ROWS = 1 << 10  # few, since a row may be a whole document


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="SOURCE...")
@click.argument("out", type=click.Path(dir_okay=False))
@click.option("--columns", multiple=True, metavar="A,B", help="Write only these columns.")
@click.option("--text", multiple=True, metavar="A,B", help="Keep these CSV columns as written.")
@click.option("--csv", type=json.loads, metavar="JSON", help="Read CSV, with these options.")
@click.option("--storage-options", type=json.loads, metavar="JSON", help="For a URL's file system.")
@click.option("--overwrite", is_flag=True, help="Replace OUT if it exists.")
def convert(
    paths: tuple[str, ...],
    out: str,
    columns: tuple[str, ...],
    text: tuple[str, ...],
    csv: Any,
    storage_options: Any,
    overwrite: bool,
) -> None:
    """Write the rows of SOURCE, in order, to the Parquet file OUT."""
    # Without this check, the last source would be taken for a forgotten OUT.
    if "://" in out or not out.lower().endswith((".parquet", ".parq", ".pq")):
        raise ValueError(f"OUT must be a local path that ends in .parquet, not {out!r}")
    with _create_output(Path(out), overwrite) as file:
        data: Any = one_path_or_list(paths)
        if csv is not None:
            data = Csv(data, storage_options=storage_options, **csv)
        source, names = _open(data, split_names(columns), split_names(text), storage_options or {})
        row_groups = _write_parquet(file, source, _unify_schemas(source, names))
    rows = sum(source.partition_rows)
    click.echo(printable(f"{out}: {rows:,} rows in {row_groups:,} row group(s)"))


@contextmanager
def _create_output(out: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """Open a file that gets the name `out` only once it is complete."""

    def require_writable() -> None:
        if os.path.lexists(out) and not overwrite:
            raise FileExistsError(f"{out} exists; pass --overwrite to replace it")

    require_writable()
    # SIGTERM then raises KeyboardInterrupt, so that the partial file is removed.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with atomic_write(out, require_writable) as file:
            yield file
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _open(
    data: Any, wanted: list[str], text_columns: list[str], storage_options: dict[str, Any]
) -> tuple[BaseSource, list[str]]:
    """Return the source, and the columns to write: the `wanted` ones, or by default all."""
    source, names = open_source(
        data,
        may_need=lambda name: not wanted or name in wanted,
        storage_options=storage_options,
        counts_every_row=True,
        casts={name: as_item(str, name) for name in text_columns},
    )
    require_known_columns(wanted, names, "--columns", source)
    require_known_columns(text_columns, names, "--text", source)
    if source.deletions:  # a Delta or Iceberg table, whose files still hold its deleted rows
        source = FilteredSource(source, None)
    return source, wanted or [name for name in names if name not in source.optional_columns]


def _unify_schemas(source: BaseSource, names: list[str]) -> pa.Schema:
    """Return a schema of these columns to which those of every file can be cast."""
    if not names:
        raise DataError(f"{source.describe()} has no columns; there is nothing to write")
    unified = pa.schema(dict.fromkeys(names, pa.null()))
    for file_name, schema in source.schemas().items():
        selected = pa.schema(field for field in schema if field.name in names)
        try:
            unified = pa.unify_schemas([unified, selected], promote_options="permissive")
        except pa.ArrowException as error:
            raise DataError(
                f"{file_name} differs from the files before it ({one_line(error)}); convert it "
                "separately, or choose other --columns"
            ) from None
    return unified


def _write_parquet(file: BinaryIO, source: BaseSource, schema: pa.Schema) -> int:
    """Write all the source's rows, and return the number of row groups."""
    row_groups = 0
    with (
        pq.ParquetWriter(file, schema, write_page_checksum=True) as writer,
        progress_bar(total=sum(source.partition_rows), unit="row", unit_scale=True) as progress,
    ):
        for table in _cut_into_row_groups(_read_pieces(source, schema)):
            writer.write_table(table, table.num_rows)
            progress.update(table.num_rows)
            row_groups += 1
    return row_groups


def _read_pieces(source: BaseSource, schema: pa.Schema) -> Iterator[pa.Table]:
    for partition, rows in enumerate(source.partition_rows):
        if not rows:
            continue
        with error_context(source.describe(partition)):
            for table in source.pieces(partition, schema.names, _PIECE_ROWS, no_background):
                yield table.select(schema.names).cast(schema)  # it raises rather than round


def _cut_into_row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield the same rows in tables of about `ROW_GROUP_BYTES`."""
    pending = []
    free_bytes: float = ROW_GROUP_BYTES
    for table in tables:
        row_bytes = max(table.nbytes / table.num_rows, 1)
        while table.num_rows:
            rows_to_fill = int(free_bytes / row_bytes) + 1
            rows = min(rows_to_fill, table.num_rows)
            pending.append(table.slice(0, rows))
            table = table.slice(rows)
            free_bytes -= rows * row_bytes
            if free_bytes <= 0:
                yield pa.concat_tables(pending)
                pending = []
                free_bytes = ROW_GROUP_BYTES
    if pending:
        yield pa.concat_tables(pending)
