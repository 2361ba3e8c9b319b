"""What a newcomer is likely to try either works, or fails with an error that says what to do."""

import json

import numpy as np
import pyarrow as pa
import pytest

from gpuloader import CacheStore, Dataset, Loader, Source, TensorTable, mix
from gpuloader.formats import Csv
from gpuloader.transforms import Hash, Normalize, Pad, Tokenize, Vocabulary
from tests.helpers import Counting, column_of, run_script, write
from tests.oracle import loaded_columns

COLUMNS = {"x": [1, 2, 3], "items": [[1], [], [2, 3]], "word": ["a", None, "b"]}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda data: Dataset([data, data]), TypeError, "use gpuloader.mix"),
        (lambda data: Dataset([Csv("a.csv")] * 2), TypeError, "a list holds paths or rows"),
        (lambda data: Dataset(Csv("a.csv"), storage_options={"a": 1}), ValueError, "to Csv"),
        (lambda data: Dataset(data, fill_null=0), ValueError, "fill_null: .* are settled"),
        (lambda data: Dataset(data, columns="item"), ValueError, "did you mean 'items'"),
        (lambda data: Dataset(data, columns=[]), ValueError, "name at least one"),
        (lambda data: data.column(["items"]), ValueError, "did you mean 'items'"),
        (lambda data: data.split([0.5, 0.5], by=["word"]), ValueError, "by: .* mean 'word'"),
        (lambda data: data[:]["items__values"], KeyError, "did you mean 'items'"),
        (lambda data: Loader(data, 1, transforms="pad"), TypeError, "not 'pad'"),
        (lambda data: Pad("items")(data), TypeError, "use dataset.map"),
        (lambda data: TensorTable(pa.table(COLUMNS)), TypeError, "see from_arrow"),
        (lambda data: TensorTable.from_arrow(COLUMNS), TypeError, "pyarrow.Table, not dict"),
        (lambda data: Vocabulary("word", {"a": 5}), TypeError, "must be a list .* a dict"),
        (lambda data: Normalize({"x": 1}), ValueError, "'x' needs a finite mean"),
        (lambda data: Normalize({"x": (0, -1)}), ValueError, "'x' needs a finite mean"),
        (lambda data: Normalize({"x": (np.nan, 1)}), ValueError, "'x' needs a finite mean"),
        (lambda data: data.map(Normalize({"x": ([0] * 3, 1)})), ValueError, r"shape \[3\]"),
        (lambda data: Tokenize("word", "tokenizer.json"), FileNotFoundError, "tokenizer.json"),
        (lambda data: Tokenize("word", "./model"), FileNotFoundError, "no file model"),
    ],
)
def test_the_error_says_what_to_do(call, error, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "a.csv").write_text("a\n1\n")
    with pytest.raises(error, match=message):
        call(Dataset(COLUMNS))


def add_twice_x(table):
    return {**table, "twice": table["x"] * 2}


@pytest.mark.parametrize(
    "make_dataset",
    [
        lambda path: Dataset(path, null_masks=True),
        lambda path: Dataset(path).map(add_twice_x),
        lambda path: Dataset(path).map(Pad("items", 2)).map(Hash("word", 5)).subset([2, 0]),
        lambda path: Dataset(path).map(add_twice_x).cache(),
        lambda path: mix([Dataset(path).map(add_twice_x)] * 2),
    ],
)
def test_columns_and_targets_are_chosen_anew_from_a_dataset(make_dataset, tmp_path, device):
    whole = make_dataset(write(tmp_path / "a.parquet", COLUMNS))
    expected = loaded_columns(Loader(whole, 2))
    assert Dataset(whole, targets="x").targets == ("x",)
    for columns in (["word", "items"], ["items"], ["word"]):
        chosen = Dataset(whole, columns=columns, targets="x")
        names = [*columns, "x"]
        assert list(chosen.schema.values()) == [whole.schema[name] for name in names]
        for data in (chosen, chosen.cache(tmp_path / "cache")):
            found = loaded_columns(Loader(data, 2))
            assert list(found.items()) == [(name, expected[name]) for name in names]


def test_a_dataset_of_a_dataset_reads_only_its_columns():
    source = Counting(2, 3)
    assert column_of(Loader(Dataset(Dataset(source), columns="id"), 4)) == list(range(6))
    assert sorted(source.reads) == [(0, ["id"]), (1, ["id"])]


def test_a_cache_sees_all_of_a_schema_that_a_function_uses(tmp_path):
    for buckets in (5, 6):
        schema = Dataset(COLUMNS).map(Hash("x", buckets)).schema

        def scale(table, schema=schema):
            return {"x": table["x"] * schema["x"].cardinality}

        data = Dataset(COLUMNS).map(scale)
        assert data.cache(tmp_path).column("x").tolist() == [buckets * x for x in COLUMNS["x"]]


def test_reprs_are_short_and_show_the_settings():
    wide = Dataset({f"c{index}": [index] for index in range(40)}, targets="c39")
    first_columns = ", ".join(f"c{index}: int64" for index in range(7))
    shown = f"1 row, {first_columns}, 33 more columns"
    assert repr(wide) == f"Dataset({shown}, targets=['c39'])"
    assert repr(wide[:]) == f"TensorTable({shown})"
    assert repr(wide.schema).count("int64") == 40
    assert repr(Loader({"x": range(8)}, 4, shuffle=True, rank=1, world_size=2)) == (
        "Loader(1 batch of 4, rank 1 of 2, shuffle=True, device='cpu', Dataset(8 rows, x: int64))"
    )


def test_other_names_in_a_users_classes_mean_nothing_to_us():
    from gpuloader._dataset.cache.stores import PartStore
    from gpuloader._sources import BaseSource

    def make_users_object(internal_class, public_class, **members):
        """Return an object of a subclass that has a number under each of our internal names."""
        names = {name for name in vars(internal_class) if not name.startswith(("__", "_abc"))}
        clashes = {}
        for name in names - set(dir(public_class)):
            clashes[name] = clashes[f"_{name}"] = 5
        users_class = type("UsersClass", (public_class,), clashes | members)
        return users_class()

    table = pa.table(COLUMNS)
    source = make_users_object(
        BaseSource, Source, schema=table.schema, partition_rows=[3], read=lambda *_: table
    )
    stored = {}
    store = make_users_object(PartStore, CacheStore, get=stored.get, put=stored.__setitem__)
    assert loaded_columns(Loader(Dataset(source).cache(store, version="1"), 2)) == COLUMNS
    assert len(stored) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schema": {"id": "int64"}}, "needs a `schema`"),
        ({"partition_rows": 3}, "needs `partition_rows`"),
        ({"read": lambda *_: {"id": [1]}}, "gave a dict; return a pyarrow.Table"),
    ],
)
def test_a_source_that_breaks_its_contract_is_told_how(change, message):
    source = Counting(1, 1)
    vars(source).update(change)
    with pytest.raises(TypeError, match=message):
        list(Loader(source, 1))


def test_a_mistyped_variable_is_refused_with_its_choices(tmp_path, monkeypatch):
    monkeypatch.setenv("GPULOADER_DECODER", "pyarrow")
    with pytest.raises(ValueError, match="GPULOADER_DECODER must be 'auto' or 'arrow'"):
        list(Loader(write(tmp_path / "a.parquet", COLUMNS), 1))


def test_keras_without_its_backend_names_the_extra():
    code = "import sys; sys.modules['jax'] = None; import gpuloader.keras"
    assert "install the extra gpuloader[jax]" in run_script(code, KERAS_BACKEND="jax").stderr


def test_an_old_numpy_rules_out_the_gpu(simulated, monkeypatch):
    monkeypatch.setattr(np, "__version__", "1.26.4")
    assert Loader(COLUMNS, 1).device == "cpu"
    with pytest.raises(ValueError, match=r"NumPy is older than 2\.1"):
        Loader(COLUMNS, 1, device="cuda")


def test_a_tokenizer_is_found_in_its_folder(tmp_path):
    model = {"type": "WordLevel", "vocab": {"?": 0, "a": 1}, "unk_token": "?"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    assert Tokenize("word", tmp_path)({"word": ["a", "b"]})["word"].tolist() == [[1], [0]]
