"""Splits CSV text into records and fields, for the cases where Arrow cannot tell where they lie.

A record is the text of one row. It spans several lines if a quoted field holds a line break.
"""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import pyarrow.csv as arrow_csv

from gpuloader._sources.text.chunks import TextChunk, last_line_end

TO_CSV_CLASS = "to gpuloader.formats.Csv"  # how messages say where to pass an option
COMMON_DELIMITERS = (",", ";", "\t", "|")
SAMPLE_ROWS = 50
_SAMPLE_BYTES = 1 << 16
_QUOTED_FIELD = rb'"(?>[^"]++|"")*+"'
_CONTROL_CHARACTERS = [chr(code) for code in range(1, 28) if not chr(code).isspace()]


class SampleRow(NamedTuple):
    """One of the rows that are sampled to find a file's layout."""

    lines_above: int
    fields: list[str]


class Dialect(NamedTuple):
    """A delimiter, and whether double quotes enclose fields or are plain text."""

    delimiter: str
    quoting: bool

    def with_one_byte_delimiter(self, chunk: TextChunk) -> tuple[Dialect, TextChunk]:
        """Return an equivalent dialect and chunk whose delimiter is one byte, as Arrow requires.

        A longer delimiter is replaced by a control character that the chunk does not contain.
        """
        delimiter = self.delimiter.encode()
        if len(delimiter) == 1:
            return self, chunk
        for substitute in _CONTROL_CHARACTERS:
            if substitute.encode() not in chunk.data:
                data = chunk.data.replace(delimiter, substitute.encode())
                return Dialect(substitute, self.quoting), chunk._replace(data=data)
        raise chunk.error(0, "from here on it has every control character; use a 1-byte delimiter")

    def parse_options(self, **more: object) -> arrow_csv.ParseOptions:
        quote = '"' if self.quoting else False
        return arrow_csv.ParseOptions(
            delimiter=self.delimiter, quote_char=quote, newlines_in_values=True, **more
        )

    def record_end(self, chunk: TextChunk, only_first: bool = False) -> int:
        """Return where a chunk's last whole record ends, or its first one. It is 0 if none does."""
        if self.quoting and (only_first or b'"' in chunk.data):
            return self._record_end_with_quotes(chunk, only_first)
        if only_first and (line_break := re.search(rb"\r\n?|\n", chunk.data)):
            return line_break.end()
        return last_line_end(chunk)

    def _record_end_with_quotes(self, chunk: TextChunk, only_first: bool) -> int:
        """Match whole records. Counting quotes would not do: one inside a plain field is text."""
        data = chunk.data
        delimiter = self.delimiter.encode()
        if len(delimiter) > 1:
            # The patterns need a delimiter of one byte. 0xff is no byte of UTF-8, and repeating it
            # keeps the offsets as they are.
            data = data[: last_line_end(chunk)].replace(delimiter, b"\xff" * len(delimiter))
            delimiter = b"\xff"
            if data.endswith(b"\r"):
                data += b" "  # shows the pattern that this is not half of a CRLF

        separators = re.escape(delimiter) + rb"\r\n"
        unquoted_text = rb'[^"\r\n]++'
        quote_inside_field = rb'(?<=[^%b])"' % separators
        quoted_field = rb"%b(?=[%b])" % (_QUOTED_FIELD, separators)
        fields = rb"(?>%b|%b|%b)*+" % (unquoted_text, quote_inside_field, quoted_field)
        record = rb"(?>%b(?:\r?\n|\r(?!\Z)))" % fields
        repetition = b"?" if only_first else b"*+"
        end = match_length(record + repetition, data)

        text_after_closing_quote = rb"%b%b[^%b]" % (fields, _QUOTED_FIELD, separators)
        if end == 0 and match_length(text_after_closing_quote, data):
            raise chunk.error(
                0,
                "a quote is left open, or text follows a closing one; double the quotes inside "
                f"quoted fields, or if quotes are plain text pass quoting=False {TO_CSV_CLASS}",
            )
        return end

    def field_pattern(self) -> bytes:
        """Return a regular expression for one field. The delimiter must be one byte."""
        plain_field = rb"[^%b\r\n]*+" % re.escape(self.delimiter.encode())
        return rb"(?>%b|%b)" % (_QUOTED_FIELD, plain_field) if self.quoting else plain_field

    def records(self, data: bytes) -> Iterator[re.Match[bytes]]:
        """Match each record, as the groups `text` and `line_break`.

        The delimiter must be one byte.
        """
        field = self.field_pattern()
        delimiter = re.escape(self.delimiter.encode())
        text = rb"%b(?:%b%b)*+" % (field, delimiter, field)
        return re.finditer(rb"(?P<text>%b)(?P<line_break>\r\n?|\n)" % text, data)

    def sample_rows(self, data: bytes, count: int = SAMPLE_ROWS) -> list[SampleRow]:
        """Return the first rows that are not empty. The sample's end may cut the last one short."""
        sample = TextChunk(data[:_SAMPLE_BYTES], start=0, first_line=1, file_name="")
        dialect, sample = self.with_one_byte_delimiter(sample)
        text = io.StringIO(sample.data.decode(errors="replace"), newline="")
        quote = '"' if self.quoting else None
        reader = csv.reader(text, delimiter=dialect.delimiter, quotechar=quote)
        rows: list[SampleRow] = []
        lines_above = 0
        with suppress(csv.Error):
            while len(rows) < count:
                fields = next(reader, None)
                if fields is None:
                    break
                if any(fields):
                    rows.append(SampleRow(lines_above, fields))
                lines_above = reader.line_num
        return rows

    def sample_whole_rows(self, data: bytes, count: int = SAMPLE_ROWS) -> list[SampleRow]:
        """Return the first rows that are not empty, without one that may have been cut short."""
        rows = self.sample_rows(data, count + 1)
        return rows[:-1] if len(data) > _SAMPLE_BYTES else rows[:count]


class _DelimiterScore(NamedTuple):
    """How well a delimiter suits a sample. Each field only breaks ties of those before it."""

    equally_wide_rows: int = 0
    is_tab_in_tsv: bool = False
    width: int = 0


def guess_delimiter(data: bytes, default: str, quoting: bool) -> str:
    """Return the delimiter that splits most of the first rows into equally many fields."""

    def score(delimiter: str) -> _DelimiterScore:
        rows = Dialect(delimiter, quoting).sample_rows(data)
        rows_by_width = Counter(len(row.fields) for row in rows)
        candidates = [(count, width) for width, count in rows_by_width.items() if width > 1]
        if not candidates:
            return _DelimiterScore()
        count, width = max(candidates)
        if 2 * count < len(rows):
            return _DelimiterScore()
        is_tab_in_tsv = delimiter == "\t" and default == "\t"
        return _DelimiterScore(count, is_tab_in_tsv, width)

    return max([default, *COMMON_DELIMITERS], key=score)


def filled_width(fields: list[str]) -> int:
    """Return how many fields a row has, without the empty ones at its end."""
    return max((number for number, field in enumerate(fields, 1) if field.strip()), default=0)


def match_length(pattern: bytes, data: bytes) -> int:
    """Return how many bytes at the start of `data` match `pattern`, which is 0 if none do."""
    match = re.match(pattern, data)
    return match.end() if match else 0
