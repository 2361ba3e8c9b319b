"""Random Arrow types of every kind, and values for them with nulls at every level."""

import decimal
import random

import pyarrow as pa

from tests.helpers import ARROW_TAKES_NULL_FIXED_LISTS, ARROW_VERSION

WORDS = ["", "a", "bc", "naïve ☃", "zero\0inside\0", "long " * 30]
LEAVES = {
    pa.bool_(): lambda r: r.random() < 0.5,
    pa.int8(): lambda r: r.randint(-128, 127),
    pa.int64(): lambda r: r.randint(-(2**63), 2**63 - 1),
    pa.uint16(): lambda r: r.randrange(2**16),
    pa.uint64(): lambda r: r.randrange(2**64),
    pa.float32(): lambda r: r.random(),
    pa.string(): lambda r: r.choice(WORDS),
    pa.large_string(): lambda r: r.choice(WORDS),
    pa.binary(): lambda r: r.randbytes(r.randrange(4)),
    pa.binary(3): lambda r: r.randbytes(3),
    pa.timestamp("ns", "UTC"): lambda r: r.randrange(2**62),
    pa.timestamp("ms"): lambda r: r.randrange(-(2**40), 2**40),
    pa.duration("us"): lambda r: r.randrange(2**40),
    pa.date32(): lambda r: r.randrange(20_000),
    pa.time32("ms"): lambda r: r.randrange(86_400_000),
    pa.time64("us"): lambda r: r.randrange(86_400_000_000),
    pa.decimal128(9, 3): lambda r: decimal.Decimal(r.randrange(-(10**8), 10**8)).scaleb(-3),
    pa.decimal128(27, 9): lambda r: decimal.Decimal(r.randrange(10**26)).scaleb(-9),
    pa.dictionary(pa.int32(), pa.string()): lambda r: r.choice(WORDS),
    pa.null(): lambda r: None,
}


def random_type(r, depth=3):
    form = r.choice(["leaf", "leaf", "list", "list", "large", "fixed", "struct", "map"])
    if not depth or form == "leaf":
        leaf = r.choice(list(LEAVES))
        # Earlier versions can abort when the oracle casts a list of the null type.
        return pa.bool_() if leaf == pa.null() and ARROW_VERSION < 27 and depth < 3 else leaf
    inner = random_type(r, depth - 1)
    return {
        "list": lambda: pa.list_(inner),
        "large": lambda: pa.large_list(inner),
        "fixed": lambda: pa.list_(inner, 2 if ARROW_TAKES_NULL_FIXED_LISTS else -1),
        "struct": lambda: pa.struct({"a": inner, "b": random_type(r, depth - 1)}),
        "map": lambda: pa.map_(pa.string(), inner),
    }[form]()


def random_value(r, kind, nulls):
    if r.random() < nulls:
        return None
    if kind in LEAVES:
        return LEAVES[kind](r)
    if pa.types.is_struct(kind):
        return {field.name: random_value(r, field.type, nulls) for field in kind}
    length = getattr(kind, "list_size", r.choice([0, 0, 1, 2, 4]))
    if pa.types.is_map(kind):
        return [(f"k{i}", random_value(r, kind.item_type, nulls)) for i in range(length)]
    return [random_value(r, kind.value_type, nulls) for _ in range(length)]


def table_of_any_types(seed, rows, columns=6):
    r, table = random.Random(seed), {"id": pa.array(range(rows), pa.int64())}
    for index in range(columns):
        kind, nulls = random_type(r), r.choice([0, 0.1, 0.5])
        table[f"c{index}"] = pa.array([random_value(r, kind, nulls) for _ in range(rows)], kind)
    return pa.table(table)
