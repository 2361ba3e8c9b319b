"""Runs a loader's `transforms` on each block's rows, once they are gathered."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import mul
from typing import Any

from gpuloader._dataset.readers import MappedReader, Reader
from gpuloader._dataset.readers.mapped import sample_of
from gpuloader._dataset.steps import Purpose, Rng, Transform, TransformStep
from gpuloader._devices import Backend
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nest, unnest
from gpuloader._table.casting import dtype_in_32_bits, narrow_to_32_bits
from gpuloader._table.devices import using_device
from gpuloader._table.rows import empty_table, slice_rows


def as_transform_list(transforms: Any) -> list[Any]:
    """Returns the user's argument as a list. It may be None, one transform, or several."""
    if isinstance(transforms, Iterable) and not isinstance(transforms, str):
        return list(transforms)
    return [] if transforms is None else [transforms]


class Transforms:
    """The transforms that run on each block, in order.

    Attributes:
        schema: That of their output.
        growth: How many times heavier the rows are at their heaviest, after any of the steps.
    """

    def __init__(self, input_schema: Schema, steps: Sequence[TransformStep] = ()) -> None:
        self.steps = list(steps)
        self.schema = self.steps[-1].schema if steps else input_schema
        self.growth = max(accumulate((step.growth for step in steps), mul, initial=1))

    @classmethod
    def from_sample(cls, reader: Reader, transforms: list[Any], device: int | None) -> Transforms:
        """Runs the transforms on a sample of the rows, to learn their schemas and growth."""
        if not transforms:
            return cls(reader.schema)
        steps = []
        schema = reader.schema
        with using_device(device):
            sample = sample_of(reader)._on(device)
            for transform in transforms:
                step = TransformStep(transform, schema, sample)
                steps.append(step)
                schema = step.schema
                sample = step.sample._on(device)
        return cls(reader.schema, steps)

    def push_down(self, reader: Reader) -> tuple[Reader, Transforms]:
        """Moves leading steps into a reader on the host, where they are cheaper before the gather.

        It returns the new reader, and the transforms that are left to run on blocks.
        """
        steps = list(self.steps)
        while steps and _is_cheaper_in_reader(steps[0], reader):
            reader = MappedReader(reader, steps.pop(0))
        return reader, Transforms(reader.schema, steps)

    def add_cast_to_32_bits(self, reader: Reader, why: str) -> tuple[Reader, Transforms]:
        """Returns a reader and transforms that end by casting any 64-bit columns to 32 bits.

        `why` goes into the error for a value that does not fit.
        """
        cast = _In32Bits(why, self.schema)
        if not cast.fields:
            return reader, self
        step = TransformStep(cast, self.schema, empty_table(self.schema))
        if self.steps:
            return reader, Transforms(reader.schema, [*self.steps, step])
        reader = MappedReader(reader, step)  # there, an error can name the file
        return reader, Transforms(reader.schema)

    def apply(
        self, table: TensorTable, purpose: Purpose, skip: int, backend: Backend, device: int | None
    ) -> TensorTable:
        """Transforms a block's rows, and returns all but the first `skip`, ready to hand over."""
        # Holding the arrays keeps their ids from being reused.
        gathered: dict[int, Array] = {
            id(values): values for values, _ in map(unnest, table.values())
        }
        # Seeds count only the random steps, since others may have moved into the reader.
        random_steps = 0
        for step in self.steps:
            table = step.apply(table, (*purpose, random_steps), is_private=True)._on(device)
            if step.is_random:
                random_steps += 1

        # Unless built-in transforms made it on the host, a new array may be a user's, another
        # column's, or GPU memory that we do not guard. Those are copied.
        all_are_safe = device is None and not skip and all(step.is_builtin for step in self.steps)
        columns = {}
        for name, column in slice_rows(table, skip, table.num_rows).items():
            values, offsets = unnest(column)
            # `pop`, so that only one column can take each gathered array.
            is_gathered = gathered.pop(id(values), None) is not None
            if not (is_gathered or all_are_safe or self.schema[name].is_text):
                values = backend.concatenate_arrays([values.reshape(-1)]).reshape(values.shape)
            columns[name] = nest(values, offsets)
        return TensorTable._unchecked(columns, table.num_rows - skip)


def _is_cheaper_in_reader(step: TransformStep, reader: Reader) -> bool:
    if reader.is_row_major:
        return False
    return step.saves_gathering or reader.fuse(step) is not None


class _In32Bits(Transform):
    """Casts 64-bit columns to 32 bits, and raises an error for a value that does not fit."""

    _label = ""

    def __init__(self, why: str, schema: Schema) -> None:
        self._why = why
        self.fields: dict[str, Field] = {}
        for name, field in schema.items():
            dtype = dtype_in_32_bits(field.dtype)
            if dtype != field.dtype:
                self.fields[name] = replace(field, dtype=dtype)

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        return self.fields

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        return {
            name: narrow_to_32_bits(table[name], field, self._why)
            for name, field in self.fields.items()
        }
