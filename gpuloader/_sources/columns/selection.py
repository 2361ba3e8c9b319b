"""From a dataset's column arguments to what is read, and what each column becomes."""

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
from gpuloader._sources import BaseSource, ColumnMetadata
from gpuloader._sources.columns.drift import common_field, find_leaves, require_one_structure
from gpuloader._sources.columns.names import Names, starts_of
from gpuloader._sources.columns.spark import find_vectors, warn_of_vectors, with_vectors_as_leaves
from gpuloader._table import Field, Item, Path
from gpuloader._table.arrow import ColumnWithMasks, column_from_arrow
from gpuloader._table.casting import as_item, can_hold, is_valid_fill
from gpuloader._table.dataframes import is_pandas_index
from gpuloader._table.schema import level_name


@dataclass(frozen=True)
class SelectedColumn:
    """A leaf to load: `field` has its name in the source and the type it is read as.

    Attributes:
        stored: Given for a column that `dense=` names: what `field` would be without that.
        is_vector: Whether `path` leads to a dense Spark vector, whose fields are the real leaves.
        is_cast: Whether `dtypes=` names it.
    """

    path: Path
    field: Field
    batch_name: str
    fill: Any
    is_masked: bool
    stored: Field | None = None
    is_vector: bool = False
    is_cast: bool = False

    @property
    def refuses_null_lists(self) -> bool:
        return self.stored is not None and self.fill is None

    def to_column(self, table: Any) -> ColumnWithMasks:
        """This column of a table that the source gave."""
        data, is_dense = table[self.path[0]], self.stored is not None
        return column_from_arrow(data, self.path, self.field, self.fill, self.is_masked, is_dense)

    def batch_fields(self) -> list[Field]:
        """The column, then its null masks from the outermost level in."""
        field, is_renamed = self.field, self.batch_name != self.field.name
        return [
            replace(field, name=self.batch_name) if is_renamed else field,
            *(
                Field(
                    level_name(f"{self.batch_name}__is_null", level),
                    np.dtype(bool),
                    field.shape if level == field.depth else (),
                    level,
                )
                for level in range((field.depth + 1) * self.is_masked)
            ),
        ]


class Selection:
    """The column arguments. Each may call a renamed column by its old name or its new one.

    The name of a struct or map stands for all its fields.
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
        self._old_names = dict(
            zip(name_list("rename", self._rename.values()), self._rename, strict=True)
        )
        self._row_index = name_list("row_index", () if row_index is None else [row_index])
        asked = [*(self._columns or ()), *(self._targets or ())]
        asked += [self._old_names.get(start, "") for name in asked for start in starts_of(name)]
        self._asked = {start for name in asked for start in starts_of(name)}

    def may_need(self, name: str) -> bool:
        return self._columns is None or name in self._asked

    def casts(self, dtypes: Any) -> dict[str, Item]:
        """By the source's names, for formats that must know them before they parse."""
        return {
            name if name in self._rename else self._old_names.get(name, name): as_item(dtype, name)
            for name, dtype in dict_by_column("dtypes", dtypes).items()
        }

    def resolve(
        self, source: BaseSource, names: list[str], dtypes: Any, fill_null: Any, null_masks: Any
    ) -> tuple[list[SelectedColumn], tuple[str, ...]]:
        """Check every argument against `source`, whose columns are `names`.

        Returns what to load, and the targets as batches call them.
        """
        targets = self._targets
        if targets is None:
            targets = [
                name for name in names if "target" in source.notes.get(name, ColumnMetadata()).tags
            ]
        found = find_leaves(source.schemas(), lambda name: self.may_need(name) or name in targets)
        known = Names(names, found, self._rename, source.describe())
        vectors = find_vectors(found)
        if dense_vectors := self._dense_among(vectors, known):
            found = with_vectors_as_leaves(found, dense_vectors)
            known = Names(names, found, self._rename, source.describe())

        by_target = {}
        for name in targets:
            with suppress(ValueError):  # a transform may make it
                if name not in self._row_index:
                    by_target[name] = known.leaves(name, "targets", self._targets is not None)
        listed = self._listed(source, names, found, known)
        chosen = list(dict.fromkeys(chain(listed, *by_target.values())))
        _require_some(len(chosen), source)
        require_one_structure(chosen, found)
        warn_of_vectors(self._misleading(vectors, chosen, known), source.describe())

        casts = {
            name: as_item(dtype, name) for name, dtype in dict_by_column("dtypes", dtypes).items()
        }
        cast_of, fills = known.by_leaf("dtypes", casts), _Fills(fill_null, known)
        masks = [] if isinstance(null_masks, bool) else name_list("null_masks", null_masks)
        masked = known.by_leaf("null_masks", dict.fromkeys(masks))
        selected = []
        for path in chosen:
            cast = cast_of.get(path)
            if not cast and all(leaf.is_untyped for leaf in found[path]):
                cast = fills.text_type(path)
            field = _annotated(common_field(found[path], cast), path, source)
            fill, is_masked = fills.of(path, field), null_masks is True or path in masked
            name = known.batch_name(path)
            selected.append(
                SelectedColumn(path, field, name, fill, is_masked, is_cast=path in cast_of)
            )
        if self.dense:
            selected = self._with_dense_marked(selected, dense_vectors, known)

        in_batch = (
            map(known.batch_name, by_target[name]) if name in by_target else [name]
            for name in targets
        )
        return selected, tuple(dict.fromkeys(chain(*in_batch)))

    def _dense_among(self, vectors: list[Path], known: Names) -> list[Path]:
        """The vectors that `dense` names, by their own name or by that of a struct around them."""
        named = [set(known.leaves(name, "dense")) for name in self.dense]
        return [
            path
            for path in vectors
            if any({(*path, "indices"), (*path, "values")} <= leaves for leaves in named)
        ]

    def _misleading(self, vectors: list[Path], chosen: list[Path], known: Names) -> list[Path]:
        """The vectors whose `values` are loaded. Whoever names their `indices` knows the form."""
        if not vectors:
            return []
        named = [known.leaves(name, "columns") for name in self._columns or () if name in known]
        return [
            path
            for path in vectors
            if (*path, "values") in chosen and [(*path, "indices")] not in named
        ]

    def _with_dense_marked(
        self, selected: list[SelectedColumn], vectors: list[Path], known: Names
    ) -> list[SelectedColumn]:
        """Of a struct, `dense` means the fields that can be arrays. Shapes are found later."""
        by_path = {column.path: column for column in selected}
        for name in self.dense:
            named = [by_path[path] for path in known.leaves(name, "dense") if path in by_path]
            suited = [
                column
                for column in named
                if column.path in vectors
                or ((column.field.is_list or column.field.shape) and not column.field.is_text)
            ]
            if named and not suited and len(known.leaves(name, "dense")) == len(named):
                raise ValueError(
                    f"dense: column {named[0].field.name!r} is {named[0].field.type}, not a list "
                    "of numbers or a vector; leave it out of dense="
                )
            for column in suited:
                is_vector = column.path in vectors
                by_path[column.path] = replace(column, stored=column.field, is_vector=is_vector)
        return list(by_path.values())

    def _listed(
        self, source: BaseSource, names: list[str], found: Iterable[Path], known: Names
    ) -> list[Path]:
        """The leaves that `columns` stands for."""
        if self._columns is not None:
            listed = (
                name for name in self._columns if name in known or name not in self._row_index
            )
            return [path for name in listed for path in known.leaves(name, "columns")]
        usual = (
            name for name in names if name not in source.optional and not is_pandas_index(name)
        )
        place = {name: index for index, name in enumerate(usual)}
        return sorted((path for path in found if path[0] in place), key=lambda path: place[path[0]])


class _Fills:
    """A fill for one column must suit it. One for several serves those that it suits."""

    def __init__(self, fill_null: Any, known: Names) -> None:
        given = fill_null if isinstance(fill_null, Mapping) else {}
        self._general = None if given is fill_null else fill_null
        if not (
            isinstance(self._general, str | bytes | None) or can_hold(np.dtype(float), fill_null)
        ):
            raise TypeError(
                f"fill_null must be a number, a bool, text or a dict, not {fill_null!r}"
            )
        self._by_leaf = known.by_leaf("fill_null", given)
        named = (known.leaves(name, "fill_null") for name in given)
        self._exact = {paths[0] for paths in named if len(paths) == 1}

    def text_type(self, path: Path) -> Item | None:
        fill = self._by_leaf.get(path)
        return as_item(type(fill), path[0]) if isinstance(fill, str | bytes) else None

    def of(self, path: Path, field: Field) -> Any:
        fill = self._by_leaf.get(path, self._general)
        if fill is None or is_valid_fill(field, fill):
            return fill
        if path in self._exact:
            raise ValueError(
                f"fill_null: column {field.name!r} is {field.type}, which cannot hold "
                f"{fill!r}; choose another value, or cast the column with dtypes="
            )
        return None


def _require_some(columns: int, source: BaseSource) -> None:
    if not columns:
        raise ValueError(f"no columns to load from {source.describe()}; name at least one")
    if columns > MAX_COLUMNS:
        raise DataError(
            f"{source.describe()} has {columns:,} columns to load, over the limit of "
            f"{MAX_COLUMNS:,}; choose fewer with columns="
        )


def _annotated(field: Field, path: Path, source: BaseSource) -> Field:
    """With what the source notes of it. Lists of one length become an axis, as in Merlin."""
    if (note := source.notes.get(field.name)) is None:
        return field
    field = replace(field, tags=note.tags, cardinality=note.cardinality)
    if note.length is None or field.depth != 1 or field.shape or field.is_text:
        return field
    if np.array_equal(
        source.sizes(path, field).values, np.multiply(source.partition_rows, note.length)
    ):
        return replace(field, depth=0, shape=(note.length,))
    warnings.warn(
        f"column {field.name!r} stays a list: the NVTabular schema gives it a length of "
        f"{note.length}, which not all its rows have",
        stacklevel=4,
    )
    return field
