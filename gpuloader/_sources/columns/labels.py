"""The names of a label column's classes, on their way from a source to the schema."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpuloader._sources import BaseSource
from gpuloader._sources.columns.hugging_face import class_names_of
from gpuloader._sources.columns.selection import SelectedColumn


def with_class_names(
    selected: list[SelectedColumn], source: BaseSource, data: Any
) -> list[SelectedColumn]:
    """`data` is what the user passed, from which `source` was made."""
    by_place = {source.describe(): own} if (own := class_names_of(data)) else source.class_names()
    labelled = {path for class_names in by_place.values() for path in class_names}
    if not labelled:
        return selected

    def named(column: SelectedColumn) -> SelectedColumn:
        found = {place: each.get(column.path) for place, each in by_place.items()}
        if (names := agreed_class_names(column.field.name, found)) is None:
            return column
        return replace(
            column, field=replace(column.field, class_names=names, cardinality=len(names))
        )

    return [
        named(column) if column.path in labelled and column.field.kind == "number" else column
        for column in selected
    ]


def agreed_class_names(
    column: str, by_place: Mapping[str, tuple[str, ...] | None]
) -> tuple[str, ...] | None:
    """The names that all places give, if they give any. Where two differ, there is a warning."""
    places: dict[tuple[str, ...], str] = {}
    for place, names in by_place.items():
        if names:
            places.setdefault(names, place)
    if len(places) > 1:
        first, second, *_ = places.values()
        warnings.warn(
            f"column {column!r} has other class names in {second} than in {first}, so one number "
            "may stand for different classes; load them separately, and map them to one numbering",
            stacklevel=2,
        )
        return None
    return next(iter(places), None)
