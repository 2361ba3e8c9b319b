"""dask and dask-cudf collections, computed a partition at a time."""

from __future__ import annotations

from typing import Any, NamedTuple

import dask
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._sources.base import BaseSource, Sizes
from gpuloader._sources.pieces import measure
from gpuloader._table import Field, Path, leaves_in
from gpuloader._table.dataframes import is_a, named_columns, to_table
from gpuloader._table.devices import is_keeping_alive, require_cuda


class _Summary(NamedTuple):
    rows: int
    schema: pa.Schema
    sizes: dict[Path, tuple[int, int]]


class DaskSource(BaseSource):
    """Opening computes every partition once, to count its rows and find its types.

    A collection's own metadata knows neither: it calls any list column `object`.
    """

    def __init__(self, collection: Any) -> None:
        if is_a(collection._meta, "cudf", "DataFrame"):
            self.device = require_cuda().cuda.runtime.getDevice()
        # Optimising may merge partitions, so these are counted, and `npartitions` is not.
        self._parts = collection.to_delayed()
        self._summaries = dask.compute(*map(dask.delayed(_summarise), self._parts))
        self.partition_rows = [summary.rows for summary in self._summaries]
        schemas = [summary.schema for summary in self._summaries if summary.rows]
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

    def read(self, partition: int, columns: list[str]) -> Any:
        # With no cluster, this thread does the work: the loader has threads of its own.
        scheduler = dask.base.get_scheduler() or "synchronous"
        table = _as_table(self._parts[partition].compute(scheduler=scheduler))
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
        copy = table.copied()
        require_cuda().cuda.get_current_stream().synchronize()
        return copy

    def sizes(self, path: Path, field: Field) -> Sizes:
        return Sizes(*zip(*(each.sizes.get(path, (0, 0)) for each in self._summaries), strict=True))

    def describe(self, partition: int | None = None) -> str:
        name = "the dask collection"
        return name if partition is None else f"partition {partition} of {name}"


def _as_table(frame: Any) -> Any:
    return to_table(named_columns(frame) or {})


def _summarise(frame: Any) -> _Summary:
    table = _as_table(frame)
    paths = [leaf.path for leaf in leaves_in(table.schema)]
    return _Summary(table.num_rows, table.schema, {p: measure(table[p[0]], p) for p in paths})
