"""The base class of the text formats, with the scan that counts rows and finds types."""

from __future__ import annotations

import codecs
import threading
import zlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import pyarrow as pa

from gpuloader._base.cores import cores_for_rank
from gpuloader._base.progress import map_with_progress
from gpuloader._sources.file_source import FileSource, IsWanted
from gpuloader._sources.scan import FileSurvey, LeafCount, Partition, Stretch
from gpuloader._sources.storage.paths import FoundFile
from gpuloader._sources.text import chunks
from gpuloader._sources.text.chunks import TextChunk, TextFile, last_line_end
from gpuloader._table import Item, Path

_MIN_REMOTE_THREADS = 8

EvidenceT = TypeVar("EvidenceT")


class ChunkSurvey(NamedTuple, Generic[EvidenceT]):
    """What the scan finds in one chunk of text.

    Attributes:
        evidence: What the chunk shows of the columns' types, in a form that the format chooses.
        doubtful_lines: The numbers of lines that may need a warning, by the kind of warning.
    """

    rows: int
    counts: dict[Path, LeafCount]
    evidence: EvidenceT | None = None
    doubtful_lines: Mapping[str, int] = {}


class _ScanTask(NamedTuple):
    """A request to survey a file's next chunks, until `stop` of its stored bytes have been read."""

    file: int
    stop: int


class _ScannedChunk(NamedTuple, Generic[EvidenceT]):
    """Where a chunk lies in its file, and what it holds."""

    stretch: Stretch
    survey: ChunkSurvey[EvidenceT]


class TextSource(FileSource, Generic[EvidenceT]):
    """A source of text files, which are parsed a chunk at a time.

    In an uncompressed UTF-8 file, each chunk is a partition. Any other file is one partition, and
    is streamed from its start. A parameter called `file` is an index into `files`.
    """

    def __init__(self, searches: list[list[FoundFile]], encoding: str = "utf-8") -> None:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(f"encoding: {encoding!r} is none that Python knows") from None
        self._encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        super().__init__(searches)

    def options(self) -> dict[str, Any]:
        return {"encoding": self._encoding}

    def _read_chunks(self, file: int) -> Iterator[TextChunk]:
        """Return the chunks that hold a file's rows."""
        return self._text_files[file].chunks(last_line_end)

    @abstractmethod
    def _survey_chunk(
        self, file: int, chunk: TextChunk, is_wanted: IsWanted
    ) -> ChunkSurvey[EvidenceT]:
        """Count a chunk's rows and values, and collect evidence of the wanted columns' types."""

    def _stored_layout(self, file: int, surveys: list[ChunkSurvey[EvidenceT]]) -> dict[str, Any]:
        """Return what must be remembered of a surveyed file, in JSON's types."""
        return {"is_seekable": self._text_files[file].is_seekable}

    @abstractmethod
    def _infer_schema(
        self, is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], pa.Schema]:
        """Return the names of all columns, and the schema of the wanted ones."""

    @abstractmethod
    def _parse_chunk(self, file: int, data: bytes, schema: pa.Schema) -> pa.Table:
        """Parse the text of one chunk into the columns of `schema`."""

    def _survey_files(self, is_wanted: IsWanted) -> list[FileSurvey]:
        self._text_files = [TextFile(file, self._encoding) for file in self.files]
        readers = [self._read_chunks(file) for file in range(len(self.files))]
        locks = [threading.Lock() for _ in self.files]

        def run(task: _ScanTask) -> list[_ScannedChunk[EvidenceT]]:
            file = task.file
            is_last_task = task.stop >= self.files[file].size
            scanned = []
            while is_last_task or self._text_files[file].bytes_read < task.stop:
                # Only reading and cutting take turns, so threads can share one large file.
                with locks[file]:
                    chunk = next(readers[file], None)
                if chunk is None:
                    break
                survey = self._survey_chunk(file, chunk, is_wanted)
                stop = chunk.start + len(chunk.data)
                stretch = Stretch(chunk.start, stop, survey.rows, zlib.crc32(chunk.data))
                scanned.append(_ScannedChunk(stretch, survey))
            return scanned

        tasks = [
            _ScanTask(index, start + chunks.CHUNK_BYTES)
            for index, file in enumerate(self.files)
            for start in range(0, max(file.size, 1), chunks.CHUNK_BYTES)
        ]
        threads = cores_for_rank()
        if self.is_remote:
            threads = max(threads, _MIN_REMOTE_THREADS)
        results = map_with_progress(run, tasks, threads, "Indexing")

        by_file: list[list[_ScannedChunk[EvidenceT]]] = [[] for _ in self.files]
        for task, scanned in zip(tasks, results, strict=True):
            by_file[task.file] += scanned
        return [self._file_survey(file, scanned) for file, scanned in enumerate(by_file)]

    def _file_survey(self, file: int, scanned: list[_ScannedChunk[EvidenceT]]) -> FileSurvey:
        """Put a file's chunks in order, and group those that have rows into partitions."""
        scanned = sorted(scanned, key=lambda chunk: chunk.stretch.start)
        partitions: list[list[tuple[Stretch, dict[Path, LeafCount]]]] = []
        evidence = []
        for stretch, survey in scanned:
            if not stretch.rows:
                continue
            if self._text_files[file].is_seekable or not partitions:
                partitions.append([])
            partitions[-1].append((stretch, survey.counts))
            evidence.append(survey.evidence)
        layout = self._stored_layout(file, [chunk.survey for chunk in scanned])
        return FileSurvey(layout, partitions, evidence)

    def _resolve_schemas(
        self, is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], list[pa.Schema]]:
        layouts = self._scan.layouts
        self._text_files = [
            TextFile(file, self._encoding, layouts[layout_index]["is_seekable"])
            for file, layout_index in zip(self.files, self._scan.layout_of_file, strict=True)
        ]
        names, schema = self._infer_schema(is_wanted, casts)
        return names, [schema] * len(layouts)

    def _tables(self, partition: Partition, columns: list[str]) -> Iterator[pa.Table]:
        wanted = set(columns)
        schema = pa.schema(field for field in self._schemas[0] if field.name in wanted)
        texts = self._text_files[partition.file].read_again(partition.stretches)
        return (self._parse_chunk(partition.file, data, schema) for data in texts)

    def _settings_fingerprint(self) -> bytes:
        return super()._settings_fingerprint() + self._encoding.encode()
