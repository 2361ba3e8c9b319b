"""From a loader's settings and a position in the run to the plan of a pass."""

from __future__ import annotations

import warnings
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from gpuloader._dataset.readers import Permuted, Reader
from gpuloader._loader.bucketing import Bucketing
from gpuloader._loader.ranks import Ranks
from gpuloader._loader.transforming import Transforms
from gpuloader._plan import Leg, Permutation, Plan, Shuffle, owed_after
from gpuloader._plan.budget import Budget
from gpuloader._plan.state import Cut, Position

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
        self._reader, self._seed = reader, seed
        self._whole = reader, self._budget(reader)
        self._by_partition_rows: dict[int, tuple[Reader, Budget]] = {}
        self._has_warned = False
        self.work_bytes = reader.work_bytes()
        # For so little, threads and a small first block would cost more than they gain.
        self.is_tiny = reader.is_in_memory and self.work_bytes <= _TINY_BYTES

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that the order of an epoch depends on, but for the ranks and the batch size."""
        return {
            "seed": self._seed,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
            "buffer_bytes": self.buffer_bytes,
            "bucketing": self.bucketing and list(self.bucketing),
            "rows": self._reader.rows,
            "data": self._reader.digest_of_data(),
            "columns": self._reader.digest_of_columns(),
        }

    def steps(self, world_size: int) -> int:
        leg = Leg(world_size, self.batch_size, 0)
        return leg.share(self._reader.rows, 0, self.drop_last, bool(self._in_plan)).steps

    def require_possible(self, position: Position) -> None:
        try:
            owed_after(self._reader.rows, position.legs, self.drop_last, bool(self._in_plan))
        except ValueError as error:
            raise ValueError(f"the state is damaged ({error}); load another checkpoint") from None

    def plan(
        self, position: Position, ranks: Ranks, padded: bool, transforms: Transforms
    ) -> Planned:
        legs, sizes = position.legs, (ranks.world_size, self.batch_size)
        if not legs or legs[-1][:2] != sizes:
            legs = (*legs, Leg(*sizes, 0))
        cut = position.cut or self._first_cut(ranks.world_size)
        reader, budget = self._cut_to(cut.partition_rows)
        # A loader's transforms see whole blocks, so only without them is a block's size free.
        growth = transforms.growth if transforms.steps else reader.decoded_share
        plan = Plan(
            reader.partition_rows, self._in_plan, self._seed, position.epoch, self.drop_last,
            legs, ranks.rank, cut.window_steps, budget.block_steps(padded, growth),
            whole_blocks=bool(transforms.steps), starts_small=not self.is_tiny,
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
        if (
            self.shuffle is True
            and not self._has_warned
            and (held := budget.too_few_partitions(ranks.world_size))
        ):
            self._has_warned = True
            warnings.warn(
                f"the shuffle's mix is weak: a window holds only {held:.2g} row groups, and a "
                "row group is read in order; raise buffer_bytes or write smaller row groups",
                stacklevel=4,
            )
        return Planned(Position(position.epoch, legs, cut), plan, reader, budget)

    def _first_cut(self, world_size: int) -> Cut:
        rows = self._whole[1].partition_rows(world_size, mixed=self.shuffle is True)
        return Cut(self._cut_to(rows)[1].window_steps, rows)

    def _cut_to(self, rows: int) -> tuple[Reader, Budget]:
        if rows not in self._by_partition_rows:
            reader = self._reader.repartition(rows, any_order=self.shuffle is True)
            is_same = reader is self._reader
            self._by_partition_rows[rows] = (
                self._whole if is_same else (reader, self._budget(reader))
            )
        return self._by_partition_rows[rows]

    def _budget(self, reader: Reader) -> Budget:
        sizes = reader.partition_rows, reader.partition_bytes
        return Budget(self.buffer_bytes, self.batch_size, *sizes, len(reader.schema))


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
    return Permuted(reader)
