"""This module has the rows that the tests of transforms use, and the helpers that they share."""

import random

import numpy as np

from gpuloader.transforms import Pipeline
from tests.helpers import rows_of

RNG = np.random.default_rng(0)
LISTS = [RNG.integers(1, 50, length).tolist() for length in RNG.integers(0, 9, 200)]
HALVES = [[item / 2 for item in row] for row in LISTS]
COLUMNS = {"id": list(range(200)), "x": LISTS, "w": HALVES}

# These are the arguments of `Dataset` for `events`.
EVENT_OPTIONS = {
    "rename": {"years": "age"},
    "dtypes": {"years": "int16", "price": "float32"},
    "fill_null": {"years": -1, "score": 0.5, "label": "no"},
    "null_masks": "score",
    "dense": "vector",
    "targets": "label",
}


def events(seed=0, rows=60):
    """Return raw columns of many kinds as Python lists. Most of them have nulls."""
    rng = random.Random(seed)

    def or_null(make):
        return [None if rng.random() < 0.2 else make() for _ in range(rows)]

    return {
        "id": list(range(rows)),
        "years": or_null(lambda: rng.randrange(90)),
        "price": or_null(rng.random),
        "score": or_null(rng.random),
        "city": or_null(lambda: rng.choice(["Oslo", "Lima", "", "São Paulo"])),
        "user": or_null(lambda: {"name": rng.choice("abc"), "height": rng.random()}),
        "seen": or_null(lambda: rng.choices(range(20), k=rng.randrange(5))),
        "vector": [[rng.random(), 1.0] for _ in range(rows)],
        "label": or_null(lambda: "yes"),
    }


def by_id(batches):
    """Return the rows of shuffled batches as dicts, in the order of their ids."""
    return sorted(rows_of(batches), key=lambda row: row["id"])


def save_and_load(pipeline, folder):
    """Save a pipeline as "pipeline.zip" in the folder, and load it again."""
    pipeline.save(folder / "pipeline.zip")
    return Pipeline.load(folder / "pipeline.zip")


def assert_same_rows(found, expected):
    """Compare rows by their text, since NaN is not equal to itself."""
    assert repr(found) == repr(expected)
