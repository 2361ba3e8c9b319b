"""Sequence packing: lists laid end to end, and cut into rows of one length."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np

from gpuloader._base.errors import DataError, unknown_column
from gpuloader._dataset.readers.base import Reader
from gpuloader._dataset.readers.passes import map_partitions
from gpuloader._dataset.readers.redrawn import require_fixed_rows
from gpuloader._dataset.readers.take_based import TakeBasedReader
from gpuloader._table import Array, Field, Schema, TensorTable
from gpuloader._table.casting import can_hold
from gpuloader._table.devices import to_device
from gpuloader._table.rows import empty_table, offsets_of, select_columns, to_plain

# The indices that lay the tokens out weigh more than the tokens do.
_INDEX_BYTES_PER_TOKEN = 32


class PackedReader(TakeBasedReader):
    """A view that packs the list columns `names` into rows of `length` tokens.

    Making one reads the lists once, to note where each packed row begins: 16 bytes a row.
    """

    def __init__(self, parent: Reader, names: list[str], length: int, end: int | None) -> None:
        if parent.is_random:
            raise ValueError("pack needs lists of fixed lengths; put random transforms after it")
        require_fixed_rows(parent, "pack")
        if not names:
            raise ValueError("pack: name at least one column")
        list_fields = [_list_field(parent.schema, name) for name in names]
        if end is not None and not can_hold(list_fields[0].dtype, end):
            raise ValueError(
                f"pack: {names[0]!r} is {list_fields[0].type}, which cannot hold end={end!r}"
            )
        self._names = names
        self._length = length
        self._end_token = end
        self._segments_name = f"{names[0]}__segments"
        self._positions_name = f"{names[0]}__positions"
        self._find_row_starts(parent)

        fields = [
            replace(field, depth=0, shape=(length, *field.shape), padding=None)
            for field in list_fields
        ]
        fields.append(Field(self._segments_name, np.dtype(np.int32), (length,)))
        fields.append(Field(self._positions_name, np.dtype(np.int32), (length,)))
        row_bytes = sum(field.dtype.itemsize * math.prod(field.shape) for field in fields)
        row_bytes += _INDEX_BYTES_PER_TOKEN * length
        rows = len(self._first_tokens)
        super().__init__(Schema(fields), rows, float(row_bytes), parent.project(names))

    def _find_row_starts(self, parent: Reader) -> None:
        """Note for each packed row the list that it begins in, and at which token of that list."""
        first_lists = [np.zeros(0, np.int64)]
        first_tokens = [np.zeros(0, np.int64)]
        tokens_before = lists_before = 0
        partitions = map_partitions(
            parent, self._names[:1], self._list_lengths_by_piece, "Counting tokens"
        )
        for lengths_by_piece in partitions:
            for lengths in lengths_by_piece:
                offsets = offsets_of(lengths) + tokens_before
                rows_begun = (tokens_before + self._length - 1) // self._length
                row_starts = np.arange(rows_begun * self._length, offsets[-1], self._length)
                lists = np.searchsorted(offsets, row_starts, "right") - 1
                first_lists.append(lists + lists_before)
                first_tokens.append(row_starts - offsets[lists])
                tokens_before = int(offsets[-1])
                lists_before += len(lengths)
        # A row ends no later than in the next one's first list, so the last row needs one more.
        last_list = lists_before - 1
        self._first_lists = np.concatenate([*first_lists, [last_list]])
        self._first_tokens = np.concatenate(first_tokens)
        self._total_tokens = tokens_before

    def take(self, rows: Array) -> TensorTable:
        if not len(rows):
            return empty_table(self.schema)
        list_numbers = self._lists_in(rows)
        lists = to_plain(select_columns(self.parents[0].take(list_numbers), self._names))._on_host()
        lengths = self._list_lengths(lists)

        # Indices count the tokens of the lists that were read, end tokens included.
        list_starts = offsets_of(lengths)
        first_lists = np.searchsorted(list_numbers, self._first_lists[rows])
        row_starts = list_starts[first_lists] + self._first_tokens[rows]
        cells = np.arange(self._length)
        indices = row_starts[:, None] + cells
        # The last row may be short. Its padding reads the last token, and is zeroed afterwards.
        is_padding = cells >= (self._total_tokens - rows * self._length)[:, None]
        indices = np.minimum(indices, list_starts[-1] - 1)

        list_of_token = np.repeat(np.arange(len(list_numbers), dtype=np.int32), lengths)
        positions = indices - list_starts[list_of_token[indices]]
        starts_segment = positions == 0
        starts_segment[:, 0] = True

        columns = {name: self._tokens_of(lists, name)[indices] for name in self._names}
        columns[self._segments_name] = np.cumsum(starts_segment, axis=1, dtype=np.int32)
        columns[self._positions_name] = positions.astype(np.int32)
        for array in columns.values():
            array[is_padding] = 0
        on_device = {name: to_device(array, self.device) for name, array in columns.items()}
        return TensorTable._unchecked(on_device, len(rows))

    def _lists_in(self, rows: Array) -> Array:
        """Return the sorted, distinct numbers of the parent's lists that these rows draw on."""
        firsts = self._first_lists[rows]
        counts = self._first_lists[rows + 1] - firsts + 1
        # This is `arange(first, first + count)` for every row, end to end.
        offsets = offsets_of(counts)
        numbers = np.arange(offsets[-1]) + np.repeat(firsts - offsets[:-1], counts)
        return np.unique(numbers)

    def _tokens_of(self, lists: TensorTable, name: str) -> Array:
        """Return a column's lists end to end, each followed by any end token."""
        first_name = self._names[0]
        offsets = lists[first_name].offsets
        if not np.array_equal(lists[name].offsets, offsets):
            raise DataError(
                f"pack: in some row, {name!r} is not as long as {first_name!r}; pack "
                "only aligned lists together"
            )
        if self._end_token is None:
            return lists[name].values
        end_token = self._end_token if name == first_name else 0
        return np.insert(lists[name].values, offsets[1:], end_token, axis=0)

    def _list_lengths(self, table: TensorTable) -> Array:
        """Return the length of each list, counting any end token."""
        lengths = np.diff(table[self._names[0]].offsets)
        return lengths if self._end_token is None else lengths + 1

    def _list_lengths_by_piece(self, pieces: Iterator[TensorTable]) -> list[Array]:
        return [self._list_lengths(piece) for piece in pieces]

    def project(self, names: Collection[str]) -> Reader:
        return self

    def selected_columns(self) -> None:
        return None

    def state_fingerprint(self) -> Iterable[bytes]:
        return [repr(("packed", self._names, self._length, self._end_token)).encode()]


def _list_field(schema: Schema, name: str) -> Field:
    """Return a column's field, or raise unless it is a flat list of numbers."""
    if name not in schema:
        raise unknown_column(name, schema, "pack", "the dataset")
    field = schema[name]
    if field.depth != 1 or field.is_text:
        raise ValueError(f"pack: column {name!r} is {field.type}, not a list of numbers")
    return field
