"""Random changes to sequences: cropping and masking.

The random numbers are drawn on the host, so that a seed gives the same batches on any device.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuloader._base.arguments import whole_number
from gpuloader._dataset.steps import RandomTransform, Rng
from gpuloader._table import Array, Column, Field, Ragged, Schema, TensorTable
from gpuloader._table.casting import can_hold
from gpuloader._table.devices import device_of, namespace_of, to_device
from gpuloader._table.rows import offsets_of, take_spans
from gpuloader._transforms.columnwise import Columnwise, padding_like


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

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        assert rng is not None
        self._require_aligned(table, "crop")
        offsets = to_device(table[self.columns[0]].offsets, None)
        lengths = np.diff(offsets)
        new_lengths = np.minimum(lengths, self._length)
        starts = offsets[:-1] + rng.integers(0, lengths - new_lengths, endpoint=True)
        columns = {}
        for name in self.columns:
            lists = table[name]
            device = device_of(lists.offsets)
            columns[name] = take_spans(
                lists.values, to_device(starts, device), to_device(new_lengths, device)
            )
        return columns


class MaskItems(RandomTransform, Columnwise):
    """Replaces random items of each list with `mask_id`, and makes them labels, as in BERT4Rec.

    The first column gets `name__labels`, which holds the masked items in their places and
    `ignore_id` elsewhere. Other columns, such as the items' categories, are masked in the same
    places so that they do not give the answer away.

    Args:
        mask_id: An id that no item has, such as `len(vocabulary)`, or a dict of them by column.
        probability: The chance that an item is masked. If a row gets no mask, one item is picked.
        ignore_id: The label that the loss should ignore. The default is also what lists are padded
            with. An item that has this id counts as padding, and is never masked.

    >>> lists = {"x": Ragged([5, 6, 7], [0, 3])}
    >>> masked = MaskItems("x", mask_id=9)(lists, np.random.default_rng(0))
    >>> masked["x"].tolist(), masked["x__labels"].tolist()
    ([[9, 6, 7]], [[5, 0, 0]])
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
        if not isinstance(mask_id, Mapping):
            mask_id = dict.fromkeys(self.columns, mask_id)
        if set(mask_id) != set(self.columns):
            raise ValueError(f"mask_id needs an id for each of {list(self.columns)}, and no other")
        self._mask_ids = {name: whole_number("mask_id", mask_id[name]) for name in self.columns}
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
        for field in self._input_fields(schema):
            mask_id = self._mask_ids[field.name]
            if field.depth != 1 or field.is_text:
                raise self._wrong_type(field, "a list of numbers")
            if not can_hold(field.dtype, mask_id):
                raise self._wrong_type(
                    field, f"of a type that can hold {mask_id}; cast it with dtypes="
                )
            cardinality = field.cardinality
            if cardinality:
                cardinality = max(cardinality, mask_id + 1)
            fields[field.name] = replace(field, cardinality=cardinality)

        items = schema[self.columns[0]]
        are_ids = items.dtype.kind in "iu" and not items.shape
        if not (are_ids and can_hold(items.dtype, self._ignore_id)):
            raise self._wrong_type(items, f"a list of integer ids that can hold {self._ignore_id}")
        name = self._new_name(schema, f"{items.name}__labels")
        padding = padding_like(items, value=self._ignore_id)
        return fields | {name: replace(items, name=name, padding=padding)}

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        assert rng is not None
        self._require_aligned(table, "mask")
        items = table[self.columns[0]]
        xp = namespace_of(items.values)
        is_masked = to_device(self._choose_masked(items, rng), device_of(items.values))
        labels = xp.where(is_masked, items.values, items.values.dtype.type(self._ignore_id))
        columns = {f"{self.columns[0]}__labels": Ragged._unchecked(labels, items.offsets)}
        for name in self.columns:
            values = table[name].values
            mask_id = values.dtype.type(self._mask_ids[name])
            item_axes = (1,) * (values.ndim - 1)
            masked = xp.where(is_masked.reshape(-1, *item_axes), mask_id, values)
            columns[name] = Ragged._unchecked(masked, table[name].offsets)
        return columns

    def _choose_masked(self, items: Ragged, rng: np.random.Generator) -> Array:
        """Draw which items are masked, as an array of bools on the host."""
        # The candidates are the items that are not padding. `offsets` cut them into rows.
        candidates = np.flatnonzero(to_device(items.values != self._ignore_id, None))
        offsets = np.searchsorted(candidates, to_device(items.offsets, None))
        is_drawn = rng.random(len(candidates), np.float32) < self._probability

        # A row that has candidates but drew none gets one at random.
        drawn_before = offsets_of(is_drawn)  # a running count
        drawn_in_row = np.diff(drawn_before[offsets])
        unmasked_rows = np.flatnonzero((drawn_in_row == 0) & (np.diff(offsets) > 0))
        is_drawn[rng.integers(offsets[unmasked_rows], offsets[unmasked_rows + 1])] = True

        is_masked = np.zeros(len(items.values), bool)
        is_masked[candidates] = is_drawn
        return is_masked
