"""What a loader tells its reader about the pass that is about to begin."""

from __future__ import annotations

from typing import NamedTuple


class LaneDemand(NamedTuple):
    """A description of a pass that reads from several places in turn (see `_plan/lanes.py`).

    Such a pass comes back to a partition for one slice after another.

    Attributes:
        lanes: The number of places. Each lane goes on from where it left off.
        share: The fraction of all the rows that one round over the lanes takes.
        keep_bytes: The memory allowed for what is kept of partitions between their slices.
    """

    lanes: int
    share: float
    keep_bytes: int


class PassSettings(NamedTuple):
    """The settings that are particular to one pass over a reader.

    Attributes:
        seed: The loader's seed, for random transforms and permutations.
        epoch: The epoch's number, for the same.
        cudf_piece_bytes: If given, cuDF decodes files on the GPU, in pieces of about this size.
        demand: Given if the pass comes back to partitions for further slices.
        keep_bytes: The `LaneDemand.keep_bytes` for views that make a demand of their own.
    """

    seed: int
    epoch: int
    cudf_piece_bytes: int | None = None
    demand: LaneDemand | None = None
    keep_bytes: int = 0
