"""Adapts any schema to the CUDA kernels, which know only numbers and flat lists of numbers.

A column of lists of lists is split into flat list columns: one with all the values of each row, and
one for each inner level, with all the lengths that the row has there. Once the rows are gathered,
running sums of the lengths rebuild the column.

    rows                 values          lengths at level 1
    [[1], [2, 3]]        [1, 2, 3]       [1, 2]
    [[4]]                [4]             [1]

Text stays on the host, where another backend copies it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuloader._devices.base import BatchOffsets, Grids, Order, ShufflingBackend
from gpuloader._table import (
    AnyTable,
    Array,
    Column,
    Field,
    Ragged,
    Schema,
    TensorTable,
    nest,
    unnest,
)
from gpuloader._table.rows import offsets_of


class _NumbersAndText(NamedTuple):
    """A staged piece or a window, as each of the two backends has it. None if it has no columns."""

    numbers: Any
    text: Any


def flat_schema(schema: Schema) -> Schema:
    """Return the columns that the GPU gets."""
    fields: list[Field] = []
    for field in schema.values():
        if not field.is_text:
            fields += _flat_fields(field)
    return Schema(fields)


def text_schema(schema: Schema) -> Schema:
    """Return the columns that stay on the host."""
    return Schema(field for field in schema.values() if field.is_text)


class FlatteningBackend(ShufflingBackend[_NumbersAndText, _NumbersAndText]):
    """A backend that gives flattened numbers to one backend, and text to another."""

    def __init__(
        self, schema: Schema, numbers: ShufflingBackend[Any, Any], text: ShufflingBackend[Any, Any]
    ) -> None:
        self._schema = schema
        self._number_backend = numbers
        self._text_backend = text
        self._number_fields = [field for field in schema.values() if not field.is_text]
        self._text_names = list(text_schema(schema))

    def concatenate(self, pieces: Sequence[AnyTable], start: int, rows: int) -> TensorTable:
        numbers: Mapping[str, Column] = {}
        text: Mapping[str, Column] = {}
        if self._number_fields:
            flat_pieces = list(map(self._flatten_numbers, pieces))
            numbers = self._number_backend.concatenate(flat_pieces, start, rows)
        if self._text_names:
            text_pieces = list(map(self._select_text, pieces))
            text = self._text_backend.concatenate(text_pieces, start, rows)
        return self._reassemble(numbers, text, rows)

    def stage(self, piece: AnyTable) -> _NumbersAndText:
        numbers = text = None
        if self._number_fields:
            numbers = self._number_backend.stage(self._flatten_numbers(piece))
        if self._text_names:
            text = self._text_backend.stage(self._select_text(piece))
        return _NumbersAndText(numbers, text)

    def join(self, staged: Sequence[_NumbersAndText], skip: int) -> _NumbersAndText:
        numbers = text = None
        if self._number_fields:
            numbers = self._number_backend.join([piece.numbers for piece in staged], skip)
        if self._text_names:
            text = self._text_backend.join([piece.text for piece in staged], skip)
        return _NumbersAndText(numbers, text)

    def gather(self, window: _NumbersAndText, order: Order, start: int, rows: int) -> TensorTable:
        numbers: Mapping[str, Column] = {}
        text: Mapping[str, Column] = {}
        if self._number_fields:
            numbers = self._number_backend.gather(window.numbers, order, start, rows)
        if self._text_names:
            text = self._text_backend.gather(window.text, order, start, rows)
        return self._reassemble(numbers, text, rows)

    def concatenate_arrays(self, arrays: Sequence[Array]) -> Array:
        return self._number_backend.concatenate_arrays(arrays)

    def restart_offsets(self, offsets: Sequence[Array], borders: Array) -> list[BatchOffsets]:
        return self._number_backend.restart_offsets(offsets, borders)

    def pad(self, columns: Sequence[Grids], borders: Array) -> list[Array]:
        return self._number_backend.pad(columns, borders)

    def _flatten_numbers(self, piece: AnyTable) -> TensorTable:
        """Return the piece's numbers as the columns of `flat_schema`."""
        columns: dict[str, Column] = {}
        for field in self._number_fields:
            names = [flat_field.name for flat_field in _flat_fields(field)]
            columns.update(zip(names, _flatten_column(piece[field.name]), strict=True))
        return TensorTable._unchecked(columns, piece.num_rows)

    def _select_text(self, piece: AnyTable) -> TensorTable:
        columns = {name: piece[name] for name in self._text_names}
        return TensorTable._unchecked(columns, piece.num_rows)

    def _reassemble(
        self, numbers: Mapping[str, Column], text: Mapping[str, Column], rows: int
    ) -> TensorTable:
        """Make a table of the original schema from the results of the two backends."""
        columns = {}
        for name, field in self._schema.items():
            if field.is_text:
                columns[name] = text[name]
            else:
                flat_columns = [numbers[flat_field.name] for flat_field in _flat_fields(field)]
                columns[name] = _unflatten_column(flat_columns)
        return TensorTable._unchecked(columns, rows)


def _flat_fields(field: Field) -> list[Field]:
    """Return the fields that a column is split into: its values, then each level's lengths."""
    if field.depth < 2:
        return [field]
    values = Field(field.name, field.dtype, field.shape, depth=1)
    # The zero byte keeps these names apart from those of real columns.
    lengths = [
        Field(f"{field.name}\0{level}", np.dtype(np.int64), depth=1)
        for level in range(1, field.depth)
    ]
    return [values, *lengths]


def _flatten_column(column: Column) -> list[Column]:
    """Split a column into the flat ones that `_flat_fields` describes."""
    values, levels = unnest(column)
    if len(levels) < 2:
        return [column]
    row_offsets, *inner_levels = levels  # where each row begins, in the next level
    length_columns = []
    for offsets in inner_levels:
        length_columns.append(Ragged._unchecked(offsets[1:] - offsets[:-1], row_offsets))
        row_offsets = offsets[row_offsets]
    return [Ragged._unchecked(values, row_offsets), *length_columns]


def _unflatten_column(flat_columns: list[Column]) -> Column:
    """Rebuild the column that `_flatten_column` has split."""
    value_column, *length_columns = flat_columns
    if not length_columns:
        return value_column
    outer_offsets = length_columns[0].offsets
    inner_levels = [offsets_of(lengths.values) for lengths in length_columns]
    return nest(value_column.values, [outer_offsets, *inner_levels])
