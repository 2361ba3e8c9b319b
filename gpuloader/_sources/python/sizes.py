"""Measures the leaves of each partition, for the sources that see all their rows as they open."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

import pyarrow as pa

from gpuloader._sources.base import Sizes
from gpuloader._sources.pieces import measure_leaf
from gpuloader._table import Path, leaves_in
from gpuloader._table.device_table import DeviceTable

# For each leaf of one partition: how many values it has, and their bytes if they are text.
LeafSizes: TypeAlias = dict[Path, tuple[int, int]]


def measure_leaves(table: pa.Table | DeviceTable) -> LeafSizes:
    return {
        leaf.path: measure_leaf(table[leaf.path[0]], leaf.path) for leaf in leaves_in(table.schema)
    }


def sizes_by_partition(partitions: Iterable[LeafSizes], path: Path) -> Sizes:
    """Return one leaf's size in each partition, which is 0 where the partition lacks it."""
    sizes = [leaf_sizes.get(path, (0, 0)) for leaf_sizes in partitions]
    return Sizes([values for values, _ in sizes], [text_bytes for _, text_bytes in sizes])
