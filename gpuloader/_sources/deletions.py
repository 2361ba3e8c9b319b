"""The rows that a table has deleted, and that its files still hold."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from gpuloader._table import Array


class Deletions:
    """The set of a table's deleted rows.

    A row is identified by its stored number, which counts through all the files and includes
    deleted rows.
    """

    def __init__(self, rows: Array) -> None:
        self._rows = rows.astype("<i8", copy=False)  # ascending and distinct

    def counts(self, borders: Sequence[int]) -> list[int]:
        """Return how many deleted rows lie between each border and the next."""
        return np.diff(self._rows.searchsorted(borders)).tolist()

    def drop_deleted(self, positions: Array, first_row: int) -> Array:
        """Return those of the ascending `positions`, counted from `first_row`, that remain."""
        if not len(positions):
            return positions
        length = int(positions[-1]) + 1
        start, stop = self._rows.searchsorted([first_row, first_row + length])
        is_live = np.ones(length, bool)
        is_live[self._rows[start:stop] - first_row] = False
        return positions[is_live[positions]]

    def renumber(self, rows: Array) -> Array:
        """Convert stored numbers to numbers among the rows that are not deleted."""
        return rows - self._rows.searchsorted(rows)

    def digest(self) -> bytes:
        """Return a hash of the set, for a state's fingerprint."""
        return hashlib.sha256(self._rows.data).digest()
