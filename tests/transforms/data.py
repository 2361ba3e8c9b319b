"""The rows that most tests of transforms use."""

import numpy as np

from tests.helpers import rows_of

RNG = np.random.default_rng(0)
LISTS = [RNG.integers(1, 50, length).tolist() for length in RNG.integers(0, 9, 200)]
COLUMNS = {"id": list(range(200)), "x": LISTS, "w": [[v / 2 for v in row] for row in LISTS]}


def by_id(batches):
    return sorted(rows_of(batches), key=lambda row: row["id"])
