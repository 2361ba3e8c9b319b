"""These tests check how each type is loaded: nesting, text, times, decimals and nulls."""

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


@pytest.fixture(scope="module", params=range(40))
def random_case(request):
    """Return a seed, a table of random types, and the columns that it must load as."""
    seed = request.param
    table = table_of_any_types(seed, 90)
    return seed, table, expected_columns(table)


def test_any_type_comes_out_as_it_went_in(device, tmp_path, random_case):
    seed, table, expected = random_case
    if seed % 3:
        first_id = 0
        source = write_randomly(np.random.default_rng(seed), table, tmp_path)
    else:  # in memory, both chunked and sliced
        first_id = 3
        source = pa.concat_tables([table[:7], table[7:]])[first_id:]
    rng = random.Random(seed)
    buffer_bytes = rng.choice([100_000, 1 << 30])
    batch_size = rng.choice([1, 7, 64])

    dataset = Dataset(source, fill_null=FILL)
    batches = list(Loader(dataset, batch_size, shuffle=seed % 4 > 0, buffer_bytes=buffer_bytes))
    found = loaded_columns(batches)
    assert sorted(found["id"]) == list(range(first_id, len(table)))
    expected_in_order = {name: [rows[i] for i in found["id"]] for name, rows in expected.items()}
    assert_same(found, expected_in_order)
    assert batches[0].schema == dataset.schema


def first_batch(source, **options):
    """Return the first 100 rows of a dataset with these options."""
    return Loader(Dataset(source, **options), 100).peek()


def flat_lists(batch):
    """Return a batch's arrays as Python lists, by their flat names."""
    return {name: array.tolist() for name, array in batch.to_dict().items()}


def test_nested_columns_get_flat_names():
    columns = {
        "l": [[[1], [2, 3]], [], [[]]],
        "s": [{"a": 1, "b": [{"c": "x"}]}, None, {"a": 3, "b": []}],
        "m": pa.array([[(7, 0.5)], None, []], pa.map_(pa.int8(), pa.float32())),
    }
    assert flat_lists(first_batch(columns, fill_null=0)) == {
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
    batch = first_batch(path, fill_null={"x": -1, "l": 0, "d": 0, "t": ""}, null_masks=True)
    assert flat_lists(batch)["l__values"] == [1, 2, 3, 0]
    assert flat_lists(batch)["l__offsets"] == [0, 2, 2, 2, 4]
    assert batch["x"].dtype == np.int64
    assert batch["x"].tolist() == [2**53 + 1, -1, 3, -1]
    assert batch["t"].tolist() == ["", "", "a", "b"]
    masks = {name: column.tolist() for name, column in batch.items() if "null" in name}
    assert masks == {
        "x__is_null": [0, 1, 0, 0],
        "l__is_null": [0, 1, 0, 0],
        "l__is_null_1": [[0, 0], [], [], [0, 1]],
        "d__is_null": [0, 1, 0, 0],
        "d__is_null_1": [[1, 0], [], [0], []],
        "d__is_null_2": [[[], [0]], [], [[1]], []],
        "t__is_null": [0, 1, 0, 0],
        "v__is_null": [[0, 1], [1, 1], [0, 0], [0, 0]],
    }
    with_one_mask = Dataset(path, columns=["x", "t"], null_masks="y", rename={"x": "y"})
    assert list(with_one_mask.schema) == ["y", "y__is_null", "t"]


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
        first_batch(path)


def test_times_are_integers_with_their_unit_in_the_schema():
    columns = {
        "at": np.array(["1970-01-01T00:00:02"], "M8[ms]"),
        "day": [datetime.date(1970, 1, 3)],
        "took": [datetime.timedelta(seconds=2)],
        "clock": pa.array([2], pa.time32("s")),
    }
    assert flat_lists(first_batch(columns)) == {
        "at": [2000],
        "day": [2],
        "took": [2_000_000],
        "clock": [2],
    }
    fields = Dataset(columns).schema.values()
    assert [(field.kind, field.unit, str(field.dtype)) for field in fields] == [
        ("timestamp", "ms", "int64"),
        ("date", "D", "int32"),
        ("duration", "us", "int64"),
        ("time", "s", "int32"),
    ]


def test_a_time_that_parquet_stores_in_another_unit_is_labelled_with_that(tmp_path):
    path = write(tmp_path / "x.parquet", {"at": pa.array([2], pa.timestamp("s"))})
    assert first_batch(path)["at"].tolist() == [2000]
    assert Dataset(path).schema["at"].unit == "ms"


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
def test_casts_give_the_right_values(values, dtype, expected):
    batch = first_batch({"x": values}, dtypes={"x": dtype}, fill_null=1)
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
def test_casts_that_would_lose_data_are_refused(values, dtype):
    with pytest.raises(ValueError, match="'x'") as caught:
        first_batch({"x": values}, dtypes={"x": dtype}, fill_null=1)
    caught.match("dtypes")


@pytest.mark.parametrize(
    "arrow_type", [pa.decimal128(15, 2), pa.decimal128(18, 7), pa.decimal256(60, 20)]
)
def test_decimals_become_the_nearest_float(arrow_type):
    rng = random.Random(0)
    limit = 10**arrow_type.precision
    values = [
        Decimal(f"{rng.randrange(-limit + 1, limit)}e-{arrow_type.scale}") for _ in range(3000)
    ]
    sliced = pa.array(values, arrow_type)[5:]
    assert column_of(Loader({"x": sliced}, 999), "x") == [float(value) for value in values[5:]]


@pytest.mark.parametrize("buffer_bytes", [100, 1 << 30])
def test_int96_times_never_wrap_around(tmp_path, buffer_bytes):
    def write_int96(unit, values):
        times = pa.array(values, pa.list_(pa.timestamp(unit)))
        options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
        columns = {"id": range(len(times)), "at": times}
        return write(tmp_path / f"{unit}.parquet", columns, **options)

    def load(path, **options):
        return column_of(Loader(Dataset(path, **options), 1, buffer_bytes=buffer_bytes), "at")

    assert load(write_int96("ns", [[1], [-2, 2**62]])) == [[1], [-2, 2**62]]
    year_9999 = [[5], [253_402_214_400_000_000]]
    with pytest.raises(DataError, match=r"us.parquet: column 'at' .*'datetime64\[us\]'"):
        load(write_int96("us", year_9999))
    assert load(tmp_path / "us.parquet", dtypes={"at": "datetime64[us]"}) == year_9999


@pytest.mark.parametrize("permutation", [None, [2, 0, 1]])
def test_fixed_shape_tensors_come_in_their_logical_shape(tmp_path, permutation):
    stored = np.arange(5 * 24).reshape(5, 2, 3, 4)
    arrow_type = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=permutation)
    rows = pa.FixedSizeListArray.from_arrays(stored.ravel(), 24)
    tensors = pa.ExtensionArray.from_storage(arrow_type, rows)[1:]
    expected = stored[1:].transpose(0, 3, 1, 2) if permutation else stored[1:]
    for source in ({"x": tensors}, write(tmp_path / "x.parquet", {"x": tensors})):
        assert first_batch(source)["x"].tolist() == expected.tolist()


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
def test_encodings_that_only_memory_has_are_read(array):
    expected = array.to_pylist()
    if pa.types.is_list_view(array.type):  # a null list comes as an empty one
        expected = [[] if row is None else row for row in expected]
    assert column_of(Loader({"x": array}, 150), "x") == expected


def test_a_column_of_nothing_but_nulls_takes_the_type_of_its_fill(tmp_path):
    path = write(tmp_path / "x.parquet", {"x": [None], "l": [[]]})
    assert repr(rows_of([first_batch(path)])) == repr([{"x": math.nan, "l": []}])
    assert first_batch(path, fill_null={"x": "none"})["x"].tolist() == ["none"]


def test_one_fill_serves_the_columns_that_it_suits():
    columns = {"n": [None, 1.5], "s": [None, "a"], "b": [None, b"a"]}
    assert rows_of([first_batch(columns, fill_null=0)])[0] == {"n": 0, "s": None, "b": None}
    filled_with_text = rows_of([first_batch(columns, fill_null="?")])[0]
    assert list(filled_with_text) == ["n", "s", "b"]
    assert (filled_with_text["s"], filled_with_text["b"]) == ("?", b"?")
    struct = {"s": [{"word": "a", "n": 1}, None]}
    assert rows_of([first_batch(struct, fill_null={"s": 0})])[1] == {"s.word": None, "s.n": 0}


def test_text_that_is_not_utf8_is_named(tmp_path):
    broken = pa.array([b"ok", b"\xff"]).view(pa.string())
    path = write(tmp_path / "x.parquet", {"s": broken}, write_statistics=False)
    with pytest.raises(DataError, match=r"x.parquet: column 's' .*UTF-8.*bytes"):
        first_batch(path)
    assert first_batch(path, dtypes={"s": bytes})["s"].tolist() == [b"ok", b"\xff"]


# The type is written out, since some versions of pyarrow sort the fields that they infer.
EVENT = pa.struct({"item": pa.int64(), "at": pa.float64()})
USER = pa.struct({"id": pa.int64(), "seen": pa.list_(EVENT)})
STRUCTS = {
    "user": pa.array([{"id": 1, "seen": [{"item": 5, "at": 0.5}]}, {"id": 2, "seen": []}], USER),
    "label": [0, 1],
}
SEEN_FIELDS = ["user.seen.item", "user.seen.at"]


@pytest.mark.parametrize(
    ("options", "names", "targets"),
    [
        ({"columns": "user.seen.item"}, ["user.seen.item"], ()),
        ({"columns": ["label", "user.seen"]}, ["label", *SEEN_FIELDS], ()),
        ({"columns": [], "targets": "user.seen"}, SEEN_FIELDS, SEEN_FIELDS),
        ({"columns": "u.id", "rename": {"user": "u"}}, ["u.id"], ()),
        ({"columns": [], "targets": "y", "rename": {"user.id": "y"}}, ["y"], ["y"]),
        ({"columns": "label", "dtypes": {"user.id": "int8"}}, ["label"], ()),
    ],
)
def test_arguments_take_a_struct_or_its_fields(tmp_path, options, names, targets):
    for source in (STRUCTS, write(tmp_path / "x.parquet", STRUCTS)):
        assert Dataset(source, **options).targets == tuple(targets)
        assert list(first_batch(source, **options)) == names


def test_a_cast_of_a_field_wins_over_that_of_its_struct():
    schema = Dataset(STRUCTS, dtypes={"user.id": "int8", "user": "float32"}).schema
    dtypes = [str(field.dtype) for field in schema.values()]
    assert dtypes == ["int8", "float32", "float32", "int64"]
    with pytest.raises(ValueError, match=r"did you mean 'user.seen.item'"):
        Dataset(STRUCTS, columns="user.seen.itme")


def test_only_the_wanted_fields_of_a_struct_are_decoded(tmp_path):
    path = write(tmp_path / "x.parquet", {"image": [{"bytes": b"x" * 99, "width": 3}]})
    bytes_chunk = pq.read_metadata(path).row_group(0).column(0)
    with path.open("r+b") as file:  # damage the page of "image.bytes"
        file.seek(bytes_chunk.data_page_offset)
        file.write(b"\xff" * 16)
    assert flat_lists(first_batch(path, columns="image.width")) == {"image.width": [3]}
    with pytest.raises(DataError, match="column 'image' of row group 0"):
        first_batch(path)


@pytest.mark.parametrize(
    ("columns", "options", "name"),
    [
        ({"a": [{"b": 1}], "a.b": [2]}, {}, "a.b"),
        ({"a": [[[1]]], "a__offsets_1": [2]}, {}, "a__offsets_1"),
        ({"a": [1], "a__is_null": [2]}, {"null_masks": "a"}, "a__is_null"),
        ({"a": pa.StructArray.from_arrays([[1], [2]], ["b", "b"])}, {}, "a.b"),
    ],
)
def test_names_that_would_collide_are_refused(columns, options, name):
    with pytest.raises(ValueError, match=f"called '{name}'.*rename"):
        Dataset(columns, **options)


def test_a_collision_can_be_renamed_away():
    batch = first_batch({"a": [{"b": 1}], "a.b": [2]}, rename={"a": "s"})
    assert flat_lists(batch) == {"s.b": [1], "a.b": [2]}


def test_tables_hold_text_and_lists_of_lists(device):
    deep = Ragged(Ragged([1, 2, 3], [0, 1, 3]), [0, 0, 2])
    words = Ragged(["a\0", None], [0, 2, 2])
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
    text_bytes = 10_000_000
    for source in (path, pq.read_table(path)):
        estimated_bytes = Dataset(source)._reader.partition_bytes.sum()
        assert text_bytes <= estimated_bytes < 1.2 * text_bytes
