"""Kernels that cut a block's gathered lists into batches. They check nothing."""

from __future__ import annotations

from numba import int64

from gpuloader._kernels.compiler import kernel
from gpuloader._kernels.intrinsics import array_at, copy_bytes
from gpuloader._kernels.records import Int64s, Matrices, Matrix, Paddings

_NUM_ITEMS, _MIN_LENGTH, _MAX_LENGTH = range(3)  # the matrices of a summary


@kernel
def restart_offsets(offsets: Int64s, bounds: Matrix, outs: Int64s, summary: Matrices) -> None:
    """Give each batch of each column offsets of its own, which start at 0.

    `offsets` and `outs` have an address for each column. `bounds` has, by column, the first list of
    each batch and then the end. `summary` gets three matrices by column and batch: the number of
    items, and the lengths of the shortest and the longest list.

    The caller must ensure that each output has room for an offset for each list, and one more for
    each batch.
    """
    num_batches = bounds.shape[1] - 1
    for column in range(len(offsets)):
        for batch in range(num_batches):
            first_list = bounds[column, batch]
            num_lists = bounds[column, batch + 1] - first_list
            source = array_at(offsets[column] + first_list * 8, num_lists + 1, int64)
            target = array_at(outs[column] + (first_list + batch) * 8, num_lists + 1, int64)
            starts, stops = source[:-1], source[1:]
            first_offset = source[0]
            for i in range(num_lists + 1):
                target[i] = source[i] - first_offset

            first_length = (stops[0] - first_offset) if num_lists else 0
            min_length = max_length = first_length
            for i in range(num_lists):
                min_length = min(min_length, stops[i] - starts[i])
                max_length = max(max_length, stops[i] - starts[i])
            summary[_NUM_ITEMS, column, batch] = target[num_lists]
            summary[_MIN_LENGTH, column, batch] = min_length
            summary[_MAX_LENGTH, column, batch] = max_length


@kernel
def pad(columns: Paddings, bounds: Int64s, widths: Matrix, grid_starts: Matrix) -> None:
    """Fill each batch's grid with padding, and copy each list to its row there.

    `bounds` has the first row of each batch and then the end. `widths` and `grid_starts` go by
    column and batch; the latter has the first item of each grid and then the end.

    The caller must ensure that no list is longer than its grid's width, and that each output has
    room for all its grids, rounded up to eight bytes.
    """
    for index in range(len(columns)):
        column = columns[index]
        num_batches = len(bounds) - 1
        item_bytes = column.item_bytes
        fill = column.fill
        offsets = array_at(column.offsets, bounds[num_batches] + 1, int64)
        out_bytes = grid_starts[index, num_batches] * item_bytes
        out_words = array_at(column.out, (out_bytes + 7) >> 3, int64)
        for i in range(len(out_words)):
            out_words[i] = fill

        for batch in range(num_batches):
            target = column.out + grid_starts[index, batch] * item_bytes
            row_bytes = widths[index, batch] * item_bytes
            for row in range(bounds[batch], bounds[batch + 1]):
                list_bytes = (offsets[row + 1] - offsets[row]) * item_bytes
                left_padding = (row_bytes - list_bytes) if column.is_left else 0
                source = column.values + offsets[row] * item_bytes
                copy_bytes(target + left_padding, source, list_bytes)
                target += row_bytes


@kernel
def copy_runs(sources: Int64s, targets: Int64s, sizes: Int64s) -> None:
    """Copy `sizes[i]` bytes from address `sources[i]` to `targets[i]`, for each `i`.

    The caller must ensure that each range lies in a buffer, and does not overlap its copy.
    """
    for index in range(len(sizes)):
        copy_bytes(targets[index], sources[index], sizes[index])
