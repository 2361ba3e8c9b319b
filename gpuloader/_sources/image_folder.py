"""A source of image files that lie in a folder for each class."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._base.arguments import name_list
from gpuloader._base.errors import DataError, RemovedError
from gpuloader._base.progress import map_with_progress
from gpuloader._base.stats import timing
from gpuloader._sources.base import ColumnMetadata, SeekableSource, Sizes
from gpuloader._sources.storage.paths import FoundFile
from gpuloader._table import Array, Field, Path

IMAGE_NAME = re.compile(r"\.(avif|bmp|gif|jfif|jpe?g|p[bgnp]m|png|tiff?|webp)$", re.IGNORECASE)
_SAMPLE_FILES = 64  # whose mean size stands for that of all
_MAX_PARTITION_ROWS = 256


class ImageSource(SeekableSource):
    """A row for each image file: its encoded bytes, its class's label and its path.

    A file's class is the outermost folder below the root. Its label is that name's index in
    `classes`, which by default has the folders' names in sorted order.
    """

    schema = pa.schema({"image": pa.large_binary(), "label": pa.int64(), "path": pa.string()})

    def __init__(self, found: list[FoundFile], classes: Iterable[str] | None = None) -> None:
        self._store = found[0].store
        self._root = found[0].root
        self._paths = [file.entry.path for file in found if IMAGE_NAME.search(file.entry.path)]
        if not self._paths:
            raise FileNotFoundError(f"{self.describe()} has no files with an image's suffix")

        file_classes = list(map(self._class_of, self._paths))
        if classes is None:
            self.classes = sorted(set(file_classes))
        else:
            self.classes = name_list("classes", classes)
        labels = {name: label for label, name in enumerate(self.classes)}
        if unknown := next((name for name in file_classes if name not in labels), None):
            raise ValueError(f"{self.describe()} has a folder {unknown!r}; add it to classes")
        self._labels = np.array([labels[name] for name in file_classes], np.int64)
        self.column_metadata = {"label": ColumnMetadata(cardinality=len(self.classes))}

        self.is_remote = self._store.is_remote
        self._threads = self._store.threads if self.is_remote else 1
        sample_step = len(self._paths) // _SAMPLE_FILES + 1
        sample = self._versions(self._paths[::sample_step])
        self._mean_file_bytes = float(np.mean([version["size"] for version in sample]))
        super().__init__(len(self._paths), _MAX_PARTITION_ROWS)

    def count_files(self) -> int:
        return len(self._paths)

    def describe(self, partition: int | None = None) -> str:
        return self._store.describe(self._root)

    def take(self, rows: Array, columns: list[str]) -> pa.Table:
        paths = [self._paths[row] for row in rows.tolist()]
        table = {"label": self._labels[rows]}
        if "path" in columns:
            # A file's name need not be valid UTF-8, but an Arrow string must.
            names = (os.fsencode(self._store.describe(path)) for path in paths)
            table["path"] = pa.array([name.decode(errors="backslashreplace") for name in names])
        if "image" in columns:
            with timing("read"):
                images = map_with_progress(self._read_file, paths, self._threads, None)
            table["image"] = pa.array(images, pa.large_binary())
        return pa.table(table)

    def sizes(self, path: Path, field: Field) -> Sizes:
        if path == ("image",):
            bytes_per_row = self._mean_file_bytes
        else:
            bytes_per_row = len(self._relative_path(self._paths[0]))
        return Sizes(self.partition_rows, np.multiply(self.partition_rows, bytes_per_row))

    def state_fingerprint(self) -> Iterable[bytes]:
        relative_paths = list(map(self._relative_path, self._paths))
        return [repr((self.classes, relative_paths)).encode()]

    def fingerprint(self) -> Iterable[bytes]:
        versions = [sorted(version.items()) for version in self._versions(self._paths)]
        return [*self.state_fingerprint(), repr((self.describe(), versions)).encode()]

    def _relative_path(self, path: str) -> str:
        return path[len(self._root) :].lstrip("/")

    def _class_of(self, path: str) -> str:
        folder, *below = self._store.names_in(self._relative_path(path))
        if not below:
            raise DataError(
                f"{self._store.describe(path)} has no class; move it to a folder that names one"
            )
        return folder

    def _versions(self, paths: list[str]) -> list[dict[str, Any]]:
        return map_with_progress(self._version, paths, self._threads, "Looking at images")

    def _version(self, path: str) -> dict[str, Any]:
        """Return a file's current `Entry.version`, which has its size."""
        try:
            return self._store.stat(path).version or {}
        except FileNotFoundError:
            raise RemovedError(
                f"{self._store.describe(path)} is gone; restore it or make a new Dataset"
            ) from None

    def _read_file(self, path: str) -> bytes:
        size = self._version(path)["size"]
        if not size:
            return b""
        fetched = self._store.read(path, 0, size, size)
        if fetched.version.get("size", size) != size:  # so these bytes are not the whole image
            raise DataError(
                f"{self._store.describe(path)} has changed since it was opened; make a new Dataset"
            )
        return fetched.data


def is_mostly_images(search: list[FoundFile]) -> bool:
    """Tell whether more than half of the files have an image's suffix."""
    images = [file for file in search if IMAGE_NAME.search(file.entry.path)]
    return 2 * len(images) > len(search)
