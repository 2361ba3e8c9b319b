"""Running a transform: what it is given, and what is asked of its result."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from gpuloader._base.errors import error_context, unknown_column
from gpuloader._plan.random import derive_keys
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.parquet.decoder.plan import IdMap as IdMap
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nested, unnested
from gpuloader._table.checking import checked_lists
from gpuloader._table.devices import device_of, namespace_of, to_device
from gpuloader._table.rows import copy_column, to_plain, with_padding, with_python_text
from gpuloader._table.text import as_arrow

# What a random transform's generator is derived from.
Purpose: TypeAlias = tuple[int | str, ...]


class Transform(ABC):
    """One of ours. It changes some columns, writes to none, and takes text as Arrow arrays."""

    _saves_gathering = False  # whether a shuffle is cheaper after it than before

    @property
    def _label(self) -> str:
        return f"transform {type(self).__name__}"

    def __call__(self, table: Mapping[str, Any]) -> TensorTable:
        """Transform a table or a dict of arrays of your own, as at serving time."""
        return self._on_users_table(table, None)

    def _on_users_table(
        self, table: Mapping[str, Any], rng: np.random.Generator | None
    ) -> TensorTable:
        if not isinstance(table, Mapping):
            raise TypeError(
                f"{type(self).__name__} is called on a TensorTable or a dict, not on a "
                f"{type(table).__name__}; for a dataset, use dataset.map(transform)"
            )
        # The caller may be a training loop, which must not be made to wait for its GPU.
        table = TensorTable(checked_lists(table, waits_for_gpu=False))
        given = table.schema
        schema = self._schema(given)
        result = self._apply(_with_arrow_text(table, given), schema, rng)
        return with_python_text(*with_padding(result, schema))

    def _apply(
        self, table: TensorTable, schema: Schema, rng: np.random.Generator | None
    ) -> TensorTable:
        """The whole result, whose columns are those of `schema`."""
        with error_context(self._label, "in"):
            columns = {**table._columns, **self._new_columns(table, rng)}
        return TensorTable._unchecked({name: columns[name] for name in schema}, table.num_rows)

    def _new_columns(
        self, table: TensorTable, rng: np.random.Generator | None
    ) -> Mapping[str, Column]:
        return self._columns(table)

    @abstractmethod
    def _fields(self, schema: Schema) -> Mapping[str, Field | None]:
        """The columns that it adds or changes, and None for those that it drops."""

    @abstractmethod
    def _columns(self, table: TensorTable) -> Mapping[str, Column]:
        """Those added or changed. No two share their values, with each other or with the rest."""

    def _id_map(self) -> IdMap | None:
        """How it maps a dictionary's entries, if all it does is turn its `columns` into ids."""
        return None

    def _ids(self, values: Array, name: str) -> Array:
        """With an `_id_map`: the ids of one column's values."""
        raise NotImplementedError

    def _cache_key_parts(self) -> Any:
        """Everything that its results depend on, for a cache's key.

        The class's name, these values, their order and any dict keys among them all go into the
        key. To change any of them makes users' caches unreachable.
        """
        raise NotImplementedError

    def _field(self, schema: Schema, name: str) -> Field:
        if name not in schema:
            raise unknown_column(name, schema, type(self).__name__, "its input")
        return schema[name]

    def _schema(self, given: Schema) -> Schema:
        return Schema(filter(None, {**given, **self._fields(given)}.values()))


class RandomTransform(Transform):
    """A built-in transform that draws random numbers. It has `_draw` in the place of `_columns`."""

    def __call__(self, table: Mapping[str, Any], rng: np.random.Generator) -> Any:  # type: ignore[override]
        """Transform a table of your own, with a generator from `numpy.random.default_rng`."""
        if not isinstance(rng, np.random.Generator):
            raise TypeError(
                f"{type(self).__name__} is called with a table and a NumPy generator, not with a "
                f"{type(rng).__name__}; to use it in a loader, pass it as transforms="
            )
        return self._on_users_table(table, rng)

    @abstractmethod
    def _draw(self, table: TensorTable, rng: np.random.Generator) -> Mapping[str, Column]:
        """The columns that it adds or changes, under the rules of `_columns`."""

    def _columns(self, table: TensorTable) -> Mapping[str, Column]:
        raise NotImplementedError

    def _new_columns(
        self, table: TensorTable, rng: np.random.Generator | None
    ) -> Mapping[str, Column]:
        assert rng is not None
        return self._draw(table, rng)


class Chain(ABC):
    """Several transforms as one. Datasets and loaders take it apart, and run each on its own."""

    _transforms: Sequence[Any]

    @abstractmethod
    def _require_same_inputs(self, selected: Sequence[SelectedColumn]) -> None:
        """Refuse a dataset whose columns are loaded otherwise than the chain expects."""


class TransformStep:
    """A transform, and the `schema` that it gave for a `sample` and must go on giving.

    `growth` is how many times the bytes of its input it gave back.
    """

    def __init__(self, transform: Any, given: Schema, sample: TensorTable) -> None:
        if not callable(transform) or isinstance(transform, type):
            raise TypeError(f"a transform is a function of a TensorTable, not {transform!r:.60}")
        self.transform, self.given = transform, given
        self.is_ours = isinstance(transform, Transform)
        self.is_random = isinstance(transform, RandomTransform) or (
            not self.is_ours and takes_rng(transform)
        )
        self.saves_gathering = self.is_ours and transform._saves_gathering
        self.id_map: IdMap | None = transform._id_map() if self.is_ours else None
        self._place = transform._label if self.is_ours else f"transform {name_of(transform)}"
        if self.is_ours:
            self.schema: Schema = transform._schema(given)
            self.sample = self.apply(sample, ())
        else:
            self.sample, self.schema = self._call(sample, ("sample",), None, False)
        self.growth = _weight(self.sample, self.schema) / max(_weight(sample, given), 1)

    def apply(self, table: TensorTable, purpose: Purpose, is_private: bool = False) -> TensorTable:
        """Unless `table` `is_private`, a user's function gets a copy, as it may write to it."""
        if not self.is_ours:
            return self._call(table, purpose, self.schema, is_private)[0]
        rng = generator_for(purpose) if self.is_random else None
        return self.transform._apply(to_plain(table), self.schema, rng)

    def apply_to_those_present(self, table: TensorTable) -> TensorTable:
        """With an `id_map`: for a table that may have only some of the columns."""
        columns = dict(table)
        for name in filter(columns.__contains__, self.transform.columns):
            values, offsets = unnested(columns[name])
            with error_context(self._place, "in"):
                columns[name] = nested(self.transform._ids(values, name), offsets)
        return TensorTable._unchecked(columns, table.num_rows)

    def leaves_alone(self, names: Collection[str]) -> bool:
        return self.is_ours and self.transform._fields(self.given).keys().isdisjoint(names)

    def _call(
        self, table: TensorTable, purpose: Purpose, expected: Schema | None, is_private: bool
    ) -> tuple[TensorTable, Schema]:
        table, given = with_padding(to_plain(table), self.given, fixed_only=True)
        own = {name: c if is_private else _copied(c, given[name]) for name, c in table.items()}
        table = with_python_text(TensorTable._unchecked(own, table.num_rows), given)
        inputs, device = dict(table), _gpu_of(table)
        with error_context(self._place, "in"):
            rng = [generator_for(purpose)] if self.is_random else []
            returned = self.transform(table, *rng)
            if not isinstance(returned, Mapping) or not returned:
                raise TypeError(f"it must return a TensorTable or a dict, not {returned!r:.60}")
            result = TensorTable(_beside(checked_lists(returned), device))
            if result.num_rows != table.num_rows:
                raise ValueError(
                    f"it made {result.num_rows} rows of {table.num_rows}, but must keep their "
                    "count; to leave rows out, use filter= or subset"
                )
            found = result.schema
            if expected is None:
                expected = Schema(
                    _inherited(field, given.get(name), returned[name] is inputs.get(name))
                    for name, field in found.items()
                )
            _require_same(found, expected)
            return _with_arrow_text(result, expected), expected


def generator_for(purpose: Purpose) -> np.random.Generator:
    return np.random.default_rng(derive_keys(*purpose))


def takes_rng(function: Any) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # compiled code may not tell
        return False
    second = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][1:2]
    return any(p.name == "rng" or p.default is p.empty for p in second)


def name_of(function: Any) -> str:
    if isinstance(function, partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _copied(column: Column, field: Field) -> Column:
    if not field.is_text:
        return copy_column(column)
    values, levels = unnested(column)  # the text itself is copied as it becomes Python's
    return nested(values, [offsets.copy() for offsets in levels])


def _gpu_of(table: TensorTable) -> int | None:
    values = (unnested(column)[0] for column in table.values())
    return next((device for device in map(device_of, values) if device is not None), None)


def _beside(result: Mapping[str, Any], device: int | None) -> dict[str, Any]:
    """Host arrays of numbers, such as an `rng` gives, join the others on their GPU."""
    columns = dict(result)
    for name, column in result.items() if device is not None else ():
        values, offsets = unnested(column)
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
            columns[name] = nested(
                to_device(values, device), [to_device(o, device) for o in offsets]
            )
    return columns


def _inherited(found: Field, before: Field | None, is_same_array: bool) -> Field:
    if before is None or replace(before, padding=None) != found:
        return found
    if is_same_array:
        return before
    kind = "object" if before.kind == "object" else found.kind
    return replace(found, kind=kind, padding=before.padding)


def _require_same(found: Schema, expected: Schema) -> None:
    for name in found.keys() | expected.keys():
        now, first = found.get(name), expected.get(name)
        if not (now and first and now == replace(first, padding=None)):
            raise ValueError(
                f"column {name!r} was {first.type if first else 'absent'} at first, and is now "
                f"{now.type if now else 'absent'}; it must give the same types for any rows"
            )


def _with_arrow_text(table: TensorTable, schema: Schema) -> TensorTable:
    columns = {}
    for name, field in schema.items():
        values, offsets = unnested(table[name])
        if not field.is_text:
            values = namespace_of(values).ascontiguousarray(values)
        offsets = [namespace_of(each).ascontiguousarray(each) for each in offsets]
        columns[name] = as_arrow(nested(values, offsets), field)
    return TensorTable._unchecked(columns, table.num_rows)


def _weight(table: TensorTable, schema: Schema) -> float:
    """As batches will have it."""
    return with_padding(table, schema, fixed_only=True)[0].nbytes
