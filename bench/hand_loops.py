"""The loops that a careful user writes for any workload: read, permute, slice and wrap."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from bench.workloads import Workload

BUCKETS = 1 << 20
_SMALL_FILES_AT_ONCE = 100  # so that a shuffle means something

Batch = dict[str, torch.Tensor]


def pyarrow_loop(workload: Workload, files: list[Path]) -> Iterator[Batch]:
    """Not for text, since Arrow has no hash of it."""
    for group in _read_together(files):
        table = pq.read_table(group)
        if workload.has_nulls:
            filled = [column.fill_null(pa.scalar(0).cast(column.type)) for column in table.columns]
            table = pa.table(filled, table.column_names)
        yield from _batches(table.take(np.random.permutation(len(table))), workload.batch_size)


def polars_loop(workload: Workload, files: list[Path]) -> Iterator[Batch]:
    for frame in polars_decode(files):
        if workload.has_nulls:
            frame = frame.fill_null(strategy="zero")
        if workload.hashed:
            frame = frame.with_columns((pl.col(workload.hashed).hash() % BUCKETS).cast(pl.Int64))
        yield from _batches(
            frame[np.random.permutation(len(frame))].to_arrow(), workload.batch_size
        )


def polars_decode(files: list[Path]) -> Iterator[pl.DataFrame]:
    """It makes no batches, and is the fastest decoder that we know."""
    return map(pl.read_parquet, _read_together(files))


def _read_together(files: list[Path]) -> list[list[Path]]:
    step = _SMALL_FILES_AT_ONCE if len(files) > _SMALL_FILES_AT_ONCE else 1
    return [files[first : first + step] for first in range(0, len(files), step)]


def _batches(table: pa.Table, batch_size: int) -> Iterator[Batch]:
    for rows in table.combine_chunks().to_batches(batch_size):
        batch: Batch = {}
        for name, column in zip(rows.schema.names, rows.columns, strict=True):
            _add_tensors(batch, name, column)
        yield batch


def _add_tensors(batch: Batch, name: str, array: pa.Array) -> None:
    if isinstance(array, pa.StructArray):
        for field, member in zip(array.type, array.flatten(), strict=True):
            _add_tensors(batch, f"{name}.{field.name}", member)
    elif isinstance(array, pa.FixedSizeListArray):
        batch[name] = torch.from_numpy(array.flatten().to_numpy()).view(len(array), -1)
    elif isinstance(array, pa.ListArray | pa.LargeListArray):
        offsets = array.offsets.to_numpy()
        batch[f"{name}__offsets"] = torch.from_numpy(offsets - offsets[0])
        _add_tensors(batch, name, array.flatten())
    else:
        numbers = array.view(pa.int64()) if isinstance(array, pa.TimestampArray) else array
        batch[name] = torch.from_numpy(numbers.to_numpy(zero_copy_only=False))
