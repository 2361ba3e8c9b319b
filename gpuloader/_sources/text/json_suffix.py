"""Recognises files called `.json`, and warns if one that is skipped holds rows.

Spark writes JSON Lines under that suffix, but many such files only describe the data beside them.
"""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Sequence

from gpuloader._base.errors import DataError
from gpuloader._sources.storage.compression import COMPRESSED_SUFFIX
from gpuloader._sources.storage.file import File
from gpuloader._sources.storage.paths import FoundFile, is_data, name_of
from gpuloader._sources.text.chunks import TextChunk, TextFile, last_line_end

JSON_SUFFIX = re.compile(rf"\.json{COMPRESSED_SUFFIX}?$", re.IGNORECASE)


def is_named_json(file: FoundFile) -> bool:
    return is_data(file) and bool(JSON_SUFFIX.search(name_of(file)))


def warn_if_json_lines(skipped: Sequence[FoundFile]) -> None:
    """Warn if the largest of the `.json` files that are skipped beside other data is JSON Lines."""
    largest = max((File(found, {}) for found in skipped), key=lambda file: file.size)
    if _is_json_lines(largest):
        warnings.warn(
            f"{largest.name} holds JSON Lines, but .json files are passed over beside other data; "
            "to load them, name them, or pass a glob that matches only them",
            stacklevel=1,
        )


def _is_json_lines(file: File) -> bool:
    """Return whether the file's first two lines are each a JSON object."""

    def find_end(chunk: TextChunk) -> int:
        return last_line_end(chunk) or len(chunk.data)  # a document may be one very long line

    try:
        top = next(TextFile(file, "utf-8").chunks(find_end)).data
        first, second, *_ = re.split(rb"[\r\n]\s*", top.strip(), maxsplit=2)
        return all(isinstance(json.loads(line), dict) for line in (first, second))
    except (StopIteration, DataError, OSError, ValueError, RecursionError):
        return False
