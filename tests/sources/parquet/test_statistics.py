"""Statistics in footers save work, and never change which rows are loaded."""

import datetime
import decimal
import math
import operator
import random

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from gpuloader import Dataset, Loader
from tests.helpers import column_of

FLOATS = [-math.inf, -1.5, -0.0, 0.0, 0.1, 2.0, math.inf, math.nan]
WORDS = ["", "a", "ab", "z", "é", "z" * 300, "z" * 300 + "a"]
# The values that each column is drawn from.
POOLS = {
    "flag": pa.array([False, True]),
    "i8": pa.array([-128, -1, 0, 1, 127], pa.int8()),
    "i64": pa.array([-(2**63), -1, 0, 2, 2**53 + 1, 2**63 - 1]),
    "u32": pa.array([0, 1, 2**31, 2**32 - 1], pa.uint32()),
    "u64": pa.array([0, 1, 2**63, 2**64 - 1], pa.uint64()),
    "f32": pa.array(FLOATS, pa.float32()),
    "f64": pa.array(FLOATS),
    "word": pa.array(WORDS),
    "category": pa.array(WORDS),
    "blob": pa.array([b"", b"\x00", b"a", b"\x80", b"\xff\xff"]),
    "price": pa.array(map(decimal.Decimal, [-300, -1, 0, 200]), pa.decimal128(24, 2)),
    "day": pa.array([datetime.date(year, 1, 1) for year in (1960, 1970, 2020)]),
    "at": pa.array([-1000, 0, 1000, 5000], pa.timestamp("ms")),
}
NESTED_NAMES = ("i8", "f64")
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]


def random_runs(rng, pool, rows):
    """Return values and nulls in runs of few distinct ones, which statistics can rule out."""
    indices = []
    while len(indices) < rows:
        choices = rng.sample([None, *range(len(pool))], rng.choice([1, 1, 2, 3]))
        indices += rng.choices(choices, k=rng.randint(2, 9))
    return pool.take(pa.array(indices[:rows], pa.int8()))


def random_table(rng, rows=48):
    """Return a column from each pool, and a struct with two more."""
    columns = {name: random_runs(rng, pool, rows) for name, pool in POOLS.items()}
    columns["category"] = columns["category"].dictionary_encode()
    inner = {name: random_runs(rng, POOLS[name], rows) for name in NESTED_NAMES}
    is_null = random_runs(rng, POOLS["flag"], rows).is_null()
    nested = pa.StructArray.from_arrays(inner.values(), list(inner), mask=is_null)
    return pa.table({"id": range(rows), "items": [[1]] * rows, "nested": nested, **columns})


def random_condition(rng, name):
    """Return a test of one column, or of the struct's field of that name."""
    pool = POOLS[name]
    is_nested = name in NESTED_NAMES and rng.random() < 0.3
    column = pc.field("nested", name) if is_nested else pc.field(name)
    members = pool.take(pa.array(rng.choices([None, *range(len(pool))], k=2), pa.int8()))
    compare = rng.choice(COMPARISONS)
    conditions = [
        compare(column, rng.choice(pool)),
        compare(column, rng.choice(pool)),
        compare(rng.choice(pool).as_py(), column) if name != "u64" else column.is_valid(),
        column.isin(members),
        column.is_null(nan_is_null=rng.random() < 0.5),
        column.is_valid(),
    ]
    if pa.types.is_floating(pool.type):
        # atan2 tells -0.0 from 0.0.
        conditions += [column.is_nan(), compare(pc.atan2(column, -1.0), 0.0)]
    if name in ("i8", "u32"):
        conditions += [compare(column, rng.choice(FLOATS)), compare(pc.add(column, column), 0)]
    if name in ("i64", "u32", "f64"):
        narrowed = column.cast(rng.choice(["float32", "int32"]), safe=False)
        conditions.append(compare(narrowed, rng.choice([0, 2, 2.0**31, 2.0**53])))
    return rng.choice(conditions)


def random_filter(rng, names, depth=2):
    """Return conditions on the named columns, joined by and, or and not."""
    if depth == 0 or rng.random() < 0.35:
        return random_condition(rng, rng.choice(names))
    first = random_filter(rng, names, depth - 1)
    second = random_filter(rng, names, depth - 1)
    return rng.choice([first & second, first | second, ~first])


def write_with_arrow(table, path):
    pq.write_table(table, path, row_group_size=4, write_batch_size=2, data_page_size=1)


def write_with_polars(table, path):
    frame = pytest.importorskip("polars").from_arrow(table)
    frame.write_parquet(path, row_group_size=4, data_page_size=1)


def write_with_fastparquet(table, path):
    frame = table.select(["id", "flag", "f32", "f64", "word", "category", "at"]).to_pandas()
    frame["flag"] = frame["flag"].astype("boolean")
    # The order of these categories is not that of their values.
    frame["i64"] = (frame["id"] % 5).astype("category").cat.reorder_categories([1, 4, 0, 3, 2])
    pytest.importorskip("fastparquet").write(path, frame, row_group_offsets=4, stats=True)


def load_filtered_ids(path, expression):
    dataset = Dataset(path, columns="id", filter=expression)
    ids = column_of(Loader(dataset, 100)) if len(dataset) else []
    assert len(dataset) == len(ids)
    return ids


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("writer", [write_with_arrow, write_with_polars, write_with_fastparquet])
def test_a_filter_equals_filtering_the_decoded_table(tmp_path, writer, seed):
    rng = random.Random(seed)
    path = str(tmp_path / "x.parquet")
    writer(random_table(rng), path)
    decoded = pq.read_table(path)
    names = [name for name in POOLS if name in decoded.column_names]
    compared = 0
    while compared < 20:
        expression = random_filter(rng, rng.sample(names, 2))
        try:
            expected = decoded.filter(expression)["id"].to_pylist()
        except pa.ArrowException:  # such as for a column that this writer left out
            continue
        assert load_filtered_ids(path, expression) == expected, expression
        compared += 1
