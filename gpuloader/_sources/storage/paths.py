"""Finding the files at paths, globs, folders and URLs, in an order that every machine agrees on.

The files that are found for one path are called a *search*.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from gpuloader._base.progress import map_with_progress
from gpuloader._sources.storage.stores import Entry, Store, open_stores, public_url
from gpuloader._sources.storage.table_folders import refuse_table_marker, refuse_tables_around

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
# A glob, split at its slashes. The empty pattern is what remains once all of it has matched.
_Pattern: TypeAlias = tuple[str, ...]
_EVERYTHING = ("**", "*")
_WILDCARD = re.compile(r"[*?[]")
_URL_WILDCARD = re.compile(r"^[^?]*\*")  # on the web, `?` begins the query
_DOCUMENTATION = re.compile(r"(readme|licen[cs]e|notice)(\.\w+)?", re.IGNORECASE)


class FoundFile(NamedTuple):
    """One file that a search has found.

    Attributes:
        root: The folder from which the search began.
        was_named: Whether the user gave this file's own path, and not a folder or a glob.
    """

    store: Store
    entry: Entry
    root: str
    was_named: bool


class SourcePaths(NamedTuple):
    """The paths that a user passed, each with its store.

    Attributes:
        stores_and_paths: Each path's store, and the path within that store.
        names: The paths as they may be shown or stored: absolute, and with no secrets.
        is_one_path: Whether the user passed a single path, and not a list.
        options: The storage options.
    """

    stores_and_paths: list[tuple[Store, str]]
    names: list[str]
    is_one_path: bool
    options: Mapping[str, Any]


def resolve_paths(paths: Paths, options: Mapping[str, Any] | None) -> SourcePaths:
    """Open the store of each path. No file is touched."""
    path_list = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not path_list:
        raise ValueError("the list of paths is empty; pass at least one file, folder or glob")
    urls = [os.fspath(path) for path in path_list]
    options = options or {}
    stores_and_paths = open_stores(urls, options)
    names = [
        public_url(url) if store.is_remote else path
        for url, (store, path) in zip(urls, stores_and_paths, strict=True)
    ]
    is_one_path = isinstance(paths, str | os.PathLike)
    return SourcePaths(stores_and_paths, names, is_one_path, options)


def find_files(places: SourcePaths) -> list[list[FoundFile]]:
    """Return the files of each path, in natural order.

    It raises if a path has no files, or if a folder holds a table or lies inside one.
    """
    given = places.stores_and_paths
    threads = max(store.threads if store.is_remote else 1 for store, _ in given)
    starts = map_with_progress(lambda place: _search_start(*place), given, threads, "Finding files")
    searches, named_folders = [], []
    for (store, path), (start, pattern) in zip(given, starts, strict=True):
        if not start.is_folder:
            searches.append([FoundFile(store, start, os.path.dirname(path), was_named=True)])
            continue
        root = start.path.rstrip("/") or start.path
        is_glob = start.path != path
        entries = list(_walk(store, root, pattern, is_glob))
        if not entries:
            raise FileNotFoundError(f"{store.describe(path)}: no data files found")
        entries.sort(key=lambda entry: natural_order(entry.path))
        searches.append([FoundFile(store, entry, root, was_named=False) for entry in entries])
        if not is_glob:
            named_folders.append((store, root))
    refuse_tables_around(named_folders)
    return searches


def url_or_absolute(path: str | os.PathLike[str]) -> str:
    """Return a remote URL as it is, and anything else as an absolute path."""
    text = re.sub(r"^file:(//)?(?=/)", "", os.fspath(path))
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))


def would_find(source: str, path: str) -> bool:
    """Tell whether a search of the local `source` would find a file at `path`, were one there."""
    start, pattern = _search_start(Store(), source)
    if not start.is_folder or not Path(path).is_relative_to(start.path):
        return False
    *folders, name = Path(path).relative_to(start.path).parts
    patterns = {pattern}
    for folder in folders:
        patterns = _patterns_inside(_match_any(patterns, folder))
    return () in _match_any(patterns, name)


def _search_start(store: Store, path: str) -> tuple[Entry, _Pattern]:
    """Return the file or folder at which a search begins, and the pattern to look for in it.

    Names move from the end of `path` to the pattern until what is left exists. So a name that
    exists is never taken for a glob, even if it has wildcards.
    """
    wildcard = _URL_WILDCARD if store.is_http else _WILDCARD
    root = path
    pattern: _Pattern = ()
    while True:
        is_glob = wildcard.search(root)
        # A web server is not asked about a glob, or about what can only be a folder.
        if store.is_http and not is_glob and (pattern or root.endswith("/")):
            return Entry(root, is_folder=True), pattern or _EVERYTHING
        if not (store.is_http and is_glob):
            with suppress(FileNotFoundError, NotADirectoryError):
                entry = store.stat(root)
                if entry.is_folder or not pattern:
                    return entry, pattern or _EVERYTHING
        if not is_glob:
            raise store.not_found_error(path)
        root, name = os.path.split(root.rstrip("/"))
        pattern = _EVERYTHING if name == "**" and not pattern else (name, *pattern)


def _walk(store: Store, root: str, pattern: _Pattern, is_glob: bool) -> Iterator[Entry]:
    """Yield the files that match `pattern`, and all those in folders that match it.

    The folders of one depth are listed together, on threads if the store is remote.
    """
    threads = store.threads if store.is_remote else 1
    patterns_by_folder = {root: {pattern}}
    while patterns_by_folder:
        folders = list(patterns_by_folder)
        listings = map_with_progress(store.children, folders, threads, "Listing folders")
        subfolders = {}
        for folder, entries in zip(folders, listings, strict=True):
            for entry in entries:
                name = store.names_in(entry.path)[-1]
                if not is_glob:
                    refuse_table_marker(store, entry.path, name)
                remainders = _match_any(patterns_by_folder[folder], name)
                if entry.is_folder and remainders:
                    subfolders[entry.path] = _patterns_inside(remainders)
                elif () in remainders:
                    yield entry
        patterns_by_folder = subfolders


def _patterns_inside(remainders: set[_Pattern]) -> set[_Pattern]:
    """Return what to look for inside a folder. If it matched a whole pattern, that is all."""
    return {remainder or _EVERYTHING for remainder in remainders}


def _match_any(patterns: set[_Pattern], name: str) -> set[_Pattern]:
    """Return all that can remain of the patterns once they have matched `name`."""
    return {remainder for pattern in patterns for remainder in _match(pattern, name)}


def _match(pattern: _Pattern, name: str) -> Iterator[_Pattern]:
    """Yield what remains of `pattern` after each way in which its start can match `name`.

    A wildcard matches a hidden name only if it too begins with `_` or `.`.
    """
    first, rest = pattern[0], pattern[1:]
    if first == "**":
        yield from _match(rest, name)  # where `**` stands for no folder
        if not _is_hidden(name):
            yield pattern
    elif name == first:
        yield rest
    elif fnmatchcase(name, first):
        asks_for_hidden = first.startswith(("_", "."))
        if asks_for_hidden or not _is_hidden(name):
            yield rest


def _is_hidden(name: str) -> bool:
    """Tell whether a name is like `.crc` or `_SUCCESS`. A Hive folder such as `_day=3` is not."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def natural_order(path: str) -> tuple[list[int | str], str]:
    """Return a sort key that puts `part-2` before `part-10`."""
    parts = re.split(r"([0-9]+)", path)  # those at odd indices are the numbers
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path


def name_of(file: FoundFile) -> str:
    """Return the last name in a file's path, without any query of a URL."""
    return file.store.names_in(file.store.describe(file.entry.path))[-1]


def is_data(file: FoundFile) -> bool:
    """Tell whether a file may hold data. A README or a licence does only if it was named."""
    return file.was_named or not _DOCUMENTATION.fullmatch(name_of(file))
