"""Scripts that were written for Merlin work with only their imports changed."""

import importlib

import numpy as np
import pytest

import gpuloader
from gpuloader.merlin import ColumnSchema, Dataset, Schema, Tags
from tests.helpers import write

COLUMNS = {"id": range(10), "items": [[i] * (i % 3) for i in range(10)], "y": [0.0, 1.0] * 5}


@pytest.fixture(params=["torch", "tensorflow"])
def make_loader(request):
    """The Merlin loader class of each framework."""
    pytest.importorskip(request.param)
    return importlib.import_module(f"gpuloader.merlin.{request.param}").Loader


@pytest.fixture
def data(tmp_path):
    """A Merlin dataset of `COLUMNS`, whose target is `y`."""
    data = Dataset(write(tmp_path / "a.parquet", COLUMNS), "parquet", part_size="1MB", cpu=True)
    data.schema["y"] = data.schema["y"].with_tags(Tags.TARGET)
    return data


def ids(batch):
    features, _ = batch
    return features["id"].numpy().tolist()


def test_batches_have_merlins_form(make_loader, data):
    with make_loader(data, 4) as loader:
        assert (len(loader), data.num_rows, loader.device) == (3, 10, "cpu")
        features, targets = next(loader)
        assert {name: tensor.numpy().tolist() for name, tensor in features.items()} == {
            "id": [0, 1, 2, 3],
            "items__values": [1, 2, 2],
            "items__offsets": [0, 0, 1, 3, 3],
        }
        assert targets.numpy().tolist() == [0, 1, 0, 1]


def test_next_advances_peek_does_not_and_stop_starts_over(make_loader, data):
    loader = make_loader(data, 4)
    assert ids(loader.peek()) == ids(loader.peek()) == ids(next(loader)) == [0, 1, 2, 3]
    assert ids(loader.peek()) == ids(loader[0]) == [4, 5, 6, 7]
    assert ids(next(loader)) == [8, 9]
    with pytest.raises(StopIteration):
        next(loader)
    assert ids(next(loader)) == ids(next(iter(loader))) == [0, 1, 2, 3]
    loader.peek()
    loader.stop()
    assert ids(next(loader)) == [0, 1, 2, 3]


def test_map_changes_the_loader_and_epochs_makes_another(make_loader, data):
    shuffle = True  # Merlin's scripts pass it by position
    loader = make_loader(data, 5, shuffle)
    mapped = loader.map(lambda features, targets: (features.pop("id"), targets))
    mapped = mapped.map(lambda tensor, _: tensor.numpy().tolist())
    assert mapped is loader
    assert loader.peek() == next(loader)
    longer = loader.epochs(3)
    assert (len(loader), len(longer), len(longer.epochs(1))) == (2, 6, 2)
    epochs = np.reshape(list(longer), (3, 10)).tolist()
    assert [sorted(rows) for rows in epochs] == [list(range(10))] * 3
    assert epochs[0] != epochs[1]


def test_ranks_share_an_epoch_whose_order_comes_from_seed_fn(make_loader, data):
    def epochs(rank, seeds):
        # They are passed by position, since scripts may rely on Merlin's order.
        arguments = {
            "batch_size": 2,
            "shuffle": True,
            "seed_fn": iter(seeds).__next__,
            "parts_per_chunk": 1,
            "global_size": 2,
            "global_rank": rank,
            "drop_last": False,
            "transforms": None,
            "device": 0,
        }
        loader = make_loader(data, *arguments.values())
        return [[row for batch in loader for row in ids(batch)] for _ in seeds]

    for first, second in zip(epochs(0, [5, 5]), epochs(1, [5, 5]), strict=True):
        assert sorted(first + second) == list(range(10))
    assert epochs(0, [5]) != epochs(0, [6])


def test_it_shards_only_when_told_to(make_loader, data, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(list(make_loader(data, 1))) == 10


def test_the_schema_chooses_the_columns(make_loader, data):
    data.schema = data.schema.excluding_by_name(["items"])
    loader = make_loader(data, 4, transforms=[lambda table: {**table, "twice": 2 * table["id"]}])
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

    def ids_as_floats(features, targets):
        return keras.ops.cast(features["id"], "float32")[:, None], targets

    loader = Loader(data, 4).map(ids_as_floats)
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    losses = model.fit(loader, epochs=2, verbose=0).history["loss"]
    assert losses == pytest.approx([4.0, 4.0])  # the mean of |id - y|, since nothing is learnt
    assert model.predict(loader, verbose=0).ravel().tolist() == list(range(10))


def test_a_csv_opens_with_merlins_options(tmp_path):
    (tmp_path / "day_0").write_text("1\t2\n3\t4\n")
    data = Dataset(tmp_path / "day_0", engine="csv", names=["a", "b"], sep="\t")
    assert (data.num_rows, data.schema.column_names) == (2, ["a", "b"])


def test_nvtabulars_output_opens_with_its_schema(tmp_path):
    write(tmp_path / "out" / "0.parquet", COLUMNS)
    (tmp_path / "out" / "schema.pbtxt").write_text(
        'feature { name: "id" int_domain { max: 9 is_categorical: true } '
        'annotation { tag: "user_id" } } feature { name: "y" annotation { tag: "target" } }'
    )
    schema = Dataset(tmp_path / "out").schema
    assert schema.select_by_tag(Tags.USER_ID).first.int_domain.max == 9
    assert schema.select_by_tag([Tags.TARGET, "categorical"]).column_names == ["id", "y"]
    assert (schema["items"].is_ragged, schema["items"].dtype) == (True, np.int64)


def test_schemas_are_selected_and_joined_as_in_merlin():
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
    for loader_class in (gpuloader.Loader, Loader):
        with pytest.raises(TypeError, match=r"global_size.*world_size.*gpuloader\.merlin"):
            loader_class(COLUMNS, 2, global_size=2)
