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


def random_filter(r, depth=2):
    """An expression, and the same in plain Python, with None for null."""
    if depth and r.random() < 0.6:
        (a, f), (b, g) = random_filter(r, depth - 1), random_filter(r, depth - 1)

        def kleene(decisive):
            return lambda row: (
                decisive
                if decisive in (both := (f(row), g(row)))
                else (None if None in both else not decisive)
            )

        negated = lambda row: None if f(row) is None else not f(row)  # noqa: E731
        return r.choice([(a & b, kleene(False)), (a | b, kleene(True)), (~a, negated)])
    name, compare = r.choice(list(VALUES)), r.choice(COMPARISONS)
    value, form = r.choice([v for v in VALUES[name] if v is not None and v == v]), r.random()
    if form < 0.15:
        return field(name).is_null(), lambda row: row[name] is None
    if form < 0.3 and name != "x":
        members = [value, r.choice(VALUES[name])]
        return field(name).isin(pa.array(members, TYPES[name])), lambda row: row[name] in members
    expression = compare(field(name), pa.scalar(value, TYPES[name]))
    return expression, lambda row: None if row[name] is None else compare(row[name], value)


@pytest.mark.parametrize("seed", range(12))
def test_pruning_keeps_exactly_the_rows_that_python_would(tmp_path, seed):
    r, rows = random.Random(seed), []
    for day in (1, 2, 10, None):
        own = [{name: r.choice(values) for name, values in VALUES.items()} for _ in range(15)]
        own = [row | {"day": day, "id": len(rows) + index} for index, row in enumerate(own)]
        table = pa.Table.from_pylist(own, pa.schema({**TYPES, "id": "int64"})).drop_columns("day")
        folder = tmp_path / f"day={day or '__HIVE_DEFAULT_PARTITION__'}"
        write(folder / "0.parquet", table, row_group_size=r.choice([1, 2, 3]))
        rows += own
    for _ in range(15):
        expression, keeps = random_filter(r)
        dataset = Dataset(tmp_path, columns="id", filter=expression)
        expected = [row["id"] for row in rows if keeps(row)]
        assert (len(dataset), column_of(Loader(dataset, 9))) == (len(expected), expected), (
            expression
        )


@pytest.mark.parametrize("seed", range(12))
def test_ranks_stay_equal_and_disjoint(device, tmp_path, seed):
    table, pick = table_of_any_types(seed, 150, columns=3), random.Random(seed).choice
    path = write(tmp_path / "x.parquet", table, row_group_size=pick([10, 150]))
    keep = (field("id") < 35) | (
        (field("id") > 70) & (pc.bit_wise_and(field("id"), pc.scalar(3)) == 0)
    )
    dataset = Dataset(path if seed % 3 else table, filter=keep, fill_null=FILL, row_index="row")
    settings = {"shuffle": seed % 2, "buffer_bytes": pick([20_000, 1 << 30]), "world_size": 3}
    loaders = [Loader(pickle.loads(pickle.dumps(dataset)), 4, rank=n, **settings) for n in range(3)]
    ranks = [list(loader) for loader in loaders]
    assert {len(each) for each in (*ranks, *loaders)} == {5}

    found = loaded_columns(batch for batches in ranks for batch in batches)
    ids = found.pop("row")
    assert sorted(ids) == [i for i in range(150) if i < 35 or (i > 70 and i % 4 == 0)]
    assert_same(found, {n: [rows[i] for i in ids] for n, rows in expected_columns(table).items()})


@pytest.fixture
def reads(monkeypatch):
    """Each row group and its columns, as they are decoded."""
    seen, original = [], ArrowRowGroupReader.__init__

    def record(self, file, index, stored, *arguments):
        seen.append((index, list(stored)))
        original(self, file, index, stored, *arguments)

    monkeypatch.setenv("GPULOADER_DECODER", "arrow")
    monkeypatch.setattr(ArrowRowGroupReader, "__init__", record)
    return seen


@pytest.mark.parametrize("kind", ["int64", "float64", pa.timestamp("ms")], ids=str)
def test_statistics_spare_row_groups_the_reading(tmp_path, reads, kind):
    at = pa.array(range(100)).cast(kind)
    path = write(tmp_path / "x.parquet", {"id": range(100), "at": at}, row_group_size=10)
    dataset = Dataset(path, columns="id", filter=(field("at") >= at[25]) & (field("at") < at[50]))
    # Statistics do not show whether floats have NaNs, so those row groups may not be whole.
    assert sorted(reads) == [(index, ["at"]) for index in ([2, 3, 4] if kind == "float64" else [2])]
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
    path = write(
        tmp_path / "x.parquet", {"id": [1, None, None, 4], "k": [0, 1, 2, 2]}, row_group_size=2
    )
    assert column_of(Loader(Dataset(path, filter=field("id").is_valid()), 1)) == [1, 4]
    with pytest.raises(DataError, match="'id' has nulls"):
        Loader(Dataset(path, filter=field("k") != 1), 1, buffer_bytes=1).peek()


def test_a_filter_over_files_that_differ(tmp_path):
    columns = [np.int8([1, 9]), [300, 1], None, [None, None], pa.array([None] * 2, pa.string())]
    for index, column in enumerate(columns):
        own = {} if column is None else {"x": column}
        write(tmp_path / f"k={index}" / "0.parquet", {"id": [2 * index, 2 * index + 1], **own})

    def kept(expression):
        return column_of(Loader(Dataset(tmp_path, columns="id", filter=expression), 3))

    assert kept(field("x") > 5) == kept(field("x").isin([9, 300])) == [1, 2]
    assert kept(field("x").is_null() & (field("k") > 1)) == [4, 5, 6, 7, 8, 9]


def test_a_filter_on_fields_lists_and_views(tmp_path):
    views = pa.array([["a"], [], ["b", "c"]], pa.list_(pa.string_view()))
    table = pa.table(
        {"s": [{"a": i, "b": -i} for i in range(3)], "l": [[1], [], [2, 3]], "v": views}
    )
    path = write(tmp_path / "x.parquet", table)
    keep = (field("s", "b") < 0) & (pc.list_value_length(field("l")) > 0)
    for source in (table, path, pq.read_table(path)):
        dataset = Dataset(source, columns=["s.a", "v"], filter=keep)
        assert rows_of(Loader(dataset, 2)) == [{"s.a": 2, "v": ["b", "c"]}]
    assert [len(Dataset(table, filter=pc.scalar(keep))) for keep in (True, False)] == [3, 0]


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
def test_bad_filters(tmp_path, expression, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        Dataset(write(tmp_path / "x.parquet", {"id": [0, 1]}), filter=expression)
