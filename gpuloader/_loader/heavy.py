"""Builds blocks within the memory bound, from rows that weigh far more than their metadata says.

The order is fixed, so such a window cannot be made smaller. It is read once to weigh its rows, and
then once more for each group of blocks that fits in memory.

A **position** here counts rows through the plan's slices, laid end to end.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from gpuloader._base.allowance import Allowance, AllowanceExceededError
from gpuloader._base.workers import no_background
from gpuloader._dataset.readers import Reader
from gpuloader._loader.block import Block
from gpuloader._loader.builder import BlockBuilder
from gpuloader._plan import BlockPlan, Plan, Slice, Window
from gpuloader._plan.budget import Budget
from gpuloader._table import Array, TensorTable
from gpuloader._table.rows import concat, take, take_from, to_plain
from gpuloader._table.rows.order import permutation_rows
from gpuloader._table.weights import row_bytes

# Pieces shrink by this factor when they are too heavy, and grow by it when they are light.
_RESIZE_FACTOR = 8


class _PositionedSlice(NamedTuple):
    """A slice, and the position of its first row."""

    position: int
    slice_: Slice


class _WeighedBlock(NamedTuple):
    """The plan of a block or a fragment, the positions of its rows, and what those weigh."""

    batches: BlockPlan
    positions: Array
    nbytes: float


class HeavyWindows:
    """Builds the blocks of windows that are too heavy to hold.

    It reads without the help of other threads, so that only one piece is in memory at a time.

    Attributes:
        times_decoded: How often the latest window is read.
    """

    def __init__(self, reader: Reader, budget: Budget, builder: BlockBuilder) -> None:
        self.reader = reader
        self.times_decoded = 0
        self._budget = budget
        self._builder = builder
        self._piece_rows = math.inf

    def blocks(self, plan: Plan) -> Iterator[Block]:
        """Yields a window's worth of the plan's blocks, less any batch that a later window ends."""
        windows = self._first_windows(plan)
        slices = _slices_between(plan, windows[0].start, windows[-1].stop)
        groups = self._group_to_fit(list(self._weigh_blocks(windows, slices, plan.steps_taken)))
        self.times_decoded = 1 + len(groups)
        fragments: list[TensorTable] = []
        for group in groups:
            for block, table in zip(group, self._read_group(group, slices), strict=True):
                fragments.append(table)
                del table
                if block.batches.sizes:
                    # No variable holds the rows, so they are freed while this is suspended.
                    yield self._builder.copy_host_table(concat(_drain(fragments)), block.batches)

    def _first_windows(self, plan: Plan) -> list[Window]:
        """Returns enough windows to complete a batch and, in order, to have `window_rows` rows."""
        windows: list[Window] = []
        has_batch = False
        for window in plan.windows():
            blocks = list(window.blocks)
            windows.append(window._replace(blocks=iter(blocks)))
            has_batch = has_batch or any(batches.sizes for batches in blocks)
            if has_batch and (plan.shuffle or window.stop >= self._budget.window_rows):
                break
        return windows

    def _weigh_blocks(
        self, windows: list[Window], slices: list[_PositionedSlice], steps_taken: int
    ) -> Iterator[_WeighedBlock]:
        """Reads the windows once, and yields their blocks, split up where they are too heavy."""
        bucketing = self._builder.bucketing
        piece_weights = []
        piece_lengths = []
        for _, piece in chain.from_iterable(map(self._read_pieces, slices)):
            piece_weights.append(row_bytes(piece).astype(np.float32))
            if bucketing:
                piece_lengths.append(bucketing.lengths(piece))
            del piece
        weights = np.concatenate(piece_weights)

        first_position = windows[0].start
        for window in windows:
            if window.order is None:
                order = np.arange(window.stop - window.start)
            elif bucketing:
                window_rows = slice(window.start - first_position, window.stop - first_position)
                lengths = np.concatenate(piece_lengths)[window_rows]
                order = bucketing.order(lengths, window.order, window.first_leg_sizes)
            else:
                order = permutation_rows(window.order, 0, window.order.size)
            for batches in window.blocks:
                rows = order[batches.start : batches.start + batches.rows].astype(np.int64)
                positions = rows + window.start
                block_weights = weights[positions - first_position]
                yield from self._split_block(batches, positions, block_weights, steps_taken)

    def _split_block(
        self, batches: BlockPlan, positions: Array, weights: Array, steps_taken: int
    ) -> Iterator[_WeighedBlock]:
        """Splits a block into lighter ones, unless a random transform must see it whole."""
        has_whole_batches = sum(batches.sizes) == batches.rows
        if not (self._builder.may_split_blocks and has_whole_batches):
            yield _WeighedBlock(batches, positions, float(weights.sum()))
            return

        # The lighter block that is being collected.
        step = batches.step
        start = stop = 0
        sizes: list[int] = []
        nbytes = 0.0
        for size in batches.sizes:
            nbytes += float(weights[stop : stop + size].sum())
            sizes.append(size)
            stop += size
            if nbytes >= self._budget.heavy_block_bytes or stop == batches.rows:
                if step + len(sizes) > steps_taken:
                    lighter = BlockPlan(0, stop - start, sizes, step)
                    yield _WeighedBlock(lighter, positions[start:stop], nbytes)
                step += len(sizes)
                start = stop
                sizes = []
                nbytes = 0.0

    def _group_to_fit(self, blocks: list[_WeighedBlock]) -> list[list[_WeighedBlock]]:
        """Groups consecutive blocks that fit in memory together."""
        groups: list[list[_WeighedBlock]] = []
        free_bytes = 0.0
        for block in blocks:
            if not groups or block.nbytes > free_bytes:
                groups.append([])
                free_bytes = self._budget.heavy_group_bytes
            groups[-1].append(block)
            free_bytes -= block.nbytes
        return groups

    def _read_group(
        self, group: list[_WeighedBlock], slices: list[_PositionedSlice]
    ) -> Iterator[TensorTable]:
        """Reads the slices once, and yields each block's rows in their order."""
        positions = np.sort(np.concatenate([block.positions for block in group]))
        tables = self._take_rows(positions, slices)
        table_starts = np.cumsum([0, *(table.num_rows for table in tables)])
        for block in group:
            rows = positions.searchsorted(block.positions)  # in the tables, end to end
            table_indices = table_starts.searchsorted(rows, "right") - 1
            yield to_plain(take_from(tables, table_indices, rows - table_starts[table_indices]))

    def _take_rows(self, positions: Array, slices: list[_PositionedSlice]) -> list[TensorTable]:
        """Returns the rows at the sorted `positions`, in one table for each piece that has some."""
        tables = []
        for position, (partition, start, stop) in slices:
            wanted = _values_between(positions, position, position + stop - start)
            if not len(wanted):
                continue
            lowest = int(wanted[0])
            highest = int(wanted[-1])
            to_partition = start - position
            needed = Slice(partition, lowest + to_partition, highest + 1 + to_partition)
            for piece_start, piece in self._read_pieces(_PositionedSlice(lowest, needed)):
                in_piece = _values_between(positions, piece_start, piece_start + piece.num_rows)
                if len(in_piece):
                    tables.append(take(piece, in_piece - piece_start))
                del piece
        return tables

    def _read_pieces(self, positioned: _PositionedSlice) -> Iterator[tuple[int, TensorTable]]:
        """Yields a slice's pieces on the host, each after its position.

        The size of the pieces follows the weight of the rows. When it changes, the rest of the
        slice is opened again.
        """
        position = positioned.position
        partition, start, stop = positioned.slice_
        max_rows = self._budget.piece_rows(partition)
        max_bytes = self._budget.heavy_piece_bytes
        while start < stop:
            piece_rows = int(min(self._piece_rows, max_rows))
            self._piece_rows = piece_rows
            pieces = self.reader.read(Slice(partition, start, stop), piece_rows, no_background)
            allowance = Allowance(max_bytes if piece_rows > 1 else math.inf)
            while start < stop and self._piece_rows == piece_rows:
                try:
                    with allowance.decoding(None), self._builder.decoding():
                        # In a list, so that it can be yielded without staying alive here.
                        holder = [to_plain(next(pieces))._on_host()]
                except AllowanceExceededError:
                    self._piece_rows = max(min(piece_rows, stop - start) // _RESIZE_FACTOR, 1)
                    break
                rows = holder[0].num_rows
                self._adapt_piece_rows(rows, holder[0].nbytes, max_rows)
                yield position, holder.pop()
                position += rows
                start += rows

    def _adapt_piece_rows(self, rows: int, nbytes: int, max_rows: int) -> None:
        """Chooses the size of the next piece, from the rows and bytes of the latest."""
        max_bytes = self._budget.heavy_piece_bytes
        if rows == self._piece_rows and nbytes < max_bytes / _RESIZE_FACTOR**2:
            self._piece_rows = min(rows * _RESIZE_FACTOR, max_rows)
        elif nbytes > 2 * max_bytes:  # Arrow's decoder does not ask the allowance beforehand
            self._piece_rows = max(rows // _RESIZE_FACTOR, 1)


def _slices_between(plan: Plan, start: int, stop: int) -> list[_PositionedSlice]:
    """Returns the plan's slices, trimmed to the positions from `start` up to `stop`."""
    slices = []
    position = 0
    for slice_ in plan.slices():
        rows = slice_.stop - slice_.start
        begin = max(start - position, 0)
        end = min(stop - position, rows)
        if begin < end:
            trimmed = Slice(slice_.partition, slice_.start + begin, slice_.start + end)
            slices.append(_PositionedSlice(position + begin, trimmed))
        position += rows
        if position >= stop:
            break
    return slices


def _values_between(sorted_values: Array, start: int, stop: int) -> Array:
    return sorted_values[sorted_values.searchsorted(start) : sorted_values.searchsorted(stop)]


def _drain(tables: list[TensorTable]) -> list[TensorTable]:
    """Empties the list, and returns what it had."""
    drained = tables.copy()
    tables.clear()
    return drained
