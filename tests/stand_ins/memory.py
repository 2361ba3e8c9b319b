"""This module simulates device and pinned memory on the host.

New and freed memory is filled with `POISON`, so that reading it gives wrong data.
"""

import bisect
from collections import Counter
from operator import attrgetter

import numpy as np

from tests.stand_ins.machine import lock, state

POISON = 0xAB
_GUARD = 0xCD  # fills the bytes on either side of an allocation
_ALIGNMENT = 256
_address_of = attrgetter("ptr")

_live = []  # the allocations, sorted by address
_totals = Counter()  # bytes by GPU, with the key None for pinned memory


class Allocation:
    """This is a block of memory from cudaMalloc, or from cudaHostAlloc if `gpu` is None."""

    def __init__(self, size, gpu):
        self.size = size
        self.gpu = gpu
        # There is room for a guard on each side, and for aligning the start.
        padded = np.empty(size + 3 * _ALIGNMENT, np.uint8)
        bytes_to_boundary = -padded.ctypes.data % _ALIGNMENT
        start = bytes_to_boundary + _ALIGNMENT
        self.bytes = padded[start : start + size]
        self.ptr = self.bytes.ctypes.data
        self._guards = padded[:start], padded[start + size :]
        self.bytes.fill(POISON)
        for guard in self._guards:
            guard.fill(_GUARD)

    def check_guards(self):
        """Record an overrun for each guard that was overwritten, and restore the guard."""
        for guard in self._guards:
            if (guard != _GUARD).any():
                state.overruns.append(self.size)
                guard.fill(_GUARD)


def bytes_in_use(gpu=None):
    """Return the bytes allocated on one GPU or on all, with what CuPy's pools keep for reuse."""
    with lock:
        if gpu is None:
            return _totals.total() - pinned_bytes_in_use()
        return _totals[gpu]


def pinned_bytes_in_use():
    return _totals[None]


def allocate(size, gpu):
    """Return the address of new memory, pinned if `gpu` is None, or None if there is no room."""
    with lock:
        capacity = state.pinned_capacity if gpu is None else state.capacity
        if _totals[gpu] + size > capacity:
            return None
        allocation = Allocation(size, gpu)
        bisect.insort(_live, allocation, key=_address_of)
        _totals[gpu] += size
        state.peak_bytes = max(state.peak_bytes, bytes_in_use())
        state.peak_pinned_bytes = max(state.peak_pinned_bytes, pinned_bytes_in_use())
    return allocation.ptr


def release(allocation):
    with lock:
        _live.remove(allocation)
        _totals[allocation.gpu] -= allocation.size
        allocation.check_guards()
        allocation.bytes.fill(POISON)


def check_guards():
    with lock:
        for allocation in _live:
            allocation.check_guards()


def allocation_at(address):
    """Return the allocation that holds an address, or None if it is pageable or freed memory."""
    with lock:
        index = bisect.bisect_right(_live, address, key=_address_of) - 1
        if index >= 0 and address < _live[index].ptr + _live[index].size:
            return _live[index]
    return None


def view(address, shape, dtype=np.uint8, strides=None):
    """Return a NumPy view of memory as it is now, without waiting for any stream.

    CuPy may give the memory to another array while the view lives.
    """
    allocation = allocation_at(address)
    assert allocation, "this memory was freed, or never allocated"
    return np.ndarray(shape, dtype, allocation.bytes, address - allocation.ptr, strides)


def view_of(array):
    """Return a `view` of a CuPy array's memory."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    return view(array.data.ptr, array.shape, array.dtype, array.strides)
