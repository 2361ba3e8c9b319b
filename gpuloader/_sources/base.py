"""The interface between a format and the rest of the library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from numpy.typing import ArrayLike

from gpuloader._table import Array, Field, Path
from gpuloader._workers import Background

_ASSUMED_LENGTH = 64  # items in a list, and bytes in a string


class Note(NamedTuple):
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


class Source(ABC):
    """Partitions with known row counts, read on request and from several threads at once.

    A subclass sets `schema` and `partition_rows` and defines `read`:

    >>> class Squares(Source):
    ...     schema = pa.schema({"square": pa.int64()})
    ...     partition_rows = [2, 2]
    ...     def read(self, partition, columns):
    ...         return pa.table({"square": [(2 * partition + i) ** 2 for i in range(2)]})
    >>> from gpuloader import Loader
    >>> [batch["square"].tolist() for batch in Loader(Squares(), batch_size=3)]
    [[0, 1, 4], [9]]
    """

    schema: pa.Schema
    partition_rows: Sequence[int]
    _device: int | None = None  # the GPU that holds the data, if one does
    _is_remote = False
    _is_seekable = False  # whether any row can be had without reading those around it
    _notes: Mapping[str, Note] = {}
    _optional: Collection[str] = ()  # columns that are loaded only if they are named

    @abstractmethod
    def read(self, partition: int, columns: list[str]) -> pa.Table:
        """All rows of a partition, with at least `columns`."""

    def stream(self, partition: int, columns: list[str], rows: int) -> Iterator[pa.Table]:
        """A partition too large for the buffer, in pieces of exactly `rows` (but for the last)."""
        table = self.read(partition, columns)
        return (table.slice(start, rows) for start in range(0, table.num_rows, rows))

    def count_values(self, column: str) -> Sequence[int]:
        """About how many values a list column has in each partition. It sizes the windows."""
        return [rows * _ASSUMED_LENGTH for rows in self.partition_rows]

    def describe(self, partition: int | None = None) -> str:
        """What error messages call a partition, or the place that `schema` comes from."""
        name = type(self).__name__
        return name if partition is None else f"partition {partition} of {name}"

    def _schemas(self) -> Mapping[str, pa.Schema]:
        """Each distinct schema among the partitions, by the first place that has it."""
        return {self.describe(): self.schema}

    def _pieces(
        self, partition: int, columns: list[str], rows: int, background: Background
    ) -> Iterator[Any]:
        """A partition, `rows` at a time. The call may start downloads, but must not wait."""
        if rows < self.partition_rows[partition]:
            yield from self.stream(partition, columns, rows)
        else:
            yield self.read(partition, columns)

    def _sizes(self, path: Path, field: Field) -> Sizes:
        """Asked for lists and for text."""
        values = self.count_values(path[0]) if field.is_list else self.partition_rows
        return Sizes(values, [each * _ASSUMED_LENGTH * field.is_text for each in values])

    def _with_nulls(self, path: Path, field: Field) -> Iterable[int]:
        """The partitions in which metadata shows null values. A null list is not one."""
        return ()

    def _marks(self) -> Iterable[bytes]:
        """What tells this data from other data of the same size. Stored states depend on it."""
        return ()

    def _fingerprint(self) -> Iterable[Any] | None:
        """Bytes that change whenever the rows could, if there are such. Caches depend on it."""
        return None

    def _take(self, rows: Array, columns: list[str]) -> pa.Table | None:
        """These rows, if that is cheaper than reading through their partitions."""
        return None

    def _with_files(self, replace: Callable[[Any], Any]) -> Source | None:
        """The same data, read through `replace(file)`, if it is in remote Parquet files."""
        return None

    def _sample(self) -> Iterable[Any]:
        """A few rows that do the same, where those are cheap to get."""
        return ()

    def _verdicts(self) -> Sequence[bool | None]:
        """For each partition, whether the filter keeps all rows or none, where metadata tells."""
        return [None] * len(self.partition_rows)

    def _narrow(self, leaves: Collection[Path], microseconds: Collection[str]) -> None:
        """Hints: the only leaves that are needed, and the times not wanted in nanoseconds."""
        return

    def _decoding_with_cudf(self, fields: Mapping[str, Field], piece_bytes: int) -> Source:
        """The same data, with `fields` decoded on the current GPU and stream where possible."""
        return self

    def _repartitioned(self, rows: int) -> Source:
        """The same data in partitions of `rows`, if this source can start reading at any row."""
        return self
