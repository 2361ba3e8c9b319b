"""The transforms that cut, shift and pad lists."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from gpuloader._base.arguments import name_list, one_of, whole_number
from gpuloader._base.errors import unknown_column
from gpuloader._dataset.steps import Rng
from gpuloader._table import Column, Field, Ragged, Schema, TensorTable
from gpuloader._table.casting import can_hold
from gpuloader._table.devices import namespace_of
from gpuloader._table.rows import take_spans
from gpuloader._table.schema import Padding
from gpuloader._transforms.columnwise import Columnwise


class Truncate(Columnwise):
    """Cuts each list to at most `max_length` items, keeping the "first" or the "last".

    >>> Truncate("x", 2, keep="last")({"x": Ragged([1, 2, 3, 4], [0, 3, 4])})["x"].tolist()
    [[2, 3], [4]]
    """

    def __init__(
        self,
        columns: str | Iterable[str],
        max_length: int,
        *,
        keep: Literal["first", "last"] = "first",
    ) -> None:
        super().__init__(columns)
        self._max_length = whole_number("max_length", max_length, 1)
        self._keep = one_of("keep", keep, "first", "last")

    def _arguments(self) -> dict[str, Any]:
        return {"columns": self.columns, "max_length": self._max_length, "keep": self._keep}

    def _cache_key_parts(self) -> Any:
        return {"columns": self.columns, "_cap": self._max_length, "_keep": self._keep}

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        for field in self._input_fields(schema):
            if not field.is_list:
                raise self._wrong_type(field, "a list")
        return {name: schema[name] for name in self.columns}

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        return {name: _truncate(table[name], self._max_length, self._keep) for name in self.columns}


class Pad(Columnwise):
    """Pads lists to `[rows, length]` arrays. They are cut at once, but padded only in batches.

    Args:
        length: The width of every batch. Without it, a batch is as wide as its longest list.
        max_length: Without `length`, the most that a batch's width can be.
        side: Where the padding goes.
        keep: Which items of a longer list are kept.
        value: The value to pad with.
        lengths: Add `name__lengths`, how many items each row has kept.
        mask: Add `name__mask`, which is True at items and False at padding.

    >>> lists = {"x": Ragged([1, 2, 3, 4, 5], [0, 4, 5, 5])}
    >>> padded = Pad("x", 3, keep="last", side="left", lengths=True)(lists)
    >>> padded["x"].tolist(), padded["x__lengths"].tolist()
    ([[2, 3, 4], [0, 0, 5], [0, 0, 0]], [3, 1, 0])
    """

    def __init__(
        self,
        columns: str | Iterable[str],
        length: int | None = None,
        *,
        max_length: int | None = None,
        side: Literal["right", "left"] = "right",
        keep: Literal["first", "last"] = "first",
        value: float = 0,
        lengths: bool = False,
        mask: bool = False,
    ) -> None:
        super().__init__(columns)
        if length is not None and max_length is not None:
            raise ValueError("Pad: pass length for a fixed width or max_length for a cap, not both")
        width = None if length is None else whole_number("length", length, 1)
        self._max_length = (
            width if max_length is None else whole_number("max_length", max_length, 1)
        )
        if isinstance(value, np.generic):
            value = value.item()
        is_left = one_of("side", side, "right", "left") == "left"
        self._padding = Padding(width, is_left, value)
        self._keep = one_of("keep", keep, "first", "last")
        self._has_lengths = bool(lengths)
        self._has_mask = bool(mask)

    def _arguments(self) -> dict[str, Any]:
        width, is_left, value = self._padding
        return {
            "columns": self.columns,
            "length": width,
            "max_length": None if width else self._max_length,
            "side": "left" if is_left else "right",
            "keep": self._keep,
            "value": value,
            "lengths": self._has_lengths,
            "mask": self._has_mask,
        }

    def _cache_key_parts(self) -> Any:
        return {
            "columns": self.columns,
            "_cap": self._max_length,
            "_padding": self._padding,
            "_keep": self._keep,
            "_has_lengths": self._has_lengths,
            "_has_mask": self._has_mask,
        }

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        fields = []
        for field in self._input_fields(schema):
            if field.depth != 1 or field.is_text:
                raise self._wrong_type(
                    field, "a list of numbers; a loader's lists='padded' takes any"
                )
            if not can_hold(field.dtype, self._padding.value):
                raise self._wrong_type(field, f"of a type that can hold {self._padding.value!r}")
            fields.append(replace(field, padding=self._padding))
            if self._has_lengths:
                name = self._new_name(schema, f"{field.name}__lengths")
                fields.append(Field(name, np.dtype(np.int64)))
            if self._has_mask:
                name = self._new_name(schema, f"{field.name}__mask")
                padding = self._padding._replace(value=0)
                fields.append(Field(name, np.dtype(bool), depth=1, padding=padding))
        return {field.name: field for field in fields}

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        columns: dict[str, Column] = {}
        for name in self.columns:
            lists = _truncate(table[name], self._max_length, self._keep)
            columns[name] = lists
            if self._has_lengths:
                columns[f"{name}__lengths"] = lists.lengths
            if self._has_mask:
                ones = namespace_of(lists.offsets).ones(len(lists.values), bool)
                columns[f"{name}__mask"] = Ragged._unchecked(ones, lists.offsets)
        return columns


class Shift(Columnwise):
    """Makes next-item inputs and targets from lists that are equally long in each row.

    Each column loses its last item. Each of `targets`, by default the first column, also gives
    `name__next`, which has lost its first instead.

    >>> shifted = Shift("x")({"x": Ragged([1, 2, 3, 4], [0, 3, 4])})
    >>> shifted["x"].tolist(), shifted["x__next"].tolist()
    ([[1, 2], []], [[2, 3], []])
    """

    def __init__(
        self, columns: str | Iterable[str], *, targets: str | Iterable[str] | None = None
    ) -> None:
        super().__init__(columns)
        self._targets = list(self.columns[:1]) if targets is None else name_list("targets", targets)
        for name in self._targets:
            if name not in self.columns:
                raise unknown_column(name, self.columns, "targets", "Shift's columns")

    def _arguments(self) -> dict[str, Any]:
        return {"columns": self.columns, "targets": self._targets}

    def _for_serving(self, present: Collection[str]) -> Self | None:
        shift = super()._for_serving(present)
        if shift is not None:
            shift._targets = [name for name in self._targets if name in present]
        return shift

    def _cache_key_parts(self) -> Any:
        return {"columns": self.columns, "_targets": self._targets}

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        self._require_unpadded_lists(schema)
        fields = {name: schema[name] for name in self.columns}
        for target in self._targets:
            name = self._new_name(schema, f"{target}__next")
            fields[name] = replace(schema[target], name=name)
        return fields

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        self._require_aligned(table, "shift")
        columns = {}
        for name in self.columns:
            lists = table[name]
            starts, stops = lists.offsets[:-1], lists.offsets[1:]
            new_lengths = namespace_of(starts).maximum(lists.lengths - 1, 0)
            columns[name] = take_spans(lists.values, starts, new_lengths)
            if name in self._targets:
                columns[f"{name}__next"] = take_spans(
                    lists.values, stops - new_lengths, new_lengths
                )
        return columns


class HoldOut(Columnwise):
    """Moves the `last` items of each list to a new list, `name__held`.

    The columns must be equally long in each row. A shorter row gives all the items that it has.

    >>> split = HoldOut("x")({"x": Ragged([1, 2, 3, 4], [0, 3, 4, 4])})
    >>> split["x"].tolist(), split["x__held"].tolist()
    ([[1, 2], [], []], [[3], [4], []])
    """

    def __init__(self, columns: str | Iterable[str], last: int = 1) -> None:
        super().__init__(columns)
        self._last = whole_number("last", last, 1)

    def _arguments(self) -> dict[str, Any]:
        return {"columns": self.columns, "last": self._last}

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        self._require_unpadded_lists(schema)
        fields: dict[str, Field] = {}
        for field in self._input_fields(schema):
            held_name = self._new_name(schema, f"{field.name}__held")
            fields[field.name] = field
            fields[held_name] = replace(field, name=held_name)
        return fields

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        self._require_aligned(table, "hold out")
        columns = {}
        for name in self.columns:
            lists = table[name]
            starts, stops = lists.offsets[:-1], lists.offsets[1:]
            lengths = lists.lengths
            held_lengths = namespace_of(lengths).minimum(lengths, self._last)
            columns[name] = take_spans(lists.values, starts, lengths - held_lengths)
            columns[f"{name}__held"] = take_spans(lists.values, stops - held_lengths, held_lengths)
        return columns


def _truncate(lists: Ragged, max_length: int | None, keep: str) -> Ragged:
    """Cut lists to `max_length` items. If none is longer, they are returned without a copy."""
    lengths = lists.lengths
    if max_length is None or not len(lists) or int(lengths.max()) <= max_length:
        return lists
    lengths = namespace_of(lengths).minimum(lengths, max_length)
    starts = lists.offsets[:-1] if keep == "first" else lists.offsets[1:] - lengths
    return take_spans(lists.values, starts, lengths)
