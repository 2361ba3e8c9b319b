"""From a dataset's arguments to its reader."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from gpuloader import _cache
from gpuloader._arguments import name_list
from gpuloader._columns.selection import Selection
from gpuloader._errors import unknown_column
from gpuloader._readers import Reader, SourceReader
from gpuloader._sources import FilteredSource, RowFilter, is_stream, open_source


class Opened(NamedTuple):
    reader: Reader
    targets: tuple[str, ...]

    def opened(self) -> Opened:
        return self


@dataclass
class Recipe:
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

    def __post_init__(self) -> None:
        if not isinstance(self.storage_options, Mapping | None):
            kind = type(self.storage_options).__name__
            raise TypeError(f"storage_options must be a dict, not a {kind}")
        self._selection = Selection(self.columns, self.targets, self.rename, self.row_index)
        self._outcome: Opened | BaseException | None = None

    def opened_if_cheap(self) -> Opened | Recipe:
        return self if is_stream(self.source) else self.opened()

    def opened(self, scratch: Path | None = None) -> Opened:
        if self._outcome is None:
            try:
                self._outcome = self._from_cache() or self._from_source(scratch)
            except BaseException as error:
                # Another try would find only the rest of a generator.
                self._outcome = RuntimeError(f"opening failed ({error!r}); make a new Dataset")
                raise
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def _from_source(self, scratch: Path | None) -> Opened:
        selection, row_filter = self._selection, None
        if self.filter is not None:
            row_filter = RowFilter(self.filter)
        source, names = open_source(
            self.source,
            selection.may_need,
            row_filter,
            self.storage_options or {},
            self.row_index is not None,
            selection.casts(self.dtypes),
            scratch,
        )
        selected, targets = selection.resolve(
            source, names, self.dtypes, self.fill_null, self.null_masks
        )
        coarse = {each.path[0] for each in selected if each.field.unit not in (None, "ns")}
        if row_filter:
            source = FilteredSource(source, row_filter)
        source.narrow([each.path for each in selected], coarse)
        return Opened(SourceReader(source, selected, self.row_index), targets)

    def _from_cache(self) -> Opened | None:
        if not (folder := _cache.only_cache_in(self.source)):
            return None
        for each in fields(self)[3:]:
            if (value := getattr(self, each.name)) is not None and value is not False:
                raise ValueError(
                    f"{each.name}: {folder} is a cache, whose rows are settled; pass it to the "
                    "dataset that is cached, or use map or subset"
                )
        reader = _cache.opened(folder)
        stored = reader.shelf.manifest.targets
        targets = stored if self.targets is None else tuple(name_list("targets", self.targets))
        if self.columns is None:
            return Opened(reader, targets)
        names = name_list("columns", self.columns)
        for name in names:
            if name not in reader.schema:
                raise unknown_column(name, reader.schema, "columns", str(folder))
        names += [name for name in targets if name in reader.schema and name not in names]
        return Opened(reader.only(names), targets)
