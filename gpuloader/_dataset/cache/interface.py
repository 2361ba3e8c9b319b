"""What users implement to keep a cache in a place of their own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any


class CacheStore(ABC):
    """A place of your own for a cache. It maps names to bytes, for several threads at once.

    What `get` returns is checked, and is rebuilt if it is absent or damaged, so a store may refuse
    or forget whatever it likes.

    >>> class Dictionary(CacheStore):
    ...     held = {}
    ...     def get(self, name):
    ...         return self.held.get(name)
    ...     def put(self, name, data):
    ...         self.held[name] = data
    >>> cached = Dataset({"x": [5, 6]}).cache(Dictionary())
    >>> cached.column("x").tolist(), len(Dictionary.held)
    ([5, 6], 1)
    """

    @abstractmethod
    def get(self, name: str, /) -> Any:
        """Return bytes or another buffer, or None. A name is a relative path, like `a/b.arrow`."""

    @abstractmethod
    def put(self, name: str, data: bytes, /) -> None:
        """Keep `data`, replacing whatever has that name."""
