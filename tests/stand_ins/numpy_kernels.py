"""This module implements in NumPy the kernels that CuPy would compile.

By the time of a launch, CuPy has checked the arguments, chosen the types and allocated the
results. A kernel here takes the parameters of the one in CuPy's source that has its name.
"""

import ctypes
import functools
import re

import cupy
import numpy as np
from cupy._core._carray import Indexer
from cupy._core._scalar import get_typename

from tests.stand_ins import memory

# NumPy's bool, integer and float types, by their names in CuPy's C++ source.
_DTYPES = {get_typename(np.dtype(code)): np.dtype(code) for code in "?bBhHiIlLefd"}
_REDUCTIONS = {"sum", "prod", "min", "max", "any", "all", "argmin", "argmax"}
_SCAN_BLOCK = 512


def prepare_launch(source, name, arguments):
    """Return a function that runs the kernel."""
    arguments = [_on_host(argument) for argument in arguments if not isinstance(argument, Indexer)]
    return functools.partial(_kernel(source, name), *arguments)


def _on_host(argument):
    """Return a kernel's argument as a NumPy view or a NumPy scalar."""
    if isinstance(argument, cupy.ndarray):
        return memory.view_of(argument)
    dtype = argument.descr
    return np.frombuffer(ctypes.string_at(argument.ptr, dtype.itemsize), dtype)[0]


@functools.cache
def _kernel(source, name):
    """Return the function that stands in for the kernel with this source and name."""
    name = name.removeprefix("cupy_")
    if "__" in name:  # only the name of a ufunc has a suffix like this
        name, _, _ = name.partition("__")
        return _ufunc(source, name)
    reduction = name.removesuffix("_with_dtype")
    if reduction in _REDUCTIONS:
        return functools.partial(_reduce, getattr(np, reduction))
    assert name in _OTHER_KERNELS, f"add CuPy's kernel {name!r} to {__name__}"
    if "scan" in name:
        assert "x *= " not in source, "only sums are scanned here"
    return _OTHER_KERNELS[name]


def _ufunc(source, name):
    """Return a function that casts its inputs as the source does, and applies NumPy's ufunc."""
    input_type_names = re.findall(r"typedef (.+) in\d+_type;", source)
    dtypes = [_DTYPES[type_name] for type_name in input_type_names]
    if name == "arange":
        return _arange
    # With `where=`, the name has this suffix, and the mask comes after the inputs.
    name = name.removesuffix("_where")
    function = getattr(np, name)

    def run(*arguments):
        inputs = [np.asarray(arguments[i], dtype) for i, dtype in enumerate(dtypes)]
        *masks, out = arguments[len(dtypes) :]
        where = masks[0] if masks else True
        np.copyto(out, function(*inputs), casting="unsafe", where=where)

    return run


def _arange(start, step, out):
    out.flat = start + np.arange(out.size) * step


def _reduce(function, values, out, block_stride):
    # CuPy has moved the axes to be reduced to the front.
    out.flat = function(values.reshape(-1, out.size), axis=0)


def _fill(value, out):
    out[...] = value


def _scan(block_sums, values, out):
    out[:] = np.cumsum(values, dtype=out.dtype)


def _sum_blocks(values, block_sums):
    starts = np.arange(0, len(values), _SCAN_BLOCK)
    block_sums[:] = np.add.reduceat(values, starts, dtype=block_sums.dtype)


def _take(values, indices, outer_size, index_count, inner_size, axis_length, out):
    """Take along an axis. The sizes are the products of the axes before and after that one."""
    repeated = np.broadcast_to(indices, out.shape).reshape(outer_size, index_count, inner_size)
    # As in CuPy, an index that is out of range wraps around.
    wrapped = repeated[0, :, 0].astype(np.int64) % axis_length
    out.flat = values.reshape(outer_size, axis_length, inner_size)[:, wrapped]


def _put(values, indices, index_count, inner_size, axis_length, out):
    """Assign along an axis. It is the inverse of `_take`."""
    positions = np.arange(np.broadcast(values, indices).size)
    outer_indices = positions // (inner_size * index_count)
    inner_indices = positions % inner_size
    wrapped = indices.ravel().astype(np.int64) % axis_length
    rows = outer_indices * axis_length + wrapped
    out.flat[rows * inner_size + inner_indices] = np.ravel(values)


def _take_masked(values, mask, mask_sums, out):
    out.flat = values[mask]


def _put_masked(values, mask, mask_sums, out):
    out[mask] = np.ravel(values)[: mask.sum()]


def _searchsorted(values, bins, bin_count, is_right, is_increasing, out):
    out[...] = np.searchsorted(bins, values, "right" if is_right else "left")


def _concatenate_same_size(addresses, run_length, out):
    """Concatenate arrays of one shape, by taking `run_length` items from each in turn."""
    part_size = out.size // len(addresses)
    parts = [
        memory.view(int(address), part_size, out.dtype).reshape(-1, run_length)
        for address in addresses
    ]
    out.flat = np.concatenate(parts, axis=1)


def _concatenate(addresses, axis, starts, strides, out):
    parts = np.split(out, starts[1:], axis)
    for address, part_strides, part in zip(addresses, strides, parts, strict=True):
        if part.size:
            part[...] = memory.view(int(address), part.shape, out.dtype, part_strides.tolist())


_OTHER_KERNELS = {
    "fill": _fill,
    "scan_naive": _scan,
    "scan_btree": _scan,
    "bsum_shfl": _sum_blocks,
    "bsum_smem": _sum_blocks,
    "take": _take,
    "take_scalar": _take,
    "scatter_update": _put,
    "getitem_mask": _take_masked,
    "scatter_update_mask": _put_masked,
    "searchsorted_kernel": _searchsorted,
    "concatenate_same_size": _concatenate_same_size,
    "concatenate": _concatenate,
}
