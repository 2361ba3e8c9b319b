"""The source for Parquet files, local or remote."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError, error_context
from gpuloader._base.workers import Background, no_background
from gpuloader._sources.base import BaseSource, ColumnMetadata, Sizes
from gpuloader._sources.parquet.footers import FileSchema, ParquetFile
from gpuloader._sources.parquet.ranges import RangeReader
from gpuloader._sources.parquet.row_group import ArrowRowGroupReader
from gpuloader._sources.parquet.thrift import ChunkMetadata
from gpuloader._sources.pieces import has_null_values
from gpuloader._sources.storage.hive import with_hive_keys
from gpuloader._table import Array, Field, Leaf, Path

_NULL_SEARCH_ROWS = 1 << 12


class LayoutGroup(NamedTuple):
    """The row groups of all the files that have one layout.

    `partitions` has their numbers in the source, in the order in which `chunks` has them.
    """

    layout: FileSchema
    partitions: Array
    chunks: ChunkMetadata


class ParquetSource(BaseSource):
    """Parquet files whose footers have been read. Each row group is a partition.

    `row_groups` has each partition's file, and the row group's index in that file.
    """

    def __init__(
        self,
        files: list[ParquetFile],
        column_metadata: Mapping[str, ColumnMetadata],
        optional_columns: set[str],
        groups: list[LayoutGroup] | None = None,
    ) -> None:
        self.files = files
        self.row_groups = _list_row_groups(files)
        self.partition_rows = [file.rows[index] for file, index in self.row_groups]
        self.layout_groups = group_by_layout(files) if groups is None else groups
        self._distinct_schemas = self._find_schemas()
        self.schema = next(iter(self._distinct_schemas.values()))
        self.column_metadata = column_metadata
        self.optional_columns = optional_columns
        self.is_remote = any(file.store.is_remote for file in files)
        self._range_readers: Mapping[int, RangeReader] = {}  # by partition
        self._local_copies: Mapping[int, ParquetFile] = {}  # by partition
        self._needed: dict[str, set[Path]] = {}  # the leaves that are loaded, by column
        self._microsecond_columns: Collection[str] = ()

    def _find_schemas(self) -> dict[str, pa.Schema]:
        return _find_distinct_schemas(self.files, self.layout_groups)

    def schemas(self) -> Mapping[str, pa.Schema]:
        return self._distinct_schemas

    def count_files(self) -> int:
        return len(self.files)

    def describe(self, partition: int | None = None) -> str:
        if partition is None:
            return self.files[0].name
        file, _ = self.row_groups[partition]
        return file.name

    def read(self, partition: int, columns: list[str]) -> pa.Table:
        return next(self.stream(partition, columns, self.partition_rows[partition]))

    def stream(self, partition: int, columns: list[str], rows: int) -> Iterator[pa.Table]:
        return self.pieces(partition, columns, rows, no_background)

    def pieces(
        self, partition: int, columns: list[str], rows: int, background: Background
    ) -> Iterator[pa.Table]:
        file, index = self.locate_row_group(partition)
        slots_by_column = self.slots_to_read(partition, columns)
        range_reader = self._range_readers.get(partition)
        reader = ArrowRowGroupReader(file, index, slots_by_column, rows, background, range_reader)
        return reader.read_pieces(columns, self._microsecond_columns)

    def locate_row_group(self, partition: int) -> tuple[ParquetFile, int]:
        """Return the file or local copy to read a partition from, and its row group's index."""
        file, index = self.row_groups[partition]
        return self._local_copies.get(partition, file), index

    def set_read_hints(self, leaves: Collection[Path], microseconds: Collection[str]) -> None:
        """Record what the dataset will read, once its columns are chosen.

        Only `leaves` will be needed. `microseconds` names the columns of times that need not be
        read in nanoseconds.
        """
        needed = defaultdict(set)
        for path in leaves:
            needed[path[0]].add(path)
        self._needed = dict(needed)
        self._microsecond_columns = microseconds

    def slots_to_read(self, partition: int, columns: list[str]) -> dict[str, list[int]]:
        """Return the leaves to read, for each of these columns that the partition's file stores."""
        file, _ = self.row_groups[partition]
        leaves = file.layout.leaves
        return {name: self._needed_slots(name, leaves[name]) for name in columns if name in leaves}

    def _needed_slots(self, name: str, leaves: Mapping[int, Leaf]) -> list[int]:
        """Return the slots of a column's needed leaves, or all if those cannot be read alone."""
        if len(leaves) == 1 or name not in self._needed:
            return list(leaves)
        needed = self._needed[name]
        if (name,) in needed:  # the whole column
            return list(leaves)
        slots = [slot for slot, leaf in leaves.items() if leaf.path in needed and leaf.separable]
        # If this file lacks a field, the others still give the lengths of the lists around it.
        return slots if len(slots) == len(needed) else list(leaves)

    def with_range_readers(self, readers: Mapping[int, RangeReader]) -> ParquetSource:
        """Return a copy that takes these partitions' bytes from readers that already have them."""
        source = copy.copy(self)
        source._range_readers = readers
        return source

    def with_local_copy(self, partition: int, file: ParquetFile) -> ParquetSource:
        """Return a copy that takes this partition's bytes from a local copy of its file."""
        source = copy.copy(self)
        source._local_copies = {partition: file}
        return source

    def with_remote_files(self, replace: Callable[[ParquetFile], ParquetFile]) -> ParquetSource:
        """Return a copy that reads each remote file through `replace(file)`."""
        source = copy.copy(self)
        source.files = [replace(file) if file.store.is_remote else file for file in self.files]
        source.row_groups = _list_row_groups(source.files)
        return source

    def seek_bytes(self, paths: Sequence[Path], codecs: Collection[int]) -> Array:
        """Estimate, for each partition, the bytes decompressed in vain for a slice of these leaves.

        Only a chunk with one of the `codecs` can be entered in the middle. Any other counts whole.
        """
        wasted = np.zeros(len(self.partition_rows))
        for layout, partitions, chunks in self.layout_groups:
            slots = [layout.slots[path] for path in paths if path in layout.slots]
            is_seekable = np.isin(chunks.codec[:, slots], list(codecs))
            sizes = np.where(is_seekable, chunks.seek_bytes[:, slots], chunks.page_bytes[:, slots])
            wasted[partitions] = sizes.sum(axis=1, dtype=float)
        return wasted

    def sizes(self, path: Path, field: Field) -> Sizes:
        values = np.array(self.partition_rows, np.int64)
        text_bytes = np.zeros(len(values), np.int64)
        for layout, partitions, chunks in self.layout_groups:
            slot = layout.slots.get(path)
            if slot is not None:
                values[partitions] = chunks.values[:, slot]
                text_bytes[partitions] = chunks.text_bytes[:, slot]
        return Sizes(values, text_bytes)

    def partitions_with_nulls(
        self, path: Path, field: Field, is_wanted: Callable[[int], bool]
    ) -> Iterator[int]:
        """Yield the wanted partitions in which a leaf is known to have null values.

        A footer's null count only says where to look, and the row group is read to make sure. Once
        a count has proved false, the rest of that file is skipped.
        """
        miscounted: set[ParquetFile] = set()
        for partition in filter(is_wanted, self._partitions_reporting_nulls(path, field)):
            file, _ = self.row_groups[partition]
            if file in miscounted or not self.partition_rows[partition]:
                continue
            if path not in file.layout.slots or self._contains_null(partition, path, field):
                yield partition
            else:
                miscounted.add(file)

    def _contains_null(self, partition: int, path: Path, field: Field) -> bool:
        """Read a partition up to the leaf's first null value, and return whether there is one."""
        name = path[0]
        with error_context(self.describe(partition)):
            tables = self.stream(partition, [name], _NULL_SEARCH_ROWS)
            arrays = (array for table in tables for array in table[name].chunks)
            return any(has_null_values(array, path, field.depth) for array in arrays)

    def _partitions_reporting_nulls(self, path: Path, field: Field) -> list[int]:
        """Return the partitions in which a leaf has null values, going by the metadata alone."""
        name = path[0]
        has_nulls = np.zeros(len(self.row_groups), bool)
        for layout, partitions, chunks in self.layout_groups:
            slot = layout.slots.get(path)
            if slot is None:
                if not field.is_list:  # a list that is absent has no values
                    has_nulls[partitions] = self._lacks_hive_key(partitions, name)
            elif layout.physical[slot].max_def_level == 0:
                continue  # a required leaf
            elif not field.is_list:
                has_nulls[partitions] = chunks.nulls[:, slot] != 0
            else:
                leaf = layout.leaves[name][slot]
                if leaf.nullable and len(leaf.levels) >= field.depth:
                    has_nulls[partitions] = chunks.null_items[:, slot] != 0
        return has_nulls.nonzero()[0].tolist()

    def _lacks_hive_key(self, partitions: Array, name: str) -> list[bool]:
        """Return, for each of these partitions, whether the Hive key `name` is absent or null."""
        row_groups = map(self.row_groups.__getitem__, partitions.tolist())
        return [name not in file.keys or not file.keys[name].is_valid for file, _ in row_groups]

    def state_fingerprint(self) -> Iterable[bytes]:
        # Only Hive keys that are loaded count. The others may come from folders that the data has
        # since been moved out of.
        for file in self.files:
            keys = [(name, key.as_py()) for name, key in file.keys.items() if name in self._needed]
            yield file.digest + repr(keys).encode()

    def fingerprint(self) -> Iterable[bytes] | None:
        # A footer can stay the same while values change, so the files' versions count too.
        versions = [repr(sorted(file.version.items())).encode() for file in self.files]
        return [*self.state_fingerprint(), *versions]

    def pruning_results(self) -> Sequence[bool | None]:
        """Return what metadata shows about the filter that the source was opened with.

        For each partition, True means that the filter keeps every row, False that it keeps none,
        and None that it is unknown. `FilteredSource` reads only the unknown ones to count rows.
        """
        results: list[bool | None] = []
        for file in self.files:
            results += file.pruning_results or [None] * len(file.rows)
        return results


def _list_row_groups(files: list[ParquetFile]) -> list[tuple[ParquetFile, int]]:
    return [(file, index) for file in files for index in range(len(file.rows))]


def group_by_layout(files: list[ParquetFile]) -> list[LayoutGroup]:
    """Group the row groups of these files by layout, with one chunk table for each group."""
    files_by_layout: dict[FileSchema, list[ParquetFile]] = defaultdict(list)
    partitions_by_layout: dict[FileSchema, list[int]] = defaultdict(list)
    start = 0
    for file in files:
        stop = start + len(file.rows)
        files_by_layout[file.layout].append(file)
        partitions_by_layout[file.layout] += range(start, stop)
        start = stop

    groups = []
    for layout, members in files_by_layout.items():
        table = np.concatenate([file.chunk_table for file in members], axis=1)
        share_chunk_table(members, table)
        partitions = np.array(partitions_by_layout[layout], np.int64)
        groups.append(LayoutGroup(layout, partitions, ChunkMetadata(*table)))
    return groups


def share_chunk_table(files: list[ParquetFile], table: Array) -> None:
    """Give each file a view of its row groups in `table`, so that the numbers are held once."""
    start = 0
    for file in files:
        stop = start + len(file.rows)
        file.chunk_table = table[:, start:stop]
        start = stop


def _find_distinct_schemas(
    files: list[ParquetFile], groups: list[LayoutGroup]
) -> dict[str, pa.Schema]:
    """Return each distinct schema, by the name of the first file that has it.

    Writers guess the type of a column that holds no value. So if another file has values in it,
    such a column gets the null type here.
    """
    first_files = _first_file_of_each_schema(files, groups)
    columns_with_values: set[str] = set()
    for layout, null_columns in first_files:
        columns_with_values |= layout.leaves.keys() - null_columns

    schemas: dict[str, pa.Schema] = {}
    seen_names: set[str] = set()
    for (layout, null_columns), file in first_files.items():
        schema = layout.schema
        if untyped := null_columns & columns_with_values:
            fields = [
                field.with_type(pa.null()) if field.name in untyped else field for field in schema
            ]
            schema = pa.schema(fields, schema.metadata)
        if schemas and seen_names.isdisjoint(schema.names):
            raise DataError(
                f"{file.name} shares no column with {next(iter(schemas))}; load them separately"
            )
        seen_names.update(schema.names)
        schemas[file.name] = with_hive_keys(schema, file.keys)
    return schemas


def _first_file_of_each_schema(
    files: list[ParquetFile], groups: list[LayoutGroup]
) -> dict[tuple[FileSchema, frozenset[str]], ParquetFile]:
    """Return the first file for each pair of a layout and a set of columns that hold no value.

    Files without rows count only if there are no others.
    """
    layouts_with_null_chunks = {
        layout for layout, _, chunks in groups if (chunks.nulls == chunks.values).any()
    }
    files_with_rows = [file for file in files if any(file.rows)]
    first_files: dict[tuple[FileSchema, frozenset[str]], ParquetFile] = {}
    for file in files_with_rows or files:
        null_columns: frozenset[str] = frozenset()
        if file.layout in layouts_with_null_chunks or not file.rows:
            null_columns = _all_null_columns(file)
        first_files.setdefault((file.layout, null_columns), file)
    return first_files


def _all_null_columns(file: ParquetFile) -> frozenset[str]:
    """Return the columns, outside any list or struct, that hold no value in this file."""
    is_all_null = (file.chunks.nulls == file.chunks.values).all(axis=0)
    paths = compress(file.layout.slots, (file.layout.is_flat & is_all_null).tolist())
    return frozenset(path[0] for path in paths if len(path) == 1)
