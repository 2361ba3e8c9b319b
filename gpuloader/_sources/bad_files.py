"""Reporting the files that cannot be opened, in one error or, if they are skipped, one warning.

A file is bad only for a lasting cause, which every rank will find too. A store that fails or
refuses is always an error, since skipping would then give the ranks different rows.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from gpuloader._base.errors import DataError, RemovedError, UnreadableError
from gpuloader._sources.storage.file import File
from gpuloader._sources.storage.paths import FoundFile

Result = TypeVar("Result")


class DamagedError(UnreadableError):
    """A file's own bytes are at fault, and not the store or the connection."""


class ForbiddenError(UnreadableError, PermissionError):
    """A local file's permissions do not let it be read."""


class BadFile(NamedTuple):
    """A file that cannot be opened, with the message and class of its error.

    The error itself is not kept, since its traceback would keep the file's bytes alive.
    """

    name: str
    message: str
    kind: type[DataError] = UnreadableError

    @classmethod
    def of(cls, name: str, error: DataError) -> BadFile:
        """Return the record of an error, with the file's name added if the message lacks it."""
        message = str(error) if name in str(error) else f"{name}: {error}"
        return cls(name, message, type(error))


def bad_file_or_raise(found: FoundFile, error: OSError) -> BadFile:
    """Return a `BadFile` if `error` shows a local file missing or forbidden; else raise it."""
    name = found.entry.path
    if not found.store.is_remote and error.filename == name:
        if isinstance(error, PermissionError):
            return forbidden_file(name)
        if isinstance(error, FileNotFoundError):
            message = f"{name} is missing, or is a link to nothing; restore it or leave it out"
            return BadFile(name, message, RemovedError)
    raise error


def forbidden_file(name: str) -> BadFile:
    """Return the record of a local file whose permissions do not let it be read."""
    message = f"{name} may not be read; change its permissions or leave it out"
    return BadFile(name, message, ForbiddenError)


def require_skippable(bad_files: Sequence[BadFile], has_good_files: bool, skips: bool) -> None:
    """Raise one error for all the `bad_files`, unless they may be skipped and others remain."""
    if not bad_files or (skips and has_good_files):
        return
    kinds = {file.kind for file in bad_files}
    kind = kinds.pop() if len(kinds) == 1 else UnreadableError
    hint = " (skip_bad_files=True leaves such files out)" if has_good_files else ""
    if len(bad_files) == 1:
        raise kind(bad_files[0].message + hint)
    count = f"{len(bad_files):,}" if has_good_files else f"all {len(bad_files):,}"
    raise kind(f"{count} files cannot be opened{hint}:{format_bad_files(bad_files)}")


def warn_of_skipped(bad_files: Sequence[BadFile], when: str = "") -> None:
    """Warn once of all the `bad_files`, if there are any. `when` is inserted into the message."""
    if bad_files:
        count = "1 file was" if len(bad_files) == 1 else f"{len(bad_files):,} files were"
        message = f"{count} left out by skip_bad_files{when}:{format_bad_files(bad_files)}"
        warnings.warn(message, stacklevel=1)


def format_bad_files(bad_files: Sequence[BadFile]) -> str:
    """Return the files' messages, each on a new, indented line."""
    return "".join(f"\n  {file.message}" for file in bad_files)


class WatchedFile(File):
    """A file that records any failure to get its bytes, since a parser may report it as damage."""

    failure: Exception | None = None

    def __init__(self, file: File) -> None:
        vars(self).update(vars(file))

    def read(self, start: int, stop: int) -> bytes:
        return self._record_failure(super().read, start, stop)

    def require_unchanged(self) -> None:
        self._record_failure(super().require_unchanged)

    def _record_failure(self, request: Callable[..., Result], *arguments: int) -> Result:
        """Call `request`, and keep any error that it raises as `failure`."""
        try:
            return request(*arguments)
        except (DataError, OSError) as error:
            self.failure = error
            raise
