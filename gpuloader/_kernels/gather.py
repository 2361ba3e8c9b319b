"""The CPU's inner loops. They check nothing; `backend.py` owns the memory they are pointed at.

A random gather waits on memory, not on arithmetic, so each loop asks for rows well before it
copies them. A `word` argument is a zero whose type gives the width of the numbers to move.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint32, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import (
    LINE,
    SCRATCH_BYTES,
    array_at,
    copy_bytes,
    finish_streaming,
    kernel,
    load,
    prefetch,
    scratch,
    size_of,
    store,
    stream_line,
    transpose,
)
from gpuloader._plan.random import MULTIPLIERS, ROUNDS

AHEAD = 48  # rows between asking for memory and using it
TILE = 64  # rows transposed at a time; they must stay in the nearest cache
_AT_ONCE = 512  # numbers, in loops that make several passes
RING = 4 * TILE
MAX_RECORD_BYTES = SCRATCH_BYTES // TILE


@kernel
def _hash16(counter: Any, key: Any) -> Any:
    mixed = uint32(uint32(counter ^ key) * uint32(MULTIPLIERS[0]))
    return uint32(uint32(uint32(mixed ^ mixed >> 15) * uint32(MULTIPLIERS[1])) >> 16)


@kernel
def _scramble(highs: Array, lows: Array, keys: Array, low_bits: int, height: int) -> None:
    # Every step is cut to 32 bits, and the rounds are the outer loop, so that it vectorises.
    mask, limit = uint32((1 << low_bits) - 1), uint32(height)
    for index in range(0, ROUNDS, 2):
        high_key, low_key = keys[index], keys[index + 1]
        for i in range(len(lows)):
            high = uint32(highs[i] + (uint32(_hash16(lows[i], high_key) * limit) >> 16))
            highs[i] = high = min(high, uint32(high - limit))
            lows[i] = uint32(lows[i] + _hash16(high, low_key)) & mask


@kernel
def permute(size: int, keys: Array, low_bits: int, height: int, start: int, out: Array) -> None:
    """`Permutation.at` for the positions from `start` on."""
    highs, mask = np.empty(_AT_ONCE, uint32), (1 << low_bits) - 1
    for first in range(0, len(out), _AT_ONCE):
        lows = out[first : first + _AT_ONCE]
        for i in range(len(lows)):
            highs[i], lows[i] = start + first + i >> low_bits, start + first + i & mask
        _scramble(highs[: len(lows)], lows, keys, low_bits, height)
        highest = 0
        for i in range(len(lows)):
            lows[i] += highs[i] << low_bits
            highest = max(highest, lows[i])
        for i in range(len(lows) if highest >= size else 0):
            while lows[i] >= size:
                lows[i] &= mask
                _scramble(highs[i : i + 1], lows[i : i + 1], keys, low_bits, height)
                lows[i] += highs[i] << low_bits


@kernel
def locate(starts: Array, guesses: Array, shift: int, rows: Array, pieces: Array) -> None:
    """Turn window `rows` into rows of `pieces`. `guesses[row >> shift]` is never too late."""
    for i in range(len(rows)):
        row = rows[i]
        piece = guesses[uint64(row >> shift)]
        while row >= starts[uint64(piece + 1)]:
            piece += 1
        pieces[i] = piece
        rows[i] = row - starts[uint64(piece)]


@kernel
def interleave(columns: Array, rows: int, word: Any, records: int) -> None:
    """Write the `columns` to `records` row by row, in whole tiles."""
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
                    _prefetch_run(source + 2 * TILE * width, TILE * width)
                for i in range(0, TILE, 4):
                    targets = _spaced(tile + i * stride + c * width, stride)
                    transpose(_four(sources, 0, i * width), targets, word)
        _stream(records + first * stride, tile, TILE * stride)
    finish_streaming()


@kernel
def gather_records(bases: Array, pieces: Array, rows: Array, word: Any, columns: Array) -> None:
    """Fill the `columns`, in whole tiles, from the chosen rows of what `interleave` wrote."""
    count, width, tile = len(columns), size_of(word), scratch()
    stride, run = count * width, TILE * width
    ring = np.empty(RING, np.int64)  # the addresses of this tile's rows, and of the next tiles'
    for first in range(-2 * TILE, len(rows), TILE):
        now, later = first % RING, (first + 2 * TILE) % RING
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
    finish_streaming()


@kernel
def _four(addresses: Any, first: int, offset: int) -> tuple[int, int, int, int]:
    return (
        addresses[uint64(first)] + offset,
        addresses[uint64(first + 1)] + offset,
        addresses[uint64(first + 2)] + offset,
        addresses[uint64(first + 3)] + offset,
    )


@kernel
def _spaced(start: int, step: int) -> tuple[int, int, int, int]:
    return start, start + step, start + 2 * step, start + 3 * step


@kernel
def _stream(target: int, source: int, size: int) -> None:
    for line in range(0, size, LINE):
        stream_line(target + line, source + line)


@kernel
def _prefetch_run(source: int, size: int) -> None:
    # The processor follows a long run by itself once it has begun.
    for line in range(source & -LINE, source + min(size, 8 * LINE), LINE):
        prefetch(line)


@kernel
def _copy(target: int, source: int, size: int) -> None:
    """A short run as two moves that may overlap, which is cheaper than a call to memcpy."""
    if size > 64 or size < 4:
        copy_bytes(target, source, size)
    elif size >= 32:
        _copy_ends(target, source, size, 32)
    elif size >= 16:
        _copy_ends(target, source, size, 16)
    elif size >= 8:
        _copy_ends(target, source, size, 8)
    else:
        _copy_ends(target, source, size, 4)


@kernel
def _copy_ends(target: int, source: int, size: int, each: int) -> None:
    copy_bytes(target, source, each)
    copy_bytes(target + size - each, source + size - each, each)


@kernel
def gather_dense(bases: Array, pieces: Array, rows: Array, sizes: Array, outs: Array) -> None:
    """For each column: its `bases` by piece, the bytes in a row, and where the rows go."""
    for c in range(len(outs)):
        own, size, out = bases[c], sizes[c], outs[c]
        for i in range(len(rows)):
            ahead = uint64(min(i + AHEAD, len(rows) - 1))
            _prefetch_run(own[pieces[ahead]] + rows[ahead] * size, size)
            _copy(out + i * size, own[pieces[i]] + rows[i] * size, size)


@kernel
def even_lengths(offsets: Array, rows: int, lengths: Array) -> None:
    """For each column's offsets, the one length that all its lists have, or -1."""
    for c in range(len(offsets)):
        own, differs = array_at(offsets[c], rows + 1, rows), 0
        length = own[1] - own[0]
        for first in range(0, rows, _AT_ONCE):
            starts, stops = own[first : min(first + _AT_ONCE, rows)], own[first + 1 :]
            for i in range(len(starts)):
                differs |= (stops[i] - starts[i]) ^ length
            if differs:
                break
        lengths[c] = -1 if differs else length


@kernel
def offsets_to_spans(offsets: Array, spans: Array) -> None:
    """A span is a list's start and length, 32 bits each, so it can be a column of a record."""
    stops = offsets[1:]
    for i in range(len(spans)):
        spans[i] = offsets[i] << 32 | stops[i] - offsets[i]


@kernel
def find_spans(bases: Array, pieces: Array, rows: Array, spans: Array) -> None:
    """The spans of the chosen rows, from the offsets that begin at `bases`."""
    for i in range(len(rows)):
        ahead = uint64(min(i + AHEAD, len(rows) - 1))
        prefetch(bases[pieces[ahead]] + rows[ahead] * 8)
        place = bases[pieces[i]] + rows[i] * 8
        start = load(place, place)
        spans[i] = start << 32 | load(place + 8, place) - start


@kernel
def hash_text(data: Array, offsets: Array, out: Array) -> None:
    """FNV-1a, of 64 bits."""
    for i in range(len(out)):
        state = uint64(0xCBF29CE484222325)
        for at in range(offsets[i], offsets[i + 1]):
            state = (state ^ uint64(data[uint64(at)])) * uint64(0x100000001B3)
        out[i] = state


@kernel
def count_items(spans: Array) -> int:
    total = 0
    for i in range(len(spans)):
        total += spans[i] & 0xFFFFFFFF
    return total


@kernel
def gather_lists(
    bases: Array, pieces: Array, spans: Array, item_bytes: int, out: int, offsets: Array
) -> None:
    """Copy the lists that `spans` mark, end to end."""
    total = offsets[0] = 0
    stops = offsets[1:]
    for i in range(len(spans)):
        ahead = uint64(min(i + AHEAD, len(spans) - 1))
        start, length = spans[ahead] >> 32, spans[ahead] & 0xFFFFFFFF
        _prefetch_run(bases[pieces[ahead]] + start * item_bytes, length * item_bytes)
        start, length = spans[i] >> 32, spans[i] & 0xFFFFFFFF
        source = bases[pieces[i]] + start * item_bytes
        _copy(out + total * item_bytes, source, length * item_bytes)
        total += length
        stops[i] = total


@kernel
def restart_offsets(offsets: Array, borders: Array, outs: Array, summary: Array) -> None:
    """For each column, `summary` gets each batch's items, shortest list and longest list."""
    for c in range(len(offsets)):
        own = array_at(offsets[c], borders[-1] + 1, c)
        out = array_at(outs[c], borders[-1] + len(borders) - 1, c)
        for batch in range(len(borders) - 1):
            starts = own[borders[batch] : borders[batch + 1]]
            stops, target = own[borders[batch] + 1 :], out[borders[batch] + batch + 1 :]
            first = own[borders[batch]]
            shortest = longest = stops[0] - first if len(starts) else 0
            out[borders[batch] + batch] = 0
            for i in range(len(starts)):
                target[i] = stops[i] - first
                shortest = min(shortest, stops[i] - starts[i])
                longest = max(longest, stops[i] - starts[i])
            summary[c, 0, batch] = own[borders[batch + 1]] - first
            summary[c, 1, batch], summary[c, 2, batch] = shortest, longest


@kernel
def pad(
    values: int,
    offsets: Array,
    item_bytes: int,
    borders: Array,
    widths: Array,
    starts: Array,
    is_left: bool,
    out: int,
) -> None:
    """Copy each list to its row in its batch's grid, which already holds the padding."""
    for batch in range(len(widths)):
        target = out + starts[batch] * item_bytes
        for row in range(borders[batch], borders[batch + 1]):
            size = (offsets[row + 1] - offsets[row]) * item_bytes
            gap = widths[batch] * item_bytes - size if is_left else 0
            _copy(target + gap, values + offsets[row] * item_bytes, size)
            target += widths[batch] * item_bytes
