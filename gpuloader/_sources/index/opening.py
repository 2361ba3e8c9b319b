"""Opening files through an index, which is built first if it is absent."""

from __future__ import annotations

import gc
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from gpuloader._base.progress import RunJobs
from gpuloader._sources.base import BaseSource, Format
from gpuloader._sources.dispatch import file_formats, find_data, format_of, is_image_folder
from gpuloader._sources.filtered import KeptRows
from gpuloader._sources.index import parquet, scans
from gpuloader._sources.index.archive import Archive, Draft
from gpuloader._sources.index.request import Request, report_bad_files
from gpuloader._sources.indexed import FileSource
from gpuloader._sources.parquet.footers import PARQUET_NAME
from gpuloader._sources.splits import warn_of_splits
from gpuloader._sources.storage.file import File
from gpuloader._sources.storage.paths import FoundFiles, Places, find_files, places_of, would_find
from gpuloader._sources.storage.stores import Entry, Store
from gpuloader._sources.storage.writing import locked, whole_or_nothing


def indexable(data: Any, options: Mapping[str, Any]) -> tuple[Places, FileSource | None]:
    """The paths of what a user passed, and the source of its class of `gpuloader.formats`."""
    if isinstance(data, Format) and data._places and isinstance(data._source, FileSource):
        return data._places, data._source
    paths = data if isinstance(data, list | tuple) else [data]
    if all(isinstance(item, str | os.PathLike) for item in paths):
        return places_of(data, options), None
    raise _no_index_for(f"a {type(data).__name__}")


def open_index(
    index: Any, request: Request, run_jobs: RunJobs | None = None
) -> tuple[BaseSource, KeptRows | None]:
    """The source, not yet filtered, and the rows that the request's filter keeps of it."""
    store, path = _place_of(index, request.places)
    if not store.is_remote and not os.path.lexists(path):
        _build_once(Path(path), request, run_jobs)
    # The builder reads it too: another may have been faster, and seen other files.
    with _opened(store, path) as file, _collector_paused():
        archive = Archive(file, store.describe(path))
        with archive.reading():
            request.require_match(archive)
        report_bad_files(archive, request.skips_bad_files)
        load = parquet.load if archive.manifest["format"] == "parquet" else scans.load
        source, kept = load(archive, request)
    warn_of_splits(request.places, source)
    return source, kept


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Loading makes objects for each file and no cycles. Searching them doubles its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _place_of(index: Any, sources: Places) -> tuple[Store, str]:
    if not isinstance(index, str | os.PathLike):
        raise TypeError(f"index must be the path of a file, not {index!r}")
    # Options are meant for one kind of file system.
    protocol, _, rest = os.fspath(index).partition("://")
    is_alike = rest and any(name.startswith(f"{protocol}://") for name in sources.names)
    return places_of(index, sources.options if is_alike else None).stores_and_paths[0]


@contextmanager
def _opened(store: Store, path: str) -> Iterator[BinaryIO]:
    name = store.describe(path)
    try:
        entry = store.stat(path)
    except FileNotFoundError:
        remedy = "remove the link, or restore what it points to"
        if store.is_remote:
            remedy = "one is built only at a local path, so build it there and upload it"
        raise FileNotFoundError(f"the index {name} does not exist; {remedy}") from None
    if entry.is_folder:
        raise IsADirectoryError(f"index: {name} is a folder; pass the path of a file")
    if store.is_remote:
        remote = File(FoundFiles(store, entry, "", True), {})
        yield io.BytesIO(remote.read(0, remote.size))
    else:
        with open(path, "rb") as file:
            yield file


def _build_once(path: Path, request: Request, run_jobs: RunJobs | None) -> None:
    """Builders take turns, to spare the store. Without locks, the first to finish wins."""
    lock = path.with_name(f".{path.name}.lock")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise PermissionError(
            f"the index {path} does not exist, and its folder cannot be written to; build it "
            "ahead with `gpuloader index`, or give it another path"
        )
    with ExitStack() as stack:
        with suppress(OSError, ImportError):
            stack.enter_context(locked(lock, wait=True))
        stack.callback(lock.unlink, missing_ok=True)
        if not os.path.lexists(path):
            draft = _built(path, request, run_jobs)
            with whole_or_nothing(path, replaces=False) as file:
                draft.write(file)


def _built(path: Path, request: Request, run_jobs: RunJobs | None) -> Draft:
    _require_not_data(path, request.places)
    draft, source = Draft(), request.chosen
    draft.manifest |= request.to_json()
    if source is None:
        searches = find_data(request.places)
        if is_image_folder(searches, request.places.is_one_path):
            raise _no_index_for(f"the folder of images {request.places.names[0]}")
        if (source_class := format_of(searches)) is None:
            parquet.build(draft, request, searches, run_jobs)
            return draft
        source = source_class(searches)
    elif not source.files:  # its class has left the search to us
        source = source.over_searches(find_files(request.places))
    scans.build(draft, request, source, run_jobs)
    return draft


def _require_not_data(path: Path, places: Places) -> None:
    """Searches pass over an index by its first bytes, unless its name says that it is data."""
    found = FoundFiles(Store(), Entry(str(path), False), "", False)
    if not (PARQUET_NAME.search(path.name) or any(kind.claims(found) for kind in file_formats())):
        return
    for store, source in places.stores_and_paths:
        if not store.is_remote and would_find(source, str(path)):
            raise ValueError(
                f"index: {path} lies among the data and is named like it; call it "
                f"{'_' + path.name!r}, or give it a suffix such as .index"
            )


def _no_index_for(what: str) -> ValueError:
    return ValueError(
        f"index: {what} cannot have one; leave it out, since it is only for Parquet, CSV, "
        "JSON Lines, text and Arrow IPC files"
    )
