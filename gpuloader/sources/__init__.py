"""Where rows come from. A new format is one `Source`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from gpuloader.sources.base import Note, Source
from gpuloader.sources.filtered import ROW_NUMBER, FilteredSource
from gpuloader.sources.memory import TableSource
from gpuloader.sources.opening import open_parquet
from gpuloader.sources.row_filter import RowFilter
from gpuloader.table.dataframes import is_a, named_columns, to_table

__all__ = ["ROW_NUMBER", "FilteredSource", "Note", "RowFilter", "Source", "open_source"]


def open_source(
    data: Any,
    may_need: Callable[[str], bool],
    row_filter: RowFilter | None,
    storage_options: Mapping[str, Any],
    counts_every_row: bool,
) -> tuple[Source, list[str]]:
    """The source for whatever a user passed, not yet filtered, and the names of all its columns.

    A dataframe's unwanted columns are left out of the source: converting them costs time,
    and may fail.
    """

    def is_wanted(name: str) -> bool:
        return may_need(name) or (row_filter is not None and row_filter.may_need(name))

    if (columns := named_columns(data)) is not None:
        wanted = {name: column for name, column in columns.items() if is_wanted(name)}
        return TableSource(to_table(wanted)), list(columns)
    if is_a(data, "dask.dataframe", "DataFrame"):
        from gpuloader.sources.dask import DaskSource

        labels = [each for each in data.columns if is_wanted(str(each))]
        return DaskSource(data[labels]), list(map(str, data.columns))
    paths = data if isinstance(data, list | tuple) else [data]
    if all(isinstance(item, str | os.PathLike) for item in paths):
        data = open_parquet(data, storage_options, is_wanted, row_filter, counts_every_row)
    if not isinstance(data, Source):
        raise TypeError(
            f"cannot load from a {type(data).__name__}; pass a path, glob, URL or list of them, "
            "a pyarrow, pandas, polars, cuDF or dask table, a dict of arrays, or a Source"
        )
    return data, list({name: None for schema in data._schemas().values() for name in schema.names})
