"""What one pass over files without footers finds. It holds for any casts, so it can be stored."""

from __future__ import annotations

import base64
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._sources.pieces import measure
from gpuloader._table import Array, Path, leaves_of
from gpuloader._table.nesting import descend


class Count(NamedTuple):
    values: int
    text_bytes: int
    has_nulls: bool


class Stretch(NamedTuple):
    """Rows that are decoded at once. `start` and `stop` count whatever the format seeks by."""

    start: int
    stop: int
    rows: int
    checksum: int


class Partition(NamedTuple):
    file: int
    stretches: list[Stretch]


class FileSurvey(NamedTuple):
    """Of one file: how to parse it, in JSON's types; its rows; and evidence of column types."""

    layout: dict[str, Any]
    partitions: list[list[tuple[Stretch, dict[Path, Count]]]]
    types: Sequence[Any] = ()


class Totals(NamedTuple):
    """Of one leaf. Each is an array by partition."""

    values: Array
    text_bytes: Array
    has_nulls: Array  # how many stretches do
    rows_present: Array  # those of the stretches that have the leaf at all


class Scan(NamedTuple):
    """`layouts` are the distinct ones. Like `types`, they are the format's own, in JSON's types."""

    partitions: list[Partition]
    totals: dict[Path, Totals]
    layouts: list[dict[str, Any]]
    layout_of_file: list[int]
    types: Any


def scan_of(surveys: Sequence[FileSurvey], types: Any) -> Scan:
    numbers: dict[str, int] = {}
    layout_of_file = [numbers.setdefault(json.dumps(s.layout), len(numbers)) for s in surveys]
    partitions: list[Partition] = []
    found = defaultdict(list)
    for file, survey in enumerate(surveys):
        for counted in survey.partitions:
            for stretch, counts in counted:
                for path, count in counts.items():
                    found[path].append((len(partitions), *count, stretch.rows))
            partitions.append(Partition(file, [stretch for stretch, _ in counted]))
    totals = {}
    for path, records in found.items():
        table = np.array(records, np.int64)
        sums = np.zeros((len(partitions), len(Totals._fields)), np.int64)
        np.add.at(sums, table[:, 0], table[:, 1:])
        totals[path] = Totals(*sums.T)
    return Scan(partitions, totals, list(map(json.loads, numbers)), layout_of_file, types)


def counts_of(table: pa.Table) -> dict[Path, Count]:
    counts = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        for leaf in leaves_of(name, column.type):
            chunks = (descend(chunk, leaf.path[1:])[0] for chunk in column.chunks)
            has_nulls = any(chunk.null_count for chunk in chunks)
            counts[leaf.path] = Count(*measure(column, leaf.path), has_nulls)
    return counts


def schema_to_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.remove_metadata().serialize()).decode()


def schema_from_text(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
