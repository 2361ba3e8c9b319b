"""The base class of all loaders, which gives a dataset's batches, pass after pass."""

from __future__ import annotations

import copy
import warnings
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, repeat
from typing import Any, Generic, Self, TypeAlias, TypeVar

from gpuloader._base.arguments import one_of, reject_merlin_arguments, whole_number
from gpuloader._base.memory import release_unused
from gpuloader._base.stats import Stats
from gpuloader._dataset.cache.ordering import warn_of_unordered_queries
from gpuloader._dataset.dataset import Dataset, as_dataset
from gpuloader._dataset.readers.mapped import flatten_chains
from gpuloader._dataset.steps import Purpose, Transform, takes_rng
from gpuloader._devices import release_gpu_memory
from gpuloader._loader.block import Block
from gpuloader._loader.bucketing import Bucketing
from gpuloader._loader.cursor import Cursor
from gpuloader._loader.delivery import AlignedDelivery, Delivery
from gpuloader._loader.feed import Feed, FeedKeeper
from gpuloader._loader.launch import EpochLauncher
from gpuloader._loader.layout import Layout
from gpuloader._loader.mapping import BatchForm, BatchFunction, BatchTransform
from gpuloader._loader.placement import (
    Consumer,
    Placement,
    choose_device,
    may_use_cupy,
    require_possible_device,
)
from gpuloader._loader.planner import PlannedEpoch, Planner, ShuffleArgument
from gpuloader._loader.rank_warnings import warn_if_ranks_differ, warn_of_unsharded_tasks
from gpuloader._loader.ranks import Ranks, check_ranks, detect_ranks, torch_ranks
from gpuloader._loader.resumable import ResumableLoader
from gpuloader._loader.route import Route
from gpuloader._loader.scheduler import Scheduler
from gpuloader._loader.transforming import Transforms, as_transform_list
from gpuloader._plan.state import PassStart, Position
from gpuloader._table import Schema
from gpuloader._table.devices import device_name

DEFAULT_BUFFER_BYTES = 1 << 30
DEFAULT_BUCKET_BATCHES = 256

Batch = TypeVar("Batch")
TransformsArgument: TypeAlias = Callable[..., Any] | Iterable[Callable[..., Any]] | None


class BaseLoader(ResumableLoader, Generic[Batch]):
    """Runs a loader's passes. A subclass supplies `_batches_of`, which gives a batch its form.

    The ranks, the device and the threads are looked up as each pass starts, unless they are
    given: launchers often set them after the loader is made.
    """

    _consumer = Consumer()
    _cursor_class = Cursor
    _pads_lists = False  # whether the user's `lists` argument asks for padding

    @reject_merlin_arguments
    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: ShuffleArgument = False,
        seed: int = 0,
        drop_last: bool = False,
        steps: int | None = None,
        transforms: TransformsArgument = None,
        bucket_by: str | None = None,
        bucket_batches: int = DEFAULT_BUCKET_BATCHES,
        device: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        buffer_bytes: int = DEFAULT_BUFFER_BYTES,
        threads: int | None = None,
    ) -> None:
        batch_size = whole_number("batch_size", batch_size, 1)
        buffer_bytes = whole_number("buffer_bytes", buffer_bytes, 1)
        self._given_ranks = check_ranks(rank, world_size)
        one_of("shuffle", shuffle, True, False, "local", "global")
        shuffle = shuffle if isinstance(shuffle, str) else bool(shuffle)
        seed = whole_number("seed", seed)
        self._steps = None if steps is None else whole_number("steps", steps, 1)
        self._threads = None if threads is None else whole_number("threads", threads, 1)
        self._dataset = as_dataset(dataset)
        reader = self._dataset._reader
        bucketing = None
        if bucket_by is not None:
            bucketing = Bucketing.from_arguments(bucket_by, bucket_batches, reader.schema)
        self._planner = Planner(
            reader, batch_size, shuffle, seed, bool(drop_last), buffer_bytes, bucketing
        )
        self._given_device = device
        self._given_transforms = flatten_chains(as_transform_list(transforms), reader)
        self._cursor = self._cursor_class(PassStart(0))
        self._feed_keeper = FeedKeeper()
        self._map_functions: tuple[BatchFunction, ...] = ()

        # What is bound to fail should fail here, as far as that can be told without starting CUDA.
        require_possible_device(device, self._consumer, reader.device)
        if reader.device is not None or may_use_cupy(device):
            self._consumer.prepare()
        if not self._transforms_may_start_cuda:
            self._plan_next_epoch()

    @property
    def dataset(self) -> Dataset:
        """The data that it loads, as a `Dataset`."""
        return self._dataset

    @property
    def batch_size(self) -> int:
        """The number of rows in a full batch, on each rank."""
        return self._planner.batch_size

    @property
    def schema(self) -> Schema:
        """The dataset's schema, after the loader's `transforms`."""
        return self._transforms.schema

    @property
    def device(self) -> str:
        """The device that the next pass's batches will be on: "cpu" or "cuda:N"."""
        return device_name(self._placement().device)

    @property
    def stats(self) -> Stats:
        """The latest pass's rows, bytes, seconds by stage and columns that Arrow decoded, so far.

        With `steps`, they are for the latest epoch.
        """
        return replace(self._cursor.stats, fallbacks=self._cursor.stats.fallbacks.copy())

    def __iter__(self) -> Iterator[Batch]:
        """Returns one pass. It takes its place at its first batch, and the next pass follows it."""
        return self._new_pass()

    def map(self, fn: Callable[..., Any], *, background: bool = False) -> Self:
        """Returns a loader that yields `fn(batch)`, or for a framework `fn(features, targets)`.

        It has this loader's length, and the two share their state. In a chain of maps, a tuple is
        spread over the next one's arguments.

        Args:
            fn: It may return anything. If it has a parameter `rng` with no default, it gets a NumPy
                generator that is derived from the seed, the epoch, the rank and the step.
            background: Run `fn` on a thread of its own, in order and a few batches ahead of the
                loop. The state still counts only the batches that the loop has been given.

        >>> from gpuloader.torch import Loader
        >>> loader = Loader(Dataset({"x": [1, 2], "y": [0, 1]}, targets="y"), batch_size=2)
        >>> list(loader.map(lambda features, y: features["x"] + y, background=True))
        [tensor([1, 3])]
        """
        if isinstance(fn, BatchTransform):
            fn = fn._for_batches(BatchForm(self.schema, self._dataset.targets, self._consumer))
        mapped = copy.copy(self)
        mapped._map_functions = (*self._map_functions, BatchFunction(fn, bool(background)))
        return mapped

    def peek(self) -> Batch:
        """Returns the first batch of the next pass that has one, and does not advance the loader.

        >>> Loader({"x": [1, 2, 3]}, batch_size=2).peek()
        TensorTable(2 rows, x: int64)
        """
        route = self._route()
        if not route.first.plan.steps_left:
            route = self._route(Position(epoch=route.first.start.epoch + 1))
        if not route.first.plan.steps_left:
            raise ValueError("there is no batch to peek at: an epoch of this loader is empty")
        placement = self._placement()
        with closing(self._start_epoch(route.first, placement)) as scheduler:
            block = scheduler.first_block()
            self._note_use(scheduler, block)
            first = islice(self._batches_of(block), 1)
            (batch,) = self._apply_maps(first, route.epochs_and_steps, placement.device)
            return batch

    def close(self) -> None:
        """Stops any unfinished pass, and frees the memory that was kept for the next.

        The loader can still start new passes. Leaving a `with` block does this by itself, and
        leaving a `for` loop stops its pass.

        >>> loader = Loader({"x": [1, 2, 3]}, batch_size=1)
        >>> first = next(batches := iter(loader))
        >>> loader.close()
        """
        for running in list(self._cursor.running):
            running.close()
        release_unused()
        for gpu in self._cursor.gpus_used:
            release_gpu_memory(gpu)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        rank, world_size = self._ranks()
        noun = "batch" if len(self) == 1 else "batches"
        ranks = f"rank {rank} of {world_size}, " if world_size > 1 else ""
        return (
            f"Loader({len(self)} {noun} of {self.batch_size}, {ranks}"
            f"shuffle={self._planner.shuffle!r}, device={self.device!r}, {self._dataset!r})"
        )

    @abstractmethod
    def _batches_of(self, block: Block) -> Iterable[Batch]:
        """Returns a block's batches, in the form that the user gets them."""

    def _new_pass(self) -> Generator[Batch, None, None]:
        self._cursor.unconsumed = None  # `consumed` now counts the batches of the new pass
        return self._run_pass()

    def _run_pass(self) -> Generator[Batch, None, None]:
        """Yields the batches of one `for` loop."""
        cursor = self._cursor
        start = self._next_start()
        ranks = self._ranks()
        this_pass = self._next_pass(start)
        placement = self._placement()
        self._warn_of_ranks(ranks)

        settings = (ranks, placement)
        feed = self._feed_keeper.take(start, settings) or self._new_feed(this_pass.route, placement)
        if self._steps:
            self._feed_keeper.keep(feed, this_pass, settings)
        cursor.begin(this_pass)
        batches = islice(feed.batches, this_pass.steps) if self._steps else feed.batches
        try:
            yield from this_pass.count_batches(
                self._apply_maps(batches, this_pass.route.epochs_and_steps, placement.device)
            )
            cursor.end(this_pass)
        finally:
            del batches  # so that closing the feed frees its blocks
            is_complete = this_pass.taken == this_pass.steps
            if not (self._steps and is_complete):
                feed.close()
            # A complete pass is usually followed by another, which can use the same memory.
            if not is_complete:
                release_unused()

    def _warn_of_ranks(self, ranks: Ranks) -> None:
        """Warns, as a pass starts, of anything that could make ranks repeat or miss rows."""
        cursor = self._cursor
        is_first_pass = not cursor.has_started
        cursor.has_started = True
        if ranks.world_size == 1:
            if is_first_pass and not self._given_ranks:
                warn_of_unsharded_tasks()
            return
        if is_first_pass and ranks == torch_ranks():
            warn_if_ranks_differ(self._planner.identity)
        if cursor.is_pass_abandoned and not cursor.has_warned_of_abandoned_pass:
            cursor.has_warned_of_abandoned_pass = True
            warnings.warn(
                "the last pass was not read to its end, so ranks may no longer agree on the "
                "epoch; call loader.set_epoch(n) before each pass",
                stacklevel=3,
            )
        warn_of_unordered_queries(self._dataset._reader, "so ranks may repeat and miss rows")

    def _new_feed(self, route: Route, placement: Placement) -> Feed:
        loader = self
        if self._steps:
            # The keeper closes the feed when the loader is dropped, so the feed must not hold it.
            loader = copy.copy(self)
            del loader._feed_keeper
        feed = Feed(
            route,
            start_epoch=partial(loader._start_epoch, placement=placement),
            batches_of=loader._batches_of,
            note_use=loader._note_use,
            note_stats=self._cursor.note_stats,
            is_endless=bool(self._steps),
        )
        self._cursor.running.add(feed)
        return feed

    def _start_epoch(self, planned: PlannedEpoch, placement: Placement) -> Scheduler:
        launcher = EpochLauncher(
            dataset=self._dataset,
            planner=self._planner,
            transforms=self._transforms,
            layout=self._layout,
            consumer=self._consumer,
            delivery=self._choose_delivery(placement),
            gpu=placement.builds_on,
            threads=self._threads,
            gpus_used=self._cursor.gpus_used,
        )
        scheduler = launcher.launch(planned)
        self._cursor.running.add(scheduler)
        return scheduler

    def _choose_delivery(self, placement: Placement) -> Delivery:
        if self._consumer.needs_alignment and placement.builds_on is not None:
            return AlignedDelivery()
        return Delivery()

    def _note_use(self, scheduler: Scheduler, block: Block) -> None:
        """Records the stream that reads a block, which the loop may change at any time."""
        scheduler.delivery.note_use(block)
        device = scheduler.device
        if device.ordinal is not None:
            device.add_loop_stream(*self._consumer.current_stream(device.ordinal))

    def _apply_maps(
        self,
        batches: Iterable[Any],
        epochs_and_steps: Callable[[], Iterable[tuple[int, int]]],
        gpu: int | None,
    ) -> Iterable[Any]:
        """Returns the batches after the functions of `map`. Their epochs and steps seed `rng`."""
        seed = self._planner.seed
        rank = self._ranks().rank

        def rng_purposes(index: int) -> Iterator[Purpose]:
            return ((seed, epoch, "batch", rank, step, index) for epoch, step in epochs_and_steps())

        capture_stream = None if gpu is None else partial(self._consumer.capture_stream, gpu)
        for index, function in enumerate(self._map_functions):
            purposes = rng_purposes(index) if function.is_random else repeat(())
            batches = function.map_batches(batches, purposes, capture_stream)
        return batches

    def _route(self, start: Position | None = None) -> Route:
        ranks = self._ranks()
        epoch_steps = self._planner.epoch_steps(ranks.world_size)
        if self._steps and not epoch_steps:
            raise ValueError("steps: an epoch of this loader has no batch, so no pass can have one")
        plan = partial(
            self._planner.plan,
            ranks=ranks,
            padded=self._layout.has_padding,
            transforms=self._transforms,
            # Aligning copies each block once more, for which large ones would leave no room.
            allows_large_blocks=not self._consumer.needs_alignment,
        )
        if start is None:
            start = self._next_start()
        return Route(plan(start), plan, epoch_steps)

    def _plan_next_epoch(self) -> PlannedEpoch:
        """Plans the epoch that the next pass starts in."""
        return self._route().first

    def _ranks(self) -> Ranks:
        return self._given_ranks or detect_ranks()

    def _placement(self) -> Placement:
        return choose_device(self._given_device, self._consumer, self._dataset._reader.device)

    def _random_identity(self) -> dict[str, Any]:
        # A random transform draws for a whole block, and padding makes blocks shorter.
        has_random_transform = any(map(takes_rng, self._given_transforms))
        return {"padded": self._pads_lists} if has_random_transform else {}

    @property
    def _transforms_may_start_cuda(self) -> bool:
        """Whether a user's function may have to be tried on a GPU. Ours can be on the host."""
        are_built_in = all(isinstance(transform, Transform) for transform in self._given_transforms)
        is_on_host = self._dataset._reader.device is None
        return not are_built_in and is_on_host and may_use_cupy(self._given_device)

    @cached_property
    def _transforms(self) -> Transforms:
        reader = self._dataset._reader
        device = self._placement().builds_on if self._transforms_may_start_cuda else reader.device
        return Transforms.from_sample(reader, self._given_transforms, device)

    @cached_property
    def _layout(self) -> Layout:
        return self._requested_layout().with_padding_of(self.schema)

    def _requested_layout(self) -> Layout:
        """Returns the layout that the loader's arguments ask for."""
        return Layout()
