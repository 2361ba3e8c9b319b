"""JSON Lines files. Arrow guesses each block's types, and this finds one schema for all."""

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
from gpuloader._sources.indexed import IsWanted
from gpuloader._sources.scan import FileSurvey, Scan, counts_of, schema_from_text, schema_to_text
from gpuloader._sources.storage.paths import FoundFiles
from gpuloader._sources.text.base import Survey, TextSource
from gpuloader._sources.text.blocks import TextBlock
from gpuloader._sources.text.json_parsing import read_json
from gpuloader._sources.text.json_suffix import JSON_NAME, is_named_json
from gpuloader._table import Item, Path, leaves_of
from gpuloader._table.nesting import descend

_ONE_TYPE = "give it one type, or leave it out with columns="
_ONE_OBJECT = "write one JSON object on each line"


class _JsonEvidence(NamedTuple):
    """Of one block. `long` has the leaves with integers that a float would round."""

    place: str
    names: list[str]
    schema: pa.Schema
    long: set[Path]


class JsonLinesSource(TextSource):
    suffixes = ("jsonl", "ndjson")

    def __init__(
        self, searches: list[list[FoundFiles]], encoding: str = "utf-8", by_suffix: bool = True
    ) -> None:
        self._by_suffix = by_suffix  # whether the user has not said that the files hold lines
        super().__init__(searches, encoding)

    def _among(self, search: list[FoundFiles]) -> list[FoundFiles]:
        if self._by_suffix and not any(map(self.claims, search)):
            return list(filter(is_named_json, search)) or super()._among(search)
        return super()._among(search)

    def _survey(self, file: int, block: TextBlock, is_wanted: IsWanted) -> Survey:
        if block.data.isspace():
            return Survey(0, {})
        if stray := re.search(rb"\n[ \t]*+[^{\r\n]", b"\n" + block.data):  # Arrow can crash on it
            raise block.error(stray.start(), f"it does not begin with {{; {_ONE_OBJECT}")
        try:
            table = read_json(block.data)
        except pa.ArrowInvalid:
            table = _read_wanted(block, is_wanted)
        names = table.column_names
        schema = _retyped(pa.schema(f for f in table.schema if is_wanted(f.name)), _plain)
        rows, table = table.num_rows, table.select(schema.names)
        if table.schema != schema or not _is_sound(table):
            table = read_json(block.data, schema)
        place = f"{block.file} from line {block.line}"
        return Survey(
            rows, counts_of(table), _JsonEvidence(place, names, schema, _long(table, block))
        )

    def _layout_of(self, file: int, surveys: list[Survey]) -> dict[str, Any]:
        names = dict.fromkeys(name for each in surveys if each.rows for name in each.types.names)
        return super()._layout_of(file, surveys) | {"names": list(names)}

    def _merge_types(self, surveys: list[FileSurvey]) -> Any:
        first_places, long = dict[str, str](), set[Path]()
        for evidence in (evidence for survey in surveys for evidence in survey.types):
            first_places.setdefault(schema_to_text(evidence.schema), evidence.place)
            long |= evidence.long
        schemas = [{"schema": text, "place": place} for text, place in first_places.items()]
        return {"schemas": schemas, "long": sorted(long), "checked": []}

    def with_checks_done(self, scan: Scan) -> Scan:
        checked = []
        for name in sorted({path[0] for path in scan.types["long"]}):
            with suppress(DataError):  # it comes again if a dataset wants that column
                checked.append(str(self.to_column(scan, name.__eq__, {})._schemas[0].field(name)))
        return scan._replace(types=scan.types | {"checked": checked})

    def _settle_types(
        self, is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], pa.Schema]:
        names = self._all_names([layout["names"] for layout in self._scan.layouts])
        types = self._scan.types
        schema, long = pa.schema([]), set(map(tuple, types["long"]))
        for found in types["schemas"]:
            own = pa.schema(f for f in schema_from_text(found["schema"]) if is_wanted(f.name))
            try:
                schema = pa.unify_schemas([schema, own], promote_options="permissive")
            except pa.ArrowException as error:
                raise DataError(
                    f"{found['place']}: a column changes its type ({one_line(error)}); {_ONE_TYPE}"
                ) from None

        def exact(path: Path, kind: pa.DataType) -> pa.DataType:
            cast = casts.get(".".join(path), casts.get(path[0]))
            is_rounded = kind == pa.float64() and path in long
            return pa.uint64() if is_rounded and not (cast and cast.dtype.kind == "f") else kind

        wide = _retyped(schema, exact)
        for field in (field for field in wide if field != schema.field(field.name)):
            if str(field) not in types["checked"]:
                self._require_fit(field)
        self._warn_of_document(wide)
        return names, wide

    def _warn_of_document(self, schema: pa.Schema) -> None:
        """A whole table on one line, as pandas writes it by default, is valid JSON Lines too."""
        rows = sum(stretch.rows for each in self._scan.partitions for stretch in each.stretches)
        is_nested = any(pa.types.is_nested(field.type) for field in schema)
        if self._by_suffix and rows == 1 and is_nested and JSON_NAME.search(self.describe(0)):
            warnings.warn(
                f"{self.describe(0)} has one JSON object, which is loaded as one row; "
                f"{_ONE_OBJECT}, or if that is right pass it to gpuloader.formats.JsonLines",
                stacklevel=1,
            )

    def _require_fit(self, field: pa.Field) -> None:
        """One more pass, for the rare column that only uint64 might hold."""
        for block in (block for file in range(len(self.files)) for block in self._blocks(file)):
            try:
                read_json(block.data, pa.schema([field]))
            except pa.ArrowInvalid as error:
                raise DataError(
                    f"{block.file}: column {field.name!r} has integers that float64 would round, "
                    f"and no integer type holds all its values ({one_line(error)}); write them "
                    f"as strings, or round them with dtypes={{{field.name!r}: float}}"
                ) from None

    def _parse(self, file: int, data: bytes, schema: pa.Schema) -> pa.Table:
        return read_json(data, schema)


def _is_sound(table: pa.Table) -> bool:
    """Older versions of Arrow miscount nulls in a list whose type they have yet to learn."""
    try:
        table.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _read_wanted(block: TextBlock, is_wanted: IsWanted) -> pa.Table:
    """Slowly, after Arrow has failed: the fault may lie in a column that is not wanted."""
    starts, lines = [], []
    for line in re.finditer(rb"[^\s][^\r\n]*", block.data):
        try:
            row = json.loads(line[0])
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise block.error(line.start(), f"it is not JSON ({cause}); {_ONE_OBJECT}") from None
        if not isinstance(row, dict):
            raise block.error(line.start(), f"it does not begin with {{; {_ONE_OBJECT}")
        narrow = {key: row[key] if is_wanted(key) else None for key in row}
        starts.append(line.start())
        lines.append(line[0] if narrow == row else json.dumps(narrow).encode())

    def fault(last: int) -> str:
        try:
            read_json(b"\n".join(lines[: last + 1]))
        except pa.ArrowInvalid as error:
            return re.sub(r"^JSON parse error: | in row \d+$", "", one_line(error))
        return ""

    if not fault(len(lines)):
        return read_json(b"\n".join(lines))
    first = bisect_left(range(len(lines)), True, key=lambda last: bool(fault(last)))
    remedy = _ONE_TYPE if "changed from" in (cause := fault(first)) else "correct the line"
    raise block.error(starts[first], f"{cause}; {remedy}")


def _plain(path: Path, kind: pa.DataType) -> pa.DataType:
    """Arrow takes some strings for times, but only where a whole block looks so."""
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _retyped(schema: pa.Schema, change: Callable[[Path, pa.DataType], pa.DataType]) -> pa.Schema:
    def walk(path: Path, kind: pa.DataType) -> pa.DataType:
        if isinstance(kind, pa.StructType):
            return pa.struct({f.name: walk((*path, f.name), f.type) for f in kind})
        if isinstance(kind, pa.ListType):
            return pa.list_(walk(path, kind.value_type))
        return change(path, kind)

    return pa.schema({field.name: walk((field.name,), field.type) for field in schema})


def _long(table: pa.Table, block: TextBlock) -> set[Path]:
    """A float that large counts only if the text spells it as an integer."""
    long = set()
    for path, values in _numbers(table):
        is_large = pc.greater_equal(pc.abs(values.cast(pa.float64(), safe=False)), 2.0**53)
        if not len(large := values.filter(is_large)):
            continue
        if pa.types.is_floating(values.type):
            spelled = re.findall(rb"[:,\[]\s*(-?\d{16,})(?=\s*[,\]}])", block.data)
            large = set(large.to_pylist()).intersection(map(float, spelled))
        if len(large):
            long.add(path)
    return long


def _numbers(table: pa.Table) -> Iterator[tuple[Path, pa.Array]]:
    for field in table.schema:
        for leaf in leaves_of(field.name, field.type):
            for chunk in (
                table[field.name].chunks if leaf.type in (pa.int64(), pa.float64()) else ()
            ):
                values, rest = descend(chunk, leaf.path[1:])
                while isinstance(values.type, pa.ListType):
                    values, rest = descend(values.flatten(), rest)
                yield leaf.path, values
