"""Compiled kernels on disk. Whatever goes wrong here costs a recompile, and never an error.

numba's own cache will not do. It fails on a damaged file or a full disk, ignores a folder that it
cannot write to, as in a container, and misses a change to a function or constant in another file.
"""

from __future__ import annotations

import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(rb"^from (gpuloader[\w.]*) import", re.MULTILINE)
_SUFFIX = ".nbc"
_CHECKSUM_BYTES = 4


def folders() -> list[Path]:
    """Kernels are looked for in each of these, and saved in the first that is writable."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "gpuloader")]
    users = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(__file__).with_name("__pycache__"), Path(users, "gpuloader")]


def file_name(module: str, kernel: str, target: object) -> str:
    """`target` has whatever else the machine code depends on, such as the processor."""
    return f"{kernel}-{_stamp(module)}-{zlib.crc32(repr(target).encode()):08x}{_SUFFIX}"


def load(name: str) -> Iterator[bytes]:
    """Each undamaged copy of a file."""
    for folder in folders():
        with suppress(OSError):
            stored = (folder / name).read_bytes()
            checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if data and checksum == _checksum(data):
                yield data


def save(name: str, data: bytes) -> Path | None:
    """Returns the folder that took the file, if any did."""
    for folder in folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                Path(scratch, name).write_bytes(_checksum(data) + data)
                Path(scratch, name).replace(folder / name)
            return folder
    return None


@cache
def has_cached_kernels() -> bool:
    """Judged by the gather, which nearly every job needs."""
    pattern = f"*-{_stamp('gpuloader._kernels.gather')}-*{_SUFFIX}"
    with suppress(OSError):
        return any(any(folder.glob(pattern)) for folder in folders())
    return False


@cache
def _stamp(module: str) -> str:
    """A checksum of a module's source, and of all of ours that it imports, however indirectly."""
    sources: dict[str, bytes] = {}
    unread = [module]
    while unread:
        name = unread.pop()
        path = _ROOT.joinpath(*name.split("."))
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        sources[name] = path.read_bytes()
        imported = {found.decode() for found in _IMPORT.findall(sources[name])}
        unread += imported - sources.keys()
    return f"{zlib.crc32(b''.join(sources[name] for name in sorted(sources))):08x}"


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "little")
