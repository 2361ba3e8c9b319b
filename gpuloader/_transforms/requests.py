"""Reading the columns of a request to a pipeline, with the same result as a dataset gives."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._table import Array, Column, Field, Path, TensorTable, leaves_in, nested, unnested
from gpuloader._table.arrow import column_from_arrow
from gpuloader._table.dataframes import require_equal_lengths, to_table
from gpuloader._table.devices import to_device

_FEW_ROWS = 32  # up to so many, checking each value in Python is quicker than calling Arrow
_MAP_ENTRY = "key", "value"
_LARGE_STRING = pa.large_string()


class RequestReader:
    """Applies a dataset's renames, casts and fills to whichever of its columns a request has."""

    def __init__(self, inputs: list[SelectedColumn]) -> None:
        self._inputs = [(column, _ShortCut.for_column(column)) for column in inputs]
        self._source_names = dict.fromkeys(column.path[0] for column in inputs)

    def read(self, request: Mapping[str, Any]) -> tuple[TensorTable, list[SelectedColumn]]:
        """The table, and which of the inputs it has."""
        columns: dict[str, Column] = {}
        present = []
        for column, short_cut in self._inputs:
            if not (path := self._path_in(request, column)):
                continue
            present.append(column)
            values = request[path[0]]
            if short_cut and (array := short_cut.convert(values)) is not None:
                columns[column.batch_name] = array
            else:
                columns.update(_read_column(column, path, values))
        if not present:
            names = list(self._source_names)
            raise ValueError(f"the request has none of its columns, which are {names!r:.200}")
        return TensorTable._unchecked(columns, require_equal_lengths(columns)), present

    def _path_in(self, request: Mapping[str, Any], column: SelectedColumn) -> Path:
        """Where the request has a column: under its name in the source, or else in a batch."""
        if column.path[0] in request:
            return column.path
        for name in (column.field.name, column.batch_name):
            if name in request and name not in self._source_names:
                return (name,)
        return ()


class _ShortCut:
    """Converts a few Python scalars that plainly fit their column, without the general checks."""

    def __init__(self, field: Field, fill: Any) -> None:
        self._dtype, self._fill = field.dtype, fill
        self._types: tuple[type, ...] = (str, type(None))
        if field.dtype.kind == "f":
            self._types, self._fill = (float, int), np.nan if fill is None else fill
            self._high = min(float(np.finfo(field.dtype).max), 2.0**53)  # integers stay exact
            self._low = -self._high
        elif not field.is_text:
            self._types = (int,)
            self._low, self._high = np.iinfo(field.dtype).min, np.iinfo(field.dtype).max
        self._is_text = field.is_text

    @classmethod
    def for_column(cls, column: SelectedColumn) -> _ShortCut | None:
        field = column.field
        if field.is_list or field.shape or column.is_masked or len(column.path) > 1:
            return None
        is_plain = field.kind == "string" or field.dtype.kind in "iuf"
        return cls(field, column.fill) if is_plain else None

    def convert(self, values: Any) -> Array | None:
        """The array, or None if the values need the general route."""
        if type(values) is not list or len(values) > _FEW_ROWS:
            return None
        filled = []
        for value in values:
            if value is None and (self._fill is not None or self._is_text):
                filled.append(self._fill)
            elif type(value) in self._types and (self._is_text or self._low <= value <= self._high):
                filled.append(value)
            else:
                return None
        return pa.array(filled, _LARGE_STRING) if self._is_text else np.array(filled, self._dtype)


def read_untyped(request: Mapping[str, Any]) -> tuple[TensorTable, list[SelectedColumn]]:
    """As `RequestReader.read`, with the types that Arrow infers."""
    table = to_table(request)
    inputs = []
    for leaf in leaves_in(table.schema):
        if leaf.is_untyped:
            raise DataError(
                f"column {leaf.name!r} has only nulls or empty lists, so its type is unknown; "
                "make the pipeline with dataset=, which tells it the types"
            )
        inputs.append(SelectedColumn(leaf.path, leaf.field(), leaf.name, None, False))
    columns = {column.batch_name: _own(column.to_column(table).column) for column in inputs}
    return TensorTable._unchecked(columns, table.num_rows), inputs


def _read_column(column: SelectedColumn, path: Path, values: Any) -> dict[str, Column]:
    """The column and its null masks, by their names in a batch."""
    name, field = path[0], column.field
    if type(values) is list and path[1:]:
        # Arrow cannot infer a map's type from Python values, so the leaf is picked out first.
        levels = field.depth + len(field.shape)
        values, path = [_leaf_of(value, path[1:], levels, name) for value in values], path[:1]
    data, is_dense = _as_arrow(name, values, field), column.stored is not None
    loaded, masks = column_from_arrow(data, path, field, column.fill, column.is_masked, is_dense)
    names = [field.name for field in column.batch_fields()]
    return dict(zip(names, map(_own, [loaded, *masks]), strict=True))


def _leaf_of(value: Any, path: Path, levels: int, name: str) -> Any:
    """Follow `path` through structs and maps, keeping up to `levels` lists around the leaf."""
    if value is None or not path:
        return value
    may_be_map = path[0] in _MAP_ENTRY
    if isinstance(value, Mapping):
        if not (may_be_map and levels and path[0] not in value):
            return _leaf_of(value.get(path[0]), path[1:], levels, name)
        value = list(value.items())
    if may_be_map and isinstance(value, tuple) and len(value) == 2:
        return _leaf_of(value[_MAP_ENTRY.index(path[0])], path[1:], levels, name)
    if not (levels and isinstance(value, list | tuple | np.ndarray)):
        raise DataError(f"column {name!r} has {value!r:.60}, not a dict with the key {path[0]!r}")
    return [_leaf_of(item, path, levels - 1, name) for item in value]


def _as_arrow(name: str, values: Any, field: Field) -> Any:
    if field.kind == "object":
        return to_table({name: values}, objects=[name])[name]
    if type(values) is list:
        with suppress(pa.ArrowException, TypeError, OverflowError):  # `to_table` will explain
            return pa.chunked_array([pa.array(values)])
        if field.dtype == np.uint64:  # Arrow takes Python's integers for signed ones
            kind = pa.uint64()
            for _ in range(field.depth + len(field.shape)):
                kind = pa.large_list(kind)
            with suppress(pa.ArrowException, TypeError, OverflowError):
                return pa.chunked_array([pa.array(values, kind)])
    return to_table({name: values})[name]


def _own(column: Column) -> Column:
    """A writable copy on the host. Like a batch, a result shares no memory with its source."""
    values, levels = unnested(column)
    if not isinstance(values, pa.Array):
        values = to_device(values, None).copy()
    return nested(values, [to_device(offsets, None).copy() for offsets in levels])
