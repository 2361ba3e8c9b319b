"""Running a transform: what it is given, and what is asked of its result."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeAlias

import numpy as np

from gpuloader._base.errors import error_context, unknown_column
from gpuloader._plan.random import derive_keys
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.parquet.decoder.plan import IdMap as IdMap
from gpuloader._table import AnyTable, Array, Column, Field, Schema, TensorTable, nest, unnest
from gpuloader._table.checking import validate_ragged_columns
from gpuloader._table.devices import device_of, namespace_of, to_device
from gpuloader._table.rows import copy_column, to_plain, with_padding, with_python_text
from gpuloader._table.text import as_arrow

# The values that a random generator is derived from, such as a seed, an epoch and a row's number.
Purpose: TypeAlias = tuple[int | str, ...]
# A generator for a `RandomTransform`, and None for any other transform.
Rng: TypeAlias = "np.random.Generator | None"


class Transform(ABC):
    """The base class of the built-in transforms.

    A subclass implements `_fields` and `_new_columns`, and also `_cache_key_parts` unless it gets
    that from `Columnwise`. It gets text as Arrow arrays, and never writes to its input.
    """

    _saves_gathering = False  # whether a shuffle is cheaper after it than before
    # For a class that has been renamed: the name by which existing caches' keys know it.
    _name_in_cache_key: ClassVar[str | None] = None

    @property
    def _label(self) -> str:
        """The words that its errors begin with."""
        return f"transform {type(self).__name__}"

    def __call__(self, table: Mapping[str, Any]) -> TensorTable:
        """Transform a table or a dict of arrays of your own, as at serving time."""
        return self._on_users_table(table, None)

    def _on_users_table(self, table: Mapping[str, Any], rng: Rng) -> TensorTable:
        """Check a table from outside, transform it, and return it in the form that batches have."""
        if not isinstance(table, Mapping):
            raise TypeError(
                f"{type(self).__name__} is called on a TensorTable or a dict, not on a "
                f"{type(table).__name__}; for a dataset, use dataset.map(transform)"
            )
        # The caller may be a training loop, which must not be made to wait for its GPU.
        table = TensorTable(validate_ragged_columns(table, waits_for_gpu=False))
        input_schema = table.schema
        schema = self._schema(input_schema)
        result = self._apply(_with_arrow_text(table, input_schema), schema, rng)
        return with_python_text(*with_padding(result, schema))

    def _apply(self, table: TensorTable, schema: Schema, rng: Rng) -> TensorTable:
        """Return the whole result, whose columns are those of `schema`."""
        with error_context(self._label, "in"):
            columns = {**table._columns, **self._new_columns(table, rng)}
        return TensorTable._unchecked({name: columns[name] for name in schema}, table.num_rows)

    @abstractmethod
    def _fields(self, schema: Schema) -> Mapping[str, Field | None]:
        """Return the field of each column that it adds or changes, and None for each it drops."""

    @abstractmethod
    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        """Return the columns that it adds or changes. No two columns may share their values."""

    def _id_map(self) -> IdMap | None:
        """Return how it maps a dictionary's entries, if it only turns its `columns` into ids."""
        return None

    def _ids(self, values: Array, name: str) -> Array:
        """Return the ids of one column's values. A transform with an `_id_map` implements it."""
        raise NotImplementedError

    def _cache_key_parts(self) -> Any:
        """Return everything that its results depend on, for a cache's key.

        The class's name, these values, their order and any dict keys among them all go into the
        key. To change any of them makes users' caches unreachable.
        """
        raise NotImplementedError

    def _field(self, schema: Schema, name: str) -> Field:
        """Return an input column's field, or raise an error that names this transform."""
        if name not in schema:
            raise unknown_column(name, schema, type(self).__name__, "its input")
        return schema[name]

    def _schema(self, given: Schema) -> Schema:
        """Return the schema of its result, for an input with the schema `given`."""
        fields = {**given, **self._fields(given)}
        return Schema(field for field in fields.values() if field is not None)


class RandomTransform(Transform):
    """A built-in transform that draws random numbers. Its `_new_columns` gets a generator."""

    def __call__(self, table: Mapping[str, Any], rng: np.random.Generator) -> Any:  # type: ignore[override]
        """Transform a table of your own, with a generator from `numpy.random.default_rng`."""
        if not isinstance(rng, np.random.Generator):
            raise TypeError(
                f"{type(self).__name__} is called with a table and a NumPy generator, not with a "
                f"{type(rng).__name__}; to use it in a loader, pass it as transforms="
            )
        return self._on_users_table(table, rng)


class Chain(ABC):
    """A sequence of transforms. Datasets and loaders take it apart, and run each on its own."""

    _transforms: Sequence[Any]

    @abstractmethod
    def _require_same_inputs(self, selected: Sequence[SelectedColumn]) -> None:
        """Refuse a dataset whose columns are not loaded in the way that the chain expects."""


class TransformStep:
    """A transform that has been tried on a sample, and must go on giving the same types.

    Attributes:
        transform: A built-in `Transform`, or a user's function.
        given: The schema of its input.
        schema: The schema of its result.
        sample: Its result for the sample, which the next step can be tried on.
        growth: The size of that result, divided by the size of the sample.
        is_builtin: Whether the transform is built in.
        is_random: Whether it takes a random generator.
        saves_gathering: Whether a shuffle is cheaper after it than before.
        id_map: How it maps a dictionary's entries, if all that it does is turn columns into ids.
    """

    def __init__(self, transform: Any, given: Schema, sample: TensorTable) -> None:
        if not callable(transform) or isinstance(transform, type):
            raise TypeError(f"a transform is a function of a TensorTable, not {transform!r:.60}")
        self.transform = transform
        self.given = given
        self.is_builtin = isinstance(transform, Transform)
        if self.is_builtin:
            self.is_random = isinstance(transform, RandomTransform)
            self.saves_gathering: bool = transform._saves_gathering
            self.id_map: IdMap | None = transform._id_map()
            self._label: str = transform._label
            self.schema: Schema = transform._schema(given)
            self.sample = self.apply(sample, ())
        else:
            self.is_random = takes_rng(transform)
            self.saves_gathering = False
            self.id_map = None
            self._label = f"transform {name_of(transform)}"
            self.sample, self.schema = self._call_function(
                sample, purpose=("sample",), expected=None, is_private=False
            )
        self.growth = _batch_bytes(self.sample, self.schema) / max(_batch_bytes(sample, given), 1)

    def apply(self, table: AnyTable, purpose: Purpose, is_private: bool = False) -> TensorTable:
        """Transform a table. `purpose` seeds the generator of a random transform.

        A user's function may write to its input, so it gets a copy, unless `is_private` says that
        nothing else uses `table`.
        """
        if not self.is_builtin:
            result, _ = self._call_function(table, purpose, self.schema, is_private)
            return result
        rng = generator_for(purpose) if self.is_random else None
        return self.transform._apply(to_plain(table), self.schema, rng)

    def apply_id_map(self, table: TensorTable) -> TensorTable:
        """Turn into ids those of the transform's columns that `table` has. It needs an `id_map`."""
        columns = dict(table)
        for name in self.transform.columns:
            if name in columns:
                values, levels = unnest(columns[name])
                with error_context(self._label, "in"):
                    columns[name] = nest(self.transform._ids(values, name), levels)
        return TensorTable._unchecked(columns, table.num_rows)

    def leaves_unchanged(self, names: Collection[str]) -> bool:
        """Tell whether it is known to neither add, change nor drop any of these columns."""
        return self.is_builtin and self.transform._fields(self.given).keys().isdisjoint(names)

    def _call_function(
        self, table: AnyTable, purpose: Purpose, expected: Schema | None, is_private: bool
    ) -> tuple[TensorTable, Schema]:
        """Call a user's function, and return its checked result with the schema of that.

        The schema must be the `expected` one. For the sample that is None, and it is inferred.
        """
        table, input_schema = self._function_input(table, is_private)
        inputs = dict(table)  # as they are now, since the function may replace some
        device = _gpu_of(table)
        with error_context(self._label, "in"):
            if self.is_random:
                returned = self.transform(table, generator_for(purpose))
            else:
                returned = self.transform(table)
            if not isinstance(returned, Mapping) or not returned:
                raise TypeError(f"it must return a TensorTable or a dict, not {returned!r:.60}")
            result = TensorTable(_move_numbers_to_gpu(validate_ragged_columns(returned), device))
            if result.num_rows != table.num_rows:
                raise ValueError(
                    f"it made {result.num_rows} rows of {table.num_rows}, but must keep their "
                    "count; to leave rows out, use filter= or subset"
                )
            actual = result.schema
            if expected is None:
                fields = []
                for name, field in actual.items():
                    is_same_array = returned[name] is inputs.get(name)
                    fields.append(_inherit_metadata(field, input_schema.get(name), is_same_array))
                expected = Schema(fields)
            _require_same_types(actual, expected)
            return _with_arrow_text(result, expected), expected

    def _function_input(self, table: AnyTable, is_private: bool) -> tuple[TensorTable, Schema]:
        """Return a table in the form that a user's function gets, and its schema."""
        table, schema = with_padding(to_plain(table), self.given, fixed_only=True)
        if is_private:
            columns = dict(table.items())
        else:
            columns = {name: _writable_copy(column, schema[name]) for name, column in table.items()}
        return with_python_text(TensorTable._unchecked(columns, table.num_rows), schema), schema


def generator_for(purpose: Purpose) -> np.random.Generator:
    return np.random.default_rng(derive_keys(*purpose))


def takes_rng(function: Any) -> bool:
    """Tell whether a function has a second positional parameter that is required or named `rng`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # compiled code may not tell
        return False
    positional = [
        parameter
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    if len(positional) < 2:
        return False
    second = positional[1]
    return second.name == "rng" or second.default is second.empty


def name_of(function: Any) -> str:
    """Return the name of a function or other callable, for messages."""
    if isinstance(function, partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _writable_copy(column: Column, field: Field) -> Column:
    if not field.is_text:
        return copy_column(column)
    values, levels = unnest(column)  # the text itself is copied as it becomes Python's
    return nest(values, [offsets.copy() for offsets in levels])


def _gpu_of(table: TensorTable) -> int | None:
    """Return the GPU of the first column that is on one."""
    for column in table.values():
        values, _ = unnest(column)
        device = device_of(values)
        if device is not None:
            return device
    return None


def _move_numbers_to_gpu(result: Mapping[str, Any], device: int | None) -> dict[str, Any]:
    """Move host arrays of numbers, such as an `rng` gives, to the input's GPU if it has one."""
    columns = dict(result)
    if device is None:
        return columns
    for name, column in result.items():
        values, levels = unnest(column)
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
            values = to_device(values, device)
            columns[name] = nest(values, [to_device(offsets, device) for offsets in levels])
    return columns


def _inherit_metadata(field: Field, input_field: Field | None, is_same_array: bool) -> Field:
    """Return a result's field, with what still holds of the input column of the same name.

    A column that was passed through keeps everything. A new array of the same type keeps the
    padding, and the fact that its text stands for Python objects.
    """
    if input_field is None or replace(input_field, padding=None) != field:
        return field
    if is_same_array:
        return input_field
    kind = "object" if input_field.kind == "object" else field.kind
    return replace(field, kind=kind, padding=input_field.padding)


def _require_same_types(actual: Schema, expected: Schema) -> None:
    for name in actual.keys() | expected.keys():
        now = actual.get(name)
        at_first = expected.get(name)
        if now is None or at_first is None or now != replace(at_first, padding=None):
            type_at_first = at_first.type if at_first else "absent"
            type_now = now.type if now else "absent"
            raise ValueError(
                f"column {name!r} was {type_at_first} at first, and is now {type_now}; it must "
                "give the same types for any rows"
            )


def _with_arrow_text(table: TensorTable, schema: Schema) -> TensorTable:
    """Return a user's table in the form that readers give: contiguous, with text as Arrow's."""
    columns = {}
    for name, field in schema.items():
        values, levels = unnest(table[name])
        if not field.is_text:
            values = namespace_of(values).ascontiguousarray(values)
        levels = [namespace_of(offsets).ascontiguousarray(offsets) for offsets in levels]
        columns[name] = as_arrow(nest(values, levels), field)
    return TensorTable._unchecked(columns, table.num_rows)


def _batch_bytes(table: TensorTable, schema: Schema) -> float:
    """Return a table's size as batches will have it, with any fixed padding."""
    padded, _ = with_padding(table, schema, fixed_only=True)
    return padded.nbytes
