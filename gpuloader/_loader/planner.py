"""From a loader's settings and a position in the run to the plan of a pass."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from gpuloader._dataset.readers import PermutedReader, Reader
from gpuloader._loader import mixing
from gpuloader._loader.bucketing import Bucketing
from gpuloader._loader.ranks import Ranks
from gpuloader._loader.transforming import Transforms
from gpuloader._plan import Leg, Permutation, Plan, Shuffle, owed_after
from gpuloader._plan.budget import Budget
from gpuloader._plan.lanes import ENOUGH_LANES, MOST_LANES
from gpuloader._plan.state import Cut, Position, Saved, require_same_loader

ShuffleArgument: TypeAlias = Shuffle | Literal["global"]

_TINY_BYTES = 1 << 18


class Planned(NamedTuple):
    """`start` ends with the leg that the pass runs."""

    start: Position
    plan: Plan
    reader: Reader
    budget: Budget


class Planner:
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
        self.batch_size, self.shuffle, self.drop_last = batch_size, shuffle, drop_last
        self.buffer_bytes, self.bucketing = buffer_bytes, bucketing
        # A true permutation is a reader of its own, which the plan goes through in order.
        self._in_plan: Shuffle = (bool(bucketing) and "local") if shuffle == "global" else shuffle
        reader = _permuted(reader) if shuffle == "global" else reader
        self._reader, self.seed = reader, seed
        self._latest: tuple[int, _Arrangements] | None = None
        self._has_warned = False
        self.work_bytes = reader.work_bytes()
        # For so little, threads and a small first block would cost more than they gain.
        self.is_tiny = reader.is_in_memory and self.work_bytes <= _TINY_BYTES

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that the order of an epoch depends on, but for the ranks and the batch size."""
        tables = [list(version) for version in dict.fromkeys(self._reader.table_versions())]
        return {
            "seed": self.seed,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
            "buffer_bytes": self.buffer_bytes,
            "bucketing": self.bucketing and list(self.bucketing),
            "rows": self._reader.rows,
            "data": self._reader.digest_of_data(quick=True),
            "columns": self._reader.digest_of_columns(),
            **({"tables": tables} if tables else {}),
        }

    def steps(self, world_size: int) -> int:
        leg = Leg(world_size, self.batch_size, 0)
        return leg.share(self._reader.rows, 0, self.drop_last, bool(self._in_plan)).steps

    def position_of(self, saved: Saved, of_draws: Mapping[str, Any]) -> Position:
        """Where a state has this loader go on, if it can.

        `of_draws` is what else the loader's own random transforms depend on, if it has any.
        """
        identity, position = {**self.identity, **of_draws}, saved.position
        if saved.version == 1:
            identity = {**identity, "data": self._reader.digest_of_data()}
        require_same_loader(saved, identity, bool(of_draws) or self._reader.is_random)
        if saved.identity["rows"] != identity["rows"] and saved.has_finished:
            return self._end_of(position)
        try:
            owed_after(self._reader.rows, position.legs, self.drop_last, bool(self._in_plan))
        except ValueError as error:
            raise ValueError(f"the state is damaged ({error}); load another checkpoint") from None
        return position

    def _end_of(self, position: Position) -> Position:
        """The last step of that epoch on today's data, which leaves an empty rest as it did."""
        leg = Leg(1, self._reader.rows, 1)
        return position._replace(legs=(leg,), cut=self._epoch(position.epoch).first_cut(1))

    def plan(
        self,
        position: Position,
        ranks: Ranks,
        padded: bool,
        transforms: Transforms,
        allows_large_blocks: bool = False,
    ) -> Planned:
        legs, sizes = position.legs, (ranks.world_size, self.batch_size)
        if not legs or legs[-1][:2] != sizes:
            legs = (*legs, Leg(*sizes, 0))
        arrangements = self._epoch(position.epoch)
        cut = position.cut or arrangements.first_cut(ranks.world_size)
        reader, budget = arrangements.cut_to(cut.partition_rows, cut.lanes > 0)
        window_rows = cut.window_steps * legs[0].batch_size
        # A state does not say whether its budget was narrowed, but its small windows show it.
        if cut.lanes and window_rows <= budget.window_rows / 2:
            budget = budget.narrowed()
        # A loader's transforms see whole blocks, so only without them is a block's size free.
        is_free = allows_large_blocks and not (transforms.steps or self.bucketing)
        if is_free and reader.resident is not None:
            budget = budget.with_large_blocks()
        growth = transforms.growth if transforms.steps else reader.decoded_share
        plan = Plan(
            reader.partition_rows, self._in_plan, self.seed, position.epoch, self.drop_last,
            legs, ranks.rank, cut.window_steps, budget.block_steps(padded, growth),
            whole_blocks=bool(transforms.steps), starts_small=not self.is_tiny, lanes=cut.lanes,
        )  # fmt: skip
        try:
            _ = plan.share
        except ValueError as error:
            if len(legs) == 1:
                raise
            raise ValueError(
                f"the rest of epoch {position.epoch} cannot be shared out: "
                f"{str(error).partition(';')[0]}; resume on {legs[-2].world_size} ranks at "
                f"batch_size={legs[-2].batch_size}, or give those rows up with "
                f"set_epoch({position.epoch + 1})"
            ) from None
        warning = mixing.weak_mix_warning(
            reader, budget, legs[0].world_size, window_rows, cut.lanes
        )
        if warning and self.shuffle is True and not self._has_warned:
            self._has_warned = True
            warnings.warn(warning, stacklevel=4)
        return Planned(Position(position.epoch, legs, cut), plan, reader, budget)

    def _epoch(self, epoch: int) -> _Arrangements:
        """A draw for each epoch can be costly, so the latest is kept."""
        epoch = epoch if self._reader.is_redrawn else 0
        if (latest := self._latest) is None or latest[0] != epoch:
            reader = self._reader.for_epoch(epoch)
            arrangements = _Arrangements(reader, self.shuffle, self.buffer_bytes, self.batch_size)
            self._latest = latest = epoch, arrangements
        return latest[1]


class _Arrangements:
    """One epoch's rows, in the partitions that each cut gives them."""

    def __init__(
        self, reader: Reader, shuffle: ShuffleArgument, buffer_bytes: int, batch_size: int
    ) -> None:
        self._reader, self._is_mixed = reader, shuffle is True
        self._sizes = buffer_bytes, batch_size
        self._whole = reader, self._budget(reader)
        self._arranged: dict[tuple[int, bool], tuple[Reader, Budget]] = {}
        self._first_cuts: dict[int, Cut] = {}

    def first_cut(self, world_size: int) -> Cut:
        if world_size not in self._first_cuts:
            rows = self._whole[1].partition_rows(world_size, mixed=self._is_mixed)
            reader, budget = self.cut_to(rows, for_lanes=False)
            cut = self._is_mixed and self._better_cut(reader, budget, rows, world_size)
            self._first_cuts[world_size] = cut or Cut(budget.window_steps, rows)
        return self._first_cuts[world_size]

    def cut_to(self, rows: int, for_lanes: bool) -> tuple[Reader, Budget]:
        if (rows, for_lanes) not in self._arranged:
            reader = self._reader.in_source_order() if for_lanes else self._reader
            reader = reader.repartition(rows, any_order=self._is_mixed)
            if reader is self._reader and not for_lanes:
                return self._whole
            budget = self._budget(reader, reader.held_share if for_lanes else 1)
            self._arranged[rows, for_lanes] = reader, budget
        return self._arranged[rows, for_lanes]

    def _better_cut(self, reader: Reader, budget: Budget, rows: int, world_size: int) -> Cut | None:
        """A cut that mixes better than the plain one, or None if there is no need or no way."""
        partitions = mixing.partitions_mixed(reader, budget, world_size)
        if partitions is None or not mixing.is_worth_slicing(reader, budget, partitions):
            return None
        # The plain budget counts text as Python strings. A window holds it as bytes or ids, so it
        # has room for more rows, and that may make lanes unnecessary.
        roomy = self._budget(reader, reader.held_share)
        if world_size == 1 and roomy.fits_as_one_window():
            return Cut(reader.rows // self._sizes[1] + 1, rows)
        more_partitions = mixing.partitions_mixed(reader, roomy, world_size) or partitions
        if not mixing.is_worth_slicing(reader, roomy, more_partitions):
            return Cut(roomy.window_steps, rows)
        # A view's partitions must be long, since a lane may enter a source's anew with each.
        rows = budget.window_rows if reader.has_own_borders else rows
        reader, budget = self.cut_to(rows, for_lanes=True)
        lanes = mixing.count_lanes(reader, budget, world_size, partitions)
        if lanes < MOST_LANES and reader.has_own_borders:
            rows = reader.rows  # the source is costly to enter, so each lane goes straight on
        elif lanes <= ENOUGH_LANES:
            # Slices are costly here, so smaller windows make room to keep each lane's partition.
            narrow = budget.narrowed()
            kept = min(mixing.count_lanes(reader, narrow, world_size, partitions), ENOUGH_LANES)
            if kept >= max(lanes, 2):
                return Cut(narrow.window_steps, rows, kept)
        return Cut(budget.window_steps, rows, lanes) if lanes else None

    def _budget(self, reader: Reader, held_share: float = 1) -> Budget:
        sizes = reader.partition_rows, reader.partition_bytes
        return Budget(*self._sizes, *sizes, len(reader.schema), held_share)


def _permuted(reader: Reader) -> Reader:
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
