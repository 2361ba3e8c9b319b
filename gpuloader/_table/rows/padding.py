"""Padding outside a loader, where a whole table is the batch."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuloader._base.memory import empty
from gpuloader._table import Array, Ragged, Schema, TensorTable
from gpuloader._table.devices import namespace_of
from gpuloader._table.schema import Padding


class Grids(NamedTuple):
    """How to pad `lists`: batch `i` is `widths[i]` wide, and begins at item `starts[i]`."""

    lists: Ragged
    widths: Array
    starts: Array
    is_left: bool = False
    value: int | float = 0


def with_padding(
    table: TensorTable, schema: Schema, fixed_only: bool = False
) -> tuple[TensorTable, Schema]:
    """Carry out the padding that `schema` has put off."""
    columns, fields = dict(table), dict(schema)
    for name, field in schema.items():
        if field.padding and (field.padding.width or not fixed_only):
            array = columns[name] = padded(table[name], field.padding)
            fields[name] = replace(field, depth=0, shape=array.shape[1:], padding=None)
    if fields == dict(schema):
        return table, schema
    return TensorTable._trusted(columns, table.num_rows), Schema(fields.values())


def padded(lists: Ragged, padding: Padding) -> Array:
    xp, rows, item = namespace_of(lists.offsets), len(lists), lists.values.shape[1:]
    lengths = lists.offsets[1:] - lists.offsets[:-1]
    width = padding.width or (int(lengths.max()) if rows else 0)
    if xp is np:
        starts = np.array([0, rows * width])
        grids = Grids(lists, np.array([width]), starts, padding.is_left, padding.value)
        return padded_grids(grids, np.array([0, rows])).reshape(rows, width, *item)
    places = xp.arange(width)[None, :] - (width - lengths[:, None]) * padding.is_left
    is_item = (places >= 0) & (places < lengths[:, None])
    values = xp.concatenate([xp.full((1, *item), padding.value, lists.values.dtype), lists.values])
    return values[(lists.offsets[:-1, None] + places + 1) * is_item]


def padded_grids(grids: Grids, borders: Array) -> Array:
    from gpuloader._kernels import gather as kernels
    from gpuloader._table.records import address

    (values, offsets), widths, starts = (grids.lists.values, grids.lists.offsets), *grids[1:3]
    out = empty((int(starts[-1]), *values.shape[1:]), values.dtype)
    out.fill(grids.value)
    size = math.prod(values.shape[1:]) * values.itemsize
    where = borders, widths, starts, grids.is_left
    kernels.pad(address(values), offsets, size, *where, address(out))
    return out
