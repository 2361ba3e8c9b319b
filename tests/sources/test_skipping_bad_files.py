"""All bad files are named at once, or skipped with a warning. A store's faults never are."""

import builtins
import errno
import gzip
import json
import os
import re

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._sources.storage import stores
from gpuloader.formats import Csv
from tests.helpers import column_of, write
from tests.servers import Server, files_in

FORMATS = ["parquet", "csv", "csv.gz", "jsonl", "txt", "arrow"]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"
GOOD_IDS = [2, 3, 4, 5, 8, 9]  # those in the good files of `write_parts`


def write_part(folder, number, suffix):
    """Write a good file of two rows, in the format that its suffix names."""
    path = folder / f"part-{number}.{suffix}"
    ids = [2 * number, 2 * number + 1]
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"id": ids, "x": ids})
    if suffix == "parquet":
        write(path, table)
    elif suffix == "arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    elif suffix == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    elif suffix == "txt":
        path.write_text("".join(f"{i}\n" for i in ids))
    else:
        text = ("id,x\n" + "".join(f"{i},{i}\n" for i in ids)).encode()
        path.write_bytes(gzip.compress(text) if suffix == "csv.gz" else text)
    return path


def write_parts(folder, suffix):
    """Write five files, of which 0 and 3 are bad, and return their paths."""
    paths = [write_part(folder, number, suffix) for number in range(5)]
    paths[0].write_bytes(LFS_POINTER)
    data = paths[3].read_bytes()
    if suffix in ("csv", "txt"):  # these would still be readable if they were cut short
        paths[3].write_bytes(data + b"1,2,3\xff\n")
    else:
        paths[3].write_bytes(data[:-5])
    return paths


def ids_of(dataset):
    """Return the first column as integers. In a plain text file, it holds strings."""
    first_column = next(iter(dataset.schema))
    return [int(value) for value in column_of(Loader(dataset, 3), first_column)]


def parts_in(message):
    """Return the numbers of the files that an error or a warning names."""
    return sorted({int(number) for number in re.findall(r"part-(\d+)\.", str(message))})


def open_skipping(source, expected_parts, **options):
    """Open with `skip_bad_files`, and assert that one warning names just the expected files."""
    with pytest.warns(UserWarning, match="left out by skip_bad_files") as caught:
        dataset = Dataset(source, skip_bad_files=True, **options)
    (warning,) = caught
    assert parts_in(warning.message) == expected_parts
    return dataset


@pytest.mark.parametrize("suffix", FORMATS)
def test_bad_files_are_all_named_or_all_skipped(tmp_path, suffix):
    paths = write_parts(tmp_path, suffix)
    for source in (tmp_path, paths):
        with pytest.raises(DataError, match=r"^2 files .*skip_bad_files=True") as caught:
            Dataset(source)
        assert parts_in(caught.value) == [0, 3]
        assert ids_of(open_skipping(source, [0, 3])) == GOOD_IDS
    with pytest.raises(DataError, match=r"^all 2 files cannot be opened:"):
        Dataset([paths[0], paths[3]], skip_bad_files=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", FORMATS)
def test_good_files_get_no_warning(tmp_path, suffix):
    assert ids_of(Dataset(write_part(tmp_path, 1, suffix), skip_bad_files=True)) == [2, 3]


def test_a_class_of_formats_skips_too(tmp_path):
    write_parts(tmp_path, "csv")
    assert ids_of(open_skipping(Csv(tmp_path, delimiter=","), [0, 3])) == GOOD_IDS


def test_bad_files_are_skipped_when_the_opening_takes_many_tasks(tmp_path):
    data = write_part(tmp_path, 0, "parquet").read_bytes()
    bad = list(range(7, 200, 7))
    for number in range(200):
        (tmp_path / f"part-{number}.parquet").write_bytes(data[:50] if number in bad else data)
    assert len(open_skipping(tmp_path, bad)) == 2 * (200 - len(bad))


def test_footers_that_contradict_themselves_are_skipped(tmp_path):
    paths = [write_part(tmp_path, number, "parquet") for number in range(5)]
    for path in (paths[0], paths[3]):  # the footer is whole, and its pages lie beyond the file
        data = write(path, {"id": range(9000), "x": range(9000)}).read_bytes()
        # A file ends with its footer, the footer's length and "PAR1".
        footer_start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
        path.write_bytes(b"PAR1" + data[footer_start:])
    assert ids_of(open_skipping(tmp_path, [0, 3], filter=pc.field("id") != 4)) == [2, 3, 5, 8, 9]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_hive_keys_stay_with_their_files(tmp_path, suffix):
    for day in range(4):
        path = write_part(tmp_path / f"day={day}", day, suffix)
        if day in (0, 2):
            path.write_bytes(LFS_POINTER)
    dataset = open_skipping(tmp_path, [0, 2], filter=pc.field("day") != 1, row_index="row")
    assert [(row["id"], row["day"], row["row"]) for row in dataset] == [(6, 3, 2), (7, 3, 3)]


def fail_to_open(monkeypatch, failing, code):
    """Make the opening of one file fail with this error code. Permissions would not stop root."""

    def opener(path, mode):
        if path == str(failing):
            raise OSError(code, os.strerror(code), path)
        return builtins.open(path, mode)

    monkeypatch.setattr(stores, "open", opener, raising=False)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "arrow"])
def test_a_dead_link_and_a_forbidden_file_are_bad(tmp_path, monkeypatch, suffix):
    paths = [write_part(tmp_path, number, suffix) for number in range(5)]
    fail_to_open(monkeypatch, paths[0], errno.EACCES)
    with pytest.raises(PermissionError, match=r"part-0.* may not be read"):
        Dataset(tmp_path)
    paths[3].unlink()
    paths[3].symlink_to(tmp_path / "nothing")
    assert ids_of(open_skipping(tmp_path, [0, 3])) == GOOD_IDS


@pytest.mark.parametrize("suffix", ["parquet", "csv.gz", "arrow"])
def test_a_failing_disk_is_not_skipped(tmp_path, monkeypatch, suffix):
    paths = write_parts(tmp_path, suffix)
    fail_to_open(monkeypatch, paths[2], errno.ESTALE)
    with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
        Dataset(tmp_path, skip_bad_files=True)


@pytest.mark.parametrize("fault", [503, 403, 404, "cut"])
@pytest.mark.parametrize("suffix", ["parquet", "csv.gz", "arrow"])
def test_a_failing_store_is_not_skipped(tmp_path, quick_retries_and_no_aws, suffix, fault):
    write_parts(tmp_path / "data", suffix)
    with Server(files_in(tmp_path)) as server:
        url = f"{server.url}/data/"
        index = tmp_path / "data.index"
        server.fault = lambda method, path: fault if method == "GET" and "part-2" in path else None
        with pytest.raises(OSError, match="part-2"):
            Dataset(url, skip_bad_files=True, index=index)
        assert not index.exists()
        server.reset()
        assert ids_of(open_skipping(url, [0, 3])) == GOOD_IDS


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_state_is_that_of_the_good_files(tmp_path, suffix):
    paths = write_parts(tmp_path, suffix)
    with Loader(open_skipping(tmp_path, [0, 3]), 2) as loader:
        next(iter(loader))
        state = loader.state_dict()
    resumed = Loader([paths[1], paths[2], paths[4]], 2)
    resumed.load_state_dict(state)
    assert column_of(resumed) == GOOD_IDS[2:]
    write_part(tmp_path, 3, suffix)
    with pytest.raises(ValueError, match=r"rows|data"):
        Loader(open_skipping(tmp_path, [0]), 2).load_state_dict(state)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_an_index_remembers_what_was_skipped(tmp_path, suffix):
    folder = tmp_path / "data"
    index = tmp_path / "data.index"
    write_parts(folder, suffix)
    with pytest.raises(DataError, match=r"^2 files"):
        Dataset(folder, index=index)
    assert ids_of(open_skipping(folder, [0, 3], index=index, columns="id")) == GOOD_IDS
    write_part(folder, 3, suffix)
    assert ids_of(open_skipping(folder, [0, 3], index=index, columns="x")) == GOOD_IDS
    with pytest.raises(DataError, match=r"data\.index lacks files.*skip_bad_files=True") as caught:
        Dataset(folder, index=index)
    assert parts_in(caught.value) == [0, 3]


def test_an_index_skips_no_file_for_a_column_that_is_not_wanted(tmp_path):
    folder = tmp_path / "data"
    write_parts(folder, "jsonl")
    (folder / "part-1.jsonl").write_text('{"id": 2, "x": 1}\n{"id": 3, "x": "one"}\n')
    assert ids_of(open_skipping(folder, [0, 3], index=tmp_path / "index", columns="id")) == GOOD_IDS


def test_images_are_not_skipped_and_a_warning_says_so(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat" / "0.png").touch()
    with pytest.warns(UserWarning, match="no effect on images"):
        assert len(Dataset(tmp_path, skip_bad_files=True)) == 1
