"""One block of a CSV file as columns of text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from gpuloader._base.errors import DataError, one_line
from gpuloader._sources.text.blocks import TextBlock
from gpuloader._sources.text.csv_dialect import OPTIONS, Dialect
from gpuloader._sources.text.csv_layout import CsvLayout


class CsvBlock:
    """Arrow cuts it into fields. The lines that messages name are looked up only when needed."""

    def __init__(
        self, block: TextBlock, layout: CsvLayout, quoting: bool, keeps_empty_rows: bool
    ) -> None:
        self._layout, self._keeps_empty_rows = layout, keeps_empty_rows
        self._dialect, self._block = Dialect(layout.delimiter, quoting).with_one_byte(block)
        # No column's name has a line break at its start.
        self._trailing = [f"\n{index}" for index in range(layout.trailing)]
        self._width = len(layout.names) + layout.trailing
        self._has_dropped_rows = False
        self._uneven_line = 0  # whose trailing delimiters differ from the first row's

    def fields(self, columns: list[str]) -> pa.Table:
        """Unless they are to be kept, rows in which every field is empty are left out."""
        names = self._layout.names
        table = self._read(columns or names[:1])
        if self._keeps_empty_rows or len(names) == 1:
            return table
        if pc.all(_has_text(table.select([0]))).as_py():
            return table
        if pc.all(has_text := _has_text(table)).as_py() or not table.num_rows:
            return table
        if table.num_columns < len(names):
            has_text = _has_text(self._read(names))
        self._has_dropped_rows = not pc.all(has_text).as_py()
        return table.filter(has_text)

    def _read(self, names: Sequence[str]) -> pa.Table:
        if (table := self._parsed(names)) is None:
            self._even_out_trailing_delimiters()
            if (table := self._parsed(names)) is None:
                raise self._block.error(0, "from here on it is not CSV")
        if self._dialect.delimiter == self._layout.delimiter or b'"' not in self._block.data:
            return table
        delimiters = self._dialect.delimiter, self._layout.delimiter  # in quotes, it is text
        return pa.table({name: pc.replace_substring(table[name], *delimiters) for name in names})

    def _parsed(self, names: Sequence[str]) -> pa.Table | None:
        """None if some row has too many fields or too few, or text in a trailing one."""
        data, ragged = self._block.data, []

        def on_ragged(row: Any) -> str:
            if not self._is_empty(row.text.encode()):
                ragged.append(row)
            return "error" if ragged else "skip"

        wanted = [*names, *self._trailing]
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(data),
                arrow_csv.ReadOptions(
                    use_threads=False,
                    block_size=len(data) + 1,
                    column_names=[*self._layout.names, *self._trailing],
                ),
                self._dialect.parse_options(
                    invalid_row_handler=on_ragged,
                    ignore_empty_lines=not (self._keeps_empty_rows and self._width == 1),
                ),
                arrow_csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(wanted, pa.string()),
                    include_columns=wanted,
                ),
            )
        except pa.ArrowInvalid as error:
            if ragged:
                return None
            raise self._block.error(0, f"from here on it is not CSV ({one_line(error)})") from None
        if self._trailing and pc.any(_has_text(table.select(self._trailing))).as_py():
            return None
        return table.select(names)

    def _even_out_trailing_delimiters(self) -> None:
        """Give each row as many as the first row has. Any other ragged row is an error."""
        dialect, layout = self._dialect, self._layout
        field, delimiter = dialect.field_pattern(), dialect.delimiter.encode()
        escaped = re.escape(delimiter)
        empty = rb'(?:""|[ ]*+)' if dialect.quoting else rb"[ ]*+"

        def fields(count: int) -> bytes:
            return rb"%b(?:%b%b){%d}" % (field, escaped, field, count - 1)

        width, named = len(layout.names), layout.named_width()
        even = re.compile(rb"%b(?:%b%b){%d}" % (fields(width), escaped, empty, layout.trailing))
        uneven = re.compile(rb"(%b)(?:%b%b)*+" % (fields(named), escaped, empty))
        pieces = []
        for record in dialect.records(self._block.data):
            text = record[1]
            if not (even.fullmatch(text) or self._is_empty(text)):
                if not (match := uneven.fullmatch(text)):
                    raise self._ragged(record)
                self._uneven_line = self._uneven_line or self._line_of(record)
                text = match[1] + delimiter * (self._width - named)
            pieces.append(text + record[0][len(record[1]) :])
        self._block = self._block._replace(data=b"".join(pieces))

    def _ragged(self, record: re.Match[bytes]) -> DataError:
        delimiter, text = self._dialect.delimiter, record[1].decode()
        field = self._dialect.field_pattern()
        found = len(
            re.findall(field + re.escape(delimiter.encode()), record[1] + delimiter.encode())
        )
        shown = text.replace(delimiter, self._layout.delimiter)[:60]
        return self._block.error(
            record.start(),
            f"{shown!r} has {found} field(s), not {len(self._layout.names)}; correct the row, "
            f"or pass skip_rows= (for a title above the header) or delimiter= {OPTIONS}",
        )

    def line_of_row(self, row: int) -> int:
        """Where a row of `fields` begins."""
        kept = (record for record, is_kept in self._rows() if is_kept)
        record = next(islice(kept, row, None), None)
        return self._line_of(record) if record else self._block.line

    def doubtful_lines(self, rows: int) -> dict[str, int]:
        """The first line of each kind that may need a warning. `fields` has given `rows` rows."""
        lines = {"uneven_row": self._uneven_line, "swallowed_rows": self._first_swallowed(rows)}
        if dropped := self._first_dropped():
            line, is_followed = dropped
            lines["inner_empty" if is_followed else "last_empty"] = line
        return {kind: line for kind, line in lines.items() if line}

    def _first_dropped(self) -> tuple[int, bool] | None:
        """The line of the first empty row that `fields` left out, and whether a row follows it."""
        if self._keeps_empty_rows:
            return None
        data = b"\n" + self._block.data
        if not (
            self._has_dropped_rows or (self._width == 1 and re.search(rb"\n[\r\n]|\r\r", data))
        ):
            return None
        rows = self._rows()
        for record, is_kept in rows:
            if not is_kept:
                return self._line_of(record), any(is_kept for _, is_kept in rows)
        return None

    def _first_swallowed(self, rows: int) -> int | None:
        """The line of the first record that would be several good rows if quotes were text."""
        block, delimiter = self._block, self._dialect.delimiter.encode()
        if delimiter in b",;":  # such files are written with quotes in mind
            return None
        if not self._dialect.quoting or b'"' not in block.data or block.count_lines() == rows:
            return None
        for record in self._dialect.records(block.data):
            if len(lines := record[1].splitlines()) > 1:
                first, *rest = (line.count(delimiter) + 1 for line in lines)
                if first == self._width and self._width in rest:
                    return self._line_of(record)
        return None

    def _rows(self) -> Iterator[tuple[re.Match[bytes], bool]]:
        """Each record that is as wide as a row, and whether `fields` keeps it."""
        delimiter = self._dialect.delimiter.encode()
        for record in self._dialect.records(self._block.data):
            text = record[1]
            if self._width == 1:
                yield record, self._keeps_empty_rows or bool(text)
            elif not self._is_empty(text):
                yield record, True
            elif text.count(delimiter) + 1 == self._width:
                yield record, self._keeps_empty_rows

    def _is_empty(self, record: bytes) -> bool:
        return not record.strip(self._dialect.delimiter.encode() + b' \t"')

    def _line_of(self, record: re.Match[bytes]) -> int:
        return self._block.line_at(record.start())


def _has_text(table: pa.Table) -> Any:
    return reduce(pc.or_, (pc.not_equal(pc.ascii_trim_whitespace(c), "") for c in table.columns))
