"""Errors, and the phrases that several layers share."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class DataError(ValueError):
    """The data cannot be loaded as asked. The message names the file, column and remedy.

    >>> list(Loader({"age": [31, None]}, batch_size=2))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    gpuloader.DataError: the table in memory: column 'age' has nulls...fill_null={'age': 0}
    """

    __module__ = "gpuloader"  # as tracebacks show it


class UnreadableError(DataError, OSError):
    """A file is damaged, or cannot be reached."""


class RemovedError(DataError, FileNotFoundError):
    """A file has gone since the dataset was made."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def unknown_column(name: object, known: Iterable[str], argument: str, place: str) -> ValueError:
    names = list(known)
    by_lowercase = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=0.5)
    if nearest:
        hint = f"did you mean {by_lowercase[nearest[0]]!r}?"
    else:
        hint = "it has " + ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
    return ValueError(f"{argument}: no column {name!r} in {place}; {hint}")


def require_version(what: object, found: object, known: int) -> None:
    """Versions count from 1, and all up to the `known` one can be read."""
    if found not in range(1, known + 1):
        raise DataError(
            f"{what} has format version {found!r}, and this gpuloader knows none after {known}; "
            "upgrade gpuloader"
        )


@contextmanager
def error_context(place: str, doing: str = "while reading") -> Iterator[None]:
    """Let any error through as itself, with `place` added to what it prints."""
    try:
        yield
    except Exception as error:
        if place not in str(error):
            if error.args == (str(error),):
                error.args = (f"{place}: {error}",)
            elif isinstance(error, OSError) and error.errno and error.filename is None:
                error.filename = place
            if place not in str(error):
                error.add_note(f"{doing} {place}")
        raise


@contextmanager
def needs_extra(extra: str, package: str) -> Iterator[None]:
    """Turn the absence of `package` into advice. A broken install keeps its own error."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        message = f"{package} is not installed; install the extra gpuloader[{extra}]"
        raise ModuleNotFoundError(message, name=package) from None
