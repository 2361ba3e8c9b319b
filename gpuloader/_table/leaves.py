"""Flattens an Arrow type into its leaves. Each leaf of its structs and maps becomes a column."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._base.limits import MAX_NESTING
from gpuloader._table.schema import TEXT, Field, Item

# A column's name, then those of the struct fields on the way to a leaf.
Path: TypeAlias = tuple[str, ...]

# These tables are keyed by Arrow's type id, which ignores parameters such as a time unit.
_NUMBERS = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
NUMBER_DTYPES = {pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, _NUMBERS)}
_TEXT_KINDS = {
    pa.string().id: "string",
    pa.large_string().id: "string",
    pa.string_view().id: "string",
    pa.binary().id: "binary",
    pa.large_binary().id: "binary",
    pa.binary_view().id: "binary",
    pa.binary(1).id: "binary",  # of any fixed size
}
_TIME_KINDS = {
    pa.timestamp("s").id: "timestamp",
    pa.duration("s").id: "duration",
    pa.date32().id: "date",
    pa.date64().id: "date",
    pa.time32("s").id: "time",
    pa.time64("ns").id: "time",
}
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


class Leaf(NamedTuple):
    """A leaf of an Arrow type, and the way to it.

    Attributes:
        levels: For each list around the leaf, outermost first, its size, or None if that varies.
        separable: Whether Arrow can read the leaf without its siblings.
    """

    path: Path
    levels: tuple[int | None, ...]
    type: pa.DataType
    separable: bool = True
    nullable: bool = True

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def is_untyped(self) -> bool:
        """Whether it has Arrow's null type, as a column of only nulls does."""
        return pa.types.is_null(self.type)

    def item(self) -> Item:
        """Return the type that the leaf's values are loaded as, or raise if they cannot be."""
        struct_depth = len(self.path) - 1
        if struct_depth + len(self.levels) > MAX_NESTING:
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
        """Return the column that the leaf becomes, with values of type `item` if that is given.

        The innermost fixed-size lists of numbers become axes. All other lists stay lists.
        """
        item = item or self.item()
        depth = len(self.levels)
        while depth and item.dtype != TEXT and self.levels[depth - 1] is not None:
            depth -= 1
        shape = tuple(size or 0 for size in self.levels[depth:])
        return Field(self.name, item.dtype, shape, depth, item.kind, item.unit)


def item_of(arrow_type: pa.DataType) -> Item | None:
    """Return the type that values of an Arrow leaf type are loaded as, or None if they cannot."""
    if arrow_type.id in NUMBER_DTYPES:
        return Item(NUMBER_DTYPES[arrow_type.id])
    if arrow_type.id in _TEXT_KINDS:
        return Item(TEXT, _TEXT_KINDS[arrow_type.id])
    if arrow_type.id in _TIME_KINDS:
        date_unit = "D" if arrow_type.bit_width == 32 else "ms"  # Arrow's dates have no `unit`
        unit = getattr(arrow_type, "unit", date_unit)
        return Item(np.dtype(f"i{arrow_type.byte_width}"), _TIME_KINDS[arrow_type.id], unit)
    if pa.types.is_decimal(arrow_type) or pa.types.is_null(arrow_type):
        return Item(np.dtype(np.float64))
    return None


def leaves_of(name: str, arrow_type: pa.DataType) -> Iterator[Leaf]:
    """Yield a column's leaves. They match Parquet's physical columns one to one, and in order."""
    stack = [Leaf((name,), (), arrow_type)]
    while stack:
        node = stack.pop()
        children = [] if node.type.id in NUMBER_DTYPES else _children_of(node)
        if children:
            stack += reversed(children)
        else:
            yield node


def leaves_in(schema: Iterable[pa.Field]) -> list[Leaf]:
    """Return the leaves of all the columns of an Arrow schema."""
    return [leaf for column in schema for leaf in leaves_of(column.name, column.type)]


def find_map_steps(arrow_type: pa.DataType, path: Path) -> list[int]:
    """Return the positions in a column's `path` where "key" or "value" leads into a map.

    A struct may have fields with those names too, so the path alone does not tell.
    """
    steps = []
    node = Leaf(path[:1], (), arrow_type)
    while on_path := [c for c in _children_of(node) if c.path == path[: len(c.path)]]:
        if isinstance(node.type, pa.MapType):
            steps.append(len(node.path))
        node = on_path[0]
    return steps


def _children_of(node: Leaf) -> list[Leaf]:
    """Unwrap one layer of a nested or encoded type. A true leaf has no children."""
    path, levels, arrow_type, separable, nullable = node
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        axes = arrow_type.permutation or range(len(arrow_type.shape))
        levels += tuple(arrow_type.shape[axis] for axis in axes)
        nullable = arrow_type.storage_type.value_field.nullable
        return [Leaf(path, levels, arrow_type.value_type, separable=False, nullable=nullable)]
    if isinstance(arrow_type, pa.BaseExtensionType):
        return [Leaf(path, levels, arrow_type.storage_type, separable=False, nullable=nullable)]
    if isinstance(arrow_type, pa.DictionaryType | pa.RunEndEncodedType):
        return [Leaf(path, levels, arrow_type.value_type, separable, nullable)]
    if isinstance(arrow_type, pa.MapType):
        levels += (None,)
        entry_fields = {"key": arrow_type.key_field, "value": arrow_type.item_field}
        return [
            Leaf((*path, name), levels, field.type, separable=False, nullable=field.nullable)
            for name, field in entry_fields.items()
        ]
    if isinstance(arrow_type, LISTS):
        levels += (getattr(arrow_type, "list_size", None),)
        item = arrow_type.value_field
        return [Leaf(path, levels, item.type, separable, item.nullable)]
    if isinstance(arrow_type, pa.StructType):
        return [
            Leaf((*path, field.name), levels, field.type, separable, field.nullable)
            for field in arrow_type
        ]
    return []
