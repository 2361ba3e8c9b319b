"""Reading the column chunks of some row groups, and decoding slices of them."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.allowance import current_claim
from gpuloader._base.memory import address_of
from gpuloader._base.stats import current_clock, timing
from gpuloader._base.workers import idle_workers, share_out
from gpuloader._kernels.parquet.records import (
    BUFFER,
    CHUNK,
    CODES,
    COLUMN,
    DAMAGED,
    GZIP,
    NEEDS_MORE_PAGES,
    NEEDS_MORE_ROOM,
    OK,
    PAGE,
    RANGE,
    SCRATCH,
    SNAPPY,
    UNCOMPRESSED,
    UNFIT_VALUE,
    UNKNOWN_ENCODING,
    VALUES,
    ZSTD,
)
from gpuloader._sources.parquet.decoder import memory
from gpuloader._sources.parquet.decoder.coded import finish_coded_columns
from gpuloader._sources.parquet.decoder.plan import DecodePlan, FallBackToArrow
from gpuloader._sources.parquet.footers import ParquetFile
from gpuloader._sources.parquet.ranges import RangeReader
from gpuloader._sources.parquet.thrift import Chunks
from gpuloader._table import Array
from gpuloader._table.arena import ArenaTable

# Columns are decoded this many bytes of pages at a time, or three times as many of values. That
# bounds the scratch space, and keeps buffers small enough for the allocator to use them again.
ROUND_BYTES = 8 << 20
_MIN_ROUND_BYTES, _MAX_ROUND_BYTES = 1 << 20, 1 << 31
SPARE_BYTES = 1 << 16  # read beyond an estimate, until a larger page has been seen
_MOST_ATTEMPTS = 16
_TYPICAL_PAGE_VALUES = 1 << 13
# Each slice goes over its dictionary and its first page anew, where Arrow can pause in a page.
_MOST_WASTE, _FREE_WASTE_BYTES = 8, 1 << 20

OUR_CODECS = frozenset({UNCOMPRESSED, SNAPPY, GZIP, ZSTD})
_OTHER_CODECS = {3: "LZO", 4: "Brotli", 5: "LZ4", 7: "LZ4"}
_REASONS = {
    DAMAGED: "its pages are damaged or unusual",
    UNKNOWN_ENCODING: "its pages have an unusual encoding",
    UNFIT_VALUE: "it has a null or a value that its type may not hold",
}


class DamagedPagesError(Exception):
    """The pages of some columns cannot be read or decompressed."""


class RowGroupBytes(NamedTuple):
    """A row group, and if its file is remote, the reader that fetches it."""

    file: ParquetFile
    row_group: int
    remote: RangeReader | None


class ChunkDecoder:
    """It decodes one slice of each row group, or many slices of a single one, in their order.

    It raises `FallBackToArrow` for the columns that it cannot decode, and is then of no more use.
    """

    def __init__(
        self, kernels: ModuleType, plan: DecodePlan, row_groups: Sequence[RowGroupBytes]
    ) -> None:
        self._kernels, self._plan, self._row_groups = kernels, plan, row_groups
        layouts = {file.layout: plan.leaves_in(file.layout) for file, _, _ in row_groups}
        self._leaves, self._levels = plan.joined_leaves(list(layouts.values()))
        self._shared_offsets = layouts[row_groups[0].file.layout].shared_offsets
        tables = [
            file.chunk_table[:, index, layouts[file.layout].slots] for file, index, _ in row_groups
        ]
        footers = Chunks(*np.array(tables).transpose(1, 2, 0))  # by column and row group
        self._codecs = set(footers.codec.ravel().tolist())
        if not self._codecs <= OUR_CODECS:
            raise FallBackToArrow(_unknown_codecs(footers.codec))

        columns, numbers = len(plan.selected), dict(zip(layouts, range(len(layouts)), strict=True))
        self._chunks = chunks = np.zeros((columns, len(row_groups)), CHUNK)
        chunks["leaf"] = np.add.outer(
            np.arange(columns), [columns * numbers[file.layout] for file, _, _ in row_groups]
        )
        chunks["codec"], chunks["num_values"] = footers.codec, footers.values
        chunks["position"], chunks["stop_position"] = footers.start, footers.stop
        chunks["num_rows"] = self._num_rows = np.array(
            [file.rows[index] for file, index, _ in row_groups]
        )
        chunks["spare_bytes"], chunks["margin"] = SPARE_BYTES, 1
        self._goes_on = False  # whether more slices may follow
        self._slices = np.zeros((0, 2), np.int64)  # as `decode_columns` takes them
        self._was_wasteful = np.zeros(columns, bool)
        self._kept_pages = np.zeros((*chunks.shape, 2), PAGE)
        self._kept_owners = np.empty((*chunks.shape, 2), object)
        self._page_bytes = np.maximum(footers.page_bytes, footers.stop - footers.start)
        value_bytes = footers.values * self._leaves["target_width"][:columns, None]
        self._round_bytes = np.maximum(self._page_bytes, value_bytes // 3)
        self._text_bytes = footers.text_bytes
        # In the file's order, neighbouring chunks are read together.
        self._order = footers.start[:, 0].argsort()

        self._files = list(dict.fromkeys(file for file, _, _ in row_groups))
        self._is_local = hasattr(os, "pread") and not any(remote for _, _, remote in row_groups)
        self._names = {file: os.fsencode(file.path) + b"\0" for file in self._files}
        paths = [address_of(self._names[file]) for file, _, _ in row_groups]
        self._paths = np.array(paths if self._is_local else range(len(row_groups)), np.int64)

    def decode(
        self, starts: Sequence[int], stops: Sequence[int], goes_on: bool = False
    ) -> ArenaTable:
        """Rows `starts[i]` to `stops[i]` of each row group, end to end.

        Another slice may follow only if it `goes_on`.
        """
        plan, self._goes_on = self._plan, goes_on
        self._shares = np.subtract(stops, starts) / self._num_rows
        buffers, owners = self._decode_buffers(starts, stops)
        if goes_on:
            lengths, firsts = buffers["length"], plan.first_buffers
            self._latest_values = np.maximum(lengths[firsts + VALUES], lengths[firsts + CODES])
        if len(self._shared_offsets):
            unequal = self._kernels.find_unequal_offsets(self._shared_offsets, buffers)
            if unequal >= 0:
                raise FallBackToArrow(dict.fromkeys(plan.siblings_of(unequal), _REASONS[DAMAGED]))
        if plan.coded:
            finish_coded_columns(self._kernels, plan, buffers, owners, self._expect_text)
        arrays = buffers.take(plan.buffer_of_array)
        lengths = arrays["length"] // plan.values_per_item + plan.layout.is_offsets
        rows = sum(stops) - sum(starts)
        return ArenaTable(
            plan.layout, arrays["address"].copy(), lengths, owners[plan.buffer_of_array], rows
        )

    def skip_to(self, row: int) -> None:
        """Move on in a single row group. It reads the bytes between, but decodes no values."""
        self._goes_on = True
        self._decode_buffers([row], [row])

    def release_bytes(self) -> None:
        """Let a single remote row group's reader drop what the cursors have passed."""
        chunks, remote = self._chunks[:, 0], self._row_groups[0].remote
        if remote:
            remote.release(chunks["position"], chunks["stop_position"])

    def require_small_pages(self, slice_rows: int) -> None:
        """For a single row group, after a slice of this size and before many more.

        A page may also be large because a few of its lists are long. Arrow would decode those
        without weighing them first, so only slices of the usual weight count, and two in a row.
        """
        chunks, share = self._chunks[:, 0], slice_rows / self._num_rows[0]
        weights = (self._latest_values + slice_rows) / (chunks["num_values"] * share + slice_rows)
        needed = self._round_bytes[:, 0].sum() * share * np.maximum(weights, 1)
        is_kept = np.stack([chunks["dictionary_page"], chunks["open_page"]], axis=1) >= 0
        wasted = (self._kept_pages["uncompressed_size"][:, 0] * is_kept).sum(axis=1)
        is_wasteful = (wasted > _MOST_WASTE * needed + _FREE_WASTE_BYTES) & (weights >= 0.5)
        given_up, self._was_wasteful = np.flatnonzero(is_wasteful & self._was_wasteful), is_wasteful
        if len(given_up):
            reason = "its pages are far larger than the pieces that buffer_bytes allows"
            raise FallBackToArrow(dict.fromkeys(given_up.tolist(), reason))

    def _decode_buffers(self, starts: Sequence[int], stops: Sequence[int]) -> tuple[Array, Array]:
        plan, pending = self._plan, self._order
        self._chunks["start_row"], self._chunks["stop_row"] = starts, stops
        buffers, owners = np.zeros(plan.num_buffers, BUFFER), np.empty(plan.num_buffers, object)
        sizes = self._round_sizes(starts, stops)
        statuses, growth = np.zeros(len(pending), np.int64), np.ones(len(pending), np.int64)

        clock = current_clock()
        self._claim, self._excess = current_claim(), np.zeros(len(pending))

        def decode_round(columns: Array) -> None:
            with timing("decode", clock):
                try:
                    statuses[columns] = self._decode_round(columns, growth, buffers, owners)
                except DamagedPagesError:
                    statuses[columns] = DAMAGED

        for _ in range(_MOST_ATTEMPTS):
            # A remote reader serves one thread at a time.
            helpers = idle_workers() if self._is_local else 0
            share_out(decode_round, _in_rounds(pending, sizes, helpers + 1), helpers)
            if not OK < statuses.max() < DAMAGED:
                break
            pending = pending[statuses[pending] != OK]
            growth[statuses == NEEDS_MORE_ROOM] *= 4
            self._chunks["margin"][statuses == NEEDS_MORE_PAGES] *= 2
        self._require_decoded(statuses)
        return buffers, owners

    def _expect(self, columns: Array, excess_bytes: Array | float) -> None:
        """Before allocating that much more for these columns than their footers led to expect."""
        self._excess[columns] = np.maximum(self._excess[columns], excess_bytes)
        self._claim(float(self._excess.sum()))

    def _expect_text(self, columns: Array, text_bytes: Array) -> None:
        self._expect(columns, text_bytes - self._text_bytes[columns] @ self._shares)

    def _round_sizes(self, starts: Sequence[int], stops: Sequence[int]) -> Array:
        return self._round_bytes @ (np.subtract(stops, starts) / self._num_rows)

    def _require_decoded(self, statuses: Array) -> None:
        # After the reads, so that a change in the middle of them shows too.
        for _, _, remote in self._row_groups:
            if remote:
                remote.verify()
        for file in self._files:
            if not file.store.is_remote:
                file.require_unchanged()
        if worst := statuses.max():
            failed = (statuses >= min(worst, DAMAGED)).nonzero()[0].tolist()
            raise FallBackToArrow(
                {index: _REASONS.get(statuses[index], _REASONS[DAMAGED]) for index in failed}
            )

    def _decode_round(self, indices: Array, growth: Array, buffers: Array, owners: Array) -> Array:
        """Decode these columns into new buffers. Returns their statuses."""
        groups = len(self._row_groups)
        chunks = self._chunks.take(indices, axis=0).reshape(-1)
        ranges = memory.records(len(chunks), RANGE)
        count, size, values = self._kernels.plan_reads(chunks, self._paths, ranges)
        if (chunks["margin"] > 1).any():
            self._expect(indices, size / len(indices))
        data = self._buffer_for(size)
        self._read(ranges[:count], data)
        chunks["data"] += data.address
        room = 4 * len(chunks) + values // _TYPICAL_PAGE_VALUES
        kept, kept_owners = self._kept_pages.take(indices, axis=0), self._kept_owners[indices]
        chunks, pages = self._find_pages(chunks, kept.reshape(-1), room)
        if (chunks["margin"] > 1).any():
            self._expect(indices, chunks["found_bytes"].sum() / len(indices))
        _bodies = self._decompress(chunks, pages, data, size)
        if self._goes_on:  # now, so that snappy is undone only once
            self._keep_pages(chunks, pages, kept, kept_owners)

        statuses = self._fill_buffers(indices, growth, chunks, pages, buffers, owners)
        is_done = statuses == OK
        if self._goes_on:
            self._keep_pages(chunks, pages, kept, kept_owners)
            self._move_cursors(
                indices[is_done], chunks[is_done], kept[is_done], kept_owners[is_done]
            )
        if not is_done.all():
            is_short = statuses == NEEDS_MORE_PAGES
            spare_bytes, short = self._chunks["spare_bytes"], indices[is_short]
            missing_bytes = chunks["missing_bytes"].reshape(-1, groups)[is_short]
            spare_bytes[short] += np.maximum(spare_bytes[short], missing_bytes)
        return statuses

    def _fill_buffers(
        self,
        indices: Array,
        growth: Array,
        chunks: Array,
        pages: Array,
        buffers: Array,
        owners: Array,
    ) -> Array:
        """Allocate these columns' buffers, and decode their pages. Returns their statuses."""
        kernels, plan, groups = self._kernels, self._plan, len(self._row_groups)
        columns = np.empty(len(indices), COLUMN)
        columns["first_buffer"], columns["growth"] = plan.first_buffers[indices], growth[indices]
        borders = np.arange(0, len(chunks) + 1, groups)
        columns["first_chunk"], columns["stop_chunk"] = borders[:-1], borders[1:]
        inputs = columns, chunks, pages, self._leaves, self._levels, buffers
        sizes, scratch_sizes = np.full(len(buffers), -1), np.zeros(1, SCRATCH).view(np.int64)
        kernels.size_buffers(*inputs, sizes, scratch_sizes.view(SCRATCH))
        if (growth[indices] > 1).any():
            by_column = np.add.reduceat(np.maximum(sizes, 0), plan.first_buffers)[indices]
            self._expect(indices, by_column * (1 - 1 / growth[indices]))
        if len(sized := (sizes >= 0).nonzero()[0]):
            buffers["address"][sized], owners[sized] = memory.many_buffers(
                sizes[sized], plan.arenas_of(sized)
            )
            scratch, _scratch_owners = memory.joint_buffers(scratch_sizes)
            kernels.decode_columns(*inputs, self._slices, scratch.view(SCRATCH))
        return columns["status"]

    def _buffer_for(self, size: int) -> pa.Buffer:
        if size >= _MAX_ROUND_BYTES:
            raise DamagedPagesError
        return memory.one_buffer(size)

    def _read(self, ranges: Array, data: pa.Buffer) -> None:
        if self._is_local:
            ranges["out"] += data.address
            with timing("read"):
                if not self._kernels.read_ranges(ranges):
                    raise DamagedPagesError
            return
        target = np.frombuffer(data, np.uint8)
        for group, position, count, out in ranges.tolist():
            file, _, remote = self._row_groups[group]
            stop = position + count
            pieces = remote.views(position, stop) if remote else [file.read(position, stop)]
            if sum(map(len, pieces)) != count:
                raise DamagedPagesError
            for piece in pieces:
                target[out : out + len(piece)] = np.frombuffer(piece, np.uint8)
                out += len(piece)

    def _find_pages(self, chunks: Array, kept: Array, room: int) -> tuple[Array, Array]:
        while True:
            listed, pages = chunks.view(np.int64).copy().view(CHUNK), memory.records(room, PAGE)
            if (count := self._kernels.find_pages(listed, kept, self._leaves, pages)) >= 0:
                return listed, pages[:count]
            room *= 8

    def _decompress(
        self, chunks: Array, pages: Array, data: pa.Buffer, size: int
    ) -> list[pa.Buffer]:
        """Point zstd and gzip pages at their bodies, in buffers that must be kept alive."""
        kernels, bodies = self._kernels, {}
        if GZIP in self._codecs:
            members = memory.one_buffer(size)
            sizes = kernels.join_gzip_members(chunks, pages, members.address)
            bodies[GZIP] = _decompressed("gzip", members, 0, *sizes)
        if ZSTD in self._codecs:
            origin, groups = data.address, len(self._row_groups)
            start, stop, body_bytes = kernels.chain_zstd_frames(
                chunks, groups, pages, origin + size
            )
            bodies[ZSTD] = _decompressed("zstd", data, start - origin, stop - origin, body_bytes)
        for codec, buffer in bodies.items():
            pages["body"][pages["codec"] == -codec] += buffer.address
        return list(bodies.values())

    def _keep_pages(self, chunks: Array, pages: Array, kept: Array, owners: Array) -> None:
        """Move the chunks' dictionaries and open pages to buffers that outlive this slice."""
        # Dictionaries get a buffer of their own, since they are kept for longer.
        for place, field in enumerate(["dictionary_page", "open_page"]):
            members = (chunks[field] >= 0).nonzero()[0]
            members = members[pages["is_kept"][chunks[field][members]] == 0]
            if len(members):
                new_pages = pages.take(chunks[field][members])
                addresses, owner = memory.joint_buffers(new_pages["uncompressed_size"])
                self._kernels.keep_pages(new_pages, addresses)
                pages[chunks[field][members]] = kept[members, 0, place] = new_pages
                owners[members, 0, place] = np.fromiter([owner], object)

    def _move_cursors(self, columns: Array, chunks: Array, kept: Array, owners: Array) -> None:
        chunks["margin"] = 1
        chunks["spare_bytes"] = np.maximum(chunks["largest_page_bytes"], SPARE_BYTES)
        chunks["has_dictionary"] = chunks["dictionary_page"] >= 0
        chunks["open_values"] = kept["num_values"][:, 0, 1] * (chunks["open_page"] >= 0)
        self._chunks[columns, 0] = chunks
        self._kept_pages[columns], self._kept_owners[columns] = kept, owners


def _decompressed(codec: str, buffer: pa.Buffer, start: int, stop: int, size: int) -> pa.Buffer:
    try:
        return memory.decompress(codec, buffer, start, stop, size)
    except (pa.ArrowInvalid, OSError):
        raise DamagedPagesError from None


def _in_rounds(columns: Array, sizes: Array, threads: int) -> list[Array]:
    """Runs of columns of about equal size."""
    ends = sizes[columns].cumsum()
    total = float(ends[-1])
    count = max(math.ceil(total / ROUND_BYTES), min(threads, int(total // _MIN_ROUND_BYTES)))
    if count < 2:
        return [columns]
    cuts = ends.searchsorted(np.arange(1, count) * (total / count)) + 1
    return [run for run in np.split(columns, cuts) if len(run)]


def _unknown_codecs(codecs: Array) -> dict[int, str]:
    return {
        column: f"it is compressed with {_OTHER_CODECS.get(codec, 'an unknown codec')}"
        for column, listed in enumerate(codecs.tolist())
        for codec in set(listed) - OUR_CODECS
    }
