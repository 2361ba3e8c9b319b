"""Opening files through an index, which is built first if it is absent."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from gpuloader._base.collector import collector_paused
from gpuloader._base.progress import RunJobs
from gpuloader._sources.base import BaseSource, Format
from gpuloader._sources.dispatch import file_formats, find_data, format_of, is_image_folder
from gpuloader._sources.file_source import FileSource
from gpuloader._sources.filtered import KeptRows
from gpuloader._sources.index import parquet, scans
from gpuloader._sources.index.archive import IndexReader, IndexWriter
from gpuloader._sources.index.listing import report_bad_files
from gpuloader._sources.index.request import IndexRequest
from gpuloader._sources.parquet.footers import PARQUET_NAME
from gpuloader._sources.splits import warn_of_splits
from gpuloader._sources.storage.file import File
from gpuloader._sources.storage.paths import (
    FoundFile,
    SourcePaths,
    find_files,
    resolve_paths,
    would_find,
)
from gpuloader._sources.storage.stores import Entry, Store
from gpuloader._sources.storage.writing import atomic_write, file_lock


def places_and_format(
    data: Any, options: Mapping[str, Any]
) -> tuple[SourcePaths, FileSource | None]:
    """Return the paths in what a user passed, or raise an error if it cannot have an index.

    For a class of `gpuloader.formats`, the second result is its source.
    """
    if isinstance(data, Format) and data._places and isinstance(data._source, FileSource):
        return data._places, data._source
    paths = data if isinstance(data, list | tuple) else [data]
    if all(isinstance(item, str | os.PathLike) for item in paths):
        return resolve_paths(data, options), None
    raise _not_indexable_error(f"a {type(data).__name__}")


def open_index(
    index: Any, request: IndexRequest, run_jobs: RunJobs | None = None
) -> tuple[BaseSource, KeptRows | None]:
    """Return the source, not yet filtered, and the rows that the request's filter keeps of it.

    `index` is the path of the index, as the user passed it. An absent local index is built first.
    """
    store, path = _locate_index(index, request.places)
    if not store.is_remote and not os.path.lexists(path):
        _build_once(Path(path), request, run_jobs)
    # Even the builder loads from the file: another may have been faster, and seen other files.
    # Loading makes many objects and no cycles, and the collector would double the time it takes.
    with _open_index_file(store, path) as file, collector_paused():
        reader = IndexReader(file, store.describe(path))
        with reader.reporting_damage():
            request.require_match(reader)
        report_bad_files(reader, request.skips_bad_files)
        load = parquet.load if reader.manifest["format"] == "parquet" else scans.load
        source, kept = load(reader, request)
    warn_of_splits(request.places, source)
    return source, kept


def _locate_index(index: Any, data_places: SourcePaths) -> tuple[Store, str]:
    """Return the store that holds the index, and its path there."""
    if not isinstance(index, str | os.PathLike):
        raise TypeError(f"index must be the path of a file, not {index!r}")
    # The data's storage options are meant for one kind of file system.
    options = None
    protocol, _, after_protocol = os.fspath(index).partition("://")
    if after_protocol and any(name.startswith(f"{protocol}://") for name in data_places.names):
        options = data_places.options
    return resolve_paths(index, options).stores_and_paths[0]


@contextmanager
def _open_index_file(store: Store, path: str) -> Iterator[BinaryIO]:
    """Open a local index, or download a remote one whole."""
    name = store.describe(path)
    try:
        entry = store.stat(path)
    except FileNotFoundError:
        if store.is_remote:
            remedy = "one is built only at a local path, so build it there and upload it"
        else:
            remedy = "remove the link, or restore what it points to"
        raise FileNotFoundError(f"the index {name} does not exist; {remedy}") from None
    if entry.is_folder:
        raise IsADirectoryError(f"index: {name} is a folder; pass the path of a file")
    if store.is_remote:
        remote = File(FoundFile(store, entry, root="", was_named=True), keys={})
        yield io.BytesIO(remote.read(0, remote.size))
    else:
        with open(path, "rb") as file:
            yield file


def _build_once(path: Path, request: IndexRequest, run_jobs: RunJobs | None) -> None:
    """Build the index and write it to `path`, unless another process does so first.

    Builders take turns with a lock, to spare the store. Without locks, the first to finish wins.
    """
    lock_path = path.with_name(f".{path.name}.lock")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise PermissionError(
            f"the index {path} does not exist, and its folder cannot be written to; build it "
            "ahead with `gpuloader index`, or give it another path"
        )
    with ExitStack() as stack:
        with suppress(OSError, ImportError):  # this file system or platform has no locks
            stack.enter_context(file_lock(lock_path, wait=True))
        stack.callback(lock_path.unlink, missing_ok=True)
        if not os.path.lexists(path):
            _require_not_mistakable_for_data(path, request.places)
            writer = _build_in_memory(request, run_jobs)
            with atomic_write(path, replaces=False) as file:
                writer.write(file)


def _build_in_memory(request: IndexRequest, run_jobs: RunJobs | None) -> IndexWriter:
    """Find the files, and index them as their format requires."""
    writer = IndexWriter()
    writer.manifest |= request.to_json()
    source = request.format_source
    if source is None:
        searches = find_data(request.places)
        if is_image_folder(searches, request.places.is_one_path):
            raise _not_indexable_error(f"the folder of images {request.places.names[0]}")
        source_class = format_of(searches)
        if source_class is None:  # which means Parquet
            parquet.build(writer, request, searches, run_jobs)
            return writer
        source = source_class(searches)
    elif not source.files:  # a format class that is given an index does not search for files
        source = source.for_searches(find_files(request.places))
    scans.build(writer, request, source, run_jobs)
    return writer


def _require_not_mistakable_for_data(path: Path, data_places: SourcePaths) -> None:
    """Raise an error if a search for the data would take an index at `path` for a data file.

    Searches know an index by its first bytes and pass over it, unless it has a data file's suffix.
    """
    found = FoundFile(Store(), Entry(str(path), False), root="", was_named=False)
    has_data_suffix = PARQUET_NAME.search(path.name) or any(
        source_class.claims(found) for source_class in file_formats()
    )
    if not has_data_suffix:
        return
    for store, data_path in data_places.stores_and_paths:
        if not store.is_remote and would_find(data_path, str(path)):
            raise ValueError(
                f"index: {path} lies among the data and is named like it; call it "
                f"{'_' + path.name!r}, or give it a suffix such as .index"
            )


def _not_indexable_error(what: str) -> ValueError:
    return ValueError(
        f"index: {what} cannot have one; leave it out, since it is only for Parquet, CSV, "
        "JSON Lines, text and Arrow IPC files"
    )
