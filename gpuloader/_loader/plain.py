"""Batches as `TensorTable`s."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gpuloader._loader.base import BaseLoader, rows_of
from gpuloader._loader.block import Block, BlockColumn, Bundle, Dense, Lists, Padded
from gpuloader._table import Column, Ragged, TensorTable, flat_names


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
        transforms: Applied in turn to many batches' rows at once, on the batches' device, and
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
        if block.bundles:
            columns = self._with_bundles(columns, block.bundles)
        return map(TensorTable._trusted, rows_of(columns), block.sizes)

    def _with_bundles(
        self, columns: dict[str, Iterable[Column]], bundles: Sequence[Bundle]
    ) -> dict[str, Iterable[Column]]:
        for bundle in bundles:
            views, count = bundle.views(), len(bundle.names)
            columns.update({name: views[index::count] for index, name in enumerate(bundle.names)})
        for name in self.schema.keys() - columns.keys():
            values, *levels = flat_names(name, self.schema[name].depth)
            columns[name] = columns[values]
            for offsets in reversed(levels):
                columns[name] = map(Ragged._trusted, columns[name], columns[offsets])
        return {name: columns[name] for name in self.schema}


def _views(column: BlockColumn) -> Iterable[Column]:
    if isinstance(column, Lists):
        return map(Ragged._trusted, _views(column.values), column.offsets.views())
    assert isinstance(column, Dense | Padded)
    return column.views()
