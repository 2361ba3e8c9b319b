"""The memory that the decoder's kernels use. Each buffer has `SLACK_BYTES` of room after it.

Call these functions as attributes of the module: `tests/guard_pages.py` replaces them.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import Arenas, allocate_together, round_up
from gpuloader._kernels.parquet.records import SLACK_BYTES
from gpuloader._kernels.records import CACHE_LINE_BYTES
from gpuloader._table import Array


class OutputBuffers(NamedTuple):
    """The buffers of all of a plan's columns.

    Attributes:
        records: A `BUFFER` record for each.
        owners: For each, the Arrow buffer that it lies in, which keeps it alive.
    """

    records: Array
    owners: Array

    def allocate(self, indices: Array, sizes: Array, arenas: Arenas) -> None:
        """Give the buffers at `indices` new memory of these sizes in bytes."""
        self.records["address"][indices], self.owners[indices] = allocate_in_arenas(sizes, arenas)


def allocate_buffer(size: int) -> pa.Buffer:
    return pa.allocate_buffer(size + SLACK_BYTES)


def allocate_records(count: int, dtype: np.dtype[Any]) -> Array:
    """Return uninitialised records for a kernel to fill. They need no slack."""
    return np.empty(count, dtype)


def allocate_in_arenas(sizes: Array, arenas: Arenas) -> tuple[Array, Array]:
    """Allocate many buffers, and return the address of each and the Arrow buffer it lies in."""
    return arenas.for_sizes(sizes).allocate(round_up(sizes + SLACK_BYTES, CACHE_LINE_BYTES))


def allocate_jointly(sizes: Array) -> tuple[Array, pa.Buffer]:
    """Allocate many buffers, and return their addresses and the one Arrow buffer they lie in."""
    return allocate_together(round_up(sizes + SLACK_BYTES, CACHE_LINE_BYTES))


def decompress(
    codec: str, buffer: pa.Buffer, start: int, stop: int, uncompressed_size: int
) -> pa.Buffer:
    """Decompress the stream at `buffer[start:stop]`.

    One more frame is first written after the stream, so that the result ends with its slack.
    """
    last_frame = _compressed_slack(codec)
    stream_stop = stop + len(last_frame)
    np.frombuffer(buffer, np.uint8)[stop:stream_stop] = last_frame
    stream = buffer.slice(start, stream_stop - start)
    return pa.Codec(codec).decompress(stream, uncompressed_size + SLACK_BYTES)


@cache
def _compressed_slack(codec: str) -> Array:
    return np.frombuffer(pa.compress(bytes(SLACK_BYTES), codec, asbytes=True), np.uint8)
