"""Random changes to sequences: cropping and masking.

The numbers are drawn on the host, so that a seed gives the same batches on any device.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuloader._base.arguments import whole_number
from gpuloader._dataset.steps import RandomTransform
from gpuloader._table import Array, Column, Field, Ragged, Schema, TensorTable
from gpuloader._table.casting import can_hold
from gpuloader._table.devices import device_of, namespace_of, to_device
from gpuloader._table.rows import offsets_of, take_spans
from gpuloader._transforms.columnwise import Columnwise


class RandomCrop(RandomTransform, Columnwise):
    """Cuts each list to `length` consecutive items, from another random start in each epoch.

    The columns must be equally long in each row, and are cut at the same place. Shorter lists are
    kept whole.

    >>> lists = {"x": Ragged([1, 2, 3, 4, 5], [0, 4, 5])}
    >>> RandomCrop("x", 2)(lists, np.random.default_rng(0))["x"].tolist()
    [[3, 4], [5]]
    """

    def __init__(self, columns: str | Iterable[str], length: int) -> None:
        super().__init__(columns)
        self._length = whole_number("length", length, 1)

    def _arguments(self) -> dict[str, Any]:
        return {"columns": self.columns, "length": self._length}

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        self._require_unpadded_lists(schema)
        return {name: schema[name] for name in self.columns}

    def _draw(self, table: TensorTable, rng: np.random.Generator) -> Mapping[str, Column]:
        self._require_aligned(table, "crop")
        offsets = to_device(table[self.columns[0]].offsets, None)
        lengths = np.diff(offsets)
        kept = np.minimum(lengths, self._length)
        starts = offsets[:-1] + rng.integers(0, lengths - kept, endpoint=True)
        columns = {}
        for name in self.columns:
            lists = table[name]
            device = device_of(lists.offsets)
            columns[name] = take_spans(
                lists.values, to_device(starts, device), to_device(kept, device)
            )
        return columns


class MaskItems(RandomTransform, Columnwise):
    """BERT4Rec's masking: random items of each list become `mask_id`, and are the labels.

    The first column gets `name__labels`, which holds the masked items in their places and
    `ignore_id` elsewhere. Other columns, such as the items' categories, are masked in the same
    places so that they do not give the answer away.

    Args:
        mask_id: An id that no item has, such as `len(vocabulary)`, or a dict of them by column.
        probability: The chance that an item is masked. If none of a row's is, one is picked.
        ignore_id: The label that the loss should ignore. The default is also what lists are padded
            with. An item that has this id counts as padding, and is never masked.

    >>> lists = {"x": Ragged([5, 6, 7], [0, 3])}
    >>> masked = MaskItems("x", mask_id=9)(lists, np.random.default_rng(0))
    >>> masked["x"].tolist(), masked["x__labels"].tolist()
    ([[5, 6, 9]], [[0, 0, 7]])
    """

    def __init__(
        self,
        columns: str | Iterable[str],
        mask_id: int | Mapping[str, int],
        probability: float = 0.2,
        *,
        ignore_id: int = 0,
    ) -> None:
        super().__init__(columns)
        by_column = (
            mask_id if isinstance(mask_id, Mapping) else dict.fromkeys(self.columns, mask_id)
        )
        if set(by_column) != set(self.columns):
            raise ValueError(f"mask_id needs an id for each of {list(self.columns)}, and no other")
        self._mask_ids = {name: whole_number("mask_id", by_column[name]) for name in self.columns}
        if not (can_hold(np.dtype(float), probability) and 0 < probability <= 1):
            raise ValueError(f"probability must be above 0 and at most 1, not {probability!r}")
        self._probability = float(probability)
        self._ignore_id = whole_number("ignore_id", ignore_id)

    def _arguments(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "mask_id": self._mask_ids,
            "probability": self._probability,
            "ignore_id": self._ignore_id,
        }

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        fields = {}
        for field in self._inputs(schema):
            mask_id = self._mask_ids[field.name]
            if field.depth != 1 or field.is_text:
                raise self._unfit(field, "a list of numbers")
            if not can_hold(field.dtype, mask_id):
                raise self._unfit(field, f"of a type that can hold {mask_id}; cast it with dtypes=")
            cardinality = field.cardinality and max(field.cardinality, mask_id + 1)
            fields[field.name] = replace(field, cardinality=cardinality)

        items = schema[self.columns[0]]
        if (
            items.dtype.kind not in "iu"
            or items.shape
            or not can_hold(items.dtype, self._ignore_id)
        ):
            raise self._unfit(items, f"a list of integer ids that can hold {self._ignore_id}")
        name = self._new_name(schema, f"{items.name}__labels")
        padding = items.padding and items.padding._replace(value=self._ignore_id)
        return fields | {name: replace(items, name=name, padding=padding)}

    def _draw(self, table: TensorTable, rng: np.random.Generator) -> Mapping[str, Column]:
        self._require_aligned(table, "mask")
        items = table[self.columns[0]]
        xp = namespace_of(items.values)
        is_masked = to_device(self._choose(items, rng), device_of(items.values))
        labels = xp.where(is_masked, items.values, items.values.dtype.type(self._ignore_id))
        columns = {f"{self.columns[0]}__labels": Ragged._unchecked(labels, items.offsets)}
        for name in self.columns:
            values = table[name].values
            where = is_masked.reshape(-1, *[1] * (values.ndim - 1))
            masked = xp.where(where, values.dtype.type(self._mask_ids[name]), values)
            columns[name] = Ragged._unchecked(masked, table[name].offsets)
        return columns

    def _choose(self, items: Ragged, rng: np.random.Generator) -> Array:
        """Whether each item is masked, on the host."""
        is_masked = np.zeros(len(items.values), bool)
        candidates = np.flatnonzero(to_device(items.values != self._ignore_id, None))
        offsets = np.searchsorted(candidates, to_device(items.offsets, None))  # into the candidates
        is_drawn = rng.random(len(candidates), np.float32) < self._probability

        drawn_counts = np.diff(offsets_of(is_drawn)[offsets])
        rows_without = np.flatnonzero((drawn_counts == 0) & (np.diff(offsets) > 0))
        is_drawn[rng.integers(offsets[rows_without], offsets[rows_without + 1])] = True
        is_masked[candidates] = is_drawn
        return is_masked
