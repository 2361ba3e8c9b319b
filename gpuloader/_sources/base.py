"""The interface between a format and the rest of the library."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from gpuloader._base.workers import Background
from gpuloader._sources.columns.hugging_face import ClassNames, class_names_in
from gpuloader._sources.deletions import Deletions
from gpuloader._sources.interface import ASSUMED_LENGTH, Source
from gpuloader._sources.lake.snapshot import Snapshot
from gpuloader._sources.storage.paths import FoundFiles, Paths, Places, find_files, places_of
from gpuloader._table import Array, Field, Path
from gpuloader._table.device_table import DeviceTable


class ColumnMetadata(NamedTuple):
    """What a source knows of a column beyond its type."""

    tags: frozenset[str] = frozenset()
    cardinality: int | None = None
    length: int | None = None  # of each of its lists


class Sizes(NamedTuple):
    """For each partition of a leaf: about how many values it has, and how many bytes of text."""

    values: ArrayLike
    text_bytes: ArrayLike = 0


def partitions_of(rows: int, each: int) -> list[int]:
    """The sizes of equal partitions, and of a shorter last one."""
    return [min(each, rows - start) for start in range(0, rows, each)]


class BaseSource(Source):
    """What the library asks of a source. Users' classes are wrapped, and inherit none of it."""

    device: int | None = None  # the GPU that holds the data, if one does
    device_table: DeviceTable | None = None  # all the data, if it is one table there
    is_remote = False
    is_in_memory = False
    is_seekable = False  # whether any row can be had without reading those around it
    notes: Mapping[str, ColumnMetadata] = {}
    optional: Collection[str] = ()  # columns that are loaded only if they are named
    declares_types = False  # whether `schema` has the right types, whatever the files store
    deletions: Deletions | None = None  # rows that its partitions hold, and that are no data
    table_version: tuple[str, int] | None = None  # a table format's name, and a version of it

    def count_files(self) -> int:
        return 0

    def schemas(self) -> Mapping[str, pa.Schema]:
        """Each distinct schema among the partitions, by the first place that has it."""
        return {self.describe(): self.schema}

    def class_names(self) -> Mapping[str, ClassNames]:
        """Those that the metadata gives to label columns, by the place that has them."""
        return {place: class_names_in(schema) for place, schema in self.schemas().items()}

    def pieces(
        self, partition: int, columns: list[str], rows: int, background: Background
    ) -> Iterator[Any]:
        """A partition, `rows` at a time. The call may start downloads, but must not wait."""
        if rows < self.partition_rows[partition]:
            yield from self.stream(partition, columns, rows)
        else:
            yield self.read(partition, columns)

    def sizes(self, path: Path, field: Field) -> Sizes:
        """Asked for lists and for text."""
        values = self.count_values(path[0]) if field.is_list else self.partition_rows
        return Sizes(values, [each * ASSUMED_LENGTH * field.is_text for each in values])

    def with_nulls(self, path: Path, field: Field) -> Iterable[int]:
        """Partitions that are known to have null values. A null list is not one.

        It may read a partition to make sure, so take no more of them than are needed.
        """
        return ()

    def with_nulls_among(
        self, path: Path, field: Field, is_wanted: Callable[[int], bool]
    ) -> Iterable[int]:
        """`with_nulls`, for a caller that would discard the other partitions."""
        return filter(is_wanted, self.with_nulls(path, field))

    def state_fingerprint(self) -> Iterable[bytes]:
        """What tells this data from other data of the same size. Stored states depend on it."""
        return ()

    def fingerprint(self) -> Iterable[Any] | None:
        """Bytes that change whenever the rows could, if there are such. Caches depend on it."""
        return None

    def take(self, rows: Array, columns: list[str]) -> pa.Table | None:
        """These rows, if that is cheaper than reading through their partitions."""
        return None

    def with_files(self, replace: Callable[[Any], Any]) -> BaseSource | None:
        """The same data, read through `replace(file)`, if it is in remote Parquet files."""
        return None

    def sample(self) -> Iterable[Any]:
        """A few rows that do the same, where those are cheap to get."""
        return ()

    def verdicts(self) -> Sequence[bool | None]:
        """For each partition, whether the filter keeps all rows or none, where metadata tells."""
        return [None] * len(self.partition_rows)

    def narrow(self, leaves: Collection[Path], microseconds: Collection[str]) -> None:
        """Hints: the only leaves that are needed, and the times not wanted in nanoseconds."""
        return

    def repartitioned(self, rows: int) -> BaseSource:
        """The same data in partitions of `rows`, if this source can start reading at any row."""
        return self


class SeekableSource(BaseSource):
    """Rows that are fetched one by one, by `take`, and so can be cut anywhere."""

    is_seekable = True

    def __init__(self, rows: int, most_at_once: int) -> None:
        self._most_at_once = self._rows_each = most_at_once
        self.partition_rows = partitions_of(rows, most_at_once)

    @abstractmethod
    def take(self, rows: Array, columns: list[str]) -> pa.Table: ...

    def read(self, partition: int, columns: list[str]) -> pa.Table:
        first = partition * self._rows_each
        return self.take(first + np.arange(self.partition_rows[partition]), columns)

    def repartitioned(self, rows: int) -> BaseSource:
        source = copy.copy(self)
        source._rows_each = min(rows, self._most_at_once)
        source.partition_rows = partitions_of(sum(self.partition_rows), source._rows_each)
        return source


class Format:
    """What the classes of `gpuloader.formats` are: a source that shows none of its members."""

    _source: BaseSource | Snapshot
    _places: Places | None = None  # a table has none
    _index: Any = None  # with one, `_source` has no files

    def _search(
        self, paths: Paths, options: Mapping[str, Any] | None, index: Any
    ) -> list[list[FoundFiles]]:
        self._places, self._index = places_of(paths, options), index
        return find_files(self._places) if index is None else []

    def __repr__(self) -> str:
        if self._places and self._index is not None:
            name = self._places.names[0]
        else:
            name = self._source.describe()
        return f"{type(self).__name__}({name!r})"
