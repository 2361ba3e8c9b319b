"""A column of lists, stored as values and offsets, as in Arrow's large list.

All the lists lie end to end in `values`. The offsets tell where each begins, and the last one tells
where they all end.

    rows       [[5, 6], [], [7, 8, 9]]

    offsets    0       2, 2        5
               |       |           |
               v       v           v
               +---+---+---+---+---+
    values     | 5 | 6 | 7 | 8 | 9 |
               +---+---+---+---+---+

For lists of lists, `values` is another `Ragged`, and the outer offsets count its rows. Each array
of offsets is called a level.

    rows              [[[5], [6, 7]], [[8, 9]]]

    offsets           0           2       3
                      |           |       |
                      v           v       v
    values.offsets    0   1       3       5
                      |   |       |       |
                      v   v       v       v
                      +---+---+---+---+---+
    values.values     | 5 | 6 | 7 | 8 | 9 |
                      +---+---+---+---+---+

There is no validity bitmap: a null list is loaded as an empty one.
"""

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

    `lists[i]` gives the values of one row. A slice, a mask or several row numbers give a `Ragged`.

    >>> lists = Ragged([1, 2, 3], [0, 2, 2, 3])
    >>> len(lists), lists.lengths
    (3, array([2, 0, 1]))
    >>> lists[0], lists[1:].tolist(), lists[[2, 0]].tolist()
    (array([1, 2]), [[], [3]], [[3], [1, 2]])
    """

    __slots__ = ("offsets", "values")

    def __init__(self, values: Array, offsets: Array) -> None:
        if not isinstance(values, Ragged):
            values = as_column_array(values, "values")
        innermost_values, _ = unnest(values)
        self.values: Array = values
        self.offsets: Array = as_offsets(offsets, device_of(innermost_values))
        validate_offsets(to_device(self.offsets, None), len(values))

    @classmethod
    def _unchecked(cls, values: Array, offsets: Array) -> Ragged:
        """Wrap arrays as they are, with no conversion and no validation."""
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
            selected = range(len(self))[rows]
            if selected.step == 1:
                return self._slice(selected.start, selected.start + len(selected))
            return self._take(np.array(selected, np.int64))
        if isinstance(rows, tuple):
            raise TypeError(
                "a Ragged is indexed by rows alone; for an item, write lists[row][item]"
            )
        rows = _on_host(rows)
        if not rows.size:
            return self._slice(0, 0)
        if rows.ndim == 1 and rows.dtype.kind in "biu":
            return self._take(np.arange(len(self))[rows])  # resolves masks and negative numbers
        if rows.ndim or rows.dtype.kind not in "iu":
            raise TypeError("a Ragged is indexed by a row number, a slice, a mask or row numbers")
        if not -len(self) <= int(rows) < len(self):
            raise IndexError(f"there is no row {rows} in a Ragged of {len(self)} rows")
        row = int(rows) % len(self)
        return self._slice(row, row + 1).values

    def _slice(self, start: int, stop: int) -> Ragged:
        """Return consecutive rows, which share this one's values."""
        offsets = self.offsets[start : stop + 1]
        values = self.values[int(offsets[0]) : int(offsets[-1])]  # on a GPU, this waits
        return Ragged._unchecked(values, offsets - offsets[:1])

    def _take(self, rows: Array) -> Ragged:
        """Copy some rows. It only indexes the arrays, since they may be a framework's tensors."""
        host_offsets = _on_host(self.offsets)
        lengths = np.diff(host_offsets)[rows]
        new_starts = lengths.cumsum() - lengths
        shifts = host_offsets[rows] - new_starts
        value_indices = np.arange(lengths.sum()) + np.repeat(shifts, lengths)

        # An empty list is put first, so that the running sum begins at 0.
        starts = self.offsets[np.r_[0, rows]]
        stops = self.offsets[np.r_[0, rows + 1]]
        is_torch = hasattr(stops, "dim")
        axis = 0 if is_torch else None
        offsets = (stops - starts).cumsum(axis)
        return Ragged._unchecked(self.values[value_indices], offsets)

    @property
    def lengths(self) -> Array:
        """The number of items in each row."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def nbytes(self) -> int:
        """The size of the values and the offsets."""
        return self.values.nbytes + self.offsets.nbytes

    def tolist(self) -> list[list[Any]]:
        """Return the rows as Python lists.

        >>> Ragged([1, 2, 3], [0, 2, 2, 3]).tolist()
        [[1, 2], [], [3]]
        """
        values, offsets = self.values.tolist(), self.offsets.tolist()
        return [values[start:stop] for start, stop in pairwise(offsets)]


Column: TypeAlias = Array | Ragged


def _on_host(array: Any) -> Array:
    return to_device(as_array(array), None)


def nest(values: Array, levels: Sequence[Array]) -> Column:
    """Wrap `values` in a `Ragged` for each array of offsets, outermost first, without checks."""
    for offsets in reversed(levels):
        values = Ragged._unchecked(values, offsets)
    return values


def unnest(column: Column) -> tuple[Array, list[Array]]:
    """Return a column's innermost values, and its arrays of offsets from the outermost in."""
    levels = []
    while isinstance(column, Ragged):
        levels.append(column.offsets)
        column = column.values
    return column, levels


def is_text(array: Array) -> bool:
    """Return whether an array holds Python objects: strings, bytes or other values."""
    return isinstance(array, np.ndarray) and array.dtype.hasobject


def text_kind(array: Array) -> str:
    """Return the `Field.kind` of an array of objects: "string", "binary" or "object"."""
    types = set(map(type, array.flat)) - {type(None)}
    if all(issubclass(value_type, str) for value_type in types):
        return "string"
    if all(issubclass(value_type, bytes) for value_type in types):
        return "binary"
    return "object"


def as_offsets(data: Any, device: int | None) -> Array:
    """Convert `data` to a flat array of int64 on `device`. Its values are not validated."""
    offsets = to_device(as_array(data), device)
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or not len(offsets):
        raise ValueError("offsets must be a flat array of integers, one more than the rows")
    if offsets.dtype == np.int64:
        return offsets
    return to_device(to_device(offsets, None).astype(np.int64), device)


def validate_offsets(offsets: Array, value_count: int) -> None:
    """Raise a `ValueError` unless host offsets run from 0 to `value_count`, and never decrease."""
    if offsets[0] != 0 or offsets[-1] != value_count:
        raise ValueError(
            f"offsets must run from 0 to the number of values ({value_count}), "
            f"not from {offsets[0]} to {offsets[-1]}"
        )
    if (offsets[1:] < offsets[:-1]).any():
        raise ValueError("offsets must never decrease")


def as_column_array(data: Any, what: str) -> Array:
    """Convert `data` to an array of numbers, bools or objects, with at least one axis.

    `what` names the data in errors.
    """
    if np.ma.is_masked(data):
        raise ValueError(f"{what} has masked entries; fill them first")
    try:
        array = as_array(data)
    except ValueError:
        raise ValueError(f"{what} has rows of uneven length; pass a Ragged") from None
    if array.dtype.kind in "OSUT":
        array = np.asarray(data, object)
        # Values other than text are likely a mistake, unless they came as an array of objects.
        if array is not data and text_kind(array) == "object":
            types = {type(item) for item in array.flat} - {type(None)}
            found = " and ".join(sorted(value_type.__name__ for value_type in types))
            raise TypeError(f"{what} must hold numbers, bools, strings or bytes, not {found}")
    elif array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise TypeError(f"{what} must hold numbers, bools, strings or bytes, not {array.dtype}")
    if array.ndim == 0:
        raise ValueError(f"{what} must have one entry per row, not a single value")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
