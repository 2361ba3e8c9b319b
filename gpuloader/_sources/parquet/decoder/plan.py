"""What to decode, as the record arrays that the kernels read. It is worked out once."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import Arenas
from gpuloader._kernels.parquet.records import (
    LEAF,
    LEVEL,
    LIST_NULL_MASK,
    LIST_OFFSETS,
    NULL_MASK,
    TEXT_NULLS,
    TEXT_OFFSETS,
    VALUES,
)
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.parquet.decoder.leaves import (
    Level,
    Nesting,
    UnsupportedError,
    conversion_for,
    levels_for,
    nestings_of,
)
from gpuloader._sources.parquet.footers import FileSchema
from gpuloader._table import Array, Field, Schema
from gpuloader._table.arena import layout_of_schema
from gpuloader._table.text import text_type

NOT_STORED = ""  # the reason for a column that a file lacks, which nothing need decode
_ID = np.dtype(np.int64)
_MOST_ARENAS_KEPT = 64
_NAN_BITS = {size: np.array(np.nan, f"f{size}").view(f"i{size}").item() for size in (2, 4, 8)}


class FallBackToArrow(Exception):
    """Arrow must read some of a plan's columns. `reasons` goes by their index."""

    def __init__(self, reasons: Mapping[int, str]) -> None:
        self.reasons = reasons


class IdMap(NamedTuple):
    """A function from integers or text to int64 ids, which can work on a dictionary's entries.

    Attributes:
        of_entries: It takes a flat array, and gives a negative id to a value that is an error.
        may_fail: Whether it ever does.
    """

    of_entries: Callable[[Array], Array]
    may_fail: bool


class CodedColumns(NamedTuple):
    """Columns whose entries are finished together. With no `id_map`, they become text."""

    id_map: IdMap | None
    text_type: pa.DataType | None  # or None for integers
    columns: Array
    keeps_nulls: Array


class StoredLeaves(NamedTuple):
    """The plan's columns in one file schema. Those that have a reason have no slot or record."""

    slots: Array
    leaves: Array
    levels: Array
    shared_offsets: Array  # pairs of buffers that must be equal, since their leaves share a list
    reasons: dict[int, str]
    fills: list[pa.Buffer]  # keeps the text that `leaves` points at alive


class DecodePlan:
    """Most attributes have an entry for each of the `selected` columns, or for each buffer.

    Attributes:
        layout: Of the result, in which columns that have one of the `id_maps` are ids.
        buffer_of_array: Which buffer becomes each of the result's arrays.
        values_per_item: By array, how many of its buffer's items make one of its own.
    """

    def __init__(self, selected: Sequence[SelectedColumn], id_maps: Mapping[str, IdMap]) -> None:
        self.selected, self._id_maps = selected, id_maps
        fields: list[Field] = []
        first_buffers, buffer_of_array, values_per_item = [], [], []
        coded: dict[tuple[IdMap | None, pa.DataType | None], list[int]] = {}
        first = 0
        for index, column in enumerate(selected):
            field, *masks = column.batch_fields()
            id_map = id_maps.get(field.name)
            if id_map or field.is_text:
                coded.setdefault((id_map, text_type(field) if field.is_text else None), []).append(
                    index
                )
            field = replace(field, dtype=_ID, kind="number") if id_map else field
            fields += [field, *masks]
            roles = _roles_of_arrays(field, column.is_masked)
            buffer_of_array += [first + role for role in roles]
            size = math.prod(field.shape)
            values_per_item += [size if role in (VALUES, NULL_MASK) else 1 for role in roles]
            first_buffers.append(first)
            first += LIST_OFFSETS + 2 * (field.depth + len(field.shape))

        self.layout = layout_of_schema(Schema(fields))
        self.first_buffers = np.array(first_buffers, np.int64)
        self.buffer_of_array = np.array(buffer_of_array, np.int64)
        self.values_per_item = np.maximum(values_per_item, 1)
        self.num_buffers = first
        self._arena_keys = np.full(first, -1)  # that is for what does not outlive decoding
        self._arena_keys[self.buffer_of_array] = self.layout.arenas.numbers
        self._arenas: dict[bytes, Arenas] = {}
        self.coded = [
            CodedColumns(
                *key,
                np.array(columns),
                np.array([selected[i].fill is None for i in columns], np.int64),
            )
            for key, columns in coded.items()
        ]
        self._stored: dict[FileSchema, StoredLeaves] = {}

    def arenas_of(self, buffers: Array) -> Arenas:
        """For allocating these buffers together. Tasks ask for the same few again and again."""
        keys = self._arena_keys[buffers]
        if (arenas := self._arenas.get(keys.tobytes())) is None:
            if len(self._arenas) >= _MOST_ARENAS_KEPT:
                self._arenas.clear()
            arenas = self._arenas[keys.tobytes()] = Arenas(keys)
        return arenas

    def siblings_of(self, buffer: int) -> list[int]:
        """The columns that are leaves of the same stored column as this buffer's."""
        name = self.selected[int(self.first_buffers.searchsorted(buffer, "right")) - 1].path[0]
        return [index for index, column in enumerate(self.selected) if column.path[0] == name]

    def is_coded(self, column: SelectedColumn) -> bool:
        return column.field.is_text or column.batch_name in self._id_maps

    def leaves_in(self, layout: FileSchema) -> StoredLeaves:
        if layout not in self._stored:
            self._stored.setdefault(layout, self._describe(layout))
        return self._stored[layout]

    def joined_leaves(self, stored: list[StoredLeaves]) -> tuple[Array, Array]:
        """The leaves and levels of several file schemas, end to end."""
        if len(stored) == 1:
            return stored[0].leaves, stored[0].levels
        leaves = np.stack([each.leaves for each in stored])
        differs = (leaves["max_rep_level"] != leaves["max_rep_level"][0]).any(axis=0)
        if differs.any():
            raise FallBackToArrow(
                dict.fromkeys(differs.nonzero()[0].tolist(), "files differ in its nesting")
            )
        leaves["first_level"] += np.cumsum([0, *(len(each.levels) for each in stored[:-1])])[
            :, None
        ]
        return leaves.reshape(-1), np.concatenate([each.levels for each in stored])

    def _describe(self, layout: FileSchema) -> StoredLeaves:
        slots, leaves, fills = [], [], []
        levels: list[Level] = []
        reasons: dict[int, str] = {}
        nestings: dict[int, Nesting] = {}
        first_offsets: dict[tuple[str, tuple[int, ...]], int] = {}
        shared_offsets = []
        for index, column in enumerate(self.selected):
            name, slot = column.path[0], layout.slots.get(column.path)
            if slot is None:
                reasons[index] = NOT_STORED
                continue
            if slot not in nestings:
                nestings.update(
                    zip(layout.leaves[name], nestings_of(layout.schema.field(name)), strict=True)
                )
            physical, is_coded = layout.physical[slot], self.is_coded(column)
            try:
                conversion = conversion_for(
                    column.field, layout.leaves[name][slot], physical, is_coded
                )
                own_levels = levels_for(
                    column.field, nestings[slot], physical, column.refuses_null_lists
                )
            except UnsupportedError as error:
                reasons[index] = str(error)
                continue
            if column.field.is_text:
                text = column.fill or b""
                fills.append(pa.py_buffer(text.encode() if isinstance(text, str) else text))
                fill = True, fills[-1].address, -1 if column.fill is None else fills[-1].size
            else:
                fill = *_fill_bits(column, is_coded), 0
            slots.append(slot)
            nesting = physical.max_def_level, physical.max_rep_level, len(levels)
            leaves.append((*nesting, *conversion, *fill, column.is_masked, is_coded))
            levels += own_levels
            for level, path in enumerate(nestings[slot].list_paths[: column.field.depth]):
                offsets = int(self.first_buffers[index]) + LIST_OFFSETS + 2 * level
                if first_offsets.setdefault((name, path), offsets) != offsets:
                    shared_offsets.append((first_offsets[name, path], offsets))
        level_records = np.array(list(map(tuple, levels)), LEVEL)
        return StoredLeaves(
            np.array(slots, np.int64),
            np.array(leaves, LEAF),
            level_records,
            np.array(shared_offsets, np.int64).reshape(-1, 2),
            reasons,
            fills,
        )


def _roles_of_arrays(field: Field, is_masked: bool) -> list[int]:
    """For the arrays of a column and then of its masks, in the order of an `ArrayLayout`."""
    offsets = [LIST_OFFSETS + 2 * level for level in range(field.depth)]
    roles = [*offsets, TEXT_NULLS, TEXT_OFFSETS, VALUES] if field.is_text else [*offsets, VALUES]
    if is_masked:
        for level in range(field.depth):
            roles += [*offsets[:level], LIST_NULL_MASK + 2 * level]
        roles += [*offsets, NULL_MASK]
    return roles


def _fill_bits(column: SelectedColumn, is_coded: bool) -> tuple[bool, int]:
    """Whether a null has a value, and that value's bits."""
    dtype = column.field.dtype
    if column.fill is None and dtype.kind != "f":
        return False, 0
    if column.fill is None:
        return True, _NAN_BITS[dtype.itemsize]
    value = dtype.type(column.fill)
    return True, int(value.astype(_ID) if is_coded else value.view(f"i{dtype.itemsize}"))
