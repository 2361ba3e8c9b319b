"""From the arguments of `Dataset.cache` to a cached dataset's reader."""

from __future__ import annotations

from typing import Any

from gpuloader._base.arguments import whole_number
from gpuloader._dataset import cache as _cache
from gpuloader._dataset.opening import DatasetArguments, OpenedDataset
from gpuloader._dataset.readers.redrawn import require_fixed_rows
from gpuloader._sources.python.queries import query_of
from gpuloader._table.devices import ordinal_of

# Changing this list, or its order, would change the keys of existing caches.
_OPTIONS_IN_KEY = (
    "columns",
    "targets",
    "filter",
    "dtypes",
    "fill_null",
    "null_masks",
    "rename",
    "row_index",
    "storage_options",
)


def cached(
    origin: OpenedDataset | DatasetArguments,
    path: Any,
    max_bytes: int | None,
    device: Any,
    version: str | None,
    raw: bool,
    client: Any,
) -> OpenedDataset:
    max_bytes = None if max_bytes is None else whole_number("max_bytes", max_bytes, 0)
    store = _cache.open_store(path, max_bytes, None if device is None else ordinal_of(device))
    if isinstance(store, _cache.DiskStore) and not raw:
        if isinstance(origin, DatasetArguments) and client is None:
            return _of_generator(origin, store, version)
    elif client is not None:
        raise ValueError("client builds a cache of decoded rows in a folder; pass a path")
    reader, targets = origin.opened()
    if raw:
        return OpenedDataset(_cache.with_raw_bytes(reader, store), targets)
    require_fixed_rows(reader, "a cache")
    if reader.is_random:
        raise ValueError(
            "a random transform comes before this cache, which would freeze its draws; map it "
            "after the cache, or give it to the loader's transforms="
        )
    key = "" if path is None else _cache.key_of(reader.cache_key_parts(), version)
    return OpenedDataset(_cache.cached(reader, targets, store, key, client), targets)


def _of_generator(
    recipe: DatasetArguments, store: _cache.DiskStore, version: str | None
) -> OpenedDataset:
    """With a version and a finished cache, the generator is not run at all."""
    store.root.mkdir(parents=True, exist_ok=True)
    options = [getattr(recipe, name) for name in _OPTIONS_IN_KEY]
    options = [str(each) if each is recipe.filter else each for each in options]
    if dense := recipe._selection.dense:  # only if given, so that existing caches keep their keys
        options.append(dense)
    if (query := query_of(recipe.source)) and (text := query.text()):
        options.append(text)
    makings = recipe.opened(store.root).reader.cache_key_parts() if version is None else [options]
    folder = _cache.folder_of(key := _cache.key_of(makings, version))
    with store.claim(f"{folder}/generator", wait=True):
        found = _cache.found_on_disk(store.root / folder)
        if not (found and _cache.has_all_parts(found)):
            # Two runs of a generator may differ, so their parts must not be mixed.
            store.clear(folder)
            _cache.cached(*recipe.opened(store.root), store, key, None)
    reader = _cache.opened(store.root / folder)
    return OpenedDataset(reader, reader.part_cache.manifest.targets)
