"""A column of lists, as values and offsets."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from gpuloader._base.arrays import Array as Array
from gpuloader._table.devices import as_array, device_of, to_device


class Ragged:
    """Lists of uneven length: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    Offsets are int64, start at 0, never fall, and end at `len(values)`. For lists of lists,
    `values` is itself a `Ragged`.

    `lists[i]` is the values of one row. A slice, a mask or several row numbers give a `Ragged`.

    >>> lists = Ragged([1, 2, 3], [0, 2, 2, 3])
    >>> len(lists), lists.lengths
    (3, array([2, 0, 1]))
    >>> lists[0], lists[1:].tolist(), lists[[2, 0]].tolist()
    (array([1, 2]), [[], [3]], [[3], [1, 2]])
    """

    __slots__ = ("offsets", "values")

    def __init__(self, values: Array, offsets: Array) -> None:
        values = values if isinstance(values, Ragged) else checked_array(values, "values")
        self.values: Array = values
        self.offsets: Array = checked_offsets(offsets, device_of(unnested(values)[0]))
        require_spanning(to_device(self.offsets, None), len(values))

    @classmethod
    def _unchecked(cls, values: Array, offsets: Array) -> Ragged:
        ragged = cls.__new__(cls)
        ragged.values = values
        ragged.offsets = offsets
        return ragged

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, offsets={self.offsets!r})"

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            span = range(len(self))[rows]
            if span.step == 1:
                return self._slice(span.start, span.start + len(span))
            return self._take(np.array(span, np.int64))
        if isinstance(rows, tuple):
            raise TypeError(
                "a Ragged is indexed by rows alone; for an item, write lists[row][item]"
            )
        rows = _on_host(rows)
        if not rows.size:
            return self._slice(0, 0)
        if rows.ndim == 1 and rows.dtype.kind in "biu":
            return self._take(np.arange(len(self))[rows])
        if rows.ndim or rows.dtype.kind not in "iu":
            raise TypeError("a Ragged is indexed by a row number, a slice, a mask or row numbers")
        if not -len(self) <= int(rows) < len(self):
            raise IndexError(f"there is no row {rows} in a Ragged of {len(self)} rows")
        row = int(rows) % len(self)
        return self._slice(row, row + 1).values

    def _slice(self, start: int, stop: int) -> Ragged:
        """Consecutive rows. They share this one's values."""
        offsets = self.offsets[start : stop + 1]
        values = self.values[int(offsets[0]) : int(offsets[-1])]  # on a GPU, this waits
        return Ragged._unchecked(values, offsets - offsets[:1])

    def _take(self, rows: Array) -> Ragged:
        """A copy of some rows. It only indexes the arrays, since they may be a framework's."""
        old_offsets = _on_host(self.offsets)
        lengths = np.diff(old_offsets)[rows]
        shifts = old_offsets[rows] - (lengths.cumsum() - lengths)
        places = np.arange(lengths.sum()) + np.repeat(shifts, lengths)
        # An empty list is put first, so that the running sum begins at 0.
        stops, starts = self.offsets[np.r_[0, rows + 1]], self.offsets[np.r_[0, rows]]
        is_torch = hasattr(stops, "dim")
        offsets = (stops - starts).cumsum(0 if is_torch else None)
        return Ragged._unchecked(self.values[places], offsets)

    @property
    def lengths(self) -> Array:
        """The number of items in each row."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def nbytes(self) -> int:
        """The size of the values and the offsets."""
        return self.values.nbytes + self.offsets.nbytes

    def tolist(self) -> list[list[Any]]:
        """Python lists.

        >>> Ragged([1, 2, 3], [0, 2, 2, 3]).tolist()
        [[1, 2], [], [3]]
        """
        values, offsets = self.values.tolist(), self.offsets.tolist()
        return [values[start:stop] for start, stop in pairwise(offsets)]


Column: TypeAlias = Array | Ragged


def _on_host(array: Any) -> Array:
    return to_device(as_array(array), None)


def nested(values: Array, offsets: Sequence[Array]) -> Column:
    """`values` inside a list for each of `offsets`, outermost first. Nothing is checked."""
    for each in reversed(offsets):
        values = Ragged._unchecked(values, each)
    return values


def unnested(column: Column) -> tuple[Array, list[Array]]:
    """The inverse of `nested`."""
    offsets = []
    while isinstance(column, Ragged):
        offsets.append(column.offsets)
        column = column.values
    return column, offsets


def is_text(array: Array) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.hasobject


def text_kind(array: Array) -> str:
    kinds = set(map(type, array.flat)) - {type(None)}
    for name, text in (("string", str), ("binary", bytes)):
        if all(issubclass(kind, text) for kind in kinds):
            return name
    return "object"


def checked_offsets(data: Any, device: int | None) -> Array:
    """`data` as an array of int64 on `device`. Its numbers are not looked at."""
    offsets = to_device(as_array(data), device)
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or not len(offsets):
        raise ValueError("offsets must be a flat array of integers, one more than the rows")
    if offsets.dtype == np.int64:
        return offsets
    return to_device(to_device(offsets, None).astype(np.int64), device)


def require_spanning(offsets: Array, values: int) -> None:
    """Refuse offsets, on the host, that do not cut so many values into lists."""
    if offsets[0] != 0 or offsets[-1] != values:
        raise ValueError(
            f"offsets must run from 0 to the number of values ({values}), "
            f"not from {offsets[0]} to {offsets[-1]}"
        )
    if (offsets[1:] < offsets[:-1]).any():
        raise ValueError("offsets must never decrease")


def checked_array(data: Any, what: str) -> Array:
    """`data` as an array of numbers, bools, or text as objects, with at least one axis."""
    if np.ma.is_masked(data):
        raise ValueError(f"{what} has masked entries; fill them first")
    try:
        array = as_array(data)
    except ValueError:
        raise ValueError(f"{what} has rows of uneven length; pass a Ragged") from None
    if array.dtype.kind in "OSUT":
        array = np.asarray(data, object)
        # Other Python values must be meant: they have to come as an array of objects already.
        if array is not data and text_kind(array) == "object":
            kinds = {type(item) for item in array.flat} - {type(None)}
            found = " and ".join(sorted(kind.__name__ for kind in kinds))
            raise TypeError(f"{what} must hold numbers, bools, strings or bytes, not {found}")
    elif array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise TypeError(f"{what} must hold numbers, bools, strings or bytes, not {array.dtype}")
    if array.ndim == 0:
        raise ValueError(f"{what} must have one entry per row, not a single value")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
