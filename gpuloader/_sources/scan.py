"""The result of scanning files other than Parquet: their partitions, counts and types.

A file has partitions. A partition has **stretches**, each of which is parsed at once. A file's
**layout** is the JSON that is needed to parse it again, such as a CSV header and delimiter.

A scan does not depend on any casts, so an index can store it. The field names of `Stretch` and
`LeafTotals` are column names in index files, and must not change.
"""

from __future__ import annotations

import base64
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from gpuloader._sources.pieces import measure_leaf
from gpuloader._table import Array, Path, leaves_of
from gpuloader._table.nesting import descend


class LeafCount(NamedTuple):
    """What one leaf holds in one stretch."""

    values: int
    text_bytes: int
    has_nulls: bool


class Stretch(NamedTuple):
    """Consecutive rows of a file that are parsed at once, such as a record batch.

    `start` and `stop` are in the unit that the format seeks by: bytes, or record batches.
    `checksum` is a CRC-32 that should change whenever the rows do, since states and cache keys
    recognise the data by it.
    """

    start: int
    stop: int
    rows: int
    checksum: int


CountedStretch: TypeAlias = tuple[Stretch, dict[Path, LeafCount]]


class Partition(NamedTuple):
    """Consecutive stretches of one file. `file` is an index into the source's files."""

    file: int
    stretches: list[Stretch]


class FileSurvey(NamedTuple):
    """What a scan finds in one file.

    Attributes:
        layout: What the format must remember to parse the file, in JSON's types.
        partitions: The stretches of each partition, each with the counts of its leaves.
        types: Evidence of the columns' types, in a form that the format chooses.
    """

    layout: dict[str, Any]
    partitions: list[list[CountedStretch]]
    types: Sequence[Any] = ()


class LeafTotals(NamedTuple):
    """The sums of one leaf's counts. Each field is an array with a number for each partition."""

    values: Array
    text_bytes: Array
    has_nulls: Array  # the number of stretches that have nulls
    rows_present: Array  # the rows of the stretches that have the leaf at all


class Scan(NamedTuple):
    """What a scan finds in all the files.

    Attributes:
        partitions: The partitions of all the files, in order.
        totals: The counts of each leaf.
        layouts: The distinct values of `FileSurvey.layout`.
        layout_of_file: For each file, an index into `layouts`.
        types: The format's evidence of the columns' types, merged, in JSON's types.
    """

    partitions: list[Partition]
    totals: dict[Path, LeafTotals]
    layouts: list[dict[str, Any]]
    layout_of_file: list[int]
    types: Any


def merge_surveys(surveys: Sequence[FileSurvey], types: Any) -> Scan:
    """Return the scan of all the files, given their surveys and their merged evidence of types."""
    layout_indices: dict[str, int] = {}  # by the layout's JSON
    layout_of_file = [
        layout_indices.setdefault(json.dumps(survey.layout), len(layout_indices))
        for survey in surveys
    ]
    layouts = list(map(json.loads, layout_indices))

    partitions: list[Partition] = []
    records_by_leaf: dict[Path, list[tuple[int, ...]]] = defaultdict(list)
    for file, survey in enumerate(surveys):
        for counted_stretches in survey.partitions:
            partition = len(partitions)
            for stretch, counts in counted_stretches:
                for path, count in counts.items():
                    records_by_leaf[path].append((partition, *count, stretch.rows))
            partitions.append(Partition(file, [stretch for stretch, _ in counted_stretches]))
    totals = {
        path: _sum_by_partition(records, len(partitions))
        for path, records in records_by_leaf.items()
    }
    return Scan(partitions, totals, layouts, layout_of_file, types)


def _sum_by_partition(records: list[tuple[int, ...]], partition_count: int) -> LeafTotals:
    """Add up records that each hold a partition's index, followed by the fields of `LeafTotals`."""
    table = np.array(records, np.int64)
    partitions, counts = table[:, 0], table[:, 1:]
    sums = np.zeros((partition_count, len(LeafTotals._fields)), np.int64)
    np.add.at(sums, partitions, counts)
    return LeafTotals(*sums.T)


def counts_of(table: pa.Table) -> dict[Path, LeafCount]:
    """Return the counts of every leaf in the table."""
    counts = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        for leaf in leaves_of(name, column.type):
            descents = (descend(chunk, leaf.path[1:]) for chunk in column.chunks)
            has_nulls = any(array.null_count for array, _ in descents)
            values, text_bytes = measure_leaf(column, leaf.path)
            counts[leaf.path] = LeafCount(values, text_bytes, has_nulls)
    return counts


def schema_to_text(schema: pa.Schema) -> str:
    """Return the schema, without its metadata, as base64 that JSON can hold."""
    return base64.b64encode(schema.remove_metadata().serialize()).decode()


def schema_from_text(text: str) -> pa.Schema:
    """Return the schema that `schema_to_text` encoded."""
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
