"""A draw can be made anew in each epoch, and a view can have more rows than memory could list."""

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
IS_RARE = IDS % 10 == 0
COLUMNS = {"id": IDS, "label": IS_RARE, "chance": np.where(IS_RARE, 10.0, 1.0)}


@pytest.fixture(scope="module")
def parquet_file(tmp_path_factory):
    return write(tmp_path_factory.mktemp("draws") / "x.parquet", COLUMNS, row_group_size=70)


@pytest.fixture(params=["parquet", "memory"])
def data(request, parquet_file):
    """Return a dataset of `COLUMNS`, from a file or from memory."""
    return Dataset(COLUMNS if request.param == "memory" else parquet_file)


def permute(data):
    return data.subset(IDS * 37 % 1000)  # 37 and 1000 have no common factor


# Each function draws from a dataset, and passes its options to `resample` or `mix`.
DRAWS = {
    "uniform": lambda data, **options: data.resample(300, **options),
    "weights": lambda data, **options: data.resample(190, weights="chance", **options),
    "array": lambda data, **options: data.resample(190, weights=COLUMNS["chance"], **options),
    "balance": lambda data, **options: data.resample(200, balance="label", **options),
    "permuted": lambda data, **options: permute(data).resample(200, balance="label", **options),
    "mix": lambda data, **options: mix(
        [data, data.subset([1, 2])], [3, 1], num_rows=400, **options
    ),
    "mapped": lambda data, **options: data.resample(300, **options).map(lambda table: table),
    "one column": lambda data, **options: Dataset(data.resample(300, **options), columns="id"),
    "sliced": lambda data, **options: data.resample(600, **options).subset(slice(300)),
    "in a mix": lambda data, **options: mix([data.resample(300, **options), data.subset([1, 2])]),
    "drawn again": lambda data, **options: data.resample(500, **options).resample(300),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_only_a_fresh_draw_has_other_rows_in_each_epoch(data, draw):
    fixed = Loader(draw(data), 32)
    fixed_ids = column_of(fixed)
    assert column_of(fixed) == fixed_ids

    fresh = Loader(draw(data, each_epoch=True), 32)
    epochs = [column_of(fresh) for _ in range(3)]
    assert epochs[0] == fresh.dataset.column("id").tolist()
    assert all(len(ids) == len(fixed_ids) for ids in epochs)
    assert len(fresh) == len(fixed)
    for earlier, later in itertools.combinations(epochs, 2):
        assert len(set(later) - set(earlier)) > 50

    fresh.set_epoch(1)
    assert column_of(fresh) == epochs[1]


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_draw_of_a_later_epoch_is_sharded_and_resumed(data, draw, shuffle, monkeypatch):
    dataset = draw(data, each_epoch=True)
    loader = Loader(dataset, 32)
    loader.set_epoch(2)
    expected = column_of(loader)
    real_init = Loader.__init__

    def init_in_epoch_2(loader, *arguments, **options):
        real_init(loader, *arguments, **options)
        loader.set_epoch(2)

    monkeypatch.setattr(Loader, "__init__", init_in_epoch_2)  # the check makes its own loaders
    check_ranks_and_resume(dataset, expected, shuffle=shuffle, buffer_bytes=6000)


def test_a_fresh_draw_can_be_pickled_and_shuffled_globally():
    dataset = Dataset(COLUMNS).resample(200, balance="label", each_epoch=True, weight_column="w")
    plain_loader = Loader(dataset, 32)
    shuffling_loader = Loader(pickle.loads(pickle.dumps(dataset)), 32, shuffle="global")
    for _epoch in range(2):
        in_order = column_of(plain_loader)
        shuffled = column_of(shuffling_loader)
        assert sorted(shuffled) == in_order
        assert shuffled != in_order


def test_a_fresh_draw_refuses_the_state_of_a_fixed_one(data):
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


@pytest.mark.parametrize(
    ("draw_name", "common_weight", "rare_weight"),
    [
        ("uniform", 10 / 3, 10 / 3),
        ("weights", 10, 1),
        ("array", 10, 1),
        ("balance", 9, 1),
        ("permuted", 9, 1),
    ],
)
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_weight_column_undoes_the_draw(
    data, device, draw_name, common_weight, rare_weight, shuffle
):
    """A row's weight is 1 over its expected count, so the weights add up to the source's rows."""
    dataset = DRAWS[draw_name](data, each_epoch=True, weight_column="weight")
    loader = Loader(dataset, 32, shuffle=shuffle, buffer_bytes=6000)
    assert loader.schema["weight"].type == "float32"
    for _epoch in range(2):
        rows = rows_of(loader)
        weights = [row["weight"] for row in rows]
        expected = [rare_weight if row["label"] else common_weight for row in rows]
        assert weights == pytest.approx(expected)
        assert sum(weights) == pytest.approx(1000, rel=0.02)
    assert dataset.column("weight").sum() == pytest.approx(1000, rel=0.02)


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
    counts = Counter()
    for _epoch in range(200):
        counts.update(column_of(loader))
    # In an epoch, a rare row is expected once, and a common row 0.1 times.
    assert all(counts[row] == 200 for row in IDS[IS_RARE])
    assert all(4 <= counts[row] <= 40 for row in IDS[~IS_RARE])


class HugeSource(Source):
    """A source of ten billion rows, in partitions that are few enough to keep the tests quick."""

    schema = pa.schema({"id": pa.int64()})
    partition_rows = (20_000_000,) * 500

    def read(self, partition, columns):
        raise AssertionError("it is too large to be read whole")

    def stream(self, partition, columns, rows):
        first = partition * 20_000_000
        stop = first + 20_000_000
        for start in range(first, stop, rows):
            yield pa.table({"id": np.arange(start, min(start + rows, stop))})


# Each view, and its number of rows.
HUGE_VIEWS = {
    "slice": (lambda data: data.subset(slice(5, 9 * 10**9 + 5)), 9 * 10**9),
    "split": (lambda data: data.split([0.99, 0.01])[0], 99 * 10**8),
    "fold": (lambda data: next(data.folds(4))[0], 75 * 10**8),
    "draw": (lambda data: data.resample(6 * 10**9, each_epoch=True), 6 * 10**9),
    "mix": (lambda data: mix([data, data], num_rows=10**10 + 2), 10**10 + 2),
}


@pytest.mark.parametrize(("view", "rows"), HUGE_VIEWS.values(), ids=HUGE_VIEWS)
def test_a_view_of_ten_billion_rows_takes_little_memory_and_reaches_its_end(view, rows):
    Dataset(Counting()).split([0.5, 0.5])  # so that loading the kernels is not counted
    tracemalloc.start()
    try:
        dataset = view(Dataset(HugeSource()))
        loader = Loader(dataset, 1000, buffer_bytes=64 << 20)
        loader.skip(len(loader) - 1)
        state = loader.state_dict()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(dataset) == state["rows"] == rows
    assert peak_bytes < 64 << 20

    last_ids = column_of(loader)
    assert last_ids == dataset[rows - len(last_ids) :]["id"].tolist()
    assert 9 * 10**9 - 1000 < last_ids[0] < last_ids[-1] < 10**10


def test_the_parts_of_a_huge_split_have_each_row_once_and_states_of_their_own():
    data = Dataset(HugeSource())
    first, second = data.split([0.5, 0.5])
    tail_rows = 1 << 17
    both_tails = np.concatenate([first[-tail_rows:]["id"], second[-tail_rows:]["id"]])
    highest_ids = np.sort(both_tails)[-tail_rows:]
    assert highest_ids.tolist() == list(range(10**10 - tail_rows, 10**10))

    first_with_other_seed, _ = data.split([0.5, 0.5], seed=1)
    parts = [first, second, first_with_other_seed]
    assert len({Loader(part, 8).state_dict()["data"] for part in parts}) == 3
