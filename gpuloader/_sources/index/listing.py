"""The part of an index that every format has: the files, and the rows that a filter keeps."""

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

from gpuloader._sources.filtered import KeptRows
from gpuloader._sources.index.archive import Archive, Draft
from gpuloader._sources.storage.file import File
from gpuloader._sources.storage.paths import FoundFiles, Places
from gpuloader._sources.storage.stores import Entry, Store
from gpuloader._table import Array

AnyFile = TypeVar("AnyFile", bound=File)


@dataclass(frozen=True, eq=False, repr=False)
class _Stamp:
    """Stands for a part of a file's version that JSON has no type for, such as a datetime."""

    text: str
    spelling: str  # a cache's key has it

    def __eq__(self, other: object) -> bool:
        return str(other) == self.text

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return self.spelling


def save_files(
    draft: Draft, places: Places, files: Sequence[File], more: Mapping[str, Any]
) -> None:
    """A URL's password and signature are left out. They come from the dataset's own paths."""
    named = {place: number for number, place in enumerate(places.stores_and_paths)}
    by_store = {store: number for (store, _), number in named.items()}
    sources, paths = [], list[bytes | None]()
    for file in files:
        number = named.get((file.store, file.path))
        sources.append(by_store[file.store] if number is None else number)
        path = file.path.removeprefix(_origin(file.store, file.path))
        paths.append(os.fsencode(path) if number is None else None)
    encoder = json.JSONEncoder(default=lambda value: {"text": str(value), "repr": repr(value)})
    columns = {
        "source": pa.array(sources, pa.int64()),
        "path": pa.array(paths, pa.large_binary()),
        "version": pa.array([encoder.encode(file.version) for file in files], pa.large_string()),
    }
    draft.add_table("files.arrow", {**columns, **more})
    keys = {
        name: pa.array([file.keys[name].as_py() for file in files], key.type)
        for name, key in files[0].keys.items()
    }
    draft.add_table("keys.arrow", keys)


def load_files(
    archive: Archive, places: Places, kind: type[AnyFile]
) -> tuple[list[AnyFile], pa.Table]:
    """The files, and their table. No file is touched."""
    table, files = archive.table("files.arrow"), []
    origins = [_origin(store, path) for store, path in places.stores_and_paths]
    for source, stored, version, keys in zip(
        table["source"].to_numpy().tolist(),
        table["path"].to_numpy().tolist(),
        _versions(table["version"].to_numpy().tolist()),
        _keys(archive.table("keys.arrow"), len(table)),
        strict=True,
    ):
        store, path = places.stores_and_paths[source]
        if stored is not None:
            path = origins[source] + os.fsdecode(stored)
        file = kind(FoundFiles(store, Entry(path, False, version), "", False), keys)
        file.index = archive.name
        files.append(file)
    return files, table


def _origin(store: Store, path: str) -> str:
    """On the web, a path begins with the host and any password."""
    return re.split(r"(?<![:/])/", path, maxsplit=1)[0] if store.is_http else ""


def _versions(texts: list[str]) -> list[dict[str, Any]]:
    joined = f"[{','.join(texts)}]"  # one call is far faster than one for each
    versions = json.loads(joined)
    for version in versions if '"repr"' in joined else ():
        for name, value in version.items():
            if isinstance(value, dict):
                version[name] = _Stamp(value["text"], value["repr"])
    return versions


def _keys(table: pa.Table, files: int) -> list[dict[str, pa.Scalar]]:
    """Files with equal keys share one dict."""
    columns = [column.to_pylist() for column in table.columns]
    rows = list(zip(*columns, strict=True) if columns else repeat((), files))
    examples = dict(zip(rows, range(files), strict=True))
    distinct = table.take(list(examples.values())).columns if columns else []
    keys = {
        row: dict(zip(table.column_names, scalars, strict=True))
        for row, *scalars in zip(examples, *distinct, strict=True)
    }
    return [keys[row] for row in rows]


def save_kept(draft: Draft, kept: KeptRows) -> None:
    checksums = [kept.checksums.get(index, -1) for index in range(len(kept.rows))]
    columns = {"rows": np.array(kept.rows, np.int64), "checksum": np.array(checksums, np.int64)}
    draft.add_table("filter.arrow", columns)


def load_kept(archive: Archive, partitions: Array) -> KeptRows | None:
    """For these of the stored partitions."""
    if archive.manifest["filter"] is None:
        return None
    table = archive.table("filter.arrow")
    rows, checksums = (table[name].to_numpy()[partitions].tolist() for name in ("rows", "checksum"))
    return KeptRows(rows, {index: value for index, value in enumerate(checksums) if value >= 0})
