"""Batches as `TensorTable`s."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import chain

from gpuloader._loader.base import BaseLoader, rows_of
from gpuloader._loader.block import Block, BlockColumn, Dense, Lists, Padded
from gpuloader._table import Column, Ragged, TensorTable, flat_names, nested


class Loader(BaseLoader[TensorTable]):
    """Yields `TensorTable`s of NumPy or CuPy arrays. Every row comes exactly once in an epoch.

    A batch is writable, stays valid while it is held, and shares no element with another batch
    or with the source.

    Args:
        dataset: A `Dataset`, or anything that one can be made from.
        batch_size: Rows in a batch, on each rank.
        shuffle: True mixes partitions and rows; "local" keeps the partitions in order and mixes
            the rows within each window; "global" is a true permutation, for data in memory or
            wholly cached.
        seed: With the epoch's number, it decides the order.
        drop_last: Leave out the rows that do not fill a batch on every rank.
        steps: Make each pass this many batches, which go on from where the last pass stopped, and
            from one epoch into the next. By default a pass is an epoch.
        transforms: Applied in turn to many batches' rows at once, where blocks are built, and
            never cached. See `gpuloader.transforms`.
        bucket_by: A list or text column. Rows of like length in it share a batch.
        bucket_batches: How many batches' rows are sorted together for that.
        device: "cpu", "cuda" or "cuda:N". By default the current GPU, if CuPy finds one.
        rank, world_size: This process's share of the rows. By default, as torch.distributed,
            JAX, tf.distribute or torchrun's environment has them when a pass starts.
        buffer_bytes: A bound on the data in flight. A quarter of it is shuffled at a time.
        threads: For decoding and gathering; by default, this rank's share of the cores and of
            the container's CPU quota, and at most 16.

    >>> [batch["x"].tolist() for batch in Loader({"x": [1, 2, 3]}, batch_size=2)]
    [[1, 2], [3]]
    """

    def _batches(self, block: Block) -> Iterable[TensorTable]:
        columns = {name: _views(column) for name, column in block.columns.items()}
        if not block.bundles:
            return map(TensorTable._unchecked, rows_of(columns), block.sizes)
        names = [*chain.from_iterable(bundle.names for bundle in block.bundles), *columns]
        parts: list[Iterable[Sequence[Column]]] = [
            chain.from_iterable(run.by_batch(run.views()) for run in bundle.runs())
            for bundle in block.bundles
        ]
        if columns:
            parts.append(zip(*columns.values(), strict=True))
        lists = [(name, flat) for name, flat in self._flat_lists if name not in columns]
        return map(partial(self._table_of, names, lists), map(chain, *parts), block.sizes)

    @cached_property
    def _flat_lists(self) -> list[tuple[str, list[str]]]:
        """Each column of lists that is not padded, and the names of its arrays."""
        fields = (field for field in self.schema.values() if field.is_list and not field.padding)
        return [(field.name, flat_names(field.name, field.depth)) for field in fields]

    @cached_property
    def _columns_in_order(self) -> dict[str, Column]:
        return dict.fromkeys(self.schema)

    def _table_of(
        self,
        names: list[str],
        lists: list[tuple[str, list[str]]],
        arrays: Iterable[Column],
        rows: int,
    ) -> TensorTable:
        columns = self._columns_in_order.copy()
        columns.update(zip(names, arrays, strict=True))
        for name, flat in lists:
            values, *offsets = map(columns.pop, flat)
            columns[name] = nested(values, offsets)
        return TensorTable._unchecked(columns, rows)


def _views(column: BlockColumn) -> Iterable[Column]:
    if isinstance(column, Lists):
        return map(Ragged._unchecked, _views(column.values), column.offsets.views())
    assert isinstance(column, Dense | Padded)
    return column.views()
