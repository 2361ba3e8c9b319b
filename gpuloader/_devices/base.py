"""The protocols that a device implements, and the records that they exchange with the loader.

A `Device` is one pass's use of the host or of a GPU. Its backend copies rows, in one of two ways:

    in order    pieces --concatenate--> block
    shuffled    piece --stage--> staged piece --join--> window --gather--> block

Each backend has its own types for a staged piece and for a window.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NewType, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from gpuloader._plan import Permutation
from gpuloader._table import AnyTable, Array, TensorTable
from gpuloader._table.rows.padding import Grids as Grids

# Which of a window's rows comes at each position: a function, or an array on the host.
Order: TypeAlias = Permutation | NDArray[np.uint32]

StagedT = TypeVar("StagedT")
WindowT = TypeVar("WindowT")

# The loader only hands a backend's results back to it, and so knows them by these opaque types.
StagedRows = NewType("StagedRows", object)
WindowRows = NewType("WindowRows", object)


class BatchOffsets(NamedTuple):
    """The offsets of one list column, cut into batches so that each batch's begin at 0.

    The three lists have an entry for each batch. A batch may have no rows, as an inner level of
    lists can, and its entries are then 0.

    Attributes:
        offsets: The offsets of all the batches, end to end, on the device.
        items: How many items the batch has.
        shortest, longest: The lengths of its shortest and longest lists.
    """

    offsets: Array
    items: list[int]
    shortest: list[int]
    longest: list[int]


class Workload(NamedTuple):
    """What a device needs to know of a pass, to reserve memory for it.

    Attributes:
        buffer_bytes: The most that the pass may hold at once.
        data_bytes: About the size of all its rows.
        growth: How many times larger the rows are in blocks, with padding and transforms.
        is_uploaded: Whether its pieces come from the host or from files, and so need our memory.
        has_large_blocks: Whether blocks get the share of the buffer that pieces usually have.
    """

    buffer_bytes: int
    data_bytes: int
    growth: float = 1
    is_uploaded: bool = True
    has_large_blocks: bool = False


def out_of_memory(ordinal: int | None, buffer_bytes: int, advice: str = "") -> MemoryError:
    """Build the error for a GPU whose memory has run out."""
    return MemoryError(
        f"out of memory while loading onto cuda:{ordinal}; lower buffer_bytes "
        f"(now {buffer_bytes:,}), keep fewer batches, or pass device='cpu'{advice}"
    )


class Backend(Protocol):
    """Copies rows in order, and cuts and pads list columns, on one device.

    A piece may be row-major only on the host, since `upload` makes it plain for a GPU.
    Every table or array that it returns is new, writable memory.
    """

    def concatenate(self, pieces: Sequence[AnyTable], start: int, rows: int) -> TensorTable:
        """Copy `rows` rows of the pieces laid end to end, from row `start`."""

    def concatenate_arrays(self, arrays: Sequence[Array]) -> Array:
        """Concatenate any number of flat arrays of one dtype."""

    def restart_offsets(self, offsets: Sequence[Array], borders: Array) -> list[BatchOffsets]:
        """Cut list columns into batches. Batch `i` is rows `borders[i]` to `borders[i + 1]`."""

    def pad(self, columns: Sequence[Grids], borders: Array) -> list[Array]:
        """Pad list columns. Each result has `starts[-1]` items, with padding where no list lies."""


class ShufflingBackend(Backend, Protocol[StagedT, WindowT]):
    """A backend that also copies rows in any order, from a window of staged pieces."""

    def stage(self, piece: AnyTable) -> StagedT:
        """Convert a piece to the form that `gather` reads fastest. The piece is used up."""

    def join(self, staged: Sequence[StagedT], skip: int) -> WindowT:
        """Make a window of staged pieces laid end to end, less their first `skip` rows."""

    def gather(self, window: WindowT, order: Order, start: int, rows: int) -> TensorTable:
        """Copy the window's rows that `order` has at positions `start` to `start + rows`."""


@runtime_checkable
class ResidentBackend(ShufflingBackend[StagedT, WindowT], Protocol[StagedT, WindowT]):
    """A backend that also gathers straight from a whole table that is resident on its device.

    Only `CudaBackend` is one. A GPU's device has it if there is no text and no list of lists.
    """

    def join_runs(self, staged: StagedT, runs: Sequence[range]) -> WindowT:
        """Make a window of runs of consecutive rows of one staged table, without copying them."""

    def gather(self, window: WindowT, order: Order | None, start: int, rows: int) -> TensorTable:
        """Copy the window's rows in `order`, or in the order that they have if that is None."""


class Cutter(Protocol):
    """Cuts the flat arrays of an `ArenaTable` into batches. It knows them by their addresses."""

    def allocate_together(self, sizes: Array) -> tuple[Array, Any]:
        """Allocate arrays end to end in one buffer, and return their addresses and the buffer."""

    def restart(self, offsets: Array, borders: Array, outs: Array) -> Array:
        """Write each batch's offsets from 0 to `outs`. `borders` has the shape `[column, batch]`.

        Returns an array of shape `[3, column, batch]`: the number of items, the shortest length
        and the longest length.
        """

    def pad_into(self, paddings: Array, borders: Array, widths: Array, starts: Array) -> None:
        """Carry out `PADDING` records. `widths` and `starts` have the shape `[column, batch]`."""

    def copy_runs(self, sources: Array, targets: Array, sizes: Array) -> None:
        """Copy `sizes[i]` bytes from the address `sources[i]` to the address `targets[i]`."""


class Device(Protocol):
    """One pass's use of a device. Every task runs within `reading` or `filling`."""

    nvtx: Any  # CuPy's module for profiler ranges, or None
    ordinal: int | None  # the GPU's number, or None for the host

    @property
    def backend(self) -> ShufflingBackend[Any, Any]:
        """The backend, which is chosen at run time.

        A caller that shuffles should declare it as `ShufflingBackend[StagedRows, WindowRows]`.
        """

    @property
    def cutter(self) -> Cutter:
        """What cuts this device's arenas into batches."""

    @property
    def text_backend(self) -> Backend:
        """The backend that cuts and pads columns of text, which stay on the host."""

    def reading(self) -> AbstractContextManager[None]:
        """Return the context of a task that makes a piece. Its work is complete on exit."""

    def filling(self) -> AbstractContextManager[None]:
        """Return the context of a task that makes a window or a block, likewise."""

    def upload(self, piece: AnyTable) -> AnyTable:
        """Move a piece's numbers to the device, if they are not there."""

    def add_loop_stream(self, handle: int | None, stream: Any) -> None:
        """Record a stream on which the loop reads batches. A handle of None means any stream."""

    def close(self) -> None:
        """End the pass's use of the device."""
