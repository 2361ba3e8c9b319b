"""A source's partitions as `TensorTable`s of the selected columns."""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuloader.errors import DataError, naming
from gpuloader.plan import Segment
from gpuloader.selection import Selected
from gpuloader.sources import ROW_NUMBER, FilteredSource, Source
from gpuloader.table import Column, Field, Schema, TensorTable, unnested
from gpuloader.table.arrow import settled_column
from gpuloader.table.casting import dtype_in_32_bits, in_32_bits, unfilled_nulls
from gpuloader.table.devices import moved
from gpuloader.table.weights import require_loadable_rows, require_row_size
from gpuloader.workers import Background

_PYTHON_OBJECT_BYTES = 64  # what a string costs in a batch, beyond its text
_INNER_OFFSET_BYTES = 2  # for each value: metadata does not count inner lists, so say they hold 4


class Reader:
    def __init__(self, source: Source, selected: list[Selected], row_index: str | None) -> None:
        self.source, self._selected, self._row_index = source, selected, row_index
        fields = [field for column in selected for field in column.batch_fields()]
        self._columns = list(dict.fromkeys(column.path[0] for column in selected))
        if row_index is not None:
            fields.append(Field(row_index, np.dtype(np.int64)))
            self._columns += [ROW_NUMBER] * isinstance(source, FilteredSource)
        self.schema = Schema(fields)
        self.partition_rows = [int(rows) for rows in source.partition_rows]
        self._first_rows = list(accumulate(self.partition_rows, initial=0))
        self.rows = self._first_rows[-1]
        self.partition_bytes = self._weigh()
        self._why_32_bits: str | None = None

    def repartitioned(self, rows: int) -> Reader:
        source = self.source._repartitioned(rows)
        return self if source is self.source else Reader(source, self._selected, self._row_index)

    def decoding_with_cudf(self, piece_bytes: int) -> Reader:
        fields = {
            each.path[0]: each.field for each in self._selected if each.field.kind == "number"
        }
        reader = copy.copy(self)
        reader.source = self.source._decoding_with_cudf(fields, piece_bytes)
        return reader

    def in_32_bits(self, why: str) -> Reader:
        """The partitions keep their weights, so the rows come in the same order."""
        reader = copy.copy(self)
        reader._why_32_bits = why
        reader.schema = Schema(
            replace(f, dtype=dtype_in_32_bits(f.dtype)) for f in self.schema.values()
        )
        return reader

    def digest_of_columns(self) -> str:
        fills = [
            each.fill.item() if isinstance(each.fill, np.generic) else each.fill
            for each in self._selected
        ]
        types = [(f.name, f.dtype.name, f.shape, f.depth, f.unit) for f in self.schema.values()]
        return _digest([repr((types, [each.path for each in self._selected], fills)).encode()])

    def digest_of_data(self) -> str:
        """The same for the same rows, wherever they are kept."""
        sample = (array for table in self.source._sample() for array in self._arrays_of(table))
        return _digest(chain([repr(self.partition_rows).encode()], self.source._marks(), sample))

    def _arrays_of(self, table: Any) -> Iterator[bytes]:
        for each in self._selected:
            # Any fill will do here, and a null that needs one is reported when it is read.
            fill = 0 if each.fill is None and not each.field.is_text else each.fill
            values, offsets = unnested(
                settled_column(table[each.path[0]], each.path, each.field, fill).column
            )
            yield (
                repr(values.to_pylist()).encode()
                if each.field.is_text
                else moved(values, None).tobytes()
            )
            yield from (moved(array, None).tobytes() for array in offsets)

    def require_fills(self) -> None:
        """Fail now on nulls that metadata shows, and not an hour into training."""
        if self._first_unfilled:
            partition, field = self._first_unfilled
            with naming(self.source.describe(partition)):
                raise unfilled_nulls(field)

    def read(
        self, segment: Segment, piece_rows: int, background: Background
    ) -> Iterator[TensorTable]:
        """A segment's rows, cut wherever its partition has a multiple of `piece_rows`."""
        tables = self.source._pieces(segment.partition, self._columns, piece_rows, background)
        return self._converted(tables, segment, piece_rows)

    def _converted(
        self, tables: Iterator[Any], segment: Segment, piece_rows: int
    ) -> Iterator[TensorTable]:
        partition, rows = segment.partition, self.partition_rows[segment.partition]

        def next_piece(first_row: int) -> Any:
            table = next(tables, None)
            surplus = first_row + piece_rows >= rows and any(more.num_rows for more in tables)
            if table is None or table.num_rows != min(piece_rows, rows - first_row) or surplus:
                raise DataError(f"partition {partition} does not have the {rows} rows it declares")
            return table

        with naming(self.source.describe(partition)):
            for first_row in range(0, segment.stop, piece_rows):
                start = max(segment.start, first_row)
                if start >= first_row + piece_rows:
                    next_piece(first_row)
                    continue
                # One expression, so that this suspended frame keeps no piece alive.
                yield self._convert(
                    next_piece(first_row).slice(start - first_row, segment.stop - start),
                    self._first_rows[partition] + start,
                )

    def _convert(self, table: Any, first_row: int) -> TensorTable:
        columns: list[Column] = []
        for each in self._selected:
            data = table[each.path[0]]
            column, masks = settled_column(data, each.path, each.field, each.fill, each.is_masked)
            columns += (column, *masks)
        if ROW_NUMBER in self._columns[-1:]:
            columns.append(table[ROW_NUMBER].to_numpy())
        elif self._row_index is not None:
            columns.append(np.arange(table.num_rows, dtype=np.int64) + first_row)
        if why := self._why_32_bits:
            columns = list(map(partial(in_32_bits, why=why), columns, self.schema.values()))
        piece = TensorTable._trusted(dict(zip(self.schema, columns, strict=True)), table.num_rows)
        require_loadable_rows(piece)
        return piece

    def _weigh(self) -> NDArray[np.int64]:
        """The decoded size of each partition, from metadata."""
        rows = np.array(self.partition_rows, np.int64)
        row_bytes, total = 0.0 if self._row_index is None else 8.0, np.zeros(len(rows))
        for column in self._selected:
            field = column.field
            value_bytes = field.dtype.itemsize + column.is_masked
            if not (field.is_list or field.is_text):
                row_bytes += math.prod(field.shape) * value_bytes
                continue
            values, text_bytes = self.source._sizes(column.path, field)
            value_bytes += _PYTHON_OBJECT_BYTES * field.is_text
            value_bytes += _INNER_OFFSET_BYTES * max(field.depth - 1, 0)
            total += (
                np.array(values, float) * value_bytes + np.array(text_bytes, float) * field.is_text
            )
            row_bytes += 8 * field.is_list * (1 + column.is_masked)
        total = (total + rows * max(row_bytes, 1)) * (rows > 0)
        if len(rows):
            heaviest = int((row_sizes := total / np.maximum(rows, 1)).argmax())
            with naming(self.source.describe(heaviest)):
                require_row_size(row_sizes[heaviest])
        return total.astype(np.int64)

    @cached_property
    def _first_unfilled(self) -> tuple[int, Field] | None:
        for column in self._selected:
            field = column.field
            if column.fill is None and field.dtype.kind in "biu" and all(field.shape):
                for partition in self.source._with_nulls(column.path, field):
                    if self.partition_rows[partition]:
                        return partition, field
        return None


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]
