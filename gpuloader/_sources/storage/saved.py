"""Folders of Hugging Face's `datasets`, which keep caches and stale shards beside their data."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from gpuloader._base.errors import DataError, one_line
from gpuloader._sources.storage.file import File
from gpuloader._sources.storage.paths import FoundFiles
from gpuloader._sources.storage.stores import Entry

_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"
_MAP_CACHE = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")


def without_leftovers(search: list[FoundFiles]) -> list[FoundFiles]:
    """The files of a search, where each such folder gives only its data, in its own order."""
    markers = _STATE, _INFO, _SPLITS
    if search[0].was_named or not any(file.entry.path.endswith(markers) for file in search):
        return search
    store, root = search[0].store, search[0].root
    if data := list(_data_in(root.rstrip("/"), search)):
        return data
    raise FileNotFoundError(f"{store.describe(root)}: no data files found")


def _data_in(folder: str, found: list[FoundFiles]) -> Iterator[FoundFiles]:
    """`found` are the files in `folder`, at any depth."""
    store = found[0].store
    children: dict[str, list[FoundFiles]] = defaultdict(list)
    for file in found:
        child = file.entry.path[len(folder) + 1 :].partition("/")[0]
        children[f"{folder}/{child}"].append(file)
    names = {path: store.names_in(path)[-1] for path in children}
    files = {names[path]: file for path, (file, *_) in children.items() if file.entry.path == path}

    if _STATE in files and (shards := _shard_names(files)) is not None:
        yield from _shards(folder, shards, files)
        return
    if _SPLITS in files:
        splits = _split_names(folder, files[_SPLITS])
        names = {path: name for path, name in names.items() if name in splits}
    elif _has_info_and_arrow(files):
        # `load_dataset` keeps its files like this, with no list of them.
        names = {path: name for path, name in names.items() if not _is_leftover(name)}
    for path, name in names.items():
        yield from [files[name]] if name in files else _data_in(path, children[path])


def _has_info_and_arrow(files: Mapping[str, FoundFiles]) -> bool:
    return _INFO in files and any(name.endswith(".arrow") for name in files)


def _is_leftover(name: str) -> bool:
    return name == _INFO or bool(_MAP_CACHE.fullmatch(name))


def _shard_names(files: Mapping[str, FoundFiles]) -> list[str] | None:
    """None if the `state.json` is some other program's."""
    if _INFO not in files and not any(name.endswith(".arrow") for name in files):
        return None
    data = _bytes_of(files[_STATE])
    try:
        return _file_names([shard["filename"] for shard in json.loads(data)["_data_files"]])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        if b"_data_files" in data or _has_info_and_arrow(files):
            raise _damaged(files[_STATE], error) from None
        return None


def _shards(folder: str, names: list[str], files: Mapping[str, FoundFiles]) -> Iterator[FoundFiles]:
    """One that is missing stays, to be reported. One that only a glob has left out does not."""
    state = files[_STATE]
    for name in names:
        if name in files:
            yield files[name]
        elif state.store.find(path := f"{folder}/{name}") is None:
            yield state._replace(entry=Entry(path, False))


def _split_names(folder: str, listing: FoundFiles) -> list[str]:
    data, store = _bytes_of(listing), listing.store
    try:
        names = _file_names(json.loads(data)["splits"])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise _damaged(listing, error) from None
    states = (f"{folder}/{name}/{_STATE}" for name in names)
    if missing := [store.describe(path) for path in states if store.find(path) is None]:
        raise DataError(
            f"{store.describe(listing.entry.path)} lists splits that lack their files "
            f"({', '.join(missing)}); restore them, or pass the folder of one split"
        )
    return names


def _file_names(names: Any) -> list[str]:
    if not (isinstance(names, list) and all(re.fullmatch(r"[^/\0]+", name) for name in names)):
        raise ValueError("it must list names within its own folder")
    return names


def _bytes_of(found: FoundFiles) -> bytes:
    file = File(found, {})
    return file.read(0, file.size)


def _damaged(found: FoundFiles, error: Exception) -> DataError:
    return DataError(
        f"{found.store.describe(found.entry.path)} does not list the data as `save_to_disk` does "
        f"({type(error).__name__}: {one_line(error)}); restore it, or choose the files with a "
        "glob such as 'data-*.arrow'"
    )
