"""The index pass over text files."""

from __future__ import annotations

import codecs
import threading
import zlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from gpuloader._base.cores import own_cores
from gpuloader._base.progress import map_with_progress
from gpuloader._sources.indexed import (
    Count,
    FileSource,
    Index,
    IsWanted,
    Partition,
    Stretch,
)
from gpuloader._sources.storage.paths import Found
from gpuloader._sources.text import blocks
from gpuloader._sources.text.blocks import TextBlock, TextFile, last_line_end
from gpuloader._table import Item, Path


class Survey(NamedTuple):
    """What one block holds. `types` is the format's own evidence of them."""

    rows: int
    counts: dict[Path, Count]
    types: Any = None


class TextSource(FileSource):
    """Each block of a plain UTF-8 file is a partition. Any other file is one, and is streamed."""

    def __init__(self, searches: list[list[Found]], encoding: str = "utf-8") -> None:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(f"encoding: {encoding!r} is none that Python knows") from None
        self._encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        super().__init__(searches)

    def _blocks(self, file: int) -> Iterator[TextBlock]:
        return self._texts[file].blocks(last_line_end)

    @abstractmethod
    def _survey(self, file: int, block: TextBlock, is_wanted: IsWanted) -> Survey: ...

    @abstractmethod
    def _settle(
        self, types: list[list[Any]], is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], pa.Schema]:
        """From the surveys of each file: all names, and the types of the wanted columns."""

    @abstractmethod
    def _parse(self, file: int, data: bytes, schema: pa.Schema) -> pa.Table: ...

    def _scan(self, is_wanted: IsWanted, casts: Mapping[str, Item]) -> Index:
        self._texts = [TextFile(file, self._encoding) for file in self._files]
        cutters = [(self._blocks(file), threading.Lock()) for file in range(len(self._files))]

        def advance(work: tuple[int, int]) -> list[tuple[int, Stretch, Any]]:
            """Only the cutting takes turns, so threads can share one large file."""
            (file, goal), done = work, list[tuple[int, Stretch, Any]]()
            cutter, lock = cutters[file]
            while goal >= self._files[file].size or self._texts[file].bytes_read < goal:
                with lock:
                    block = next(cutter, None)
                if block is None:
                    break
                rows, counts, types = self._survey(file, block, is_wanted)
                span = block.start, block.start + len(block.data)
                done.append((file, Stretch(*span, rows, counts, zlib.crc32(block.data)), types))
            return done

        goals = [
            (index, start + blocks.BLOCK_BYTES)
            for index, file in enumerate(self._files)
            for start in range(0, max(file.size, 1), blocks.BLOCK_BYTES)
        ]
        threads = max(own_cores(), 8 * self.is_remote)
        results = map_with_progress(advance, goals, threads, "Indexing")
        partitions: list[Partition] = []
        types: list[list[Any]] = [[] for _ in self._files]
        surveyed = (each for result in results for each in result)
        for file, stretch, evidence in sorted(surveyed, key=lambda each: (each[0], each[1].start)):
            if stretch.rows:
                if self._texts[file].is_seekable or not types[file]:
                    partitions.append(Partition(file, []))
                partitions[-1].stretches.append(stretch)
                types[file].append(evidence)
        names, schema = self._settle(types, is_wanted, casts)
        return Index(names, [schema] * len(self._files), partitions)

    def _tables(self, partition: Partition, columns: list[str]) -> Iterator[pa.Table]:
        file, stretches = partition
        wanted = set(columns)
        schema = pa.schema(each for each in self._index.schemas[file] if each.name in wanted)
        return (self._parse(file, data, schema) for data in self._texts[file].reread(stretches))

    def _settings(self) -> bytes:
        return super()._settings() + self._encoding.encode()
