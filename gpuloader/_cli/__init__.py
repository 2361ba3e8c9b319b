"""The `gpuloader` command."""

from __future__ import annotations

import re
import sys
from typing import NoReturn

import click
import pyarrow as pa

from gpuloader import __version__
from gpuloader._cli.cache import cache
from gpuloader._cli.compile import compile_kernels
from gpuloader._cli.convert import convert
from gpuloader._cli.doctor import doctor
from gpuloader._cli.index import index
from gpuloader._cli.inspect import inspect
from gpuloader._cli.profile import profile
from gpuloader._cli.shared import printable


@click.group(
    commands=[cache, compile_kernels, convert, doctor, index, inspect, profile],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="gpuloader")
def _commands() -> None:
    """Look at data, convert it to Parquet, and measure how fast it loads."""


def main() -> NoReturn:
    """Run the command line. An error that a user can cause is printed without a traceback."""
    arguments = sys.argv[1:] or ["--help"]
    try:
        sys.exit(_commands(arguments, "gpuloader", standalone_mode=False))
    except click.Abort:
        _fail("interrupted", 130)  # what a shell reports after SIGINT
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (OSError, ValueError, TypeError, ImportError, MemoryError, pa.ArrowException) as error:
        notes = getattr(error, "__notes__", ())
        _fail(" ".join([str(error), *notes]), 1)


def _fail(message: str, status: int) -> NoReturn:
    """Print an error and exit. It takes one line, plus one for each item of an indented list."""
    for item in re.split(r"\n(?=  )", f"error: {message}"):
        click.echo(printable(" ".join(item.splitlines())), err=True)
    sys.exit(status)
