"""Where rows come from. A new format is one `BaseSource`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from gpuloader._sources.base import BaseSource, ColumnMetadata, Format
from gpuloader._sources.dispatch import open_files
from gpuloader._sources.filtered import ROW_NUMBER, FilteredSource
from gpuloader._sources.indexed import FileSource
from gpuloader._sources.interface import Source
from gpuloader._sources.lake.opening import open_snapshot, snapshot_in_folder, snapshot_of
from gpuloader._sources.python.container import ContainerSource
from gpuloader._sources.python.custom import CustomSource
from gpuloader._sources.python.generator import tables_of
from gpuloader._sources.python.spool import SpooledSource
from gpuloader._sources.python.stream import gives_batches, open_stream
from gpuloader._sources.python.table import TableSource
from gpuloader._sources.row_filter import RowFilter
from gpuloader._sources.storage.table_folders import TableFolderError
from gpuloader._table import Item
from gpuloader._table.dataframes import is_a, named_columns, to_table

__all__ = [
    "ROW_NUMBER",
    "BaseSource",
    "ColumnMetadata",
    "FilteredSource",
    "RowFilter",
    "Source",
    "column_names",
    "is_stream",
    "open_source",
]


def is_stream(data: Any) -> bool:
    """Whether it gives rows or tables one after another, and no more than that."""
    if gives_batches(data):
        return not hasattr(data, "__array__")  # which is in memory already
    return (
        isinstance(data, Iterable) and not hasattr(data, "__len__") and not isinstance(data, Source)
    )


def _is_container(data: Any) -> bool:
    is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return is_indexed and not isinstance(data, Source | bytes) and not hasattr(data, "__array__")


def open_source(
    data: Any,
    may_need: Callable[[str], bool],
    row_filter: RowFilter | None,
    storage_options: Mapping[str, Any],
    counts_every_row: bool,
    casts: Mapping[str, Item],
    scratch: Path | None,
    skips_bad_files: bool = False,
) -> tuple[BaseSource, list[str]]:
    """The source for whatever a user passed, not yet filtered, and the names of all its columns.

    A dataframe's unwanted columns are left out of the source: converting them costs time,
    and may fail. A generator's or a query's rows are kept in the folder `scratch`, or the system's.
    """

    def is_wanted(name: str) -> bool:
        return may_need(name) or (row_filter is not None and row_filter.may_need(name))

    objects = {name for name, item in casts.items() if item.kind == "object"}
    if (columns := named_columns(data)) is not None:
        wanted = {name: column for name, column in columns.items() if is_wanted(name)}
        return TableSource(to_table(wanted, objects)), list(columns)
    if is_a(data, "dask.dataframe", "DataFrame"):
        from gpuloader._sources.python.dask import DaskSource

        labels = [each for each in data.columns if is_wanted(str(each))]
        return DaskSource(data[labels]), list(map(str, data.columns))
    if gives_batches(data):
        return open_stream(data, is_wanted, objects, scratch)
    paths = data if isinstance(data, list | tuple) else [data]
    if snapshot := snapshot_of(data, storage_options):
        data = open_snapshot(snapshot, is_wanted, row_filter, counts_every_row, skips_bad_files)
    elif all(isinstance(item, str | os.PathLike) for item in paths):
        choices = (is_wanted, row_filter, counts_every_row, skips_bad_files)
        try:
            data = open_files(data, storage_options, *choices)
        except TableFolderError as met:
            if not (snapshot := snapshot_in_folder(data, storage_options, met)):
                raise
            data = open_snapshot(snapshot, *choices)
    elif isinstance(data, Format):
        data = data._source
    elif isinstance(data, Source):
        data = CustomSource(data)
    if isinstance(data, FileSource):
        data = data.opened(is_wanted, casts, skips_bad_files)
    if is_stream(data):
        data = SpooledSource(tables_of(data, objects), "the generator", scratch)
    elif _is_container(data):
        data = ContainerSource(data, objects, casts)
    if not isinstance(data, BaseSource):
        raise TypeError(
            f"cannot load from a {type(data).__name__}; pass a path, glob, URL or list of them, "
            "a pyarrow, pandas, polars, cuDF or dask table, a dict of arrays, a Source, "
            "a container of rows, a generator, a DuckDB or Polars query, or an Arrow stream"
        )
    return data, column_names(data)


def column_names(source: BaseSource) -> list[str]:
    return list({name: None for schema in source.schemas().values() for name in schema.names})
