"""A generator's rows, written once to a file that vanishes with the process."""

from __future__ import annotations

import copy
import os
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path as Folder
from typing import Any, NoReturn

import pyarrow as pa

from gpuloader._base.errors import naming
from gpuloader._base.progress import with_progress
from gpuloader._sources.base import BaseSource, Sizes
from gpuloader._sources.pieces import measure, serialised
from gpuloader._sources.python.rows import table_of
from gpuloader._table import Field, Path, TensorTable, leaves_in
from gpuloader._table.dataframes import named_columns, to_table
from gpuloader._table.device_table import with_columns

_PARTITION_BYTES = 4 << 20
_FIRST_ROWS, _MOST_ROWS = 16, 1 << 14  # as Python objects at once


class GeneratorSource(BaseSource):
    """Its partitions may differ in type, as files do."""

    def __init__(
        self, items: Iterable[Any], objects: Collection[str], folder: Folder | None
    ) -> None:
        import xxhash

        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.partition_rows: list[int] = []
        self._starts, self._measured = [0], list[dict[Path, tuple[int, int]]]()
        self._distinct: dict[str, pa.Schema] = {}
        self._rows, hashed = 0, xxhash.xxh3_128()
        with naming(self.describe()):
            for table in with_progress(_tables(items, objects), None, "Reading the generator"):
                hashed.update(self._add(table))
        self._file.flush()
        self._hash = hashed.digest()
        self._distinct = _with_uneven_lists(self._distinct)
        self.schema = next(iter(self._distinct.values()), pa.schema([]))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a generator's rows cannot be pickled; keep them with cache(path) first")

    def read(self, partition: int, columns: list[str]) -> pa.Table:
        start, stop = self._starts[partition : partition + 2]
        table = pa.ipc.open_stream(os.pread(self._file.fileno(), stop - start, start)).read_all()
        absent = (name for name in columns if name not in table.schema.names)
        return with_columns(table, {name: pa.nulls(table.num_rows) for name in absent})

    def describe(self, partition: int | None = None) -> str:
        return "the generator"

    def schemas(self) -> Mapping[str, pa.Schema]:
        return self._distinct

    def sizes(self, path: Path, field: Field) -> Sizes:
        return Sizes(*zip(*(each.get(path, (0, 0)) for each in self._measured), strict=True))

    def state_fingerprint(self) -> Iterable[bytes]:
        return [self._hash]

    def fingerprint(self) -> Iterable[bytes]:
        return [self._hash]

    def _add(self, table: pa.Table) -> pa.Buffer:
        if table.schema not in self._distinct.values():
            self._distinct[f"the generator's rows from {self._rows:,} on"] = table.schema
        paths = [leaf.path for leaf in leaves_in(table.schema)]
        self._measured.append({path: measure(table[path[0]], path) for path in paths})
        self.partition_rows.append(table.num_rows)
        self._rows += table.num_rows
        self._starts.append(self._starts[-1] + self._file.write(data := serialised(table)))
        return data


def _tables(items: Iterable[Any], objects: Collection[str]) -> Iterator[pa.Table]:
    rows, wanted = [], _FIRST_ROWS
    for item in items:
        is_row = isinstance(item, Mapping) and not isinstance(item, TensorTable)
        if (columns := None if is_row else named_columns(item)) is None:
            # A generator may yield one dict or array again and again, with other contents.
            rows.append(_snapshot(item))
        if rows and (columns is not None or len(rows) == wanted):
            yield (table := table_of(rows, objects))
            fitting = _PARTITION_BYTES * len(rows) // max(table.nbytes, 1) + 1
            rows, wanted = [], min(fitting, 8 * wanted, _MOST_ROWS)
        if columns is not None:
            table = to_table(columns, objects)
            if not isinstance(table, pa.Table):
                raise TypeError("it yields data on a GPU; move that to the host")
            step = _PARTITION_BYTES * table.num_rows // max(table.nbytes, 1) + 1
            yield from (table.slice(at, step) for at in range(0, max(table.num_rows, 1), step))
    if rows:
        yield table_of(rows, objects)


def _snapshot(value: Any) -> Any:
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    if type(value) is tuple or (type(value) is list and value and type(value[0]) in (list, dict)):
        return type(value)(map(_snapshot, value))
    return value if isinstance(value, str | int | float | None) else copy.copy(value)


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
