"""Parquet files, local or remote. Each row group is a partition."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError, error_context
from gpuloader._base.workers import Background, no_background
from gpuloader._sources.base import BaseSource, ColumnMetadata, Sizes
from gpuloader._sources.parquet.footers import FileSchema, ParquetFile
from gpuloader._sources.parquet.ranges import RangeReader
from gpuloader._sources.parquet.row_group import RowGroup
from gpuloader._sources.parquet.thrift import Chunks
from gpuloader._sources.pieces import has_null_values
from gpuloader._sources.storage.hive import with_keys
from gpuloader._table import Array, Field, Path

_NULL_SEARCH_ROWS = 1 << 12


class LayoutGroup(NamedTuple):
    """The row groups of all the files that have one layout."""

    layout: FileSchema
    partitions: Array
    chunks: Chunks


class ParquetSource(BaseSource):
    def __init__(
        self,
        files: list[ParquetFile],
        notes: Mapping[str, ColumnMetadata],
        optional: set[str],
        stacks: list[LayoutGroup] | None = None,
    ) -> None:
        self.files = files
        self.row_groups = _row_groups(files)
        self.partition_rows = [file.rows[index] for file, index in self.row_groups]
        self.stacks = stacks_by_layout(files) if stacks is None else stacks
        self._distinct = self._find_schemas()
        self.schema = next(iter(self._distinct.values()))
        self.notes, self.optional = notes, optional
        self.is_remote = any(file.store.is_remote for file in files)
        self._shared: Mapping[int, RangeReader] = {}
        self._copies: Mapping[int, ParquetFile] = {}
        self._needed: dict[str, set[Path]] = {}
        self._microseconds: Collection[str] = ()

    def _find_schemas(self) -> dict[str, pa.Schema]:
        return _distinct_schemas(self.files, self.stacks)

    def read(self, partition: int, columns: list[str]) -> pa.Table:
        return next(self.stream(partition, columns, self.partition_rows[partition]))

    def stream(self, partition: int, columns: list[str], rows: int) -> Iterator[pa.Table]:
        return self.pieces(partition, columns, rows, no_background)

    def count_files(self) -> int:
        return len(self.files)

    def describe(self, partition: int | None = None) -> str:
        return (self.files[0] if partition is None else self.row_groups[partition][0]).name

    def pieces(
        self, partition: int, columns: list[str], rows: int, background: Background
    ) -> Iterator[Any]:
        file, index = self.place_of(partition)
        stored = self.slots_to_read(partition, columns)
        row_group = RowGroup(file, index, stored, rows, background, self._shared.get(partition))
        return row_group.tables(columns, self._microseconds)

    def slots_to_read(self, partition: int, columns: list[str]) -> dict[str, list[int]]:
        leaves = self.row_groups[partition][0].layout.leaves
        return {name: self._to_read(name, leaves[name]) for name in columns if name in leaves}

    def sharing(self, readers: Mapping[int, RangeReader]) -> ParquetSource:
        """The same data, with these partitions' bytes taken from readers that have them."""
        source = copy.copy(self)
        source._shared = readers
        return source

    def with_copy(self, partition: int, file: ParquetFile) -> ParquetSource:
        """The same data, with this partition's bytes taken from a copy of its file."""
        source = copy.copy(self)
        source._copies = {partition: file}
        return source

    def place_of(self, partition: int) -> tuple[ParquetFile, int]:
        """The file to read it from, and its number there."""
        file, index = self.row_groups[partition]
        return self._copies.get(partition, file), index

    def seek_bytes(self, paths: Sequence[Path], codecs: Collection[int]) -> Array:
        """For each partition, about what is decompressed in vain for a slice of these leaves.

        Only chunks with one of the `codecs` can be entered in the middle.
        """
        wasted = np.zeros(len(self.partition_rows))
        for layout, partitions, chunks in self.stacks:
            slots = [layout.slots[path] for path in paths if path in layout.slots]
            is_seekable = np.isin(chunks.codec[:, slots], list(codecs))
            sizes = np.where(is_seekable, chunks.seek_bytes[:, slots], chunks.page_bytes[:, slots])
            wasted[partitions] = sizes.sum(axis=1, dtype=float)
        return wasted

    def _to_read(self, name: str, leaves: Mapping[int, Any]) -> list[int]:
        if len(leaves) == 1 or name not in self._needed:
            return list(leaves)
        needed = self._needed[name]
        if (name,) in needed:  # all of it
            return list(leaves)
        here = [index for index, leaf in leaves.items() if leaf.path in needed and leaf.separable]
        # If this file lacks a field, the others still give the lengths of the lists around it.
        return here if len(here) == len(needed) else list(leaves)

    def narrow(self, leaves: Collection[Path], microseconds: Collection[str]) -> None:
        needed = defaultdict(set)
        for path in leaves:
            needed[path[0]].add(path)
        self._needed, self._microseconds = dict(needed), microseconds

    def sizes(self, path: Path, field: Field) -> Sizes:
        values = np.array(self.partition_rows, np.int64)
        text_bytes = np.zeros(len(values), np.int64)
        for layout, partitions, chunks in self.stacks:
            if (slot := layout.slots.get(path)) is not None:
                values[partitions] = chunks.values[:, slot]
                text_bytes[partitions] = chunks.text_bytes[:, slot]
        return Sizes(values, text_bytes)

    def with_nulls(self, path: Path, field: Field) -> Iterable[int]:
        return self.with_nulls_among(path, field, lambda partition: True)

    def with_nulls_among(
        self, path: Path, field: Field, is_wanted: Callable[[int], bool]
    ) -> Iterator[int]:
        """A footer's count only says where to look. After one false count, its file is passed."""
        miscounted: set[ParquetFile] = set()
        for partition in filter(is_wanted, self._said_to_have_nulls(path, field)):
            file, _ = self.row_groups[partition]
            if file in miscounted or not self.partition_rows[partition]:
                continue
            if path not in file.layout.slots or self._reads_a_null(partition, path, field):
                yield partition
            else:
                miscounted.add(file)

    def _reads_a_null(self, partition: int, path: Path, field: Field) -> bool:
        with error_context(self.describe(partition)):
            tables = self.stream(partition, [path[0]], _NULL_SEARCH_ROWS)
            chunks = (chunk for table in tables for chunk in table[path[0]].chunks)
            return any(has_null_values(chunk, path, field.depth) for chunk in chunks)

    def _said_to_have_nulls(self, path: Path, field: Field) -> list[int]:
        has_nulls = np.zeros(len(self.row_groups), bool)
        for layout, partitions, chunks in self.stacks:
            slot = layout.slots.get(path)
            if slot is None and not field.is_list:
                keys = (self.row_groups[partition][0].keys for partition in partitions.tolist())
                has_nulls[partitions] = [
                    path[0] not in each or not each[path[0]].is_valid for each in keys
                ]
            elif slot is None or layout.physical[slot].max_def_level == 0:
                continue
            elif not field.is_list:
                has_nulls[partitions] = chunks.nulls[:, slot] != 0
            else:
                leaf = layout.leaves[path[0]][slot]
                if leaf.nullable and len(leaf.levels) >= field.depth:
                    has_nulls[partitions] = chunks.null_items[:, slot] != 0
        return has_nulls.nonzero()[0].tolist()

    def state_fingerprint(self) -> Iterable[bytes]:
        # Only keys in use, since the others may be of folders that the data has been moved out of.
        for file in self.files:
            keys = [(name, key.as_py()) for name, key in file.keys.items() if name in self._needed]
            yield file.digest + repr(keys).encode()

    def fingerprint(self) -> Iterable[Any] | None:
        # A footer can stay the same while values change.
        return [
            *self.state_fingerprint(),
            *(repr(sorted(f.version.items())).encode() for f in self.files),
        ]

    def with_files(self, replace: Callable[[Any], Any]) -> BaseSource | None:
        source = copy.copy(self)
        source.files = [replace(file) if file.store.is_remote else file for file in self.files]
        source.row_groups = _row_groups(source.files)
        return source if self.is_remote else None

    def verdicts(self) -> Sequence[bool | None]:
        return [each for file in self.files for each in file.verdicts or [None] * len(file.rows)]

    def schemas(self) -> Mapping[str, pa.Schema]:
        return self._distinct


def _row_groups(files: list[ParquetFile]) -> list[tuple[ParquetFile, int]]:
    return [(file, index) for file in files for index in range(len(file.rows))]


def stacks_by_layout(files: list[ParquetFile]) -> list[LayoutGroup]:
    members, first = defaultdict(list), 0
    for file in files:
        members[file.layout].append((file, range(first, first + len(file.rows))))
        first += len(file.rows)
    stacks = []
    for layout, listed in members.items():
        table, done = np.concatenate([file.chunk_table for file, _ in listed], axis=1), 0
        for file, partitions in listed:  # so that the numbers are held once
            file.chunk_table, done = table[:, done : done + len(partitions)], done + len(partitions)
        indices = np.array([index for _, partitions in listed for index in partitions], np.int64)
        stacks.append(LayoutGroup(layout, indices, Chunks(*table)))
    return stacks


def _distinct_schemas(files: list[ParquetFile], stacks: list[LayoutGroup]) -> dict[str, pa.Schema]:
    """Writers guess the type of what holds no value, so that counts only if there is no other."""
    firsts: dict[Any, tuple[ParquetFile, frozenset[str]]] = {}
    with_vacancies = {
        layout for layout, _, chunks in stacks if (chunks.nulls == chunks.values).any()
    }
    for file in [file for file in files if any(file.rows)] or files:
        layout, vacant = file.layout, frozenset[str]()
        if layout in with_vacancies or not file.rows:
            is_vacant = layout.is_flat & (file.chunks.nulls == file.chunks.values).all(axis=0)
            paths = compress(layout.slots, is_vacant.tolist())
            vacant = frozenset(path[0] for path in paths if len(path) == 1)
        firsts.setdefault((id(file.layout), vacant), (file, vacant))
    filled = {
        name for file, vacant in firsts.values() for name in file.layout.leaves.keys() - vacant
    }
    schemas: dict[str, pa.Schema] = {}
    seen: set[str] = set()
    for file, vacant in firsts.values():
        schema, untyped = file.layout.schema, vacant & filled
        if untyped:
            fields = [f.with_type(pa.null()) if f.name in untyped else f for f in schema]
            schema = pa.schema(fields, schema.metadata)
        if schemas and set(schema.names).isdisjoint(seen):
            raise DataError(
                f"{file.name} shares no column with {next(iter(schemas))}; load them separately"
            )
        seen.update(schema.names)
        schemas[file.name] = with_keys(schema, file.keys)
    return schemas
