"""Folders load as other tools leave them, with their clutter and their Hive partitions."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader
from tests.helpers import column_of, rows_of, run_script, write


@pytest.fixture
def folder(tmp_path):
    """Provide a folder with the ids 0 to 3 in four files. The files with the id -1 are hidden."""
    for number, name in enumerate(["a/part-2.parquet", "a/part-10.parquet", "b [1]/é", "c.PQ"]):
        write(tmp_path / name, {"id": [number]})
    write(tmp_path / "a" / "empty.parquet", {"id": pa.array([], pa.int64())})
    write(tmp_path / "_temporary" / "0.parquet", {"id": [-1]})
    write(tmp_path / ".hive-staging_id=1" / "0.parquet", {"id": [-1]})
    write(tmp_path / ".hidden.parquet", {"id": [-1]})
    pq.write_metadata(pa.schema({"id": pa.int64()}), tmp_path / "_metadata")
    for name in ("_SUCCESS", "README.md", "a/.part-2.parquet.crc", "c.PQ.crc"):
        (tmp_path / name).write_text("not data")
    (tmp_path / "000001_0").touch()  # Hive's bucket with no rows
    (tmp_path / "nothing").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ([""], [0, 1, 2, 3]),
        (["*"], [0, 1, 2, 3]),
        (["**"], [0, 1, 2, 3]),
        (["a/part-10.parquet"], [1]),
        (["a/*.parquet"], [0, 1]),
        (["?/part-[12]*"], [0, 1]),
        (["**/*.parquet"], [0, 1]),
        (["b [1]"], [2]),
        (["b [1]/*"], [2]),
        (["c.PQ", "a", "c.PQ"], [3, 0, 1, 3]),
        (["_temporary/*"], [-1]),
        (["_temp*"], [-1]),
    ],
)
def test_files_folders_globs_and_lists_select_the_right_rows(folder, paths, expected):
    assert column_of(Loader([folder / path for path in paths], 3)) == expected
    if len(paths) == 1:
        assert column_of(Loader(f"file://{folder / paths[0]}", 3)) == expected


@pytest.mark.parametrize("path", ["missing", "*.pq", "nothing", "READ*", "c.PQ/x", "no/*.parquet"])
def test_a_path_with_nothing_to_read_is_an_error(folder, path):
    with pytest.raises(FileNotFoundError, match=str(folder)):
        Dataset([folder / "a", folder / path])


def test_links_are_followed_but_not_in_circles(folder, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    write(elsewhere / "0.pq", {"id": [4]})
    (folder / "z").symlink_to(elsewhere)
    assert column_of(Loader(folder, 3)) == [0, 1, 2, 3, 4]
    (folder / "z" / "back").symlink_to(folder)
    with pytest.raises(DataError, match="back links to a folder that holds it"):
        Dataset(folder)


def test_a_delta_table_is_not_taken_for_its_files(folder):
    (folder / "a" / "_delta_log").mkdir()
    with pytest.raises(DataError, match=r"Delta Lake.*deleted rows"):
        Dataset(folder)
    assert len(Dataset(folder / "a" / "*.parquet")) == 2


def test_hive_partitions_become_columns(device, tmp_path):
    cities = ["New York", "a/b=c", None, "Zürich"]
    table = pa.table({"id": range(4), "day": [2, 10, 10, -1], "city": cities})
    pq.write_to_dataset(table, tmp_path, ["day", "city"])
    rows = rows_of(Loader(tmp_path, 3))
    assert sorted(rows, key=lambda row: row["id"]) == table.to_pylist()
    assert [row["day"] for row in rows] == [2, 10, 10, -1]
    assert column_of(Loader(Dataset(tmp_path, columns="day"), 3), "day") == [2, 10, 10, -1]


def test_keys_above_a_single_path_are_loaded_only_if_named(tmp_path):
    root = tmp_path / "lr=1" / "data"
    first = write(root / "day=1" / "0.parquet", {"id": [1]})
    second = write(root / "day=2" / "0.parquet", {"id": [2]})
    for source in (root, root / "*" / "*", [first, second], [first.parent]):
        assert list(Dataset(source).schema) == ["id", "day"]
    for source in (first, first.parent):
        assert list(Dataset(source).schema) == ["id"]
        assert column_of(Loader(Dataset(source, columns="day"), 1), "day") == [1]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [(["01", "12"], [1, 12]), (["01", "1"], ["01", "1"]), (["1", "9" * 19], ["1", "9" * 19])],
)
def test_the_type_of_a_partition_loses_nothing(tmp_path, texts, expected):
    for text in texts:
        write(tmp_path / f"key={text}" / "0.parquet", {"id": [0]})
    assert column_of(Loader(tmp_path, 2), "key") == expected


def test_a_null_partition_needs_a_fill(tmp_path):
    pq.write_to_dataset(pa.table({"id": [0, 1], "day": [1, None]}), tmp_path, ["day"])
    with pytest.raises(DataError, match=r"HIVE_DEFAULT.*'day' has nulls"):
        Loader(tmp_path, 1, buffer_bytes=1).peek()
    assert column_of(Loader(Dataset(tmp_path, fill_null=0), 1), "day") == [1, 0]


def test_many_files_open_with_a_bar_and_few_descriptors(tmp_path):
    content = write(tmp_path / "0.parquet", {"id": [1]}).read_bytes()
    for index in range(1, 1200):
        (tmp_path / f"{index}.parquet").write_bytes(content)
    script = """
        import resource, sys, gpuloader, pyarrow.compute as pc
        sys.stderr.isatty = lambda: True
        gpuloader.Loader({"id": [1]}, 1).peek()  # to import what it needs before the limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))
        data = gpuloader.Dataset(sys.argv[1], filter=pc.field("id") > 0)
        print(sum(batch["id"].sum() for batch in gpuloader.Loader(data, 100, threads=4)))
    """
    result = run_script(script, tmp_path)
    assert result.stdout == "1200\n", result.stderr
    assert "Reading footers" in result.stderr
    assert "/1200" in result.stderr
