"""The `gpuloader cache` commands, which build, describe and verify caches on disk."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import click

from gpuloader._base.cores import cores_for_rank
from gpuloader._base.errors import needs_extra
from gpuloader._base.progress import map_with_progress
from gpuloader._cli.shared import data_options, number, open_dataset, print_pairs
from gpuloader._dataset.cache import CachedReader, cache_folders, open_cache
from gpuloader._dataset.cache.manifest import VERSION
from gpuloader._dataset.cache.part import DamagedCacheError
from gpuloader._dataset.cache.part_cache import PartCache

_folder_argument = click.argument("folder", type=click.Path(exists=True, file_okay=False))


@click.group()
def cache() -> None:
    """Build, describe and verify caches on disk."""


@cache.command()
@data_options
@click.option("--to", required=True, type=click.Path(file_okay=False), help="The cache's folder.")
@click.option("--fill-null", type=number, help="A value for nulls.")
@click.option("--scheduler", metavar="ADDRESS", help="Build on this Dask cluster.")
def build(
    paths: tuple[str, ...],
    columns: tuple[str, ...],
    as_json: bool,
    to: str,
    scheduler: str | None,
    **options: Any,
) -> None:
    """Decode PATH into a cache, or finish one."""
    dataset = open_dataset(paths, columns, **options)
    client = None
    with ExitStack() as stack:
        if scheduler:
            with needs_extra("dask", "distributed"):
                from distributed import Client
            client = stack.enter_context(Client(scheduler))
        reader = dataset.cache(to, client=client)._reader
    assert isinstance(reader, CachedReader)
    folder = Path(to).expanduser().absolute() / reader.part_cache.folder
    _print_reports([_make_report(folder)], as_json)


@cache.command()
@_folder_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for machines.")
def describe(folder: str, as_json: bool) -> None:
    """Print the size and columns of each cache in FOLDER."""
    _print_reports([_make_report(cache_folder) for cache_folder in _caches_in(folder)], as_json)


@cache.command()
@_folder_argument
@click.option("--remove", is_flag=True, help="Delete damaged parts, so that a build mends them.")
def verify(folder: str, remove: bool) -> None:
    """Check every byte of each cache in FOLDER."""
    problems: list[str] = []
    for cache_folder in _caches_in(folder):
        problems += _verify_cache(cache_folder, remove)
    for problem in problems:
        click.echo(problem)
    if problems:
        remedy = "build it again" if remove else "pass --remove, and build it again"
        raise click.ClickException(f"{folder} has {len(problems)} problem(s); {remedy}")
    click.echo("sound")


def _caches_in(folder: str) -> list[Path]:
    folders = cache_folders(folder)
    if not folders:
        raise ValueError(f"{folder} holds no cache of rows; make one with `gpuloader cache build`")
    return folders


def _verify_cache(folder: Path, remove: bool) -> Iterator[str]:
    """Yield a line for each problem in one cache. With `remove`, delete the damaged parts."""
    try:
        part_cache = open_cache(folder).part_cache
    except DamagedCacheError as error:
        yield str(error)
        return
    indices = range(part_cache.manifest.num_parts)
    verify_part = partial(_verify_part, part_cache)
    problems = map_with_progress(verify_part, indices, cores_for_rank(), "Verifying")
    for index, problem in enumerate(problems):
        if problem:
            path = folder / part_cache.manifest.file_name(index)
            if remove:
                path.unlink(missing_ok=True)
            yield f"{path}: {problem}"


def _verify_part(part_cache: PartCache, index: int) -> str | None:
    """Return what is wrong with a part, or None if it is sound."""
    try:
        part = part_cache.load(index)
        if part is None:
            return "it is missing"
        part.verify_rows(0, part.table.num_rows)
    except DamagedCacheError as error:
        return str(error)
    return None


def _make_report(folder: Path) -> dict[str, Any]:
    """Describe one cache, in the form that `--json` prints."""
    sizes = [path.stat().st_size for path in folder.glob("rows-*.arrow")]
    report = {"folder": str(folder), "parts": len(sizes), "bytes": sum(sizes)}
    try:
        reader = open_cache(folder)
    except DamagedCacheError as error:
        return {**report, "problem": str(error)}
    columns = {name: field.type for name, field in reader.schema.items()}
    return {**report, "rows": reader.rows, "version": VERSION, "columns": columns}


def _print_reports(reports: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(reports))
        return
    for report in reports:
        columns = report.pop("columns", {})
        pairs = []
        for label, value in report.items():
            pairs.append((label, f"{value:,}" if isinstance(value, int) else value))
        for name, column_type in columns.items():
            pairs.append((f"  {name}", column_type))
        pairs.append(("", ""))  # a blank line after each cache
        print_pairs(pairs)
