"""The values that batches must hold, worked out from `to_pylist` in plain Python."""

import io
import math
import pickle
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import pyarrow as pa

from gpuloader._base.collector import collector_paused

FILL = 1  # suits every integer and bool
MAX_PADDED_ROW_ITEMS = 10**6


@collector_paused()
def expected_columns(table):
    """Return the rows of each leaf by its name, with `FILL` for the nulls of numbers."""
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        arrow_type = _with_integer_times(column.type)
        if arrow_type != column.type:
            column = column.cast(arrow_type)
        for leaf in _split_into_leaves(name, arrow_type, column.to_pylist()):
            columns[leaf.name] = leaf.rows
    return columns


def loaded_columns(batches):
    """Return the rows of all the batches, as a list for each column."""
    columns = {}
    for batch in batches:
        with collector_paused():
            for name, column in batch.items():
                columns.setdefault(name, []).extend(column.tolist())
    return columns


def assert_same(found, expected):
    """Compare columns by `repr`, which tells 1 from 1.0 and takes NaN as equal to itself."""
    assert list(found) == list(expected)
    for name in expected:
        # Values with the same pickle have the same `repr`, and pickling is many times faster.
        if _pickle_by_value(found[name]) != _pickle_by_value(expected[name]):
            assert repr(found[name]) == repr(expected[name]), name


def _pickle_by_value(values):
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.fast = True  # does not record which of the values are one object
    pickler.dump(values)
    return file.getvalue()


def _with_integer_times(arrow_type):
    """Return the type with an integer in the place of each date, time and duration."""
    if pa.types.is_temporal(arrow_type):
        return pa.int32() if arrow_type.bit_width == 32 else pa.int64()
    has_times = any(word in str(arrow_type) for word in ("time", "date", "duration"))
    if not has_times:
        is_extension = isinstance(arrow_type, pa.BaseExtensionType)
        return arrow_type.storage_type if is_extension else arrow_type
    if pa.types.is_struct(arrow_type):
        return pa.struct([field.with_type(_with_integer_times(field.type)) for field in arrow_type])
    if pa.types.is_map(arrow_type):
        return pa.map_(arrow_type.key_type, _with_integer_times(arrow_type.item_type))
    item_type = _with_integer_times(arrow_type.value_type)
    if pa.types.is_fixed_size_list(arrow_type):
        return pa.list_(item_type, arrow_type.list_size)
    return pa.large_list(item_type)


class _Leaf(NamedTuple):
    """One column of a batch. It is dense if it holds numbers, in no lists but of fixed size."""

    name: str
    rows: list
    is_dense: bool


def _split_into_leaves(name, arrow_type, values):
    """Yield the leaves of a column whose Python values are `values`."""
    if pa.types.is_dictionary(arrow_type):
        yield from _split_into_leaves(name, arrow_type.value_type, values)
    elif pa.types.is_struct(arrow_type):
        for field in arrow_type:
            key = field.name
            field_values = [None if struct is None else struct[key] for struct in values]
            yield from _split_into_leaves(f"{name}.{key}", field.type, field_values)
    elif pa.types.is_map(arrow_type):
        keys = [[key for key, _ in pairs or []] for pairs in values]
        items = [[item for _, item in pairs or []] for pairs in values]
        yield from _split_lists(f"{name}.key", arrow_type.key_type, keys)
        yield from _split_lists(f"{name}.value", arrow_type.item_type, items)
    elif arrow_type.num_fields:
        fixed_size = getattr(arrow_type, "list_size", 0)
        yield from _split_lists(name, arrow_type.value_type, values, fixed_size)
    elif "string" in str(arrow_type) or "binary" in str(arrow_type):
        yield _Leaf(name, values, is_dense=False)
    else:
        convert = _python_type_of(arrow_type)
        numbers = [convert(FILL if value is None else value) for value in values]
        yield _Leaf(name, numbers, is_dense=True)


def _split_lists(name, item_type, lists, fixed_size=0):
    """Yield the leaves of a column of lists. A null list is filled if dense, and else is empty."""
    null_items = [None] * fixed_size
    filled_lists = [null_items if items is None else items for items in lists]
    offsets = list(accumulate(map(len, filled_lists), initial=0))
    for leaf in _split_into_leaves(name, item_type, list(chain.from_iterable(filled_lists))):
        rows = [leaf.rows[start:stop] for start, stop in pairwise(offsets)]
        if fixed_size and not leaf.is_dense:
            rows = [[] if items is None else row for items, row in zip(lists, rows, strict=True)]
        yield _Leaf(leaf.name, rows, is_dense=leaf.is_dense and fixed_size > 0)


def _python_type_of(number_type):
    if pa.types.is_boolean(number_type):
        return bool
    float_tests = (pa.types.is_floating, pa.types.is_decimal, pa.types.is_null)
    return float if any(test(number_type) for test in float_tests) else int


def padded(rows, depth, blank):
    """Return the rows with each of `depth` levels as long as its longest list."""
    widths = []
    lists = rows
    for _ in range(depth):
        widths.append(max(map(len, lists), default=0))
        lists = list(chain.from_iterable(lists))
    assert math.prod(widths) < MAX_PADDED_ROW_ITEMS
    return [_pad(row, widths, blank) for row in rows]


def _pad(value, widths, blank):
    if not widths:
        return value
    width, *inner_widths = widths
    filler = [] if inner_widths else blank
    items = value + [filler] * (width - len(value))
    return [_pad(item, inner_widths, blank) for item in items]
