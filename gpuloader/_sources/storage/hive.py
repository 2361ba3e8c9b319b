"""Hive partitions: a folder such as `day=3` gives the files in it a column."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from gpuloader._sources.storage.paths import FoundFiles

_NULL = "__HIVE_DEFAULT_PARTITION__"


class HiveKeys(NamedTuple):
    """A row for each file. `outer` names the columns that come only from above a search's root."""

    columns: dict[str, pa.Array]
    outer: set[str]

    def of(self, file: int) -> dict[str, pa.Scalar]:
        return {name: column[file] for name, column in self.columns.items()}


def keys_of(files: Sequence[FoundFiles]) -> HiveKeys:
    inner, rows = set[str](), []
    for file in files:
        above = file.store.names_in(file.root)
        below = _parsed(file.store.names_in(file.entry.path)[len(above) : -1])
        # An unbroken run only: `lr=0.1/data/` further up is no partition.
        rows.append(_parsed(list(takewhile(_is_key, reversed(above)))[::-1]) | below)
        inner.update(below)
    names = dict.fromkeys(name for row in rows for name in row)
    return HiveKeys(
        {name: _typed([row.get(name) for row in rows]) for name in names}, {*names} - inner
    )


def _is_key(folder: str) -> bool:
    return folder.find("=") > 0


def _parsed(folders: list[str]) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in filter(_is_key, folders))
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}


def _typed(texts: list[str | None]) -> pa.Array:
    """int64 if all are integers and no two spell the same one; or else strings."""
    spellings = {text for text in texts if text is not None}
    if all(re.fullmatch(r"-?[0-9]{1,19}", text) for text in spellings):
        numbers: dict[str | None, int] = {text: int(text) for text in spellings}
        distinct = set(numbers.values())
        if len(distinct) == len(spellings) and all(abs(each) < 2**63 for each in distinct):
            return pa.array(map(numbers.get, texts), pa.int64())
    return pa.array(texts, pa.string())


def with_keys(schema: pa.Schema, keys: Mapping[str, pa.Scalar]) -> pa.Schema:
    """A column in the file wins over a folder's of the same name."""
    for name, value in keys.items():
        if not schema.get_all_field_indices(name):
            schema = schema.append(pa.field(name, value.type))
    return schema
