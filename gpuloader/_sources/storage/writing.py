"""Writing a local file that appears whole or not at all."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def whole_or_nothing(
    path: Path, last_check: Callable[[], None] = lambda: None
) -> Iterator[BinaryIO]:
    """Searches pass over hidden names, so not even a killed run leaves a file that would load."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        last_check()  # after the sync, which may take long
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
