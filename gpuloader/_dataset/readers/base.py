"""Rows in partitions of known size. That is all the plan needs, however the rows come about."""

from __future__ import annotations

import copy
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from gpuloader._base.errors import DataError
from gpuloader._base.workers import Background, no_background
from gpuloader._dataset.steps import TransformStep
from gpuloader._plan import Slice
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._table import Array, Schema, TensorTable
from gpuloader._table.rows import concat, no_rows, slice_rows, take

# What is decoded at once where no loader's buffer says otherwise.
PIECE_BYTES = 32 << 20
# Without seeking, each partition of a `TakingReader` reader decodes some rows only to pass them over.
_UNSEEKABLE_GRAIN = 16
# So many threads may be in different partitions of it at once.
_VIRTUAL_LANES = 8


class LaneDemand(NamedTuple):
    """A pass reads on from `lanes` places in turn, and takes a `share` of all rows each time round.

    It allows `keep_bytes` for what is kept of a partition between its slices.
    """

    lanes: int
    share: float
    keep_bytes: int


class PassSettings(NamedTuple):
    """What is particular to a pass.

    Attributes:
        cudf_piece_bytes: If given, files are decoded on the GPU.
        demand: Given if the pass comes back to partitions for further slices.
        keep_bytes: For views that make such a demand of their own.
    """

    seed: int
    epoch: int
    cudf_piece_bytes: int | None = None
    demand: LaneDemand | None = None
    keep_bytes: int = 0


class UnknownInput(NamedTuple):
    """Among a reader's `cache_key_parts`: something that could change without our seeing it."""

    what: str


class Reader(ABC):
    """Its tables have text as Arrow arrays, may be `RowMajorTable`, and may share a source's memory.

    Attributes:
        first_rows: Of each partition, and then the number of rows.
        partition_bytes: About what each partition weighs, once decoded.
        device: The GPU that the rows are on, if they are.
        is_seekable: Whether any row can be had without reading those around it.
        is_in_memory: Whether its rows need only be copied.
        decoded_share: Of `partition_bytes`; below 1 where text is turned into ids as it is read.
        held_share: Of `partition_bytes`, what a window holds. Python strings come only in blocks.
        is_redrawn: Whether it has other rows in each epoch.
        has_own_borders: Whether its partitions end wherever they happen to in a source's own.
        is_random: Whether a row's values depend on the pass, and on the rows read with it.
        is_stored: Whether the tables are `RowMajorTable`.
        fills_blocks: Whether it has `take_block`.
    """

    partition_rows: list[int]
    first_rows: Array
    partition_bytes: Array
    is_row_major = fills_blocks = is_in_memory = False
    decoded_share = held_share = 1.0
    _demand: LaneDemand | None = None

    def __init__(self, schema: Schema, *parents: Reader) -> None:
        self.schema, self.parents = schema, parents
        self.device: int | None = parents[0].device if parents else None
        self.is_seekable: bool = all(parent.is_seekable for parent in parents)
        self.is_random: bool = any(parent.is_random for parent in parents)
        self.is_redrawn: bool = any(parent.is_redrawn for parent in parents)
        self.has_own_borders: bool = any(parent.has_own_borders for parent in parents)

    @property
    def rows(self) -> int:
        return int(self.first_rows[-1])

    @property
    def resident(self) -> TensorTable | None:
        """All the rows as one table, if they lie so on a GPU. Offsets need not start at 0."""
        return None

    @property
    def row_bytes(self) -> float:
        return max(float(self.partition_bytes.sum()) / max(self.rows, 1), 1)

    @abstractmethod
    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        """A slice's rows, cut wherever its partition has a multiple of `piece_rows`.

        The call may start downloads, but all other work waits until a piece is asked for.
        """

    def best_piece_rows(self, partition: int, allowed: int) -> int:
        """Going by `partition_bytes`, a piece is `allowed` so many rows. Others may be faster."""
        return allowed

    def bytes_among_many(self, slice_: Slice) -> float:
        """What `read_many` would decode for this slice; infinite if it cannot take the slice."""
        return math.inf

    def read_many(self, slices: Sequence[Slice], background: Background) -> Iterator[TensorTable]:
        """As `read`, but one piece has all the slices."""
        raise NotImplementedError

    def fuse(self, step: TransformStep) -> Reader | None:
        """One that applies `step` as it decodes, if that is cheaper. It serves only to read."""
        return None

    def work_bytes(self) -> int:
        """About what a pass over everything costs, in bytes of data."""
        return max(
            [
                int(self.partition_bytes.sum()),
                *(parent.work_bytes() for parent in self.parents if not parent.is_seekable),
            ]
        )

    @abstractmethod
    def state_fingerprint(self) -> Iterable[bytes]:
        """What tells these rows from others of the same parents. Stored states depend on it."""

    def quick_fingerprint(self) -> Iterable[bytes]:
        """As `state_fingerprint`, but at no cost for each row. States from version 2 on have it."""
        return self.state_fingerprint()

    def most_lanes(self, demand: LaneDemand) -> float:
        """From how many places in turn it can be read, without decoding it many times over."""
        return min((parent.most_lanes(demand) for parent in self.parents), default=math.inf)

    def take(self, rows: Array) -> TensorTable:
        """Some rows, in the order given and in memory of their own."""
        is_rising = bool((rows[1:] >= rows[:-1]).all())
        order = None if is_rising else np.argsort(rows, kind="stable")
        rising = rows if order is None else rows[order]
        cuts: Array = np.searchsorted(rising, self.first_rows)
        tables: list[TensorTable] = []
        for partition in np.flatnonzero(np.diff(cuts)).tolist():
            own = rising[cuts[partition] : cuts[partition + 1]] - self.first_rows[partition]
            slice_ = Slice(partition, int(own[0]), int(own[-1]) + 1)
            pieces = self.read(slice_, min(slice_.stop, self.piece_rows(partition)), no_background)
            tables += picked(pieces, slice_.start, [own])
        if order is None:
            return concat(tables) if tables else no_rows(self.schema)
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return take(concat(tables), places)

    def take_block(self, rows: Array) -> TensorTable:
        """As `take`, but on the host, plain and aligned: fit to be handed over as it is."""
        raise NotImplementedError

    def span(
        self, start: int, stop: int, background: Background = no_background
    ) -> Iterator[TensorTable]:
        """Rows `start` to `stop`, in pieces."""
        first = int(np.searchsorted(self.first_rows, start, "right")) - 1
        for partition in range(first, int(np.searchsorted(self.first_rows, stop))):
            begins, ends = self.first_rows[partition : partition + 2].tolist()
            if begins < ends:
                slice_ = Slice(partition, max(start - begins, 0), min(stop, ends) - begins)
                yield from self.read(slice_, self.piece_rows(partition), background)

    def describe(self, partition: int) -> str:
        return f"rows {self.first_rows[partition]:,} to {self.first_rows[partition + 1]:,}"

    def piece_rows(self, partition: int) -> int:
        weight = max(int(self.partition_bytes[partition]), 1)
        return max(self.partition_rows[partition] * 2 * PIECE_BYTES // weight, 1)

    def bytes_before(self, rows: Array) -> Array:
        return np.interp(rows, self.first_rows, np.cumsum([0, *self.partition_bytes]))

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        """In partitions of about `rows`, if it can be cut anywhere.

        With `any_order`, the rows may also be put in an order that is cheaper to read or mixes
        better.
        """
        return self

    def in_source_order(self) -> Reader:
        """The same rows, with any order undone that jumps about in a source."""
        return self

    def for_epoch(self, epoch: int) -> Reader:
        """With that epoch's rows, if it `is_redrawn`."""
        if not self.is_redrawn:
            return self
        return self._rebuilt([parent.for_epoch(epoch) for parent in self.parents])

    def in_pieces(self, size: int = PIECE_BYTES) -> Reader:
        """Arranged for a pass over everything."""
        return self.repartition(max(int(size / self.row_bytes), 1))

    def project(self, names: Collection[str]) -> Reader:
        """The same partitions, with these columns and as few others as possible."""
        return self

    def for_pass(self, reading: PassSettings) -> Reader:
        reader = self._over(parent.for_pass(reading) for parent in self.parents)
        reader._demand = reading.demand
        return reader

    def require_fills(self) -> None:
        """Fail now on nulls that metadata shows, and not an hour into training."""
        errors = []
        for parent in self.parents:
            try:
                parent.require_fills()
            except DataError as error:
                errors.append(error)
        if len(errors) > 1:
            messages = "".join(f"\n  {error}" for error in errors)
            raise DataError(f"{len(errors)} datasets cannot be loaded as they are:{messages}")
        if errors:
            raise errors[0]

    def digest_of_data(self, quick: bool = False) -> str:
        """The same for the same rows, wherever they are kept."""
        own = self.quick_fingerprint() if quick else self.state_fingerprint()
        return digest([*own, *(parent.digest_of_data(quick).encode() for parent in self.parents)])

    def selected_columns(self) -> list[SelectedColumn] | None:
        """How its columns are loaded from the source. None if they are changed after that."""
        first, *others = [parent.selected_columns() for parent in self.parents] or [None]
        if first is None or any(repr(other) != repr(first) for other in others):  # NaN is a fill
            return None
        return [column for column in first if column.batch_name in self.schema]

    def table_versions(self) -> list[tuple[str, int]]:
        """The format and version of each Delta or Iceberg table that the rows come from."""
        return [version for parent in self.parents for version in parent.table_versions()]

    def digest_of_columns(self) -> str:
        inputs = [parent.digest_of_columns() for parent in self.parents]
        return digest([repr((types_of(self.schema), inputs)).encode()])

    def cache_key_parts(self) -> Iterator[Any]:
        """Everything that the rows depend on, for a cache's key."""
        yield from self.state_fingerprint()
        for parent in self.parents:
            yield from parent.cache_key_parts()

    def _set_partitions(self, rows: Sequence[int] | Array, weights: Array) -> None:
        self.partition_rows = np.asarray(rows, np.int64).tolist()
        self.first_rows = np.cumsum([0, *self.partition_rows], dtype=np.int64)
        self.partition_bytes = np.ceil(weights).astype(np.int64)

    def _rebuilt(self, parents: Sequence[Reader]) -> Reader:
        """The same view of these parents, whose partitions may differ from the old ones'."""
        return self._over(parents)

    def _over(self, parents: Iterable[Reader]) -> Self:
        reader = copy.copy(self)
        reader.parents = tuple(parents)
        return reader


class TakingReader(Reader):
    """A reader that only knows how to `take`, and so can be cut anywhere."""

    def __init__(self, schema: Schema, rows: int, row_bytes: float, *parents: Reader) -> None:
        super().__init__(schema, *parents)
        self.has_own_borders = not self.is_seekable
        self._cut(rows, max(int(PIECE_BYTES / row_bytes), 1), row_bytes)

    @abstractmethod
    def take(self, rows: Array) -> TensorTable: ...

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        first = self.first_rows[slice_.partition]
        wider = whole_pieces(self, slice_, piece_rows)
        pieces = (self.take(first + np.arange(*each)) for each in piece_bounds(wider, piece_rows))
        return trim_pieces(pieces, wider, slice_)

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        reader = copy.copy(self)
        grain = rows if self.is_seekable else rows * _UNSEEKABLE_GRAIN
        reader._cut(self.rows, grain, self.row_bytes)
        return reader

    def for_pass(self, reading: PassSettings) -> Reader:
        reader = self._over(
            parent.for_pass(self._reading_of(index, reading))
            for index, parent in enumerate(self.parents)
        )
        reader._demand = reading.demand
        return reader

    def most_lanes(self, demand: LaneDemand) -> float:
        return min(
            parent.most_lanes(self._demand_of(index, demand))
            for index, parent in enumerate(self.parents)
        )

    def in_pieces(self, size: int = PIECE_BYTES) -> Reader:
        return super().in_pieces(size if self.is_seekable else size // _UNSEEKABLE_GRAIN)

    def project(self, names: Collection[str]) -> Reader:
        reader = self._over(parent.project(names) for parent in self.parents)
        reader.schema = reader.parents[0].schema
        return reader

    def _reading_of(self, parent: int, reading: PassSettings) -> PassSettings:
        """Even in order, each piece takes up a parent's partition where the last one left it."""
        if self.is_seekable:
            return reading
        share = min(_VIRTUAL_LANES / max(_UNSEEKABLE_GRAIN * len(self.partition_rows), 1), 1)
        demand = reading.demand or LaneDemand(_VIRTUAL_LANES, share, reading.keep_bytes)
        return reading._replace(demand=self._demand_of(parent, demand))

    def _demand_of(self, parent: int, demand: LaneDemand) -> LaneDemand:
        return demand

    def _cut(self, rows: int, each: int, row_bytes: float) -> None:
        sizes = np.diff([*range(0, rows, each), rows])
        self._set_partitions(sizes, sizes * row_bytes)


def piece_bounds(slice_: Slice, piece_rows: int) -> Iterator[tuple[int, int]]:
    inner = range(slice_.start - slice_.start % piece_rows + piece_rows, slice_.stop, piece_rows)
    return pairwise([slice_.start, *inner, slice_.stop])


def whole_pieces(reader: Reader, slice_: Slice, piece_rows: int) -> Slice:
    """What to read for `slice_`. Random rows repeat only if they are read in the same company.

    Lanes give the same slices after any resume, so those need no widening.
    """
    if not reader.is_random or reader._demand:
        return slice_
    partition, start, stop = slice_
    stop = min(stop + -stop % piece_rows, reader.partition_rows[partition])
    return Slice(partition, start - start % piece_rows, stop)


def trim_pieces(pieces: Iterator[TensorTable], read: Slice, wanted: Slice) -> Iterator[TensorTable]:
    if read == wanted:
        yield from pieces
        return
    first = read.start
    for piece in pieces:
        yield slice_rows(
            piece, max(wanted.start - first, 0), min(wanted.stop - first, piece.num_rows)
        )
        first += piece.num_rows


def picked(
    pieces: Iterator[TensorTable], first_row: int, wanted: Iterable[Array]
) -> Iterator[TensorTable]:
    """For each array of rows, a table of them. The rows never fall, so one piece is held."""
    start = stop = first_row
    for rows in wanted:
        tables = []
        while len(rows):
            while rows[0] >= stop:
                piece = next(pieces)
                start, stop = stop, stop + piece.num_rows
            count = np.searchsorted(rows, stop)
            tables.append(take(piece, rows[:count] - start))
            rows = rows[count:]
        yield concat(tables)


def types_of(schema: Schema) -> list[Any]:
    return [(f.name, f.dtype.name, f.shape, f.depth, f.unit) for f in schema.values()]


def digest(parts: Iterable[Any]) -> str:
    state = hashlib.sha256()
    for part in parts:
        state.update(part)
    return state.hexdigest()[:16]
