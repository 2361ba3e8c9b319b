"""Sources, which supply a dataset's rows as partitions of Arrow tables.

`open_source` picks the source for whatever a user passed. To add a format, subclass `BaseSource`,
or `FileSource` if its files must be scanned to count their rows.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gpuloader._sources.base import BaseSource, ColumnMetadata, Format
from gpuloader._sources.dispatch import open_files
from gpuloader._sources.file_source import FileSource, IsWanted
from gpuloader._sources.filtered import ROW_NUMBER, FilteredSource
from gpuloader._sources.interface import Source
from gpuloader._sources.lake.opening import as_snapshot, open_snapshot, snapshot_in_folder
from gpuloader._sources.python.container import ContainerSource
from gpuloader._sources.python.custom import CustomSource
from gpuloader._sources.python.generator import items_to_tables
from gpuloader._sources.python.spool import SpooledSource
from gpuloader._sources.python.stream import is_query_or_arrow_stream, open_stream
from gpuloader._sources.python.table import TableSource
from gpuloader._sources.row_filter import RowFilter
from gpuloader._sources.storage.paths import Paths
from gpuloader._sources.storage.table_folders import TableFolderError
from gpuloader._table import Item
from gpuloader._table.dataframes import is_instance_of, named_columns, to_table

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


def open_source(
    data: Any,
    may_need: IsWanted,
    *,
    row_filter: RowFilter | None = None,
    storage_options: Mapping[str, Any] | None = None,
    counts_every_row: bool = False,
    casts: Mapping[str, Item] | None = None,
    scratch_folder: Path | None = None,
    skips_bad_files: bool = False,
) -> tuple[BaseSource, list[str]]:
    """Return the source for whatever a user passed, and the names of all its columns.

    Args:
        data: Paths, a table, a query, a `Source` or anything else that `Dataset` accepts.
        may_need: Tells whether a column may be loaded. A dataframe's other columns are left out
            of the source, since converting them costs time and may fail.
        row_filter: Used to prune files and row groups, and to keep the columns that it reads.
            The rows are not filtered yet: wrap the source in a `FilteredSource` for that.
        storage_options: Passed to the file system of remote paths.
        counts_every_row: Whether to count the rows of files that the filter rules out, as row
            numbers require.
        casts: The types that `dtypes=` asks for, by the source's column names.
        scratch_folder: Where to spool a generator's or a query's rows. The default is the
            system's temporary folder.
        skips_bad_files: Whether a file that cannot be opened gives a warning instead of an error.
    """

    def is_wanted(name: str) -> bool:
        return may_need(name) or (row_filter is not None and row_filter.may_need(name))

    storage_options = storage_options or {}
    casts = casts or {}
    object_columns = {name for name, item in casts.items() if item.kind == "object"}

    if (columns := named_columns(data)) is not None:
        wanted = {name: column for name, column in columns.items() if is_wanted(name)}
        return TableSource(to_table(wanted, object_columns)), list(columns)
    if is_instance_of(data, "dask.dataframe", "DataFrame"):
        from gpuloader._sources.python.dask import DaskSource

        labels = [label for label in data.columns if is_wanted(str(label))]
        return DaskSource(data[labels]), list(map(str, data.columns))
    if is_query_or_arrow_stream(data):
        return open_stream(data, is_wanted, object_columns, scratch_folder)

    source: BaseSource
    if snapshot := as_snapshot(data, storage_options):
        source = open_snapshot(snapshot, is_wanted, row_filter, counts_every_row, skips_bad_files)
    elif _is_path_or_paths(data):
        source = _open_paths(
            data,
            storage_options,
            is_wanted=is_wanted,
            row_filter=row_filter,
            counts_every_row=counts_every_row,
            skips_bad_files=skips_bad_files,
        )
    elif isinstance(data, Format):
        assert isinstance(data._source, BaseSource)  # one with a snapshot was handled above
        source = data._source
    elif isinstance(data, Source):
        source = CustomSource(data)
    elif is_stream(data):
        source = SpooledSource(
            items_to_tables(data, object_columns), "the generator", scratch_folder
        )
    elif _is_container(data):
        source = ContainerSource(data, object_columns, casts)
    else:
        raise TypeError(
            f"cannot load from a {type(data).__name__}; pass a path, glob, URL or list of them, "
            "a pyarrow, pandas, polars, cuDF or dask table, a dict of arrays, a Source, "
            "a container of rows, a generator, a DuckDB or Polars query, or an Arrow stream"
        )
    if isinstance(source, FileSource):
        source = source.opened(is_wanted, casts, skips_bad_files)
    return source, column_names(source)


def column_names(source: BaseSource) -> list[str]:
    """Return the names of the columns in any of the source's schemas, in order of appearance."""
    schemas = source.schemas().values()
    return list(dict.fromkeys(name for schema in schemas for name in schema.names))


def is_stream(data: Any) -> bool:
    """Tell whether `data` can only be iterated over, for rows or for tables."""
    if is_query_or_arrow_stream(data):
        is_in_memory = hasattr(data, "__array__")
        return not is_in_memory
    return (
        isinstance(data, Iterable) and not hasattr(data, "__len__") and not isinstance(data, Source)
    )


def _is_container(data: Any) -> bool:
    """Tell whether `data` gives rows by index, as a map-style dataset does."""
    is_indexable = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return is_indexable and not isinstance(data, bytes) and not hasattr(data, "__array__")


def _is_path_or_paths(data: Any) -> bool:
    items = data if isinstance(data, list | tuple) else [data]
    return all(isinstance(item, str | os.PathLike) for item in items)


def _open_paths(
    paths: Paths,
    storage_options: Mapping[str, Any],
    *,
    is_wanted: IsWanted,
    row_filter: RowFilter | None,
    counts_every_row: bool,
    skips_bad_files: bool,
) -> BaseSource:
    """Open the paths as plain files, or as a table if the search finds that they are its folder."""
    try:
        return open_files(
            paths, storage_options, is_wanted, row_filter, counts_every_row, skips_bad_files
        )
    except TableFolderError as error:
        snapshot = snapshot_in_folder(paths, storage_options, error)
        if not snapshot:
            raise
        return open_snapshot(snapshot, is_wanted, row_filter, counts_every_row, skips_bad_files)
