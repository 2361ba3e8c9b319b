"""Where a cache's parts are kept."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

from gpuloader._dataset.cache.interface import CacheStore
from gpuloader._dataset.cache.part import FilePart, Part, encode
from gpuloader._table import Schema, TensorTable
from gpuloader._table.devices import to_device_unpooled


class PartStore(CacheStore):
    """What a cache asks of a store. Users' classes are wrapped, and inherit none of it."""

    device: int | None = None
    copies = True  # whether it keeps a copy of what it is given
    is_at_hand = False  # whether an open part costs nothing to keep

    def describe(self, name: str) -> str:
        return name

    def has_room(self, size: float) -> bool:
        return True

    def save(self, name: str, table: TensorTable) -> None:
        self.put(name, b"".join(encode(table, name.rpartition("/")[2])))

    def load(self, name: str, schema: Schema, rows: int) -> Part | None:
        data = self.get(name)
        return None if data is None else FilePart(data, name.rpartition("/")[2], schema, rows)


class CustomStore(PartStore):
    def __init__(self, store: CacheStore) -> None:
        self._store = store

    def get(self, name: str) -> Any:
        return self._store.get(name)

    def put(self, name: str, data: bytes) -> None:
        self._store.put(name, data)

    def describe(self, name: str) -> str:
        return f"{name} in {type(self._store).__name__}"


class MemoryStore(PartStore):
    """The first parts to come stay, and nothing is evicted.

    Every epoch reads everything, so a newcomer is no likelier to be needed than the part that it
    would push out. Evicting the least recently used would even hit nothing at all in file order.
    """

    copies = False
    is_at_hand = True

    def __init__(self, max_bytes: float, device: int | None) -> None:
        self.max_bytes, self.device = max_bytes, device
        self.held: dict[str, Any] = {}
        self.size = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryStore, (self.max_bytes, self.device)

    def get(self, name: str) -> Any:
        return self.held.get(name)

    def put(self, name: str, data: Any) -> None:
        size = data.nbytes if isinstance(data, TensorTable) else len(data)
        with self._lock:
            if name not in self.held and self.has_room(size):
                self.held[name], self.size = data, self.size + size

    def has_room(self, size: float) -> bool:
        return self.size + size <= self.max_bytes

    def save(self, name: str, table: TensorTable) -> None:
        if self.device is not None and self.has_room(table.nbytes):
            table = table._with_arrays(partial(to_device_unpooled, device=self.device))
        self.put(name, table)

    def load(self, name: str, schema: Schema, rows: int) -> Part | None:
        return Part(self.held[name]) if name in self.held else None
