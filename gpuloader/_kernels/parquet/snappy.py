"""Snappy's raw format. Arrow has it too, but calling that would take the GIL for every page."""

from __future__ import annotations

import numpy as np
from numpy import uint32

from gpuloader._kernels.compiler import subroutine
from gpuloader._kernels.intrinsics import byte_at, copy_bytes, load, move_16, store
from gpuloader._kernels.parquet.hybrid import varint


def _meaning(tag: int) -> tuple[int, int, int, int]:
    """Bytes to the next tag; length; the distance back, as a base and a mask of what follows."""
    kind, rest = tag & 3, tag >> 2
    return [
        (rest + 2, rest + 1, 0, 0),
        (2, (rest & 7) + 4, tag >> 5 << 8, 0xFF),
        (3, rest + 1, 0, 0xFFFF),
        (5, rest + 1, 0, 0xFFFFFFFF),
    ][kind]


_STEPS, _LENGTHS, _BASES, _MASKS = np.array(list(map(_meaning, range(256))), np.int64).T.copy()
_LONGEST_COPY = 64


@subroutine
def decompress_snappy(at: int, stop: int, out: int, size: int) -> bool:
    """Whether the bytes from `at` to `stop` gave exactly `size` at `out`.

    Both buffers must have their slack.
    """
    declared, at = varint(at, stop)
    at, reached = _expand(at, stop, out, out + size)
    return at == stop and reached == out + size and declared == size


@subroutine
def decompress_snappy_start(at: int, stop: int, out: int, size: int) -> int:
    """Up to `size` bytes from a stream that may be cut off. Returns how many are sure."""
    _, at = varint(at, stop)
    _, reached = _expand(at, stop, out, out + size)
    return reached - out - _LONGEST_COPY  # the last element may have been cut


@subroutine
def _expand(at: int, stop: int, out: int, end: int) -> tuple[int, int]:
    """Returns how far it has read, or 0 if an element did not fit, and how far it has written."""
    first = out
    while at < stop and out < end:
        tag, after = uint32(byte_at(at)), load(at + 1, at)
        length, is_copy = _LENGTHS[tag], tag & 3 != 0
        distance = _BASES[tag] + (after & _MASKS[tag])
        # Short literals and copies alternate unpredictably, so one branchless path takes both.
        if (length <= 16) & (distance >= length * is_copy) & (distance <= out - first):
            move_16(out, out - distance if is_copy else at + 1)
            at += _STEPS[tag]
        elif is_copy:
            if not 0 < distance <= out - first:
                return 0, out
            _repeat(out, distance, length)
            at += _STEPS[tag]
        else:
            extra = max(length - 60, 0)
            length = (after & (1 << 8 * extra) - 1) + 1 if extra else length
            at += 1 + extra
            fitting = max(min(length, stop - at, end - out), 0)
            copy_bytes(out, at, fitting)
            if fitting < length:
                return 0, out + fitting
            at += length
        out += length
    return at, out


@subroutine
def _repeat(out: int, distance: int, length: int) -> None:
    if distance >= 16:
        for done in range(0, length, 16):
            move_16(out + done, out + done - distance)
    elif distance >= 4:
        for done in range(0, length, 4):
            store(out + done, load(out + done - distance, uint32(0)))
    else:
        for done in range(length):
            copy_bytes(out + done, out + done - distance, 1)
