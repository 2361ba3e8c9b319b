"""A remote file whose byte ranges are kept as they are fetched."""

from __future__ import annotations

from gpuloader._dataset.cache.manifest import FOLDER_PREFIX
from gpuloader._dataset.cache.part import checksum
from gpuloader._dataset.cache.stores import PartStore
from gpuloader._dataset.readers.base import digest
from gpuloader._sources.parquet.footers import ParquetFile

RAW_FOLDER = f"{FOLDER_PREFIX}raw1"  # the number is the version of this format


class KeptFile(ParquetFile):
    """Each range is followed by its checksum."""

    def __init__(self, file: ParquetFile, store: PartStore) -> None:
        vars(self).update(vars(file))
        self._remote, self._kept = file, store
        self._key = digest([repr((file.name, sorted(file.version.items()))).encode(), file.digest])

    def read(self, start: int, stop: int) -> bytes:
        name = f"{RAW_FOLDER}/{self._key}-{start}-{stop}"
        if (kept := self._kept.get(name)) is not None:
            data = bytes(memoryview(kept)[: stop - start])
            if bytes(memoryview(kept)[stop - start :]) == checksum(data).encode():
                return data
        data = self._remote.read(start, stop)
        self._remote.require_reads_current()
        self._kept.put(name, data + checksum(data).encode())
        return data

    def require_unchanged(self) -> None:
        """`read` has seen to that."""
