"""Cuts gathered rows into a block's batches: offsets restart at 0, and lists are padded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuloader._base.memory import Arenas, round_up
from gpuloader._devices import Backend, BatchOffsets, Device, Grids
from gpuloader._loader.block import (
    GRID_ALIGNMENT,
    Block,
    BlockColumn,
    Dense,
    Lists,
    Padded,
    borders_of,
    too_long_to_pad,
)
from gpuloader._loader.bundling import Bundler
from gpuloader._loader.keyed import KeyedGroup
from gpuloader._table import Array, Field, Ragged, Schema, TensorTable
from gpuloader._table.arena import ArenaTable
from gpuloader._table.rows import offsets_of, select_columns, with_python_text
from gpuloader._table.schema import Padding

# What pads a list of text, by the kind of its field. Other objects are padded with None.
_TEXT_PADDING = {"string": "", "binary": b""}


@dataclass(frozen=True)
class Layout:
    """The form that each list column has in a batch.

    Attributes:
        forms: By column, "flat" (the default), "ragged", "keyed", "padded" or a width to pad to.
        keyed_groups: One for each `KeyedJaggedTensor`.
    """

    forms: Mapping[str, str | int] = field(default_factory=dict)
    keyed_groups: tuple[KeyedGroup, ...] = ()
    _bundlers: dict[Arenas, Bundler] = field(default_factory=dict, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.forms, self.keyed_groups)

    def with_padding_of(self, schema: Schema) -> Layout:
        """Returns the layout with the padding that `Pad` has put in `schema`, which wins."""
        forms = dict(self.forms)
        for name, column_field in schema.items():
            if column_field.padding:
                forms[name] = column_field.padding.width or "padded"
        return Layout(forms, self.keyed_groups)

    @property
    def keyed_columns(self) -> set[str]:
        """The columns that a batch has only within a `KeyedJaggedTensor`."""
        return {name for group in self.keyed_groups for name in group.all_columns}

    @property
    def has_padding(self) -> bool:
        return any(map(is_padded, self.forms.values()))

    def cut(self, table: TensorTable, schema: Schema, sizes: list[int], device: Device) -> Block:
        """Makes a block with batches of these `sizes`. It takes over the table's memory."""
        if not (isinstance(table, ArenaTable) and table.arenas):
            return Block(sizes, self._cut_columns(table, schema, sizes, device))
        bundler = self._bundlers.get(table.arenas)
        if bundler is None:
            bundler = Bundler(table.layout, table.arenas, schema, self.forms, self.keyed_columns)
            self._bundlers[table.arenas] = bundler
        columns = {}
        if bundler.unbundled:
            unbundled = select_columns(table, bundler.unbundled)
            columns = self._cut_columns(unbundled, bundler.unbundled, sizes, device)
        return Block(sizes, columns, bundler.cut(table, sizes, device.cutter))

    def _cut_columns(
        self, table: TensorTable, schema: Schema, sizes: list[int], device: Device
    ) -> dict[str, BlockColumn]:
        """Cuts each column on its own, which is how those outside a bundle are handed over."""
        table = with_python_text(table, schema)
        keyed_columns = self.keyed_columns
        columns: dict[str, BlockColumn] = {}
        lists_by_backend: dict[Backend, dict[str, Ragged]] = defaultdict(dict)
        for name, column in table.items():
            if name in keyed_columns:
                continue
            columns[name] = Dense(column, sizes)  # for lists, this only holds the column's place
            if isinstance(column, Ragged):
                backend = device.text_backend if schema[name].is_text else device.backend
                lists_by_backend[backend][name] = column

        for backend, lists in lists_by_backend.items():
            columns.update(self._cut_lists(lists, schema, sizes, backend))
        for group in self.keyed_groups:
            columns[group.name] = group.lay_out(table, sizes, device.backend)
        return columns

    def _cut_lists(
        self, lists: dict[str, Ragged], schema: Schema, sizes: list[int], backend: Backend
    ) -> dict[str, BlockColumn]:
        """Cuts list columns. The backend gets them together, so that a GPU needs one launch."""
        borders = borders_of(sizes)
        all_offsets = [column.offsets for column in lists.values()]
        all_restarted = backend.restart_offsets(all_offsets, borders)

        columns: dict[str, BlockColumn] = {}
        to_pad: dict[str, Grids] = {}
        for (name, column), restarted in zip(lists.items(), all_restarted, strict=True):
            column_field = schema[name]
            form = self.forms.get(name)
            if not is_padded(form):
                columns[name] = _as_lists(column, sizes, restarted, backend)
            elif column_field.depth > 1 or column_field.is_text:
                columns[name] = _pad_by_level(
                    column, column_field, form, sizes, restarted, [sizes], backend
                )
            else:
                padding = column_field.padding or Padding(None)
                grids = _plan_grids(column, sizes, _batch_widths(name, form, restarted.longest))
                to_pad[name] = grids._replace(is_left=padding.is_left, value=padding.value)

        arrays = backend.pad(list(to_pad.values()), borders) if to_pad else []
        for (name, grids), array in zip(to_pad.items(), arrays, strict=True):
            columns[name] = _as_padded(array, grids.starts, [sizes, grids.widths.tolist()])
        return columns


def is_padded(form: str | int | None) -> bool:
    return form == "padded" or isinstance(form, int)


def _batch_widths(name: str, form: str | int | None, longest: list[int]) -> list[int]:
    """Returns the width to pad each batch to, given the length of its `longest` list."""
    if not isinstance(form, int):
        return longest
    if max(longest) > form:
        raise too_long_to_pad(name, max(longest), form)
    return [form] * len(longest)


def _as_lists(column: Ragged, sizes: list[int], restarted: BatchOffsets, backend: Backend) -> Lists:
    """Wraps a column whose outer offsets have been `restarted`, and restarts any inner ones."""
    values: Dense | Lists
    if isinstance(column.values, Ragged):
        (inner,) = backend.restart_offsets([column.values.offsets], borders_of(restarted.items))
        values = _as_lists(column.values, restarted.items, inner, backend)
    else:
        values = Dense(column.values, restarted.items)
    offsets = Dense(restarted.offsets, [size + 1 for size in sizes])
    return Lists(values, offsets, restarted.shortest, restarted.longest)


def _plan_grids(lists: Ragged, sizes: list[int], widths: list[int]) -> Grids:
    """Gives each batch an aligned place for its grid."""
    cells = np.multiply(sizes, widths, dtype=np.int64)
    starts = np.cumsum([0, *round_up(cells, GRID_ALIGNMENT)], dtype=np.int64)
    return Grids(lists, np.array(widths, np.int64), starts)


def _as_padded(array: Array, starts: Array, axes: list[list[int]]) -> Padded:
    """Wraps padded items. `axes[k][i]` is the length of axis `k` of the grid of batch `i`."""
    item_shape = array.shape[1:]
    shapes = [grid_shape + item_shape for grid_shape in zip(*axes, strict=True)]
    return Padded(Dense(array, np.diff(starts).tolist()), shapes)


def _pad_by_level(
    column: Ragged,
    column_field: Field,
    form: str | int | None,
    sizes: list[int],
    restarted: BatchOffsets,
    outer_axes: list[list[int]],
    backend: Backend,
) -> Padded:
    """Pads lists of lists, or lists of text, one level at a time from the outside in.

    A backend pads only numbers, and with 0. So it is given the lengths of inner lists in their
    place, and for text the index of each string, counted from 1.
    """
    items = column.values
    if isinstance(items, Ragged):
        numbers = items.lengths
    elif column_field.is_text:
        numbers = np.arange(1, len(items) + 1)
    else:
        numbers = items
    widths = _batch_widths(column_field.name, form, restarted.longest)
    axes = [*outer_axes, widths]
    grids = _plan_grids(Ragged._unchecked(numbers, column.offsets), sizes, widths)
    (array,) = backend.pad([grids], borders_of(sizes))

    if isinstance(items, Ragged):
        # The padded lengths describe the same items, with an empty list in each cell of padding.
        cells = Ragged._unchecked(items.values, offsets_of(array))
        cells_by_batch = np.diff(grids.starts).tolist()
        (inner,) = backend.restart_offsets([cells.offsets], grids.starts)
        return _pad_by_level(cells, column_field, form, cells_by_batch, inner, axes, backend)
    if column_field.is_text:
        blank = np.array([_TEXT_PADDING.get(column_field.kind)], object)
        array = np.concatenate([blank, items])[array]
    return _as_padded(array, grids.starts, axes)
