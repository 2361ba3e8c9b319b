"""From files to a `ParquetSource`: read the footers of those that matter."""

from __future__ import annotations

import hashlib
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate
from time import perf_counter, thread_time
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from gpuloader._base.progress import RunJobs, on_threads, with_progress
from gpuloader._kernels import compiled_kernels
from gpuloader._sources.bad_files import (
    BadFile,
    DamagedError,
    require_skippable,
    unless_inaccessible,
    warn_of_skipped,
)
from gpuloader._sources.base import ColumnMetadata
from gpuloader._sources.parquet.footers import (
    CONTRADICTORY,
    OTHER_FORMATS,
    FileSchema,
    ParquetFile,
    summarise,
)
from gpuloader._sources.parquet.kept_footers import KEPT_FOOTERS
from gpuloader._sources.parquet.nvtabular import read_notes
from gpuloader._sources.parquet.source import ParquetSource
from gpuloader._sources.parquet.thrift import FOOTER_WEIGHT, Footer, FooterWalker
from gpuloader._sources.row_filter import RowFilter
from gpuloader._sources.storage.hive import HiveKeys, keys_of, with_keys
from gpuloader._sources.storage.paths import FoundFiles, is_data, name_of

# Our own decoder needs no footer, so opening keeps only the first few in case Arrow does.
_KEPT_AT_OPENING_BYTES = 8 << 20
_LOCAL_FILES_IN_A_TASK = 64
_FILES_IN_A_JOB = 512

_Outcome: TypeAlias = ParquetFile | BadFile | None


class Footers(NamedTuple):
    """The files that were opened, in order.

    `ruled_out` are those of them that only a count of every row needs, and `skipped` is how many
    such files were not opened. `outer` names the Hive keys from above the search's root.
    """

    files: list[ParquetFile]
    notes: dict[str, ColumnMetadata]
    outer: set[str]
    ruled_out: set[ParquetFile]
    skipped: int
    bad_files: list[BadFile]


def open_parquet(
    searches: list[list[FoundFiles]],
    is_one_path: bool,
    is_wanted: Callable[[str], bool],
    row_filter: RowFilter | None,
    counts_every_row: bool,
    skips_bad_files: bool = False,
) -> ParquetSource:
    footers = read_footers(searches, is_wanted, row_filter, counts_every_row, skips_bad_files)
    warn_of_skipped(footers.bad_files)
    optional = optional_columns(footers.outer, is_one_path, (f.layout for f in footers.files))
    return ParquetSource(footers.files, footers.notes, optional)


def read_footers(
    searches: list[list[FoundFiles]],
    is_wanted: Callable[[str], bool],
    row_filter: RowFilter | None,
    counts_every_row: bool,
    skips_bad_files: bool = False,
    run_jobs: RunJobs | None = None,
    marks_ruled_out: bool = False,
) -> Footers:
    """Unless it `counts_every_row`, files in folders that the filter rules out are not opened."""
    found = [file for files in searches for file in files]
    store, keys = found[0].store, keys_of(found)
    # The URL of one file on the web implies no folder to look in.
    notes = {} if store.is_http and found[0].was_named else read_notes(store, found[0].root)
    opener = Opener(found, keys, with_targets(is_wanted, notes), row_filter, skips_bad_files)

    ruled_out = opener.ruled_out() if marks_ruled_out or not counts_every_row else set()
    spared = set() if counts_every_row else ruled_out
    files = opener.open_all([index for index in range(len(found)) if index not in spared], run_jobs)
    for search, stop in zip(searches, accumulate(map(len, searches)), strict=True):
        indices = range(stop - len(search), stop)
        if not any(files.get(index, True) or index in opener.bad_files for index in indices):
            raise _no_data_in(search)

    opened = [file for _, file in sorted(files.items()) if file]
    needless = {file for index in ruled_out if (file := files.get(index))}
    return Footers(opened, notes, keys.outer, needless, len(spared), opener.bad_files_in_order())


def _no_data_in(search: list[FoundFiles]) -> FileNotFoundError:
    message = f"{search[0].store.describe(search[0].root)}: no data files found"
    if example := next(filter(is_data, search), None):
        message += (
            f"; to load files such as {name_of(example)}, whose suffix does not tell their format, "
            f"use {OTHER_FORMATS}"
        )
    return FileNotFoundError(message)


def with_targets(
    is_wanted: Callable[[str], bool], notes: dict[str, ColumnMetadata]
) -> Callable[[str], bool]:
    targets = {name for name, note in notes.items() if "target" in note.tags}
    return lambda name: name in targets or is_wanted(name)


def optional_columns(outer: set[str], is_one_path: bool, layouts: Iterable[FileSchema]) -> set[str]:
    # Whoever lists `day=1` and `day=2` wants to be told the day; whoever passes `day=1` knows it.
    optional = outer if is_one_path else set()
    for layout in dict.fromkeys(layouts):
        optional = (optional - set(layout.schema.names)) | _unnamed_index(layout.schema)
    return optional


class Opener:
    """Files go by their index in `found`. None stands for what is no data, such as a README.

    It also stands for each of `bad_files`, if those are skipped.
    """

    def __init__(
        self,
        found: list[FoundFiles],
        keys: HiveKeys,
        is_wanted: Callable[[str], bool],
        row_filter: RowFilter | None,
        skips_bad_files: bool = False,
    ) -> None:
        self._found, self._keys, self._is_wanted, self._filter = found, keys, is_wanted, row_filter
        self._files: dict[int, ParquetFile | None] = {}
        self._skips_bad_files = skips_bad_files
        self.bad_files: dict[int, BadFile] = {}
        self._footer_bytes = 0
        self._walkers: dict[int, FooterWalker] = {}
        self._layouts_by_footer: dict[bytes, FileSchema] = {}
        self.layouts: dict[Any, FileSchema] = {}

    def ruled_out(self) -> set[int]:
        """By their folders. It takes one file to learn the types of the filter's other columns."""
        if self._filter and self._keys.columns:
            for index in range(len(self._found)):
                self._open([index], None)
                if file := self._files[index]:
                    schema, keys = file.layout.schema, self._keys.columns
                    own = {name: keys[name] for name in keys if name not in schema.names}
                    ruled_out = self._filter.files_ruled_out(with_keys(schema, file.keys), own)
                    return ruled_out - self._files.keys()
        return set()

    def open_all(
        self, indices: list[int], run_jobs: RunJobs | None = None
    ) -> dict[int, ParquetFile | None]:
        """All that have been opened so far. One error names all the bad ones."""
        self._open([index for index in indices if index not in self._files], run_jobs)
        has_good_files = any(self._files.values())
        require_skippable(self.bad_files_in_order(), has_good_files, self._skips_bad_files)
        return self._files

    def bad_files_in_order(self) -> list[BadFile]:
        return [self.bad_files[index] for index in sorted(self.bad_files)]

    def _open(self, indices: list[int], run_jobs: RunJobs | None) -> None:
        if run_jobs:
            files = self._open_on_cluster(indices, run_jobs)
        else:
            files = with_progress(self._open_in_tasks(indices), len(indices), "Reading footers")
        for index, file in zip(indices, files, strict=True):
            if isinstance(file, BadFile):
                self._files[index], self.bad_files[index] = None, file
            else:
                self._files[index] = file

    def _open_on_cluster(self, indices: list[int], run_jobs: RunJobs) -> Iterator[_Outcome]:
        jobs = [
            indices[at : at + _FILES_IN_A_JOB] for at in range(0, len(indices), _FILES_IN_A_JOB)
        ]
        for job, files in zip(jobs, run_jobs(self._open_job, jobs, "Reading footers"), strict=True):
            for index, file in zip(job, files, strict=True):
                if isinstance(file, ParquetFile):  # it has its own copies of what files share
                    file.store = self._found[index].store
                    file.layout = self.layouts.setdefault(file.layout.identity, file.layout)
                yield file

    def _open_job(self, indices: list[int]) -> list[_Outcome]:
        return list(self._open_in_tasks(indices))

    def _open_in_tasks(self, indices: list[int]) -> Iterator[_Outcome]:
        """Threads hide a store's latency. Where there is none, they only contend for the GIL."""
        store, open_many = self._found[0].store, partial(self._open_many, len(indices))
        step = 1 if store.is_remote else _LOCAL_FILES_IN_A_TASK
        tasks = deque(indices[at : at + step] for at in range(0, len(indices), step))
        is_slow = store.is_remote
        while tasks and not is_slow:
            began, worked = perf_counter(), thread_time()
            files = open_many(tasks.popleft())
            is_slow = perf_counter() - began > 2 * (thread_time() - worked)
            yield from files
        for files in on_threads(open_many, tasks, store.threads) if tasks else ():
            yield from files

    def _open_many(self, total: int, indices: list[int]) -> list[_Outcome]:
        """Some of `total` files."""
        files: list[_Outcome] = []
        tails: dict[ParquetFile, bytes] = {}
        by_layout: dict[FileSchema, dict[ParquetFile, Footer]] = defaultdict(dict)
        for index in indices:
            found = self._found[index]
            try:
                file = ParquetFile(found, self._keys_of(index))
                if (tail := file.tail()) is None:
                    file.refuse_if_data(found.was_named)
                    files.append(None)
                    continue
                footer = self._read_footer(file, tail, total)
            except DamagedError as error:
                files.append(BadFile.of(file.name, error))
            except OSError as error:
                files.append(unless_inaccessible(found, error))
            else:
                by_layout[file.layout][file], tails[file] = footer, tail
                files.append(file)

        bad: dict[_Outcome, BadFile] = {}
        for footers in by_layout.values():
            for file in summarise(list(footers), list(footers.values())):
                bad[file] = BadFile.of(file.name, file.unreadable(CONTRADICTORY))
                del tails[file]
        for file, tail in tails.items() if self._filter else ():
            try:
                self._judge(file, tail)
            except DamagedError as error:
                bad[file] = BadFile.of(file.name, error)
        return [bad.get(file, file) for file in files] if bad else files

    def _read_footer(self, file: ParquetFile, tail: bytes, total: int) -> Footer:
        """It gives the file its layout and digest."""
        if not self._layouts_by_footer:  # the first footer stands for all of them
            compiled_kernels(total * len(tail) * FOOTER_WEIGHT)
        footer = self._walker().walk(tail)
        file.require_sound(footer, tail)
        file.layout, file.digest = (
            self._layout_of(file, footer, tail),
            hashlib.sha256(tail).digest(),
        )
        if len(footer.rows) and footer.chunks.shape[2] != file.layout.num_columns:
            raise file.unreadable(CONTRADICTORY)
        self._footer_bytes += len(tail)
        if self._footer_bytes <= _KEPT_AT_OPENING_BYTES:
            KEPT_FOOTERS.keep(file.digest, tail)
        return footer

    def _keys_of(self, index: int) -> dict[str, pa.Scalar]:
        return self._keys.of(index)

    def _new_layout(self, schema: pa.Schema, footer: Any) -> FileSchema:
        return FileSchema(schema, footer, self._is_wanted)

    def _walker(self) -> FooterWalker:
        return self._walkers.setdefault(threading.get_ident(), FooterWalker())

    def _layout_of(self, file: ParquetFile, footer: Footer, tail: bytes) -> FileSchema:
        """Arrow parses only the footers whose schema or metadata have not been seen."""
        if footer.schema_key not in self._layouts_by_footer:
            with file.parsing():
                parsed = file.parse(tail)
                metadata, schema = parsed.metadata, parsed.schema_arrow
                if (key := FileSchema.key(schema, metadata)) not in self.layouts:
                    self.layouts.setdefault(key, self._new_layout(schema, metadata))
            if metadata.num_row_groups != len(footer.rows):
                raise file.unreadable(CONTRADICTORY)
            self._layouts_by_footer[footer.schema_key] = self.layouts[key]
        return self._layouts_by_footer[footer.schema_key]

    def _judge(self, file: ParquetFile, tail: bytes) -> None:
        assert self._filter
        keys = {name: key for name, key in file.keys.items() if name not in file.layout.leaves}
        schema = with_keys(file.layout.schema, keys)
        with file.parsing():
            file.parse(tail)  # which fails on damage that only Arrow sees
        file.verdicts = self._filter.verdicts(tail, len(file.rows), schema, keys)


def _unnamed_index(schema: Any) -> set[str]:
    """fastparquet stores it as `index`, which only pandas' metadata tells from a real column."""
    if "index" not in schema.names:
        return set()
    try:
        return {"index"} if "index" in schema.pandas_metadata["index_columns"] else set()
    except (TypeError, KeyError, ValueError):
        return set()
