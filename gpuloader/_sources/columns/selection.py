"""Resolving a dataset's column arguments to the leaves that are read, and their types."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from gpuloader._base.arguments import dict_by_column, name_list
from gpuloader._base.errors import DataError
from gpuloader._base.limits import MAX_COLUMNS
from gpuloader._sources import BaseSource
from gpuloader._sources.columns.drift import (
    LeafVariants,
    common_field,
    find_leaves,
    require_one_structure,
)
from gpuloader._sources.columns.fills import NullFills
from gpuloader._sources.columns.names import NameResolver, dotted_prefixes
from gpuloader._sources.columns.spark import find_vectors, warn_of_vectors, with_vectors_as_leaves
from gpuloader._table import Field, Item, Path
from gpuloader._table.arrow import ColumnWithMasks, column_from_arrow
from gpuloader._table.casting import as_item
from gpuloader._table.dataframes import is_pandas_index
from gpuloader._table.leaves import find_map_steps
from gpuloader._table.schema import level_name


@dataclass(frozen=True)
class SelectedColumn:
    """A leaf of the source that is loaded, and how it becomes a column of a batch.

    Attributes:
        path: Where the leaf is in the source.
        field: The type that it is read as, under its name in the source.
        batch_name: Its name after `rename=`.
        fill: The value that replaces its nulls, or None.
        is_masked: Whether batches have null masks for it.
        stored: For a column that `dense=` names, what `field` would be without that; else None.
        is_vector: Whether it is a Spark vector that `dense=` names. `path` then leads to a struct,
            whose fields are the real leaves.
        is_cast: Whether `dtypes=` names it.
        map_steps: The positions in `path` that lead into a map, and not into a struct.
    """

    path: Path
    field: Field
    batch_name: str
    fill: Any
    is_masked: bool
    stored: Field | None = None
    is_vector: bool = False
    is_cast: bool = False
    map_steps: tuple[int, ...] = ()

    @property
    def refuses_null_lists(self) -> bool:
        """Whether a null list is an error, as it is in a dense column that has no fill."""
        return self.stored is not None and self.fill is None

    def to_column(self, table: Any) -> ColumnWithMasks:
        """Extract this column from a table that the source gave, with its cast and fill done."""
        data = table[self.path[0]]
        is_dense = self.stored is not None
        return column_from_arrow(data, self.path, self.field, self.fill, self.is_masked, is_dense)

    def batch_fields(self) -> list[Field]:
        """Return the column's field in a batch, then those of its null masks, outermost first."""
        field = self.field
        is_renamed = self.batch_name != field.name
        fields = [replace(field, name=self.batch_name) if is_renamed else field]
        if self.is_masked:
            for level in range(field.depth + 1):
                name = level_name(f"{self.batch_name}__is_null", level)
                shape = field.shape if level == field.depth else ()
                fields.append(Field(name, np.dtype(bool), shape, level))
        return fields


class Selection:
    """A dataset's arguments that choose its columns.

    Each may call a renamed column by its old name or its new one. The name of a struct or map
    stands for all its fields.
    """

    def __init__(
        self,
        columns: str | Iterable[str] | None,
        targets: str | Iterable[str] | None,
        rename: Mapping[str, str] | None,
        row_index: str | None,
        dense: str | Iterable[str] | None = None,
    ) -> None:
        self.dense = [] if dense is None else name_list("dense", dense)
        self._columns = None if columns is None else name_list("columns", columns)
        self._targets = None if targets is None else name_list("targets", targets)
        self._rename = dict(dict_by_column("rename", rename))
        new_names = name_list("rename", self._rename.values())
        self._old_name_of = dict(zip(new_names, self._rename, strict=True))
        self._row_index = name_list("row_index", () if row_index is None else [row_index])
        self._candidate_columns = self._find_candidate_columns()

    def _find_candidate_columns(self) -> set[str]:
        """Return every name of a source's column that `columns` or `targets` could refer to."""
        names = [*(self._columns or ()), *(self._targets or ())]
        prefixes = {prefix for name in names for prefix in dotted_prefixes(name)}
        old_names = {self._old_name_of.get(prefix, "") for prefix in prefixes}
        return prefixes | {prefix for name in old_names for prefix in dotted_prefixes(name)}

    def may_need(self, name: str) -> bool:
        """Tell whether a source's column may be loaded. It can be asked before any file is read."""
        return self._columns is None or name in self._candidate_columns

    def casts(self, dtypes: Any) -> dict[str, Item]:
        """Return `dtypes` by the source's names, for formats that must know them to parse."""
        casts = {}
        for name, item in _parse_dtypes(dtypes).items():
            is_old_name = name in self._rename
            source_name = name if is_old_name else self._old_name_of.get(name, name)
            casts[source_name] = item
        return casts

    def resolve(
        self, source: BaseSource, names: list[str], dtypes: Any, fill_null: Any, null_masks: Any
    ) -> tuple[list[SelectedColumn], tuple[str, ...]]:
        """Return the columns to load, and the targets as batches call them.

        Every argument is checked against `source`, the names of whose columns are `names`.
        """
        targets = _tagged_targets(source, names) if self._targets is None else self._targets
        found = find_leaves(source.schemas(), lambda name: self.may_need(name) or name in targets)
        resolver = NameResolver(names, found, self._rename, source.describe())
        vectors = find_vectors(found)
        dense_vectors = self._dense_vectors(vectors, resolver)
        if dense_vectors:
            found = with_vectors_as_leaves(found, dense_vectors)
            resolver = NameResolver(names, found, self._rename, source.describe())

        leaves_by_target = self._leaves_by_target(targets, resolver)
        column_leaves = self._leaves_of_columns(source, names, found, resolver)
        chosen = list(dict.fromkeys(chain(column_leaves, *leaves_by_target.values())))
        _require_column_count(len(chosen), source)
        require_one_structure(chosen, found)
        warn_of_vectors(self._misleading_vectors(vectors, chosen, resolver), source.describe())

        variants_by_leaf = {path: found[path] for path in chosen}
        selected = _select(variants_by_leaf, source, resolver, dtypes, fill_null, null_masks)
        if self.dense:
            selected = self._mark_dense(selected, dense_vectors, resolver)

        batch_targets: list[str] = []
        for name in targets:
            if name in leaves_by_target:
                batch_targets += map(resolver.batch_name, leaves_by_target[name])
            else:
                batch_targets.append(name)
        return selected, tuple(dict.fromkeys(batch_targets))

    def _leaves_by_target(
        self, targets: list[str], resolver: NameResolver
    ) -> dict[str, list[Path]]:
        """Return the leaves of those targets that the source has."""
        are_from_user = self._targets is not None
        leaves = {}
        for name in targets:
            if name not in self._row_index:
                with suppress(ValueError):  # a transform may make it
                    leaves[name] = resolver.leaves(name, "targets", prefers_new_name=are_from_user)
        return leaves

    def _leaves_of_columns(
        self, source: BaseSource, names: list[str], found: Iterable[Path], resolver: NameResolver
    ) -> list[Path]:
        """Return the leaves that `columns` stands for, in order."""
        if self._columns is not None:
            paths = []
            for name in self._columns:
                is_row_index = name in self._row_index and name not in resolver
                if not is_row_index:
                    paths += resolver.leaves(name, "columns")
            return paths
        default_columns = (
            name
            for name in names
            if name not in source.optional_columns and not is_pandas_index(name)
        )
        position = {name: index for index, name in enumerate(default_columns)}
        paths = [path for path in found if path[0] in position]
        return sorted(paths, key=lambda path: position[path[0]])

    def _dense_vectors(self, vectors: list[Path], resolver: NameResolver) -> list[Path]:
        """Return the vectors that `dense` names, by their own name or by that of their struct."""
        leaves_by_name = [set(resolver.leaves(name, "dense")) for name in self.dense]

        def is_named(vector: Path) -> bool:
            fields = {(*vector, "indices"), (*vector, "values")}
            return any(fields <= leaves for leaves in leaves_by_name)

        return list(filter(is_named, vectors))

    def _misleading_vectors(
        self, vectors: list[Path], chosen: list[Path], resolver: NameResolver
    ) -> list[Path]:
        """Return the vectors whose `values` are loaded, and might be taken for the whole vector.

        A user who names a vector's `indices` in `columns` knows better.
        """
        if not vectors:
            return []
        leaves_by_name = [
            resolver.leaves(name, "columns") for name in self._columns or () if name in resolver
        ]
        misleading = []
        for vector in vectors:
            names_indices = [(*vector, "indices")] in leaves_by_name
            if (*vector, "values") in chosen and not names_indices:
                misleading.append(vector)
        return misleading

    def _mark_dense(
        self, selected: list[SelectedColumn], vectors: list[Path], resolver: NameResolver
    ) -> list[SelectedColumn]:
        """Return the columns, with those that `dense` names marked. Shapes are found later.

        The name of a struct means those of its fields that can be arrays.
        """

        def can_be_dense(column: SelectedColumn) -> bool:
            has_axes = column.field.is_list or bool(column.field.shape)
            return column.path in vectors or (has_axes and not column.field.is_text)

        by_path = {column.path: column for column in selected}
        for name in self.dense:
            leaves = resolver.leaves(name, "dense")
            loaded = [by_path[path] for path in leaves if path in by_path]
            suitable = list(filter(can_be_dense, loaded))
            if loaded and len(loaded) == len(leaves) and not suitable:
                raise ValueError(
                    f"dense: column {loaded[0].field.name!r} is {loaded[0].field.type}, not a list "
                    "of numbers or a vector; leave it out of dense="
                )
            for column in suitable:
                is_vector = column.path in vectors
                by_path[column.path] = replace(column, stored=column.field, is_vector=is_vector)
        return list(by_path.values())


def _parse_dtypes(dtypes: Any) -> dict[str, Item]:
    return {name: as_item(dtype, name) for name, dtype in dict_by_column("dtypes", dtypes).items()}


def _tagged_targets(source: BaseSource, names: list[str]) -> list[str]:
    """Return the columns that the source's metadata tags as targets."""
    metadata = source.column_metadata
    return [name for name in names if name in metadata and "target" in metadata[name].tags]


def _require_column_count(columns: int, source: BaseSource) -> None:
    if not columns:
        raise ValueError(f"no columns to load from {source.describe()}; name at least one")
    if columns > MAX_COLUMNS:
        raise DataError(
            f"{source.describe()} has {columns:,} columns to load, over the limit of "
            f"{MAX_COLUMNS:,}; choose fewer with columns="
        )


def _select(
    variants_by_leaf: Mapping[Path, LeafVariants],
    source: BaseSource,
    resolver: NameResolver,
    dtypes: Any,
    fill_null: Any,
    null_masks: Any,
) -> list[SelectedColumn]:
    """Return a column for each leaf, with its type, fill and masks decided."""
    casts = resolver.by_leaf("dtypes", _parse_dtypes(dtypes))
    fills = NullFills(fill_null, resolver)
    masked_names = [] if isinstance(null_masks, bool) else name_list("null_masks", null_masks)
    masked_leaves = resolver.by_leaf("null_masks", dict.fromkeys(masked_names))
    selected = []
    for path, variants in variants_by_leaf.items():
        cast = casts.get(path)
        if not cast and all(leaf.is_untyped for leaf in variants):
            cast = fills.text_type(path)  # a leaf that is always null takes its fill's type
        field = _with_metadata(common_field(variants, cast), path, source)
        column = SelectedColumn(
            path,
            field,
            batch_name=resolver.batch_name(path),
            fill=fills.value_for(path, field),
            is_masked=null_masks is True or path in masked_leaves,
            is_cast=path in casts,
            map_steps=_map_steps_in(source, path),
        )
        selected.append(column)
    return selected


def _map_steps_in(source: BaseSource, path: Path) -> tuple[int, ...]:
    if {"key", "value"}.isdisjoint(path[1:]):
        return ()
    steps = set()
    for schema in source.schemas().values():
        for index in schema.get_all_field_indices(path[0]):
            steps.update(find_map_steps(schema.field(index).type, path))
    return tuple(sorted(steps))


def _with_metadata(field: Field, path: Path, source: BaseSource) -> Field:
    """Return the field with the tags and cardinality that the source knows for it.

    Lists that the metadata gives one length become an axis, as in Merlin, if the counts agree.
    """
    metadata = source.column_metadata.get(field.name)
    if metadata is None:
        return field
    field = replace(field, tags=metadata.tags, cardinality=metadata.cardinality)
    if metadata.length is None or field.depth != 1 or field.shape or field.is_text:
        return field
    expected_counts = np.multiply(source.partition_rows, metadata.length)
    if np.array_equal(source.sizes(path, field).values, expected_counts):
        return replace(field, depth=0, shape=(metadata.length,))
    warnings.warn(
        f"column {field.name!r} stays a list: the NVTabular schema gives it a length of "
        f"{metadata.length}, which not all its rows have",
        stacklevel=5,
    )
    return field
