"""This is data sorted by its label, which is the hardest kind for a shuffle to mix."""

from functools import cache

import numpy as np
import pyarrow as pa

from tests.helpers import write

ROWS = 400_000
# A window of this buffer is smaller than one row group of `write_sorted`.
SMALL_SHUFFLE = {"shuffle": True, "buffer_bytes": 4 << 20}


@cache
def sorted_table(rows=ROWS):
    """Return rows with a `label` that rises from 0 to 9, and lists of one to three copies of it."""
    ids = np.arange(rows)
    labels = ids * 10 // rows
    lengths = 1 + ids % 3
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    items = pa.LargeListArray.from_arrays(offsets, np.repeat(labels, lengths))
    return pa.table({"id": ids, "label": labels, "items": items})


def write_sorted(path, row_group_size=ROWS // 4, **options):
    return write(path, sorted_table(), row_group_size=row_group_size, **options)
