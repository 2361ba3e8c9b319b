"""The CUDA backend: it describes the columns to `kernels.cu`, in a few launches for each block."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpuloader._devices.base import Grids, Order, Restarted
from gpuloader._plan import Permutation
from gpuloader._table import Array, Column, Field, Ragged, Schema, TensorTable

_THREADS = 256
_MAX_BLOCKS = 4096  # along either axis; threads loop over the rest


class _Window(NamedTuple):
    pieces: Sequence[TensorTable]  # keeps what `addresses` points at alive
    addresses: Array  # [array, piece]: dense columns, then each list's offsets and values
    starts: Array  # each piece's first row


class CudaBackend:
    """Works on the current stream. `empty` allocates what may end up in a batch."""

    def __init__(self, schema: Schema, empty: Callable[[tuple[int, ...], Any], Array]) -> None:
        self._schema = schema
        self._empty = empty
        self._dense = [field for field in schema.values() if not field.is_list]
        self._lists = [field for field in schema.values() if field.is_list]

    def concatenate(self, pieces: Sequence[TensorTable], start: int, rows: int) -> TensorTable:
        return self.gather(self.join(pieces, 0), None, start, rows)

    def stage(self, piece: TensorTable) -> TensorTable:
        return piece

    def join(self, staged: Sequence[TensorTable], skip: int) -> _Window:
        arrays = [[piece[field.name] for piece in staged] for field in self._dense]
        for field in self._lists:
            arrays.append([piece[field.name].offsets for piece in staged])
            arrays.append([piece[field.name].values for piece in staged])
        addresses = [[array.data.ptr for array in row] for row in arrays]
        starts = np.cumsum([-skip, *(piece.num_rows for piece in staged[:-1])])
        return _Window(staged, _integers(addresses), _integers(starts))

    def gather(self, window: _Window, order: Order | None, start: int, rows: int) -> TensorTable:
        pieces, chosen = len(window.pieces), cupy.empty((rows, 2), np.uint32)
        if isinstance(order, Permutation):
            described = _integers([order.size, *order.grid, *order.keys])
        else:
            described = _integers(
                [0] if order is None else np.append(-1, order[start : start + rows])
            )
        _launch("choose_rows", rows, 1, described, window.starts, pieces, start, rows, chosen)
        choice = window.addresses, pieces, chosen, rows

        columns: dict[str, Column] = dict.fromkeys(self._schema)
        if self._dense:
            jobs = []
            for array, field in enumerate(self._dense):
                out = columns[field.name] = self._empty((rows, *field.shape), field.dtype)
                jobs.append((array, *_item(out), out.data.ptr))
            _launch("gather_dense", rows, len(jobs), _integers(jobs), len(jobs), *choice)
        if self._lists:
            columns.update(self._gather_lists(choice, rows))
        return TensorTable._trusted(columns, rows)

    def _gather_lists(self, choice: tuple[Any, ...], rows: int) -> dict[str, Ragged]:
        first_array, count = len(self._dense), len(self._lists)
        lengths = cupy.empty(count * rows, np.int64)
        _launch("list_lengths", rows, count, first_array, count, *choice, lengths)
        ends = cupy.cumsum(lengths)
        totals = np.diff(ends[rows - 1 :: rows].get(), prepend=0)  # waits for the stream

        columns, jobs, teams = {}, [], []
        for index, (field, total) in enumerate(zip(self._lists, totals.tolist(), strict=True)):
            values = self._empty((total, *field.shape), field.dtype)
            offsets = self._empty((rows + 1,), np.int64)
            columns[field.name] = Ragged._trusted(values, offsets)
            teams.append(min(1 << (values.size // rows // 2).bit_length(), _THREADS))
            array = first_array + 2 * index
            jobs.append((array, *_item(values), teams[-1], values.data.ptr, offsets.data.ptr))
        _launch("gather_lists", rows * max(teams), count, _integers(jobs), count, *choice, ends)
        return columns

    def end_to_end(self, arrays: Sequence[Array]) -> Array:
        pieces = [TensorTable._trusted({"": array}, len(array)) for array in arrays]
        backend = CudaBackend(Schema([Field("", arrays[0].dtype)]), self._empty)
        return backend.concatenate(pieces, 0, sum(map(len, arrays)))[""]

    def restart_offsets(self, offsets: Sequence[Array], borders: Array) -> list[Restarted]:
        count, batches, rows = len(offsets), len(borders) - 1, int(borders[-1])
        outs = [self._empty((rows + batches,), np.int64) for _ in offsets]
        jobs = _integers([(a.data.ptr, b.data.ptr) for a, b in zip(offsets, outs, strict=True)])
        summary = _integers(np.tile([[0], [np.iinfo(np.int64).max], [0]], (count, 1, batches)))
        _launch("restart_offsets", rows, count, jobs, count, _integers(borders), batches, summary)
        numbers = summary.get().tolist()  # waits for the stream
        return [Restarted(out, *own) for out, own in zip(outs, numbers, strict=True)]

    def pad(self, columns: Sequence[Grids], borders: Array) -> list[Array]:
        outs, jobs = [], []
        for lists, _, starts, is_left, value in columns:
            out = self._empty((int(starts[-1]), *lists.values.shape[1:]), lists.values.dtype)
            outs.append(out)
            blank = np.array(value, out.dtype).view(f"i{out.dtype.itemsize}").item()
            inputs = lists.values.data.ptr, lists.offsets.data.ptr
            jobs.append((*inputs, *_item(out), out.data.ptr, is_left, blank))
        _launch(
            "pad_lists",
            max(out.size for out in outs),
            len(jobs),
            _integers(jobs),
            len(jobs),
            _integers(borders),
            len(borders) - 1,
            _integers([column.widths for column in columns]),
            _integers([column.starts for column in columns]),
        )
        return outs


def kernel_source() -> str:
    return files("gpuloader._devices.cuda").joinpath("kernels.cu").read_text()


@functools.cache
def _kernel(name: str) -> Any:
    return cupy.RawKernel(kernel_source(), name)


def _launch(name: str, threads: int, jobs: int, *arguments: Array | int) -> None:
    grid = min(max(-(-threads // _THREADS), 1), _MAX_BLOCKS), min(jobs, _MAX_BLOCKS)
    typed = tuple(np.int64(each) if isinstance(each, int) else each for each in arguments)
    _kernel(name)(grid, (_THREADS,), typed)


def _integers(values: Any) -> Array:
    # CuPy copies pageable memory to a pinned buffer of its own at once, so nothing need be kept.
    return cupy.asarray(np.array(values, np.int64))


def _item(array: Array) -> tuple[int, int]:
    return array.dtype.itemsize, math.prod(array.shape[1:])
