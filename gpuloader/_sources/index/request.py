"""What a dataset asks of an index, and the checks that a stored index can provide it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeVar

from gpuloader._base.errors import DataError
from gpuloader._sources.bad_files import BadFile
from gpuloader._sources.file_source import FileSource, IsWanted, ScanResult
from gpuloader._sources.index.archive import IndexReader
from gpuloader._sources.parquet.opening import OpenedParquetFiles
from gpuloader._sources.row_filter import RowFilter
from gpuloader._sources.storage.paths import SourcePaths
from gpuloader._table import Item

ReadResult = TypeVar("ReadResult", OpenedParquetFiles, ScanResult)


@dataclass(frozen=True)
class IndexRequest:
    """The arguments of a dataset that decide how its index is built, and which index suits it.

    Attributes:
        places: The paths that the user passed.
        format_source: The source of a class of `gpuloader.formats`, if the user passed one.
            Otherwise the files' suffixes decide the format.
        may_need: Whether the dataset may load the column of a given name.
        casts: The types that the user asked for, by column.
        counts_every_row: Whether the files that the filter rules out are needed, to number rows.
        tries_all_columns: Whether to try to index the columns that this dataset leaves out too.
    """

    places: SourcePaths
    format_source: FileSource | None
    may_need: IsWanted
    casts: Mapping[str, Item]
    row_filter: RowFilter | None
    counts_every_row: bool
    tries_all_columns: bool
    skips_bad_files: bool

    def is_wanted(self, name: str) -> bool:
        return self.may_need(name) or self.is_filtered_on(name)

    def is_filtered_on(self, name: str) -> bool:
        return self.row_filter is not None and self.row_filter.may_need(name)

    def read_columns_to_index(
        self, read: Callable[[IsWanted], ReadResult]
    ) -> tuple[ReadResult, IsWanted]:
        """Call `read` for the columns to index, and return its result and that choice of columns.

        With `tries_all_columns` those are all the columns, unless one that this dataset leaves out
        makes a file fail. Otherwise they are the wanted ones.
        """
        with_all = None
        if self.tries_all_columns:
            with suppress(DataError):  # an error with any other cause is raised again below
                with_all = read(_any_column)
        if with_all and not with_all.bad_files:
            return with_all, _any_column
        with_wanted = read(self.is_wanted)
        if with_all and _file_names(with_all.bad_files) == _file_names(with_wanted.bad_files):
            return with_all, _any_column
        return with_wanted, self.is_wanted

    def to_json(self) -> dict[str, Any]:
        """Return the entries of the manifest that record this request."""
        row_filter = None
        if self.row_filter:
            row_filter = {
                "text": str(self.row_filter),
                "constants": self.row_filter.digest_of_constants(),
            }
        return {
            "sources": self.places.names,
            "by_suffix": not self.format_source,
            "filter": row_filter,
        }

    def require_match(self, reader: IndexReader) -> None:
        """Raise an error unless the index was made for these paths, this format and this filter."""
        requested = self.to_json()
        _require_same_sources(reader, requested["sources"])
        _require_same_format(reader, self.format_source)
        _require_same_filter(reader, requested["filter"])


def _require_same_sources(reader: IndexReader, sources: list[str]) -> None:
    for stored, requested in zip_longest(reader.manifest["sources"], sources):
        if stored != requested:
            raise reader.mismatch_error(
                f"was made for another source: it has {stored or 'no further path'} where "
                f"this dataset has {requested or 'no further path'}"
            )


def _require_same_format(reader: IndexReader, format_source: FileSource | None) -> None:
    manifest = reader.manifest
    stored = _describe_format(manifest["format"], manifest["options"])
    if format_source:
        name = format_source.suffixes[0]
        options = format_source.options()
        if manifest["format"] != name or manifest["options"] != options:
            requested = _describe_format(name, options)
            raise reader.mismatch_error(f"was made for {stored}, not for {requested}")
    elif not manifest["by_suffix"]:
        raise reader.mismatch_error(f"was made for a class of gpuloader.formats, {stored}")


def _require_same_filter(reader: IndexReader, row_filter: Mapping[str, str] | None) -> None:
    if reader.manifest["filter"] == row_filter:
        return
    stored = _describe_filter(reader.manifest["filter"])
    requested = _describe_filter(row_filter)
    if requested == stored:  # they differ in constants that the text leaves out
        requested = "other values in it"
    raise reader.mismatch_error(f"was made with {stored}, and this dataset has {requested}")


def require_columns(reader: IndexReader, is_wanted: IsWanted) -> None:
    """Raise an error if the index was built without a wanted column."""
    for name in reader.manifest["left_out"]:
        if is_wanted(name):
            raise reader.mismatch_error(f"was built without the column {name!r}")


def require_filter_types(reader: IndexReader, types: Mapping[str, str]) -> None:
    """Raise an error unless the index's filter read its columns as these types.

    Casts can change how a column is parsed, and with that the rows that the filter keeps.
    """
    for name, stored in reader.manifest["filter_types"].items():
        if types.get(name) != stored:
            raise reader.mismatch_error(
                f"was made with other dtypes: its filter read {name!r} as {stored}, and this "
                f"dataset's would read it as {types.get(name)}"
            )


def unindexed_columns(names: Iterable[str], is_indexed: IsWanted) -> list[str]:
    """Return those of `names` that the index leaves out, in order and without repeats."""
    return [name for name in dict.fromkeys(names) if not is_indexed(name)]


def _file_names(bad_files: list[BadFile]) -> list[str]:
    return [file.name for file in bad_files]


def _any_column(name: str) -> bool:
    return True


def _describe_format(name: str, options: Mapping[str, Any]) -> str:
    return f"{name} with {json.dumps(options, sort_keys=True)}"


def _describe_filter(row_filter: Mapping[str, str] | None) -> str:
    if row_filter is None:
        return "no filter"
    on_one_line = " ".join(row_filter["text"].split())
    return f"the filter {on_one_line}"
