"""A draw that is made anew for each epoch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

from gpuloader._base.workers import Background
from gpuloader._dataset.readers.base import Reader
from gpuloader._plan import Slice
from gpuloader._table import Array, TensorTable


class RedrawnReader(Reader):
    """By itself it has the rows of epoch 0. A loader asks for each epoch's own."""

    def __init__(self, draw: Callable[[int], Reader], first: Reader) -> None:
        """`draw` takes an epoch, and gives as many rows as `first` has."""
        super().__init__(first.schema, first)
        self._draw, self._names = draw, list[str]()
        self.is_redrawn, self.is_row_major = True, first.is_row_major
        self.is_in_memory = first.is_in_memory
        self._set_partitions(first.partition_rows, first.partition_bytes)

    def for_epoch(self, epoch: int) -> Reader:
        if not epoch:
            return self.parents[0].for_epoch(0)
        reader = self._draw(epoch)
        return reader.project(self._names) if self._names else reader

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        return self.parents[0].read(slice_, piece_rows, background)

    def take(self, rows: Array) -> TensorTable:
        return self.parents[0].take(rows)

    def describe(self, partition: int) -> str:
        return self.parents[0].describe(partition)

    def project(self, names: Collection[str]) -> Reader:
        reader = RedrawnReader(self._draw, self.parents[0].project(names))
        reader._names = list(names)
        return reader

    def state_fingerprint(self) -> Iterable[bytes]:
        return [b"each epoch"]


def require_fixed_rows(reader: Reader, doing: str) -> None:
    if reader.is_redrawn:
        raise ValueError(
            f"{doing} needs the same rows in every epoch; do it before the draw that has "
            "each_epoch=True"
        )


def purpose_in(epoch: int, *purpose: int | str) -> tuple[int | str, ...]:
    """What a draw's randomness comes from. A draw that is fixed has that of epoch 0."""
    return (*purpose, "epoch", epoch) if epoch else purpose
