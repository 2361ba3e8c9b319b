"""Telling the folders of Delta Lake, Iceberg and Hudi tables from plain ones.

Such a folder keeps the files of old versions too, so its files are not the table's rows.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpuloader._base.errors import DataError
from gpuloader._base.progress import map_with_progress
from gpuloader._sources.storage.stores import RefusedError, Store

DELTA, ICEBERG, HUDI = "Delta Lake", "Iceberg", "Hudi"
ICEBERG_METADATA = re.compile(r"(^|/)(v\d+|\d+-[\w-]+)(\.gz)?\.metadata\.json$")


class _Marker(NamedTuple):
    """What identifies a table format: a file that is always in its folder of metadata."""

    kind: str
    file_pattern: re.Pattern[str]


# By the name of the folder in which the format keeps its metadata.
_MARKERS = {
    "_delta_log": _Marker(DELTA, re.compile(r"/\d{20}\.[^/]+$")),
    "metadata": _Marker(ICEBERG, ICEBERG_METADATA),
    ".hoodie": _Marker(HUDI, re.compile(r"/hoodie\.properties$")),
}


class TableFolderError(DataError):
    """A search for plain files has met a table in the format `kind`, whose folder is `root`."""

    kind: str
    root: str


def refuse_table_marker(store: Store, path: str, name: str) -> None:
    """Raise if a file or folder that a search has found belongs to a table's metadata."""
    if name in ("_delta_log", ".hoodie"):
        raise _table_error(store, _MARKERS[name].kind, os.path.dirname(path))
    if name.endswith(".metadata.json") and ICEBERG_METADATA.search(name):
        root, folder = os.path.split(os.path.dirname(path))
        if folder == "metadata":
            raise _table_error(store, ICEBERG, root)


def refuse_tables_around(folders: Iterable[tuple[Store, str]]) -> None:
    """Raise if any of the folders lies inside a table."""
    ancestors = dict.fromkeys(
        (store, ancestor) for store, folder in folders for ancestor in _ancestors(store, folder)
    )
    probes = [(store, ancestor, name) for store, ancestor in ancestors for name in _MARKERS]
    threads = max((store.threads for store, _ in ancestors if store.is_remote), default=1)
    results = map_with_progress(lambda probe: _has_marker(*probe), probes, threads, None)
    for (store, ancestor, name), has_marker in zip(probes, results, strict=True):
        if has_marker:
            raise _table_error(store, _MARKERS[name].kind, ancestor)


def _ancestors(store: Store, folder: str) -> Iterator[str]:
    """Return the folders above `folder`, nearest first.

    The last is a bucket, a web server or a folder in the disk's root.
    """
    names = (folder if store.is_remote else os.path.realpath(folder)).split("/")
    if store.is_http:
        fewest_names = 3  # "https:", "" and the host
    elif folder.startswith("/"):
        fewest_names = 2  # "" and a folder
    else:
        fewest_names = 1  # the bucket
    return ("/".join(names[:count]) for count in reversed(range(fewest_names, len(names))))


def _has_marker(store: Store, folder: str, name: str) -> bool:
    """Tell whether `folder` has a subfolder `name` that holds a table's metadata."""
    path = f"{folder}/{name}"
    try:
        # Asked to list a folder that is not there, s3fs lists the whole of its parent.
        if not store.is_http and not store.stat(path).is_folder:
            return False
        entries = store.children(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError, RefusedError):
        return False
    return any(_MARKERS[name].file_pattern.search(entry.path) for entry in entries)


def _table_error(store: Store, kind: str, root: str) -> TableFolderError:
    remedy = {
        DELTA: "pass that folder alone to Dataset, with no index, and choose rows with filter=",
        ICEBERG: "pass its Table or current metadata file to Dataset, with no index, and choose "
        "rows with filter=",
        HUDI: "export its rows to Parquet",
    }[kind]
    error = TableFolderError(
        f"{store.describe(root)} is a table in {kind} format, whose files include deleted rows; "
        f"{remedy}. A glob or a list of files takes the files as they are"
    )
    error.kind = kind
    error.root = root
    return error
