"""The reader at the bottom of a dataset: a source's partitions, as tables of selected columns."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuloader._base.errors import DataError, error_context
from gpuloader._base.stats import timing
from gpuloader._base.workers import Background, no_background
from gpuloader._dataset.readers.base import Reader
from gpuloader._dataset.readers.bounded_cache import BoundedCache, PartitionCursor
from gpuloader._dataset.readers.digests import UnknownInput, column_types, short_digest
from gpuloader._dataset.readers.pass_settings import LaneDemand, PassSettings
from gpuloader._dataset.readers.pieces import piece_bounds
from gpuloader._dataset.readers.source_sizes import estimate_partition_sizes, largest_share
from gpuloader._dataset.readers.unfilled_nulls import (
    UnfilledColumn,
    unfilled_in_metadata,
    unfilled_in_tables,
)
from gpuloader._dataset.steps import TransformStep
from gpuloader._plan import Slice
from gpuloader._plan.lanes import ENOUGH_LANES
from gpuloader._sources import ROW_NUMBER, BaseSource, FilteredSource
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.filtered import unfiltered
from gpuloader._sources.python.table import TableSource
from gpuloader._table import AnyTable, Array, Column, Field, Schema, TensorTable, unnest
from gpuloader._table.arrow import column_from_arrow
from gpuloader._table.casting import UnfilledError, describe_unfilled
from gpuloader._table.device_table import DeviceColumn
from gpuloader._table.devices import keep_alive, to_device
from gpuloader._table.weights import require_loadable_rows

_MAX_RESIDENT_ROWS = 1 << 32  # the GPU's kernels number a table's rows in 32 bits
_OPEN_STREAMS = 4  # how many partitions that are too large to keep whole may be open at once


class SourceReader(Reader):
    """A reader that converts a source's Arrow or GPU tables: it selects, casts and fills columns.

    `row_index` names an added column of row numbers. In a pass with lanes, partitions of a source
    that cannot seek are kept decoded from one slice to the next.
    """

    def __init__(
        self, source: BaseSource, selected: list[SelectedColumn], row_index: str | None
    ) -> None:
        fields = [field for column in selected for field in column.batch_fields()]
        if row_index is not None:
            fields.append(Field(row_index, np.dtype(np.int64)))
        super().__init__(Schema(fields))
        self.source = source
        self.device = source.device
        self.is_in_memory = source.is_in_memory
        self.is_seekable = source.is_seekable
        self._selected = selected
        self._row_index = row_index
        self._names = list(self.schema)
        # The top-level columns that the source is asked for.
        self._source_columns = list(dict.fromkeys(column.path[0] for column in selected))
        # After a filter, only the source knows which numbers the rows had.
        self._source_numbers_rows = row_index is not None and isinstance(source, FilteredSource)
        if self._source_numbers_rows:
            self._source_columns.append(ROW_NUMBER)
        self._fused_steps: tuple[TransformStep, ...] = ()  # they make ids as columns are read
        self._lane_cache = BoundedCache(0)
        sizes = estimate_partition_sizes(source, selected, has_row_index=row_index is not None)
        self._set_partitions(source.partition_rows, sizes.in_batches)
        self._set_held_bytes(sizes.in_window)

    def _set_held_bytes(self, held_bytes: NDArray[np.int64]) -> None:
        """Record the size of each partition as a window holds it."""
        self._held_bytes = held_bytes
        self._held_total = int(held_bytes.sum())
        self.held_share = largest_share(held_bytes, self.partition_bytes)

    def __getstate__(self) -> dict[str, Any]:
        """Leave `_without_demand` out of copies and pickles: a copy may get another source."""
        return {name: value for name, value in vars(self).items() if name != "_without_demand"}

    def with_source(self, source: BaseSource) -> SourceReader:
        """Return a copy that reads from `source`, which must have the same partitions and rows."""
        reader = copy.copy(self)
        reader.source = source
        return reader

    def describe(self, partition: int) -> str:
        return self.source.describe(partition)

    @property
    def gpu_table(self) -> TensorTable | None:
        table = self.source.device_table if isinstance(self.source, TableSource) else None
        if table is None or self._row_index is not None or self.rows >= _MAX_RESIDENT_ROWS:
            return None
        views = {}
        for column in self._selected:
            data = table[column.path[0]]
            if column.is_masked or not isinstance(data, DeviceColumn):
                return None
            view = data.view_without_copy(column.field)
            if view is None:
                return None
            views[column.batch_name] = view
        return TensorTable._unchecked(views, self.rows)

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        source = self.source.with_partition_rows(rows)
        if source is self.source:
            return self
        return type(self)(source, self._selected, self._row_index)

    def project(self, names: Collection[str]) -> Reader:
        wanted = [
            column
            for column in self._selected
            if any(field.name in names for field in column.batch_fields())
        ]
        if not wanted:  # some column must be read, even for row numbers alone
            wanted = self._selected[:1]
        row_index = self._row_index if self._row_index in names else None
        return type(self)(self.source, wanted, row_index)

    def max_lanes(self, demand: LaneDemand) -> float:
        """Count the partitions that can be kept decoded, since each lane keeps its own."""
        if self.is_seekable:
            return math.inf
        if self.device is not None:  # on a GPU, threads cannot share a kept partition
            return 0
        if self._held_total <= demand.keep_bytes:
            return math.inf
        typical_bytes = np.average(self._held_bytes, weights=self._held_bytes)
        lanes_that_fit = demand.keep_bytes / typical_bytes
        # A lane shares one partition with its neighbour, and comes back to the one that it began
        # in. So with a lane for every two partitions, each is decoded about twice.
        lanes_worth_decoding = max(len(self.partition_rows) / 2, ENOUGH_LANES)
        return max(min(lanes_that_fit, lanes_worth_decoding), 1)

    def for_pass(self, settings: PassSettings) -> Reader:
        if settings.demand is None or self.device is not None or self.is_seekable:
            return self
        reader = copy.copy(self)
        reader._demand = settings.demand
        reader._lane_cache = BoundedCache(settings.demand.keep_bytes)
        return reader

    # Reading

    def take(self, rows: Array) -> AnyTable:
        if len(rows):
            with error_context(self.source.describe()):
                table = self.source.take(rows, self._source_columns)
                if table is not None:
                    return self._convert_table(table, rows)
        return super().take(rows)

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        if self._will_revisit(slice_):
            return self._read_with_cursor(slice_, piece_rows, background)
        return self._read_afresh(slice_, piece_rows, background)

    def _will_revisit(self, slice_: Slice) -> bool:
        """Tell whether the pass will come back for more of this slice's partition."""
        rows = self.partition_rows[slice_.partition]
        return self._demand is not None and slice_.stop - slice_.start < rows

    def _can_keep_whole(self, partition: int) -> bool:
        """Tell whether the lanes have room to keep all of this partition decoded."""
        assert self._demand
        held_bytes = self._held_bytes[partition]
        # The lanes were counted for a typical partition, so allow this one twice a lane's share.
        for_half_the_lanes = min(held_bytes * self._demand.lanes / 2, self._held_total)
        return max(for_half_the_lanes, held_bytes) <= self._demand.keep_bytes

    def _read_with_cursor(
        self, slice_: Slice, piece_rows: int, background: Background
    ) -> Iterator[TensorTable]:
        """Read a slice through a cursor on its partition, which is kept for the next slice."""
        assert self._demand
        if not self._demand.keep_bytes:
            return self._without_demand.read(slice_, piece_rows, background)
        partition = slice_.partition
        rows = self.partition_rows[partition]
        held_rows = rows
        held_bytes = int(self._held_bytes[partition])
        if not self._can_keep_whole(partition):
            stream_bytes = self._demand.keep_bytes // _OPEN_STREAMS
            piece_bytes = stream_bytes // 4  # the rest is for the source's own buffers
            held_rows = max(rows * piece_bytes // max(held_bytes, 1), 1)
            held_bytes = min(held_bytes, stream_bytes)
            background = no_background
        whole = Slice(partition, 0, rows)
        open_pieces = partial(self._without_demand.read, whole, held_rows, background)
        cursor = self._lane_cache.get(
            key=(partition, *self._names),
            make=partial(PartitionCursor, open_pieces, rows),
            weight=held_bytes,
            progress=slice_.stop / rows,
        )
        return (cursor.read(start, stop) for start, stop in piece_bounds(slice_, piece_rows))

    @cached_property
    def _without_demand(self) -> SourceReader:
        """A copy that keeps nothing between reads. Cursors get their pieces from it."""
        reader = copy.copy(self)
        reader._demand = None
        reader._lane_cache = BoundedCache(0)
        return reader

    def _read_afresh(
        self, slice_: Slice, piece_rows: int, background: Background
    ) -> Iterator[TensorTable]:
        """Read a slice by going through its partition from the first row."""
        tables = self.source.pieces(slice_.partition, self._source_columns, piece_rows, background)
        return self._converted(tables, slice_, piece_rows)

    def _converted(
        self, tables: Iterator[Any], slice_: Slice, piece_rows: int
    ) -> Iterator[TensorTable]:
        """Yield a slice's pieces, from the source's tables for its whole partition."""
        partition = slice_.partition
        rows = self.partition_rows[partition]

        def next_table(first_row: int) -> Any:
            table = next(tables, None)
            is_last = first_row + piece_rows >= rows
            has_surplus = is_last and any(extra.num_rows for extra in tables)
            if table is None or table.num_rows != min(piece_rows, rows - first_row) or has_surplus:
                raise DataError(f"partition {partition} does not have the {rows} rows it declares")
            return table

        with error_context(self.source.describe(partition)):
            for first_row in range(0, slice_.stop, piece_rows):
                if first_row + piece_rows <= slice_.start:
                    next_table(first_row)  # it lies before the slice
                    continue
                start = max(slice_.start, first_row)
                # One expression, so that this suspended frame keeps no piece alive.
                yield self._convert_table(
                    next_table(first_row).slice(start - first_row, slice_.stop - start),
                    int(self.first_rows[partition]) + start,
                )

    def _convert_table(self, table: Any, row_numbers: int | Array) -> TensorTable:
        """Convert a source's table. `row_numbers` is that of its first row, or those of all."""
        if self.device is not None:
            keep_alive(table)
        columns: list[Column] = []
        try:
            for selected in self._selected:
                column, masks = selected.to_column(table)
                columns += (column, *masks)
        except UnfilledError:
            raise self._unfilled_error(table) from None
        if self._source_numbers_rows:
            columns.append(table[ROW_NUMBER].to_numpy())
        elif self._row_index is not None:
            if isinstance(row_numbers, int):
                columns.append(np.arange(table.num_rows, dtype=np.int64) + row_numbers)
            else:
                columns.append(row_numbers.astype(np.int64))
        piece = TensorTable._unchecked(dict(zip(self._names, columns, strict=True)), table.num_rows)
        require_loadable_rows(piece)
        for step in self._fused_steps:
            with timing("transform"):
                piece = step.apply_id_map(piece)
        return piece if self.device is None else piece._on(self.device)

    # Nulls that need a fill

    @cached_property
    def unfilled_columns(self) -> list[UnfilledColumn]:
        """The columns that metadata shows to need a fill, each with a partition that does."""
        return unfilled_in_metadata(self.source, self._selected)

    def require_fills(self) -> None:
        if not self.unfilled_columns:
            return
        partition = self.unfilled_columns[0].partition
        here = self.source.describe(partition)
        # A column's place is None where it is the one that the message begins with.
        places: dict[Field, str | None] = {}
        for field, place in self._places_of_unfilled().items():
            places[field] = None if place == here else place
        # Metadata may not show all such columns, as with lists, so look at some rows too.
        with error_context(here):
            tables = self.source.pieces(
                partition, self._source_columns, self.piece_rows(partition), no_background
            )
            places |= dict.fromkeys(unfilled_in_tables([next(tables)], self._selected))
        raise DataError(f"{here}: {describe_unfilled(places)}")

    def _places_of_unfilled(self) -> dict[Field, str]:
        return {
            column.field: self.describe(partition) for column, partition in self.unfilled_columns
        }

    def _unfilled_error(self, table: Any) -> DataError:
        """Make the error for a null in `table`. It names every column that is cheap to check."""
        tables = [table]
        if self.is_in_memory:
            for partition in np.flatnonzero(self.partition_rows).tolist():
                tables.append(self.source.read(partition, self._source_columns))
        places: dict[Field, str | None] = dict.fromkeys(unfilled_in_tables(tables, self._selected))
        for field, place in self._places_of_unfilled().items():
            places.setdefault(field, place)
        return DataError(describe_unfilled(places))

    # Identity

    def selected_columns(self) -> list[SelectedColumn] | None:
        return self._selected

    def table_versions(self) -> list[tuple[str, int]]:
        return [self.source.table_version] if self.source.table_version else []

    def digest_of_columns(self) -> str:
        paths = [column.path for column in self._selected]
        # The repr of a NumPy scalar depends on NumPy's version.
        fills = [
            column.fill.item() if isinstance(column.fill, np.generic) else column.fill
            for column in self._selected
        ]
        return short_digest([repr((column_types(self.schema), paths, fills)).encode()])

    def state_fingerprint(self) -> Iterable[bytes]:
        # A table in memory has no files, so a sample of its rows identifies it.
        source = unfiltered(self.source)
        samples = source.sample() if isinstance(source, TableSource) else ()
        sample_bytes = chain.from_iterable(map(self._sample_bytes, samples))
        row_counts = repr(self.partition_rows).encode()
        return chain([row_counts], self.source.state_fingerprint(), sample_bytes)

    def cache_key_parts(self) -> Iterator[object]:
        yield self.partition_rows, self.digest_of_columns(), self._row_index
        exact_fingerprint = self.source.fingerprint()
        if exact_fingerprint is None:
            yield UnknownInput(self.source.describe())
            yield from self.state_fingerprint()
        else:
            yield from exact_fingerprint

    def _sample_bytes(self, table: Any) -> Iterator[bytes]:
        """Yield the values and offsets of each selected column in a sample of the source."""
        for column in self._selected:
            is_text = column.field.is_text
            # Any fill will do here, and a null that needs one is reported when it is read.
            fill = 0 if column.fill is None and not is_text else column.fill
            # `dense=` is ignored, since a row that a filter leaves out may have any shape.
            field = column.field if column.stored is None else column.stored
            converted = column_from_arrow(table[column.path[0]], column.path, field, fill)
            values, levels = unnest(converted.column)
            if is_text:
                yield repr(values.to_pylist()).encode()
            else:
                yield to_device(values, None).tobytes()
            for offsets in levels:
                yield to_device(offsets, None).tobytes()
