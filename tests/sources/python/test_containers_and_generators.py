"""Containers and generators."""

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
    def __init__(self, make, rows=300):
        self.make, self.rows, self.asked = make, rows, []

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        self.asked.append(row)
        return self.make(row)


def row_of(i):
    return {"id": i, "items": list(range(i % 4)), "text": str(i), "vector": [i / 2, 1.0]}


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_a_container(shuffle):
    dataset = Dataset(container := Container(row_of))
    container.asked.clear()
    assert rows_of([dataset[[250, 3]]]) == [row_of(250), row_of(3)]
    assert container.asked == [250, 3]
    assert rows_of(Loader(dataset, 64)) == list(map(row_of, range(300)))
    check_ranks_and_resume(dataset, list(range(300)), shuffle=shuffle, buffer_bytes=50_000)


@dataclasses.dataclass
class Point:
    x: int


def test_forms_of_a_row():
    import torch

    tensors = torch.utils.data.TensorDataset(torch.ones(3, 2), torch.arange(3))
    assert repr(Dataset(tensors)) == "Dataset(3 rows, 0: float32[2], 1: int64)"
    assert rows_of(Loader([Point(1), Point(2)], 2)) == [{"x": 1}, {"x": 2}]
    assert column_of(Loader(Container(np.arange, 3), 2), "value") == [[], [0], [0, 1]]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"x": 0.5}, "'x' holds 0.5"),
        ({"x": "a"}, "'x'"),
        ({"x": 1, "y": 1}, "a row has 'y'"),
        ({}, "'x'.*fill_null"),
    ],
)
def test_a_row_unlike_the_sample_is_never_misread(odd, message):
    dataset = Dataset(Container(lambda i: odd if i == 101 else {"x": i}))
    with pytest.raises(DataError, match=message):
        list(Loader(dataset, 50))


def test_a_generator_of_rows_or_tables(tmp_path):
    def items():
        reused = {}
        for i in range(100):
            reused.update(id=i, x=None if i < 50 else np.full(i % 3, i))
            yield reused
        yield pa.table({"id": [100], "x": [[1]]})
        yield pd.DataFrame({"id": [101, 102], "x": [[], [2]]})

    expected = [[i] * (i % 3) * (i >= 50) for i in range(100)] + [[1], [], [2]]
    for dataset in (Dataset(items()), Dataset(items()).cache(tmp_path)):
        assert column_of(Loader(dataset, 16), "x") == expected
        check_ranks_and_resume(dataset, list(range(103)), shuffle=True)
    assert len(pickle.loads(pickle.dumps(dataset))) == 103
    assert [path.name[:10] for path in tmp_path.iterdir()] == ["_gpuloader"]


@pytest.mark.parametrize("make_row", [dict, OrderedDict, Point, namedtuple("Row", "x")])
@pytest.mark.parametrize("form", ["array", "list of arrays", "tensor"])
def test_a_generator_may_reuse_a_buffer(make_row, form):
    buffer = value = np.zeros(2, np.int64)
    if form == "list of arrays":
        value = [buffer]
    elif form == "tensor":
        import torch

        value = torch.from_numpy(buffer)

    def rows():
        for i in range(3):
            buffer[:] = i
            yield make_row(x=value)

    loaded = Dataset(rows()).column("x").tolist()
    assert np.reshape(loaded, (3, 2)).tolist() == [[0, 0], [1, 1], [2, 2]]


def test_with_a_version_a_generator_runs_once(tmp_path):
    def items(last):
        yield from ({"id": i} for i in range(40))
        yield {"id": 40 // last}

    with pytest.raises(ZeroDivisionError):
        Dataset(items(0)).cache(tmp_path, version="1")
    for last, version, expected in [(1, "1", 40), (0, "1", 40), (2, "2", 20), (4, None, 10)]:
        assert Dataset(items(last)).cache(tmp_path, version=version)[-1] == {"id": expected}


def test_a_generator_is_not_held_in_memory():
    tracemalloc.start()
    try:
        dataset = Dataset({"x": np.full(10_000, i)} for i in range(1000))
        assert len(dataset) == 1000 and tracemalloc.get_traced_memory()[1] < 25e6
    finally:
        tracemalloc.stop()
    assert dataset[999]["x"].tolist() == [999] * 10_000
