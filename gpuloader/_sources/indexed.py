"""What the formats without a footer share: their rows must be counted in a pass of their own."""

from __future__ import annotations

import copy
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self, TypeAlias

import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._sources.base import BaseSource, Sizes
from gpuloader._sources.pieces import in_pieces, measure
from gpuloader._sources.storage.file import File
from gpuloader._sources.storage.hive import keys_of, with_keys
from gpuloader._sources.storage.paths import Found, is_data, name_of
from gpuloader._table import Field, Item, Path, leaves_of
from gpuloader._table.nesting import descend

IsWanted: TypeAlias = Callable[[str], bool]


class Count(NamedTuple):
    values: int
    text_bytes: int
    has_nulls: bool


class Stretch(NamedTuple):
    """Rows that are decoded at once. `start` and `stop` count whatever the format seeks by."""

    start: int
    stop: int
    rows: int
    counts: dict[Path, Count]
    checksum: int


class Partition(NamedTuple):
    file: int
    stretches: list[Stretch]


class Index(NamedTuple):
    """`schemas` has one for each file, of the wanted columns. `names` has the others too."""

    names: list[str]
    schemas: list[pa.Schema]
    partitions: list[Partition]


class FileSource(BaseSource):
    """It has no rows until it is `opened`, when a dataset says which columns it wants, as what."""

    suffixes: tuple[str, ...]
    _index: Index

    def __init__(self, searches: list[list[Found]]) -> None:
        found = [file for search in searches for file in self._among(search)]
        keys = keys_of(found)
        self._files = [File(file, keys.of(index)) for index, file in enumerate(found)]
        self._outer = keys.outer if len(searches) == 1 else set()
        self.is_remote = any(file.store.is_remote for file in found)

    @classmethod
    def claims(cls, file: Found) -> bool:
        """Other compressions than gzip count too, so that such a file is refused and not missed."""
        pattern = rf"\.({'|'.join(cls.suffixes)})(\.(gz|bz2|xz|zst|zip|lz4))?$"
        return is_data(file) and bool(re.search(pattern, name_of(file), re.IGNORECASE))

    def _among(self, search: list[Found]) -> list[Found]:
        return list(filter(self.claims, search)) or list(filter(is_data, search)) or search

    @abstractmethod
    def _scan(self, is_wanted: IsWanted, casts: Mapping[str, Item]) -> Index: ...

    @abstractmethod
    def _tables(self, partition: Partition, columns: list[str]) -> Iterator[pa.Table]:
        """One for each stretch, with those of `columns` that the file has."""

    def _settings(self) -> bytes:
        """All that decides the rows, besides the files' bytes."""
        return self.suffixes[0].encode()

    def opened(self, is_wanted: IsWanted, casts: Mapping[str, Item]) -> Self:
        source = copy.copy(self)
        source._index = source._scan(is_wanted, casts)
        if not source._index.names:
            raise DataError(
                f"{self.describe()} is empty, with not even a column's name; restore it"
            )
        source.optional = self._outer - set(source._index.names)
        source.schema = next(iter(source.schemas().values()))
        source.partition_rows = [sum(s.rows for s in p.stretches) for p in source._index.partitions]
        return source

    def read(self, partition: int, columns: list[str]) -> pa.Table:
        return pa.concat_tables(self.stream(partition, columns, self.partition_rows[partition]))

    def stream(self, partition: int, columns: list[str], rows: int) -> Iterator[pa.Table]:
        part = self._index.partitions[partition]
        keys, nothing = self._files[part.file].keys, pa.scalar(None)

        def completed(table: pa.Table, stretch: Stretch) -> pa.Table:
            own = dict(zip(table.column_names, table.columns, strict=True))
            lacking = {
                n: pa.repeat(keys.get(n, nothing), stretch.rows) for n in columns if n not in own
            }
            return pa.table(own | lacking)

        return in_pieces(map(completed, self._tables(part, columns), part.stretches), rows)

    def count_files(self) -> int:
        return len(self._files)

    def describe(self, partition: int | None = None) -> str:
        return self._files[0 if partition is None else self._index.partitions[partition].file].name

    def schemas(self) -> Mapping[str, pa.Schema]:
        firsts: dict[pa.Schema, File] = {}
        for file in [each.file for each in self._index.partitions] or range(len(self._files)):
            firsts.setdefault(self._index.schemas[file].remove_metadata(), self._files[file])
        schemas = {file.name: with_keys(schema, file.keys) for schema, file in firsts.items()}
        # Unwanted columns are listed too, so that an error can suggest their names.
        first, schema = next(iter(schemas.items()))
        known = {name for each in schemas.values() for name in each.names}
        unwanted = [(name, pa.null()) for name in self._index.names if name not in known]
        return schemas | {first: pa.schema([*schema, *unwanted])}

    def sizes(self, path: Path, field: Field) -> Sizes:
        def total(part: Partition) -> tuple[int, int]:
            counts = [
                stretch.counts.get(path, Count(stretch.rows, 0, True)) for stretch in part.stretches
            ]
            return sum(each.values for each in counts), sum(each.text_bytes for each in counts)

        totals = list(map(total, self._index.partitions))
        return Sizes([values for values, _ in totals], [text_bytes for _, text_bytes in totals])

    def with_nulls(self, path: Path, field: Field) -> Iterable[int]:
        for index, (file, stretches) in enumerate(() if field.is_list else self._index.partitions):
            key = self._files[file].keys.get(path[0])
            absent = Count(0, 0, key is None or not key.is_valid)
            if any(stretch.counts.get(path, absent).has_nulls for stretch in stretches):
                yield index

    def state_fingerprint(self) -> Iterable[bytes]:
        yield self._settings()
        for file, stretches in self._index.partitions:
            keys = self._files[file].keys.items()
            inner = [(name, key.as_py()) for name, key in keys if name not in self._outer]
            yield repr((inner, [stretch.checksum for stretch in stretches])).encode()

    def fingerprint(self) -> Iterable[bytes] | None:
        versions = [repr((file.name, sorted(file.version.items()))) for file in self._files]
        types = [repr(list(schema)) for schema in self.schemas().values()]
        return [*self.state_fingerprint(), *map(str.encode, versions + types)]


def all_names(files: Iterable[File], names: Iterable[Sequence[str]]) -> list[str]:
    """The columns of all files. One that shares none is other data, or lacks a header."""
    seen: dict[str, File] = {}
    for file, own in zip(files, names, strict=True):
        if seen and own and seen.keys().isdisjoint(own):
            first = next(iter(seen.values())).name
            raise DataError(f"{file.name} shares no column with {first}; load them separately")
        seen = dict.fromkeys([*seen, *own], file) | seen
    return list(seen)


def counts_of(table: pa.Table) -> dict[Path, Count]:
    counts = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        for leaf in leaves_of(name, column.type):
            chunks = (descend(chunk, leaf.path[1:])[0] for chunk in column.chunks)
            has_nulls = any(chunk.null_count for chunk in chunks)
            counts[leaf.path] = Count(*measure(column, leaf.path), has_nulls)
    return counts
