"""Opening a cache, or building it from a reader."""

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
from gpuloader._dataset.cache.manifest import MANIFEST_NAME, Manifest, folder_name
from gpuloader._dataset.cache.part import DamagedCacheError
from gpuloader._dataset.cache.part_cache import PartCache, part_borders
from gpuloader._dataset.cache.raw import CachedRemoteFile
from gpuloader._dataset.cache.reader import CachedReader
from gpuloader._dataset.cache.stores import CustomStore, MemoryStore, PartStore
from gpuloader._dataset.readers import Reader, SourceReader
from gpuloader._dataset.readers.parquet_access import parquet_in, replace_parquet
from gpuloader._dataset.readers.passes import run_jobs
from gpuloader._dataset.readers.source_sizes import PYTHON_OBJECT_BYTES
from gpuloader._dataset.readers.vectors import DenseVectorReader
from gpuloader._kernels import expect_job
from gpuloader._table import Schema

_PART_BYTES = 32 << 20
# A process may map only so many files, so parts grow where there would be more than this many.
_MANY_PARTS = 4096
_MAX_PART_BYTES = 256 << 20
_MIN_PARTS_IN_MEMORY = 16  # within `max_bytes`, so that little of that goes unused


def open_store(path: Any, max_bytes: int | None, device: int | None) -> PartStore:
    """Return the store that these arguments of `Dataset.cache` ask for."""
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


def make_cache(
    parent: Reader, targets: tuple[str, ...], store: PartStore, key: str, client: Any
) -> CachedReader:
    """Return a cache of the rows of `parent`. `key` is empty for a cache in memory.

    On disk, whatever is missing is built now, on the cluster of `client` if there is one. Any
    other store is filled as the rows are first read.
    """
    total_bytes = int(parent.partition_bytes.sum())
    part_bytes = _choose_part_bytes(total_bytes, store)
    parent = parent.for_full_scan(part_bytes)
    folder = folder_name(key) if key else ""

    if not isinstance(store, DiskStore):
        manifest = _plan_manifest(parent, targets, key, part_bytes)
        holds_all_rows = isinstance(store, MemoryStore) and total_bytes <= store.max_bytes
        return CachedReader(PartCache(store, folder, manifest, parent), holds_all_rows)

    existing = try_open_cache(store.root / folder, parent)
    if existing is None:
        manifest = _plan_manifest(parent, targets, key, part_bytes)
    elif has_all_parts(existing):
        return existing
    else:
        manifest = existing.part_cache.manifest
    manifest = _build_on_disk(PartCache(store, folder, manifest, parent), client)
    return CachedReader(PartCache(store, folder, manifest, parent), holds_all_rows=True)


def _choose_part_bytes(total_bytes: int, store: PartStore) -> int:
    part_bytes = min(max(total_bytes // _MANY_PARTS, _PART_BYTES), _MAX_PART_BYTES)
    if isinstance(store, MemoryStore) and total_bytes > store.max_bytes:
        part_bytes = max(min(part_bytes, int(store.max_bytes) // _MIN_PARTS_IN_MEMORY), 1)
    return part_bytes


def _plan_manifest(parent: Reader, targets: tuple[str, ...], key: str, part_bytes: int) -> Manifest:
    """Cut the rows into parts of about `part_bytes`. Their sizes are estimates so far."""
    borders = part_borders(parent, part_bytes)
    sizes = np.diff(parent.bytes_before(np.array(borders)))
    return Manifest(
        key=key,
        schema=parent.schema,
        targets=targets,
        borders=borders,
        part_bytes=sizes.astype(np.int64).tolist(),
        data_digest=parent.digest_of_data(),
        columns_digest=parent.digest_of_columns(),
    )


def open_cache(folder: Path, parent: Reader | None = None) -> CachedReader:
    """Open the cache in `folder`. Damaged or missing parts can be rebuilt only from a `parent`."""
    manifest = Manifest.read(folder)
    if parent is not None:
        manifest = replace(manifest, schema=_with_class_names(manifest.schema, parent.schema))
    part_cache = PartCache(DiskStore(folder.parent), folder.name, manifest, parent)
    return CachedReader(part_cache, holds_all_rows=True)


def try_open_cache(folder: Path, parent: Reader | None = None) -> CachedReader | None:
    """Open the cache in `folder`, or return None if its manifest is missing or damaged."""
    try:
        return open_cache(folder, parent)
    except DamagedCacheError:
        return None


def _with_class_names(stored: Schema, current: Schema) -> Schema:
    """Return the stored schema with the current class names.

    Class names are no part of the key, so a cache may lack them or have outdated ones.
    """
    fields = dict(stored)
    for name, field in current.items():
        is_same_type = name in stored and stored[name] == field
        if is_same_type and stored[name].class_names != field.class_names:
            fields[name] = field
    return Schema(fields.values())


def has_all_parts(cache: CachedReader) -> bool:
    """Tell whether a cache on disk has a file for every part. It opens none of them."""
    part_cache = cache.part_cache
    assert isinstance(part_cache.store, DiskStore)
    present = set(os.listdir(part_cache.store.root / part_cache.folder))
    manifest = part_cache.manifest
    return present.issuperset(map(manifest.file_name, range(manifest.num_parts)))


def with_raw_bytes(reader: Reader, store: PartStore) -> Reader:
    """Return a reader that keeps the bytes of its remote Parquet files in `store`."""
    if isinstance(reader, DenseVectorReader):
        return reader._rebuild_on([with_raw_bytes(reader.parents[0], store)])
    if isinstance(reader, SourceReader):
        parquet = parquet_in(reader.source)
        if parquet is not None and parquet.is_remote:
            cached = parquet.with_remote_files(partial(CachedRemoteFile, store=store))
            return reader.with_source(replace_parquet(reader.source, cached))
    raise ValueError("raw=True is for remote Parquet files, straight after Dataset(url)")


def _build_on_disk(part_cache: PartCache, client: Any) -> Manifest:
    """Write the missing parts, and then a manifest that has their real sizes, which it returns.

    Processes that build at once skip each other's jobs in a first round, and wait in a second.
    """
    assert part_cache.parent
    part_cache.parent.require_fills()
    expect_job(part_cache.parent.work_bytes())
    sizes_by_job: dict[range, list[int]] = {}
    for wait in (False, True):
        jobs = [job for job in part_cache.jobs if job not in sizes_by_job]
        results = run_jobs(partial(_build_job, part_cache, wait), jobs, "Caching", client)
        for job, sizes in zip(jobs, results, strict=True):
            if sizes is not None:
                sizes_by_job[job] = sizes

    manifest = part_cache.manifest
    file_bytes = np.array([size for job in part_cache.jobs for size in sizes_by_job[job]])
    text_columns = [field for field in manifest.schema.values() if field.is_text]
    python_string_bytes = np.diff(manifest.borders) * len(text_columns) * PYTHON_OBJECT_BYTES
    part_bytes = (file_bytes + python_string_bytes).astype(np.int64).tolist()
    manifest = replace(manifest, part_bytes=part_bytes)
    part_cache.store.put(f"{part_cache.folder}/{MANIFEST_NAME}", manifest.to_json())
    return manifest


def _build_job(part_cache: PartCache, wait: bool, job: range) -> list[int] | None:
    """Write a job's missing parts, and return the sizes of all its files.

    Without `wait`, it returns None if another thread or process has claimed the job.
    """
    store = part_cache.store
    assert isinstance(store, DiskStore)
    with store.claim(part_cache.stored_name(job.start), wait) as is_claimed:
        if not is_claimed:
            return None
        missing = [index for index in job if not _can_open_part(part_cache, index)]
        if missing:
            indices = range(missing[0], missing[-1] + 1)
            for index, table in zip(indices, part_cache.build_tables(indices), strict=True):
                store.save(part_cache.stored_name(index), table)
    return [(store.root / part_cache.stored_name(index)).stat().st_size for index in job]


def _can_open_part(part_cache: PartCache, index: int) -> bool:
    try:
        return part_cache.load(index) is not None
    except DamagedCacheError:
        return False
