"""The work of a pass, a method for each kind of task. They run on the background threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpuloader._base.stats import Clock
from gpuloader._loader.block import Block
from gpuloader._loader.bucketing import Bucketing
from gpuloader._loader.gatherer import Gatherer
from gpuloader._loader.layout import Layout
from gpuloader._loader.transforming import Transforms
from gpuloader._plan import Batches, Permutation, Plan
from gpuloader._table import TensorTable


class Filler:
    """In order, blocks come by `decode` and `copy`; shuffled, by `decode`, `join` and `gather`."""

    def __init__(
        self,
        plan: Plan,
        gatherer: Gatherer,
        layout: Layout,
        transforms: Transforms,
        bucketing: Bucketing | None,
    ) -> None:
        self.device, self.clock = gatherer.device, Clock(gatherer.device.nvtx)
        self.takes_tables = gatherer.ordinal is None and not bucketing
        self._timing = self.clock.timing
        self._uploading = "gather" if gatherer.ordinal is None else "transfer"
        self._plan = plan
        self._gatherer = gatherer
        self._layout = layout
        self._transforms = transforms
        self._bucketing = bucketing

    def decode(self, tables: Iterator[TensorTable], *_previous: Any) -> Any:
        """The next piece, on the device."""
        with self._timing(self._uploading), self.device.reading():
            with self._timing("decode"):
                table = next(tables)
            lengths = self._bucketing.lengths(table) if self._bucketing else None
            piece = self._gatherer.upload(table)
        with self._timing("gather"):
            return (self._gatherer.stage(piece), lengths) if self._plan.shuffle else piece

    def copy(self, batches: Batches, skip: int, *pieces: Any) -> Block:
        with self.device.filling():
            with self._timing("gather"):
                rows = self._gatherer.concatenate(pieces, skip + batches.start, batches.rows)
            return self._finished(self._gatherer.whole(rows), batches)

    def join(self, skip: int, order: Permutation, sizes: list[int], *decoded: Any) -> Any:
        """A window, and the order of its rows."""
        with self._timing("gather"), self.device.filling():
            staged, lengths = zip(*decoded, strict=True)
            window = self._gatherer.join(staged, skip)
            if self._bucketing:
                return window, self._bucketing.order(np.concatenate(lengths)[skip:], order, sizes)
            return window, order

    def gather(self, batches: Batches, joined: Any, *fragments: Any) -> Block:
        with self.device.filling():
            with self._timing("gather"):
                window, order = joined
                rows = self._gatherer.gather(window, order, batches.start, batches.rows)
                if fragments:
                    rows = self._gatherer.concatenate([*fragments, rows], 0, sum(batches.sizes))
            return self._finished(self._gatherer.whole(rows), batches)

    def fragment(self, batches: Batches, joined: Any) -> Any:
        """Rows for a batch that a later window completes."""
        with self._timing("gather"), self.device.filling():
            window, order = joined
            return self._gatherer.gather(window, order, batches.start, batches.rows)

    def take(self, take: Callable[[], TensorTable], batches: Batches) -> Block:
        """If it `takes_tables`: a block of rows that a reader has gathered itself."""
        with self._timing("gather"):
            table = take()
        return self._finished(table, batches)

    def _finished(self, table: TensorTable, batches: Batches) -> Block:
        plan, gatherer, sizes = self._plan, self._gatherer, batches.sizes
        if self._transforms.steps:
            with self._timing("transform"):
                # A resumed block is transformed whole, to come out as in the unbroken run.
                done = max(plan.legs[-1].steps - batches.step, 0)
                purpose = plan.seed, plan.epoch, "block", len(plan.legs), plan.rank, batches.step
                place = self.device.backend, gatherer.ordinal
                table = self._transforms.apply(table, purpose, sum(sizes[:done]), *place)
                sizes = sizes[done:]
        with self._timing("gather"):
            return self._layout.cut(table, self._transforms.schema, sizes, gatherer)
