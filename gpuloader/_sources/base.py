"""The interface between a format and the rest of the library."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from gpuloader._base.workers import Background
from gpuloader._sources.columns.hugging_face import ClassNames, class_names_in
from gpuloader._sources.deletions import Deletions
from gpuloader._sources.interface import ASSUMED_LENGTH, Source
from gpuloader._sources.lake.snapshot import Snapshot
from gpuloader._sources.storage.paths import (
    FoundFile,
    Paths,
    SourcePaths,
    find_files,
    resolve_paths,
)
from gpuloader._table import Array, Field, Path


class ColumnMetadata(NamedTuple):
    """What a source knows about a column beyond its type, as from an NVTabular schema."""

    tags: frozenset[str] = frozenset()
    cardinality: int | None = None
    length: int | None = None  # of every list in the column


class Sizes(NamedTuple):
    """The approximate size of one leaf column. Each field has a number for each partition."""

    values: ArrayLike
    text_bytes: ArrayLike = 0


def equal_partitions(rows: int, rows_per_partition: int) -> list[int]:
    """Return the row counts of equal partitions, of which the last may be shorter."""
    starts = range(0, rows, rows_per_partition)
    return [min(rows_per_partition, rows - start) for start in starts]


class BaseSource(Source):
    """The base class of the library's own formats.

    A subclass must set `schema` and `partition_rows`, and define `read`, as for any `Source`.
    Every attribute and method that is added here is optional, and has a safe default. A user's
    `Source` is wrapped in a `CustomSource`, so it inherits none of these names.

    A *leaf* is a column, or a field of a struct or map, that has no fields of its own. Its `Path`
    is the column's name followed by those of the fields. A *place* is what an error message calls
    a file, or another origin of rows.

    Attributes:
        device: The GPU that holds the data, if one does. Its tables are then `DeviceTable`s.
        is_remote: Whether reading waits for a network, and so gains from more threads.
        is_in_memory: Whether all the rows are in memory, and so are cheap to read again.
        is_seekable: Whether any row can be read without reading those around it. Such a source
            should define `take` and `with_partition_rows`.
        column_metadata: Metadata by column name, which `Selection` copies to the dataset's schema.
        optional_columns: The columns that `Selection` loads only if the user names them.
        declares_types: Whether `schema` has the right types whatever the files store, so that
            `FilteredSource` must cast to them.
        deletions: The rows that the partitions still hold and that `FilteredSource` must drop.
        table_version: The name of a table format, and the version of the table that is read.
    """

    device: int | None = None
    is_remote = False
    is_in_memory = False
    is_seekable = False
    column_metadata: Mapping[str, ColumnMetadata] = {}
    optional_columns: Collection[str] = ()
    declares_types = False
    deletions: Deletions | None = None
    table_version: tuple[str, int] | None = None

    # Describing the data

    def count_files(self) -> int:
        """Return the number of files, or 0 if the data is not in files.

        The command line shows it. `dense=` takes the counts in `sizes` as exact if there are files.
        """
        return 0

    def schemas(self) -> Mapping[str, pa.Schema]:
        """Return each distinct schema among the partitions, by the first place that has it.

        `Selection` and `FilteredSource` unify these into one type for each column. Override it if
        partitions can differ.
        """
        return {self.describe(): self.schema}

    def class_names(self) -> Mapping[str, ClassNames]:
        """Return the class names of the label columns, by the place that records them.

        `with_class_names` copies them to the dataset's schema. Override it if `schemas` lack the
        files' Hugging Face metadata.
        """
        return {place: class_names_in(schema) for place, schema in self.schemas().items()}

    def sizes(self, path: Path, field: Field) -> Sizes:
        """Return about how many values and bytes of text a leaf has in each partition.

        `SourceReader` calls it for lists and for text, to fit windows to the memory budget. The
        default assumes a fixed length for every list and string.
        """
        values = self.count_values(path[0]) if field.is_list else self.partition_rows
        bytes_per_value = ASSUMED_LENGTH if field.is_text else 0
        return Sizes(values, [count * bytes_per_value for count in values])

    def partitions_with_nulls(
        self, path: Path, field: Field, is_wanted: Callable[[int], bool]
    ) -> Iterable[int]:
        """Return the wanted partitions in which a leaf is known to have null values.

        A null list is not a null value. `SourceReader` calls it to report a missing `fill_null`
        before the first batch; by default, nulls are found only when they are read. An override
        may read a partition to make sure, so take no more results than are needed.
        """
        return ()

    # Reading

    def pieces(
        self, partition: int, columns: list[str], rows: int, background: Background
    ) -> Iterator[pa.Table]:
        """Return a partition's rows in tables of exactly `rows` rows, except for the last.

        `SourceReader` reads through it, and the default calls `read` or `stream`. Override it to
        start downloads on `background`. The call itself must not wait; only the iterator may.
        """
        if rows < self.partition_rows[partition]:
            yield from self.stream(partition, columns, rows)
        else:
            yield self.read(partition, columns)

    def take(self, rows: Array, columns: list[str]) -> pa.Table | None:
        """Return the rows with these numbers, or None if reading their partitions is cheaper.

        `SourceReader.take` tries it first, for indexing and for subsets.
        """
        return None

    def with_partition_rows(self, rows: int) -> BaseSource:
        """Return the same data in partitions of `rows`, or `self` if it cannot be cut anywhere.

        `SourceReader.repartition` calls it.
        """
        return self

    # Identifying the data. What these return enters stored hashes, so it must not change.

    def state_fingerprint(self) -> Iterable[bytes]:
        """Return bytes that tell this data from other data with the same row counts.

        `SourceReader` hashes them into a loader's state, so that resuming on other data fails.
        """
        return ()

    def fingerprint(self) -> Iterable[Any] | None:
        """Return bytes, buffers or strings that change whenever the rows could have changed.

        `SourceReader` hashes them into a cache's key. None means that the source cannot tell, and
        `cache` then needs a `version`.
        """
        return None


class SeekableSource(BaseSource):
    """The base class of sources that fetch rows by number, and so can be cut anywhere.

    A subclass sets `schema` and defines `take`. No partition has more than `most_at_once` rows.
    """

    is_seekable = True

    def __init__(self, rows: int, most_at_once: int) -> None:
        self._max_rows_per_partition = most_at_once
        self._rows_per_partition = most_at_once
        self.partition_rows = equal_partitions(rows, most_at_once)

    @abstractmethod
    def take(self, rows: Array, columns: list[str]) -> pa.Table:
        """Return the rows with these numbers, in this order. All reading goes through it."""

    def read(self, partition: int, columns: list[str]) -> pa.Table:
        first_row = partition * self._rows_per_partition
        return self.take(first_row + np.arange(self.partition_rows[partition]), columns)

    def with_partition_rows(self, rows: int) -> BaseSource:
        source = copy.copy(self)
        source._rows_per_partition = min(rows, self._max_rows_per_partition)
        source.partition_rows = equal_partitions(
            sum(self.partition_rows), source._rows_per_partition
        )
        return source


class Format:
    """The base class of `gpuloader.formats`. It wraps a source, whose members thus stay private."""

    _source: BaseSource | Snapshot
    _places: SourcePaths | None = None  # None for a Delta or Iceberg table
    _index: Any = None  # the `index` argument; if it is given, `_source` has no files

    def _search(
        self, paths: Paths, options: Mapping[str, Any] | None, index: Any
    ) -> list[list[FoundFile]]:
        """Record the arguments, and return each path's files unless an index will list them."""
        self._places = resolve_paths(paths, options)
        self._index = index
        return find_files(self._places) if index is None else []

    def __repr__(self) -> str:
        if self._places and self._index is not None:
            name = self._places.names[0]
        else:
            name = self._source.describe()
        return f"{type(self).__name__}({name!r})"
