"""The options and the output style that the commands have in common."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import click

from gpuloader import Dataset
from gpuloader._base.errors import unknown_column
from gpuloader._sources import BaseSource

LOADER_MODULES = {
    "none": "gpuloader",
    "torch": "gpuloader.torch",
    "tensorflow": "gpuloader.tensorflow",
    "jax": "gpuloader.jax",
}

_DATA_OPTIONS = (
    click.argument("paths", nargs=-1, required=True, metavar="PATH..."),
    click.option("--columns", multiple=True, metavar="A,B", help="Load only these columns."),
    click.option(
        "--storage-options", type=json.loads, metavar="JSON", help="For a URL's file system."
    ),
    click.option("--json", "as_json", is_flag=True, help="Print JSON, for machines."),
)

skip_bad_files_option = click.option(
    "--skip-bad-files", is_flag=True, help="Leave out the files that cannot be opened."
)


def data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the argument and the options of every command that opens a dataset."""
    for option in reversed(_DATA_OPTIONS):  # as stacked decorators are applied
        command = option(command)
    return command


def one_path_or_list(paths: Sequence[str]) -> str | list[str]:
    """Return the paths as a user would pass them. Only a list loads its folders' own Hive keys."""
    return paths[0] if len(paths) == 1 else list(paths)


def split_names(values: Sequence[str]) -> list[str]:
    """Return the names in an option that may be repeated, and may have commas in each value."""
    return [name.strip() for value in values for name in value.split(",")]


def require_known_columns(
    names: Sequence[str], known: list[str], option: str, source: BaseSource
) -> None:
    """Raise an error if an option names a column that the source does not have."""
    for name in names:
        if name not in known:
            raise unknown_column(name, known, option, source.describe())


def open_dataset(paths: Sequence[str], columns: Sequence[str], **options: Any) -> Dataset:
    return Dataset(one_path_or_list(paths), columns=split_names(columns) or None, **options)


def number(text: str) -> float:
    """Parse an integer or a float. click shows this function's name in the help."""
    return int(text) if re.fullmatch(r"[-+]?[0-9]+", text) else float(text)


def printable(text: str) -> str:
    """Escape control characters, since names from files must not be able to steer the terminal."""
    # `ascii` gives the escape sequence between quotes.
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_pairs(pairs: Sequence[tuple[str, str]]) -> None:
    """Print labels and their values in two aligned columns."""
    width = max(len(printable(label)) for label, _ in pairs)
    for label, value in pairs:
        click.echo(f"{printable(label):<{width}}  {printable(value)}".rstrip())
