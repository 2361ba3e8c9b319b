"""A random draw of rows that is made anew for each epoch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

from gpuloader._base.workers import Background
from gpuloader._dataset.readers.base import Reader
from gpuloader._dataset.steps import Purpose
from gpuloader._plan import Slice
from gpuloader._table import AnyTable, Array


class RedrawnReader(Reader):
    """A view with other rows in each epoch, which a loader gets from `for_epoch`.

    Read directly, it has the rows of epoch 0, which are those of `first_epoch`. `draw` takes an
    epoch's number, and returns a reader with equally many rows.
    """

    def __init__(self, draw: Callable[[int], Reader], first_epoch: Reader) -> None:
        super().__init__(first_epoch.schema, first_epoch)
        self._draw = draw
        self._projection: list[str] = []  # what `project` asked for, to apply to later draws
        self.changes_each_epoch = True
        self.is_row_major = first_epoch.is_row_major
        self.is_in_memory = first_epoch.is_in_memory
        self._set_partitions(first_epoch.partition_rows, first_epoch.partition_bytes)

    def for_epoch(self, epoch: int) -> Reader:
        if epoch == 0:
            return self.parents[0].for_epoch(0)
        reader = self._draw(epoch)
        return reader.project(self._projection) if self._projection else reader

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[AnyTable]:
        return self.parents[0].read(slice_, piece_rows, background)

    def take(self, rows: Array) -> AnyTable:
        return self.parents[0].take(rows)

    def describe(self, partition: int) -> str:
        return self.parents[0].describe(partition)

    def project(self, names: Collection[str]) -> Reader:
        reader = RedrawnReader(self._draw, self.parents[0].project(names))
        reader._projection = list(names)
        return reader

    def state_fingerprint(self) -> Iterable[bytes]:
        return [b"each epoch"]


def require_fixed_rows(reader: Reader, operation: str) -> None:
    """Raise if the reader's rows change with the epoch. The error names the `operation`."""
    if reader.changes_each_epoch:
        raise ValueError(
            f"{operation} needs the same rows in every epoch; do it before the draw that has "
            "each_epoch=True"
        )


def purpose_for_epoch(epoch: int, *purpose: int | str) -> Purpose:
    """Return what seeds a draw in this epoch. A draw that is made only once is that of epoch 0."""
    if epoch == 0:
        return purpose
    return (*purpose, "epoch", epoch)
