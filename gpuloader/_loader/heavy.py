"""Blocks from rows that weigh far more than their metadata says, within the memory bound.

The order is fixed, so such a window cannot be made smaller. It is read once to weigh its rows, and
then once more for each run of batches that fits in memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from gpuloader._base.allowance import Allowance, TooHeavyError
from gpuloader._base.workers import no_background
from gpuloader._dataset.readers import Reader
from gpuloader._loader.block import Block
from gpuloader._loader.builder import BlockBuilder
from gpuloader._plan import BlockPlan, Plan, Slice, Window
from gpuloader._plan.budget import Budget
from gpuloader._table import Array, TensorTable
from gpuloader._table.rows import concat, take, take_from, to_plain
from gpuloader._table.rows.order import permuted
from gpuloader._table.weights import row_bytes

_RESIZING = 8  # by this factor, pieces shrink when they are too heavy, and grow when they are light


class _RowSpan(NamedTuple):
    """A slice, and the position of its first row among all the plan's slices."""

    position: int
    slice_: Slice


class _Wanted(NamedTuple):
    """Some batches, the positions of their rows, and what those weigh."""

    batches: BlockPlan
    positions: Array
    nbytes: float


class HeavyWindows:
    """It reads without the help of other threads, so that only one piece is in memory at a time."""

    def __init__(self, reader: Reader, budget: Budget, builder: BlockBuilder) -> None:
        self.reader, self._budget, self._builder = reader, budget, builder
        self._piece_rows = math.inf
        self.passes = 0  # over the latest window

    def blocks(self, plan: Plan) -> Iterator[Block]:
        """The plan's first blocks: a window's worth, less any batch that a later window ends."""
        windows = self._first_windows(plan)
        stretches = _stretches(plan, windows[0].start, windows[-1].stop)
        fragments: list[TensorTable] = []
        for run in self._runs(list(self._wanted(windows, stretches, plan.legs[-1].steps))):
            for wanted, table in zip(run, self._tables(run, stretches), strict=True):
                fragments.append(table)
                del table
                if wanted.batches.sizes:
                    yield self._builder.of_table(concat(_emptied(fragments)), wanted.batches)

    def _first_windows(self, plan: Plan) -> list[Window]:
        windows: list[Window] = []
        has_batch = False
        for window in plan.windows():
            blocks = list(window.blocks)
            windows.append(window._replace(blocks=iter(blocks)))
            has_batch |= any(batches.sizes for batches in blocks)
            if has_batch and (plan.shuffle or window.stop >= self._budget.window_rows):
                break
        return windows

    def _wanted(
        self, windows: list[Window], stretches: list[_RowSpan], steps_done: int
    ) -> Iterator[_Wanted]:
        bucketing, weights, lengths = self._builder.bucketing, [], []
        for _, piece in chain.from_iterable(map(self._pieces, stretches)):
            weights.append(row_bytes(piece).astype(np.float32))
            lengths += [bucketing.lengths(piece)] if bucketing else []
            del piece
        all_weights, first = np.concatenate(weights), windows[0].start
        for window in windows:
            if window.order is None:
                order = np.arange(window.stop - window.start)
            elif bucketing:
                own = np.concatenate(lengths)[window.start - first : window.stop - first]
                order = bucketing.order(own, window.order, window.first_sizes)
            else:
                order = permuted(window.order, 0, window.order.size)
            for batches in window.blocks:
                rows = order[batches.start : batches.start + batches.rows].astype(np.int64)
                block = _Wanted(batches, rows + window.start, 0)
                yield from self._cut(block, all_weights[block.positions - first], steps_done)

    def _cut(self, block: _Wanted, weights: Array, steps_done: int) -> Iterator[_Wanted]:
        """Into lighter blocks, unless random transforms must see this one whole."""
        batches, first, start, nbytes = block.batches, 0, 0, 0.0
        if not self._builder.may_cut_blocks or sum(batches.sizes) != batches.rows:
            yield block._replace(nbytes=float(weights.sum()))
            return
        ends = np.cumsum(batches.sizes).tolist()
        for index, (size, stop) in enumerate(zip(batches.sizes, ends, strict=True)):
            nbytes += float(weights[stop - size : stop].sum())
            if nbytes >= self._budget.heavy_block_bytes or stop == batches.rows:
                sizes, step = batches.sizes[first : index + 1], batches.step + first
                if step + len(sizes) > steps_done:
                    part = BlockPlan(0, stop - start, sizes, step)
                    yield _Wanted(part, block.positions[start:stop], nbytes)
                first, start, nbytes = index + 1, stop, 0

    def _runs(self, blocks: list[_Wanted]) -> list[list[_Wanted]]:
        """Those that fit in memory together."""
        runs: list[list[_Wanted]] = []
        room = 0.0
        for block in blocks:
            if not runs or block.nbytes > room:
                runs.append([])
                room = self._budget.heavy_run_bytes
            runs[-1].append(block)
            room -= block.nbytes
        self.passes = len(runs) + 1
        return runs

    def _tables(self, run: list[_Wanted], stretches: list[_RowSpan]) -> Iterator[TensorTable]:
        """For each block, its rows in their order."""
        positions = np.sort(np.concatenate([block.positions for block in run]))
        tables = []
        for position, (partition, start, stop) in stretches:
            own = _between(positions, position, position + stop - start)
            if not len(own):
                continue
            lowest, highest, shift = int(own[0]), int(own[-1]), start - position
            needed = _RowSpan(lowest, Slice(partition, lowest + shift, highest + 1 + shift))
            for first, piece in self._pieces(needed):
                if len(rows := _between(positions, first, first + piece.num_rows)):
                    tables.append(take(piece, rows - first))
                del piece
        firsts = np.cumsum([0, *(table.num_rows for table in tables)])
        for block in run:
            places = positions.searchsorted(block.positions)
            which = firsts.searchsorted(places, "right") - 1
            yield to_plain(take_from(tables, which, places - firsts[which]))

    def _pieces(self, stretch: _RowSpan) -> Iterator[tuple[int, TensorTable]]:
        """Each with its position. Their size follows the weight of the rows."""
        position, (partition, start, stop) = stretch
        most_rows, light_bytes = self._budget.piece_rows(partition), self._budget.heavy_piece_bytes
        while start < stop:
            self._piece_rows = piece_rows = int(min(self._piece_rows, most_rows))
            pieces = self.reader.read(Slice(partition, start, stop), piece_rows, no_background)
            allowance = Allowance(light_bytes if piece_rows > 1 else math.inf)
            while start < stop and self._piece_rows == piece_rows:
                try:
                    with allowance.decoding(None), self._builder.decoding():
                        piece = [to_plain(next(pieces))._on_host()]
                except TooHeavyError:
                    self._piece_rows = max(min(piece_rows, stop - start) // _RESIZING, 1)
                    break
                rows, nbytes = piece[0].num_rows, piece[0].nbytes
                if rows == piece_rows and nbytes < light_bytes / _RESIZING**2:
                    self._piece_rows = min(piece_rows * _RESIZING, most_rows)
                elif nbytes > 2 * light_bytes:  # Arrow claims nothing beforehand
                    self._piece_rows = max(rows // _RESIZING, 1)
                yield position, piece.pop()
                position, start = position + rows, start + rows


def _stretches(plan: Plan, start: int, stop: int) -> list[_RowSpan]:
    """Those positions of the plan's slices."""
    stretches, position = [], 0
    for partition, first, end in plan.slices():
        skipped, kept = max(start - position, 0), min(stop - position, end - first)
        if skipped < kept:
            slice_ = Slice(partition, first + skipped, first + kept)
            stretches.append(_RowSpan(position + skipped, slice_))
        position += end - first
        if position >= stop:
            break
    return stretches


def _between(rising: Array, start: int, stop: int) -> Array:
    return rising[rising.searchsorted(start) : rising.searchsorted(stop)]


def _emptied(tables: list[TensorTable]) -> Sequence[TensorTable]:
    taken = tables.copy()
    tables.clear()
    return taken
