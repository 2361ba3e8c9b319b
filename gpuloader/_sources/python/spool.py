"""Keeps tables that come only once in a temporary file, which vanishes with the process."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path as Folder
from typing import NoReturn, TypeAlias

import pyarrow as pa

from gpuloader._base.errors import error_context
from gpuloader._base.progress import with_progress
from gpuloader._sources.base import BaseSource, Sizes
from gpuloader._sources.pieces import to_ipc_buffer
from gpuloader._sources.python.sizes import LeafSizes, measure_leaves, sizes_by_partition
from gpuloader._table import Array, Field, Path
from gpuloader._table.device_table import with_columns

PARTITION_BYTES = 4 << 20

BytesLike: TypeAlias = "bytes | pa.Buffer | Array"


class SpooledSource(BaseSource):
    """A source that writes tables to a temporary file in `folder`, and reads them back from it.

    Each table is a partition. They may differ in type, as files do.
    """

    def __init__(self, tables: Iterable[pa.Table], name: str, folder: Folder | None) -> None:
        import xxhash

        self._name = name
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.partition_rows: list[int] = []
        self._rows_written = 0
        self._file_offsets = [0]  # where each partition begins, and the last one ends
        self._leaf_sizes: list[LeafSizes] = []
        self._distinct_schemas: dict[str, pa.Schema] = {}  # by the first rows that have each

        hasher = xxhash.xxh3_128()
        with error_context(name):
            for table in with_progress(tables, None, f"Reading {name}"):
                for buffer in self._buffers_to_hash(table, self._write_partition(table)):
                    hasher.update(buffer)
        self._file.flush()
        self._digest = hasher.digest()
        self._distinct_schemas = _relax_fixed_size_lists(self._distinct_schemas)
        self.schema = next(iter(self._distinct_schemas.values()), pa.schema([]))

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self._name}'s rows cannot be pickled; keep them with cache(path) first")

    def read(self, partition: int, columns: list[str]) -> pa.Table:
        start = self._file_offsets[partition]
        stop = self._file_offsets[partition + 1]
        data = os.pread(self._file.fileno(), stop - start, start)
        table = pa.ipc.open_stream(data).read_all()
        absent = (name for name in columns if name not in table.schema.names)
        return with_columns(table, {name: pa.nulls(table.num_rows) for name in absent})

    def describe(self, partition: int | None = None) -> str:
        return self._name

    def schemas(self) -> Mapping[str, pa.Schema]:
        return self._distinct_schemas

    def sizes(self, path: Path, field: Field) -> Sizes:
        return sizes_by_partition(self._leaf_sizes, path)

    def state_fingerprint(self) -> Iterable[bytes]:
        return [self._digest]

    def fingerprint(self) -> Iterable[bytes]:
        return [self._digest]

    def _buffers_to_hash(self, table: pa.Table, written: pa.Buffer) -> Iterable[BytesLike]:
        """Return the bytes that stand for a partition in the fingerprint."""
        return [written]

    def _write_partition(self, table: pa.Table) -> pa.Buffer:
        """Append a table to the file, and return the bytes that were written."""
        if table.schema not in self._distinct_schemas.values():
            location = f"{self._name}'s rows from {self._rows_written:,} on"
            self._distinct_schemas[location] = table.schema
        self._leaf_sizes.append(measure_leaves(table))
        self.partition_rows.append(table.num_rows)
        self._rows_written += table.num_rows
        data = to_ipc_buffer(table)
        num_bytes = self._file.write(data)
        self._file_offsets.append(self._file_offsets[-1] + num_bytes)
        return data


def _relax_fixed_size_lists(schemas: dict[str, pa.Schema]) -> dict[str, pa.Schema]:
    """Make variable-size lists of the fixed-size lists whose size differs between the schemas.

    The arrays in one partition may have been equally long by chance.
    """
    list_sizes: dict[str, set[int]] = {}
    for schema in schemas.values():
        for field in schema:
            if pa.types.is_fixed_size_list(field.type):
                list_sizes.setdefault(field.name, set()).add(field.type.list_size)

    def relax(field: pa.Field) -> pa.Field:
        if pa.types.is_fixed_size_list(field.type) and len(list_sizes[field.name]) > 1:
            return field.with_type(pa.large_list(field.type.value_type))
        return field

    return {location: pa.schema(map(relax, schema)) for location, schema in schemas.items()}
