"""A limit on how far the decoded rows of a pass may exceed the size that their metadata gives.

Footers give only totals for a row group, and often none for text. A decoder learns the real size
just before it allocates, and claims the excess here.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial

_current = threading.local()


class AllowanceExceededError(Exception):
    """The allowance is used up. The pass retries with fewer rows at a time, so no user sees it."""


class Allowance:
    """The excess bytes of the pieces in memory, whose sum must stay within a limit."""

    def __init__(self, limit_bytes: float) -> None:
        self._limit = limit_bytes
        self._excesses: dict[Hashable, float] = {}
        self._lock = threading.Lock()

    def claim(self, piece: Hashable, excess_bytes: float) -> None:
        """Replace a piece's earlier claim with its excess, or raise `AllowanceExceededError`.

        A piece that is smaller than expected has a negative excess, which leaves room for others.
        """
        with self._lock:
            self._excesses[piece] = excess_bytes
            if excess_bytes > 0 and sum(self._excesses.values()) > self._limit:
                del self._excesses[piece]
                raise AllowanceExceededError

    def release(self, piece: Hashable) -> None:
        """Drop a piece's claim, if it has one."""
        with self._lock:
            self._excesses.pop(piece, None)

    @contextmanager
    def decoding(self, piece: Hashable) -> Iterator[None]:
        """Make `current_claim` on this thread claim for `piece`, within the `with` statement."""
        _current.claim = partial(self.claim, piece)
        try:
            yield
        finally:
            del _current.claim


def current_claim() -> Callable[[float], None]:
    """Return the function that a decoder calls with its piece's excess bytes so far.

    Outside a pass there is no limit, and the function does nothing.
    """
    return getattr(_current, "claim", lambda excess_bytes: None)
