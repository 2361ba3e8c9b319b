"""The schema that NVTabular leaves in a folder gives columns their tags and shapes."""

import json

import pyarrow as pa
import pytest

from gpuloader import DataError, Dataset, Loader
from tests.helpers import column_of, rows_of, write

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
# The same in JSON, without the column that the data lacks.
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
    """Provide the path of a schema in either format, beside a file that holds `TAGGED`."""
    write(tmp_path / "part_0.parquet", TAGGED)
    (tmp_path / ".merlin").mkdir()
    text = PBTXT if request.param == "schema.pbtxt" else json.dumps({"feature": FEATURES}, indent=1)
    (tmp_path / request.param).write_text(text, "utf-8")
    return tmp_path / request.param


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_schema_gives_types_cardinalities_and_tags(device, tmp_path, schema_file, encoding):
    schema_file.write_text(schema_file.read_text("utf-8"), encoding, newline="\r\n")
    dataset = Dataset(tmp_path)
    fields = {
        name: (field.type, field.cardinality, set(field.tags))
        for name, field in dataset.schema.items()
    }
    assert fields == {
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

    embed = torch.nn.EmbeddingBag(8, 1, include_last_offset=True)
    seen = []
    with Loader(Dataset(str(tmp_path)), 2, shuffle=True) as loader:
        features, _ = loader.peek()
        assert set(features) == {"user", "cafés__values", "cafés__offsets", "vector"}
        for features, targets in loader:
            logits = embed(features["cafés__values"], features["cafés__offsets"])[:, 0]
            torch.nn.functional.mse_loss(logits, targets.float()).backward()
            seen += zip(features["user"].tolist(), targets.tolist(), strict=True)
    assert sorted(seen) == sorted(zip(TAGGED["user"], TAGGED["click"], strict=True))
    assert embed.weight.grad.any()


def test_columns_and_targets_can_be_selected_by_tag(tmp_path, schema_file):
    schema = Dataset(tmp_path / "part_0.parquet").schema
    assert list(schema.select_by_tag("item_id", "embedding")) == ["cafés", "vector"]
    chosen = Dataset(tmp_path, columns=schema.select_by_tag("user"), rename={"click": "y"})
    assert (list(chosen.schema), chosen.targets) == (["user", "y"], ("y",))
    assert chosen.schema["y"].tags == {"target"}
    assert Dataset(tmp_path, targets=[]).targets == ()
    assert Dataset(tmp_path, targets="user").targets == ("user",)
    # The schema may also lie one folder up.
    write(tmp_path / "train" / "0.parquet", TAGGED)
    assert Dataset(tmp_path / "train").targets == ("click",)


def test_a_fixed_length_that_the_data_does_not_have_is_reported(device, tmp_path, schema_file):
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


@pytest.mark.parametrize("share_kept", [0.02, 0.3, 0.99])
def test_a_damaged_schema_is_named(tmp_path, schema_file, share_kept):
    _, after_first_brace = schema_file.read_text("utf-8").split("{\n", 1)
    length = int(len(after_first_brace) * share_kept)
    schema_file.write_text("feature {" + after_first_brace[:length], "utf-8")
    with pytest.raises(DataError, match=f"{schema_file.name} is not a readable NVTabular schema"):
        Dataset(tmp_path)
