"""Runs the functions of `loader.map` on each batch."""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from gpuloader._base.progress import run_ahead
from gpuloader._base.workers import Workers
from gpuloader._dataset.steps import Purpose, generator_for
from gpuloader._loader.placement import Consumer
from gpuloader._table import Array, Schema, flat_names, unnest

_BATCHES_AHEAD = 4


class BatchForm(NamedTuple):
    """Describes a loader's batches, so that code for any framework can read and extend one.

    A batch is passed as a tuple: `(table,)`, or for a framework `(features, targets)`.
    """

    schema: Schema
    targets: tuple[str, ...]
    consumer: Consumer

    def values_on_host(self, batch: tuple[Any, ...], name: str) -> Array:
        """Returns the values of one column, without the offsets of its lists."""
        return self.consumer.values_on_host(self._values(batch, name))

    def with_features(
        self, batch: tuple[Any, ...], arrays: Mapping[str, Array], beside: str
    ) -> Any:
        """Returns the batch with host `arrays` added, on the device of the column `beside`."""
        other = self._values(batch, beside)
        tensors = {
            name: self.consumer.tensor_beside(array, other) for name, array in arrays.items()
        }
        features, *rest = batch
        features = {**features, **tensors}
        return (features, *rest) if rest else features

    def _values(self, batch: tuple[Any, ...], name: str) -> Any:
        """Returns the tensor that has a column's values."""
        tensors, *rest = batch
        if rest and name in self.targets:
            targets = rest[0]
            tensors = targets if isinstance(targets, Mapping) else {name: targets}
        values_name = flat_names(name, depth=1)[0]
        for key in (name, values_name):
            if isinstance(tensors, Mapping) and key in tensors:
                values, _ = unnest(tensors[key])
                return values
        raise ValueError(
            f"the batch has no tensor for column {name!r}; leave that column out of "
            "lists='keyed', and map this transform before any function that changes the batch"
        )


class BatchTransform(ABC):
    """A built-in transform that must know the form of a batch to work in `loader.map`."""

    @abstractmethod
    def _for_batches(self, form: BatchForm) -> Callable[..., Any]:
        """Returns the function to call with each batch."""


class BatchFunction:
    """A function that was passed to `map`. A batch that is a tuple is spread over its arguments."""

    def __init__(self, function: Callable[..., Any], in_background: bool) -> None:
        if not callable(function):
            raise TypeError(f"map takes a function of a batch, not {function!r}")
        self._function = function
        self._in_background = in_background
        self._rng_index = _rng_index(function, in_background)

    @property
    def is_random(self) -> bool:
        return self._rng_index is not None

    def __call__(self, batch: Any, purpose: Purpose = ()) -> Any:
        arguments = batch if isinstance(batch, tuple) else (batch,)
        # A parameter `rng` that the batch itself fills gets no generator.
        if self._rng_index is None or self._rng_index < len(arguments):
            return self._function(*arguments)
        return self._function(*arguments, rng=generator_for(purpose))

    def map_batches(
        self,
        batches: Iterable[Any],
        purposes: Iterable[Purpose],
        capture_stream: Callable[[], Callable[[], None]] | None,
    ) -> Generator[Any, None, None]:
        """Yields the function's result for each batch.

        This is a generator so that a `StopIteration` from the function cannot end the pass.

        Args:
            purposes: What seeds each batch's `rng`.
            capture_stream: On a GPU, returns a function that puts a thread on the caller's stream.
        """
        pairs = zip(batches, purposes, strict=False)
        if not self._in_background:
            for batch, purpose in pairs:
                yield self(batch, purpose)
            return

        def calls() -> Iterator[Callable[[], Any]]:
            # The caller's thread still cuts the batches, since it alone may schedule blocks.
            for batch, purpose in pairs:
                use_stream = capture_stream() if capture_stream else None
                yield partial(self._call_on_stream, use_stream, batch, purpose)

        with closing(Workers(1)) as worker:
            tasks = map(worker.submit, calls())
            for task in run_ahead(tasks, deque(), _BATCHES_AHEAD):
                yield worker.result(task)

    def _call_on_stream(
        self, use_stream: Callable[[], None] | None, batch: Any, purpose: Purpose
    ) -> Any:
        if use_stream:
            use_stream()
        return self(batch, purpose)


def _rng_index(function: Callable[..., Any], in_background: bool) -> float | None:
    """Returns the index of the parameter `rng`, or None if the function wants no generator.

    The index is infinite if `rng` can only be passed by keyword.
    """
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # compiled code may have no signature
        return None
    rng = parameters.get("rng")
    if rng is None:
        return None
    # A default is the user's own generator. Without `background`, programs may rely on None too.
    wants_generator = rng.default is rng.empty or (rng.default is None and in_background)
    if not wants_generator:
        return None
    return math.inf if rng.kind is rng.KEYWORD_ONLY else list(parameters).index("rng")
