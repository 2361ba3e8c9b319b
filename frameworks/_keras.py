"""Makes a loader a data adapter, which Keras 3 takes in `fit`, `evaluate` and `predict`.

Keras's public forms will not do: a generator cannot restart, a `PyDataset` needs random access, and
on TensorFlow both pass through `tf.data`, and so through the host.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuloader._loader.adapter import FrameworkLoader
from gpuloader._loader.cursor import Pass

try:
    from keras.src.trainers.data_adapters.data_adapter import DataAdapter
except ImportError:  # it is not public, and the TensorFlow loader must outlive a move
    DataAdapter = object

__all__ = ["DataAdapter", "KerasInput", "RestartableBatches"]

_PROBED_BATCHES = 2  # one to build the model, and one that JAX's trainer may fetch ahead


class _Probe(NamedTuple):
    """A pass that Keras seems to have begun only to build the model, and the batches it took."""

    probed_pass: Pass
    taken: int


class RestartableBatches:
    """An iterable that Keras may start as often as it likes."""

    def __init__(self, loader: KerasInput) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return self._loader._keras_pass()


class KerasInput(FrameworkLoader, DataAdapter):  # type: ignore[misc]
    """A loader with the methods that Keras calls on a data adapter."""

    _has_fresh_iterator = False  # one that Keras has made and not yet started
    _probe: _Probe | None = None

    @property
    def num_batches(self) -> int:
        return len(self)

    def on_epoch_end(self) -> None:
        # Keras calls this after building the model from a first batch too. After a real epoch, it
        # has already made the iterator for the next.
        current = self._cursor.current
        if current and current.taken <= _PROBED_BATCHES and not self._has_fresh_iterator:
            self._probe = _Probe(current, current.taken)

    def get_tf_dataset(self) -> Any:
        raise _wrong_backend_error()

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        raise _wrong_backend_error()

    def get_torch_dataloader(self) -> Any:
        raise _wrong_backend_error()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_probe": None}

    def _keras_pass(self) -> Iterator[Any]:
        self._has_fresh_iterator = True
        return self._keras_batches()

    def _keras_batches(self) -> Iterator[Any]:
        """Yields one pass. If the previous one was only a probe, it starts where that did."""
        self._has_fresh_iterator = False
        if self._probe and self._probe.probed_pass.taken == self._probe.taken:
            self._cursor.undo(self._probe.probed_pass)
        self._skip_empty_pass()
        yield from self


def _wrong_backend_error() -> TypeError:
    return TypeError("this loader is not for Keras's backend; use gpuloader.keras.Loader")
