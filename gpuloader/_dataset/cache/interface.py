"""What users implement to keep a cache in a place of their own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any


class CacheStore(ABC):
    """A place of your own for a cache: named runs of bytes, asked for from several threads at once.

    What `get` returns is checked, and made anew if it is absent or damaged, so a store may refuse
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
        """Bytes or another buffer, or None. A name is a relative path, such as `a/b.arrow`."""

    @abstractmethod
    def put(self, name: str, data: bytes, /) -> None:
        """Keep `data`, in the place of whatever has that name."""
