"""Converts rows that are Python objects into Arrow tables."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._table import Array, Ragged
from gpuloader._table.checking import validate_ragged_columns
from gpuloader._table.dataframes import to_table


def rows_to_table(rows: Sequence[Any], object_columns: Collection[str]) -> pa.Table:
    """Return a table of the rows, with a null for each value that a row lacks.

    `object_columns` names the columns that may hold any Python values.
    """
    mappings = list(map(row_as_mapping, rows))
    keys = dict.fromkeys(key for row in mappings for key in row)
    columns = {}
    for key in keys:
        name = str(key)
        values = [row.get(key) for row in mappings]
        columns[name] = values if key in object_columns else _values_to_column(name, values)
    return to_table(columns, object_columns)


def row_as_mapping(row: Any) -> Mapping[Any, Any]:
    """Return a row's values by name, or by position if it is a plain tuple."""
    if isinstance(row, Mapping):
        return row
    if hasattr(row, "_asdict"):
        return row._asdict()
    if dataclasses.is_dataclass(row):
        return {field.name: getattr(row, field.name) for field in dataclasses.fields(row)}
    if isinstance(row, tuple):
        return dict(enumerate(row))
    return {"value": row}


def _values_to_column(name: str, values: list[Any]) -> Array | Ragged | list[Any]:
    """Return one column's values in a form that `to_table` takes.

    Arrays of one shape make a dense column, and arrays that differ only in their first axis make a
    list column. Anything else is left to Arrow as Python objects.
    """
    # PIL's images, which have `getbands`, count as arrays.
    are_arrays = all(hasattr(value, "__array__") or hasattr(value, "getbands") for value in values)
    if not are_arrays:
        return [
            _ragged_to_lists(name, value) if isinstance(value, Ragged) else value
            for value in values
        ]

    arrays = list(map(np.asarray, values))
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:  # to join several dtypes, NumPy might round
        shapes = {array.shape for array in arrays}
        if len(shapes) == 1:
            return np.stack(arrays)
        ranks_and_item_shapes = {(len(shape), shape[1:]) for shape in shapes}
        if len(ranks_and_item_shapes) == 1:
            offsets = np.cumsum([0, *map(len, arrays)])
            return Ragged(np.concatenate(arrays), offsets)
    return [array.tolist() for array in arrays]


def _ragged_to_lists(name: str, value: Ragged) -> list[list[Any]]:
    return validate_ragged_columns({name: value})[name].tolist()
