"""Made-up clicks for the examples in this folder. An even `user` tends to click."""

import numpy as np

import gpuloader

IDS = 100


def dataset(rows: int = 4096) -> gpuloader.Dataset:
    """Return rows with a user, a list of items, a sample weight and a label."""
    rng = np.random.default_rng(0)
    user = rng.integers(0, IDS, rows)
    lengths = rng.integers(0, 5, rows)
    offsets = np.cumsum([0, *lengths])
    click_probability = np.where(user % 2 == 0, 0.9, 0.1)
    columns = {
        "user": user,
        "items": gpuloader.Ragged(rng.integers(1, IDS, offsets[-1]), offsets),
        "weight": np.ones(rows, np.float32),
        "label": np.float32(rng.random(rows) < click_probability),
    }
    return gpuloader.Dataset(columns, targets="label")
