"""The GPU counterpart of an Arrow table: what a source reads there, before casts and fills."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._table.casting import cast_and_fill
from gpuloader._table.devices import common_device, namespace_of
from gpuloader._table.leaves import NUMBER_DTYPES
from gpuloader._table.ragged import Array, Column, Ragged
from gpuloader._table.schema import Field


@dataclass(frozen=True)
class DeviceColumn:
    """A column of numbers, or of lists of numbers, as CuPy arrays.

    Attributes:
        nulls: True for each value that is null.
        offsets: Given for lists. They may span only some of the values.
        null_lists: True for each row that is a null list. `offsets` shows those as empty.
        is_exact: A promise that `offsets` span all the values, and that `nulls`, if given, has at
            least one True. The GPU then need not be asked, nor waited for.
    """

    values: Array
    nulls: Array | None = None
    offsets: Array | None = None
    null_lists: Array | None = None
    is_exact: bool = False

    def __len__(self) -> int:
        return len(self.values) if self.offsets is None else len(self.offsets) - 1

    @property
    def type(self) -> pa.DataType:
        """The column's Arrow type."""
        item = pa.from_numpy_dtype(self.values.dtype)
        for size in reversed(self.values.shape[1:]):
            item = pa.list_(item, size)
        return item if self.offsets is None else pa.large_list(item)

    def slice(self, start: int, length: int) -> DeviceColumn:
        """Return a view of up to `length` rows from `start`."""
        if start == 0 and length >= len(self):
            return self
        stop = start + length
        if self.offsets is None:
            nulls = None if self.nulls is None else self.nulls[start:stop]
            return DeviceColumn(self.values[start:stop], nulls)
        offsets = self.offsets[start : stop + 1]
        null_lists = None if self.null_lists is None else self.null_lists[start:stop]
        return replace(self, offsets=offsets, null_lists=null_lists, is_exact=False)

    def copy(self) -> DeviceColumn:
        """Copy just this column's rows to new memory, on the current stream."""
        if self.offsets is None:
            return replace(self, values=self.values.copy(), nulls=_copy_mask(self.nulls))
        offsets = self._offsets_from_zero()
        if offsets is self.offsets:
            offsets = offsets.copy()
        items = self.items().copy()
        return replace(items, offsets=offsets, null_lists=_copy_mask(self.null_lists))

    def items(self) -> DeviceColumn:
        """Return the items of all the lists, end to end. It waits for the current stream."""
        assert self.offsets is not None
        if self.is_exact:
            return DeviceColumn(self.values, self.nulls, is_exact=True)
        with self.offsets.device:
            start, stop = int(self.offsets[0]), int(self.offsets[-1])
        return DeviceColumn(self.values, self.nulls).slice(start, stop - start)

    def lengths(self) -> Array:
        """Return the lengths of the lists that are not null."""
        assert self.offsets is not None
        lengths = self.offsets[1:] - self.offsets[:-1]
        return lengths if self.null_lists is None else lengths[~self.null_lists]

    def to_dense(self, size: int) -> DeviceColumn:
        """Turn lists that all have `size` items into an axis. A null list gives null items."""
        items = self.items()
        shape = (len(self), size, *self.values.shape[1:])
        if self.null_lists is None:
            nulls = None if items.nulls is None else items.nulls.reshape(shape)
            return DeviceColumn(items.values.reshape(shape), nulls)
        xp = namespace_of(self.values)
        is_present = ~self.null_lists
        present_shape = (int(is_present.sum()), *shape[1:])
        values = xp.zeros(shape, self.values.dtype)
        values[is_present] = items.values.reshape(present_shape)
        nulls = xp.ones(shape, bool)
        nulls[is_present] = False if items.nulls is None else items.nulls.reshape(present_shape)
        return DeviceColumn(values, nulls)

    def masks(self) -> list[Column]:
        """Return the null mask of the rows and, for lists, also that of their items."""
        xp = namespace_of(self.values)
        if self.offsets is None:
            return [xp.zeros(self.values.shape, bool) if self.nulls is None else self.nulls]
        row_mask = xp.zeros((len(self),), bool) if self.null_lists is None else self.null_lists
        (item_mask,) = self.items().masks()
        return [row_mask, Ragged._unchecked(item_mask, self._offsets_from_zero())]

    def _offsets_from_zero(self) -> Array:
        """Return the offsets as a `Ragged` needs them: int64, and starting at 0."""
        assert self.offsets is not None
        offsets = self.offsets if self.is_exact else self.offsets - self.offsets[:1]
        return offsets.astype(np.int64, copy=False)

    def view_without_copy(self, field: Field) -> Column | None:
        """Return these arrays as a column of `field`, or None if that needs a cast or a fill."""
        values, offsets = self.values, self.offsets
        depth = 0 if offsets is None else 1
        has_type = (values.dtype, values.shape[1:], depth) == (
            field.dtype,
            field.shape,
            field.depth,
        )
        if self.nulls is not None or not has_type:
            return None
        if offsets is None:
            return values
        return Ragged._unchecked(values, offsets) if offsets.dtype == np.int64 else None

    def count_values_between(self, borders: list[int]) -> list[int]:
        """Count the numbers in the rows between each two `borders`.

        It waits for the current stream.
        """
        item_borders = np.array(borders)
        if self.offsets is not None:
            xp = namespace_of(self.offsets)
            with self.offsets.device:
                item_borders = self.offsets[xp.asarray(item_borders)].get()
        item_counts = np.diff(item_borders).astype(np.int64)
        return (item_counts * math.prod(self.values.shape[1:])).tolist()

    def to_column(self, field: Field, fill: Any = None) -> Column:
        """Convert to a column of `field`, casting the values and filling the nulls."""
        if self.offsets is not None:
            values = self.items().to_column(field, fill)
            return Ragged._unchecked(values, self._offsets_from_zero())
        has_nulls = self.nulls is not None and (self.is_exact or bool(self.nulls.any()))
        return cast_and_fill(self.values, self.nulls if has_nulls else None, field, fill)


@dataclass(frozen=True)
class DeviceTable:
    """A table on a GPU, with the few methods of `pa.Table` that sources use.

    Some of its columns may be Arrow arrays on the host.
    """

    columns: dict[str, DeviceColumn | pa.ChunkedArray]

    def __getitem__(self, name: str) -> DeviceColumn | pa.ChunkedArray:
        return self.columns[name]

    @property
    def num_rows(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def device(self) -> int:
        """The ordinal of the GPU that its columns are on."""
        gpu_values = {
            name: column.values
            for name, column in self.columns.items()
            if isinstance(column, DeviceColumn)
        }
        return common_device(gpu_values) or 0

    @property
    def schema(self) -> pa.Schema:
        return pa.schema({name: column.type for name, column in self.columns.items()})

    def slice(self, start: int, length: int) -> DeviceTable:
        columns = {name: column.slice(start, length) for name, column in self.columns.items()}
        return DeviceTable(columns)

    def copy(self) -> DeviceTable:
        """Copy the GPU's columns to new memory. The old memory is read until the stream has run."""
        columns = {
            name: column.copy() if isinstance(column, DeviceColumn) else column
            for name, column in self.columns.items()
        }
        return DeviceTable(columns)


def _copy_mask(mask: Array | None) -> Array | None:
    return None if mask is None else mask.copy()


def device_field(name: str, arrow_type: pa.DataType) -> Field | None:
    """Return the field of a column that a `DeviceColumn` can hold: numbers, or lists of them.

    For any other type it returns None, and Arrow must convert the column.
    """
    is_list = pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type)
    value_type = arrow_type.value_type if is_list else arrow_type
    dtype = NUMBER_DTYPES.get(value_type.id)
    if dtype is None or dtype == np.float16:
        return None
    return Field(name, dtype, depth=1 if is_list else 0)


def with_columns(table: pa.Table | DeviceTable, more: dict[str, Any]) -> pa.Table | DeviceTable:
    """Return `table` with `more` columns, which replace any that have the same name."""
    if not more:
        return table
    chunked = {
        name: pa.chunked_array([column]) if isinstance(column, pa.Array) else column
        for name, column in more.items()
    }
    if isinstance(table, DeviceTable):
        return DeviceTable(table.columns | chunked)
    existing = dict(zip(table.column_names, table.columns, strict=True))
    return pa.table(existing | chunked)
