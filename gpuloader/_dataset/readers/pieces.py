"""Cutting a slice into pieces, and taking rows out of a stream of pieces.

A piece is the rows of a slice that are decoded at once.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from gpuloader._plan import Slice
from gpuloader._table import Array, TableT
from gpuloader._table.rows import concat, slice_rows, take


def piece_bounds(slice_: Slice, piece_rows: int) -> Iterator[tuple[int, int]]:
    """Return each piece's start and stop. Cuts fall on multiples of `piece_rows`."""
    first_cut = (slice_.start // piece_rows + 1) * piece_rows
    cuts = range(first_cut, slice_.stop, piece_rows)
    return pairwise([slice_.start, *cuts, slice_.stop])


def piece_row_numbers(slice_: Slice, piece_rows: int, first_row: int) -> Iterator[Array]:
    """Yield each piece's row numbers, for a partition that begins at `first_row`."""
    for start, stop in piece_bounds(slice_, piece_rows):
        yield first_row + np.arange(start, stop)


def trim_pieces(pieces: Iterator[TableT], read: Slice, wanted: Slice) -> Iterator[TableT]:
    """Yield the pieces of the slice `read`, without the rows that lie outside `wanted`."""
    if read == wanted:
        yield from pieces
        return
    first_row = read.start
    for piece in pieces:
        start = max(wanted.start - first_row, 0)
        stop = min(wanted.stop - first_row, piece.num_rows)
        yield slice_rows(piece, start, stop)
        first_row += piece.num_rows


def take_from_pieces(
    pieces: Iterator[TableT], first_row: int, row_arrays: Iterable[Array]
) -> Iterator[TableT]:
    """Yield a table for each array of row numbers, taken from pieces that begin at `first_row`.

    The numbers must be sorted, across the arrays too, so that only one piece is held at a time.
    """
    piece_start = piece_stop = first_row
    for rows in row_arrays:
        tables = []
        while len(rows):
            while rows[0] >= piece_stop:
                piece = next(pieces)
                piece_start = piece_stop
                piece_stop += piece.num_rows
            count = np.searchsorted(rows, piece_stop)
            tables.append(take(piece, rows[:count] - piece_start))
            rows = rows[count:]
        yield concat(tables)
