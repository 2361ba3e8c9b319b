"""Finds a title or comments above a CSV header. Lines are skipped only if they cannot be data."""

from __future__ import annotations

import re
from typing import NamedTuple

from gpuloader._sources.text.csv_dates import DATE_PATTERN
from gpuloader._sources.text.csv_dialect import (
    COMMON_DELIMITERS,
    SAMPLE_ROWS,
    Dialect,
    SampleRow,
    filled_width,
    guess_delimiter,
    match_length,
)
from gpuloader._sources.text.csv_types import NULL_STRINGS, NUMBER_PATTERN

_COMMENTS_AND_BLANK_LINES = rb"(?>(?:#[^\r\n]*+|[ \t]*+)(?:\r\n?|\n))*+"
_MAX_TITLE_ROWS = 20
_NUMBER_WITH_COMMA = r"[+-]?\d[\d.]*,[\d,.]+"
_TYPED_VALUE = re.compile(rf"(?i){NUMBER_PATTERN}|{_NUMBER_WITH_COMMA}|true|false|{DATE_PATTERN}")


class Title(NamedTuple):
    """How many lines lie above the header, and the delimiter of the table beneath them."""

    num_lines: int
    delimiter: str


def find_title(data: bytes, dialect: Dialect, is_guessed: bool) -> Title | None:
    """Return the title at the top of `data`, or None if it has none.

    Args:
        data: The top of a file, in whole lines.
        dialect: The file's dialect, if it has no title.
        is_guessed: Whether the dialect's delimiter is a guess, which a title may have misled.
    """
    starts_with_comment = data.startswith(b"#")
    top_rows = dialect.sample_whole_rows(data, SAMPLE_ROWS if starts_with_comment else 2)
    is_table = _is_table(top_rows)
    if is_table and not starts_with_comment:
        return None

    comments_end = match_length(_COMMENTS_AND_BLANK_LINES, data)
    comments = data[:comments_end].splitlines()
    rest = data[comments_end:]
    likeliest = dialect.delimiter
    delimiters = [likeliest]
    if is_guessed and not is_table:
        likeliest = guess_delimiter(rest, dialect.delimiter, dialect.quoting)
        delimiters = list(dict.fromkeys([likeliest, *COMMON_DELIMITERS]))

    for delimiter in delimiters:
        candidate = Dialect(delimiter, dialect.quoting)
        comment_rows = _split_comments(comments, candidate)
        rows = comment_rows + _split_rows(rest, candidate, lines_above=len(comments))
        first = max(len(comment_rows) - 1, 0)  # the last comment may be the header
        for index in range(first, min(first + _MAX_TITLE_ROWS, len(rows))):
            header = rows[index]
            if len(header.fields) == 1 and delimiter != likeliest:
                continue
            if _is_header(header, above=rows[:index], body=rows[index + 1 :]):
                return Title(header.lines_above, delimiter) if index > 0 else None
    return None


def _split_comments(comments: list[bytes], dialect: Dialect) -> list[SampleRow]:
    """Split comment lines into fields one by one, since a comment may leave a quote open."""
    return [
        SampleRow(lines_above, row.fields)
        for lines_above, comment in enumerate(comments)
        for row in dialect.sample_rows(comment)
        if filled_width(row.fields)
    ]


def _split_rows(data: bytes, dialect: Dialect, lines_above: int) -> list[SampleRow]:
    """Return the first rows that are not blank, of text that has `lines_above` lines above it."""
    return [
        SampleRow(lines_above + row.lines_above, row.fields)
        for row in dialect.sample_whole_rows(data)
        if filled_width(row.fields)
    ]


def _is_table(rows: list[SampleRow]) -> bool:
    """Return whether the rows make a table of several columns, with the first as its header."""
    if not rows:
        return True
    widths = {len(row.fields) for row in rows}
    return len(widths) == 1 and filled_width(rows[0].fields) > 1


def _is_header(header: SampleRow, above: list[SampleRow], body: list[SampleRow]) -> bool:
    """Return whether a row is surely the header of `body`, with nothing but a title above it."""
    names = [field.strip() for field in header.fields if field.strip()]
    if any(_TYPED_VALUE.fullmatch(name) or name in NULL_STRINGS for name in names):
        return False
    if len(header.fields) > 1 and filled_width(header.fields) == 1:  # a title, padded to width
        return False
    if not all(_fits_header(row, header) for row in body):
        return False
    if not _may_be_title(above, header):
        return False
    if _has_typed_column(header, body):
        return True

    # If all columns are text, the rows above may be the top of a file with ragged rows. They are
    # a title only if they are comments, or an empty line sets them apart.
    if not above or len(names) == 1 or _is_comment(header):
        return False
    if any(_count_filled(row.fields) > 1 and _fits_header(row, header) for row in above):
        return False
    if all(map(_is_comment, above)):
        return True
    last_above = above[-1]
    has_gap = header.lines_above > last_above.lines_above + 1
    return has_gap and _count_filled(last_above.fields) == 1 and bool(body)


def _may_be_title(above: list[SampleRow], header: SampleRow) -> bool:
    """Return whether these rows can be neither a table of their own nor the top of this one."""
    if len(header.fields) == 1:
        return all(row.fields[0].startswith("# ") for row in above)
    wide_rows = [row for row in above if _count_filled(row.fields) > 1]
    if any(_fits_header(row, header) and not _is_prose(row, header) for row in wide_rows):
        return False
    uncommented = [row for row in wide_rows if not _is_comment(row)]
    return len(uncommented) <= 1


def _has_typed_column(header: SampleRow, body: list[SampleRow]) -> bool:
    """Return whether some name stands above nothing but numbers, dates or bools."""
    columns = zip(header.fields, *(row.fields for row in body), strict=False)
    for name, *fields in columns:
        values = [value for value in map(str.strip, fields) if value not in NULL_STRINGS]
        if name.strip() and values and all(map(_TYPED_VALUE.fullmatch, values)):
            return True
    return False


def _fits_header(row: SampleRow, header: SampleRow) -> bool:
    """Return whether a row is as wide as the header, apart from delimiters at the end of either."""
    is_too_wide = filled_width(row.fields) > len(header.fields)
    is_too_narrow = len(row.fields) < filled_width(header.fields)
    return not is_too_wide and not is_too_narrow


def _is_prose(row: SampleRow, header: SampleRow) -> bool:
    """Return whether a row is a comment of several words, or one spaced unlike the header."""
    if re.match(r"#+ +\S+ +\S", row.fields[0]):
        return True
    is_spaced = all(field.startswith(" ") for field in row.fields[1:] if field)
    return _is_comment(row) and is_spaced and not header.fields[1].startswith(" ")


def _is_comment(row: SampleRow) -> bool:
    return row.fields[0].startswith("#")


def _count_filled(fields: list[str]) -> int:
    return len([field for field in fields if field.strip()])
