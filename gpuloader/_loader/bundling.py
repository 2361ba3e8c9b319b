"""Cuts an arena's columns into batches, with a few kernel calls however many there are."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuloader._base.memory import Arenas, round_up, view_buffer
from gpuloader._devices import Cutter
from gpuloader._kernels.records import CACHE_LINE_BYTES, PADDING
from gpuloader._loader.block import GRID_ALIGNMENT, Bundle, borders_of, too_long_to_pad
from gpuloader._table import Array, Field, Schema, flat_names
from gpuloader._table.arena import ArenaTable, ArrayLayout
from gpuloader._table.rows.padding import fill_word
from gpuloader._table.schema import Padding

_OFFSET_BYTES = 8
_PAD_TO_LONGEST = -1  # in the place of a width


class _BundleMembers(NamedTuple):
    """The arrays that make one bundle: their indices in the layout, and their names in a batch."""

    indices: Array
    names: list[str]


class _OffsetsBundle(NamedTuple):
    """Offsets that start at 0 in each batch. The other two are indexed by array and batch."""

    bundle: Bundle
    item_counts: Array
    longest_lists: Array


class Bundler:
    """Makes bundles of the numeric columns that come as flat arrays or as padded lists.

    In an `ArrayLayout`, the array that some offsets point into comes right after those offsets.

    Attributes:
        unbundled: The schema of the other columns, which must be cut one by one.
    """

    def __init__(
        self,
        layout: ArrayLayout,
        arenas: Arenas,
        schema: Schema,
        forms: Mapping[str, str | int],
        keyed_columns: Collection[str],
    ) -> None:
        self._layout = layout
        # These three have an entry for each array of the layout.
        self._batch_names = np.empty(len(layout.arrays), object)
        self._paddings = np.zeros(len(layout.arrays), PADDING)
        self._widths = np.zeros(len(layout.arrays), np.int64)

        unbundled = []
        flat_values = []
        padded_values = []
        offsets_by_level: dict[int, list[int]] = defaultdict(list)
        for name, field in schema.items():
            form = forms.get(name, "flat")
            _, indices = layout.columns[name]
            *offsets_indices, values_index = indices
            if name in keyed_columns or field.is_text or 0 in field.shape or form == "ragged":
                unbundled.append(field)
            elif form == "flat":
                values_name, *offsets_names = flat_names(name, field.depth)
                self._batch_names[indices.start : indices.stop] = [*offsets_names, values_name]
                flat_values.append(values_index)
                for level, offsets_index in enumerate(offsets_indices):
                    offsets_by_level[level].append(offsets_index)
            elif field.depth == 1:
                self._batch_names[values_index] = name
                self._set_padding(values_index, field, form)
                padded_values.append(values_index)
            else:
                unbundled.append(field)

        self.unbundled = Schema(unbundled)
        self._offsets_by_level = [self._members(indices) for indices in offsets_by_level.values()]
        self._padded_by_arena = self._group_by_arena(padded_values, arenas)
        self._flat_by_arena = self._group_by_arena(flat_values, arenas)

    def cut(self, table: ArenaTable, sizes: list[int], cutter: Cutter) -> list[Bundle]:
        """Returns the bundles for batches of `sizes`. Flat values share the table's memory."""
        # For each array, the first item of each batch and then the end. These start out as rows,
        # and each level of offsets then gives the borders of the array that it points into.
        borders = np.empty((len(self._layout.arrays), len(sizes) + 1), np.int64)
        borders[:] = borders_of(sizes)
        bundles = []
        for offsets in self._offsets_by_level:
            restarted = self._restart_offsets(table, offsets, borders[offsets.indices], cutter)
            borders[offsets.indices + 1, 1:] = restarted.item_counts.cumsum(axis=1)
            bundles.append(restarted.bundle)
        for values in self._padded_by_arena:
            bundles.append(self._pad(table, values, borders[values.indices], cutter))
        for values in self._flat_by_arena:
            addresses = table.addresses[values.indices]
            buffer = table.owners[values.indices[0]]
            bundles.append(self._bundle(values, addresses, buffer, borders[values.indices]))
        return bundles

    def _set_padding(self, index: int, field: Field, form: str | int) -> None:
        """Fills in all of an array's `PADDING` record but the addresses, which change by block."""
        padding = field.padding or Padding(None)
        self._paddings["item_bytes"][index] = self._layout.item_bytes[index]
        self._paddings["is_left"][index] = padding.is_left
        self._paddings["fill"][index] = fill_word(padding.value, field.dtype)
        self._widths[index] = form if isinstance(form, int) else _PAD_TO_LONGEST

    def _members(self, indices: list[int]) -> _BundleMembers:
        return _BundleMembers(np.array(indices), self._batch_names[indices].tolist())

    def _group_by_arena(self, indices: list[int], arenas: Arenas) -> list[_BundleMembers]:
        indices_by_arena = defaultdict(list)
        for index, arena_number in zip(indices, arenas.numbers[indices].tolist(), strict=True):
            indices_by_arena[arena_number].append(index)
        return list(map(self._members, indices_by_arena.values()))

    def _restart_offsets(
        self, table: ArenaTable, offsets: _BundleMembers, borders: Array, cutter: Cutter
    ) -> _OffsetsBundle:
        """Copies the offsets to a new buffer, so that those of each batch start at 0."""
        starts = borders + np.arange(borders.shape[1])  # a batch has one more offset than lists
        array_bytes = round_up(starts[:, -1] * _OFFSET_BYTES, CACHE_LINE_BYTES)
        addresses, buffer = cutter.allocate_together(array_bytes)
        sources = table.addresses[offsets.indices]
        item_counts, _shortest, longest = cutter.restart(sources, borders, addresses)
        return _OffsetsBundle(
            self._bundle(offsets, addresses, buffer, starts), item_counts, longest
        )

    def _pad(
        self, table: ArenaTable, values: _BundleMembers, borders: Array, cutter: Cutter
    ) -> Bundle:
        """Copies lists to a new buffer, as one aligned grid for each array and batch."""
        offsets = values._replace(indices=values.indices - 1)
        longest = self._restart_offsets(table, offsets, borders, cutter).longest_lists
        widths = self._batch_widths(values, longest)
        rows = np.diff(borders)
        starts = np.zeros(borders.shape, np.int64)
        starts[:, 1:] = round_up(rows * widths, GRID_ALIGNMENT).cumsum(axis=1)

        paddings = self._paddings[values.indices]  # a copy, since threads share the bundler
        addresses, buffer = cutter.allocate_together(starts[:, -1] * paddings["item_bytes"])
        paddings["values"] = table.addresses[values.indices]
        paddings["offsets"] = table.addresses[offsets.indices]
        paddings["out"] = addresses
        cutter.pad_into(paddings, borders[0], widths, starts)

        bundle = self._bundle(values, addresses, buffer, starts)
        item_shape = bundle.arena.shape[1:]
        shapes = np.empty((*widths.shape, 2 + len(item_shape)), np.int64)
        shapes[..., 0] = rows
        shapes[..., 1] = widths
        shapes[..., 2:] = item_shape
        return bundle._replace(shapes=shapes)

    def _batch_widths(self, values: _BundleMembers, longest: Array) -> Array:
        """Returns the width for each array and batch, or raises an error if a list is too long."""
        requested = self._widths[values.indices, None]
        widths = np.where(requested == _PAD_TO_LONGEST, longest, requested)
        is_too_long = (longest > widths).any(axis=1)
        if is_too_long.any():
            index = is_too_long.argmax()
            raise too_long_to_pad(values.names[index], longest[index].max(), widths[index, 0])
        return widths

    def _bundle(
        self, members: _BundleMembers, addresses: Array, buffer: Any, starts: Array
    ) -> Bundle:
        """Wraps arrays that lie at `addresses` in `buffer`. `starts` count from those addresses."""
        dtype, item_shape = self._layout.item_types[members.indices[0]]
        item_bytes = dtype.itemsize * math.prod(item_shape)
        arena = view_buffer(buffer, (buffer.size // item_bytes, *item_shape), dtype)
        array_starts = (addresses - buffer.address) // item_bytes
        return Bundle(arena, members.names, starts + array_starts[:, None])
