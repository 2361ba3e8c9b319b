"""What to load: a source, and the columns wanted from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from gpuloader.reader import Reader
from gpuloader.selection import Selection
from gpuloader.sources import FilteredSource, RowFilter, open_source
from gpuloader.table import Schema


class Dataset:
    """An immutable, picklable description of rows to load. Opening files reads only footers.

    Args:
        source: A Parquet file, folder, glob or URL, or a list of them; a pyarrow, pandas, polars
            or cuDF table; a dask or dask-cudf collection; a dict of arrays; or a `Source`.
        columns: The columns to load; all by default. Targets are always loaded.
        targets: The column or columns that framework loaders yield apart from the features; by
            default those that an NVTabular schema tags as targets.
        filter: A pyarrow expression; only the rows where it is true are loaded. Opening reads
            its columns wherever folders and statistics cannot tell how many those are.
        dtypes: Casts by column. One that would overflow or cut a fraction off is an error.
        fill_null: A value for nulls in every column that can hold it, or a dict by column.
        null_masks: Columns, or True for all, that get a bool `name__is_null` beside them.
        rename: New names by old name.
        row_index: The name of an added int64 column that numbers the source's rows.
        storage_options: For the fsspec file system of a URL.

    >>> Dataset({"x": [1, None], "y": [0, 1]}, targets="y", fill_null=0, dtypes={"y": "float32"})
    Dataset(2 rows, x: int64, y: float32, targets=['y'])
    """

    def __init__(
        self,
        source: Any,
        *,
        columns: str | Iterable[str] | None = None,
        targets: str | Iterable[str] | None = None,
        filter: Any = None,
        dtypes: Mapping[str, Any] | None = None,
        fill_null: Any = None,
        null_masks: bool | str | Iterable[str] = False,
        rename: Mapping[str, str] | None = None,
        row_index: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(storage_options, Mapping | None):
            raise TypeError(
                f"storage_options must be a dict, not a {type(storage_options).__name__}"
            )
        selection = Selection(columns, targets, rename, row_index)
        row_filter = None if filter is None else RowFilter(filter)
        opened, names = open_source(
            source, selection.may_need, row_filter, storage_options or {}, row_index is not None
        )
        selected, self._targets = selection.resolve(opened, names, dtypes, fill_null, null_masks)
        coarse = {each.path[0] for each in selected if each.field.unit not in (None, "ns")}
        if row_filter:
            opened = FilteredSource(opened, row_filter)
        opened._narrow([each.path for each in selected], coarse)
        self._reader = Reader(opened, selected, row_index)

    @property
    def schema(self) -> Schema:
        """The columns as batches will have them."""
        return self._reader.schema

    @property
    def targets(self) -> tuple[str, ...]:
        return self._targets

    def __len__(self) -> int:
        return self._reader.rows

    def __repr__(self) -> str:
        columns = "".join(f", {name}: {field.type}" for name, field in self.schema.items())
        targets = f", targets={list(self.targets)}" if self.targets else ""
        return f"Dataset({len(self)} rows{columns}{targets})"
