"""From a dataset's arguments to its reader."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from gpuloader._base.arguments import name_list
from gpuloader._base.errors import unknown_column
from gpuloader._dataset.cache import only_cache_in, open_cache
from gpuloader._dataset.readers import Reader
from gpuloader._dataset.readers.mapped import project_exactly
from gpuloader._dataset.readers.parquet_access import parquet_in
from gpuloader._dataset.readers.vectors import make_dense_reader
from gpuloader._sources import (
    BaseSource,
    FilteredSource,
    RowFilter,
    column_names,
    is_stream,
    open_source,
)
from gpuloader._sources.base import Format
from gpuloader._sources.columns.dense import stored_paths
from gpuloader._sources.columns.labels import with_class_names
from gpuloader._sources.columns.selection import SelectedColumn, Selection
from gpuloader._sources.filtered import KeptRows
from gpuloader._sources.image_folder import ImageSource
from gpuloader._sources.splits import warn_of_splits

# The only arguments that a dataset of another dataset, or of a cache, accepts.
_ARGUMENTS_FOR_EXISTING_ROWS = ("source", "columns", "targets")


class OpenedDataset(NamedTuple):
    """What a `Dataset` is once its source has been opened."""

    reader: Reader
    targets: tuple[str, ...]

    def open(self) -> OpenedDataset:
        """Return itself, so that callers need not tell it from `DatasetArguments`."""
        return self


@dataclass
class DatasetArguments:
    """The arguments of `Dataset`, which can be opened later.

    A stream, such as a generator or a query, is not run until it is needed, since a cache may
    already have its rows.
    """

    source: Any
    columns: str | Iterable[str] | None
    targets: str | Iterable[str] | None
    filter: Any
    dtypes: Mapping[str, Any] | None
    fill_null: Any
    null_masks: bool | str | Iterable[str]
    rename: Mapping[str, str] | None
    row_index: str | None
    storage_options: Mapping[str, Any] | None
    index: str | os.PathLike[str] | None
    dense: str | Iterable[str] | None
    skip_bad_files: bool

    def __post_init__(self) -> None:
        if not isinstance(self.storage_options, Mapping | None):
            kind = type(self.storage_options).__name__
            raise TypeError(f"storage_options must be a dict, not a {kind}")
        if self.storage_options and isinstance(self.source, Format):
            raise ValueError(f"storage_options: pass them to {type(self.source).__name__} itself")
        if not isinstance(self.skip_bad_files, bool):
            raise TypeError(f"skip_bad_files must be True or False, not {self.skip_bad_files!r}")
        if not isinstance(self.index, str | os.PathLike | None):
            raise TypeError(f"index must be the path of a file, not {self.index!r}")
        if isinstance(self.source, Format) and self.source._index is not None:
            if self.index is not None:
                raise ValueError(f"index: {type(self.source).__name__} has one; pass it only once")
            self.index = self.source._index
        self._selection = Selection(
            self.columns, self.targets, self.rename, self.row_index, self.dense
        )
        self._outcome: OpenedDataset | BaseException | None = None

    def open_unless_stream(self) -> OpenedDataset | DatasetArguments:
        if is_stream(self.source) and self.index is None:
            return self
        return self.open()

    def open(self, scratch: Path | None = None) -> OpenedDataset:
        """Open the source, only once. A stream is written to a temporary file in `scratch`."""
        if self._outcome is None:
            try:
                existing = self._open_existing()
                self._outcome = self._open_source(scratch) if existing is None else existing
            except BaseException as error:
                # Another try would find only the rest of a generator.
                self._outcome = RuntimeError(f"opening failed ({error!r}); make a new Dataset")
                raise
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def _open_source(self, scratch: Path | None) -> OpenedDataset:
        """Open files, a table or a stream, and apply the filter and the column arguments."""
        row_filter = None if self.filter is None else RowFilter(self.filter)
        if self.index is None:
            source, names = self._open_without_index(row_filter, scratch)
            kept_rows = None
        else:
            source, kept_rows = self._open_with_index(row_filter)
            names = column_names(source)
        selected, targets = self._selection.resolve(
            source, names, self.dtypes, self.fill_null, self.null_masks
        )
        selected = with_class_names(selected, source, self.source)
        if row_filter or source.deletions:
            source = FilteredSource(source, row_filter, kept_rows)
        _set_read_hints(source, selected)
        return OpenedDataset(make_dense_reader(source, selected, self.row_index), targets)

    def _open_without_index(
        self, row_filter: RowFilter | None, scratch: Path | None
    ) -> tuple[BaseSource, list[str]]:
        """Return the source and the names of its columns."""
        counts_every_row = self.row_index is not None
        source, names = open_source(
            self.source,
            self._selection.may_need,
            row_filter=row_filter,
            storage_options=self.storage_options,
            counts_every_row=counts_every_row,
            casts=self._selection.casts(self.dtypes),
            scratch_folder=scratch,
            skips_bad_files=self.skip_bad_files,
        )
        if isinstance(self.source, Format) and self.source._places:
            warn_of_splits(self.source._places, source)
        if self.skip_bad_files and isinstance(source, ImageSource):
            message = "skip_bad_files has no effect on images, which are opened only when read"
            warnings.warn(message, stacklevel=1)
        return source, names

    def _open_with_index(self, row_filter: RowFilter | None) -> tuple[BaseSource, KeptRows | None]:
        """Return the source, and what the index knows of the rows that the filter keeps."""
        from gpuloader._sources.index.opening import open_index, places_and_format
        from gpuloader._sources.index.request import IndexRequest

        request = IndexRequest(
            *places_and_format(self.source, self.storage_options or {}),
            may_need=self._selection.may_need,
            casts=self._selection.casts(self.dtypes),
            row_filter=row_filter,
            counts_every_row=self.row_index is not None,
            tries_all_columns=self.columns is not None,
            skips_bad_files=self.skip_bad_files,
        )
        return open_index(self.index, request)

    def _open_existing(self) -> OpenedDataset | None:
        """Open a source that is another dataset or a cache's folder. None if it is neither."""
        if isinstance(self.source, OpenedDataset):
            return self._select_from(self.source, "the dataset")
        if self.index is not None and os.path.lexists(os.path.expanduser(self.index)):
            return None  # looking for a cache would list the folder
        folder = only_cache_in(self.source)
        if folder is None:
            return None
        cache = open_cache(folder)
        existing = OpenedDataset(cache, cache.part_cache.manifest.targets)
        return self._select_from(existing, f"the cache {folder}")

    def _select_from(self, existing: OpenedDataset, place: str) -> OpenedDataset:
        """Apply `columns` and `targets`, and refuse any other argument. Errors name `place`."""
        for argument in fields(self):
            value = getattr(self, argument.name)
            is_given = value is not None and value is not False
            if is_given and argument.name not in _ARGUMENTS_FOR_EXISTING_ROWS:
                raise ValueError(
                    f"{argument.name}: the rows of {place} are settled; pass it to the dataset "
                    "that they come from, or use map or subset"
                )
        reader, targets = existing
        if self.targets is not None:
            targets = tuple(name_list("targets", self.targets))
        if self.columns is None:
            return OpenedDataset(reader, targets)
        names = name_list("columns", self.columns)
        for name in names:
            if name not in reader.schema:
                raise unknown_column(name, reader.schema, "columns", place)
        names += [name for name in targets if name in reader.schema and name not in names]
        if not names:
            raise ValueError(f"no columns to load from {place}; name at least one")
        return OpenedDataset(project_exactly(reader, names), targets)


def _set_read_hints(source: BaseSource, selected: list[SelectedColumn]) -> None:
    """Tell a Parquet source which leaves will be read, and in which units of time."""
    parquet = parquet_in(source)
    if parquet is None:
        return
    leaves = stored_paths(selected)
    if isinstance(source, FilteredSource):
        leaves = source.leaves_needed_for(leaves)
    coarser_than_nanoseconds = {
        column.path[0] for column in selected if column.field.unit not in (None, "ns")
    }
    parquet.set_read_hints(leaves, coarser_than_nanoseconds)
