"""`gpuloader inspect`, which describes a dataset's size and the tensors of its batches."""

from __future__ import annotations

import json
from typing import Any

import click

from gpuloader._cli.shared import data_options, open_dataset, print_pairs, skip_bad_files_option
from gpuloader._dataset.readers import SourceReader
from gpuloader._sources.parquet.source import ParquetSource
from gpuloader._table import Field, flat_names


@click.command()
@data_options
@skip_bad_files_option
def inspect(
    paths: tuple[str, ...],
    columns: tuple[str, ...],
    storage_options: Any,
    as_json: bool,
    skip_bad_files: bool,
) -> None:
    """Print the rows, row groups and schema of PATH, as batches will have it."""
    dataset = open_dataset(
        paths, columns, storage_options=storage_options, skip_bad_files=skip_bad_files
    )
    reader = dataset._reader
    partition_rows = reader.partition_rows
    if isinstance(reader, SourceReader):
        files = reader.source.count_files()
        is_parquet = isinstance(reader.source, ParquetSource)
        need_fill = [column.batch_name for column, _ in reader.unfilled_columns]
    else:  # a cache, which has a file for each partition
        files = len(partition_rows)
        is_parquet = False
        need_fill = []
    decoded_bytes = reader.partition_bytes.sum()

    if as_json:
        report = {
            "files": files,
            "row_groups": len(partition_rows),
            "rows": len(dataset),
            "decoded_bytes": int(decoded_bytes),
            "columns": {name: field.type for name, field in dataset.schema.items()},
        }
        if need_fill:
            report["need_fill"] = need_fill
        click.echo(json.dumps(report))
        return

    partitions = f"{len(partition_rows):,}"
    if partition_rows:
        partitions += f" of {min(partition_rows):,} to {max(partition_rows):,} rows"
    print_pairs(
        [
            ("files", f"{files:,}"),
            ("row groups" if is_parquet else "partitions", partitions),
            ("rows", f"{len(dataset):,}"),
            ("decoded size", f"about {decoded_bytes / 1e6:,.1f} MB"),
        ]
    )
    click.echo()
    tensors = []
    for field in dataset.schema.values():
        tensors += _describe_tensors(field, needs_fill=field.name in need_fill)
    print_pairs(tensors)


def _describe_tensors(field: Field, needs_fill: bool) -> list[tuple[str, str]]:
    """Return the name and a description of a column's values, and of each level of its offsets."""
    remarks = []
    if field.unit:
        remarks.append(f"{field.kind} in {field.unit}")
    if field.cardinality:
        remarks.append(f"cardinality {field.cardinality:,}")
    remarks += sorted(tag for tag in field.tags if tag)
    if needs_fill:
        remarks.append("has nulls, needs fill_null")

    item_type = field.kind if field.is_text else field.dtype
    first_axis = "items" if field.is_list else "rows"
    axes = ", ".join([first_axis, *map(str, field.shape)])
    descriptions = [f"{item_type}[{axes}]  {', '.join(remarks)}"]
    for level in range(field.depth):
        descriptions.append("int64[rows + 1]" if level == 0 else "int64[lists + 1]")
    return list(zip(flat_names(field.name, field.depth), descriptions, strict=True))
