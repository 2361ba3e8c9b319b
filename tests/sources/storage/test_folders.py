"""Folders as tools leave them, Hive partitions, and NVTabular's schema."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader
from tests.helpers import column_of, rows_of, run_script, write


@pytest.fixture
def folder(tmp_path):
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
def test_files_folders_globs_and_lists(folder, paths, expected):
    assert column_of(Loader([folder / path for path in paths], 3)) == expected
    if len(paths) == 1:
        assert column_of(Loader(f"file://{folder / paths[0]}", 3)) == expected


@pytest.mark.parametrize("path", ["missing", "*.pq", "nothing", "READ*", "c.PQ/x", "no/*.parquet"])
def test_nothing_to_read(folder, path):
    with pytest.raises(FileNotFoundError, match=str(folder)):
        Dataset([folder / "a", folder / path])


def test_links_are_followed_but_not_in_circles(folder, tmp_path_factory):
    (folder / "z").symlink_to(write(tmp_path_factory.mktemp("z") / "0.pq", {"id": [4]}).parent)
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


def test_which_folders_count_as_partitions(tmp_path):
    root = tmp_path / "lr=1" / "data"
    first, second = (write(root / f"day={day}" / "0.parquet", {"id": [day]}) for day in (1, 2))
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
        gpuloader.Loader({"id": [1]}, 1).peek()
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))
        data = gpuloader.Dataset(sys.argv[1], filter=pc.field("id") > 0)
        print(sum(batch["id"].sum() for batch in gpuloader.Loader(data, 100, threads=4)))
    """
    result = run_script(script, tmp_path)
    assert result.stdout == "1200\n", result.stderr
    assert "Reading footers" in result.stderr
    assert "/1200" in result.stderr


PBTXT = r"""
# a comment with "quotes" and a {
feature {
  name: "user"
  type: INT
  int_domain { name: "user" max: 99 is_categorical: true }
  annotation {
    tag: "user_id"
    extra_metadata {
      type_url: "type.googleapis.com/google.protobuf.Struct"
      value: "\n\r\n\007is_list\022\002 \000\"}#\\\377"
    }
  }
}
feature: <
  name: "caf\303\251" 's',
  value_count { min: 1 max: 9 };
  int_domain { min: 1 max: 7 }
  annotation { tag: ["categorical", "item", "id"] }
>
feature {
  name: "vector"
  value_count { min: 2 max: 2 }
  float_domain { min: -1.5e-3 max: inf }
  annotation { tag: "embedding" extra_metadata { [type.googleapis.com/a.B] { key: "k" } } }
}
feature { name: "click" int_domain { max: 1 } annotation { tag: "target" } }
feature { name: "gone" annotation { tag: "target" } }
"""
FEATURES = [
    {
        "name": "user",
        "intDomain": {"max": "99", "isCategorical": True},
        "annotation": {"tag": ["user_id"], "extraMetadata": [{"is_list": False}]},
    },
    {
        "name": "cafés",
        "valueCount": {"min": "1", "max": "9"},
        "intDomain": {"min": "1", "max": "7"},
        "annotation": {"tag": ["categorical", "item", "id"]},
    },
    {"name": "vector", "value_count": {"min": 2, "max": 2}, "annotation": {"tag": ["embedding"]}},
    {"name": "click", "intDomain": {"max": "1"}, "annotation": {"tag": ["target"]}},
]
TAGGED = {"user": [1, 2], "cafés": [[1], [2, 3]], "vector": [[0.5, 1], [2, 3]], "click": [0, 1]}


@pytest.fixture(params=["schema.pbtxt", ".merlin/schema.json"])
def schema_file(request, tmp_path):
    write(tmp_path / "part_0.parquet", TAGGED)
    (tmp_path / ".merlin").mkdir()
    text = PBTXT if request.param == "schema.pbtxt" else json.dumps({"feature": FEATURES}, indent=1)
    (tmp_path / request.param).write_text(text, "utf-8")
    return tmp_path / request.param


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_nvtabular_schema(device, tmp_path, schema_file, encoding):
    schema_file.write_text(schema_file.read_text("utf-8"), encoding, newline="\r\n")
    dataset = Dataset(tmp_path)
    assert {name: (f.type, f.cardinality, set(f.tags)) for name, f in dataset.schema.items()} == {
        "user": ("int64", 100, {"categorical", "user", "id", "user_id"}),
        "cafés": ("list<int64>", 8, {"categorical", "item", "id", "item_id"}),
        "vector": ("float64[2]", None, {"embedding"}),
        "click": ("int64", None, {"target"}),
    }
    assert dataset.targets == ("click",)
    assert rows_of(Loader(dataset, 2)) == pa.table(TAGGED).to_pylist()


def test_a_loop_written_for_merlin_runs(tmp_path, schema_file):
    import torch

    from gpuloader.torch import Loader

    embed, seen = torch.nn.EmbeddingBag(8, 1, include_last_offset=True), []
    with Loader(Dataset(str(tmp_path)), 2, shuffle=True) as loader:
        assert set(loader.peek()[0]) == {"user", "cafés__values", "cafés__offsets", "vector"}
        for features, targets in loader:
            logits = embed(features["cafés__values"], features["cafés__offsets"])[:, 0]
            torch.nn.functional.mse_loss(logits, targets.float()).backward()
            seen += zip(features["user"].tolist(), targets.tolist(), strict=True)
    assert sorted(seen) == sorted(zip(TAGGED["user"], TAGGED["click"], strict=True))
    assert embed.weight.grad.any()


def test_selecting_by_tag(tmp_path, schema_file):
    schema = Dataset(tmp_path / "part_0.parquet").schema
    assert list(schema.select_by_tag("item_id", "embedding")) == ["cafés", "vector"]
    chosen = Dataset(tmp_path, columns=schema.select_by_tag("user"), rename={"click": "y"})
    assert (list(chosen.schema), chosen.targets) == (["user", "y"], ("y",))
    assert chosen.schema["y"].tags == {"target"}
    assert Dataset(tmp_path, targets=[]).targets == ()
    assert Dataset(tmp_path, targets="user").targets == ("user",)
    assert Dataset(write(tmp_path / "train" / "0.parquet", TAGGED).parent).targets == ("click",)


def test_a_fixed_length_that_the_data_does_not_have(device, tmp_path, schema_file):
    write(tmp_path / "part_0.parquet", TAGGED | {"vector": [[0.5], [1, 2]]})
    with pytest.warns(UserWarning, match="'vector' stays a list"):
        assert column_of(Loader(tmp_path, 2), "vector") == [[0.5], [1, 2]]
    write(tmp_path / "part_0.parquet", TAGGED | {"vector": [[0.5], [1, 2, 3]]})
    with pytest.raises(DataError, match=r"part_0.parquet: column 'vector' .* not 2 long"):
        list(Loader(tmp_path, 2))


@pytest.mark.parametrize("largest", ["many", float("inf"), [[1]]])
def test_a_schema_with_a_wrong_value_is_named(tmp_path, largest):
    (tmp_path / ".merlin").mkdir()
    schema = {"feature": [{"name": "id", "intDomain": {"max": largest}}]}
    (tmp_path / ".merlin" / "schema.json").write_text(json.dumps(schema))
    with pytest.raises(DataError, match=r"schema.json is not a readable NVTabular schema"):
        Dataset(write(tmp_path / "0.parquet", {"id": [1]}))


@pytest.mark.parametrize("kept", [0.02, 0.3, 0.99])
def test_a_damaged_schema_is_named(tmp_path, schema_file, kept):
    text = schema_file.read_text("utf-8").split("{\n", 1)[1]
    schema_file.write_text("feature {" + text[: int(len(text) * kept)], "utf-8")
    with pytest.raises(DataError, match=f"{schema_file.name} is not a readable NVTabular schema"):
        Dataset(tmp_path)
