"""Hive partitions: a folder such as `day=3` gives the files in it a column."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from gpuloader._sources.storage.paths import FoundFile

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,19}")


class HiveKeys(NamedTuple):
    """The columns that Hive folders give to a list of files.

    Attributes:
        columns: The values of each column, one for each file.
        outer: The columns that come only from folders at or above the root of a search.
    """

    columns: dict[str, pa.Array]
    outer: set[str]

    def of(self, file: int) -> dict[str, pa.Scalar]:
        """Return the values for the file with this index."""
        return {name: column[file] for name, column in self.columns.items()}


def parse_hive_keys(files: Sequence[FoundFile]) -> HiveKeys:
    """Parse the Hive folders in the files' paths. A key that a file lacks is null for it."""
    keys_by_file = []
    inner_names: set[str] = set()
    for file in files:
        outer_folders = file.store.names_in(file.root)
        inner_folders = file.store.names_in(file.entry.path)[len(outer_folders) : -1]
        # Above the root, only an unbroken run counts: `lr=0.1/data/` is no Hive partition.
        outer_run = list(takewhile(_is_hive_folder, reversed(outer_folders)))
        outer_run.reverse()
        inner_keys = _parse_folders(inner_folders)
        keys_by_file.append(_parse_folders(outer_run) | inner_keys)
        inner_names.update(inner_keys)
    names = dict.fromkeys(name for keys in keys_by_file for name in keys)
    columns = {name: _to_array([keys.get(name) for keys in keys_by_file]) for name in names}
    return HiveKeys(columns, outer=set(names) - inner_names)


def _is_hive_folder(name: str) -> bool:
    return name.find("=") > 0


def _parse_folders(folders: list[str]) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in filter(_is_hive_folder, folders))
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}


def _to_array(texts: list[str | None]) -> pa.Array:
    """Return the values as int64 if that loses nothing, and otherwise as strings."""
    spellings = {text for text in texts if text is not None}
    if all(map(_INTEGER.fullmatch, spellings)):
        number_of: dict[str | None, int] = {text: int(text) for text in spellings}
        numbers = set(number_of.values())
        are_distinct = len(numbers) == len(spellings)  # unlike `7` and `07`
        if are_distinct and all(abs(number) < 2**63 for number in numbers):
            return pa.array(map(number_of.get, texts), pa.int64())
    return pa.array(texts, pa.string())


def with_hive_keys(schema: pa.Schema, keys: Mapping[str, pa.Scalar]) -> pa.Schema:
    """Return a file's schema plus its Hive keys. A stored column wins over a key of its name."""
    for name, value in keys.items():
        if not schema.get_all_field_indices(name):
            schema = schema.append(pa.field(name, value.type))
    return schema
