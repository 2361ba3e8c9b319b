"""What transforms of some named columns share."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Self

from gpuloader._base.arguments import name_list
from gpuloader._base.errors import DataError
from gpuloader._dataset.steps import Transform
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nested, unnested
from gpuloader._table.devices import device_of, to_device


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
        """What a saved pipeline stores for it. These names are part of that format."""

    @classmethod
    def _from_arguments(cls, **arguments: Any) -> Self:
        return cls(**arguments)

    def _cache_key_parts(self) -> Any:
        # Transforms that were released before `_arguments` override this, to keep their keys.
        return self._arguments()

    def _for_serving(self, present: Collection[str]) -> Self | None:
        """The same transform for those of its columns that are `present`, if there are any."""
        served = copy.copy(self)
        served.columns = tuple(name for name in self.columns if name in present)
        return served if served.columns else None

    def _inputs(self, schema: Schema) -> Iterator[Field]:
        return (self._field(schema, name) for name in self.columns)

    def _unfit(self, field: Field, wanted: str) -> ValueError:
        return ValueError(
            f"{type(self).__name__}: column {field.name!r} is {field.type}, not {wanted}"
        )

    def _require_ids(self, field: Field) -> None:
        if field.dtype.kind not in "biuO" or field.kind == "object":
            raise self._unfit(field, "integers or text; cast it with dtypes=")

    def _require_unpadded_lists(self, schema: Schema) -> None:
        for field in self._inputs(schema):
            if not field.is_list or field.padding:
                raise self._unfit(field, "a list that is yet to be padded")

    def _require_aligned(self, table: TensorTable, verb: str, levels: int = 1) -> None:
        """Refuse lists that differ in length within a row, at any of the outer `levels`."""
        first, *others = self.columns
        expected = unnested(table[first])[1][:levels]
        for name in others:
            for wanted, found in zip(expected, unnested(table[name])[1], strict=False):
                if (to_device(wanted, device_of(found)) != found).any():
                    raise DataError(
                        f"in some row, {name!r} is not as long as {first!r}; {verb} only "
                        "aligned lists together"
                    )

    def _new_name(self, schema: Schema, name: str) -> str:
        if name in schema:
            raise ValueError(
                f"{type(self).__name__} would make {name!r}, which exists; rename that"
            )
        return name

    def _valuewise(self, table: TensorTable, function: Any) -> Mapping[str, Column]:
        """`function(values, name)` in the place of each column's values, within any lists."""
        columns = {}
        for name in self.columns:
            values, offsets = unnested(table[name])
            columns[name] = nested(function(values, name), offsets)
        return columns


def flat(values: Array) -> Array:
    return values.reshape(-1) if hasattr(values, "reshape") else values


def shape_of(values: Array) -> tuple[int, ...]:
    return getattr(values, "shape", (len(values),))
