"""These tests compare `Join` with lookups in a Python dict."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader.transforms import Join, Pad, SampleNegatives
from tests.helpers import check_ranks_and_resume, rows_of, write
from tests.transforms.data import COLUMNS, LISTS, by_id

FEATURES = {
    key: {
        "year": 1900 + key,
        "stock": key * 2,
        "price": key / 4,
        "name": f"film {key}",
        "vector": [key, -key],
        "genres": list(range(key % 4)),
        "tags": ["tag"] * (key % 3),
    }
    for key in np.random.default_rng(0).permutation(50).tolist()
}
# These are the features that an unknown id gets with `unknown=-1`.
FILLS = {
    "year": -1,
    "stock": -1,
    "price": -1,
    "name": None,
    "vector": [-1, -1],
    "genres": [],
    "tags": [],
}


def side_table(keys=FEATURES, as_key=int):
    """Return an Arrow table of the `FEATURES` of these keys."""
    table = pa.Table.from_pylist([{"key": as_key(key), **FEATURES[key]} for key in keys])
    vectors = table["vector"].cast(pa.list_(pa.int32(), 2))
    return table.drop_columns("vector").append_column("vector", vectors)


@pytest.fixture(params=["table", "file", "memory cache", "disk cache"])
def store(request, tmp_path):
    """Return a function that puts a side table in one of the forms that `Join` takes."""

    def store(table):
        if request.param == "table":
            return table
        path = write(tmp_path / "side" / "films.parquet", table, row_group_size=7)
        if request.param == "file":
            return path
        if request.param == "disk cache":
            return Dataset(path).cache(tmp_path / "side")
        return Dataset(path).cache()

    return store


def assert_joined(batches, known=FEATURES):
    """Assert that each item of "x" has its features if it is known, and the fills if not."""
    for row in by_id(batches):
        for feature, fill in FILLS.items():
            expected = [
                FEATURES[key][feature] if key in known else fill for key in LISTS[row["id"]]
            ]
            assert row[f"x.{feature}"] == expected


def test_every_item_gets_its_features(load):
    assert_joined(load([Join("x", side_table(), on="key")]))


@pytest.mark.parametrize("known", [range(0, 50, 2), [0], []])
def test_unknown_ids_get_the_fill(device, store, known):
    table = side_table(known) if known else side_table()[:0]
    join = Join("x", store(table), on="key", unknown=-1)
    unpickled = pickle.loads(pickle.dumps(join))
    assert_joined(Loader(COLUMNS, 16, shuffle=True, transforms=unpickled), known)


def test_scalar_text_ids_get_the_selected_features(load):
    columns = {"id": list(range(60)), "film": [None, *map(str, range(1, 60))]}
    fills = {"year": 0, "name": "?"}
    join = Join("film", side_table(as_key=str), "key", select=["year", "name"], unknown=fills)
    for row in by_id(load([join], columns)):
        has_null_film = row["id"] == 0
        expected = fills if has_null_film else FEATURES.get(row["id"], fills)
        assert list(row) == ["id", "film", "film.year", "film.name"]
        assert (row["film.year"], row["film.name"]) == (expected["year"], expected["name"])


def test_arrays_of_ids_such_as_negatives_get_features(device):
    steps = [SampleNegatives("x", 50, 3, per="item"), Join("x__negatives", side_table(), "key")]
    for row in rows_of(Loader(COLUMNS, 16, transforms=steps)):
        for feature in FILLS:
            expected = [[FEATURES[key][feature] for key in keys] for keys in row["x__negatives"]]
            assert row[f"x__negatives.{feature}"] == expected


def test_the_ids_and_the_features_may_both_be_padded(device):
    films = Dataset(side_table(), columns=["key", "genres", "year"]).map(Pad("genres", 2, value=9))
    steps = [Pad("x", 9), Join("x", films, "key")]
    for row in rows_of(Loader(COLUMNS, 16, transforms=steps)):
        keys = LISTS[row["id"]]
        padding = 9 - len(keys)
        assert row["x.year"] == [1900 + key for key in keys] + [0] * padding
        genres = [[*FEATURES[key]["genres"], 9, 9][:2] for key in keys]
        assert row["x.genres"] == genres + [[0, 0]] * padding
    with pytest.raises(ValueError, match="put Join before Pad"):
        Loader(COLUMNS, 16, transforms=[Pad("x", 9), Join("x", side_table(), "key")])


def test_the_table_may_be_on_a_gpu(gpu):
    films = Dataset(side_table(range(30))).cache(device="cuda")
    join = Join("x", films, "key", unknown=-1)
    assert_joined(Loader(COLUMNS, 16, transforms=join), known=range(30))


def test_a_joined_dataset_is_split_among_ranks_and_resumed(device):
    dataset = Dataset(COLUMNS).map(Join("x", side_table(), "key"))
    check_ranks_and_resume(dataset, COLUMNS["id"], shuffle=True)


def test_the_table_is_copied_and_is_part_of_a_caches_key(tmp_path):
    years = np.arange(50)
    join = Join("x", {"key": np.arange(50), "year": years}, "key")
    years += 1
    cached = Dataset(COLUMNS).map(join).cache(tmp_path)
    assert cached.column("x.year").tolist() == LISTS
    other = Dataset(COLUMNS).map(Join("x", {"key": np.arange(50), "year": years}, "key"))
    later_years = [[key + 1 for key in keys] for keys in LISTS]
    assert other.cache(tmp_path).column("x.year").tolist() == later_years


def test_an_unknown_id_names_the_file_column_and_remedy(device, tmp_path):
    path = write(tmp_path / "events.parquet", {"film": [1] * 99 + [77]})
    dataset = Dataset(path).map(Join("film", side_table(), "key"))
    with pytest.raises(DataError, match=r"events\.parquet.*'film' holds 77.*unknown=0"):
        list(Loader(dataset, 8))


@pytest.mark.parametrize(
    ("keys", "message"), [(["c", "a"], "'a' more than once; keep one"), (["c", None], "a null")]
)
def test_bad_keys_name_their_file(tmp_path, keys, message):
    write(tmp_path / "0.parquet", {"key": ["a", "b"], "year": [1, 2]})
    write(tmp_path / "1.parquet", {"key": keys, "year": [3, 4]})
    with pytest.raises(DataError, match=rf"1\.parquet.*'key' has {message}"):
        Join("x", tmp_path, "key")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on": "kye"}, "did you mean 'key'"),
        ({"on": "price"}, "not integers or text"),
        ({"on": "genres"}, "not one id a row"),
        ({"on": "name"}, "like the table's large_string ids"),
        ({"select": "yaer"}, "did you mean 'year'"),
        ({"select": []}, "no feature to add"),
        ({"unknown": "zeros"}, "must be 'error', a number or a dict"),
        ({"unknown": 0.5}, "'year' is int64, which cannot hold 0.5"),
        ({"unknown": {"year": 0}}, "a fill for each feature"),
        ({"unknown": {"genres": 0}}, "always left empty"),
    ],
)
def test_a_mistake_is_refused_with_the_reason(options, message):
    with pytest.raises(ValueError, match=message):
        Dataset(COLUMNS).map(Join("x", side_table(), **{"on": "key", **options}))
