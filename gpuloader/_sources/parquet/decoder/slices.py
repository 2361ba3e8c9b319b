"""Decoding slices from anywhere in a local row group, by reading only the pages that they need.

    column-chunk := dictionary-page? data-page*

The row group's **page table** tells which pages those are. It is an array of `PAGE_LOCATION`, by
column and then in the order of the file. A page's header counts its values; the rows of lists are
counted from their repetition levels.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.stats import timing
from gpuloader._kernels.parquet.records import (
    DAMAGED,
    DICTIONARY_PAGE,
    MAX_HEADER_BYTES,
    PAGE,
    PAGE_LOCATION,
    PLAIN_DICTIONARY,
    RANGE,
    RLE_DICTIONARY,
    SCRATCH,
    UNCOMPRESSED,
)
from gpuloader._sources.parquet.decoder import memory
from gpuloader._sources.parquet.decoder.base import ROUND_BYTES, BaseDecoder
from gpuloader._sources.parquet.decoder.dictionaries import KeptDictionaries
from gpuloader._sources.parquet.decoder.memory import OutputBuffers
from gpuloader._sources.parquet.decoder.plan import DecodePlan
from gpuloader._sources.parquet.decoder.reading import DamagedPagesError, RowGroupInput
from gpuloader._sources.parquet.footers import ParquetFile
from gpuloader._table import Array
from gpuloader._table.arena import ArenaTable

_LIKELY_PAGES_PER_CHUNK = 64
# The prefix of a page that should hold its header and its repetition levels.
_LEVELS_PER_BYTE = 4  # a level seldom takes more than two bits
_SPARE_PREFIX_BYTES = 1024


class _LoadedPages(NamedTuple):
    """Some columns' chunks, pages of theirs, and the buffers that keep those pages' bytes alive."""

    chunks: Array
    pages: Array
    owners: list[pa.Buffer]


class SliceDecoder(BaseDecoder):
    """A decoder of any slices of one row group.

    It keeps nothing between calls. The caller should keep the page table, and the row group's
    dictionaries too where there is room. With one row group, a chunk's index is its column's.
    """

    def __init__(
        self, kernels: ModuleType, plan: DecodePlan, file: ParquetFile, row_group: int
    ) -> None:
        super().__init__(kernels, plan, [RowGroupInput(file, row_group, None)])
        self._column_order = np.arange(len(plan.selected))  # that of the page table

    def page_table(self) -> Array:
        """Make the row group's page table."""
        table, chunks = self._locate_pages()
        is_data = table["type"] != DICTIONARY_PAGE
        num_values = np.where(is_data, table["num_values"], 0)
        table["first_value"] = _sums_before(num_values, table["chunk"])

        # Where all rows have equally many values, the headers tell the rows.
        values_per_row = self._values_per_row()[table["chunk"]]
        needs_levels = is_data & (values_per_row == 0)
        values_per_row = np.maximum(values_per_row, 1)
        first_rows = _divide_rounding_up(table["first_value"], values_per_row)
        stop_rows = _divide_rounding_up(table["first_value"] + num_values, values_per_row)
        table["num_rows"] = stop_rows - first_rows
        table["continues_row"] = table["first_value"] % values_per_row > 0

        uncounted = self._count_rows_from_prefixes(table, np.flatnonzero(needs_levels))
        self._count_rows_from_whole_pages(table, uncounted, chunks["status"])
        table["first_row"] = _sums_before(table["num_rows"], table["chunk"])

        rows_by_chunk = np.bincount(table["chunk"], table["num_rows"], len(chunks))
        chunks["status"][rows_by_chunk != chunks["num_rows"]] = DAMAGED
        continues_no_row = (table["continues_row"] != 0) & (table["first_row"] == 0)
        chunks["status"][table["chunk"][continues_no_row]] = DAMAGED
        self._require_decoded(chunks["status"])
        return table

    def decode_slices(
        self,
        table: Array,
        starts: Sequence[int],
        stops: Sequence[int],
        dictionaries: KeptDictionaries | None = None,
    ) -> ArenaTable:
        """Return rows `starts[i]` to `stops[i]`, end to end, given the page `table`.

        The slices must rise, and none may overlap another.
        """
        self._dictionaries = dictionaries
        self._slices = np.array([starts, stops], np.int64).T.copy()
        num_rows = sum(stops) - sum(starts)

        # The rows that each page has any values of. `continues_row` is 0 or 1.
        first_rows = table["first_row"] - table["continues_row"]
        stop_rows = table["first_row"] + table["num_rows"]
        self._wanted_pages = self._select_pages(table, first_rows, stop_rows)

        # Only pages that are wanted whole count as excess: no smaller slice would spare the others.
        whole_bytes = self._bytes_of_whole_pages(table, first_rows, stop_rows)
        expected_bytes = self._page_bytes[:, 0] * (num_rows / self._num_rows[0])
        self._excess_page_bytes = whole_bytes - expected_bytes

        # The kernels take the rows from `_slices`. This range only sizes the buffers.
        buffers = self._decode_buffers([0], [num_rows])
        return self._to_table(buffers, num_rows)

    def _select_pages(self, table: Array, first_rows: Array, stop_rows: Array) -> Array:
        """Return the locations of the pages that the slices need, each with its `num_slices`."""
        starts, stops = self._slices.T
        started_by_its_end = starts.searchsorted(stop_rows)
        ended_by_its_start = stops.searchsorted(first_rows, "right")
        num_slices: Array = started_by_its_end - ended_by_its_start

        # A writer gives its dictionary up once that has grown large, so many slices need none.
        is_dictionary = table["type"] == DICTIONARY_PAGE
        is_indexed = (table["encoding"] == RLE_DICTIONARY) | (table["encoding"] == PLAIN_DICTIONARY)
        uses_dictionary = is_indexed & ~is_dictionary & (num_slices > 0)
        needs_dictionary = self._column_mask(table["chunk"][uses_dictionary])
        num_slices[is_dictionary] = needs_dictionary[table["chunk"][is_dictionary]]

        is_wanted = num_slices > 0
        locations = table.compress(is_wanted)
        locations["num_slices"] = num_slices[is_wanted]
        return locations

    def _bytes_of_whole_pages(self, table: Array, first_rows: Array, stop_rows: Array) -> Array:
        """Return, by column, the uncompressed size of the data pages that lie inside a slice."""
        starts, stops = self._slices.T
        # Only the last slice that starts no later than a page can hold it.
        candidates = np.maximum(starts.searchsorted(first_rows, "right") - 1, 0)
        is_inside = (starts[candidates] <= first_rows) & (stop_rows <= stops[candidates])
        is_data = table["type"] != DICTIONARY_PAGE
        sizes = np.where(is_inside & is_data, table["uncompressed_size"], 0)
        return np.bincount(table["chunk"], sizes, len(self._chunks))

    def _work_bytes_by_column(self, row_fractions: Array) -> Array:
        locations = self._wanted_pages
        sizes = np.where(self._is_kept(locations), 0, locations["uncompressed_size"])
        page_bytes = np.bincount(locations["chunk"], sizes, len(self._chunks))
        return np.maximum(super()._work_bytes_by_column(row_fractions), page_bytes)

    def _decode_round(self, columns: Array, growth: Array, buffers: OutputBuffers) -> Array:
        is_in_round = self._column_mask(columns)[self._wanted_pages["chunk"]]
        locations = self._wanted_pages.compress(is_in_round)
        self._claim_excess(columns, self._excess_page_bytes[columns])
        loaded = self._load_pages_with_kept_dictionaries(columns, locations)
        return self._decode_pages(columns, growth, loaded.chunks, loaded.pages, buffers)

    def _load_pages_with_kept_dictionaries(self, columns: Array, locations: Array) -> _LoadedPages:
        """Load pages, without reading a kept dictionary again, and keep those that are read."""
        dictionaries = self._dictionaries
        if dictionaries is None:
            return self._load_pages(columns, locations)
        is_kept = self._is_kept(locations)
        chunks, pages, owners = self._load_pages(columns, locations.compress(~is_kept))
        dictionaries.keep(self._kernels, columns, chunks, pages)
        needs_kept_dictionary = self._column_mask(locations["chunk"][is_kept])[columns]
        pages = dictionaries.insert_into(columns, needs_kept_dictionary, chunks, pages)
        return _LoadedPages(chunks, pages, owners)

    def _load_pages(self, columns: Array, locations: Array) -> _LoadedPages:
        """Read, check and decompress the pages at `locations`, which belong to these columns."""
        sizes = locations["size"]
        positions = locations["position"]
        total_size = int(sizes.sum())
        offsets = sizes.cumsum() - sizes

        # Pages that are neighbours in the file are read as one range.
        follows_gap = positions[1:] != (positions + sizes)[:-1]
        first_of_range = np.flatnonzero(np.append(True, follows_gap))
        ranges = memory.allocate_records(len(first_of_range), RANGE)
        ranges["path"] = self._reader.paths[0]
        ranges["position"] = positions[first_of_range]
        ranges["size"] = np.add.reduceat(sizes, first_of_range)
        ranges["out"] = offsets[first_of_range]
        data = self._reader.read(ranges, total_size)
        locations["address"] = data.address + offsets

        chunks = self._chunks[:, 0].take(columns)
        chunks["first_page"] = locations["chunk"].searchsorted(columns)
        chunks["stop_page"] = locations["chunk"].searchsorted(columns, "right")
        pages = memory.allocate_records(len(locations), PAGE)
        pages["codec"] = UNCOMPRESSED  # for those that `parse_pages` does not reach
        self._kernels.parse_pages(chunks, self._leaves, locations, pages)
        body_owners = self._reader.decompress(chunks, pages, data, total_size)
        return _LoadedPages(chunks, pages, [data, *body_owners])

    def _is_kept(self, locations: Array) -> Array:
        """Return, for each location, whether it is a dictionary that has been kept."""
        if self._dictionaries is None:
            return np.zeros(len(locations), bool)
        return (locations["type"] == DICTIONARY_PAGE) & self._dictionaries.has(locations["chunk"])

    def _column_mask(self, columns: Array) -> Array:
        """Return, for each column, whether it is one of these. `np.isin` takes far longer."""
        mask = np.zeros(len(self._chunks), bool)
        mask[columns] = True
        return mask

    def _locate_pages(self) -> tuple[Array, Array]:
        """Return a page table that lacks its rows, and a copy of the chunks with their statuses."""
        chunks = self._chunks[:, 0].copy()
        path = int(self._reader.paths[0])
        header_buffer = memory.allocate_buffer(MAX_HEADER_BYTES)
        scratch_pages = np.zeros(1, PAGE)
        max_pages = _LIKELY_PAGES_PER_CHUNK * len(chunks)
        while True:
            table = memory.allocate_records(max_pages, PAGE_LOCATION)
            num_pages = self._kernels.locate_pages(
                chunks, self._leaves, path, header_buffer.address, scratch_pages, table
            )
            if num_pages >= 0:
                self._require_decoded(chunks["status"])
                return table[:num_pages].copy(), chunks
            max_pages *= 8

    def _values_per_row(self) -> Array:
        """Return, by column, how many values every row has, or 0 if only its levels can tell."""
        leaves = self._leaves
        chunks = self._chunks[:, 0]
        values_per_row = np.where(leaves["max_rep_level"] == 0, 1, 0)
        lists = np.flatnonzero(leaves["max_rep_level"] == 1)
        list_sizes = self._levels["list_size"][leaves["first_level"][lists]]
        # A null list has one value, so the total shows that there is none.
        are_all_full = chunks["num_values"][lists] == chunks["num_rows"][lists] * list_sizes
        values_per_row[lists] = np.where(are_all_full, list_sizes, 0)
        return values_per_row

    def _count_rows_from_prefixes(self, table: Array, page_indices: Array) -> Array:
        """Count these pages' rows from their first bytes, since levels come before values.

        Returns the indices of those pages that must be read whole instead.
        """
        if not len(page_indices):
            return page_indices
        locations = table[page_indices]
        prefix_sizes = locations["num_values"] // _LEVELS_PER_BYTE + _SPARE_PREFIX_BYTES
        locations["size"] = np.minimum(locations["size"], prefix_sizes)
        max_size = int(locations["size"].max())
        data = memory.allocate_buffer(max_size)
        scratch, _scratch_owner = self._allocate_counting_scratch(locations, max_size)
        chunks = self._chunks[:, 0].copy()
        path = int(self._reader.paths[0])
        scratch_pages = np.zeros(1, PAGE)
        with timing("read"):
            self._kernels.count_rows_from_prefixes(
                chunks, self._leaves, path, data.address, scratch_pages, locations, scratch
            )
        for field in ("num_rows", "continues_row"):
            table[field][page_indices] = locations[field]
        return page_indices[locations["num_rows"] < 0]

    def _count_rows_from_whole_pages(
        self, table: Array, page_indices: Array, statuses: Array
    ) -> None:
        """Count these pages' rows, a round's worth at a time, and note failures in `statuses`."""
        if not len(page_indices):
            return
        round_of_page = table["uncompressed_size"][page_indices].cumsum() // ROUND_BYTES
        round_starts = np.flatnonzero(np.diff(round_of_page)) + 1
        for round_indices in np.split(page_indices, round_starts):
            locations = table[round_indices]
            columns = np.unique(locations["chunk"])
            try:
                loaded = self._load_pages(columns, locations)
            except DamagedPagesError:
                statuses[columns] = DAMAGED
                continue
            max_size = locations["uncompressed_size"].max()
            scratch, _scratch_owner = self._allocate_counting_scratch(locations, max_size)
            self._kernels.count_rows(loaded.chunks, self._leaves, loaded.pages, locations, scratch)
            table[round_indices] = locations
            statuses[columns] = np.maximum(statuses[columns], loaded.chunks["status"])

    def _allocate_counting_scratch(
        self, locations: Array, page_bytes: int
    ) -> tuple[Array, pa.Buffer]:
        """Return a `SCRATCH` record for counting these pages' rows, and the buffer behind it."""
        max_values = locations["num_values"].max()
        sizes = np.zeros(1, SCRATCH)
        sizes["page"] = page_bytes
        sizes["rep_levels"] = max_values
        sizes["row_starts"] = 8 * min(max_values, self._num_rows[0])
        addresses, owner = memory.allocate_jointly(sizes.view(np.int64))
        return addresses.view(SCRATCH), owner


def _sums_before(counts: Array, groups: Array) -> Array:
    """Return, for each count, the sum of the earlier ones in its group. `groups` is sorted."""
    sums = counts.cumsum() - counts
    group_starts = groups.searchsorted(groups)
    return sums - sums[group_starts]


def _divide_rounding_up(dividends: Array, divisors: Array) -> Array:
    return -(-dividends // divisors)
