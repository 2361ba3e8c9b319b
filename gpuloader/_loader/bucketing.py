"""An order for a window in which rows of like length share a batch."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from gpuloader._base.arguments import whole_number
from gpuloader._base.errors import unknown_column
from gpuloader._plan import Permutation
from gpuloader._plan.epoch import even_cuts
from gpuloader._plan.random import derive_keys
from gpuloader._table import Array, Ragged, Schema, TensorTable
from gpuloader._table.devices import to_device
from gpuloader._table.rows.order import permuted
from gpuloader._table.text import bytes_of


class Bucketing(NamedTuple):
    column: str
    batches: int  # the most that are sorted together

    @classmethod
    def checked(cls, column: str, batches: int, schema: Schema) -> Bucketing:
        if column not in schema:
            raise unknown_column(column, schema, "bucket_by", "the dataset")
        if not (schema[column].is_list or schema[column].is_text):
            raise ValueError(
                f"bucket_by: column {column!r} is {schema[column].type}; name a list or text"
            )
        return cls(column, whole_number("bucket_batches", batches, 1))

    def lengths(self, piece: TensorTable) -> Array:
        column = piece[self.column]
        offsets = column.offsets if isinstance(column, Ragged) else bytes_of(column)[1]
        return np.diff(to_device(offsets, None))

    def order(self, lengths: Array, shuffle: Permutation, sizes: list[int]) -> Array:
        """`shuffle`, with each buffer's rows sorted and then cut into batches in a random order.

        Rows beyond the batches of `sizes` are to be dropped, and stay a random draw.
        """
        rows = permuted(shuffle, 0, shuffle.size)
        # NumPy sorts 16 bits or fewer in linear time.
        lengths = lengths.astype(np.min_scalar_type(lengths.max()))
        borders = list(accumulate(sizes, initial=0))
        for first, stop in even_cuts(0, len(sizes), self.batches):
            buffer = rows[borders[first] : borders[stop]]
            rising = buffer[np.argsort(lengths[buffer], kind="stable")]
            turns = Permutation(stop - first, derive_keys(*shuffle.keys, "buckets", first))
            steps = (turns.at(np.arange(turns.size)) + first).tolist()
            cuts = pairwise(accumulate((sizes[step] for step in steps), initial=0))
            for step, (start, end) in zip(steps, cuts, strict=True):
                rows[borders[step] : borders[step + 1]] = rising[start:end]
        return rows
