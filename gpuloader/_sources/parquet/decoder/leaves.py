"""Deciding which stored columns the decoder takes, and describing one to the kernels.

Parquet stores each **leaf** of a column's type on its own, with levels that tell its nesting:

    max_def_level := the number of nullable fields and of lists on the way to the leaf
    max_rep_level := the number of lists on the way to the leaf; a map is a list of two leaves
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._kernels.parquet.records import (
    BOOLEAN,
    BYTE_ARRAY,
    DOUBLE,
    FLOAT,
    FLOAT16,
    INT32,
    INT64,
    INT96,
    INTEGER,
    UINT32,
)
from gpuloader._sources.parquet.footers import PhysicalType
from gpuloader._table import Field, Item, Leaf
from gpuloader._table.leaves import LISTS, item_of

_MIN_INT64 = -(2**63)
_MAX_INT64 = 2**63 - 1
_FLOAT_TYPES_BY_WIDTH = {2: FLOAT16, 4: FLOAT, 8: DOUBLE}
_ENTRY_WIDTH = 8


class UnsupportedError(Exception):
    """Arrow must read this column. The message is the reason, for people."""


class ListLevel(NamedTuple):
    """The fields of a `LevelRecord`, in its order."""

    item_def_level: int
    list_size: int
    may_be_empty: bool = True
    null_items: int = 0


class Nesting(NamedTuple):
    """The lists around a stored leaf, and the definition level at which it has a value.

    Attributes:
        path: The indices of the struct fields on the way to the leaf.
        list_paths: The `path` of each list. Fields of a struct within a list share that list, so
            theirs are equal.
        is_permuted: Whether it lies in a tensor whose axes are stored in another order.
    """

    levels: tuple[ListLevel, ...]
    max_def_level: int
    path: tuple[int, ...] = ()
    list_paths: tuple[tuple[int, ...], ...] = ()
    is_permuted: bool = False


class Conversion(NamedTuple):
    """The fields of a `LeafRecord` that tell what stored values become, in its order."""

    stored_type: int
    stored_width: int
    target_type: int
    target_width: int
    is_copied: bool = False
    min_value: int = 0
    max_value: int = 0


def nestings_of(field: pa.Field) -> Iterator[Nesting]:
    """Yield the nesting of each leaf of a column, in their order."""
    max_def_level = 1 if field.nullable else 0
    return _nestings_in_type(field.type, Nesting((), max_def_level))


def _nestings_in_type(arrow_type: pa.DataType, outer: Nesting) -> Iterator[Nesting]:
    if isinstance(arrow_type, pa.BaseExtensionType):
        permutation = getattr(arrow_type, "permutation", None) or []
        is_permuted = outer.is_permuted or permutation != sorted(permutation)
        inner = outer._replace(is_permuted=is_permuted)
        yield from _nestings_in_type(arrow_type.storage_type, inner)
    elif isinstance(arrow_type, (*LISTS, pa.MapType)):
        level = ListLevel(outer.max_def_level + 1, getattr(arrow_type, "list_size", -1))
        inner = outer._replace(
            levels=(*outer.levels, level),
            list_paths=(*outer.list_paths, outer.path),
            max_def_level=level.item_def_level,
        )
        if isinstance(arrow_type, pa.MapType):
            children = [arrow_type.key_field, arrow_type.item_field]
        else:
            children = [arrow_type.value_field]
        yield from _nestings_in_fields(children, inner)
    elif isinstance(arrow_type, pa.StructType):
        yield from _nestings_in_fields(list(arrow_type), outer)
    else:
        yield outer


def _nestings_in_fields(fields: list[pa.Field], outer: Nesting) -> Iterator[Nesting]:
    for index, field in enumerate(fields):
        max_def_level = outer.max_def_level + 1 if field.nullable else outer.max_def_level
        inner = outer._replace(path=(*outer.path, index), max_def_level=max_def_level)
        yield from _nestings_in_type(field.type, inner)


def levels_for(
    field: Field, nesting: Nesting, physical: PhysicalType, refuses_null_lists: bool
) -> list[ListLevel]:
    """Return the levels that give the field's lists, and then the axes of its shape.

    Raises `UnsupportedError` if the leaf is not stored in that form.
    """
    levels = list(nesting.levels)
    if len(levels) != physical.max_rep_level or nesting.max_def_level != physical.max_def_level:
        raise UnsupportedError("its nesting is of an unusual form")
    if nesting.is_permuted:
        raise UnsupportedError("it is a tensor whose axes are permuted")
    axis_levels = levels[field.depth :]
    shape = field.shape
    if len(axis_levels) == 1 and len(shape) > 1:  # a tensor is stored flat
        shape = (math.prod(shape),)
    if len(levels) < field.depth or len(axis_levels) != len(shape) or 0 in shape:
        raise UnsupportedError("its lists are not of the form that its schema gives")

    for depth, (level, size) in enumerate(zip(axis_levels, shape, strict=True), field.depth):
        # Null values stand for a null list of fixed size, if it is the innermost.
        is_innermost_fixed = level.list_size == size and depth == len(levels) - 1
        null_items = size if is_innermost_fixed and not refuses_null_lists else 0
        levels[depth] = ListLevel(
            level.item_def_level, list_size=size, may_be_empty=False, null_items=null_items
        )
    return levels


def conversion_for(field: Field, leaf: Leaf, physical: PhysicalType, is_coded: bool) -> Conversion:
    """Return how a leaf's stored values become the field's, or raise `UnsupportedError`.

    The integers of a coded column get 64 bits, but only the range of the field.
    """
    target_item = Item(field.dtype, field.kind, field.unit)
    return _conversion(target_item, leaf.type, physical.name, physical.length, is_coded)


@cache
def _conversion(
    target_item: Item, arrow_type: pa.DataType, physical_type: str, type_length: int, is_coded: bool
) -> Conversion:
    source_item = item_of(arrow_type)
    if source_item is None or pa.types.is_null(arrow_type) or pa.types.is_decimal(arrow_type):
        raise UnsupportedError(f"its type is {arrow_type}")
    source, target = source_item.dtype, target_item.dtype
    if source.hasobject:
        return _text_conversion(target, physical_type, type_length)
    if target.hasobject:
        raise UnsupportedError(f"some files have it as {arrow_type}")
    source_unit, target_unit = source_item.unit, target_item.unit
    if source_unit and target_unit not in (None, source_unit):
        raise UnsupportedError(f"its times are converted from {source_unit} to {target_unit}")
    if source != target and np.float16 in (source, target):
        raise UnsupportedError(f"it is cast from {source} to {target}")

    stored_type, stored_width = _stored_type_and_width(source, physical_type, type_length)
    target_type = _FLOAT_TYPES_BY_WIDTH[target.itemsize] if target.kind == "f" else INTEGER
    target_width = _ENTRY_WIDTH if is_coded else target.itemsize
    source_min, source_max = _integer_range(source)
    target_min, target_max = _integer_range(target)
    return Conversion(
        stored_type,
        stored_width,
        target_type,
        target_width,
        is_copied=source == target and stored_width == target_width,
        min_value=max(source_min, target_min),
        max_value=min(source_max, target_max),
    )


def _text_conversion(target: np.dtype[Any], physical_type: str, type_length: int) -> Conversion:
    if not target.hasobject:
        raise UnsupportedError(f"it is cast from text to {target}")
    if physical_type not in ("BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY"):
        raise UnsupportedError(f"it is text that is stored as {physical_type}")
    stored_width = 0 if physical_type == "BYTE_ARRAY" else type_length
    return Conversion(BYTE_ARRAY, stored_width, target_type=BYTE_ARRAY, target_width=0)


def _stored_type_and_width(
    dtype: np.dtype[Any], physical_type: str, type_length: int
) -> tuple[int, int]:
    is_integer = dtype.kind in "iu"
    if physical_type == "BOOLEAN" and dtype.kind == "b":
        return BOOLEAN, 1
    if physical_type == "INT32" and dtype == np.uint32:
        return UINT32, 4
    if physical_type == "INT32" and is_integer and dtype.itemsize <= 4:
        return INT32, 4
    if physical_type == "INT64" and is_integer:
        return INT64, 8
    if physical_type == "INT96" and is_integer:
        return INT96, 12
    if physical_type == "FLOAT" and dtype.name == "float32":
        return FLOAT, 4
    if physical_type == "DOUBLE" and dtype.name == "float64":
        return DOUBLE, 8
    if physical_type == "FIXED_LEN_BYTE_ARRAY" and dtype == np.float16 and type_length == 2:
        return FLOAT16, 2
    raise UnsupportedError(f"it is {dtype} that is stored as {physical_type}")


def _integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    """Return the least and the greatest integer that a dtype takes, as far as int64 goes.

    The kernels leave larger values to Arrow, unless they only copy them.
    """
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind == "f":
        return _MIN_INT64, _MAX_INT64
    limits = np.iinfo(dtype)
    return int(limits.min), min(int(limits.max), _MAX_INT64)
