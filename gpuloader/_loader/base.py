"""Batches from a dataset, epoch after epoch."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, repeat
from typing import Any, Generic, Self, TypeAlias, TypeVar

from gpuloader._base.arguments import explaining_merlin_names, one_of, whole_number
from gpuloader._base.cores import cores_for_rank
from gpuloader._base.memory import release_unused
from gpuloader._base.stats import Stats
from gpuloader._dataset.cache.ordering import warn_of_unordered_queries
from gpuloader._dataset.dataset import Dataset, as_dataset
from gpuloader._dataset.readers import LaneDemand, PassSettings, Reader
from gpuloader._dataset.readers.mapped import unchained
from gpuloader._dataset.steps import Purpose, Transform, takes_rng
from gpuloader._devices import Device, Workload, give_back, open_device
from gpuloader._kernels import expect_job
from gpuloader._loader.block import Block
from gpuloader._loader.bucketing import Bucketing
from gpuloader._loader.builder import BlockBuilder
from gpuloader._loader.cudf_rule import why_host_decodes
from gpuloader._loader.cursor import Cursor, Pass
from gpuloader._loader.delivery import Delivery
from gpuloader._loader.feed import Feed, KeptFeed
from gpuloader._loader.layout import Layout
from gpuloader._loader.mapping import BatchForm, BatchFunction, BatchTransform
from gpuloader._loader.mixing import demand_of
from gpuloader._loader.placement import (
    Consumer,
    Placement,
    choose_device,
    may_use_cupy,
    require_possible,
)
from gpuloader._loader.planner import Planned, Planner, ShuffleArgument
from gpuloader._loader.rank_warnings import warn_if_ranks_differ, warn_of_unshared_tasks
from gpuloader._loader.ranks import Ranks, found_ranks, given_ranks, ranks_of_torch
from gpuloader._loader.route import Route
from gpuloader._loader.scheduler import Scheduler
from gpuloader._loader.transforming import Transforms, listed_transforms
from gpuloader._plan.budget import PADDING_GROWTH, Budget
from gpuloader._plan.state import PassCount, Position, from_state, to_state
from gpuloader._table import Schema
from gpuloader._table.devices import device_name

DEFAULT_BUFFER_BYTES = 1 << 30
DEFAULT_BUCKET_BATCHES = 256

Batch = TypeVar("Batch")
TransformsArgument: TypeAlias = Callable[..., Any] | Iterable[Callable[..., Any]] | None


class BaseLoader(Generic[Batch]):
    """Everything but the form of a batch.

    The ranks, the device and the threads are looked up as each pass starts, unless they are
    given: launchers often set them after the loader is made.
    """

    _consumer = Consumer()
    _cursor_class = Cursor
    _pads_lists = False

    @explaining_merlin_names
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
        self._given_ranks = given_ranks(rank, world_size)
        one_of("shuffle", shuffle, True, False, "local", "global")
        shuffle = shuffle if isinstance(shuffle, str) else bool(shuffle)
        seed = whole_number("seed", seed)
        self._steps = None if steps is None else whole_number("steps", steps, 1)
        self._threads = None if threads is None else whole_number("threads", threads, 1)
        self._dataset = as_dataset(dataset)
        reader, bucketing = self._dataset._reader, None
        if bucket_by is not None:
            bucketing = Bucketing.checked(bucket_by, bucket_batches, reader.schema)
        self._planner = Planner(
            reader, batch_size, shuffle, seed, bool(drop_last), buffer_bytes, bucketing
        )
        self._given_device = device
        self._given_transforms = unchained(listed_transforms(transforms), reader)
        self._cursor = self._cursor_class(Position(0))
        self._kept_feed = KeptFeed()
        self._functions: tuple[BatchFunction, ...] = ()

        # What is bound to fail should fail here, as far as that can be told without starting CUDA.
        require_possible(device, self._consumer, reader.device)
        if reader.device is not None or may_use_cupy(device):
            self._consumer.prepare()
        if not self._transforms_may_start_cuda:
            self._planned()

    @property
    def dataset(self) -> Dataset:
        """What it loads, as a `Dataset`."""
        return self._dataset

    @property
    def batch_size(self) -> int:
        """Rows in a full batch, on each rank."""
        return self._planner.batch_size

    @property
    def schema(self) -> Schema:
        """The dataset's, after the loader's `transforms`."""
        return self._transforms.schema

    @property
    def device(self) -> str:
        """Where the next pass's batches will live: "cpu" or "cuda:N"."""
        return device_name(self._placement().device)

    @property
    def stats(self) -> Stats:
        """Rows, bytes, seconds by stage and what Arrow decoded, for the latest pass so far.

        With `steps`, they are for the latest epoch.
        """
        return replace(self._cursor.stats, fallbacks=self._cursor.stats.fallbacks.copy())

    def __len__(self) -> int:
        """Batches in a whole pass, the same on every rank: `steps`, or else those of an epoch."""
        return self._steps or self._planner.steps(self._ranks().world_size)

    def __iter__(self) -> Iterator[Batch]:
        """One pass. Its place is taken at the first batch; the next pass goes on from there."""
        return self._pass()

    def map(self, fn: Callable[..., Any], *, background: bool = False) -> Self:
        """A loader that yields `fn(batch)`, or for a framework `fn(features, targets)`.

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
        mapped._functions = (*self._functions, BatchFunction(fn, bool(background)))
        return mapped

    def peek(self) -> Batch:
        """The first batch of the next pass that has one. It advances nothing.

        >>> Loader({"x": [1, 2, 3]}, batch_size=2).peek()
        TensorTable(2 rows, x: int64)
        """
        if not (route := self._route()).first.plan.steps_left:
            route = self._route(Position(route.first.start.epoch + 1))
        if not route.first.plan.steps_left:
            raise ValueError("there is no batch to peek at: an epoch of this loader is empty")
        placement = self._placement()
        with closing(self._start(route.first, placement)) as run:
            block = run.first_block()
            self._note_use(run, block)
            first = islice(self._batches(block), 1)
            (batch,) = self._mapped(first, route.epochs_and_steps, placement.device)
            return batch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass epoch `epoch`, counted from 0. With `steps`, it counts passes.

        If the next pass was to resume that very one, it still does.

        >>> loader = Loader({"x": [1, 2, 3]}, batch_size=2, shuffle=True)
        >>> loader.set_epoch(5)
        >>> loader.state_dict()["epoch"]
        5
        """
        number = whole_number("epoch", epoch, 0)
        self._cursor.catch_up()
        start = self._cursor.upcoming
        if start.passes and number > start.passes.number:
            # From here and not from the first batch, since the batch size may have changed since.
            start = self._next_pass(start).following
            start = self._advanced(start, (number - start.pass_number) * len(self))
        self._cursor.move_to(start if start.pass_number == number else Position(number))

    def skip(self, batches: int) -> None:
        """Start `batches` later, in a later pass if need be. They are not read.

        >>> loader = Loader({"x": [1, 2, 3]}, batch_size=1)
        >>> loader.skip(2)
        >>> [batch["x"].tolist() for batch in loader]
        [[3]]
        """
        batches = whole_number("batches", batches, 0)
        self._cursor.move_to(self._advanced(self._upcoming(), batches))

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The place after the last batch handed over: small, JSON, and the same on all ranks.

        Args:
            consumed: For a consumer that takes batches ahead: how many of this pass's batches the
                model has trained on. The state is then the place after those.

        >>> loader = Loader({"x": [1, 2, 3]}, batch_size=1)
        >>> [loader.state_dict()["legs"] for batch in loader]
        [[[1, 1, 1]], [[1, 1, 2]], [[1, 1, 3]]]
        >>> loader.state_dict(consumed=2)["legs"]
        [[1, 1, 2]]
        """
        current = self._cursor.latest if consumed is None else self._cursor.unconsumed
        taken = current.taken if current else 0
        consumed = taken if consumed is None else whole_number("consumed", consumed, 0)
        if consumed > taken:
            raise ValueError(
                f"consumed is {consumed}, but this pass has given only {taken} batches; "
                "count from the start of each `for` loop over the loader, also after a resume"
            )
        position = current.after(consumed) if current else self._upcoming()
        return to_state(position, {**self._planner.identity, **self._identity_of_draws})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the one in `state`, at any world size and batch size.

        >>> loader, resumed = Loader({"x": [1, 2, 3]}, 1), Loader({"x": [1, 2, 3]}, 2)
        >>> _ = next(iter(loader))
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [batch["x"].tolist() for batch in resumed]
        [[2, 3]]
        """
        position = self._planner.position_of(from_state(state), self._identity_of_draws)
        count = position.passes or PassCount(position.epoch, 0)
        self._cursor.move_to(position._replace(passes=count if self._steps else None))

    def close(self) -> None:
        """Stop any unfinished pass, and give back the memory that was kept for the next.

        The loader can still start new passes. Leaving a `with` block does this by itself, and
        leaving a `for` loop stops its pass.

        >>> loader = Loader({"x": [1, 2, 3]}, batch_size=1)
        >>> first = next(batches := iter(loader))
        >>> loader.close()
        """
        for run in list(self._cursor.runs):
            run.close()
        release_unused()
        for ordinal in self._cursor.gpus_used:
            give_back(ordinal)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        rank, world_size = self._ranks()
        return (
            f"Loader({len(self)} batch{'es' * (len(self) != 1)} of {self.batch_size}, "
            + f"rank {rank} of {world_size}, " * (world_size > 1)
            + f"shuffle={self._planner.shuffle!r}, device={self.device!r}, {self._dataset!r})"
        )

    def _pass(self) -> Generator[Batch, None, None]:
        self._cursor.unconsumed = None  # `consumed` now counts the batches of the new pass
        return self._batches_of_pass()

    def _batches_of_pass(self) -> Generator[Batch, None, None]:
        cursor, start, ranks = self._cursor, self._upcoming(), self._ranks()
        this, placement = self._next_pass(start), self._placement()
        self._warn_of_ranks(ranks)
        settings = ranks, placement
        feed = self._kept_feed.take(start, settings) or self._new_feed(this.route, placement)
        if self._steps:
            self._kept_feed.keep(feed, this, settings)
        cursor.begin(this)
        batches = islice(feed.batches, this.steps) if self._steps else feed.batches
        try:
            yield from this.counted(
                self._mapped(batches, this.route.epochs_and_steps, placement.device)
            )
            cursor.end(this)
        finally:
            del batches
            is_whole = this.taken == this.steps
            if not (self._steps and is_whole):
                feed.close()
            # A whole pass is usually followed by another, which can use the same memory.
            if not is_whole:
                release_unused()

    def _warn_of_ranks(self, ranks: Ranks) -> None:
        cursor = self._cursor
        is_first_pass = not cursor.has_started
        cursor.has_started = True
        if ranks.world_size == 1:
            if is_first_pass and not self._given_ranks:
                warn_of_unshared_tasks()
            return
        if is_first_pass and ranks == ranks_of_torch():
            warn_if_ranks_differ(self._planner.identity)
        if cursor.is_abandoned and not cursor.has_warned:
            cursor.has_warned = True
            warnings.warn(
                "the last pass was not read to its end, so ranks may no longer agree on the "
                "epoch; call loader.set_epoch(n) before each pass",
                stacklevel=3,
            )
        warn_of_unordered_queries(self._dataset._reader, "so ranks may repeat and miss rows")

    def _new_feed(self, route: Route, placement: Placement) -> Feed:
        own = self
        if self._steps:
            # A kept feed is closed when its loader is dropped, so it must not keep that alive.
            own = copy.copy(self)
            del own._kept_feed
        start = partial(own._start, placement=placement)
        note_stats, runs_on = self._cursor.note_stats, bool(self._steps)
        feed = Feed(route, start, own._batches, own._note_use, note_stats, runs_on)
        self._cursor.runs.add(feed)
        return feed

    def _mapped(
        self,
        batches: Iterable[Any],
        epochs_and_steps: Callable[[], Iterable[tuple[int, int]]],
        gpu: int | None,
    ) -> Iterable[Any]:
        """The batches, after the functions of `map`."""
        seed, rank = self._planner.seed, self._ranks().rank

        def purposes(index: int) -> Iterator[Purpose]:
            return ((seed, epoch, "batch", rank, step, index) for epoch, step in epochs_and_steps())

        setter = None if gpu is None else partial(self._consumer.stream_setter, gpu)
        for index, function in enumerate(self._functions):
            batches = function.over(
                batches, purposes(index) if function.is_random else repeat(()), setter
            )
        return batches

    @property
    def _identity_of_draws(self) -> dict[str, Any]:
        """A random transform draws for a block, and padding makes blocks shorter."""
        is_random = any(map(takes_rng, self._given_transforms))
        return {"padded": self._pads_lists} if is_random else {}

    @property
    def _transforms_may_start_cuda(self) -> bool:
        """Ours can be tried on the host. A user's function needs the arrays that it will get."""
        are_ours = all(isinstance(each, Transform) for each in self._given_transforms)
        is_on_host = self._dataset._reader.device is None
        return not are_ours and is_on_host and may_use_cupy(self._given_device)

    @cached_property
    def _transforms(self) -> Transforms:
        reader = self._dataset._reader
        device = self._placement().builds_on if self._transforms_may_start_cuda else reader.device
        return Transforms.tried_on(reader, self._given_transforms, device)

    @cached_property
    def _layout(self) -> Layout:
        return self._layout_asked_for().with_padding_of(self.schema)

    def _layout_asked_for(self) -> Layout:
        return Layout()

    def _ranks(self) -> Ranks:
        return self._given_ranks or found_ranks()

    def _upcoming(self) -> Position:
        """Where the next pass starts."""
        self._cursor.catch_up()
        start = self._cursor.next_start
        if self._steps and not start.passes:
            first = Position(0, passes=PassCount(0, 0))
            return self._advanced(first, start.epoch * self._steps)
        return start

    def _advanced(self, start: Position, batches: int) -> Position:
        """The place so many batches later. The end of a pass counts as the start of the next."""
        this = self._next_pass(start)
        if not batches or batches < this.steps:
            return this.after(batches)
        whole_passes, rest = divmod(batches - this.steps, max(len(self), 1))
        if start.passes:
            count = PassCount(start.passes.number + 1 + whole_passes, rest)
            return this.route.after(batches)._replace(passes=count)
        return self._next_pass(Position(start.epoch + 1 + whole_passes)).after(rest)

    def _next_pass(self, start: Position | None = None) -> Pass:
        start = self._upcoming() if start is None else start
        return Pass(self._route(start), start.passes, self._steps)

    def _route(self, start: Position | None = None) -> Route:
        ranks = self._ranks()
        epoch_steps = self._planner.steps(ranks.world_size)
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
        return Route(plan(self._upcoming() if start is None else start), plan, epoch_steps)

    def _planned(self) -> Planned:
        return self._route().first

    def _leave_finished_epoch(self) -> None:
        """For trainers that count epochs themselves, and would count an empty pass as one."""
        if not (this := self._next_pass()).steps and len(self):
            self._cursor.move_to(this.following)

    def _placement(self) -> Placement:
        return choose_device(self._given_device, self._consumer, self._dataset._reader.device)

    def _delivery(self, placement: Placement) -> Delivery:
        return self._consumer.delivery(placement)

    def _start(self, planned: Planned, placement: Placement) -> Scheduler:
        _, plan, reader, budget = planned
        device, delivery = placement.builds_on, self._delivery(placement)
        self._dataset._reader.require_fills()
        expect_job(self._planner.work_bytes)
        threads, cudf_bytes = self._threads or cores_for_rank(), None
        if device is not None and not why_host_decodes(planned, threads):
            budget, cudf_bytes = budget.with_large_tasks(), budget.piece_bytes
        demand = None
        if plan.lanes:
            demand = demand_of(reader, budget, plan.legs[0].world_size, plan.lanes)
        reading = PassSettings(plan.seed, plan.epoch, cudf_bytes, demand, budget.keep_bytes)
        frugal = PassSettings(plan.seed, plan.epoch, demand=LaneDemand(1, 0, 0))
        base, planned_transforms = reader, self._transforms
        why_32_bits = self._consumer.why_32_bits()
        on_host = reader.device is None and cudf_bytes is None

        def arranged(reading: PassSettings) -> tuple[Reader, Transforms]:
            return planned_transforms.arranged(base.for_pass(reading), on_host, why_32_bits)

        reader, transforms = arranged(reading)
        opened = self._open(device, reader, transforms, budget)
        builder = BlockBuilder(
            plan, opened, self._layout, transforms, self._planner.bucketing, delivery
        )
        calls_cuda = device is not None or delivery.calls_cuda
        needs_threads = not self._planner.is_tiny or calls_cuda or transforms.steps
        threads = threads if needs_threads else 0
        run = Scheduler(plan, reader, budget, builder, threads, lambda: arranged(frugal)[0])
        self._cursor.runs.add(run)
        return run

    def _open(
        self, ordinal: int | None, reader: Reader, transforms: Transforms, budget: Budget
    ) -> Device:
        if ordinal is not None:
            self._cursor.gpus_used.add(ordinal)
        workload = Workload(
            self._planner.buffer_bytes,
            data_bytes=int(reader.partition_bytes.sum()),
            growth=transforms.growth * (PADDING_GROWTH if self._layout.has_padding else 1),
            is_uploaded=reader.device is None,
            has_large_blocks=budget.has_large_blocks,
        )
        advice = self._consumer.memory_advice
        return open_device(ordinal, reader.schema, self._dataset.targets, workload, advice)

    def _note_use(self, run: Scheduler, block: Block) -> None:
        # Before and after each block, in case the loop has changed streams meanwhile.
        run.delivery.note_use(block)
        if run.device.ordinal is not None:
            run.device.note_reader(*self._consumer.current_stream(run.device.ordinal))

    def _batches(self, block: Block) -> Iterable[Batch]:
        raise NotImplementedError


def rows_of(columns: dict[str, Iterable[Any]]) -> Iterator[dict[str, Any]]:
    """A dict for each position in `columns`, made without running Python code for each."""
    return map(dict, map(zip, repeat(list(columns)), zip(*columns.values(), strict=True)))
