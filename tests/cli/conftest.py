"""A fixture that runs the `gpuloader` command without the cost of a new process."""

import sys
import warnings
from typing import NamedTuple

import pytest

from gpuloader._cli import main

# A new process does not show these.
SILENT_WARNINGS = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)


class Result(NamedTuple):
    """A command's exit status, and what it printed."""

    status: int
    stdout: str
    stderr: str


def print_warning(message, category, filename, lineno, file=None, line=None):
    """Put a warning on standard error, as Python does when pytest is not collecting them."""
    if not issubclass(category, SILENT_WARNINGS):
        sys.stderr.write(warnings.formatwarning(message, category, filename, lineno, line))


@pytest.fixture
def run(monkeypatch, capfd, tmp_path):
    """A function that runs `gpuloader` with its arguments in `tmp_path`, and returns a `Result`."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpuloader", *map(str, arguments)])
        capfd.readouterr()
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stopped:
            warnings.showwarning = print_warning
            main()
        return Result(stopped.value.code or 0, *capfd.readouterr())

    monkeypatch.chdir(tmp_path)
    return run
