"""The cache of compiled kernels on disk. A failure here costs a recompile, and is never an error.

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
    """Return the folders to look for kernels in. They are saved in the first that is writable."""
    if numba_cache := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(numba_cache, "gpuloader")]
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(__file__).with_name("__pycache__"), Path(user_cache, "gpuloader")]


def cache_file_name(module: str, kernel: str, target: object) -> str:
    """Name a kernel's file after its source and its `target`.

    `target` has whatever else the machine code depends on, such as the processor.
    """
    target_stamp = zlib.crc32(repr(target).encode())
    return f"{kernel}-{_source_stamp(module)}-{target_stamp:08x}{_SUFFIX}"


def load_copies(file_name: str) -> Iterator[bytes]:
    """Yield the contents of each undamaged copy of a file."""
    for folder in folders():
        with suppress(OSError):
            contents = (folder / file_name).read_bytes()
            checksum, data = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
            if data and checksum == _checksum(data):
                yield data


def save(file_name: str, data: bytes) -> bool:
    """Write a file atomically to the first folder that takes it, and return whether any did."""
    for folder in folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as temporary_folder:
                temporary_file = Path(temporary_folder, file_name)
                temporary_file.write_bytes(_checksum(data) + data)
                temporary_file.replace(folder / file_name)
            return True
    return False


@cache
def has_cached_kernels() -> bool:
    """Return whether a kernel of the gather is on disk. Nearly every job needs those."""
    pattern = f"*-{_source_stamp('gpuloader._kernels.gather')}-*{_SUFFIX}"
    with suppress(OSError):
        return any(any(folder.glob(pattern)) for folder in folders())
    return False


@cache
def _source_stamp(module: str) -> str:
    """Return a checksum of a module, and of all of ours that it imports, however indirectly."""
    sources: dict[str, bytes] = {}
    unread = [module]
    while unread:
        name = unread.pop()
        path = _ROOT.joinpath(*name.split("."))
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        sources[name] = path.read_bytes()
        imported = {match.decode() for match in _IMPORT.findall(sources[name])}
        unread += imported - sources.keys()
    all_source = b"".join(sources[name] for name in sorted(sources))
    return f"{zlib.crc32(all_source):08x}"


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "little")
