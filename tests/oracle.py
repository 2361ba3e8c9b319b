"""What batches must hold, worked out from `to_pylist` in plain Python."""

import math

import pyarrow as pa

FILL = 1  # suits every integer and bool


def expected_columns(table):
    """Each leaf's rows, with `FILL` for the nulls of numbers."""
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        kind = _with_integer_times(column.type)
        rows = (column if kind == column.type else column.cast(kind)).to_pylist()
        for suffix, pick in _pickers(kind):
            columns[name + suffix] = [pick(row) for row in rows]
    return columns


def loaded_columns(batches):
    columns = {}
    for batch in batches:
        for name, column in batch.items():
            columns.setdefault(name, []).extend(column.tolist())
    return columns


def assert_same(found, expected):
    """By `repr`, which tells 1 from 1.0, and takes NaN for itself."""
    assert list(found) == list(expected)
    for name in expected:
        assert repr(found[name]) == repr(expected[name]), name


def _with_integer_times(kind):
    if pa.types.is_temporal(kind):
        return pa.int32() if kind.bit_width == 32 else pa.int64()
    if "time" not in str(kind) and "date" not in str(kind) and "duration" not in str(kind):
        return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_integer_times(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(kind.key_type, _with_integer_times(kind.item_type))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(_with_integer_times(kind.value_type), kind.list_size)
    return pa.large_list(_with_integer_times(kind.value_type))


def _pickers(kind):
    """For each leaf: what its name adds, and a function from a Python value to the leaf's."""
    if pa.types.is_dictionary(kind):
        return _pickers(kind.value_type)
    if pa.types.is_struct(kind):
        return [
            (f".{field.name}{suffix}", lambda v, f=field.name, pick=pick: pick(v and v[f]))
            for field in kind
            for suffix, pick in _pickers(field.type)
        ]
    if pa.types.is_map(kind):
        return [
            (f".{part}{suffix}", lambda v, i=i, pick=pick: [pick(pair[i]) for pair in v or []])
            for i, (part, inner) in enumerate([("key", kind.key_type), ("value", kind.item_type)])
            for suffix, pick in _pickers(inner)
        ]
    if kind.num_fields:
        size, inner = getattr(kind, "list_size", 0), _pickers(kind.value_type)
        nulls = [[None] * size * _is_dense(pick) for _, pick in inner]
        return [
            (suffix, lambda v, pick=pick, null=null: [pick(item) for item in v or null])
            for (suffix, pick), null in zip(inner, nulls, strict=True)
        ]
    if "string" in str(kind) or "binary" in str(kind):
        return [("", lambda v: v)]
    is_float = pa.types.is_floating(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind)
    convert = float if is_float else bool if pa.types.is_boolean(kind) else int
    return [("", lambda v: convert(FILL if v is None else v))]


def _is_dense(pick):
    blank = pick(None)
    while blank and isinstance(blank, list):
        blank = blank[0]
    return isinstance(blank, int | float)


def padded(rows, depth, blank):
    """Every level as long as its longest list."""
    widths, level = [], rows
    for _ in range(depth):
        widths.append(max(map(len, level), default=0))
        level = [item for items in level for item in items]

    def pad(value, widths):
        if not widths:
            return value
        filler = [] if widths[1:] else blank
        return [pad(each, widths[1:]) for each in value + [filler] * (widths[0] - len(value))]

    assert math.prod(widths) < 10**6
    return [pad(row, widths) for row in rows]
