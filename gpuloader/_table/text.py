"""Text is an Arrow array on its way through the loader, and Python objects once a user sees it.

A column of other Python values is text too: each value travels as JSON.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError, one_line
from gpuloader._table.ragged import Array, Column, nested, unnested
from gpuloader._table.schema import Field


def text_type(field: Field) -> pa.DataType:
    return pa.large_binary() if field.kind == "binary" else pa.large_string()


def bytes_of(text: pa.Array) -> tuple[Array, Array]:
    """Bytes, and offsets into them that need not start at 0."""
    if not len(text):
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    _, offsets, data = text.buffers()
    return (
        np.frombuffer(data or b"", np.uint8),
        np.frombuffer(offsets, np.int64, len(text) + 1, text.offset * 8),
    )


def text_from(kind: pa.DataType, data: Array, offsets: Array, nulls: Array | None) -> pa.Array:
    validity = pa.array(~nulls).buffers()[1] if nulls is not None and nulls.any() else None
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(kind, len(offsets) - 1, buffers)


def as_python(column: Column, field: Field) -> Column:
    values, offsets = unnested(column)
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
    return nested(objects, offsets)


def as_arrow(column: Column, field: Field) -> Column:
    values, offsets = unnested(column)
    if isinstance(values, pa.Array) or not field.is_text:
        return column
    if field.shape:
        raise DataError(f"column {field.name!r} is text with several axes; make it a Ragged")
    if field.kind == "object":
        return nested(to_json(values, field.name), offsets)
    try:
        return nested(pa.array(values, text_type(field)), offsets)
    except (pa.ArrowException, UnicodeError) as error:
        raise DataError(
            f"column {field.name!r} began as {field.kind}, but has other values too "
            f"({one_line(error)}); keep it to one type"
        ) from None


def to_json(values: Iterable[Any], column: str) -> pa.Array:
    """Refuses what would not come back as it is."""
    texts = [json.dumps(_checked(value, column), separators=(",", ":")) for value in values]
    return pa.array(texts, pa.large_string())


def _checked(value: Any, column: str) -> Any:
    if type(value) is list or (type(value) is dict and all(type(key) is str for key in value)):
        for item in value.values() if type(value) is dict else value:
            _checked(item, column)
    elif not isinstance(value, str | int | float | None):
        raise DataError(
            f"column {column!r} holds {value!r:.60}, which JSON would not give back as it is; use "
            "None, bools, numbers, strings, lists, and dicts with string keys"
        )
    return value
