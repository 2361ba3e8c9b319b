"""Computes the rows of a permutation, and finds the pieces that they lie in."""

from __future__ import annotations

import numpy as np

from gpuloader._base.memory import empty
from gpuloader._kernels import compiled_kernels
from gpuloader._plan import Permutation
from gpuloader._table.ragged import Array

# In NumPy, permuting one position takes about as long as loading this many bytes.
_BYTES_PER_POSITION = 16
_GUESSES_PER_PIECE = 64  # at most


def permutation_rows(order: Permutation, start: int, count: int) -> Array:
    """Return the rows that `order` puts at the `count` positions from `start`, as uint32."""
    kernels = compiled_kernels(count * _BYTES_PER_POSITION)
    if kernels is None and 2 * count >= order.size:
        return order.whole()[start : start + count].astype(np.uint32)
    if kernels is None:
        return order.at(np.arange(start, start + count)).astype(np.uint32)
    rows = empty((count,), np.uint32)
    kernels.permute(order.size, np.array(order.keys, np.uint32), *order.grid, start, rows)
    return rows


class Locator:
    """Finds the piece that each row of a window lies in.

    A coarse table of guesses finds nearly every row's piece in one step, where a binary search
    takes several.
    """

    def __init__(self, starts: Array) -> None:
        """`starts` has each piece's first row, and then the end."""
        self._starts = starts
        end = int(starts[-1])
        # There is a guess for every `2**shift` rows: the piece that the first of them lies in.
        self._shift = (end // (_GUESSES_PER_PIECE * len(starts))).bit_length()
        guessed_rows = np.arange(0, end, 1 << self._shift)
        self._guesses = starts.searchsorted(guessed_rows, "right") - 1

    def locate(self, rows: Array) -> tuple[Array, Array]:
        """Return each row's piece, and its row within that piece, both as uint32.

        If `rows` is uint32, it may be overwritten.
        """
        kernels = compiled_kernels()
        if kernels is None or self._starts[-1] > 2**32:
            pieces = self._starts.searchsorted(rows, "right") - 1
            rows_in_piece = rows - self._starts[pieces]
            return pieces.astype(np.uint32), rows_in_piece.astype(np.uint32)
        pieces = empty(rows.shape, np.uint32)
        rows_in_piece = rows.astype(np.uint32, copy=False)  # the kernel converts them in place
        kernels.locate(self._starts, self._guesses, self._shift, rows_in_piece, pieces)
        return pieces, rows_in_piece
