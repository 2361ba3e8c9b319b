"""How often each value comes, in memory that grows with the distinct values alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from gpuloader._table import Array, TensorTable, unnested
from gpuloader._transforms.columnwise import flat
from gpuloader._transforms.index import as_keys, counted_text

_FEWEST_TO_MERGE = 1 << 20
_SPARSEST = 16  # how many counters a value may cost, if they are kept by place


def counts_in(pieces: Iterator[TensorTable]) -> pa.Table | None:
    """Columns `value` and `count`, over all the columns of the pieces."""
    columns = (column for piece in pieces for column in piece.values())
    return merged(_counted(flat(unnested(column)[0])) for column in columns)


def merged(counts: Iterable[pa.Table | None]) -> pa.Table | None:
    held: list[pa.Table] = []
    rows = 0
    for table in (each for each in counts if each is not None):
        held.append(table)
        if (rows := rows + table.num_rows) > max(2 * held[0].num_rows, _FEWEST_TO_MERGE):
            held = [_summed(held)]
            rows = held[0].num_rows
    return _summed(held) if held else None


def _summed(tables: list[pa.Table]) -> pa.Table:
    if len(tables) == 1:
        return tables[0]
    whole = pa.concat_tables(tables)
    if not pa.types.is_integer(whole["value"].type):
        return counted_text(whole["value"].combine_chunks(), whole["count"].to_numpy())
    if dense := _by_place(whole["value"].to_numpy(), whole["count"].to_numpy()):
        return dense
    summed = whole.group_by("value", use_threads=False).aggregate([("count", "sum")])
    return pa.table({"value": summed["value"], "count": summed["count_sum"]})


def _counted(values: Array) -> pa.Table:
    if isinstance(values, np.ndarray) and (dense := _by_place(values, None)):
        return dense
    keys = as_keys(values, "the values")
    keys = keys.drop_null() if keys.null_count else keys
    if not pa.types.is_integer(keys.type):
        return counted_text(keys, None)
    counted = keys.value_counts()
    return pa.table({"value": counted.field(0), "count": counted.field(1)})


def _by_place(values: Array, counts: Array | None) -> pa.Table | None:
    """Small ids, the usual kind, need no hash table."""
    if not len(values) or values.min() < 0 or values.max() > _SPARSEST * len(values):
        return None
    sums = np.bincount(values.astype(np.intp, copy=False), counts)
    found = np.flatnonzero(sums)
    dtype = np.uint64 if values.dtype == np.uint64 else np.int64
    return pa.table({"value": found.astype(dtype), "count": sums[found].astype(np.int64)})
