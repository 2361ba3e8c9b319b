"""Scalar columns of one width, row by row: a random row then costs a few cache misses in all."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from gpuloader.backends.cpu import kernels
from gpuloader.table import Array
from gpuloader.table.memory import empty

Member = TypeVar("Member")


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


def deinterleaved(runs: Sequence[Array]) -> list[Array]:
    """As columns, runs of records end to end."""
    sizes = [len(run) for run in runs]
    pieces = np.repeat(np.arange(len(runs), dtype=np.uint32), sizes)
    rows = np.concatenate([np.arange(size, dtype=np.uint32) for size in sizes])
    return gathered(addresses(runs), pieces, rows, [runs[0].dtype] * runs[0].shape[1])


def address(array: Array) -> int:
    return array.ctypes.data


def addresses(arrays: Iterable[Array]) -> Array:
    return np.array([address(array) for array in arrays], np.int64)


def _tiled(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array with room behind it for the rest of its last tile."""
    return empty((shape[0] + -shape[0] % kernels.TILE, *shape[1:]), dtype)[: shape[0]]


def _word(array: Array) -> Any:
    return np.dtype(f"u{array.itemsize}").type(0)
