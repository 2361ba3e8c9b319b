"""Prepares a finished block for the framework, as the last step on its background thread."""

from __future__ import annotations

from functools import partial

import numpy as np

from gpuloader._base.memory import address_of, round_up, view_buffer
from gpuloader._devices import Cutter
from gpuloader._kernels.records import CACHE_LINE_BYTES
from gpuloader._loader.block import Block, Bundle, Dense, borders_of
from gpuloader._table import Array


class Delivery:
    """How blocks reach the framework. This base class hands them over as they are."""

    calls_cuda = False  # if so, `prepare` must not run on the training thread

    def prepare(self, block: Block, cutter: Cutter) -> Block:
        """Returns the block to hand over."""
        return block

    def note_use(self, block: Block) -> None:
        """Is called on the training thread, before the block's first batch and after its last."""


class AlignedDelivery(Delivery):
    """Moves batches apart so that each starts on a multiple of 64 bytes.

    TensorFlow and XLA demand that, and on a GPU neither copies what it is given.
    """

    def prepare(self, block: Block, cutter: Cutter) -> Block:
        return block.map_parts(partial(_align_dense, cutter), partial(_align_bundle, cutter))


def _align_dense(cutter: Cutter, dense: Dense) -> Dense:
    if isinstance(dense.array, np.ndarray):  # text and its offsets stay on the host
        return dense
    starts = borders_of(dense.sizes)[np.newaxis]  # like those of a bundle of one array
    if _is_aligned(dense.array, starts):
        return dense
    array, starts = _copy_with_gaps(cutter, dense.array, starts)
    return Dense(array, dense.sizes, slot_sizes=np.diff(starts[0]).tolist())


def _align_bundle(cutter: Cutter, bundle: Bundle) -> Bundle:
    if _is_aligned(bundle.arena, bundle.starts):  # as padded grids always are
        return bundle
    lengths = np.diff(bundle.starts)
    shapes = np.empty((*lengths.shape, bundle.arena.ndim), np.int64)
    shapes[..., 0] = lengths
    shapes[..., 1:] = bundle.arena.shape[1:]
    arena, starts = _copy_with_gaps(cutter, bundle.arena, bundle.starts)
    return Bundle(arena, bundle.names, starts, shapes)


def _is_aligned(array: Array, starts: Array) -> bool:
    item_bytes = array[:1].nbytes
    addresses = address_of(array) + starts[:, :-1] * item_bytes
    return not (addresses % CACHE_LINE_BYTES).any()


def _copy_with_gaps(cutter: Cutter, array: Array, starts: Array) -> tuple[Array, Array]:
    """Returns a copy in which every batch is aligned, and where the batches start in it.

    The starts are indexed by array and batch, as a bundle's are.
    """
    item_bytes = array[:1].nbytes
    lengths = np.diff(starts)
    alignment_items = CACHE_LINE_BYTES // np.gcd(item_bytes, CACHE_LINE_BYTES)
    slot_sizes = round_up(lengths, alignment_items)
    targets, buffer = cutter.allocate_together(slot_sizes.ravel() * item_bytes)
    sources = address_of(array) + starts[:, :-1].ravel() * item_bytes
    cutter.copy_runs(sources, targets, lengths.ravel() * item_bytes)

    slot_ends = slot_sizes.cumsum().reshape(slot_sizes.shape)
    first_starts = slot_ends[:, :1] - slot_sizes[:, :1]
    total_items = int(slot_ends[-1, -1])
    aligned = view_buffer(buffer, (total_items, *array.shape[1:]), array.dtype)
    return aligned, np.hstack([first_starts, slot_ends])
