"""From paths, globs, folders and URLs to files, in an order that every machine agrees on."""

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
from gpuloader._sources.storage.table_folders import refuse_table_mark, refuse_tables_around

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_Pattern: TypeAlias = tuple[str, ...]
_EVERYTHING = ("**", "*")
_PAPERWORK = re.compile(r"(readme|licen[cs]e|notice)(\.\w+)?", re.IGNORECASE)


class FoundFiles(NamedTuple):
    """A file, and the folder from which the search for it began."""

    store: Store
    entry: Entry
    root: str
    was_named: bool


class Places(NamedTuple):
    """The paths that a user passed. `names` are absolute, and have no secrets."""

    stores_and_paths: list[tuple[Store, str]]
    names: list[str]
    is_one_path: bool
    options: Mapping[str, Any]


def places_of(paths: Paths, options: Mapping[str, Any] | None) -> Places:
    """No file is touched."""
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not listed:
        raise ValueError("the list of paths is empty; pass at least one file, folder or glob")
    urls = [os.fspath(path) for path in listed]
    opened = open_stores(urls, options or {})
    names = [
        public_url(url) if store.is_remote else path
        for url, (store, path) in zip(urls, opened, strict=True)
    ]
    return Places(opened, names, listed is not paths, options or {})


def find_files(given: Places) -> list[list[FoundFiles]]:
    """For each path, its files in order."""
    places = given.stores_and_paths
    threads = max(store.threads if store.is_remote else 1 for store, _ in places)
    starts = map_with_progress(lambda place: _start(*place), places, threads, "Finding files")
    found, folders = [], []
    for (store, path), (start, pattern) in zip(places, starts, strict=True):
        if not start.is_folder:
            found.append([FoundFiles(store, start, os.path.dirname(path), True)])
            continue
        root = start.path.rstrip("/") or start.path
        is_glob = start.path != path
        entries = sorted(_walk(store, root, pattern, is_glob), key=lambda e: natural_order(e.path))
        folders += [] if is_glob else [(store, root)]
        if not entries:
            raise FileNotFoundError(f"{store.describe(path)}: no data files found")
        found.append([FoundFiles(store, entry, root, False) for entry in entries])
    refuse_tables_around(folders)
    return found


def url_or_absolute(path: str | os.PathLike[str]) -> str:
    """A remote URL as it is, and anything else as an absolute path."""
    local = re.sub(r"^file:(//)?(?=/)", "", os.fspath(path))
    return local if "://" in local else os.path.abspath(os.path.expanduser(local))


def would_find(source: str, path: str) -> bool:
    """Whether a search of the local `source` would find a file at `path`, if there were one."""
    start, pattern = _start(Store(), source)
    if not start.is_folder or not Path(path).is_relative_to(start.path):
        return False
    patterns = {pattern}
    *folders, name = Path(path).relative_to(start.path).parts
    for folder in folders:
        patterns = {rest or _EVERYTHING for each in patterns for rest in _after(each, folder)}
    return any(() in _after(each, name) for each in patterns)


def _start(store: Store, path: str) -> tuple[Entry, _Pattern]:
    """Where to begin, and what to look for there. A name that exists is never a pattern."""
    wildcard = re.compile(r"^[^?]*\*" if store.is_http else r"[*?[]")
    root, pattern = path, _Pattern()
    while True:
        is_glob = wildcard.search(root)
        if store.is_http and not is_glob and (pattern or root.endswith("/")):
            return Entry(root, True), pattern or _EVERYTHING
        with suppress(FileNotFoundError, NotADirectoryError):
            if not (store.is_http and is_glob):
                entry = store.stat(root)
                if entry.is_folder or not pattern:
                    return entry, pattern or _EVERYTHING
        if not is_glob:
            raise store.missing(path)
        root, name = os.path.split(root.rstrip("/"))
        pattern = _EVERYTHING if name == "**" and not pattern else (name, *pattern)


def _walk(store: Store, root: str, pattern: _Pattern, is_glob: bool) -> Iterator[Entry]:
    """The files that match, and all those in folders that match."""
    level = {root: {pattern}}
    while level:
        threads = store.threads if store.is_remote else 1
        listings = map_with_progress(store.children, list(level), threads, "Listing folders")
        above, level = level, {}
        for patterns, entries in zip(above.values(), listings, strict=True):
            for entry in entries:
                name = store.names_in(entry.path)[-1]
                if not is_glob:
                    refuse_table_mark(store, entry.path, name)
                rests = {rest for each in patterns for rest in _after(each, name)}
                if entry.is_folder and rests:
                    level[entry.path] = {rest or _EVERYTHING for rest in rests}
                elif () in rests:
                    yield entry


def _after(pattern: _Pattern, name: str) -> Iterator[_Pattern]:
    """What is left of `pattern` once it has matched `name`. No wildcard stands for `_SUCCESS`."""
    first, rest = pattern[0], pattern[1:]
    if first == "**":
        yield from _after(rest, name)
        if not _is_bookkeeping(name):
            yield pattern
    elif name == first or (
        fnmatchcase(name, first) and (first.startswith(("_", ".")) or not _is_bookkeeping(name))
    ):
        yield rest


def _is_bookkeeping(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def natural_order(path: str) -> tuple[list[int | str], str]:
    """`part-2` before `part-10`."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path


def name_of(file: FoundFiles) -> str:
    return file.store.names_in(file.store.describe(file.entry.path))[-1]


def is_data(file: FoundFiles) -> bool:
    return file.was_named or not _PAPERWORK.fullmatch(name_of(file))
