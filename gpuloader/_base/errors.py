"""The library's exceptions, and helpers that word the errors which several layers share."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_SHOWN_NAMES = 10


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
    """A file has been removed since the dataset was made."""


def one_line(error: BaseException) -> str:
    """Return an error's message on one line, or its class's name if it has no message."""
    return " ".join(str(error).split()) or type(error).__name__


def unknown_column(name: object, known: Iterable[str], argument: str, place: str) -> ValueError:
    """Build the error for a missing column. It suggests the nearest name, or lists some."""
    names = list(known)
    by_lowercase = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=0.5)
    if nearest:
        hint = f"did you mean {by_lowercase[nearest[0]]!r}?"
    else:
        hint = "it has " + ", ".join(map(repr, names[:_SHOWN_NAMES]))
        if len(names) > _SHOWN_NAMES:
            hint += ", ..."
    return ValueError(f"{argument}: no column {name!r} in {place}; {hint}")


def require_version(what: object, found: object, known: int) -> None:
    """Refuse a stored format's version unless it is from 1 to `known`."""
    if found not in range(1, known + 1):
        raise DataError(
            f"{what} has format version {found!r}, and this gpuloader knows none after {known}; "
            "upgrade gpuloader"
        )


@contextmanager
def error_context(place: str, doing: str = "while reading") -> Iterator[None]:
    """Add `place` to what any error prints, and re-raise the same exception object."""
    try:
        yield
    except Exception as error:
        _add_place(error, place, doing)
        raise


def _add_place(error: Exception, place: str, doing: str) -> None:
    """Put `place` in the error's message if that can be changed, or else in a note."""
    if place in str(error):
        return
    is_plain_message = error.args == (str(error),)
    if is_plain_message:
        error.args = (f"{place}: {error}",)
    elif isinstance(error, OSError) and error.errno and error.filename is None:
        error.filename = place
    if place not in str(error):
        error.add_note(f"{doing} {place}")


@contextmanager
def needs_extra(extra: str, package: str) -> Iterator[None]:
    """Say which extra to install if `package` is missing. A broken install keeps its error."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        message = f"{package} is not installed; install the extra gpuloader[{extra}]"
        raise ModuleNotFoundError(message, name=package) from None
