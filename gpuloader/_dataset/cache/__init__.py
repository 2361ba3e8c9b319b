"""Decoded rows, kept in memory or on disk. `docs/reference/formats.md` describes the format.

A cache is cut into **parts** of consecutive rows, which a **store** keeps by name. `PartCache`
opens and builds the parts, and `CachedReader` reads rows from them.
"""

from gpuloader._dataset.cache.building import (
    has_all_parts,
    make_cache,
    open_cache,
    open_store,
    try_open_cache,
    with_raw_bytes,
)
from gpuloader._dataset.cache.disk import DiskStore
from gpuloader._dataset.cache.interface import CacheStore
from gpuloader._dataset.cache.key import cache_key
from gpuloader._dataset.cache.manifest import cache_folders, folder_name, only_cache_in
from gpuloader._dataset.cache.reader import CachedReader

__all__ = [
    "CacheStore",
    "CachedReader",
    "DiskStore",
    "cache_folders",
    "cache_key",
    "folder_name",
    "has_all_parts",
    "make_cache",
    "only_cache_in",
    "open_cache",
    "open_store",
    "try_open_cache",
    "with_raw_bytes",
]
