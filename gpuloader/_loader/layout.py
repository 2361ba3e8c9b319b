"""From gathered rows to a block: offsets restart for each batch, and lists are padded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from gpuloader._base.errors import DataError
from gpuloader._devices import Backend, Grids, Restarted
from gpuloader._loader.block import Block, BlockColumn, Dense, Lists, Padded, borders_of
from gpuloader._loader.gatherer import Gatherer
from gpuloader._loader.keyed import Keys
from gpuloader._table import Array, Field, Ragged, Schema, TensorTable
from gpuloader._table.rows import offsets_of, with_python_text
from gpuloader._table.schema import Padding

# In items, which makes it a multiple of the 64 bytes that TensorFlow's kernels demand.
_GRID_ALIGNMENT = 64


@dataclass(frozen=True)
class Layout:
    """The form of each list column: "flat" (the default), "ragged", "padded" or a width."""

    forms: Mapping[str, str | int] = field(default_factory=dict)
    keys: Keys | None = None

    def with_padding_of(self, schema: Schema) -> Layout:
        """What `Pad` has asked for wins."""
        paddings = ((name, each.padding) for name, each in schema.items() if each.padding)
        forms = {name: padding.width or "padded" for name, padding in paddings}
        return Layout({**self.forms, **forms}, self.keys)

    @property
    def has_padding(self) -> bool:
        return any(map(_is_padded, self.forms.values()))

    def cut(
        self, table: TensorTable, schema: Schema, sizes: list[int], gatherer: Gatherer
    ) -> Block:
        """Make a block of `table`, which it takes over."""
        table = with_python_text(table, schema)
        columns: dict[str, BlockColumn] = {}
        lists: dict[Backend, dict[str, Ragged]] = defaultdict(dict)
        keyed = self.keys.used if self.keys else set()
        for name, column in table.items():
            if name in keyed:
                continue
            columns[name] = Dense(column, sizes)
            if isinstance(column, Ragged):
                lists[gatherer.backend_of(schema[name])][name] = column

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
        if self.keys:
            columns[self.keys.name] = self.keys.lay_out(table, sizes, gatherer.device.backend)
        return Block(sizes, columns)


def _is_padded(form: str | int | None) -> bool:
    return form == "padded" or isinstance(form, int)


def _widths(name: str, form: str | int | None, longest: list[int]) -> list[int]:
    if not isinstance(form, int):
        return longest
    if max(longest) > form:
        raise DataError(
            f"column {name!r} has a list of {max(longest)} items, too long to pad to {form}; "
            "raise its width in lists="
        )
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
    starts = np.cumsum([0, *(cells + -cells % _GRID_ALIGNMENT)], dtype=np.int64)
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
    grids = _grids(Ragged._trusted(stand_ins, column.offsets), sizes, widths)
    (array,) = backend.pad([grids], borders)

    if isinstance(items, Ragged):
        # The padded lengths describe the same items, with an empty list in each cell of padding.
        cells = Ragged._trusted(items.values, offsets_of(array))
        (inner,) = backend.restart_offsets([cells.offsets], grids.starts)
        return _padded_alone(
            cells, described, form, np.diff(grids.starts).tolist(), inner, axes, backend
        )
    if described.is_text:
        blank = np.array([{"string": "", "binary": b""}.get(described.kind)], object)
        array = np.concatenate([blank, items])[array]
    return _padded(array, grids.starts, axes)
