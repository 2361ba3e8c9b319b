"""Copying the class names of label columns from a source to a dataset's schema."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpuloader._sources import BaseSource
from gpuloader._sources.columns.hugging_face import ClassNames, class_names_of
from gpuloader._sources.columns.selection import SelectedColumn


def with_class_names(
    selected: list[SelectedColumn], source: BaseSource, data: Any
) -> list[SelectedColumn]:
    """Return the columns, with class names and a cardinality on those that are labels.

    `data` is what the user passed, from which `source` was made. Any names that it has win.
    """
    if names_in_data := class_names_of(data):
        by_place: Mapping[str, ClassNames] = {source.describe(): names_in_data}
    else:
        by_place = source.class_names()
    label_paths = {path for class_names in by_place.values() for path in class_names}
    if not label_paths:
        return selected

    def add_class_names(column: SelectedColumn) -> SelectedColumn:
        if column.path not in label_paths or column.field.kind != "number":
            return column
        found = {place: class_names.get(column.path) for place, class_names in by_place.items()}
        names = agreed_class_names(column.field.name, found)
        if names is None:
            return column
        field = replace(column.field, class_names=names, cardinality=len(names))
        return replace(column, field=field)

    return list(map(add_class_names, selected))


def agreed_class_names(
    column: str, by_place: Mapping[str, tuple[str, ...] | None]
) -> tuple[str, ...] | None:
    """Return the class names that the places give, if any. If two differ, warn and return None."""
    first_place_with: dict[tuple[str, ...], str] = {}
    for place, names in by_place.items():
        if names:
            first_place_with.setdefault(names, place)
    if len(first_place_with) > 1:
        first, second, *_ = first_place_with.values()
        warnings.warn(
            f"column {column!r} has other class names in {second} than in {first}, so one number "
            "may stand for different classes; load them separately, and map them to one numbering",
            stacklevel=2,
        )
        return None
    return next(iter(first_place_with), None)
