"""The transform that draws negative samples, for training a recommender."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from gpuloader._base.arguments import name_list, one_of, whole_number
from gpuloader._base.errors import error_context
from gpuloader._dataset.steps import RandomTransform, Rng
from gpuloader._loader.mapping import BatchForm, BatchTransform
from gpuloader._loader.placement import Consumer
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nest, unnest
from gpuloader._table.casting import can_hold
from gpuloader._table.devices import device_of, to_device
from gpuloader._transforms.columnwise import Columnwise, padding_like
from gpuloader._transforms.sampling import Exclusions, Sampler
from gpuloader._transforms.vocabulary import Vocabulary

_MAX_IDS = 1 << 31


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
            for an id that cannot be drawn. They ignore `exclude`, which would add the same amount
            to every log probability of a row, and so would not change its softmax.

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
        self._ids_to_draw = _as_range(ids)
        self._count = whole_number("count", count, 1)
        self._per = one_of("per", per, "row", "item", "batch")
        self._weights = _weights_of(ids, power)
        self._exclude = name_list("exclude", exclude)
        self._has_log_probs = bool(log_probs)
        self._sampler = Sampler(self._ids_to_draw, self._weights)

    def __call__(self, table: Mapping[str, Any], rng: np.random.Generator) -> Any:  # type: ignore[override]
        """Add negatives to a table of your own. With a pool, the result is a dict."""
        if self._per != "batch" or not isinstance(rng, np.random.Generator):
            return super().__call__(table, rng)  # which refuses any other `rng`
        table = TensorTable(table)
        add_pool = self._for_batches(BatchForm(table.schema, (), Consumer()))
        return add_pool(table, rng=rng)

    def _arguments(self) -> dict[str, Any]:
        return {
            "column": self.columns[0],
            "ids": [self._ids_to_draw.start, self._ids_to_draw.stop],
            "count": self._count,
            "per": self._per,
            "weights": self._weights,
            "exclude": self._exclude,
            "log_probs": self._has_log_probs,
        }

    @classmethod
    def _from_arguments(cls, **arguments: Any) -> Self:
        start, stop = arguments.pop("ids")
        weights = arguments.pop("weights")
        loaded = cls(ids=range(start, stop), **arguments)
        loaded._weights = weights
        loaded._sampler = Sampler(loaded._ids_to_draw, weights)
        return loaded

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        if self._per == "batch":
            raise ValueError(
                "SampleNegatives: per='batch' draws one pool for each batch, so pass it to "
                "loader.map, and not to transforms=, a Pipeline or dataset.map"
            )
        return self._added_fields(schema)

    def _added_fields(self, schema: Schema) -> Mapping[str, Field]:
        """Check the input columns, and return the fields that it adds."""
        for name in (*self.columns, *self._exclude):
            field = self._field(schema, name)
            if field.dtype.kind not in "iu":
                raise self._wrong_type(field, "integer ids; map a Vocabulary first")
        positives = schema[self.columns[0]]
        padding = padding_like(positives, value=0)
        negatives = Field(f"{positives.name}__negatives", np.dtype(np.int64), (self._count,))
        if self._per == "item":
            shape = (*positives.shape, self._count)
            negatives = replace(negatives, shape=shape, depth=positives.depth, padding=padding)

        fields = [replace(negatives, cardinality=self._ids_to_draw.stop)]
        if self._has_log_probs:
            float32 = np.dtype(np.float32)
            fields.append(replace(negatives, name=f"{negatives.name}__log_prob", dtype=float32))
            name = f"{positives.name}__log_prob"
            fields.append(Field(name, float32, positives.shape, positives.depth, padding=padding))
        return {self._new_name(schema, field.name): field for field in fields}

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        """Draw the negatives on the host, so that a seed gives the same ones on any device."""
        assert rng is not None
        (name,) = self.columns
        positives, levels = unnest(table[name])
        is_per_item = self._per == "item"
        outer_shape = positives.shape if is_per_item else (table.num_rows,)
        negatives = self._sampler.draw((*outer_shape, self._count), rng)
        if self._exclude:
            rows = _row_of_each_value(table[name]) if is_per_item else np.arange(table.num_rows)
            row_of_each_negative = np.repeat(rows, self._count)
            self._sampler.redraw_excluded(
                negatives.reshape(-1), row_of_each_negative, self._exclusions_in(table), rng
            )

        device = device_of(positives)
        negative_levels = levels if is_per_item else []
        columns = {
            new_name: nest(to_device(array, device), negative_levels)
            for new_name, array in self._negative_columns(negatives).items()
        }
        if self._has_log_probs:
            log_probs = self._sampler.log_probabilities(to_device(positives, None))
            columns[f"{name}__log_prob"] = nest(to_device(log_probs, device), levels)
        return columns

    def _exclusions_in(self, table: TensorTable) -> Exclusions:
        """Collect the ids that each row has in the `exclude` columns."""
        columns = [table[name] for name in self._exclude]
        rows = np.concatenate([_row_of_each_value(column) for column in columns])
        ids = _concat_ids(to_device(values, None) for values, _ in map(unnest, columns))
        return Exclusions(rows, ids, self._ids_to_draw)

    def _negative_columns(self, negatives: Array) -> dict[str, Array]:
        """Return the negatives, and their log probabilities if wanted, by their column names."""
        name = f"{self.columns[0]}__negatives"
        if not self._has_log_probs:
            return {name: negatives}
        return {name: negatives, f"{name}__log_prob": self._sampler.log_probabilities(negatives)}

    def _for_batches(self, form: BatchForm) -> Callable[..., Any]:
        if self._per != "batch":
            return self
        self._added_fields(form.schema)  # refuses unsuitable columns before the first batch
        return partial(self._add_pool, form)

    def _add_pool(self, form: BatchForm, *batch: Any, rng: np.random.Generator) -> Any:
        """Return the batch with one pool of negatives added to its features."""
        (name,) = self.columns
        pool = self._sampler.draw((self._count,), rng)
        with error_context(self._label, "in"):
            if self._exclude:
                ids = _concat_ids(form.values_on_host(batch, column) for column in self._exclude)
                # The whole batch counts as row 0.
                excluded = Exclusions(np.zeros_like(ids), ids, self._ids_to_draw)
                self._sampler.redraw_excluded(pool, np.zeros_like(pool), excluded, rng)
            arrays = self._negative_columns(pool)
            if self._has_log_probs:
                positives = form.values_on_host(batch, name)
                arrays[f"{name}__log_prob"] = self._sampler.log_probabilities(positives)
            return form.with_features(batch, arrays, beside=name)


def _as_range(ids: Vocabulary | range | int) -> range:
    """Return the ids that can be drawn."""
    if isinstance(ids, Vocabulary):
        ids = range(ids.first_id, len(ids))
    elif hasattr(ids, "__index__") and not getattr(ids, "ndim", 0):  # arrays have `__index__` too
        ids = range(whole_number("ids", ids))
    if not isinstance(ids, range):
        raise TypeError(f"ids must be a Vocabulary, a range or a number, not {ids!r:.60}")
    if ids.step != 1 or not 0 <= ids.start < ids.stop < _MAX_IDS:
        raise ValueError(f"ids must be one or more consecutive ids from 0 up to 2**31, not {ids}")
    return ids


def _weights_of(ids: Vocabulary | range | int, power: float) -> Array | None:
    """Return the weight of each id, or None for uniform draws. An unseen id has weight 0."""
    if not (can_hold(np.dtype(float), power) and math.isfinite(power)):
        raise TypeError(f"power must be a number, not {power!r}")
    if power == 0:
        return None
    if not (isinstance(ids, Vocabulary) and ids.counts.any()):
        raise ValueError("power needs the items' counts; pass a vocabulary from Vocabulary.fit")
    counts = ids.counts
    # `counts**power` might overflow, so the weights are scaled as logarithms.
    log_weights = np.where(counts > 0, power * np.log(np.maximum(counts, 1)), -np.inf)
    return np.exp(log_weights - log_weights.max())


def _row_of_each_value(column: Column) -> Array:
    """Return the row that each of a column's flattened values belongs to, on the host."""
    values, levels = unnest(column)
    rows = np.arange(len(column))
    for offsets in levels:
        rows = np.repeat(rows, np.diff(to_device(offsets, None)))
    return np.repeat(rows, math.prod(values.shape[1:]))


def _concat_ids(arrays: Iterable[Array]) -> Array:
    return np.concatenate([array.reshape(-1).astype(np.int64, copy=False) for array in arrays])
