"""The warning for a folder that holds several splits, such as train and test."""

from __future__ import annotations

import re
import warnings
from bisect import bisect_left
from collections.abc import Sequence

from gpuloader._sources.base import BaseSource
from gpuloader._sources.file_source import FileSource
from gpuloader._sources.image_folder import ImageSource
from gpuloader._sources.parquet.source import ParquetSource
from gpuloader._sources.storage.paths import SourcePaths

_WORDS_BY_SPLIT = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}

# A word in a name such as `train_data`, `myTestSet` or `DEV`.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def warn_of_splits(places: SourcePaths, source: BaseSource) -> None:
    """Warn of each folder that the user gave which holds files of several splits.

    A glob or a list of files gets no warning, since it shows what is meant.
    """
    if isinstance(source, ImageSource):
        # A few classes among many may well be called `bullet_train` and `test_tube`.
        split_like = [name for name in source.classes if _split_of(name)]
        if 2 * len(split_like) > len(source.classes):
            _warn_if_several(source.describe(), split_like)
    elif isinstance(source, FileSource | ParquetSource):
        file_paths = sorted(file.path for file in source.files)
        for store, given_path in dict.fromkeys(places.stores_and_paths):
            folder = given_path.rstrip("/")
            inner_paths = _paths_within(folder, file_paths)
            if len(inner_paths) > 1:
                _warn_if_several(store.describe(folder), inner_paths)


def _paths_within(folder: str, sorted_paths: list[str]) -> list[str]:
    """Return the paths that lie in `folder`, relative to it."""
    start = bisect_left(sorted_paths, f"{folder}/")
    stop = bisect_left(sorted_paths, f"{folder}0")  # "0" is the character after "/"
    return [path[len(folder) + 1 :] for path in sorted_paths[start:stop]]


def _warn_if_several(folder: str, inner_paths: Sequence[str]) -> None:
    # Most folders are cleared by one search of all their names together.
    text = "\n".join(inner_paths).lower()
    mentioned = [
        split for split, words in _WORDS_BY_SPLIT.items() if any(word in text for word in words)
    ]
    if len(mentioned) < 2:
        return
    examples: dict[str, str] = {}
    for path in inner_paths:
        if split := _split_of(path):
            examples.setdefault(split, path)
    if len(examples) > 1:
        splits = " and ".join(f"{split} ({path})" for split, path in examples.items())
        warnings.warn(
            f"{folder} holds the splits {splits}, which are loaded together; pass one split's "
            "folder or a glob for its files, or a glob such as '*' to take them all",
            stacklevel=1,
        )


def _split_of(path: str) -> str | None:
    """Return the split that is named by the outermost part of `path` that names exactly one.

    A Hive folder does not count, since it becomes a column.
    """
    for name in path.split("/"):
        words = {word.lower() for word in _WORD.findall(name)}
        splits = [split for split, synonyms in _WORDS_BY_SPLIT.items() if words & synonyms]
        if len(splits) == 1 and "=" not in name:
            return splits[0]
    return None
