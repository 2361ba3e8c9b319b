"""The schema that NVTabular leaves beside its Parquet: tags, cardinalities and fixed lengths.

It is a `tensorflow_metadata` Schema, as JSON or as protobuf text. That package would bring pins of
its own, and few fields matter here, so the text form is read by a small parser.
"""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from gpuloader._base.errors import DataError, one_line
from gpuloader._sources.base import ColumnMetadata
from gpuloader._sources.storage.stores import Store

_NAMES = (".merlin/schema.json", "schema.pbtxt")
# Merlin takes each of these to mean the same as its parts together.
COMPOUND_TAGS = {
    "user_id": {"user", "id"},
    "item_id": {"item", "id"},
    "session_id": {"session", "id"},
    "text_tokenized": {"text", "tokenized"},
}
_TOKEN = re.compile(r"""#[^\r\n]*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+/-]+|[^\s,;:]""")
_CLOSERS = {"{": "}", "<": ">"}


def read_notes(store: Store, folder: str) -> dict[str, ColumnMetadata]:
    """From `folder` or the one above, where Merlin looks too. With no schema there are none."""
    folders = [folder] if store.is_http else [folder, os.path.dirname(folder)]
    for path in (f"{each}/{name}" for name in _NAMES for each in folders if each):
        if (entry := store.find(path)) is None or entry.is_folder or not entry.version:
            continue
        size = entry.version["size"]
        data = store.read(path, 0, size, size).data
        try:
            text = data.decode(json.detect_encoding(data))
            schema = json.loads(text) if path.endswith(".json") else _message(_tokens(text), None)
            return dict(map(_note, _each(schema, "feature")))
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise DataError(
                f"{store.describe(path)} is not a readable NVTabular schema ({one_line(error)}); "
                "mend it or move it away"
            ) from None
    return {}


def _note(feature: Any) -> tuple[str, ColumnMetadata]:
    name = _one(feature, "name")
    if not isinstance(name, str):
        raise ValueError("a feature has no name")
    tags = {tag.lower() for tag in _each(_one(feature, "annotation", {}), "tag")}
    domain = _one(feature, "int_domain", {})
    if str(_one(domain, "is_categorical")).lower() in ("true", "t", "1"):
        tags.add("categorical")
    tags.update(*(parts for compound, parts in COMPOUND_TAGS.items() if compound in tags))
    tags.update(compound for compound, parts in COMPOUND_TAGS.items() if parts <= tags)

    # The `cardinality` among the extra metadata is one too few in older versions.
    largest, counts = int(_one(domain, "max", 0)), _one(feature, "value_count", {})
    cardinality = largest + 1 if largest and "categorical" in tags else None
    shortest, longest = int(_one(counts, "min", 0)), int(_one(counts, "max", 0))
    return name, ColumnMetadata(
        frozenset(tags), cardinality, longest if 0 < shortest == longest else None
    )


def _each(message: Any, field: str) -> list[Any]:
    camel_case = re.sub(r"_(.)", lambda match: match[1].upper(), field)
    values = message.get(field, message.get(camel_case))
    return [] if values is None else values if isinstance(values, list) else [values]


def _one(message: Any, field: str, default: Any = None) -> Any:
    return (_each(message, field) or [default])[-1]


def _tokens(text: str) -> Iterator[str]:
    return (token for token in _TOKEN.findall(text) if not token.startswith("#"))


def _message(tokens: Iterator[str], closer: str | None) -> dict[str, list[Any]]:
    fields: dict[str, list[Any]] = {}
    values: list[Any] = []
    while (name := next(tokens, None)) != closer:
        if name is None:
            raise ValueError("it ends too soon")
        if name[0] in "\"'" and values:  # a string may go on in the next
            values[-1] += _value(name, tokens)
            continue
        if name == "[":  # an extension's name
            name = "".join(_until("]", tokens))
        elif not name.isidentifier():
            raise ValueError(f"{name!r} is not the name of a field")
        values = fields.setdefault(name, [])
        if (token := next(tokens, "")) == "[":
            values += (_value(each, tokens) for each in _until("]", tokens))
        else:
            values.append(_value(token, tokens))
    return fields


def _until(closer: str, tokens: Iterator[str]) -> Iterator[str]:
    return iter(lambda: next(tokens, closer), closer)


def _value(token: str, tokens: Iterator[str]) -> Any:
    if token in _CLOSERS:
        return _message(tokens, _CLOSERS[token])
    if len(token) > 1 and token[0] in "\"'":
        # An escape stands for a byte, of UTF-8 in all the fields that matter.
        raw = codecs.decode(token[1:-1].encode(), "unicode_escape").encode("latin-1")
        return raw.decode(errors="replace")
    if not re.match(r"[\w.+-]", token):
        raise ValueError(f"{token!r} is not a value" if token else "it ends too soon")
    return token
