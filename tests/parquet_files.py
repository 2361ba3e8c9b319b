"""Random tables of all that our decoder takes, and random ways to write them."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers import ARROW_TAKES_NULL_FIXED_LISTS, NUMBERS, random_numbers

LEAVES = [*NUMBERS, "string", "binary", "fixed binary", "timestamp"]
# The levels around a leaf, from the outside in. A number is a list of that fixed size.
NESTINGS = [
    (), (), (), ("list",), ("list",), (3,), (2, 2), ("list", 2), ("list", "list"), ("struct",),
    ("list", "struct"), ("struct", "list"), ("list", "struct", "list"), ("map",),
]  # fmt: skip
NOT_NULLABLE = -1  # in the place of a share of nulls

# What pyarrow can write for each physical type, besides a dictionary.
ENCODINGS = {
    "BOOLEAN": ["PLAIN", "RLE"],
    "INT32": ["PLAIN", "DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"],
    "INT64": ["PLAIN", "DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"],
    "FLOAT": ["PLAIN", "BYTE_STREAM_SPLIT"],
    "DOUBLE": ["PLAIN", "BYTE_STREAM_SPLIT"],
    "BYTE_ARRAY": ["PLAIN", "DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"],
    "FIXED_LEN_BYTE_ARRAY": ["PLAIN", "DELTA_BYTE_ARRAY", "BYTE_STREAM_SPLIT"],
}
CODECS = ["none", "snappy", "snappy", "zstd", "zstd", "gzip"]


def numbered_word(number):
    """Return a word whose length and prefix vary with `number`."""
    return "é" * (number % 3) + "prefix"[: number % 7] + str(number) * (number % 11)


def random_leaf(rng, kind, count):
    """Return `count` values from a pool of random size. One time in three they come in runs."""
    pool_size = 1 << rng.integers(13)
    if kind in NUMBERS:
        pool = pa.array(random_numbers(rng, kind, pool_size))
    elif kind == "timestamp":
        pool = pa.array(np.cumsum(rng.integers(0, 9000, pool_size)), pa.timestamp("ms"))
    elif kind == "fixed binary":
        pool = pa.array([rng.bytes(5) for _ in range(min(pool_size, 300))], pa.binary(5))
    else:
        pool = pa.array([numbered_word(number) for number in range(min(pool_size, 900))]).cast(kind)
    indices = rng.integers(0, len(pool), count)
    run_length = rng.choice([1, 1, 30])
    return pool.take(indices.repeat(run_length)[:count])


def random_array(rng, count, kind, nesting):
    """Return an array with nulls at any level, and whether its field is nullable."""
    null_share = rng.choice([NOT_NULLABLE, 0, 0.02, 0.6, 1], p=[0.25, 0.25, 0.25, 0.2, 0.05])
    is_null = rng.random(count) < null_share
    if not nesting:
        array = random_leaf(rng, kind, count).take(pa.array(np.arange(count), mask=is_null))
    elif nesting[0] == "struct":
        array = random_structs(rng, is_null, kind, nesting[1:])
    elif nesting[0] in ("list", "map"):
        array = random_lists(rng, is_null, kind, nesting[1:], as_maps=nesting[0] == "map")
    else:
        array = random_fixed_lists(rng, is_null, kind, nesting[1:], size=nesting[0])
    return array, null_share != NOT_NULLABLE


def random_child(rng, count, kind, nesting):
    """Return the array inside a list or a struct, and its field."""
    array, is_nullable = random_array(rng, count, kind, nesting)
    return array, pa.field("element", array.type, is_nullable)


def random_structs(rng, is_null, kind, inner_nesting):
    count = len(is_null)
    child, field = random_child(rng, count, kind, inner_nesting)
    # The versions without null fixed-size lists cannot write a null struct around items, either.
    may_have_nulls = ARROW_TAKES_NULL_FIXED_LISTS or not inner_nesting
    return pa.StructArray.from_arrays(
        [child, pa.array(np.arange(count, dtype=np.int32))],
        fields=[field, pa.field("n", pa.int32(), nullable=False)],
        mask=pa.array(is_null & may_have_nulls),
    )


def random_lists(rng, is_null, kind, inner_nesting, as_maps):
    min_length = rng.integers(2)
    length_limit = rng.choice([2, 4, 9 if inner_nesting else 90])
    lengths = rng.integers(min_length, length_limit, len(is_null))
    lengths[is_null] = 0
    items, field = random_child(rng, int(lengths.sum()), kind, inner_nesting)
    offsets = pa.array(np.append(0, lengths.cumsum()), pa.int32())
    if as_maps:
        keys = pa.array(np.arange(len(items), dtype=np.int64))
        return pa.MapArray.from_arrays(offsets, keys, items, mask=pa.array(is_null))
    return pa.ListArray.from_arrays(offsets, items, pa.list_(field), mask=pa.array(is_null))


def random_fixed_lists(rng, is_null, kind, inner_nesting, size):
    items, field = random_child(rng, size * len(is_null), kind, inner_nesting)
    # Arrow fills in for a null around further fixed sizes.
    may_have_nulls = ARROW_TAKES_NULL_FIXED_LISTS and not inner_nesting
    return pa.FixedSizeListArray.from_arrays(
        items, type=pa.list_(field, size), mask=pa.array(is_null & may_have_nulls)
    )


def random_table(rng, rows, columns=8, nestings=NESTINGS):
    """Return a table whose columns each have one of `LEAVES` inside one of `nestings`."""
    fields = []
    arrays = []
    for index in range(columns):
        kind = LEAVES[rng.integers(len(LEAVES))]
        nesting = nestings[rng.integers(len(nestings))]
        has_fixed_size = any(isinstance(level, int) for level in nesting)
        if has_fixed_size and kind not in NUMBERS:
            kind = "float32"
        array, is_nullable = random_array(rng, rows, kind, nesting)
        arrays.append(array)
        fields.append(pa.field(f"c{index}", array.type, is_nullable))
    return pa.table(arrays, schema=pa.schema(fields))


def encodings_that_we_decode(leaf):
    """Return the `ENCODINGS` of a leaf of a Parquet schema, less any that is left to Arrow."""
    encodings = list(ENCODINGS.get(leaf.physical_type, ["PLAIN"]))
    if leaf.physical_type == "FIXED_LEN_BYTE_ARRAY":
        is_float16 = leaf.logical_type.type == "FLOAT16"
        encodings.remove("DELTA_BYTE_ARRAY" if is_float16 else "BYTE_STREAM_SPLIT")
    return encodings


def write_in_any_way(rng, table, path, **fixed_options):
    """Write a table with random codecs, pages and encodings, apart from the `fixed_options`."""
    pick = random.Random(int(rng.integers(1 << 30))).choice
    pq.write_table(table.slice(0, 0), path)  # to learn the leaves' paths and physical types
    leaves = list(pq.ParquetFile(path).schema)
    codec_by_leaf = {leaf.path: pick(CODECS) for leaf in leaves}
    options = {
        "compression": pick([*CODECS, codec_by_leaf]),
        "data_page_version": pick(["1.0", "2.0"]),
        "data_page_size": pick([64, 2000, 1 << 20]),
        "dictionary_pagesize_limit": pick([500, 1 << 20]),
        "write_batch_size": pick([7, 1024]),
        "write_page_checksum": pick([True, False]),
    }
    if pick([True, False]):
        options["use_dictionary"] = False
        options["column_encoding"] = {
            leaf.path: pick(encodings_that_we_decode(leaf)) for leaf in leaves
        }
    pq.write_table(table, path, **(options | fixed_options))
    return path
