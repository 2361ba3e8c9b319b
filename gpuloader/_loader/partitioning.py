"""Chooses how an epoch's rows are cut: the sizes of partitions and windows, and the lanes."""

from __future__ import annotations

from typing import NamedTuple

from gpuloader._dataset.readers import Reader
from gpuloader._loader import mixing
from gpuloader._plan.budget import Budget
from gpuloader._plan.lanes import ENOUGH_LANES, MAX_LANES
from gpuloader._plan.state import Cut


class Partitioning(NamedTuple):
    """A reader in partitions of some size, and the budget for those partitions."""

    reader: Reader
    budget: Budget


class Partitioner:
    """Cuts one epoch's rows, and remembers the results, which can be costly to make.

    `mixes_partitions` is true for `shuffle=True`, the only order that may use lanes.
    """

    def __init__(
        self, reader: Reader, mixes_partitions: bool, buffer_bytes: int, batch_size: int
    ) -> None:
        self._mixes_partitions = mixes_partitions
        self._buffer_bytes = buffer_bytes
        self._batch_size = batch_size
        self._original = Partitioning(reader, self._budget_for(reader))
        self._partitionings: dict[tuple[int, bool], Partitioning] = {}
        self._cuts_by_world_size: dict[int, Cut] = {}

    def first_cut(self, world_size: int) -> Cut:
        """Returns the cut for an epoch that starts on `world_size` ranks."""
        if world_size not in self._cuts_by_world_size:
            self._cuts_by_world_size[world_size] = self._choose_cut(world_size)
        return self._cuts_by_world_size[world_size]

    def repartition(self, partition_rows: int, for_lanes: bool) -> Partitioning:
        """Returns the rows in partitions of about that size, if the source can be cut anywhere."""
        key = (partition_rows, for_lanes)
        if key not in self._partitionings:
            original = self._original.reader
            reader = original.in_source_order() if for_lanes else original
            reader = reader.repartition(partition_rows, any_order=self._mixes_partitions)
            if reader is original and not for_lanes:
                return self._original
            budget = self._budget_for(reader, reader.held_share if for_lanes else 1)
            self._partitionings[key] = Partitioning(reader, budget)
        return self._partitionings[key]

    def _choose_cut(self, world_size: int) -> Cut:
        """Returns the first cut that mixes well enough: plain, with larger windows, or in lanes."""
        partition_rows = self._original.budget.partition_rows(world_size, self._mixes_partitions)
        reader, budget = self.repartition(partition_rows, for_lanes=False)
        plain_cut = Cut(budget.window_steps, partition_rows)
        if not self._mixes_partitions:
            return plain_cut
        partitions = mixing.partitions_per_window(reader, budget, world_size, budget.window_rows)
        if partitions is None or not mixing.is_worth_slicing(reader, budget, partitions):
            return plain_cut

        if window_steps := self._larger_window_steps(reader, world_size, partitions):
            return Cut(window_steps, partition_rows)

        if reader.has_unaligned_partitions:
            # A view's partitions must be long, since a lane may enter a source's anew with each.
            partition_rows = budget.window_rows
        return self._cut_with_lanes(partition_rows, world_size, partitions) or plain_cut

    def _larger_window_steps(
        self, reader: Reader, world_size: int, partitions: float
    ) -> int | None:
        """Returns the steps in a larger window, if one fits and makes lanes unnecessary.

        The plain budget counts text as Python strings. A window holds it as bytes or ids, so it has
        room for more rows than the plain window's whole `partitions`.
        """
        budget = self._budget_for(reader, reader.held_share)
        if world_size == 1 and budget.fits_as_one_window():
            return reader.rows // self._batch_size + 1
        more = mixing.partitions_per_window(reader, budget, world_size, budget.window_rows)
        if mixing.is_worth_slicing(reader, budget, more or partitions):
            return None
        return budget.window_steps

    def _cut_with_lanes(
        self, partition_rows: int, world_size: int, partitions: float
    ) -> Cut | None:
        """Returns a cut with lanes, or None if it mixes no better than whole `partitions`."""
        reader, budget = self.repartition(partition_rows, for_lanes=True)
        lanes = mixing.count_lanes(reader, budget, world_size, partitions)
        if lanes < MAX_LANES and reader.has_unaligned_partitions:
            partition_rows = reader.rows  # the source is costly to enter, so lanes go straight on
        elif lanes <= ENOUGH_LANES:
            # Slices are costly here, so smaller windows make room to keep each lane's partition.
            narrow = budget.with_narrow_windows()
            narrow_lanes = mixing.count_lanes(reader, narrow, world_size, partitions)
            narrow_lanes = min(narrow_lanes, ENOUGH_LANES)
            if narrow_lanes >= max(lanes, 2):
                return Cut(narrow.window_steps, partition_rows, narrow_lanes)
        return Cut(budget.window_steps, partition_rows, lanes) if lanes else None

    def _budget_for(self, reader: Reader, held_share: float = 1) -> Budget:
        return Budget(
            self._buffer_bytes,
            self._batch_size,
            reader.partition_rows,
            reader.partition_bytes,
            len(reader.schema),
            held_share,
        )
