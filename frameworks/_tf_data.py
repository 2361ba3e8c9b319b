"""Presents a loader as a `tf.data.Dataset`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import tensorflow as tf

from gpuloader._loader.adapter import FrameworkLoader
from gpuloader._loader.cursor import Pass
from gpuloader._table import Field, flat_names

_PROBED_BATCHES = 8  # a look at the first batch, and what a strategy's iterator fetches ahead


def as_dataset(loader: FrameworkLoader) -> tf.data.Dataset:
    """Returns a dataset that runs one of the loader's passes each time it is iterated.

    TensorFlow starts some iterators only to look at a few batches. Those passes are undone.
    """
    spec = _element_spec(loader)
    recent_passes: list[Pass] = []  # which all began at the same place
    start_lock = threading.Lock()  # a strategy's old iterator may start beside its new one

    def batches() -> Iterator[Any]:
        with start_lock:
            if recent_passes and all(map(_is_probe, recent_passes)):
                loader._cursor.undo(recent_passes[-1])
            else:
                recent_passes.clear()
            loader._skip_empty_pass()
            rest = iter(loader)
            first = list(islice(rest, 1))  # a pass takes its place at its first batch
            if current := loader._cursor.current:
                recent_passes.append(current)
        if first:
            yield first.pop()  # `pop`, so that the batch does not stay alive here
        yield from rest

    options = tf.data.Options()
    # The loader has sharded already, and prefetches by itself without running its state ahead.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    options.experimental_optimization.inject_prefetch = False
    return tf.data.Dataset.from_generator(batches, output_signature=spec).with_options(options)


class DirectDataset(tf.data.Dataset):  # type: ignore[misc]
    """A dataset that gives the loader's own tensors when it is iterated, bypassing `tf.data`.

    To a distribution strategy it is a real dataset. That is made only if it is used, since making
    it calls the user's `map` functions.
    """

    def __init__(self, loader: FrameworkLoader, batches: Callable[[], Iterator[Any]]) -> None:
        self._loader = loader
        self._batches = batches

    @cached_property
    def _dataset(self) -> tf.data.Dataset:
        if self._loader._ranks().world_size > 1:
            raise ValueError(
                "a strategy would split this worker's batches among all workers, and lose rows; "
                "pass strategy.distribute_datasets_from_function(loader.as_tf_dataset)"
            )
        return as_dataset(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec

    def _inputs(self) -> list[Any]:
        return [self._dataset]

    def __iter__(self) -> Iterator[Any]:
        return self._batches()


def _is_probe(recent_pass: Pass) -> bool:
    return recent_pass.taken <= _PROBED_BATCHES and recent_pass.taken < recent_pass.steps


def _element_spec(loader: FrameworkLoader) -> Any:
    """Returns the spec of the loader's batches, after the functions of `map`."""
    spec = _unmapped_spec(loader)
    if not loader._map_functions:
        return tf.nest.map_structure(lambda part: _spec_of(None) if part is None else part, spec)

    def apply_maps(batch: Any) -> Any:
        for function in loader._map_functions:
            batch = function(batch)
        return batch

    try:
        traced = tf.function(apply_maps, autograph=False).get_concrete_function(spec)
        return tf.nest.map_structure(_spec_of, traced.structured_outputs)
    except Exception:  # a function that needs real values, as one with NumPy in it does
        return tf.nest.map_structure(_spec_of_any_size, loader.peek())


def _unmapped_spec(loader: FrameworkLoader) -> tuple[Any, Any]:
    """Returns the specs of the features and of the targets, which is None if there are none."""
    rows = loader.batch_size if loader._planner.drop_last else None
    forms = loader._layout.forms
    specs_by_column = {
        name: _column_specs(field, forms.get(name), rows) for name, field in loader.schema.items()
    }
    features, targets = loader._separate_targets(specs_by_column)
    if len(targets) > 1:
        return features, targets
    return features, next(iter(targets.values()), None)


def _column_specs(field: Field, form: str | int | None, rows: int | None) -> dict[str, Any]:
    """Returns the spec of each tensor that a column has in a batch. None is an unknown length."""
    dtype = tf.string if field.is_text else tf.as_dtype(field.dtype)
    if form != "flat":
        width = form if isinstance(form, int) else None
        shape = [rows] + [width] * field.depth + list(field.shape)
        if form == "ragged":
            return {field.name: tf.RaggedTensorSpec(shape, dtype, field.depth)}
        return {field.name: tf.TensorSpec(shape, dtype)}

    values_name, outer_offsets_name, *inner_offsets_names = flat_names(field.name, field.depth)
    specs = {
        values_name: tf.TensorSpec([None, *field.shape], dtype),
        outer_offsets_name: tf.TensorSpec([None if rows is None else rows + 1], tf.int64),
    }
    for name in inner_offsets_names:
        specs[name] = tf.TensorSpec([None], tf.int64)
    return specs


def _spec_of(value: Any) -> Any:
    if value is None:
        # Take the spec that `tf.data` itself gives to None.
        _, none_spec = tf.data.Dataset.from_tensors((0, None)).element_spec
        return none_spec
    return tf.type_spec_from_value(value)


def _spec_of_any_size(value: Any) -> Any:
    """Returns the value's spec, with the length of every axis unknown."""
    spec = _spec_of(value)
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec([None] * spec.shape.rank, spec.dtype, spec.ragged_rank)
    if isinstance(spec, tf.TensorSpec):
        return tf.TensorSpec([None] * spec.shape.rank, spec.dtype)
    return spec
