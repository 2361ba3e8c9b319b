"""Lists laid end to end, and cut into rows of one length."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np

from gpuloader._base.errors import DataError, unknown_column
from gpuloader._dataset.readers.base import Reader, TakingReader
from gpuloader._dataset.readers.passes import over_partitions
from gpuloader._dataset.readers.redrawn import require_fixed_rows
from gpuloader._table import Array, Field, Schema, TensorTable
from gpuloader._table.casting import can_hold
from gpuloader._table.devices import to_device
from gpuloader._table.rows import no_rows, offsets_of, select_columns, to_plain


class PackedReader(TakingReader):
    """Opening reads the lists once, to note where each packed row begins: 16 bytes a row."""

    def __init__(self, parent: Reader, names: list[str], length: int, end: int | None) -> None:
        if parent.is_random:
            raise ValueError("pack needs lists of fixed lengths; put random transforms after it")
        require_fixed_rows(parent, "pack")
        if not names:
            raise ValueError("pack: name at least one column")
        fields = [_checked(parent.schema, name) for name in names]
        if end is not None and not can_hold(fields[0].dtype, end):
            raise ValueError(
                f"pack: {names[0]!r} is {fields[0].type}, which cannot hold end={end!r}"
            )
        self._names, self._length, self._end = names, length, end
        starts, skips, total, row = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], 0, 0
        for pieces in over_partitions(parent, names[:1], self._lengths, "Counting tokens"):
            for lengths in pieces:
                offsets = offsets_of(lengths) + total
                wanted = np.arange(total + -total % length, offsets[-1], length)
                own = np.searchsorted(offsets, wanted, "right") - 1
                starts.append(own + row)
                skips.append(wanted - offsets[own])
                total, row = int(offsets[-1]), row + len(lengths)
        self._starts, self._skips = np.concatenate([*starts, [row - 1]]), np.concatenate(skips)
        self._tokens = total

        made = [replace(f, depth=0, shape=(length, *f.shape), padding=None) for f in fields]
        made += [Field(name, np.dtype(np.int32), (length,)) for name in self._made_names]
        row_bytes = sum(each.dtype.itemsize * math.prod(each.shape) for each in made)
        # The indices that lay the tokens out weigh more than the tokens.
        row_bytes += 32 * length
        super().__init__(Schema(made), len(self._skips), float(row_bytes), parent.project(names))

    @property
    def _made_names(self) -> list[str]:
        return [f"{self._names[0]}__segments", f"{self._names[0]}__positions"]

    def take(self, rows: Array) -> TensorTable:
        if not len(rows):
            return no_rows(self.schema)
        firsts = self._starts[rows]
        counts = self._starts[rows + 1] - firsts + 1
        spans = offsets_of(counts)
        needed = np.unique(np.arange(spans[-1]) + np.repeat(firsts - spans[:-1], counts))
        lists = to_plain(select_columns(self.parents[0].take(needed), self._names))._on_host()
        offsets = lists[self._names[0]].offsets
        (lengths,) = self._lengths(iter([lists]))

        # Among the lists that were read, laid end to end with their end tokens:
        begins = offsets_of(lengths)
        cells = np.arange(self._length)
        places = (begins[np.searchsorted(needed, firsts)] + self._skips[rows])[:, None] + cells
        is_token = cells < (self._tokens - rows * self._length)[:, None]
        places = np.minimum(places, begins[-1] - 1)
        owners = np.repeat(np.arange(len(needed), dtype=np.int32), lengths)[places]
        positions = places - begins[owners]
        is_new = np.c_[np.ones(len(rows), bool), positions[:, 1:] == 0]

        columns = {}
        for name in self._names:
            if not np.array_equal(lists[name].offsets, offsets):
                raise DataError(
                    f"pack: in some row, {name!r} is not as long as {self._names[0]!r}; pack "
                    "only aligned lists together"
                )
            values = lists[name].values
            if self._end is not None:
                values = np.insert(values, offsets[1:], self._end * (name == self._names[0]), 0)
            columns[name] = values[places]
            columns[name][~is_token] = 0
        made = np.cumsum(is_new, 1, np.int32), positions.astype(np.int32)
        columns.update(zip(self._made_names, (each * is_token for each in made), strict=True))
        on_device = {name: to_device(array, self.device) for name, array in columns.items()}
        return TensorTable._unchecked(on_device, len(rows))

    def project(self, names: Collection[str]) -> Reader:
        return self

    def selected_columns(self) -> None:
        return None

    def state_fingerprint(self) -> Iterable[bytes]:
        return [repr(("packed", self._names, self._length, self._end)).encode()]

    def _lengths(self, pieces: Iterator[TensorTable]) -> list[Array]:
        name, more = self._names[0], self._end is not None
        return [np.diff(piece[name].offsets) + more for piece in pieces]


def _checked(schema: Schema, name: str) -> Field:
    if name not in schema:
        raise unknown_column(name, schema, "pack", "the dataset")
    if (field := schema[name]).depth != 1 or field.is_text:
        raise ValueError(f"pack: column {name!r} is {field.type}, not a list of numbers")
    return field
