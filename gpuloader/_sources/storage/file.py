"""One version of one file, local or remote."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from gpuloader._base.errors import DataError, RemovedError, UnreadableError
from gpuloader._base.stats import timing
from gpuloader._sources.storage.paths import FoundFiles

INDEX_MANIFEST = "gpuloader-index.json"
INDEX_HEAD_BYTES = 30 + len(INDEX_MANIFEST)  # ZIP names its first member after 30 bytes


class File:
    """`keys` are the columns that its Hive folders give it."""

    index: str | None = None  # the index that listed it, if one did
    _has_unchecked_reads = False

    def __init__(self, found: FoundFiles, keys: dict[str, pa.Scalar]) -> None:
        self.store, self.path, self.keys = found.store, found.entry.path, keys
        self.name = self.store.describe(self.path)
        self.version = found.entry.version or self.store.stat(self.path).version or {}
        if "size" not in self.version:
            raise UnreadableError(f"{self.name}: the server does not tell its size; download it")
        self.size: int = self.version["size"]

    def read(self, start: int, stop: int) -> bytes:
        try:
            with timing("read"):
                data, version, content_id = self.store.read(self.path, start, stop, self.size)
        except FileNotFoundError:
            raise self._removed() from None
        if content_id and content_id == self.version.get("content_id"):
            version = {**version, "content_id": content_id}
        self._require_version(version)
        if start < stop and not version.keys() >= (self.version.keys() - {"size"} or {"size"}):
            self._has_unchecked_reads = True
        return data

    def require_reads_current(self) -> None:
        """That all bytes so far were of the version opened. It asks only if they did not tell."""
        if self._has_unchecked_reads:
            self.require_unchanged()

    def require_unchanged(self) -> None:
        try:
            now = self.store.stat_again(self.path).version or {}
        except FileNotFoundError:
            raise self._removed() from None
        self._require_version(now)

    def _require_version(self, now: Mapping[str, Any]) -> None:
        if any(now.get(key, value) != value for key, value in self.version.items()):
            raise self.changed()

    def changed(self) -> DataError:
        if self.index:
            return DataError(f"{self.name} has changed {self._since_indexed()}")
        return DataError(f"{self.name} has changed since it was opened; make a new Dataset")

    def _removed(self) -> DataError:
        if self.index:
            return RemovedError(f"{self.name} was removed {self._since_indexed()}")
        return RemovedError(
            f"{self.name} was removed after it was opened; restore it or make a new Dataset"
        )

    def _since_indexed(self) -> str:
        return (
            f"since the index {self.index} was built; restore the file, or delete the index to "
            "take the files as they are now"
        )


def begins_as_index(head: bytes) -> bool:
    return head.startswith(b"PK") and head[30:INDEX_HEAD_BYTES] == INDEX_MANIFEST.encode()


def is_index(found: FoundFiles) -> bool:
    file = File(found, {})
    return begins_as_index(file.read(0, min(file.size, INDEX_HEAD_BYTES)))


class Stream(io.RawIOBase):
    """A file as a seekable stream, which gives no byte of a version other than the one opened."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._file.size)
        data = checked_bytes(self._file, self._position, stop) if self._position < stop else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def checked_bytes(file: File, start: int, stop: int) -> bytes:
    try:
        data = file.read(start, stop)
    except Exception:
        file.require_unchanged()  # which may be why the read failed
        raise
    file.require_reads_current()
    return data
