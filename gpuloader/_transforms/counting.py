"""Counts how often each value occurs, in memory that grows only with the distinct values.

Counts are an Arrow table with the columns `value` and `count`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from gpuloader._table import Array, TensorTable, unnest
from gpuloader._transforms.columnwise import flatten
from gpuloader._transforms.index import as_keys, count_text

_MIN_ROWS_TO_MERGE = 1 << 20
_MAX_BINS_PER_VALUE = 16  # beyond this, `np.bincount` would waste too much memory


def count_values_in(pieces: Iterator[TensorTable]) -> pa.Table | None:
    """Count the values of all the columns of the pieces together. It is None if there are none."""
    columns = (column for piece in pieces for column in piece.values())
    return merge_counts(_count(flatten(values)) for values, _ in map(unnest, columns))


def merge_counts(counts: Iterable[pa.Table | None]) -> pa.Table | None:
    """Add up tables of counts. It returns None if there are none."""
    pending: list[pa.Table] = []
    pending_rows = 0
    for table in counts:
        if table is None:
            continue
        pending.append(table)
        pending_rows += table.num_rows
        # Merging only when the rows have doubled keeps the total work linear.
        if pending_rows > max(2 * pending[0].num_rows, _MIN_ROWS_TO_MERGE):
            pending = [_sum_counts(pending)]
            pending_rows = pending[0].num_rows
    return _sum_counts(pending) if pending else None


def _sum_counts(tables: list[pa.Table]) -> pa.Table:
    if len(tables) == 1:
        return tables[0]
    table = pa.concat_tables(tables)
    values, counts = table["value"], table["count"]
    if not pa.types.is_integer(values.type):
        return count_text(values.combine_chunks(), counts.to_numpy())
    if binned := _count_small_ids(values.to_numpy(), counts.to_numpy()):
        return binned
    sums = table.group_by("value", use_threads=False).aggregate([("count", "sum")])
    return pa.table({"value": sums["value"], "count": sums["count_sum"]})


def _count(values: Array) -> pa.Table:
    """Count flat integers or text, leaving out nulls."""
    if isinstance(values, np.ndarray) and (binned := _count_small_ids(values, None)):
        return binned
    keys = as_keys(values, "the values")
    if keys.null_count:
        keys = keys.drop_null()
    if not pa.types.is_integer(keys.type):
        return count_text(keys, None)
    counts = keys.value_counts()
    return pa.table({"value": counts.field("values"), "count": counts.field("counts")})


def _count_small_ids(values: Array, weights: Array | None) -> pa.Table | None:
    """Count small ids, the usual kind, without a hash table. Other values give None."""
    if not len(values) or values.min() < 0 or values.max() > _MAX_BINS_PER_VALUE * len(values):
        return None
    counts = np.bincount(values.astype(np.intp, copy=False), weights)
    found = np.flatnonzero(counts)
    dtype = np.uint64 if values.dtype == np.uint64 else np.int64
    return pa.table({"value": found.astype(dtype), "count": counts[found].astype(np.int64)})
