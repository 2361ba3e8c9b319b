"""Writing local files atomically, and locking them between processes."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(
    path: Path, last_check: Callable[[], None] = lambda: None, *, replaces: bool = True
) -> Iterator[BinaryIO]:
    """Yield a file to write, which appears at `path` only once it is complete.

    Until then it has a hidden name. Searches skip those, so not even a killed run leaves a file
    that would load.

    Args:
        path: Where the file is to appear.
        last_check: Called just before the file gets its name. It may raise to prevent that.
        replaces: If False, a file that is at `path` by then stays, and the new one is dropped.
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
            _link_if_absent(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _link_if_absent(draft: Path, path: Path) -> None:
    """Give `draft` the name `path`, unless a file has that name already."""
    try:
        os.link(draft, path)  # unlike a rename, it fails if the name is taken
    except OSError:
        if not os.path.lexists(path):  # this file system has no hard links
            draft.rename(path)


@contextmanager
def file_lock(path: Path, wait: bool) -> Iterator[int | None]:
    """Hold an exclusive lock on `path`, which is created if need be, and yield its descriptor.

    If another holds the lock and `wait` is False, it yields None. The holder may rename or remove
    the file; whoever was waiting then starts again on a new one.
    """
    import fcntl

    operation = fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            try:
                fcntl.flock(descriptor, operation)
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
