"""Cutting an arena's columns into batches, with a few kernel calls however many there are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from gpuloader._base.memory import allocate, round_up
from gpuloader._kernels import compiled_kernels
from gpuloader._kernels.records import LINE, PADDING
from gpuloader._loader.block import GRID_ALIGNMENT, Bundle, borders_of, too_long_to_pad
from gpuloader._table import Array, Schema, flat_names
from gpuloader._table.arena import ArenaTable, ArrayLayout
from gpuloader._table.rows.padding import fill_word
from gpuloader._table.schema import Padding

_OFFSET_BYTES = 8


class Bundler:
    """It takes numbers that come as flat arrays, and padded lists of them.

    Attributes:
        left_out: The columns that it does not take.
    """

    def __init__(
        self,
        layout: ArrayLayout,
        schema: Schema,
        forms: Mapping[str, str | int],
        keyed: Collection[str],
    ) -> None:
        self.left_out: list[str] = []
        self._layout = layout
        self._names = np.empty(len(layout.arrays), object)  # that each array has in a batch
        values, padded, paddings, widths = [], [], [], []
        offsets_by_level: dict[int, list[int]] = defaultdict(list)
        for name, field in schema.items():
            form, indices = forms.get(name, "flat"), layout.columns[name][1]
            if name in keyed or field.is_text or not all(field.shape) or form == "ragged":
                self.left_out.append(name)
            elif form == "flat":
                values_name, *offsets_names = flat_names(name, field.depth)
                self._names[indices.start : indices.stop] = [*offsets_names, values_name]
                values.append(indices[-1])
                for level, index in enumerate(indices[:-1]):
                    offsets_by_level[level].append(index)
            elif field.depth == 1:
                _, is_left, value = field.padding or Padding(None)
                self._names[indices[-1]] = name
                padded.append(indices[-1])
                paddings.append(
                    (
                        0,
                        0,
                        layout.item_bytes[indices[-1]],
                        is_left,
                        fill_word(value, field.dtype),
                        0,
                    )
                )
                widths.append(form if isinstance(form, int) else -1)
            else:
                self.left_out.append(name)
        self._values, self._padded = np.array(values, np.int64), np.array(padded, np.int64)
        self._levels = [np.array(indices) for indices in offsets_by_level.values()]
        self._paddings, self._widths = (
            np.array(paddings, PADDING),
            np.array(widths, np.int64)[:, None],
        )

    def cut(self, table: ArenaTable, sizes: list[int]) -> list[Bundle]:
        """The bundles share the table's memory."""
        # By array, the first item of each batch and then the end.
        borders = np.empty((len(self._layout.arrays), len(sizes) + 1), np.int64)
        borders[:] = borders_of(sizes)
        bundles = []
        for offsets in self._levels:
            restarted, summary = self._restart(table, offsets, borders[offsets])
            borders[offsets + 1, 1:] = summary[0].cumsum(axis=1)
            bundles.append(restarted)
        if len(self._padded):
            bundles += self._pad(table, borders[self._padded])
        values = self._values
        bundles += self._bundles(
            values, table.addresses[values], table.owners[values], borders[values]
        )
        return bundles

    def _restart(self, table: ArenaTable, offsets: Array, borders: Array) -> tuple[Bundle, Array]:
        starts = borders + np.arange(borders.shape[1])
        sizes = round_up(starts[:, -1] * _OFFSET_BYTES, LINE)
        addresses, owners = allocate(sizes, np.zeros(len(offsets), np.int64))
        summary = np.empty((3, len(offsets), borders.shape[1] - 1), np.int64)
        _kernels().restart_offsets(table.addresses[offsets], borders, addresses, summary)
        (bundle,) = self._bundles(offsets, addresses, owners, starts)
        return bundle, summary

    def _pad(self, table: ArenaTable, borders: Array) -> Iterator[Bundle]:
        padded, rows = self._padded, np.diff(borders)
        longest = self._restart(table, padded - 1, borders)[1][2]
        widths = np.where(self._widths < 0, longest, self._widths)
        if (is_too_long := (longest > widths).any(axis=1)).any():
            index = is_too_long.argmax()
            raise too_long_to_pad(
                self._names[padded[index]], longest[index].max(), widths[index, 0]
            )
        starts = np.zeros(borders.shape, np.int64)
        starts[:, 1:] = round_up(rows * widths, GRID_ALIGNMENT).cumsum(axis=1)
        paddings = self._paddings.copy()
        addresses, owners = allocate(
            starts[:, -1] * paddings["item_bytes"], self._layout.arenas[padded]
        )
        paddings["values"], paddings["offsets"] = (
            table.addresses[padded],
            table.addresses[padded - 1],
        )
        paddings["out"] = addresses
        _kernels().pad(paddings, borders[0], widths, starts)
        return self._bundles(padded, addresses, owners, starts, np.stack([rows, widths], axis=2))

    def _bundles(
        self,
        indices: Array,
        addresses: Array,
        owners: Array,
        starts: Array,
        grids: Array | None = None,
    ) -> Iterator[Bundle]:
        """One for each arena that these arrays lie in. `starts` count from their own addresses."""
        arena_ids = np.fromiter(map(id, owners), np.int64, len(owners))
        for arena_id in dict.fromkeys(arena_ids.tolist()):
            members = (arena_ids == arena_id).nonzero()[0]
            buffer, first = owners[members[0]], indices[members[0]]
            (dtype, shape), item_bytes = (
                self._layout.item_types[first],
                int(self._layout.item_bytes[first]),
            )
            arena = np.ndarray((buffer.size // item_bytes, *shape), dtype, buffer)
            origins = (addresses[members] - buffer.address) // item_bytes
            shapes = None
            if grids is not None:
                shapes = np.empty((len(members), grids.shape[1], 2 + len(shape)), np.int64)
                shapes[..., :2], shapes[..., 2:] = grids[members], shape
            yield Bundle(
                arena,
                self._names[indices[members]].tolist(),
                starts[members] + origins[:, None],
                shapes,
            )


def _kernels() -> Any:
    """They are in use wherever there is an arena."""
    return compiled_kernels()
