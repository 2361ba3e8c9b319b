"""Choosing the source for some paths, by the names of their files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from gpuloader._base.errors import DataError
from gpuloader._sources.base import BaseSource
from gpuloader._sources.file_source import FileSource, IsWanted
from gpuloader._sources.image_folder import ImageSource, is_mostly_images
from gpuloader._sources.parquet.footers import PARQUET_NAME
from gpuloader._sources.parquet.opening import open_parquet
from gpuloader._sources.row_filter import RowFilter
from gpuloader._sources.splits import warn_of_splits
from gpuloader._sources.storage.file import File
from gpuloader._sources.storage.hugging_face_folders import without_leftovers
from gpuloader._sources.storage.paths import (
    FoundFile,
    Paths,
    SourcePaths,
    find_files,
    is_data,
    name_of,
    resolve_paths,
)

# One file of each format, by the format's source class. None stands for Parquet.
_FileByFormat: TypeAlias = dict[type[FileSource] | None, FoundFile]
_PARQUET_MAGIC = (b"PAR1", b"PARE")  # with a plain footer, and with an encrypted one


def open_files(
    paths: Paths,
    options: Mapping[str, Any],
    is_wanted: IsWanted,
    row_filter: RowFilter | None,
    counts_every_row: bool,
    skips_bad_files: bool = False,
) -> BaseSource:
    """Find the files at `paths`, and return a source of their format.

    The arguments are those of `open_source`. A `FileSource` is returned before its scan, so it has
    no rows yet.
    """
    places = resolve_paths(paths, options)
    searches = find_data(places)
    source: BaseSource
    if is_image_folder(searches, places.is_one_path):
        source = ImageSource(searches[0])
    elif source_class := format_of(searches):
        source = source_class(searches)
    else:
        source = open_parquet(
            searches, places.is_one_path, is_wanted, row_filter, counts_every_row, skips_bad_files
        )
    warn_of_splits(places, source)
    return source


def find_data(places: SourcePaths) -> list[list[FoundFile]]:
    """Return each path's files, without those that Hugging Face keeps beside its data."""
    return list(map(without_leftovers, find_files(places)))


def is_image_folder(searches: list[list[FoundFile]], is_one_path: bool) -> bool:
    """Tell whether a single path was given, and holds mostly images and no Parquet."""
    return is_one_path and not _has_parquet_name(searches[0]) and is_mostly_images(searches[0])


def format_of(searches: list[list[FoundFile]]) -> type[FileSource] | None:
    """Return the source class for the files, or None for Parquet. Mixed formats are an error."""
    examples: _FileByFormat = {}
    for search in searches:
        examples |= _formats_in(search)
    if len(examples) > 1:
        first, second, *_ = (file.store.describe(file.entry.path) for file in examples.values())
        raise DataError(
            f"{first} and {second} are in different formats; choose one with a glob such as "
            "'*.csv', or load them separately; if only their suffixes differ, name the format with "
            "a class of gpuloader.formats"
        )
    return next(iter(examples))


def file_formats() -> list[type[FileSource]]:
    """Return the formats that are recognised by suffix. A new `FileSource` must be listed here."""
    from gpuloader._sources.arrow_ipc import ArrowIpcSource  # these are slow to import
    from gpuloader._sources.text.csv import CsvSource
    from gpuloader._sources.text.json_lines import JsonLinesSource
    from gpuloader._sources.text.lines import LinesSource

    return [CsvSource, JsonLinesSource, LinesSource, ArrowIpcSource]


def _formats_in(search: list[FoundFile]) -> _FileByFormat:
    """Return one file of each format among one path's files.

    If there is any Parquet, the other files are taken for notes about it, and are ignored. Files
    named `.json` count as JSON Lines only if there is no other format.
    """
    parquet_only: _FileByFormat = {None: search[0]}
    if _has_parquet_name(search):
        return parquet_only

    from gpuloader._sources.text.json_lines import JsonLinesSource
    from gpuloader._sources.text.json_suffix import is_named_json, warn_if_json_lines

    source_classes = file_formats()
    examples: _FileByFormat = {}
    json_files, unclaimed_files = [], []
    for file in filter(is_data, search):
        claimants = (candidate for candidate in source_classes if candidate.claims(file))
        if source_class := next(claimants, None):
            examples.setdefault(source_class, file)
        elif is_named_json(file):
            json_files.append(file)
        else:
            unclaimed_files.append(file)

    if not examples and not json_files:
        return parquet_only
    if any(map(_has_parquet_magic, [*unclaimed_files, *json_files[:1]])):
        return parquet_only
    if not examples:
        return {JsonLinesSource: json_files[0]}
    if json_files:
        warn_if_json_lines(json_files)
    return examples


def _has_parquet_name(search: list[FoundFile]) -> bool:
    return any(PARQUET_NAME.search(name_of(file)) for file in search)


def _has_parquet_magic(found: FoundFile) -> bool:
    """Tell Parquet by its first bytes, since Hive writes it with no suffix."""
    file = File(found, {})
    return file.read(0, min(file.size, 4)) in _PARQUET_MAGIC
