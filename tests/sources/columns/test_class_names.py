"""The schema has the names of a Hugging Face `ClassLabel`."""

import json
import sys
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader, mix, transforms

PETS = ("cat", "dog")
TAGS = ("O", "B", "I")
COLUMNS = {"label": [0, 1], "tags": [[0, 2], []], "boxes": [[{"kind": 1}], []], "x": [5, 6]}
EXPECTED = {"label": PETS, "tags": TAGS, "boxes.kind": PETS, "x": None}


def features(names=PETS):
    """Return features as `datasets` writes them. Its older versions write `List` as a list."""
    return {
        "label": {"names": names, "_type": "ClassLabel"},
        "tags": {"feature": {"names": TAGS, "_type": "ClassLabel"}, "_type": "List"},
        "boxes": [{"kind": {"names": PETS, "_type": "ClassLabel"}}],
        "x": {"dtype": "int64", "_type": "Value"},
    }


def make_table(names=PETS):
    metadata = {"huggingface": json.dumps({"info": {"features": features(names)}})}
    return pa.table(COLUMNS, metadata=metadata)


def save(table, path):
    """Write Parquet or an Arrow stream, as the name says, and return the path."""
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    return path


def class_names_of(dataset):
    return {name: field.class_names for name, field in dataset.schema.items()}


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_names_come_from_files_and_their_index(name, tmp_path):
    path = save(make_table(), tmp_path / "data" / name)
    assert class_names_of(Dataset(path)) == EXPECTED
    assert Dataset(path).schema["tags"].cardinality == 3
    for _ in ("built", "opened"):
        assert class_names_of(Dataset(path, index=tmp_path / "index")) == EXPECTED


def test_names_come_from_data_in_memory(monkeypatch):
    class HuggingFaceDataset(list):
        features = SimpleNamespace(to_dict=features)

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(Dataset=HuggingFaceDataset))
    assert class_names_of(Dataset(HuggingFaceDataset(make_table().to_pylist()))) == EXPECTED
    assert class_names_of(Dataset(make_table())) == EXPECTED


def test_names_stay_while_the_values_do(tmp_path):
    dataset = Dataset(make_table(), rename={"label": "y"}, dtypes={"y": "int8"})
    for view in [
        dataset.subset([1, 0]),
        dataset.split([0.5, 0.5])[0],
        Dataset(dataset, columns="y"),
        mix([dataset, dataset]),
        dataset.map(lambda table: {**table, "x": table["x"] * 2}),
        dataset.cache(),
        dataset.cache(tmp_path),
        Dataset(tmp_path),
        Loader(dataset, 1),
    ]:
        assert view.schema["y"].class_names == PETS
    for transform in [
        transforms.Hash("y", 5),
        transforms.Vocabulary.fit(dataset, "y"),
        transforms.Normalize.fit(dataset, "y"),
        lambda table: {"y": 1 - table["y"]},
    ]:
        assert dataset.map(transform).schema["y"].class_names is None


def test_names_are_no_part_of_a_key_or_a_state(tmp_path):
    plain = Dataset(COLUMNS)
    named = Dataset(make_table())
    assert Loader(plain, 1).state_dict() == Loader(named, 1).state_dict()
    assert plain.cache(tmp_path).schema["label"].class_names is None
    assert class_names_of(named.cache(tmp_path)) == EXPECTED
    assert len(list(tmp_path.iterdir())) == 1


def test_a_manifest_has_the_names_beside_its_contents(tmp_path):
    Dataset(make_table()).cache(tmp_path)
    (manifest,) = tmp_path.glob("*/_manifest.json")
    assert "class_names" not in json.dumps(json.loads(manifest.read_text())["contents"])
    manifest.write_text(manifest.read_text().replace("dog", "cow"))
    with pytest.raises(DataError, match="damaged"):
        Dataset(tmp_path)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_names_that_differ_get_a_warning(suffix, tmp_path):
    first = save(make_table(), tmp_path / f"a.{suffix}")
    second = save(make_table(PETS[::-1]), tmp_path / f"b.{suffix}")
    with pytest.warns(UserWarning, match=rf"'label' has other class names in \S*b\.{suffix} than"):
        assert class_names_of(Dataset(tmp_path)) == EXPECTED | {"label": None}
    with pytest.warns(UserWarning, match="other class names in dataset 1 than in dataset 0"):
        assert mix([Dataset(first), Dataset(second)]).schema["label"].class_names is None


@pytest.mark.parametrize("text", ["{", "[]", '{"info": {"features": null}}', b"\xff"])
def test_metadata_that_makes_no_sense_is_passed_over(text, tmp_path):
    path = save(pa.table(COLUMNS, metadata={"huggingface": text}), tmp_path / "a.parquet")
    assert set(class_names_of(Dataset(path)).values()) == {None}
