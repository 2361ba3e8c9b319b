"""CSV and TSV files. Arrow cuts them into fields, and `csv_types` says what those spell."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from gpuloader._base.arguments import one_of, whole_number
from gpuloader._base.errors import one_line
from gpuloader._sources.indexed import IsWanted
from gpuloader._sources.scan import Count, FileSurvey
from gpuloader._sources.storage.paths import Found
from gpuloader._sources.text.base import Survey, TextSource
from gpuloader._sources.text.blocks import TextBlock, last_line_end
from gpuloader._sources.text.csv_layout import (
    OPTIONS,
    empty_rows_end,
    guess_delimiter,
    header_names,
    record_end,
)
from gpuloader._sources.text.csv_types import (
    cleaned,
    converted,
    evidence_of,
    merged_evidence,
    settled_type,
)
from gpuloader._table import Item, Path


@dataclass
class _Layout:
    """Of one file. It is filled in when its top is read."""

    delimiter: str = ""
    names: Sequence[str] = ()
    unnamed: frozenset[str] = frozenset()
    header: bytes = b""
    is_spaced: bool = False  # whether a space follows each delimiter of the header

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"unnamed": sorted(self.unnamed), "header": self.header.decode()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> _Layout:
        unnamed, header = frozenset(stored["unnamed"]), stored["header"].encode()
        return cls(stored["delimiter"], stored["names"], unnamed, header, stored["is_spaced"])


class CsvSource(TextSource):
    suffixes = ("csv", "tsv")

    def __init__(
        self,
        searches: list[list[Found]],
        delimiter: str | None = None,
        names: Sequence[str] | None = None,
        skip_rows: int = 0,
        decimal: str = ".",
        quoting: bool = True,
        encoding: str = "utf-8",
    ) -> None:
        if delimiter is not None and not re.fullmatch(r'[^\0\r\n"\x80-\U0010ffff]', delimiter):
            raise ValueError(f"delimiter must be one ASCII character, not {delimiter!r}")
        one_of("decimal", decimal, ".", ",")
        self._names = [] if names is None else list(names)
        distinct = {name for name in self._names if isinstance(name, str)}
        if names is not None and (isinstance(names, str) or not 0 < len(names) == len(distinct)):
            raise ValueError(f"names must be a list of distinct strings, not {names!r}")
        self._delimiter, self._decimal, self._quoting = delimiter, decimal, bool(quoting)
        self._skip_rows = whole_number("skip_rows", skip_rows, 0)
        self._to_cast: list[str] = []  # text that a dataset will read as numbers
        super().__init__(searches, encoding)

    def options(self) -> dict[str, Any]:
        return super().options() | {
            "delimiter": self._delimiter,
            "names": self._names or None,
            "skip_rows": self._skip_rows,
            "decimal": self._decimal,
            "quoting": self._quoting,
        }

    def parsed_as(self, is_asked: IsWanted) -> dict[str, str]:
        cleaned_text = dict.fromkeys(filter(is_asked, self._to_cast), "string, to be cast")
        return super().parsed_as(is_asked) | cleaned_text

    def _settings(self) -> bytes:
        options = self._delimiter, self._names, self._skip_rows, self._decimal, self._quoting
        headers = [layout.header for layout in self._layouts]
        return super()._settings() + repr((options, headers, self._to_cast)).encode()

    def _survey_files(self, is_wanted: IsWanted) -> list[FileSurvey]:
        self._layouts = [_Layout() for _ in self.files]
        return super()._survey_files(is_wanted)

    def _layout_of(self, file: int, types: list[Any]) -> dict[str, Any]:
        return super()._layout_of(file, types) | self._layouts[file].to_json()

    def _blocks(self, file: int) -> Iterator[TextBlock]:
        layout = self._layouts[file]
        usual = "\t" if re.search(r"\.tsv(\.gz)?$", self.files[file].name.lower()) else ","

        def border(block: TextBlock) -> int:
            """Up to the header, a block is one line, or a run of empty ones."""
            if block.line <= self._skip_rows:
                return line.end() if (line := re.search(rb"\r?\n|\r(?!\Z)", block.data)) else 0
            if not layout.names:
                whole = block.data[: last_line_end(block)]
                if stop := empty_rows_end(whole):
                    return stop
                if not whole:
                    return 0
                if hint := re.match(rb"sep=([\t -~])(\r\n?|\n)", whole):  # for Excel
                    layout.delimiter = hint[1].decode()
                    return hint.end()
                layout.delimiter = (
                    self._delimiter
                    or layout.delimiter
                    or guess_delimiter(whole, usual, self._quoting)
                )
                layout.names = self._names
            if not self._quoting:
                line = None if layout.names else re.search(rb"\r\n?|\n", block.data)
                return line.end() if line else last_line_end(block)
            return record_end(block, layout.delimiter, only_first=not layout.names)

        for block in self._texts[file].blocks(border):
            if layout.names:
                yield block
            elif block.line > self._skip_rows and not (
                empty_rows_end(block.data) or re.fullmatch(rb"sep=.\s+", block.data)
            ):
                self._read_header(layout, block)

    def _read_header(self, layout: _Layout, block: TextBlock) -> None:
        options = arrow_csv.ReadOptions(use_threads=False, block_size=len(block.data) + 1)
        table = arrow_csv.read_csv(pa.BufferReader(block.data), options, self._dialect(layout))
        given = header_names(block, table.column_names)
        layout.names = [name or f"column_{index}" for index, name in enumerate(given)]
        layout.unnamed = frozenset(layout.names) - set(given)
        layout.header = block.data
        layout.is_spaced = {name[:1] for name in table.column_names[1:]} == {" "}

    def _dialect(self, layout: _Layout, **more: Any) -> Any:
        quote = '"' if self._quoting else False
        return arrow_csv.ParseOptions(
            delimiter=layout.delimiter, quote_char=quote, newlines_in_values=True, **more
        )

    def _fields(self, file: int, block: TextBlock, columns: list[str]) -> pa.Table:
        """As text, without the rows in which every field of the file is empty."""
        layout, ragged = self._layouts[file], []

        def on_ragged(row: Any) -> str:
            if row.text.strip(f'{layout.delimiter} \t"'):
                ragged.append(row)
            return "error" if ragged else "skip"

        def read(names: Sequence[str]) -> pa.Table:
            size, types = len(block.data) + 1, dict.fromkeys(names, pa.string())
            return arrow_csv.read_csv(
                pa.BufferReader(block.data),
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=size, column_names=layout.names
                ),
                self._dialect(layout, invalid_row_handler=on_ragged),
                arrow_csv.ConvertOptions(
                    check_utf8=False, column_types=types, include_columns=names
                ),
            )

        try:
            table = read(columns or layout.names[:1])
        except pa.ArrowInvalid as error:
            if not ragged:
                raise block.error(0, f"from here on it is not CSV ({one_line(error)})") from None
            text, found = ragged[0].text, ragged[0].actual_columns
            place = re.search(rb"(?<![^\r\n])%b[\r\n]" % re.escape(text.encode()), block.data)
            raise block.error(
                place.start() if place else 0,
                f"{text[:60]!r} has {found} field(s), not {len(layout.names)}; correct the row, "
                f"or pass skip_rows= (for a title above the header) or delimiter= {OPTIONS}",
            ) from None
        if len(layout.names) == 1 or pc.all(_has_text(table.select([0]))).as_py():
            return table
        if pc.all(has_text := _has_text(table)).as_py() or not table.num_rows:
            return table
        is_all = table.num_columns == len(layout.names)
        return table.filter(has_text if is_all else _has_text(read(layout.names)))

    def _survey(self, file: int, block: TextBlock, is_wanted: IsWanted) -> Survey:
        layout = self._layouts[file]
        wanted = list(filter(is_wanted, layout.names))
        table, evidence = self._fields(file, block, wanted), {}
        if len(layout.names) == 1:
            if re.search(rb"\n\r?\n[^\r\n]", b"\n" + block.data) and b'"' not in block.data:
                warnings.warn(
                    f'{block.file} has one column, and its empty lines are passed over; write "" '
                    "for a missing value",
                    stacklevel=1,
                )
        elif layout.header and (at := (b"\n" + block.data).find(b"\n" + layout.header)) >= 0:
            above = block._replace(data=block.data[:at])
            if not self._quoting or record_end(above, layout.delimiter) == at:
                raise block.error(at, "the header comes again; remove it")
        counts: dict[Path, Count] = {}
        for name in wanted if table.num_rows else ():
            clean = cleaned(table[name], self._decimal)
            counts[name,] = Count(len(clean), table[name].nbytes, clean.null_count > 0)
            evidence[name] = evidence_of(table[name], clean)
        return Survey(table.num_rows, counts, evidence)

    def _merge_types(self, surveys: list[FileSurvey]) -> Any:
        found = defaultdict(list)
        for file, survey in zip(self.files, surveys, strict=True):
            for name, evidence in (pair for block in survey.types for pair in block.items()):
                found[name].append((file.name, evidence))
        return {name: merged_evidence(blocks) for name, blocks in found.items()}

    def _settle_types(
        self, is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], pa.Schema]:
        layouts = list(map(_Layout.from_json, self._scan.layouts))
        self._layouts = [layouts[layout] for layout in self._scan.layout_of_file]
        names = self._all_names([layout.names for layout in layouts])
        found = defaultdict(partial(merged_evidence, []), self._scan.types)
        texts = {name for name, cast in casts.items() if cast.dtype.hasobject}
        kinds = {
            name: pa.string() if name in texts else settled_type(name, found[name], name in casts)
            for name in filter(is_wanted, names)
        }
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
        table = self._fields(file, block, [name for name in schema.names if name in own])

        def column(name: str, kind: pa.DataType) -> Any:
            if name not in own:
                key = self.files[file].keys.get(name, pa.scalar(None))
                return pa.repeat(key.cast(kind), table.num_rows)
            if kind == pa.string() and name not in self._to_cast:
                is_spaced = self._layouts[file].is_spaced
                return pc.ascii_ltrim(table[name], " ") if is_spaced else table[name]
            return converted(cleaned(table[name], self._decimal), kind)

        return pa.table({each.name: column(each.name, each.type) for each in schema})


def _has_text(table: pa.Table) -> Any:
    return reduce(pc.or_, (pc.not_equal(pc.ascii_trim_whitespace(c), "") for c in table.columns))
