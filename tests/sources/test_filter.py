"""A filter keeps exactly the rows that it should, and spares the reading of the others."""

import math
import operator
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._sources.parquet.row_group import ArrowRowGroupReader
from tests.helpers import column_of, rows_of, write
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns
from tests.random_types import table_of_any_types

field = pc.field
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]
VALUES = {
    "n": [None, -1, 0, 1, 2],
    "u": [0, 1, 2**63 + 1],
    "x": [None, math.nan, -0.0, 1.0, 2.5],
    "s": [None, "", "a", "é"],
    "day": [None, 1, 2, 10],
}
TYPES = {"n": "int32", "u": "uint64", "x": "float32", "s": "string", "day": "int64"}


def sql_and(left, right):
    """Combine two truth values, of which None stands for null. So do the next two functions."""
    if left is False or right is False:
        return False
    return None if None in (left, right) else True


def sql_or(left, right):
    if left is True or right is True:
        return True
    return None if None in (left, right) else False


def sql_not(value):
    return None if value is None else not value


def random_filter(rng, depth=2):
    """Return an expression, and a function of a row that gives its value, with None for null."""
    if depth == 0 or rng.random() >= 0.6:
        return random_condition(rng)
    left, left_value = random_filter(rng, depth - 1)
    right, right_value = random_filter(rng, depth - 1)
    combinations = [
        (left & right, lambda row: sql_and(left_value(row), right_value(row))),
        (left | right, lambda row: sql_or(left_value(row), right_value(row))),
        (~left, lambda row: sql_not(left_value(row))),
    ]
    return rng.choice(combinations)


def random_condition(rng):
    """Return a filter on one column, in the two forms that `random_filter` does."""
    name = rng.choice(list(VALUES))
    compare = rng.choice(COMPARISONS)
    value = rng.choice([x for x in VALUES[name] if x is not None and x is not math.nan])
    form = rng.random()
    if form < 0.15:
        return field(name).is_null(), lambda row: row[name] is None
    if form < 0.3 and name != "x":
        members = [value, rng.choice(VALUES[name])]
        return field(name).isin(pa.array(members, TYPES[name])), lambda row: row[name] in members
    expression = compare(field(name), pa.scalar(value, TYPES[name]))
    return expression, lambda row: None if row[name] is None else compare(row[name], value)


def write_random_days(rng, root):
    """Write four Hive partitions in tiny row groups, and return their rows."""
    schema = pa.schema({**TYPES, "id": "int64"})
    rows = []
    for day in (1, 2, 10, None):
        first_id = len(rows)
        for row_id in range(first_id, first_id + 15):
            row = {name: rng.choice(values) for name, values in VALUES.items()}
            rows.append(row | {"day": day, "id": row_id})
        table = pa.Table.from_pylist(rows[first_id:], schema).drop_columns("day")
        folder = root / f"day={day or '__HIVE_DEFAULT_PARTITION__'}"
        write(folder / "0.parquet", table, row_group_size=rng.choice([1, 2, 3]))
    return rows


@pytest.mark.parametrize("seed", range(12))
def test_pruning_keeps_exactly_the_rows_that_python_would(tmp_path, seed):
    rng = random.Random(seed)
    rows = write_random_days(rng, tmp_path)
    for _ in range(15):
        expression, keeps = random_filter(rng)
        dataset = Dataset(tmp_path, columns="id", filter=expression)
        expected = [row["id"] for row in rows if keeps(row)]
        assert len(dataset) == len(expected), expression
        assert column_of(Loader(dataset, 9)) == expected, expression


@pytest.mark.parametrize("seed", range(12))
def test_ranks_stay_equal_and_disjoint(device, tmp_path, seed):
    rng = random.Random(seed)
    table = table_of_any_types(seed, 150, columns=3)
    path = write(tmp_path / "x.parquet", table, row_group_size=rng.choice([10, 150]))
    source = table if seed % 3 == 0 else path
    is_multiple_of_four = pc.bit_wise_and(field("id"), pc.scalar(3)) == 0
    keep = (field("id") < 35) | ((field("id") > 70) & is_multiple_of_four)
    dataset = Dataset(source, filter=keep, fill_null=FILL, row_index="row")

    settings = {"shuffle": seed % 2, "buffer_bytes": rng.choice([20_000, 1 << 30]), "world_size": 3}
    pickled = pickle.dumps(dataset)
    loaders = [Loader(pickle.loads(pickled), 4, rank=rank, **settings) for rank in range(3)]
    batches_by_rank = [list(loader) for loader in loaders]
    assert [len(batches) for batches in batches_by_rank] == [5, 5, 5]
    assert [len(loader) for loader in loaders] == [5, 5, 5]

    found = loaded_columns(batch for batches in batches_by_rank for batch in batches)
    ids = found.pop("row")
    assert sorted(ids) == [i for i in range(150) if i < 35 or (i > 70 and i % 4 == 0)]
    expected = {name: [rows[i] for i in ids] for name, rows in expected_columns(table).items()}
    assert_same(found, expected)


@pytest.fixture
def reads(monkeypatch):
    """Provide a list that gains the index and the columns of each row group that is decoded."""
    seen = []
    original = ArrowRowGroupReader.__init__

    def record(self, file, index, stored, *arguments):
        seen.append((index, list(stored)))
        original(self, file, index, stored, *arguments)

    monkeypatch.setenv("GPULOADER_DECODER", "arrow")
    monkeypatch.setattr(ArrowRowGroupReader, "__init__", record)
    return seen


@pytest.mark.parametrize("kind", ["int64", "float64", pa.timestamp("ms")], ids=str)
def test_statistics_spare_row_groups_the_reading(tmp_path, reads, kind):
    times = pa.array(range(100)).cast(kind)
    path = write(tmp_path / "x.parquet", {"id": range(100), "at": times}, row_group_size=10)
    keep = (field("at") >= times[25]) & (field("at") < times[50])
    dataset = Dataset(path, columns="id", filter=keep)
    # Statistics do not show whether floats have NaNs, so those row groups may not be whole.
    undecided = [2, 3, 4] if kind == "float64" else [2]
    assert sorted(reads) == [(index, ["at"]) for index in undecided]
    reads.clear()
    assert column_of(Loader(dataset, 9)) == list(range(25, 50))
    assert sorted(reads) == [(2, ["id", "at"]), (3, ["id"]), (4, ["id"])]


def test_partitions_that_are_ruled_out_are_not_opened(tmp_path, reads):
    for day in range(4):
        write(tmp_path / f"day={day}" / "0.parquet", {"id": [2 * day, 2 * day + 1]})
    numbered = Dataset(tmp_path, filter=field("day") == 2, row_index="row")
    assert not reads
    assert rows_of(Loader(numbered, 2)) == [{"id": i, "day": 2, "row": i} for i in (4, 5)]
    (tmp_path / "day=3" / "0.parquet").write_text("still being written")
    keep = field("day").isin([1, 2]) & (field("id") > 2)
    assert column_of(Loader(Dataset(tmp_path, filter=keep), 2)) == [3, 4, 5]
    assert list(Loader(Dataset(tmp_path, filter=field("day") > 9), 2)) == []


def test_nulls_that_the_filter_removes_need_no_fill(tmp_path):
    columns = {"id": [1, None, None, 4], "k": [0, 1, 2, 2]}
    path = write(tmp_path / "x.parquet", columns, row_group_size=2)
    assert column_of(Loader(Dataset(path, filter=field("id").is_valid()), 1)) == [1, 4]
    with pytest.raises(DataError, match="'id' has nulls"):
        Loader(Dataset(path, filter=field("k") != 1), 1, buffer_bytes=1).peek()


def test_a_filter_applies_to_files_whose_types_differ(tmp_path):
    columns_by_file = [
        {"x": np.int8([1, 9])},
        {"x": [300, 1]},
        {},
        {"x": [None, None]},
        {"x": pa.array([None, None], pa.string())},
    ]
    for index, columns in enumerate(columns_by_file):
        write(tmp_path / f"k={index}" / "0.parquet", {"id": [2 * index, 2 * index + 1], **columns})

    def ids_kept_by(expression):
        return column_of(Loader(Dataset(tmp_path, columns="id", filter=expression), 3))

    assert ids_kept_by(field("x") > 5) == ids_kept_by(field("x").isin([9, 300])) == [1, 2]
    assert ids_kept_by(field("x").is_null() & (field("k") > 1)) == [4, 5, 6, 7, 8, 9]


def test_a_filter_applies_to_struct_fields_lists_and_string_views(tmp_path):
    views = pa.array([["a"], [], ["b", "c"]], pa.list_(pa.string_view()))
    table = pa.table(
        {"s": [{"a": i, "b": -i} for i in range(3)], "l": [[1], [], [2, 3]], "v": views}
    )
    path = write(tmp_path / "x.parquet", table)
    keep = (field("s", "b") < 0) & (pc.list_value_length(field("l")) > 0)
    for source in (table, path, pq.read_table(path)):
        dataset = Dataset(source, columns=["s.a", "v"], filter=keep)
        assert rows_of(Loader(dataset, 2)) == [{"s.a": 2, "v": ["b", "c"]}]
    assert len(Dataset(table, filter=pc.scalar(True))) == 3
    assert len(Dataset(table, filter=pc.scalar(False))) == 0


def test_a_filter_converts_only_its_own_columns_of_a_frame():
    columns = {"a": [object(), 1], "a (b)": [1, 2], "label": [3, 4]}
    assert len(Dataset(columns, columns="label", filter=field("label") > 3)) == 1
    del columns["a"]
    assert len(Dataset(columns, columns="label", filter=field("a (b)") > 1)) == 1


@pytest.mark.parametrize(
    ("expression", "complaint"),
    [
        ("id > 1", "must be a pyarrow expression"),
        (field("di") > 1, "does not apply to .*x.parquet .*di"),
        (field("id") == "one", "does not apply"),
        (field("id") + 1, "must give a bool"),
        (field(0) > 1, "by name"),
        (pc.scalar(1) / field("id") > 0, "x.parquet: the filter fails .*zero"),
    ],
)
def test_a_bad_filter_is_refused_with_the_reason(tmp_path, expression, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        Dataset(write(tmp_path / "x.parquet", {"id": [0, 1]}), filter=expression)
