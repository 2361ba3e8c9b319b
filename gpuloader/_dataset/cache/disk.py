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

from gpuloader._base.memory import with_huge_pages
from gpuloader._dataset.cache.part import encode
from gpuloader._dataset.cache.stores import PartStore
from gpuloader._sources.storage.writing import locked
from gpuloader._table import TensorTable

_RUNS_AT_ONCE = 1024  # the most that `writev` takes


class DiskStore(PartStore):
    """A file appears by a rename, whole. It is not synced: checksums catch a loss of power."""

    is_at_hand = True

    def __init__(self, root: Path) -> None:
        self.root = root

    def get(self, name: str) -> Any:
        try:
            # The mapping outlives the descriptor, so thousands of parts can be open at once.
            with pa.memory_map(os.fsencode(self.root / name)) as file:
                return with_huge_pages(file.read_buffer())
        except FileNotFoundError:
            return None

    def put(self, name: str, data: bytes) -> None:
        self._write(name, [data])

    @contextmanager
    def claim(self, name: str, wait: bool) -> Iterator[bool]:
        """Whether no other thread or process is making `name`. A claim ends with its process."""
        path = self._beside(name, "lock")
        with locked(path, wait) as descriptor:
            try:
                yield descriptor is not None
            finally:
                if descriptor is not None:
                    path.unlink()

    def clear(self, folder: str) -> None:
        for path in (self.root / folder).glob(f"rows-{'[0-9]' * 12}-{'[0-9]' * 12}.arrow"):
            path.unlink()

    def describe(self, name: str) -> str:
        return str(self.root / name)

    def save(self, name: str, table: TensorTable) -> None:
        self._write(name, encode(table, name.rpartition("/")[2]))

    def _write(self, name: str, runs: Sequence[Any]) -> None:
        unfinished = self._beside(name, "unfinished")
        with locked(unfinished, wait=True) as descriptor:
            assert descriptor is not None
            try:
                os.ftruncate(descriptor, 0)
                _write_all(descriptor, runs)
            except BaseException as error:
                unfinished.unlink()
                if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise OSError(
                        errno.ENOSPC,
                        f"no room for the cache in {self.root}; free some, and run again to go on "
                        "from the parts that are finished",
                    ) from error
                raise
            unfinished.replace(self.root / name)

    def _beside(self, name: str, suffix: str) -> Path:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.with_name(f".{path.name}.{suffix}")


def _write_all(descriptor: int, runs: Sequence[Any]) -> None:
    """In few calls, so that the page cache takes huge pages."""
    left = deque(memoryview(run).cast("B") for run in runs if len(run))
    while left:
        written = os.writev(descriptor, list(islice(left, _RUNS_AT_ONCE)))
        while left and written >= len(left[0]):
            written -= len(left.popleft())
        if written:
            left[0] = left[0][written:]
