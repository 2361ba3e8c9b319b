"""A loader with Merlin's arguments and methods, which wraps one of ours."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

from gpuloader._base.arguments import whole_number
from gpuloader._loader.adapter import FrameworkLoader
from gpuloader._loader.base import TransformsArgument
from gpuloader._loader.placement import may_use_cupy

from ._dataset import Dataset, schema_of
from ._schema import Schema


class MerlinLoader:
    """The base class of the Merlin loaders. Each is its own iterator, as Merlin's is."""

    _native_class: type[FrameworkLoader]

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = False,
        seed_fn: Callable[[], int] | None = None,
        parts_per_chunk: int = 1,
        global_size: int | None = None,
        global_rank: int | None = None,
        drop_last: bool = False,
        transforms: TransformsArgument = None,
        device: int | str | None = None,
    ) -> None:
        self.dataset = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
        self.batch_size = batch_size
        self.device: int | str = "cpu"
        if not self.dataset.cpu and self._has_gpu():
            self.device = device or 0
        self._options: dict[str, Any] = {
            "shuffle": shuffle,
            "drop_last": drop_last,
            "transforms": transforms,
            "device": self.device if isinstance(self.device, str) else f"cuda:{self.device}",
            "rank": global_rank or 0,
            "world_size": global_size or 1,
        }
        self._seed_fn = seed_fn if shuffle else None
        self._functions: list[Callable[..., Any]] = []
        self._batches: Iterator[Any] | None = None
        self._peeked: tuple[Any, Any] | None = None
        self._passes = 0
        self._schema: Schema = self.dataset.schema.copy()
        self._native = self._new_native_loader()

    @property
    def input_schema(self) -> Schema:
        """The columns that are loaded. It can be set, except in the middle of a pass."""
        return self._schema

    @input_schema.setter
    def input_schema(self, schema: Schema) -> None:
        if self._batches is not None:
            raise RuntimeError("input_schema cannot be set during a pass; call stop() first")
        self._schema = schema.copy()
        self._native = self._new_native_loader()

    @property
    def output_schema(self) -> Schema:
        """The columns after `transforms`."""
        output = schema_of(self._native.schema, self._native.dataset.targets)
        for name in self._schema.select_by_name(output.column_names).column_names:
            output[name] = output[name].with_tags(self._schema[name].tags)
        return output

    def __len__(self) -> int:
        return len(self._native)

    def __iter__(self) -> Self:
        self.stop()
        return self

    def __next__(self) -> Any:
        batch = self._peeked or self._next_unmapped()
        self._peeked = None
        return self._apply_maps(batch)

    def __getitem__(self, index: int) -> Any:
        return next(self)

    def peek(self) -> Any:
        """Returns the batch that `next` will give."""
        self._peeked = self._peeked or self._next_unmapped()
        # A user's function may change the dicts, and `next` will give them to it again.
        parts = (dict(part) if isinstance(part, dict) else part for part in self._peeked)
        return self._apply_maps(tuple(parts))

    def stop(self) -> None:
        """Ends the pass, so that the next batch is the first of another."""
        self._batches = self._peeked = None

    def epochs(self, epochs: int = 1) -> Self:
        """Returns a loader whose every pass is that many epochs."""
        epochs = whole_number("epochs", epochs, 1)
        longer = copy.copy(self)
        longer.stop()
        longer._functions = list(self._functions)
        longer._options = {**self._options, "steps": None}
        if epoch_steps := len(longer._new_native_loader()):
            longer._options["steps"] = epochs * epoch_steps
        longer._native = longer._new_native_loader()
        return longer

    def map(self, fn: Callable[..., Any]) -> Self:
        """Makes this loader yield `fn(features, targets)`, and returns it."""
        self._functions.append(fn)
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._native.close()

    def _has_gpu(self) -> bool:
        consumer = self._native_class._consumer
        can_reach_gpu = consumer.copies_blocks or may_use_cupy(None)
        return can_reach_gpu and not consumer.why_never_gpu(0)

    def _new_native_loader(self) -> FrameworkLoader:
        dataset = self.dataset._select(self._schema)
        return self._native_class(dataset, self.batch_size, **self._options)

    def _prepare_next_pass(self) -> FrameworkLoader:
        """Returns our loader, set to the next epoch and to any new seed."""
        # Scripts agree on a seed through a collective call, so it is asked for only now.
        if self._seed_fn:
            self._options["seed"] = int(self._seed_fn())
            self._native = self._new_native_loader()
        self._native.set_epoch(self._passes)
        self._passes += 1
        return self._native

    def _next_unmapped(self) -> Any:
        if self._batches is None:
            self._batches = iter(self._prepare_next_pass())
        try:
            return next(self._batches)
        except StopIteration:
            self.stop()
            raise

    def _apply_maps(self, batch: Any) -> Any:
        for function in self._functions:
            batch = function(*batch)
        return batch
