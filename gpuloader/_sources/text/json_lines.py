"""The source for JSON Lines files.

Arrow infers the types of each chunk on its own. This module finds one schema for all of them.
"""

from __future__ import annotations

import json
import re
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpuloader._base.errors import DataError, one_line
from gpuloader._sources.file_source import IsWanted
from gpuloader._sources.scan import FileSurvey, Scan, counts_of, schema_from_text, schema_to_text
from gpuloader._sources.storage.paths import FoundFile
from gpuloader._sources.text.base import ChunkSurvey, TextSource
from gpuloader._sources.text.chunks import TextChunk
from gpuloader._sources.text.json_parsing import read_json
from gpuloader._sources.text.json_suffix import JSON_SUFFIX, is_named_json
from gpuloader._table import Item, Path, leaves_of
from gpuloader._table.nesting import descend

_ONE_TYPE_REMEDY = "give it one type, or leave it out with columns="
_ONE_OBJECT_REMEDY = "write one JSON object on each line"
_NOT_AN_OBJECT = f"it does not begin with {{; {_ONE_OBJECT_REMEDY}"


class _JsonEvidence(NamedTuple):
    """What one chunk shows of the columns' types.

    Attributes:
        location: The chunk's file and first line, for messages.
        names: The names of all its columns.
        schema: The types of the wanted ones.
        large_integers: The leaves that have integers which a float64 would round.
    """

    location: str
    names: list[str]
    schema: pa.Schema
    large_integers: set[Path]


class JsonLinesSource(TextSource[_JsonEvidence]):
    """A source of files that have one JSON object on each line.

    `by_suffix` says that the files' suffixes chose this format, and the user did not name it.
    """

    suffixes = ("jsonl", "ndjson")

    def __init__(
        self, searches: list[list[FoundFile]], encoding: str = "utf-8", by_suffix: bool = True
    ) -> None:
        self._by_suffix = by_suffix
        super().__init__(searches, encoding)

    def _choose_files(self, search: list[FoundFile]) -> list[FoundFile]:
        if self._by_suffix and not any(map(self.claims, search)):
            named_json = list(filter(is_named_json, search))
            if named_json:
                return named_json
        return super()._choose_files(search)

    def _survey_chunk(
        self, file: int, chunk: TextChunk, is_wanted: IsWanted
    ) -> ChunkSurvey[_JsonEvidence]:
        if chunk.data.isspace():
            return ChunkSurvey(rows=0, counts={})
        # Arrow can crash on a line that is not an object.
        if other_line := re.search(rb"\n[ \t]*+[^{\r\n]", b"\n" + chunk.data):
            raise chunk.error(other_line.start(), _NOT_AN_OBJECT)
        try:
            table = read_json(chunk.data)
        except pa.ArrowInvalid:
            table = _read_line_by_line(chunk, is_wanted)

        names = table.column_names
        num_rows = table.num_rows
        schema = _map_leaf_types(_wanted_fields(table.schema, is_wanted), _timestamp_to_string)
        table = table.select(schema.names)
        if table.schema != schema or not _is_valid(table):
            table = read_json(chunk.data, schema)
        counts = counts_of(table)
        evidence = _JsonEvidence(
            location=f"{chunk.file_name} from line {chunk.first_line}",
            names=names,
            schema=schema,
            large_integers=_leaves_with_large_integers(table, chunk),
        )
        return ChunkSurvey(num_rows, counts, evidence)

    def _stored_layout(
        self, file: int, surveys: list[ChunkSurvey[_JsonEvidence]]
    ) -> dict[str, Any]:
        names: dict[str, None] = {}  # an ordered set
        for survey in surveys:
            if survey.rows and survey.evidence:
                names |= dict.fromkeys(survey.evidence.names)
        return super()._stored_layout(file, surveys) | {"names": list(names)}

    def _merge_types(self, surveys: list[FileSurvey]) -> dict[str, Any]:
        """Return the evidence of all chunks, under the keys that index files store.

        `schemas` has each distinct schema, and the first place that has it. `long` has the leaves
        with large integers. `checked` has the fields whose values are known to fit as uint64.
        """
        first_locations: dict[str, str] = {}
        large_integers: set[Path] = set()
        for survey in surveys:
            for evidence in survey.types:
                first_locations.setdefault(schema_to_text(evidence.schema), evidence.location)
                large_integers |= evidence.large_integers
        schemas = [
            {"schema": schema, "place": location} for schema, location in first_locations.items()
        ]
        return {"schemas": schemas, "long": sorted(large_integers), "checked": []}

    def with_extra_checks(self, scan: Scan) -> Scan:
        checked = []
        for name in sorted({path[0] for path in scan.types["long"]}):
            with suppress(DataError):  # it is raised again if a dataset wants that column
                is_this_column = name.__eq__
                source = self.with_scan(scan, is_this_column, {})
                checked.append(str(source._schemas[0].field(name)))
        return scan._replace(types=scan.types | {"checked": checked})

    def _infer_schema(
        self, is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], pa.Schema]:
        names = self._all_names([layout["names"] for layout in self._scan.layouts])
        unified = self._unify_chunk_schemas(is_wanted)
        large_integers = set(map(tuple, self._scan.types["long"]))

        def avoid_rounding(path: Path, arrow_type: pa.DataType) -> pa.DataType:
            cast = casts.get(".".join(path), casts.get(path[0]))
            is_cast_to_float = cast is not None and cast.dtype.kind == "f"
            would_round = arrow_type == pa.float64() and path in large_integers
            return pa.uint64() if would_round and not is_cast_to_float else arrow_type

        schema = _map_leaf_types(unified, avoid_rounding)
        for field in schema:
            has_changed = field != unified.field(field.name)
            if has_changed and str(field) not in self._scan.types["checked"]:
                self._require_values_fit(field)
        self._warn_if_one_document(schema)
        return names, schema

    def _unify_chunk_schemas(self, is_wanted: IsWanted) -> pa.Schema:
        unified = pa.schema([])
        for stored in self._scan.types["schemas"]:
            schema = _wanted_fields(schema_from_text(stored["schema"]), is_wanted)
            try:
                unified = pa.unify_schemas([unified, schema], promote_options="permissive")
            except pa.ArrowException as error:
                raise DataError(
                    f"{stored['place']}: a column changes its type ({one_line(error)}); "
                    f"{_ONE_TYPE_REMEDY}"
                ) from None
        return unified

    def _warn_if_one_document(self, schema: pa.Schema) -> None:
        """Warn if a `.json` file seems to hold a whole table on one line.

        pandas writes tables so by default, and that is valid JSON Lines too.
        """
        num_rows = sum(
            stretch.rows for partition in self._scan.partitions for stretch in partition.stretches
        )
        is_nested = any(pa.types.is_nested(field.type) for field in schema)
        if self._by_suffix and num_rows == 1 and is_nested and JSON_SUFFIX.search(self.describe(0)):
            warnings.warn(
                f"{self.describe(0)} has one JSON object, which is loaded as one row; "
                f"{_ONE_OBJECT_REMEDY}, or if that is right pass it to gpuloader.formats.JsonLines",
                stacklevel=1,
            )

    def _require_values_fit(self, field: pa.Field) -> None:
        """Read all files once more, to check the rare column that only uint64 might hold."""
        for file in range(len(self.files)):
            for chunk in self._read_chunks(file):
                try:
                    read_json(chunk.data, pa.schema([field]))
                except pa.ArrowInvalid as error:
                    raise DataError(
                        f"{chunk.file_name}: column {field.name!r} has integers that float64 would "
                        f"round, and no integer type holds all its values ({one_line(error)}); "
                        "write them as strings, or round them with "
                        f"dtypes={{{field.name!r}: float}}"
                    ) from None

    def _parse_chunk(self, file: int, data: bytes, schema: pa.Schema) -> pa.Table:
        return read_json(data, schema)


def _wanted_fields(schema: pa.Schema, is_wanted: IsWanted) -> pa.Schema:
    return pa.schema(field for field in schema if is_wanted(field.name))


def _is_valid(table: pa.Table) -> bool:
    """Return whether the table passes Arrow's full validation.

    Older versions of Arrow miscount the nulls in a list whose type they have yet to infer.
    """
    try:
        table.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _read_line_by_line(chunk: TextChunk, is_wanted: IsWanted) -> pa.Table:
    """Read a chunk that Arrow has refused, or raise an error that names the line at fault.

    The fault may lie in a column that is not wanted, so those are first set to null. This is slow.
    """
    offsets = []
    lines = []
    for match in re.finditer(rb"[^\s][^\r\n]*", chunk.data):
        line = match.group()
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise chunk.error(
                match.start(), f"it is not JSON ({cause}); {_ONE_OBJECT_REMEDY}"
            ) from None
        if not isinstance(row, dict):
            raise chunk.error(match.start(), _NOT_AN_OBJECT)
        wanted_row = {key: value if is_wanted(key) else None for key, value in row.items()}
        offsets.append(match.start())
        lines.append(line if wanted_row == row else json.dumps(wanted_row).encode())

    def error_up_to(last: int) -> str:
        """Return Arrow's complaint about the lines up to `last`, or "" if it has none."""
        try:
            read_json(b"\n".join(lines[: last + 1]))
        except pa.ArrowInvalid as error:
            return re.sub(r"^JSON parse error: | in row \d+$", "", one_line(error))
        return ""

    if not error_up_to(len(lines) - 1):
        return read_json(b"\n".join(lines))
    first_bad = bisect_left(range(len(lines)), True, key=lambda last: bool(error_up_to(last)))
    cause = error_up_to(first_bad)
    remedy = _ONE_TYPE_REMEDY if "changed from" in cause else "correct the line"
    raise chunk.error(offsets[first_bad], f"{cause}; {remedy}")


def _timestamp_to_string(path: Path, arrow_type: pa.DataType) -> pa.DataType:
    """Undo Arrow's inference of timestamps, which it makes only where a whole chunk looks so."""
    return pa.string() if pa.types.is_timestamp(arrow_type) else arrow_type


def _map_leaf_types(
    schema: pa.Schema, new_type: Callable[[Path, pa.DataType], pa.DataType]
) -> pa.Schema:
    """Return the schema with each leaf's type replaced by `new_type(path, old_type)`."""

    def walk(path: Path, arrow_type: pa.DataType) -> pa.DataType:
        if isinstance(arrow_type, pa.StructType):
            return pa.struct(
                {field.name: walk((*path, field.name), field.type) for field in arrow_type}
            )
        if isinstance(arrow_type, pa.ListType):
            return pa.list_(walk(path, arrow_type.value_type))
        return new_type(path, arrow_type)

    return pa.schema({field.name: walk((field.name,), field.type) for field in schema})


def _leaves_with_large_integers(table: pa.Table, chunk: TextChunk) -> set[Path]:
    """Return the leaves that have integers of 2**53 or more in size, which float64 may round."""
    paths = set()
    for path, values in _numeric_leaves(table):
        magnitudes = pc.abs(values.cast(pa.float64(), safe=False))
        large = values.filter(pc.greater_equal(magnitudes, 2.0**53))
        if not len(large):
            continue
        if pa.types.is_floating(values.type):
            # A float that large counts only if the text spells it as an integer.
            long_literals = re.findall(rb"[:,\[]\s*(-?\d{16,})(?=\s*[,\]}])", chunk.data)
            if set(large.to_pylist()).isdisjoint(map(float, long_literals)):
                continue
        paths.add(path)
    return paths


def _numeric_leaves(table: pa.Table) -> Iterator[tuple[Path, pa.Array]]:
    """Yield the path and the flat values of each leaf of numbers, once for each of its arrays."""
    for field in table.schema:
        for leaf in leaves_of(field.name, field.type):
            if leaf.type not in (pa.int64(), pa.float64()):
                continue
            for array in table[field.name].chunks:
                values, rest_of_path = descend(array, leaf.path[1:])
                while isinstance(values.type, pa.ListType):
                    values, rest_of_path = descend(values.flatten(), rest_of_path)
                yield leaf.path, values
