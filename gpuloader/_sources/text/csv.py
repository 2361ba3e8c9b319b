"""CSV and TSV files. Arrow cuts them into fields, and `csv_types` says what those spell."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpuloader._base.arguments import one_of, whole_number
from gpuloader._base.errors import unknown_column
from gpuloader._sources.indexed import IsWanted
from gpuloader._sources.scan import Count, FileSurvey
from gpuloader._sources.storage.paths import FoundFiles
from gpuloader._sources.text.base import Survey, TextSource
from gpuloader._sources.text.blocks import TextBlock
from gpuloader._sources.text.csv_dates import checked_date_format, date_type, parsed_dates
from gpuloader._sources.text.csv_dialect import Dialect
from gpuloader._sources.text.csv_evidence import (
    CsvColumn,
    evidence_of,
    merged_evidence,
    with_misfit,
    with_points,
)
from gpuloader._sources.text.csv_fields import CsvBlock
from gpuloader._sources.text.csv_layout import CsvLayout, LayoutReader
from gpuloader._sources.text.csv_types import cleaned, converted, follows_date_format, settled_type
from gpuloader._sources.text.csv_warnings import doubtful_lines, warn_of_rows, warn_of_values
from gpuloader._table import Item, Path


class CsvSource(TextSource):
    suffixes = ("csv", "tsv")

    def __init__(
        self,
        searches: list[list[FoundFiles]],
        delimiter: str | None = None,
        names: Sequence[str] | None = None,
        skip_rows: int = 0,
        decimal: str = ".",
        quoting: bool = True,
        encoding: str = "utf-8",
        date_format: str | Mapping[str, str] | None = None,
        skip_empty_rows: bool | None = None,
    ) -> None:
        # With a backslash, a longer one is most likely meant as a regular expression.
        if delimiter is not None and not re.fullmatch(r'\\|[^\0\r\n"\\]+', delimiter):
            raise ValueError(
                "delimiter must be the very characters between two fields, with no quote or line "
                f"break, not {delimiter!r}"
            )
        one_of("skip_empty_rows", skip_empty_rows, None, True, False)
        one_of("decimal", decimal, ".", ",")
        self._names = [] if names is None else list(names)
        distinct = {name for name in self._names if isinstance(name, str)}
        if names is not None and (isinstance(names, str) or not 0 < len(names) == len(distinct)):
            raise ValueError(f"names must be a list of distinct strings, not {names!r}")
        self._delimiter, self._decimal, self._quoting = delimiter, decimal, bool(quoting)
        self._skip_rows = whole_number("skip_rows", skip_rows, 0)
        self._date_format = checked_date_format(date_format)
        self._skips_on_purpose = bool(skip_empty_rows)
        self._keeps_empty_rows = skip_empty_rows is not None and not skip_empty_rows
        self._dated: dict[str, str] = {}  # the format of each column that follows one
        self._to_cast: list[str] = []  # text that a dataset will read as numbers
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
        """Stored states, caches and indexes that were made without these must still match."""
        given: dict[str, Any] = {"date_format": self._date_format} if self._date_format else {}
        return given | ({"skip_empty_rows": False} if self._keeps_empty_rows else {})

    def parsed_as(self, is_asked: IsWanted) -> dict[str, str]:
        cleaned_text = dict.fromkeys(filter(is_asked, self._to_cast), "string, to be cast")
        return super().parsed_as(is_asked) | cleaned_text

    def _settings(self) -> bytes:
        options = self._delimiter, self._names, self._skip_rows, self._decimal, self._quoting
        headers = [layout.header for layout in self._layouts]
        given = self._options_if_given().items()
        return super()._settings() + repr((options, headers, self._to_cast, *given)).encode()

    def _survey_files(self, is_wanted: IsWanted) -> list[FileSurvey]:
        self._layouts = [CsvLayout() for _ in self.files]
        return super()._survey_files(is_wanted)

    def _layout_of(self, file: int, surveys: list[Survey]) -> dict[str, Any]:
        layout = self._layouts[file]
        stored = super()._layout_of(file, surveys) | layout.to_json()
        if lines := doubtful_lines(surveys, len(layout.names) == 1):
            stored["doubtful_lines"] = lines
        return stored

    def _blocks(self, file: int) -> Iterator[TextBlock]:
        usual = "\t" if re.search(r"\.tsv(\.\w+)?$", self.files[file].name.lower()) else ","
        reader = LayoutReader(
            self._layouts[file], self._delimiter, usual, self._names, self._skip_rows, self._quoting
        )
        return reader.blocks(self._texts[file])

    def _csv_block(self, file: int, block: TextBlock) -> CsvBlock:
        return CsvBlock(block, self._layouts[file], self._quoting, self._keeps_empty_rows)

    def _date_format_of(self, name: str) -> str | None:
        given = self._date_format
        return given.get(name) if isinstance(given, dict) else given

    def _survey(self, file: int, block: TextBlock, is_wanted: IsWanted) -> Survey:
        layout, rows = self._layouts[file], self._csv_block(file, block)
        wanted = list(filter(is_wanted, layout.names))
        table = rows.fields(wanted)
        self._require_one_header(layout, block)
        counts: dict[Path, Count] = {}
        found = {}
        for name in wanted if table.num_rows else ():
            column = CsvColumn(table[name], rows.line_of_row)
            clean = cleaned(column.texts, self._decimal)
            counts[name,] = Count(len(clean), column.texts.nbytes, clean.null_count > 0)
            evidence = evidence_of(column, clean)
            if layout.delimiter == ";" and self._decimal == ".":
                evidence = with_points(evidence, column, clean)
            if date_format := self._date_format_of(name):
                evidence = with_misfit(evidence, column, date_format)
            found[name] = evidence
        return Survey(table.num_rows, counts, found, rows.doubtful_lines(table.num_rows))

    def _require_one_header(self, layout: CsvLayout, block: TextBlock) -> None:
        if len(layout.names) == 1 or not layout.header:
            return
        if (at := (b"\n" + block.data).find(b"\n" + layout.header)) >= 0:
            above = block._replace(data=block.data[:at])
            if Dialect(layout.delimiter, self._quoting).record_end(above) == at:
                raise block.error(at, "the header comes again; remove it")

    def _merge_types(self, surveys: list[FileSurvey]) -> Any:
        found = defaultdict(list)
        for file, survey in zip(self.files, surveys, strict=True):
            for name, evidence in (pair for block in survey.types for pair in block.items()):
                found[name].append((file.name, evidence))
        return {name: merged_evidence(blocks) for name, blocks in found.items()}

    def _settle_types(
        self, is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], pa.Schema]:
        layouts = list(map(CsvLayout.from_json, self._scan.layouts))
        self._layouts = [layouts[layout] for layout in self._scan.layout_of_file]
        names = self._all_names([layout.names for layout in layouts])
        found = defaultdict(partial(merged_evidence, []), self._scan.types)
        texts = {name for name, cast in casts.items() if cast.dtype.hasobject}
        formats_by_column = self._date_format if isinstance(self._date_format, dict) else {}
        for name in formats_by_column:
            if name not in names:
                raise unknown_column(name, names, "date_format", self.describe())
        files = zip(self.files, self._scan.layout_of_file, strict=True)
        stored = ((file.name, self._scan.layouts[layout]) for file, layout in files)
        warn_of_rows(stored, self._skips_on_purpose)

        kinds, self._dated = {}, {}
        for name in filter(is_wanted, names):
            date_format = self._date_format_of(name)
            if name in texts:
                kinds[name] = pa.string()
            elif date_format and follows_date_format(name, found[name], name in formats_by_column):
                kinds[name], self._dated[name] = date_type(date_format), date_format
            else:
                kinds[name] = settled_type(name, found[name], name in casts)
                warn_of_values(name, found[name], casts.get(name))
        self._to_cast = sorted(n for n in casts.keys() - texts if kinds.get(n) == pa.string())
        # A delimiter at the end of each line makes no column.
        for name in {name for layout in layouts for name in layout.unnamed}:
            if kinds.get(name) == pa.null():
                names.remove(name)
                del kinds[name]
        return names, pa.schema(kinds)

    def _parse(self, file: int, data: bytes, schema: pa.Schema) -> pa.Table:
        own = set(self._layouts[file].names)
        block = TextBlock(data, 0, 1, self.files[file].name)
        table = self._csv_block(file, block).fields([name for name in schema.names if name in own])

        def column(name: str, kind: pa.DataType) -> Any:
            if name not in own:
                key = self.files[file].keys.get(name, pa.scalar(None))
                return pa.repeat(key.cast(kind), table.num_rows)
            if name in self._dated:
                return parsed_dates(cleaned(table[name], "."), self._dated[name])
            if kind == pa.string() and name not in self._to_cast:
                is_spaced = self._layouts[file].is_spaced
                return pc.ascii_ltrim(table[name], " ") if is_spaced else table[name]
            return converted(cleaned(table[name], self._decimal), kind)

        return pa.table({each.name: column(each.name, each.type) for each in schema})
