"""Whether a shuffle reads partitions whole or through lanes, and how well that then mixes."""

from __future__ import annotations

from gpuloader._dataset.readers import LaneDemand, Reader
from gpuloader._plan.budget import Budget
from gpuloader._plan.lanes import ENOUGH_LANES, MOST_LANES

# Slices of smaller partitions cost too much for what more than `ENOUGH_LANES` gain.
_LARGE_PARTITION_ROWS = 1 << 19
_MIN_SLICE_ROWS = 16


def partitions_mixed(reader: Reader, budget: Budget, world_size: int) -> float | None:
    """How many a window holds if they are read whole; None if one window has every row."""
    if not reader.rows or (world_size == 1 and reader.rows <= budget.window_rows):
        return None
    return _window_rows(reader, budget, world_size) / budget.typical_rows


def is_worth_slicing(reader: Reader, budget: Budget, partitions: float) -> bool:
    enough = MOST_LANES if budget.typical_rows >= _LARGE_PARTITION_ROWS else ENOUGH_LANES
    return partitions < enough or reader.has_own_borders


def count_lanes(reader: Reader, budget: Budget, world_size: int, partitions: float) -> int:
    """As many as the reader affords, or none if whole `partitions` mix as well."""
    affordable = reader.most_lanes(demand_of(reader, budget, world_size, MOST_LANES))
    useful = max(_window_rows(reader, budget, world_size) // _MIN_SLICE_ROWS, 1)
    lanes = int(min(affordable, useful, MOST_LANES))
    # Even one lane starts at another row in each epoch, and decodes a view's source only once.
    is_stuck = world_size > 1 and reader.rows / world_size < budget.typical_rows
    return lanes if lanes > max(partitions, 1) or is_stuck or reader.has_own_borders else 0


def demand_of(reader: Reader, budget: Budget, world_size: int, lanes: int) -> LaneDemand:
    share = _window_rows(reader, budget, world_size) / max(reader.rows, 1)
    return LaneDemand(lanes, share, budget.keep_bytes)


def weak_mix_warning(
    reader: Reader, budget: Budget, world_size: int, window_rows: int, lanes: int
) -> str | None:
    if world_size == 1 and reader.rows <= window_rows:
        return None
    partitions = min(window_rows, reader.rows // world_size) / budget.typical_rows
    if (places := lanes or max(int(partitions), 1)) >= ENOUGH_LANES:
        return None
    if reader.rows / world_size < ENOUGH_LANES * _MIN_SLICE_ROWS:  # too few for it to matter
        return None
    return (
        f"the shuffle's mix is weak: each window draws on only {places} place{'s' * (places > 1)} "
        "in the data, so sorted rows stay nearly sorted. The source cannot be cut finely enough, "
        "as with a gzip stream or very large Parquet pages; raise buffer_bytes, call cache(path), "
        "or rewrite it with `gpuloader convert`"
    )


def _window_rows(reader: Reader, budget: Budget, world_size: int) -> int:
    return min(budget.window_rows, reader.rows // world_size)
