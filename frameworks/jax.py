"""Batches as JAX arrays."""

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

_COPIES_AT_ONCE, _WORTH_COMPILING, _WORTH_COPYING_BYTES = 8, 32, 1 << 16
_SHAPE = attrgetter("shape")

jax.tree_util.register_pytree_node(
    Ragged,
    lambda ragged: ((ragged.values, ragged.offsets), None),
    lambda _, parts: Ragged._unchecked(*parts),
)


class _Jax(Consumer):
    memory_advice = (
        ". JAX reserves most of the GPU when it starts: set XLA_PYTHON_CLIENT_PREALLOCATE=false"
    )
    needs_alignment = True

    def why_no_gpu(self, device: int) -> str | None:
        found = [each.local_hardware_id for each in jax.local_devices() if each.platform == "gpu"]
        return None if device in found else f"JAX has {'other GPUs' if found else 'no GPU'}"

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

    def _split(self, dense: Dense) -> Iterable[Any]:
        # Cut before they cross: JAX would compile its own split anew for each set of sizes.
        return _arrays(dense.views())

    def _unbundle(self, bundle: Bundle) -> Iterable[Sequence[Any]]:
        views = bundle.views()
        if not isinstance(bundle.arena, np.ndarray):
            return bundle.by_batch(_from_gpu(views))
        are_alike = len(set(map(_SHAPE, views))) == 1
        if are_alike and len(views) >= _WORTH_COMPILING and views[0].nbytes <= _WORTH_COPYING_BYTES:
            return bundle.by_batch(_copies(views))
        return bundle.by_batch(_arrays(views))

    def _grids(self, padded: Padded) -> Iterable[Any]:
        return _arrays(list(padded.views()))


def _arrays(views: list[Array]) -> Iterable[Any]:
    if is_text(views[0]):
        return views
    if not isinstance(views[0], np.ndarray):
        return _from_gpu(views)
    # Not committed to the host, so that `jit` moves them to an accelerator if it runs on one.
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.device_put(views)


_copy = jax.jit(lambda *arrays: list(map(jax.numpy.asarray, arrays)))


def _copies(views: list[Array]) -> list[Any]:
    """Arrays of one shape cross in a compiled call, which costs far less than `device_put`."""
    whole, arrays = len(views) - len(views) % _COPIES_AT_ONCE, []
    with jax.default_device(jax.local_devices(backend="cpu")[0]), jax.transfer_guard("allow"):
        for first in range(0, whole, _COPIES_AT_ONCE):
            arrays += _copy(*views[first : first + _COPIES_AT_ONCE])
        return arrays + jax.device_put(views[whole:])


class _Complete:
    """A CuPy array for which JAX's stream need not wait."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __dlpack__(self, **_options: Any) -> Any:
        return to_dlpack(self._array)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


def _from_gpu(views: list[Array]) -> Iterable[Any]:
    arrays = [jax.dlpack.from_dlpack(_Complete(view)) for view in views]
    # As with JAX's own arrays, only those on another device than the default one are committed.
    return map(_uncommitted, arrays) if arrays[0].device == jax.local_devices()[0] else arrays


def _uncommitted(array: Any) -> Any:
    """The same memory, which a `jit` over a mesh may now shard. JAX has no public call for this."""
    return type(array)(array.aval, array.sharding, [array], committed=False, _skip_checks=True)
