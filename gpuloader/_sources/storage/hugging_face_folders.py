"""Picking the data files out of folders that Hugging Face's `datasets` has written.

Such a folder keeps caches and stale files beside its data. `save_to_disk` lists a dataset's files
in `state.json`, and its splits in `dataset_dict.json`.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from gpuloader._base.errors import DataError, one_line
from gpuloader._sources.storage.file import File
from gpuloader._sources.storage.paths import FoundFile
from gpuloader._sources.storage.stores import Entry

_STATE = "state.json"
_INFO = "dataset_info.json"
_SPLITS = "dataset_dict.json"
_MAP_CACHE = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
_BAD_JSON_ERRORS = (ValueError, LookupError, TypeError, RecursionError)


def without_leftovers(search: list[FoundFile]) -> list[FoundFile]:
    """Return a search's files, with each such folder giving only its data, in its own order."""
    first = search[0]
    markers = (_STATE, _INFO, _SPLITS)
    if first.was_named or not any(file.entry.path.endswith(markers) for file in search):
        return search
    if data_files := list(_data_in(first.root.rstrip("/"), search)):
        return data_files
    raise FileNotFoundError(f"{first.store.describe(first.root)}: no data files found")


def _data_in(folder: str, found: list[FoundFile]) -> Iterator[FoundFile]:
    """Yield the data files among `found`, which are all the files in `folder` at any depth."""
    store = found[0].store
    found_by_child: dict[str, list[FoundFile]] = defaultdict(list)  # by the child's path
    for file in found:
        child = file.entry.path[len(folder) + 1 :].partition("/")[0]
        found_by_child[f"{folder}/{child}"].append(file)
    child_names = {path: store.names_in(path)[-1] for path in found_by_child}
    files = {}  # the children that are files, by name
    for path, name in child_names.items():
        first = found_by_child[path][0]
        if first.entry.path == path:
            files[name] = first

    if _STATE in files and (listed_names := _names_in_state(files)) is not None:
        yield from _listed_files(folder, listed_names, files)
        return
    if _SPLITS in files:
        splits = _read_split_names(folder, files[_SPLITS])
        child_names = {path: name for path, name in child_names.items() if name in splits}
    elif _has_info_and_arrow(files):
        # `load_dataset` keeps its files like this, with no list of them.
        child_names = {path: name for path, name in child_names.items() if not _is_leftover(name)}
    for path, name in child_names.items():
        if name in files:
            yield files[name]
        else:
            yield from _data_in(path, found_by_child[path])


def _has_arrow(files: Mapping[str, FoundFile]) -> bool:
    return any(name.endswith(".arrow") for name in files)


def _has_info_and_arrow(files: Mapping[str, FoundFile]) -> bool:
    return _INFO in files and _has_arrow(files)


def _is_leftover(name: str) -> bool:
    return name == _INFO or bool(_MAP_CACHE.fullmatch(name))


def _names_in_state(files: Mapping[str, FoundFile]) -> list[str] | None:
    """Return the file names that `state.json` lists, or None if it is some other program's."""
    if _INFO not in files and not _has_arrow(files):
        return None
    data = _read_whole(files[_STATE])
    try:
        return _require_plain_names([item["filename"] for item in json.loads(data)["_data_files"]])
    except _BAD_JSON_ERRORS as error:
        if b"_data_files" in data or _has_info_and_arrow(files):
            raise _damaged_error(files[_STATE], error) from None
        return None


def _listed_files(
    folder: str, names: list[str], files: Mapping[str, FoundFile]
) -> Iterator[FoundFile]:
    """Yield the files that `state.json` lists, except those that a glob has left out.

    A file that does not exist is yielded too, so that opening it reports it.
    """
    state = files[_STATE]
    for name in names:
        path = f"{folder}/{name}"
        if name in files:
            yield files[name]
        elif state.store.find(path) is None:
            yield state._replace(entry=Entry(path, is_folder=False))


def _read_split_names(folder: str, listing: FoundFile) -> list[str]:
    """Return the splits that `dataset_dict.json` lists. Each must have its `state.json`."""
    store = listing.store
    data = _read_whole(listing)
    try:
        names = _require_plain_names(json.loads(data)["splits"])
    except _BAD_JSON_ERRORS as error:
        raise _damaged_error(listing, error) from None
    states = (f"{folder}/{name}/{_STATE}" for name in names)
    if missing := [store.describe(path) for path in states if store.find(path) is None]:
        raise DataError(
            f"{store.describe(listing.entry.path)} lists splits that lack their files "
            f"({', '.join(missing)}); restore them, or pass the folder of one split"
        )
    return names


def _require_plain_names(names: Any) -> list[str]:
    """Return `names`, or raise unless it is a list of names that have no folders in them."""
    if not (isinstance(names, list) and all(re.fullmatch(r"[^/\0]+", name) for name in names)):
        raise ValueError("it must list names within its own folder")
    return names


def _read_whole(found: FoundFile) -> bytes:
    file = File(found, {})
    return file.read(0, file.size)


def _damaged_error(found: FoundFile, error: Exception) -> DataError:
    return DataError(
        f"{found.store.describe(found.entry.path)} does not list the data as `save_to_disk` does "
        f"({type(error).__name__}: {one_line(error)}); restore it, or choose the files with a "
        "glob such as 'data-*.arrow'"
    )
