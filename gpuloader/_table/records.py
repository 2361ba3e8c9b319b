"""The gather kernels, with their results allocated.

**Records** are scalar columns of one width, row by row: a random row then costs few cache misses.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import empty
from gpuloader._kernels import gather as kernels
from gpuloader._table import Array, Ragged

Member = TypeVar("Member")


class Locator(NamedTuple):
    """A coarse table finds nearly every row's piece in one step, where a search takes several."""

    starts: Array  # each piece's first row, then the end
    guesses: Array
    shift: int

    @classmethod
    def of(cls, starts: Array) -> Locator:
        shift = (int(starts[-1]) // (64 * len(starts))).bit_length()
        guesses = np.searchsorted(starts, np.arange(0, starts[-1], 1 << shift), "right") - 1
        return cls(starts, guesses, shift)

    def locate(self, rows: Array) -> Array:
        """The piece of each of `rows`, which become rows of their pieces."""
        kernels.locate(*self, rows, pieces := empty(rows.shape, np.uint32))
        return pieces


def grouped(by_dtype: Mapping[np.dtype[Any], list[Member]]) -> list[list[Member]]:
    """Groups that are narrow enough for the kernels."""
    return [
        members[first : first + kernels.MAX_RECORD_BYTES // dtype.itemsize]
        for dtype, members in by_dtype.items()
        for first in range(0, len(members), kernels.MAX_RECORD_BYTES // dtype.itemsize)
    ]


def interleaved(columns: Sequence[Array]) -> Array:
    rows = len(columns[0])
    records = _tiled((rows, len(columns)), columns[0].dtype)
    kernels.interleave(addresses(columns), rows, _word(records), address(records))
    return records


def gathered(bases: Array, pieces: Array, rows: Array, dtypes: Sequence[Any]) -> list[Array]:
    """As columns, the chosen rows of the records that begin at `bases`."""
    columns = [_tiled((len(rows),), dtype) for dtype in dtypes]
    if len(rows):
        kernels.gather_records(bases, pieces, rows, _word(columns[0]), addresses(columns))
    return columns


def gathered_dense(
    bases: Array, pieces: Array, rows: Array, likes: Sequence[tuple[tuple[int, ...], Any]]
) -> list[Array]:
    """The chosen rows of several arrays, each with that shape of row and dtype."""
    outs = [empty((len(rows), *shape), dtype) for shape, dtype in likes]
    if outs and len(rows):
        sizes = np.array([out.nbytes // len(rows) for out in outs], np.int64)
        kernels.gather_dense(bases, pieces, rows, sizes, addresses(outs))
    return outs


def gathered_lists(
    bases: Array, pieces: Array, spans: Array, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Ragged:
    """The lists that `spans` mark, whose items have that shape and dtype."""
    offsets = empty((len(spans) + 1,), np.int64)
    values = empty((kernels.count_items(spans), *shape), dtype)
    size = math.prod(shape) * dtype.itemsize
    kernels.gather_lists(bases, pieces, spans, size, address(values), offsets)
    return Ragged._trusted(values, offsets)


def deinterleaved(runs: Sequence[Array]) -> list[Array]:
    """As columns, runs of records end to end."""
    sizes = [len(run) for run in runs]
    pieces = np.repeat(np.arange(len(runs), dtype=np.uint32), sizes)
    rows = np.concatenate([np.arange(size, dtype=np.uint32) for size in sizes])
    return gathered(addresses(runs), pieces, rows, [runs[0].dtype] * runs[0].shape[1])


def address(array: Array) -> int:
    return pa.py_buffer(array).address  # quicker than `ctypes`, and refuses a strided array


def addresses(arrays: Iterable[Array]) -> Array:
    return np.array([address(array) for array in arrays], np.int64)


def _tiled(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array with room behind it for the rest of its last tile."""
    return empty((shape[0] + -shape[0] % kernels.TILE, *shape[1:]), dtype)[: shape[0]]


def _word(array: Array) -> Any:
    return np.dtype(f"u{array.itemsize}").type(0)
