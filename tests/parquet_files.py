"""Random tables of all that our decoder takes, and random ways to write them."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers import ARROW_TAKES_NULL_FIXED_LISTS, NUMBERS, random_numbers

LEAVES = [*NUMBERS, "string", "binary", "uuid", "timestamp"]
# From the outside in. A number is a list of that fixed size.
NESTINGS = [
    (), (), (), ("list",), ("list",), (3,), (2, 2), ("list", 2), ("list", "list"), ("struct",),
    ("list", "struct"), ("struct", "list"), ("list", "struct", "list"), ("map",),
]  # fmt: skip


def random_leaf(rng, kind, count):
    distinct = 1 << rng.integers(13)
    if kind in NUMBERS:
        pool = pa.array(random_numbers(rng, kind, distinct))
    elif kind == "timestamp":
        pool = pa.array(np.cumsum(rng.integers(0, 9000, distinct)), pa.timestamp("ms"))
    elif kind == "uuid":
        pool = pa.array([rng.bytes(5) for _ in range(min(distinct, 300))], pa.binary(5))
    else:
        words = [
            "é" * (n % 3) + "prefix"[: n % 7] + str(n) * (n % 11) for n in range(min(distinct, 900))
        ]
        pool = pa.array(words).cast(kind)
    return pool.take(rng.integers(0, len(pool), count).repeat(rng.choice([1, 1, 30]))[:count])


def random_array(rng, count, kind, nesting):
    """An array, and whether its field is nullable."""
    share = rng.choice([-1, 0, 0.02, 0.6, 1], p=[0.25, 0.25, 0.25, 0.2, 0.05])
    nulls = rng.random(count) < share
    if not nesting:
        return random_leaf(rng, kind, count).take(
            pa.array(np.arange(count), mask=nulls)
        ), share >= 0

    outer, *inner = nesting
    lengths = np.full(count, outer) if isinstance(outer, int) else np.ones(count, int)
    if outer in ("list", "map"):
        lengths = (
            rng.integers(rng.integers(2), rng.choice([2, 4, 9 if inner else 90]), count) * ~nulls
        )
    items, is_nullable = random_array(rng, int(lengths.sum()), kind, inner)
    field, offsets = (
        pa.field("element", items.type, is_nullable),
        pa.array(np.cumsum([0, *lengths]), pa.int32()),
    )
    if isinstance(outer, int):
        nulls &= not inner  # Arrow fills in for a null around further fixed sizes
        nulls &= ARROW_TAKES_NULL_FIXED_LISTS
        array = pa.FixedSizeListArray.from_arrays(
            items, type=pa.list_(field, outer), mask=pa.array(nulls)
        )
    elif outer == "struct":
        # Those versions cannot write a null struct around a list that has items, either.
        nulls &= ARROW_TAKES_NULL_FIXED_LISTS or not inner
        other = pa.field("n", pa.int32(), False)
        array = pa.StructArray.from_arrays(
            [items, pa.array(range(count), pa.int32())], fields=[field, other], mask=pa.array(nulls)
        )
    elif outer == "map":
        array = pa.MapArray.from_arrays(
            offsets, pa.array(range(len(items)), pa.int64()), items, mask=pa.array(nulls)
        )
    else:
        array = pa.ListArray.from_arrays(offsets, items, pa.list_(field), mask=pa.array(nulls))
    return array, share >= 0


def random_table(rng, rows, columns=8, nestings=NESTINGS):
    fields, arrays = [], []
    for index in range(columns):
        kind, nesting = LEAVES[rng.integers(len(LEAVES))], nestings[rng.integers(len(nestings))]
        if kind not in NUMBERS and any(isinstance(level, int) for level in nesting):
            kind = "float32"
        array, is_nullable = random_array(rng, rows, kind, nesting)
        arrays.append(array)
        fields.append(pa.field(f"c{index}", array.type, is_nullable))
    return pa.table(arrays, schema=pa.schema(fields))


ENCODINGS = {
    "BOOLEAN": ["PLAIN", "RLE"],
    "INT32": ["PLAIN", "DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"],
    "INT64": ["PLAIN", "DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"],
    "FLOAT": ["PLAIN", "BYTE_STREAM_SPLIT"],
    "DOUBLE": ["PLAIN", "BYTE_STREAM_SPLIT"],
    "BYTE_ARRAY": ["PLAIN", "DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"],
}


def write_in_any_way(rng, table, path, **fixed):
    pick = random.Random(int(rng.integers(1 << 30))).choice
    pq.write_table(table.slice(0, 0), path)
    leaves = list(pq.ParquetFile(path).schema)
    codecs = ["none", "snappy", "snappy", "zstd", "zstd", "gzip"]
    options = {
        "compression": pick([*codecs, {leaf.path: pick(codecs) for leaf in leaves}]),
        "data_page_version": pick(["1.0", "2.0"]),
        "data_page_size": pick([64, 2000, 1 << 20]),
        "dictionary_pagesize_limit": pick([500, 1 << 20]),
        "write_batch_size": pick([7, 1024]),
        "write_page_checksum": pick([True, False]),
    }
    if pick([True, False]):
        encodings = {
            leaf.path: pick(ENCODINGS.get(leaf.physical_type, ["PLAIN"])) for leaf in leaves
        }
        options |= {"use_dictionary": False, "column_encoding": encodings}
    pq.write_table(table, path, **options | fixed)
    return path
