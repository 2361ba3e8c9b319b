"""Made-up clicks for the examples in this folder. An even `user` tends to click."""

import numpy as np

import gpuloader

IDS = 100


def dataset(rows: int = 4096) -> gpuloader.Dataset:
    rng = np.random.default_rng(0)
    user, lengths = rng.integers(0, IDS, rows), rng.integers(0, 5, rows)
    offsets = np.cumsum([0, *lengths])
    columns = {
        "user": user,
        "items": gpuloader.Ragged(rng.integers(1, IDS, offsets[-1]), offsets),
        "weight": np.ones(rows, np.float32),
        "label": np.float32(rng.random(rows) < 0.9 - 0.8 * (user % 2)),
    }
    return gpuloader.Dataset(columns, targets="label")
