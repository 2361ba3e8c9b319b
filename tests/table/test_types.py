"""The type table: nesting, text, times, decimals and nulls."""

import datetime
import math
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader, Ragged, TensorTable
from tests.helpers import column_of, rows_of, write, write_randomly
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns
from tests.random_types import table_of_any_types


@pytest.mark.parametrize("seed", range(40))
def test_any_type_comes_out_as_it_went_in(device, tmp_path, seed):
    pick, table = random.Random(seed).choice, table_of_any_types(seed, 90)
    source = pa.concat_tables([table[:7], table[7:]])[3:]
    if seed % 3:
        source = write_randomly(np.random.default_rng(seed), table, tmp_path)
    settings = {"shuffle": seed % 4 > 0, "buffer_bytes": pick([100_000, 1 << 30])}
    dataset = Dataset(source, fill_null=FILL)
    batches = list(Loader(dataset, pick([1, 7, 64]), **settings))
    found = loaded_columns(batches)
    assert sorted(found["id"]) == list(range(0 if seed % 3 else 3, 90))
    expected = expected_columns(table)
    assert_same(found, {name: [rows[i] for i in found["id"]] for name, rows in expected.items()})
    assert batches[0].schema == dataset.schema


def first(source, **options):
    return Loader(Dataset(source, **options), 100).peek()


def flat(batch):
    return {name: array.tolist() for name, array in batch.to_dict().items()}


def test_flat_names_of_nested_columns():
    columns = {
        "l": [[[1], [2, 3]], [], [[]]],
        "s": [{"a": 1, "b": [{"c": "x"}]}, None, {"a": 3, "b": []}],
        "m": pa.array([[(7, 0.5)], None, []], pa.map_(pa.int8(), pa.float32())),
    }
    assert flat(first(columns, fill_null=0)) == {
        "l__values": [1, 2, 3],
        "l__offsets": [0, 2, 2, 3],
        "l__offsets_1": [0, 1, 3, 3],
        "s.a": [1, 0, 3],
        "s.b.c__values": ["x"],
        "s.b.c__offsets": [0, 1, 1, 1],
        "m.key__values": [7],
        "m.key__offsets": [0, 1, 1, 1],
        "m.value__values": [0.5],
        "m.value__offsets": [0, 1, 1, 1],
    }


def test_masks_tell_null_from_filled_at_every_level(device, tmp_path):
    columns = {
        "x": [2**53 + 1, None, 3, -1],
        "l": [[1, 2], None, [], [3, None]],
        "d": [[None, [0]], None, [[None]], []],
        "t": ["", None, "a", "b"],
        "v": pa.array([[1, None], None, [0, 0], [0, 0]], pa.list_(pa.float32(), 2)),
    }
    path = write(tmp_path / "x.parquet", columns)
    batch = first(path, fill_null={"x": -1, "l": 0, "d": 0, "t": ""}, null_masks=True)
    assert (flat(batch)["l__values"], flat(batch)["l__offsets"]) == ([1, 2, 3, 0], [0, 2, 2, 2, 4])
    assert (batch["x"].dtype, batch["x"].tolist()) == (np.int64, [2**53 + 1, -1, 3, -1])
    assert batch["t"].tolist() == ["", "", "a", "b"]
    assert {name: each.tolist() for name, each in batch.items() if "null" in name} == {
        "x__is_null": [0, 1, 0, 0],
        "l__is_null": [0, 1, 0, 0],
        "l__is_null_1": [[0, 0], [], [], [0, 1]],
        "d__is_null": [0, 1, 0, 0],
        "d__is_null_1": [[1, 0], [], [0], []],
        "d__is_null_2": [[[], [0]], [], [[1]], []],
        "t__is_null": [0, 1, 0, 0],
        "v__is_null": [[0, 1], [1, 1], [0, 0], [0, 0]],
    }
    only = Dataset(path, columns=["x", "t"], null_masks="y", rename={"x": "y"})
    assert list(only.schema) == ["y", "y__is_null", "t"]


@pytest.mark.parametrize(
    "values",
    [[1, None], [True, None], [datetime.date(2020, 1, 1), None], [{"a": 1}, None], [[1], [None]]],
    ids=["integer", "bool", "date", "struct", "item"],
)
def test_a_null_that_the_footer_shows_fails_before_the_first_batch(tmp_path, values):
    for index in range(30):
        write(tmp_path / f"{index}.parquet", {"x": values[:1] * 100})
    write(tmp_path / "30.parquet", {"x": values})
    batches = iter(Loader(tmp_path, 10, buffer_bytes=10_000))
    with pytest.raises(DataError, match=r"30.parquet: column 'x(.a)?' has nulls.*fill_null="):
        next(batches)


def test_a_null_that_no_footer_shows_still_fails(tmp_path):
    path = write(tmp_path / "x.parquet", {"x": [1, None]}, write_statistics=False)
    with pytest.raises(DataError, match=r"x.parquet: column 'x' has nulls"):
        first(path)


def test_times_are_integers_with_their_unit_in_the_schema():
    columns = {
        "at": np.array(["1970-01-01T00:00:02"], "M8[ms]"),
        "day": [datetime.date(1970, 1, 3)],
        "took": [datetime.timedelta(seconds=2)],
        "clock": pa.array([2], pa.time32("s")),
    }
    assert flat(first(columns)) == {"at": [2000], "day": [2], "took": [2_000_000], "clock": [2]}
    assert [(f.kind, f.unit, str(f.dtype)) for f in Dataset(columns).schema.values()] == [
        ("timestamp", "ms", "int64"),
        ("date", "D", "int32"),
        ("duration", "us", "int64"),
        ("time", "s", "int32"),
    ]


def test_a_time_that_parquet_stores_in_another_unit_is_labelled_with_that(tmp_path):
    path = write(tmp_path / "x.parquet", {"at": pa.array([2], pa.timestamp("s"))})
    assert (first(path)["at"].tolist(), Dataset(path).schema["at"].unit) == ([2000], "ms")


MILLISECONDS = pa.array([3000, None], pa.timestamp("ms"))


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        (MILLISECONDS, "datetime64[s]", [3, 1]),
        (MILLISECONDS, pa.timestamp("us"), [3_000_000, 1]),
        (MILLISECONDS, "float32", [3000.0, 1.0]),
        ([Decimal(2**63 - 1), None], "int64", [2**63 - 1, 1]),
        ([Decimal("0.1")], "float32", [float(np.float32(0.1))]),
        (["12", None], "int8", [12, 1]),
        ([["1.5"]], "float32", [[1.5]]),
        ([b"caf\xc3\xa9"], str, ["café"]),
        (["café"], bytes, [b"caf\xc3\xa9"]),
        ([None], "int8", [1]),
        ([None], "string", [None]),
    ],
)
def test_casts(values, dtype, expected):
    batch = first({"x": values}, dtypes={"x": dtype}, fill_null=1)
    assert repr(batch["x"].tolist()) == repr(expected)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (pa.array([1500], pa.timestamp("ms")), "datetime64[s]"),
        (pa.array([2**50], pa.timestamp("ms")), "datetime64[ns]"),
        (MILLISECONDS, "timedelta64[ms]"),
        ([Decimal("1.5")], "int64"),
        ([Decimal(2**63)], "int64"),
        (["twelve"], "int8"),
        ([b"\xff"], str),
        ([1], str),
        ([0.5], "datetime64[s]"),
    ],
)
def test_casts_that_would_lose_are_refused(values, dtype):
    with pytest.raises(ValueError, match=r"(?s)(?=.*'x')(?=.*dtypes)"):
        first({"x": values}, dtypes={"x": dtype}, fill_null=1)


@pytest.mark.parametrize(
    "kind", [pa.decimal128(15, 2), pa.decimal128(18, 7), pa.decimal256(60, 20)]
)
def test_decimals_become_the_nearest_float(kind):
    r, most = random.Random(0), 10**kind.precision
    values = [Decimal(f"{r.randrange(-most + 1, most)}e-{kind.scale}") for _ in range(3000)]
    assert column_of(Loader({"x": pa.array(values, kind)[5:]}, 999), "x") == [
        *map(float, values[5:])
    ]


@pytest.mark.parametrize("buffer_bytes", [100, 1 << 30])
def test_int96_times_never_wrap_around(tmp_path, buffer_bytes):
    def old_style(unit, values):
        times = pa.array(values, pa.list_(pa.timestamp(unit)))
        options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
        return write(
            tmp_path / f"{unit}.parquet", {"id": range(len(times)), "at": times}, **options
        )

    def load(path, **options):
        return column_of(Loader(Dataset(path, **options), 1, buffer_bytes=buffer_bytes), "at")

    assert load(old_style("ns", [[1], [-2, 2**62]])) == [[1], [-2, 2**62]]
    year_9999 = [[5], [253_402_214_400_000_000]]
    with pytest.raises(DataError, match=r"us.parquet: column 'at' .*'datetime64\[us\]'"):
        load(old_style("us", year_9999))
    assert load(tmp_path / "us.parquet", dtypes={"at": "datetime64[us]"}) == year_9999


@pytest.mark.parametrize("permutation", [None, [2, 0, 1]])
def test_fixed_shape_tensors(tmp_path, permutation):
    stored = np.arange(5 * 24).reshape(5, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=permutation)
    rows = pa.FixedSizeListArray.from_arrays(stored.ravel(), 24)
    tensors = pa.ExtensionArray.from_storage(kind, rows)[1:]
    expected = stored[1:].transpose(0, 3, 1, 2) if permutation else stored[1:]
    for source in ({"x": tensors}, write(tmp_path / "x.parquet", {"x": tensors})):
        assert first(source)["x"].tolist() == expected.tolist()


@pytest.mark.parametrize(
    "array",
    [
        pa.array([[1], None, [2, 3]], pa.list_view(pa.int8())),
        pa.array(["a", None, "b" * 40], pa.string_view()),
        pa.RunEndEncodedArray.from_arrays([2, 3], [1.5, 2.5]),
        pa.DictionaryArray.from_arrays([1, 0, 1], [2**60 + 1, 7]),
        pa.chunked_array(
            pa.DictionaryArray.from_arrays(np.arange(100, dtype="i1"), np.arange(100) + start)
            for start in (0, 100)
        ),
    ],
    ids=lambda array: str(array.type),
)
def test_encodings_that_only_memory_has(array):
    expected = [[] if row is None and array.type.num_fields else row for row in array.to_pylist()]
    assert column_of(Loader({"x": array}, 150), "x") == expected


def test_a_column_of_nothing_but_nulls(tmp_path):
    path = write(tmp_path / "x.parquet", {"x": [None], "l": [[]]})
    assert repr(rows_of([first(path)])) == repr([{"x": math.nan, "l": []}])
    assert first(path, fill_null={"x": "none"})["x"].tolist() == ["none"]


def test_one_fill_serves_the_columns_that_it_suits():
    columns = {"n": [None, 1.5], "s": [None, "a"], "b": [None, b"a"]}
    assert rows_of([first(columns, fill_null=0)])[0] == {"n": 0, "s": None, "b": None}
    assert [*rows_of([first(columns, fill_null="?")])[0].values()][1:] == ["?", b"?"]
    struct = {"s": [{"word": "a", "n": 1}, None]}
    assert rows_of([first(struct, fill_null={"s": 0})])[1] == {"s.word": None, "s.n": 0}


def test_text_that_is_not_utf8_is_named(tmp_path):
    broken = pa.array([b"ok", b"\xff"]).view(pa.string())
    path = write(tmp_path / "x.parquet", {"s": broken}, write_statistics=False)
    with pytest.raises(DataError, match=r"x.parquet: column 's' .*UTF-8.*bytes"):
        first(path)
    assert first(path, dtypes={"s": bytes})["s"].tolist() == [b"ok", b"\xff"]


# The type is written out, since some versions of pyarrow sort the fields that they infer.
EVENT = pa.struct({"item": pa.int64(), "at": pa.float64()})
USER = pa.struct({"id": pa.int64(), "seen": pa.list_(EVENT)})
STRUCTS = {
    "user": pa.array([{"id": 1, "seen": [{"item": 5, "at": 0.5}]}, {"id": 2, "seen": []}], USER),
    "label": [0, 1],
}


@pytest.mark.parametrize(
    ("options", "names", "targets"),
    [
        ({"columns": "user.seen.item"}, ["user.seen.item"], ()),
        ({"columns": ["label", "user.seen"]}, ["label", "user.seen.item", "user.seen.at"], ()),
        ({"columns": [], "targets": "user.seen"}, *[["user.seen.item", "user.seen.at"]] * 2),
        ({"columns": "u.id", "rename": {"user": "u"}}, ["u.id"], ()),
        ({"columns": [], "targets": "y", "rename": {"user.id": "y"}}, ["y"], ["y"]),
        ({"columns": "label", "dtypes": {"user.id": "int8"}}, ["label"], ()),
    ],
)
def test_arguments_take_a_struct_or_its_fields(tmp_path, options, names, targets):
    for source in (STRUCTS, write(tmp_path / "x.parquet", STRUCTS)):
        assert Dataset(source, **options).targets == tuple(targets)
        assert list(first(source, **options)) == names


def test_a_cast_of_a_field_wins_over_that_of_its_struct():
    schema = Dataset(STRUCTS, dtypes={"user.id": "int8", "user": "float32"}).schema
    assert [str(field.dtype) for field in schema.values()] == [
        "int8",
        "float32",
        "float32",
        "int64",
    ]
    with pytest.raises(ValueError, match=r"did you mean 'user.seen.item'"):
        Dataset(STRUCTS, columns="user.seen.itme")


def test_only_the_wanted_fields_of_a_struct_are_decoded(tmp_path):
    path = write(tmp_path / "x.parquet", {"image": [{"bytes": b"x" * 99, "width": 3}]})
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(0).column(0).data_page_offset)
        file.write(b"\xff" * 16)
    assert flat(first(path, columns="image.width")) == {"image.width": [3]}
    with pytest.raises(DataError, match="column 'image' of row group 0"):
        first(path)


@pytest.mark.parametrize(
    ("columns", "options", "name"),
    [
        ({"a": [{"b": 1}], "a.b": [2]}, {}, "a.b"),
        ({"a": [[[1]]], "a__offsets_1": [2]}, {}, "a__offsets_1"),
        ({"a": [1], "a__is_null": [2]}, {"null_masks": "a"}, "a__is_null"),
        ({"a": pa.StructArray.from_arrays([[1], [2]], ["b", "b"])}, {}, "a.b"),
    ],
)
def test_names_that_would_collide(columns, options, name):
    with pytest.raises(ValueError, match=f"called '{name}'.*rename"):
        Dataset(columns, **options)


def test_a_collision_can_be_renamed_away():
    batch = first({"a": [{"b": 1}], "a.b": [2]}, rename={"a": "s"})
    assert flat(batch) == {"s.b": [1], "a.b": [2]}


def test_tables_hold_text_and_lists_of_lists(device):
    deep, words = Ragged(Ragged([1, 2, 3], [0, 1, 3]), [0, 0, 2]), Ragged(["a\0", None], [0, 2, 2])
    table = TensorTable({"deep": deep, "words": words, "raw": [b"x", b""]}).to(device)
    rows = [
        {"deep": [], "words": ["a\0", None], "raw": b"x"},
        {"deep": [[1], [2, 3]], "words": [], "raw": b""},
    ]
    assert table.device == device
    assert repr(table).endswith("deep: list<list<int64>>, words: list<string>, raw: binary)")
    assert table.to_arrow().to_pylist() == rows_of(Loader(table, 1)) == rows
    assert rows_of([TensorTable.from_arrow(table.to_arrow())]) == rows


def test_long_strings_are_weighed_although_a_dictionary_hides_them(tmp_path):
    path = write(tmp_path / "x.parquet", {"s": ["a" * 1000, "b" * 1000] * 5000})
    for source in (path, pq.read_table(path)):
        assert 1 <= Dataset(source)._reader.partition_bytes.sum() / 10_000_000 < 1.2
