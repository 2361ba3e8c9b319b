"""A cache's parts as files, which several processes may be writing at once."""

from __future__ import annotations

import errno
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpuloader._base.memory import advise_huge_pages
from gpuloader._dataset.cache.part import encode_part
from gpuloader._dataset.cache.stores import PartStore, base_name
from gpuloader._sources.storage.writing import file_lock
from gpuloader._table import AnyTable

_MAX_WRITEV_BUFFERS = 1024
_NO_ROOM_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ROW_NUMBER_GLOB = "[0-9]" * 12


class DiskStore(PartStore):
    """A store of memory-mapped files under the folder `root`.

    A file appears whole, by a rename. It is not synced: checksums catch a loss of power.
    """

    keeps_parts_open = True

    def __init__(self, root: Path) -> None:
        self.root = root

    def get(self, name: str) -> Any:
        try:
            # The mapping outlives the descriptor, so thousands of parts can be open at once.
            with pa.memory_map(os.fsencode(self.root / name)) as file:
                return advise_huge_pages(file.read_buffer())
        except FileNotFoundError:
            return None

    def put(self, name: str, data: bytes) -> None:
        self._write_atomically(name, [data])

    def save(self, name: str, table: AnyTable) -> None:
        self._write_atomically(name, encode_part(table, base_name(name)))

    def describe(self, name: str) -> str:
        return str(self.root / name)

    @contextmanager
    def claim(self, name: str, wait: bool) -> Iterator[bool]:
        """Lock `name` against other threads and processes, and yield whether that succeeded.

        With `wait` it always does. A claim ends when its process dies.
        """
        path = self._hidden_sibling(name, "lock")
        with file_lock(path, wait) as descriptor:
            is_claimed = descriptor is not None
            try:
                yield is_claimed
            finally:
                if is_claimed:
                    path.unlink()

    def delete_parts(self, folder: str) -> None:
        for path in (self.root / folder).glob(f"rows-{_ROW_NUMBER_GLOB}-{_ROW_NUMBER_GLOB}.arrow"):
            path.unlink()

    def _write_atomically(self, name: str, buffers: Sequence[Any]) -> None:
        unfinished = self._hidden_sibling(name, "unfinished")
        with file_lock(unfinished, wait=True) as descriptor:
            assert descriptor is not None
            try:
                os.ftruncate(descriptor, 0)
                _write_all(descriptor, buffers)
            except BaseException as error:
                unfinished.unlink()
                if getattr(error, "errno", None) in _NO_ROOM_ERRORS:
                    raise OSError(
                        errno.ENOSPC,
                        f"no room for the cache in {self.root}; free some, and run again to go on "
                        "from the parts that are finished",
                    ) from error
                raise
            unfinished.replace(self.root / name)

    def _hidden_sibling(self, name: str, suffix: str) -> Path:
        """Return the path `.NAME.SUFFIX` beside a file, after making their folder."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.with_name(f".{path.name}.{suffix}")


def _write_all(descriptor: int, buffers: Sequence[Any]) -> None:
    """Write the buffers in few system calls, so that the page cache takes huge pages."""
    pending = deque(memoryview(buffer).cast("B") for buffer in buffers if len(buffer))
    while pending:
        written = os.writev(descriptor, list(islice(pending, _MAX_WRITEV_BUFFERS)))
        while pending and written >= len(pending[0]):
            written -= len(pending.popleft())
        if written:
            pending[0] = pending[0][written:]
