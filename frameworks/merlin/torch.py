"""A replacement for `merlin.dataloader.torch`."""

from __future__ import annotations

from typing import Any

from ..torch import Loader as _NativeLoader
from ._loader import MerlinLoader

import torch  # isort: skip (the import above explains a missing torch)

__all__ = ["Loader"]


class Loader(MerlinLoader, torch.utils.data.IterableDataset[Any]):
    """Yields `(features, targets)` as torch tensors, with the arguments of Merlin's loader.

    Args:
        dataset: A `gpuloader.merlin.Dataset`, or anything that one can be made from.
        batch_size, shuffle, drop_last, transforms: They mean the same as in `gpuloader.Loader`.
        seed_fn: It is called before each shuffled pass, and must give all ranks the same seed.
        parts_per_chunk: It has no effect.
        global_size, global_rank: The number of ranks, and this one. By default there is one.
        device: "cpu", or a GPU's number. Without a GPU, batches are on the host.

    >>> from gpuloader.merlin.torch import Loader
    >>> next(Loader({"x": [1, 2, 3]}, 2, device="cpu"))
    ({'x': tensor([1, 2])}, None)
    """

    _native_class = _NativeLoader
