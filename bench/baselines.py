"""What the loader is measured against. Each yields once for every table or batch it makes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch


def decode(files: list[Path]) -> Iterator[pa.Table]:
    """Read each row group into Arrow with pyarrow on all cores, and do nothing else."""
    for path in files:
        with pq.ParquetFile(path) as file:
            for index in range(file.num_row_groups):
                yield file.read_row_group(index)


def plain_copy(num_bytes: int) -> Callable[[], list[None]]:
    """Return a contender in which one thread copies `num_bytes` to memory that was used before."""
    source = np.ones(num_bytes, np.uint8)
    target = np.ones(num_bytes, np.uint8)
    return lambda: [np.copyto(target, source)]


def hand_loop(
    source: list[Path] | pa.Table, batch_size: int, shuffle: bool
) -> Iterator[dict[str, torch.Tensor]]:
    """Load as a careful user would: read a file, permute it, slice it, and wrap the buffers."""
    rng = np.random.default_rng(0)
    tables = [source] if isinstance(source, pa.Table) else map(pq.read_table, source)
    for table in tables:
        if shuffle:
            table = table.take(rng.permutation(table.num_rows))
        yield from sliced_batches(table, batch_size)


def sliced_batches(table: pa.Table, batch_size: int) -> Iterator[dict[str, torch.Tensor]]:
    """Cut a table into batches of tensors. A list column gives its values and its offsets."""
    scalars = {}
    lists = {}
    for name in table.column_names:
        column = table[name]
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            lists[name] = column.values.to_numpy(), column.offsets.to_numpy()
        else:
            scalars[name] = column.to_numpy()
    for start in range(0, table.num_rows, batch_size):
        stop = start + batch_size
        batch = {name: torch.from_numpy(array[start:stop]) for name, array in scalars.items()}
        for name, (values, offsets) in lists.items():
            batch_offsets = offsets[start : stop + 1]
            batch[f"{name}__values"] = torch.from_numpy(
                values[batch_offsets[0] : batch_offsets[-1]]
            )
            batch[f"{name}__offsets"] = torch.from_numpy(batch_offsets - batch_offsets[0])
        yield batch
