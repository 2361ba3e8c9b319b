"""Reaching the row groups of a Parquet source, which may be filtered or remote.

A **slot** is the index of a leaf's column chunk within a row group.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from gpuloader._base.workers import Background
from gpuloader._plan import Slice
from gpuloader._sources import BaseSource, FilteredSource
from gpuloader._sources.filtered import unfiltered
from gpuloader._sources.parquet.decoder.plan import DecodePlan
from gpuloader._sources.parquet.ranges import RangeReader
from gpuloader._sources.parquet.source import ParquetSource
from gpuloader._table import Array, TensorTable
from gpuloader._table.arena import merge_columns


def parquet_in(source: BaseSource) -> ParquetSource | None:
    """Return the source beneath any filter, or None if that is not Parquet."""
    inner = unfiltered(source)
    return inner if isinstance(inner, ParquetSource) else None


def replace_parquet(source: BaseSource, parquet: ParquetSource) -> BaseSource:
    """Return `parquet` under the filter of `source`, if that has one."""
    return source.over(parquet) if isinstance(source, FilteredSource) else parquet


def keeps_all_rows(source: BaseSource, partition: int) -> bool:
    """Tell whether a partition is its whole row group, with no row filtered out or deleted."""
    return not isinstance(source, FilteredSource) or source.is_whole(partition)


def slots_to_fetch(source: BaseSource, columns: list[str], partition: int) -> list[int]:
    """Return the slots of these columns, and of those that a filter needs in this partition."""
    parquet = parquet_in(source)
    assert parquet
    if isinstance(source, FilteredSource) and not source.is_whole(partition):
        columns = [*columns, *source.inputs]
    slots_by_column = parquet.slots_to_read(partition, columns)
    return [slot for slots in slots_by_column.values() for slot in slots]


def start_downloads(
    source: BaseSource, columns: list[str], partitions: list[int], background: Background
) -> dict[int, RangeReader]:
    """Start to download the remote ones among these row groups, whole, for both decoders.

    The result has the reader of each such partition's bytes.
    """
    parquet = parquet_in(source)
    assert parquet
    downloads: dict[int, RangeReader] = {}
    if not parquet.is_remote:
        return downloads
    for group in _group_downloads(parquet, partitions):
        slots = slots_to_fetch(source, columns, group[0])
        if slots:
            row_groups = [parquet.row_groups[partition] for partition in group]
            file, _ = row_groups[0]
            indices = [index for _, index in row_groups]
            download = RangeReader(file, indices, slots, background, streams=False, keeps=True)
            downloads |= dict.fromkeys(group, download)
    return downloads


def _group_downloads(parquet: ParquetSource, partitions: list[int]) -> list[list[int]]:
    """Group the remote partitions: each alone, or by file where the store limits its requests."""
    groups: dict[Hashable, list[int]] = {}
    for partition in dict.fromkeys(partitions):
        file, _ = parquet.row_groups[partition]
        if file.store.is_remote:
            key = file if file.store.is_rate_limited else partition
            groups.setdefault(key, []).append(partition)
    return list(groups.values())


class RowIndexColumn:
    """The maker of the `row_index` column, for slices that count rows before any filter."""

    def __init__(self, name: str, parquet: ParquetSource) -> None:
        self._name = name
        self._first_rows = np.cumsum([0, *parquet.partition_rows])
        self._deletions = parquet.deletions

    def for_slices(self, slices: Sequence[Slice]) -> TensorTable:
        """Return a table of this column alone, for the slices end to end."""
        partitions, starts, stops = zip(*slices, strict=True)
        first_rows = self._first_rows[list(partitions)]
        # `map` keeps Python out of the loop, since there may be thousands of small files.
        arrays: list[Array] = list(map(np.arange, first_rows + starts, first_rows + stops))
        rows = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        if self._deletions:
            rows = self._deletions.renumber(rows)
        return TensorTable._unchecked({self._name: rows.astype(np.int64, copy=False)}, len(rows))

    def append_to(
        self, table: TensorTable, plan: DecodePlan, slices: Sequence[Slice]
    ) -> TensorTable:
        """Add this column to the table that `plan` has decoded from these slices."""
        layout = plan.layout.with_int64_column(self._name)
        return merge_columns(layout, [table, self.for_slices(slices)])
