"""The loader whose batches are TensorFlow tensors.

TensorFlow takes any memory through DLPack, but its kernels abort the process on a tensor that
is not aligned to 64 bytes. So all that we give it is aligned, and its own split takes care of
the batches: it shares the memory of those that are aligned, and copies the rest. On a GPU, each
batch is aligned in its block already.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from typing import Any, Self

import numpy as np

from gpuloader._base.errors import needs_extra
from gpuloader._base.memory import ensure_aligned
from gpuloader._loader.block import BlockColumn, Bundle, Dense, Lists, Padded
from gpuloader._loader.placement import Consumer
from gpuloader._loader.ranks import Ranks
from gpuloader._table import Array, is_text
from gpuloader._table.devices import to_dlpack

with needs_extra("tensorflow", "tensorflow"):
    import tensorflow as tf

from ._keras import KerasInput
from ._tf_data import DirectDataset, as_dataset

__all__ = ["Loader"]

_ALIGNMENT = 64
_MIN_BATCHES_TO_SPLIT = 8  # fewer batches of an array are cheaper to convert one by one


class _TensorFlow(Consumer):
    """Describes TensorFlow's GPUs and tensors to the loader."""

    memory_advice = (
        ". TensorFlow reserves nearly the whole GPU when it starts: make the loader before any "
        "tensor or model, or set TF_FORCE_GPU_ALLOW_GROWTH=true"
    )
    needs_alignment = True

    def why_never_gpu(self, device: int) -> str | None:
        # This starts CUDA's driver, but so must `prepare`, before TensorFlow takes the GPU.
        visible = tf.config.get_visible_devices("GPU")
        if device >= len(visible):
            return f"TensorFlow finds {len(visible) or 'no'} GPU(s)"
        # DLPack gives CUDA's number for a GPU, which TensorFlow takes for its own.
        are_renumbered = visible != tf.config.list_physical_devices("GPU")[: len(visible)]
        if are_renumbered or any(map(_has_several_logical_devices, visible)):
            return "TensorFlow numbers its GPUs unlike CUDA; choose them with CUDA_VISIBLE_DEVICES"
        return None

    def current_gpu(self) -> int:
        return 0

    def prepare(self) -> None:
        # Too late once TensorFlow has started, and needless if the user has set it a limit.
        with suppress(RuntimeError, ValueError):
            for gpu in tf.config.get_visible_devices("GPU"):  # it demands the same for all
                tf.config.experimental.set_memory_growth(gpu, True)

    def current_stream(self, device: int) -> tuple[int | None, Any]:
        return None, None  # its streams are private

    def values_on_host(self, tensor: Any) -> Array:
        return getattr(tensor, "flat_values", tensor).numpy()

    def tensor_beside(self, array: Array, other: Any) -> Any:
        with tf.device(getattr(other, "flat_values", other).device):
            return tf.identity(array)


class Loader(KerasInput):
    """Yields `(features, targets)`: a dict of tensors, and None, a tensor or a dict of several.

    It has the arguments and methods of `gpuloader.Loader`. `lists` is for all list columns, or a
    dict by column:

    - "flat": `name__values` and `name__offsets`.
    - "padded": `[rows, longest]`, with zeros on the right.
    - a number: padded to that width.
    - "ragged": a `tf.RaggedTensor`.

    Strings and binary are `tf.string`, which has no null: one that is not filled is empty.
    Keras takes the loader as it is, in `fit`, `evaluate` and `predict`.

    >>> features, _ = Loader({"items": [[1, 2], [3]]}, batch_size=2, lists="ragged").peek()
    >>> features["items"].to_list()
    [[1, 2], [3]]
    """

    _consumer = _TensorFlow()

    def as_tf_dataset(self, context: tf.distribute.InputContext | None = None) -> tf.data.Dataset:
        """Returns a dataset on the host, with an exact element spec and cardinality.

        Each pass over it is an epoch. The cardinality is unknown if the first pass is to resume an
        epoch. It suits `strategy.distribute_datasets_from_function(loader.as_tf_dataset)`, which
        passes the `context`.

        >>> Loader({"x": [1, 2, 3]}, batch_size=2).as_tf_dataset().cardinality().numpy().item()
        2
        """
        loader = self._copy_for_tf_data()
        if context is not None and context.num_input_pipelines > 1 and not self._given_ranks:
            loader._given_ranks = Ranks(context.input_pipeline_id, context.num_input_pipelines)
        loader._skip_empty_pass()
        dataset = as_dataset(loader)
        if loader._next_pass().steps != len(loader):
            return dataset
        return dataset.apply(tf.data.experimental.assert_cardinality(len(loader)))

    def get_tf_dataset(self) -> tf.data.Dataset:
        return DirectDataset(self._copy_for_tf_data(), self._keras_pass)

    def _keras_batches(self) -> Iterator[Any]:
        steps = 0
        for batch in super()._keras_batches():
            steps += 1
            yield batch
        if steps < len(self):  # resumed; Keras takes only this error for an early end
            raise tf.errors.OutOfRangeError(None, None, "the epoch has ended")

    def _copy_for_tf_data(self) -> Self:
        """Returns a copy that batches host data on the host, where `tf.data` keeps its elements."""
        loader = copy.copy(self)
        if self._dataset._reader.device is None:
            loader._given_device = "cpu"
        return loader

    def _split_column(self, name: str, column: BlockColumn) -> dict[str, Iterable[Any]]:
        if self.schema[name].kind == "object":  # a tensor can hold only their JSON
            objects = _innermost_values(column)
            objects[:] = list(map(json.dumps, objects))
        return super()._split_column(name, column)

    def _split_bundle(self, bundle: Bundle) -> Iterable[Sequence[tf.Tensor]]:
        arena = bundle.arena
        if not _is_on_host(arena):
            return bundle.group_by_batch(map(_tensor, bundle.views()))

        num_batches = bundle.num_batches
        is_aligned = (bundle.starts * arena.strides[0]) % _ALIGNMENT == 0
        if bundle.shapes is None and is_aligned.all():
            # One split gives each array's batches, and then the gap before the next array.
            borders = bundle.starts.ravel()
            parts = _split_unevenly(arena[borders[0] : borders[-1]], np.diff(borders))
            return (parts[batch :: num_batches + 1] for batch in range(num_batches))
        if is_aligned[:, :-1].all():  # every batch starts aligned, wherever the last one ends
            capsules = map(np.ndarray.__dlpack__, bundle.views())
            return bundle.group_by_batch(map(tf.experimental.dlpack.from_dlpack, capsules))
        if num_batches < _MIN_BATCHES_TO_SPLIT:
            return bundle.group_by_batch(map(_tensor, bundle.views()))
        arrays = (
            Dense(arena[starts[0] : starts[-1]], np.diff(starts).tolist())
            for starts in bundle.starts
        )
        return zip(*map(self._split_dense, arrays), strict=True)

    def _split_dense(self, dense: Dense) -> Iterable[tf.Tensor]:
        array = dense.array
        if not _is_on_host(array):
            return map(_tensor, dense.views())
        # Raw ops, since `tf.unstack` and `tf.split` spend longer on their arguments than on this.
        num_batches = len(dense.sizes)
        first_size = dense.sizes[0]
        if dense.sizes.count(first_size) < num_batches:
            return _split_unevenly(array, np.array(dense.sizes, np.int64))
        with _cpu_scope():
            stacked = array.reshape(num_batches, first_size, *array.shape[1:])
            return tf.raw_ops.Unpack(value=_tensor(stacked), num=num_batches)

    def _split_padded(self, padded: Padded) -> Iterable[tf.Tensor]:
        return map(_tensor, padded.views())

    def _split_ragged(self, lists: Lists) -> Iterable[tf.RaggedTensor]:
        return self._split_levels(lists, partial(tf.RaggedTensor.from_row_splits, validate=False))


def _has_several_logical_devices(gpu: Any) -> bool:
    logical_devices = tf.config.get_logical_device_configuration(gpu) or ()
    return len(logical_devices) > 1


def _innermost_values(column: BlockColumn) -> Array:
    while isinstance(column, Lists):
        column = column.values
    if isinstance(column, Padded):
        column = column.grids
    assert isinstance(column, Dense)
    return column.array


def _split_unevenly(array: Array, sizes: Array) -> list[tf.Tensor]:
    with _cpu_scope():
        return tf.raw_ops.SplitV(
            value=_tensor(array), size_splits=_tensor(sizes), axis=0, num_split=len(sizes)
        )


def _cpu_scope() -> AbstractContextManager[Any]:
    """Keeps ops on the CPU. Left to itself, TensorFlow would run a split on its first GPU."""
    return tf.device("/CPU:0") if _has_gpus() else nullcontext()


@cache
def _has_gpus() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


def _is_on_host(array: Array) -> bool:
    return isinstance(array, np.ndarray)


def _tensor(array: Array) -> tf.Tensor:
    """Returns the array as a tensor. Only text and unaligned host arrays are copied."""
    if is_text(array):
        without_nulls = np.where(array.astype(bool), array, b"")
        return tf.constant(without_nulls, tf.string)
    if _is_on_host(array):
        array = ensure_aligned(array)
    return tf.experimental.dlpack.from_dlpack(to_dlpack(array))
