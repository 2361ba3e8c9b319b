"""The cache of `raw=True`: a remote file's byte ranges, kept as they are fetched."""

from __future__ import annotations

from gpuloader._dataset.cache.manifest import FOLDER_PREFIX
from gpuloader._dataset.cache.part import checksum
from gpuloader._dataset.cache.stores import PartStore
from gpuloader._dataset.readers.digests import short_digest
from gpuloader._sources.parquet.footers import ParquetFile

RAW_FOLDER = f"{FOLDER_PREFIX}raw1"  # the number is the version of this format


class CachedRemoteFile(ParquetFile):
    """A remote Parquet file whose ranges are kept in a store, each followed by its checksum."""

    def __init__(self, file: ParquetFile, store: PartStore) -> None:
        vars(self).update(vars(file))  # its footer and all that was worked out from it
        self._remote_file = file
        self._range_store = store
        identity = repr((file.name, sorted(file.version.items())))
        self._file_key = short_digest([identity.encode(), file.digest])

    def read(self, start: int, stop: int) -> bytes:
        name = f"{RAW_FOLDER}/{self._file_key}-{start}-{stop}"
        stored = self._range_store.get(name)
        if stored is not None:
            size = stop - start
            data = bytes(memoryview(stored)[:size])
            stored_checksum = bytes(memoryview(stored)[size:])
            if stored_checksum == checksum(data).encode():
                return data
        data = self._remote_file.read(start, stop)
        self._remote_file.require_reads_current()
        self._range_store.put(name, data + checksum(data).encode())
        return data

    def require_unchanged(self) -> None:
        """Do nothing, since `read` checks the remote file whenever it fetches from it."""
