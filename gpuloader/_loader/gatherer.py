"""Gathering columns of any kind with backends that know only numbers and flat lists of them.

A column of lists within lists is taken apart into a flat list column for each level: all the
lengths that a row has at that level, and lastly all its values. Text is a list of bytes. Once the
rows are gathered, running sums of the lengths put the column together again.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gpuloader._devices import Backend, Device, Order, open_device
from gpuloader._table import Column, Field, Ragged, Schema, TensorTable, nested, unnested
from gpuloader._table.rows import offsets_of, plain
from gpuloader._table.stored import like, records_of
from gpuloader._table.text import bytes_of, text_from, text_type


class Gatherer:
    """Numbers go through the device. Text stays on the host, with a backend of its own.

    Until `whole` makes a table of them, rows are a list with an entry for each backend in use.
    """

    def __init__(self, schema: Schema, ordinal: int | None, buffer_bytes: int, advice: str) -> None:
        self.schema, self.ordinal = schema, ordinal
        self._is_flat = all(map(_is_flat, schema.values()))
        numbers = _parts_schema(field for field in schema.values() if not field.is_text)
        self.device = open_device(ordinal, numbers, buffer_bytes, advice)
        self._lanes: list[tuple[Device, Schema]] = [(self.device, numbers)] if numbers else []
        text = _parts_schema(field for field in schema.values() if field.is_text)
        self._host = open_device(None, text, buffer_bytes, advice)
        self._lanes += [(self._host, text)] if text else []
        self._backends = [device.backend for device, _ in self._lanes]

    def backend_of(self, field: Field) -> Backend:
        return (self._host if field.is_text else self.device).backend

    def upload(self, table: TensorTable) -> list[TensorTable]:
        table = table if self.ordinal is None else plain(table)
        if self._is_flat:
            return [self.device.upload(table)]
        parts = {
            _part_name(name, index): part
            for name, field in self.schema.items()
            for index, part in enumerate(_take_apart(table[name], field))
        }
        lanes = []
        for device, own in self._lanes:
            records = records_of(table) if device is self.device else {}
            columns = {name: parts[name] for name in own}
            lanes.append(device.upload(like(table, columns, records, table.num_rows)))
        return lanes

    def stage(self, piece: list[TensorTable]) -> list[Any]:
        return [backend.stage(own) for backend, own in zip(self._backends, piece, strict=True)]

    def join(self, staged: Sequence[list[Any]], skip: int) -> list[Any]:
        return [backend.join(own, skip) for backend, own in self._by_backend(staged)]

    def concatenate(
        self, pieces: Sequence[list[TensorTable]], start: int, rows: int
    ) -> list[TensorTable]:
        return [backend.concatenate(own, start, rows) for backend, own in self._by_backend(pieces)]

    def gather(self, window: list[Any], order: Order, start: int, rows: int) -> list[TensorTable]:
        lanes = zip(self._backends, window, strict=True)
        return [backend.gather(own, order, start, rows) for backend, own in lanes]

    def whole(self, tables: list[TensorTable]) -> TensorTable:
        if self._is_flat:
            return tables[0]
        parts = {name: part for table in tables for name, part in table.items()}
        columns = {
            name: _put_together([parts[part.name] for part in _parts(field)], field)
            for name, field in self.schema.items()
        }
        return TensorTable._trusted(columns, tables[0].num_rows)

    def _by_backend(self, pieces: Sequence[list[Any]]) -> Iterator[tuple[Backend, Sequence[Any]]]:
        return zip(self._backends, zip(*pieces, strict=True), strict=True)


def _is_flat(field: Field) -> bool:
    """Whether a backend takes the column as it is."""
    return not field.is_text and field.depth < 2


def _part_name(name: str, index: int) -> str:
    return f"{name}\0{index}" if index else name


def _parts_schema(fields: Iterable[Field]) -> Schema:
    return Schema(part for field in fields for part in _parts(field))


def _parts(field: Field) -> list[Field]:
    """The values; the lengths of each inner level; and for text, which values are null."""
    if _is_flat(field):
        return [field]
    types: list[tuple[Any, tuple[int, ...], int]]
    types = [(np.uint8 if field.is_text else field.dtype, field.shape, 1)]
    types += [(np.int64, (), 1)] * (field.depth + field.is_text - 1)
    types += [(bool, (), int(field.is_list))] * field.is_text
    return [
        Field(_part_name(field.name, index), np.dtype(dtype), shape, depth)
        for index, (dtype, shape, depth) in enumerate(types)
    ]


def _take_apart(column: Column, field: Field) -> list[Column]:
    if _is_flat(field):
        return [column]
    values, levels = unnested(column)
    if field.is_text:
        nulls = values.is_null().to_numpy(zero_copy_only=False)
        values, offsets = bytes_of(values)
        values = values[offsets[0] : offsets[-1]]
        levels.append(offsets - offsets[0])
    by_row = [levels[0]]  # for each level, where each row begins in it
    for offsets in levels[1:]:
        by_row.append(offsets[by_row[-1]])
    parts = [Ragged._trusted(values, by_row[-1])]
    parts += map(Ragged._trusted, (each[1:] - each[:-1] for each in levels[1:]), by_row)
    if field.is_text:
        return [*parts, nested(nulls, by_row[-2:-1])]
    return list(parts)


def _put_together(parts: list[Column], field: Field) -> Column:
    if len(parts) == 1:
        return parts[0]
    values, *lengths = parts[:-1] if field.is_text else parts
    levels = [(lengths or [values])[0].offsets, *(offsets_of(each.values) for each in lengths)]
    if not field.is_text:
        return nested(values.values, levels)
    nulls, offsets = unnested(parts[-1])[0], levels.pop()
    return nested(text_from(text_type(field), values.values, offsets, nulls), levels)
