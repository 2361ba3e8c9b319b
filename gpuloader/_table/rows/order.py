"""A permutation's rows, and the pieces that they lie in."""

from __future__ import annotations

import numpy as np

from gpuloader._base.memory import empty
from gpuloader._kernels import compiled_kernels
from gpuloader._plan import Permutation
from gpuloader._table.ragged import Array

# In NumPy, a position takes about as long as loading this many bytes.
_BYTES_PER_POSITION = 16


def permuted(order: Permutation, start: int, count: int) -> Array:
    """What `order` has at `count` positions from `start` on, as uint32."""
    kernels = compiled_kernels(count * _BYTES_PER_POSITION)
    if kernels is None and 2 * count >= order.size:
        return order.whole()[start : start + count].astype(np.uint32)
    if kernels is None:
        return order.at(np.arange(start, start + count)).astype(np.uint32)
    rows = empty((count,), np.uint32)
    kernels.permute(order.size, np.array(order.keys, np.uint32), *order.grid, start, rows)
    return rows


class Locator:
    """A coarse table finds nearly every row's piece in one step, where a search takes several."""

    def __init__(self, starts: Array) -> None:
        """`starts` has each piece's first row, and then the end."""
        self._starts = starts
        self._shift = (int(starts[-1]) // (64 * len(starts))).bit_length()
        self._guesses = starts.searchsorted(np.arange(0, starts[-1], 1 << self._shift), "right") - 1

    def locate(self, rows: Array) -> tuple[Array, Array]:
        """Each row's piece and place in it, as uint32. `rows` of that dtype are overwritten."""
        kernels = compiled_kernels()
        if kernels is None or self._starts[-1] > 1 << 32:
            pieces = self._starts.searchsorted(rows, "right") - 1
            return pieces.astype(np.uint32), (rows - self._starts[pieces]).astype(np.uint32)
        pieces, places = empty(rows.shape, np.uint32), rows.astype(np.uint32, copy=False)
        kernels.locate(self._starts, self._guesses, self._shift, places, pieces)
        return pieces, places
