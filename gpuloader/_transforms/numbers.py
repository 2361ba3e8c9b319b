"""The transforms that need nothing but arithmetic: `Hash`, `Normalize` and `Stack`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple, Self

import numpy as np

from gpuloader._base.arguments import dict_by_column, name_list, whole_number
from gpuloader._base.errors import DataError
from gpuloader._dataset.dataset import as_dataset
from gpuloader._dataset.readers.passes import map_partitions
from gpuloader._dataset.steps import IdMap, Rng
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nest, unnest
from gpuloader._table.casting import as_item, can_hold, cast_and_fill
from gpuloader._table.devices import device_of, namespace_of, to_device
from gpuloader._table.floats import cast_exactly
from gpuloader._table.rows.forms import interleave_columns
from gpuloader._table.rows.hashing import hash_values
from gpuloader._transforms.columnwise import Columnwise

# Through rounding, a constant column can seem to deviate by this fraction of its mean.
_ROUNDING_ERROR = 1e-13


class Hash(Columnwise):
    """Hashes integers or text to one of `buckets` int64 ids, alike in any process or device.

    The ids begin at `first_id`; make that 1 to leave 0 for padding.

    >>> Hash("city", 1000)({"city": ["Oslo", "Lima", "Oslo"]})["city"].tolist()
    [680, 93, 680]
    """

    def __init__(
        self, columns: str | Iterable[str], buckets: int, *, first_id: int = 0, seed: int = 0
    ) -> None:
        super().__init__(columns)
        self._buckets = whole_number("buckets", buckets, 1)
        self._first_id = whole_number("first_id", first_id, 0)
        self._seed = whole_number("seed", seed)
        if self._first_id + self._buckets > 1 << 63:
            raise ValueError(f"Hash: {buckets} buckets are more than int64 can number")

    def _arguments(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "buckets": self._buckets,
            "first_id": self._first_id,
            "seed": self._seed,
        }

    def _cache_key_parts(self) -> Any:
        return {
            "columns": self.columns,
            "_buckets": self._buckets,
            "_first_id": self._first_id,
            "_seed": self._seed,
        }

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        fields = {}
        for field in self._input_fields(schema):
            self._require_ids(field)
            fields[field.name] = id_field(field, self._first_id + self._buckets)
        return fields

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        return self._map_values(table, self._ids)

    def _id_map(self) -> IdMap:
        return IdMap(partial(self._ids, name=""), may_fail=False)

    def _ids(self, values: Array, name: str) -> Array:
        ids = hash_values(values, self._seed, "hash", buckets=self._buckets).view(np.int64)
        return ids + self._first_id if self._first_id else ids


def id_field(field: Field, count: int) -> Field:
    """Return the field of a column whose values have been replaced by `count` int64 ids."""
    return _numeric_field(field, np.dtype(np.int64), count)


def _numeric_field(field: Field, dtype: np.dtype[Any], cardinality: int | None = None) -> Field:
    """Return `field` with new numbers as its values, and without what described the old ones."""
    return replace(
        field, dtype=dtype, kind="number", unit=None, cardinality=cardinality, class_names=None
    )


class _Moments(NamedTuple):
    """The statistics of some numbers. For a dense column, each is an array by feature."""

    rows: Array = 0
    mean: Array = 0.0
    squared_deviations: Array = 0.0  # their sum

    def merge(self, other: _Moments) -> _Moments:
        """Return the statistics of both sets of numbers together."""
        rows = self.rows + other.rows
        gap = other.mean - self.mean
        other_share = other.rows / np.maximum(rows, 1)
        between_sets = gap * gap * self.rows * other_share
        squared_deviations = self.squared_deviations + other.squared_deviations + between_sets
        return _Moments(rows, self.mean + gap * other_share, squared_deviations)


class Normalize(Columnwise):
    """Subtracts the mean and divides by the standard deviation, giving float32. NaN stays NaN.

    Args:
        statistics: `(mean, deviation)` by column, as `fit` finds them. It is JSON, so it can be
            saved with a model. A dense column has them for each of its features.
        log1p: Take `log(1 + x)` first. The statistics are then of that, so pass it again with them.

    >>> Normalize({"x": (2.0, 4.0)})({"x": [2, 4]})["x"].tolist()
    [0.0, 0.5]
    """

    def __init__(self, statistics: Mapping[str, tuple[Any, Any]], *, log1p: bool = False) -> None:
        super().__init__(dict_by_column("statistics", statistics))
        self.statistics = dict(statistics)
        self._log1p = bool(log1p)
        for name, pair in self.statistics.items():
            if not _is_mean_and_deviation(pair):
                raise ValueError(
                    f"statistics: {name!r} needs a finite mean and a deviation of 0 or more, "
                    f"not {pair!r:.60}"
                )

    @classmethod
    def fit(
        cls, dataset: Any, columns: str | Iterable[str], *, log1p: bool = False, client: Any = None
    ) -> Normalize:
        """Measure the columns in one pass, on threads or on a `dask.distributed.Client`.

        NaN is left out.

        >>> Normalize.fit({"x": [1, 3]}, "x").statistics
        {'x': (2.0, 1.0)}
        """
        reader = as_dataset(dataset)._reader
        names = name_list("columns", columns)
        unfitted = cls(dict.fromkeys(names, (0, 1)), log1p=log1p)
        unfitted._fields(reader.schema)  # refuses unsuitable columns
        totals = dict.fromkeys(names, _Moments())
        for moments in map_partitions(reader, names, unfitted._measure, "Measuring", client):
            totals = {name: total.merge(moments[name]) for name, total in totals.items()}
        statistics = {name: _mean_and_deviation(total, name) for name, total in totals.items()}
        return cls(statistics, log1p=log1p)

    def _arguments(self) -> dict[str, Any]:
        statistics = {
            name: [np.asarray(number, np.float64).tolist() for number in pair]
            for name, pair in self.statistics.items()
        }
        return {"statistics": statistics, "log1p": self._log1p}

    @classmethod
    def _from_arguments(cls, **arguments: Any) -> Self:
        pairs = {name: tuple(pair) for name, pair in arguments["statistics"].items()}
        return cls(pairs, log1p=arguments["log1p"])

    def _cache_key_parts(self) -> Any:
        return {"columns": self.columns, "statistics": self.statistics, "_log1p": self._log1p}

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        for field in self._input_fields(schema):
            if field.is_text:
                raise self._wrong_type(field, "numbers")
            for shape in map(np.shape, self.statistics[field.name]):
                last_axes = field.shape[len(field.shape) - len(shape) :]
                if shape != last_axes:
                    raise self._wrong_type(field, f"of the shape {list(shape)} of its statistics")
        return {name: _numeric_field(schema[name], np.dtype("f4")) for name in self.columns}

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        return self._map_values(table, self._normalize)

    def _normalize(self, values: Array, name: str) -> Array:
        mean, deviation = self.statistics[name]
        # A constant column has the deviation 0, and is only shifted.
        if isinstance(mean, float) and isinstance(deviation, float):
            scale = deviation or 1.0
        else:
            deviation = np.asarray(deviation, np.float64)
            scale = _as_operand(np.where(deviation == 0, 1.0, deviation), values)
            mean = _as_operand(np.asarray(mean, np.float64), values)
        return cast_exactly((self._as_float64(values, name) - mean) / scale, np.float32)

    def _as_float64(self, values: Array, name: str) -> Array:
        """Convert the values to float64, and take their `log1p` if that is wanted."""
        floats = cast_exactly(values, np.float64)
        if not self._log1p:
            return floats
        if (floats <= -1).any():
            raise DataError(
                f"column {name!r} has a value of -1 or less, which has no log1p; clip it with map"
            )
        return namespace_of(floats).log1p(floats)

    def _measure(self, pieces: Iterator[TensorTable]) -> dict[str, _Moments]:
        """Return the statistics of each column over all the pieces."""
        by_column: dict[str, list[_Moments]] = {name: [] for name in self.columns}
        for piece in pieces:
            for name, moments in by_column.items():
                values, _ = unnest(piece[name])
                floats = self._as_float64(values, name)
                rows = (~np.isnan(floats)).sum(axis=0)
                with np.errstate(invalid="ignore"):  # infinities are reported by `fit`
                    mean = np.nansum(floats, axis=0) / np.maximum(rows, 1)
                    squared_deviations = np.nansum((floats - mean) ** 2, axis=0)
                moments.append(_Moments(rows, mean, squared_deviations))
        return {name: reduce(_Moments.merge, moments) for name, moments in by_column.items()}


def _mean_and_deviation(moments: _Moments, name: str) -> tuple[Any, Any]:
    """Return a column's mean and standard deviation, as floats or as lists of them."""
    rows, mean, squared_deviations = moments
    if not (np.all(rows) and np.isfinite([mean, squared_deviations]).all()):
        raise DataError(
            f"Normalize: column {name!r} has no numbers, or infinite ones; filter or map it"
        )
    deviation = np.sqrt(squared_deviations / rows)
    deviation = np.where(deviation > _ROUNDING_ERROR * abs(mean), deviation, 0.0)
    return np.asarray(mean).tolist(), deviation.tolist()


def _as_operand(statistic: Array, values: Array) -> Array:
    """Return a statistic in a form that can be combined with `values`, on their device.

    A single number goes to a GPU with the kernel's launch, and so needs no copy of its own.
    """
    return to_device(statistic, device_of(values)) if statistic.ndim else statistic.item()


def _is_mean_and_deviation(pair: Any) -> bool:
    try:
        mean, deviation = (np.asarray(statistic, np.float64) for statistic in pair)
        return bool((np.isfinite(mean + deviation) & (deviation >= 0)).all())
    except (TypeError, ValueError):
        return False


class Stack(Columnwise):
    """Replaces scalar columns with one `[rows, n]` array called `name`.

    Lists that are equally long in each row give a list whose values are `[items, n]`, so that a
    query's documents stay together for ranking.

    The columns must have one dtype, or else be cast to `dtype`. If it comes first among a loader's
    `transforms`, or in `map`, stacking scalars replaces a step of the shuffle and costs nothing.

    >>> Stack(["a", "b"], "both")({"a": [1, 2], "b": [3, 4]})["both"].tolist()
    [[1, 3], [2, 4]]
    >>> lists = {"a": Ragged([1, 2, 3], [0, 2, 3]), "b": Ragged([4, 5, 6], [0, 2, 3])}
    >>> Stack(["a", "b"], "both")(lists)["both"].tolist()
    [[[1, 4], [2, 5]], [[3, 6]]]
    """

    _saves_gathering = True

    def __init__(self, columns: Iterable[str], name: str, *, dtype: Any = None) -> None:
        super().__init__(columns)
        (self._name,) = name_list("name", [name])
        self._dtype = None if dtype is None else as_item(dtype, name).dtype

    def _arguments(self) -> dict[str, Any]:
        dtype = None if self._dtype is None else self._dtype.name
        return {"columns": self.columns, "name": self._name, "dtype": dtype}

    def _for_serving(self, present: Collection[str]) -> Self | None:
        # Stacking only some of the columns would change the result's shape.
        return self if any(name in present for name in self.columns) else None

    def _cache_key_parts(self) -> Any:
        return {"columns": self.columns, "_name": self._name, "_dtype": self._dtype}

    def _fields(self, schema: Schema) -> Mapping[str, Field | None]:
        first = self._field(schema, self.columns[0])
        for field in self._input_fields(schema):
            if field.is_text or field.shape:
                raise self._wrong_type(field, "one number a row, or a list of numbers")
            if (field.depth, field.padding) != (first.depth, first.padding):
                wanted = f"nested and padded like {first.name!r}, which is {first.type}"
                raise self._wrong_type(field, wanted)
            if self._dtype is None and field.dtype != first.dtype:
                raise self._wrong_type(field, f"{first.dtype} like {first.name!r}; pass dtype=")
        name = self._name if self._name in self.columns else self._new_name(schema, self._name)
        dtype = first.dtype if self._dtype is None else self._dtype
        if first.padding and not can_hold(dtype, first.padding.value):
            raise self._wrong_type(first, f"padded with a value that {dtype} can hold")
        stacked = Field(name, dtype, (len(self.columns),), first.depth, padding=first.padding)
        dropped = dict.fromkeys(self.columns)
        return dropped | {name: stacked}

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        _, levels = unnest(table[self.columns[0]])
        if levels:
            self._require_aligned(table, "stack", levels=len(levels))
        arrays = []
        for name in self.columns:
            values, _ = unnest(table[name])
            if self._dtype is not None:
                values = cast_and_fill(
                    values, nulls=None, field=Field(name, self._dtype), fill=None
                )
            arrays.append(values)
        xp = namespace_of(arrays[0])
        stacked = interleave_columns(arrays) if xp is np else xp.stack(arrays, axis=1)
        return {self._name: nest(stacked, levels)}
