"""Recognises dates that are not ISO 8601, and parses them by a format that the user gives."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY_FORMS = [
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",  # 2020/1/31
    r"\d\d?[-/.]\d\d?[-/.]\d{4}",  # 31.1.2020
    r"\d\d?/\d\d?/\d\d",  # 1/31/20
    r"[0-3]\d[-.][0-3]\d[-.]\d\d",  # 31.01.20, but not a version such as 1.2.10
    rf"\d\d?\.?[-/ ]?{_MONTH}[-/ ,]*(\d\d)?\d\d",  # 31 Jan 2020
    rf"{_MONTH}[- ]\d\d?[-, ]+\d{{4}}",  # Jan 31, 2020
]
_WEEKDAY = r"[a-z]{3,9},? "
_TIME_OF_DAY = r"[ t,:]+\d\d?[:.]\d\d.{0,30}"
DATE_PATTERN = rf"({_WEEKDAY})?({'|'.join(_DAY_FORMS)})({_TIME_OF_DAY})?"

_EXAMPLE_TIME = datetime(2001, 11, 22, 13, 44, 55, tzinfo=UTC)
_TIME_DIRECTIVES = "HIMSfzcX"


def validate_date_format(given: str | Mapping[str, str] | None) -> str | dict[str, str] | None:
    """Check the option `date_format`, and return it. A mapping comes back sorted by column."""
    if given is None:
        return None
    date_formats = given.values() if isinstance(given, Mapping) else [given]
    for date_format in date_formats:
        if not _is_valid_format(date_format):
            raise ValueError(
                "date_format must be a format of strptime such as '%d/%m/%Y', or a dict of them "
                f"by column, not {date_format!r}"
            )
    return dict(sorted(given.items())) if isinstance(given, Mapping) else given


def _is_valid_format(date_format: object) -> bool:
    if not isinstance(date_format, str) or not _directives(date_format):
        return False
    try:
        datetime.strptime(_EXAMPLE_TIME.strftime(date_format), date_format)
    except (ValueError, re.error):
        return False
    return "Z" not in _directives(date_format)  # strptime reads a zone's name, and ignores it


def date_type(date_format: str) -> pa.DataType:
    """Return the type of a column that follows this format: a date, or a timestamp."""
    directives = _directives(date_format)
    if directives.isdisjoint(_TIME_DIRECTIVES):
        return pa.date32()
    return pa.timestamp("us", "UTC" if "z" in directives else None)


def parse_dates(texts: pa.ChunkedArray, date_format: str) -> pa.ChunkedArray:
    """Parse strings as dates or timestamps, with a null for one that does not follow the format.

    Only the first such null can be relied on: after it, valid strings may be null too.
    """
    result_type = date_type(date_format)
    timestamp_type = pa.timestamp("us", getattr(result_type, "tz", None))
    by_arrow = pc.strptime(texts, date_format, "us", error_is_null=True).cast(pa.timestamp("us"))

    # Arrow lacks %f, takes 24 for a year of four digits, and in older versions makes 31 February
    # a day of March. Python is slower, but decides wherever one of those may have happened.
    has_full_year = pc.greater_equal(pc.year(by_arrow), 1000)
    may_have_rolled_over = pc.less_equal(pc.day(by_arrow), 4)  # 3 days, and a zone may add one
    is_trusted = pc.and_not(has_full_year, may_have_rolled_over).fill_null(False)
    doubtful = pc.unique(texts.filter(pc.invert(is_trusted)).drop_null())
    parsed = []
    for text in doubtful.to_pylist():
        try:
            parsed.append(datetime.strptime(text, date_format))
        except ValueError:
            break
    positions = pc.index_in(texts, doubtful[: len(parsed)])
    by_python = pa.array(parsed, timestamp_type).take(positions)
    times = pc.if_else(is_trusted, by_arrow.cast(timestamp_type), by_python)

    # A format of only digits needs all of them, or %Y%m%d would read 202411 as 1 January.
    example = _EXAMPLE_TIME.strftime(date_format)
    if example.isdigit():
        has_all_digits = pc.equal(pc.utf8_length(texts), len(example))
        times = pc.if_else(has_all_digits, times, None)
    return times.cast(result_type)


def _directives(date_format: str) -> set[str]:
    """Return the letters that follow a percent sign in a format."""
    return set(re.findall("%(.)", date_format)) - {"%"}
