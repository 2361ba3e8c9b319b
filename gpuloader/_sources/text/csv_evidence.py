"""What the blocks of a CSV file show of each column's type, and the values that messages quote."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpuloader._sources.text.csv_dates import DATE, parsed_dates
from gpuloader._sources.text.csv_types import NUMBER, TIMES, TYPES, cleaned, converted, matches

# With a decimal comma or separators of thousands, where 1,234 can be read in two ways.
_LOCAL_NUMBER = r"[+-]?(\d+,\d+(e[+-]?\d+)?|\d{1,3}([,.'\x{2019}\pZ]\d{3})+([,.]\d+)?)"
_POINT_OR_THOUSANDS = r"[+-]?[1-9]\d{0,2}\.\d{3}"
_DIGITS, _CURRENCY = r"[+-]?\d[\d,.]*", r"\p{Sc}"
_AMOUNT = rf"-?{_CURRENCY}\pZ?{_DIGITS}|{_DIGITS}(\pZ?(%|{_CURRENCY})|\pZ[a-z]{{1,3}})"


class Example(NamedTuple):
    line: int
    text: str


class Evidence(NamedTuple):
    """Of a column in one block. `local` and `other` are examples of what is no plain number."""

    fits: frozenset[pa.DataType]
    values: int
    numbers: int = 0
    local: str | None = None
    other: str | None = None
    dates: int = 0  # values that look like dates, whether or not they can be read
    date: Example | None = None
    bad_date: Example | None = None  # the first value that ISO 8601 does not account for
    misfit: Example | None = None  # the first value that does not follow `date_format`
    amount: Example | None = None  # if every value is a number with a unit
    grouped: Example | None = None  # such as 1.200, in a file of semicolons
    has_plain_point: bool = False  # such as 1.25, which shows the points there to be decimal


class CsvColumn(NamedTuple):
    """Of one block: its fields as written, and how to find the line of one."""

    texts: pa.ChunkedArray
    line_of_row: Callable[[int], int]

    def example(self, row: int) -> Example:
        return Example(self.line_of_row(row), self.texts[row].as_py())

    def first(self, mask: pa.ChunkedArray) -> Example | None:
        row = pc.index(mask, True).as_py()
        return self.example(row) if row >= 0 else None


def evidence_of(column: CsvColumn, clean: pa.ChunkedArray) -> Evidence:
    texts, values = column.texts, clean.drop_null()
    if not len(values):
        is_empty = pc.all(matches(texts, r"\s*")).as_py()
        return Evidence(frozenset(TYPES if is_empty else TYPES[1:]), 0)
    is_number = matches(clean, NUMBER)
    if (numbers := pc.sum(is_number).as_py()) == len(values):
        return Evidence(frozenset(_number_types(values)), numbers, numbers)
    is_local = pc.and_not(matches(clean, _LOCAL_NUMBER), is_number)
    is_other = pc.invert(pc.or_(is_number, is_local))
    local, other = (
        next(iter(texts.filter(each)[:1].to_pylist()), None) for each in (is_local, is_other)
    )
    fits = []
    if pc.all(matches(values, "true|false")).as_py():
        fits = [pa.bool_()]
    elif pc.all(matches(values, r"\d{4}-\d\d-\d\d.*")).as_py():
        fits = [kind for kind in TIMES if _holds(kind, values)]
    evidence = Evidence(frozenset(fits), len(values), numbers, local, other)
    if fits and fits != [pa.bool_()]:
        return evidence._replace(dates=len(values), date=column.first(clean.is_valid()))
    return _with_lookalikes(evidence, column)


def _with_lookalikes(evidence: Evidence, column: CsvColumn) -> Evidence:
    """Look for dates and amounts in what is going to be text."""
    texts = cleaned(column.texts, ".")
    values = texts.drop_null()
    if all(pc.all(matches(some, _AMOUNT)).as_py() for some in (values[:1], values)):
        return evidence._replace(amount=column.first(texts.is_valid()))
    is_date = matches(texts, DATE)
    if not (dates := pc.sum(is_date).as_py()):
        return evidence

    def is_beyond_iso(row: int) -> bool:
        return not any(_holds(kind, texts[: row + 1].drop_null()) for kind in TIMES)

    bad_row = min(bisect_left(range(len(texts)), True, key=is_beyond_iso), len(texts) - 1)
    date, bad_date = column.first(is_date), column.example(bad_row)
    return evidence._replace(dates=dates, date=date, bad_date=bad_date)


def with_points(evidence: Evidence, column: CsvColumn, clean: pa.ChunkedArray) -> Evidence:
    """Look for points that may separate thousands."""
    if pa.float64() not in evidence.fits or pa.int64() in evidence.fits:
        return evidence
    is_grouped = matches(clean, _POINT_OR_THOUSANDS)
    if pc.any(pc.and_not(pc.match_substring(clean, "."), is_grouped)).as_py():
        return evidence._replace(has_plain_point=True)
    return evidence._replace(grouped=column.first(is_grouped))


def with_misfit(evidence: Evidence, column: CsvColumn, date_format: str) -> Evidence:
    texts = cleaned(column.texts, ".")
    for some in (texts[:64], texts):  # most columns are no dates, and show it at once
        is_misfit = pc.and_(some.is_valid(), parsed_dates(some, date_format).is_null())
        if misfit := column.first(is_misfit):
            return evidence._replace(misfit=misfit)
    return evidence


def merged_evidence(found: list[tuple[str, Evidence]]) -> dict[str, Any]:
    """Of a whole column, in JSON's types. `found` has each block's file and evidence."""
    fits = frozenset(TYPES).intersection(*{each.fits for _, each in found})
    merged: dict[str, Any] = {
        "fits": [str(kind) for kind in TYPES if kind in fits],
        "values": sum(each.values for _, each in found),
        "numbers": sum(each.numbers for _, each in found),
        "local": next(([file, each.local] for file, each in found if each.local), None),
        "other": next(([file, each.other] for file, each in found if each.other), None),
    }

    def first(kind: str) -> list[Any] | None:
        examples = ((file, getattr(each, kind)) for file, each in found)
        return next(([file, *example] for file, example in examples if example), None)

    examples = {"misfit": first("misfit")}
    if not fits and 2 * sum(each.dates for _, each in found) > merged["values"]:
        examples["date"] = first("bad_date") or first("date")
    if all(each.amount or not each.values for _, each in found):
        examples["amount"] = first("amount")
    if pa.float64() in fits and not any(each.has_plain_point for _, each in found):
        examples["grouped"] = first("grouped")
    return merged | {kind: example for kind, example in examples.items() if example}


def _number_types(values: pa.ChunkedArray) -> list[pa.DataType]:
    if pc.any(matches(values, r"[+-]?0\d.*")).as_py():  # a code, whose zeros matter
        return []
    is_whole = matches(values, r"[+-]?\d+")
    kinds = [pa.int64(), pa.uint64()] if pc.all(is_whole).as_py() else []
    kinds = [kind for kind in kinds if _holds(kind, values)]
    sizes = pc.abs(values.cast(pa.float64()))
    rounds = pc.and_(is_whole, pc.greater_equal(sizes, 2.0**53))
    overflows = pc.any(matches(values.filter(pc.is_inf(sizes)), r".*\d")).as_py()
    return kinds if overflows or pc.any(rounds).as_py() else [*kinds, pa.float64()]


def _holds(kind: pa.DataType, values: pa.ChunkedArray) -> bool:
    with suppress(pa.ArrowInvalid):
        converted(values[:64], kind)  # a cast that fails is slow, and goes on to the end
        converted(values, kind)
        return True
    return False
