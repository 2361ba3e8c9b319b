"""The memory that the decoder's kernels read and write. Each buffer has slack after it."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import Arenas, allocate_together, round_up
from gpuloader._kernels.parquet.records import SLACK
from gpuloader._kernels.records import LINE
from gpuloader._table import Array


def one_buffer(size: int) -> pa.Buffer:
    return pa.allocate_buffer(size + SLACK)


def records(count: int, dtype: np.dtype[Any]) -> Array:
    """For a kernel to fill. They need no slack."""
    return np.empty(count, dtype)


def many_buffers(sizes: Array, arenas: Arenas) -> tuple[Array, Array]:
    """The address of each, and the Arrow buffer that it lies in."""
    return arenas.suited_to(sizes).allocate(round_up(sizes + SLACK, LINE))


def joint_buffers(sizes: Array) -> tuple[Array, object]:
    """The address of each, and what keeps them all alive."""
    return allocate_together(round_up(sizes + SLACK, LINE))


def decompress(codec: str, buffer: pa.Buffer, start: int, stop: int, size: int) -> pa.Buffer:
    """A stream within `buffer`. One more frame is written after it, for the result's slack."""
    last = _frame_of_slack(codec)
    np.frombuffer(buffer, np.uint8)[stop : stop + len(last)] = last
    return pa.Codec(codec).decompress(buffer.slice(start, stop + len(last) - start), size + SLACK)


@cache
def _frame_of_slack(codec: str) -> Array:
    return np.frombuffer(pa.compress(bytes(SLACK), codec, asbytes=True), np.uint8)
