"""Turns Parquet with scalar and list columns into training batches.

import gpuloader
from gpuloader.torch import Loader  # or .tensorflow, .jax, .keras

data = gpuloader.Dataset("clicks/", targets="label")
for features, label in Loader(data, batch_size=8192, shuffle=True):
    ...
"""

from pathlib import Path as _Path

from gpuloader._base.errors import DataError
from gpuloader._base.stats import Stats
from gpuloader._dataset.cache import CacheStore
from gpuloader._dataset.dataset import Dataset, mix
from gpuloader._loader.plain import Loader
from gpuloader._sources import Source
from gpuloader._table import Field, Ragged, Schema, TensorTable

__version__ = "0.1.0"
__all__ = [
    "CacheStore",
    "DataError",
    "Dataset",
    "Field",
    "Loader",
    "Ragged",
    "Schema",
    "Source",
    "Stats",
    "TensorTable",
    "mix",
]

# A wheel has the framework adapters inside this package; a checkout keeps them beside it.
if not _Path(__file__).with_name("torch.py").exists():
    __path__.append(str(_Path(__file__).parent.with_name("frameworks")))
