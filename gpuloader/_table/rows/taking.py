"""Chosen rows, in any order and with repeats, copied to fresh memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gpuloader._table import Array, Column, Ragged, TensorTable, unnested
from gpuloader._table.devices import is_on_gpu, moved, namespace_of
from gpuloader._table.nesting import nulls_of
from gpuloader._table.rows.slicing import concat
from gpuloader._table.stored import like, records_of
from gpuloader._table.text import bytes_of, text_from

_MAX_SPAN = 1 << 31  # the kernels hold a list's start and length in 32 bits each


def take(table: TensorTable, rows: Array) -> TensorTable:
    return take_from([table], np.zeros(len(rows), np.uint32), rows)


def take_from(
    tables: Sequence[TensorTable], which: Array, rows: Array, as_plain: bool = False
) -> TensorTable:
    """Row `rows[i]` of `tables[which[i]]`, for each `i`. The tables are of one form."""
    from gpuloader._table.records import addresses, gathered

    first, (which, rows) = tables[0], (a.astype(np.uint32, copy=False) for a in (which, rows))
    if len(tables) > 1 and any(is_on_gpu(unnested(column)[0]) for column in first.values()):
        order = np.argsort(which, kind="stable")
        cuts = np.split(rows[order], np.searchsorted(which[order], range(1, len(tables))))
        return take(concat(list(map(take, tables, cuts))), np.argsort(order))
    columns: dict[str, Column] = dict.fromkeys(first)
    records: dict[tuple[str, ...], Array] = {}
    for names, array in records_of(first).items():
        own = [records_of(table)[names] for table in tables]
        if as_plain:
            outs = gathered(addresses(own), which, rows, [array.dtype] * len(names))
        else:
            records[names] = _taken(own, which, rows)
            outs = list(records[names].T)
        columns.update(zip(names, outs, strict=True))
    for name, column in columns.items():
        if column is None:
            columns[name] = _taken([table[name] for table in tables], which, rows)
    if as_plain:
        return TensorTable._trusted(columns, len(rows))
    return like(first, columns, records, len(rows))


def take_spans(values: Column, starts: Array, lengths: Array) -> Ragged:
    """List `i` has `lengths[i]` of the `values`, from `starts[i]`."""
    if isinstance(values, np.ndarray) and len(values) < _MAX_SPAN:
        return _lists([values], np.zeros(len(starts), np.uint32), starts << 32 | lengths)
    offsets = offsets_of(lengths)
    items = _items(starts, offsets)
    if isinstance(values, Ragged | pa.Array) and isinstance(items, np.ndarray):
        values = _taken([values], np.zeros(len(items), np.uint32), items.astype(np.uint32))
        return Ragged._trusted(values, offsets)
    return Ragged._trusted(_indexed(values, items), offsets)


def offsets_of(lengths: Array) -> Array:
    xp = namespace_of(lengths)
    offsets = xp.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = xp.cumsum(lengths)
    return offsets


def _items(starts: Array, offsets: Array) -> Array:
    """Where each item of some lists comes from."""
    xp = namespace_of(starts)
    places = xp.arange(int(offsets[-1]))  # on a GPU, this waits
    if xp is np:
        return places + np.repeat(starts - offsets[:-1], np.diff(offsets))
    return places + (starts - offsets[:-1])[xp.searchsorted(offsets[1:], places, "right")]


def _indexed(column: Column, rows: Array) -> Column:
    if not isinstance(column, Ragged):
        return column[rows]
    starts = column.offsets[rows]
    return take_spans(column.values, starts, column.offsets[1:][rows] - starts)


def _taken(columns: list[Column], which: Array, rows: Array) -> Column:
    from gpuloader._kernels import gather as kernels
    from gpuloader._table.records import addresses, gathered_dense

    first = columns[0]
    if is_on_gpu(values := unnested(first)[0]):
        return _indexed(first, moved(rows.astype(np.int64), values.device.id))
    if isinstance(first, np.ndarray):
        likes = [(first.shape[1:], first.dtype)]
        return gathered_dense(addresses(columns)[None], which, rows, likes)[0]
    if isinstance(first, pa.Array):
        return _text(columns, which, rows)
    items, spans = [column.values for column in columns], np.empty(len(rows), np.int64)
    if max(map(len, items)) >= _MAX_SPAN:
        order = np.argsort(which, kind="stable")
        parts = [_indexed(each, rows[which == at]) for at, each in enumerate(columns)]
        tables = [TensorTable._trusted({"": part}, len(part)) for part in parts]
        return _indexed(concat(tables)[""], np.argsort(order))
    kernels.find_spans(addresses(column.offsets for column in columns), which, rows, spans)
    if isinstance(items[0], np.ndarray):
        return _lists(items, which, spans)
    lengths = spans & 0xFFFFFFFF
    offsets = offsets_of(lengths)
    chosen = _items(spans >> 32, offsets).astype(np.uint32)
    return Ragged._trusted(_taken(items, np.repeat(which, lengths), chosen), offsets)


def _lists(items: list[Array], which: Array, spans: Array) -> Ragged:
    from gpuloader._table.records import addresses, gathered_lists

    return gathered_lists(addresses(items), which, spans, items[0].shape[1:], items[0].dtype)


def _text(arrays: list[pa.Array], which: Array, rows: Array) -> pa.Array:
    if len(arrays) == 1:
        return arrays[0].take(rows)
    lists = _taken([Ragged._trusted(*bytes_of(array)) for array in arrays], which, rows)
    nulls = np.zeros(len(rows), bool)
    for index, array in enumerate(arrays):
        if array.null_count and (own := nulls_of(array.take(rows[which == index]))) is not None:
            nulls[which == index] = own
    return text_from(arrays[0].type, lists.values, lists.offsets, nulls)
