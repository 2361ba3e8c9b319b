"""The functions of `loader.map`, which run on each batch."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuloader._base.progress import run_ahead
from gpuloader._base.workers import Workers
from gpuloader._dataset.steps import Purpose, generator_for
from gpuloader._loader.placement import Consumer
from gpuloader._table import Array, Schema, flat_names, unnested

_BATCHES_AHEAD = 4


class BatchForm(NamedTuple):
    """What a loader's batches look like, so that code for any framework can read and extend one.

    A batch is passed as a tuple: `(table,)`, or for a framework `(features, targets)`.
    """

    schema: Schema
    targets: tuple[str, ...]
    consumer: Consumer

    def values_on_host(self, batch: tuple[Any, ...], name: str) -> Array:
        """The values of one column, without the offsets of its lists."""
        return self.consumer.values_on_host(self._tensor(batch, name))

    def extended(self, batch: tuple[Any, ...], arrays: Mapping[str, Array], beside: str) -> Any:
        """The batch with host `arrays` among its features, on the device of the column `beside`."""
        like = self._tensor(batch, beside)
        tensors = {name: self.consumer.tensor_beside(array, like) for name, array in arrays.items()}
        features = {**batch[0], **tensors}
        return (features, *batch[1:]) if batch[1:] else features

    def _tensor(self, batch: tuple[Any, ...], name: str) -> Any:
        holder = batch[0]
        if batch[1:] and name in self.targets:
            holder = batch[1] if isinstance(batch[1], Mapping) else {name: batch[1]}
        for key in (name, flat_names(name, depth=1)[0]):
            if isinstance(holder, Mapping) and key in holder:
                return unnested(holder[key])[0]
        raise ValueError(
            f"the batch has no tensor for column {name!r}; leave that column out of "
            "lists='keyed', and map this transform before any function that changes the batch"
        )


class BatchTransform(ABC):
    """A built-in transform that must know the form of a batch to work in `loader.map`."""

    @abstractmethod
    def _for_batches(self, form: BatchForm) -> Callable[..., Any]:
        """The function to call with each batch."""


class BatchFunction:
    """A user's function. A batch that is a tuple is spread over its arguments."""

    def __init__(self, function: Callable[..., Any], in_background: bool) -> None:
        if not callable(function):
            raise TypeError(f"map takes a function of a batch, not {function!r}")
        self._function, self._in_background = function, in_background
        self._rng_place = _place_of_rng(function, in_background)

    @property
    def is_random(self) -> bool:
        return self._rng_place is not None

    def __call__(self, batch: Any, purpose: Purpose = ()) -> Any:
        arguments = batch if isinstance(batch, tuple) else (batch,)
        if self._rng_place is None or self._rng_place < len(arguments):
            return self._function(*arguments)
        return self._function(*arguments, rng=generator_for(purpose))

    def over(
        self,
        batches: Iterable[Any],
        purposes: Iterable[Purpose],
        stream_setter: Callable[[], Callable[[], None]] | None,
    ) -> Generator[Any, None, None]:
        """Its results. In a generator, a StopIteration of the function's cannot end a pass.

        On a GPU, `stream_setter()` gives what puts another thread on the caller's stream.
        """
        pairs = zip(batches, purposes, strict=False)
        if not self._in_background:
            for batch, purpose in pairs:
                yield self(batch, purpose)
            return
        # This thread still cuts the batches, since it alone may schedule blocks.
        with closing(Workers(1)) as worker:
            calls = (
                partial(self._call_on_stream, stream_setter and stream_setter(), *pair)
                for pair in pairs
            )
            for task in run_ahead(map(worker.submit, calls), deque(), _BATCHES_AHEAD):
                yield worker.result(task)

    def _call_on_stream(
        self, set_stream: Callable[[], None] | None, batch: Any, purpose: Purpose
    ) -> Any:
        if set_stream:
            set_stream()
        return self(batch, purpose)


def _place_of_rng(function: Callable[..., Any], in_background: bool) -> float | None:
    """Where `rng` is among the positional parameters, if the function wants a generator."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # compiled code may not tell
        return None
    if (rng := parameters.get("rng")) is None:
        return None
    # A default is the user's own generator. Programs from before `background` may rely on None.
    if not (rng.default is rng.empty or (rng.default is None and in_background)):
        return None
    return np.inf if rng.kind is rng.KEYWORD_ONLY else list(parameters).index("rng")
