"""Judges how well a shuffle mixes, and whether it should read partitions whole or in lanes."""

from __future__ import annotations

from gpuloader._dataset.readers import LaneDemand, Reader
from gpuloader._plan.budget import Budget
from gpuloader._plan.lanes import ENOUGH_LANES, MAX_LANES

# For smaller partitions, slices cost more than is gained by going beyond `ENOUGH_LANES`.
_LARGE_PARTITION_ROWS = 1 << 19
_MIN_SLICE_ROWS = 16


def partitions_per_window(
    reader: Reader, budget: Budget, world_size: int, window_rows: int
) -> float | None:
    """Returns how many whole partitions a window holds, or None if one window has every row."""
    if not reader.rows or (world_size == 1 and reader.rows <= window_rows):
        return None
    return _rows_per_window(reader, world_size, window_rows) / budget.typical_rows


def is_worth_slicing(reader: Reader, budget: Budget, partitions: float) -> bool:
    """Returns whether to try lanes, when a window would hold so many whole `partitions`."""
    enough = MAX_LANES if budget.typical_rows >= _LARGE_PARTITION_ROWS else ENOUGH_LANES
    return partitions < enough or reader.has_unaligned_partitions


def count_lanes(reader: Reader, budget: Budget, world_size: int, partitions: float) -> int:
    """Returns as many lanes as the reader can afford, or 0 if whole `partitions` mix as well."""
    affordable = reader.max_lanes(lane_demand(reader, budget, world_size, MAX_LANES))
    window_rows = _rows_per_window(reader, world_size, budget.window_rows)
    useful = max(window_rows // _MIN_SLICE_ROWS, 1)
    lanes = int(min(affordable, useful, MAX_LANES))
    if lanes > max(partitions, 1):
        return lanes
    # Even one lane starts at another row in each epoch, and decodes a view's source only once.
    is_shard_within_partition = world_size > 1 and reader.rows / world_size < budget.typical_rows
    return lanes if is_shard_within_partition or reader.has_unaligned_partitions else 0


def lane_demand(reader: Reader, budget: Budget, world_size: int, lanes: int) -> LaneDemand:
    """Returns what so many lanes ask of the reader."""
    window_rows = _rows_per_window(reader, world_size, budget.window_rows)
    return LaneDemand(lanes, window_rows / max(reader.rows, 1), budget.keep_bytes)


def weak_mix_warning(
    reader: Reader, budget: Budget, world_size: int, window_rows: int, lanes: int
) -> str | None:
    """Returns a warning if each window draws on too few places in the data."""
    partitions = partitions_per_window(reader, budget, world_size, window_rows)
    if partitions is None:
        return None
    places = lanes or max(int(partitions), 1)
    is_too_small_to_matter = reader.rows / world_size < ENOUGH_LANES * _MIN_SLICE_ROWS
    if places >= ENOUGH_LANES or is_too_small_to_matter:
        return None
    noun = "place" if places == 1 else "places"
    return (
        f"the shuffle's mix is weak: each window draws on only {places} {noun} "
        "in the data, so sorted rows stay nearly sorted. The source cannot be cut finely enough, "
        "as with a gzip stream or very large Parquet pages; raise buffer_bytes, call cache(path), "
        "or rewrite it with `gpuloader convert`"
    )


def _rows_per_window(reader: Reader, world_size: int, max_rows: int) -> int:
    return min(max_rows, reader.rows // world_size)  # a window lies within one shard
