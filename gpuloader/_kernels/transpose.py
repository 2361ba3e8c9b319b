"""Between scalar columns and **records**, which hold columns of one width row by row.

A random row of a record then costs a few cache misses, and not one for each column. Both kernels
write whole tiles past the cache, so their outputs must be aligned to `LINE` and have room for a
multiple of `TILE` rows. A group's row must not exceed `MAX_RECORD_BYTES`.

A `word` argument is a zero whose type gives the width of the numbers to move.
"""

from __future__ import annotations

from typing import Any

from numpy import int64, uint8, uint16, uint32, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import (
    array_at,
    finish_streaming,
    load,
    prefetch,
    scratch,
    size_of,
    store,
    stream_line,
    transpose,
)
from gpuloader._kernels.records import LINE, TILE, Groups, Int64s, Matrix, UInt32s

_RING = 4 * TILE


@kernel
def interleave(groups: Groups, columns: Int64s, rows: int, records: Int64s) -> None:
    """Write `rows` rows of each group's `columns` to its `records`."""
    for index in range(len(groups)):
        group = groups[index]
        members = columns[group.first : group.first + group.count]
        if group.width == 1:
            _interleave(members, rows, uint8(0), records[index])
        elif group.width == 2:
            _interleave(members, rows, uint16(0), records[index])
        elif group.width == 4:
            _interleave(members, rows, uint32(0), records[index])
        else:
            _interleave(members, rows, uint64(0), records[index])
    finish_streaming()


@kernel
def gather_records(
    groups: Groups, records: Matrix, pieces: UInt32s, rows: UInt32s, columns: Int64s
) -> None:
    """Fill each group's `columns` with the chosen rows. `records` goes by group and piece.

    There must be at least one row, and each must exist in its piece.
    """
    for index in range(len(groups)):
        group, bases = groups[index], records[index]
        members = columns[group.first : group.first + group.count]
        if group.width == 1:
            _gather(bases, pieces, rows, uint8(0), members)
        elif group.width == 2:
            _gather(bases, pieces, rows, uint16(0), members)
        elif group.width == 4:
            _gather(bases, pieces, rows, uint32(0), members)
        else:
            _gather(bases, pieces, rows, uint64(0), members)
    finish_streaming()


@subroutine
def _interleave(columns: Array, rows: int, word: Any, records: int) -> None:
    count, width, tile = len(columns), size_of(word), scratch()
    stride = count * width
    for first in range(0, rows, TILE):
        if count < 4 or first + TILE > rows:
            for c in range(count):
                source = columns[c] + first * width
                for i in range(min(TILE, rows - first)):
                    store(tile + i * stride + c * width, load(source + i * width, word))
        else:
            for quad in range(0, count, 4):
                c = min(quad, count - 4)  # the last four may overlap those before
                sources = _four(columns, c, first * width)
                for source in sources:
                    for line in range(0, TILE * width, LINE):
                        prefetch(source + 2 * TILE * width + line)
                for i in range(0, TILE, 4):
                    targets = _spaced(tile + i * stride + c * width, stride)
                    transpose(_four(sources, 0, i * width), targets, word)
        _stream(records + first * stride, tile, TILE * stride)


@subroutine
def _gather(bases: Array, pieces: Array, rows: Array, word: Any, columns: Array) -> None:
    count, width, tile = len(columns), size_of(word), scratch()
    stride, run = count * width, TILE * width
    # The addresses of this tile's rows, and of the next tiles'.
    ring = array_at(scratch(), _RING, int64(0))
    for first in range(-2 * TILE, len(rows), TILE):
        now, later = first % _RING, (first + 2 * TILE) % _RING
        for i in range(TILE):
            at = uint64(min(first + 2 * TILE + i, len(rows) - 1))
            ring[uint64(later + i)] = bases[pieces[at]] + rows[at] * stride
        if first < 0:
            continue
        if count < 4:
            for c in range(count):
                for i in range(TILE):
                    prefetch(ring[uint64(later + i)] + c * width)
                    store(tile + i * width, load(ring[uint64(now + i)] + c * width, word))
                _stream(columns[c] + first * width, tile, run)
            continue
        for quad in range(0, count, 4):
            c = min(quad, count - 4)
            for i in range(0, TILE, 4):
                # Spread over the work like this, the waiting overlaps with it.
                for source in _four(ring, later + i, (c + 4) * width - 1 if quad else 0):
                    prefetch(source)
                transpose(_four(ring, now + i, c * width), _spaced(tile + i * width, run), word)
            for j in range(quad - c, 4):
                _stream(columns[c + j] + first * width, tile + j * run, run)


@subroutine
def _four(addresses: Any, first: int, offset: int) -> tuple[int, int, int, int]:
    return (
        addresses[uint64(first)] + offset,
        addresses[uint64(first + 1)] + offset,
        addresses[uint64(first + 2)] + offset,
        addresses[uint64(first + 3)] + offset,
    )


@subroutine
def _spaced(start: int, step: int) -> tuple[int, int, int, int]:
    return start, start + step, start + 2 * step, start + 3 * step


@subroutine
def _stream(target: int, source: int, size: int) -> None:
    for line in range(0, size, LINE):
        stream_line(target + line, source + line)
