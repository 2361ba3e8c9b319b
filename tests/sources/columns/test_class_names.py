"""The names of a Hugging Face `ClassLabel` in the schema."""

import json
import sys
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader, mix, transforms

PETS, TAGS = ("cat", "dog"), ("O", "B", "I")
COLUMNS = {"label": [0, 1], "tags": [[0, 2], []], "boxes": [[{"kind": 1}], []], "x": [5, 6]}


def features(names=PETS):
    """As `datasets` writes them: a list is a `List`, or in older versions a plain list."""
    return {
        "label": {"names": names, "_type": "ClassLabel"},
        "tags": {"feature": {"names": TAGS, "_type": "ClassLabel"}, "_type": "List"},
        "boxes": [{"kind": {"names": PETS, "_type": "ClassLabel"}}],
        "x": {"dtype": "int64", "_type": "Value"},
    }


def table_of(names=PETS):
    metadata = {"huggingface": json.dumps({"info": {"features": features(names)}})}
    return pa.table(COLUMNS, metadata=metadata)


def saved(table, path):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    return path


def names_in(data):
    return {name: field.class_names for name, field in data.schema.items()}


EXPECTED = {"label": PETS, "tags": TAGS, "boxes.kind": PETS, "x": None}


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_from_files_and_their_index(name, tmp_path):
    path = saved(table_of(), tmp_path / "data" / name)
    assert names_in(Dataset(path)) == EXPECTED
    assert Dataset(path).schema["tags"].cardinality == 3
    for _ in ("built", "opened"):
        assert names_in(Dataset(path, index=tmp_path / "index")) == EXPECTED


def test_from_memory(monkeypatch):
    class HuggingFaceDataset(list):
        features = SimpleNamespace(to_dict=features)

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(Dataset=HuggingFaceDataset))
    assert names_in(Dataset(HuggingFaceDataset(table_of().to_pylist()))) == EXPECTED
    assert names_in(Dataset(table_of())) == EXPECTED


def test_they_stay_while_the_values_do(tmp_path):
    data = Dataset(table_of(), rename={"label": "y"}, dtypes={"y": "int8"})
    for view in [
        data.subset([1, 0]),
        data.split([0.5, 0.5])[0],
        Dataset(data, columns="y"),
        mix([data, data]),
        data.map(lambda table: {**table, "x": table["x"] * 2}),
        data.cache(),
        data.cache(tmp_path),
        Dataset(tmp_path),
        Loader(data, 1),
    ]:
        assert view.schema["y"].class_names == PETS
    for transform in [
        transforms.Hash("y", 5),
        transforms.Vocabulary.fit(data, "y"),
        transforms.Normalize.fit(data, "y"),
        lambda table: {"y": 1 - table["y"]},
    ]:
        assert data.map(transform).schema["y"].class_names is None


def test_they_are_no_part_of_a_key_or_a_state(tmp_path):
    plain, named = Dataset(COLUMNS), Dataset(table_of())
    assert Loader(plain, 1).state_dict() == Loader(named, 1).state_dict()
    assert plain.cache(tmp_path).schema["label"].class_names is None
    assert names_in(named.cache(tmp_path)) == EXPECTED
    assert len(list(tmp_path.iterdir())) == 1


def test_a_manifest_has_them_beside_its_contents(tmp_path):
    Dataset(table_of()).cache(tmp_path)
    (manifest,) = tmp_path.glob("*/_manifest.json")
    assert "class_names" not in json.dumps(json.loads(manifest.read_text())["contents"])
    manifest.write_text(manifest.read_text().replace("dog", "cow"))
    with pytest.raises(DataError, match="damaged"):
        Dataset(tmp_path)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_names_that_differ_get_a_warning(suffix, tmp_path):
    first = saved(table_of(), tmp_path / f"a.{suffix}")
    second = saved(table_of(PETS[::-1]), tmp_path / f"b.{suffix}")
    with pytest.warns(UserWarning, match=rf"'label' has other class names in \S*b\.{suffix} than"):
        assert names_in(Dataset(tmp_path)) == EXPECTED | {"label": None}
    with pytest.warns(UserWarning, match="other class names in dataset 1 than in dataset 0"):
        assert mix([Dataset(first), Dataset(second)]).schema["label"].class_names is None


@pytest.mark.parametrize("text", ["{", "[]", '{"info": {"features": null}}', b"\xff"])
def test_metadata_that_makes_no_sense_is_passed_over(text, tmp_path):
    path = saved(pa.table(COLUMNS, metadata={"huggingface": text}), tmp_path / "a.parquet")
    assert set(names_in(Dataset(path)).values()) == {None}
