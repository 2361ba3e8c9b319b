"""A sum over rows that ignores their order and form, but not which values share a row."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from zlib import crc32

import numpy as np
import torch


def checksum(batches: Iterable[Mapping[str, torch.Tensor]]) -> list[int]:
    """Return the number of rows and the sum of their hashes, as a list that JSON leaves equal."""
    rows = 0
    total = 0
    for batch in batches:
        assert all(isinstance(tensor, torch.Tensor) for tensor in batch.values())
        arrays = {name: tensor.numpy() for name, tensor in batch.items()}
        value_names = [name for name in arrays if not name.endswith("__offsets")]
        row_sums = sum(_hash_by_row(name, arrays) for name in value_names)
        rows += len(row_sums)
        # Scrambling each row's sum is what ties its values together.
        total = (total + int(_scramble(row_sums).sum())) % 2**64
    return [rows, total]


def _hash_by_row(name: str, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Return a hash of one column for each row, from its name, its values and their positions."""
    values = arrays[name]
    column = name.removesuffix("__values")
    # A column without offsets is treated as lists that are all of one length.
    row_width = values[:1].size
    offsets = arrays.get(f"{column}__offsets", np.arange(len(values) + 1) * row_width)
    positions_in_row = np.arange(values.size) - np.repeat(offsets[:-1], np.diff(offsets))
    # Every value becomes a float64, so that the type that a loader chose does not matter.
    bits = values.reshape(-1).astype(np.float64).view(np.uint64)
    name_hash = crc32(column.encode())
    hashes = _scramble(_scramble(bits) + (positions_in_row + name_hash).astype(np.uint64))
    # A row's sum is the difference between the running sums at its two ends.
    return np.diff(np.concatenate([np.zeros(1, np.uint64), np.cumsum(hashes)])[offsets])


def _scramble(words: np.ndarray) -> np.ndarray:
    """Mix the bits of each 64-bit word, by shifts and a multiplication."""
    words = (words ^ (words >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ (words >> np.uint64(29))
