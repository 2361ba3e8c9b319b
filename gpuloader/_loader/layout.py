"""From gathered rows to a block: offsets restart for each batch, and lists are padded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuloader._base.memory import Arenas
from gpuloader._devices import Backend, Device, Grids, Restarted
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
from gpuloader._loader.keyed import Keys
from gpuloader._table import Array, Field, Ragged, Schema, TensorTable
from gpuloader._table.arena import ArenaTable
from gpuloader._table.rows import offsets_of, select_columns, with_python_text
from gpuloader._table.schema import Padding


@dataclass(frozen=True)
class Layout:
    """The form of each list column: "flat" (the default), "ragged", "padded" or a width."""

    forms: Mapping[str, str | int] = field(default_factory=dict)
    keys: tuple[Keys, ...] = ()
    _bundlers: dict[Arenas, tuple[Bundler, Schema]] = field(default_factory=dict, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.forms, self.keys)

    def with_padding_of(self, schema: Schema) -> Layout:
        """What `Pad` has asked for wins."""
        paddings = ((name, each.padding) for name, each in schema.items() if each.padding)
        forms = {name: padding.width or "padded" for name, padding in paddings}
        return Layout({**self.forms, **forms}, self.keys)

    @property
    def keyed_columns(self) -> set[str]:
        """Those that a batch has only within a `KeyedJaggedTensor`."""
        return {name for keys in self.keys for name in keys.used}

    @property
    def has_padding(self) -> bool:
        return any(map(_is_padded, self.forms.values()))

    def cut(self, table: TensorTable, schema: Schema, sizes: list[int], device: Device) -> Block:
        """Make a block of `table`, which it takes over."""
        keyed = self.keyed_columns
        if not (isinstance(table, ArenaTable) and table.arenas):
            return Block(sizes, self._cut_columns(table, schema, sizes, device))
        if table.arenas not in self._bundlers:
            bundler = Bundler(table.layout, table.arenas, schema, self.forms, keyed)
            self._bundlers[table.arenas] = (
                bundler,
                Schema(schema[name] for name in bundler.left_out),
            )
        bundler, rest = self._bundlers[table.arenas]
        columns = {}
        if rest:
            columns = self._cut_columns(select_columns(table, rest), rest, sizes, device)
        return Block(sizes, columns, bundler.cut(table, sizes, device.cutter))

    def _cut_columns(
        self, table: TensorTable, schema: Schema, sizes: list[int], device: Device
    ) -> dict[str, BlockColumn]:
        table = with_python_text(table, schema)
        columns: dict[str, BlockColumn] = {}
        lists: dict[Backend, dict[str, Ragged]] = defaultdict(dict)
        keyed = self.keyed_columns
        for name, column in table.items():
            if name in keyed:
                continue
            columns[name] = Dense(column, sizes)
            if isinstance(column, Ragged):
                lists[device.text_backend if schema[name].is_text else device.backend][name] = (
                    column
                )

        # A backend gets all its columns at once, so that a GPU needs one launch for them.
        for backend, own in lists.items():
            borders, grids = borders_of(sizes), {}
            restarted = backend.restart_offsets([each.offsets for each in own.values()], borders)
            for (name, column), outer in zip(own.items(), restarted, strict=True):
                described, form = schema[name], self.forms.get(name)
                if not _is_padded(form):
                    columns[name] = _lists(column, sizes, outer, backend)
                elif described.depth > 1 or described.is_text:
                    columns[name] = _padded_alone(
                        column, described, form, sizes, outer, [sizes], backend
                    )
                else:
                    own_grids = _grids(column, sizes, _widths(name, form, outer.longest))
                    _, is_left, value = described.padding or Padding(None)
                    grids[name] = own_grids._replace(is_left=is_left, value=value)
            padded = backend.pad(list(grids.values()), borders) if grids else []
            for (name, (_, widths, starts, *_)), array in zip(grids.items(), padded, strict=True):
                columns[name] = _padded(array, starts, [sizes, widths.tolist()])
        for keys in self.keys:
            columns[keys.name] = keys.lay_out(table, sizes, device.backend)
        return columns


def _is_padded(form: str | int | None) -> bool:
    return form == "padded" or isinstance(form, int)


def _widths(name: str, form: str | int | None, longest: list[int]) -> list[int]:
    if not isinstance(form, int):
        return longest
    if max(longest) > form:
        raise too_long_to_pad(name, max(longest), form)
    return [form] * len(longest)


def _lists(column: Ragged, sizes: list[int], own: Restarted, backend: Backend) -> Lists:
    values: Dense | Lists = Dense(column.values, own.items)
    if isinstance(column.values, Ragged):
        (inner,) = backend.restart_offsets([column.values.offsets], borders_of(own.items))
        values = _lists(column.values, own.items, inner, backend)
    offsets = Dense(own.offsets, [size + 1 for size in sizes])
    return Lists(values, offsets, own.shortest, own.longest)


def _grids(lists: Ragged, sizes: list[int], widths: list[int]) -> Grids:
    cells = np.multiply(sizes, widths, dtype=np.int64)
    starts = np.cumsum([0, *(cells + -cells % GRID_ALIGNMENT)], dtype=np.int64)
    return Grids(lists, np.array(widths, np.int64), starts)


def _padded(array: Array, starts: Array, axes: list[list[int]]) -> Padded:
    """`axes` has, for each padded axis, its length in each batch."""
    shapes = [grid + array.shape[1:] for grid in zip(*axes, strict=True)]
    return Padded(Dense(array, np.diff(starts).tolist()), shapes)


def _padded_alone(
    column: Ragged,
    described: Field,
    form: str | int | None,
    sizes: list[int],
    own: Restarted,
    axes: list[list[int]],
    backend: Backend,
) -> Padded:
    """Pad lists of lists, or lists of text, one level at a time."""
    borders, items = borders_of(sizes), column.values
    widths = _widths(described.name, form, own.longest)
    axes = [*axes, widths]
    if isinstance(items, Ragged):
        stand_ins = items.offsets[1:] - items.offsets[:-1]
    else:
        stand_ins = np.arange(1, len(items) + 1) if described.is_text else items
    grids = _grids(Ragged._unchecked(stand_ins, column.offsets), sizes, widths)
    (array,) = backend.pad([grids], borders)

    if isinstance(items, Ragged):
        # The padded lengths describe the same items, with an empty list in each cell of padding.
        cells = Ragged._unchecked(items.values, offsets_of(array))
        (inner,) = backend.restart_offsets([cells.offsets], grids.starts)
        return _padded_alone(
            cells, described, form, np.diff(grids.starts).tolist(), inner, axes, backend
        )
    if described.is_text:
        blank = np.array([{"string": "", "binary": b""}.get(described.kind)], object)
        array = np.concatenate([blank, items])[array]
    return _padded(array, grids.starts, axes)
