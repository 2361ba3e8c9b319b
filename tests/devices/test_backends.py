"""The compiled kernels against the reference, and the reference against plain Python."""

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


def converted(column, convert):
    if isinstance(column, TensorTable):
        return column._with_arrays(convert)
    if isinstance(column, Ragged):
        return Ragged._unchecked(convert(column.values), convert(column.offsets))
    return convert(column)


def strict(column):
    return converted(column, array_api_strict.asarray)


def plain(column):
    return converted(column, np.from_dlpack)


@pytest.mark.parametrize("seed", range(25))
def test_gather_and_concatenate(seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.choice([1, 5, 64, 65, 700]))
    table = random_table(rng, rows, columns=150 if seed == 0 else 12)
    cuts = sorted({0, rows, *rng.integers(0, rows, rng.choice([1, 4, 50])).tolist()})
    pieces = [TensorTable.from_arrow(table[cuts[i] : cuts[i + 1]]) for i in range(len(cuts) - 1)]
    skip = int(rng.integers(pieces[0].num_rows))
    order = Permutation(int(rng.integers(1, rows - skip + 1)), derive_keys(seed))
    start = int(rng.integers(order.size))
    count = order.size - start
    expected = table.to_pylist()[skip:]

    for backend in backends_for(pieces[0].schema):
        window = backend.join([backend.stage(piece) for piece in pieces], skip)
        gathered = backend.gather(window, order, start, count)
        joined = backend.concatenate(pieces, skip + start, count)
        assert rows_of([gathered]) == [expected[i] for i in order.at(np.arange(count) + start)]
        assert rows_of([joined]) == expected[start : start + count]
        assert gathered.schema == joined.schema == pieces[0].schema


@pytest.mark.parametrize("size", [1, 2, 64, 65, 99_999, 2**24 + 1, 2**30 - 1, 2**30])
def test_compiled_permutation_is_the_plans(size):
    order, count = Permutation(size, derive_keys(size)), min(size, 5000)
    out = permutation_rows(order, size - count, count)
    assert out.tolist() == order.at(np.arange(size - count, size)).tolist()


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("kind", [("list",), ("list", 2)])
def test_offsets_and_padding(dtype, kind):
    rng = np.random.default_rng(NUMBERS.index(dtype))
    column = random_column(rng, 30, dtype, kind)
    table = TensorTable.from_arrow(pa.table({"x": column}))
    lists, borders = table["x"], np.array([0, 1, 12, 30])
    batches = [column.to_pylist()[a:b] for a, b in [(0, 1), (1, 12), (12, 30)]]
    lengths = [[len(row) for row in batch] for batch in batches]
    widths, starts = np.array([max(each) for each in lengths]), np.array([0, 64, 640, 1600])
    zero = [0, 0] if len(kind) > 1 else 0
    grid = [zero] * 1600
    for batch, width, start in zip(batches, widths, starts, strict=False):
        cells = [cell for row in batch for cell in row + [zero] * (width - len(row))]
        grid[start : start + len(cells)] = cells

    for backend in backends_for(table.schema):
        ((offsets, items, shortest, longest),) = backend.restart_offsets([lists.offsets], borders)
        assert offsets.tolist() == [n for each in lengths for n in np.cumsum([0, *each])]
        assert items == [sum(each) for each in lengths]
        assert (shortest, longest) == ([min(each) for each in lengths], widths.tolist())
        assert backend.pad([Grids(lists, widths, starts)], borders)[0].tolist() == grid


def test_reference_uses_only_the_array_api():
    table = TensorTable(
        {"x": np.arange(8.0).reshape(4, 2), "l": Ragged([1, 2, 3], [0, 2, 2, 3, 3])}
    )
    backend, order = ReferenceBackend(array_api_strict), Permutation(7, derive_keys(0))
    gathered = backend.gather(backend.join([strict(table)] * 2, 1), order, 0, 7)
    assert rows_of([plain(gathered)]) == [
        rows_of([table] * 2)[1 + i] for i in order.at(np.arange(7))
    ]

    lists, borders = strict(table["l"]), np.array([0, 2, 4])
    ((offsets, *numbers),) = backend.restart_offsets([lists.offsets], borders)
    assert (plain(offsets).tolist(), numbers) == ([0, 2, 2, 0, 1, 1], [[2, 1], [0, 0], [2, 1]])
    (padded,) = backend.pad([Grids(lists, np.array([2, 1]), np.array([0, 4, 6]))], borders)
    assert plain(padded).tolist() == [1, 2, 0, 0, 3, 0]


@pytest.mark.parametrize("lengths", [[2, 2, 2], [0, 0, 0], [2, 3, 2], [2, None, 0]])
def test_lists_that_are_even_in_all_pieces_or_in_some(lengths):
    def rows(piece, length):
        sizes = [row % 3 if length is None else length for row in range(600)]
        return [
            {"a": [[piece, row]] * size, "b": [row] * (row // 599), "c": [piece, row]}
            for row, size in enumerate(sizes)
        ]

    types = {
        "a": pa.list_(pa.list_(pa.int16(), 2)),
        "b": pa.list_(pa.int64()),
        "c": pa.list_(pa.int32()),
    }
    parts = [rows(*each) for each in enumerate(lengths)]
    pieces = [TensorTable.from_arrow(pa.Table.from_pylist(p, pa.schema(types))) for p in parts]
    backend, order = backends_for(pieces[0].schema)[0], Permutation(1795, derive_keys(0))
    gathered = backend.gather(backend.join(list(map(backend.stage, pieces)), 5), order, 0, 1795)
    expected = [row for part in parts for row in part][5:]
    assert rows_of([gathered]) == [expected[i] for i in order.at(np.arange(1795))]
