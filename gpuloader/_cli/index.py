"""`gpuloader index`, which builds an index ahead of time."""

from __future__ import annotations

import json
from contextlib import ExitStack
from functools import partial
from typing import Any

import click
import pyarrow.parquet as pq

from gpuloader._base.errors import needs_extra, one_line
from gpuloader._cli.shared import (
    data_options,
    one_path_or_list,
    print_pairs,
    require_known_columns,
    skip_bad_files_option,
    split_names,
)
from gpuloader._dataset.readers.passes import run_jobs
from gpuloader._sources import RowFilter, column_names
from gpuloader._sources.index.opening import open_index, places_and_format
from gpuloader._sources.index.request import IndexRequest
from gpuloader._table.casting import as_item
from gpuloader.formats import Csv


@click.command()
@data_options
@click.option("--to", required=True, type=click.Path(dir_okay=False), help="The index's file.")
@click.option("--filter", "conditions", type=json.loads, metavar="JSON", help="Count these rows.")
@click.option("--row-index", is_flag=True, help="Also open the files that the filter rules out.")
@click.option("--text", multiple=True, metavar="A,B", help="Keep these CSV columns as written.")
@click.option("--csv", type=json.loads, metavar="JSON", help="Read CSV, with these options.")
@click.option("--scheduler", metavar="ADDRESS", help="Build on this Dask cluster.")
@skip_bad_files_option
def index(
    paths: tuple[str, ...],
    columns: tuple[str, ...],
    storage_options: Any,
    as_json: bool,
    to: str,
    conditions: Any,
    row_index: bool,
    text: tuple[str, ...],
    csv: Any,
    scheduler: str | None,
    skip_bad_files: bool,
) -> None:
    """List and count the files of PATH ahead, for Dataset(PATH, index=...)."""
    wanted = split_names(columns)
    text_columns = split_names(text)
    data: Any = one_path_or_list(paths)
    if csv is not None:
        data = Csv(data, storage_options=storage_options, index=to, **csv)
    places, format_source = places_and_format(data, storage_options or {})
    row_filter = None if conditions is None else _parse_filter(conditions)
    with ExitStack() as stack:
        run_on_cluster = None
        if scheduler:
            with needs_extra("dask", "distributed"):
                from distributed import Client
            client = stack.enter_context(Client(scheduler))
            run_on_cluster = partial(run_jobs, client=client)
        request = IndexRequest(
            places,
            format_source,
            may_need=lambda name: not wanted or name in wanted,
            casts={name: as_item(str, name) for name in text_columns},
            row_filter=row_filter,
            counts_every_row=row_index,
            tries_all_columns=False,
            skips_bad_files=skip_bad_files,
        )
        source, kept = open_index(to, request, run_on_cluster)

    names = column_names(source)
    require_known_columns(wanted, names, "--columns", source)
    require_known_columns(text_columns, names, "--text", source)
    files = source.count_files()
    rows = sum(kept.rows if kept else source.partition_rows)
    if as_json:
        click.echo(json.dumps({"index": to, "files": files, "rows": rows}))
    else:
        print_pairs([("index", to), ("files", f"{files:,}"), ("rows", f"{rows:,}")])


def _parse_filter(conditions: Any) -> RowFilter:
    """Make a filter from conditions in the form that `pq.filters_to_expression` takes."""
    try:
        return RowFilter(pq.filters_to_expression(conditions))
    except (ValueError, TypeError, LookupError) as error:
        example = '[["day", ">=", 3], ["country", "in", ["DE", "FR"]]]'
        raise ValueError(
            f"--filter takes a list of conditions, such as {example} ({one_line(error)})"
        ) from None
