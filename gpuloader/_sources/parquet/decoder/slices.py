"""Decoding slices from anywhere in a local row group, by reading only the pages that they need."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType

import numpy as np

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
)
from gpuloader._sources.parquet.decoder import memory
from gpuloader._sources.parquet.decoder.chunks import (
    ROUND_BYTES,
    ChunkDecoder,
    DamagedPagesError,
    RowGroupBytes,
)
from gpuloader._sources.parquet.decoder.dictionaries import KeptDictionaries
from gpuloader._sources.parquet.decoder.plan import DecodePlan
from gpuloader._sources.parquet.footers import ParquetFile
from gpuloader._table import Array
from gpuloader._table.arena import ArenaTable

_LIKELY_PAGES = 64  # in a chunk


class SliceDecoder(ChunkDecoder):
    """It keeps nothing between calls. What is worth keeping is the row group's **page table**.

    That is an array of `PAGE_LOCATION`, by column and then in the order of the file. Its
    dictionaries are worth keeping too, where there is room.
    """

    def __init__(
        self, kernels: ModuleType, plan: DecodePlan, file: ParquetFile, row_group: int
    ) -> None:
        super().__init__(kernels, plan, [RowGroupBytes(file, row_group, None)])
        self._order = np.arange(len(plan.selected))

    def page_table(self) -> Array:
        """Headers tell the rows of most pages. For lists, the levels are counted."""
        table, chunks = self._locate_pages()
        is_data = table["type"] != DICTIONARY_PAGE
        values = table["num_values"] * is_data
        table["first_value"] = _sums_before(values, table["chunk"])

        sizes = self._list_sizes()[table["chunk"]]
        is_even, sizes = sizes > 0, np.maximum(sizes, 1)
        rows_before = -(-table["first_value"] // sizes)
        table["num_rows"] = -(-(table["first_value"] + values) // sizes) - rows_before
        table["continues_row"] = table["first_value"] % sizes > 0
        uncounted = self._count_rows_from_starts(table, np.flatnonzero(is_data & ~is_even))
        self._count_rows(table, uncounted, chunks["status"])

        table["first_row"] = _sums_before(table["num_rows"], table["chunk"])
        rows = np.bincount(table["chunk"], table["num_rows"], len(chunks))
        chunks["status"][rows != chunks["num_rows"]] = DAMAGED
        chunks["status"][table["chunk"][table["continues_row"] > table["first_row"]]] = DAMAGED
        self._require_decoded(chunks["status"])
        return table

    def decode_slices(
        self,
        table: Array,
        starts: Sequence[int],
        stops: Sequence[int],
        dictionaries: KeptDictionaries | None = None,
    ) -> ArenaTable:
        """Those rows, end to end. The slices must rise, and none may overlap another."""
        self._dictionaries = dictionaries
        self._slices = np.array([starts, stops], np.int64).T.copy()
        first_rows = table["first_row"] - table["continues_row"]
        stop_rows = table["first_row"] + table["num_rows"]
        slices = np.searchsorted(starts, stop_rows) - np.searchsorted(stops, first_rows, "right")

        # A writer gives its dictionary up once that has grown large, so many slices need none.
        is_dictionary = table["type"] == DICTIONARY_PAGE
        is_indexed = (table["encoding"] == RLE_DICTIONARY) | (table["encoding"] == PLAIN_DICTIONARY)
        needs_dictionary = self._mask_of(table["chunk"][is_indexed & ~is_dictionary & (slices > 0)])
        slices[is_dictionary] = needs_dictionary[table["chunk"][is_dictionary]]

        self._wanted = table.compress(slices > 0)
        self._wanted["slices"] = slices[slices > 0]
        rows = sum(stops) - sum(starts)

        # Only pages that are wanted whole count, since no smaller slice would spare the others.
        holder = np.maximum(np.searchsorted(starts, first_rows, "right") - 1, 0)
        is_inside = (self._slices[holder, 0] <= first_rows) & (stop_rows <= self._slices[holder, 1])
        inside = table["uncompressed_size"] * (is_inside & ~is_dictionary)
        expected = self._page_bytes[:, 0] * (rows / self._num_rows[0])
        self._excess_pages = np.bincount(table["chunk"], inside, len(expected)) - expected
        return self.decode([0], [rows])

    def _round_sizes(self, starts: Sequence[int], stops: Sequence[int]) -> Array:
        wanted = self._wanted
        sizes = wanted["uncompressed_size"] * ~self._is_kept(wanted)
        page_bytes = np.bincount(wanted["chunk"], sizes, len(self._chunks))
        return np.maximum(super()._round_sizes(starts, stops), page_bytes)

    def _decode_round(self, indices: Array, growth: Array, buffers: Array, owners: Array) -> Array:
        locations = self._wanted.compress(self._mask_of(indices)[self._wanted["chunk"]])
        self._expect(indices, self._excess_pages[indices])
        chunks, pages, _bytes = self._load_with_dictionaries(indices, locations)
        return self._fill_buffers(indices, growth, chunks, pages, buffers, owners)

    def _load_with_dictionaries(
        self, indices: Array, locations: Array
    ) -> tuple[Array, Array, object]:
        """As `_load`, but a dictionary that has been kept is not read again."""
        dictionaries = self._dictionaries
        if dictionaries is None:
            return self._load(indices, locations)
        is_kept = self._is_kept(locations)
        chunks, pages, owners = self._load(indices, locations.compress(~is_kept))
        dictionaries.keep(self._kernels, indices, chunks, pages)
        is_wanted = self._mask_of(locations["chunk"][is_kept])[indices]
        return chunks, dictionaries.restore(indices, is_wanted, chunks, pages), owners

    def _is_kept(self, locations: Array) -> Array:
        if self._dictionaries is None:
            return np.zeros(len(locations), bool)
        return (locations["type"] == DICTIONARY_PAGE) & self._dictionaries.has(locations["chunk"])

    def _mask_of(self, indices: Array) -> Array:
        """For each column, whether it is one of these. `np.isin` takes far longer."""
        mask = np.zeros(len(self._chunks), bool)
        mask[indices] = True
        return mask

    def _locate_pages(self) -> tuple[Array, Array]:
        chunks, header = self._chunks[:, 0].copy(), memory.one_buffer(MAX_HEADER_BYTES)
        inputs = chunks, self._leaves, int(self._paths[0]), header.address, np.zeros(1, PAGE)
        room = _LIKELY_PAGES * len(chunks)
        while True:
            table = memory.records(room, PAGE_LOCATION)
            if (count := self._kernels.locate_pages(*inputs, table)) >= 0:
                self._require_decoded(chunks["status"])
                return table[:count].copy(), chunks
            room *= 8

    def _list_sizes(self) -> Array:
        """For each column, how many values every row has, or 0 if only its levels can tell."""
        leaves, chunks = self._leaves, self._chunks[:, 0]
        sizes = (leaves["max_rep_level"] == 0).astype(np.int64)
        lists = np.flatnonzero(leaves["max_rep_level"] == 1)
        fixed_sizes = self._levels["list_size"][leaves["first_level"][lists]]
        # A null list has one value, so the total shows that there is none.
        is_full = chunks["num_values"][lists] == chunks["num_rows"][lists] * fixed_sizes
        sizes[lists] = fixed_sizes * is_full
        return sizes

    def _count_rows_from_starts(self, table: Array, members: Array) -> Array:
        """A page's levels come before its values. Returns the pages that must be read whole."""
        if not len(members):
            return members
        locations = table[members]
        # A level seldom takes more than two bits.
        locations["size"] = np.minimum(locations["size"], locations["num_values"] // 4 + 1024)
        size = int(locations["size"].max())
        data, page = memory.one_buffer(size), np.zeros(1, PAGE)
        scratch, _scratch_owners = self._scratch_to_count(locations, size)
        inputs = self._chunks[:, 0].copy(), self._leaves, int(self._paths[0]), data.address, page
        with timing("read"):
            self._kernels.count_rows_from_starts(*inputs, locations, scratch)
        for field in ("num_rows", "continues_row"):
            table[field][members] = locations[field]
        return members[locations["num_rows"] < 0]

    def _scratch_to_count(self, locations: Array, page_bytes: int) -> tuple[Array, object]:
        sizes, values = np.zeros(1, SCRATCH), locations["num_values"].max()
        sizes["page"], sizes["rep_levels"] = page_bytes, values
        sizes["row_starts"] = 8 * min(values, self._num_rows[0])
        scratch, owners = memory.joint_buffers(sizes.view(np.int64))
        return scratch.view(SCRATCH), owners

    def _count_rows(self, table: Array, uncounted: Array, statuses: Array) -> None:
        rounds = table["uncompressed_size"][uncounted].cumsum() // ROUND_BYTES
        for members in np.split(uncounted, np.flatnonzero(np.diff(rounds)) + 1):
            if not len(members):
                return
            locations = table[members]
            indices = np.unique(locations["chunk"])
            try:
                chunks, pages, _bytes = self._load(indices, locations)
            except DamagedPagesError:
                statuses[indices] = DAMAGED
                continue
            page_bytes = locations["uncompressed_size"].max()
            scratch, _scratch_owners = self._scratch_to_count(locations, page_bytes)
            self._kernels.count_rows(chunks, self._leaves, pages, locations, scratch)
            table[members] = locations
            statuses[indices] = np.maximum(statuses[indices], chunks["status"])

    def _load(self, indices: Array, locations: Array) -> tuple[Array, Array, object]:
        """These columns' chunks, those pages of theirs, and what keeps the pages' bytes alive."""
        sizes, positions = locations["size"], locations["position"]
        size = int(sizes.sum())
        data = self._buffer_for(size)
        offsets = sizes.cumsum() - sizes
        firsts = np.flatnonzero(np.append(True, positions[1:] != (positions + sizes)[:-1]))
        ranges = memory.records(len(firsts), RANGE)
        ranges["path"], ranges["position"] = self._paths[0], positions[firsts]
        ranges["count"], ranges["out"] = np.add.reduceat(sizes, firsts), offsets[firsts]
        self._read(ranges, data)

        chunks, pages = self._chunks[:, 0].take(indices), memory.records(len(locations), PAGE)
        chunks["first_page"] = locations["chunk"].searchsorted(indices)
        chunks["stop_page"] = locations["chunk"].searchsorted(indices, "right")
        locations["address"] = data.address + offsets
        pages["codec"] = 0  # for those that `open_pages` does not reach
        self._kernels.open_pages(chunks, self._leaves, locations, pages)
        return chunks, pages, (data, self._decompress(chunks, pages, data, size))


def _sums_before(counts: Array, groups: Array) -> Array:
    """For each count, the sum of the earlier ones in its group. The groups never fall."""
    sums = counts.cumsum() - counts
    return sums - sums[groups.searchsorted(groups)]
