"""What the loader is measured against. Each yields once for every table or batch it makes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch


def decode(files: list[Path]) -> Iterator[pa.Table]:
    """pyarrow reads each row group into Arrow with all cores, and does nothing else."""
    for path in files:
        with pq.ParquetFile(path) as file:
            for index in range(file.num_row_groups):
                yield file.read_row_group(index)


def plain_copy(size: int) -> Callable[[], list[None]]:
    """One thread copies that many bytes to memory that it has used before."""
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    return lambda: [np.copyto(target, source)]


def hand_loop(
    source: list[Path] | pa.Table, batch_size: int, shuffle: bool
) -> Iterator[dict[str, torch.Tensor]]:
    """What a careful user writes: read a file, permute it, slice it, wrap the buffers."""
    rng = np.random.default_rng(0)
    for table in [source] if isinstance(source, pa.Table) else map(pq.read_table, source):
        if shuffle:
            table = table.take(rng.permutation(table.num_rows))
        yield from sliced_batches(table, batch_size)


def sliced_batches(table: pa.Table, batch_size: int) -> Iterator[dict[str, torch.Tensor]]:
    scalars, lists = {}, {}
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
            own = offsets[start : stop + 1]
            batch[f"{name}__values"] = torch.from_numpy(values[own[0] : own[-1]])
            batch[f"{name}__offsets"] = torch.from_numpy(own - own[0])
        yield batch
