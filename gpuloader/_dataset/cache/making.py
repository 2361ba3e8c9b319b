"""From `cache`'s arguments to a reader."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpuloader._dataset.cache.disk import DiskStore
from gpuloader._dataset.cache.interface import CacheStore
from gpuloader._dataset.cache.manifest import MANIFEST, Manifest, folder_of
from gpuloader._dataset.cache.part import DamagedCacheError
from gpuloader._dataset.cache.part_cache import PartCache, part_borders
from gpuloader._dataset.cache.raw import KeptFile
from gpuloader._dataset.cache.reader import CachedReader
from gpuloader._dataset.cache.stores import CustomStore, MemoryStore, PartStore
from gpuloader._dataset.readers import Reader, SourceReader
from gpuloader._dataset.readers.passes import run_jobs
from gpuloader._dataset.readers.source import PYTHON_OBJECT_BYTES
from gpuloader._dataset.readers.vectors import DenseVectorReader
from gpuloader._kernels import expect_job
from gpuloader._table import Schema

# A process may map only so many files.
_PART_BYTES, _MAX_PART_BYTES, _MANY_PARTS = 32 << 20, 256 << 20, 4096
_FEWEST_PARTS = 16  # under `max_bytes`, so that little of it goes unused


def open_store(path: Any, max_bytes: int | None, device: Any) -> PartStore:
    if path is None:
        return MemoryStore(math.inf if max_bytes is None else max_bytes, device)
    if max_bytes is not None or device is not None:
        raise ValueError(
            "max_bytes and device are for a cache in memory; for both kinds, use "
            "cache(path).cache(max_bytes=..., device=...)"
        )
    if isinstance(path, CacheStore):
        return CustomStore(path)
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        raise TypeError(f"path must be a local folder or a CacheStore, not {path!r}")
    root = Path(path).expanduser().absolute()
    if root.exists() and not root.is_dir():
        raise NotADirectoryError(f"{root} is a file; a cache needs a folder")
    return DiskStore(root)


def cached(
    parent: Reader, targets: tuple[str, ...], store: PartStore, key: str, client: Any
) -> CachedReader:
    """On disk, it is built now. Any other store is filled as the rows are first read."""
    total = int(parent.partition_bytes.sum())
    size = min(max(total // _MANY_PARTS, _PART_BYTES), _MAX_PART_BYTES)
    if isinstance(store, MemoryStore) and total > store.max_bytes:
        size = max(min(size, int(store.max_bytes) // _FEWEST_PARTS), 1)
    parent, folder = parent.in_pieces(size), key and folder_of(key)
    if isinstance(store, DiskStore) and (found := found_on_disk(store.root / folder, parent)):
        if has_all_parts(found):
            return found
        manifest = found.part_cache.manifest
    else:
        borders = part_borders(parent, size)
        weights = np.diff(parent.bytes_before(np.array(borders))).astype(np.int64).tolist()
        digests = parent.digest_of_data(), parent.digest_of_columns()
        manifest = Manifest(key, parent.schema, targets, borders, weights, *digests)
    part_cache = PartCache(store, folder, manifest, parent)
    if isinstance(store, DiskStore):
        return CachedReader(
            PartCache(store, folder, _built(part_cache, client), parent), is_whole=True
        )
    return CachedReader(part_cache, isinstance(store, MemoryStore) and total <= store.max_bytes)


def opened(folder: Path, parent: Reader | None = None) -> CachedReader:
    manifest = Manifest.read(folder)
    if parent is not None:
        manifest = replace(manifest, schema=_with_class_names(manifest.schema, parent.schema))
    return CachedReader(
        PartCache(DiskStore(folder.parent), folder.name, manifest, parent), is_whole=True
    )


def _with_class_names(stored: Schema, current: Schema) -> Schema:
    """Class names are no part of the key, so a cache may lack them or have outdated ones."""
    fields = dict(stored)
    for name, field in current.items():
        if (
            name in stored
            and stored[name] == field
            and stored[name].class_names != field.class_names
        ):
            fields[name] = field
    return Schema(fields.values())


def found_on_disk(folder: Path, parent: Reader | None = None) -> CachedReader | None:
    try:
        return opened(folder, parent)
    except DamagedCacheError:
        return None


def has_all_parts(cache: CachedReader) -> bool:
    part_cache = cache.part_cache
    assert isinstance(part_cache.store, DiskStore)
    names = map(part_cache.manifest.name_of, range(len(part_cache.manifest.part_bytes)))
    return set(os.listdir(part_cache.store.root / part_cache.folder)).issuperset(names)


def with_raw_bytes(reader: Reader, store: PartStore) -> Reader:
    if isinstance(reader, DenseVectorReader):
        return reader._rebuilt([with_raw_bytes(reader.parents[0], store)])
    if isinstance(reader, SourceReader) and (
        source := reader.source.with_files(partial(KeptFile, store=store))
    ):
        return reader.over(source)
    raise ValueError("raw=True is for remote Parquet files, straight after Dataset(url)")


def _built(part_cache: PartCache, client: Any) -> Manifest:
    """Processes that build at once pass over each other's jobs at first, and then wait for them."""
    assert part_cache.parent
    part_cache.parent.require_fills()
    expect_job(part_cache.parent.work_bytes())
    sizes: dict[range, list[int] | None] = dict.fromkeys(part_cache.jobs)
    for wait in (False, True):
        left = [job for job, done in sizes.items() if done is None]
        results = run_jobs(partial(_build_job, part_cache, wait), left, "Caching", client)
        sizes.update(zip(left, results, strict=True))
    texts = sum(field.is_text for field in part_cache.manifest.schema.values())
    in_files = [size for job in sizes.values() for size in job or ()]
    weights = in_files + np.diff(part_cache.manifest.borders) * texts * PYTHON_OBJECT_BYTES
    manifest = replace(part_cache.manifest, part_bytes=weights.astype(np.int64).tolist())
    part_cache.store.put(f"{part_cache.folder}/{MANIFEST}", manifest.to_json())
    return manifest


def _build_job(part_cache: PartCache, wait: bool, job: range) -> list[int] | None:
    """The sizes of its parts; None if someone else is at it."""
    store = part_cache.store
    assert isinstance(store, DiskStore)
    with store.claim(part_cache.name_of(job.start), wait) as is_ours:
        if not is_ours:
            return None
        if missing := [part for part in job if not _opens(part_cache, part)]:
            parts = range(missing[0], missing[-1] + 1)
            for part, table in zip(parts, part_cache.make(parts), strict=True):
                store.save(part_cache.name_of(part), table)
    return [(store.root / part_cache.name_of(part)).stat().st_size for part in job]


def _opens(part_cache: PartCache, part: int) -> bool:
    try:
        return part_cache.load(part) is not None
    except DamagedCacheError:
        return False
