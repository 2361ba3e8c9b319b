"""The CUDA backend. Its tables are arenas, and a block takes a few launches of `kernels.cu`."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpuloader._base.memory import addresses_of
from gpuloader._devices.base import Grids, Order, Restarted
from gpuloader._devices.cuda.memory import GpuBuffer, PassMemory
from gpuloader._kernels.records import PADDING
from gpuloader._plan import Permutation
from gpuloader._table import Array, Schema, TensorTable
from gpuloader._table.arena import ArenaTable, as_arena, layout_of_schema
from gpuloader._table.rows.padding import fill_word

_THREADS = 256
_MAX_BLOCKS = 4096  # along either axis; threads loop over the rest
_MAX_COPYING_THREADS = 1 << 22  # for all the runs of a copy together
_OFFSET_BYTES = 8


class _CudaWindow(NamedTuple):
    """Runs of the pieces' rows, end to end. The pointers are to tables on the GPU."""

    pieces: Sequence[ArenaTable]  # keeps what `addresses` points at alive
    addresses: Any  # [array, piece]
    runs: Any  # [(first row in the window, piece, first row in the piece), run]
    run_count: int


class CudaBackend:
    """It works on the current stream. The columns in `kept_apart` have their own allocation."""

    def __init__(self, schema: Schema, memory: PassMemory, kept_apart: Collection[str]) -> None:
        self._memory = memory
        self._layout = layout = layout_of_schema(schema)
        apart = tuple(name for name in kept_apart if name in schema)
        self._arenas = layout.arenas_apart(apart)
        self._is_apart = np.zeros(self._arenas.numbers.max(initial=-1) + 1, bool)
        self._is_apart[self._arenas.numbers[layout.indices_of(apart)]] = True
        self._dense = np.flatnonzero(layout.is_outermost & ~layout.is_offsets)
        self._offsets = np.flatnonzero(layout.is_offsets)  # each list's values come next
        self._widths = np.array([dtype.itemsize for dtype, _ in layout.item_types], np.int64)
        self._words = layout.item_bytes // self._widths

    def concatenate(self, pieces: Sequence[TensorTable], start: int, rows: int) -> TensorTable:
        return self.gather(self.join(list(map(self.stage, pieces)), 0), None, start, rows)

    def stage(self, piece: TensorTable) -> ArenaTable:
        return as_arena(piece, self._layout)

    def join(self, staged: Sequence[ArenaTable], skip: int) -> _CudaWindow:
        starts = np.cumsum([-skip, *(piece.num_rows for piece in staged[:-1])])
        return self._window(staged, [starts, np.arange(len(staged)), np.zeros_like(starts)])

    def join_runs(self, table: ArenaTable, runs: Sequence[range]) -> _CudaWindow:
        """A window of stretches of one staged table, which stay where they are."""
        starts = np.cumsum([0, *map(len, runs[:-1])])
        return self._window([table], [starts, np.zeros_like(starts), [run.start for run in runs]])

    def gather(
        self, window: _CudaWindow, order: Order | None, start: int, rows: int
    ) -> TensorTable:
        if isinstance(order, Permutation):
            described: Any = [order.size, *order.grid, *order.keys]
        else:
            described = [0] if order is None else np.append(-1, order[start : start + rows])
        chosen = cupy.empty((rows, 2), np.uint32)
        (sent,) = self._memory.send(described)
        _launch("choose_rows", rows, 1, sent, window.runs, window.run_count, start, rows, chosen)
        choice = window.addresses, len(window.pieces), chosen, rows

        offsets, lengths = self._offsets, np.full(len(self._layout.arrays), rows)
        if len(offsets):
            ends, lengths[offsets + 1] = self._measure_lists(choice, rows)
            lengths[offsets] += 1
        sizes = self._layout.sizes_for(lengths)
        addresses, owners = self._arenas.allocate(sizes, self._lend_arenas)
        table = ArenaTable(self._layout, addresses, lengths, owners, rows, self._arenas)
        if len(self._dense):
            self._gather_dense(choice, table)
        if len(offsets):
            self._gather_lists(choice, ends, table)
        return table

    def end_to_end(self, arrays: Sequence[Array]) -> Array:
        dtype, lengths = arrays[0].dtype, np.array(list(map(len, arrays)))
        sizes = lengths * dtype.itemsize
        targets, buffer = self.allocate_together(sizes)
        self.copy_runs(addresses_of(arrays), targets, sizes)
        return buffer.array((int(lengths.sum()),), dtype, 0)

    def restart_offsets(self, offsets: Sequence[Array], borders: Array) -> list[Restarted]:
        length = int(borders[-1]) + len(borders) - 1
        buffers = self._memory.lend([length * _OFFSET_BYTES] * len(offsets))
        outs = [buffer.array((length,), np.int64, 0) for buffer in buffers]
        summary = self.restart(addresses_of(offsets), borders[None], addresses_of(outs))
        return list(map(Restarted, outs, *summary.tolist()))

    def pad(self, columns: Sequence[Grids], borders: Array) -> list[Array]:
        outs, paddings = [], []
        for lists, _, starts, is_left, value in columns:
            values, items = lists.values, int(starts[-1])
            item_bytes = values.itemsize * int(np.prod(values.shape[1:]))
            (buffer,) = self._memory.lend([items * item_bytes])
            outs.append(buffer.array((items, *values.shape[1:]), values.dtype, 0))
            inputs, fill = addresses_of([values, lists.offsets]), fill_word(value, values.dtype)
            paddings.append((*inputs, item_bytes, is_left, fill, buffer.address))
        widths = np.array([column.widths for column in columns])
        starts = np.array([column.starts for column in columns])
        self.pad_into(np.array(paddings, PADDING), borders, widths, starts)
        return outs

    def allocate_together(self, sizes: Array) -> tuple[Array, GpuBuffer]:
        ends = sizes.cumsum()
        (buffer,) = self._memory.lend([int(ends[-1])])
        return ends - sizes + buffer.address, buffer

    def restart(self, offsets: Array, borders: Array, outs: Array) -> Array:
        """Lists here have one level, so all columns have the borders of the first."""
        count, batches, rows = len(offsets), borders.shape[1] - 1, int(borders[0, -1])
        blank = np.zeros((3, count, batches), np.int64)
        blank[1] = np.iinfo(np.int64).max
        jobs, sent_borders, summary = self._memory.send(_jobs(offsets, outs), borders[0], blank)
        _launch("restart_offsets", rows, count, jobs, count, sent_borders, batches, summary)
        return self._memory.fetch(summary, blank.shape)

    def pad_into(self, paddings: Array, borders: Array, widths: Array, starts: Array) -> None:
        word_bytes = _word_bytes(paddings["item_bytes"] | paddings["values"] | paddings["out"])
        words = paddings["item_bytes"] // word_bytes
        jobs = _jobs(
            *(paddings[name] for name in ("values", "offsets", "out", "is_left", "fill")),
            word_bytes,
            words,
        )
        jobs, sent_borders, *grids = self._memory.send(jobs, borders, widths, starts)
        threads, count = int((starts[:, -1] * words).max()), len(paddings)
        _launch("pad_lists", threads, count, jobs, count, sent_borders, len(borders) - 1, *grids)

    def copy_runs(self, sources: Array, targets: Array, sizes: Array) -> None:
        """Copy `sizes[i]` bytes from the address `sources[i]` to the address `targets[i]`."""
        widths, count = _word_bytes(sources | targets | sizes), len(sizes)
        words = sizes // widths
        (jobs,) = self._memory.send(_jobs(sources, targets, widths, words))
        threads = min(int(words.max()), _MAX_COPYING_THREADS // count)
        _launch("copy_runs", threads, count, jobs, count)

    def _window(self, pieces: Sequence[ArenaTable], runs: list[Any]) -> _CudaWindow:
        addresses = np.array([piece.addresses for piece in pieces]).T
        sent_addresses, sent_runs = self._memory.send(addresses, runs)
        return _CudaWindow(pieces, sent_addresses, sent_runs, len(runs[0]))

    def _lend_arenas(self, sizes: list[int]) -> Array:
        buffers = np.empty(len(sizes), object)
        for is_member in (self._is_apart, ~self._is_apart):
            if is_member.any():
                buffers[is_member] = self._memory.lend(np.compress(is_member, sizes).tolist())
        return buffers

    def _measure_lists(self, choice: tuple[Any, ...], rows: int) -> tuple[Array, Array]:
        """One running sum over the lengths of all the chosen lists, and each column's total."""
        count = len(self._offsets)
        lengths = cupy.empty(count * rows, np.int64)
        (arrays,) = self._memory.send(self._offsets)
        _launch("list_lengths", rows, count, arrays, count, *choice, lengths)
        ends = cupy.cumsum(lengths)
        lasts = ends[rows - 1 :: rows].copy()
        return ends, np.diff(self._memory.fetch(lasts.data, (count,)), prepend=0)

    def _gather_dense(self, choice: tuple[Any, ...], table: ArenaTable) -> None:
        dense, count = self._dense, len(self._dense)
        words = self._words[dense]
        (jobs,) = self._memory.send(
            _jobs(dense, self._widths[dense], words, table.addresses[dense])
        )
        # Wide columns get threads for their words, without idling as many for each scalar.
        _launch("gather_dense", int(table.num_rows * words.mean()), count, jobs, count, *choice)

    def _gather_lists(self, choice: tuple[Any, ...], ends: Array, table: ArenaTable) -> None:
        offsets, values, rows = self._offsets, self._offsets + 1, table.num_rows
        words, count = self._words[values], len(offsets)
        # A team has about as many threads as the mean list has words, to a power of two.
        teams = np.minimum(1 << np.frexp(table.lengths[values] * words // rows // 2)[1], _THREADS)
        outs = table.addresses[values], table.addresses[offsets]
        (jobs,) = self._memory.send(_jobs(offsets, self._widths[values], words, teams, *outs))
        _launch("gather_lists", rows * int(teams.max()), count, jobs, count, *choice, ends)


def kernel_source() -> str:
    return files("gpuloader._devices.cuda").joinpath("kernels.cu").read_text()


@functools.cache
def _kernel(name: str) -> Any:
    return cupy.RawKernel(kernel_source(), name)


def _launch(name: str, threads: int, jobs: int, *arguments: Any) -> None:
    """Each argument is an integer, an array, or a pointer."""
    grid = min(max(-(-threads // _THREADS), 1), _MAX_BLOCKS), min(jobs, _MAX_BLOCKS)
    typed = tuple(
        each if isinstance(each, cupy.ndarray) else np.int64(int(each)) for each in arguments
    )
    _kernel(name)(grid, (_THREADS,), typed)


def _jobs(*fields: Array) -> Array:
    """A kernel's table of structs, from an array for each of their fields."""
    return np.array(fields).T


def _word_bytes(sizes: Array) -> Array:
    """The widest word, up to 8 bytes, of which each is a multiple."""
    return np.gcd(sizes, 8)
