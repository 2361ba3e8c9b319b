"""A limit on how much more the rows of a pass may weigh than their metadata says.

Footers give only totals for a row group, and often none for text. A decoder learns the real size
just before it allocates, and claims the excess here.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial

_current = threading.local()


class TooHeavyError(Exception):
    """The allowance is spent. The pass goes on with fewer rows at a time, so no user sees this."""


class Allowance:
    def __init__(self, limit_bytes: float) -> None:
        self._limit = limit_bytes
        self._excesses: dict[Hashable, float] = {}
        self._lock = threading.Lock()

    def claim(self, piece: Hashable, excess_bytes: float) -> None:
        """It replaces the piece's earlier claim. A piece that is light leaves room for others."""
        with self._lock:
            self._excesses[piece] = excess_bytes
            if excess_bytes > 0 and sum(self._excesses.values()) > self._limit:
                del self._excesses[piece]
                raise TooHeavyError

    def release(self, piece: Hashable) -> None:
        with self._lock:
            self._excesses.pop(piece, None)

    @contextmanager
    def decoding(self, piece: Hashable) -> Iterator[None]:
        """Meanwhile, `current_claim` on this thread is for that piece."""
        _current.claim = partial(self.claim, piece)
        try:
            yield
        finally:
            del _current.claim


def current_claim() -> Callable[[float], None]:
    """What to call with a piece's excess so far. Outside a pass there is no limit."""
    return getattr(_current, "claim", lambda excess_bytes: None)
