"""A block: many batches, laid out so that handing one over is only a matter of views."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from gpuloader._table import Array


def borders_of(sizes: list[int]) -> Array:
    return np.array(list(accumulate(sizes, initial=0)), np.int64)


class Dense(NamedTuple):
    """Batches end to end along the first axis; `sizes` has the length of each."""

    array: Array
    sizes: list[int]

    def views(self) -> list[Array]:
        array = self.array
        return [array[start:stop] for start, stop in pairwise(accumulate(self.sizes, initial=0))]

    def runs(self, steps: int) -> Iterator[Dense]:
        """The same batches, `steps` at a time."""
        sizes = [self.sizes[first : first + steps] for first in range(0, len(self.sizes), steps)]
        return map(Dense, Dense(self.array, list(map(sum, sizes))).views(), sizes)


class Lists(NamedTuple):
    """Each batch's values, and its own offsets, which start at 0."""

    values: Dense | Lists
    offsets: Dense
    shortest: list[int]
    longest: list[int]

    def flat(self) -> list[Dense]:
        """The innermost values, then the offsets from the outside in."""
        values, *inner = [self.values] if isinstance(self.values, Dense) else self.values.flat()
        return [values, self.offsets, *inner]


class Padded(NamedTuple):
    """Batch `i` is a grid of `shapes[i]`, at the start of its aligned stretch of `grids`."""

    grids: Dense
    shapes: list[tuple[int, ...]]

    def views(self) -> Iterator[Array]:
        for grid, shape in zip(self.grids.views(), self.shapes, strict=True):
            yield grid.reshape(-1)[: math.prod(shape)].reshape(shape)


class Keyed(NamedTuple):
    """Within each batch, one key after another. `counts` has, by batch, the ids of each key."""

    ids: Dense
    lengths: Dense
    weights: Dense | None
    counts: list[list[int]]


BlockColumn: TypeAlias = Dense | Lists | Padded | Keyed


class Block(NamedTuple):
    sizes: list[int]
    columns: dict[str, BlockColumn]

    @property
    def nbytes(self) -> int:
        return sum(map(_nbytes, self.columns.values()))


def _nbytes(column: BlockColumn) -> int:
    if isinstance(column, Dense):
        return column.array.nbytes
    return sum(_nbytes(part) for part in column if isinstance(part, Dense | Lists))
