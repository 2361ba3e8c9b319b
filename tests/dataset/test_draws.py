"""Draws that are made anew in each epoch, and views of more rows than memory could list."""

import itertools
import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from gpuloader import Dataset, Loader, Source, mix
from tests.helpers import Counting, check_ranks_and_resume, column_of, rows_of, write

IDS = np.arange(1000)
COLUMNS = {"id": IDS, "label": IDS % 10 == 0, "chance": np.where(IDS % 10 == 0, 10.0, 1.0)}


@pytest.fixture(params=["parquet", "memory"])
def data(request, tmp_path):
    if request.param == "memory":
        return Dataset(COLUMNS)
    return Dataset(write(tmp_path / "x.parquet", COLUMNS, row_group_size=70))


def permuted(data):
    return data.subset(IDS * 37 % 1000)


DRAWS = {
    "uniform": lambda data, **more: data.resample(300, **more),
    "weights": lambda data, **more: data.resample(190, weights="chance", **more),
    "array": lambda data, **more: data.resample(190, weights=COLUMNS["chance"], **more),
    "balance": lambda data, **more: data.resample(200, balance="label", **more),
    "permuted": lambda data, **more: permuted(data).resample(200, balance="label", **more),
    "mix": lambda data, **more: mix([data, data.subset([1, 2])], [3, 1], num_rows=400, **more),
    "mapped": lambda data, **more: data.resample(300, **more).map(lambda table: table),
    "chosen": lambda data, **more: Dataset(data.resample(300, **more), columns="id"),
    "sliced": lambda data, **more: data.resample(600, **more).subset(slice(300)),
    "in a mix": lambda data, **more: mix([data.resample(300, **more), data.subset([1, 2])]),
    "drawn again": lambda data, **more: data.resample(500, **more).resample(300),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_each_epoch_has_other_rows(data, draw):
    fixed, fresh = Loader(draw(data), 32), Loader(draw(data, each_epoch=True), 32)
    first, epochs = column_of(fixed), [column_of(fresh) for _ in range(3)]
    assert column_of(fixed) == first and epochs[0] == fresh.dataset.column("id").tolist()
    assert {len(ids) for ids in epochs} == {len(first)} and len(fresh) == len(fixed)
    for earlier, later in itertools.combinations(epochs, 2):
        assert len(set(later) - set(earlier)) > 50

    fresh.set_epoch(1)
    assert column_of(fresh) == epochs[1]


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_later_epoch_s_draw_is_shared_out_and_resumed(data, draw, shuffle, monkeypatch):
    dataset = draw(data, each_epoch=True)
    (loader := Loader(dataset, 32)).set_epoch(2)
    expected, make = column_of(loader), Loader.__init__

    def in_epoch_2(loader, *arguments, **options):
        make(loader, *arguments, **options)
        loader.set_epoch(2)

    monkeypatch.setattr(Loader, "__init__", in_epoch_2)
    check_ranks_and_resume(dataset, expected, shuffle=shuffle, buffer_bytes=6000)


def test_a_fresh_draw_can_be_pickled_and_permuted():
    dataset = Dataset(COLUMNS).resample(200, balance="label", each_epoch=True, weight_column="w")
    loaders = Loader(dataset, 32), Loader(pickle.loads(pickle.dumps(dataset)), 32, shuffle="global")
    for _ in range(2):
        in_order, shuffled = map(column_of, loaders)
        assert sorted(shuffled) == in_order != shuffled


def test_a_state_tells_a_fresh_draw_from_a_fixed_one(data):
    for draw in (DRAWS["uniform"], DRAWS["mix"]):
        state = Loader(draw(data), 32).state_dict()
        with pytest.raises(ValueError, match="the data or the filter differs"):
            Loader(draw(data, each_epoch=True), 32).load_state_dict(state)


@pytest.mark.parametrize(
    "use",
    [
        lambda data: data.cache(),
        lambda data: data.split([0.5, 0.5]),
        lambda data: data.folds(2),
        lambda data: data.resample(balance="id"),
        lambda data: data.pack("items", 2),
    ],
)
def test_what_needs_fixed_rows_refuses_a_fresh_draw(use):
    dataset = Dataset({"id": [1, 2], "items": [[1], [2]]}).resample(each_epoch=True)
    with pytest.raises(ValueError, match="before the draw that has each_epoch=True"):
        use(mix([dataset, dataset]))


@pytest.mark.parametrize("name", ["uniform", "weights", "array", "balance", "permuted"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_correcting_weight_undoes_the_draw(data, device, name, shuffle):
    expected = {"uniform": (10 / 3, 10 / 3), "balance": (9, 1), "permuted": (9, 1)}.get(
        name, (10, 1)
    )
    dataset = DRAWS[name](data, each_epoch=True, weight_column="weight")
    loader = Loader(dataset, 32, shuffle=shuffle, buffer_bytes=6000)
    assert loader.schema["weight"].type == "float32"
    for _ in range(2):
        rows = rows_of(loader)
        assert [row["weight"] for row in rows] == pytest.approx(
            [expected[r["label"]] for r in rows]
        )
        assert sum(row["weight"] for row in rows) == pytest.approx(1000, 0.02)
    assert dataset.column("weight").sum() == pytest.approx(1000, 0.02)


def test_the_weights_follow_their_rows_through_a_mix_of_one_dataset():
    mixed = mix([Dataset({"id": range(6)})])
    table = mixed.resample(6, weights=[0, 0, 0, 1, 2, 3], weight_column="weight")[:]
    assert table["id"].tolist() == [3, 4, 4, 5, 5, 5]
    assert table["weight"].tolist() == pytest.approx([1, 1 / 2, 1 / 2, 1 / 3, 1 / 3, 1 / 3])


def test_a_weight_column_needs_a_new_name():
    with pytest.raises(ValueError, match="there is a column 'id' already"):
        Dataset(COLUMNS).resample(weight_column="id")
    with pytest.raises(TypeError, match="weight_column must be"):
        Dataset(COLUMNS).resample(weight_column=True)


def test_over_many_epochs_a_row_comes_as_often_as_expected():
    loader = Loader(Dataset(COLUMNS).resample(190, weights="chance", each_epoch=True), 190)
    counts = Counter(row for _ in range(200) for row in column_of(loader))
    assert {counts[row] for row in range(0, 1000, 10)} == {200}
    assert all(4 <= counts[row] <= 40 for row in range(1000) if row % 10)  # 20 on average


class Huge(Source):
    """Ten billion rows, in partitions that are few enough to keep the tests quick."""

    schema = pa.schema({"id": pa.int64()})
    partition_rows = (20_000_000,) * 500

    def read(self, partition, columns):
        raise AssertionError("it is too large to be read whole")

    def stream(self, partition, columns, rows):
        first, stop = partition * 20_000_000, (partition + 1) * 20_000_000
        for start in range(first, stop, rows):
            yield pa.table({"id": np.arange(start, min(start + rows, stop))})


HUGE_VIEWS = {
    "slice": (lambda data: data.subset(slice(5, 9 * 10**9 + 5)), 9 * 10**9),
    "split": (lambda data: data.split([0.99, 0.01])[0], 99 * 10**8),
    "fold": (lambda data: next(data.folds(4))[0], 75 * 10**8),
    "draw": (lambda data: data.resample(6 * 10**9, each_epoch=True), 6 * 10**9),
    "mix": (lambda data: mix([data, data], num_rows=10**10 + 2), 10**10 + 2),
}


@pytest.mark.parametrize(("view", "rows"), HUGE_VIEWS.values(), ids=HUGE_VIEWS)
def test_views_of_ten_billion_rows(view, rows):
    Dataset(Counting()).split([0.5, 0.5])  # so that loading the kernels is not counted
    tracemalloc.start()
    try:
        dataset = view(Dataset(Huge()))
        loader = Loader(dataset, 1000, buffer_bytes=64 << 20)
        loader.skip(len(loader) - 1)
        state, peak = loader.state_dict(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(dataset) == state["rows"] == rows and peak < 64 << 20
    last = column_of(loader)
    assert last == dataset[rows - len(last) :]["id"].tolist()
    assert 9 * 10**9 - 1000 < last[0] < last[-1] < 10**10


def test_the_parts_of_a_huge_split_have_each_row_once_and_states_of_their_own():
    data = Dataset(Huge())
    parts = [*data.split([0.5, 0.5]), data.split([0.5, 0.5], seed=1)[0]]
    ends = [part[-(1 << 17) :]["id"] for part in parts[:2]]
    together = np.sort(np.concatenate(ends))[-(1 << 17) :]
    assert together.tolist() == list(range(10**10 - (1 << 17), 10**10))
    assert len({Loader(part, 8).state_dict()["data"] for part in parts}) == 3
