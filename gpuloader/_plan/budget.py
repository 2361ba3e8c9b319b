"""Divides `buffer_bytes` among windows, pieces and blocks.

    1/4   the window being handed out
    1/4   the next window
    1/8   the two pieces that reach over the ends of those windows
    1/8   blocks that are being filled or waiting
    1/4   blocks that the loop is using, and scratch space for decoding

Lanes leave no piece reaching over a window's end, and need little scratch space. So they may keep
up to 1/4 between slices: decoded partitions, where a source cannot give a slice by itself, or else
Parquet's dictionaries. Where lanes must keep more, the windows are made **narrow**: they get 1/16
each, and what is kept gets 5/8.

A window of all the data has no next one, so it may take 1/2. A table that is on a GPU already needs
no pieces or windows, so its blocks get the whole buffer.

All sizes are worked out from metadata. The windows decide the order of the rows, so they must not
depend on the thread count, the framework or free memory.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpuloader._plan.random import Permutation

# Enough to make the cost per block vanish; more would only delay the first batch.
_MAX_BLOCK_STEPS = 2048
# Padding is not in the metadata. It makes uneven lists about this many times larger.
PADDING_GROWTH = 8
# Finding a shuffled row takes this much scratch space, more than a narrow row itself.
_SCRATCH_BYTES_PER_ROW = 16
# Keeps the items of a piece's lists within 32-bit offsets.
_MAX_PIECE_BYTES = 1 << 30
# Decoding in pieces keeps a reader open for each column. In a table of more columns than this,
# those readers can take more memory than the whole partition.
_WIDE_TABLE_COLUMNS = 256
_COLUMN_READER_BYTES = 1 << 16
# The size of a task that decodes several small partitions.
_MIN_TASK_BYTES = 1 << 20
_MAX_TASK_BYTES = 16 << 20
# Tasks grow from this, so that the first batch does not wait for hundreds of files.
_FIRST_TASK_BYTES = 1 << 20
_TASKS_PER_THREAD = 4
_PARTITIONS_PER_WINDOW = 64
_MIN_PARTITION_ROWS = 16
_SLICES_TASK_BYTES = 32 << 20
_MIN_KEEP_BYTES = 4 << 20
# Rows may always weigh this much more than expected. The constant in the memory bound covers it.
_FREE_EXCESS_BYTES = 32 << 20


class Budget:
    """The sizes of windows, pieces, tasks and blocks for one set of partitions.

    Args:
        held_share: The fraction of `partition_bytes` that the rows take up in a window.

    Attributes:
        typical_rows: The expected size of the partition that a random row is in.
        window_steps, window_rows: The most batches, and rows, in a window.
        piece_bytes: The most to decode at once.
        first_task_bytes: The limit of the first task that decodes several partitions.
        slices_task_bytes: The limit of a task that decodes several slices of one partition.
        keep_bytes: The most that a reader may keep between the slices of a partition.
        excess_bytes: How much more the pieces in memory may weigh than their metadata says.
        heavy_group_bytes, heavy_piece_bytes, heavy_block_bytes: The limits for a window that goes
            beyond `excess_bytes`, and is then read with nothing else in memory.
    """

    def __init__(
        self,
        buffer_bytes: int,
        batch_size: int,
        partition_rows: Sequence[int],
        partition_bytes: NDArray[np.int64],
        columns: int,
        held_share: float = 1,
    ) -> None:
        self._buffer_bytes = buffer_bytes
        self._batch_size = batch_size
        self._columns = columns
        self._held_share = held_share

        rows = np.maximum(np.array(partition_rows, np.int64), 1)
        self._partition_rows = rows
        self._partition_bytes = partition_bytes
        self._row_bytes = partition_bytes / rows
        self.typical_rows = float(np.average(rows, weights=rows)) if len(rows) else 1.0

        # Running totals over the partitions that are not empty, those with the heaviest rows first.
        heaviest_first = np.argsort(-self._row_bytes, kind="stable")
        heaviest_first = heaviest_first[: np.count_nonzero(partition_bytes)]
        self._cumulative_rows = np.cumsum([0, *rows[heaviest_first].tolist()])
        self._cumulative_bytes = np.cumsum([0, *partition_bytes[heaviest_first].tolist()])
        self._total_rows = int(self._cumulative_rows[-1])
        self._total_bytes = int(self._cumulative_bytes[-1])

        window_bytes = int(buffer_bytes // 4 / held_share)
        max_window_rows = min(self._rows_that_fit(window_bytes), Permutation.MAX_SIZE)
        self.window_steps = self._steps_that_fit(max_window_rows)
        self.window_rows = self.window_steps * batch_size

        self.piece_bytes = min(max(buffer_bytes // 16, 1), _MAX_PIECE_BYTES)
        self.first_task_bytes = _FIRST_TASK_BYTES
        self.slices_task_bytes = min(_SLICES_TASK_BYTES, self.piece_bytes)
        self._has_large_tasks = False
        self.keep_bytes = max(buffer_bytes // 4, _MIN_KEEP_BYTES)

        self._block_bytes = buffer_bytes // 64
        self._blocks_ahead_bytes = buffer_bytes // 8
        self.has_large_blocks = False

        self.excess_bytes = buffer_bytes // 4 + _FREE_EXCESS_BYTES
        self.heavy_group_bytes = buffer_bytes // 2 + _FREE_EXCESS_BYTES
        self.heavy_piece_bytes = self.piece_bytes // 2 + _FREE_EXCESS_BYTES // 4
        self.heavy_block_bytes = buffer_bytes // 64

    def with_narrow_windows(self) -> Budget:
        """Returns a copy with windows a quarter as large. What they save goes to `keep_bytes`."""
        budget = copy.copy(self)
        budget.window_steps = max(self.window_steps // 4, 1)
        budget.window_rows = budget.window_steps * self._batch_size
        saved_fraction = 1 - budget.window_rows / self.window_rows
        budget.keep_bytes += int(saved_fraction * self._buffer_bytes / 2)  # of two windows
        return budget

    def with_large_blocks(self) -> Budget:
        """Returns a copy in which blocks get the whole buffer.

        A GPU fills a small block so fast that the Python code around it would take the time.
        """
        budget = copy.copy(self)
        budget.has_large_blocks = True
        budget._block_bytes = self._buffer_bytes // 9  # leaves room for offsets and alignment
        budget._blocks_ahead_bytes = 3 * self._buffer_bytes // 8
        return budget

    def with_large_tasks(self) -> Budget:
        """Returns a copy in which every task may decode a whole piece.

        A call to cuDF takes about as long for a few rows as for a whole piece.
        """
        budget = copy.copy(self)
        budget._has_large_tasks = True
        budget.first_task_bytes = self.piece_bytes
        return budget

    def fits_as_one_window(self) -> bool:
        """Returns whether all rows fit in a window that also takes the next window's memory."""
        fits_in_memory = self._total_bytes * self._held_share <= self._buffer_bytes // 2
        return bool(fits_in_memory and self._total_rows <= Permutation.MAX_SIZE)

    def partition_rows(self, world_size: int, mixes_partitions: bool) -> int:
        """Returns the size of partition to ask of a source that can be cut anywhere."""
        has_several_windows = world_size > 1 or self._total_rows > self.window_rows
        if mixes_partitions and has_several_windows:
            window_rows = min(self.window_rows, self._total_rows // world_size)
            return max(window_rows // _PARTITIONS_PER_WINDOW, _MIN_PARTITION_ROWS)
        return max(self._rows_that_fit(self._buffer_bytes // 64), _MIN_PARTITION_ROWS)

    def block_steps(self, padded: bool, growth: float = 1) -> int:
        """Returns the most batches in a block, whose rows will become `growth` times heavier."""
        padding_growth = PADDING_GROWTH if padded else 1
        max_bytes = int(self._block_bytes / growth / padding_growth)
        max_rows = min(self._rows_that_fit(max_bytes), max_bytes // _SCRATCH_BYTES_PER_ROW)
        return min(self._steps_that_fit(max_rows), _MAX_BLOCK_STEPS)

    def blocks_ahead(self, block_bytes: int) -> int:
        """Returns how many blocks of that size may be built ahead of the loop."""
        return max(1, self._blocks_ahead_bytes // max(block_bytes, 1))

    def task_bytes(self, threads: int) -> int:
        """Returns the most to decode in one task of several partitions. No order depends on it."""
        if self._has_large_tasks:
            return self.piece_bytes
        even_task_bytes = self._total_bytes // (_TASKS_PER_THREAD * max(threads, 1))
        return min(_MAX_TASK_BYTES, self.piece_bytes // 2, max(even_task_bytes, _MIN_TASK_BYTES))

    def expected_bytes(self, partition: int, rows: int) -> float:
        """Returns what so many rows of a partition weigh, going by its metadata."""
        return float(self._row_bytes[partition]) * rows

    def piece_rows(self, partition: int) -> int:
        """Returns the most rows of a partition to decode at once."""
        is_wide = self._columns > _WIDE_TABLE_COLUMNS
        if is_wide and self._partition_bytes[partition] < self._columns * _COLUMN_READER_BYTES:
            return int(self._partition_rows[partition])
        row_bytes = self._row_bytes[partition]
        min_rows = min(self._batch_size, _MAX_PIECE_BYTES / row_bytes)
        rows = max(self.piece_bytes / row_bytes, min_rows)
        return max(int(rows), 1)

    def _rows_that_fit(self, max_bytes: int) -> int:
        """Returns how many rows fit, even if the heaviest partitions come together."""
        return int(np.interp(max_bytes, self._cumulative_bytes, self._cumulative_rows))

    def _steps_that_fit(self, max_rows: int) -> int:
        if max_rows >= self._total_rows:
            return max_rows // self._batch_size + 1  # everything fits, a short last batch too
        return max(1, max_rows // self._batch_size)
