"""Writing a local file that appears whole or not at all."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def whole_or_nothing(
    path: Path, last_check: Callable[[], None] = lambda: None, *, replaces: bool = True
) -> Iterator[BinaryIO]:
    """Searches pass over hidden names, so not even a killed run leaves a file that would load.

    Unless it `replaces`, a file that is at `path` by then stays, and this one is dropped.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        last_check()  # after the sync, which may take long
        if replaces:
            draft.replace(path)
        else:
            _name_if_free(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _name_if_free(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)  # unlike a rename, it fails if the name is taken
    except OSError:
        if not os.path.lexists(path):  # this file system has no hard links
            draft.rename(path)


@contextmanager
def locked(path: Path, wait: bool) -> Iterator[int | None]:
    """A descriptor of `path`, or None if it is taken. Its holder may rename or remove the file."""
    import fcntl

    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                yield None
                return
            is_still_there = False
            with suppress(FileNotFoundError):
                is_still_there = os.path.samestat(os.fstat(descriptor), path.stat())
            if is_still_there:
                yield descriptor
                return
        finally:
            # Closing alone would leave the lock with any child that was forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)
