"""The CUDA backend. A block takes a few launches of `kernels.cu`, however many columns it has."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import cupy
import numpy as np
from numpy.typing import ArrayLike

from gpuloader._base.memory import address_of, addresses_of
from gpuloader._devices.base import BatchOffsets, Grids, Order, ResidentBackend
from gpuloader._devices.cuda.memory import GpuBuffer, PassMemory
from gpuloader._devices.cuda.streams import DevicePointer
from gpuloader._kernels.records import PADDING
from gpuloader._plan import Permutation
from gpuloader._table import AnyTable, Array, Schema, TensorTable
from gpuloader._table.arena import ArenaTable, as_arena, layout_of_schema
from gpuloader._table.rows.padding import fill_word

_THREADS = 256  # in a thread block
_MAX_BLOCKS = 4096  # thread blocks along either axis of the grid; threads loop over the rest
_MAX_COPYING_THREADS = 1 << 22  # for all the runs of a copy together
_OFFSET_BYTES = 8

# These stand in the place of a permutation's size, in the `Order` that `choose_rows` reads.
_UNSHUFFLED = 0
_LISTED_ROWS = -1


class _CudaWindow(NamedTuple):
    """Runs of the pieces' rows, end to end, as two tables on the GPU.

    Attributes:
        pieces: They keep the memory at `addresses` alive.
        addresses: A table of shape `[flat array, piece]`.
        runs: A table of shape `[3, run]`: each run's first row in the window, its piece, and its
            first row in that piece.
    """

    pieces: Sequence[ArenaTable]
    addresses: DevicePointer
    runs: DevicePointer
    run_count: int


class _ChosenRows(NamedTuple):
    """The rows of one block, as the four arguments that each gathering kernel takes in order."""

    addresses: DevicePointer
    piece_count: int
    choices: Array  # for each row, its piece and its row in that piece
    rows: int


class CudaBackend(ResidentBackend[ArenaTable, _CudaWindow]):
    """The backend, and also the `Cutter`, for numbers and flat lists of numbers on a GPU.

    It works on the current stream, and its results are `ArenaTable`s. The `separate_columns` get
    an allocation of their own.
    """

    def __init__(
        self, schema: Schema, memory: PassMemory, separate_columns: Collection[str]
    ) -> None:
        layout = layout_of_schema(schema)
        separate_names = tuple(name for name in separate_columns if name in schema)
        self._memory = memory
        self._layout = layout
        self._arenas = layout.arenas_separating(separate_names)
        arena_count = self._arenas.numbers.max(initial=-1) + 1
        separate_arenas = self._arenas.numbers[layout.indices_of(separate_names)]
        self._is_separate_arena = np.zeros(arena_count, bool)
        self._is_separate_arena[separate_arenas] = True

        # These are indices of flat arrays in the layout.
        self._dense_arrays = np.flatnonzero(layout.is_outermost & ~layout.is_offsets)
        self._offset_arrays = np.flatnonzero(layout.is_offsets)
        self._value_arrays = self._offset_arrays + 1

        # The kernels copy an item as some number of words, each as wide as the array's dtype.
        self._word_bytes = np.array([dtype.itemsize for dtype, _ in layout.item_types], np.int64)
        self._item_words = layout.item_bytes // self._word_bytes

    def concatenate(self, pieces: Sequence[AnyTable], start: int, rows: int) -> TensorTable:
        window = self.join(list(map(self.stage, pieces)), skip=0)
        return self.gather(window, None, start, rows)

    def stage(self, piece: AnyTable) -> ArenaTable:
        return as_arena(piece, self._layout)

    def join(self, staged: Sequence[ArenaTable], skip: int) -> _CudaWindow:
        starts = np.cumsum([-skip, *(piece.num_rows for piece in staged[:-1])])
        return self._send_window(
            staged, starts, run_pieces=np.arange(len(staged)), starts_in_piece=np.zeros_like(starts)
        )

    def join_runs(self, staged: ArenaTable, runs: Sequence[range]) -> _CudaWindow:
        starts = np.cumsum([0, *map(len, runs[:-1])])
        starts_in_piece = np.array([run.start for run in runs])
        return self._send_window(
            [staged], starts, run_pieces=np.zeros_like(starts), starts_in_piece=starts_in_piece
        )

    def gather(
        self, window: _CudaWindow, order: Order | None, start: int, rows: int
    ) -> TensorTable:
        chosen = self._choose_rows(window, order, start, rows)
        has_lists = len(self._offset_arrays) > 0
        lengths = np.full(len(self._layout.arrays), rows)
        if has_lists:
            list_ends, item_counts = self._measure_lists(chosen)
            lengths[self._offset_arrays] = rows + 1
            lengths[self._value_arrays] = item_counts
        sizes = self._layout.sizes_for(lengths)
        addresses, owners = self._arenas.allocate(sizes, self._lend_arenas)
        result = ArenaTable(self._layout, addresses, lengths, owners, rows, self._arenas)
        if len(self._dense_arrays):
            self._gather_dense(chosen, result)
        if has_lists:
            self._gather_lists(chosen, list_ends, result)
        return result

    def concatenate_arrays(self, arrays: Sequence[Array]) -> Array:
        dtype = arrays[0].dtype
        lengths = np.array(list(map(len, arrays)))
        sizes = lengths * dtype.itemsize
        targets, buffer = self.allocate_together(sizes)
        self.copy_runs(addresses_of(arrays), targets, sizes)
        return buffer.array((int(lengths.sum()),), dtype, 0)

    def restart_offsets(self, offsets: Sequence[Array], borders: Array) -> list[BatchOffsets]:
        rows = int(borders[-1])
        batches = len(borders) - 1
        length = rows + batches  # each batch has an offset for each of its rows, and one more
        buffers = self._memory.lend([length * _OFFSET_BYTES] * len(offsets))
        results = [buffer.array((length,), np.int64, 0) for buffer in buffers]
        summary = self.restart(addresses_of(offsets), borders[np.newaxis], addresses_of(results))
        items, shortest, longest = summary.tolist()
        return list(map(BatchOffsets, results, items, shortest, longest))

    def pad(self, columns: Sequence[Grids], borders: Array) -> list[Array]:
        results = []
        paddings = []
        for grids in columns:
            values = grids.lists.values
            item_shape = values.shape[1:]
            item_bytes = values.itemsize * math.prod(item_shape)
            length = int(grids.starts[-1])
            (buffer,) = self._memory.lend([length * item_bytes])
            results.append(buffer.array((length, *item_shape), values.dtype, 0))
            padding = (  # the fields of `PADDING`
                address_of(values),
                address_of(grids.lists.offsets),
                item_bytes,
                grids.is_left,
                fill_word(grids.value, values.dtype),
                buffer.address,
            )
            paddings.append(padding)
        widths = np.array([grids.widths for grids in columns])
        starts = np.array([grids.starts for grids in columns])
        self.pad_into(np.array(paddings, PADDING), borders, widths, starts)
        return results

    def allocate_together(self, sizes: Array) -> tuple[Array, GpuBuffer]:
        ends = sizes.cumsum()
        (buffer,) = self._memory.lend([int(ends[-1])])
        return ends - sizes + buffer.address, buffer

    def restart(self, offsets: Array, borders: Array, outs: Array) -> Array:
        borders = borders[0]  # lists here have one level, so all columns have the same borders
        columns = len(offsets)
        batches = len(borders) - 1
        rows = int(borders[-1])
        initial_summary = np.zeros((3, columns, batches), np.int64)
        _, shortest, _ = initial_summary
        shortest[:] = np.iinfo(np.int64).max
        jobs, gpu_borders, summary = self._memory.send(
            _job_table(offsets, outs), borders, initial_summary
        )
        _launch("restart_offsets", rows, columns, [jobs, columns, gpu_borders, batches, summary])
        return self._memory.fetch(summary, initial_summary.shape)

    def pad_into(self, paddings: Array, borders: Array, widths: Array, starts: Array) -> None:
        word_bytes = _widest_word(paddings["item_bytes"] | paddings["values"] | paddings["out"])
        item_words = paddings["item_bytes"] // word_bytes
        job_table = _job_table(
            paddings["values"],
            paddings["offsets"],
            paddings["out"],
            paddings["is_left"],
            paddings["fill"],
            word_bytes,
            item_words,
        )
        jobs, gpu_borders, gpu_widths, gpu_starts = self._memory.send(
            job_table, borders, widths, starts
        )
        columns = len(paddings)
        batches = len(borders) - 1
        threads = int((starts[:, -1] * item_words).max())  # one for each word of the largest result
        arguments = [jobs, columns, gpu_borders, batches, gpu_widths, gpu_starts]
        _launch("pad_lists", threads, columns, arguments)

    def copy_runs(self, sources: Array, targets: Array, sizes: Array) -> None:
        word_bytes = _widest_word(sources | targets | sizes)
        words = sizes // word_bytes
        (jobs,) = self._memory.send(_job_table(sources, targets, word_bytes, words))
        run_count = len(sizes)
        threads = min(int(words.max()), _MAX_COPYING_THREADS // run_count)
        _launch("copy_runs", threads, run_count, [jobs, run_count])

    def _send_window(
        self, pieces: Sequence[ArenaTable], starts: Array, run_pieces: Array, starts_in_piece: Array
    ) -> _CudaWindow:
        """Upload the tables of a `_CudaWindow`. The three arrays have an entry for each run."""
        addresses = np.array([piece.addresses for piece in pieces]).T
        runs = [starts, run_pieces, starts_in_piece]
        gpu_addresses, gpu_runs = self._memory.send(addresses, runs)
        return _CudaWindow(pieces, gpu_addresses, gpu_runs, run_count=len(starts))

    def _choose_rows(
        self, window: _CudaWindow, order: Order | None, start: int, rows: int
    ) -> _ChosenRows:
        """Find the piece, and the row in it, at each of the `rows` positions from `start`."""
        order_struct: ArrayLike
        if order is None:
            order_struct = [_UNSHUFFLED]
        elif isinstance(order, Permutation):
            order_struct = [order.size, *order.grid, *order.keys]
        else:
            order_struct = np.append(_LISTED_ROWS, order[start : start + rows])
        choices = cupy.empty((rows, 2), np.uint32)
        (gpu_order,) = self._memory.send(order_struct)
        arguments = [gpu_order, window.runs, window.run_count, start, rows, choices]
        _launch("choose_rows", rows, 1, arguments)
        return _ChosenRows(window.addresses, len(window.pieces), choices, rows)

    def _lend_arenas(self, sizes: list[int]) -> Array:
        """Return a buffer for each arena, from two allocations if some columns are separate."""
        buffers = np.empty(len(sizes), object)
        for is_included in (self._is_separate_arena, ~self._is_separate_arena):
            if is_included.any():
                buffers[is_included] = self._memory.lend(np.compress(is_included, sizes).tolist())
        return buffers

    def _measure_lists(self, chosen: _ChosenRows) -> tuple[Array, Array]:
        """Return one running sum over the lengths of all chosen lists, and each column's total.

        The totals are on the host, so this waits for the stream.
        """
        columns = len(self._offset_arrays)
        rows = chosen.rows
        lengths = cupy.empty(columns * rows, np.int64)
        (offset_arrays,) = self._memory.send(self._offset_arrays)
        _launch("list_lengths", rows, columns, [offset_arrays, columns, *chosen, lengths])
        list_ends = cupy.cumsum(lengths)
        column_ends = list_ends[rows - 1 :: rows].copy()
        item_counts = np.diff(self._memory.fetch(column_ends.data, (columns,)), prepend=0)
        return list_ends, item_counts

    def _gather_dense(self, chosen: _ChosenRows, result: ArenaTable) -> None:
        """Fill the columns of `result` that are not lists."""
        arrays = self._dense_arrays
        item_words = self._item_words[arrays]
        job_table = _job_table(
            arrays, self._word_bytes[arrays], item_words, result.addresses[arrays]
        )
        (jobs,) = self._memory.send(job_table)
        # The mean gives wide columns threads for their words, without idling as many for scalars.
        threads = int(chosen.rows * item_words.mean())
        _launch("gather_dense", threads, len(arrays), [jobs, len(arrays), *chosen])

    def _gather_lists(self, chosen: _ChosenRows, list_ends: Array, result: ArenaTable) -> None:
        """Fill the offsets and values of the list columns of `result`."""
        offsets, values = self._offset_arrays, self._value_arrays
        item_words = self._item_words[values]
        # A team of threads copies each list. It has about as many threads as the mean list has
        # words, rounded down to a power of two.
        mean_words = result.lengths[values] * item_words // chosen.rows
        _, exponents = np.frexp(mean_words // 2)
        team_sizes = np.minimum(1 << exponents, _THREADS)
        job_table = _job_table(
            offsets,
            self._word_bytes[values],
            item_words,
            team_sizes,
            result.addresses[values],
            result.addresses[offsets],
        )
        (jobs,) = self._memory.send(job_table)
        threads = chosen.rows * int(team_sizes.max())
        _launch("gather_lists", threads, len(offsets), [jobs, len(offsets), *chosen, list_ends])


def kernel_source() -> str:
    return files("gpuloader._devices.cuda").joinpath("kernels.cu").read_text()


@functools.cache
def _kernel(name: str) -> Any:
    return cupy.RawKernel(kernel_source(), name)


def _launch(name: str, threads_per_job: int, job_count: int, arguments: Sequence[Any]) -> None:
    """Launch a kernel on the current stream. Each argument is an integer, array or pointer."""
    blocks_per_job = max(math.ceil(threads_per_job / _THREADS), 1)
    grid = min(blocks_per_job, _MAX_BLOCKS), min(job_count, _MAX_BLOCKS)
    typed_arguments = tuple(
        argument if isinstance(argument, cupy.ndarray) else np.int64(int(argument))
        for argument in arguments
    )
    _kernel(name)(grid, (_THREADS,), typed_arguments)


def _job_table(*fields: Array) -> Array:
    """Build a kernel's array of job structs, from an array for each field of the struct."""
    return np.array(fields).T


def _widest_word(sizes: Array) -> Array:
    """Return the largest of 1, 2, 4 and 8 that divides each size.

    Given the bitwise OR of several sizes and addresses, the result divides them all.
    """
    return np.gcd(sizes, 8)
