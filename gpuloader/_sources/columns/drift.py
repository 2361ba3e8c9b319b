"""One type for a column whose files differ, where that loses nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import reduce
from itertools import combinations

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError, error_context
from gpuloader._table import Field, Item, Leaf, Path, leaves_of
from gpuloader._table.casting import NANOSECONDS

# Each form that a leaf has, and the first place where it has it.
Forms = dict[Leaf, str]


def find_leaves(
    schemas: Mapping[str, pa.Schema], is_wanted: Callable[[str], bool]
) -> dict[Path, Forms]:
    found: dict[Path, Forms] = {}
    for place, schema in schemas.items():
        columns = [
            pair for pair in zip(schema.names, schema.types, strict=True) if is_wanted(pair[0])
        ]
        leaves = [leaf for column in columns for leaf in leaves_of(*column)]
        for path, count in Counter(leaf.path for leaf in leaves).items():
            if count > 1:
                raise DataError(
                    f"{place}: {count} columns are called {'.'.join(path)!r}; rename one"
                )
        for leaf in leaves:
            found.setdefault(leaf.path, {}).setdefault(leaf, place)
    # Where a struct is always null, a writer cannot know that it is one.
    structs = {path[:length] for path in found for length in range(1, len(path))}
    for path in structs & found.keys():
        if all(leaf.is_untyped for leaf in found[path]):
            del found[path]
    return found


def require_one_structure(chosen: list[Path], found: Mapping[Path, Forms]) -> None:
    """Refuse a column that is a struct in one file and something else in another."""
    structs = {path[:length]: path for path in found for length in range(1, len(path))}
    for path in chosen:
        plain = next(
            (
                path[:n]
                for n in range(1, len(path) + 1)
                if path[:n] in structs and path[:n] in found
            ),
            None,
        )
        if plain:
            leaf, place = next(each for each in found[plain].items() if not each[0].is_untyped)
            raise DataError(
                f"column {leaf.name!r} is {leaf.field().type} in {place} but a struct or map in "
                f"{next(iter(found[structs[plain]].values()))}; leave it out with columns="
            )


def common_field(forms: Forms, cast: Item | None) -> Field:
    """The leaf's field in a batch. With a `cast`, only the lists around it need agree."""
    if len(forms) == 1 and not cast:  # most columns, so worth a short cut
        ((leaf, place),) = forms.items()
        with suppress(DataError):
            return leaf.field()
    items = {}
    for leaf, place in forms.items():
        try:
            items[leaf] = leaf.item()
        except DataError:
            with error_context(place):
                raise
    typed = [leaf for leaf in forms if not leaf.is_untyped] or [
        max(forms, key=lambda each: len(each.levels))
    ]
    common = typed[0]
    for leaf in forms:
        if (levels := _common_levels(common, leaf)) is None:
            other = next((each for each in typed if _common_levels(each, leaf) is None), typed[0])
            raise _conflict(other, leaf, forms, "leave it out with columns=")
        common = common._replace(levels=levels)

    distinct: dict[Item, Leaf] = {}
    for leaf in typed:
        distinct.setdefault(items[leaf], leaf)
    for first, second in combinations(() if cast else distinct, 2):
        if _common_item(first, second) is None:
            remedy = "cast it with dtypes= or leave it out with columns="
            raise _conflict(distinct[first], distinct[second], forms, remedy)
    item = reduce(lambda a, b: _common_item(a, b) or (a if a.unit else b), distinct)
    if cast and not common.is_untyped:
        _require_castable(list(distinct), cast, common.name)
    if cast and item.unit and cast.kind == "number":
        cast = item._replace(dtype=cast.dtype)
    return common.field(cast or item)


def _require_castable(items: list[Item], cast: Item, name: str) -> None:
    for item in items:
        if cast.dtype.hasobject and not item.dtype.hasobject:
            raise ValueError(f"dtypes: column {name!r} is not text, so it cannot be {cast.kind}")
        if cast.unit and (
            item.dtype.kind not in "iu" or (item.unit and not _common_item(item, cast))
        ):
            raise ValueError(f"dtypes: column {name!r} cannot be cast to a {cast.kind}")


def _common_levels(first: Leaf, second: Leaf) -> tuple[int | None, ...] | None:
    """A list of fixed size is also a list. A null says nothing of what lies inside it."""
    missing = len(first.levels) - len(second.levels)
    if missing < 0 or (missing and not second.is_untyped):
        return None
    pairs = list(zip(first.levels, second.levels, strict=False))
    if any(a != b and None not in (a, b) for a, b in pairs):
        return None
    return (*(a if a == b else None for a, b in pairs), *first.levels[len(pairs) :])


def _common_item(first: Item, second: Item) -> Item | None:
    kinds = {first.kind, second.kind}
    if first == second:
        return first
    if kinds == {"string", "binary"}:
        return first._replace(kind="binary")
    if first.unit and second.unit and (len(kinds) == 1 or kinds == {"date", "timestamp"}):
        unit = min(first.unit, second.unit, key=NANOSECONDS.__getitem__)
        return Item(np.promote_types(first.dtype, second.dtype), max(kinds), unit)
    if kinds != {"number"}:
        return None
    dtype = np.promote_types(first.dtype, second.dtype)
    has_long_integers = any(
        each.dtype.kind in "iu" and each.dtype.itemsize == 8 for each in (first, second)
    )
    return None if dtype.kind == "f" and has_long_integers else Item(dtype)


def _conflict(first: Leaf, second: Leaf, forms: Forms, remedy: str) -> DataError:
    return DataError(
        f"column {first.name!r} is {first.field().type} in {forms[first]} but "
        f"{second.field().type} in {forms[second]}; {remedy}"
    )
