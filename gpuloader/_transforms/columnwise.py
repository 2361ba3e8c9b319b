"""What transforms of some named columns share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gpuloader._base.arguments import name_list
from gpuloader._dataset.steps import Transform
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nested, unnested


class Columnwise(Transform):
    def __init__(self, columns: str | Iterable[str]) -> None:
        self.columns = tuple(name_list("columns", columns))
        if not self.columns:
            raise ValueError(f"{type(self).__name__}: name at least one column")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.columns)})"

    def _inputs(self, schema: Schema) -> Iterator[Field]:
        return (self._field(schema, name) for name in self.columns)

    def _unfit(self, field: Field, wanted: str) -> ValueError:
        return ValueError(
            f"{type(self).__name__}: column {field.name!r} is {field.type}, not {wanted}"
        )

    def _require_ids(self, field: Field) -> None:
        if field.dtype.kind not in "biuO" or field.kind == "object":
            raise self._unfit(field, "integers or text; cast it with dtypes=")

    def _new_name(self, schema: Schema, name: str) -> str:
        if name in schema:
            raise ValueError(
                f"{type(self).__name__} would make {name!r}, which exists; rename that"
            )
        return name

    def _valuewise(self, table: TensorTable, function: Any) -> Mapping[str, Column]:
        """`function(values, name)` in the place of each column's values, within any lists."""
        parts = ((name, *unnested(table[name])) for name in self.columns)
        return {name: nested(function(values, name), offsets) for name, values, offsets in parts}


def flat(values: Array) -> Array:
    return values.reshape(-1) if hasattr(values, "reshape") else values


def shape_of(values: Array) -> tuple[int, ...]:
    return getattr(values, "shape", (len(values),))
