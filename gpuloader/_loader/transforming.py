"""A loader's own transforms, which run on each block's rows once they are gathered."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpuloader._dataset.readers import MappedReader, Reader
from gpuloader._dataset.readers.mapped import sample_of
from gpuloader._dataset.steps import Purpose, Transform, TransformStep
from gpuloader._devices import Backend
from gpuloader._table import Column, Field, Schema, TensorTable, nested, unnested
from gpuloader._table.casting import dtype_in_32_bits, in_32_bits
from gpuloader._table.devices import using_device
from gpuloader._table.rows import no_rows, slice_rows


def listed_transforms(transforms: Any) -> list[Any]:
    """From None, one, or several."""
    if isinstance(transforms, Iterable) and not isinstance(transforms, str):
        return list(transforms)
    return [] if transforms is None else [transforms]


class Transforms:
    """`schema` is what comes out of them, and `growth` how many times heavier that is at most."""

    def __init__(self, given: Schema, steps: Sequence[TransformStep] = ()) -> None:
        self.steps = list(steps)
        self.schema = self.steps[-1].schema if steps else given
        growths = [step.growth for step in steps]
        self.growth = max(math.prod(growths[:count]) for count in range(len(steps) + 1))

    @classmethod
    def tried_on(cls, reader: Reader, transforms: list[Any], device: int | None) -> Transforms:
        if not transforms:
            return cls(reader.schema)
        steps, schema = [], reader.schema
        with using_device(device):
            sample = sample_of(reader)._on(device)
            for transform in transforms:
                steps.append(step := TransformStep(transform, schema, sample))
                schema, sample = step.schema, step.sample._on(device)
        return cls(reader.schema, steps)

    def arranged(
        self, reader: Reader, decodes_on_host: bool, why_32_bits: str | None
    ) -> tuple[Reader, Transforms]:
        """The same work, with what is cheaper before the gather moved into the reader."""
        steps = list(self.steps)
        while steps and decodes_on_host and not reader.is_row_major:
            if not (steps[0].saves_gathering or reader.fuse(steps[0])):
                break
            reader = MappedReader(reader, steps.pop(0))
        if why_32_bits and (narrowing := _In32Bits(why_32_bits, self.schema)).fields:
            last = TransformStep(narrowing, self.schema, no_rows(self.schema))
            # In the reader, an error can name the file.
            reader, steps = (reader, [*steps, last]) if steps else (MappedReader(reader, last), [])
        return reader, Transforms(reader.schema, steps)

    def apply(
        self, table: TensorTable, purpose: Purpose, skip: int, backend: Backend, device: Any
    ) -> TensorTable:
        """Less its first `skip` rows, and fit to be handed over."""
        own = {id(values): values for values, _ in map(unnested, table.values())}
        # Only random steps are counted, since others may have moved into the reader.
        for index, step in enumerate(self.steps):
            number = sum(each.is_random for each in self.steps[:index])
            table = step.apply(table, (*purpose, number), is_private=True)._on(device)
        is_trusted = device is None and all(step.is_ours for step in self.steps)
        columns = {}
        for name, column in slice_rows(table, skip, table.num_rows).items():
            values, offsets = unnested(column)
            # Anything else may be a user's array, another column's, or a GPU's unguarded memory.
            is_own = own.pop(id(values), None) is not None or (is_trusted and not skip)
            if not (is_own or self.schema[name].is_text):
                values = backend.end_to_end([values.reshape(-1)]).reshape(values.shape)
            columns[name] = nested(values, offsets)
        return TensorTable._unchecked(columns, table.num_rows - skip)


class _In32Bits(Transform):
    _label = ""

    def __init__(self, why: str, schema: Schema) -> None:
        self._why = why
        self.fields = {
            name: replace(field, dtype=dtype)
            for name, field in schema.items()
            if (dtype := dtype_in_32_bits(field.dtype)) != field.dtype
        }

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        return self.fields

    def _columns(self, table: TensorTable) -> Mapping[str, Column]:
        return {
            name: in_32_bits(table[name], each, self._why) for name, each in self.fields.items()
        }
