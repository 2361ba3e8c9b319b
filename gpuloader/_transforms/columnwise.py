"""The base class of the built-in transforms, and helpers that several of them use."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Self

from gpuloader._base.arguments import name_list
from gpuloader._base.errors import DataError
from gpuloader._dataset.steps import Transform
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nest, unnest
from gpuloader._table.devices import device_of, to_device
from gpuloader._table.schema import Padding


class Columnwise(Transform):
    """A built-in transform that reads the named `columns`."""

    def __init__(self, columns: str | Iterable[str]) -> None:
        self.columns = tuple(name_list("columns", columns))
        if not self.columns:
            raise ValueError(f"{type(self).__name__}: name at least one column")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.columns)})"

    @abstractmethod
    def _arguments(self) -> dict[str, Any]:
        """Return what a saved pipeline stores for it. The keys are part of that format."""

    @classmethod
    def _from_arguments(cls, **arguments: Any) -> Self:
        """Rebuild a transform from what `_arguments` returned."""
        return cls(**arguments)

    def _cache_key_parts(self) -> Any:
        # What an override returns, dict keys included, is pinned by the caches that users have.
        return self._arguments()

    def _for_serving(self, present: Collection[str]) -> Self | None:
        """Return a copy for those of its columns that are `present`, or None if none is."""
        transform = copy.copy(self)
        transform.columns = tuple(name for name in self.columns if name in present)
        return transform if transform.columns else None

    def _input_fields(self, schema: Schema) -> Iterator[Field]:
        """Yield the field of each of its columns. A missing column is an error."""
        return (self._field(schema, name) for name in self.columns)

    def _wrong_type(self, field: Field, wanted: str) -> ValueError:
        """Build the error for a column whose type is not what is `wanted`."""
        return ValueError(
            f"{type(self).__name__}: column {field.name!r} is {field.type}, not {wanted}"
        )

    def _require_ids(self, field: Field) -> None:
        """Refuse a column unless it holds integers, bools, strings or binary."""
        if field.dtype.kind not in "biuO" or field.kind == "object":
            raise self._wrong_type(field, "integers or text; cast it with dtypes=")

    def _require_unpadded_lists(self, schema: Schema) -> None:
        for field in self._input_fields(schema):
            if not field.is_list or field.padding:
                raise self._wrong_type(field, "a list that is yet to be padded")

    def _require_aligned(self, table: TensorTable, verb: str, levels: int = 1) -> None:
        """Refuse lists that differ in length within a row, at any of the outer `levels`."""
        first, *others = self.columns
        _, first_levels = unnest(table[first])
        for name in others:
            _, other_levels = unnest(table[name])
            for expected, found in zip(first_levels[:levels], other_levels, strict=False):
                if (to_device(expected, device_of(found)) != found).any():
                    raise DataError(
                        f"in some row, {name!r} is not as long as {first!r}; {verb} only "
                        "aligned lists together"
                    )

    def _new_name(self, schema: Schema, name: str) -> str:
        """Return the name of a column that it adds, or raise an error if that name is taken."""
        if name in schema:
            raise ValueError(
                f"{type(self).__name__} would make {name!r}, which exists; rename that"
            )
        return name

    def _map_values(
        self, table: TensorTable, function: Callable[[Array, str], Column]
    ) -> Mapping[str, Column]:
        """Replace each column's values with `function(values, name)`, keeping any lists."""
        columns = {}
        for name in self.columns:
            values, levels = unnest(table[name])
            columns[name] = nest(function(values, name), levels)
        return columns


def flatten(values: Array) -> Array:
    """Return an array with one axis. An Arrow array has only one already."""
    return values.reshape(-1) if hasattr(values, "reshape") else values


def shape_of(values: Array) -> tuple[int, ...]:
    """Return the shape of a NumPy, CuPy or Arrow array."""
    return getattr(values, "shape", (len(values),))


def padding_like(field: Field, value: int | float) -> Padding | None:
    """Return the padding for a column that is padded like `field`, but with another value."""
    return field.padding._replace(value=value) if field.padding else None
