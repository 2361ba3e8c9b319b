"""The source for dask and dask-cudf dataframes."""

from __future__ import annotations

from typing import Any, NamedTuple

import dask
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._sources.base import BaseSource, Sizes
from gpuloader._sources.python.sizes import LeafSizes, measure_leaves, sizes_by_partition
from gpuloader._table import Field, Path
from gpuloader._table.dataframes import is_instance_of, named_columns, to_table
from gpuloader._table.device_table import DeviceTable
from gpuloader._table.devices import is_keeping_alive, require_cuda


class _PartitionSummary(NamedTuple):
    """What opening learns of one partition."""

    num_rows: int
    schema: pa.Schema
    leaf_sizes: LeafSizes


class DaskSource(BaseSource):
    """A source that computes a dask collection one partition at a time.

    Opening computes every partition once, to count its rows and find its types. The collection's
    own metadata knows neither: it calls any list column `object`.
    """

    def __init__(self, collection: Any) -> None:
        if is_instance_of(collection._meta, "cudf", "DataFrame"):
            self.device = require_cuda().cuda.runtime.getDevice()
        # Optimising may merge partitions, so these are counted, and `npartitions` is not.
        self._delayed_partitions = collection.to_delayed()
        tasks = map(dask.delayed(_summarize), self._delayed_partitions)
        self._summaries: tuple[_PartitionSummary, ...] = dask.compute(*tasks)
        self.partition_rows = [summary.num_rows for summary in self._summaries]
        schemas = [summary.schema for summary in self._summaries if summary.num_rows]
        try:
            # A partition whose lists are all empty, say, does not show their type.
            self.schema = pa.unify_schemas(
                schemas or [self._summaries[0].schema], promote_options="permissive"
            )
        except pa.ArrowException as error:
            raise DataError(
                f"the partitions of {self.describe()} differ in type ({error}); "
                "give the column one type with astype, or leave it out with columns="
            ) from None

    def read(self, partition: int, columns: list[str]) -> pa.Table | DeviceTable:
        # With no cluster, this thread does the work: the loader has threads of its own.
        scheduler = dask.base.get_scheduler() or "synchronous"
        table = _frame_to_table(self._delayed_partitions[partition].compute(scheduler=scheduler))
        if isinstance(table, pa.Table):
            return table.cast(self.schema)
        if table.device != self.device:
            raise DataError(
                f"it came to cuda:{table.device}, not cuda:{self.device}; "
                "choose this process's GPU with CUDA_VISIBLE_DEVICES"
            )
        if is_keeping_alive():
            return table
        # Outside a pass it would be dropped while the caller's stream has yet to read it.
        copy = table.copy()
        require_cuda().cuda.get_current_stream().synchronize()
        return copy

    def sizes(self, path: Path, field: Field) -> Sizes:
        return sizes_by_partition((summary.leaf_sizes for summary in self._summaries), path)

    def describe(self, partition: int | None = None) -> str:
        name = "the dask collection"
        return name if partition is None else f"partition {partition} of {name}"


def _frame_to_table(frame: Any) -> pa.Table | DeviceTable:
    return to_table(named_columns(frame) or {})


def _summarize(frame: Any) -> _PartitionSummary:
    table = _frame_to_table(frame)
    return _PartitionSummary(table.num_rows, table.schema, measure_leaves(table))
