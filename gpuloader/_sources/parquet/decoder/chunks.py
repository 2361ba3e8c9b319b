"""Decoding row groups from their start, with a cursor in each column chunk.

    column-chunk := dictionary-page? data-page*

A footer says only where a chunk starts and stops. So the decoder estimates how many bytes hold the
wanted rows, reads those, and finds the pages in them. Between two slices of a row group it keeps
each chunk's dictionary and its **open page**, which is the one that the last slice ended in.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType

import numpy as np

from gpuloader._kernels.parquet.records import (
    CHUNK,
    CODES,
    KEPT_DICTIONARY,
    KEPT_OPEN_PAGE,
    KEPT_PAGES_PER_CHUNK,
    NEEDS_MORE_PAGES,
    NO_PAGE,
    OK,
    PAGE,
    RANGE,
    VALUES,
)
from gpuloader._sources.parquet.decoder import memory
from gpuloader._sources.parquet.decoder.base import BaseDecoder
from gpuloader._sources.parquet.decoder.memory import OutputBuffers
from gpuloader._sources.parquet.decoder.plan import DecodePlan, FallBackToArrow
from gpuloader._sources.parquet.decoder.reading import RowGroupInput, copy_pages
from gpuloader._table import Array
from gpuloader._table.arena import ArenaTable

SPARE_BYTES = 1 << 16  # read beyond an estimate, until a larger page has been seen
_TYPICAL_PAGE_VALUES = 1 << 13
_MIN_PAGES_PER_CHUNK = 4  # to make room for

# Each slice goes over its dictionary and its first page anew, where Arrow can pause in a page.
_MAX_WASTE_RATIO = 8
_FREE_WASTE_BYTES = 1 << 20
_MIN_USUAL_WEIGHT = 0.5

# The field of a chunk that names the page for each slot.
_KEPT_PAGE_FIELDS = {KEPT_DICTIONARY: "dictionary_page", KEPT_OPEN_PAGE: "open_page"}


class ChunkDecoder(BaseDecoder):
    """A decoder of one slice of each row group, or of many slices of a single one, in order."""

    def __init__(
        self, kernels: ModuleType, plan: DecodePlan, row_groups: Sequence[RowGroupInput]
    ) -> None:
        super().__init__(kernels, plan, row_groups)
        self._chunks["spare_bytes"] = SPARE_BYTES
        self._chunks["margin"] = 1
        self._more_may_follow = False
        self._was_wasteful = np.zeros(len(plan.selected), bool)
        kept_shape = (*self._chunks.shape, KEPT_PAGES_PER_CHUNK)  # by column, row group and slot
        self._kept_pages = np.zeros(kept_shape, PAGE)
        self._kept_owners = np.empty(kept_shape, object)

    def decode(
        self, starts: Sequence[int], stops: Sequence[int], more_may_follow: bool = False
    ) -> ArenaTable:
        """Return rows `starts[i]` to `stops[i]` of each row group, end to end.

        Another slice may follow only if `more_may_follow` is true, which needs a single row group.
        """
        self._more_may_follow = more_may_follow
        buffers = self._decode_buffers(starts, stops)
        if more_may_follow:
            lengths = buffers.records["length"]
            first_buffers = self._plan.first_buffers
            self._latest_num_values = np.maximum(
                lengths[first_buffers + VALUES], lengths[first_buffers + CODES]
            )
        return self._to_table(buffers, sum(stops) - sum(starts))

    def skip_to(self, row: int) -> None:
        """Move on in a single row group. It reads the bytes between, but decodes no values."""
        self._more_may_follow = True
        self._decode_buffers([row], [row])

    def release_bytes(self) -> None:
        """Let a single remote row group's reader drop what the cursors have passed."""
        remote = self._row_groups[0].remote
        if remote:
            chunks = self._chunks[:, 0]
            remote.release(chunks["position"], chunks["stop_position"])

    def require_small_pages(self, slice_rows: int) -> None:
        """Raise `FallBackToArrow` for columns whose kept pages are far larger than a slice.

        Call it for a single row group, after a slice of this size and before many more.

        A page may also be large because a few of its lists are long. Arrow would decode those
        without weighing them first, so only slices of the usual weight count, and two in a row.
        """
        chunks = self._chunks[:, 0]
        row_fraction = slice_rows / self._num_rows[0]
        # A column's weight is 1 if the latest slice had as many values as the average one.
        average_values = chunks["num_values"] * row_fraction
        weights = (self._latest_num_values + slice_rows) / (average_values + slice_rows)
        useful_bytes = self._work_bytes[:, 0].sum() * row_fraction * np.maximum(weights, 1)

        is_kept = np.stack([chunks["dictionary_page"], chunks["open_page"]], axis=1) != NO_PAGE
        wasted_bytes = self._kept_pages["uncompressed_size"][:, 0].sum(axis=1, where=is_kept)
        max_wasted_bytes = _MAX_WASTE_RATIO * useful_bytes + _FREE_WASTE_BYTES
        is_wasteful = (wasted_bytes > max_wasted_bytes) & (weights >= _MIN_USUAL_WEIGHT)

        wasteful_twice = np.flatnonzero(is_wasteful & self._was_wasteful)
        self._was_wasteful = is_wasteful
        if len(wasteful_twice):
            reason = "its pages are far larger than the pieces that buffer_bytes allows"
            raise FallBackToArrow(dict.fromkeys(wasteful_twice.tolist(), reason))

    def _decode_round(self, columns: Array, growth: Array, buffers: OutputBuffers) -> Array:
        # The round works on copies, so that a column which fails can start again.
        chunks = self._chunks.take(columns, axis=0).reshape(-1)
        kept_pages = self._kept_pages.take(columns, axis=0)
        kept_owners = self._kept_owners[columns]
        is_reading_more = (chunks["margin"] > 1).any()

        ranges = memory.allocate_records(len(chunks), RANGE)
        num_ranges, size, num_values = self._kernels.plan_reads(chunks, self._reader.paths, ranges)
        if is_reading_more:
            self._claim_excess(columns, size / len(columns))
        data = self._reader.read(ranges[:num_ranges], size)
        chunks["data"] += data.address

        chunks, pages = self._find_pages(chunks, kept_pages.reshape(-1), num_values)
        if is_reading_more:
            self._claim_excess(columns, chunks["found_bytes"].sum() / len(columns))
        _body_owners = self._reader.decompress(chunks, pages, data, size)
        if self._more_may_follow:  # before decoding, so that snappy is undone only once
            self._keep_pages(chunks, pages, kept_pages, kept_owners)

        statuses = self._decode_pages(columns, growth, chunks, pages, buffers)
        is_done = statuses == OK
        if self._more_may_follow:
            # Only decoding tells which page of lists is the open one.
            self._keep_pages(chunks, pages, kept_pages, kept_owners)
            self._save_cursors(
                columns[is_done], chunks[is_done], kept_pages[is_done], kept_owners[is_done]
            )
        if not is_done.all():
            lacks_pages = statuses == NEEDS_MORE_PAGES
            missing_bytes = chunks["missing_bytes"].reshape(len(columns), -1)
            self._read_more_next_time(columns[lacks_pages], missing_bytes[lacks_pages])
        return statuses

    def _find_pages(self, chunks: Array, kept_pages: Array, num_values: int) -> tuple[Array, Array]:
        """Return an updated copy of the chunks, and their pages."""
        max_pages = _MIN_PAGES_PER_CHUNK * len(chunks) + num_values // _TYPICAL_PAGE_VALUES
        while True:
            updated = chunks.view(np.int64).copy().view(CHUNK)  # records are slower to copy
            pages = memory.allocate_records(max_pages, PAGE)
            num_pages = self._kernels.find_pages(updated, kept_pages, self._leaves, pages)
            if num_pages >= 0:
                return updated, pages[:num_pages]
            max_pages *= 8

    def _keep_pages(
        self, chunks: Array, pages: Array, kept_pages: Array, kept_owners: Array
    ) -> None:
        """Move the chunks' dictionaries and open pages to buffers that outlive this slice."""
        # Dictionaries get a buffer of their own, since they are kept for longer.
        for slot, field in _KEPT_PAGE_FIELDS.items():
            page_indices = chunks[field]
            with_page = (page_indices != NO_PAGE).nonzero()[0]
            with_new_page = with_page[pages["is_kept"][page_indices[with_page]] == 0]
            if len(with_new_page):
                new_indices = page_indices[with_new_page]
                copies, owner = copy_pages(self._kernels, pages, new_indices)
                pages[new_indices] = copies
                kept_pages[with_new_page, 0, slot] = copies
                # Unwrapped, NumPy would take the buffer for a sequence of bytes.
                kept_owners[with_new_page, 0, slot] = np.fromiter([owner], object)

    def _save_cursors(
        self, columns: Array, chunks: Array, kept_pages: Array, kept_owners: Array
    ) -> None:
        """Store the state that these columns' next slice starts from."""
        chunks["margin"] = 1
        chunks["spare_bytes"] = np.maximum(chunks["largest_page_bytes"], SPARE_BYTES)
        chunks["has_dictionary"] = chunks["dictionary_page"] != NO_PAGE
        open_values = kept_pages["num_values"][:, 0, KEPT_OPEN_PAGE]
        chunks["open_values"] = np.where(chunks["open_page"] != NO_PAGE, open_values, 0)
        self._chunks[columns, 0] = chunks
        self._kept_pages[columns] = kept_pages
        self._kept_owners[columns] = kept_owners

    def _read_more_next_time(self, columns: Array, missing_bytes: Array) -> None:
        """Double these columns' spare bytes, or add what their last page lacked if that is more."""
        spare_bytes = self._chunks["spare_bytes"]
        spare_bytes[columns] += np.maximum(spare_bytes[columns], missing_bytes)
