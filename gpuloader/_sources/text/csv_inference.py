"""Chooses for each CSV column a type that holds every value of every file."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._sources.text.csv_dialect import TO_CSV_CLASS
from gpuloader._sources.text.csv_evidence import ChunkEvidence, ChunkExample
from gpuloader._sources.text.csv_types import CANDIDATE_TYPES


class FileExample(NamedTuple):
    """A field as it is written, and its file. An index stores it as a list, in this order."""

    file_name: str
    text: str

    def describe(self, column: str) -> str:
        """Return the start of a message about this value."""
        return f"{self.file_name}: column {column!r} has {self.text!r}"


class LineExample(NamedTuple):
    """A field as it is written, and its line. An index stores it as a list, in this order."""

    file_name: str
    line: int
    text: str

    def describe(self, column: str) -> str:
        """Return the start of a message about this value."""
        return f"{self.file_name}, line {self.line}: column {column!r} has {self.text[:60]!r}"


class ColumnEvidence(NamedTuple):
    """What all files show of one column. `ChunkEvidence` describes the fields.

    `possible_types` has the best type first. `unparsed_date` is set if most values look like dates,
    and no type holds them all.
    """

    possible_types: list[pa.DataType]
    num_values: int
    num_numbers: int
    localized_number: FileExample | None
    non_number: FileExample | None
    format_mismatch: LineExample | None
    unparsed_date: LineExample | None
    amount: LineExample | None
    ambiguous_point: LineExample | None

    def to_json(self) -> dict[str, Any]:
        """Return the form that index files store. Its keys must not change."""
        stored = {
            "fits": [str(arrow_type) for arrow_type in self.possible_types],
            "values": self.num_values,
            "numbers": self.num_numbers,
            "local": list(self.localized_number) if self.localized_number else None,
            "other": list(self.non_number) if self.non_number else None,
        }
        examples = {
            "misfit": self.format_mismatch,
            "date": self.unparsed_date,
            "amount": self.amount,
            "grouped": self.ambiguous_point,
        }
        return stored | {key: list(example) for key, example in examples.items() if example}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> ColumnEvidence:
        def file_example(key: str) -> FileExample | None:
            return FileExample(*stored[key]) if stored[key] else None

        def line_example(key: str) -> LineExample | None:
            return LineExample(*stored[key]) if key in stored else None

        return cls(
            possible_types=[
                arrow_type for arrow_type in CANDIDATE_TYPES if str(arrow_type) in stored["fits"]
            ],
            num_values=stored["values"],
            num_numbers=stored["numbers"],
            localized_number=file_example("local"),
            non_number=file_example("other"),
            format_mismatch=line_example("misfit"),
            unparsed_date=line_example("date"),
            amount=line_example("amount"),
            ambiguous_point=line_example("grouped"),
        )


def merge_evidence(files_and_chunks: list[tuple[str, ChunkEvidence]]) -> ColumnEvidence:
    """Combine what each chunk shows of a column. Each chunk comes with the name of its file."""

    def first_text(get_text: Callable[[ChunkEvidence], str | None]) -> FileExample | None:
        for file_name, chunk in files_and_chunks:
            if text := get_text(chunk):
                return FileExample(file_name, text)
        return None

    def first(get_example: Callable[[ChunkEvidence], ChunkExample | None]) -> LineExample | None:
        for file_name, chunk in files_and_chunks:
            if example := get_example(chunk):
                return LineExample(file_name, example.line, example.text)
        return None

    chunks = [chunk for _, chunk in files_and_chunks]
    distinct_type_sets = {chunk.possible_types for chunk in chunks}
    possible_types = frozenset(CANDIDATE_TYPES).intersection(*distinct_type_sets)
    num_values = sum(chunk.num_values for chunk in chunks)
    num_dates = sum(chunk.num_dates for chunk in chunks)

    unparsed_date = amount = ambiguous_point = None
    if not possible_types and 2 * num_dates > num_values:
        unparsed_date = first(lambda chunk: chunk.non_iso_date) or first(lambda chunk: chunk.date)
    if all(chunk.amount for chunk in chunks if chunk.num_values):
        amount = first(lambda chunk: chunk.amount)
    if pa.float64() in possible_types and not any(chunk.has_decimal_point for chunk in chunks):
        ambiguous_point = first(lambda chunk: chunk.ambiguous_point)

    return ColumnEvidence(
        possible_types=[
            arrow_type for arrow_type in CANDIDATE_TYPES if arrow_type in possible_types
        ],
        num_values=num_values,
        num_numbers=sum(chunk.num_numbers for chunk in chunks),
        localized_number=first_text(lambda chunk: chunk.localized_number),
        non_number=first_text(lambda chunk: chunk.non_number),
        format_mismatch=first(lambda chunk: chunk.format_mismatch),
        unparsed_date=unparsed_date,
        amount=amount,
        ambiguous_point=ambiguous_point,
    )


def follows_date_format(name: str, evidence: ColumnEvidence, is_required: bool) -> bool:
    """Return whether a column is to be parsed by its `date_format`.

    `is_required` says that the format was given for this very column. A value that does not follow
    it is then an error.
    """
    if evidence.format_mismatch is None:
        return is_required or evidence.num_values > 0
    if is_required:
        raise DataError(
            f"{evidence.format_mismatch.describe(name)}, which does not follow its date_format; "
            "correct one or the other"
        )
    return False


def infer_type(name: str, evidence: ColumnEvidence, is_cast: bool) -> pa.DataType:
    """Return the best type that holds all of a column's values, or else string.

    A column that may be meant as numbers does not become strings without an error or a warning.
    """
    # A column of nothing but words for null, such as NA, stays text.
    if evidence.possible_types and (evidence.num_values or pa.null() in evidence.possible_types):
        return evidence.possible_types[0]

    if evidence.localized_number and not evidence.non_number:
        raise DataError(
            f"{evidence.localized_number.describe(name)}, with a decimal comma or a separator of "
            "thousands; name the decimal mark with gpuloader.formats.Csv(..., decimal=), remove "
            f"the separators, or {keep_as_text_remedy(name)}"
        )
    is_mostly_numbers = 2 * evidence.num_numbers >= evidence.num_values
    if evidence.non_number and is_mostly_numbers and not is_cast:
        warnings.warn(
            f"{evidence.non_number.describe(name)} among its numbers, so all of it is text; "
            f"correct that, pass skip_rows= {TO_CSV_CLASS} if it is the true header, or "
            f"{keep_as_text_remedy(name)}",
            stacklevel=1,
        )
    return pa.string()


def keep_as_text_remedy(name: str) -> str:
    return f"keep it as text with dtypes={{{name!r}: str}}"
