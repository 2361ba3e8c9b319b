"""Copies host blocks into torch's pinned memory, and from there to a GPU without CuPy.

Each dtype has its own tensor, since `torch.save` refuses views of one storage as several dtypes.
The targets have their own too, since loops often keep them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuloader._base.memory import addresses_of, round_up
from gpuloader._base.stats import timing
from gpuloader._devices import Cutter
from gpuloader._devices.base import out_of_memory
from gpuloader._kernels.records import CACHE_LINE_BYTES
from gpuloader._loader.block import Block
from gpuloader._loader.delivery import Delivery
from gpuloader._table import Array, is_text


class _PinnedArrays(NamedTuple):
    """Arrays of one dtype, a flat pinned tensor with their copies, and where each starts in it."""

    arrays: list[Array]
    tensor: torch.Tensor
    starts: list[int]


class PinnedDelivery(Delivery):
    """Replaces a block's arrays with tensors in pinned memory.

    `targets` has the names of the targets' columns, and of their arrays in a batch.
    """

    calls_cuda = True

    def __init__(self, gpu: int, targets: Collection[str]) -> None:
        self._gpu = gpu
        self._targets = targets

    def prepare(self, block: Block, cutter: Cutter) -> Block:
        with timing("transfer"):
            # It is never set back: going back to a new thread's GPU 0 would make a context there.
            torch.cuda.set_device(self._gpu)
            block = block._replace(bundles=[bundle.trim() for bundle in block.bundles])
            groups = defaultdict(list)
            for name, array in block.arrays():
                if not is_text(array):
                    is_target = name in self._targets
                    groups[array.dtype, is_target].append(array)
            pinned_groups = [_pin(arrays, cutter) for arrays in groups.values()]
            flat_tensors = self._to_destination([group.tensor for group in pinned_groups])

            tensors_by_id = {}
            for group, flat in zip(pinned_groups, flat_tensors, strict=True):
                for array, start in zip(group.arrays, group.starts, strict=True):
                    tensors_by_id[id(array)] = flat[start : start + array.size].view(array.shape)
            return block.map_arrays(lambda array: tensors_by_id.get(id(array), array))

    def _to_destination(self, pinned: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the tensors on the device where the batches are to be."""
        return pinned


class UploadDelivery(PinnedDelivery):
    """Replaces a block's arrays with tensors on a GPU.

    The copies run on a side stream, and are complete before the loop gets the block.
    """

    def __init__(self, gpu: int, targets: Collection[str], buffer_bytes: int) -> None:
        super().__init__(gpu, targets)
        self._buffer_bytes = buffer_bytes

    def note_use(self, block: Block) -> None:
        # torch then keeps the memory from the side stream until the loop's work on it has run.
        stream = torch.cuda.current_stream(self._gpu)
        for _, array in block.arrays():
            if not is_text(array):
                array.record_stream(stream)

    def _to_destination(self, pinned: list[torch.Tensor]) -> list[torch.Tensor]:
        stream = _side_stream(self._gpu)
        torch.cuda.set_stream(stream)
        try:
            copies = [tensor.to(stream.device, non_blocking=True) for tensor in pinned]
        except torch.OutOfMemoryError as error:
            raise out_of_memory(self._gpu, self._buffer_bytes) from error
        copied = torch.cuda.Event(blocking=True)  # so that this thread sleeps, and does not spin
        copied.record(stream)
        copied.synchronize()
        return copies


@cache
def _side_stream(gpu: int) -> Any:
    """Returns the process's one stream for uploads, since torch keeps its free memory by stream."""
    return torch.cuda.Stream(gpu)


def _pin(arrays: list[Array], cutter: Cutter) -> _PinnedArrays:
    """Copies arrays of one dtype to aligned places in one pinned tensor."""
    dtype = arrays[0].dtype
    array_bytes = np.array([array.nbytes for array in arrays])
    slot_bytes = round_up(array_bytes, CACHE_LINE_BYTES)
    byte_offsets = slot_bytes.cumsum() - slot_bytes
    pinned = torch.empty(
        int(slot_bytes.sum()) // dtype.itemsize,
        dtype=getattr(torch, dtype.name),
        device="cpu",
        pin_memory=True,
    )
    cutter.copy_runs(addresses_of(arrays), pinned.data_ptr() + byte_offsets, array_bytes)
    return _PinnedArrays(arrays, pinned, (byte_offsets // dtype.itemsize).tolist())
