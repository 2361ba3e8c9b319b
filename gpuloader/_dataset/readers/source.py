"""A source's partitions as `TensorTable`s of the selected columns."""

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
from gpuloader._dataset.readers.base import (
    LaneDemand,
    PassSettings,
    Reader,
    UnknownInput,
    digest,
    piece_bounds,
    types_of,
)
from gpuloader._dataset.readers.keeping import Keeper, OpenPartition
from gpuloader._dataset.steps import TransformStep
from gpuloader._plan import Slice
from gpuloader._plan.lanes import ENOUGH_LANES
from gpuloader._sources import ROW_NUMBER, BaseSource, FilteredSource
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._table import Array, Column, Field, Schema, TensorTable, unnested
from gpuloader._table.arrow import column_from_arrow
from gpuloader._table.casting import UnfilledError, describe_unfilled
from gpuloader._table.device_table import DeviceColumn
from gpuloader._table.devices import keep_alive, to_device
from gpuloader._table.weights import require_loadable_rows, require_row_size

PYTHON_OBJECT_BYTES = 64  # what a string costs in a batch, beyond its text
ARROW_STRING_BYTES = 16  # what it costs until then
_MAX_RESIDENT_ROWS = 1 << 32  # the GPU's kernels number a table's rows in 32 bits
_OPEN_STREAMS = 4  # of partitions that are too large to keep whole
_INNER_OFFSET_BYTES = 2  # for each value: metadata does not count inner lists, so say they hold 4


class SourceReader(Reader):
    def __init__(
        self, source: BaseSource, selected: list[SelectedColumn], row_index: str | None
    ) -> None:
        self.source, self._selected, self._row_index = source, selected, row_index
        fields = [field for column in selected for field in column.batch_fields()]
        self._columns = list(dict.fromkeys(column.path[0] for column in selected))
        if row_index is not None:
            fields.append(Field(row_index, np.dtype(np.int64)))
            self._columns += [ROW_NUMBER] * isinstance(source, FilteredSource)
        super().__init__(Schema(fields))
        self._names = list(self.schema)
        self._steps: tuple[TransformStep, ...] = ()  # that turn columns into ids as they are read
        self.is_in_memory = source.is_in_memory
        self.device, self.is_seekable = source.device, source.is_seekable
        self._keeper = Keeper(0)
        weights, strings = self._weigh()
        self._set_partitions(source.partition_rows, weights)
        self._set_held_bytes(weights - strings * (PYTHON_OBJECT_BYTES - ARROW_STRING_BYTES))

    def _set_held_bytes(self, held_bytes: NDArray[np.int64]) -> None:
        self._held_bytes, self._held_total = held_bytes, int(held_bytes.sum())
        shares = held_bytes / np.maximum(self.partition_bytes, 1)
        self.held_share = float(shares.max(initial=0)) or 1

    def __getstate__(self) -> dict[str, Any]:
        """A copy may get another source."""
        return {name: value for name, value in vars(self).items() if name != "_without_demand"}

    def over(self, source: BaseSource) -> SourceReader:
        """The same columns of the same partitions, got in another way."""
        reader = copy.copy(self)
        reader.source = source
        return reader

    def describe(self, partition: int) -> str:
        return self.source.describe(partition)

    @property
    def resident(self) -> TensorTable | None:
        table = self.source.device_table
        if table is None or self._row_index is not None or self.rows >= _MAX_RESIDENT_ROWS:
            return None
        columns = {}
        for each in self._selected:
            data = table[each.path[0]]
            if each.is_masked or not isinstance(data, DeviceColumn):
                return None
            if (column := data.view_without_copy(each.field)) is None:
                return None
            columns[each.batch_name] = column
        return TensorTable._unchecked(columns, self.rows)

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        source = self.source.repartitioned(rows)
        is_same = source is self.source
        return self if is_same else type(self)(source, self._selected, self._row_index)

    def project(self, names: Collection[str]) -> Reader:
        wanted = [
            each for each in self._selected if any(f.name in names for f in each.batch_fields())
        ]
        row_index = self._row_index if self._row_index in names else None
        return type(self)(self.source, wanted or self._selected[:1], row_index)

    def most_lanes(self, demand: LaneDemand) -> float:
        """Each lane keeps its partition decoded. On a GPU, threads cannot share one."""
        if self.is_seekable:
            return math.inf
        if self.device is not None:
            return 0
        if self._held_total <= demand.keep_bytes:
            return math.inf
        kept = demand.keep_bytes / np.average(self._held_bytes, weights=self._held_bytes)
        # A lane shares one partition with its neighbour, and comes back to the one that it began
        # in. So with a lane for every two partitions, each is decoded about twice.
        return max(min(kept, max(len(self.partition_rows) / 2, ENOUGH_LANES)), 1)

    def for_pass(self, reading: PassSettings) -> Reader:
        if reading.demand and self.device is None and not self.is_seekable:
            reader = copy.copy(self)
            reader._demand, reader._keeper = reading.demand, Keeper(reading.demand.keep_bytes)
            return reader
        return self

    def take(self, rows: Array) -> TensorTable:
        with error_context(self.source.describe()):
            if len(rows) and (table := self.source.take(rows, self._columns)) is not None:
                return self._convert(table, rows)
        return super().take(rows)

    def selected_columns(self) -> list[SelectedColumn] | None:
        return self._selected

    def table_versions(self) -> list[tuple[str, int]]:
        return [self.source.table_version] if self.source.table_version else []

    def digest_of_columns(self) -> str:
        fills = [
            each.fill.item() if isinstance(each.fill, np.generic) else each.fill
            for each in self._selected
        ]
        paths = [each.path for each in self._selected]
        return digest([repr((types_of(self.schema), paths, fills)).encode()])

    def state_fingerprint(self) -> Iterable[bytes]:
        sample = (array for table in self.source.sample() for array in self._arrays_of(table))
        return chain([repr(self.partition_rows).encode()], self.source.state_fingerprint(), sample)

    def cache_key_parts(self) -> Iterator[Any]:
        yield self.partition_rows, self.digest_of_columns(), self._row_index
        exact = self.source.fingerprint()
        yield from (
            [UnknownInput(self.source.describe()), *self.state_fingerprint()]
            if exact is None
            else exact
        )

    def _arrays_of(self, table: Any) -> Iterator[bytes]:
        for each in self._selected:
            # Any fill will do here, and a null that needs one is reported when it is read.
            fill = 0 if each.fill is None and not each.field.is_text else each.fill
            field = each.stored or each.field  # a row that a filter leaves out may have any shape
            values, offsets = unnested(
                column_from_arrow(table[each.path[0]], each.path, field, fill).column
            )
            yield (
                repr(values.to_pylist()).encode()
                if each.field.is_text
                else to_device(values, None).tobytes()
            )
            yield from (to_device(array, None).tobytes() for array in offsets)

    def require_fills(self) -> None:
        if not self.unfilled:
            return
        partition = self.unfilled[0][1]
        here = self.source.describe(partition)
        places = {
            field: None if place == here else place
            for field, place in self._places_of_unfilled().items()
        }
        # Metadata may not show all of them, as in lists, so look at some rows too.
        with error_context(here):
            pieces = self.source.pieces(
                partition, self._columns, self.piece_rows(partition), no_background
            )
            places |= dict.fromkeys(self._unfilled_in([next(pieces)]))
        raise DataError(f"{here}: {describe_unfilled(places)}")

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        if self._is_cut(slice_):
            return self._read_kept(slice_, piece_rows, background)
        return self._read_afresh(slice_, piece_rows, background)

    def _is_cut(self, slice_: Slice) -> bool:
        """Whether the pass will come back for more of its partition."""
        rows = self.partition_rows[slice_.partition]
        return self._demand is not None and slice_.stop - slice_.start < rows

    def _fits_whole(self, partition: int) -> bool:
        assert self._demand
        # The lanes were counted for a typical partition, and this one may be somewhat larger.
        needed = min(self._held_bytes[partition] * self._demand.lanes / 2, self._held_total)
        return max(needed, self._held_bytes[partition]) <= self._demand.keep_bytes

    def _read_kept(
        self, slice_: Slice, piece_rows: int, background: Background
    ) -> Iterator[TensorTable]:
        assert self._demand
        if not self._demand.keep_bytes:
            return self._without_demand.read(slice_, piece_rows, background)
        partition, rows = slice_.partition, self.partition_rows[slice_.partition]
        weight, held_rows = int(self._held_bytes[partition]), rows
        if not self._fits_whole(partition):
            allowed = self._demand.keep_bytes // _OPEN_STREAMS
            # The rest of what is allowed is for the reader's own buffers.
            held_rows = max(rows * (allowed // 4) // max(weight, 1), 1)
            weight, background = min(weight, allowed), no_background
        pieces = partial(
            self._without_demand.read, Slice(partition, 0, rows), held_rows, background
        )
        key, make = (partition, *self._names), partial(OpenPartition, pieces, rows)
        kept = self._keeper.get(key, make, weight, slice_.stop / rows)
        return (kept.rows(*cut) for cut in piece_bounds(slice_, piece_rows))

    @cached_property
    def _without_demand(self) -> SourceReader:
        reader = copy.copy(self)
        reader._demand, reader._keeper = None, Keeper(0)
        return reader

    def _read_afresh(
        self, slice_: Slice, piece_rows: int, background: Background
    ) -> Iterator[TensorTable]:
        tables = self.source.pieces(slice_.partition, self._columns, piece_rows, background)
        return self._converted(tables, slice_, piece_rows)

    def _converted(
        self, tables: Iterator[Any], slice_: Slice, piece_rows: int
    ) -> Iterator[TensorTable]:
        partition, rows = slice_.partition, self.partition_rows[slice_.partition]

        def next_piece(first_row: int) -> Any:
            table = next(tables, None)
            surplus = first_row + piece_rows >= rows and any(more.num_rows for more in tables)
            if table is None or table.num_rows != min(piece_rows, rows - first_row) or surplus:
                raise DataError(f"partition {partition} does not have the {rows} rows it declares")
            return table

        with error_context(self.source.describe(partition)):
            for first_row in range(0, slice_.stop, piece_rows):
                start = max(slice_.start, first_row)
                if start >= first_row + piece_rows:
                    next_piece(first_row)
                    continue
                # One expression, so that this suspended frame keeps no piece alive.
                yield self._convert(
                    next_piece(first_row).slice(start - first_row, slice_.stop - start),
                    int(self.first_rows[partition]) + start,
                )

    def _convert(self, table: Any, rows: int | Array) -> TensorTable:
        """`rows` has the number of the table's first row, or of each."""
        if self.device is not None:
            keep_alive(table)
        columns: list[Column] = []
        try:
            for each in self._selected:
                column, masks = each.to_column(table)
                columns += (column, *masks)
        except UnfilledError:
            raise self._unfilled_error(table) from None
        if ROW_NUMBER in self._columns[-1:]:
            columns.append(table[ROW_NUMBER].to_numpy())
        elif self._row_index is not None:
            numbers = np.arange(table.num_rows) + rows if isinstance(rows, int) else rows
            columns.append(numbers.astype(np.int64))
        piece = TensorTable._unchecked(dict(zip(self._names, columns, strict=True)), table.num_rows)
        require_loadable_rows(piece)
        for step in self._steps:
            with timing("transform"):
                piece = step.apply_to_those_present(piece)
        return piece if self.device is None else piece._on(self.device)

    def _weigh(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The decoded size of each partition, and its number of strings, from metadata."""
        rows = np.array(self.source.partition_rows, np.int64)
        strings = np.zeros(len(rows))
        row_bytes, total = 0.0 if self._row_index is None else 8.0, np.zeros(len(rows))
        for column in self._selected:
            field = column.field
            value_bytes = field.dtype.itemsize + column.is_masked
            if not (field.is_list or field.is_text):
                row_bytes += math.prod(field.shape) * value_bytes
                continue
            values, text_bytes = self.source.sizes(column.path, field)
            strings += np.array(values, float) * field.is_text
            value_bytes += PYTHON_OBJECT_BYTES * field.is_text
            value_bytes += _INNER_OFFSET_BYTES * max(field.depth - 1, 0)
            total += (
                np.array(values, float) * value_bytes + np.array(text_bytes, float) * field.is_text
            )
            row_bytes += 8 * field.is_list * (1 + column.is_masked)
        total = (total + rows * max(row_bytes, 1)) * (rows > 0)
        if len(rows):
            heaviest = int((row_sizes := total / np.maximum(rows, 1)).argmax())
            with error_context(self.source.describe(heaviest)):
                require_row_size(row_sizes[heaviest])
        return total.astype(np.int64), (strings * (rows > 0)).astype(np.int64)

    @cached_property
    def unfilled(self) -> list[tuple[SelectedColumn, int]]:
        """The columns that metadata shows to need a fill, each with a partition that does."""
        found = []
        for column in filter(_takes_no_nulls, self._selected):
            for partition in self.source.with_nulls(column.path, column.field):
                if self.partition_rows[partition]:
                    found.append((column, partition))
                    break
        return found

    def _places_of_unfilled(self) -> dict[Field, str]:
        return {column.field: self.describe(partition) for column, partition in self.unfilled}

    def _unfilled_in(self, tables: list[Any]) -> list[Field]:
        return [
            column.field
            for column in self._selected
            if any(_lacks_fill(column, table) for table in tables)
        ]

    def _unfilled_error(self, table: Any) -> DataError:
        """For a null in `table`. It names all the columns that are cheaply seen to need a fill."""
        tables = [table]
        if self.is_in_memory:
            partitions = np.flatnonzero(self.partition_rows).tolist()
            tables += (self.source.read(partition, self._columns) for partition in partitions)
        places: dict[Field, str | None] = dict.fromkeys(self._unfilled_in(tables))
        for field, place in self._places_of_unfilled().items():
            places.setdefault(field, place)
        return DataError(describe_unfilled(places))


def _takes_no_nulls(column: SelectedColumn) -> bool:
    return column.fill is None and column.field.dtype.kind in "biu" and all(column.field.shape)


def _lacks_fill(column: SelectedColumn, table: Any) -> bool:
    try:
        column_from_arrow(table[column.path[0]], column.path, column.field, column.fill)
    except DataError as error:
        return isinstance(error, UnfilledError)
    return False
