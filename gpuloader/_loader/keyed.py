"""Lays columns of ids out as TorchRec does: within each batch, all of one key and then the next."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from gpuloader._base.errors import DataError, unknown_column
from gpuloader._devices import Backend
from gpuloader._loader.block import Dense, Keyed, borders_of
from gpuloader._table import Array, Ragged, Schema, TensorTable, unnest
from gpuloader._table.devices import namespace_of
from gpuloader._table.floats import cast_exactly

DEFAULT_KEYED_NAME = "keyed"


class KeyedGroup(NamedTuple):
    """The columns that make one `KeyedJaggedTensor`.

    Attributes:
        name: What a batch calls the tensor.
        columns: The columns of ids, which are its keys.
        weights: For some of those, the name of the column that has their weights.
    """

    name: str
    columns: tuple[str, ...]
    weights: Mapping[str, str]

    @property
    def all_columns(self) -> set[str]:
        """The columns of ids and of weights."""
        return {*self.columns, *self.weights.values()}

    def check(self, schema: Schema, targets: tuple[str, ...]) -> None:
        """Raises an error if any of the columns does not suit a `KeyedJaggedTensor`."""
        for name in self.columns:
            field = schema[name]
            is_id = field.dtype.kind in "iu" and field.dtype != np.uint64
            if not is_id or field.depth + len(field.shape) > 1:
                raise ValueError(
                    f"lists: column {name!r} is {field.type}, but a keyed one holds integers up to "
                    "int64, alone, in a list or in a vector; cast it with dtypes="
                )
        for name, weights_name in self.weights.items():
            if weights_name not in schema:
                raise unknown_column(weights_name, schema, "keyed_weights", "the dataset")
            ids = schema[name]
            weights = schema[weights_name]
            if weights.is_text or weights.shape != ids.shape or weights.depth != ids.depth:
                raise ValueError(
                    f"keyed_weights: column {weights_name!r} is {weights.type}, not a number for "
                    f"each id of {name!r}"
                )
        for target in targets:
            if target in self.all_columns:
                raise ValueError(f"lists: column {target!r} is a target, so it cannot be keyed")

    def lay_out(self, table: TensorTable, sizes: list[int], backend: Backend) -> Keyed:
        """Copies the group's columns into the keyed layout, for batches of these `sizes`."""
        lengths, id_counts = self._count_ids(table, sizes, backend)
        ids = [unnest(table[name])[0].reshape(-1) for name in self.columns]
        dtype = np.result_type(np.int32, *(array.dtype for array in ids))
        ids = [array.astype(dtype, copy=False) for array in ids]

        keyed_ids = _interleave(ids, id_counts, backend)
        del ids  # frees the casts
        keyed_lengths = _interleave(lengths, [sizes] * len(lengths), backend)
        keyed_weights = None
        if self.weights:
            weights = [self._weights_of(table, name) for name in self.columns]
            keyed_weights = _interleave(weights, id_counts, backend)
        counts_by_batch = list(map(list, zip(*id_counts, strict=True)))
        return Keyed(keyed_ids, keyed_lengths, keyed_weights, counts_by_batch)

    def _count_ids(
        self, table: TensorTable, sizes: list[int], backend: Backend
    ) -> tuple[list[Array], list[list[int]]]:
        """Returns two things for each column: its number of ids in each row, and in each batch."""
        list_names = [name for name in self.columns if isinstance(table[name], Ragged)]
        offsets = [table[name].offsets for name in list_names]
        restarted = backend.restart_offsets(offsets, borders_of(sizes)) if offsets else []
        restarted_by_name = dict(zip(list_names, restarted, strict=True))

        first_ids, _ = unnest(table[self.columns[0]])
        xp = namespace_of(first_ids)
        ids_by_row = []
        ids_by_batch = []
        for name in self.columns:
            column = table[name]
            if isinstance(column, Ragged):
                ids_by_row.append(column.lengths.astype(np.int32))
                ids_by_batch.append(restarted_by_name[name].items)
            else:
                width = math.prod(column.shape[1:])
                ids_by_row.append(xp.full(table.num_rows, width, np.int32))
                ids_by_batch.append([size * width for size in sizes])
        return ids_by_row, ids_by_batch

    def _weights_of(self, table: TensorTable, name: str) -> Array:
        """Returns a float32 weight for each id of a column, which is 1 if none was given."""
        ids, id_offsets = unnest(table[name])
        if name not in self.weights:
            return namespace_of(ids).ones(ids.size, np.float32)
        weights, weight_offsets = unnest(table[self.weights[name]])
        if id_offsets and (id_offsets[0] != weight_offsets[0]).any():
            raise DataError(
                f"keyed_weights: in some row, {self.weights[name]!r} is not as long as {name!r}; "
                "each id needs one weight"
            )
        weights = weights.reshape(-1)
        return weights if weights.dtype == np.float32 else cast_exactly(weights, np.float32)


def _interleave(arrays: list[Array], counts: list[list[int]], backend: Backend) -> Dense:
    """Joins the first batch of every array, then the second, and so on.

    `counts[k][i]` is the number of items in batch `i` of `arrays[k]`.
    """
    bounds_by_array = [pairwise(accumulate(array_counts, initial=0)) for array_counts in counts]
    parts = []
    for batch_bounds in zip(*bounds_by_array, strict=True):
        for array, (start, stop) in zip(arrays, batch_bounds, strict=True):
            parts.append(array[start:stop])
    batch_totals = list(map(sum, zip(*counts, strict=True)))
    return Dense(backend.concatenate_arrays(parts), batch_totals)


def group_keyed_columns(
    columns: list[str],
    names: str | Mapping[str, str],
    weights: Mapping[str, str],
    schema: Schema,
    targets: tuple[str, ...],
) -> tuple[KeyedGroup, ...]:
    """Groups the keyed `columns` by the name of the tensor that each goes into, and checks them."""
    if not columns:
        raise ValueError("lists: no column is keyed; name some, as in lists={'item': 'keyed'}")
    if isinstance(names, str):
        names = dict.fromkeys(columns, names)
    for argument, by_column in {"keyed_name": names, "keyed_weights": weights}.items():
        for column in by_column:
            if column not in columns:
                raise unknown_column(column, columns, argument, "the keyed columns")

    members_by_name: dict[str, list[str]] = {}
    for column in columns:
        members_by_name.setdefault(names.get(column, DEFAULT_KEYED_NAME), []).append(column)

    other_columns = schema.keys() - {*columns, *weights.values()}
    groups = []
    for name, members in members_by_name.items():
        group_weights = {column: weights[column] for column in members if column in weights}
        group = KeyedGroup(name, tuple(members), group_weights)
        group.check(schema, targets)
        if name in other_columns:
            raise ValueError(f"keyed_name: {name!r} is a column already; choose another name")
        groups.append(group)
    return tuple(groups)
