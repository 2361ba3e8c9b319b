"""A sum over rows that ignores their order and form, but not which values share a row."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from zlib import crc32

import numpy as np
import torch


def checksum(batches: Iterable[Mapping[str, torch.Tensor]]) -> list[int]:
    """The number of rows, and the sum."""
    rows = total = 0
    for batch in batches:
        assert all(isinstance(tensor, torch.Tensor) for tensor in batch.values())
        arrays = {name: tensor.numpy() for name, tensor in batch.items()}
        sums = sum(_by_row(name, arrays) for name in arrays if not name.endswith("__offsets"))
        rows, total = rows + len(sums), (total + int(_mixed(sums).sum())) % 2**64
    return [rows, total]


def _by_row(name: str, arrays: dict[str, np.ndarray]) -> np.ndarray:
    values, column = arrays[name], name.removesuffix("__values")
    offsets = arrays.get(f"{column}__offsets", np.arange(len(values) + 1) * values[:1].size)
    places = np.arange(values.size) - np.repeat(offsets[:-1], np.diff(offsets))
    words = values.reshape(-1).astype(np.float64).view(np.uint64)
    mixed = _mixed(_mixed(words) + (places + crc32(column.encode())).astype(np.uint64))
    return np.diff(np.concatenate([np.zeros(1, np.uint64), np.cumsum(mixed)])[offsets])


def _mixed(words: np.ndarray) -> np.ndarray:
    words = (words ^ words >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ words >> np.uint64(29)
