"""Converts text between Arrow arrays, which the loader uses, and the objects that users see.

A column of other Python values is text too: each value travels as JSON.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError, one_line
from gpuloader._table.ragged import Array, Column, nest, unnest
from gpuloader._table.schema import Field


def text_type(field: Field) -> pa.DataType:
    """Return the Arrow type that a text column has inside the loader."""
    return pa.large_binary() if field.kind == "binary" else pa.large_string()


def text_buffers(text: pa.Array) -> tuple[Array, Array]:
    """View large strings or binary as bytes and offsets. The offsets need not start at 0."""
    if not len(text):
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    _, offsets, data = text.buffers()
    return (
        np.frombuffer(data or b"", np.uint8),
        np.frombuffer(offsets, np.int64, len(text) + 1, text.offset * 8),
    )


def text_from_buffers(
    arrow_type: pa.DataType, data: Array, offsets: Array, nulls: Array | None
) -> pa.Array:
    """Wrap bytes and their offsets as an Arrow array, without copying them."""
    validity = None
    if nulls is not None and nulls.any():
        _, validity = pa.array(~nulls).buffers()  # Arrow packs the bools into a bitmap
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(arrow_type, len(offsets) - 1, buffers)


def as_python(column: Column, field: Field) -> Column:
    """Convert a column of Arrow text to Python objects. Any other column is returned as it is."""
    values, offsets = unnest(column)
    if not isinstance(values, pa.Array):
        return column
    objects = values.to_numpy(zero_copy_only=False, writable=True)
    if field.kind == "object":
        try:
            parsed = (None if text is None else json.loads(text) for text in objects)
            objects = np.fromiter(parsed, object, len(objects))
        except json.JSONDecodeError as error:
            raise DataError(
                f"column {field.name!r} holds {error.doc[:40]!r}, which is not JSON; load it as "
                "str, not as object"
            ) from None
    return nest(objects, offsets)


def as_arrow(column: Column, field: Field) -> Column:
    """Convert a column of Python objects to Arrow text. Any other column is returned as it is."""
    values, offsets = unnest(column)
    if isinstance(values, pa.Array) or not field.is_text:
        return column
    if field.shape:
        raise DataError(f"column {field.name!r} is text with several axes; make it a Ragged")
    if field.kind == "object":
        return nest(to_json(values, field.name), offsets)
    try:
        return nest(pa.array(values, text_type(field)), offsets)
    except (pa.ArrowException, UnicodeError) as error:
        raise DataError(
            f"column {field.name!r} began as {field.kind}, but has other values too "
            f"({one_line(error)}); keep it to one type"
        ) from None


def to_json(values: Iterable[Any], column: str) -> pa.Array:
    """Encode each value as JSON. A value that would not decode to the same is an error."""
    texts = []
    for value in values:
        _require_json_value(value, column)
        texts.append(json.dumps(value, separators=(",", ":")))
    return pa.array(texts, pa.large_string())


def _require_json_value(value: Any, column: str) -> None:
    if type(value) is list:
        for item in value:
            _require_json_value(item, column)
    elif type(value) is dict and all(type(key) is str for key in value):
        for item in value.values():
            _require_json_value(item, column)
    elif not isinstance(value, str | int | float | None):
        raise DataError(
            f"column {column!r} holds {value!r:.60}, which JSON would not give back as it is; use "
            "None, bools, numbers, strings, lists, and dicts with string keys"
        )
