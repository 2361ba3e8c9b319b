"""Looking ids up in a pretrained table."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from gpuloader._base.arguments import whole_number
from gpuloader._base.errors import DataError
from gpuloader._table import Array, Column, Field, Schema, TensorTable
from gpuloader._table.devices import as_array, device_of, namespace_of, to_device
from gpuloader._transforms.columnwise import Columnwise, flat, shape_of
from gpuloader._transforms.index import Index, as_keys, first_where


class Embeddings(Columnwise):
    """Adds `name__embedding` beside each column: a row of `table` for each id.

    Args:
        table: A NumPy or CuPy array, or the path of a `.npy` file, which is memory-mapped. Ids are
            looked up where the table is.
        ids: The id of each of its rows, as integers or text. By default, a row's number.
        unknown: What another id gets: an "error", "zeros", or the row of this number.

    >>> lookup = Embeddings("item", [[1.0, 2.0], [3.0, 4.0]], ids=["a", "b"], unknown="zeros")
    >>> lookup({"item": ["b", "z"]})["item__embedding"].tolist()
    [[3.0, 4.0], [0.0, 0.0]]
    """

    def __init__(
        self,
        columns: str | Iterable[str],
        table: Any,
        *,
        ids: Any = None,
        unknown: Literal["error", "zeros"] | int = "error",
    ) -> None:
        super().__init__(columns)
        is_file = isinstance(table, str | os.PathLike)
        self._given = os.path.abspath(table) if is_file else as_array(table)
        self._index = None if ids is None else Index(as_keys(ids, "ids"), "ids")
        table, rows = self._table, len(self._table) if self._table.ndim else 0
        if table.ndim < 2 or not rows or table.dtype.kind not in "iuf" or not table.dtype.isnative:
            raise ValueError(
                f"Embeddings: the table must be numbers of shape [ids, width], not {table.dtype}"
                f"{list(table.shape)}"
            )
        if self._index and len(self._index.keys) != rows:
            raise ValueError(f"Embeddings: there are {len(self._index.keys)} ids and {rows} rows")
        if isinstance(unknown, str):
            is_valid = unknown in ("error", "zeros")
        else:
            is_valid = 0 <= (unknown := whole_number("unknown", unknown)) < rows
        if not is_valid:
            raise ValueError(f"unknown must be 'error', 'zeros' or a row's number, not {unknown!r}")
        self._unknown = unknown

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_table"}

    @cached_property
    def _table(self) -> Array:
        is_file = isinstance(self._given, str)
        return np.asarray(np.load(self._given, mmap_mode="r")) if is_file else self._given

    def _arguments(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "table": to_device(self._table, None),
            "ids": self._index.keys if self._index else None,
            "unknown": self._unknown,
        }

    def _for_serving(self, present: Collection[str]) -> Self | None:
        if self._index:
            self._index.prepare_for_few_values()
        return super()._for_serving(present)

    def _cache_key_parts(self) -> Any:
        table = self._given
        if isinstance(table, str):
            table = table, os.stat(table).st_size, os.stat(table).st_mtime_ns
        return self.columns, table, self._index and self._index.keys, self._unknown

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        fields = {}
        for field in self._inputs(schema):
            self._require_ids(field)
            if not (self._index.suits(field) if self._index else not field.is_text):
                raise self._unfit(field, "like the table's ids; pass ids=, or cast it with dtypes=")
            name = self._new_name(schema, f"{field.name}__embedding")
            shape, padding = field.shape + self._table.shape[1:], field.padding
            padding = padding and padding._replace(value=0)
            fields[name] = Field(name, self._table.dtype, shape, field.depth, padding=padding)
        return fields

    def _columns(self, table: TensorTable) -> Mapping[str, Column]:
        found = self._valuewise(table, self._rows)
        return {f"{name}__embedding": column for name, column in found.items()}

    def _rows(self, values: Array, name: str) -> Array:
        table, ids = self._table, flat(values)
        rows = self._index.find(ids, 0, -1) if self._index else ids.astype(np.int64)
        rows, xp = to_device(rows, device_of(table)), namespace_of(table)
        is_unknown = (rows < 0) | (rows >= len(table))
        if has_unknown := bool(is_unknown.any()):
            if self._unknown == "error":
                raise DataError(
                    f"column {name!r} holds {first_where(ids, is_unknown)!r}, which the table "
                    "lacks; pass unknown='zeros', or a row's number"
                )
            rows = xp.where(is_unknown, 0 if self._unknown == "zeros" else self._unknown, rows)
        found = table[rows]
        if has_unknown and self._unknown == "zeros":
            xp.copyto(
                found, table.dtype.type(0), where=is_unknown.reshape(-1, *[1] * (table.ndim - 1))
            )
        return found.reshape(shape_of(values) + table.shape[1:])
