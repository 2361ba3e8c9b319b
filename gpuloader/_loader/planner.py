"""Makes the plan of an epoch from a loader's settings and a position in its run."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from gpuloader._dataset.readers import PermutedReader, Reader
from gpuloader._loader import mixing
from gpuloader._loader.bucketing import Bucketing
from gpuloader._loader.partitioning import Partitioner
from gpuloader._loader.ranks import Ranks
from gpuloader._loader.transforming import Transforms
from gpuloader._plan import Leg, Permutation, Plan, Shuffle, remaining_positions
from gpuloader._plan.budget import Budget
from gpuloader._plan.state import Position, SavedState, require_same_loader

ShuffleArgument: TypeAlias = Shuffle | Literal["global"]

# For so little data in memory, threads and a small first block would cost more than they gain.
_TINY_BYTES = 1 << 18


class PlannedEpoch(NamedTuple):
    """An epoch's plan, or that of its rest, with the reader and the budget that it was made for.

    The last leg of `start` is the one that the plan runs.
    """

    start: Position
    plan: Plan
    reader: Reader
    budget: Budget


class Planner:
    """Holds the settings that decide a loader's order, and plans each epoch from them."""

    def __init__(
        self,
        reader: Reader,
        batch_size: int,
        shuffle: ShuffleArgument,
        seed: int,
        drop_last: bool,
        buffer_bytes: int,
        bucketing: Bucketing | None,
    ) -> None:
        if bucketing and not shuffle:
            raise ValueError("bucket_by reorders rows; pass shuffle=True or shuffle='local' too")
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self.drop_last = drop_last
        self.buffer_bytes = buffer_bytes
        self.bucketing = bucketing

        self._plan_shuffle: Shuffle
        if shuffle == "global":
            # The reader does the shuffling, so the plan needs windows only for bucketing.
            reader = _with_global_shuffle(reader)
            self._plan_shuffle = "local" if bucketing else False
        else:
            self._plan_shuffle = shuffle
        self._reader = reader
        self._latest_partitioner: tuple[int, Partitioner] | None = None  # and its epoch
        self._has_warned = False
        self.work_bytes = reader.work_bytes()
        self.is_tiny = reader.is_in_memory and self.work_bytes <= _TINY_BYTES

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that an epoch's order depends on but the ranks and batch size. States store it."""
        table_versions = dict.fromkeys(self._reader.table_versions())  # without repeats
        identity: dict[str, Any] = {
            "seed": self.seed,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
            "buffer_bytes": self.buffer_bytes,
            "bucketing": list(self.bucketing) if self.bucketing else None,
            "rows": self._reader.rows,
            "data": self._reader.digest_of_data(quick=True),
            "columns": self._reader.digest_of_columns(),
        }
        if table_versions:
            identity["tables"] = [list(version) for version in table_versions]
        return identity

    def epoch_steps(self, world_size: int) -> int:
        """Returns the number of batches that each rank gets in a whole epoch."""
        leg = Leg(world_size, self.batch_size, steps=0)
        return leg.shard(self._reader.rows, 0, self.drop_last, bool(self._plan_shuffle)).steps

    def resume_position(self, saved: SavedState, random_identity: Mapping[str, Any]) -> Position:
        """Returns where a state resumes, or raises an error if it does not suit this loader.

        `random_identity` is what else the loader's random transforms depend on, if it has any.
        """
        identity = {**self.identity, **random_identity}
        if saved.version == 1:
            identity["data"] = self._reader.digest_of_data()
        require_same_loader(saved, identity, bool(random_identity) or self._reader.is_random)

        position = saved.position
        if saved.identity["rows"] != identity["rows"] and saved.is_at_epoch_end:
            return self._end_of_epoch(position)
        shuffled = bool(self._plan_shuffle)
        try:
            remaining_positions(self._reader.rows, position.legs, self.drop_last, shuffled)
        except ValueError as error:
            raise ValueError(f"the state is damaged ({error}); load another checkpoint") from None
        return position

    def plan(
        self,
        position: Position,
        ranks: Ranks,
        padded: bool,
        transforms: Transforms,
        allows_large_blocks: bool = False,
    ) -> PlannedEpoch:
        """Plans this rank's part of the epoch from `position` on."""
        legs = self._legs_to_run(position.legs, ranks.world_size)
        first_leg = legs[0]
        partitioner = self._partitioner_for(position.epoch)
        cut = position.cut or partitioner.first_cut(ranks.world_size)
        reader, budget = partitioner.repartition(cut.partition_rows, for_lanes=cut.lanes > 0)
        window_rows = cut.window_steps * first_leg.batch_size
        # A state does not say whether its windows were narrow, but their size shows it.
        if cut.lanes and window_rows <= budget.window_rows / 2:
            budget = budget.with_narrow_windows()
        # A loader's transforms see whole blocks, so only without them may a block's size change.
        may_enlarge_blocks = allows_large_blocks and not (transforms.steps or self.bucketing)
        if may_enlarge_blocks and reader.gpu_table is not None:
            budget = budget.with_large_blocks()

        growth = transforms.growth if transforms.steps else reader.decoded_share
        plan = Plan(
            partition_rows=reader.partition_rows,
            shuffle=self._plan_shuffle,
            seed=self.seed,
            epoch=position.epoch,
            drop_last=self.drop_last,
            legs=legs,
            rank=ranks.rank,
            window_steps=cut.window_steps,
            block_steps=budget.block_steps(padded, growth),
            whole_blocks=bool(transforms.steps),
            starts_small=not self.is_tiny,
            lanes=cut.lanes,
        )
        _require_equal_steps(plan)

        if self.shuffle is True and not self._has_warned:
            warning = mixing.weak_mix_warning(
                reader, budget, first_leg.world_size, window_rows, cut.lanes
            )
            if warning:
                self._has_warned = True
                warnings.warn(warning, stacklevel=4)
        return PlannedEpoch(Position(position.epoch, legs, cut), plan, reader, budget)

    def _legs_to_run(self, legs: tuple[Leg, ...], world_size: int) -> tuple[Leg, ...]:
        """Adds a new leg, unless the last one has this world size and batch size."""
        if legs and legs[-1].world_size == world_size and legs[-1].batch_size == self.batch_size:
            return legs
        return (*legs, Leg(world_size, self.batch_size, steps=0))

    def _end_of_epoch(self, position: Position) -> Position:
        """Returns the end of the position's epoch on today's data, so that no rows remain of it."""
        whole_epoch = Leg(world_size=1, batch_size=self._reader.rows, steps=1)
        cut = self._partitioner_for(position.epoch).first_cut(world_size=1)
        return position._replace(legs=(whole_epoch,), cut=cut)

    def _partitioner_for(self, epoch: int) -> Partitioner:
        """Returns the partitioner of an epoch. Drawing its rows can be costly, so one is kept."""
        if not self._reader.changes_each_epoch:
            epoch = 0  # all epochs have the same rows
        if self._latest_partitioner is not None:
            kept_epoch, partitioner = self._latest_partitioner
            if kept_epoch == epoch:
                return partitioner
        reader = self._reader.for_epoch(epoch)
        partitioner = Partitioner(reader, self.shuffle is True, self.buffer_bytes, self.batch_size)
        self._latest_partitioner = (epoch, partitioner)
        return partitioner


def _require_equal_steps(plan: Plan) -> None:
    """Raises an error if the rows cannot give all ranks the same number of batches."""
    try:
        _ = plan.shard
    except ValueError as error:
        if len(plan.legs) == 1:
            raise
        problem = str(error).partition(";")[0]  # without its advice
        previous_leg = plan.legs[-2]
        raise ValueError(
            f"the rest of epoch {plan.epoch} cannot be shared out: {problem}; "
            f"resume on {previous_leg.world_size} ranks at batch_size={previous_leg.batch_size}, "
            f"or give those rows up with set_epoch({plan.epoch + 1})"
        ) from None


def _with_global_shuffle(reader: Reader) -> Reader:
    if not reader.is_seekable:
        raise ValueError(
            "shuffle='global' is for data in memory or wholly cached; call cache() or cache(path) "
            "on the dataset, or pass shuffle=True"
        )
    if reader.rows > Permutation.MAX_SIZE:
        raise ValueError(
            f"shuffle='global' takes up to {Permutation.MAX_SIZE:,} rows; pass shuffle=True"
        )
    return PermutedReader(reader)
