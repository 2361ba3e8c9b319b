"""The loader for Keras 3's backend, whichever that is."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from gpuloader._base.errors import needs_extra

_BACKENDS = "tensorflow", "torch", "jax"

try:
    with needs_extra("keras", "keras"):
        import keras
except ModuleNotFoundError as error:
    _missing = str(error.name).partition(".")[0]
    if _missing in _BACKENDS:
        error.msg = (
            f"Keras is set to run on {_missing}, which is not installed; install the extra "
            f"gpuloader[{_missing}], or set KERAS_BACKEND to one that is"
        )
    raise

__all__ = ["Loader"]

_backend = keras.config.backend()
if _backend not in _BACKENDS:
    raise ImportError(f"gpuloader has no loader for Keras on {_backend}; set KERAS_BACKEND")
_Base: Any = import_module(f"gpuloader.{_backend}").Loader
_keras: Any = import_module("gpuloader._keras")


class Loader(_Base, _keras.KerasInput):  # type: ignore[misc]
    """The backend's own loader, which `fit`, `evaluate` and `predict` take as it is.

    For sample weights, `map` each batch to `(features, targets, weights)`.

    >>> len(Loader({"x": [1.0, 2.0, 3.0]}, batch_size=2))
    2
    """

    def get_torch_dataloader(self) -> Any:
        return _keras.RestartableBatches(self)

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        if not super_batch:
            return self._keras_pass()
        from keras.src.trainers.data_adapters.data_adapter_utils import super_batch_iterator

        return super_batch_iterator(self._keras_pass(), super_batch, stack_fn=keras.ops.stack)
