"""Random Arrow types of every kind, and values for them with nulls at every level."""

import random
from decimal import Decimal

import pyarrow as pa

from tests.helpers import ARROW_TAKES_NULL_FIXED_LISTS, ARROW_VERSION

MAX_DEPTH = 3
WORDS = ["", "a", "bc", "naïve ☃", "zero\0inside\0", "long " * 30]
MILLISECONDS_PER_DAY = 86_400_000
# For each leaf type, a function that draws one value from a `random.Random`.
LEAVES = {
    pa.bool_(): lambda rng: rng.random() < 0.5,
    pa.int8(): lambda rng: rng.randint(-128, 127),
    pa.int64(): lambda rng: rng.randint(-(2**63), 2**63 - 1),
    pa.uint16(): lambda rng: rng.randrange(2**16),
    pa.uint64(): lambda rng: rng.randrange(2**64),
    pa.float32(): lambda rng: rng.random(),
    pa.string(): lambda rng: rng.choice(WORDS),
    pa.large_string(): lambda rng: rng.choice(WORDS),
    pa.binary(): lambda rng: rng.randbytes(rng.randrange(4)),
    pa.binary(3): lambda rng: rng.randbytes(3),
    pa.timestamp("ns", "UTC"): lambda rng: rng.randrange(2**62),
    pa.timestamp("ms"): lambda rng: rng.randrange(-(2**40), 2**40),
    pa.duration("us"): lambda rng: rng.randrange(2**40),
    pa.date32(): lambda rng: rng.randrange(20_000),
    pa.time32("ms"): lambda rng: rng.randrange(MILLISECONDS_PER_DAY),
    pa.time64("us"): lambda rng: rng.randrange(1000 * MILLISECONDS_PER_DAY),
    pa.decimal128(9, 3): lambda rng: Decimal(rng.randrange(-(10**8), 10**8)).scaleb(-3),
    pa.decimal128(27, 9): lambda rng: Decimal(rng.randrange(10**26)).scaleb(-9),
    pa.dictionary(pa.int32(), pa.string()): lambda rng: rng.choice(WORDS),
    pa.null(): lambda rng: None,
}


def random_type(rng, depth=MAX_DEPTH):
    """Return a type that has at most `depth` levels around its leaves."""
    form = rng.choice(["leaf", "leaf", "list", "list", "large", "fixed", "struct", "map"])
    if depth == 0 or form == "leaf":
        leaf_type = rng.choice(list(LEAVES))
        is_nested = depth < MAX_DEPTH
        # Earlier versions can abort when the oracle casts a list of the null type.
        if leaf_type == pa.null() and is_nested and ARROW_VERSION < 27:
            return pa.bool_()
        return leaf_type

    inner_type = random_type(rng, depth - 1)
    if form == "struct":
        return pa.struct({"a": inner_type, "b": random_type(rng, depth - 1)})
    if form == "map":
        return pa.map_(pa.string(), inner_type)
    if form == "large":
        return pa.large_list(inner_type)
    if form == "fixed" and ARROW_TAKES_NULL_FIXED_LISTS:
        return pa.list_(inner_type, 2)
    return pa.list_(inner_type)


def random_value(rng, arrow_type, null_share):
    """Return a Python value of the type. At each level, `null_share` of the values are None."""
    if rng.random() < null_share:
        return None
    draw_leaf = LEAVES.get(arrow_type)
    if draw_leaf:
        return draw_leaf(rng)
    if pa.types.is_struct(arrow_type):
        return {field.name: random_value(rng, field.type, null_share) for field in arrow_type}

    length = rng.choice([0, 0, 1, 2, 4])
    if pa.types.is_fixed_size_list(arrow_type):
        length = arrow_type.list_size
    if pa.types.is_map(arrow_type):
        item_type = arrow_type.item_type
        return [(f"k{i}", random_value(rng, item_type, null_share)) for i in range(length)]
    return [random_value(rng, arrow_type.value_type, null_share) for _ in range(length)]


def table_of_any_types(seed, rows, columns=6):
    """Return a table with an `id` that counts the rows, and `columns` columns of random types."""
    rng = random.Random(seed)
    arrays = {"id": pa.array(range(rows), pa.int64())}
    for index in range(columns):
        arrow_type = random_type(rng)
        null_share = rng.choice([0, 0.1, 0.5])
        values = [random_value(rng, arrow_type, null_share) for _ in range(rows)]
        arrays[f"c{index}"] = pa.array(values, arrow_type)
    return pa.table(arrays)
