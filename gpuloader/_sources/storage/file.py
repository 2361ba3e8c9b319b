"""Reading one version of one file, local or remote."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from gpuloader._base.errors import DataError, RemovedError, UnreadableError
from gpuloader._base.stats import timing
from gpuloader._sources.storage.paths import FoundFile

INDEX_MANIFEST = "gpuloader-index.json"
_ZIP_NAME_OFFSET = 30  # where a ZIP archive has the name of its first member
INDEX_HEAD_BYTES = _ZIP_NAME_OFFSET + len(INDEX_MANIFEST)


class File:
    """A file as it was when opened. Reading raises once it is seen to have changed.

    Attributes:
        name: What messages call it.
        keys: The columns that its Hive folders give it.
        version: Its `Entry.version` when it was opened.
        index: The name of the index that listed it, if one did.
    """

    index: str | None = None
    _has_unchecked_reads = False

    def __init__(self, found: FoundFile, keys: dict[str, pa.Scalar]) -> None:
        self.store = found.store
        self.path = found.entry.path
        self.keys = keys
        self.name = self.store.describe(self.path)
        self.version = found.entry.version or self.store.stat(self.path).version or {}
        if "size" not in self.version:
            raise UnreadableError(f"{self.name}: the server does not tell its size; download it")
        self.size: int = self.version["size"]

    def read(self, start: int, stop: int) -> bytes:
        """Return a range of bytes, and raise if the store's reply shows that the file has changed.

        Not every reply shows the version, so call `require_reads_current` before using the bytes.
        """
        try:
            with timing("read"):
                data, version, content_id = self.store.read(self.path, start, stop, self.size)
        except FileNotFoundError:
            raise self._removed_error() from None
        if content_id and content_id == self.version.get("content_id"):
            version = {**version, "content_id": content_id}
        self._require_version(version)
        # An equal size is proof enough only if the file's version has nothing else.
        keys_needed = (self.version.keys() - {"size"}) or {"size"}
        if start < stop and not keys_needed <= version.keys():
            self._has_unchecked_reads = True
        return data

    def require_reads_current(self) -> None:
        """Raise unless all the bytes read so far were of the version that was opened.

        The store is asked only if some reply did not show the version.
        """
        if self._has_unchecked_reads:
            self.require_unchanged()

    def require_unchanged(self) -> None:
        """Ask the store for the file's current version, and raise if it differs."""
        try:
            current = self.store.stat_uncached(self.path).version or {}
        except FileNotFoundError:
            raise self._removed_error() from None
        self._require_version(current)

    def _require_version(self, current: Mapping[str, Any]) -> None:
        """Raise if `current` contradicts the version that was opened. It may lack some keys."""
        if any(current.get(key, value) != value for key, value in self.version.items()):
            raise self.changed_error()

    def changed_error(self) -> DataError:
        """Return the error to raise when the file has changed."""
        if self.index:
            return DataError(f"{self.name} has changed {self._since_indexed()}")
        return DataError(f"{self.name} has changed since it was opened; make a new Dataset")

    def _removed_error(self) -> DataError:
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
    """Tell whether a file's first bytes are those of an index, which is a ZIP archive."""
    first_member = head[_ZIP_NAME_OFFSET:INDEX_HEAD_BYTES]
    return head.startswith(b"PK") and first_member == INDEX_MANIFEST.encode()


def is_index(found: FoundFile) -> bool:
    """Read a file's first bytes, and tell whether it is an index."""
    file = File(found, {})
    return begins_as_index(file.read(0, min(file.size, INDEX_HEAD_BYTES)))


class FileStream(io.RawIOBase):
    """A file as a seekable stream, which gives no byte of a version other than the one opened.

    Some readers wrap the errors that it raises. So before you report a reader's error as damage,
    call the file's `require_unchanged`.
    """

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._file.size)
        data = read_checked(self._file, self._position, stop) if self._position < stop else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def read_checked(file: File, start: int, stop: int) -> bytes:
    """Return a range of bytes that are sure to be of the version that was opened."""
    try:
        data = file.read(start, stop)
    except Exception:
        file.require_unchanged()  # which may be why the read failed
        raise
    file.require_reads_current()
    return data
