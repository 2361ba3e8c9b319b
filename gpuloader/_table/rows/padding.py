"""Padding outside a loader, where a whole table is the batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpuloader._base.memory import address_of, empty, round_up
from gpuloader._kernels import compiled_kernels
from gpuloader._kernels.records import PADDING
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
    return TensorTable._unchecked(columns, table.num_rows), Schema(fields.values())


def padded(lists: Ragged, padding: Padding) -> Array:
    xp, rows, item = namespace_of(lists.offsets), len(lists), lists.values.shape[1:]
    lengths = lists.lengths
    width = padding.width or (int(lengths.max()) if rows else 0)
    if xp is np:
        starts = np.array([0, rows * width])
        grids = Grids(lists, np.array([width]), starts, padding.is_left, padding.value)
        return pad_grids([grids], np.array([0, rows]))[0].reshape(rows, width, *item)
    places = xp.arange(width)[None, :] - (width - lengths[:, None]) * padding.is_left
    is_item = (places >= 0) & (places < lengths[:, None])
    values = xp.concatenate([xp.full((1, *item), padding.value, lists.values.dtype), lists.values])
    return values[(lists.offsets[:-1, None] + places + 1) * is_item]


def pad_grids(columns: Sequence[Grids], borders: Array) -> list[Array]:
    """For each column on the host, `starts[-1]` items of padding with its batches on them."""
    kernels = compiled_kernels(sum(grids.lists.nbytes for grids in columns))
    if kernels is None:
        return [_pad_with_numpy(grids, borders) for grids in columns]
    outs, described = [], []
    for lists, _, starts, is_left, value in columns:
        values, count = lists.values, int(starts[-1])
        outs.append(empty((round_up(count, 8), *values.shape[1:]), values.dtype)[:count])
        item_bytes = math.prod(values.shape[1:]) * values.itemsize
        inputs = address_of(values), address_of(lists.offsets)
        described.append(
            (*inputs, item_bytes, is_left, fill_word(value, values.dtype), address_of(outs[-1]))
        )
    widths = np.array([grids.widths for grids in columns], np.int64)
    starts = np.array([grids.starts for grids in columns], np.int64)
    kernels.pad(np.array(described, PADDING), borders, widths, starts)
    return outs


def fill_word(value: float, dtype: np.dtype[Any]) -> int:
    """The value's bytes, repeated to make eight."""
    return np.full(8 // dtype.itemsize, value, dtype).view(np.int64).item()


def _pad_with_numpy(grids: Grids, borders: Array) -> Array:
    values, offsets = grids.lists.values, grids.lists.offsets
    out = empty((int(grids.starts[-1]), *values.shape[1:]), values.dtype)
    out.fill(grids.value)
    lengths, batches = np.diff(offsets), np.repeat(np.arange(len(grids.widths)), np.diff(borders))
    widths = grids.widths[batches]
    row_starts = grids.starts[batches] + (np.arange(len(lengths)) - borders[batches]) * widths
    row_starts += (widths - lengths) * grids.is_left
    out[np.arange(len(values)) + np.repeat(row_starts - offsets[:-1], lengths)] = values
    return out
