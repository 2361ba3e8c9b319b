"""`gpuloader convert`."""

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

from gpuloader._base.errors import DataError, error_context, one_line, unknown_column
from gpuloader._base.progress import progress_bar
from gpuloader._cli.shared import printable
from gpuloader._sources import BaseSource, open_source
from gpuloader._sources.storage.writing import whole_or_nothing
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
    # With OUT forgotten, the last source would take its place.
    if "://" in out or not out.lower().endswith((".parquet", ".parq", ".pq")):
        raise ValueError(f"OUT must be a local path that ends in .parquet, not {out!r}")
    wanted, texts = ([n.strip() for each in ns for n in each.split(",")] for ns in (columns, text))
    data: Any = paths[0] if len(paths) == 1 else list(paths)
    with _writing(Path(out), overwrite) as file:
        if csv is not None:
            data = Csv(data, storage_options=storage_options, **csv)
        casts = {name: as_item(str, name) for name in texts}
        source, names = open_source(
            data,
            lambda name: name in wanted or not wanted,
            None,
            storage_options or {},
            True,
            casts,
            None,
        )
        for argument, listed in (("--columns", wanted), ("--text", texts)):
            for name in set(listed).difference(names):
                raise unknown_column(name, names, argument, source.describe())
        schema = _one_schema(source, wanted or [n for n in names if n not in source.optional])
        rows, groups = sum(source.partition_rows), 0
        with (
            pq.ParquetWriter(file, schema, write_page_checksum=True) as writer,
            progress_bar(total=rows, unit="row", unit_scale=True) as progress,
        ):
            for group in _row_groups(_tables(source, schema)):
                writer.write_table(group, group.num_rows)
                progress.update(group.num_rows)
                groups += 1
    click.echo(printable(f"{out}: {rows:,} rows in {groups:,} row group(s)"))


@contextmanager
def _writing(out: Path, overwrite: bool) -> Iterator[BinaryIO]:
    def require_free() -> None:
        if os.path.lexists(out) and not overwrite:
            raise FileExistsError(f"{out} exists; pass --overwrite to replace it")

    require_free()
    on_term = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with whole_or_nothing(out, require_free) as file:
            yield file
    finally:
        signal.signal(signal.SIGTERM, on_term)


def _one_schema(source: BaseSource, names: list[str]) -> pa.Schema:
    if not names:
        raise DataError(f"{source.describe()} has no columns; there is nothing to write")
    common = pa.schema(dict.fromkeys(names, pa.null()))
    for place, schema in source.schemas().items():
        own = pa.schema(field for field in schema if field.name in names)
        try:
            common = pa.unify_schemas([common, own], promote_options="permissive")
        except pa.ArrowException as error:
            raise DataError(
                f"{place} differs from the files before it ({one_line(error)}); convert it "
                "separately, or choose other --columns"
            ) from None
    return common


def _tables(source: BaseSource, schema: pa.Schema) -> Iterator[pa.Table]:
    for partition, rows in enumerate(source.partition_rows):
        with error_context(source.describe(partition)):
            for table in source.stream(partition, schema.names, _PIECE_ROWS) if rows else ():
                yield table.select(schema.names).cast(schema)  # refuses to round


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held, room = [], float(ROW_GROUP_BYTES)
    for table in tables:
        row_bytes = max(table.nbytes / table.num_rows, 1)
        while table.num_rows:
            rows = min(int(room / row_bytes) + 1, table.num_rows)
            held.append(table.slice(0, rows))
            table, room = table.slice(rows), room - rows * row_bytes
            if room <= 0:
                yield pa.concat_tables(held)
                held, room = [], ROW_GROUP_BYTES
    if held:
        yield pa.concat_tables(held)
