"""The work of a pass, with a method for each kind of task. They run on the background threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gpuloader._base.stats import Clock
from gpuloader._devices import Device, Order
from gpuloader._loader.block import Block
from gpuloader._loader.bucketing import Bucketing
from gpuloader._loader.delivery import Delivery
from gpuloader._loader.layout import Layout
from gpuloader._loader.transforming import Transforms
from gpuloader._plan import BlockPlan, Permutation, Plan
from gpuloader._table import Array, TensorTable


class StagedPiece(NamedTuple):
    rows: object  # in the backend's own form
    lengths: Array | None  # of the lists that rows are bucketed by


class JoinedWindow(NamedTuple):
    rows: object  # in the backend's own form
    order: Order


class BlockBuilder:
    """In order, blocks come by `read` and `copy`; shuffled, by `stage`, `join` and `gather`."""

    def __init__(
        self,
        plan: Plan,
        device: Device,
        layout: Layout,
        transforms: Transforms,
        bucketing: Bucketing | None,
        delivery: Delivery,
    ) -> None:
        self.device, self.clock = device, Clock(device.nvtx)
        self.takes_tables = device.ordinal is None and not bucketing
        self._backend = device.backend
        self._timing = self.clock.timing
        self._uploading = "gather" if device.ordinal is None else "transfer"
        self._plan = plan
        self._layout = layout
        self._transforms = transforms
        self.bucketing, self.delivery = bucketing, delivery
        self.may_cut_blocks = not any(step.is_random for step in transforms.steps)

    def read(self, tables: Iterator[TensorTable], *_previous: object) -> TensorTable:
        """The next piece, on the device."""
        with self._timing(self._uploading), self.device.reading():
            return self.device.upload(self._decode(tables))

    def stage(self, tables: Iterator[TensorTable], *_previous: object) -> StagedPiece:
        """The next piece, on the device and ready for a shuffle."""
        with self._timing(self._uploading), self.device.reading():
            table = self._decode(tables)
            lengths = self.bucketing.lengths(table) if self.bucketing else None
            table = self.device.upload(table)
            with self._timing("gather"):
                return StagedPiece(self._backend.stage(table), lengths)

    def copy(self, batches: BlockPlan, skip: int, *pieces: TensorTable) -> Block:
        with self._timing("gather"), self.device.filling():
            table = self._backend.concatenate(pieces, skip + batches.start, batches.rows)
            return self._finish(table, batches)

    def join(
        self, skip: int, order: Permutation, sizes: list[int], *pieces: StagedPiece
    ) -> JoinedWindow:
        with self._timing("gather"), self.device.filling():
            staged, lengths = zip(*pieces, strict=True)
            rows = self._backend.join(staged, skip)
            if self.bucketing:
                return JoinedWindow(
                    rows, self.bucketing.order(np.concatenate(lengths)[skip:], order, sizes)
                )
            return JoinedWindow(rows, order)

    def join_runs(self, runs: list[range], order: Any, piece: StagedPiece) -> JoinedWindow:
        """A window of stretches of one piece, which stay where they are.

        Only a GPU's backend has this, and it takes an `order` of None for the rows as they lie.
        """
        with self._timing("gather"), self.device.filling():
            backend: Any = self._backend
            return JoinedWindow(backend.join_runs(piece.rows, runs), order)

    def gather(self, batches: BlockPlan, window: JoinedWindow, *fragments: TensorTable) -> Block:
        with self._timing("gather"), self.device.filling():
            table = self._backend.gather(window.rows, window.order, batches.start, batches.rows)
            if fragments:
                table = self._backend.concatenate([*fragments, table], 0, sum(batches.sizes))
            return self._finish(table, batches)

    def fragment(self, batches: BlockPlan, window: JoinedWindow) -> TensorTable:
        """Rows for a batch that a later window completes."""
        with self._timing("gather"), self.device.filling():
            return self._backend.gather(window.rows, window.order, batches.start, batches.rows)

    def take(self, take: Callable[[], TensorTable], batches: BlockPlan) -> Block:
        """If it `takes_tables`: a block of rows that a reader has gathered itself."""
        with self._timing("gather"):
            return self._finish(take(), batches)

    def of_table(self, table: TensorTable, batches: BlockPlan) -> Block:
        """A block of rows that are in their order already, on the host."""
        return self.copy(
            batches._replace(start=0, rows=table.num_rows), 0, self.read(iter([table]))
        )

    @contextmanager
    def decoding(self) -> Iterator[None]:
        with self.device.reading(), self._timing("decode"):
            yield

    def _decode(self, tables: Iterator[TensorTable]) -> TensorTable:
        with self._timing("decode"):
            return next(tables)

    def _finish(self, table: TensorTable, batches: BlockPlan) -> Block:
        plan, sizes = self._plan, batches.sizes
        if self._transforms.steps:
            with self._timing("transform"):
                # A resumed block is transformed whole, to come out as in the unbroken run.
                done = max(plan.legs[-1].steps - batches.step, 0)
                purpose = plan.seed, plan.epoch, "block", len(plan.legs), plan.rank, batches.step
                table = self._transforms.apply(
                    table, purpose, sum(sizes[:done]), self._backend, self.device.ordinal
                )
                sizes = sizes[done:]
        block = self._layout.cut(table, self._transforms.schema, sizes, self.device)
        return self.delivery.prepare(block, self.device.cutter)
