"""Pads lists to dense arrays, either a whole table as one batch or a block batch by batch."""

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
    """How to pad one list column of a block. Each batch becomes a `[rows, width]` grid.

    Attributes:
        widths: The width of each batch.
        starts: The item of the output at which each batch begins, and then the output's length.
        is_left: Whether the padding goes before the items.
    """

    lists: Ragged
    widths: Array
    starts: Array
    is_left: bool = False
    value: int | float = 0


def with_padding(
    table: TensorTable, schema: Schema, fixed_only: bool = False
) -> tuple[TensorTable, Schema]:
    """Pad the columns whose fields have a `padding`, and return the new table and schema.

    With `fixed_only`, columns that are padded to the longest list of a batch are left as lists.
    """
    columns = dict(table)
    fields = dict(schema)
    for name, field in schema.items():
        if field.padding and (field.padding.width or not fixed_only):
            columns[name] = _pad_lists(table[name], field.padding)
            fields[name] = replace(field, depth=0, shape=columns[name].shape[1:], padding=None)
    if fields == dict(schema):
        return table, schema
    return TensorTable._unchecked(columns, table.num_rows), Schema(fields.values())


def _pad_lists(lists: Ragged, padding: Padding) -> Array:
    """Pad all the rows as one batch, on the device that they are on."""
    xp = namespace_of(lists.offsets)
    rows = len(lists)
    item_shape = lists.values.shape[1:]
    lengths = lists.lengths
    width = padding.width or 0
    if rows and not width:
        width = int(lengths.max())
    if xp is np:
        starts = np.array([0, rows * width])
        grids = Grids(lists, np.array([width]), starts, padding.is_left, padding.value)
        (cells,) = pad_grids([grids], borders=np.array([0, rows]))
        return cells.reshape(rows, width, *item_shape)

    # For each cell, the position of its item within its row's list.
    positions = xp.arange(width)[None, :]
    if padding.is_left:
        positions = positions - (width - lengths[:, None])
    is_item = (positions >= 0) & (positions < lengths[:, None])
    # The padding is put before the values, so that every other cell can take index 0.
    blank = xp.full((1, *item_shape), padding.value, lists.values.dtype)
    values = xp.concatenate([blank, lists.values])
    return values[xp.where(is_item, lists.offsets[:-1, None] + positions + 1, 0)]


def pad_grids(columns: Sequence[Grids], borders: Array) -> list[Array]:
    """Pad list columns on the host. Batch `i` is rows `borders[i]` to `borders[i + 1]`.

    Each result has `starts[-1]` items, which are padding wherever no list lies.
    """
    kernels = compiled_kernels(sum(grids.lists.nbytes for grids in columns))
    if kernels is None:
        return [_pad_with_numpy(grids, borders) for grids in columns]
    results = []
    paddings = []
    for grids in columns:
        values = grids.lists.values
        item_shape = values.shape[1:]
        length = int(grids.starts[-1])
        # The kernel writes the padding in words of eight bytes.
        result = empty((round_up(length, 8), *item_shape), values.dtype)[:length]
        results.append(result)
        padding = (  # the fields of `PADDING`
            address_of(values),
            address_of(grids.lists.offsets),
            math.prod(item_shape) * values.itemsize,
            grids.is_left,
            fill_word(grids.value, values.dtype),
            address_of(result),
        )
        paddings.append(padding)
    widths = np.array([grids.widths for grids in columns], np.int64)
    starts = np.array([grids.starts for grids in columns], np.int64)
    kernels.pad(np.array(paddings, PADDING), borders, widths, starts)
    return results


def fill_word(value: float, dtype: np.dtype[Any]) -> int:
    """Return the value's bytes, repeated to make an int64."""
    return np.full(8 // dtype.itemsize, value, dtype).view(np.int64).item()


def _pad_with_numpy(grids: Grids, borders: Array) -> Array:
    values, offsets = grids.lists.values, grids.lists.offsets
    result = empty((int(grids.starts[-1]), *values.shape[1:]), values.dtype)
    result.fill(grids.value)

    # These have an entry for each row.
    lengths = np.diff(offsets)
    batches = np.repeat(np.arange(len(grids.widths)), np.diff(borders))
    widths = grids.widths[batches]
    rows_in_batch = np.arange(len(lengths)) - borders[batches]
    new_starts = grids.starts[batches] + rows_in_batch * widths
    if grids.is_left:
        new_starts += widths - lengths

    shifts = np.repeat(new_starts - offsets[:-1], lengths)
    result[np.arange(len(values)) + shifts] = values
    return result
