"""Python's containers and generators can be sources of rows."""

import dataclasses
import pickle
import tracemalloc
from collections import OrderedDict, namedtuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from gpuloader import DataError, Dataset, Loader
from tests.helpers import check_ranks_and_resume, column_of, rows_of


class Container:
    """A map-style dataset whose rows come from `make_row`. It notes which rows are asked for."""

    def __init__(self, make_row, rows=300):
        self.make_row = make_row
        self.rows = rows
        self.requested_rows = []

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        self.requested_rows.append(row)
        return self.make_row(row)


def row_of(i):
    return {"id": i, "items": list(range(i % 4)), "text": str(i), "vector": [i / 2, 1.0]}


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_a_container_is_asked_only_for_the_rows_that_are_needed(shuffle):
    container = Container(row_of)
    dataset = Dataset(container)
    container.requested_rows.clear()
    assert rows_of([dataset[[250, 3]]]) == [row_of(250), row_of(3)]
    assert container.requested_rows == [250, 3]
    assert rows_of(Loader(dataset, 64)) == list(map(row_of, range(300)))
    check_ranks_and_resume(dataset, list(range(300)), shuffle=shuffle, buffer_bytes=50_000)


@dataclasses.dataclass
class Point:
    x: int


def test_a_row_can_be_a_tuple_a_dataclass_or_an_array():
    import torch

    tensors = torch.utils.data.TensorDataset(torch.ones(3, 2), torch.arange(3))
    assert repr(Dataset(tensors)) == "Dataset(3 rows, 0: float32[2], 1: int64)"
    assert rows_of(Loader([Point(1), Point(2)], 2)) == [{"x": 1}, {"x": 2}]
    assert column_of(Loader(Container(np.arange, 3), 2), "value") == [[], [0], [0, 1]]


@pytest.mark.parametrize(
    ("odd_row", "message"),
    [
        ({"x": 0.5}, "'x' holds 0.5"),
        ({"x": "a"}, "'x'"),
        ({"x": 1, "y": 1}, "a row has 'y'"),
        ({}, "'x'.*fill_null"),
    ],
)
def test_a_row_unlike_the_sample_is_never_misread(odd_row, message):
    dataset = Dataset(Container(lambda i: odd_row if i == 101 else {"x": i}))
    with pytest.raises(DataError, match=message):
        list(Loader(dataset, 50))


def test_a_generator_can_yield_both_rows_and_tables(tmp_path):
    def items():
        reused = {}
        for i in range(100):
            reused.update(id=i, x=None if i < 50 else np.full(i % 3, i))
            yield reused
        yield pa.table({"id": [100], "x": [[1]]})
        yield pd.DataFrame({"id": [101, 102], "x": [[], [2]]})

    expected = [[] if i < 50 else [i] * (i % 3) for i in range(100)]
    expected += [[1], [], [2]]
    for dataset in (Dataset(items()), Dataset(items()).cache(tmp_path)):
        assert column_of(Loader(dataset, 16), "x") == expected
        check_ranks_and_resume(dataset, list(range(103)), shuffle=True)
    assert len(pickle.loads(pickle.dumps(dataset))) == 103
    (cache_folder,) = tmp_path.iterdir()
    assert cache_folder.name.startswith("_gpuloader")


@pytest.mark.parametrize("make_row", [dict, OrderedDict, Point, namedtuple("Row", "x")])
@pytest.mark.parametrize("form", ["array", "list of arrays", "tensor"])
def test_a_generator_may_reuse_a_buffer(make_row, form):
    buffer = np.zeros(2, np.int64)
    if form == "array":
        value = buffer
    elif form == "list of arrays":
        value = [buffer]
    else:
        import torch

        value = torch.from_numpy(buffer)

    def rows():
        for i in range(3):
            buffer[:] = i
            yield make_row(x=value)

    loaded = Dataset(rows()).column("x").tolist()
    assert np.reshape(loaded, (3, 2)).tolist() == [[0, 0], [1, 1], [2, 2]]


def test_with_a_version_a_generator_runs_once(tmp_path):
    def items(divisor):
        yield from ({"id": i} for i in range(40))
        yield {"id": 40 // divisor}

    with pytest.raises(ZeroDivisionError):
        Dataset(items(0)).cache(tmp_path, version="1")

    def last_row(divisor, version):
        return Dataset(items(divisor)).cache(tmp_path, version=version)[-1]

    assert last_row(divisor=1, version="1") == {"id": 40}
    assert last_row(divisor=0, version="1") == {"id": 40}  # it would fail if it ran
    assert last_row(divisor=2, version="2") == {"id": 20}
    assert last_row(divisor=4, version=None) == {"id": 10}


def test_a_generator_is_not_held_in_memory():
    tracemalloc.start()
    try:
        dataset = Dataset({"x": np.full(10_000, i)} for i in range(1000))
        assert len(dataset) == 1000
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < 25e6  # of 80 MB
    finally:
        tracemalloc.stop()
    assert dataset[999]["x"].tolist() == [999] * 10_000
