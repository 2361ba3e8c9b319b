"""Folders of Hugging Face's `datasets` load what they list, and mixed splits get a warning."""

import json
import shutil

import pyarrow as pa
import pytest

from gpuloader import DataError, Dataset
from gpuloader.formats import ArrowIpc, Csv, ImageFolder
from tests.helpers import write
from tests.servers import Server, files_in

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def write_arrow(path, ids):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"id": ids})
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


def save_to_disk(folder, shards):
    """Write a folder as `save_to_disk` does, with what an earlier save and a later `map` leave."""
    for name, ids in shards.items():
        write_arrow(folder / name, ids)
    write_arrow(folder / "data-00006-of-00007.arrow", [-1])
    write_arrow(folder / "cache-0123456789abcdef.arrow", [-2])
    state = {"_data_files": [{"filename": name} for name in shards], "_split": None}
    (folder / "state.json").write_text(json.dumps(state, indent=2))
    (folder / "dataset_info.json").write_text("{}")
    return folder


def ids_of(source, **options):
    return Dataset(source, **options).column("id").tolist()


@pytest.fixture
def saved_folder(tmp_path):
    return save_to_disk(tmp_path / "saved", {"data-b.arrow": [0, 1], "data-a é.arrow": [2]})


def test_a_saved_folder_loads_the_files_that_it_lists(saved_folder, tmp_path):
    save_to_disk(saved_folder / "tokenized", {"data.arrow": [-3]})
    (saved_folder / "raw.csv").write_text("id\n7\n")
    for source in (
        saved_folder,
        [saved_folder],
        tmp_path,
        tmp_path / "*",
        saved_folder / "*",
        ArrowIpc(saved_folder),
    ):
        assert ids_of(source) == [0, 1, 2]
    assert ids_of(saved_folder, index=tmp_path / "a.index") == [0, 1, 2]
    assert ids_of(ArrowIpc(saved_folder, index=tmp_path / "b.index")) == [0, 1, 2]
    assert ids_of(saved_folder / "cache-*") == [-2]
    assert ids_of(Csv(saved_folder)) == [7]


def test_a_saved_folder_loads_from_the_web(saved_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Server(files_in(tmp_path)) as server:
        assert ids_of(f"{server.url}/saved/") == [0, 1, 2]


def test_a_listed_file_that_is_missing_is_a_bad_file(saved_folder):
    (saved_folder / "data-b.arrow").unlink()
    with pytest.raises(DataError, match=r"data-b.arrow is missing"):
        Dataset(saved_folder)
    with pytest.warns(UserWarning, match=r"data-b.arrow is missing"):
        assert ids_of(saved_folder, skip_bad_files=True) == [2]


@pytest.mark.parametrize(
    "text", ["", "[]", '{"_data_files": [1]}', '{"_data_files": [{"filename": "../x.arrow"}]}']
)
def test_a_damaged_list_is_refused(saved_folder, text):
    (saved_folder / "state.json").write_text(text)
    with pytest.raises(DataError, match=r"state.json does not list the data"):
        Dataset(saved_folder)


def test_the_state_of_another_program_is_no_list(tmp_path):
    write(tmp_path / "0.parquet", {"id": [1]})
    (tmp_path / "state.json").write_text('{"step": 3}')
    (tmp_path / "dataset_info.json").write_text("{}")
    assert ids_of(tmp_path) == [1]


def test_a_saved_dict_loads_the_splits_that_it_lists(tmp_path):
    save_to_disk(tmp_path / "train", {"data.arrow": [0, 1]})
    save_to_disk(tmp_path / "test", {"data.arrow": [2]})
    save_to_disk(tmp_path / "empty", {})
    save_to_disk(tmp_path / "stale", {"data.arrow": [-3]})
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test", "empty"]}')
    with pytest.warns(UserWarning, match=r"test \(test/data.arrow\) and train"):
        assert ids_of(tmp_path) == [2, 0, 1]
    assert ids_of(tmp_path / "train") == [0, 1]
    with pytest.raises(FileNotFoundError, match="no data files"):
        Dataset(tmp_path / "empty")
    shutil.rmtree(tmp_path / "test")
    with pytest.raises(DataError, match=r"lists splits that lack their files.*test/state.json"):
        Dataset(tmp_path)


def test_the_cache_of_load_dataset_loads_without_the_results_of_map(tmp_path):
    write_arrow(tmp_path / "imdb-train.arrow", [0, 1])
    write_arrow(tmp_path / "cache-0123456789abcdef_00001_of_00002.arrow", [-1])
    (tmp_path / "dataset_info.json").write_text("{}")
    assert ids_of(tmp_path) == [0, 1]


@pytest.mark.parametrize(
    "names",
    [
        ("train-00000-of-00001", "test-00000-of-00001"),
        ("data/train/0", "data/validation/0"),
        ("clicks_TRAIN", "clicksTest"),
        ("train2017/0", "val2017/0"),
        ("train_test/dev.0", "train_test/test.0"),
    ],
)
def test_several_splits_get_a_warning(tmp_path, names):
    folder = tmp_path / "data"
    paths = [write(folder / f"{name}.parquet", {"id": [1]}) for name in names]
    with_index = {"index": tmp_path / "index"}
    for options in ({}, with_index, with_index):  # the index is first built, and then reused
        with pytest.warns(UserWarning, match="holds the splits") as caught:
            assert ids_of(folder, **options) == [1, 1]
        (warning,) = caught
        assert all(name in str(warning.message) for name in names)
    assert ids_of(paths) == ids_of(folder / "*") == [1, 1]


@pytest.mark.parametrize(
    "names",
    [
        ("train-0", "train-1"),
        ("constraint", "latest", "values"),
        ("train/test-0", "train/0"),
        ("train_test-0", "train_test-1"),
        ("split=train/0", "split=test/0"),
    ],
)
def test_other_names_get_no_warning(tmp_path, names):
    for name in names:
        write(tmp_path / "test" / f"{name}.parquet", {"id": [1]})
    for name in ("train.py", "test.csv"):
        (tmp_path / "test" / name).write_text("not loaded")
    assert len(Dataset(tmp_path / "test")) == len(names)


def test_splits_of_text_and_of_images_get_a_warning_but_classes_do_not(tmp_path):
    for name in ("text/train.csv", "text/test.csv", "pets/train/a/0.png", "pets/test/a/0.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("id\n1\n")
    text = tmp_path / "text"
    pets = tmp_path / "pets"
    for source in (text, Csv(text), pets, ImageFolder(pets)):
        with pytest.warns(UserWarning, match="holds the splits test .* and train"):
            assert len(Dataset(source)) == 2
    for name in ("bullet_train", "test_tube", "cat", "dog"):
        (tmp_path / "things" / name).mkdir(parents=True)
        (tmp_path / "things" / name / "0.png").touch()
    assert len(Dataset(tmp_path / "things")) == 4
