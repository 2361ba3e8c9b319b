"""The loader that needs no framework, whose batches are `TensorTable`s."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import chain, repeat
from typing import NamedTuple

from gpuloader._loader.base import BaseLoader
from gpuloader._loader.block import Block, BlockColumn, Dense, Lists, Padded
from gpuloader._table import Column, Ragged, TensorTable, flat_names, nest


class _ListColumn(NamedTuple):
    """A list column, and the names of its values and offsets in a bundle."""

    name: str
    array_names: list[str]


class Loader(BaseLoader[TensorTable]):
    """Yields `TensorTable`s of NumPy or CuPy arrays. Every row comes exactly once in an epoch.

    A batch is writable, stays valid while it is held, and shares no element with another batch
    or with the source.

    Args:
        dataset: A `Dataset`, or anything that one can be made from.
        batch_size: The number of rows in a batch, on each rank.
        shuffle: True mixes partitions and rows; "local" keeps the partitions in order and mixes
            the rows within each window; "global" is a true permutation, for data in memory or
            wholly cached.
        seed: With the epoch's number, it decides the order.
        drop_last: Leave out the rows that do not fill a batch on every rank.
        steps: Make each pass this many batches, which go on from where the last pass stopped, and
            from one epoch into the next. By default a pass is an epoch.
        transforms: They are applied in turn to many batches' rows at once, on the device that
            builds blocks, and are never cached. See `gpuloader.transforms`.
        bucket_by: A list or text column. Rows of similar length in it share a batch.
        bucket_batches: How many batches' rows are sorted together for that.
        device: "cpu", "cuda" or "cuda:N". By default the current GPU, if CuPy finds one.
        rank, world_size: They choose this process's shard of the rows. By default they come from
            torch.distributed, JAX, tf.distribute or torchrun's environment when a pass starts.
        buffer_bytes: A bound on the data in flight. A quarter of it is shuffled at a time.
        threads: How many decode and gather. By default it is this rank's share of the cores and of
            the container's CPU quota, and at most 16.

    >>> [batch["x"].tolist() for batch in Loader({"x": [1, 2, 3]}, batch_size=2)]
    [[1, 2], [3]]
    """

    def _batches_of(self, block: Block) -> Iterable[TensorTable]:
        # The chains of `map` and `zip` run no Python code for each column.
        columns = {name: _views(column) for name, column in block.columns.items()}
        if not block.bundles:
            views_by_batch = zip(*columns.values(), strict=True)
            dicts = map(dict, map(zip, repeat(list(columns)), views_by_batch))
            return map(TensorTable._unchecked, dicts, block.sizes)

        # Each source gives, batch after batch, the arrays for some of the names.
        names: list[str] = []
        sources: list[Iterable[Sequence[Column]]] = []
        for bundle in block.bundles:
            names += bundle.names
            groups = (group.group_by_batch(group.views()) for group in bundle.batch_groups())
            sources.append(chain.from_iterable(groups))
        if columns:
            names += columns
            sources.append(zip(*columns.values(), strict=True))
        arrays_by_batch = map(chain, *sources)
        bundled_lists = [column for column in self._list_columns if column.name not in columns]
        return map(partial(self._assemble, names, bundled_lists), arrays_by_batch, block.sizes)

    @cached_property
    def _list_columns(self) -> list[_ListColumn]:
        """The list columns that are not padded."""
        fields = (field for field in self.schema.values() if field.is_list and not field.padding)
        return [_ListColumn(field.name, flat_names(field.name, field.depth)) for field in fields]

    @cached_property
    def _empty_batch(self) -> dict[str, Column]:
        """A dict with the columns' names in order, which each batch copies and fills."""
        return dict.fromkeys(self.schema)

    def _assemble(
        self, names: list[str], lists: list[_ListColumn], arrays: Iterable[Column], rows: int
    ) -> TensorTable:
        """Makes a batch of the named `arrays`, with the values and offsets of `lists` joined."""
        columns = self._empty_batch.copy()
        columns.update(zip(names, arrays, strict=True))
        for name, array_names in lists:
            values, *offsets = map(columns.pop, array_names)
            columns[name] = nest(values, offsets)
        return TensorTable._unchecked(columns, rows)


def _views(column: BlockColumn) -> Iterable[Column]:
    """Returns a view of the column for each batch."""
    if isinstance(column, Lists):
        return map(Ragged._unchecked, _views(column.values), column.offsets.views())
    assert isinstance(column, Dense | Padded)
    return column.views()
