"""From the arguments of `Dataset.cache` to a cached dataset's reader."""

from __future__ import annotations

from typing import Any

from gpuloader._base.arguments import whole_number
from gpuloader._dataset.cache import (
    DiskStore,
    cache_key,
    folder_name,
    has_all_parts,
    make_cache,
    open_cache,
    open_store,
    try_open_cache,
    with_raw_bytes,
)
from gpuloader._dataset.opening import DatasetArguments, OpenedDataset
from gpuloader._dataset.readers.redrawn import require_fixed_rows
from gpuloader._sources.python.queries import as_query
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


def cache_dataset(
    origin: OpenedDataset | DatasetArguments,
    path: Any,
    max_bytes: int | None,
    device: Any,
    version: str | None,
    raw: bool,
    client: Any,
) -> OpenedDataset:
    """Return the cached form of a dataset. `Dataset.cache` describes the arguments."""
    if max_bytes is not None:
        max_bytes = whole_number("max_bytes", max_bytes, 0)
    ordinal = None if device is None else ordinal_of(device)
    store = open_store(path, max_bytes, ordinal)
    if isinstance(store, DiskStore) and not raw:
        if isinstance(origin, DatasetArguments) and client is None:
            return _cache_stream(origin, store, version)
    elif client is not None:
        raise ValueError("client builds a cache of decoded rows in a folder; pass a path")

    reader, targets = origin.open()
    if raw:
        return OpenedDataset(with_raw_bytes(reader, store), targets)
    require_fixed_rows(reader, "a cache")
    if reader.is_random:
        raise ValueError(
            "a random transform comes before this cache, which would freeze its draws; map it "
            "after the cache, or give it to the loader's transforms="
        )
    key = "" if path is None else cache_key(reader.cache_key_parts(), version)
    return OpenedDataset(make_cache(reader, targets, store, key, client), targets)


def _cache_stream(
    arguments: DatasetArguments, store: DiskStore, version: str | None
) -> OpenedDataset:
    """Cache a generator or a query on disk. With a version and a finished cache, it is not run."""
    store.root.mkdir(parents=True, exist_ok=True)
    options = _options_for_key(arguments)
    if version is None:
        reader, _ = arguments.open(store.root)
        key = cache_key(reader.cache_key_parts(), version)
    else:
        key = cache_key([options], version)
    folder = folder_name(key)
    with store.claim(f"{folder}/generator", wait=True):
        existing = try_open_cache(store.root / folder)
        if existing is None or not has_all_parts(existing):
            # Two runs of a generator may differ, so their parts must not be mixed.
            store.delete_parts(folder)
            reader, targets = arguments.open(store.root)
            make_cache(reader, targets, store, key, client=None)
    cache = open_cache(store.root / folder)
    return OpenedDataset(cache, cache.part_cache.manifest.targets)


def _options_for_key(arguments: DatasetArguments) -> list[object]:
    """List what is known of a stream's rows without running it. Existing keys depend on this."""
    options: list[object] = []
    for name in _OPTIONS_IN_KEY:
        value = getattr(arguments, name)
        # A filter is hashed as its text. Without one, every option that is None becomes "None".
        options.append(str(value) if value is arguments.filter else value)
    dense = arguments._selection.dense
    if dense:  # only if given, so that existing caches keep their keys
        options.append(dense)
    query = as_query(arguments.source)
    query_text = query.text() if query else None
    if query_text:
        options.append(query_text)
    return options
