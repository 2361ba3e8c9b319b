"""Decoded rows, kept in memory or on disk. `docs/formats.md` describes the format."""

from gpuloader._dataset.cache.disk import DiskStore
from gpuloader._dataset.cache.interface import CacheStore
from gpuloader._dataset.cache.key import key_of
from gpuloader._dataset.cache.making import (
    cached,
    found_on_disk,
    has_all_parts,
    open_store,
    opened,
    with_raw_bytes,
)
from gpuloader._dataset.cache.manifest import cache_folders, folder_of, only_cache_in
from gpuloader._dataset.cache.reader import CachedReader

__all__ = [
    "CacheStore",
    "CachedReader",
    "DiskStore",
    "cache_folders",
    "cached",
    "folder_of",
    "found_on_disk",
    "has_all_parts",
    "key_of",
    "only_cache_in",
    "open_store",
    "opened",
    "with_raw_bytes",
]
