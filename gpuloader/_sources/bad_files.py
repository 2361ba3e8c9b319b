"""Files that cannot be opened: one error that names them all, or one warning if they are skipped.

A file is bad only for a lasting cause, which every rank will find too. A store that fails or
refuses is always an error, since skipping would then give the ranks different rows.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from gpuloader._base.errors import DataError, RemovedError, UnreadableError
from gpuloader._sources.storage.file import File
from gpuloader._sources.storage.paths import FoundFiles

Result = TypeVar("Result")


class DamagedError(UnreadableError):
    """A file's own bytes are at fault, and not the way to them."""


class ForbiddenError(UnreadableError, PermissionError):
    """A local file's permissions do not let it be read."""


class BadFile(NamedTuple):
    """`message` and `kind` are those of its error, whose traceback would keep its bytes alive."""

    name: str
    message: str
    kind: type[DataError] = UnreadableError

    @classmethod
    def of(cls, name: str, error: DataError) -> BadFile:
        message = str(error) if name in str(error) else f"{name}: {error}"
        return cls(name, message, type(error))


def unless_inaccessible(found: FoundFiles, error: OSError) -> BadFile:
    """For a local file that is missing or forbidden. Any other error is raised again."""
    name = found.entry.path
    if not found.store.is_remote and error.filename == name:
        if isinstance(error, PermissionError):
            return forbidden(name)
        if isinstance(error, FileNotFoundError):
            message = f"{name} is missing, or is a link to nothing; restore it or leave it out"
            return BadFile(name, message, RemovedError)
    raise error


def forbidden(name: str) -> BadFile:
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
    raise kind(f"{count} files cannot be opened{hint}:{listed(bad_files)}")


def warn_of_skipped(bad_files: Sequence[BadFile], when: str = "") -> None:
    if bad_files:
        count = "1 file was" if len(bad_files) == 1 else f"{len(bad_files):,} files were"
        warnings.warn(f"{count} left out by skip_bad_files{when}:{listed(bad_files)}", stacklevel=1)


def listed(bad_files: Sequence[BadFile]) -> str:
    return "".join(f"\n  {file.message}" for file in bad_files)


class WatchedFile(File):
    """A file that notes a failure to get its bytes, which a parser may report as damage."""

    failure: Exception | None = None

    def __init__(self, file: File) -> None:
        vars(self).update(vars(file))

    def read(self, start: int, stop: int) -> bytes:
        return self._watching(super().read, start, stop)

    def require_unchanged(self) -> None:
        self._watching(super().require_unchanged)

    def _watching(self, request: Callable[..., Result], *arguments: int) -> Result:
        try:
            return request(*arguments)
        except (DataError, OSError) as error:
            self.failure = error
            raise
