"""`gpuloader cache`."""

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
from gpuloader._dataset.cache import CachedReader, cache_folders, opened
from gpuloader._dataset.cache.manifest import VERSION
from gpuloader._dataset.cache.part import DamagedCacheError
from gpuloader._dataset.cache.part_cache import PartCache

_FOLDER = click.argument("folder", type=click.Path(exists=True, file_okay=False))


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
    dataset, client = open_dataset(paths, columns, **options), None
    with ExitStack() as stack:
        if scheduler:
            with needs_extra("dask", "distributed"):
                from distributed import Client
            client = stack.enter_context(Client(scheduler))
        reader = dataset.cache(to, client=client)._reader
    assert isinstance(reader, CachedReader)
    _print([_report(Path(to).expanduser().absolute() / reader.part_cache.folder)], as_json)


@cache.command()
@_FOLDER
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for machines.")
def describe(folder: str, as_json: bool) -> None:
    """Print the size and columns of each cache in FOLDER."""
    _print(list(map(_report, _caches_in(folder))), as_json)


@cache.command()
@_FOLDER
@click.option("--remove", is_flag=True, help="Delete damaged parts, so that a build mends them.")
def verify(folder: str, remove: bool) -> None:
    """Check every byte of each cache in FOLDER."""
    problems = [problem for each in _caches_in(folder) for problem in _problems(each, remove)]
    for problem in problems:
        click.echo(problem)
    if problems:
        remedy = "build it again" if remove else "pass --remove, and build it again"
        raise click.ClickException(f"{folder} has {len(problems)} problem(s); {remedy}")
    click.echo("sound")


def _caches_in(folder: str) -> list[Path]:
    if not (folders := cache_folders(folder)):
        raise ValueError(f"{folder} holds no cache of rows; make one with `gpuloader cache build`")
    return folders


def _problems(folder: Path, remove: bool) -> Iterator[str]:
    try:
        part_cache = opened(folder).part_cache
    except DamagedCacheError as error:
        yield str(error)
        return
    parts = range(len(part_cache.manifest.part_bytes))
    found = map_with_progress(partial(_problem, part_cache), parts, cores_for_rank(), "Verifying")
    for part, problem in enumerate(found):
        if problem:
            path = folder / part_cache.manifest.name_of(part)
            if remove:
                path.unlink(missing_ok=True)
            yield f"{path}: {problem}"


def _problem(part_cache: PartCache, index: int) -> str | None:
    try:
        if (part := part_cache.load(index)) is None:
            return "it is missing"
        part.prepare(0, part.table.num_rows)
    except DamagedCacheError as error:
        return str(error)
    return None


def _report(folder: Path) -> dict[str, Any]:
    sizes = [path.stat().st_size for path in folder.glob("rows-*.arrow")]
    report = {"folder": str(folder), "parts": len(sizes), "bytes": sum(sizes)}
    try:
        reader = opened(folder)
    except DamagedCacheError as error:
        return {**report, "problem": str(error)}
    columns = {name: field.type for name, field in reader.schema.items()}
    return {**report, "rows": reader.rows, "version": VERSION, "columns": columns}


def _print(reports: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(reports))
        return
    for report in reports:
        columns = report.pop("columns", {})
        pairs = [(k, f"{v:,}" if isinstance(v, int) else v) for k, v in report.items()]
        print_pairs([*pairs, *((f"  {name}", kind) for name, kind in columns.items()), ("", "")])
