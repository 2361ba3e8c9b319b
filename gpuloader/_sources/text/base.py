"""The index pass over text files, and the simplest of their formats."""

from __future__ import annotations

import codecs
import threading
import zlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpuloader._progress import map_with_progress
from gpuloader._sources.indexed import (
    Count,
    FileSource,
    Index,
    IsWanted,
    Partition,
    Paths,
    Run,
    counts_of,
)
from gpuloader._sources.text import blocks
from gpuloader._sources.text.blocks import Block, TextFile, last_line_end
from gpuloader._table import Item, Path
from gpuloader._workers import own_cores


class Survey(NamedTuple):
    """What one block holds. `types` is the format's own evidence of them."""

    rows: int
    counts: dict[Path, Count]
    types: Any = None


class TextSource(FileSource):
    """Each block of a plain UTF-8 file is a partition. Any other file is one, and is streamed."""

    def __init__(
        self,
        paths: Paths,
        *,
        encoding: str = "utf-8",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(f"encoding: {encoding!r} is none that Python knows") from None
        self._encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        super().__init__(paths, storage_options)

    def _blocks(self, file: int) -> Iterator[Block]:
        return self._texts[file].blocks(last_line_end)

    @abstractmethod
    def _survey(self, file: int, block: Block, is_wanted: IsWanted) -> Survey: ...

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

        def advance(stretch: tuple[int, int]) -> list[tuple[int, Run, Any]]:
            """Only the cutting takes turns, so threads can share one large file."""
            (file, goal), done = stretch, list[tuple[int, Run, Any]]()
            cutter, lock = cutters[file]
            while goal >= self._files[file].size or self._texts[file].bytes_read < goal:
                with lock:
                    block = next(cutter, None)
                if block is None:
                    break
                rows, counts, types = self._survey(file, block, is_wanted)
                span = block.start, block.start + len(block.data)
                done.append((file, Run(*span, rows, counts, zlib.crc32(block.data)), types))
            return done

        stretches = [
            (index, start + blocks.BLOCK_BYTES)
            for index, file in enumerate(self._files)
            for start in range(0, max(file.size, 1), blocks.BLOCK_BYTES)
        ]
        threads = max(own_cores(), 8 * self._is_remote)
        results = map_with_progress(advance, stretches, threads, "Indexing")
        partitions: list[Partition] = []
        types: list[list[Any]] = [[] for _ in self._files]
        surveyed = (each for result in results for each in result)
        for file, run, evidence in sorted(surveyed, key=lambda each: (each[0], each[1].start)):
            if run.rows:
                if self._texts[file].is_seekable or not types[file]:
                    partitions.append(Partition(file, []))
                partitions[-1].runs.append(run)
                types[file].append(evidence)
        names, schema = self._settle(types, is_wanted, casts)
        return Index(names, [schema] * len(self._files), partitions)

    def _tables(self, partition: Partition, columns: list[str]) -> Iterator[pa.Table]:
        file, runs = partition
        wanted = set(columns)
        schema = pa.schema(each for each in self._index.schemas[file] if each.name in wanted)
        return (self._parse(file, data, schema) for data in self._texts[file].reread(runs))

    def _settings(self) -> bytes:
        return super()._settings() + self._encoding.encode()


class TextLines(TextSource):
    r"""Text files, plain or gzipped, as the one column `text`. Empty lines are rows too.

    Args:
        paths: A file, folder, glob or URL, or a list of them.
        encoding: Of files that have no byte order mark.
        storage_options: For the fsspec file system of a URL.

    >>> import fsspec, gpuloader
    >>> fsspec.filesystem("memory").pipe("notes.log", b"caf\xe9\r\ntea")
    >>> lines = TextLines("memory://notes.log", encoding="latin-1")
    >>> gpuloader.Loader(lines, batch_size=2).peek()["text"].tolist()
    ['café', 'tea']
    """

    _suffixes = ("txt",)

    def _survey(self, file: int, block: Block, is_wanted: IsWanted) -> Survey:
        table = _lines(block.data)
        return Survey(table.num_rows, counts_of(table))

    def _settle(
        self, types: list[list[Any]], is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], pa.Schema]:
        return ["text"], pa.schema({"text": pa.string()})

    def _parse(self, file: int, data: bytes, schema: pa.Schema) -> pa.Table:
        return _lines(data)


def _lines(data: bytes) -> pa.Table:
    text = pa.array([data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")], pa.string())
    return pa.table({"text": pc.split_pattern(text, "\n").flatten()[:-1]})
