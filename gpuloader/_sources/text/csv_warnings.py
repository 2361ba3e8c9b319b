"""Warns about CSV that can be read in two ways.

The warnings are made from what the scan stores, so opening through an index gives them too.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from gpuloader._sources.text.base import ChunkSurvey
from gpuloader._sources.text.csv_dialect import TO_CSV_CLASS
from gpuloader._sources.text.csv_inference import ColumnEvidence, keep_as_text_remedy
from gpuloader._table import Item

# The keys are the kinds of doubtful line. Index files store them.
_ROW_WARNINGS = {
    "empty_row": (
        "every field of this row is empty, and such rows are passed over; pass "
        f"skip_empty_rows=False {TO_CSV_CLASS} to load them as nulls, or True if they are no data"
    ),
    "empty_line": (
        "the file has one column, and its empty lines are passed over; pass "
        f"skip_empty_rows=False {TO_CSV_CLASS} to load them as nulls, or True if they are no data"
    ),
    "swallowed_rows": (
        "a quoted field runs over lines that look like rows of their own, and makes one row of "
        f"them; if quotes are plain text, pass quoting=False {TO_CSV_CLASS}"
    ),
    "uneven_row": (
        "this row ends in more delimiters than the first row, or in fewer, and they are passed "
        "over; if one of its fields holds a delimiter, quote that field"
    ),
}


def merge_doubtful_lines(
    surveys: Iterable[ChunkSurvey[Any]], is_one_column: bool
) -> dict[str, int]:
    """Return a file's first doubtful line of each kind, given the surveys of its chunks in order.

    Empty rows beneath the file's last row do not count.
    """
    first_lines: dict[str, int] = {}
    empty_kind = "empty_line" if is_one_column else "empty_row"
    # An empty row at the end of a chunk counts only if a later chunk has rows.
    earlier_empty_row = None
    for survey in surveys:
        lines = dict(survey.doubtful_lines)
        empty_between_rows = lines.pop("empty_between_rows", None)
        empty_at_end = lines.pop("empty_at_end", None)
        if survey.rows and earlier_empty_row:
            first_lines.setdefault(empty_kind, earlier_empty_row)
        if empty_between_rows:
            first_lines.setdefault(empty_kind, empty_between_rows)
        if not earlier_empty_row:
            earlier_empty_row = empty_at_end
        first_lines = lines | first_lines
    return first_lines


def warn_about_rows(
    lines_by_file: Iterable[tuple[str, Mapping[str, int]]], skips_empty_rows_quietly: bool
) -> None:
    """Warn once about each kind of doubtful line, given each file's name and such lines."""
    locations: dict[str, list[str]] = {}
    for file_name, lines in lines_by_file:
        for kind, line in lines.items():
            locations.setdefault(kind, []).append(f"{file_name}, line {line}")
    for kind, (first, *others) in locations.items():
        if skips_empty_rows_quietly and kind in ("empty_row", "empty_line"):
            continue
        more = f" (and in {len(others)} more of the files)" if others else ""
        warnings.warn(f"{first}{more}: {_ROW_WARNINGS[kind]}", stacklevel=1)


def warn_about_values(name: str, evidence: ColumnEvidence, cast: Item | None) -> None:
    """Warn if a column can be loaded, but perhaps not as it was meant."""
    keep_as_text = keep_as_text_remedy(name)
    is_cast_to_float = cast is not None and cast.dtype.kind == "f"
    if evidence.ambiguous_point and not is_cast_to_float:
        message = (
            f"{evidence.ambiguous_point.describe(name)}, which is read with a decimal point; if "
            f'the point separates thousands, pass decimal="," {TO_CSV_CLASS}, or else '
            f"dtypes={{{name!r}: float}} to the dataset"
        )
    elif evidence.unparsed_date and evidence.format_mismatch:
        message = (
            f"{evidence.format_mismatch.describe(name)}, which does not follow date_format=, so "
            "all of it is text; correct one or the other, give a dict of formats by column, or "
            f"{keep_as_text}"
        )
    elif evidence.unparsed_date:
        message = (
            f"{evidence.unparsed_date.describe(name)}, so its dates stay text; write them all in "
            f"one form of ISO 8601, pass a date_format= such as '%d/%m/%Y' {TO_CSV_CLASS}, or "
            f"{keep_as_text}"
        )
    elif evidence.amount:
        message = (
            f"{evidence.amount.describe(name)}, so its numbers stay text; remove their units, "
            f"or {keep_as_text}"
        )
    else:
        return
    warnings.warn(message, stacklevel=1)
