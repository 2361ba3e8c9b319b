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

HASH_BUCKETS = 1 << 20
_SMALL_FILES_AT_ONCE = 100  # so that a shuffle means something

Batch = dict[str, torch.Tensor]


def pyarrow_loop(workload: Workload, files: list[Path]) -> Iterator[Batch]:
    """Yield a shuffled epoch with pyarrow. It cannot load text, since Arrow has no hash of it."""
    for group in _file_groups(files):
        table = pq.read_table(group)
        if workload.has_nulls:
            filled = [column.fill_null(pa.scalar(0).cast(column.type)) for column in table.columns]
            table = pa.table(filled, table.column_names)
        yield from _batches(table.take(np.random.permutation(len(table))), workload.batch_size)


def polars_loop(workload: Workload, files: list[Path]) -> Iterator[Batch]:
    """Yield a shuffled epoch with Polars."""
    for frame in polars_decode(files):
        if workload.has_nulls:
            frame = frame.fill_null(strategy="zero")
        if workload.hashed_columns:
            ids = pl.col(workload.hashed_columns).hash() % HASH_BUCKETS
            frame = frame.with_columns(ids.cast(pl.Int64))
        yield from _batches(
            frame[np.random.permutation(len(frame))].to_arrow(), workload.batch_size
        )


def polars_decode(files: list[Path]) -> Iterator[pl.DataFrame]:
    """Decode the files and make no batches. Polars is the fastest decoder that we know."""
    return map(pl.read_parquet, _file_groups(files))


def _file_groups(files: list[Path]) -> list[list[Path]]:
    """Return the groups of files that are read together. Unless there are many, each is alone."""
    step = _SMALL_FILES_AT_ONCE if len(files) > _SMALL_FILES_AT_ONCE else 1
    return [files[first : first + step] for first in range(0, len(files), step)]


def _batches(table: pa.Table, batch_size: int) -> Iterator[Batch]:
    """Cut a table into batches of tensors."""
    for rows in table.combine_chunks().to_batches(batch_size):
        batch: Batch = {}
        for name, column in zip(rows.schema.names, rows.columns, strict=True):
            _add_tensors(batch, name, column)
        yield batch


def _add_tensors(batch: Batch, name: str, array: pa.Array) -> None:
    """Add the tensors of one column, which may be nested, to `batch`."""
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
