"""Columns of ids in TorchRec's layout: within each batch, all of one key and then the next."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from gpuloader._base.errors import DataError, unknown_column
from gpuloader._devices import Backend
from gpuloader._loader.block import Dense, Keyed, borders_of
from gpuloader._table import Array, Ragged, Schema, TensorTable, unnested
from gpuloader._table.devices import namespace_of
from gpuloader._table.floats import cast_exactly

DEFAULT_KEYED_NAME = "keyed"


class Keys(NamedTuple):
    """One `KeyedJaggedTensor`: what to call it, its columns, and the weights of some of them."""

    name: str
    columns: tuple[str, ...]
    weights: Mapping[str, str]

    @property
    def used(self) -> set[str]:
        return {*self.columns, *self.weights.values()}

    def check(self, schema: Schema, targets: tuple[str, ...]) -> None:
        for name in self.columns:
            field = schema[name]
            is_id = field.dtype.kind in "iu" and field.dtype != np.uint64
            if not is_id or field.depth + len(field.shape) > 1:
                raise ValueError(
                    f"lists: column {name!r} is {field.type}, but a keyed one holds integers up to "
                    "int64, alone, in a list or in a vector; cast it with dtypes="
                )
        for name, weights in self.weights.items():
            if weights not in schema:
                raise unknown_column(weights, schema, "keyed_weights", "the dataset")
            field, ids = schema[weights], schema[name]
            if field.is_text or (field.shape, field.depth) != (ids.shape, ids.depth):
                raise ValueError(
                    f"keyed_weights: column {weights!r} is {field.type}, not a number for "
                    f"each id of {name!r}"
                )
        if target := next((name for name in targets if name in self.used), None):
            raise ValueError(f"lists: column {target!r} is a target, so it cannot be keyed")

    def lay_out(self, table: TensorTable, sizes: list[int], backend: Backend) -> Keyed:
        borders = borders_of(sizes)
        lists = {
            name: table[name].offsets for name in self.columns if isinstance(table[name], Ragged)
        }
        restarted = backend.restart_offsets(list(lists.values()), borders) if lists else []
        of_lists = {name: own.items for name, own in zip(lists, restarted, strict=True)}
        widths = {name: math.prod(table[name].shape[1:]) for name in {*self.columns} - {*lists}}
        counts = [
            of_lists[name] if name in lists else [size * widths[name] for size in sizes]
            for name in self.columns
        ]

        def by_batch(arrays: list[Array], counts: list[list[int]]) -> Dense:
            cuts = (pairwise(accumulate(each, initial=0)) for each in counts)
            runs = [
                array[a:b]
                for batch in zip(*cuts, strict=True)
                for array, (a, b) in zip(arrays, batch, strict=True)
            ]
            return Dense(backend.end_to_end(runs), list(map(sum, zip(*counts, strict=True))))

        ids = [unnested(table[name])[0].reshape(-1) for name in self.columns]
        dtype = np.result_type(np.int32, *(each.dtype for each in ids))
        full = namespace_of(ids[0]).full
        lengths = [
            (lists[name][1:] - lists[name][:-1]).astype(np.int32)
            if name in lists
            else full(table.num_rows, widths[name], np.int32)
            for name in self.columns
        ]
        return Keyed(
            by_batch([each.astype(dtype, copy=False) for each in ids], counts),
            by_batch(lengths, [sizes] * len(lengths)),
            by_batch([self._weights(table, name) for name in self.columns], counts)
            if self.weights
            else None,
            list(map(list, zip(*counts, strict=True))),
        )

    def _weights(self, table: TensorTable, name: str) -> Array:
        ids, offsets = unnested(table[name])
        if name not in self.weights:
            return namespace_of(ids).ones(ids.size, np.float32)
        weights, own_offsets = unnested(table[self.weights[name]])
        if offsets and (offsets[0] != own_offsets[0]).any():
            raise DataError(
                f"keyed_weights: in some row, {self.weights[name]!r} is not as long as {name!r}; "
                "each id needs one weight"
            )
        weights = weights.reshape(-1)
        return weights if weights.dtype == np.float32 else cast_exactly(weights, np.float32)


def grouped_keys(
    columns: list[str],
    names: str | Mapping[str, str],
    weights: Mapping[str, str],
    schema: Schema,
    targets: tuple[str, ...],
) -> tuple[Keys, ...]:
    """The keyed `columns`, grouped by the name of the tensor that each goes into."""
    if not columns:
        raise ValueError("lists: no column is keyed; name some, as in lists={'item': 'keyed'}")
    if isinstance(names, str):
        names = dict.fromkeys(columns, names)
    for argument, by_column in {"keyed_name": names, "keyed_weights": weights}.items():
        for column in by_column:
            if column not in columns:
                raise unknown_column(column, columns, argument, "the keyed columns")

    groups: dict[str, list[str]] = {}
    for column in columns:
        groups.setdefault(names.get(column, DEFAULT_KEYED_NAME), []).append(column)
    all_keys = tuple(
        Keys(name, tuple(own), {column: weights[column] for column in own if column in weights})
        for name, own in groups.items()
    )
    for keys in all_keys:
        keys.check(schema, targets)
        if keys.name in schema.keys() - {*columns, *weights.values()}:
            raise ValueError(f"keyed_name: {keys.name!r} is a column already; choose another name")
    return all_keys
