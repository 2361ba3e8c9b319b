"""Collects what one chunk of a CSV file shows of a column's type, and examples for messages."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpuloader._sources.text.csv_dates import DATE_PATTERN, parse_dates
from gpuloader._sources.text.csv_types import (
    CANDIDATE_TYPES,
    NUMBER_PATTERN,
    TIME_TYPES,
    VALUE_TYPES,
    convert,
    full_match,
    normalize,
)

# A number with a decimal comma or separators of thousands, where 1,234 can be read in two ways.
_LOCALIZED_NUMBER = r"[+-]?(\d+,\d+(e[+-]?\d+)?|\d{1,3}([,.'\x{2019}\pZ]\d{3})+([,.]\d+)?)"
# A number such as 1.200, whose point may be the decimal mark or separate thousands.
_AMBIGUOUS_POINT = r"[+-]?[1-9]\d{0,2}\.\d{3}"
_DIGITS = r"[+-]?\d[\d,.]*"
_CURRENCY = r"\p{Sc}"
# A number with a unit, such as $5, 5% or 12 kg.
_AMOUNT = rf"-?{_CURRENCY}\pZ?{_DIGITS}|{_DIGITS}(\pZ?(%|{_CURRENCY})|\pZ[a-z]{{1,3}})"

_TRIAL_ROWS = 64  # a check that is likely to fail is tried on this many rows first


class ChunkExample(NamedTuple):
    """A field as it is written, and the number of the line where its row begins."""

    line: int
    text: str


class ChunkEvidence(NamedTuple):
    """What one chunk shows of one column. Each example is the first of its kind in the chunk.

    Attributes:
        possible_types: The types, other than string, that hold all of its values.
        num_values: How many values are not null.
        num_numbers: How many of those are plain numbers.
        num_dates: How many look like dates, whether or not they can be parsed.
        localized_number: A number with a decimal comma or separators of thousands.
        non_number: A value that is no number, plain or localized.
        date: A value that looks like a date.
        non_iso_date: The value at which the column stops being ISO 8601 of one form.
        format_mismatch: A value that does not follow `date_format`.
        amount: A value, if all of them are numbers with a unit.
        ambiguous_point: A number such as 1.200, in a file of semicolons.
        has_decimal_point: Whether such a file has a number like 1.25, which shows that the points
            are decimal marks.
    """

    possible_types: frozenset[pa.DataType]
    num_values: int
    num_numbers: int = 0
    num_dates: int = 0
    localized_number: str | None = None
    non_number: str | None = None
    date: ChunkExample | None = None
    non_iso_date: ChunkExample | None = None
    format_mismatch: ChunkExample | None = None
    amount: ChunkExample | None = None
    ambiguous_point: ChunkExample | None = None
    has_decimal_point: bool = False


class CsvColumn(NamedTuple):
    """One column of one chunk: its fields as they are written, and a way to find their lines."""

    texts: pa.ChunkedArray
    line_of_row: Callable[[int], int]

    def example_at(self, row: int) -> ChunkExample:
        return ChunkExample(self.line_of_row(row), self.texts[row].as_py())

    def first_example(self, mask: pa.ChunkedArray) -> ChunkExample | None:
        row = pc.index(mask, True).as_py()
        return self.example_at(row) if row >= 0 else None

    def first_text(self, mask: pa.ChunkedArray) -> str | None:
        matching = self.texts.filter(mask)
        return matching[0].as_py() if len(matching) else None


def collect_evidence(column: CsvColumn, normalized: pa.ChunkedArray) -> ChunkEvidence:
    """Find the types that hold a column's values, and examples of what rules the others out."""
    values = normalized.drop_null()
    if not len(values):
        is_blank = pc.all(full_match(column.texts, r"\s*")).as_py()
        return ChunkEvidence(frozenset(CANDIDATE_TYPES if is_blank else VALUE_TYPES), num_values=0)

    is_number = full_match(normalized, NUMBER_PATTERN)
    num_numbers = pc.sum(is_number).as_py()
    if num_numbers == len(values):
        return ChunkEvidence(frozenset(_number_types(values)), len(values), num_numbers)

    is_localized = pc.and_not(full_match(normalized, _LOCALIZED_NUMBER), is_number)
    is_non_number = pc.invert(pc.or_(is_number, is_localized))
    evidence = ChunkEvidence(
        possible_types=frozenset(),
        num_values=len(values),
        num_numbers=num_numbers,
        localized_number=column.first_text(is_localized),
        non_number=column.first_text(is_non_number),
    )
    if pc.all(full_match(values, "true|false")).as_py():
        evidence = evidence._replace(possible_types=frozenset([pa.bool_()]))
    elif time_types := _time_types(values):
        return evidence._replace(
            possible_types=frozenset(time_types),
            num_dates=len(values),
            date=column.first_example(normalized.is_valid()),
        )
    return _check_amounts_and_dates(evidence, column)


def _check_amounts_and_dates(evidence: ChunkEvidence, column: CsvColumn) -> ChunkEvidence:
    """Add the amounts or dates that a column has, though it cannot be parsed as such."""
    texts = normalize(column.texts, decimal=".")
    values = texts.drop_null()
    starts_with_amount = pc.all(full_match(values[:1], _AMOUNT)).as_py()
    if starts_with_amount and pc.all(full_match(values, _AMOUNT)).as_py():
        return evidence._replace(amount=column.first_example(texts.is_valid()))

    is_date = full_match(texts, DATE_PATTERN)
    num_dates = pc.sum(is_date).as_py()
    if not num_dates:
        return evidence

    def fits_no_time_type(last_row: int) -> bool:
        so_far = texts[: last_row + 1].drop_null()
        return not any(_can_convert(so_far, time_type) for time_type in TIME_TYPES)

    first_bad_row = bisect_left(range(len(texts)), True, key=fits_no_time_type)
    return evidence._replace(
        num_dates=num_dates,
        date=column.first_example(is_date),
        non_iso_date=column.example_at(min(first_bad_row, len(texts) - 1)),
    )


def check_points(
    evidence: ChunkEvidence, column: CsvColumn, normalized: pa.ChunkedArray
) -> ChunkEvidence:
    """Add whether the points in a column of floats are decimal marks or may separate thousands."""
    if pa.float64() not in evidence.possible_types or pa.int64() in evidence.possible_types:
        return evidence
    has_point = pc.match_substring(normalized, ".")
    is_ambiguous = full_match(normalized, _AMBIGUOUS_POINT)
    if pc.any(pc.and_not(has_point, is_ambiguous)).as_py():
        return evidence._replace(has_decimal_point=True)
    return evidence._replace(ambiguous_point=column.first_example(is_ambiguous))


def check_date_format(
    evidence: ChunkEvidence, column: CsvColumn, date_format: str
) -> ChunkEvidence:
    """Add the first value that does not follow `date_format`, if there is one."""
    texts = normalize(column.texts, decimal=".")
    for tried in (texts[:_TRIAL_ROWS], texts):  # most columns are no dates, and show it at once
        is_mismatch = pc.and_(tried.is_valid(), parse_dates(tried, date_format).is_null())
        if mismatch := column.first_example(is_mismatch):
            return evidence._replace(format_mismatch=mismatch)
    return evidence


def _number_types(values: pa.ChunkedArray) -> list[pa.DataType]:
    """Return the types that hold these numbers without loss."""
    if pc.any(full_match(values, r"[+-]?0\d.*")).as_py():  # a code, whose leading zeros matter
        return []
    types = []
    is_integer = full_match(values, r"[+-]?\d+")
    if pc.all(is_integer).as_py():
        types = [integer for integer in (pa.int64(), pa.uint64()) if _can_convert(values, integer)]

    magnitudes = pc.abs(values.cast(pa.float64()))
    may_be_rounded = pc.and_(is_integer, pc.greater_equal(magnitudes, 2.0**53))
    infinite = values.filter(pc.is_inf(magnitudes))
    has_overflowed = full_match(infinite, r".*\d")  # as 1e999 has, and the word inf has not
    if not pc.any(has_overflowed).as_py() and not pc.any(may_be_rounded).as_py():
        types.append(pa.float64())
    return types


def _time_types(values: pa.ChunkedArray) -> list[pa.DataType]:
    """Return the date and timestamp types that hold these strings as ISO 8601."""
    if not pc.all(full_match(values, r"\d{4}-\d\d-\d\d.*")).as_py():
        return []
    return [time_type for time_type in TIME_TYPES if _can_convert(values, time_type)]


def _can_convert(values: pa.ChunkedArray, arrow_type: pa.DataType) -> bool:
    try:
        # A cast that fails is slow, and goes on to the end.
        convert(values[:_TRIAL_ROWS], arrow_type)
        convert(values, arrow_type)
    except pa.ArrowInvalid:
        return False
    return True
