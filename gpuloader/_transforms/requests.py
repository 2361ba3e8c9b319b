"""Reads the columns of a request to a pipeline, with the same result as a dataset gives."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._table import Array, Column, Field, Path, TensorTable, leaves_in, nest, unnest
from gpuloader._table.arrow import column_from_arrow
from gpuloader._table.dataframes import require_equal_lengths, to_table
from gpuloader._table.devices import to_device

_FEW_ROWS = 32  # up to so many, checking each value in Python is quicker than calling Arrow
_MAP_ENTRY = "key", "value"
_LARGE_STRING = pa.large_string()
_CONVERSION_ERRORS = (pa.ArrowException, TypeError, OverflowError, UnicodeError)


class RequestReader:
    """Applies a dataset's renames, casts and fills to whichever of its columns a request has."""

    def __init__(self, inputs: list[SelectedColumn]) -> None:
        self._inputs = [(column, _ScalarFastPath.for_column(column)) for column in inputs]
        self._source_names = dict.fromkeys(column.path[0] for column in inputs)

    def read(self, request: Mapping[str, Any]) -> tuple[TensorTable, list[SelectedColumn]]:
        """Return the request as a table, and those of the inputs that it has."""
        columns: dict[str, Column] = {}
        present = []
        for column, fast_path in self._inputs:
            path = self._find_path(request, column)
            if not path:
                continue
            present.append(column)
            values = request[path[0]]
            array = fast_path.convert(values) if fast_path else None
            if array is None:
                columns.update(_read_column(column, path, values))
            else:
                columns[column.batch_name] = array
        if not present:
            names = list(self._source_names)
            raise ValueError(f"the request has none of its columns, which are {names!r:.200}")
        return TensorTable._unchecked(columns, require_equal_lengths(columns)), present

    def _find_path(self, request: Mapping[str, Any], column: SelectedColumn) -> Path:
        """Return the path of a column in the request, or `()` if it is not there.

        Its name in the source is tried first, and then its name in a batch.
        """
        if column.path[0] in request:
            return column.path
        for name in (column.field.name, column.batch_name):
            if name in request and name not in self._source_names:
                return (name,)
        return ()


class _ScalarFastPath:
    """Converts a few Python scalars that plainly fit their column, without the general checks."""

    def __init__(self, field: Field, fill: Any) -> None:
        self._dtype = field.dtype
        self._is_text = field.is_text
        self._fill = fill
        self._python_types: tuple[type, ...]
        if field.is_text:
            self._python_types = (str,)
        elif field.dtype.kind == "f":
            self._python_types = (float, int)
            self._max = min(float(np.finfo(field.dtype).max), 2.0**53)  # integers stay exact
            self._min = -self._max
            if fill is None:
                self._fill = np.nan
        else:
            self._python_types = (int,)
            self._max = np.iinfo(field.dtype).max
            self._min = np.iinfo(field.dtype).min
        self._allows_null = field.is_text or self._fill is not None

    @classmethod
    def for_column(cls, column: SelectedColumn) -> _ScalarFastPath | None:
        """Return the fast path for a column of single numbers or strings, or else None."""
        field = column.field
        if field.is_list or field.shape or column.is_masked or len(column.path) > 1:
            return None
        is_plain = field.kind == "string" or field.dtype.kind in "iuf"
        return cls(field, column.fill) if is_plain else None

    def convert(self, values: Any) -> Array | None:
        """Return the values as an array, or None if they need the general path."""
        if type(values) is not list or len(values) > _FEW_ROWS:
            return None
        filled = []
        for value in values:
            if value is None and self._allows_null:
                filled.append(self._fill)
            elif type(value) not in self._python_types:
                return None
            elif self._is_text or self._min <= value <= self._max:
                filled.append(value)
            else:
                return None
        if not self._is_text:
            return np.array(filled, self._dtype)
        try:
            return pa.array(filled, _LARGE_STRING)
        except UnicodeError:  # a lone surrogate, which the general path explains
            return None


def read_with_inferred_types(
    request: Mapping[str, Any],
) -> tuple[TensorTable, list[SelectedColumn]]:
    """Return a request as a table with the types that Arrow infers, and its columns."""
    table = to_table(request)
    inputs = []
    for leaf in leaves_in(table.schema):
        if leaf.is_untyped:
            raise DataError(
                f"column {leaf.name!r} has only nulls or empty lists, so its type is unknown; "
                "make the pipeline with dataset=, which tells it the types"
            )
        inputs.append(
            SelectedColumn(leaf.path, leaf.field(), leaf.name, fill=None, is_masked=False)
        )
    columns = {}
    for column in inputs:
        converted = column.to_column(table)
        columns[column.batch_name] = _copy_to_host(converted.column)
    return TensorTable._unchecked(columns, table.num_rows), inputs


def _read_column(column: SelectedColumn, path: Path, values: Any) -> dict[str, Column]:
    """Convert one column of a request. Return it and its null masks, by their names in a batch."""
    name = path[0]
    field = column.field
    if type(values) is list and len(path) > 1:
        # Arrow cannot infer a map's type from Python values, so the leaf is picked out first.
        levels = field.depth + len(field.shape)
        values = [_extract_leaf(value, column, 1, levels) for value in values]
        path = (name,)
    data = _as_arrow(name, values, field)
    is_dense = column.stored is not None
    loaded, masks = column_from_arrow(data, path, field, column.fill, column.is_masked, is_dense)
    batch_names = [batch_field.name for batch_field in column.batch_fields()]
    return dict(zip(batch_names, map(_copy_to_host, [loaded, *masks]), strict=True))


def _extract_leaf(value: Any, column: SelectedColumn, step: int, levels: int) -> Any:
    """Follow the column's path from position `step`, keeping up to `levels` lists around the leaf.

    A struct is a dict. A map is a dict too, or a list of `(key, value)` tuples.
    """
    if value is None or step == len(column.path):
        return value
    name = column.path[step]
    if step in column.map_steps:
        if isinstance(value, Mapping):
            value = list(value.items())
        elif isinstance(value, tuple) and len(value) == 2:
            return _extract_leaf(value[_MAP_ENTRY.index(name)], column, step + 1, levels)
    elif isinstance(value, Mapping):
        return _extract_leaf(value.get(name), column, step + 1, levels)
    if not (levels and isinstance(value, list | tuple | np.ndarray)):
        raise DataError(
            f"column {column.path[0]!r} has {value!r:.60}, not a dict with the key {name!r}"
        )
    return [_extract_leaf(item, column, step, levels - 1) for item in value]


def _as_arrow(name: str, values: Any, field: Field) -> Any:
    """Convert a request's values to Arrow, or to a `DeviceColumn` if they are on a GPU."""
    if field.kind == "object":
        return to_table({name: values}, objects=[name])[name]
    if type(values) is list:
        with suppress(*_CONVERSION_ERRORS):  # `to_table` will explain
            return pa.chunked_array([pa.array(values)])
        if field.dtype == np.uint64:  # Arrow takes Python's integers for signed ones
            arrow_type = pa.uint64()
            for _ in range(field.depth + len(field.shape)):
                arrow_type = pa.large_list(arrow_type)
            with suppress(*_CONVERSION_ERRORS):
                return pa.chunked_array([pa.array(values, arrow_type)])
    return to_table({name: values})[name]


def _copy_to_host(column: Column) -> Column:
    """Return a writable copy on the host. Like a batch, it shares no memory with its source."""
    values, levels = unnest(column)
    if not isinstance(values, pa.Array):
        values = to_device(values, None).copy()
    return nest(values, [to_device(offsets, None).copy() for offsets in levels])
