"""Scripts in Merlin's manner, with only their imports changed."""

import importlib

import numpy as np
import pytest

import gpuloader
from gpuloader.merlin import ColumnSchema, Dataset, Schema, Tags
from tests.helpers import write

COLUMNS = {"id": range(10), "items": [[n] * (n % 3) for n in range(10)], "y": [0.0, 1.0] * 5}


@pytest.fixture(params=["torch", "tensorflow"])
def loader_of(request):
    pytest.importorskip(request.param)
    return importlib.import_module(f"gpuloader.merlin.{request.param}").Loader


@pytest.fixture
def data(tmp_path):
    data = Dataset(write(tmp_path / "a.parquet", COLUMNS), "parquet", part_size="1MB", cpu=True)
    data.schema["y"] = data.schema["y"].with_tags(Tags.TARGET)
    return data


def ids(batch):
    return batch[0]["id"].numpy().tolist()


def test_batches(loader_of, data):
    with loader_of(data, 4) as loader:
        assert (len(loader), data.num_rows, loader.device) == (3, 10, "cpu")
        features, y = next(loader)
        assert {name: each.numpy().tolist() for name, each in features.items()} == {
            "id": [0, 1, 2, 3],
            "items__values": [1, 2, 2],
            "items__offsets": [0, 0, 1, 3, 3],
        }
        assert y.numpy().tolist() == [0, 1, 0, 1]


def test_next_peek_and_stop(loader_of, data):
    loader = loader_of(data, 4)
    assert ids(loader.peek()) == ids(loader.peek()) == ids(next(loader)) == [0, 1, 2, 3]
    assert ids(loader.peek()) == ids(loader[0]) == [4, 5, 6, 7]
    assert ids(next(loader)) == [8, 9]
    with pytest.raises(StopIteration):
        next(loader)
    assert ids(next(loader)) == ids(next(iter(loader))) == [0, 1, 2, 3]
    loader.peek()
    loader.stop()
    assert ids(next(loader)) == [0, 1, 2, 3]


def test_map_changes_the_loader_and_epochs_makes_another(loader_of, data):
    loader = loader_of(data, 5, True)
    assert loader.map(lambda x, y: (x.pop("id"), y)).map(lambda x, y: x.numpy().tolist()) is loader
    assert loader.peek() == next(loader)
    longer = loader.epochs(3)
    assert (len(loader), len(longer), len(longer.epochs(1))) == (2, 6, 2)
    epochs = np.reshape(list(longer), (3, 10)).tolist()
    assert [sorted(each) for each in epochs] == [list(range(10))] * 3
    assert epochs[0] != epochs[1]


def test_ranks_and_seed_fn(loader_of, data):
    def epochs(rank, seeds):
        loader = loader_of(data, 2, True, iter(seeds).__next__, 1, 2, rank, False, None, 0)
        return [[row for batch in loader for row in ids(batch)] for _ in seeds]

    for first, second in zip(epochs(0, [5, 5]), epochs(1, [5, 5]), strict=True):
        assert sorted(first + second) == list(range(10))
    assert epochs(0, [5]) != epochs(0, [6])


def test_it_shards_only_when_told_to(loader_of, data, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(list(loader_of(data, 1))) == 10


def test_the_schema_chooses_the_columns(loader_of, data):
    data.schema = data.schema.excluding_by_name(["items"])
    loader = loader_of(data, 4, transforms=[lambda table: {**table, "twice": 2 * table["id"]}])
    assert loader.input_schema.column_names == ["id", "y"]
    assert loader.output_schema.excluding_by_tag(Tags.TARGET).column_names == ["id", "twice"]
    loader.input_schema = loader.input_schema.select_by_name("id")
    features, targets = next(loader)
    assert (list(features), targets) == (["id", "twice"], None)
    with pytest.raises(RuntimeError, match="stop"):
        loader.input_schema = data.schema


def test_keras_takes_the_loader(data):
    keras = pytest.importorskip("tensorflow").keras
    from gpuloader.merlin.tensorflow import Loader

    loader = Loader(data, 4).map(lambda x, y: (keras.ops.cast(x["id"], "float32")[:, None], y))
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    losses = model.fit(loader, epochs=2, verbose=0).history["loss"]
    assert losses == pytest.approx([4.0, 4.0])
    assert model.predict(loader, verbose=0).ravel().tolist() == list(range(10))


def test_csv_and_nvtabular(tmp_path):
    (tmp_path / "day_0").write_text("1\t2\n3\t4\n")
    data = Dataset(tmp_path / "day_0", engine="csv", names=["a", "b"], sep="\t")
    assert (data.num_rows, data.schema.column_names) == (2, ["a", "b"])
    write(tmp_path / "out" / "0.parquet", COLUMNS)
    (tmp_path / "out" / "schema.pbtxt").write_text(
        'feature { name: "id" int_domain { max: 9 is_categorical: true } '
        'annotation { tag: "user_id" } } feature { name: "y" annotation { tag: "target" } }'
    )
    schema = Dataset(tmp_path / "out").schema
    assert schema.select_by_tag(Tags.USER_ID).first.int_domain.max == 9
    assert schema.select_by_tag([Tags.TARGET, "categorical"]).column_names == ["id", "y"]
    assert (schema["items"].is_ragged, schema["items"].dtype) == (True, np.int64)


def test_schemas():
    user = ColumnSchema("user", tags=[Tags.USER_ID, Tags.CATEGORICAL])
    schema = Schema([user, ColumnSchema("age", tags=["USER", "mine"]), "other"])
    assert user.tags == {Tags.USER, Tags.ID, Tags.CATEGORICAL}
    assert user.with_tags("continuous").tags == {Tags.USER, Tags.CONTINUOUS}
    assert schema.select_by_tag(Tags.USER).column_names == ["user", "age"]
    assert schema.select_by_tag(Tags.USER_ID).column_names == ["user"]
    assert schema.select_by_tag(["user", "mine"], all).column_names == ["age"]
    assert schema.select_by_name(["age", "absent", "user"]) == schema[["age", "user"]]
    assert schema.without("age").remove_by_tag("id").column_names == ["other"]
    joined = schema + Schema([ColumnSchema("age", tags=["target"])])
    assert (len(joined), joined["age"].tags) == (3, {"user", "mine", "target"})


def test_merlins_names_on_our_own_classes_point_here():
    from gpuloader.torch import Loader

    with pytest.raises(TypeError, match=r"engine.*gpuloader\.merlin"):
        gpuloader.Dataset("train/", engine="parquet")
    for kind in (gpuloader.Loader, Loader):
        with pytest.raises(TypeError, match=r"global_size.*world_size.*gpuloader\.merlin"):
            kind(COLUMNS, 2, global_size=2)
