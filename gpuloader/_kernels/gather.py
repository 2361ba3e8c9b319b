"""Kernels that copy rows of lists and of dense columns out of pieces. They check nothing.

A random gather waits on memory, not on arithmetic, so each loop prefetches rows well before it
copies them.

`arrays` describes a table's flat arrays, and `bases` has the address of each array in each piece.
Row `i` of a gather is row `rows[i]` of piece `pieces[i]`; the caller must ensure that it exists.

A **span** packs a list's start and length into one int64, so that it can be a column of a record.
The caller must ensure that arrays are shorter than `MAX_SPAN`.

    span = (start << 32) | length
"""

from __future__ import annotations

from numba import int64, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import array_at, copy_bytes, load, move_32, prefetch, store
from gpuloader._kernels.records import CACHE_LINE_BYTES, Arrays, Int64s, Matrix, UInt32s

_LENGTH_BITS = 32  # of a span
_LENGTH_MASK = (1 << _LENGTH_BITS) - 1

_PREFETCH_DISTANCE = 48  # rows
_MAX_PREFETCH_BYTES = (
    24 * CACHE_LINE_BYTES
)  # the processor follows a longer run by itself once it has begun
_ROWS_PER_CHECK = 512  # the loop between two checks has no branch, so it vectorises
_STEP_BYTES = 32  # what `move_32` copies
_MAX_SHORT_RUN_BYTES = 4 * CACHE_LINE_BYTES
_MEMORY_PAGE_BYTES = 4096  # the least that a system maps at once


@kernel
def find_uniform_lengths(offsets: Int64s, num_rows: int, lengths: Int64s) -> None:
    """Find, for each column, the one length that all its lists have, or -1 if they differ.

    `offsets` has the address of each column's `num_rows + 1` offsets. The caller must ensure that
    there is at least one row.
    """
    for column in range(len(offsets)):
        column_offsets = array_at(offsets[column], num_rows + 1, int64)
        length = column_offsets[1] - column_offsets[0]
        differing_bits = 0
        for first in range(0, num_rows, _ROWS_PER_CHECK):
            starts = column_offsets[first : min(first + _ROWS_PER_CHECK, num_rows)]
            stops = column_offsets[first + 1 :]
            for i in range(len(starts)):
                differing_bits |= (stops[i] - starts[i]) ^ length
            if differing_bits:
                break
        lengths[column] = -1 if differing_bits else length


@kernel
def offsets_to_spans(offsets: Int64s, num_rows: int, spans: Int64s) -> None:
    """Turn each column's `num_rows + 1` offsets into `num_rows` spans.

    `offsets` and `spans` have an address for each column. The caller must ensure that the spans
    have room.
    """
    for column in range(len(offsets)):
        starts = array_at(offsets[column], num_rows, int64)
        stops = array_at(offsets[column] + 8, num_rows, int64)
        out = array_at(spans[column], num_rows, int64)
        for i in range(num_rows):
            out[i] = (starts[i] << _LENGTH_BITS) | (stops[i] - starts[i])


@kernel
def measure_rows(
    arrays: Arrays,
    bases: Matrix,
    even_lengths: Int64s,
    has_outer_spans: bool,
    pieces: UInt32s,
    rows: UInt32s,
    spans: Int64s,
    lengths: Int64s,
) -> None:
    """Find the rows' spans in each array of offsets, and the `lengths` of all the gathered arrays.

    With `has_outer_spans`, the spans of the outermost offsets are there already. `even_lengths` has
    the result of `find_uniform_lengths` for each array. The caller must ensure that `spans` has,
    for each array of offsets, the address of room for a span for each row.
    """
    num_rows = len(rows)
    for index in range(len(arrays)):
        array = arrays[index]
        piece_bases = bases[index]
        # `is_offsets` is 0 or 1, and there is one more offset than there are lists.
        lengths[index] = num_rows + array.is_offsets
        parent_spans = array_at(spans[max(array.parent, 0)], num_rows, int64)
        if array.parent >= 0:
            num_items = 0
            for i in range(num_rows):
                num_items += parent_spans[i] & _LENGTH_MASK
            lengths[index] = num_items + array.is_offsets
        if not array.is_offsets or (array.parent < 0 and has_outer_spans):
            continue

        out = array_at(spans[index], num_rows, int64)
        even_length = even_lengths[index]
        if array.parent >= 0:
            for i in range(num_rows):
                first_offset = piece_bases[pieces[i]] + (parent_spans[i] >> _LENGTH_BITS) * 8
                out[i] = _span_of_lists(first_offset, parent_spans[i] & _LENGTH_MASK)
        elif even_length >= 0:
            for i in range(num_rows):
                start = load(piece_bases[pieces[i]], int64) + rows[i] * even_length
                out[i] = (start << _LENGTH_BITS) | even_length
        else:
            for i in range(num_rows):
                ahead = uint64(min(i + _PREFETCH_DISTANCE, num_rows - 1))
                prefetch(piece_bases[pieces[ahead]] + rows[ahead] * 8)
                out[i] = _span_of_lists(piece_bases[pieces[i]] + rows[i] * 8, 1)


@subroutine
def _span_of_lists(offsets: int, num_lists: int) -> int:
    """Return the span of the items of consecutive lists, whose first offset is at `offsets`."""
    start = load(offsets, int64)
    stop = load(offsets + num_lists * 8, int64)
    return (start << _LENGTH_BITS) | (stop - start)


@kernel
def gather_arrays(
    arrays: Arrays,
    chosen: Int64s,
    bases: Matrix,
    pieces: UInt32s,
    rows: UInt32s,
    spans: Int64s,
    outs: Int64s,
) -> None:
    """Copy the rows of the `chosen` arrays, with the spans that `measure_rows` found.

    The caller must ensure that each of `outs` has room for the length that `measure_rows` found,
    and for `CACHE_LINE_BYTES` bytes more.
    """
    num_rows = len(rows)
    for index in chosen:
        array = arrays[index]
        piece_bases = bases[index]
        out = outs[index]
        spans_index = index if array.parent < 0 else array.parent
        row_spans = array_at(spans[spans_index], num_rows, int64)
        if array.parent >= 0 and array.is_offsets:
            _gather_inner_offsets(piece_bases, pieces, row_spans, out)
        elif array.parent >= 0:
            _gather_items(piece_bases, pieces, row_spans, array.item_bytes, out)
        elif array.is_offsets:
            offsets = array_at(out, num_rows + 1, int64)
            total = 0
            for i in range(num_rows):
                offsets[i] = total
                total += row_spans[i] & _LENGTH_MASK
            offsets[num_rows] = total
        else:
            _gather_dense(piece_bases, pieces, rows, array.item_bytes, out)


@subroutine
def _gather_dense(bases: Array, pieces: Array, rows: Array, row_bytes: int, out: int) -> None:
    for i in range(len(rows)):
        ahead = uint64(min(i + _PREFETCH_DISTANCE, len(rows) - 1))
        _prefetch_run(bases[pieces[ahead]] + rows[ahead] * row_bytes, row_bytes)
        _copy_run(out + i * row_bytes, bases[pieces[i]] + rows[i] * row_bytes, row_bytes)


@subroutine
def _gather_items(bases: Array, pieces: Array, spans: Array, item_bytes: int, out: int) -> None:
    for i in range(len(spans)):
        ahead = uint64(min(i + _PREFETCH_DISTANCE, len(spans) - 1))
        start, length = spans[ahead] >> _LENGTH_BITS, spans[ahead] & _LENGTH_MASK
        _prefetch_run(bases[pieces[ahead]] + start * item_bytes, length * item_bytes)
        start, length = spans[i] >> _LENGTH_BITS, spans[i] & _LENGTH_MASK
        _copy_run(out, bases[pieces[i]] + start * item_bytes, length * item_bytes)
        out += length * item_bytes


@subroutine
def _gather_inner_offsets(bases: Array, pieces: Array, spans: Array, out: int) -> None:
    total = 0
    store(out, total)
    for i in range(len(spans)):
        source = bases[pieces[i]] + (spans[i] >> _LENGTH_BITS) * 8
        num_lists = spans[i] & _LENGTH_MASK
        total = _append_offsets(out, source, num_lists, total)
        out += num_lists * 8


@subroutine
def _append_offsets(last_address: int, source: int, num_lists: int, last_offset: int) -> int:
    """Write the ends of some lists after the output's last offset, and return its new last one."""
    shift = last_offset - load(source, int64)
    ends = array_at(source + 8, num_lists, int64)
    out = array_at(last_address + 8, num_lists, int64)
    for i in range(num_lists):
        out[i] = ends[i] + shift
    return load(source + num_lists * 8, int64) + shift


@subroutine
def _prefetch_run(source: int, size: int) -> None:
    """Prefetch the bytes that `_copy_run` will read."""
    # `|` rounds up to the last byte of a step.
    last_byte = source + ((max(size, 1) - 1) | (_STEP_BYTES - 1))
    prefetch(source)
    if size > _STEP_BYTES or source & (_STEP_BYTES - 1):  # it may cross into another line
        prefetch(last_byte)
        # `& -LINE` rounds down to the start of a line.
        second_line = (source & -CACHE_LINE_BYTES) + CACHE_LINE_BYTES
        last_line = last_byte & -CACHE_LINE_BYTES
        for line in range(
            second_line, min(last_line, source + _MAX_PREFETCH_BYTES), CACHE_LINE_BYTES
        ):
            prefetch(line)


@subroutine
def _copy_run(target: int, source: int, size: int) -> None:
    """Copy `size` bytes. A short run goes in whole steps, which spares a branch on its exact size.

    So this may write up to a step too much. It may read too much as well, but only from the memory
    page of the run's last byte.
    """
    last_byte = source + size - 1
    is_short = size <= _MAX_SHORT_RUN_BYTES
    stays_in_page = (last_byte & (_MEMORY_PAGE_BYTES - 1)) < _MEMORY_PAGE_BYTES - _STEP_BYTES
    if is_short & stays_in_page:  # one branch, where `and` would make two
        done = 0
        while done < size:
            move_32(target + done, source + done)
            done += _STEP_BYTES
    else:
        copy_bytes(target, source, size)


@kernel
def measure_slices(
    arrays: Arrays, bases: Matrix, starts: Matrix, stops: Matrix, lengths: Int64s
) -> None:
    """Find each array's range in each piece, and the `lengths` of the concatenated arrays.

    `starts` and `stops` go by array and piece. The caller must fill them, for every array, with the
    range of rows to copy from each piece. Those of nested arrays are then replaced.
    """
    for index in range(len(arrays)):
        parent = arrays[index].parent
        lengths[index] = arrays[index].is_offsets  # 1 for the extra offset, or else 0
        for piece in range(bases.shape[1]):
            if parent >= 0:
                offsets = bases[parent, piece]
                starts[index, piece] = load(offsets + starts[parent, piece] * 8, int64)
                stops[index, piece] = load(offsets + stops[parent, piece] * 8, int64)
            lengths[index] += stops[index, piece] - starts[index, piece]


@kernel
def copy_slices(
    arrays: Arrays, chosen: Int64s, bases: Matrix, starts: Matrix, stops: Matrix, outs: Int64s
) -> None:
    """Concatenate the ranges that `measure_slices` found, for the `chosen` arrays.

    The caller must ensure that each of `outs` has room for the length that `measure_slices` found.
    """
    for index in chosen:
        item_bytes = arrays[index].item_bytes
        out = outs[index]
        last_offset = 0
        if arrays[index].is_offsets:
            store(out, last_offset)
        for piece in range(bases.shape[1]):
            source = bases[index, piece] + starts[index, piece] * item_bytes
            count = stops[index, piece] - starts[index, piece]
            if arrays[index].is_offsets:
                last_offset = _append_offsets(out, source, count, last_offset)
            else:
                copy_bytes(out, source, count * item_bytes)
            out += count * item_bytes
