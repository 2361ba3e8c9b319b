"""The process's cache of footers, since Arrow and cuDF need a parsed one to read any row group."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from gpuloader._base.waiting import hold_lock

MAX_BYTES = 128 << 20  # of raw and parsed footers together, for all datasets
_PARSED_CHUNK_BYTES = 1 << 10  # what Arrow takes for each column of each row group
_PARSED_FILE_BYTES = 4 << 10

Value = TypeVar("Value")


def estimate_parsed_bytes(row_groups: int, columns: int) -> int:
    """Estimate the memory that a footer takes once it is parsed."""
    chunks = (row_groups + 1) * columns  # the schema counts as one more row group
    return _PARSED_FILE_BYTES + _PARSED_CHUNK_BYTES * chunks


class _Lru(Generic[Value]):
    """Values and their sizes by key, with the least recently used first."""

    def __init__(self) -> None:
        self.entries: OrderedDict[bytes, tuple[Value, int]] = OrderedDict()
        self.total_bytes = 0

    def get(self, key: bytes) -> Value | None:
        if key not in self.entries:
            return None
        self.entries.move_to_end(key)
        value, _ = self.entries[key]
        return value

    def put(self, key: bytes, value: Value, size: int) -> None:
        if self.get(key) is None:
            self.entries[key] = value, size
            self.total_bytes += size

    def evict_oldest(self) -> None:
        _, (_, size) = self.entries.popitem(last=False)
        self.total_bytes -= size


class FooterCache:
    """Raw and parsed footers by their digests, within `MAX_BYTES`.

    The footer that was parsed last stays however large it is, since its file is being read.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._raw: _Lru[bytes] = _Lru()
        self._parsed: _Lru[Any] = _Lru()  # each library has its own type
        self._lock = threading.Lock()
        self._parse_locks: WeakValueDictionary[bytes, threading.Lock] = WeakValueDictionary()

    def put_raw(self, digest: bytes, tail: bytes) -> None:
        with self._lock:
            self._raw.put(digest, tail, len(tail))
            self._evict()

    def get_or_parse(
        self,
        digest: bytes,
        read_tail: Callable[[], bytes],
        library: str,
        parse: Callable[[bytes], Value],
        parsed_bytes: int,
    ) -> Value:
        """Return a footer as `library` parses it, and read or parse only what is not cached."""
        key = digest + library.encode()
        with self._lock:
            parse_lock = self._parse_locks.setdefault(key, threading.Lock())
        with hold_lock(parse_lock):  # threads that begin a file together parse its footer once
            with self._lock:
                footer = self._parsed.get(key)
                tail = self._raw.get(digest)
            if footer is not None:
                return footer
            tail = tail or read_tail()
            footer = parse(tail)
            with self._lock:
                self._raw.put(digest, tail, len(tail))
                self._parsed.put(key, footer, parsed_bytes + len(tail))
                self._evict()
            return footer

    def _evict(self) -> None:
        """Evict footers until the rest fit.

        Parsed footers are ten times as large as raw ones, so they go first, down to half the limit.
        """
        raw, parsed = self._raw, self._parsed
        while raw.total_bytes + parsed.total_bytes > MAX_BYTES:
            if len(parsed.entries) > 1 and parsed.total_bytes > MAX_BYTES // 2:
                parsed.evict_oldest()
            elif raw.entries:
                raw.evict_oldest()
            else:
                return


FOOTER_CACHE = FooterCache()
if hasattr(os, "register_at_fork"):  # a thread that held a lock does not live on in the child
    os.register_at_fork(after_in_child=FOOTER_CACHE.clear)
