"""These tests compare the CPU's backends and the reference backend with plain Python."""

from itertools import pairwise

import array_api_strict
import numpy as np
import pyarrow as pa
import pytest

from gpuloader import Ragged, TensorTable
from gpuloader._devices import Grids
from gpuloader._devices.cpu.backend import KernelBackend, NumpyBackend
from gpuloader._devices.reference import ReferenceBackend
from gpuloader._kernels import compiled_kernels
from gpuloader._plan import Permutation
from gpuloader._plan.random import derive_keys
from gpuloader._table.rows.order import permutation_rows
from tests.helpers import NUMBERS, random_column, random_table, rows_of


def backends_for(schema):
    return KernelBackend(compiled_kernels(), schema), NumpyBackend(), ReferenceBackend(np)


def convert_arrays(column, convert):
    """Apply `convert` to each array of a table, of a `Ragged` or of a plain column."""
    if isinstance(column, TensorTable):
        return column._with_arrays(convert)
    if isinstance(column, Ragged):
        return Ragged._unchecked(convert(column.values), convert(column.offsets))
    return convert(column)


def to_strict(column):
    return convert_arrays(column, array_api_strict.asarray)


def to_numpy(column):
    return convert_arrays(column, np.from_dlpack)


@pytest.mark.parametrize("seed", range(25))
def test_gather_and_concatenate_give_the_right_rows(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([1, 5, 64, 65, 700]))
    table = random_table(rng, row_count, columns=150 if seed == 0 else 12)
    cuts = rng.integers(0, row_count, rng.choice([1, 4, 50])).tolist()
    borders = sorted({0, row_count, *cuts})
    pieces = [TensorTable.from_arrow(table[begin:end]) for begin, end in pairwise(borders)]
    skip = int(rng.integers(pieces[0].num_rows))
    window_rows = int(rng.integers(1, row_count - skip + 1))
    order = Permutation(window_rows, derive_keys(seed))
    start = int(rng.integers(order.size))
    count = order.size - start
    rows = table.to_pylist()[skip:]
    shuffled_rows = [rows[i] for i in order.at(np.arange(start, start + count))]

    for backend in backends_for(pieces[0].schema):
        window = backend.join([backend.stage(piece) for piece in pieces], skip)
        gathered = backend.gather(window, order, start, count)
        concatenated = backend.concatenate(pieces, skip + start, count)
        assert rows_of([gathered]) == shuffled_rows
        assert rows_of([concatenated]) == rows[start : start + count]
        assert gathered.schema == concatenated.schema == pieces[0].schema


@pytest.mark.parametrize("size", [1, 2, 64, 65, 99_999, 2**24 + 1, 2**30 - 1, 2**30])
def test_the_compiled_permutation_equals_that_of_the_plan(size):
    order = Permutation(size, derive_keys(size))
    count = min(size, 5000)
    last_rows = permutation_rows(order, size - count, count)
    assert last_rows.tolist() == order.at(np.arange(size - count, size)).tolist()


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("kind", [("list",), ("list", 2)])
def test_lists_are_cut_into_batches_and_padded(dtype, kind):
    rng = np.random.default_rng(NUMBERS.index(dtype))
    column = random_column(rng, 30, dtype, kind)
    table = TensorTable.from_arrow(pa.table({"x": column}))
    lists = table["x"]
    borders = np.array([0, 1, 12, 30])
    batches = [column.to_pylist()[begin:end] for begin, end in pairwise(borders)]
    batch_lengths = [[len(row) for row in batch] for batch in batches]
    expected_offsets = [offset for lengths in batch_lengths for offset in np.cumsum([0, *lengths])]

    widths = np.array([max(lengths) for lengths in batch_lengths])
    starts = np.array([0, 64, 640, 1600])  # of each batch's grid, with room to spare between them
    zero = [0, 0] if len(kind) > 1 else 0
    expected_padded = [zero] * starts[-1]
    for batch, width, start in zip(batches, widths, starts[:-1], strict=True):
        cells = []
        for row in batch:
            cells += row + [zero] * (width - len(row))
        expected_padded[start : start + len(cells)] = cells

    for backend in backends_for(table.schema):
        (restarted,) = backend.restart_offsets([lists.offsets], borders)
        assert restarted.offsets.tolist() == expected_offsets
        assert restarted.items == [sum(lengths) for lengths in batch_lengths]
        assert restarted.shortest == [min(lengths) for lengths in batch_lengths]
        assert restarted.longest == widths.tolist()
        (padded,) = backend.pad([Grids(lists, widths, starts)], borders)
        assert padded.tolist() == expected_padded


def test_the_reference_uses_only_the_array_api():
    table = TensorTable(
        {"x": np.arange(8.0).reshape(4, 2), "l": Ragged([1, 2, 3], [0, 2, 2, 3, 3])}
    )
    backend = ReferenceBackend(array_api_strict)
    order = Permutation(7, derive_keys(0))
    window = backend.join([to_strict(table)] * 2, skip=1)
    window_rows = rows_of([table] * 2)[1:]
    gathered = backend.gather(window, order, 0, 7)
    assert rows_of([to_numpy(gathered)]) == [window_rows[i] for i in order.at(np.arange(7))]

    lists = to_strict(table["l"])
    borders = np.array([0, 2, 4])
    (restarted,) = backend.restart_offsets([lists.offsets], borders)
    assert to_numpy(restarted.offsets).tolist() == [0, 2, 2, 0, 1, 1]
    assert restarted.items == [2, 1]
    assert restarted.shortest == [0, 0]
    assert restarted.longest == [2, 1]
    (padded,) = backend.pad([Grids(lists, np.array([2, 1]), np.array([0, 4, 6]))], borders)
    assert to_numpy(padded).tolist() == [1, 2, 0, 0, 3, 0]


@pytest.mark.parametrize("lengths", [[2, 2, 2], [0, 0, 0], [2, 3, 2], [2, None, 0]])
def test_lists_of_one_length_in_all_pieces_or_in_some_are_gathered(lengths):
    """`lengths` has the length of the lists "a" in each piece, or None if they vary there."""
    rows_per_piece = 600
    skip = 5
    schema = pa.schema(
        {
            "a": pa.list_(pa.list_(pa.int16(), 2)),
            "b": pa.list_(pa.int64()),
            "c": pa.list_(pa.int32()),
        }
    )

    def make_row(piece, row):
        length = row % 3 if lengths[piece] is None else lengths[piece]
        is_last = row == rows_per_piece - 1
        return {"a": [[piece, row]] * length, "b": [row] if is_last else [], "c": [piece, row]}

    all_rows = []
    pieces = []
    for piece in range(len(lengths)):
        rows = [make_row(piece, row) for row in range(rows_per_piece)]
        all_rows += rows
        pieces.append(TensorTable.from_arrow(pa.Table.from_pylist(rows, schema)))
    window_rows = all_rows[skip:]
    order = Permutation(len(window_rows), derive_keys(0))

    backend = KernelBackend(compiled_kernels(), pieces[0].schema)
    window = backend.join([backend.stage(piece) for piece in pieces], skip)
    gathered = backend.gather(window, order, 0, order.size)
    assert rows_of([gathered]) == [window_rows[i] for i in order.at(np.arange(order.size))]
