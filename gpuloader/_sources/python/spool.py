"""Tables that come only once, kept in a file that vanishes with the process."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path as Folder
from typing import NoReturn

import pyarrow as pa

from gpuloader._base.errors import error_context
from gpuloader._base.progress import with_progress
from gpuloader._sources.base import BaseSource, Sizes
from gpuloader._sources.pieces import measure, serialised
from gpuloader._table import Field, Path, leaves_in
from gpuloader._table.device_table import with_columns

PARTITION_BYTES = 4 << 20


class SpooledSource(BaseSource):
    """Each table is a partition. They may differ in type, as files do."""

    def __init__(self, tables: Iterable[pa.Table], name: str, folder: Folder | None) -> None:
        import xxhash

        self._name = name
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.partition_rows: list[int] = []
        self._starts, self._measured = [0], list[dict[Path, tuple[int, int]]]()
        self._distinct: dict[str, pa.Schema] = {}
        self._rows, hashed = 0, xxhash.xxh3_128()
        with error_context(name):
            for table in with_progress(tables, None, f"Reading {name}"):
                for data in self._to_hash(table, self._add(table)):
                    hashed.update(data)
        self._file.flush()
        self._hash = hashed.digest()
        self._distinct = _with_uneven_lists(self._distinct)
        self.schema = next(iter(self._distinct.values()), pa.schema([]))

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self._name}'s rows cannot be pickled; keep them with cache(path) first")

    def read(self, partition: int, columns: list[str]) -> pa.Table:
        start, stop = self._starts[partition : partition + 2]
        table = pa.ipc.open_stream(os.pread(self._file.fileno(), stop - start, start)).read_all()
        absent = (name for name in columns if name not in table.schema.names)
        return with_columns(table, {name: pa.nulls(table.num_rows) for name in absent})

    def describe(self, partition: int | None = None) -> str:
        return self._name

    def schemas(self) -> Mapping[str, pa.Schema]:
        return self._distinct

    def sizes(self, path: Path, field: Field) -> Sizes:
        return Sizes(*zip(*(each.get(path, (0, 0)) for each in self._measured), strict=True))

    def state_fingerprint(self) -> Iterable[bytes]:
        return [self._hash]

    def fingerprint(self) -> Iterable[bytes]:
        return [self._hash]

    def _to_hash(self, table: pa.Table, written: pa.Buffer) -> Iterable[pa.Buffer]:
        """The bytes that stand for a partition in the fingerprint."""
        return [written]

    def _add(self, table: pa.Table) -> pa.Buffer:
        if table.schema not in self._distinct.values():
            self._distinct[f"{self._name}'s rows from {self._rows:,} on"] = table.schema
        paths = [leaf.path for leaf in leaves_in(table.schema)]
        self._measured.append({path: measure(table[path[0]], path) for path in paths})
        self.partition_rows.append(table.num_rows)
        self._rows += table.num_rows
        self._starts.append(self._starts[-1] + self._file.write(data := serialised(table)))
        return data


def _with_uneven_lists(schemas: dict[str, pa.Schema]) -> dict[str, pa.Schema]:
    """Arrays may be equally long in one partition by chance."""
    sizes: dict[str, set[int]] = {}
    for field in (field for schema in schemas.values() for field in schema):
        if pa.types.is_fixed_size_list(field.type):
            sizes.setdefault(field.name, set()).add(field.type.list_size)
    return {
        place: pa.schema(
            f.with_type(pa.large_list(f.type.value_type))
            if pa.types.is_fixed_size_list(f.type) and len(sizes[f.name]) > 1
            else f
            for f in schema
        )
        for place, schema in schemas.items()
    }
