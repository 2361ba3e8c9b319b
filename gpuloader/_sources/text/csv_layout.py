"""Reads the top of a CSV file, to find its delimiter, its title and its header."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.csv as arrow_csv

from gpuloader._sources.text.chunks import TextChunk, TextFile, last_line_end
from gpuloader._sources.text.csv_dialect import (
    TO_CSV_CLASS,
    Dialect,
    filled_width,
    guess_delimiter,
    match_length,
)
from gpuloader._sources.text.csv_title import find_title
from gpuloader._sources.text.csv_types import NUMBER_PATTERN

# Lines that hold nothing but spaces, common delimiters and empty quoted fields.
_EMPTY_ROWS = rb'(?>(?:[ \t,;|]|"")*+(?:\r\n?|\n))*+'


@dataclass
class CsvLayout:
    """How one CSV file is laid out. A `LayoutReader` fills it in as it reads the file's top.

    Attributes:
        unnamed: Those of `names` that were made up, for columns whose name is empty.
        header: The header as it is written, if the file has one.
        is_spaced: Whether a space follows each delimiter of the header.
        trailing_fields: How many empty fields the first row has beyond those of the header.
    """

    delimiter: str = ""
    names: Sequence[str] = ()
    unnamed: frozenset[str] = frozenset()
    header: bytes = b""
    is_spaced: bool = False
    trailing_fields: int = 0

    def to_json(self) -> dict[str, Any]:
        """Return the form that index files store. Its keys must not change."""
        stored: dict[str, Any] = {
            "delimiter": self.delimiter,
            "names": self.names,
            "unnamed": sorted(self.unnamed),
            "header": self.header.decode(),
            "is_spaced": self.is_spaced,
        }
        if self.trailing_fields:
            stored["trailing"] = self.trailing_fields
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> CsvLayout:
        return cls(
            delimiter=stored["delimiter"],
            names=stored["names"],
            unnamed=frozenset(stored["unnamed"]),
            header=stored["header"].encode(),
            is_spaced=stored["is_spaced"],
            trailing_fields=stored.get("trailing", 0),
        )

    def named_width(self) -> int:
        """Return how many columns the file has, up to the last one that has a name."""
        return filled_width(["" if name in self.unnamed else name for name in self.names])


@dataclass
class LayoutReader:
    """Reads one file with the user's options, and fills in `layout` before it yields any rows.

    `default_delimiter` is the one that the file's suffix suggests. `skip_rows` grows if the file
    turns out to have a title.
    """

    layout: CsvLayout
    delimiter: str | None
    default_delimiter: str
    names: Sequence[str]
    skip_rows: int
    quoting: bool
    _has_looked_for_title = False

    def data_chunks(self, file: TextFile) -> Iterator[TextChunk]:
        """Yield the chunks beneath the header."""
        has_seen_row = False
        for chunk in file.chunks(self._find_chunk_end):
            if self.layout.names:
                if not has_seen_row:
                    has_seen_row = self._read_first_row(chunk)
                yield chunk
            elif self._is_header(chunk):
                self._read_header(chunk)

    @property
    def _dialect(self) -> Dialect:
        return Dialect(self.layout.delimiter, self.quoting)

    def _find_chunk_end(self, pending: TextChunk) -> int:
        """Return where the next chunk ends, or 0 if that takes more text.

        Down to the header, a chunk is one line, a run of empty lines, or the header itself.
        """
        if pending.first_line <= self.skip_rows:
            line_break = re.search(rb"\r?\n|\r(?!\Z)", pending.data)
            return line_break.end() if line_break else 0
        if self.layout.names:
            return self._dialect.record_end(pending)
        return self._find_chunk_end_at_top(pending)

    def _find_chunk_end_at_top(self, pending: TextChunk) -> int:
        """Return where the next chunk ends while the columns are unknown, and set the delimiter."""
        layout = self.layout
        whole_lines = pending.data[: last_line_end(pending)]
        if not whole_lines:
            return 0
        if empty_rows_end := match_length(_EMPTY_ROWS, whole_lines):
            return empty_rows_end
        if excel_hint := re.match(rb"sep=(?P<delimiter>[\t -~])(\r\n?|\n)", whole_lines):
            layout.delimiter = excel_hint["delimiter"].decode()
            return excel_hint.end()

        is_guessed = False
        if self.delimiter:
            layout.delimiter = self.delimiter
        elif not layout.delimiter:
            layout.delimiter = guess_delimiter(whole_lines, self.default_delimiter, self.quoting)
            is_guessed = True

        layout.names = self.names
        if self.names:  # so the file has no header, and its rows begin here
            return self._dialect.record_end(pending)
        if not self._has_looked_for_title:
            self._has_looked_for_title = True
            if title := find_title(whole_lines, self._dialect, is_guessed):
                self.skip_rows = pending.first_line - 1 + title.num_lines
                layout.delimiter = title.delimiter
                return self._find_chunk_end(pending)
        return self._dialect.record_end(pending, only_first=True)

    def _is_header(self, chunk: TextChunk) -> bool:
        """Return whether a chunk at the file's top is the header, and not a line above it."""
        if chunk.first_line <= self.skip_rows or match_length(_EMPTY_ROWS, chunk.data):
            return False
        is_excel_hint = re.fullmatch(rb"sep=.\s+", chunk.data)
        return not is_excel_hint

    def _read_header(self, header: TextChunk) -> None:
        layout = self.layout
        dialect, text = self._dialect.with_one_byte_delimiter(header)
        options = arrow_csv.ReadOptions(use_threads=False, block_size=len(text.data) + 1)
        table = arrow_csv.read_csv(pa.BufferReader(text.data), options, dialect.parse_options())
        fields = [name.replace(dialect.delimiter, layout.delimiter) for name in table.column_names]
        names = [field.strip() for field in fields]
        _validate_header(header, names)
        layout.names = [name or f"column_{index}" for index, name in enumerate(names)]
        layout.unnamed = frozenset(layout.names) - set(names)
        layout.header = header.data
        layout.is_spaced = len(fields) > 1 and all(field.startswith(" ") for field in fields[1:])

    def _read_first_row(self, chunk: TextChunk) -> bool:
        """Learn whether the rows end in more delimiters than the header, or in fewer.

        Return False if the chunk is blank, so that the first row is still to come.
        """
        layout = self.layout
        rows = self._dialect.sample_whole_rows(chunk.data, count=3)
        fields = next((row.fields for row in rows if filled_width(row.fields)), None)
        if fields is None:
            return not chunk.data.isspace()

        row_width = len(fields)
        header_width = len(layout.names)
        if row_width > header_width and filled_width(fields) <= header_width:
            layout.trailing_fields = row_width - header_width
        elif row_width < header_width and layout.named_width() == row_width:
            layout.unnamed -= set(layout.names[row_width:])
            layout.names = layout.names[:row_width]
        return True


def _validate_header(header: TextChunk, names: list[str]) -> None:
    """Raise an error if the names, some of which may be empty, cannot be those of columns."""
    filled = [name for name in names if name]
    has_only_first_name = filled == names[:1]
    if len(names) > 1 and has_only_first_name:
        raise header.error(0, f"{names[0]!r} looks like a title; pass skip_rows= {TO_CSV_CLASS}")

    # pandas calls columns 0, 1, 2 and so on if they have no names.
    are_positions = len(filled) > 1 and filled == list(map(str, range(len(filled))))
    if all(re.fullmatch(NUMBER_PATTERN, name) for name in filled) and not are_positions:
        raise header.error(
            0, f"it has numbers where a header should be; pass names= {TO_CSV_CLASS}"
        )

    for name, count in Counter(filled).items():
        if count > 1:
            raise header.error(
                0,
                f"{count} columns are called {name!r}; rename one, or pass names= and "
                f"skip_rows= {TO_CSV_CLASS}",
            )
