"""The rows of another source that a filter keeps, and that its table has not deleted."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, chain, count
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.cores import cores_for_rank
from gpuloader._base.errors import DataError, error_context, one_line
from gpuloader._base.progress import RunJobs, map_with_progress
from gpuloader._base.workers import FETCH_THREADS, Background, Workers, no_background
from gpuloader._sources.base import BaseSource, Sizes
from gpuloader._sources.pieces import in_pieces, taken
from gpuloader._sources.row_filter import RowFilter
from gpuloader._table import Array, Field, Path
from gpuloader._table.device_table import with_columns

# Can be asked for like a column: each row's number in the source, before the filter.
ROW_NUMBER = "\0row"
_COUNTING_ROWS = 1 << 16
_PARTITIONS_IN_A_JOB = 16
_REMOTE_COUNTING_THREADS = 16  # fewer than the requests in flight, since each holds decoded rows


class KeptRows(NamedTuple):
    """For each partition: how many rows the filter keeps, and if only some, a checksum of which."""

    rows: list[int]
    checksums: dict[int, int]


class FilteredSource(BaseSource):
    """Opening reads the filter's columns where metadata cannot tell how many rows it keeps.

    Only those counts are stored. Each pass applies the filter anew, so memory stays flat.
    """

    def __init__(
        self, source: BaseSource, row_filter: RowFilter | None, kept: KeptRows | None = None
    ) -> None:
        if source.device is not None:
            raise ValueError("filter: Arrow cannot filter data on a GPU; filter it there first")
        self._source, self._unfiltered, self._filter = source, source, row_filter
        self.schema, self.table_version = source.schema, source.table_version
        self._inputs: list[str] = []
        if row_filter:
            common, self._casts = _common_types(source, row_filter)
            self._inputs = row_filter.columns_in(common, source.describe())
        self._first_rows = list(accumulate(source.partition_rows, initial=0))
        self._kept = kept

    @cached_property
    def partition_rows(self) -> list[int]:  # type: ignore[override]
        return self.kept().rows

    def kept(self, run_jobs: RunJobs | None = None) -> KeptRows:
        if self._kept is None:
            self._kept = self._count_all(run_jobs)
        return self._kept

    def _count_all(self, run_jobs: RunJobs | None) -> KeptRows:
        rows = list(self._source.partition_rows)
        verdicts = self._verdicts() if self._filter else [True] * len(rows)
        if deletions := self._source.deletions:
            rows = np.subtract(rows, deletions.counts(self._first_rows)).tolist()
        unknown = [
            index for index, verdict in enumerate(verdicts) if verdict is None and rows[index]
        ]
        if run_jobs:
            step = _PARTITIONS_IN_A_JOB
            jobs = [unknown[at : at + step] for at in range(0, len(unknown), step)]
            counts = list(chain.from_iterable(run_jobs(self._count_some, jobs, "Filtering")))
        else:
            counts = self._count_some(unknown, "Filtering")
        kept = KeptRows([size if verdicts[index] else 0 for index, size in enumerate(rows)], {})
        for index, (found, checksum) in zip(unknown, counts, strict=True):
            kept.rows[index] = found
            if 0 < found < rows[index]:
                kept.checksums[index] = checksum
        return kept

    def _verdicts(self) -> Sequence[bool | None]:
        """A file is judged in its own types, which round and overflow unlike the common ones."""
        for name in self._casts.keys() & self._inputs:
            schemas = self._source.schemas().values()
            types = {field.type for schema in schemas for field in schema if field.name == name}
            if sum(map(pa.types.is_primitive, types - {pa.null()})) > 1:
                return [None] * len(self._source.partition_rows)
        return self._source.verdicts()

    def _count_some(self, partitions: list[int], doing: str | None = None) -> list[tuple[int, int]]:
        threads = _REMOTE_COUNTING_THREADS if self._source.is_remote else cores_for_rank()
        fetchers = Workers(FETCH_THREADS)
        try:
            counting = partial(self._count, fetchers.submit)
            return map_with_progress(counting, partitions, threads, doing)
        finally:
            fetchers.close()

    def read(self, partition: int, columns: list[str]) -> pa.Table:
        return next(
            self.pieces(partition, columns, self._source.partition_rows[partition], no_background)
        )

    def describe(self, partition: int | None = None) -> str:
        return self._source.describe(partition)

    def pieces(
        self, partition: int, columns: list[str], rows: int, background: Background
    ) -> Iterator[Any]:
        stored = [name for name in columns if name != ROW_NUMBER]
        first_rows = count(self._first_rows[partition], rows)
        if self.is_whole(partition):
            tables = self._unfiltered.pieces(partition, stored, rows, background)
            return map(self._numbered, tables, first_rows) if ROW_NUMBER in columns else tables

        def kept(table: pa.Table, first_row: int) -> pa.Table:
            positions = self._positions_in(table, partition, first_row, rows)
            numbers = (
                {ROW_NUMBER: self._numbers(positions + first_row)} if ROW_NUMBER in columns else {}
            )
            return with_columns(taken(table.select(stored), positions), numbers)

        needed = list(dict.fromkeys([*stored, *self._inputs]))
        tables = self._source.pieces(partition, needed, rows, background)
        return in_pieces(map(kept, tables, first_rows), rows)

    def _numbered(self, table: Any, first_row: int) -> Any:
        numbers = self._numbers(np.arange(table.num_rows) + first_row)
        return with_columns(table, {ROW_NUMBER: numbers})

    def _numbers(self, stored_rows: Array) -> pa.Array:
        deletions = self._source.deletions
        return pa.array(deletions.renumbered(stored_rows) if deletions else stored_rows)

    @property
    def unfiltered(self) -> BaseSource:
        return self._unfiltered

    @property
    def inputs(self) -> list[str]:
        """The columns that the filter reads."""
        return self._inputs

    def over(self, source: BaseSource) -> FilteredSource:
        """The same filter over the same rows, got in another way."""
        filtered = copy.copy(self)
        filtered._source = filtered._unfiltered = source
        return filtered

    def positions_kept(self, partition: int, rows: int, background: Background) -> Iterator[Array]:
        """Within each `rows` rows of the unfiltered partition."""
        first_rows = range(self._first_rows[partition], self._first_rows[partition + 1], rows)
        tables: Iterable[pa.Table | None] = [None] * len(first_rows)
        if self._inputs:
            tables = self._source.pieces(partition, self._inputs, rows, background)
        return (
            self._positions_in(table, partition, first_row, rows)
            for table, first_row in zip(tables, first_rows, strict=True)
        )

    def _positions_in(
        self, piece: pa.Table | None, partition: int, first_row: int, rows: int
    ) -> Array:
        """Those that are kept in a piece. A filter that reads no column has kept them all."""
        if self._inputs:
            positions = self._rows_kept(piece)
        else:
            positions = np.arange(min(rows, self._first_rows[partition + 1] - first_row))
        deletions = self._source.deletions
        return deletions.live(positions, first_row) if deletions else positions

    def _count(self, background: Background, partition: int) -> tuple[int, int]:
        """The number of rows kept, and a checksum of their positions."""
        if not self._inputs and not len(self._rows_kept(pa.table({"": [0]}))):  # a constant
            return 0, 0
        with error_context(self.describe(partition)):
            kept = checksum = 0
            for positions in self.positions_kept(partition, _COUNTING_ROWS, background):
                kept, checksum = kept + len(positions), zlib.crc32(positions.tobytes(), checksum)
        return kept, checksum

    def _rows_kept(self, table: pa.Table) -> Any:
        assert self._filter
        inputs = table.select(self._inputs or table.column_names[:1])
        try:
            casts = {
                n: _as_type(inputs[n], self._casts[n]) for n in self._inputs if n in self._casts
            }
            return self._filter.rows_kept(with_columns(inputs, casts))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise DataError(
                f"the filter fails on its rows ({one_line(error)}); change it"
            ) from None

    def is_whole(self, partition: int) -> bool:
        return self.partition_rows[partition] == self._source.partition_rows[partition]

    def state_fingerprint(self) -> Iterable[bytes]:
        checksums = sorted(self.kept().checksums.items())
        return [*self._source.state_fingerprint(), repr(checksums).encode()]

    def fingerprint(self) -> Iterable[Any] | None:
        exact = self._source.fingerprint()
        return (
            None if exact is None else chain(exact, self.state_fingerprint(), [str(self._filter)])
        )

    def with_files(self, replace: Callable[[Any], Any]) -> BaseSource | None:
        inner = self._source.with_files(replace)
        return None if inner is None else self.over(inner)

    def sample(self) -> Iterable[Any]:
        return self._source.sample()

    def sizes(self, path: Path, field: Field) -> Sizes:
        shares = np.divide(self.partition_rows, np.maximum(self._source.partition_rows, 1))
        return Sizes(
            *((shares * each).astype(np.int64) for each in self._source.sizes(path, field))
        )

    def with_nulls(self, path: Path, field: Field) -> Iterable[int]:
        return self._source.with_nulls_among(path, field, self.is_whole)

    def narrow(self, leaves: Collection[Path], microseconds: Collection[str]) -> None:
        # The filter may look at any field of its inputs.
        whole = [path[:1] if path[0] in self._inputs else path for path in leaves]
        self._source.narrow(whole, microseconds)

    def repartitioned(self, rows: int) -> BaseSource:
        inner = self._source.repartitioned(
            rows * self._first_rows[-1] // max(sum(self.partition_rows), 1)
        )
        return self if inner is self._source else FilteredSource(inner, self._filter)


def _as_type(column: pa.ChunkedArray, arrow_type: pa.DataType) -> Any:
    is_vacant = column.null_count == len(column)
    return pa.nulls(len(column), arrow_type) if is_vacant else column.cast(arrow_type)


def _common_types(
    source: BaseSource, row_filter: RowFilter
) -> tuple[pa.Schema, dict[str, pa.DataType]]:
    """One type for each column that the filter may read, and those to which some file is cast."""
    schemas = source.schemas().values()
    names = {name for schema in schemas for name in schema.names if row_filter.may_need(name)}
    common, casts = {}, []
    for name in sorted(names):
        indices = ((schema, schema.get_field_index(name)) for schema in schemas)
        types = list(dict.fromkeys(pa.null() if i < 0 else s.field(i).type for s, i in indices))
        if len(types) > 1 or source.declares_types:
            casts.append(name)
            types = [each.value_type if pa.types.is_dictionary(each) else each for each in types]
        try:
            versions = [pa.schema({name: each}) for each in types]
            common[name] = pa.unify_schemas(versions, promote_options="permissive").field(0).type
        except pa.ArrowException:
            common[name] = types[0]  # an error only if the filter does read it, and then by file
    return pa.schema(common), {name: common[name] for name in casts}
