"""Which format some paths have, going by their files' names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gpuloader._base.errors import DataError
from gpuloader._sources.base import BaseSource
from gpuloader._sources.image_folder import ImageSource, is_mostly_images
from gpuloader._sources.indexed import FileSource, IsWanted
from gpuloader._sources.parquet.footers import PARQUET_NAME
from gpuloader._sources.parquet.opening import open_parquet
from gpuloader._sources.row_filter import RowFilter
from gpuloader._sources.splits import warn_of_splits
from gpuloader._sources.storage.file import File
from gpuloader._sources.storage.paths import (
    FoundFiles,
    Paths,
    Places,
    find_files,
    is_data,
    name_of,
    places_of,
)
from gpuloader._sources.storage.saved import without_leftovers


def open_files(
    paths: Paths,
    options: Mapping[str, Any],
    is_wanted: IsWanted,
    row_filter: RowFilter | None,
    counts_every_row: bool,
    skips_bad_files: bool = False,
) -> BaseSource:
    places = places_of(paths, options)
    searches, is_one_path = find_data(places), places.is_one_path
    source: BaseSource
    if is_image_folder(searches, is_one_path):
        source = ImageSource(searches[0])
    elif source_class := format_of(searches):
        source = source_class(searches)
    else:
        source = open_parquet(
            searches, is_one_path, is_wanted, row_filter, counts_every_row, skips_bad_files
        )
    warn_of_splits(places, source)
    return source


def find_data(places: Places) -> list[list[FoundFiles]]:
    return list(map(without_leftovers, find_files(places)))


def is_image_folder(searches: list[list[FoundFiles]], is_one_path: bool) -> bool:
    return is_one_path and not _names_parquet(searches[0]) and is_mostly_images(searches[0])


def format_of(searches: list[list[FoundFiles]]) -> type[FileSource] | None:
    """None is Parquet."""
    examples: dict[Any, FoundFiles] = {}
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
    from gpuloader._sources.arrow_ipc import ArrowIpcSource  # these are slow to import
    from gpuloader._sources.text.csv import CsvSource
    from gpuloader._sources.text.json_lines import JsonLinesSource
    from gpuloader._sources.text.lines import LinesSource

    return [CsvSource, JsonLinesSource, LinesSource, ArrowIpcSource]


def _formats_in(search: list[FoundFiles]) -> dict[type[FileSource] | None, FoundFiles]:
    """A file of each. None is Parquet, beside which other files are taken for notes."""
    if _names_parquet(search):
        return {None: search[0]}

    from gpuloader._sources.text.json_lines import JsonLinesSource
    from gpuloader._sources.text.json_suffix import is_named_json, warn_if_lines

    formats: dict[type[FileSource] | None, FoundFiles] = {}
    classes, named_json, unclaimed = file_formats(), [], []
    for file in filter(is_data, search):
        if source_class := next((each for each in classes if each.claims(file)), None):
            formats.setdefault(source_class, file)
        elif is_named_json(file):
            named_json.append(file)
        else:
            unclaimed.append(file)

    if not (formats or named_json) or any(map(_is_parquet, [*unclaimed, *named_json[:1]])):
        return {None: search[0]}
    if formats and named_json:
        warn_if_lines(named_json)
    return formats or {JsonLinesSource: named_json[0]}


def _names_parquet(search: list[FoundFiles]) -> bool:
    return any(PARQUET_NAME.search(name_of(file)) for file in search)


def _is_parquet(found: FoundFiles) -> bool:
    """Hive writes it with no suffix."""
    file = File(found, {})
    return file.read(0, min(file.size, 4)) in (b"PAR1", b"PARE")
