"""Negative samples for training a recommender."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from gpuloader._base.arguments import name_list, one_of, whole_number
from gpuloader._base.errors import error_context
from gpuloader._dataset.steps import RandomTransform
from gpuloader._loader.mapping import BatchForm, BatchTransform
from gpuloader._loader.placement import Consumer
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nested, unnested
from gpuloader._table.casting import can_hold
from gpuloader._table.devices import device_of, to_device
from gpuloader._transforms.columnwise import Columnwise
from gpuloader._transforms.sampling import Exclusions, Sampler
from gpuloader._transforms.vocabulary import Vocabulary

_MOST_IDS = 1 << 31


class SampleNegatives(RandomTransform, Columnwise, BatchTransform):
    """Adds `column__negatives`: `count` random ids, drawn independently and with replacement.

    Args:
        column: The positives, as integer ids.
        ids: What to draw from: a `Vocabulary`, whose reserved ids are left out, a `range`, or a
            number, which stands for the ids from 0 up to it.
        per: "row" gives `[rows, count]`. "item" gives a list like `column`, whose values are
            `[items, count]`. "batch" gives one pool of shape `[count]`, and goes to `loader.map`.
        power: Draw in proportion to the vocabulary's counts, raised to this power. 0 is uniform.
        exclude: Columns of ids. A row's negatives are then none of its ids in those columns, and a
            pool has none of the batch's.
        log_probs: Add `column__negatives__log_prob` and `column__log_prob`, to subtract from the
            logits of a sampled softmax. They are the log of each id's chance in one draw, and 0
            for an id that cannot be drawn. `exclude` would shift all of a row's by one amount,
            which a softmax does not notice, so that is left out.

    >>> sample = SampleNegatives("item", range(1, 3), 2, exclude="item")
    >>> sample({"item": [1, 2]}, np.random.default_rng(0))["item__negatives"].tolist()
    [[2, 2], [1, 1]]
    """

    def __init__(
        self,
        column: str,
        ids: Vocabulary | range | int,
        count: int,
        *,
        per: Literal["row", "item", "batch"] = "row",
        power: float = 0.0,
        exclude: str | Iterable[str] = (),
        log_probs: bool = False,
    ) -> None:
        super().__init__(name_list("column", [column]))
        self._range = _as_range(ids)
        self._count = whole_number("count", count, 1)
        self._per = one_of("per", per, "row", "item", "batch")
        self._weights = _weights_of(ids, power)
        self._exclude = name_list("exclude", exclude)
        self._has_log_probs = bool(log_probs)
        self._sampler = Sampler(self._range, self._weights)

    def __call__(self, table: Mapping[str, Any], rng: np.random.Generator) -> Any:  # type: ignore[override]
        """Add negatives to a table of your own. With a pool, the result is a dict."""
        if self._per != "batch":
            return super().__call__(table, rng)
        table = TensorTable(table)
        return self._for_batches(BatchForm(table.schema, (), Consumer()))(table, rng=rng)

    def _arguments(self) -> dict[str, Any]:
        return {
            "column": self.columns[0],
            "ids": [self._range.start, self._range.stop],
            "count": self._count,
            "per": self._per,
            "weights": self._weights,
            "exclude": self._exclude,
            "log_probs": self._has_log_probs,
        }

    @classmethod
    def _from_arguments(cls, **arguments: Any) -> Self:
        ids, weights = range(*arguments.pop("ids")), arguments.pop("weights")
        loaded = cls(ids=ids, **arguments)
        loaded._weights, loaded._sampler = weights, Sampler(ids, weights)
        return loaded

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        if self._per == "batch":
            raise ValueError(
                "SampleNegatives: per='batch' draws one pool for each batch, so pass it to "
                "loader.map, and not to transforms=, a Pipeline or dataset.map"
            )
        return self._added_fields(schema)

    def _added_fields(self, schema: Schema) -> Mapping[str, Field]:
        for name in (*self.columns, *self._exclude):
            if (field := self._field(schema, name)).dtype.kind not in "iu":
                raise self._unfit(field, "integer ids; map a Vocabulary first")
        positives = schema[self.columns[0]]
        padding = positives.padding and positives.padding._replace(value=0)
        like_positives: dict[str, Any] = {"depth": positives.depth, "padding": padding}
        shape: tuple[int, ...] = (self._count,)
        nesting: dict[str, Any] = {}
        if self._per == "item":
            shape, nesting = (*positives.shape, self._count), like_positives

        name, floats = f"{positives.name}__negatives", np.dtype(np.float32)
        fields = [Field(name, np.dtype(np.int64), shape, cardinality=self._range.stop, **nesting)]
        if self._has_log_probs:
            fields += [
                Field(f"{name}__log_prob", floats, shape, **nesting),
                Field(f"{positives.name}__log_prob", floats, positives.shape, **like_positives),
            ]
        return {self._new_name(schema, field.name): field for field in fields}

    def _draw(self, table: TensorTable, rng: np.random.Generator) -> Mapping[str, Column]:
        """The ids are drawn on the host, so that a seed gives the same ones on any device."""
        (name,) = self.columns
        positives, offsets = unnested(table[name])
        is_per_item = self._per == "item"
        outer_shape = positives.shape if is_per_item else (table.num_rows,)
        negatives = self._sampler.draw((*outer_shape, self._count), rng)
        if self._exclude:
            rows = _row_of_each_value(table[name]) if is_per_item else np.arange(table.num_rows)
            rows = np.repeat(rows, self._count)
            self._sampler.redraw_excluded(negatives.reshape(-1), rows, self._excluded(table), rng)

        device = device_of(positives)
        columns = {
            key: nested(to_device(array, device), offsets if is_per_item else [])
            for key, array in self._named(negatives).items()
        }
        if self._has_log_probs:
            log_probs = self._sampler.log_probabilities(to_device(positives, None))
            columns[f"{name}__log_prob"] = nested(to_device(log_probs, device), offsets)
        return columns

    def _excluded(self, table: TensorTable) -> Exclusions:
        columns = [table[name] for name in self._exclude]
        rows = np.concatenate([_row_of_each_value(column) for column in columns])
        ids = _joined_ids(to_device(unnested(column)[0], None) for column in columns)
        return Exclusions(rows, ids, self._range)

    def _named(self, negatives: Array) -> dict[str, Array]:
        name = f"{self.columns[0]}__negatives"
        if not self._has_log_probs:
            return {name: negatives}
        return {name: negatives, f"{name}__log_prob": self._sampler.log_probabilities(negatives)}

    def _for_batches(self, form: BatchForm) -> Callable[..., Any]:
        if self._per != "batch":
            return self
        self._added_fields(form.schema)
        return partial(self._with_pool, form)

    def _with_pool(self, form: BatchForm, *batch: Any, rng: np.random.Generator) -> Any:
        (name,) = self.columns
        pool = self._sampler.draw((self._count,), rng)
        with error_context(self._label, "in"):
            if self._exclude:
                ids = _joined_ids(form.values_on_host(batch, column) for column in self._exclude)
                excluded = Exclusions(np.zeros_like(ids), ids, self._range)  # as if of one row
                self._sampler.redraw_excluded(pool, np.zeros_like(pool), excluded, rng)
            arrays = self._named(pool)
            if self._has_log_probs:
                positives = form.values_on_host(batch, name)
                arrays[f"{name}__log_prob"] = self._sampler.log_probabilities(positives)
            return form.extended(batch, arrays, beside=name)


def _as_range(ids: Vocabulary | range | int) -> range:
    if isinstance(ids, Vocabulary):
        ids = range(ids.first_id, len(ids))
    elif hasattr(ids, "__index__"):
        ids = range(whole_number("ids", ids))
    if not isinstance(ids, range):
        raise TypeError(f"ids must be a Vocabulary, a range or a number, not {ids!r:.60}")
    if ids.step != 1 or not 0 <= ids.start < ids.stop <= _MOST_IDS - 1:
        raise ValueError(f"ids must be one or more consecutive ids from 0 up to 2**31, not {ids}")
    return ids


def _weights_of(ids: Vocabulary | range | int, power: float) -> Array | None:
    """The weight of each id, or None for uniform draws. An id that was never seen has none."""
    if not (can_hold(np.dtype(float), power) and math.isfinite(power)):
        raise TypeError(f"power must be a number, not {power!r}")
    if power == 0:
        return None
    if not (isinstance(ids, Vocabulary) and ids.counts.any()):
        raise ValueError("power needs the items' counts; pass a vocabulary from Vocabulary.fit")
    counts = ids.counts
    logs = np.where(counts > 0, power * np.log(np.maximum(counts, 1)), -np.inf)
    return np.exp(logs - logs.max())  # the power itself might overflow


def _row_of_each_value(column: Column) -> Array:
    values, levels = unnested(column)
    rows = np.arange(len(column))
    for offsets in levels:
        rows = np.repeat(rows, np.diff(to_device(offsets, None)))
    return np.repeat(rows, math.prod(values.shape[1:]))


def _joined_ids(arrays: Iterable[Array]) -> Array:
    return np.concatenate([array.reshape(-1).astype(np.int64, copy=False) for array in arrays])
