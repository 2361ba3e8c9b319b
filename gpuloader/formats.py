"""Classes that name a format other than Parquet, and take its options.

Pass an instance to `Dataset` as its source. If you need no options, `Dataset` finds the format.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gpuloader._base.arguments import whole_number
from gpuloader._sources.arrow_ipc import ArrowIpcSource
from gpuloader._sources.base import Format
from gpuloader._sources.image_folder import ImageSource
from gpuloader._sources.lake.delta import delta_snapshot
from gpuloader._sources.lake.iceberg import iceberg_snapshot
from gpuloader._sources.storage.paths import Paths
from gpuloader._sources.text.csv import CsvSource
from gpuloader._sources.text.json_lines import JsonLinesSource
from gpuloader._sources.text.lines import LinesSource

__all__ = ["ArrowIpc", "Csv", "Delta", "Iceberg", "ImageFolder", "JsonLines", "TextLines"]


class Csv(Format):
    r"""CSV or TSV files, plain or compressed. Each column gets a type that holds all its values.

    Args:
        paths: A file, folder, glob or URL, or a list of them.
        delimiter: By default a comma, semicolon, tab or bar, going by each file's first rows.
            It may be several characters, such as "::".
        names: The column names, for files that have no header.
        skip_rows: Lines to pass over at the top of each file, such as a title.
        skip_empty_rows: False loads a row of only delimiters as nulls. By default such rows are
            passed over with a warning, and with True without one.
        decimal: The decimal mark, "." or ",". With a comma, points and spaces may separate
            thousands.
        date_format: A format for `strptime`, such as "%d/%m/%Y". It applies to each column whose
            values all follow it. A dict gives formats by column, which those columns must follow.
        quoting: False if double quotes are text like any other.
        encoding: The encoding of files that have no byte order mark.
        storage_options: Options for the fsspec file system of a URL.
        index: An index, as `Dataset` takes. Passing it here also skips the search for files.

    >>> _ = Path("rents.csv").write_bytes(b"Rents\nzip;rent\n01067;8,5\n")
    >>> Dataset(Csv("rents.csv", skip_rows=1, decimal=","))
    Dataset(1 row, zip: string, rent: float64)
    """

    def __init__(
        self,
        paths: Paths,
        *,
        delimiter: str | None = None,
        names: Sequence[str] | None = None,
        skip_rows: int = 0,
        skip_empty_rows: bool | None = None,
        decimal: str = ".",
        date_format: str | Mapping[str, str] | None = None,
        quoting: bool = True,
        encoding: str = "utf-8",
        storage_options: Mapping[str, Any] | None = None,
        index: str | os.PathLike[str] | None = None,
    ) -> None:
        searches = self._search(paths, storage_options, index)
        self._source = CsvSource(
            searches,
            delimiter=delimiter,
            names=names,
            skip_rows=skip_rows,
            skip_empty_rows=skip_empty_rows,
            decimal=decimal,
            date_format=date_format,
            quoting=quoting,
            encoding=encoding,
        )


class JsonLines(Format):
    r"""Files with one JSON object on each line, plain or compressed. A missing key is a null.

    Args:
        paths: A file, folder, glob or URL, or a list of them.
        encoding: The encoding of files that have no byte order mark.
        storage_options: Options for the fsspec file system of a URL.
        index: An index, as `Dataset` takes. Passing it here also skips the search for files.

    >>> _ = Path("log.json").write_bytes(b'{"x": 1}\n{"x": 2.5, "a": {"b": [1]}}\n')
    >>> Dataset(JsonLines("log.json"))
    Dataset(2 rows, x: float64, a.b: list<int64>)
    """

    def __init__(
        self,
        paths: Paths,
        *,
        encoding: str = "utf-8",
        storage_options: Mapping[str, Any] | None = None,
        index: str | os.PathLike[str] | None = None,
    ) -> None:
        searches = self._search(paths, storage_options, index)
        self._source = JsonLinesSource(searches, encoding, by_suffix=False)


class TextLines(Format):
    r"""Text files, plain or compressed, as the one column `text`. Empty lines are rows too.

    Args:
        paths: A file, folder, glob or URL, or a list of them.
        encoding: The encoding of files that have no byte order mark.
        storage_options: Options for the fsspec file system of a URL.
        index: An index, as `Dataset` takes. Passing it here also skips the search for files.

    >>> _ = Path("notes.log").write_bytes(b"caf\xe9\r\ntea")
    >>> Dataset(TextLines("notes.log", encoding="latin-1")).column("text").tolist()
    ['café', 'tea']
    """

    def __init__(
        self,
        paths: Paths,
        *,
        encoding: str = "utf-8",
        storage_options: Mapping[str, Any] | None = None,
        index: str | os.PathLike[str] | None = None,
    ) -> None:
        searches = self._search(paths, storage_options, index)
        self._source = LinesSource(searches, encoding)


class ArrowIpc(Format):
    """Arrow IPC or Feather files. One in the stream format can be read only from its start.

    Args:
        paths: A file, folder, glob or URL, or a list of them.
        storage_options: Options for the fsspec file system of a URL.
        index: An index, as `Dataset` takes. Passing it here also skips the search for files.

    >>> import pyarrow.feather
    >>> pyarrow.feather.write_feather(pa.table({"items": [[1, 2], [3]]}), "table.bin")
    >>> Dataset(ArrowIpc("table.bin"))
    Dataset(2 rows, items: list<int64>)
    """

    def __init__(
        self,
        paths: Paths,
        *,
        storage_options: Mapping[str, Any] | None = None,
        index: str | os.PathLike[str] | None = None,
    ) -> None:
        searches = self._search(paths, storage_options, index)
        self._source = ArrowIpcSource(searches)


class ImageFolder(Format):
    """Images stored as `path/class/file`, with the columns `image`, `label` and `path`.

    `image` holds a file's bytes, and is the only column that opens files. `transforms.DecodeImages`
    turns it into pixels.

    Args:
        path: A folder, or the URL of one.
        classes: The class names in the order of their labels. By default they are the folders'
            names, sorted. Pass those of the training set for a test set, which may lack some.
        storage_options: Options for the fsspec file system of a URL.

    >>> from PIL import Image
    >>> Path("pets/dog").mkdir(parents=True)
    >>> Image.new("RGB", (4, 3)).save("pets/dog/rex.png")
    >>> pets = ImageFolder("pets", classes=["cat", "dog"])
    >>> pets.classes, Dataset(pets).column("label").tolist()
    (['cat', 'dog'], [1])
    """

    _source: ImageSource

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        classes: Iterable[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        (found,) = self._search([path], storage_options, None)
        self._source = ImageSource(found, classes)

    @property
    def classes(self) -> list[str]:
        """The name of each label."""
        return list(self._source.classes)


class Delta(Format):
    """One version of a Delta Lake table. It needs the extra `delta`.

    Args:
        path: The table's folder or URL, or a `deltalake.DeltaTable`.
        version: By default the latest, or the one that a `DeltaTable` has loaded.
        storage_options: Options for the fsspec file system of a URL.

    >>> from deltalake import write_deltalake
    >>> write_deltalake("events", pa.table({"user": [1, 2]}))
    >>> write_deltalake("events", pa.table({"user": [3]}), mode="append")
    >>> len(Dataset("events")), len(Dataset(Delta("events", version=0)))
    (3, 2)
    """

    def __init__(
        self,
        path: Any,
        *,
        version: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if version is not None:
            version = whole_number("version", version, 0)
        self._source = delta_snapshot(path, version, storage_options or {})


class Iceberg(Format):
    """One snapshot of an Iceberg table. It needs the extra `iceberg`.

    Args:
        table: A `pyiceberg` `Table`, a metadata file, or a folder that has a version hint.
        snapshot_id: By default the current snapshot.
        storage_options: Options for the fsspec file system of a URL.

    >>> from pyiceberg.catalog import load_catalog
    >>> catalog = load_catalog("local", type="in-memory", warehouse=str(Path.cwd()))
    >>> catalog.create_namespace("shop")
    >>> table = catalog.create_table("shop.events", pa.schema({"user": pa.int64()}))
    >>> table.append(pa.table({"user": [1, 2]}))
    >>> first = table.current_snapshot().snapshot_id
    >>> table.append(pa.table({"user": [3]}))
    >>> len(Dataset(table)), len(Dataset(Iceberg(table, snapshot_id=first)))
    (3, 2)
    >>> catalog.close()
    """

    def __init__(
        self,
        table: Any,
        *,
        snapshot_id: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if snapshot_id is not None:
            snapshot_id = whole_number("snapshot_id", snapshot_id)
        self._source = iceberg_snapshot(table, snapshot_id, storage_options or {})
