"""Splits one chunk of a CSV file into columns of strings."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from gpuloader._base.errors import DataError, one_line
from gpuloader._sources.text.chunks import TextChunk
from gpuloader._sources.text.csv_dialect import TO_CSV_CLASS, Dialect
from gpuloader._sources.text.csv_layout import CsvLayout


class CsvChunk:
    """A chunk of CSV rows, which Arrow splits into fields.

    The line numbers that messages name are looked up only when they are needed.
    """

    def __init__(
        self, chunk: TextChunk, layout: CsvLayout, quoting: bool, keeps_empty_rows: bool
    ) -> None:
        self._layout = layout
        self._keeps_empty_rows = keeps_empty_rows
        dialect = Dialect(layout.delimiter, quoting)
        self._dialect, self._chunk = dialect.with_one_byte_delimiter(chunk)
        # Arrow needs a name for each trailing field. No real name begins with a line break.
        self._trailing_names = [f"\n{index}" for index in range(layout.trailing_fields)]
        self._width = len(layout.names) + layout.trailing_fields
        self._has_dropped_rows = False
        # The first line whose trailing delimiters differ from those of the file's first row.
        self._first_uneven_line: int | None = None

    def read_strings(self, columns: list[str]) -> pa.Table:
        """Return these columns as strings. With no columns, return the first one.

        Rows in which every field is empty are dropped, unless the user asked to keep them.
        """
        all_names = self._layout.names
        table = self._read(columns or all_names[:1])
        if self._keeps_empty_rows or len(all_names) == 1:
            return table

        # Look at as few columns as it takes to show that no row is empty.
        if pc.all(_has_text(table.select([0]))).as_py():
            return table
        has_text = _has_text(table)
        if pc.all(has_text).as_py() or not table.num_rows:
            return table
        if table.num_columns < len(all_names):
            has_text = _has_text(self._read(all_names))
        self._has_dropped_rows = not pc.all(has_text).as_py()
        return table.filter(has_text)

    def _read(self, names: Sequence[str]) -> pa.Table:
        table = self._try_read(names)
        if table is None:
            self._even_out_trailing_delimiters()
            table = self._try_read(names)
        if table is None:
            raise self._chunk.error(0, "from here on it is not CSV")

        substitute = self._dialect.delimiter
        delimiter = self._layout.delimiter
        if substitute == delimiter or b'"' not in self._chunk.data:
            return table
        # A long delimiter was also replaced inside quotes, where it is text.
        return pa.table(
            {name: pc.replace_substring(table[name], substitute, delimiter) for name in names}
        )

    def _try_read(self, names: Sequence[str]) -> pa.Table | None:
        """Return the columns, or None if a row has the wrong width or text in a trailing field."""
        has_ragged_row = False

        def on_invalid_row(row: arrow_csv.InvalidRow) -> str:
            nonlocal has_ragged_row
            if not self._is_empty(row.text.encode()):
                has_ragged_row = True
            return "error" if has_ragged_row else "skip"

        data = self._chunk.data
        trailing = self._trailing_names
        wanted = [*names, *trailing]
        keeps_empty_lines = self._keeps_empty_rows and self._width == 1
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(data),
                arrow_csv.ReadOptions(
                    use_threads=False,
                    block_size=len(data) + 1,
                    column_names=[*self._layout.names, *trailing],
                ),
                self._dialect.parse_options(
                    invalid_row_handler=on_invalid_row, ignore_empty_lines=not keeps_empty_lines
                ),
                arrow_csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(wanted, pa.string()),
                    include_columns=wanted,
                ),
            )
        except pa.ArrowInvalid as error:
            if has_ragged_row:
                return None
            raise self._chunk.error(0, f"from here on it is not CSV ({one_line(error)})") from None
        if trailing and pc.any(_has_text(table.select(trailing))).as_py():
            return None
        return table.select(names)

    def _even_out_trailing_delimiters(self) -> None:
        """Rewrite the chunk so that each row ends in as many delimiters as the file's first row.

        A row that is ragged in any other way is an error.
        """
        layout = self._layout
        delimiter = self._dialect.delimiter.encode()
        field = self._dialect.field_pattern()
        blank = rb'(?:""|[ ]*+)' if self._dialect.quoting else rb"[ ]*+"
        further_field = rb"(?:%b%b)" % (re.escape(delimiter), field)
        further_blank = rb"(?:%b%b)" % (re.escape(delimiter), blank)

        def fields(count: int) -> bytes:
            return rb"%b%b{%d}" % (field, further_field, count - 1)

        named_width = layout.named_width()
        even_row = re.compile(
            rb"%b%b{%d}" % (fields(len(layout.names)), further_blank, layout.trailing_fields)
        )
        uneven_row = re.compile(rb"(?P<named>%b)%b*+" % (fields(named_width), further_blank))

        rewritten = []
        for record in self._dialect.records(self._chunk.data):
            text = record["text"]
            if not even_row.fullmatch(text) and not self._is_empty(text):
                match = uneven_row.fullmatch(text)
                if match is None:
                    raise self._ragged_row_error(record)
                if self._first_uneven_line is None:
                    self._first_uneven_line = self._line_of(record)
                text = match["named"] + delimiter * (self._width - named_width)
            rewritten.append(text + record["line_break"])
        self._chunk = self._chunk._replace(data=b"".join(rewritten))

    def _ragged_row_error(self, record: re.Match[bytes]) -> DataError:
        delimiter = self._dialect.delimiter.encode()
        delimited_field = self._dialect.field_pattern() + re.escape(delimiter)
        width = len(re.findall(delimited_field, record["text"] + delimiter))
        written = record["text"].decode().replace(self._dialect.delimiter, self._layout.delimiter)
        return self._chunk.error(
            record.start(),
            f"{written[:60]!r} has {width} field(s), not {len(self._layout.names)}; correct the "
            f"row, or pass skip_rows= (for a title above the header) or delimiter= {TO_CSV_CLASS}",
        )

    def line_of_row(self, row: int) -> int:
        """Return the number of the line where a row of `read_strings` begins."""
        kept = (record for record, is_kept in self._row_records() if is_kept)
        record = next(islice(kept, row, None), None)
        return self._line_of(record) if record else self._chunk.first_line

    def doubtful_lines(self, num_rows: int) -> dict[str, int]:
        """Return the first line of each kind that may need a warning.

        Call it after `read_strings`, with the number of rows that that returned.
        """
        lines = {}
        if self._first_uneven_line:
            lines["uneven_row"] = self._first_uneven_line
        if line := self._first_line_that_swallows_rows(num_rows):
            lines["swallowed_rows"] = line
        if dropped := self._first_dropped_row():
            line, is_followed_by_row = dropped
            lines["empty_between_rows" if is_followed_by_row else "empty_at_end"] = line
        return lines

    def _first_dropped_row(self) -> tuple[int, bool] | None:
        """Return the line of the first empty row that was dropped, and whether a row follows it."""
        if self._keeps_empty_rows:
            return None
        if self._width == 1:  # its empty rows are empty lines, which Arrow has dropped
            has_dropped_rows = bool(re.search(rb"\n[\r\n]|\r\r", b"\n" + self._chunk.data))
        else:
            has_dropped_rows = self._has_dropped_rows
        if not has_dropped_rows:
            return None
        records = self._row_records()
        for record, is_kept in records:
            if not is_kept:
                is_followed_by_row = any(is_later_kept for _, is_later_kept in records)
                return self._line_of(record), is_followed_by_row
        return None

    def _first_line_that_swallows_rows(self, num_rows: int) -> int | None:
        """Return the line of the first record that would be several rows if quotes were text."""
        chunk = self._chunk
        delimiter = self._dialect.delimiter.encode()
        if delimiter in (b",", b";"):  # such files are written with quotes in mind
            return None
        if not self._dialect.quoting or b'"' not in chunk.data or chunk.count_lines() == num_rows:
            return None
        for record in self._dialect.records(chunk.data):
            lines = record["text"].splitlines()
            if len(lines) > 1:
                first_width, *later_widths = (line.count(delimiter) + 1 for line in lines)
                if first_width == self._width and self._width in later_widths:
                    return self._line_of(record)
        return None

    def _row_records(self) -> Iterator[tuple[re.Match[bytes], bool]]:
        """Yield each record that is as wide as a row, and whether `read_strings` keeps it."""
        delimiter = self._dialect.delimiter.encode()
        for record in self._dialect.records(self._chunk.data):
            text = record["text"]
            if self._width == 1:
                yield record, self._keeps_empty_rows or bool(text)
            elif not self._is_empty(text):
                yield record, True
            elif text.count(delimiter) + 1 == self._width:
                yield record, self._keeps_empty_rows

    def _is_empty(self, record: bytes) -> bool:
        return not record.strip(self._dialect.delimiter.encode() + b' \t"')

    def _line_of(self, record: re.Match[bytes]) -> int:
        return self._chunk.line_at(record.start())


def _has_text(table: pa.Table) -> pa.ChunkedArray:
    """Return a mask of the rows in which some field is not blank."""
    masks = (pc.not_equal(pc.ascii_trim_whitespace(column), "") for column in table.columns)
    return reduce(pc.or_, masks)
