"""The transform that looks ids up in a table of pretrained embeddings."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from gpuloader._base.arguments import whole_number
from gpuloader._base.errors import DataError
from gpuloader._dataset.steps import Rng
from gpuloader._table import Array, Column, Field, Schema, TensorTable
from gpuloader._table.devices import as_array, device_of, namespace_of, to_device
from gpuloader._transforms.columnwise import (
    Columnwise,
    flatten,
    padding_like,
    shape_of,
)
from gpuloader._transforms.index import Index, as_keys, first_flagged_value


class Embeddings(Columnwise):
    """Adds `name__embedding` beside each column: a row of `table` for each id.

    Args:
        table: A NumPy or CuPy array, or the path of a `.npy` file, which is memory-mapped. Ids are
            looked up where the table is.
        ids: The id of each row of the table, as integers or text. By default, the row's number.
        unknown: What an id gets that the table lacks: an "error", "zeros", or this row.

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
        is_path = isinstance(table, str | os.PathLike)
        self._path_or_array = os.path.abspath(table) if is_path else as_array(table)
        self._index = None if ids is None else Index(as_keys(ids, "ids"), "ids")
        _require_embedding_table(self._table)
        rows = len(self._table)
        if self._index and len(self._index.keys) != rows:
            raise ValueError(f"Embeddings: there are {len(self._index.keys)} ids and {rows} rows")
        if isinstance(unknown, str):
            is_valid = unknown in ("error", "zeros")
        else:
            unknown = whole_number("unknown", unknown)
            is_valid = 0 <= unknown < rows
        if not is_valid:
            raise ValueError(f"unknown must be 'error', 'zeros' or a row's number, not {unknown!r}")
        self._unknown = unknown

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached `_table`, so that a file is mapped again and not pickled."""
        return {name: value for name, value in vars(self).items() if name != "_table"}

    @cached_property
    def _table(self) -> Array:
        if isinstance(self._path_or_array, str):
            return np.asarray(np.load(self._path_or_array, mmap_mode="r"))
        return self._path_or_array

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
        table = self._path_or_array
        if isinstance(table, str):
            stat = os.stat(table)
            table = (table, stat.st_size, stat.st_mtime_ns)
        ids = self._index.keys if self._index else None
        return self.columns, table, ids, self._unknown

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        fields = {}
        for field in self._input_fields(schema):
            self._require_ids(field)
            is_like_ids = self._index.accepts(field) if self._index else not field.is_text
            if not is_like_ids:
                wanted = "like the table's ids; pass ids=, or cast it with dtypes="
                raise self._wrong_type(field, wanted)
            name = self._new_name(schema, f"{field.name}__embedding")
            shape = field.shape + self._table.shape[1:]
            padding = padding_like(field, value=0)
            fields[name] = Field(name, self._table.dtype, shape, field.depth, padding=padding)
        return fields

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        embeddings = self._map_values(table, self._look_up)
        return {f"{name}__embedding": column for name, column in embeddings.items()}

    def _look_up(self, values: Array, name: str) -> Array:
        """Return the embedding of each id, on the table's device."""
        table = self._table
        xp = namespace_of(table)
        ids = flatten(values)
        rows = self._index.find(ids, first_id=0, absent=-1) if self._index else ids.astype(np.int64)
        rows = to_device(rows, device_of(table))
        is_unknown = (rows < 0) | (rows >= len(table))
        if not is_unknown.any():
            embeddings = table[rows]
        elif self._unknown == "error":
            raise DataError(
                f"column {name!r} holds {first_flagged_value(ids, is_unknown)!r}, which the table "
                "lacks; pass unknown='zeros', or a row's number"
            )
        elif self._unknown == "zeros":
            embeddings = table[xp.where(is_unknown, 0, rows)]
            row_axes = (1,) * (table.ndim - 1)
            xp.copyto(embeddings, table.dtype.type(0), where=is_unknown.reshape(-1, *row_axes))
        else:
            embeddings = table[xp.where(is_unknown, self._unknown, rows)]
        return embeddings.reshape(shape_of(values) + table.shape[1:])


def _require_embedding_table(table: Array) -> None:
    has_rows = table.ndim >= 2 and len(table) > 0
    has_numbers = table.dtype.kind in "iuf" and table.dtype.isnative
    if not (has_rows and has_numbers):
        raise ValueError(
            f"Embeddings: the table must be numbers of shape [ids, width], not {table.dtype}"
            f"{list(table.shape)}"
        )
