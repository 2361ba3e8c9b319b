"""Columns of any kind, over CUDA kernels that know only numbers and flat lists of them.

A column of lists within lists is taken apart into a flat list column for each level: all the
lengths that a row has at that level, and lastly all its values. Once the rows are gathered, running
sums of the lengths put the column together again. Text stays on the host, with a backend there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuloader._devices.base import Backend, Grids, Order, Restarted
from gpuloader._table import Array, Column, Field, Ragged, Schema, TensorTable, nested, unnested
from gpuloader._table.rows import offsets_of


class _Halves(NamedTuple):
    """What each backend has made of its columns, or None if it has none."""

    numbers: Any
    text: Any


def flat_schema(schema: Schema) -> Schema:
    """The columns that the GPU gets."""
    return Schema(part for field in schema.values() if not field.is_text for part in _parts(field))


def text_schema(schema: Schema) -> Schema:
    return Schema(field for field in schema.values() if field.is_text)


class FlatteningBackend:
    def __init__(self, schema: Schema, numbers: Backend, text: Backend) -> None:
        self._schema, self._numbers, self._text = schema, numbers, text
        self._text_names = list(text_schema(schema))
        self._number_fields = [field for field in schema.values() if not field.is_text]

    def concatenate(self, pieces: Sequence[TensorTable], start: int, rows: int) -> TensorTable:
        numbers = text = None
        if self._number_fields:
            numbers = self._numbers.concatenate(list(map(self._flattened, pieces)), start, rows)
        if self._text_names:
            text = self._text.concatenate(list(map(self._text_of, pieces)), start, rows)
        return self._whole(_Halves(numbers, text), rows)

    def stage(self, piece: TensorTable) -> _Halves:
        return _Halves(
            self._numbers.stage(self._flattened(piece)) if self._number_fields else None,
            self._text.stage(self._text_of(piece)) if self._text_names else None,
        )

    def join(self, staged: Sequence[_Halves], skip: int) -> _Halves:
        numbers, text = zip(*staged, strict=True)
        return _Halves(
            self._numbers.join(numbers, skip) if self._number_fields else None,
            self._text.join(text, skip) if self._text_names else None,
        )

    def gather(self, window: _Halves, order: Order, start: int, rows: int) -> TensorTable:
        halves = _Halves(
            self._numbers.gather(window.numbers, order, start, rows)
            if self._number_fields
            else None,
            self._text.gather(window.text, order, start, rows) if self._text_names else None,
        )
        return self._whole(halves, rows)

    def end_to_end(self, arrays: Sequence[Array]) -> Array:
        return self._numbers.end_to_end(arrays)

    def restart_offsets(self, offsets: Sequence[Array], borders: Array) -> list[Restarted]:
        return self._numbers.restart_offsets(offsets, borders)

    def pad(self, columns: Sequence[Grids], borders: Array) -> list[Array]:
        return self._numbers.pad(columns, borders)

    def _flattened(self, piece: TensorTable) -> TensorTable:
        columns: dict[str, Column] = {}
        for field in self._number_fields:
            names = (part.name for part in _parts(field))
            columns.update(zip(names, _take_apart(piece[field.name]), strict=True))
        return TensorTable._unchecked(columns, piece.num_rows)

    def _text_of(self, piece: TensorTable) -> TensorTable:
        return TensorTable._unchecked(
            {name: piece[name] for name in self._text_names}, piece.num_rows
        )

    def _whole(self, halves: _Halves, rows: int) -> TensorTable:
        columns = {}
        for name, field in self._schema.items():
            if field.is_text:
                columns[name] = halves.text[name]
            else:
                columns[name] = _put_together([halves.numbers[part.name] for part in _parts(field)])
        return TensorTable._unchecked(columns, rows)


def _parts(field: Field) -> list[Field]:
    """The values, and the lengths of each inner level."""
    if field.depth < 2:
        return [field]
    lengths = [
        Field(f"{field.name}\0{level}", np.dtype(np.int64), depth=1)
        for level in range(1, field.depth)
    ]
    return [Field(field.name, field.dtype, field.shape, depth=1), *lengths]


def _take_apart(column: Column) -> list[Column]:
    values, levels = unnested(column)
    if len(levels) < 2:
        return [column]
    by_row = [levels[0]]  # for each level, where each row begins in it
    for offsets in levels[1:]:
        by_row.append(offsets[by_row[-1]])
    lengths = (offsets[1:] - offsets[:-1] for offsets in levels[1:])
    return [Ragged._unchecked(values, by_row[-1]), *map(Ragged._unchecked, lengths, by_row)]


def _put_together(parts: list[Column]) -> Column:
    values, *lengths = parts
    if not lengths:
        return values
    return nested(
        values.values, [lengths[0].offsets, *(offsets_of(each.values) for each in lengths)]
    )
