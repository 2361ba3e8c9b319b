"""The small files that the tests of cuDF read."""

import numpy as np

from tests.helpers import write

IDS = np.arange(6000)


def make_columns(ids):
    """Return the ids, floats with nulls, and lists with nulls at both levels."""
    return {
        "id": ids,
        "gaps": [None if i % 7 == 0 else i / 2 for i in ids.tolist()],
        "items": [None if i % 11 == 0 else [i, None][: i % 3] for i in ids.tolist()],
    }


def write_four_files(folder, make_columns=make_columns):
    """Write files that each have 15 row groups of 100 rows, and return their folder."""
    for number, ids in enumerate(np.split(IDS, 4)):
        write(folder / f"{number}.parquet", make_columns(ids), row_group_size=100)
    return folder
