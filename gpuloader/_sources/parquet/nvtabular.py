"""The schema that NVTabular leaves beside its Parquet: tags, cardinalities and fixed lengths.

It is a `tensorflow_metadata` Schema, as JSON or as protobuf text. That package would bring version
pins of its own, and few fields matter here, so the text form is read by a small parser.
"""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from gpuloader._base.errors import DataError, one_line
from gpuloader._sources.base import ColumnMetadata
from gpuloader._sources.storage.stores import Store

_SCHEMA_FILES = (".merlin/schema.json", "schema.pbtxt")
# Merlin takes each of these to mean the same as its parts together.
COMPOUND_TAGS = {
    "user_id": {"user", "id"},
    "item_id": {"item", "id"},
    "session_id": {"session", "id"},
    "text_tokenized": {"text", "tokenized"},
}
_TOKEN = re.compile(
    r"""
    \#[^\r\n]*              # a comment
    | "(?:[^"\\\n]|\\.)*"   # a string, in either kind of quotes
    | '(?:[^'\\\n]|\\.)*'
    | [\w.+/-]+             # a name or a number
    | [^\s,;:]              # any other character, except the separators
    """,
    re.VERBOSE,
)
_QUOTES = "\"'"
_CLOSING_BRACKETS = {"{": "}", "<": ">"}

# A protobuf message, by field name. From text, every value is a list, as if each were repeated.
_Message: TypeAlias = dict[str, Any]


def read_column_metadata(store: Store, folder: str) -> dict[str, ColumnMetadata]:
    """Read the schema in `folder`, or in its parent, where Merlin looks too. It may be absent."""
    folders = [folder] if store.is_http else [folder, os.path.dirname(folder)]
    paths = [f"{parent}/{name}" for name in _SCHEMA_FILES for parent in folders if parent]
    for path in paths:
        entry = store.find(path)
        if entry is None or entry.is_folder or not entry.version:
            continue
        size = entry.version["size"]
        data = store.read(path, 0, size, size).data
        try:
            return _parse_schema(data, is_json=path.endswith(".json"))
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise DataError(
                f"{store.describe(path)} is not a readable NVTabular schema ({one_line(error)}); "
                "mend it or move it away"
            ) from None
    return {}


def _parse_schema(data: bytes, is_json: bool) -> dict[str, ColumnMetadata]:
    text = data.decode(json.detect_encoding(data))
    schema = json.loads(text) if is_json else _parse_message(_tokenize(text), None)
    columns = {}
    for feature in _repeated_field(schema, "feature"):
        name = _single_field(feature, "name")
        if not isinstance(name, str):
            raise ValueError("a feature has no name")
        columns[name] = _metadata_of(feature)
    return columns


def _metadata_of(feature: _Message) -> ColumnMetadata:
    annotation = _single_field(feature, "annotation", {})
    tags = {tag.lower() for tag in _repeated_field(annotation, "tag")}
    domain = _single_field(feature, "int_domain", {})
    if str(_single_field(domain, "is_categorical")).lower() in ("true", "t", "1"):
        tags.add("categorical")
    for compound, parts in COMPOUND_TAGS.items():
        if compound in tags:
            tags |= parts
    for compound, parts in COMPOUND_TAGS.items():
        if parts <= tags:
            tags.add(compound)

    # The `cardinality` among the extra metadata is one too few in older versions.
    largest = int(_single_field(domain, "max", 0))
    cardinality = largest + 1 if largest and "categorical" in tags else None

    value_count = _single_field(feature, "value_count", {})
    shortest = int(_single_field(value_count, "min", 0))
    longest = int(_single_field(value_count, "max", 0))
    fixed_length = longest if 0 < shortest == longest else None
    return ColumnMetadata(frozenset(tags), cardinality, fixed_length)


def _repeated_field(message: _Message, field: str) -> list[Any]:
    """Return all the values of a field, whose name JSON may spell in camel case."""
    camel_case = re.sub(r"_(.)", lambda match: match[1].upper(), field)
    values = message.get(field, message.get(camel_case))
    if values is None:
        return []
    return values if isinstance(values, list) else [values]


def _single_field(message: _Message, field: str, default: Any = None) -> Any:
    """Return the value of a field. If it has several, the last one counts."""
    values = _repeated_field(message, field)
    return values[-1] if values else default


def _tokenize(text: str) -> Iterator[str]:
    return (token for token in _TOKEN.findall(text) if not token.startswith("#"))


def _parse_message(tokens: Iterator[str], closing_bracket: str | None) -> _Message:
    """Parse fields up to `closing_bracket`, or to the end of the text if that is None."""
    fields: _Message = {}
    values: list[Any] = []  # of the latest field
    while (token := next(tokens, None)) != closing_bracket:
        if token is None:
            raise ValueError("it ends too soon")
        if token[0] in _QUOTES and values:  # adjacent strings are one string
            values[-1] += _parse_value(token, tokens)
            continue
        if token == "[":  # an extension's name
            name = "".join(_tokens_until("]", tokens))
        elif token.isidentifier():
            name = token
        else:
            raise ValueError(f"{token!r} is not the name of a field")

        values = fields.setdefault(name, [])
        token = next(tokens, "")
        if token == "[":
            values.extend(_parse_value(item, tokens) for item in _tokens_until("]", tokens))
        else:
            values.append(_parse_value(token, tokens))
    return fields


def _tokens_until(closing_bracket: str, tokens: Iterator[str]) -> Iterator[str]:
    for token in tokens:
        if token == closing_bracket:
            return
        yield token


def _parse_value(token: str, tokens: Iterator[str]) -> _Message | str:
    """Parse the value that begins with `token`. Numbers and booleans stay text."""
    if token in _CLOSING_BRACKETS:
        return _parse_message(tokens, _CLOSING_BRACKETS[token])
    if len(token) > 1 and token[0] in _QUOTES:
        # An escape stands for a byte, of UTF-8 in all the fields that matter.
        raw = codecs.decode(token[1:-1].encode(), "unicode_escape").encode("latin-1")
        return raw.decode(errors="replace")
    if not token:
        raise ValueError("it ends too soon")
    if not re.match(r"[\w.+-]", token):
        raise ValueError(f"{token!r} is not a value")
    return token
