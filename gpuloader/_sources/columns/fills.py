"""Deciding which value of `fill_null`, if any, replaces each leaf's nulls."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuloader._sources.columns.names import NameResolver
from gpuloader._table import Field, Item, Path
from gpuloader._table.casting import as_item, can_hold, is_valid_fill


class NullFills:
    """The `fill_null` argument, by leaf.

    A fill that is given for a single leaf must suit its type. One that is given for a struct or
    for the whole dataset applies to the leaves that it suits, and the others get none.
    """

    def __init__(self, fill_null: Any, resolver: NameResolver) -> None:
        by_name: Mapping[str, Any] = {}
        self._default = None
        if isinstance(fill_null, Mapping):
            by_name = fill_null
        elif isinstance(fill_null, str | bytes | None) or can_hold(np.dtype(float), fill_null):
            self._default = fill_null
        else:
            raise TypeError(
                f"fill_null must be a number, a bool, text or a dict, not {fill_null!r}"
            )
        self._by_leaf = resolver.by_leaf("fill_null", by_name)
        named_leaves = (resolver.leaves(name, "fill_null") for name in by_name)
        self._named_alone = {leaves[0] for leaves in named_leaves if len(leaves) == 1}

    def text_type(self, path: Path) -> Item | None:
        """Return the type of the fill that is named for a leaf, if that fill is text."""
        fill = self._by_leaf.get(path)
        return as_item(type(fill), path[0]) if isinstance(fill, str | bytes) else None

    def value_for(self, path: Path, field: Field) -> Any:
        """Return the fill for a leaf that is read as `field`, or None if it has none."""
        fill = self._by_leaf.get(path, self._default)
        if fill is None or is_valid_fill(field, fill):
            return fill
        if path in self._named_alone:
            raise ValueError(
                f"fill_null: column {field.name!r} is {field.type}, which cannot hold "
                f"{fill!r}; choose another value, or cast the column with dtypes="
            )
        return None
