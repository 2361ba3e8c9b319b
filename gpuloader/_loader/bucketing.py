"""Orders a window so that rows of similar length share a batch."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gpuloader._base.arguments import whole_number
from gpuloader._base.errors import unknown_column
from gpuloader._plan import Permutation
from gpuloader._plan.epoch import split_evenly
from gpuloader._plan.random import derive_keys
from gpuloader._table import AnyTable, Array, Ragged, Schema
from gpuloader._table.devices import to_device
from gpuloader._table.rows.order import permutation_rows
from gpuloader._table.text import text_buffers


class Bucketing(NamedTuple):
    """A loader's `bucket_by` and `bucket_batches`. States store the fields in this order."""

    column: str
    batches: int  # the most whose rows are sorted together

    @classmethod
    def from_arguments(cls, column: str, batches: int, schema: Schema) -> Bucketing:
        """Checks the user's arguments against the schema."""
        if column not in schema:
            raise unknown_column(column, schema, "bucket_by", "the dataset")
        if not (schema[column].is_list or schema[column].is_text):
            raise ValueError(
                f"bucket_by: column {column!r} is {schema[column].type}; name a list or text"
            )
        return cls(column, whole_number("bucket_batches", batches, 1))

    def lengths(self, piece: AnyTable) -> Array:
        """Returns the length of each row's list, or the bytes of its text, on the host."""
        column = piece[self.column]
        offsets = column.offsets if isinstance(column, Ragged) else text_buffers(column)[1]
        return np.diff(to_device(offsets, None))

    def order(self, lengths: Array, shuffle: Permutation, sizes: list[int]) -> Array:
        """Returns the order of a window's rows, for batches of these `sizes`.

        The rows are shuffled, and then taken in groups of up to `self.batches` batches. Each group
        is sorted by length and cut into batches, which come in a random order. Rows beyond the last
        batch will be dropped, so they stay a random sample.
        """
        rows = permutation_rows(shuffle, 0, shuffle.size)
        # NumPy sorts 16 bits or fewer in linear time.
        lengths = lengths.astype(np.min_scalar_type(lengths.max()))
        borders = list(accumulate(sizes, initial=0))
        for first_step, stop_step in split_evenly(0, len(sizes), self.batches):
            group = rows[borders[first_step] : borders[stop_step]]
            sorted_rows = group[np.argsort(lengths[group], kind="stable")]
            keys = derive_keys(*shuffle.keys, "buckets", first_step)
            step_order = Permutation(stop_step - first_step, keys)
            steps = first_step + step_order.at(np.arange(step_order.size))
            start = 0
            for step in steps.tolist():
                stop = start + sizes[step]
                rows[borders[step] : borders[step + 1]] = sorted_rows[start:stop]
                start = stop
        return rows
