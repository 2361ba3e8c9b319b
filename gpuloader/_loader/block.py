"""A block: many batches, laid out so that handing one over takes only views."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise, starmap
from typing import NamedTuple, TypeAlias

import numpy as np

from gpuloader._base.errors import DataError
from gpuloader._table import Array

# In items, which makes it a multiple of the 64 bytes that TensorFlow's kernels demand.
GRID_ALIGNMENT = 64
# Tensors are made shortly before they are due. Thousands alive at once would fall out of the
# processor's cache and set off Python's cycle collector, at more cost than making them.
_BATCHES_PER_GROUP = 128


def borders_of(sizes: list[int]) -> Array:
    """Returns where each batch starts, and then where the last one ends."""
    return np.array(list(accumulate(sizes, initial=0)), np.int64)


def too_long_to_pad(name: str, longest: int, width: int) -> DataError:
    return DataError(
        f"column {name!r} has a list of {longest} items, too long to pad to {width}; "
        "raise its width in lists="
    )


class Dense(NamedTuple):
    """One array that has its batches end to end along the first axis.

    Attributes:
        sizes: The length of each batch.
        slot_sizes: If given, each batch lies at the start of a slot of that length.
    """

    array: Array
    sizes: list[int]
    slot_sizes: list[int] | None = None

    @property
    def nbytes(self) -> int:
        return sum(self.sizes) * self.array[:1].nbytes

    def views(self) -> list[Array]:
        """Returns a view for each batch."""
        array = self.array
        starts = accumulate(self.slot_sizes or self.sizes, initial=0)
        return [
            array[start : start + size] for start, size in zip(starts, self.sizes, strict=False)
        ]

    def batch_groups(self) -> Iterator[Dense]:
        """Yields the same batches, in groups whose tensors are made together."""
        start = 0
        for first in range(0, len(self.sizes), _BATCHES_PER_GROUP):
            group = slice(first, first + _BATCHES_PER_GROUP)
            sizes = self.sizes[group]
            slot_sizes = self.slot_sizes[group] if self.slot_sizes else None
            stop = start + sum(slot_sizes or sizes)
            yield Dense(self.array[start:stop], sizes, slot_sizes)
            start = stop


class Lists(NamedTuple):
    """A list column. Each batch has its values, and offsets that start at 0.

    `shortest` and `longest` have the extreme lengths of each batch's lists.
    """

    values: Dense | Lists
    offsets: Dense
    shortest: list[int]
    longest: list[int]

    def flatten(self) -> list[Dense]:
        """Returns the innermost values, and then the offsets from the outside in."""
        if isinstance(self.values, Dense):
            return [self.values, self.offsets]
        values, *inner_offsets = self.values.flatten()
        return [values, self.offsets, *inner_offsets]


class Padded(NamedTuple):
    """A padded list column.

    Batch `i` is a grid of `shapes[i]`, at the start of its own aligned part of `grids`.
    """

    grids: Dense
    shapes: list[tuple[int, ...]]

    def views(self) -> Iterator[Array]:
        """Yields a view for each batch."""
        for grid, shape in zip(self.grids.views(), self.shapes, strict=True):
            yield grid.reshape(-1)[: math.prod(shape)].reshape(shape)


class Keyed(NamedTuple):
    """The arrays of a TorchRec `KeyedJaggedTensor`. Each batch has one key after another.

    `counts[batch][key]` is the number of ids.
    """

    ids: Dense
    lengths: Dense
    weights: Dense | None
    counts: list[list[int]]


BlockColumn: TypeAlias = Dense | Lists | Padded | Keyed


class Bundle(NamedTuple):
    """Many arrays of a block that lie in one arena, and so are handed over together.

    Batch `i` of the array `names[k]` is `arena[starts[k, i] : starts[k, i + 1]]`. The arrays come
    in order, with gaps between them. If there are `shapes`, the batch is instead an array of shape
    `shapes[k, i]` at the start of that range.
    """

    arena: Array
    names: list[str]
    starts: Array
    shapes: Array | None = None

    @property
    def nbytes(self) -> int:
        items_by_array = self.starts[:, -1] - self.starts[:, 0]
        return int(items_by_array.sum()) * self.arena[:1].nbytes

    @property
    def num_batches(self) -> int:
        return self.starts.shape[1] - 1

    def trim(self) -> Bundle:
        """Returns the bundle with only the part of the arena that has its arrays."""
        start = self.starts[0, 0]
        stop = self.starts[-1, -1]
        return self._replace(arena=self.arena[start:stop], starts=self.starts - start)

    def batch_groups(self) -> Iterator[Bundle]:
        """Yields the same batches, in groups whose tensors are made together."""
        for first in range(0, self.num_batches, _BATCHES_PER_GROUP):
            stop = first + _BATCHES_PER_GROUP
            shapes = None if self.shapes is None else self.shapes[:, first:stop]
            yield Bundle(self.arena, self.names, self.starts[:, first : stop + 1], shapes)

    def views(self) -> list[Array]:
        """Returns a view of each array of the first batch, then of the second, and so on."""
        strided = self._as_one_strided_array()
        if strided is not None:
            return list(chain.from_iterable(strided))

        starts = self.starts[:, :-1]
        stops = self.starts[:, 1:]
        if self.shapes is not None:
            # A shape ends with the axes of an item of the arena. Those before them count items.
            item_axes = self.arena.ndim - 1
            outer_axes = self.shapes.shape[2] - item_axes
            stops = starts + self.shapes[..., :outer_axes].prod(axis=2)
        # `map` makes the views without running Python code for each.
        slices = map(slice, starts.T.ravel().tolist(), stops.T.ravel().tolist())
        views = map(self.arena.__getitem__, slices)
        if self.shapes is None or self.shapes.shape[2] == self.arena.ndim:
            return list(views)
        return list(map(type(self.arena).reshape, views, self.view_shapes()))

    def view_shapes(self) -> list[list[int]]:
        """Returns the `shapes` in the order of `views`."""
        assert self.shapes is not None
        axes = self.shapes.shape[2]
        return self.shapes.swapaxes(0, 1).reshape(-1, axes).tolist()

    def group_by_batch(self, arrays: Iterable[Array]) -> Iterator[Sequence[Array]]:
        """Returns a list for each batch, of `arrays` that come in the order of `views`."""
        all_arrays = list(arrays)
        borders = range(0, len(all_arrays) + 1, len(self.names))
        slices = starmap(slice, pairwise(borders))
        return map(all_arrays.__getitem__, slices)

    def _as_one_strided_array(self) -> Array | None:
        """Returns a view indexed by batch, array and row, or None if the layout is irregular.

        All batches must be equally long, and the arrays evenly spaced.
        """
        starts = self.starts
        first = int(starts[0, 0])
        batch_length = int(starts[0, 1]) - first
        if self.shapes is not None or not batch_length:
            return None
        num_arrays, num_borders = starts.shape
        spacing = (int(starts[-1, 0]) - first) // max(num_arrays - 1, 1)
        array_starts = first + np.arange(num_arrays) * spacing
        regular_starts = np.add.outer(array_starts, np.arange(num_borders) * batch_length)
        if (starts != regular_starts).any():
            return None

        arena = self.arena
        item_bytes = arena.strides[0]
        shape = (self.num_batches, num_arrays, batch_length, *arena.shape[1:])
        strides = (batch_length * item_bytes, spacing * item_bytes, *arena.strides)
        if isinstance(arena, np.ndarray):
            return np.ndarray(shape, arena.dtype, arena, first * item_bytes, strides)
        return type(arena)(shape, arena.dtype, arena.data + first * item_bytes, strides)  # CuPy's


class Block(NamedTuple):
    """Consecutive batches, of `sizes` rows each, that were built together.

    Each column is either among the `columns`, or has its arrays in the `bundles`.
    """

    sizes: list[int]
    columns: dict[str, BlockColumn]
    bundles: Sequence[Bundle] = ()

    @property
    def nbytes(self) -> int:
        parts = chain.from_iterable(map(_dense_parts, self.columns.values()))
        return sum(part.nbytes for part in parts) + sum(bundle.nbytes for bundle in self.bundles)

    def arrays(self) -> Iterator[tuple[str, Array]]:
        """Yields each array with its column's name, and each bundle's arena with its first name."""
        for name, column in self.columns.items():
            for dense in _dense_parts(column):
                yield name, dense.array
        for bundle in self.bundles:
            yield bundle.names[0], bundle.arena

    def map_arrays(self, convert: Callable[[Array], Array]) -> Block:
        """Returns the block with `convert` applied to each of its `arrays`."""
        return self.map_parts(
            lambda dense: dense._replace(array=convert(dense.array)),
            lambda bundle: bundle._replace(arena=convert(bundle.arena)),
        )

    def map_parts(
        self, convert_dense: Callable[[Dense], Dense], convert_bundle: Callable[[Bundle], Bundle]
    ) -> Block:
        """Returns the block with each `Dense` in its columns, and each bundle, converted."""
        columns = {name: _map_dense(column, convert_dense) for name, column in self.columns.items()}
        return Block(self.sizes, columns, list(map(convert_bundle, self.bundles)))


def _dense_parts(column: BlockColumn) -> list[Dense]:
    if isinstance(column, Dense):
        return [column]
    if isinstance(column, Lists):
        return [*_dense_parts(column.values), column.offsets]
    if isinstance(column, Padded):
        return [column.grids]
    if column.weights is None:
        return [column.ids, column.lengths]
    return [column.ids, column.lengths, column.weights]


def _map_dense(column: BlockColumn, convert: Callable[[Dense], Dense]) -> BlockColumn:
    if isinstance(column, Dense):
        return convert(column)
    if isinstance(column, Lists):
        values = _map_dense(column.values, convert)
        assert isinstance(values, Dense | Lists)
        return Lists(values, convert(column.offsets), column.shortest, column.longest)
    if isinstance(column, Padded):
        return Padded(convert(column.grids), column.shapes)
    weights = None if column.weights is None else convert(column.weights)
    return Keyed(convert(column.ids), convert(column.lengths), weights, column.counts)
