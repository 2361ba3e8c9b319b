"""These tests check that a pipeline serves what the loader gives, before and after it is saved."""

import io
import json
import pickle
import random
import zipfile

import numpy as np
import pyarrow as pa
import pytest

import gpuloader.transforms
from gpuloader import DataError, Dataset, Loader, mix
from gpuloader.transforms import (
    DecodeImages,
    Embeddings,
    Hash,
    HoldOut,
    Join,
    MaskItems,
    Normalize,
    Pad,
    Pipeline,
    RandomCrop,
    SampleNegatives,
    Shift,
    Stack,
    Tokenize,
    Truncate,
    Vocabulary,
)
from tests.helpers import ROOT, check_ranks_and_resume, rows_of, run_script, write
from tests.transforms.data import EVENT_OPTIONS, assert_same_rows, events, save_and_load

MANIFEST = "gpuloader-pipeline.json"


def transforms_for(dataset):
    """Return a long chain of built-in transforms, fitted to a dataset of `events`."""
    films = {
        "film": range(15),
        "year": range(15),
        "genres": [["a", "b"][: i % 3] for i in range(15)],
    }
    return [
        Join("seen", films, on="film", unknown=0),
        Vocabulary("seen.genres", ["b", "a"]),
        Vocabulary.fit(dataset, "seen", min_count=5),
        Vocabulary.fit(dataset, ["city", "label"]),
        Hash("user.name", 7, first_id=1, seed=3),
        Embeddings("city", np.eye(5), unknown="zeros"),
        Normalize.fit(dataset, ["price", "score", "vector"], log1p=True),
        Stack(["price", "age"], "numbers", dtype="float32"),
        Truncate(["seen", "seen.year"], 3, keep="last"),
        HoldOut(["seen", "seen.year"]),
        Shift("seen"),
        Pad(["seen", "seen__held"], 2, side="left", value=-1, lengths=True, mask=True),
    ]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kernels_setting", ["always", "never"])
def test_serving_equals_the_loader(seed, kernels_setting, tmp_path, monkeypatch):
    monkeypatch.setenv("GPULOADER_KERNELS", kernels_setting)
    columns = events(seed)
    path = write(tmp_path / "events.parquet", columns, row_group_size=11)
    dataset = Dataset(path, **EVENT_OPTIONS)
    transforms = transforms_for(dataset)
    batches = list(Loader(dataset, 1, transforms=transforms))
    expected_rows = rows_of(batches)
    expected_schemas = [batch.schema for batch in batches]
    pipeline = Pipeline(transforms, dataset=dataset)
    loaded = save_and_load(pipeline, tmp_path)
    unpickled = pickle.loads(pickle.dumps(loaded))

    assert_same_rows(rows_of(Loader(dataset.map(loaded), 7)), expected_rows)
    assert_same_rows(rows_of(Loader(dataset, 7, transforms=loaded)), expected_rows)
    for server in (pipeline, loaded, unpickled):
        for row, expected_row in enumerate(expected_rows):
            request = {name: values[row : row + 1] for name, values in columns.items()}
            served = server(request)
            assert served.schema == expected_schemas[row]
            assert_same_rows(rows_of([served]), [expected_row])
    for table in (columns, pa.table(columns), pa.table(columns).to_pandas()):
        assert_same_rows(rows_of([loaded(table)]), expected_rows)
    empty_request = {name: [] for name in columns}
    assert loaded(empty_request).schema == expected_schemas[0]


def test_a_large_vocabulary_is_served():
    words = Vocabulary("word", [f"word {i}" for i in range(70_000)])
    numbers = Vocabulary("number", range(70_000))
    served = Pipeline([words, numbers])({"word": ["word 69999", None, ""], "number": [5, -1, 0]})
    # The ids of known values begin at 2, and an unknown value gets 1.
    assert served["word"].tolist() == [70_001, 1, 1]
    assert served["number"].tolist() == [7, 1, 2]


def test_a_request_needs_no_target_and_gets_no_random_step(event_dataset, tmp_path):
    items = Vocabulary.fit(event_dataset, "seen")
    transforms = [
        items,
        Vocabulary.fit(event_dataset, ["city", "label"]),
        RandomCrop("seen", 1),
        MaskItems("seen", len(items)),
        SampleNegatives("seen", items, 3, per="item", power=0.75, exclude="seen", log_probs=True),
        Pad(["seen", "seen__labels", "seen__negatives"], 3),
    ]
    pipeline = save_and_load(Pipeline(transforms, dataset=event_dataset), tmp_path)
    request = {"seen": [items.values[:2].tolist()], "city": ["Rome"], "age": [None], "z": 1}
    assert rows_of([pipeline(request)]) == [{"age": -1, "city": 1, "seen": [2, 3, 0]}]
    trained = rows_of(Loader(event_dataset, 7, transforms=pipeline))
    assert_same_rows(trained, rows_of(Loader(event_dataset, 7, transforms=transforms)))
    check_ranks_and_resume(event_dataset, list(range(60)), shuffle=True, transforms=pipeline)
    with pytest.raises(DataError, match="lacks column 'city', which Vocabulary"):
        pipeline({"seen": [[1]]})


def test_other_files_must_be_loaded_in_the_same_way(event_dataset, tmp_path):
    normalize = Normalize.fit(event_dataset, "score")
    pipeline = save_and_load(Pipeline([normalize], dataset=event_dataset), tmp_path)
    path = write(tmp_path / "later.parquet", events(seed=1))
    remedy = r"made for .*pipeline\.dataset_options"
    with pytest.raises(ValueError, match=remedy):
        Dataset(path).map(pipeline)
    with pytest.raises(ValueError, match=remedy):
        Loader(path, 4, transforms=pipeline)
    later = Dataset(path, **pipeline.dataset_options).map(pipeline)
    assert_same_rows(rows_of([later[:]]), rows_of([pipeline(events(seed=1))]))


def test_views_of_a_dataset_pass_on_its_fills(event_dataset, tmp_path):
    views = [
        event_dataset.split([0.5, 0.5])[0],
        event_dataset.cache(tmp_path),
        event_dataset.resample(9, each_epoch=True, weights="id", weight_column="weight"),
        mix([event_dataset, event_dataset.subset([3, 1])]),
        Dataset(event_dataset, columns="age"),
    ]
    for view in views:
        served = Pipeline([], dataset=view)({"years": [None]})
        assert served["age"].tolist() == [-1]
    (cache_folder,) = tmp_path.glob("_gpuloader-*")
    refused_views = [
        event_dataset.map(Hash("city", 3)),
        event_dataset.pack("seen", 4),
        Dataset(cache_folder),
    ]
    for view in refused_views:
        with pytest.raises(ValueError, match="pass the dataset that it came from"):
            Pipeline([], dataset=view)


def test_functions_run_but_cannot_be_saved(event_dataset, tmp_path):
    def doubled(table):
        return {"age": 2 * table["age"]}

    def noisy(table, rng):
        return {"age": table["age"] + rng.integers(9, size=table.num_rows)}

    class Mine(Hash):
        pass

    inner = Pipeline([Stack(["id"], "ids")], dataset=event_dataset)
    pipeline = Pipeline([inner, doubled, noisy, Normalize({"age": (0, 2)})])
    for _ in range(2):  # a second request must get the same answer
        assert rows_of([pipeline({"id": [0], "years": [None]})]) == [{"age": -1}]
    with pytest.raises(TypeError, match="its transform 2, doubled, is your own code"):
        pipeline.save(tmp_path / "pipeline.zip")
    with pytest.raises(TypeError, match="its transform 1, Mine, is your own code"):
        Pipeline([Mine("x", 3)]).save(tmp_path / "pipeline.zip")
    assert not list(tmp_path.glob("*.zip"))


def test_every_transform_can_be_saved():
    from gpuloader._transforms.pipeline_file import _CLASSES

    assert set(_CLASSES) == set(gpuloader.transforms.__all__) - {"Pipeline"}


def test_a_saved_pipeline_holds_the_files_that_it_was_made_from(tmp_path):
    from PIL import Image

    model = {"type": "WordLevel", "vocab": {"?": 0, "to": 1, "be": 2}, "unk_token": "?"}
    settings = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    np.save(tmp_path / "table.npy", np.eye(2))
    side_table = Dataset({"key": ["b"], "tags": [[[1], []]]}).cache(tmp_path / "cache")
    image = io.BytesIO()
    Image.new("RGB", (4, 3), "red").save(image, "png")
    transforms = [
        Tokenize("text", tmp_path / "tokenizer.json", max_length=2),
        Embeddings("key", tmp_path / "table.npy", ids=["a", "b"]),
        Join("key", side_table, "key"),
        DecodeImages("image", (1, 1), dtype="float32"),
    ]
    Pipeline(transforms).save(tmp_path / "pipeline.zip")
    for path in list(tmp_path.rglob("*.*")):
        if path.suffix != ".zip":
            path.unlink()
    request = {"text": ["to be or"], "key": ["b"], "image": [image.getvalue()]}
    pipeline = Pipeline.load(tmp_path / "pipeline.zip")
    assert rows_of([pipeline(request)]) == [
        {
            "text": [1, 2],
            "key": "b",
            "image": [[[255, 0, 0]]],
            "key__embedding": [0, 1],
            "key.tags": [[1], []],
        }
    ]


def test_a_failed_save_leaves_the_old_file(event_dataset, tmp_path, monkeypatch):
    path = tmp_path / "saved" / "pipeline.zip"
    Pipeline([Hash("x", 1000)]).save(path)

    def full_disk(*arguments, **options):
        raise OSError("no space")

    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(OSError, match="no space"):
        Pipeline(transforms_for(event_dataset)).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert Pipeline.load(path)({"x": ["Oslo"]})["x"].tolist() == [680]


def test_damage_is_reported_or_harmless(event_dataset, tmp_path):
    request = events()
    intact_pipeline = save_and_load(
        Pipeline(transforms_for(event_dataset), dataset=event_dataset), tmp_path
    )
    expected = rows_of([intact_pipeline(request)])
    path = tmp_path / "pipeline.zip"
    intact = path.read_bytes()
    rng = random.Random(0)
    reported = 0
    for _ in range(150):
        one_bit_flipped = bytearray(intact)
        one_bit_flipped[rng.randrange(len(intact))] ^= 1 << rng.randrange(8)
        if rng.random() < 0.9:
            path.write_bytes(one_bit_flipped)
        else:
            path.write_bytes(intact[: rng.randrange(len(intact))])
        try:
            pipeline = Pipeline.load(path)
        except DataError as error:
            assert "pipeline.zip is not a saved pipeline, or is damaged" in str(error)
            reported += 1
        else:
            assert_same_rows(rows_of([pipeline(request)]), expected)
    assert reported > 100


def test_a_join_with_fewer_feature_rows_than_keys_is_reported_as_damaged(tmp_path):
    films = {"film": [7, 8, 9], "year": [1999, 2004, 2010], "rating": [0.5, 1.5, 2.5]}
    path = tmp_path / "pipeline.zip"
    Pipeline([Join("seen", films, on="film")]).save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (stored_join,) = json.loads(members[MANIFEST])["transforms"]
    years_member = stored_join["arguments"]["table"]["dict"]["year"]["array"]

    def store_years(years):
        """Write the whole archive again, so that no checksum gives the change away."""
        array_file = io.BytesIO()
        np.save(array_file, np.array(years, np.int64))
        members[years_member] = array_file.getvalue()
        with zipfile.ZipFile(path, "w") as archive:
            for name, contents in members.items():
                archive.writestr(name, contents)

    store_years([1, 2, 3])  # with a year for each key, the rewritten file loads
    assert Pipeline.load(path)({"seen": [9]})["seen.year"].tolist() == [3]

    store_years([1, 2])
    damaged = r"pipeline\.zip is not a saved pipeline, or is damaged .*features for each key"
    with pytest.raises(DataError, match=damaged):
        Pipeline.load(path)


@pytest.mark.parametrize("change", [{"version": 2}, {"transforms": [{"name": "Later"}]}])
def test_a_newer_file_asks_for_an_upgrade(change, tmp_path):
    with zipfile.ZipFile(tmp_path / "new.zip", "w") as archive:
        archive.writestr(MANIFEST, json.dumps({"version": 1, **change}))
    with pytest.raises(DataError, match="upgrade gpuloader"):
        Pipeline.load(tmp_path / "new.zip")


def test_serving_in_a_new_process_imports_nothing_heavy(event_dataset, tmp_path):
    Pipeline([Vocabulary("city", ["Oslo"])], dataset=event_dataset).save(tmp_path / "pipeline.zip")
    script = """
        import sys
        from gpuloader.transforms import Pipeline

        served = Pipeline.load(sys.argv[1])({"city": ["Oslo"], "score": [None], "seen": [[]]})
        print(served["city"], served["score"], {"numba", "torch"} & set(sys.modules))
    """
    assert run_script(script, tmp_path / "pipeline.zip").stdout == "[2] [0.5] set()\n"


def test_a_file_of_version_1_still_loads_and_serves():
    stored = ROOT / "tests" / "stored"
    pipeline = Pipeline.load(stored / "pipeline-1.zip")
    expected = json.loads((stored / "pipeline-1.json").read_text())
    assert_same_rows(rows_of([pipeline(expected["request"])]), expected["served"])
    trained = Dataset(pa.table(expected["request"]), **pipeline.dataset_options).map(pipeline)
    assert sorted(trained.schema) == sorted(expected["training_columns"])
