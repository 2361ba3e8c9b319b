"""The description of what to decode, as the record arrays that the kernels read.

It is worked out once for a choice of columns, and once more for each schema that the files have.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import Arenas
from gpuloader._kernels.parquet.records import (
    BUFFERS_PER_LEVEL,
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
    ListLevel,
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
_ID_DTYPE = np.dtype(np.int64)
_TEMPORARY_ARENA = -1  # the key for buffers that do not outlive decoding
_MAX_CACHED_ARENAS = 64
_NAN_BITS_BY_WIDTH = {
    width: np.array(np.nan, f"f{width}").view(f"i{width}").item() for width in (2, 4, 8)
}


class FallBackToArrow(Exception):
    """Arrow must read some of a plan's columns. `reasons` goes by their index."""

    def __init__(self, reasons: Mapping[int, str]) -> None:
        self.reasons = reasons


class IdMap(NamedTuple):
    """A function from integers or text to int64 ids, which can work on a dictionary's entries.

    Attributes:
        map_entries: It takes a flat array, and gives a negative id to a value that is an error.
        may_fail: Whether it ever does.
    """

    map_entries: Callable[[Array], Array]
    may_fail: bool


class CodedColumns(NamedTuple):
    """Coded columns whose entries are finished together.

    Attributes:
        id_map: What gives their ids, or None if they become text.
        text_type: The Arrow type of their entries, or None for integers.
        columns: Their indices in the plan.
        keeps_nulls: For each, 1 if it has no fill, and otherwise 0.
    """

    id_map: IdMap | None
    text_type: pa.DataType | None
    columns: Array
    keeps_nulls: Array


class StoredLeaves(NamedTuple):
    """A plan's columns in one file schema.

    Attributes:
        slots: The place of each column's chunk among a row group's.
        leaves: A `LEAF` record for each column.
        levels: The `LEVEL` records that those refer to.
        shared_offsets: Pairs of buffers that must be equal, since their leaves share a list.
        reasons: By index, why a column is left to Arrow. Such a column has no slot or record.
        fill_owners: They keep alive the text that `leaves` points at.
    """

    slots: Array
    leaves: Array
    levels: Array
    shared_offsets: Array
    reasons: dict[int, str]
    fill_owners: list[pa.Buffer]


class _LeafFill(NamedTuple):
    """The fields of a `LeafRecord` that tell what nulls become, in its order."""

    has_fill: bool
    fill: int = 0
    fill_bytes: int = 0


class DecodePlan:
    """The columns to decode, their buffers, and how those become the arrays of a table.

    Attributes:
        layout: That of the result, in which columns that have one of the `id_maps` are ids.
        first_buffers: The index of each selected column's first buffer.
        buffer_of_array: Which buffer becomes each of the result's arrays.
        values_per_item: By array, how many of its buffer's items make one of its own.
        coded_groups: The columns that are decoded as entries and codes.
    """

    def __init__(self, selected: Sequence[SelectedColumn], id_maps: Mapping[str, IdMap]) -> None:
        self.selected = selected
        self._id_maps = id_maps
        fields: list[Field] = []
        first_buffers, buffer_of_array, values_per_item = [], [], []
        coded_columns: dict[tuple[IdMap | None, pa.DataType | None], list[int]] = {}
        self.num_buffers = 0
        for index, column in enumerate(selected):
            field, *mask_fields = column.batch_fields()
            id_map = id_maps.get(field.name)
            if id_map or field.is_text:
                entry_type = text_type(field) if field.is_text else None
                coded_columns.setdefault((id_map, entry_type), []).append(index)
            if id_map:
                field = replace(field, dtype=_ID_DTYPE, kind="number")
            fields += [field, *mask_fields]

            first_buffers.append(self.num_buffers)
            item_size = math.prod(field.shape)
            for buffer in _buffers_of_arrays(field, column.is_masked):
                buffer_of_array.append(self.num_buffers + buffer)
                values_per_item.append(item_size if buffer in (VALUES, NULL_MASK) else 1)
            max_levels = field.depth + len(field.shape)
            self.num_buffers += LIST_OFFSETS + BUFFERS_PER_LEVEL * max_levels

        self.layout = layout_of_schema(Schema(fields))
        self.first_buffers = np.array(first_buffers, np.int64)
        self.buffer_of_array = np.array(buffer_of_array, np.int64)
        self.values_per_item = np.maximum(values_per_item, 1)
        self.coded_groups: list[CodedColumns] = []
        for (id_map, entry_type), columns in coded_columns.items():
            keeps_nulls = np.array([selected[index].fill is None for index in columns], np.int64)
            self.coded_groups.append(
                CodedColumns(id_map, entry_type, np.array(columns), keeps_nulls)
            )

        self._arena_keys = np.full(self.num_buffers, _TEMPORARY_ARENA)
        self._arena_keys[self.buffer_of_array] = self.layout.arenas.numbers
        self._cached_arenas: dict[bytes, Arenas] = {}
        self._cached_leaves: dict[FileSchema, StoredLeaves] = {}

    def arenas_of(self, buffers: Array) -> Arenas:
        """Return how to allocate these buffers together. Tasks ask for the same few many times."""
        arena_keys = self._arena_keys[buffers]
        cache_key = arena_keys.tobytes()
        arenas = self._cached_arenas.get(cache_key)
        if arenas is None:
            if len(self._cached_arenas) >= _MAX_CACHED_ARENAS:
                self._cached_arenas.clear()
            arenas = self._cached_arenas[cache_key] = Arenas(arena_keys)
        return arenas

    def siblings_of(self, buffer: int) -> list[int]:
        """Return the columns that are leaves of the same stored column as this buffer's."""
        buffer_column = int(self.first_buffers.searchsorted(buffer, "right")) - 1
        name = self.selected[buffer_column].path[0]
        return [index for index, column in enumerate(self.selected) if column.path[0] == name]

    def leaves_in(self, file_schema: FileSchema) -> StoredLeaves:
        """Return the description of the columns in files of one schema."""
        if file_schema not in self._cached_leaves:
            # If threads race, all get the first one's result, whose fills stay alive.
            self._cached_leaves.setdefault(file_schema, self._describe_leaves(file_schema))
        return self._cached_leaves[file_schema]

    def _describe_leaves(self, file_schema: FileSchema) -> StoredLeaves:
        slots, leaves = [], []
        levels: list[ListLevel] = []
        fill_owners: list[pa.Buffer] = []
        reasons: dict[int, str] = {}
        nestings_by_slot: dict[int, Nesting] = {}
        nestings_by_column: dict[int, Nesting] = {}
        for index, column in enumerate(self.selected):
            slot = file_schema.slots.get(column.path)
            if slot is None:
                reasons[index] = NOT_STORED
                continue
            name = column.path[0]
            leaves_by_slot = file_schema.leaves[name]
            if slot not in nestings_by_slot:
                nestings = nestings_of(file_schema.schema.field(name))
                nestings_by_slot.update(zip(leaves_by_slot, nestings, strict=True))
            nesting = nestings_by_slot[slot]
            physical = file_schema.physical[slot]
            field = column.field
            is_coded = field.is_text or column.batch_name in self._id_maps
            try:
                conversion = conversion_for(field, leaves_by_slot[slot], physical, is_coded)
                leaf_levels = levels_for(field, nesting, physical, column.refuses_null_lists)
            except UnsupportedError as error:
                reasons[index] = str(error)
                continue

            if field.is_text:
                fill, fill_owner = _text_fill(column)
                fill_owners.append(fill_owner)
            else:
                fill = _number_fill(column, is_coded)
            first_level = len(levels)
            leaf_record = (
                physical.max_def_level,
                physical.max_rep_level,
                first_level,
                *conversion,
                *fill,
                column.is_masked,
                is_coded,
            )
            slots.append(slot)
            leaves.append(leaf_record)
            levels += leaf_levels
            nestings_by_column[index] = nesting
        return StoredLeaves(
            slots=np.array(slots, np.int64),
            leaves=np.array(leaves, LEAF),
            levels=np.array(list(map(tuple, levels)), LEVEL),
            shared_offsets=self._find_shared_offsets(nestings_by_column),
            reasons=reasons,
            fill_owners=fill_owners,
        )

    def _find_shared_offsets(self, nestings_by_column: Mapping[int, Nesting]) -> Array:
        """Pair the offsets of each list's first leaf with those of each of its other leaves."""
        first_buffer_of_list: dict[tuple[str, tuple[int, ...]], int] = {}
        pairs = []
        for index, nesting in nestings_by_column.items():
            column = self.selected[index]
            for depth, list_path in enumerate(nesting.list_paths[: column.field.depth]):
                buffer = int(self.first_buffers[index]) + LIST_OFFSETS + BUFFERS_PER_LEVEL * depth
                first_buffer = first_buffer_of_list.setdefault((column.path[0], list_path), buffer)
                if first_buffer != buffer:
                    pairs.append((first_buffer, buffer))
        return np.array(pairs, np.int64).reshape(-1, 2)


def concat_leaves(schemas: list[StoredLeaves]) -> tuple[Array, Array]:
    """Return the leaves and the levels of several file schemas, end to end."""
    if len(schemas) == 1:
        return schemas[0].leaves, schemas[0].levels
    leaves = np.stack([schema.leaves for schema in schemas])  # by schema and column
    nesting_differs = (leaves["max_rep_level"] != leaves["max_rep_level"][0]).any(axis=0)
    if nesting_differs.any():
        columns = nesting_differs.nonzero()[0].tolist()
        raise FallBackToArrow(dict.fromkeys(columns, "files differ in its nesting"))
    num_levels = np.array([len(schema.levels) for schema in schemas])
    levels_before = num_levels.cumsum() - num_levels
    leaves["first_level"] += levels_before[:, None]
    return leaves.reshape(-1), np.concatenate([schema.levels for schema in schemas])


def _buffers_of_arrays(field: Field, is_masked: bool) -> list[int]:
    """Return the buffer behind each array of a column, and then of its masks.

    They are counted from the column's first buffer, and are in the order of an `ArrayLayout`.
    """
    offsets = [LIST_OFFSETS + BUFFERS_PER_LEVEL * depth for depth in range(field.depth)]
    buffers = [*offsets, TEXT_NULLS, TEXT_OFFSETS, VALUES] if field.is_text else [*offsets, VALUES]
    if is_masked:
        for depth in range(field.depth):
            buffers += [*offsets[:depth], LIST_NULL_MASK + BUFFERS_PER_LEVEL * depth]
        buffers += [*offsets, NULL_MASK]
    return buffers


def _text_fill(column: SelectedColumn) -> tuple[_LeafFill, pa.Buffer]:
    """Return what a null in a text column becomes, and the buffer that holds that text."""
    text = column.fill or b""
    buffer = pa.py_buffer(text.encode() if isinstance(text, str) else text)
    fill_bytes = -1 if column.fill is None else buffer.size
    return _LeafFill(has_fill=True, fill=buffer.address, fill_bytes=fill_bytes), buffer


def _number_fill(column: SelectedColumn, is_coded: bool) -> _LeafFill:
    """Return what a null in a column of numbers becomes. Among floats, the default is NaN."""
    dtype = column.field.dtype
    if column.fill is None and dtype.kind != "f":
        return _LeafFill(has_fill=False)
    if column.fill is None:
        return _LeafFill(has_fill=True, fill=_NAN_BITS_BY_WIDTH[dtype.itemsize])
    value = dtype.type(column.fill)
    bits = value.astype(_ID_DTYPE) if is_coded else value.view(f"i{dtype.itemsize}")
    return _LeafFill(has_fill=True, fill=int(bits))
