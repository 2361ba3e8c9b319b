"""The top of a CSV file: its delimiter, its title and its header."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.csv as arrow_csv

from gpuloader._sources.text.blocks import TextBlock, TextFile, last_line_end
from gpuloader._sources.text.csv_dialect import (
    OPTIONS,
    Dialect,
    filled_width,
    guess_delimiter,
    match_length,
)
from gpuloader._sources.text.csv_title import find_title
from gpuloader._sources.text.csv_types import NUMBER


@dataclass
class CsvLayout:
    """Of one file. It is filled in when its top is read."""

    delimiter: str = ""
    names: Sequence[str] = ()
    unnamed: frozenset[str] = frozenset()
    header: bytes = b""
    is_spaced: bool = False  # whether a space follows each delimiter of the header
    trailing: int = 0  # how many empty fields the first row has beyond the header's

    def to_json(self) -> dict[str, Any]:
        stored = vars(self) | {"unnamed": sorted(self.unnamed), "header": self.header.decode()}
        if not self.trailing:
            del stored["trailing"]
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> CsvLayout:
        return cls(
            stored["delimiter"],
            stored["names"],
            frozenset(stored["unnamed"]),
            stored["header"].encode(),
            stored["is_spaced"],
            stored.get("trailing", 0),
        )

    def named_width(self) -> int:
        """How many columns it has, up to the last one that has a name."""
        return filled_width(["" if name in self.unnamed else name for name in self.names])


@dataclass
class LayoutReader:
    """Reads one file with the user's options, and fills in `layout` before it gives any rows."""

    layout: CsvLayout
    delimiter: str | None
    usual_delimiter: str
    names: Sequence[str]
    skip_rows: int
    quoting: bool
    _has_sought_title = False

    def blocks(self, text: TextFile) -> Iterator[TextBlock]:
        """The blocks beneath the header."""
        has_seen_row = False
        for block in text.blocks(self._border):
            if self.layout.names:
                has_seen_row = has_seen_row or self._read_first_row(block)
                yield block
            elif block.line > self.skip_rows and not (
                _empty_rows_end(block.data) or re.fullmatch(rb"sep=.\s+", block.data)
            ):
                self._read_header(block)

    @property
    def _dialect(self) -> Dialect:
        return Dialect(self.layout.delimiter, self.quoting)

    def _border(self, block: TextBlock) -> int:
        """Up to the header, a block is one line, or a run of empty ones."""
        layout = self.layout
        if block.line <= self.skip_rows:
            return line.end() if (line := re.search(rb"\r?\n|\r(?!\Z)", block.data)) else 0
        if not layout.names:
            whole = block.data[: last_line_end(block)]
            if stop := _empty_rows_end(whole):
                return stop
            if not whole:
                return 0
            if hint := re.match(rb"sep=([\t -~])(\r\n?|\n)", whole):  # for Excel
                layout.delimiter = hint[1].decode()
                return hint.end()
            is_guessed = not (self.delimiter or layout.delimiter)
            layout.delimiter = (
                self.delimiter
                or layout.delimiter
                or guess_delimiter(whole, self.usual_delimiter, self.quoting)
            )
            layout.names = self.names
            if not (self.names or self._has_sought_title):
                self._has_sought_title = True
                if title := find_title(whole, self._dialect, is_guessed):
                    self.skip_rows = block.line - 1 + title.lines
                    layout.delimiter = title.delimiter
                    return self._border(block)
        return self._dialect.record_end(block, only_first=not layout.names)

    def _read_header(self, block: TextBlock) -> None:
        layout = self.layout
        dialect, text = self._dialect.with_one_byte(block)
        options = arrow_csv.ReadOptions(use_threads=False, block_size=len(text.data) + 1)
        table = arrow_csv.read_csv(pa.BufferReader(text.data), options, dialect.parse_options())
        fields = [name.replace(dialect.delimiter, layout.delimiter) for name in table.column_names]
        given = _header_names(block, fields)
        layout.names = [name or f"column_{index}" for index, name in enumerate(given)]
        layout.unnamed = frozenset(layout.names) - set(given)
        layout.header = block.data
        layout.is_spaced = {name[:1] for name in fields[1:]} == {" "}

    def _read_first_row(self, block: TextBlock) -> bool:
        """Learn whether the rows end in more delimiters than the header, or in fewer."""
        layout, rows = self.layout, self._dialect.whole_rows(block.data, 3)
        fields = next((row.fields for row in rows if filled_width(row.fields)), None)
        if fields is None:
            return not block.data.isspace()
        if filled_width(fields) <= len(layout.names) < len(fields):
            layout.trailing = len(fields) - len(layout.names)
        elif layout.named_width() == len(fields) < len(layout.names):
            layout.names, dropped = layout.names[: len(fields)], layout.names[len(fields) :]
            layout.unnamed -= set(dropped)
        return True


def _header_names(block: TextBlock, fields: list[str]) -> list[str]:
    """A column with no name gets an empty one."""
    names = [field.strip() for field in fields]
    named = list(filter(None, names))
    if len(names) > 1 and named == names[:1]:
        raise block.error(0, f"{names[0]!r} looks like a title; pass skip_rows= {OPTIONS}")
    is_counted = len(named) > 1 and named == list(map(str, range(len(named))))  # as by pandas
    if all(re.fullmatch(NUMBER, name) for name in named) and not is_counted:
        raise block.error(0, f"it has numbers where a header should be; pass names= {OPTIONS}")
    for name, count in Counter(named).items():
        if count > 1:
            raise block.error(
                0,
                f"{count} columns are called {name!r}; rename one, or pass names= and "
                f"skip_rows= {OPTIONS}",
            )
    return names


def _empty_rows_end(data: bytes) -> int:
    return match_length(rb'(?>(?:[ \t,;|]|"")*+(?:\r\n?|\n))*+', data)
