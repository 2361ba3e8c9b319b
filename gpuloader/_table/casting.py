"""Which values a dtype can hold: the rules behind `dtypes=` and `fill_null=`."""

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
from gpuloader._table.ragged import Array, Column, nested, unnested
from gpuloader._table.schema import TEXT, Field, Item

NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def as_item(wanted: Any, column: str) -> Item:
    """A type from its NumPy, Arrow, torch or TensorFlow spelling, or from its name."""
    if isinstance(wanted, pa.DataType):
        if not pa.types.is_decimal(wanted) and (item := item_of(wanted)):
            return item
    elif wanted is not None:
        spelling = getattr(wanted, "as_numpy_dtype", wanted)
        if type(wanted).__module__ == "torch":
            spelling = str(wanted).removeprefix("torch.")
        if isinstance(spelling, str):
            spelling = {"string": str, "binary": bytes}.get(spelling, spelling)
        with suppress(TypeError, NotImplementedError):
            dtype = np.dtype(spelling)
            if dtype.kind in "biufmM" and dtype.itemsize <= 8:
                return as_item(pa.from_numpy_dtype(dtype.newbyteorder("=")), column)
            if dtype.kind in "SUO" and (dtype.kind != "O" or spelling in (object, "object", TEXT)):
                return Item(TEXT, {"U": "string", "S": "binary", "O": "object"}[dtype.kind])
    raise ValueError(
        f"dtypes: cannot cast {column!r} to {wanted!r}; use a bool, integer, float or time "
        "type of NumPy, or str, bytes or object"
    )


def is_valid_fill(field: Field, fill: Any) -> bool:
    """Whether `fill` can stand for a null in the column."""
    if field.kind == "object":
        return False  # its null is None
    if field.is_text:
        return isinstance(fill, str if field.kind == "string" else str | bytes)
    return can_hold(field.dtype, fill)


def can_hold(dtype: np.dtype[Any], value: Any) -> bool:
    """Whether `value` fits. A float type may round, but not overflow."""
    # Python compares its ints and floats exactly, where NumPy would round to float64.
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, int | float):
        return False
    if dtype.kind == "f":
        return not float(np.finfo(dtype).max) < abs(value) < math.inf
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and value == int(value)


def cast_and_fill(values: Array, nulls: Array | None, field: Field, fill: Any) -> Array:
    """`values` as `field.dtype`, with those that `nulls` marks filled. For NumPy and CuPy."""
    if nulls is None:
        return values if values.dtype == field.dtype else _cast(values, field.dtype, field.name)
    if fill is None and field.dtype.kind != "f":
        raise UnfilledError(describe_unfilled({field: None}))
    xp = namespace_of(values)
    # What lies under a null is arbitrary, and must not fail the cast.
    values = _cast(xp.where(nulls, values.dtype.type(0), values), field.dtype, field.name)
    xp.copyto(values, field.dtype.type(np.nan if fill is None else fill), where=nulls)
    return values


class UnfilledError(DataError):
    """A column has nulls, and neither a fill nor a dtype that can stand for them."""


def describe_unfilled(places: Mapping[Field, str | None]) -> str:
    """For the columns that need a fill. A place is None if it is that of the first column."""
    first, *others = places
    message = f"column {first.name!r} has nulls or is absent, and {first.dtype} has no null; "
    names = [
        f"{field.name!r} (in {places[field]})" if places[field] else repr(field.name)
        for field in others
    ]
    if names:
        message += f"the same goes for {', '.join(names)}; "
    fills = {field.name: 0 for field in places}
    return f"{message}give {'values' if others else 'a value'}, as in fill_null={fills}"


def rescale(times: Array, nulls: Array | None, unit: str, field: Field) -> Array:
    """`times` in the field's unit, refusing to overflow or to cut a fraction off."""
    if field.unit in (None, unit):
        return times
    times = (times if nulls is None else np.where(nulls, 0, times)).astype(np.int64)
    old, new = NANOSECONDS[unit], NANOSECONDS[field.unit or unit]
    if old > new:
        most = np.iinfo(np.int64).max // (old // new)
        scaled, lost = times * (old // new), (times > most) | (times < -most)
    else:
        scaled, lost = np.divmod(times, new // old)
    if lost.any():
        raise DataError(
            f"column {field.name!r} holds {times[lost != 0][0]} {unit}, which {field.type} "
            "cannot; choose another unit in dtypes="
        )
    return scaled


def dtype_in_32_bits(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"{dtype.kind}4") if dtype.kind in "iuf" and dtype.itemsize == 8 else dtype


def in_32_bits(column: Column, field: Field, why: str) -> Column:
    values, offsets = unnested(column)
    if field.is_text or values.dtype == field.dtype:
        return column
    return nested(_cast(values, field.dtype, field.name, why), offsets)


def _cast(
    values: Array, dtype: np.dtype[Any], column: str, remedy: str = "choose another type in dtypes="
) -> Array:
    """A copy of `values` as `dtype`, refusing to overflow or to cut a fraction off."""
    if not isinstance(values, np.ndarray) and values.dtype == np.float32 and dtype.kind != "f":
        values = cast_exactly(values, np.float64)  # a GPU would take a subnormal for a whole zero
    if values.size and not np.can_cast(values.dtype, dtype):
        for value in _hardest_to_hold(values, dtype):
            if not can_hold(dtype, value):
                raise DataError(f"column {column!r} holds {value}, which {dtype} cannot; {remedy}")
    if not isinstance(values, np.ndarray):
        return cast_exactly(values, dtype)
    result = empty(values.shape, dtype)
    np.copyto(result, values, casting="unsafe")
    return result


def _hardest_to_hold(values: Array, dtype: np.dtype[Any]) -> list[Any]:
    """As Python numbers, so on a GPU this waits for the stream."""
    xp, extremes = namespace_of(values), [values.min().item(), values.max().item()]
    if values.dtype.kind != "f":
        return extremes
    if dtype.kind != "f":
        return [*extremes, *values[values != xp.trunc(values)][:1].tolist()]
    if all(map(math.isfinite, extremes)):
        return extremes
    finite = xp.where(xp.isfinite(values), values, values.dtype.type(0))
    return [finite.min().item(), finite.max().item()]
