"""What both decoders do: share columns out in rounds, size their buffers, and make the table.

    row-group    := column-chunk*           one for each leaf of the schema
    column-chunk := dictionary-page? data-page*

A **round** is some columns that one thread reads and decodes together. How much to read and to
allocate is often a guess, and a column for which that falls short is decoded again with more.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from gpuloader._base.allowance import current_claim
from gpuloader._base.stats import current_clock, timing
from gpuloader._base.workers import idle_workers, run_with_helpers
from gpuloader._kernels.parquet.records import (
    BUFFER,
    CHUNK,
    COLUMN,
    DAMAGED,
    NEEDS_MORE_PAGES,
    NEEDS_MORE_ROOM,
    OK,
    SCRATCH,
    UNKNOWN_ENCODING,
    VALUE_DOES_NOT_FIT,
)
from gpuloader._sources.parquet.decoder import memory
from gpuloader._sources.parquet.decoder.coded import finish_coded_columns
from gpuloader._sources.parquet.decoder.memory import OutputBuffers
from gpuloader._sources.parquet.decoder.plan import DecodePlan, FallBackToArrow, concat_leaves
from gpuloader._sources.parquet.decoder.reading import DamagedPagesError, PageReader, RowGroupInput
from gpuloader._sources.parquet.thrift import ChunkMetadata
from gpuloader._table import Array
from gpuloader._table.arena import ArenaTable

# A round has about this many bytes of pages, or three times as many of values. That bounds the
# scratch space, and keeps buffers small enough for the allocator to use them again.
ROUND_BYTES = 8 << 20
_VALUE_BYTES_PER_PAGE_BYTE = 3
_MIN_ROUND_BYTES = 1 << 20
_MAX_ATTEMPTS = 16

_REASONS = {
    DAMAGED: "its pages are damaged or unusual",
    UNKNOWN_ENCODING: "its pages have an unusual encoding",
    VALUE_DOES_NOT_FIT: "it has a null or a value that its type may not hold",
}


class BaseDecoder(ABC):
    """A decoder of a plan's columns in some row groups. A subclass finds and reads the pages.

    It raises `FallBackToArrow` for the columns that it cannot decode, and is then of no more use.
    An argument named `columns` has indices of the plan's columns.
    """

    def __init__(
        self, kernels: ModuleType, plan: DecodePlan, row_groups: Sequence[RowGroupInput]
    ) -> None:
        self._kernels = kernels
        self._plan = plan
        self._row_groups = row_groups
        num_columns = len(plan.selected)

        file_schemas = [source.file.layout for source in row_groups]
        leaves_by_schema = {schema: plan.leaves_in(schema) for schema in file_schemas}
        self._leaves, self._levels = concat_leaves(list(leaves_by_schema.values()))
        self._shared_offsets = leaves_by_schema[file_schemas[0]].shared_offsets
        first_leaves = {schema: num_columns * i for i, schema in enumerate(leaves_by_schema)}

        by_row_group = [
            file.chunk_table[:, index, leaves_by_schema[file.layout].slots]
            for file, index, _ in row_groups
        ]
        # Each field of `metadata`, and `_chunks` too, goes by column and row group.
        metadata = ChunkMetadata(*np.array(by_row_group).transpose(1, 2, 0))
        self._reader = PageReader(kernels, row_groups, metadata.codec)
        self._num_rows = np.array([file.rows[index] for file, index, _ in row_groups])
        self._chunks = np.zeros((num_columns, len(row_groups)), CHUNK)
        self._chunks["leaf"] = np.add.outer(
            np.arange(num_columns), [first_leaves[schema] for schema in file_schemas]
        )
        self._chunks["codec"] = metadata.codec
        self._chunks["num_rows"] = self._num_rows
        self._chunks["num_values"] = metadata.values
        self._chunks["position"] = metadata.start
        self._chunks["stop_position"] = metadata.stop

        self._page_bytes = np.maximum(metadata.page_bytes, metadata.stop - metadata.start)
        value_bytes = metadata.values * self._leaves["target_width"][:num_columns, None]
        # What each whole chunk counts for in a round.
        self._work_bytes = np.maximum(self._page_bytes, value_bytes // _VALUE_BYTES_PER_PAGE_BYTE)
        self._text_bytes = metadata.text_bytes
        # In the file's order, neighbouring chunks are read together.
        self._column_order = metadata.start[:, 0].argsort()
        self._slices = np.zeros((0, 2), np.int64)  # the argument of `decode_columns`

    @abstractmethod
    def _decode_round(self, columns: Array, growth: Array, buffers: OutputBuffers) -> Array:
        """Read these columns' pages, decode them with `_decode_pages`, and return their statuses.

        It may raise `DamagedPagesError`. `growth` has the factor of each of the plan's columns.
        """

    def _work_bytes_by_column(self, row_fractions: Array) -> Array:
        """Return what each column counts for in a round, given a fraction of each row group."""
        return self._work_bytes @ row_fractions

    def _decode_buffers(self, starts: Sequence[int], stops: Sequence[int]) -> OutputBuffers:
        """Decode rows `starts[i]` to `stops[i]` of each row group into new buffers."""
        num_columns = len(self._chunks)
        num_buffers = self._plan.num_buffers
        self._chunks["start_row"] = starts
        self._chunks["stop_row"] = stops
        self._row_fractions = np.subtract(stops, starts) / self._num_rows
        work_bytes = self._work_bytes_by_column(self._row_fractions)
        buffers = OutputBuffers(np.zeros(num_buffers, BUFFER), np.empty(num_buffers, object))
        statuses = np.zeros(num_columns, np.int64)
        growth = np.ones(num_columns, np.int64)

        # These belong to the calling thread, and rounds may run on others.
        clock = current_clock()
        self._claim = current_claim()
        self._excess_bytes = np.zeros(num_columns)

        def decode_round(columns: Array) -> None:
            with timing("decode", clock):
                try:
                    statuses[columns] = self._decode_round(columns, growth, buffers)
                except DamagedPagesError:
                    statuses[columns] = DAMAGED

        pending = self._column_order
        for _ in range(_MAX_ATTEMPTS):
            # A remote reader serves one thread at a time.
            helpers = idle_workers() if self._reader.is_local else 0
            run_with_helpers(
                decode_round, _split_into_rounds(pending, work_bytes, helpers + 1), helpers
            )
            worst_status = statuses.max()
            if worst_status == OK or worst_status >= DAMAGED:
                break
            pending = pending[statuses[pending] != OK]
            growth[statuses == NEEDS_MORE_ROOM] *= 4
            self._chunks["margin"][statuses == NEEDS_MORE_PAGES] *= 2
        self._require_decoded(statuses)
        return buffers

    def _decode_pages(
        self, columns: Array, growth: Array, chunks: Array, pages: Array, buffers: OutputBuffers
    ) -> Array:
        """Allocate these columns' buffers, decode their pages, and return their statuses."""
        plan = self._plan
        records = np.empty(len(columns), COLUMN)
        records["first_buffer"] = plan.first_buffers[columns]
        records["growth"] = growth[columns]
        chunk_bounds = np.arange(0, len(chunks) + 1, len(self._row_groups))
        records["first_chunk"] = chunk_bounds[:-1]
        records["stop_chunk"] = chunk_bounds[1:]
        arguments = records, chunks, pages, self._leaves, self._levels, buffers.records

        sizes = np.full(plan.num_buffers, -1)  # it stays -1 for a buffer that is not needed now
        scratch_sizes = np.zeros(1, SCRATCH)
        self._kernels.size_buffers(*arguments, sizes, scratch_sizes)
        if (growth[columns] > 1).any():
            column_bytes = np.add.reduceat(np.maximum(sizes, 0), plan.first_buffers)[columns]
            self._claim_excess(columns, column_bytes * (1 - 1 / growth[columns]))

        needed = (sizes >= 0).nonzero()[0]
        if len(needed):
            buffers.allocate(needed, sizes[needed], plan.arenas_of(needed))
            scratch, _scratch_owner = memory.allocate_jointly(scratch_sizes.view(np.int64))
            self._kernels.decode_columns(*arguments, self._slices, scratch.view(SCRATCH))
        return records["status"]

    def _to_table(self, buffers: OutputBuffers, num_rows: int) -> ArenaTable:
        """Check and finish the decoded buffers, and return the table that they make."""
        plan = self._plan
        if len(self._shared_offsets):
            unequal = self._kernels.find_unequal_offsets(self._shared_offsets, buffers.records)
            if unequal >= 0:
                raise FallBackToArrow(dict.fromkeys(plan.siblings_of(unequal), _REASONS[DAMAGED]))
        if plan.coded_groups:
            finish_coded_columns(self._kernels, plan, buffers, self._claim_text)
        arrays = buffers.records.take(plan.buffer_of_array)
        # A buffer of offsets has one more item than its `length`.
        lengths = arrays["length"] // plan.values_per_item + plan.layout.is_offsets
        owners = buffers.owners[plan.buffer_of_array]
        return ArenaTable(plan.layout, arrays["address"].copy(), lengths, owners, num_rows)

    def _claim_excess(self, columns: Array, excess_bytes: Array | float) -> None:
        """Claim, before allocating it, what these columns take beyond their footers' sizes."""
        self._excess_bytes[columns] = np.maximum(self._excess_bytes[columns], excess_bytes)
        self._claim(float(self._excess_bytes.sum()))

    def _claim_text(self, columns: Array, text_bytes: Array) -> None:
        expected_bytes = self._text_bytes[columns] @ self._row_fractions
        self._claim_excess(columns, text_bytes - expected_bytes)

    def _require_decoded(self, statuses: Array) -> None:
        """Raise an error if a file has changed, or else `FallBackToArrow` for failed columns."""
        # This comes after the reads, so that a change in the middle of them shows too.
        self._reader.require_unchanged()
        worst_status = statuses.max()
        if worst_status == OK:
            return
        # Beside a column that has failed for good, one that only needs another attempt is spared.
        has_failed = statuses >= min(worst_status, DAMAGED)
        reasons = {
            column: _REASONS.get(statuses[column], _REASONS[DAMAGED])
            for column in has_failed.nonzero()[0].tolist()
        }
        raise FallBackToArrow(reasons)


def _split_into_rounds(columns: Array, work_bytes: Array, num_threads: int) -> list[Array]:
    """Cut the columns into runs of about equal work, one for each thread if there is enough."""
    cumulative_bytes = work_bytes[columns].cumsum()
    total_bytes = float(cumulative_bytes[-1])
    useful_threads = min(num_threads, int(total_bytes // _MIN_ROUND_BYTES))
    num_rounds = max(math.ceil(total_bytes / ROUND_BYTES), useful_threads)
    if num_rounds < 2:
        return [columns]
    targets = np.arange(1, num_rounds) * (total_bytes / num_rounds)
    cuts = cumulative_bytes.searchsorted(targets) + 1
    return [run for run in np.split(columns, cuts) if len(run)]
