"""Where a cache's parts are kept: the base class, a user's store, and memory."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

from gpuloader._dataset.cache.interface import CacheStore
from gpuloader._dataset.cache.part import FilePart, Part, encode_part
from gpuloader._table import AnyTable, Schema
from gpuloader._table.devices import to_device_unpooled
from gpuloader._table.rows import to_plain


class PartStore(CacheStore):
    """What a cache asks of a store. Users' classes are wrapped, and inherit none of it.

    Attributes:
        device: The GPU that holds the parts, or None for the host.
        copies_tables: Whether `save` keeps a copy of the table, and not the table itself.
        keeps_parts_open: Whether an open part costs nothing to keep, and so is loaded only once.
    """

    device: int | None = None
    copies_tables = True
    keeps_parts_open = False

    def describe(self, name: str) -> str:
        """Name a part for an error message."""
        return name

    def has_room(self, size: float) -> bool:
        """Tell whether `size` more bytes would fit."""
        return True

    def save(self, name: str, table: AnyTable) -> None:
        """Store a part. The store may decline it, which only `load` shows."""
        self.put(name, b"".join(encode_part(table, base_name(name))))

    def load(self, name: str, schema: Schema, rows: int) -> Part | None:
        """Open a part that should have this schema and `rows` rows. None if it is absent."""
        data = self.get(name)
        return None if data is None else FilePart(data, base_name(name), schema, rows)


class CustomStore(PartStore):
    """The wrapper around a user's `CacheStore`."""

    def __init__(self, store: CacheStore) -> None:
        self._store = store

    def get(self, name: str) -> Any:
        return self._store.get(name)

    def put(self, name: str, data: bytes) -> None:
        self._store.put(name, data)

    def describe(self, name: str) -> str:
        return f"{name} in {type(self._store).__name__}"


class MemoryStore(PartStore):
    """A store of up to `max_bytes` in the memory of the host or a GPU. It pickles as empty.

    The first parts to come stay, and nothing is evicted. Every epoch reads everything, so a
    newcomer is no likelier to be needed than the part that it would push out. Evicting the least
    recently used would even hit nothing at all in file order.
    """

    copies_tables = False
    keeps_parts_open = True

    def __init__(self, max_bytes: float, device: int | None) -> None:
        self.max_bytes = max_bytes
        self.device = device
        self._contents: dict[str, Any] = {}  # tables, or bytes under `raw=True`
        self._used_bytes = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryStore, (self.max_bytes, self.device)

    def get(self, name: str) -> Any:
        return self._contents.get(name)

    def put(self, name: str, data: bytes | AnyTable) -> None:
        size = data.nbytes if isinstance(data, AnyTable) else len(data)
        with self._lock:
            if name not in self._contents and self.has_room(size):
                self._contents[name] = data
                self._used_bytes += size

    def has_room(self, size: float) -> bool:
        return self._used_bytes + size <= self.max_bytes

    def save(self, name: str, table: AnyTable) -> None:
        if self.device is not None and self.has_room(table.nbytes):
            upload = partial(to_device_unpooled, device=self.device)
            table = to_plain(table)._with_arrays(upload)
        self.put(name, table)

    def load(self, name: str, schema: Schema, rows: int) -> Part | None:
        return Part(self._contents[name]) if name in self._contents else None


def base_name(name: str) -> str:
    """Return a stored name without its folder."""
    _, _, file_name = name.rpartition("/")
    return file_name
