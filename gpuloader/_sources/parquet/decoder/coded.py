"""Turning the entries and codes of decoded columns into ids or text. No Python string is made.

The kernels leave a **coded** column in a form like Arrow's dictionary arrays: a table of entries,
and for each value a code, which is the index of its entry. The first entry stands for null.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import address_of
from gpuloader._base.stats import timing
from gpuloader._kernels.parquet.records import (
    CODES,
    ENTRIES,
    ENTRY_BYTES,
    TEXT_NULLS,
    TEXT_OFFSETS,
    VALUES,
)
from gpuloader._sources.parquet.decoder import memory
from gpuloader._sources.parquet.decoder.memory import OutputBuffers
from gpuloader._sources.parquet.decoder.plan import CodedColumns, DecodePlan, FallBackToArrow, IdMap
from gpuloader._table import Array


def finish_coded_columns(
    kernels: ModuleType,
    plan: DecodePlan,
    buffers: OutputBuffers,
    claim_text: Callable[[Array, Array], None],
) -> None:
    """Allocate and fill the buffers that the coded columns' arrays are made of.

    `claim_text` is called with columns and their bytes of text, before those are allocated.
    """
    for group in plan.coded_groups:
        if group.id_map is None:
            _write_text(kernels, plan, group, buffers, claim_text)
        else:
            _write_ids(kernels, plan, group, group.id_map, buffers)


def _write_text(
    kernels: ModuleType,
    plan: DecodePlan,
    group: CodedColumns,
    buffers: OutputBuffers,
    claim_text: Callable[[Array, Array], None],
) -> None:
    first_buffers = plan.first_buffers[group.columns]
    num_values = buffers.records["length"][first_buffers + CODES]
    if group.text_type == pa.large_string():
        _concat_entries(kernels, group, first_buffers, buffers)  # only to check for UTF-8
    _allocate(plan, buffers, first_buffers + TEXT_OFFSETS, num_values, 8 * (num_values + 1))
    _allocate(plan, buffers, first_buffers + TEXT_NULLS, num_values, num_values)
    kernels.measure_text(first_buffers, buffers.records, group.keeps_nulls)

    text_bytes = buffers.records["length"][first_buffers + VALUES]
    claim_text(group.columns, text_bytes)
    _allocate(plan, buffers, first_buffers + VALUES, text_bytes, text_bytes)
    kernels.expand_text(first_buffers, buffers.records)


def _write_ids(
    kernels: ModuleType,
    plan: DecodePlan,
    group: CodedColumns,
    id_map: IdMap,
    buffers: OutputBuffers,
) -> None:
    """Map the entries to ids, and then look each code up among those."""
    first_buffers = plan.first_buffers[group.columns]
    num_values = buffers.records["length"][first_buffers + CODES]
    entries, first_entries = _concat_entries(kernels, group, first_buffers, buffers)
    min_ids = np.zeros(len(first_buffers), np.int64)
    with timing("transform"):
        ids = id_map.map_entries(entries)
        _allocate(plan, buffers, first_buffers + VALUES, num_values, 8 * num_values)
        kernels.take_ids(
            first_buffers, buffers.records, first_entries, address_of(ids), id_map.may_fail, min_ids
        )
    failed = group.columns[min_ids < 0]
    if len(failed):
        raise FallBackToArrow(dict.fromkeys(failed.tolist(), "it has a value that has no id"))


def _allocate(
    plan: DecodePlan, buffers: OutputBuffers, indices: Array, lengths: Array, sizes: Array
) -> None:
    """Give some buffers their `lengths` in items, and new memory of `sizes` in bytes."""
    buffers.records["length"][indices] = lengths
    buffers.allocate(indices, sizes, plan.arenas_of(indices))


def _concat_entries(
    kernels: ModuleType, group: CodedColumns, first_buffers: Array, buffers: OutputBuffers
) -> tuple[Array, Array]:
    """Return all the group's entries, and the index of each column's first among them.

    The entries are int64, or an Arrow array of text that has been checked.
    """
    lengths = buffers.records["length"]
    entry_bounds = np.append(0, lengths[first_buffers + ENTRIES].cumsum())
    first_entries = entry_bounds[:-1]
    num_entries = int(entry_bounds[-1])
    is_text = group.text_type is not None

    # These are the entries themselves, or else the offsets of their text.
    num_words = num_entries + 1 if is_text else num_entries
    words = np.frombuffer(memory.allocate_buffer(8 * (num_entries + 1)), np.int64, num_words)
    text = memory.allocate_buffer(int(lengths[first_buffers + ENTRY_BYTES].sum()))
    kernels.concat_entries(first_buffers, buffers.records, is_text, words, text.address)
    if not is_text:
        return words, first_entries

    null_entries = first_entries[group.keeps_nulls > 0]
    validity = _validity_bitmap(num_entries, null_entries)
    arrow_buffers = [pa.py_buffer(validity), pa.py_buffer(words), text]
    entries = pa.Array.from_buffers(group.text_type, num_entries, arrow_buffers, len(null_entries))
    if group.text_type == pa.large_string():
        text_bytes = np.frombuffer(text, np.uint8, words[-1])
        if not _is_utf8(entries, text_bytes):
            reason = "some text beside it or in it is not UTF-8"
            raise FallBackToArrow(dict.fromkeys(group.columns.tolist(), reason))
    return entries, first_entries


def _validity_bitmap(length: int, null_indices: Array) -> Array:
    """Return Arrow's bitmap for an array that is null only at these distinct indices."""
    bitmap = np.full(length // 8 + 1, 0xFF, np.uint8)
    bits = (1 << (null_indices % 8)).astype(np.uint8)
    np.subtract.at(bitmap, null_indices // 8, bits)
    return bitmap


def _is_utf8(entries: pa.Array, text_bytes: Array) -> bool:
    if text_bytes.max(initial=0) < 0x80:  # it is all ASCII
        return True
    try:
        entries.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
