"""A table as a list of flat arrays, which kernels find by address.

Python then runs once for each kernel call, and not once for each column. A column's flat arrays are
its offsets, from the outermost level in, and then its values. Text has three arrays in the place of
the values: a null mask, the offsets of the bytes, and the bytes.
"""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import Arenas, address_of, round_up, view_buffer
from gpuloader._kernels.records import ARRAY, CACHE_LINE_BYTES, TILE_ROWS
from gpuloader._table.nesting import nulls_of
from gpuloader._table.ragged import Array, Column, nest, unnest
from gpuloader._table.row_major import AnyTable
from gpuloader._table.schema import Schema
from gpuloader._table.tensor_table import TensorTable
from gpuloader._table.text import text_buffers, text_from_buffers, text_type

_INT64 = np.dtype(np.int64)
_BOOL = np.dtype(bool)
_BYTE = np.dtype(np.uint8)
_NO_PARENT = -1  # of an array that has an entry for each row
_NO_ARRAY = np.zeros(0, np.uint8)


class ColumnType(NamedTuple):
    """The part of a column's type that decides which flat arrays it has."""

    name: str
    value_type: np.dtype[Any] | pa.DataType  # an Arrow type only for text
    shape: tuple[int, ...]
    depth: int


class ColumnLayout(NamedTuple):
    """A column's type, and the indices of its flat arrays in an `ArrayLayout`."""

    type: ColumnType
    indices: range


class _FlatArray(NamedTuple):
    """One flat array of a layout. `parent` is the index of the offsets that cut it into lists."""

    dtype: np.dtype[Any]
    item_shape: tuple[int, ...]
    parent: int
    is_offsets: bool = False


class ArrayLayout:
    """Describes the flat arrays of some columns. Most attributes have an entry for each array.

    Attributes:
        columns: By name, each column's type and the indices of its arrays.
        arrays: The `ARRAY` records that kernels read.
        item_types: The dtype and shape of an item.
        is_scalar: Whether the array has one machine word for each row, and so fits in a record.
        arenas: Which arrays share a buffer: those that have one type and the same lifetime.
        derived: A cache for anything that is computed from this layout, here or in other modules.
    """

    def __init__(self, types: Sequence[ColumnType]) -> None:
        self.columns: dict[str, ColumnLayout] = {}
        self.derived: dict[Hashable, Any] = {}
        arrays: list[_FlatArray] = []
        for column_type in types:
            first = len(arrays)
            _append_flat_arrays(arrays, column_type)
            self.columns[column_type.name] = ColumnLayout(column_type, range(first, len(arrays)))

        records = [
            (dtype.itemsize * math.prod(item_shape), parent, is_offsets)
            for dtype, item_shape, parent, is_offsets in arrays
        ]
        self.arrays = np.array(records, ARRAY)
        self.item_types = [(array.dtype, array.item_shape) for array in arrays]
        self.arenas = _assign_arenas(arrays)
        self.item_bytes = self.arrays["item_bytes"].copy()
        self.is_offsets = self.arrays["is_offsets"] > 0
        self.is_outermost = self.arrays["parent"] == _NO_PARENT
        is_word = np.isin(self.item_bytes, (1, 2, 4, 8))
        self.is_scalar = self.is_outermost & ~self.is_offsets & is_word

        # Kernels write scalars in whole tiles, and may run a cache line past any other array.
        nonzero_item_bytes = np.maximum(self.item_bytes, 1)
        items_to_cover_line = round_up(CACHE_LINE_BYTES, nonzero_item_bytes) // nonzero_item_bytes
        items_for_whole_lines = CACHE_LINE_BYTES // np.gcd(self.item_bytes, CACHE_LINE_BYTES)
        self._spare_items = np.where(self.is_scalar, 0, items_to_cover_line)
        self._length_multiples = np.where(self.is_scalar, TILE_ROWS, items_for_whole_lines)

    def sizes_for(self, lengths: Array) -> Array:
        """Return the bytes to allocate for arrays with these numbers of items.

        The sizes keep each array aligned, and a whole number of items from the start of its arena.
        """
        return round_up(lengths + self._spare_items, self._length_multiples) * self.item_bytes

    def allocate(self, lengths: Array, num_rows: int, arenas: Arenas | None = None) -> ArenaTable:
        """Allocate an uninitialised table on the host."""
        sizes = self.sizes_for(lengths)
        arenas = (arenas or self.arenas).for_sizes(sizes)
        addresses, owners = arenas.allocate(sizes)
        return ArenaTable(self, addresses, lengths, owners, num_rows, arenas)

    def arenas_separating(self, names: tuple[str, ...]) -> Arenas:
        """Return arenas in which the named columns share no buffer with the others."""
        cache_key = "separate arenas", names
        if cache_key not in self.derived:
            # Each arena is split in two: an odd key for the named columns, an even one for others.
            arena_keys = 2 * self.arenas.numbers
            arena_keys[self.indices_of(names)] += 1
            self.derived[cache_key] = Arenas(arena_keys)
        return self.derived[cache_key]

    def with_int64_column(self, name: str) -> ArrayLayout:
        """Return this layout with an int64 column added at the end."""
        cache_key = "added column", name
        if cache_key not in self.derived:
            types = [column.type for column in self.columns.values()]
            types.append(ColumnType(name, _INT64, shape=(), depth=0))
            self.derived[cache_key] = _layout_of_types(tuple(types))
        return self.derived[cache_key]

    def indices_of(self, names: Sequence[str]) -> Array:
        """Return the indices of all the flat arrays of the named columns."""
        return np.array([index for name in names for index in self.columns[name].indices], np.int64)


def _append_flat_arrays(arrays: list[_FlatArray], column: ColumnType) -> None:
    """Append a column's flat arrays, in the order that the module's docstring gives."""
    parent = _NO_PARENT
    for _ in range(column.depth):
        arrays.append(_FlatArray(_INT64, (), parent, is_offsets=True))
        parent = len(arrays) - 1
    if isinstance(column.value_type, pa.DataType):
        arrays.append(_FlatArray(_BOOL, (), parent))
        arrays.append(_FlatArray(_INT64, (), parent, is_offsets=True))
        arrays.append(_FlatArray(_BYTE, (), parent=len(arrays) - 1))
    else:
        arrays.append(_FlatArray(column.value_type, column.shape, parent))


def _assign_arenas(arrays: list[_FlatArray]) -> Arenas:
    """Put arrays in one arena if they have the same item type and the same role."""
    number_by_key: dict[Hashable, int] = {}
    numbers = []
    for array in arrays:
        is_outermost = array.parent == _NO_PARENT
        key = array.dtype, array.item_shape, is_outermost, array.is_offsets
        numbers.append(number_by_key.setdefault(key, len(number_by_key)))
    return Arenas(np.array(numbers, np.int64))


_layout_of_types = lru_cache(maxsize=32)(ArrayLayout)


def layout_of_schema(schema: Schema) -> ArrayLayout:
    types = []
    for name, field in schema.items():
        value_type = text_type(field) if field.is_text else field.dtype
        types.append(ColumnType(name, value_type, field.shape, field.depth))
    return _layout_of_types(tuple(types))


def layout_of_table(table: AnyTable) -> ArrayLayout:
    if isinstance(table, ArenaTable):
        return table.layout
    types = []
    for name, column in table.items():
        values, levels = unnest(column)
        if isinstance(values, pa.Array):
            types.append(ColumnType(name, values.type, (), len(levels)))
        else:
            types.append(ColumnType(name, values.dtype, values.shape[1:], len(levels)))
    return _layout_of_types(tuple(types))


class ArenaTable(TensorTable):
    """A table that holds only addresses, and makes a column's arrays when it is asked for them.

    No user sees one.

    Attributes:
        addresses: Where each flat array begins, on the host or on a GPU.
        lengths: How many items each has.
        owners: What keeps each alive: the buffer that it lies in, or an array that is all of it.
        arenas: How the arrays share buffers, if the table was allocated in one go.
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
        self.layout = layout
        self.addresses = addresses
        self.lengths = lengths
        self.owners = owners
        self.arenas = arenas
        self._num_rows = num_rows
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
            if isinstance(column_type.value_type, pa.DataType):
                *levels, nulls, text_offsets, data = arrays
                values = text_from_buffers(column_type.value_type, data, text_offsets, nulls)
            else:
                *levels, values = arrays
            self._views[name] = nest(values, levels)
        return self._views[name]

    def __contains__(self, name: object) -> bool:
        return name in self.layout.columns

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout.columns)

    def __len__(self) -> int:
        return len(self.layout.columns)

    def _view(self, index: int) -> Array:
        """Return one flat array as a NumPy or CuPy array."""
        owner = self.owners[index]
        if hasattr(owner, "shape"):  # the owner is the array itself
            return owner
        dtype, item_shape = self.layout.item_types[index]
        shape = (int(self.lengths[index]), *item_shape)
        start = int(self.addresses[index]) - owner.address
        return view_buffer(owner, shape, dtype, start)


def as_arena(table: AnyTable, layout: ArrayLayout, without: Container[str] = ()) -> ArenaTable:
    """Describe a table's memory for the kernels, without copying it.

    The scalar columns named in `without` get an empty placeholder.
    """
    if isinstance(table, ArenaTable) and table.layout is layout:
        return table
    arrays: list[Array] = []
    for name in layout.columns:
        arrays += [_NO_ARRAY] if name in without else _flat_arrays(table[name])
    addresses = np.fromiter(map(address_of, arrays), np.int64, len(arrays))
    lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
    owners = np.fromiter(arrays, object, len(arrays))
    return ArenaTable(layout, addresses, lengths, owners, table.num_rows)


def _flat_arrays(column: Column) -> list[Array]:
    values, levels = unnest(column)
    if not isinstance(values, pa.Array):
        return [*levels, values]
    data, text_offsets = text_buffers(values)
    nulls = nulls_of(values)
    if nulls is None:
        nulls = np.zeros(len(values), bool)
    return [*levels, nulls, text_offsets, data]


def merge_columns(layout: ArrayLayout, tables: Sequence[TensorTable]) -> ArenaTable:
    """Merge tables that each have some of the columns of `layout`. Nothing is copied."""
    array_count = len(layout.arrays)
    addresses = np.empty(array_count, np.int64)
    lengths = np.empty(array_count, np.int64)
    owners = np.empty(array_count, object)
    for table in tables:
        part = as_arena(table, layout_of_table(table))
        names = tuple(part)
        cache_key = "indices", names
        if cache_key not in layout.derived:
            layout.derived[cache_key] = layout.indices_of(names)
        indices = layout.derived[cache_key]
        addresses[indices] = part.addresses
        lengths[indices] = part.lengths
        owners[indices] = part.owners
    return ArenaTable(layout, addresses, lengths, owners, tables[0].num_rows)
