"""The source for plain text files."""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from gpuloader._sources.file_source import IsWanted
from gpuloader._sources.scan import counts_of
from gpuloader._sources.text.base import ChunkSurvey, TextSource
from gpuloader._sources.text.chunks import TextChunk
from gpuloader._table import Item


class LinesSource(TextSource[None]):
    """A source with the one column `text`, and a row for each line of its files."""

    suffixes = ("txt",)

    def _survey_chunk(self, file: int, chunk: TextChunk, is_wanted: IsWanted) -> ChunkSurvey[None]:
        table = _split_lines(chunk.data)
        return ChunkSurvey(table.num_rows, counts_of(table))

    def _infer_schema(
        self, is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], pa.Schema]:
        return ["text"], pa.schema({"text": pa.string()})

    def _parse_chunk(self, file: int, data: bytes, schema: pa.Schema) -> pa.Table:
        return _split_lines(data)


def _split_lines(data: bytes) -> pa.Table:
    """Return a table of the lines in `data`, which must end with a line break."""
    text = pa.array([data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")], pa.string())
    lines = pc.split_pattern(text, "\n").flatten()
    return pa.table({"text": lines[:-1]})
