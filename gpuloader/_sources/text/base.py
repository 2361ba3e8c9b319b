"""The index pass over text files."""

from __future__ import annotations

import codecs
import threading
import zlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from gpuloader._base.cores import cores_for_rank
from gpuloader._base.progress import map_with_progress
from gpuloader._sources.indexed import FileSource, IsWanted
from gpuloader._sources.scan import Count, FileSurvey, Partition, Stretch
from gpuloader._sources.storage.paths import FoundFiles
from gpuloader._sources.text import blocks
from gpuloader._sources.text.blocks import TextBlock, TextFile, last_line_end
from gpuloader._table import Item, Path


class Survey(NamedTuple):
    """What one block holds. `types` is the format's own evidence of them."""

    rows: int
    counts: dict[Path, Count]
    types: Any = None
    lines: Mapping[str, int] = {}  # that may need a warning, by kind


class TextSource(FileSource):
    """Each block of a plain UTF-8 file is a partition. Any other file is one, and is streamed."""

    def __init__(self, searches: list[list[FoundFiles]], encoding: str = "utf-8") -> None:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(f"encoding: {encoding!r} is none that Python knows") from None
        self._encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        super().__init__(searches)

    def options(self) -> dict[str, Any]:
        return {"encoding": self._encoding}

    def _blocks(self, file: int) -> Iterator[TextBlock]:
        return self._texts[file].blocks(last_line_end)

    @abstractmethod
    def _survey(self, file: int, block: TextBlock, is_wanted: IsWanted) -> Survey: ...

    def _layout_of(self, file: int, surveys: list[Survey]) -> dict[str, Any]:
        """What must be remembered of a file that has been surveyed."""
        return {"is_seekable": self._texts[file].is_seekable}

    @abstractmethod
    def _settle_types(
        self, is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], pa.Schema]:
        """All names, and the types of the wanted columns."""

    @abstractmethod
    def _parse(self, file: int, data: bytes, schema: pa.Schema) -> pa.Table: ...

    def _survey_files(self, is_wanted: IsWanted) -> list[FileSurvey]:
        self._texts = [TextFile(file, self._encoding) for file in self.files]
        cutters = [(self._blocks(file), threading.Lock()) for file in range(len(self.files))]

        def advance(work: tuple[int, int]) -> list[tuple[int, Stretch, Survey]]:
            """Only the cutting takes turns, so threads can share one large file."""
            (file, goal), done = work, list[tuple[int, Stretch, Survey]]()
            cutter, lock = cutters[file]
            while goal >= self.files[file].size or self._texts[file].bytes_read < goal:
                with lock:
                    block = next(cutter, None)
                if block is None:
                    break
                survey = self._survey(file, block, is_wanted)
                span = block.start, block.start + len(block.data)
                done.append((file, Stretch(*span, survey.rows, zlib.crc32(block.data)), survey))
            return done

        goals = [
            (index, start + blocks.BLOCK_BYTES)
            for index, file in enumerate(self.files)
            for start in range(0, max(file.size, 1), blocks.BLOCK_BYTES)
        ]
        threads = max(cores_for_rank(), 8 * self.is_remote)
        results = map_with_progress(advance, goals, threads, "Indexing")
        partitions: list[list[Any]] = [[] for _ in self.files]
        types: list[list[Any]] = [[] for _ in self.files]
        surveys: list[list[Survey]] = [[] for _ in self.files]
        surveyed = (each for result in results for each in result)
        for file, stretch, survey in sorted(surveyed, key=lambda each: (each[0], each[1].start)):
            surveys[file].append(survey)
            if stretch.rows:
                if self._texts[file].is_seekable or not types[file]:
                    partitions[file].append([])
                partitions[file][-1].append((stretch, survey.counts))
                types[file].append(survey.types)
        return [
            FileSurvey(self._layout_of(file, surveys[file]), partitions[file], types[file])
            for file in range(len(self.files))
        ]

    def _settle(
        self, is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], list[pa.Schema]]:
        layouts = self._scan.layouts
        self._texts = [
            TextFile(file, self._encoding, layouts[layout]["is_seekable"])
            for file, layout in zip(self.files, self._scan.layout_of_file, strict=True)
        ]
        names, schema = self._settle_types(is_wanted, casts)
        return names, [schema] * len(layouts)

    def _tables(self, partition: Partition, columns: list[str]) -> Iterator[pa.Table]:
        file, stretches = partition
        wanted = set(columns)
        schema = pa.schema(each for each in self._schemas[0] if each.name in wanted)
        return (self._parse(file, data, schema) for data in self._texts[file].reread(stretches))

    def _settings(self) -> bytes:
        return super()._settings() + self._encoding.encode()
