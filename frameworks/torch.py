"""Batches as PyTorch tensors."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, islice, repeat
from typing import Any

from gpuloader._base.arguments import explaining_merlin_names
from gpuloader._base.cores import cores_for_rank
from gpuloader._base.errors import needs_extra
from gpuloader._dataset.dataset import as_dataset
from gpuloader._loader.adapter import FrameworkLoader, ListForm
from gpuloader._loader.base import (
    DEFAULT_BUCKET_BATCHES,
    DEFAULT_BUFFER_BYTES,
    BaseLoader,
    TransformsArgument,
)
from gpuloader._loader.block import Bundle, Dense, Keyed, Lists, Padded
from gpuloader._loader.delivery import Delivery
from gpuloader._loader.feed import KeptFeed
from gpuloader._loader.keyed import DEFAULT_KEYED_NAME
from gpuloader._loader.placement import Consumer, Placement
from gpuloader._loader.planner import ShuffleArgument
from gpuloader._loader.ranks import Ranks
from gpuloader._plan.state import Position
from gpuloader._table import Array, flat_names, is_text
from gpuloader._table.devices import to_dlpack

with needs_extra("torch", "torch"):
    import torch
    from torch.utils.dlpack import from_dlpack

from ._torch_pinning import Pinning, Uploading
from ._torch_trainers import Callers, EpochSampler, Ticket, TicketSampler
from ._torch_workers import SharedCursor, WorkerShare

__all__ = ["Loader"]


class _Torch(Consumer):
    copies_blocks = True

    def why_never_gpu(self, device: int) -> str | None:
        count = torch.cuda.device_count()  # unlike `is_available`, it does not start CUDA
        if device < count:
            return None
        return f"torch finds only {count} GPU(s)" if count else "torch finds no GPU"

    def why_no_gpu(self, device: int) -> str | None:
        return self.why_never_gpu(device) if torch.cuda.is_available() else "torch finds no GPU"

    def current_gpu(self) -> int:
        return torch.cuda.current_device()

    def current_stream(self, device: int) -> tuple[int | None, Any]:
        stream = torch.cuda.current_stream(device)
        return stream.cuda_stream, stream

    def use_stream(self, device: int, stream: Any) -> None:
        torch.cuda.set_stream(stream)

    def values_on_host(self, tensor: Any) -> Array:
        return (tensor.values() if tensor.is_nested else tensor).cpu().numpy()

    def tensor_beside(self, array: Array, other: Any) -> Any:
        return torch.from_numpy(array).to(other.device, non_blocking=True)


class Loader(FrameworkLoader, torch.utils.data.IterableDataset[Any]):
    """Yields `(features, targets)`: a dict of tensors, and None, a tensor or a dict of several.

    It has the arguments and methods of `gpuloader.Loader`. `lists` is for all list columns, or a
    dict by column:

    - "flat": `name__values` and `name__offsets`, as `nn.EmbeddingBag` takes them.
    - "padded": `[rows, longest]`, with zeros on the right.
    - a number: padded to that width.
    - "ragged": a jagged `torch.nested` tensor. torch has none for text or for lists of lists,
      so those are a `gpuloader.Ragged`.
    - "keyed": together in one TorchRec `KeyedJaggedTensor` called `keyed_name`, in the dict's
      order. Scalar ids and vectors of ids can be keyed too. For several such tensors, `keyed_name`
      is a dict by column. `keyed_weights` names a column of weights for any of the keyed ones.

    Strings and binary are NumPy arrays of objects.

    `device="cuda"` works without CuPy too: blocks are then built on the host, and copied ahead of
    the loop. With `pin_memory`, batches are in pinned host memory, unless a GPU is asked for or
    holds the data.

    >>> features, _ = Loader({"items": [[1, 2], [3]]}, batch_size=2, lists="padded").peek()
    >>> features["items"].tolist()
    [[1, 2], [3, 0]]
    """

    _consumer = _Torch()
    _cursor_class = SharedCursor
    _cursor: SharedCursor
    prefetch_factor = None  # for Accelerate, whose default is an error without workers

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
        lists: ListForm | Mapping[str, ListForm] = "flat",
        keyed_name: str | Mapping[str, str] = DEFAULT_KEYED_NAME,
        keyed_weights: Mapping[str, str] | None = None,
        device: Any = None,
        pin_memory: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        buffer_bytes: int = DEFAULT_BUFFER_BYTES,
        threads: int | None = None,
    ) -> None:
        self._pins = bool(pin_memory)
        if pin_memory and device is None:
            dataset = as_dataset(dataset)
            device = "cpu" if dataset._reader.device is None else None
        super().__init__(
            dataset,
            batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            steps=steps,
            transforms=transforms,
            bucket_by=bucket_by,
            bucket_batches=bucket_batches,
            lists=lists,
            keyed_name=keyed_name,
            keyed_weights=keyed_weights,
            device=device,
            rank=rank,
            world_size=world_size,
            buffer_bytes=buffer_bytes,
            threads=threads,
        )

    @property
    def sampler(self) -> EpochSampler:
        """For Lightning."""
        return EpochSampler(self)

    @property
    def batch_sampler(self) -> TicketSampler:
        """For Accelerate."""
        return TicketSampler(self)

    def collate_fn(self, ticket: Ticket) -> Any:
        """For Accelerate."""
        return ticket.redeem()

    def __iter__(self) -> Iterator[Any]:
        if worker := torch.utils.data.get_worker_info():
            return self._in_worker(self._cursor.claim(), worker.id, worker.num_workers)
        callers = Callers.on_stack()
        self._refuse_second_sharding(callers, self._ranks())
        callers.warn_of_hidden_state()
        return self._in_this_process()

    def _in_this_process(self) -> Iterator[Any]:
        self._cursor.catch_up()
        self._cursor.was_left_to_workers = False
        return self._pass()

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        cursor = self._cursor
        cursor.catch_up()
        if share := cursor.share:  # torchdata's StatefulDataLoader asks each of its workers
            start = BaseLoader.state_dict(self._for_worker(share.start))
            return {**start, "worker_steps": share.taken}
        if cursor.was_left_to_workers or torch.utils.data.get_worker_info():
            raise RuntimeError(
                "the state is unknown, since DataLoader workers take batches ahead of the loop; "
                "use num_workers=0 or torchdata's StatefulDataLoader, or between epochs call "
                "set_epoch first"
            )
        state = super().state_dict(consumed)
        if cursor.trainer_epoch not in (None, state["epoch"]):
            state["trainer_epoch"] = cursor.trainer_epoch
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        is_of_worker = isinstance(state, Mapping) and "worker_steps" in state
        if is_of_worker and not torch.utils.data.get_worker_info():
            raise ValueError("this is one worker's state; load it through its StatefulDataLoader")
        super().load_state_dict(state)
        cursor = self._cursor
        cursor.trainer_epoch = cursor.loaded_trainer_epoch = state.get("trainer_epoch")
        if is_of_worker:
            cursor.loaded_worker_steps = state["worker_steps"]
            cursor.report(cursor.upcoming)  # this pass may be over, and never be asked for a batch

    def _refuse_second_sharding(self, callers: Callers, ranks: Ranks) -> None:
        if callers.is_accelerate and not self._given_ranks and ranks.world_size > 1:
            raise RuntimeError(
                "Accelerate would shard this loader's batches again, and drop rows; pass the "
                "loader itself to accelerator.prepare, not a DataLoader around it"
            )

    def _delivery(self, placement: Placement) -> Delivery:
        if placement.builds_on is not None or (placement.device is None and not self._pins):
            return Delivery()
        targets = set(self.dataset.targets)
        for name in self.dataset.targets:
            targets.update(flat_names(name, self.schema[name].depth))
        if placement.device is not None:
            return Uploading(placement.device, targets, self._planner.buffer_bytes)
        if reason := self._consumer.why_no_gpu(0):
            warnings.warn(f"pin_memory has no effect, since {reason}", stacklevel=4)
            return Delivery()
        return Pinning(torch.cuda.current_device(), targets)

    def _for_worker(self, start: Position) -> Loader:
        """A copy that loads the rank's pass from `start`, on the host."""
        own = copy.copy(self)
        own._cursor, own._kept_feed = SharedCursor(start), KeptFeed()
        own._given_ranks = self._given_ranks or self._cursor.ranks
        own._given_device = self._given_device or "cpu"  # CUDA does not survive a fork
        own._pins = False
        return own

    def _in_worker(
        self, share: WorkerShare, index: int, workers: int
    ) -> Generator[Any, None, None]:
        """This worker's part of the rank's batches."""
        if share.start.epoch < 0:
            raise RuntimeError(
                "persistent workers cannot follow a loaded state; make a new DataLoader"
            )
        self._refuse_second_sharding(self._cursor.callers, self._cursor.ranks)
        if index == 0:
            self._cursor.callers.warn_of_hidden_state()
            self._cursor.report(share.start)
        own = self._for_worker(share.start)
        own._threads = self._threads or max(cores_for_rank() // workers, 1)
        steps = own._next_pass().steps
        if self._planner.shuffle:
            skipped = steps * index // workers + share.taken
            first, end, stride = 0, steps * (index + 1) // workers, 1
        else:
            # Workers take turns. To keep the file order, each must read it all and keep its turns.
            skipped = share.taken * workers
            first, end, stride = index, steps, workers
        own.skip(skipped)
        stop = max(end - skipped, 0)
        route, unmapped = own._route(), copy.copy(own)
        unmapped._functions = ()
        with closing(unmapped._pass()) as batches:
            for batch in own._mapped(
                islice(batches, first, stop, stride),
                lambda: islice(route.epochs_and_steps(), first, stop, stride),
                gpu=None,
            ):
                share.taken += 1
                yield batch

    def _require_keyed(self) -> None:
        with needs_extra("torchrec", "torchrec"):
            import torchrec  # noqa: F401

    def _keyed(self, keyed: Keyed, names: tuple[str, ...]) -> Iterable[Any]:
        from torchrec import KeyedJaggedTensor

        weights = self._each_batch(keyed.weights) if keyed.weights else repeat(None)
        parts = self._each_batch(keyed.ids), weights, self._each_batch(keyed.lengths), keyed.counts
        # With the stride and the counts given, TorchRec need not read them from the device.
        return (
            KeyedJaggedTensor(
                list(names),
                ids,
                weight,
                lengths,
                stride=len(lengths) // len(names),
                length_per_key=counts,
            )
            for ids, weight, lengths, counts in zip(*parts, strict=False)
        )

    def _split(self, dense: Dense) -> Iterable[Any]:
        if is_text(dense.array):
            return dense.views()
        # "Unsafe" views have version counters of their own: writing to one batch does not make
        # autograd reject another. That is safe because no two overlap.
        return _tensor(dense.array).unsafe_split_with_sizes(dense.sizes)

    def _unbundle(self, bundle: Bundle) -> Iterable[Sequence[Any]]:
        borders, steps = bundle.starts.ravel(), bundle.starts.shape[1] - 1
        arena = _tensor(bundle.arena[int(borders[0]) : int(borders[-1])])
        # One split gives each array's batches, and then the gap before the next array.
        sizes, stride = (borders[1:] - borders[:-1]).tolist(), steps + 1
        if not any(sizes[steps::stride]):
            del sizes[steps::stride]
            stride = steps
        parts = arena.unsafe_split_with_sizes(sizes)
        batches = map(parts.__getitem__, map(slice, range(steps), repeat(None), repeat(stride)))
        if bundle.shapes is None:
            return batches
        grids = map(torch.Tensor.resize_, chain.from_iterable(batches), bundle.shapes_by_batch())
        return bundle.by_batch(grids)

    def _grids(self, padded: Padded) -> Iterable[Any]:
        if is_text(padded.grids.array):
            return padded.views()
        # The parts are ours alone, and resizing only shrinks them, so nothing is copied.
        return map(torch.Tensor.resize_, self._each_batch(padded.grids), padded.shapes)

    def _ragged(self, lists: Lists) -> Iterable[Any]:
        if isinstance(lists.values, Lists) or is_text(lists.values.array):
            return super()._ragged(lists)
        parts = (
            self._each_batch(lists.values),
            self._each_batch(lists.offsets),
            lists.shortest,
            lists.longest,
        )
        return (
            torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=low, max_seqlen=high)
            for values, offsets, low, high in zip(*parts, strict=True)
        )


def _tensor(array: Array) -> torch.Tensor:
    return array if isinstance(array, torch.Tensor) else from_dlpack(to_dlpack(array))
