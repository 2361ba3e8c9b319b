"""The loader whose batches are PyTorch tensors."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from gpuloader._base.arguments import reject_merlin_arguments
from gpuloader._base.errors import needs_extra
from gpuloader._dataset.dataset import as_dataset
from gpuloader._loader.adapter import ListForm
from gpuloader._loader.base import (
    DEFAULT_BUCKET_BATCHES,
    DEFAULT_BUFFER_BYTES,
    BaseLoader,
    TransformsArgument,
)
from gpuloader._loader.block import Bundle, Dense, Keyed, Lists, Padded
from gpuloader._loader.delivery import Delivery
from gpuloader._loader.keyed import DEFAULT_KEYED_NAME
from gpuloader._loader.placement import Consumer, Placement
from gpuloader._loader.planner import ShuffleArgument
from gpuloader._table import Array, flat_names, is_text
from gpuloader._table.devices import to_dlpack

with needs_extra("torch", "torch"):
    import torch
    from torch.utils.dlpack import from_dlpack

from ._torch_callers import Callers
from ._torch_pinning import PinnedDelivery, UploadDelivery
from ._torch_trainers import EpochSampler, Ticket, TicketSampler
from ._torch_workers import WorkerAwareLoader, is_in_worker

__all__ = ["Loader"]


class _Torch(Consumer):
    """Describes torch's GPUs, streams and tensors to the loader."""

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


class Loader(WorkerAwareLoader, torch.utils.data.IterableDataset[Any]):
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
    prefetch_factor = None  # for Accelerate, whose default is an error without workers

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
        self._pins_memory = bool(pin_memory)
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
        """The object to which Lightning announces each epoch."""
        return EpochSampler(self)

    @property
    def batch_sampler(self) -> TicketSampler:
        """The sampler through which Accelerate skips batches."""
        return TicketSampler(self)

    def collate_fn(self, ticket: Ticket) -> Any:
        """Returns the batch for a ticket that Accelerate has taken from `batch_sampler`."""
        return ticket.redeem()

    def __iter__(self) -> Iterator[Any]:
        if worker := torch.utils.data.get_worker_info():
            worker_pass = self._cursor.begin_worker_pass()
            return self._pass_in_worker(worker_pass, worker.id, worker.num_workers)
        callers = Callers.from_stack()
        self._refuse_second_sharding(callers, self._ranks())
        callers.warn_of_hidden_state()
        return self._pass_in_this_process()

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        cursor = self._cursor
        cursor.catch_up()
        if worker_pass := cursor.worker_pass:  # torchdata's StatefulDataLoader asks each worker
            start_state = BaseLoader.state_dict(self._copy_for_worker(worker_pass.start))
            return {**start_state, "worker_steps": worker_pass.taken}
        if cursor.was_run_by_workers or is_in_worker():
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
        is_worker_state = isinstance(state, Mapping) and "worker_steps" in state
        if is_worker_state and not is_in_worker():
            raise ValueError("this is one worker's state; load it through its StatefulDataLoader")
        super().load_state_dict(state)
        cursor = self._cursor
        cursor.trainer_epoch = cursor.loaded_trainer_epoch = state.get("trainer_epoch")
        if is_worker_state:
            cursor.loaded_worker_steps = state["worker_steps"]
            # Report it now, since this pass may be over, and never be asked for a batch.
            cursor.report_pass(cursor.upcoming)

    def _choose_delivery(self, placement: Placement) -> Delivery:
        is_built_on_gpu = placement.builds_on is not None
        stays_on_host = placement.device is None
        if is_built_on_gpu or (stays_on_host and not self._pins_memory):
            return Delivery()
        target_names = set(self.dataset.targets)
        for name in self.dataset.targets:
            target_names.update(flat_names(name, self.schema[name].depth))
        if placement.device is not None:
            return UploadDelivery(placement.device, target_names, self._planner.buffer_bytes)
        if reason := self._consumer.why_no_gpu(0):
            warnings.warn(f"pin_memory has no effect, since {reason}", stacklevel=4)
            return Delivery()
        return PinnedDelivery(torch.cuda.current_device(), target_names)

    def _split_bundle(self, bundle: Bundle) -> Iterable[Sequence[Any]]:
        borders = bundle.starts.ravel()
        num_batches = bundle.num_batches
        arena = _tensor(bundle.arena[int(borders[0]) : int(borders[-1])])
        # One split gives each array's batches, and then the gap before the next array.
        sizes = (borders[1:] - borders[:-1]).tolist()
        parts_per_array = num_batches + 1
        gaps = slice(num_batches, None, parts_per_array)
        if not any(sizes[gaps]):
            del sizes[gaps]
            parts_per_array = num_batches
        parts = arena.unsafe_split_with_sizes(sizes)
        # Batch `i` is `parts[i::parts_per_array]`. `map` runs no Python code for each.
        slices = map(slice, range(num_batches), repeat(None), repeat(parts_per_array))
        batches = map(parts.__getitem__, slices)
        if bundle.shapes is None:
            return batches
        grids = map(torch.Tensor.resize_, chain.from_iterable(batches), bundle.view_shapes())
        return bundle.group_by_batch(grids)

    def _split_dense(self, dense: Dense) -> Iterable[Any]:
        if is_text(dense.array):
            return dense.views()
        # "Unsafe" views have version counters of their own: writing to one batch does not make
        # autograd reject another. That is safe because no two overlap.
        return _tensor(dense.array).unsafe_split_with_sizes(dense.sizes)

    def _split_padded(self, padded: Padded) -> Iterable[Any]:
        if is_text(padded.grids.array):
            return padded.views()
        # The parts are ours alone, and resizing only shrinks them, so nothing is copied.
        return map(torch.Tensor.resize_, self._split_lazily(padded.grids), padded.shapes)

    def _split_ragged(self, lists: Lists) -> Iterable[Any]:
        if isinstance(lists.values, Lists) or is_text(lists.values.array):
            return super()._split_ragged(lists)
        batches = zip(
            self._split_lazily(lists.values),
            self._split_lazily(lists.offsets),
            lists.shortest,
            lists.longest,
            strict=True,
        )
        return (
            torch.nested.nested_tensor_from_jagged(
                values, offsets, min_seqlen=shortest, max_seqlen=longest
            )
            for values, offsets, shortest, longest in batches
        )

    def _split_keyed(self, keyed: Keyed, keys: tuple[str, ...]) -> Iterable[Any]:
        from torchrec import KeyedJaggedTensor

        batches = zip(
            self._split_lazily(keyed.ids),
            self._split_lazily(keyed.weights) if keyed.weights else repeat(None),
            self._split_lazily(keyed.lengths),
            keyed.counts,
            strict=False,
        )
        # With the stride and the counts given, TorchRec need not read them from the device.
        return (
            KeyedJaggedTensor(
                list(keys),
                ids,
                weights,
                lengths,
                stride=len(lengths) // len(keys),
                length_per_key=counts,
            )
            for ids, weights, lengths, counts in batches
        )

    def _require_keyed_support(self) -> None:
        with needs_extra("torchrec", "torchrec"):
            import torchrec  # noqa: F401


def _tensor(array: Array) -> torch.Tensor:
    """Returns a tensor on the same memory. A pinned or uploaded block has tensors already."""
    return array if isinstance(array, torch.Tensor) else from_dlpack(to_dlpack(array))
