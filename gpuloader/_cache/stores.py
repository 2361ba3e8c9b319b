"""Where a cache's parts are kept."""

from __future__ import annotations

import errno
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpuloader._cache.part import FilePart, Part, encode
from gpuloader._table import Schema, TensorTable
from gpuloader._table.devices import kept_on
from gpuloader._table.memory import with_huge_pages

_RUNS_AT_ONCE = 1024  # the most that `writev` takes


class CacheStore(ABC):
    """Named runs of bytes, asked for from several threads at once.

    What `get` returns is checked, and made anew if it is absent or damaged, so a store may refuse
    or forget whatever it likes.

    >>> class Dictionary(CacheStore):
    ...     held = {}
    ...     def get(self, name):
    ...         return self.held.get(name)
    ...     def put(self, name, data):
    ...         self.held[name] = data
    >>> from gpuloader import Dataset
    >>> Dataset({"x": [5, 6]}).cache(Dictionary()).column("x").tolist(), len(Dictionary.held)
    ([5, 6], 1)
    """

    _device: int | None = None
    _copies = True  # whether it keeps a copy of what it is given
    _is_at_hand = False  # whether an open part costs nothing to keep

    @abstractmethod
    def get(self, name: str) -> Any:
        """Bytes or another buffer, or None. A name is a relative path, such as `a/b.arrow`."""

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Keep `data`, in the place of whatever has that name."""

    def _describe(self, name: str) -> str:
        return f"{name} in {type(self).__name__}"

    def _has_room(self, size: float) -> bool:
        return True

    def _save(self, name: str, table: TensorTable) -> None:
        self.put(name, b"".join(encode(table, name.rpartition("/")[2])))

    def _load(self, name: str, schema: Schema, rows: int) -> Part | None:
        data = self.get(name)
        return None if data is None else FilePart(data, name.rpartition("/")[2], schema, rows)


class MemoryStore(CacheStore):
    """The first parts to come stay, and nothing is evicted.

    Every epoch reads everything, so a newcomer is no likelier to be needed than the part that it
    would push out. Evicting the least recently used would even hit nothing at all in file order.
    """

    _copies = False
    _is_at_hand = True

    def __init__(self, max_bytes: float, device: int | None) -> None:
        self.max_bytes, self._device = max_bytes, device
        self.held: dict[str, Any] = {}
        self.size = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryStore, (self.max_bytes, self._device)

    def get(self, name: str) -> Any:
        return self.held.get(name)

    def put(self, name: str, data: Any) -> None:
        size = data.nbytes if isinstance(data, TensorTable) else len(data)
        with self._lock:
            if name not in self.held and self._has_room(size):
                self.held[name], self.size = data, self.size + size

    def _has_room(self, size: float) -> bool:
        return self.size + size <= self.max_bytes

    def _save(self, name: str, table: TensorTable) -> None:
        if self._device is not None and self._has_room(table.nbytes):
            table = table._with_arrays(partial(kept_on, device=self._device))
        self.put(name, table)

    def _load(self, name: str, schema: Schema, rows: int) -> Part | None:
        return Part(self.held[name]) if name in self.held else None


class DiskStore(CacheStore):
    """A file appears by a rename, whole. It is not synced: checksums catch a loss of power."""

    _is_at_hand = True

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
        with _locked(path, wait) as descriptor:
            try:
                yield descriptor is not None
            finally:
                if descriptor is not None:
                    path.unlink()

    def clear(self, folder: str) -> None:
        for path in (self.root / folder).glob(f"rows-{'[0-9]' * 12}-{'[0-9]' * 12}.arrow"):
            path.unlink()

    def _describe(self, name: str) -> str:
        return str(self.root / name)

    def _save(self, name: str, table: TensorTable) -> None:
        self._write(name, encode(table, name.rpartition("/")[2]))

    def _write(self, name: str, runs: Sequence[Any]) -> None:
        unfinished = self._beside(name, "unfinished")
        with _locked(unfinished, wait=True) as descriptor:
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


@contextmanager
def _locked(path: Path, wait: bool) -> Iterator[int | None]:
    """A descriptor of `path`, or None if it is taken. Its holder may rename or remove the file."""
    import fcntl

    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                yield None
                return
            is_still_there = False
            with suppress(FileNotFoundError):
                is_still_there = os.path.samestat(os.fstat(descriptor), path.stat())
            if is_still_there:
                yield descriptor
                return
        finally:
            # Closing alone would leave the lock with any child that was forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)
