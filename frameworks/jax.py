"""The loader whose batches are JAX arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from gpuloader._base.errors import needs_extra
from gpuloader._loader.adapter import FrameworkLoader
from gpuloader._loader.block import Bundle, Dense, Padded
from gpuloader._loader.placement import Consumer
from gpuloader._table import Array, Ragged, is_text
from gpuloader._table.devices import to_dlpack

with needs_extra("jax", "jax"):
    import jax
    import jax.dlpack

__all__ = ["Loader"]

# Many small host arrays of one shape are copied by a compiled function, this many in each call.
_ARRAYS_PER_CALL = 8
_MIN_ARRAYS_TO_COMPILE = 32
_MAX_BYTES_TO_COPY = 1 << 16

jax.tree_util.register_pytree_node(
    Ragged,
    lambda ragged: ((ragged.values, ragged.offsets), None),
    lambda _, parts: Ragged._unchecked(*parts),
)


class _Jax(Consumer):
    """Describes JAX's GPUs and arrays to the loader."""

    memory_advice = (
        ". JAX reserves most of the GPU when it starts: set XLA_PYTHON_CLIENT_PREALLOCATE=false"
    )
    needs_alignment = True

    def why_no_gpu(self, device: int) -> str | None:
        gpus = [local.local_hardware_id for local in jax.local_devices() if local.platform == "gpu"]
        if device in gpus:
            return None
        return "JAX has other GPUs" if gpus else "JAX has no GPU"

    def current_gpu(self) -> int:
        return jax.local_devices()[0].local_hardware_id or 0

    def current_stream(self, device: int) -> tuple[int | None, Any]:
        return None, None  # its streams are private

    def values_on_host(self, tensor: Any) -> Array:
        return np.asarray(tensor)

    def tensor_beside(self, array: Array, other: Any) -> Any:
        with jax.default_device(other.device):
            return jax.device_put(array, other.device if other.committed else None)

    def why_32_bits(self) -> str | None:
        if jax.config.read("jax_enable_x64"):
            return None
        return "JAX would cut it to 32 bits; set jax_enable_x64, or leave it out with columns="


class Loader(FrameworkLoader):
    """Yields `(features, targets)`: a dict of arrays, and None, an array or a dict of several.

    It has the arguments and methods of `gpuloader.Loader`. `lists` is for all list columns, or a
    dict by column:

    - "flat": `name__values` and `name__offsets`.
    - "padded": `[rows, longest]`, with zeros on the right.
    - a number: padded to that width. With `drop_last`, all batches then have one shape.
    - "ragged": a `gpuloader.Ragged`, which is a pytree.

    Without `jax_enable_x64`, 64-bit columns come as 32-bit ones, and a value that does not fit
    is an error. Strings and binary are NumPy arrays of objects.

    >>> features, _ = Loader({"items": [[1, 2], [3]]}, batch_size=2, lists=3).peek()
    >>> features["items"].tolist()
    [[1, 2, 0], [3, 0, 0]]
    """

    _consumer = _Jax()

    def _split_bundle(self, bundle: Bundle) -> Iterable[Sequence[Any]]:
        views = bundle.views()
        if not isinstance(bundle.arena, np.ndarray):
            return bundle.group_by_batch(_from_gpu(views))
        if _are_worth_a_compiled_copy(views):
            return bundle.group_by_batch(_copy_in_compiled_calls(views))
        return bundle.group_by_batch(_to_jax(views))

    def _split_dense(self, dense: Dense) -> Iterable[Any]:
        # Split before converting, since JAX would compile its own split for each set of sizes.
        return _to_jax(dense.views())

    def _split_padded(self, padded: Padded) -> Iterable[Any]:
        return _to_jax(list(padded.views()))


def _to_jax(views: list[Array]) -> Iterable[Any]:
    """Returns NumPy or CuPy arrays as JAX arrays. Text stays as it is."""
    if is_text(views[0]):
        return views
    if not isinstance(views[0], np.ndarray):
        return _from_gpu(views)
    # Not committed to the host, so that `jit` moves them to an accelerator if it runs on one.
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.device_put(views)


_compiled_copy = jax.jit(lambda *arrays: list(map(jax.numpy.asarray, arrays)))


def _are_worth_a_compiled_copy(views: list[Array]) -> bool:
    if len(views) < _MIN_ARRAYS_TO_COMPILE or views[0].nbytes > _MAX_BYTES_TO_COPY:
        return False
    shapes = set(map(attrgetter("shape"), views))
    return len(shapes) == 1


def _copy_in_compiled_calls(views: list[Array]) -> list[Any]:
    """Returns host arrays of one shape as JAX arrays, at far less cost than `device_put`."""
    in_full_calls = len(views) - len(views) % _ARRAYS_PER_CALL
    arrays = []
    with jax.default_device(jax.local_devices(backend="cpu")[0]), jax.transfer_guard("allow"):
        for first in range(0, in_full_calls, _ARRAYS_PER_CALL):
            arrays += _compiled_copy(*views[first : first + _ARRAYS_PER_CALL])
        return arrays + jax.device_put(views[in_full_calls:])


class _ReadyArray:
    """Wraps a CuPy array that has been written already, so that JAX's stream does not wait."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __dlpack__(self, **_options: Any) -> Any:
        return to_dlpack(self._array)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


def _from_gpu(views: list[Array]) -> Iterable[Any]:
    """Returns CuPy arrays as JAX arrays on the same memory."""
    arrays = [jax.dlpack.from_dlpack(_ReadyArray(view)) for view in views]
    # As with JAX's own arrays, only those on another device than the default one are committed.
    is_on_default_device = arrays[0].device == jax.local_devices()[0]
    return map(_uncommit, arrays) if is_on_default_device else arrays


def _uncommit(array: Any) -> Any:
    """Returns an array on the same memory that a `jit` over a mesh may shard.

    JAX has no public call for this.
    """
    return type(array)(array.aval, array.sharding, [array], committed=False, _skip_checks=True)
