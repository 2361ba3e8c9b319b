"""The rules behind `dtypes=` and `fill_null=`: which values a dtype can hold."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._base.memory import empty
from gpuloader._table.devices import namespace_of
from gpuloader._table.floats import cast_exactly
from gpuloader._table.leaves import item_of
from gpuloader._table.ragged import Array, Column, nest, unnest
from gpuloader._table.schema import TEXT, Field, Item

NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_TEXT_KINDS = {"U": "string", "S": "binary", "O": "object"}  # by NumPy's `dtype.kind`


def as_item(wanted: Any, column: str) -> Item:
    """Parse a value type from its NumPy, Arrow, torch or TensorFlow spelling, or from its name."""
    if isinstance(wanted, pa.DataType):
        if not pa.types.is_decimal(wanted) and (item := item_of(wanted)):
            return item
    elif wanted is not None:
        spelling = _numpy_spelling(wanted)
        with suppress(TypeError, NotImplementedError):
            dtype = np.dtype(spelling)
            if dtype.kind in "biufmM" and dtype.itemsize <= 8:
                return as_item(pa.from_numpy_dtype(dtype.newbyteorder("=")), column)
            # NumPy takes any class for `object`, so that must have been asked for by name.
            is_object = dtype.kind == "O" and spelling in (object, "object", TEXT)
            if dtype.kind in "SU" or is_object:
                return Item(TEXT, _TEXT_KINDS[dtype.kind])
    raise ValueError(
        f"dtypes: cannot cast {column!r} to {wanted!r}; use a bool, integer, float or time "
        "type of NumPy, or str, bytes or object"
    )


def _numpy_spelling(wanted: Any) -> Any:
    """Translate a framework's dtype, or Arrow's name for text, to what `np.dtype` takes."""
    if type(wanted).__module__ == "torch":
        return str(wanted).removeprefix("torch.")
    spelling = getattr(wanted, "as_numpy_dtype", wanted)  # TensorFlow's dtypes have this
    if isinstance(spelling, str):
        return {"string": str, "binary": bytes}.get(spelling, spelling)
    return spelling


def is_valid_fill(field: Field, fill: Any) -> bool:
    """Return whether `fill` can stand for a null in the column."""
    if field.kind == "object":
        return False  # its null is None
    if not field.is_text:
        return can_hold(field.dtype, fill)
    if field.kind == "string":
        return isinstance(fill, str)
    return isinstance(fill, str | bytes)


def can_hold(dtype: np.dtype[Any], value: Any) -> bool:
    """Return whether `dtype` can hold a number. A float type may round it, but not overflow."""
    if isinstance(value, np.generic):
        # Python compares its ints and floats exactly, where NumPy would round to float64.
        value = value.item()
    if not isinstance(value, int | float):
        return False
    if dtype.kind == "f":
        overflows = float(np.finfo(dtype).max) < abs(value) < math.inf
        return not overflows
    if dtype.kind == "b":
        return value in (0, 1)
    limits = np.iinfo(dtype)
    return limits.min <= value <= limits.max and value == int(value)


def cast_and_fill(values: Array, nulls: Array | None, field: Field, fill: Any) -> Array:
    """Cast a NumPy or CuPy array to `field.dtype`, and put `fill` where `nulls` is True.

    Without a `fill`, nulls become NaN in floats, and raise `UnfilledError` in other types.
    """
    if nulls is None:
        return values if values.dtype == field.dtype else _cast(values, field.dtype, field.name)
    if fill is None and field.dtype.kind != "f":
        raise UnfilledError(describe_unfilled({field: None}))
    xp = namespace_of(values)
    # The value at a null is arbitrary, and must not fail the cast.
    values = xp.where(nulls, values.dtype.type(0), values)
    values = _cast(values, field.dtype, field.name)
    if fill is None:
        fill = np.nan
    xp.copyto(values, field.dtype.type(fill), where=nulls)
    return values


class UnfilledError(DataError):
    """A column has nulls, and neither a fill nor a dtype that can stand for them."""


def describe_unfilled(places: Mapping[Field, str | None]) -> str:
    """Write the message of an `UnfilledError` for the columns that need a fill.

    `places` tells where each column has nulls. None stands for the same place as the first column.
    """
    first, *others = places
    message = f"column {first.name!r} has nulls or is absent, and {first.dtype} has no null; "
    fills = {field.name: 0 for field in places}
    if not others:
        return f"{message}give a value, as in fill_null={fills}"
    names = []
    for field in others:
        place = places[field]
        names.append(f"{field.name!r} (in {place})" if place else repr(field.name))
    return f"{message}the same goes for {', '.join(names)}; give values, as in fill_null={fills}"


def rescale(times: Array, nulls: Array | None, unit: str, field: Field) -> Array:
    """Convert `times` from `unit` to the field's unit. Overflow or a lost fraction is an error."""
    if field.unit is None or field.unit == unit:
        return times
    if nulls is not None:
        times = np.where(nulls, 0, times)
    times = times.astype(np.int64)
    old_nanoseconds = NANOSECONDS[unit]
    new_nanoseconds = NANOSECONDS[field.unit]
    if old_nanoseconds > new_nanoseconds:
        factor = old_nanoseconds // new_nanoseconds
        limit = np.iinfo(np.int64).max // factor
        scaled = times * factor
        is_lost = (times > limit) | (times < -limit)
    else:
        scaled, remainders = np.divmod(times, new_nanoseconds // old_nanoseconds)
        is_lost = remainders != 0
    if is_lost.any():
        raise DataError(
            f"column {field.name!r} holds {times[is_lost][0]} {unit}, which {field.type} "
            "cannot; choose another unit in dtypes="
        )
    return scaled


def dtype_in_32_bits(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the 32-bit counterpart of a 64-bit number type. Other types stay as they are."""
    return np.dtype(f"{dtype.kind}4") if dtype.kind in "iuf" and dtype.itemsize == 8 else dtype


def narrow_to_32_bits(column: Column, field: Field, why: str) -> Column:
    """Cast a column to the field's narrower dtype. `why` ends the error if a value is too big."""
    values, offsets = unnest(column)
    if field.is_text or values.dtype == field.dtype:
        return column
    return nest(_cast(values, field.dtype, field.name, why), offsets)


def _cast(
    values: Array, dtype: np.dtype[Any], column: str, remedy: str = "choose another type in dtypes="
) -> Array:
    """Return a copy of `values` as `dtype`. Overflow or a lost fraction is an error."""
    if not isinstance(values, np.ndarray) and values.dtype == np.float32 and dtype.kind != "f":
        values = cast_exactly(values, np.float64)  # a GPU would take a subnormal for a whole zero
    if values.size and not np.can_cast(values.dtype, dtype):
        for value in _values_to_check(values, dtype):
            if not can_hold(dtype, value):
                raise DataError(f"column {column!r} holds {value}, which {dtype} cannot; {remedy}")
    if not isinstance(values, np.ndarray):
        return cast_exactly(values, dtype)
    result = empty(values.shape, dtype)
    np.copyto(result, values, casting="unsafe")
    return result


def _values_to_check(values: Array, dtype: np.dtype[Any]) -> list[Any]:
    """Return a few of the values, such that `dtype` can hold all if it can hold these.

    They are Python numbers, so on a GPU this waits for the stream.
    """
    xp = namespace_of(values)
    extremes = [values.min().item(), values.max().item()]
    if values.dtype.kind != "f":
        return extremes
    if dtype.kind != "f":
        fractional = values[values != xp.trunc(values)]
        return extremes + fractional[:1].tolist()
    if all(map(math.isfinite, extremes)):
        return extremes
    finite = xp.where(xp.isfinite(values), values, values.dtype.type(0))
    return [finite.min().item(), finite.max().item()]
