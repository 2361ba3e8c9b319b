"""Parses JSON Lines with Arrow, and accepts the words `NaN` and `Infinity` that Python writes."""

from __future__ import annotations

import math
import re

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as arrow_json

_JSON_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
_INFINITY = rb"(?<![\w.+])Infinity(?![\w.])"


def read_json(data: bytes, schema: pa.Schema | None = None) -> pa.Table:
    """Parse JSON Lines into a table. If a schema is given, other columns are left out."""
    if b"NaN" in data:  # it stands for a missing value, in a column of any type
        data = _replace_outside_strings(data, b"NaN", b"null")
    try:
        return _read_with_arrow(data, schema)
    except pa.ArrowInvalid:
        if b"Infinity" not in data:
            raise
    # Newer versions of Arrow refuse the word, and any number that stood for it might be a value
    # too. So it is read once as 1 and once as 0: the infinities lie where the two differ.
    ones = _read_with_arrow(_replace_outside_strings(data, _INFINITY, b"1.0"), schema)
    zeros = _read_with_arrow(_replace_outside_strings(data, _INFINITY, b"0.0"), schema)
    columns = {
        name: _restore_infinities(ones[name].combine_chunks(), zeros[name].combine_chunks())
        for name in ones.column_names
    }
    return pa.table(columns) if columns else ones


def _read_with_arrow(data: bytes, schema: pa.Schema | None) -> pa.Table:
    return arrow_json.read_json(
        pa.BufferReader(data),
        arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        arrow_json.ParseOptions(
            explicit_schema=schema,
            newlines_in_values=False,
            unexpected_field_behavior="infer" if schema is None else "ignore",
        ),
    )


def _replace_outside_strings(data: bytes, pattern: bytes, replacement: bytes) -> bytes:
    # Strings are matched too, and put back as they are, so that nothing inside one can match.
    string_or_pattern = rb"(?P<string>%b)|%b" % (_JSON_STRING, pattern)
    return re.sub(string_or_pattern, lambda match: match["string"] or replacement, data)


def _restore_infinities(ones: pa.Array, zeros: pa.Array) -> pa.Array:
    """Return `ones`, with an infinity of the same sign wherever it differs from `zeros`."""
    if ones.equals(zeros):
        return ones
    if isinstance(ones, pa.StructArray):
        children = list(map(_restore_infinities, ones.flatten(), zeros.flatten()))
        return pa.StructArray.from_arrays(children, fields=list(ones.type), mask=ones.is_null())
    if isinstance(ones, pa.ListArray):
        values = _restore_infinities(ones.values, zeros.values)
        return pa.ListArray.from_arrays(ones.offsets, values, mask=ones.is_null())
    return pc.if_else(pc.equal(ones, zeros), ones, pc.multiply(ones, math.inf))
