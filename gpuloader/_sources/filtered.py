"""A source that applies a filter, and a table's deletions, to another source."""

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
from gpuloader._sources.parquet.source import ParquetSource
from gpuloader._sources.pieces import in_pieces, take_rows
from gpuloader._sources.row_filter import RowFilter, without_dictionary
from gpuloader._table import Array, Field, Path
from gpuloader._table.device_table import with_columns

# The name of a pseudo-column that has each row's number in the source, before the filter.
ROW_NUMBER = "\0row"
_COUNTING_PIECE_ROWS = 1 << 16
_PARTITIONS_PER_JOB = 16
_REMOTE_COUNTING_THREADS = 16  # fewer than the requests in flight, since each holds decoded rows


class KeptRows(NamedTuple):
    """What a filter keeps of a source.

    Attributes:
        rows: The number of rows kept in each partition.
        checksums: A checksum of the kept rows' positions, by partition. It is there only for the
            partitions in which the filter keeps some rows and drops others.
    """

    rows: list[int]
    checksums: dict[int, int]


class _PartitionCount(NamedTuple):
    """The number of rows kept in one partition, and a checksum of their positions."""

    rows: int
    checksum: int


class FilteredSource(BaseSource):
    """The rows of another source that a filter keeps, and that its table has not deleted.

    It has the same partitions, with fewer rows. To count those, it reads the filter's columns
    wherever metadata cannot tell, unless `kept` brings the counts from an index. Only the counts
    are stored. Each pass applies the filter anew, so memory stays flat.
    """

    def __init__(
        self, source: BaseSource, row_filter: RowFilter | None, kept: KeptRows | None = None
    ) -> None:
        if source.device is not None:
            raise ValueError("filter: Arrow cannot filter data on a GPU; filter it there first")
        self._source = source
        self._filter = row_filter
        self.schema = source.schema
        self.table_version = source.table_version
        self._inputs: list[str] = []
        self._casts: dict[str, pa.DataType] = {}
        if row_filter:
            common_schema, self._casts = _common_types(source, row_filter)
            self._inputs = row_filter.columns_read(common_schema, source.describe())
        # The number of each unfiltered partition's first row, and then the total.
        self._first_rows = list(accumulate(source.partition_rows, initial=0))
        self._kept = kept

    @property
    def inputs(self) -> list[str]:
        """The columns that the filter reads."""
        return self._inputs

    def leaves_needed_for(self, leaves: Collection[Path]) -> list[Path]:
        """Return the paths that the unfiltered source must read, if `leaves` are to be loaded."""
        # The filter may look at any field of its inputs, so those columns are needed whole.
        return [path[:1] if path[0] in self._inputs else path for path in leaves]

    def over(self, source: BaseSource) -> FilteredSource:
        """Return the same filter and counts over `source`, which must have the same rows."""
        filtered = copy.copy(self)
        filtered._source = source
        return filtered

    # Counting

    @cached_property
    def partition_rows(self) -> list[int]:  # type: ignore[override]
        return self.kept().rows

    def is_whole(self, partition: int) -> bool:
        """Tell whether every row of a partition is kept."""
        return self.partition_rows[partition] == self._source.partition_rows[partition]

    def kept(self, run_jobs: RunJobs | None = None) -> KeptRows:
        """Return the counts of kept rows. The first call counts them, with `run_jobs` if given."""
        if self._kept is None:
            self._kept = self._count_all(run_jobs)
        return self._kept

    def _count_all(self, run_jobs: RunJobs | None) -> KeptRows:
        pruning_results = self._usable_pruning_results()
        live_rows = list(self._source.partition_rows)
        if deletions := self._source.deletions:
            live_rows = np.subtract(live_rows, deletions.counts(self._first_rows)).tolist()

        kept = KeptRows(rows=[0] * len(live_rows), checksums={})
        undecided = []
        for partition, keeps_all in enumerate(pruning_results):
            if keeps_all:
                kept.rows[partition] = live_rows[partition]
            elif keeps_all is None and live_rows[partition]:
                undecided.append(partition)

        if run_jobs:
            starts = range(0, len(undecided), _PARTITIONS_PER_JOB)
            jobs = [undecided[start : start + _PARTITIONS_PER_JOB] for start in starts]
            counts = list(chain.from_iterable(run_jobs(self._count_partitions, jobs, "Filtering")))
        else:
            counts = self._count_partitions(undecided, "Filtering")
        for partition, (rows, checksum) in zip(undecided, counts, strict=True):
            kept.rows[partition] = rows
            if 0 < rows < live_rows[partition]:
                kept.checksums[partition] = checksum
        return kept

    def _usable_pruning_results(self) -> Sequence[bool | None]:
        """Return a Parquet source's pruning results, or all None if its files' types differ.

        A file is pruned in its own types, which round and overflow unlike the common ones.
        """
        partition_count = len(self._source.partition_rows)
        if not self._filter:
            return [True] * partition_count
        if not isinstance(self._source, ParquetSource):  # no other format has statistics
            return [None] * partition_count
        for name in self._casts.keys() & self._inputs:
            schemas = self._source.schemas().values()
            types = {field.type for schema in schemas for field in schema if field.name == name}
            primitive_types = set(filter(pa.types.is_primitive, types - {pa.null()}))
            if len(primitive_types) > 1:
                return [None] * partition_count
        return self._source.pruning_results()

    def _count_partitions(
        self, partitions: list[int], progress_label: str | None = None
    ) -> list[_PartitionCount]:
        threads = _REMOTE_COUNTING_THREADS if self._source.is_remote else cores_for_rank()
        fetchers = Workers(FETCH_THREADS)
        try:
            count_one = partial(self._count_partition, fetchers.submit)
            return map_with_progress(count_one, partitions, threads, progress_label)
        finally:
            fetchers.close()

    def _count_partition(self, background: Background, partition: int) -> _PartitionCount:
        if not self._inputs:  # the filter is a constant, so any one row shows its value
            one_row = pa.table({"": [0]})
            if not len(self._apply_filter(one_row)):
                return _PartitionCount(rows=0, checksum=0)
        rows = checksum = 0
        with error_context(self.describe(partition)):
            for positions in self.positions_kept(partition, _COUNTING_PIECE_ROWS, background):
                rows += len(positions)
                checksum = zlib.crc32(positions.tobytes(), checksum)
        return _PartitionCount(rows, checksum)

    # Reading

    def read(self, partition: int, columns: list[str]) -> pa.Table:
        all_rows = self._source.partition_rows[partition]
        return next(self.pieces(partition, columns, all_rows, no_background))

    def pieces(
        self, partition: int, columns: list[str], rows: int, background: Background
    ) -> Iterator[pa.Table]:
        stored_columns = [name for name in columns if name != ROW_NUMBER]
        wants_row_numbers = ROW_NUMBER in columns
        first_rows = count(self._first_rows[partition], step=rows)  # of each unfiltered piece
        if self.is_whole(partition):
            tables = self._source.pieces(partition, stored_columns, rows, background)
            return map(self._add_row_numbers, tables, first_rows) if wants_row_numbers else tables

        def filter_piece(table: pa.Table, first_row: int) -> pa.Table:
            positions = self._positions_in_piece(table, partition, first_row, rows)
            row_numbers = {}
            if wants_row_numbers:
                row_numbers[ROW_NUMBER] = self._row_numbers(positions + first_row)
            return with_columns(take_rows(table.select(stored_columns), positions), row_numbers)

        needed_columns = list(dict.fromkeys([*stored_columns, *self._inputs]))
        tables = self._source.pieces(partition, needed_columns, rows, background)
        return in_pieces(map(filter_piece, tables, first_rows), rows)

    def positions_kept(self, partition: int, rows: int, background: Background) -> Iterator[Array]:
        """Return the positions of the kept rows within each unfiltered piece of `rows` rows."""
        first_rows = range(self._first_rows[partition], self._first_rows[partition + 1], rows)
        tables: Iterable[pa.Table | None] = [None] * len(first_rows)
        if self._inputs:
            tables = self._source.pieces(partition, self._inputs, rows, background)
        return (
            self._positions_in_piece(table, partition, first_row, rows)
            for table, first_row in zip(tables, first_rows, strict=True)
        )

    def _positions_in_piece(
        self, piece: pa.Table | None, partition: int, first_row: int, rows: int
    ) -> Array:
        """Return the positions of the rows in an unfiltered piece that are kept and not deleted."""
        if self._inputs:
            positions = self._apply_filter(piece)
        else:  # there is no filter, or it is always true; if always false, nothing is read
            rows_left = self._first_rows[partition + 1] - first_row
            positions = np.arange(min(rows, rows_left))
        deletions = self._source.deletions
        return deletions.drop_deleted(positions, first_row) if deletions else positions

    def _apply_filter(self, table: pa.Table) -> Array:
        """Cast the filter's columns to their common types, and return the matching positions."""
        assert self._filter
        # A constant filter still needs a column, to have rows.
        inputs = table.select(self._inputs or table.column_names[:1])
        try:
            cast_columns = {
                name: _cast_column(inputs[name], self._casts[name])
                for name in self._inputs
                if name in self._casts
            }
            return self._filter.matching_positions(with_columns(inputs, cast_columns))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise DataError(
                f"the filter fails on its rows ({one_line(error)}); change it"
            ) from None

    def _add_row_numbers(self, table: pa.Table, first_row: int) -> pa.Table:
        row_numbers = self._row_numbers(np.arange(table.num_rows) + first_row)
        return with_columns(table, {ROW_NUMBER: row_numbers})

    def _row_numbers(self, stored_rows: Array) -> pa.Array:
        """Return the values of `ROW_NUMBER` for these stored rows. Deleted rows do not count."""
        deletions = self._source.deletions
        return pa.array(deletions.renumber(stored_rows) if deletions else stored_rows)

    # The other methods of `BaseSource`

    def describe(self, partition: int | None = None) -> str:
        return self._source.describe(partition)

    def state_fingerprint(self) -> Iterable[bytes]:
        checksums = sorted(self.kept().checksums.items())
        return [*self._source.state_fingerprint(), repr(checksums).encode()]

    def fingerprint(self) -> Iterable[Any] | None:
        source_fingerprint = self._source.fingerprint()
        if source_fingerprint is None:
            return None
        return chain(source_fingerprint, self.state_fingerprint(), [str(self._filter)])

    def sizes(self, path: Path, field: Field) -> Sizes:
        fractions_kept = np.divide(self.partition_rows, np.maximum(self._source.partition_rows, 1))
        unfiltered = self._source.sizes(path, field)
        return Sizes(
            values=(fractions_kept * unfiltered.values).astype(np.int64),
            text_bytes=(fractions_kept * unfiltered.text_bytes).astype(np.int64),
        )

    def partitions_with_nulls(
        self, path: Path, field: Field, is_wanted: Callable[[int], bool]
    ) -> Iterable[int]:
        # In a partition that is not whole, the filter may drop the rows that have the nulls.
        return self._source.partitions_with_nulls(
            path, field, lambda partition: is_wanted(partition) and self.is_whole(partition)
        )

    def with_partition_rows(self, rows: int) -> BaseSource:
        # Make the source's partitions larger, so that about `rows` of each are kept.
        total_rows = self._first_rows[-1]
        kept_rows = max(sum(self.partition_rows), 1)
        source = self._source.with_partition_rows(rows * total_rows // kept_rows)
        return self if source is self._source else FilteredSource(source, self._filter)


def unfiltered(source: BaseSource) -> BaseSource:
    """Return the source beneath a filter, or `source` itself if it has none."""
    return source._source if isinstance(source, FilteredSource) else source


def _cast_column(column: pa.ChunkedArray, arrow_type: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """Cast a column. One that is all nulls can become any type, even if Arrow has no such cast."""
    is_all_null = column.null_count == len(column)
    return pa.nulls(len(column), arrow_type) if is_all_null else column.cast(arrow_type)


def _common_types(
    source: BaseSource, row_filter: RowFilter
) -> tuple[pa.Schema, dict[str, pa.DataType]]:
    """Return one type for each column that the filter may read, and the casts that this needs."""
    schemas = source.schemas().values()
    names = {name for schema in schemas for name in schema.names if row_filter.may_need(name)}
    common_types, casts = {}, {}
    for name in sorted(names):
        types = list(dict.fromkeys(_type_or_null(schema, name) for schema in schemas))
        needs_cast = len(types) > 1 or source.declares_types
        if needs_cast:
            types = list(map(without_dictionary, types))
        common_types[name] = _unify_types(name, types)
        if needs_cast:
            casts[name] = common_types[name]
    return pa.schema(common_types), casts


def _type_or_null(schema: pa.Schema, name: str) -> pa.DataType:
    index = schema.get_field_index(name)
    return pa.null() if index < 0 else schema.field(index).type


def _unify_types(name: str, types: list[pa.DataType]) -> pa.DataType:
    """Return the type that Arrow promotes all the `types` to, or the first if there is none."""
    try:
        schemas = [pa.schema({name: arrow_type}) for arrow_type in types]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return types[0]  # the cast fails later, naming the file, if the filter does read the column
