"""Copying the rows of lists and dense columns. The kernels check nothing.

A random gather waits on memory, not on arithmetic, so each loop asks for rows well before it
copies them. `bases` has the address of each array in each piece. A **span** is a list's start and
length, 32 bits each, so that it can be a column of a record; arrays must be below `MAX_SPAN`.
"""

from __future__ import annotations

from numpy import int64, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import array_at, copy_bytes, load, move_32, prefetch, store
from gpuloader._kernels.records import LINE, Arrays, Int64s, Matrix, UInt32s

_AHEAD = 48  # rows between asking for memory and using it
_AT_ONCE = 512
_STEP = 32  # bytes
_LENGTH_MASK = 0xFFFFFFFF
_PAGE_BYTES = 4096  # the least that a system maps at once


@kernel
def find_even_lengths(offsets: Int64s, rows: int, lengths: Int64s) -> None:
    """For each column's `rows + 1` offsets, the one length that all its lists have, or -1.

    There must be at least one row.
    """
    for column in range(len(offsets)):
        borders, differs = array_at(offsets[column], rows + 1, rows), 0
        length = borders[1] - borders[0]
        for first in range(0, rows, _AT_ONCE):
            starts, stops = borders[first : min(first + _AT_ONCE, rows)], borders[first + 1 :]
            for i in range(len(starts)):
                differs |= (stops[i] - starts[i]) ^ length
            if differs:
                break
        lengths[column] = -1 if differs else length


@kernel
def offsets_to_spans(offsets: Int64s, rows: int, spans: Int64s) -> None:
    """For each column, turn its `rows + 1` offsets into `rows` spans."""
    for column in range(len(offsets)):
        starts = array_at(offsets[column], rows, rows)
        stops = array_at(offsets[column] + 8, rows, rows)
        out = array_at(spans[column], rows, rows)
        for i in range(rows):
            out[i] = starts[i] << 32 | stops[i] - starts[i]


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
    """Find the chosen rows' spans in each array of offsets, and the `lengths` of all results.

    `spans` has the address of room for them. With `has_outer_spans`, those of the outermost
    offsets are there already. `even_lengths` is as `find_even_lengths` gives it, by array.
    """
    count = len(rows)
    for index in range(len(arrays)):
        array, base = arrays[index], bases[index]
        lengths[index] = count + array.is_offsets
        outer = array_at(spans[max(array.parent, 0)], count, count)
        if array.parent >= 0:
            items = 0
            for i in range(count):
                items += outer[i] & _LENGTH_MASK
            lengths[index] = items + array.is_offsets
        if not array.is_offsets or (array.parent < 0 and has_outer_spans):
            continue

        found, length = array_at(spans[index], count, count), even_lengths[index]
        if array.parent >= 0:
            for i in range(count):
                place = base[pieces[i]] + (outer[i] >> 32) * 8
                found[i] = _span(place, outer[i] & _LENGTH_MASK)
        elif length >= 0:
            for i in range(count):
                found[i] = load(base[pieces[i]], count) + rows[i] * length << 32 | length
        else:
            for i in range(count):
                ahead = uint64(min(i + _AHEAD, count - 1))
                prefetch(base[pieces[ahead]] + rows[ahead] * 8)
                found[i] = _span(base[pieces[i]] + rows[i] * 8, 1)


@subroutine
def _span(offsets: int, lists: int) -> int:
    start = load(offsets, int64(0))
    return start << 32 | load(offsets + lists * 8, int64(0)) - start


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

    Each of `outs` must have room for the length that it found, and for `LINE` bytes more.
    """
    count = len(rows)
    for index in chosen:
        array, base, out = arrays[index], bases[index], outs[index]
        outer = array_at(spans[index if array.parent < 0 else array.parent], count, count)
        if array.parent >= 0 and array.is_offsets:
            _gather_inner_offsets(base, pieces, outer, out)
        elif array.parent >= 0:
            _gather_items(base, pieces, outer, array.item_bytes, out)
        elif array.is_offsets:
            offsets, total = array_at(out, count + 1, count), 0
            for i in range(count):
                offsets[i] = total
                total += outer[i] & _LENGTH_MASK
            offsets[count] = total
        else:
            _gather_dense(base, pieces, rows, array.item_bytes, out)


@subroutine
def _gather_dense(base: Array, pieces: Array, rows: Array, row_bytes: int, out: int) -> None:
    for i in range(len(rows)):
        ahead = uint64(min(i + _AHEAD, len(rows) - 1))
        _prefetch_run(base[pieces[ahead]] + rows[ahead] * row_bytes, row_bytes)
        _copy_run(out + i * row_bytes, base[pieces[i]] + rows[i] * row_bytes, row_bytes)


@subroutine
def _gather_items(base: Array, pieces: Array, spans: Array, item_bytes: int, out: int) -> None:
    for i in range(len(spans)):
        ahead = uint64(min(i + _AHEAD, len(spans) - 1))
        start, length = spans[ahead] >> 32, spans[ahead] & _LENGTH_MASK
        _prefetch_run(base[pieces[ahead]] + start * item_bytes, length * item_bytes)
        start, length = spans[i] >> 32, spans[i] & _LENGTH_MASK
        _copy_run(out, base[pieces[i]] + start * item_bytes, length * item_bytes)
        out += length * item_bytes


@subroutine
def _gather_inner_offsets(base: Array, pieces: Array, spans: Array, out: int) -> None:
    total = 0
    store(out, total)
    for i in range(len(spans)):
        source, lists = base[pieces[i]] + (spans[i] >> 32) * 8, spans[i] & _LENGTH_MASK
        total = _append_offsets(out, source, lists, total)
        out += lists * 8


@subroutine
def _append_offsets(last: int, source: int, lists: int, total: int) -> int:
    """Write the ends of some lists after the offset at `last`, which is `total`."""
    shift = total - load(source, total)
    ends, out = array_at(source + 8, lists, total), array_at(last + 8, lists, total)
    for i in range(lists):
        out[i] = ends[i] + shift
    return load(source + lists * 8, total) + shift


@subroutine
def _prefetch_run(source: int, size: int) -> None:
    """Ask for all that `_copy_run` will read."""
    last = source + (max(size, 1) - 1 | _STEP - 1)
    prefetch(source)
    if size > _STEP or source & _STEP - 1:
        prefetch(last)
        # The processor follows a long run by itself once it has begun.
        for line in range((source & -LINE) + LINE, min(last & -LINE, source + 24 * LINE), LINE):
            prefetch(line)


@subroutine
def _copy_run(target: int, source: int, size: int) -> None:
    """A short run goes in whole steps, which spares it a branch on its exact size.

    So it may write up to a step too much. It may read too much as well, but only from the page of
    the run's last byte.
    """
    last = source + size - 1
    if (size <= 4 * LINE) & (last & _PAGE_BYTES - 1 < _PAGE_BYTES - _STEP):
        done = 0
        while done < size:
            move_32(target + done, source + done)
            done += _STEP
    else:
        copy_bytes(target, source, size)


@kernel
def measure_slices(
    arrays: Arrays, bases: Matrix, starts: Matrix, stops: Matrix, lengths: Int64s
) -> None:
    """Find each array's range in each piece, and the `lengths` of the results.

    `starts` and `stops` go by array and piece, and must come with the rows to copy in every place.
    """
    for index in range(len(arrays)):
        parent, lengths[index] = arrays[index].parent, arrays[index].is_offsets
        for piece in range(bases.shape[1]):
            if parent >= 0:
                offsets = bases[parent, piece]
                starts[index, piece] = load(offsets + starts[parent, piece] * 8, int64(0))
                stops[index, piece] = load(offsets + stops[parent, piece] * 8, int64(0))
            lengths[index] += stops[index, piece] - starts[index, piece]


@kernel
def copy_slices(
    arrays: Arrays, chosen: Int64s, bases: Matrix, starts: Matrix, stops: Matrix, outs: Int64s
) -> None:
    """Lay the ranges that `measure_slices` found end to end, for the `chosen` arrays."""
    for index in chosen:
        item_bytes, out, total = arrays[index].item_bytes, outs[index], 0
        if arrays[index].is_offsets:
            store(out, total)
        for piece in range(bases.shape[1]):
            source = bases[index, piece] + starts[index, piece] * item_bytes
            count = stops[index, piece] - starts[index, piece]
            if arrays[index].is_offsets:
                total = _append_offsets(out, source, count, total)
            else:
                copy_bytes(out, source, count * item_bytes)
            out += count * item_bytes
