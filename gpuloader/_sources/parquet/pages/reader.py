"""Reading some columns of a row group with our own decoder."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._kernels.parquet.headers import CHUNK, DICTIONARY, FULL, PAGE, find_pages
from gpuloader._kernels.parquet.values import SNAPPY, decode
from gpuloader._sources.parquet.footers import ParquetFile
from gpuloader._sources.parquet.pages import SLACK
from gpuloader._sources.parquet.pages.shapes import CODECS, Shape, UnusualError
from gpuloader._table import Array

_BYTES_AT_ONCE = 4 << 20  # so that they are still in the processor's cache when they are decoded
_SPARE_BYTES = 1 << 20  # that a column may decode in vain, however small its piece
_MAX_GAP_BYTES = 1 << 12
_PAGE_BYTES = 1 << 16  # read beyond a guess at a piece's pages, and doubled while no page fits

# Fills a buffer with a file's bytes from some place on.
ReadInto = Callable[[int, memoryview], None]


@dataclass
class _Column:
    """What is left of a column's chunk, and the rows that are decoded but not yet given."""

    shape: Shape
    codec: int
    start: int
    stop: int
    levels: int
    rows: int
    dictionary: tuple[int, int] = (0, 0)
    margin: int = _PAGE_BYTES
    held: list[pa.Array] = field(default_factory=list)
    held_rows: int = 0

    def lacks(self, rows: int) -> bool:
        # The last list might go on in the next page.
        return self.levels > 0 and self.held_rows < rows + self.shape.is_list

    def next_stretch(self, rows: int) -> tuple[int, int]:
        """About the bytes and the levels that it takes to hold `rows`."""
        share = min((rows + self.shape.is_list - self.held_rows) / max(self.rows, 1), 1)
        size = int((self.stop - self.start) * share) + self.margin
        return min(self.start + size, self.stop), max(round(self.levels * share), 1)

    def give(self, rows: int) -> pa.ChunkedArray | pa.Array:
        if self.held_rows < rows or (not self.levels and self.rows):
            raise UnusualError
        self.held_rows -= rows
        if not self.held_rows and len(self.held) == 1:
            return self.held.pop()
        whole = pa.chunked_array(self.held)
        self.held = whole.slice(rows).chunks if self.held_rows else []
        return whole.slice(0, rows)


def pieces(
    file: ParquetFile, index: int, shapes: Mapping[str, Shape], rows: int, read: ReadInto
) -> Iterator[dict[str, Any]]:
    """A row group's columns, `rows` at a time. Those given before an `UnusualError` are right."""
    total, chunks, slots = file.rows[index], file.chunks, [each.slot for each in shapes.values()]
    known = (chunks.codec, chunks.start, chunks.stop, chunks.values)
    facts = zip(shapes.items(), *(each[index, slots].tolist() for each in known), strict=True)
    columns = {
        name: _Column(shape, codec, start, stop, levels, total)
        for (name, shape), codec, start, stop, levels in facts
    }
    for first in range(0, total, rows):
        wanted = min(rows, total - first)
        while lacking := [column for column in columns.values() if column.lacks(wanted)]:
            sizes = np.cumsum([each.next_stretch(wanted)[0] - each.start for each in lacking])
            cuts = np.flatnonzero(np.diff(sizes // _BYTES_AT_ONCE)) + 1
            for start, stop in pairwise([0, *cuts.tolist(), len(lacking)]):
                _advance(lacking[start:stop], wanted, read)
        if first + wanted == total and any(each.levels for each in columns.values()):
            raise UnusualError
        yield {name: column.give(wanted) for name, column in columns.items()}


def _advance(columns: list[_Column], rows: int, read: ReadInto) -> None:
    """Decode the next pages of each column."""
    stops, wanted = zip(*(column.next_stretch(rows) for column in columns), strict=True)
    data, places = _read(columns, stops, read)
    chunks = np.zeros(len(columns), CHUNK)
    chunks[["width", "defined", "empty", "codec"]] = [(*c.shape.layout, c.codec) for c in columns]
    chunks[["start", "stop"]], chunks["wanted"] = places, wanted
    pages = np.empty(16 * len(columns) + 64, PAGE)
    while (count := find_pages(chunks, pages)) == FULL:
        pages = np.empty(4 * len(pages), PAGE)
    if count < 0:
        raise UnusualError
    pages, levels = pages[:count], chunks["levels"].tolist()
    if any(found > column.levels for found, column in zip(levels, columns, strict=True)):
        raise UnusualError
    if any(column.held_rows + column.rows > rows for column in columns):
        _require_small_pages(chunks, pages)
    inflated = _checked_and_inflated(data, chunks, pages)

    rooms = [min(found, column.rows) for found, column in zip(levels, columns, strict=True)]
    buffers = list(map(Shape.buffers, (each.shape for each in columns), levels, rooms))
    outputs = ["values", "valid_values", "offsets", "valid_rows"]
    chunks[outputs] = [tuple(each.address if each else 0 for each in own) for own in buffers]
    chunks["room"] = rooms
    sizes = (int(pages[name].max(initial=0)) for name in ("size", "size", "values"))
    scratch = [pa.allocate_buffer(size + SLACK) for size in sizes]
    if not decode(chunks, pages, *(each.address for each in scratch)):
        raise UnusualError
    del inflated

    counts = chunks[["count", "rows", "null_values", "null_rows"]].tolist()
    for column, chunk, own, found, stop in zip(
        columns, chunks, buffers, counts, stops, strict=True
    ):
        if not (done := int(chunk["levels"])):
            if stop == column.stop:
                raise UnusualError
            column.margin *= 2
            continue
        column.held.append(column.shape.array(own, *found))
        column.held_rows += found[1]
        column.rows, column.levels = column.rows - found[1], column.levels - done
        if column.levels:
            _move_past(column, pages[chunk["first_page"] : chunk["stop_page"]], chunk["start"])


def _require_small_pages(chunks: Array, pages: Array) -> None:
    """Each piece decodes its dictionaries and its last pages whole, where Arrow can pause."""
    dictionaries = pages["size"][pages["kind"] == DICTIONARY].sum()
    wanted, found = ((chunks[name] * chunks["width"]).sum() for name in ("wanted", "levels"))
    if dictionaries + found > 3 * wanted + _SPARE_BYTES * len(chunks):
        raise UnusualError


def _move_past(column: _Column, pages: Array, address: int) -> None:
    ends = (pages["at"] + pages["stored"] - address).tolist()
    first, stop = column.dictionary
    if first == stop and pages["kind"][0] == DICTIONARY:
        column.dictionary = column.start, column.start + ends[0]
    column.start += ends[-1] - (stop - first)


def _read(
    columns: list[_Column], stops: tuple[int, ...], read: ReadInto
) -> tuple[pa.Buffer, list[tuple[int, int]]]:
    """The bytes, and the addresses between which each column has its dictionary and next pages."""
    runs: list[list[int]] = []
    places, size = [], 0
    for column, stop in zip(columns, stops, strict=True):
        first, last = column.dictionary
        if first == last and runs and 0 <= (gap := column.start - runs[-1][1]) <= _MAX_GAP_BYTES:
            runs[-1][1], size = stop, size + gap
        else:
            runs += [[first, last]] * (first < last) + [[column.start, stop]]
        places.append((size, size := size + last - first + stop - column.start))
    data, at = pa.allocate_buffer(size + SLACK), 0
    for start, stop in runs:
        read(start, memoryview(data).cast("B")[at : (at := at + stop - start)])
    return data, [(data.address + start, data.address + stop) for start, stop in places]


def _checked_and_inflated(data: pa.Buffer, chunks: Array, pages: Array) -> list[pa.Buffer]:
    """What libraries do for us: checksums, and codecs other than snappy. Keep the result alive."""
    if (summed := pages["crc"] >= 0).any():
        for at, stored, crc in pages[summed][["at", "stored", "crc"]].tolist():
            if zlib.crc32(data.slice(at - data.address, stored)) != crc:
                raise UnusualError
    inflated = []
    for chunk in chunks[chunks["codec"] > SNAPPY]:
        codec, own = (
            pa.Codec(CODECS[chunk["codec"]]),
            pages[chunk["first_page"] : chunk["stop_page"]],
        )
        bare = own["repetition_bytes"] + own["definition_bytes"]
        facts = own["at"] + bare - data.address, own["stored"] - bare, own["size"] - bare
        for page in np.flatnonzero(own["is_compressed"]).tolist():
            at, stored, size = (int(each[page]) for each in facts)
            try:
                inflated.append(codec.decompress(data.slice(at, stored), size))
            except (pa.ArrowException, OSError):
                raise UnusualError from None
            own["inflated"][page] = inflated[-1].address
    return inflated
