"""64-bit hashes of values, the same in every process, release and device."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from gpuloader._plan.random import derive_keys
from gpuloader._table import Array
from gpuloader._table.devices import namespace_of
from gpuloader._table.nesting import nulls_of
from gpuloader._table.text import bytes_of


def hashed(values: Array, *purpose: int | str) -> Array:
    """As uint64. An integer's hash does not depend on its dtype, nor a float's on its own."""
    if isinstance(values, pa.Array):
        from gpuloader._kernels import gather as kernels

        words = np.empty(len(values), np.uint64)
        kernels.hash_text(*bytes_of(values), words)
        if (nulls := nulls_of(values)) is not None:
            words[nulls] = 0
    elif values.dtype.kind == "f":
        floats = values.astype(np.float64) + 0.0  # makes one zero of the two
        words = namespace_of(values).where(floats != floats, np.nan, floats).view(np.uint64)
    else:
        words = values.astype(np.uint64)
    high, low = derive_keys(*purpose)[:2]
    # SplitMix64's finaliser, which is one to one.
    words = words + np.uint64(high << 32 | low)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(multiplier)
    return words ^ (words >> np.uint64(31))


def chances(values: Array, *purpose: int | str) -> Array:
    """For each value, a number from 0 up to 1."""
    return (hashed(values, *purpose) >> np.uint64(11)) / float(1 << 53)
