"""From the entries and codes of decoded columns to ids or text. No Python string is made."""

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
from gpuloader._sources.parquet.decoder.plan import CodedColumns, DecodePlan, FallBackToArrow
from gpuloader._table import Array


def finish_coded_columns(
    kernels: ModuleType,
    plan: DecodePlan,
    buffers: Array,
    owners: Array,
    expect_text: Callable[[Array, Array], None],
) -> None:
    """Give them the buffers that their arrays are made of.

    `expect_text` is told the columns and their bytes of text, before there is room made for those.
    """

    def reserve(indices: Array, lengths: Array, sizes: Array) -> None:
        buffers["length"][indices] = lengths
        buffers["address"][indices], owners[indices] = memory.many_buffers(
            sizes, plan.arenas_of(indices)
        )

    for coded in plan.coded:
        firsts = plan.first_buffers[coded.columns]
        counts = buffers["length"][firsts + CODES]
        first_entries = np.append(0, buffers["length"][firsts + ENTRIES].cumsum())
        if coded.id_map is None:
            if coded.text_type == pa.large_string():
                _pack_entries(kernels, coded, firsts, first_entries, buffers)  # for its check
            reserve(firsts + TEXT_OFFSETS, counts, 8 * (counts + 1))
            reserve(firsts + TEXT_NULLS, counts, counts)
            kernels.measure_text(firsts, buffers, coded.keeps_nulls)
            text_bytes = buffers["length"][firsts + VALUES]
            expect_text(coded.columns, text_bytes)
            reserve(firsts + VALUES, text_bytes, text_bytes)
            kernels.expand_text(firsts, buffers)
            continue

        entries = _pack_entries(kernels, coded, firsts, first_entries, buffers)
        with timing("transform"):
            ids, lowest = coded.id_map.of_entries(entries), np.zeros(len(firsts), np.int64)
            reserve(firsts + VALUES, counts, 8 * counts)
            kernels.take_ids(
                firsts, buffers, first_entries, address_of(ids), coded.id_map.may_fail, lowest
            )
        if len(failed := coded.columns[lowest < 0]):
            raise FallBackToArrow(dict.fromkeys(failed.tolist(), "it has a value that has no id"))


def _pack_entries(
    kernels: ModuleType, coded: CodedColumns, firsts: Array, first_entries: Array, buffers: Array
) -> Array:
    """All the columns' entries: int64, or an Arrow array of text that has been checked."""
    count, is_text = int(first_entries[-1]), coded.text_type is not None
    words = np.frombuffer(memory.one_buffer(8 * (count + 1)), np.int64, count + is_text)
    text = memory.one_buffer(int(buffers["length"][firsts + ENTRY_BYTES].sum()))
    kernels.pack_entries(firsts, buffers, is_text, words, text.address)
    if not is_text:
        return words

    is_valid = np.full(count // 8 + 1, 255, np.uint8)
    nulls = first_entries[:-1][coded.keeps_nulls > 0]
    np.subtract.at(is_valid, nulls // 8, (1 << nulls % 8).astype(np.uint8))
    parts = [pa.py_buffer(is_valid), pa.py_buffer(words), text]
    entries = pa.Array.from_buffers(coded.text_type, count, parts, len(nulls))
    if coded.text_type == pa.large_string() and not _is_utf8(
        entries, np.frombuffer(text, np.uint8, words[-1])
    ):
        raise FallBackToArrow(
            dict.fromkeys(coded.columns.tolist(), "some text beside it or in it is not UTF-8")
        )
    return entries


def _is_utf8(entries: pa.Array, data: Array) -> bool:
    try:
        if data.max(initial=0) >= 128:
            entries.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
