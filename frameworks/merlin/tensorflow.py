"""A replacement for `merlin.dataloader.tensorflow`."""

from __future__ import annotations

from typing import Any

from ..tensorflow import Loader as _NativeLoader
from ._loader import MerlinLoader

from .._keras import DataAdapter  # isort: skip (the import above explains a missing TensorFlow)

__all__ = ["Loader"]


class Loader(MerlinLoader, DataAdapter):  # type: ignore[misc]
    """Yields `(features, targets)` as TensorFlow tensors. Keras takes it as it is.

    It has the arguments of `gpuloader.merlin.torch.Loader`.

    >>> from gpuloader.merlin.tensorflow import Loader
    >>> next(Loader({"x": [1, 2, 3]}, 2, device="cpu"))[0]["x"].numpy().tolist()
    [1, 2]
    """

    _native_class = _NativeLoader
    _keras_loader: Any = None  # the loader that Keras was last given
    batch_size = 0  # in place of the adapter's property, which cannot be set

    @property
    def num_batches(self) -> int:
        return len(self)

    def get_tf_dataset(self) -> Any:
        loader: Any = self._prepare_next_pass()
        for function in self._functions:
            loader = loader.map(function)
        self._keras_loader = loader
        return loader.get_tf_dataset()

    def on_epoch_end(self) -> None:
        self.stop()
        if self._keras_loader is not None:
            self._keras_loader.on_epoch_end()
