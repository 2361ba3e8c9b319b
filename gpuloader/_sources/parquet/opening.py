"""Opening Parquet files: the footers of those that are needed are read into a `ParquetSource`."""

from __future__ import annotations

import hashlib
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from time import perf_counter, thread_time
from typing import NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader._base.progress import RunJobs, map_on_threads, with_progress
from gpuloader._kernels import compiled_kernels
from gpuloader._sources.bad_files import (
    BadFile,
    DamagedError,
    bad_file_or_raise,
    require_skippable,
    warn_of_skipped,
)
from gpuloader._sources.base import ColumnMetadata
from gpuloader._sources.parquet.footer_cache import FOOTER_CACHE
from gpuloader._sources.parquet.footers import (
    CONTRADICTORY_FOOTER,
    OTHER_FORMATS,
    FileSchema,
    ParquetFile,
    parse_with_arrow,
    set_row_groups,
)
from gpuloader._sources.parquet.nvtabular import read_column_metadata
from gpuloader._sources.parquet.source import ParquetSource
from gpuloader._sources.parquet.thrift import FOOTER_WEIGHT, Footer, FooterWalker
from gpuloader._sources.row_filter import RowFilter
from gpuloader._sources.storage.hive import HiveKeys, parse_hive_keys, with_hive_keys
from gpuloader._sources.storage.paths import FoundFile, is_data, name_of

# Our own decoder needs no footer, so opening caches only the first few, in case Arrow does.
_CACHED_FOOTER_BYTES = 8 << 20
_LOCAL_FILES_PER_TASK = 64
_FILES_PER_CLUSTER_JOB = 512

# None stands for a file that is not data, such as a README.
_OpenResult: TypeAlias = ParquetFile | BadFile | None


class OpenedParquetFiles(NamedTuple):
    """What reading the footers has found.

    Attributes:
        files: The files that were opened, in order.
        column_metadata: What NVTabular's schema says of the columns, if there is one.
        outer_keys: The names of the Hive keys that come from above the search's root.
        ruled_out: Those of `files` in folders that the filter rules out. They are needed only to
            count every row.
        unopened_count: How many files in such folders were not opened.
        bad_files: The files that were skipped because they cannot be opened.
    """

    files: list[ParquetFile]
    column_metadata: dict[str, ColumnMetadata]
    outer_keys: set[str]
    ruled_out: set[ParquetFile]
    unopened_count: int
    bad_files: list[BadFile]


def open_parquet(
    searches: list[list[FoundFile]],
    is_one_path: bool,
    is_wanted: Callable[[str], bool],
    row_filter: RowFilter | None,
    counts_every_row: bool,
    skips_bad_files: bool = False,
) -> ParquetSource:
    """Open the files that were found. `searches` has a list for each path that the user passed."""
    opened = read_footers(searches, is_wanted, row_filter, counts_every_row, skips_bad_files)
    warn_of_skipped(opened.bad_files)
    layouts = (file.layout for file in opened.files)
    optional = optional_columns(opened.outer_keys, is_one_path, layouts)
    return ParquetSource(opened.files, opened.column_metadata, optional)


def read_footers(
    searches: list[list[FoundFile]],
    is_wanted: Callable[[str], bool],
    row_filter: RowFilter | None,
    counts_every_row: bool,
    skips_bad_files: bool = False,
    run_jobs: RunJobs | None = None,
    reports_ruled_out: bool = False,
) -> OpenedParquetFiles:
    """Read the footers of the files that were found.

    Files in folders that the filter rules out are opened only with `counts_every_row`. The result
    says which those are only with `reports_ruled_out`.
    """
    found = [file for search in searches for file in search]
    store = found[0].store
    keys = parse_hive_keys(found)
    if store.is_http and found[0].was_named:
        column_metadata = {}  # the URL of one file on the web implies no folder to look in
    else:
        column_metadata = read_column_metadata(store, found[0].root)
    is_wanted = including_targets(is_wanted, column_metadata)
    opener = ParquetOpener(found, keys, is_wanted, row_filter, skips_bad_files)

    ruled_out: set[int] = set()
    if reports_ruled_out or not counts_every_row:
        ruled_out = opener.ruled_out_by_hive_keys()
    unopened = set() if counts_every_row else ruled_out
    to_open = [index for index in range(len(found)) if index not in unopened]
    files = opener.open_all(to_open, run_jobs)
    _require_data_in_each_search(searches, opener)

    return OpenedParquetFiles(
        files=[file for _, file in sorted(files.items()) if file],
        column_metadata=column_metadata,
        outer_keys=keys.outer,
        ruled_out={file for index in ruled_out if (file := files.get(index))},
        unopened_count=len(unopened),
        bad_files=opener.bad_files_in_order(),
    )


def _require_data_in_each_search(searches: list[list[FoundFile]], opener: ParquetOpener) -> None:
    start = 0
    for search in searches:
        stop = start + len(search)
        if not any(map(opener.may_be_data, range(start, stop))):
            raise _no_data_error(search)
        start = stop


def _no_data_error(search: list[FoundFile]) -> FileNotFoundError:
    message = f"{search[0].store.describe(search[0].root)}: no data files found"
    if example := next(filter(is_data, search), None):
        message += (
            f"; to load files such as {name_of(example)}, whose suffix does not tell their format, "
            f"use {OTHER_FORMATS}"
        )
    return FileNotFoundError(message)


def including_targets(
    is_wanted: Callable[[str], bool], column_metadata: Mapping[str, ColumnMetadata]
) -> Callable[[str], bool]:
    """Widen `is_wanted` to the columns that are tagged as targets."""
    targets = {name for name, metadata in column_metadata.items() if "target" in metadata.tags}
    return lambda name: name in targets or is_wanted(name)


def optional_columns(
    outer_keys: set[str], is_one_path: bool, layouts: Iterable[FileSchema]
) -> set[str]:
    """Return the columns that are loaded only if named: outer Hive keys, and a pandas index."""
    # A user who lists `day=1` and `day=2` needs the day as a column. One who passes `day=1` alone
    # knows it already.
    optional = outer_keys if is_one_path else set()
    for layout in dict.fromkeys(layouts):
        optional = optional - set(layout.schema.names)
        if _has_unnamed_pandas_index(layout.schema):
            optional.add("index")
    return optional


def _has_unnamed_pandas_index(schema: pa.Schema) -> bool:
    # fastparquet stores one as `index`, which only pandas' metadata tells from a real column.
    if "index" not in schema.names:
        return False
    try:
        return "index" in schema.pandas_metadata["index_columns"]
    except (TypeError, KeyError, ValueError):
        return False


class ParquetOpener:
    """Reads the footers of files, which its methods refer to by their index in `found`."""

    def __init__(
        self,
        found: list[FoundFile],
        keys: HiveKeys,
        is_wanted: Callable[[str], bool],
        row_filter: RowFilter | None,
        skips_bad_files: bool = False,
    ) -> None:
        self._found = found
        self._hive_keys = keys
        self._is_wanted = is_wanted
        self._filter = row_filter
        self._skips_bad_files = skips_bad_files
        self._files: dict[int, ParquetFile | None] = {}
        self._bad_files: dict[int, BadFile] = {}
        self._footer_bytes_read = 0
        self._walkers_by_thread: dict[int, FooterWalker] = {}
        self._layouts_by_schema_key: dict[bytes, FileSchema] = {}
        self._layouts_by_identity: dict[Hashable, FileSchema] = {}

    def ruled_out_by_hive_keys(self) -> set[int]:
        """Return the unopened files whose folders' names show that the filter keeps no row.

        It opens the first data file, to learn the types of the filter's other columns.
        """
        if not (self._filter and self._hive_keys.columns):
            return set()
        for index in range(len(self._found)):
            self._open([index], None)
            if file := self._files[index]:
                schema = file.layout.schema
                # A column in the file wins over a Hive key of the same name.
                keys = {
                    name: values
                    for name, values in self._hive_keys.columns.items()
                    if name not in schema.names
                }
                ruled_out = self._filter.files_ruled_out(with_hive_keys(schema, file.keys), keys)
                return ruled_out - self._files.keys()
        return set()

    def open_all(
        self, indices: list[int], run_jobs: RunJobs | None = None
    ) -> dict[int, ParquetFile | None]:
        """Open these files, and return all that have been opened so far.

        None stands for a file that is not data, such as a README, and for a bad file that is
        skipped. If bad files may not be skipped, one error names them all.
        """
        self._open([index for index in indices if index not in self._files], run_jobs)
        has_good_files = any(self._files.values())
        require_skippable(self.bad_files_in_order(), has_good_files, self._skips_bad_files)
        return self._files

    def may_be_data(self, index: int) -> bool:
        """Return whether a file is Parquet, is damaged, or has not been opened."""
        if index not in self._files or index in self._bad_files:
            return True
        return self._files[index] is not None

    def bad_files_in_order(self) -> list[BadFile]:
        return [self._bad_files[index] for index in sorted(self._bad_files)]

    def _open(self, indices: list[int], run_jobs: RunJobs | None) -> None:
        if run_jobs:
            results = self._open_on_cluster(indices, run_jobs)
        else:
            results = with_progress(self._open_in_tasks(indices), len(indices), "Reading footers")
        for index, result in zip(indices, results, strict=True):
            if isinstance(result, BadFile):
                self._files[index] = None
                self._bad_files[index] = result
            else:
                self._files[index] = result

    def _open_on_cluster(self, indices: list[int], run_jobs: RunJobs) -> Iterator[_OpenResult]:
        jobs = _split(indices, _FILES_PER_CLUSTER_JOB)
        results_by_job = run_jobs(self._run_cluster_job, jobs, "Reading footers")
        for job, results in zip(jobs, results_by_job, strict=True):
            for index, result in zip(job, results, strict=True):
                if isinstance(result, ParquetFile):
                    # It was unpickled with its own copies of the objects that files share.
                    result.store = self._found[index].store
                    layout = result.layout
                    result.layout = self._layouts_by_identity.setdefault(layout.identity, layout)
                yield result

    def _run_cluster_job(self, indices: list[int]) -> list[_OpenResult]:
        return list(self._open_in_tasks(indices))

    def _open_in_tasks(self, indices: list[int]) -> Iterator[_OpenResult]:
        """Open files on this thread, or on several once the store has proved slow.

        Threads hide a store's latency. Where there is none, they only contend for the GIL.
        """
        store = self._found[0].store
        run_task = partial(self._open_many, total_files=len(indices))
        tasks = deque(_split(indices, 1 if store.is_remote else _LOCAL_FILES_PER_TASK))
        is_slow = store.is_remote
        while tasks and not is_slow:
            wall_start, cpu_start = perf_counter(), thread_time()
            results = run_task(tasks.popleft())
            wall_seconds = perf_counter() - wall_start
            cpu_seconds = thread_time() - cpu_start
            is_slow = wall_seconds > 2 * cpu_seconds
            yield from results
        if tasks:
            for results in map_on_threads(run_task, tasks, store.threads):
                yield from results

    def _open_many(self, indices: list[int], total_files: int) -> list[_OpenResult]:
        """Open the files of one task. `total_files` counts those of all the tasks."""
        results: list[_OpenResult] = []
        tails: dict[ParquetFile, bytes] = {}
        footers_by_layout: dict[FileSchema, dict[ParquetFile, Footer]] = defaultdict(dict)
        for index in indices:
            found = self._found[index]
            try:
                file = ParquetFile(found, self._keys_of(index))
                tail = file.read_tail()
                if tail is None:
                    file.raise_if_footer_expected(found.was_named)
                    results.append(None)
                    continue
                footer = self._parse_footer(file, tail, total_files)
            except DamagedError as error:
                results.append(BadFile.of(file.name, error))
            except OSError as error:
                results.append(bad_file_or_raise(found, error))
            else:
                footers_by_layout[file.layout][file] = footer
                tails[file] = tail
                results.append(file)

        damaged: dict[_OpenResult, BadFile] = {}
        for footers in footers_by_layout.values():
            for file in set_row_groups(list(footers), list(footers.values())):
                damaged[file] = BadFile.of(file.name, file.unreadable_error(CONTRADICTORY_FOOTER))
                del tails[file]
        if self._filter:
            for file, tail in tails.items():
                try:
                    self._prune_row_groups(file, tail)
                except DamagedError as error:
                    damaged[file] = BadFile.of(file.name, error)
        if damaged:
            return [damaged.get(result, result) for result in results]
        return results

    def _parse_footer(self, file: ParquetFile, tail: bytes, total_files: int) -> Footer:
        """Walk and check a footer, and set the file's `layout` and `digest`."""
        if not self._layouts_by_schema_key:
            # Load the kernels now if the whole job is large, going by the first footer's size.
            compiled_kernels(total_files * len(tail) * FOOTER_WEIGHT)
        walker = self._walkers_by_thread.setdefault(threading.get_ident(), FooterWalker())
        footer = walker.walk(tail)
        file.require_valid_footer(footer, tail)
        file.layout = self._find_layout(file, footer, tail)
        file.digest = hashlib.sha256(tail).digest()
        if len(footer.rows) and footer.num_columns != file.layout.num_columns:
            raise file.unreadable_error(CONTRADICTORY_FOOTER)
        self._footer_bytes_read += len(tail)
        if self._footer_bytes_read <= _CACHED_FOOTER_BYTES:
            FOOTER_CACHE.put_raw(file.digest, tail)
        return footer

    def _find_layout(self, file: ParquetFile, footer: Footer, tail: bytes) -> FileSchema:
        """Return a file's layout. Arrow parses the footer only if its schema or metadata is new."""
        if footer.schema_key not in self._layouts_by_schema_key:
            with file.translating_errors():
                reader = parse_with_arrow(tail)
                metadata = reader.metadata
                schema = reader.schema_arrow
                identity = FileSchema.identity_of(schema, metadata)
                if identity not in self._layouts_by_identity:
                    layout = self._new_layout(schema, metadata)
                    # Another thread may have added one meanwhile.
                    self._layouts_by_identity.setdefault(identity, layout)
            if metadata.num_row_groups != len(footer.rows):
                raise file.unreadable_error(CONTRADICTORY_FOOTER)
            self._layouts_by_schema_key[footer.schema_key] = self._layouts_by_identity[identity]
        return self._layouts_by_schema_key[footer.schema_key]

    # The opener of Delta and Iceberg tables overrides the methods below.

    def _keys_of(self, index: int) -> dict[str, pa.Scalar]:
        """Return the columns that a file gets from its Hive folders."""
        return self._hive_keys.of(index)

    def _new_layout(self, schema: pa.Schema, footer: pq.FileMetaData) -> FileSchema:
        return FileSchema(schema, footer, self._is_wanted)

    def _prune_row_groups(self, file: ParquetFile, tail: bytes) -> None:
        """Set the file's `pruning_results`, from its Hive keys and its footer's statistics."""
        assert self._filter
        keys = {name: key for name, key in file.keys.items() if name not in file.layout.leaves}
        schema = with_hive_keys(file.layout.schema, keys)
        with file.translating_errors():
            parse_with_arrow(tail)  # this fails on damage that only Arrow sees
        file.pruning_results = self._filter.pruning_results(tail, len(file.rows), schema, keys)


def _split(indices: list[int], size: int) -> list[list[int]]:
    """Cut a list into consecutive lists of `size`, of which the last may be shorter."""
    return [indices[start : start + size] for start in range(0, len(indices), size)]
