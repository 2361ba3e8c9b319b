"""The work that the background threads do, with a method for each kind of task."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gpuloader._base.stats import Clock
from gpuloader._devices import (
    Device,
    Order,
    ResidentBackend,
    ShufflingBackend,
    StagedRows,
    WindowRows,
)
from gpuloader._loader.block import Block
from gpuloader._loader.bucketing import Bucketing
from gpuloader._loader.delivery import Delivery
from gpuloader._loader.layout import Layout
from gpuloader._loader.transforming import Transforms
from gpuloader._plan import BlockPlan, Permutation, Plan
from gpuloader._table import AnyTable, Array, TensorTable


class StagedPiece(NamedTuple):
    """A decoded piece that is ready to be shuffled."""

    rows: StagedRows
    lengths: Array | None  # of the lists that rows are bucketed by


class JoinedWindow(NamedTuple):
    """A window's rows, and the order to gather them in."""

    rows: WindowRows
    order: Order


class BlockBuilder:
    """Decodes pieces and builds blocks from them, on one device.

    In order, a block is made by `read` and `copy`. Shuffled, it takes `stage`, `join` and `gather`.

    Attributes:
        accepts_host_tables: Whether `take` can be used.
        may_split_blocks: Whether a block can be built in parts. A random transform's draws would
            change with that.
    """

    def __init__(
        self,
        plan: Plan,
        device: Device,
        layout: Layout,
        transforms: Transforms,
        bucketing: Bucketing | None,
        delivery: Delivery,
    ) -> None:
        self.device = device
        self.bucketing = bucketing
        self.delivery = delivery
        self.clock = Clock(device.nvtx)
        self.accepts_host_tables = device.ordinal is None and not bucketing
        self.may_split_blocks = not any(step.is_random for step in transforms.steps)
        self._backend: ShufflingBackend[StagedRows, WindowRows] = device.backend
        self._timing = self.clock.timing
        self._upload_stage = "gather" if device.ordinal is None else "transfer"
        self._plan = plan
        self._layout = layout
        self._transforms = transforms

    def read(self, tables: Iterator[AnyTable], *_previous: object) -> AnyTable:
        """Decodes the next piece onto the device. `_previous` are results that it waited for."""
        with self._timing(self._upload_stage), self.device.reading():
            return self.device.upload(self._decode(tables))

    def stage(self, tables: Iterator[AnyTable], *_previous: object) -> StagedPiece:
        """Decodes the next piece onto the device, and prepares it for a shuffle."""
        with self._timing(self._upload_stage), self.device.reading():
            table = self._decode(tables)
            lengths = self.bucketing.lengths(table) if self.bucketing else None
            table = self.device.upload(table)
            with self._timing("gather"):
                return StagedPiece(self._backend.stage(table), lengths)

    def copy(self, batches: BlockPlan, skip: int, *pieces: AnyTable) -> Block:
        """Builds a block of consecutive rows. Its window starts `skip` rows into the pieces."""
        with self._timing("gather"), self.device.filling():
            table = self._backend.concatenate(pieces, skip + batches.start, batches.rows)
            return self._finish(table, batches)

    def join(
        self, skip: int, order: Permutation, sizes: list[int], *pieces: StagedPiece
    ) -> JoinedWindow:
        """Joins pieces, less their first `skip` rows, into a window. `sizes` are for bucketing."""
        with self._timing("gather"), self.device.filling():
            rows = self._backend.join([piece.rows for piece in pieces], skip)
            if not self.bucketing:
                return JoinedWindow(rows, order)
            piece_lengths: list[Array] = [piece.lengths for piece in pieces]
            lengths = np.concatenate(piece_lengths)[skip:]
            return JoinedWindow(rows, self.bucketing.order(lengths, order, sizes))

    def join_runs(self, runs: list[range], order: Any, piece: StagedPiece) -> JoinedWindow:
        """Makes a window of some ranges of one piece's rows, without copying them.

        Only a GPU's backend has this, and it takes an `order` of None for the rows as they lie.
        """
        with self._timing("gather"), self.device.filling():
            assert isinstance(self._backend, ResidentBackend)
            return JoinedWindow(self._backend.join_runs(piece.rows, runs), order)

    def gather(self, batches: BlockPlan, window: JoinedWindow, *fragments: TensorTable) -> Block:
        """Builds a block from a window, after any `fragments` that earlier windows left."""
        with self._timing("gather"), self.device.filling():
            table = self._backend.gather(window.rows, window.order, batches.start, batches.rows)
            if fragments:
                table = self._backend.concatenate([*fragments, table], 0, sum(batches.sizes))
            return self._finish(table, batches)

    def fragment(self, batches: BlockPlan, window: JoinedWindow) -> TensorTable:
        """Gathers rows for a batch that a later window completes."""
        with self._timing("gather"), self.device.filling():
            return self._backend.gather(window.rows, window.order, batches.start, batches.rows)

    def take(self, take_rows: Callable[[], TensorTable], batches: BlockPlan) -> Block:
        """Builds a block of rows that a reader gathers itself, on the host."""
        with self._timing("gather"):
            return self._finish(take_rows(), batches)

    def copy_host_table(self, table: TensorTable, batches: BlockPlan) -> Block:
        """Builds a block of all the rows of a table on the host, in their order."""
        piece = self.read(iter([table]))
        return self.copy(batches._replace(start=0, rows=table.num_rows), 0, piece)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """A context for decoding that is done outside `read` and `stage`."""
        with self.device.reading(), self._timing("decode"):
            yield

    def _decode(self, tables: Iterator[AnyTable]) -> AnyTable:
        with self._timing("decode"):
            return next(tables)

    def _finish(self, table: TensorTable, batches: BlockPlan) -> Block:
        """Transforms a block's rows, cuts them into batches, and prepares them for delivery."""
        plan = self._plan
        sizes = batches.sizes
        if self._transforms.steps:
            with self._timing("transform"):
                # A resumed block is transformed whole, to come out as in an uninterrupted run.
                batches_taken = max(plan.steps_taken - batches.step, 0)
                rows_taken = sum(sizes[:batches_taken])
                purpose = (plan.seed, plan.epoch, "block", len(plan.legs), plan.rank, batches.step)
                table = self._transforms.apply(
                    table, purpose, rows_taken, self._backend, self.device.ordinal
                )
                sizes = sizes[batches_taken:]
        block = self._layout.cut(table, self._transforms.schema, sizes, self.device)
        return self.delivery.prepare(block, self.device.cutter)
