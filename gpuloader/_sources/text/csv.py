"""The source for CSV and TSV files.

`csv_layout` reads the top of each file, and `csv_fields` has Arrow split the rest into strings.
During the scan, `csv_evidence` notes what those strings look like. `csv_inference` then chooses
each column's type, and `csv_types` converts the strings to it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from gpuloader._base.arguments import one_of, whole_number
from gpuloader._base.errors import unknown_column
from gpuloader._sources.file_source import IsWanted
from gpuloader._sources.scan import FileSurvey, LeafCount
from gpuloader._sources.storage.paths import FoundFile
from gpuloader._sources.text.base import ChunkSurvey, TextSource
from gpuloader._sources.text.chunks import TextChunk
from gpuloader._sources.text.csv_dates import date_type, parse_dates, validate_date_format
from gpuloader._sources.text.csv_dialect import Dialect
from gpuloader._sources.text.csv_evidence import (
    ChunkEvidence,
    CsvColumn,
    check_date_format,
    check_points,
    collect_evidence,
)
from gpuloader._sources.text.csv_fields import CsvChunk
from gpuloader._sources.text.csv_inference import (
    ColumnEvidence,
    follows_date_format,
    infer_type,
    merge_evidence,
)
from gpuloader._sources.text.csv_layout import CsvLayout, LayoutReader
from gpuloader._sources.text.csv_types import convert, normalize
from gpuloader._sources.text.csv_warnings import (
    merge_doubtful_lines,
    warn_about_rows,
    warn_about_values,
)
from gpuloader._table import Item, Path

_EvidenceByColumn: TypeAlias = dict[str, ChunkEvidence]


class CsvSource(TextSource[_EvidenceByColumn]):
    """A source of CSV or TSV files. `gpuloader.formats.Csv` describes its options."""

    suffixes = ("csv", "tsv")

    def __init__(
        self,
        searches: list[list[FoundFile]],
        delimiter: str | None = None,
        names: Sequence[str] | None = None,
        skip_rows: int = 0,
        decimal: str = ".",
        quoting: bool = True,
        encoding: str = "utf-8",
        date_format: str | Mapping[str, str] | None = None,
        skip_empty_rows: bool | None = None,
    ) -> None:
        self._delimiter = _validate_delimiter(delimiter)
        one_of("skip_empty_rows", skip_empty_rows, None, True, False)
        one_of("decimal", decimal, ".", ",")
        self._names = [] if names is None else _validate_names(names)
        self._decimal = decimal
        self._quoting = bool(quoting)
        self._skip_rows = whole_number("skip_rows", skip_rows, 0)
        self._date_format = validate_date_format(date_format)
        self._skips_empty_rows_quietly = bool(skip_empty_rows)
        self._keeps_empty_rows = skip_empty_rows is not None and not skip_empty_rows
        # `_infer_schema` sets these two.
        self._date_columns: dict[str, str] = {}  # the format of each column that follows one
        self._strings_to_cast: list[str] = []  # string columns that a dataset reads as numbers
        super().__init__(searches, encoding)

    def options(self) -> dict[str, Any]:
        return super().options() | {
            "delimiter": self._delimiter,
            "names": self._names or None,
            "skip_rows": self._skip_rows,
            "decimal": self._decimal,
            "quoting": self._quoting,
            **self._options_if_given(),
        }

    def _options_if_given(self) -> dict[str, Any]:
        """Return the options that are stored only where they differ from their defaults.

        Stored states, caches and indexes that were made without these options must still match.
        """
        given: dict[str, Any] = {}
        if self._date_format:
            given["date_format"] = self._date_format
        if self._keeps_empty_rows:
            given["skip_empty_rows"] = False
        return given

    def parsed_types(self, is_asked: IsWanted) -> dict[str, str]:
        to_cast = {name: "string, to be cast" for name in self._strings_to_cast if is_asked(name)}
        return super().parsed_types(is_asked) | to_cast

    def _settings_fingerprint(self) -> bytes:
        options = (self._delimiter, self._names, self._skip_rows, self._decimal, self._quoting)
        headers = [layout.header for layout in self._layouts]
        settings = (options, headers, self._strings_to_cast, *self._options_if_given().items())
        return super()._settings_fingerprint() + repr(settings).encode()

    def _survey_files(self, is_wanted: IsWanted) -> list[FileSurvey]:
        self._layouts = [CsvLayout() for _ in self.files]
        return super()._survey_files(is_wanted)

    def _stored_layout(
        self, file: int, surveys: list[ChunkSurvey[_EvidenceByColumn]]
    ) -> dict[str, Any]:
        layout = self._layouts[file]
        stored = super()._stored_layout(file, surveys) | layout.to_json()
        doubtful_lines = merge_doubtful_lines(surveys, is_one_column=len(layout.names) == 1)
        if doubtful_lines:
            stored["doubtful_lines"] = doubtful_lines
        return stored

    def _read_chunks(self, file: int) -> Iterator[TextChunk]:
        is_tsv = re.search(r"\.tsv(\.\w+)?$", self.files[file].name.lower())
        reader = LayoutReader(
            layout=self._layouts[file],
            delimiter=self._delimiter,
            default_delimiter="\t" if is_tsv else ",",
            names=self._names,
            skip_rows=self._skip_rows,
            quoting=self._quoting,
        )
        return reader.data_chunks(self._text_files[file])

    def _csv_chunk(self, file: int, chunk: TextChunk) -> CsvChunk:
        return CsvChunk(chunk, self._layouts[file], self._quoting, self._keeps_empty_rows)

    def _date_format_of(self, name: str) -> str | None:
        if isinstance(self._date_format, dict):
            return self._date_format.get(name)
        return self._date_format

    def _survey_chunk(
        self, file: int, chunk: TextChunk, is_wanted: IsWanted
    ) -> ChunkSurvey[_EvidenceByColumn]:
        layout = self._layouts[file]
        csv_chunk = self._csv_chunk(file, chunk)
        wanted = list(filter(is_wanted, layout.names))
        table = csv_chunk.read_strings(wanted)
        self._refuse_repeated_header(layout, chunk)

        counts: dict[Path, LeafCount] = {}
        evidence: _EvidenceByColumn = {}
        if table.num_rows:
            for name in wanted:
                column = CsvColumn(table[name], csv_chunk.line_of_row)
                counts[(name,)], evidence[name] = self._survey_column(name, column, layout)
        doubtful_lines = csv_chunk.doubtful_lines(table.num_rows)
        return ChunkSurvey(table.num_rows, counts, evidence, doubtful_lines)

    def _survey_column(
        self, name: str, column: CsvColumn, layout: CsvLayout
    ) -> tuple[LeafCount, ChunkEvidence]:
        normalized = normalize(column.texts, self._decimal)
        evidence = collect_evidence(column, normalized)
        if layout.delimiter == ";" and self._decimal == ".":
            evidence = check_points(evidence, column, normalized)
        if date_format := self._date_format_of(name):
            evidence = check_date_format(evidence, column, date_format)
        has_nulls = normalized.null_count > 0
        return LeafCount(len(normalized), column.texts.nbytes, has_nulls), evidence

    def _refuse_repeated_header(self, layout: CsvLayout, chunk: TextChunk) -> None:
        if len(layout.names) == 1 or not layout.header:
            return
        offset = (b"\n" + chunk.data).find(b"\n" + layout.header)
        if offset < 0:
            return
        # The line may lie inside a quoted field. It is a row only if a record ends just before it.
        above = chunk._replace(data=chunk.data[:offset])
        if Dialect(layout.delimiter, self._quoting).record_end(above) == offset:
            raise chunk.error(offset, "the header comes again; remove it")

    def _merge_types(self, surveys: list[FileSurvey]) -> dict[str, dict[str, Any]]:
        by_column: dict[str, list[tuple[str, ChunkEvidence]]] = defaultdict(list)
        for file, survey in zip(self.files, surveys, strict=True):
            for evidence_by_column in survey.types:
                for name, evidence in evidence_by_column.items():
                    by_column[name].append((file.name, evidence))
        return {name: merge_evidence(chunks).to_json() for name, chunks in by_column.items()}

    def _infer_schema(
        self, is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], pa.Schema]:
        scan = self._scan
        distinct_layouts = list(map(CsvLayout.from_json, scan.layouts))
        self._layouts = [distinct_layouts[index] for index in scan.layout_of_file]
        names = self._all_names([layout.names for layout in distinct_layouts])
        if isinstance(self._date_format, dict):
            for name in self._date_format:
                if name not in names:
                    raise unknown_column(name, names, "date_format", self.describe())
        lines_by_file = (
            (file.name, scan.layouts[index].get("doubtful_lines", {}))
            for file, index in zip(self.files, scan.layout_of_file, strict=True)
        )
        warn_about_rows(lines_by_file, self._skips_empty_rows_quietly)

        types = {}
        self._date_columns = {}
        for name in filter(is_wanted, names):
            types[name] = self._infer_column_type(name, casts.get(name))
        self._strings_to_cast = sorted(
            name
            for name, cast in casts.items()
            if types.get(name) == pa.string() and not cast.dtype.hasobject
        )

        # A delimiter at the end of each line makes no column.
        unnamed = {name for layout in distinct_layouts for name in layout.unnamed}
        for name in unnamed:
            if types.get(name) == pa.null():
                names.remove(name)
                del types[name]
        return names, pa.schema(types)

    def _infer_column_type(self, name: str, cast: Item | None) -> pa.DataType:
        """Return a column's type. If it follows a date format, add it to `_date_columns`."""
        if cast is not None and cast.dtype.hasobject:
            return pa.string()
        if name in self._scan.types:
            evidence = ColumnEvidence.from_json(self._scan.types[name])
        else:
            evidence = merge_evidence([])  # no file that has this column has any rows

        date_format = self._date_format_of(name)
        is_format_required = isinstance(self._date_format, dict)
        if date_format and follows_date_format(name, evidence, is_format_required):
            self._date_columns[name] = date_format
            return date_type(date_format)
        arrow_type = infer_type(name, evidence, is_cast=cast is not None)
        warn_about_values(name, evidence, cast)
        return arrow_type

    def _parse_chunk(self, file: int, data: bytes, schema: pa.Schema) -> pa.Table:
        layout = self._layouts[file]
        in_file = set(layout.names)
        chunk = TextChunk(data, start=0, first_line=1, file_name=self.files[file].name)
        present = [name for name in schema.names if name in in_file]
        strings = self._csv_chunk(file, chunk).read_strings(present)

        columns = {}
        for name, arrow_type in zip(schema.names, schema.types, strict=True):
            if name in in_file:
                columns[name] = self._convert_column(name, strings[name], arrow_type, layout)
            else:
                hive_value = self.files[file].keys.get(name, pa.scalar(None))
                columns[name] = pa.repeat(hive_value.cast(arrow_type), strings.num_rows)
        return pa.table(columns)

    def _convert_column(
        self, name: str, texts: pa.ChunkedArray, arrow_type: pa.DataType, layout: CsvLayout
    ) -> pa.ChunkedArray:
        if name in self._date_columns:
            return parse_dates(normalize(texts, decimal="."), self._date_columns[name])
        if arrow_type == pa.string() and name not in self._strings_to_cast:
            return pc.ascii_ltrim(texts, " ") if layout.is_spaced else texts
        return convert(normalize(texts, self._decimal), arrow_type)


def _validate_delimiter(delimiter: str | None) -> str | None:
    # A backslash is allowed only on its own. Among other characters, it is most likely meant as
    # part of a regular expression.
    if delimiter is not None and not re.fullmatch(r'\\|[^\0\r\n"\\]+', delimiter):
        raise ValueError(
            "delimiter must be the very characters between two fields, with no quote or line "
            f"break, not {delimiter!r}"
        )
    return delimiter


def _validate_names(names: Sequence[str]) -> list[str]:
    listed = list(names)
    distinct_strings = {name for name in listed if isinstance(name, str)}
    if isinstance(names, str) or len(names) == 0 or len(names) != len(distinct_strings):
        raise ValueError(f"names must be a list of distinct strings, not {names!r}")
    return listed
