"""What a source reads on a GPU: the counterpart of an Arrow table, before casts and fills."""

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
    """CuPy arrays. `nulls` marks values; `offsets`, for lists, may cover only some of them.

    `null_lists` marks rows, which `offsets` already shows as empty.
    If it `is_exact`, `offsets` cover all the values and `nulls` marks at least one.
    The GPU need then not be asked, nor waited for.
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
        item = pa.from_numpy_dtype(self.values.dtype)
        for size in reversed(self.values.shape[1:]):
            item = pa.list_(item, size)
        return item if self.offsets is None else pa.large_list(item)

    def slice(self, start: int, length: int) -> DeviceColumn:
        def rows_of(marks: Array | None) -> Array | None:
            return None if marks is None else marks[start : start + length]

        if start == 0 and length >= len(self):
            return self
        if self.offsets is None:
            return DeviceColumn(rows_of(self.values), rows_of(self.nulls))
        offsets = self.offsets[start : start + length + 1]
        return replace(self, offsets=offsets, null_lists=rows_of(self.null_lists), is_exact=False)

    def copied(self) -> DeviceColumn:
        """Its own rows only, in new memory on the current stream."""
        if self.offsets is None:
            return replace(self, values=self.values.copy(), nulls=_copy_of(self.nulls))
        offsets = self._own_offsets()
        return replace(
            self.items().copied(),
            offsets=offsets.copy() if offsets is self.offsets else offsets,
            null_lists=_copy_of(self.null_lists),
        )

    def items(self) -> DeviceColumn:
        """What the lists hold, end to end. Waits for the current stream."""
        assert self.offsets is not None
        if self.is_exact:
            return DeviceColumn(self.values, self.nulls, is_exact=True)
        with self.offsets.device:
            first, last = int(self.offsets[0]), int(self.offsets[-1])
        return DeviceColumn(self.values, self.nulls).slice(first, last - first)

    def lengths(self) -> Array:
        """Of the lists that are not null."""
        assert self.offsets is not None
        lengths = self.offsets[1:] - self.offsets[:-1]
        return lengths if self.null_lists is None else lengths[~self.null_lists]

    def as_rows_of(self, size: int) -> DeviceColumn:
        """Lists of that length as an axis. All the items of a null list are null."""
        items, xp = self.items(), namespace_of(self.values)
        shape = (len(self), size, *self.values.shape[1:])
        if self.null_lists is None:
            nulls = None if items.nulls is None else items.nulls.reshape(shape)
            return DeviceColumn(items.values.reshape(shape), nulls)
        is_present = ~self.null_lists
        present_shape = (int(is_present.sum()), *shape[1:])
        values, nulls = xp.zeros(shape, self.values.dtype), xp.ones(shape, bool)
        values[is_present] = items.values.reshape(present_shape)
        nulls[is_present] = False if items.nulls is None else items.nulls.reshape(present_shape)
        return DeviceColumn(values, nulls)

    def masks(self) -> list[Column]:
        """What is null: among the rows, and for lists also among their items."""
        marks = self.nulls if self.offsets is None else self.null_lists
        if marks is None:
            shape = self.values.shape if self.offsets is None else (len(self),)
            marks = namespace_of(self.values).zeros(shape, bool)
        if self.offsets is None:
            return [marks]
        return [marks, Ragged._unchecked(self.items().masks()[0], self._own_offsets())]

    def _own_offsets(self) -> Array:
        assert self.offsets is not None
        offsets = self.offsets if self.is_exact else self.offsets - self.offsets[:1]
        return offsets.astype(np.int64, copy=False)

    def view_without_copy(self, field: Field) -> Column | None:
        """The column itself, if it is what `field` describes with no cast and no fill."""
        values, offsets = self.values, self.offsets
        found = values.dtype, values.shape[1:], int(offsets is not None)
        if self.nulls is not None or found != (field.dtype, field.shape, field.depth):
            return None
        if offsets is None:
            return values
        return Ragged._unchecked(values, offsets) if offsets.dtype == np.int64 else None

    def values_in(self, borders: list[int]) -> list[int]:
        """How many values the rows between each two borders have. Waits for the current stream."""
        items = np.array(borders)
        if self.offsets is not None:
            with self.offsets.device:
                items = self.offsets[namespace_of(self.offsets).asarray(items)].get()
        return (np.diff(items).astype(np.int64) * math.prod(self.values.shape[1:])).tolist()

    def to_column(self, field: Field, fill: Any = None) -> Column:
        if self.offsets is not None:
            return Ragged._unchecked(self.items().to_column(field, fill), self._own_offsets())
        has_nulls = self.nulls is not None and (self.is_exact or bool(self.nulls.any()))
        return cast_and_fill(self.values, self.nulls if has_nulls else None, field, fill)


@dataclass(frozen=True)
class DeviceTable:
    """The few methods of `pa.Table` that sources use. Some columns may be Arrow's, on the host."""

    columns: dict[str, DeviceColumn | pa.ChunkedArray]

    def __getitem__(self, name: str) -> DeviceColumn | pa.ChunkedArray:
        return self.columns[name]

    @property
    def num_rows(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def device(self) -> int:
        columns = {
            name: each for name, each in self.columns.items() if isinstance(each, DeviceColumn)
        }
        return common_device({name: each.values for name, each in columns.items()}) or 0

    @property
    def schema(self) -> pa.Schema:
        return pa.schema({name: column.type for name, column in self.columns.items()})

    def slice(self, start: int, length: int) -> DeviceTable:
        return DeviceTable({name: each.slice(start, length) for name, each in self.columns.items()})

    def copied(self) -> DeviceTable:
        """With the GPU's columns in new memory. The old is read until the stream has run."""
        columns = {
            name: each.copied() if isinstance(each, DeviceColumn) else each
            for name, each in self.columns.items()
        }
        return DeviceTable(columns)


def _copy_of(marks: Array | None) -> Array | None:
    return None if marks is None else marks.copy()


def served_field(name: str, arrow_type: pa.DataType) -> Field | None:
    """The field of a column of numbers or of lists of them; None for what Arrow must convert."""
    is_list = pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type)
    dtype = NUMBER_DTYPES.get((arrow_type.value_type if is_list else arrow_type).id)
    return None if dtype is None or dtype == np.float16 else Field(name, dtype, depth=int(is_list))


def with_columns(table: pa.Table | DeviceTable, more: dict[str, Any]) -> Any:
    """`table` with host columns added, or put in the place of those of the same name."""
    if not more:
        return table
    chunked = {
        name: pa.chunked_array([column]) if isinstance(column, pa.Array) else column
        for name, column in more.items()
    }
    if isinstance(table, DeviceTable):
        return DeviceTable(table.columns | chunked)
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | chunked)
