"""Kernels that transpose between scalar columns and **records**, which hold them row by row.

A record has a group of columns of one width. A random row of it then costs a few cache misses, and
not one for each column.

Both kernels work on a tile of `TILE_ROWS` rows on the stack, and write whole tiles past the cache.
They check nothing. The caller must ensure that their outputs are aligned to `CACHE_LINE_BYTES` and
have room for a multiple of `TILE_ROWS` rows, and that a group's row does not exceed
`MAX_RECORD_BYTES`.
"""

from __future__ import annotations

from numba import int64, uint8, uint16, uint32, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import (
    array_at,
    finish_streaming,
    load,
    prefetch,
    size_of,
    stack_scratch,
    store,
    stream_line,
    transpose_4x4,
)
from gpuloader._kernels.records import (
    CACHE_LINE_BYTES,
    TILE_ROWS,
    Groups,
    Int64s,
    Matrix,
    NumberType,
    UInt32s,
)

_PREFETCH_DISTANCE = 2 * TILE_ROWS  # rows
_RING_ROWS = 4 * TILE_ROWS


@kernel
def interleave(groups: Groups, columns: Int64s, num_rows: int, records: Int64s) -> None:
    """Write each group's columns as records.

    `columns` has the address of each column, and `records` that of each group's output.
    """
    for index in range(len(groups)):
        group = groups[index]
        group_columns = columns[group.first : group.first + group.count]
        if group.width == 1:
            _interleave_group(group_columns, num_rows, uint8, records[index])
        elif group.width == 2:
            _interleave_group(group_columns, num_rows, uint16, records[index])
        elif group.width == 4:
            _interleave_group(group_columns, num_rows, uint32, records[index])
        else:
            _interleave_group(group_columns, num_rows, uint64, records[index])
    finish_streaming()


@kernel
def gather_records(
    groups: Groups, records: Matrix, pieces: UInt32s, rows: UInt32s, columns: Int64s
) -> None:
    """Fill each group's columns with row `rows[i]` of piece `pieces[i]`, for each `i`.

    `records` has an address by group and piece, and `columns` one for each output. The caller must
    ensure that there is at least one row, and that each exists in its piece.
    """
    for index in range(len(groups)):
        group = groups[index]
        bases = records[index]
        group_columns = columns[group.first : group.first + group.count]
        if group.width == 1:
            _gather_group(bases, pieces, rows, uint8, group_columns)
        elif group.width == 2:
            _gather_group(bases, pieces, rows, uint16, group_columns)
        elif group.width == 4:
            _gather_group(bases, pieces, rows, uint32, group_columns)
        else:
            _gather_group(bases, pieces, rows, uint64, group_columns)
    finish_streaming()


@subroutine
def _interleave_group(columns: Array, num_rows: int, dtype: NumberType, records: int) -> None:
    num_columns = len(columns)
    width = size_of(dtype)
    record_bytes = num_columns * width
    tile = stack_scratch()
    for first_row in range(0, num_rows, TILE_ROWS):
        if num_columns < 4 or first_row + TILE_ROWS > num_rows:
            for column in range(num_columns):
                source = columns[column] + first_row * width
                for i in range(min(TILE_ROWS, num_rows - first_row)):
                    value = load(source + i * width, dtype)
                    store(tile + i * record_bytes + column * width, value)
        else:
            for next_column in range(0, num_columns, 4):
                column = min(next_column, num_columns - 4)  # the last four may overlap those before
                sources = _four_addresses(columns, column, first_row * width)
                for source in sources:
                    for line in range(0, TILE_ROWS * width, CACHE_LINE_BYTES):
                        prefetch(source + _PREFETCH_DISTANCE * width + line)
                for i in range(0, TILE_ROWS, 4):
                    targets = _four_strided(tile + i * record_bytes + column * width, record_bytes)
                    transpose_4x4(_four_addresses(sources, 0, i * width), targets, dtype)
        _stream_bytes(records + first_row * record_bytes, tile, TILE_ROWS * record_bytes)


@subroutine
def _gather_group(
    bases: Array, pieces: Array, rows: Array, dtype: NumberType, columns: Array
) -> None:
    num_columns = len(columns)
    width = size_of(dtype)
    record_bytes = num_columns * width
    column_bytes = TILE_ROWS * width  # of one column in the tile
    tile = stack_scratch()
    # A ring buffer has the addresses of this tile's rows, and of those ahead that are prefetched.
    ring = array_at(stack_scratch(), _RING_ROWS, int64)
    for first_row in range(-_PREFETCH_DISTANCE, len(rows), TILE_ROWS):
        current = first_row % _RING_ROWS
        ahead = (first_row + _PREFETCH_DISTANCE) % _RING_ROWS
        for i in range(TILE_ROWS):
            index = uint64(min(first_row + _PREFETCH_DISTANCE + i, len(rows) - 1))
            ring[uint64(ahead + i)] = bases[pieces[index]] + rows[index] * record_bytes
        if first_row < 0:  # the first turns only fill the ring
            continue

        if num_columns < 4:
            for column in range(num_columns):
                for i in range(TILE_ROWS):
                    prefetch(ring[uint64(ahead + i)] + column * width)
                    value = load(ring[uint64(current + i)] + column * width, dtype)
                    store(tile + i * width, value)
                _stream_bytes(columns[column] + first_row * width, tile, column_bytes)
            continue

        for next_column in range(0, num_columns, 4):
            column = min(next_column, num_columns - 4)  # the last four may overlap those before
            # Each four columns prefetch their own part of the records ahead: the first byte, or
            # else their last. Spread out like this, the waiting overlaps with the work.
            prefetch_offset = ((column + 4) * width - 1) if next_column else 0
            for i in range(0, TILE_ROWS, 4):
                for source in _four_addresses(ring, ahead + i, prefetch_offset):
                    prefetch(source)
                sources = _four_addresses(ring, current + i, column * width)
                transpose_4x4(sources, _four_strided(tile + i * width, column_bytes), dtype)
            for j in range(next_column - column, 4):
                target = columns[column + j] + first_row * width
                _stream_bytes(target, tile + j * column_bytes, column_bytes)


@subroutine
def _four_addresses(addresses: Array, first: int, offset: int) -> tuple[int, int, int, int]:
    """Return four consecutive items of `addresses`, each plus `offset`."""
    return (
        addresses[uint64(first)] + offset,
        addresses[uint64(first + 1)] + offset,
        addresses[uint64(first + 2)] + offset,
        addresses[uint64(first + 3)] + offset,
    )


@subroutine
def _four_strided(start: int, stride: int) -> tuple[int, int, int, int]:
    return start, start + stride, start + 2 * stride, start + 3 * stride


@subroutine
def _stream_bytes(target: int, source: int, size: int) -> None:
    """Copy whole lines to an aligned `target`, past the cache."""
    for line in range(0, size, CACHE_LINE_BYTES):
        stream_line(target + line, source + line)
