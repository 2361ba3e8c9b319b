"""The parts of an index that every format has: files, bad files, and the rows a filter keeps."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._sources.bad_files import BadFile, format_bad_files, warn_of_skipped
from gpuloader._sources.filtered import KeptRows
from gpuloader._sources.index.archive import IndexReader, IndexWriter
from gpuloader._sources.storage.file import File
from gpuloader._sources.storage.paths import FoundFile, SourcePaths
from gpuloader._sources.storage.stores import Entry, Store
from gpuloader._table import Array

_NO_CHECKSUM = -1
_SLASH_AFTER_HOST = re.compile(r"(?<![:/])/")  # any but the two of "://"

AnyFile = TypeVar("AnyFile", bound=File)


@dataclass(frozen=True, eq=False, repr=False)
class _VersionPlaceholder:
    """Stands for a value in a file's version that JSON has no type for, such as a datetime.

    It equals the original and has the same repr, which matters because cache keys include that.
    """

    original_str: str
    original_repr: str

    def __eq__(self, other: object) -> bool:
        return str(other) == self.original_str

    def __str__(self) -> str:
        return self.original_str

    def __repr__(self) -> str:
        return self.original_repr


def save_files(
    writer: IndexWriter, places: SourcePaths, files: Sequence[File], more_columns: Mapping[str, Any]
) -> None:
    """Store the files' paths, versions and Hive keys, and `more_columns` with a row for each file.

    A URL's password and signature are left out. Loading takes them from the dataset's own paths,
    which are the index's "sources".
    """
    source_by_place = {place: number for number, place in enumerate(places.stores_and_paths)}
    source_by_store = {store: number for (store, _), number in source_by_place.items()}
    sources: list[int] = []
    paths: list[bytes | None] = []
    for file in files:
        source = source_by_place.get((file.store, file.path))
        if source is not None:  # the user named this very file
            sources.append(source)
            paths.append(None)
        else:
            sources.append(source_by_store[file.store])
            path = file.path.removeprefix(_url_origin(file.store, file.path))
            paths.append(os.fsencode(path))

    encoder = json.JSONEncoder(default=lambda value: {"text": str(value), "repr": repr(value)})
    columns = {
        "source": pa.array(sources, pa.int64()),
        "path": pa.array(paths, pa.large_binary()),
        "version": pa.array([encoder.encode(file.version) for file in files], pa.large_string()),
    }
    writer.add_table("files.arrow", {**columns, **more_columns})
    keys = {
        name: pa.array([file.keys[name].as_py() for file in files], key.type)
        for name, key in files[0].keys.items()
    }
    writer.add_table("keys.arrow", keys)


def load_files(
    reader: IndexReader, places: SourcePaths, file_class: type[AnyFile]
) -> tuple[list[AnyFile], pa.Table]:
    """Return the indexed files, and the table that has a row for each. No file is touched."""
    table = reader.read_table("files.arrow")
    origins = [_url_origin(store, path) for store, path in places.stores_and_paths]
    # `to_numpy().tolist()` makes no Arrow scalar for each value, as `to_pylist` may.
    sources = table["source"].to_numpy().tolist()
    stored_paths = table["path"].to_numpy().tolist()
    versions = _parse_versions(table["version"].to_numpy().tolist())
    hive_keys = _hive_keys_by_file(reader.read_table("keys.arrow"), len(table))

    files = []
    for source, stored_path, version, keys in zip(
        sources, stored_paths, versions, hive_keys, strict=True
    ):
        store, path = places.stores_and_paths[source]
        if stored_path is not None:
            path = origins[source] + os.fsdecode(stored_path)
        found = FoundFile(store, Entry(path, False, version), root="", was_named=False)
        file = file_class(found, keys)
        file.index = reader.name
        files.append(file)
    return files, table


def _url_origin(store: Store, path: str) -> str:
    """Return the start of a path on the web, with the host and any password, or else ""."""
    if not store.is_http:
        return ""
    return _SLASH_AFTER_HOST.split(path, maxsplit=1)[0]


def _parse_versions(texts: list[str]) -> list[dict[str, Any]]:
    json_array = f"[{','.join(texts)}]"  # one call is far faster than one for each file
    versions = json.loads(json_array)
    if '"repr"' in json_array:
        for version in versions:
            for name, value in version.items():
                if isinstance(value, dict):
                    version[name] = _VersionPlaceholder(value["text"], value["repr"])
    return versions


def _hive_keys_by_file(table: pa.Table, file_count: int) -> list[dict[str, pa.Scalar]]:
    """Return each file's Hive keys. Files with equal keys share one dict."""
    if not table.num_columns:
        return list(repeat({}, file_count))
    rows = list(zip(*[column.to_pylist() for column in table.columns], strict=True))
    # Arrow scalars are slow to make, so they are made only for one example of each distinct row.
    example_by_row = dict(zip(rows, range(file_count), strict=True))
    examples = table.take(list(example_by_row.values()))
    scalar_rows = zip(*examples.columns, strict=True)
    keys_by_row = {
        row: dict(zip(table.column_names, scalars, strict=True))
        for row, scalars in zip(example_by_row, scalar_rows, strict=True)
    }
    return [keys_by_row[row] for row in rows]


def save_bad_files(writer: IndexWriter, bad_files: list[BadFile]) -> None:
    if bad_files:
        writer.manifest["bad_files"] = [[file.name, file.message] for file in bad_files]


def report_bad_files(reader: IndexReader, skips_bad_files: bool) -> None:
    """Raise or warn if the index lacks bad files, so that not only its builder hears of them."""
    with reader.reporting_damage():
        stored = reader.manifest.get("bad_files", ())
        bad_files = [BadFile(name, message) for name, message in stored]
    if bad_files and not skips_bad_files:
        raise DataError(
            f"the index {reader.name} lacks files that could not be opened when it was built; "
            "pass skip_bad_files=True, or mend them and delete the index:"
            + format_bad_files(bad_files)
        )
    warn_of_skipped(bad_files, f" when the index {reader.name} was built")


def save_kept_rows(writer: IndexWriter, kept: KeptRows) -> None:
    """Store how many rows of each partition the filter keeps, and the checksums of which."""
    partitions = range(len(kept.rows))
    checksums = [kept.checksums.get(partition, _NO_CHECKSUM) for partition in partitions]
    columns = {"rows": np.array(kept.rows, np.int64), "checksum": np.array(checksums, np.int64)}
    writer.add_table("filter.arrow", columns)


def load_kept_rows(reader: IndexReader, partitions: Array) -> KeptRows | None:
    """Return what the filter keeps of these stored partitions, or None if there is no filter."""
    if reader.manifest["filter"] is None:
        return None
    table = reader.read_table("filter.arrow")
    rows = table["rows"].to_numpy()[partitions].tolist()
    stored = table["checksum"].to_numpy()[partitions].tolist()
    checksums = {index: checksum for index, checksum in enumerate(stored) if checksum >= 0}
    return KeptRows(rows, checksums)
