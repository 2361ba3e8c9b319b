"""Files called `.json`. Spark's hold lines of data, but many only describe the data beside them."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Sequence

from gpuloader._base.errors import DataError
from gpuloader._sources.storage.compression import COMPRESSED_SUFFIX
from gpuloader._sources.storage.file import File
from gpuloader._sources.storage.paths import FoundFiles, is_data, name_of
from gpuloader._sources.text.blocks import TextBlock, TextFile, last_line_end

JSON_NAME = re.compile(rf"\.json{COMPRESSED_SUFFIX}?$", re.IGNORECASE)


def is_named_json(file: FoundFiles) -> bool:
    return is_data(file) and bool(JSON_NAME.search(name_of(file)))


def warn_if_lines(passed_over: Sequence[FoundFiles]) -> None:
    """Of the `.json` files beside other data, only the largest is looked into."""
    largest = max((File(found, {}) for found in passed_over), key=lambda file: file.size)
    if _holds_lines(largest):
        warnings.warn(
            f"{largest.name} holds JSON Lines, but .json files are passed over beside other data; "
            "to load them, name them, or pass a glob that matches only them",
            stacklevel=1,
        )


def _holds_lines(file: File) -> bool:
    def border(block: TextBlock) -> int:
        return last_line_end(block) or len(block.data)  # a document may be one very long line

    try:
        top = next(TextFile(file, "utf-8").blocks(border)).data
        first, second, *_ = re.split(rb"[\r\n]\s*", top.strip(), maxsplit=2)
        return all(isinstance(json.loads(line), dict) for line in (first, second))
    except (StopIteration, DataError, OSError, ValueError, RecursionError):
        return False
