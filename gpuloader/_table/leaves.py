"""From an Arrow type to the columns that it gives: one for each leaf of its structs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._base.limits import MAX_NESTING
from gpuloader._table.schema import TEXT, Field, Item

# A column's name, then those of the struct fields on the way to a leaf.
Path: TypeAlias = tuple[str, ...]

_NUMBERS = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
NUMBER_DTYPES = {pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, _NUMBERS)}
_TEXT_KINDS = {
    **dict.fromkeys([pa.string().id, pa.large_string().id, pa.string_view().id], "string"),
    **dict.fromkeys([pa.binary().id, pa.large_binary().id, pa.binary_view().id], "binary"),
    pa.binary(1).id: "binary",
}
_TIME_KINDS = {
    pa.timestamp("s").id: "timestamp",
    pa.duration("s").id: "duration",
    **dict.fromkeys([pa.date32().id, pa.date64().id], "date"),
    **dict.fromkeys([pa.time32("s").id, pa.time64("ns").id], "time"),
}
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


class Leaf(NamedTuple):
    """`levels` has each list around the leaf, outermost first: its size, or None if that varies."""

    path: Path
    levels: tuple[int | None, ...]
    type: pa.DataType
    separable: bool = True  # whether Arrow can read it without its siblings
    nullable: bool = True

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def is_untyped(self) -> bool:
        return pa.types.is_null(self.type)

    def item(self) -> Item:
        """What the leaf's values become, or an error if they cannot be loaded."""
        if len(self.path) - 1 + len(self.levels) > MAX_NESTING:
            raise DataError(
                f"column {self.path[0]!r} is nested more than {MAX_NESTING} deep; "
                "leave it out with columns="
            )
        if item := item_of(self.type):
            return item
        raise DataError(
            f"column {self.name!r} has type {self.type}, which has no form as a tensor; "
            "convert it, or leave it out with columns="
        )

    def field(self, item: Item | None = None) -> Field:
        """Only the innermost fixed sizes, and only of numbers, can be axes of an array."""
        item, depth = item or self.item(), len(self.levels)
        while depth and item.dtype != TEXT and self.levels[depth - 1] is not None:
            depth -= 1
        shape = tuple(size or 0 for size in self.levels[depth:])
        return Field(self.name, item.dtype, shape, depth, item.kind, item.unit)


def item_of(arrow_type: pa.DataType) -> Item | None:
    if arrow_type.id in NUMBER_DTYPES:
        return Item(NUMBER_DTYPES[arrow_type.id])
    if arrow_type.id in _TEXT_KINDS:
        return Item(TEXT, _TEXT_KINDS[arrow_type.id])
    if arrow_type.id in _TIME_KINDS:
        unit = getattr(arrow_type, "unit", "D" if arrow_type.bit_width == 32 else "ms")
        return Item(np.dtype(f"i{arrow_type.byte_width}"), _TIME_KINDS[arrow_type.id], unit)
    if pa.types.is_decimal(arrow_type) or pa.types.is_null(arrow_type):
        return Item(np.dtype(np.float64))
    return None


def leaves_of(name: str, arrow_type: pa.DataType) -> Iterator[Leaf]:
    """In the order of Parquet's physical columns, of which there is one for each."""
    stack = [Leaf((name,), (), arrow_type)]
    while stack:
        leaf = stack.pop()
        if leaf.type.id in NUMBER_DTYPES or not (inner := _one_step_in(*leaf)):
            yield leaf
        else:
            stack += reversed(inner)


def leaves_in(schema: Iterable[pa.Field]) -> list[Leaf]:
    return [leaf for each in schema for leaf in leaves_of(each.name, each.type)]


def _one_step_in(
    path: Path, levels: Any, kind: pa.DataType, separable: bool, nullable: bool
) -> list[Leaf]:
    if isinstance(kind, pa.FixedShapeTensorType):
        shape = [kind.shape[axis] for axis in kind.permutation or range(len(kind.shape))]
        return [
            Leaf(
                path,
                (*levels, *shape),
                kind.value_type,
                False,
                kind.storage_type.value_field.nullable,
            )
        ]
    if isinstance(kind, pa.BaseExtensionType):
        return [Leaf(path, levels, kind.storage_type, False, nullable)]
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        return [Leaf(path, levels, kind.value_type, separable, nullable)]
    if isinstance(kind, pa.MapType):
        entry = {"key": kind.key_field, "value": kind.item_field}
        return [
            Leaf((*path, n), (*levels, None), f.type, False, f.nullable) for n, f in entry.items()
        ]
    if isinstance(kind, LISTS):
        size, item = getattr(kind, "list_size", None), kind.value_field
        return [Leaf(path, (*levels, size), item.type, separable, item.nullable)]
    if isinstance(kind, pa.StructType):
        return [Leaf((*path, f.name), levels, f.type, separable, f.nullable) for f in kind]
    return []
