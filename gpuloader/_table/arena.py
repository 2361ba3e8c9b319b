"""A table as a list of flat arrays, which kernels find by address.

Python then pays for each call and not for each column. A column's arrays are its offsets from the
outside in, and then its values. Text has three in the place of the values: which are null, the
offsets of their bytes, and the bytes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import Arenas, address_of, array_in, round_up
from gpuloader._kernels.records import ARRAY, LINE, TILE
from gpuloader._table.nesting import nulls_of
from gpuloader._table.ragged import Array, Column, nested, unnested
from gpuloader._table.schema import Schema
from gpuloader._table.tensor_table import TensorTable
from gpuloader._table.text import bytes_of, text_from, text_type

_OFFSET, _BOOL, _BYTE = np.dtype(np.int64), np.dtype(bool), np.dtype(np.uint8)


class ColumnType(NamedTuple):
    """`item` is a dtype, or the Arrow type of text."""

    name: str
    item: Any
    shape: tuple[int, ...]
    depth: int


class ArrayLayout:
    """The flat arrays of some columns. Most attributes have an entry for each array.

    Attributes:
        columns: By name, each column's type and the indices of its arrays.
        arrays: The `ARRAY` records that kernels read.
        item_types: The dtype and shape of an item.
        is_scalar: Whether it has one word for each row, and so can be part of a record.
        arenas: Arrays share a buffer if they have one type, and are needed equally long.
        plans: What other modules have worked out from this layout.
    """

    def __init__(self, types: Sequence[ColumnType]) -> None:
        self.columns: dict[str, tuple[ColumnType, range]] = {}
        self.item_types: list[tuple[np.dtype[Any], tuple[int, ...]]] = []
        self.plans: dict[Any, Any] = {}
        records: list[tuple[int, int, bool]] = []
        arenas: list[int] = []
        arena_numbers: dict[Any, int] = {}

        def add(dtype: np.dtype[Any], shape: tuple[int, ...], parent: int, is_offsets: bool) -> int:
            records.append((dtype.itemsize * math.prod(shape), parent, is_offsets))
            self.item_types.append((dtype, shape))
            key = dtype, shape, parent < 0, is_offsets
            arenas.append(arena_numbers.setdefault(key, len(arena_numbers)))
            return len(records) - 1

        for column in types:
            first, parent = len(records), -1
            for _ in range(column.depth):
                parent = add(_OFFSET, (), parent, is_offsets=True)
            if isinstance(column.item, pa.DataType):
                add(_BOOL, (), parent, is_offsets=False)
                add(_BYTE, (), add(_OFFSET, (), parent, is_offsets=True), is_offsets=False)
            else:
                add(column.item, column.shape, parent, is_offsets=False)
            self.columns[column.name] = column, range(first, len(records))

        self.arrays = np.array(records, ARRAY)
        self.arenas = Arenas(np.array(arenas, np.int64))
        self.item_bytes = self.arrays["item_bytes"].copy()
        self.is_offsets = self.arrays["is_offsets"] > 0
        self.is_outermost = self.arrays["parent"] < 0
        is_word = np.isin(self.item_bytes, (1, 2, 4, 8))
        self.is_scalar = self.is_outermost & ~self.is_offsets & is_word
        # Kernels write scalars in whole tiles, and may run over the end of other arrays.
        self._spare_items = np.where(self.is_scalar, 0, -(-LINE // np.maximum(self.item_bytes, 1)))
        self._item_steps = np.where(self.is_scalar, TILE, LINE // np.gcd(self.item_bytes, LINE))

    def sizes_for(self, lengths: Array) -> Array:
        """Bytes that keep each array aligned, and a whole number of items into its arena."""
        return round_up(lengths + self._spare_items, self._item_steps) * self.item_bytes

    def allocate(self, lengths: Array, num_rows: int, arenas: Arenas | None = None) -> ArenaTable:
        """An unwritten table on the host."""
        sizes = self.sizes_for(lengths)
        arenas = (arenas or self.arenas).suited_to(sizes)
        addresses, owners = arenas.allocate(sizes)
        return ArenaTable(self, addresses, lengths, owners, num_rows, arenas)

    def arenas_apart(self, names: tuple[str, ...]) -> Arenas:
        """Arenas in which these columns share no buffer with the others."""
        if ("apart", names) not in self.plans:
            keys = 2 * self.arenas.numbers
            keys[self.indices_of(names)] += 1
            self.plans["apart", names] = Arenas(keys)
        return self.plans["apart", names]

    def with_integers(self, name: str) -> ArrayLayout:
        """With one more column, of int64."""
        if ("with", name) not in self.plans:
            types = [column_type for column_type, _ in self.columns.values()]
            self.plans["with", name] = _layout_of_types((*types, ColumnType(name, _OFFSET, (), 0)))
        return self.plans["with", name]

    def indices_of(self, names: Sequence[str]) -> Array:
        return np.array([index for name in names for index in self.columns[name][1]], np.int64)


_layout_of_types = lru_cache(maxsize=32)(ArrayLayout)


def layout_of_schema(schema: Schema) -> ArrayLayout:
    return _layout_of_types(
        tuple(
            ColumnType(
                name, text_type(field) if field.is_text else field.dtype, field.shape, field.depth
            )
            for name, field in schema.items()
        )
    )


def layout_of_table(table: TensorTable) -> ArrayLayout:
    if isinstance(table, ArenaTable):
        return table.layout
    types = []
    for name, column in table.items():
        values, offsets = unnested(column)
        if isinstance(values, pa.Array):
            types.append(ColumnType(name, values.type, (), len(offsets)))
        else:
            types.append(ColumnType(name, values.dtype, values.shape[1:], len(offsets)))
    return _layout_of_types(tuple(types))


class ArenaTable(TensorTable):
    """Its columns become arrays only when they are asked for. No user sees one.

    Each flat array has an address, a length in items, and an owner that keeps it alive: the
    buffer that it lies in, or an array that is all of it. Either may be on a GPU. A table that was
    allocated in one go knows its `arenas`.
    """

    __slots__ = ("_views", "addresses", "arenas", "layout", "lengths", "owners")

    def __init__(
        self,
        layout: ArrayLayout,
        addresses: Array,
        lengths: Array,
        owners: Array,
        num_rows: int,
        arenas: Arenas | None = None,
    ) -> None:
        self.layout, self.addresses, self.lengths, self.owners = layout, addresses, lengths, owners
        self._num_rows, self.arenas = num_rows, arenas
        self._views: dict[str, Column] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorTable._unchecked, (self._columns, self._num_rows)

    @property
    def _columns(self) -> dict[str, Column]:  # type: ignore[override]
        return {name: self[name] for name in self}

    @property
    def nbytes(self) -> int:
        return int(self.lengths @ self.layout.item_bytes)

    def __getitem__(self, name: str) -> Any:
        if name not in self._views:
            column_type, indices = self.layout.columns[name]
            arrays = list(map(self._view, indices))
            values = arrays[-1]
            if isinstance(column_type.item, pa.DataType):
                values = text_from(column_type.item, values, arrays[-2], arrays[-3])
            self._views[name] = nested(values, arrays[: column_type.depth])
        return self._views[name]

    def __contains__(self, name: object) -> bool:
        return name in self.layout.columns

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout.columns)

    def __len__(self) -> int:
        return len(self.layout.columns)

    def _view(self, index: int) -> Array:
        owner = self.owners[index]
        if hasattr(owner, "shape"):
            return owner
        dtype, shape = self.layout.item_types[index]
        start = int(self.addresses[index]) - owner.address
        return array_in(owner, (int(self.lengths[index]), *shape), dtype, start)


def as_arena(table: TensorTable, layout: ArrayLayout, without: Any = ()) -> ArenaTable:
    """The same memory, described for kernels. The scalar columns in `without` get no address."""
    if isinstance(table, ArenaTable) and table.layout is layout:
        return table
    arrays: list[Array] = []
    for name in layout.columns:
        arrays += [_NOTHING] if name in without else _flat_arrays(table[name])
    addresses = np.fromiter(map(address_of, arrays), np.int64, len(arrays))
    lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
    owners = np.fromiter(arrays, object, len(arrays))
    return ArenaTable(layout, addresses, lengths, owners, table.num_rows)


_NOTHING = np.zeros(0, np.uint8)


def _flat_arrays(column: Column) -> list[Array]:
    values, offsets = unnested(column)
    if not isinstance(values, pa.Array):
        return [*offsets, values]
    data, text_offsets = bytes_of(values)
    nulls = nulls_of(values)
    return [*offsets, np.zeros(len(values), bool) if nulls is None else nulls, text_offsets, data]


def side_by_side(layout: ArrayLayout, tables: Sequence[TensorTable]) -> ArenaTable:
    """One table of `layout`, whose columns these tables have between them. Nothing is copied."""
    count = len(layout.arrays)
    addresses, lengths, owners = (
        np.empty(count, np.int64),
        np.empty(count, np.int64),
        np.empty(count, object),
    )
    for table in tables:
        part = as_arena(table, layout_of_table(table))
        key = "indices", tuple(part)
        if key not in layout.plans:
            layout.plans[key] = layout.indices_of(key[1])
        indices = layout.plans[key]
        addresses[indices], lengths[indices], owners[indices] = (
            part.addresses,
            part.lengths,
            part.owners,
        )
    return ArenaTable(layout, addresses, lengths, owners, tables[0].num_rows)
