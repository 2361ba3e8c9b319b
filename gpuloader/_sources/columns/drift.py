"""Schema drift: finding one type for a column whose files differ, where that loses nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import reduce
from itertools import combinations
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError, error_context
from gpuloader._sources.columns.names import path_prefixes
from gpuloader._table import Field, Item, Leaf, Path, leaves_of
from gpuloader._table.casting import NANOSECONDS

# The versions of one leaf that the schemas have, each with the first place that has it.
LeafVariants: TypeAlias = dict[Leaf, str]
# The lists around a leaf, outermost first: each one's fixed size, or None if that varies.
_Levels: TypeAlias = tuple[int | None, ...]


def find_leaves(
    schemas: Mapping[str, pa.Schema], is_wanted: Callable[[str], bool]
) -> dict[Path, LeafVariants]:
    """Return the variants of every leaf in the wanted columns. `schemas` are by place."""
    found: dict[Path, LeafVariants] = {}
    for place, schema in schemas.items():
        leaves: list[Leaf] = []
        for name, arrow_type in zip(schema.names, schema.types, strict=True):
            if is_wanted(name):
                leaves += leaves_of(name, arrow_type)
        for path, count in Counter(leaf.path for leaf in leaves).items():
            if count > 1:
                raise DataError(
                    f"{place}: {count} columns are called {'.'.join(path)!r}; rename one"
                )
        for leaf in leaves:
            found.setdefault(leaf.path, {}).setdefault(leaf, place)
    # Where a struct is always null, a writer cannot know that it is one, and stores a null leaf.
    for path in _structs_among(found).keys() & found.keys():
        if all(leaf.is_untyped for leaf in found[path]):
            del found[path]
    return found


def _structs_among(found: Mapping[Path, LeafVariants]) -> dict[Path, Path]:
    """Return the path of one leaf inside each struct, by the struct's path."""
    return {path[:length]: path for path in found for length in range(1, len(path))}


def require_one_structure(chosen: list[Path], found: Mapping[Path, LeafVariants]) -> None:
    """Raise if a chosen column is a struct in one file and something else in another."""
    leaf_in_struct = _structs_among(found)
    conflicts = leaf_in_struct.keys() & found.keys()
    if not conflicts:
        return
    for path in chosen:
        for prefix in path_prefixes(path):
            if prefix not in conflicts:
                continue
            leaf = next(variant for variant in found[prefix] if not variant.is_untyped)
            leaf_place = found[prefix][leaf]
            struct_place = next(iter(found[leaf_in_struct[prefix]].values()))
            raise DataError(
                f"column {leaf.name!r} is {leaf.field().type} in {leaf_place} but a struct or map "
                f"in {struct_place}; leave it out with columns="
            )


def common_field(variants: LeafVariants, cast: Item | None) -> Field:
    """Return the field that can hold every variant of a leaf, or raise if there is none.

    With a `cast`, the values may have any types, and only the lists around them need agree.
    """
    if len(variants) == 1 and not cast:  # most columns, so worth a short cut
        (leaf,) = variants
        with suppress(DataError):  # it is raised again below, with its place
            return leaf.field()
    items = _item_by_variant(variants)
    typed = [leaf for leaf in variants if not leaf.is_untyped]
    if not typed:  # all are null, and the deepest shows the most lists
        typed = [max(variants, key=lambda leaf: len(leaf.levels))]
    common_leaf = _leaf_with_common_levels(typed, variants)

    leaf_by_item: dict[Item, Leaf] = {}
    for leaf in typed:
        leaf_by_item.setdefault(items[leaf], leaf)
    if not cast:
        _require_compatible(leaf_by_item, variants)
    item = reduce(_merge_items, leaf_by_item)
    if not cast:
        return common_leaf.field(item)

    if not common_leaf.is_untyped:
        _require_castable(list(leaf_by_item), cast, common_leaf.name)
    if item.unit and cast.kind == "number":  # a time that is cast to a number keeps its unit
        cast = item._replace(dtype=cast.dtype)
    return common_leaf.field(cast)


def _item_by_variant(variants: LeafVariants) -> dict[Leaf, Item]:
    """Return the type of each variant's values. An error names the place of one that has none."""
    items = {}
    for leaf, place in variants.items():
        try:
            items[leaf] = leaf.item()
        except DataError:
            with error_context(place):
                raise
    return items


def _leaf_with_common_levels(typed: list[Leaf], variants: LeafVariants) -> Leaf:
    """Return the first of the `typed` variants, with lists around it that suit all variants."""
    common = typed[0]
    for leaf in variants:
        levels = _common_levels(common, leaf)
        if levels is None:
            conflicting = (other for other in typed if _common_levels(other, leaf) is None)
            other = next(conflicting, typed[0])
            raise _conflict_error(other, leaf, variants, "leave it out with columns=")
        common = common._replace(levels=levels)
    return common


def _common_levels(first: Leaf, second: Leaf) -> _Levels | None:
    """Return the levels that suit both leaves, or None if they conflict.

    A list of fixed size is also a list. If `second` is null it may have fewer levels, since a null
    says nothing of what lies inside it.
    """
    missing_levels = len(first.levels) - len(second.levels)
    if missing_levels < 0 or (missing_levels > 0 and not second.is_untyped):
        return None
    levels = list(first.levels)
    for depth, size in enumerate(second.levels):
        if size is None or levels[depth] is None:
            levels[depth] = None
        elif size != levels[depth]:
            return None
    return tuple(levels)


def _require_compatible(leaf_by_item: Mapping[Item, Leaf], variants: LeafVariants) -> None:
    """Raise unless every two of the items have a common type."""
    for first, second in combinations(leaf_by_item, 2):
        if _common_item(first, second) is None:
            remedy = "cast it with dtypes= or leave it out with columns="
            raise _conflict_error(leaf_by_item[first], leaf_by_item[second], variants, remedy)


def _require_castable(items: list[Item], cast: Item, name: str) -> None:
    """Raise unless all can be cast. Text must come from text, and times from integers or times."""
    for item in items:
        if cast.dtype.hasobject and not item.dtype.hasobject:
            raise ValueError(f"dtypes: column {name!r} is not text, so it cannot be {cast.kind}")
        if cast.unit:
            is_other_kind_of_time = item.unit and not _common_item(item, cast)
            if item.dtype.kind not in "iu" or is_other_kind_of_time:
                raise ValueError(f"dtypes: column {name!r} cannot be cast to a {cast.kind}")


def _merge_items(first: Item, second: Item) -> Item:
    """Return the common type. If there is none, as a cast allows, prefer one with a time unit."""
    if common := _common_item(first, second):
        return common
    return first if first.unit else second


def _common_item(first: Item, second: Item) -> Item | None:
    """Return the type that holds the values of both without loss, or None if there is none."""
    if first == second:
        return first
    kinds = {first.kind, second.kind}
    if kinds == {"string", "binary"}:
        return first._replace(kind="binary")
    if first.unit and second.unit and (len(kinds) == 1 or kinds == {"date", "timestamp"}):
        kind = first.kind if len(kinds) == 1 else "timestamp"
        finer_unit = min(first.unit, second.unit, key=NANOSECONDS.__getitem__)
        return Item(np.promote_types(first.dtype, second.dtype), kind, finer_unit)
    if kinds != {"number"}:
        return None
    dtype = np.promote_types(first.dtype, second.dtype)
    has_64_bit_integers = any(
        item.dtype.kind in "iu" and item.dtype.itemsize == 8 for item in (first, second)
    )
    if dtype.kind == "f" and has_64_bit_integers:  # which a float would round
        return None
    return Item(dtype)


def _conflict_error(first: Leaf, second: Leaf, variants: LeafVariants, remedy: str) -> DataError:
    return DataError(
        f"column {first.name!r} is {first.field().type} in {variants[first]} but "
        f"{second.field().type} in {variants[second]}; {remedy}"
    )
