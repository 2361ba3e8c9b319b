"""What the pipeline asks of a device."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuloader._plan import Permutation
from gpuloader._table import Array, TensorTable
from gpuloader._table.rows.padding import Grids as Grids


class Restarted(NamedTuple):
    """Each batch's own offsets, end to end, and for each batch three numbers on the host.

    A batch may have no rows, as an inner level of lists can. Its three numbers are then 0.
    """

    offsets: Array
    items: list[int]
    shortest: list[int]
    longest: list[int]


# Which of a window's rows comes at each position: a function, or an array on the host.
Order: TypeAlias = Permutation | NDArray[np.uint32]


class Backend(Protocol):
    """Every result is fresh, writable memory that shares nothing with the arguments."""

    def concatenate(self, pieces: Sequence[TensorTable], start: int, rows: int) -> TensorTable:
        """`rows` rows of the pieces laid end to end, from row `start`."""

    def stage(self, piece: TensorTable) -> Any:
        """A piece in whatever form `gather` reads fastest. The piece is of no more use."""

    def join(self, staged: Sequence[Any], skip: int) -> Any:
        """A window: staged pieces end to end, less their first `skip` rows."""

    def gather(self, window: Any, order: Order, start: int, rows: int) -> TensorTable:
        """The window's rows that `order` has at positions `start` to `start + rows`."""

    def end_to_end(self, arrays: Sequence[Array]) -> Array:
        """Any number of flat arrays of one dtype."""

    def restart_offsets(self, offsets: Sequence[Array], borders: Array) -> list[Restarted]:
        """Cut list columns into batches: batch `i` is rows `borders[i]` to `borders[i + 1]`."""

    def pad(self, columns: Sequence[Grids], borders: Array) -> list[Array]:
        """For each column, `starts[-1]` items of padding with its batches laid over them."""


class Device(Protocol):
    """One pass's hold on a device. Every task runs within `reading` or `filling`."""

    nvtx: Any  # CuPy's module, or None

    ordinal: int | None  # of the GPU

    @property
    def backend(self) -> Backend: ...

    @property
    def text_backend(self) -> Backend:
        """Cuts and pads the columns of text, which stay on the host."""

    def reading(self) -> AbstractContextManager[None]: ...

    def filling(self) -> AbstractContextManager[None]: ...

    def upload(self, piece: TensorTable) -> TensorTable: ...

    def note_reader(self, handle: int | None, stream: Any) -> None: ...

    def close(self) -> None: ...
