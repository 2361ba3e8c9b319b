"""A pipeline serves what the loader gives, before and after it is saved."""

import io
import json
import pickle
import random
import zipfile

import numpy as np
import pyarrow as pa
import pytest

from gpuloader import DataError, Dataset, Loader, TensorTable, mix
from gpuloader import transforms as t
from gpuloader.transforms import Pipeline
from tests.helpers import ROOT, check_ranks_and_resume, rows_of, run_script, write
from tests.random_types import table_of_any_types

OPTIONS = {
    "rename": {"years": "age"},
    "dtypes": {"years": "int16", "price": "float32"},
    "fill_null": {"years": -1, "score": 0.5, "label": "no"},
    "null_masks": "score",
    "dense": "vector",
    "targets": "label",
}


def events(seed=0, rows=60):
    rng = random.Random(seed)

    def or_null(make):
        return [None if rng.random() < 0.2 else make() for _ in range(rows)]

    return {
        "id": list(range(rows)),
        "years": or_null(lambda: rng.randrange(90)),
        "price": or_null(rng.random),
        "score": or_null(rng.random),
        "city": or_null(lambda: rng.choice(["Oslo", "Lima", "", "São Paulo"])),
        "user": or_null(lambda: {"name": rng.choice("abc"), "height": rng.random()}),
        "seen": or_null(lambda: rng.choices(range(20), k=rng.randrange(5))),
        "vector": [[rng.random(), 1.0] for _ in range(rows)],
        "label": or_null(lambda: "yes"),
    }


def transforms_for(data):
    films = {
        "film": range(15),
        "year": range(15),
        "genres": [["a", "b"][: n % 3] for n in range(15)],
    }
    return [
        t.Join("seen", films, on="film", unknown=0),
        t.Vocabulary("seen.genres", ["b", "a"]),
        t.Vocabulary.fit(data, "seen", min_count=5),
        t.Vocabulary.fit(data, ["city", "label"]),
        t.Hash("user.name", 7, first_id=1, seed=3),
        t.Embeddings("city", np.eye(5), unknown="zeros"),
        t.Normalize.fit(data, ["price", "score", "vector"], log1p=True),
        t.Stack(["price", "age"], "numbers", dtype="float32"),
        t.Truncate(["seen", "seen.year"], 3, keep="last"),
        t.HoldOut(["seen", "seen.year"]),
        t.Shift("seen"),
        t.Pad(["seen", "seen__held"], 2, side="left", value=-1, lengths=True, mask=True),
    ]


@pytest.fixture
def data(tmp_path):
    return Dataset(write(tmp_path / "events.parquet", events(), row_group_size=11), **OPTIONS)


def reloaded(pipeline, folder):
    pipeline.save(folder / "pipeline.zip")
    return Pipeline.load(folder / "pipeline.zip")


def same(first, second):
    """NaN is not equal to itself, but its text is."""
    return repr(first) == repr(second)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kernels_setting", ["always", "never"])
def test_serving_equals_the_loader(seed, kernels_setting, tmp_path, monkeypatch):
    monkeypatch.setenv("GPULOADER_KERNELS", kernels_setting)
    columns = events(seed)
    data = Dataset(write(tmp_path / "events.parquet", columns, row_group_size=11), **OPTIONS)
    transforms = transforms_for(data)
    expected = list(Loader(data, 1, transforms=transforms))
    pipeline = Pipeline(transforms, dataset=data)
    loaded = reloaded(pipeline, tmp_path)
    assert same(rows_of(Loader(data.map(loaded), 7)), rows_of(expected))
    assert same(rows_of(Loader(data, 7, transforms=loaded)), rows_of(expected))
    for server in (pipeline, loaded, pickle.loads(pickle.dumps(loaded))):
        for row, batch in enumerate(expected):
            served = server({name: values[row : row + 1] for name, values in columns.items()})
            assert served.schema == batch.schema and same(rows_of([served]), rows_of([batch]))
    for table in (columns, pa.table(columns), pa.table(columns).to_pandas()):
        assert same(rows_of([loaded(table)]), rows_of(expected))
    assert loaded({name: [] for name in columns}).schema == expected[0].schema


@pytest.mark.parametrize("seed", range(25))
def test_columns_of_any_type_are_served_as_they_are_loaded(seed, tmp_path):
    table = table_of_any_types(seed, 12)
    data = Dataset(table, fill_null=0, null_masks=seed % 2 == 0)
    pipeline = reloaded(Pipeline([], dataset=data), tmp_path)
    for row, batch in enumerate(Loader(data, 1)):
        request = table[row : row + 1]
        assert same(rows_of([pipeline(request)]), rows_of([batch]))
        if "[ns" not in str(table.schema.types):  # Python's times stop at microseconds
            assert same(rows_of([pipeline(request.to_pydict())]), rows_of([batch]))


def test_a_map_may_be_a_dict():
    data = Dataset({"m": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))})
    served = Pipeline([], dataset=data)({"m": [{"b": 2, "c": 3}, {}]})
    assert rows_of([served]) == [
        {"m.key": ["b", "c"], "m.value": [2, 3]},
        {"m.key": [], "m.value": []},
    ]


def test_a_dict_for_a_map_may_have_the_keys_key_and_value():
    data = Dataset({"m": pa.array([[("a", "b")]], pa.map_(pa.string(), pa.string()))})
    served = Pipeline([], dataset=data)({"m": [{"key": "u", "b": "v"}, {"value": "w"}]})
    assert rows_of([served]) == [
        {"m.key": ["key", "b"], "m.value": ["u", "v"]},
        {"m.key": ["value"], "m.value": ["w"]},
    ]


def test_a_struct_that_lacks_its_field_called_value_is_not_taken_for_a_map():
    data = Dataset({"tag": [{"name": "colour", "value": ["red"]}]})
    request = {"tag": [{"name": "size"}, {"name": "shape", "value": ["round"]}]}
    served = Pipeline([], dataset=data)(request)
    assert served["tag.value"].tolist() == [[], ["round"]]


def test_maps_and_structs_with_the_same_keys_are_told_apart():
    lists = pa.list_(pa.int8())
    kinds = {"map": pa.map_(pa.string(), lists), "struct": pa.struct({"value": lists})}
    data = Dataset({name: pa.array([None], kind) for name, kind in kinds.items()})
    request = {"map": [{"value": [1], "key": None}], "struct": [{"other": [2]}]}
    assert rows_of([Pipeline([], dataset=data)(request)]) == [
        {"map.key": ["value", "key"], "map.value": [[1], []], "struct.value": []}
    ]


def test_a_large_vocabulary_is_served(tmp_path):
    words = t.Vocabulary("word", [f"word {n}" for n in range(70_000)])
    numbers = t.Vocabulary("number", range(70_000))
    served = Pipeline([words, numbers])({"word": ["word 69999", None, ""], "number": [5, -1, 0]})
    assert (served["word"].tolist(), served["number"].tolist()) == ([70_001, 1, 1], [7, 1, 2])


def test_a_request_needs_no_target_and_gets_no_random_step(data, tmp_path):
    items = t.Vocabulary.fit(data, "seen")
    transforms = [
        items,
        t.Vocabulary.fit(data, ["city", "label"]),
        t.RandomCrop("seen", 1),
        t.MaskItems("seen", len(items)),
        t.SampleNegatives("seen", items, 3, per="item", power=0.75, exclude="seen", log_probs=True),
        t.Pad(["seen", "seen__labels", "seen__negatives"], 3),
    ]
    pipeline = reloaded(Pipeline(transforms, dataset=data), tmp_path)
    served = pipeline(
        {"seen": [items.values[:2].tolist()], "city": ["Rome"], "age": [None], "z": 1}
    )
    assert rows_of([served]) == [{"age": -1, "city": 1, "seen": [2, 3, 0]}]
    trained = rows_of(Loader(data, 7, transforms=pipeline))
    assert same(trained, rows_of(Loader(data, 7, transforms=transforms)))
    check_ranks_and_resume(data, list(range(60)), shuffle=True, transforms=pipeline)
    with pytest.raises(DataError, match="lacks column 'city', which Vocabulary"):
        pipeline({"seen": [[1]]})


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"years": [70_000]}, "holds 70000, which int16 cannot"),
        ({"years": [1.5]}, "holds 1.5"),
        ({"price": [1e300]}, "which float32 cannot"),
        ({"id": [None]}, "has nulls"),
        ({"city": [3]}, "has int64 where the schema has string"),
        ({"city": "Oslo"}, "it is a str"),
        ({"city": ["\ud800"]}, "column 'city' cannot be read"),
        ({"user": [3]}, "not a dict with the key"),
        ({"id": 3}, "cannot be read as an array"),
        ({"seen": [1, 2]}, "where the schema has list<int64>"),
        ({"vector": [[1.0]]}, "list of length 1"),
        ({"id": [1], "city": []}, "equally long"),
        ({"ID": [1]}, "none of its columns"),
    ],
)
def test_bad_requests(data, request_, message):
    with pytest.raises(ValueError, match=message):
        Pipeline([], dataset=data)(request_)


def test_a_result_is_writable_and_its_own(data):
    given = {"id": np.arange(3), "seen": [[1], [], [2]]}
    served = Pipeline([], dataset=data)(given)
    for array in served.to_dict().values():
        array[:] = 7
    assert given["id"].tolist() == [0, 1, 2]


def test_without_a_dataset_types_are_inferred():
    pipeline = Pipeline([t.Hash("x", 1000)])
    assert pipeline({"x": ["Oslo"]})["x"].tolist() == [680]
    assert pipeline(TensorTable({"x": ["Oslo"]}))["x"].tolist() == [680]
    with pytest.raises(DataError, match="make the pipeline with dataset="):
        pipeline({"x": [[]]})


def test_other_files_must_be_loaded_in_the_same_way(data, tmp_path):
    pipeline = reloaded(Pipeline([t.Normalize.fit(data, "score")], dataset=data), tmp_path)
    path = write(tmp_path / "later.parquet", events(seed=1))
    for use in (Dataset(path).map, lambda steps: Loader(path, 4, transforms=steps)):
        with pytest.raises(ValueError, match=r"made for .*pipeline\.dataset_options"):
            use(pipeline)
    later = Dataset(path, **pipeline.dataset_options).map(pipeline)
    assert same(rows_of([later[:]]), rows_of([pipeline(events(seed=1))]))


def test_views_of_a_dataset_pass_on_its_fills(data, tmp_path):
    views = [
        data.split([0.5, 0.5])[0],
        data.cache(tmp_path),
        data.resample(9, each_epoch=True, weights="id", weight_column="weight"),
        mix([data, data.subset([3, 1])]),
        Dataset(data, columns="age"),
    ]
    for view in views:
        assert Pipeline([], dataset=view)({"years": [None]})["age"].tolist() == [-1]
    (folder,) = tmp_path.glob("_gpuloader-*")
    for view in (data.map(t.Hash("city", 3)), data.pack("seen", 4), Dataset(folder)):
        with pytest.raises(ValueError, match="pass the dataset that it came from"):
            Pipeline([], dataset=view)


def test_functions_run_but_cannot_be_saved(data, tmp_path):
    def doubled(table):
        return {"age": 2 * table["age"]}

    def noisy(table, rng):
        return {"age": table["age"] + rng.integers(9, size=table.num_rows)}

    class Mine(t.Hash):
        pass

    inner = Pipeline([t.Stack(["id"], "ids")], dataset=data)
    pipeline = Pipeline([inner, doubled, noisy, t.Normalize({"age": (0, 2)})])
    for _ in range(2):
        assert rows_of([pipeline({"id": [0], "years": [None]})]) == [{"age": -1}]
    with pytest.raises(TypeError, match="its transform 2, doubled, is your own code"):
        pipeline.save(tmp_path / "pipeline.zip")
    with pytest.raises(TypeError, match="its transform 1, Mine, is your own code"):
        Pipeline([Mine("x", 3)]).save(tmp_path / "pipeline.zip")
    assert not list(tmp_path.glob("*.zip"))


def test_every_transform_can_be_saved():
    from gpuloader._transforms.pipeline_file import _CLASSES

    assert set(_CLASSES) == set(t.__all__) - {"Pipeline"}


def test_files_that_it_was_made_from_are_inside_it(tmp_path):
    from PIL import Image

    model = {"type": "WordLevel", "vocab": {"?": 0, "to": 1, "be": 2}, "unk_token": "?"}
    settings = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    np.save(tmp_path / "table.npy", np.eye(2))
    side = Dataset({"key": ["b"], "tags": [[[1], []]]}).cache(tmp_path / "cache")
    Image.new("RGB", (4, 3), "red").save(image := io.BytesIO(), "png")
    transforms = [
        t.Tokenize("text", tmp_path / "tokenizer.json", max_length=2),
        t.Embeddings("key", tmp_path / "table.npy", ids=["a", "b"]),
        t.Join("key", side, "key"),
        t.DecodeImages("image", (1, 1), dtype="float32"),
    ]
    Pipeline(transforms).save(tmp_path / "pipeline.zip")
    for path in list(tmp_path.rglob("*.*")):
        if path.suffix != ".zip":
            path.unlink()
    request = {"text": ["to be or"], "key": ["b"], "image": [image.getvalue()]}
    assert rows_of([Pipeline.load(tmp_path / "pipeline.zip")(request)]) == [
        {
            "text": [1, 2],
            "key": "b",
            "image": [[[255, 0, 0]]],
            "key__embedding": [0, 1],
            "key.tags": [[1], []],
        }
    ]


def test_a_failed_save_leaves_the_old_file(data, tmp_path, monkeypatch):
    path = tmp_path / "saved" / "pipeline.zip"
    Pipeline([t.Hash("x", 1000)]).save(path)

    def full_disk(*arguments, **options):
        raise OSError("no space")

    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(OSError, match="no space"):
        Pipeline(transforms_for(data)).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert Pipeline.load(path)({"x": ["Oslo"]})["x"].tolist() == [680]


def test_damage_is_reported_or_harmless(data, tmp_path):
    path, rng = tmp_path / "pipeline.zip", random.Random(0)
    expected = rows_of([reloaded(Pipeline(transforms_for(data), dataset=data), tmp_path)(events())])
    whole, reported = path.read_bytes(), 0
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged if rng.random() < 0.9 else whole[: rng.randrange(len(whole))])
        try:
            pipeline = Pipeline.load(path)
        except DataError as error:
            assert "pipeline.zip is not a saved pipeline, or is damaged" in str(error)
            reported += 1
        else:
            assert same(rows_of([pipeline(events())]), expected)
    assert reported > 100


@pytest.mark.parametrize("change", [{"version": 2}, {"transforms": [{"name": "Later"}]}])
def test_a_newer_file_asks_for_an_upgrade(change, tmp_path):
    with zipfile.ZipFile(tmp_path / "new.zip", "w") as archive:
        archive.writestr("gpuloader-pipeline.json", json.dumps({"version": 1, **change}))
    with pytest.raises(DataError, match="upgrade gpuloader"):
        Pipeline.load(tmp_path / "new.zip")


def test_serving_in_a_new_process_imports_nothing_heavy(data, tmp_path):
    Pipeline([t.Vocabulary("city", ["Oslo"])], dataset=data).save(tmp_path / "pipeline.zip")
    script = """
        import sys
        from gpuloader.transforms import Pipeline

        served = Pipeline.load(sys.argv[1])({"city": ["Oslo"], "score": [None], "seen": [[]]})
        print(served["city"], served["score"], {"numba", "torch"} & set(sys.modules))
    """
    assert run_script(script, tmp_path / "pipeline.zip").stdout == "[2] [0.5] set()\n"


def test_version_1_opens():
    stored = ROOT / "tests" / "stored"
    pipeline = Pipeline.load(stored / "pipeline-1.zip")
    expected = json.loads((stored / "pipeline-1.json").read_text())
    assert same(rows_of([pipeline(expected["request"])]), expected["served"])
    trained = Dataset(pa.table(expected["request"]), **pipeline.dataset_options).map(pipeline)
    assert sorted(trained.schema) == sorted(expected["training_columns"])
