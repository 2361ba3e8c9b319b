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
from gpuloader._dataset import cache as _cache
from gpuloader._dataset.readers import Reader
from gpuloader._dataset.readers.mapped import with_only
from gpuloader._dataset.readers.vectors import dense_reader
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
from gpuloader._sources.columns.selection import Selection
from gpuloader._sources.filtered import KeptRows
from gpuloader._sources.image_folder import ImageSource
from gpuloader._sources.splits import warn_of_splits


class OpenedDataset(NamedTuple):
    reader: Reader
    targets: tuple[str, ...]

    def opened(self) -> OpenedDataset:
        return self


@dataclass
class DatasetArguments:
    """A dataset's arguments. A generator is left alone until needed: a cache may have its rows."""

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

    def opened_if_cheap(self) -> OpenedDataset | DatasetArguments:
        return self if is_stream(self.source) and self.index is None else self.opened()

    def opened(self, scratch: Path | None = None) -> OpenedDataset:
        if self._outcome is None:
            try:
                self._outcome = self._from_settled() or self._from_source(scratch)
            except BaseException as error:
                # Another try would find only the rest of a generator.
                self._outcome = RuntimeError(f"opening failed ({error!r}); make a new Dataset")
                raise
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def _from_source(self, scratch: Path | None) -> OpenedDataset:
        selection, row_filter = self._selection, None
        if self.filter is not None:
            row_filter = RowFilter(self.filter)
        if self.index is None:
            kept = None
            source, names = open_source(
                self.source,
                selection.may_need,
                row_filter,
                self.storage_options or {},
                self.row_index is not None,
                selection.casts(self.dtypes),
                scratch,
                self.skip_bad_files,
            )
            if isinstance(self.source, Format) and self.source._places:
                warn_of_splits(self.source._places, source)
            if self.skip_bad_files and isinstance(source, ImageSource):
                message = "skip_bad_files has no effect on images, which are opened only when read"
                warnings.warn(message, stacklevel=1)
        else:
            source, kept = self._through_index(row_filter)
            names = column_names(source)
        selected, targets = selection.resolve(
            source, names, self.dtypes, self.fill_null, self.null_masks
        )
        selected = with_class_names(selected, source, self.source)
        coarse = {each.path[0] for each in selected if each.field.unit not in (None, "ns")}
        if row_filter or source.deletions:
            source = FilteredSource(source, row_filter, kept)
        source.narrow(stored_paths(selected), coarse)
        return OpenedDataset(dense_reader(source, selected, self.row_index), targets)

    def _through_index(self, row_filter: RowFilter | None) -> tuple[BaseSource, KeptRows | None]:
        from gpuloader._sources.index.opening import indexable, open_index
        from gpuloader._sources.index.request import Request

        request = Request(
            *indexable(self.source, self.storage_options or {}),
            may_need=self._selection.may_need,
            casts=self._selection.casts(self.dtypes),
            row_filter=row_filter,
            counts_every_row=self.row_index is not None,
            tries_all_columns=self.columns is not None,
            skips_bad_files=self.skip_bad_files,
        )
        return open_index(self.index, request)

    def _from_settled(self) -> OpenedDataset | None:
        """Of another dataset or a cache, only the columns and the targets can be chosen."""
        if isinstance(self.source, OpenedDataset):
            (reader, targets), place = self.source, "the dataset"
        elif self.index is not None and os.path.lexists(os.path.expanduser(self.index)):
            return None  # looking for a cache would list the folder
        elif folder := _cache.only_cache_in(self.source):
            reader = cache = _cache.opened(folder)
            targets, place = cache.part_cache.manifest.targets, f"the cache {folder}"
        else:
            return None
        for each in fields(self)[3:]:
            if (value := getattr(self, each.name)) is not None and value is not False:
                raise ValueError(
                    f"{each.name}: the rows of {place} are settled; pass it to the dataset that "
                    "they come from, or use map or subset"
                )
        targets = targets if self.targets is None else tuple(name_list("targets", self.targets))
        if self.columns is None:
            return OpenedDataset(reader, targets)
        names = name_list("columns", self.columns)
        for name in names:
            if name not in reader.schema:
                raise unknown_column(name, reader.schema, "columns", place)
        names += [name for name in targets if name in reader.schema and name not in names]
        if not names:
            raise ValueError(f"no columns to load from {place}; name at least one")
        return OpenedDataset(with_only(reader, names), targets)
