"""The base class of every file format but Parquet, which gives it a suffix and an index."""

from __future__ import annotations

import copy
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._base.progress import RunJobs, map_with_progress
from gpuloader._sources.bad_files import (
    BadFile,
    WatchedFile,
    bad_file_or_raise,
    forbidden_file,
    require_skippable,
    warn_of_skipped,
)
from gpuloader._sources.base import BaseSource, Sizes
from gpuloader._sources.pieces import in_pieces
from gpuloader._sources.scan import FileSurvey, LeafTotals, Partition, Scan, Stretch, merge_surveys
from gpuloader._sources.storage.compression import COMPRESSED_SUFFIX
from gpuloader._sources.storage.file import File, is_index
from gpuloader._sources.storage.hive import parse_hive_keys, with_hive_keys
from gpuloader._sources.storage.hugging_face_folders import without_leftovers
from gpuloader._sources.storage.paths import FoundFile, is_data, name_of
from gpuloader._table import Field, Item, Path

IsWanted: TypeAlias = Callable[[str], bool]  # takes a column's name
_FILES_PER_JOB = 256
_BYTES_PER_JOB = 256 << 20
_FILES_AT_ONCE = 4  # when each is surveyed on its own; a large one uses further threads


class ScanResult(NamedTuple):
    """The outcome of a scan. `source` and `scan` have only the files that could be read."""

    source: FileSource
    scan: Scan
    bad_files: list[BadFile]


class FileSource(BaseSource):
    """The base class of formats whose files must be read once to find their rows and types.

    A source goes through three steps, and has no rows or schema until the last:

    1. The constructor picks the format's files among those that a search found.
    2. The scan reads every file, and gives a `Scan`. An index stores that, to skip this step.
    3. The scan is combined with a dataset's wanted columns and casts, which fixes the types.

    A subclass sets `suffixes`, defines the three required hooks, and is listed in `file_formats`.
    This class builds the methods of `BaseSource` on those hooks. An index rebuilds a source as
    `cls([])`, so the constructor must need no other argument.

    The hooks read a file through `FileStream(file)`, which also handles remote and changed files.

    Attributes:
        suffixes: The format's file suffixes, without dots. The first names it in an index.
        files: The files, in order.
        outer: The columns that come only from Hive folders above the path that the user gave.
        names: The names of all the files' columns, whether wanted or not.
    """

    suffixes: tuple[str, ...]
    names: list[str]
    _reads_hugging_face_folders = False  # whether `datasets` saves its data in this format
    _scan: Scan
    _schemas: list[pa.Schema]  # of the wanted columns, for each of the scan's layouts

    def __init__(self, searches: list[list[FoundFile]]) -> None:
        if self._reads_hugging_face_folders:
            searches = list(map(without_leftovers, searches))
        found = [file for search in searches for file in self._choose_files(search)]
        hive_keys = parse_hive_keys(found)
        self.files: list[File] = []
        self._inaccessible: list[BadFile] = []  # only a dataset knows whether to skip them
        for index, file in enumerate(found):
            try:
                self.files.append(File(file, hive_keys.of(index)))
            except OSError as error:
                self._inaccessible.append(bad_file_or_raise(file, error))
        if not self.files:
            require_skippable(self._inaccessible, has_good_files=False, skips=False)
        self.outer = hive_keys.outer if len(searches) == 1 else set()
        self.is_remote = any(file.store.is_remote for file in found)

    # Required hooks

    @abstractmethod
    def _survey_files(self, is_wanted: IsWanted) -> list[FileSurvey]:
        """Read `files`, and return a survey of each with the counts of its wanted columns.

        The scan calls it on a copy of the source, which may have only some of the files. It
        should raise `DataError` for a damaged file.
        """

    @abstractmethod
    def _resolve_schemas(
        self, is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], list[pa.Schema]]:
        """Return the names of all columns, and the schema of the wanted ones for each layout.

        Step 3 calls it once `_scan` is set. It must also prepare whatever reading needs, from
        `_scan` alone: if that comes from an index, no file has been surveyed.
        """

    @abstractmethod
    def _tables(self, partition: Partition, columns: list[str]) -> Iterator[pa.Table]:
        """Return a table for each stretch of a partition, with those `columns` that the file has.

        `stream` calls it, from several threads at once, and adds the missing columns. If the file
        has none of the `columns`, there must still be a table for each stretch.
        """

    # Optional hooks

    @classmethod
    def claims(cls, file: FoundFile) -> bool:
        """Tell whether a file's name is of this format. `format_of` calls it to pick a class."""
        pattern = rf"\.({'|'.join(cls.suffixes)}){COMPRESSED_SUFFIX}?$"
        return is_data(file) and bool(re.search(pattern, name_of(file), re.IGNORECASE))

    def _choose_files(self, search: list[FoundFile]) -> list[FoundFile]:
        """Return the files to load among those found for one path. The constructor calls it.

        These are the files with the format's suffix. If there are none, the user has named the
        format, so they are all but indexes and READMEs, unless that would leave nothing.
        """
        if claimed := list(filter(self.claims, search)):
            return claimed
        non_indexes = [file for file in search if file.was_named or not is_index(file)]
        data_files = list(filter(is_data, non_indexes))
        return data_files or non_indexes or search

    def options(self) -> dict[str, Any]:
        """Return the arguments that make another source parse as this one does.

        An index records them, and refuses a source that has others.
        """
        return {}

    def _settings_fingerprint(self) -> bytes:
        """Return all that decides the rows besides the files' bytes, for `state_fingerprint`."""
        return self.suffixes[0].encode()

    def _merge_types(self, surveys: list[FileSurvey]) -> Any:
        """Return the files' evidence of types, merged and in JSON's types.

        The scan calls it last, and keeps the result as `Scan.types` for step 3.
        """
        return None

    def with_extra_checks(self, scan: Scan) -> Scan:
        """Return the scan, plus the results of any further pass that step 3 might have to make.

        Building an index calls it, so that opening the index need not read the files.
        """
        return scan

    def parsed_types(self, is_asked: IsWanted) -> dict[str, str]:
        """Return the type that each asked column is parsed as, in words.

        It must cover every way in which casts change the values. An index compares it for a
        filter's columns, since its stored row counts hold only for the same values.
        """
        return {
            field.name: str(field.type)
            for schema in self._schemas
            for field in schema
            if is_asked(field.name)
        }

    # Opening

    def over(self, files: list[File], outer: set[str]) -> Self:
        """Return a source with the same format and options, for other files."""
        source = copy.copy(self)
        source.files = files
        source.outer = outer
        source._inaccessible = []
        source.is_remote = any(file.store.is_remote for file in files)
        return source

    def for_searches(self, searches: list[list[FoundFile]]) -> Self:
        """Return a source with the same format and options, for the files of other searches."""
        source = copy.copy(self)
        FileSource.__init__(source, searches)
        return source

    def opened(
        self, is_wanted: IsWanted, casts: Mapping[str, Item], skips_bad_files: bool = False
    ) -> FileSource:
        """Scan the files, and return a source that is ready to read. This is steps 2 and 3."""
        source, scan, bad_files = self.scan_files(is_wanted, skips_bad_files)
        warn_of_skipped(bad_files)
        return source.with_scan(scan, is_wanted, casts)

    def scan_files(
        self, is_wanted: IsWanted, skips_bad_files: bool, run_jobs: RunJobs | None = None
    ) -> ScanResult:
        """Read every file, and return the scan. This is step 2. One error names all bad files."""
        survey_range = partial(self._survey_range, is_wanted)
        if run_jobs is None:
            outcomes = survey_range(slice(None))
        else:
            results = run_jobs(survey_range, _split_into_jobs(self.files), "Indexing")
            outcomes = [outcome for result in results for outcome in result]
        surveys = [outcome for outcome in outcomes if isinstance(outcome, FileSurvey)]
        bad_files = [outcome for outcome in outcomes if isinstance(outcome, BadFile)]
        bad_files += self._inaccessible
        require_skippable(bad_files, has_good_files=bool(surveys), skips=skips_bad_files)

        is_good = (isinstance(outcome, FileSurvey) for outcome in outcomes)
        source = self.over(list(compress(self.files, is_good)), self.outer)
        scan = merge_surveys(surveys, source._merge_types(surveys))
        return ScanResult(source, scan, bad_files)

    def _survey_range(
        self, is_wanted: IsWanted, file_range: slice
    ) -> Sequence[FileSurvey | BadFile]:
        """Return the outcome for each file in a range of `files`.

        They are surveyed together, which is fastest. If that fails, each is surveyed on its own,
        to find the bad ones.
        """
        files = [WatchedFile(file) for file in self.files[file_range]]
        try:
            return self.over([*files], self.outer)._survey_files(is_wanted)
        except (DataError, OSError) as error:
            if bad_file := _file_at_fault(files, error):
                return [bad_file]

        def survey_one(index: int) -> FileSurvey | BadFile:
            return self._survey_range(is_wanted, slice(index, index + 1))[0]

        indices = range(len(self.files))[file_range]
        return map_with_progress(survey_one, indices, _FILES_AT_ONCE, "Finding bad files")

    def with_scan(self, scan: Scan, is_wanted: IsWanted, casts: Mapping[str, Item]) -> Self:
        """Return a copy that has the scan's rows, and types for the wanted columns.

        This is step 3. The scan must have covered at least these columns.
        """
        source = copy.copy(self)
        source._scan = scan
        source.names, source._schemas = source._resolve_schemas(is_wanted, casts)
        if not source.names:
            raise DataError(
                f"{self.describe()} is empty, with not even a column's name; restore it"
            )
        source.optional_columns = self.outer - set(source.names)
        source.schema = next(iter(source.schemas().values()))
        source.partition_rows = [
            sum(stretch.rows for stretch in partition.stretches) for partition in scan.partitions
        ]
        return source

    def _all_names(self, by_layout: Sequence[Sequence[str]]) -> list[str]:
        """Return the union of the layouts' column names, in order of appearance.

        A file that shares no column with those before it is an error: it is other data, or lacks
        its header.
        """
        _, first_file_of_layout = np.unique(self._scan.layout_of_file, return_index=True)
        first_file_with: dict[str, File] = {}
        for index, names in zip(first_file_of_layout.tolist(), by_layout, strict=True):
            file = self.files[index]
            if first_file_with and names and first_file_with.keys().isdisjoint(names):
                first = next(iter(first_file_with.values())).name
                raise DataError(f"{file.name} shares no column with {first}; load them separately")
            for name in names:
                first_file_with.setdefault(name, file)
        return list(first_file_with)

    # The methods of `BaseSource`

    def read(self, partition: int, columns: list[str]) -> pa.Table:
        return pa.concat_tables(self.stream(partition, columns, self.partition_rows[partition]))

    def stream(self, partition: int, columns: list[str], rows: int) -> Iterator[pa.Table]:
        extent = self._scan.partitions[partition]
        hive_keys = self.files[extent.file].keys
        null = pa.scalar(None)

        def add_missing_columns(table: pa.Table, stretch: Stretch) -> pa.Table:
            present = dict(zip(table.column_names, table.columns, strict=True))
            missing = {
                name: pa.repeat(hive_keys.get(name, null), stretch.rows)
                for name in columns
                if name not in present
            }
            return pa.table(present | missing)

        tables = map(add_missing_columns, self._tables(extent, columns), extent.stretches)
        return in_pieces(tables, rows)

    def count_files(self) -> int:
        return len(self.files)

    def describe(self, partition: int | None = None) -> str:
        file = self.files[0] if partition is None else self._file_of(partition)
        return file.name

    def _file_of(self, partition: int) -> File:
        return self.files[self._scan.partitions[partition].file]

    def schemas(self) -> Mapping[str, pa.Schema]:
        schemas = {
            file.name: with_hive_keys(schema, file.keys)
            for schema, file in self._first_file_by_schema().items()
        }
        # The first schema lists the unwanted columns too, so that an error can suggest their names.
        listed = {name for schema in schemas.values() for name in schema.names}
        unwanted = [(name, pa.null()) for name in self.names if name not in listed]
        first_place = next(iter(schemas))
        schemas[first_place] = pa.schema([*schemas[first_place], *unwanted])
        return schemas

    def _first_file_by_schema(self) -> dict[pa.Schema, File]:
        """Return the first file with each schema. Empty files count only if all are empty."""
        files_with_rows = [partition.file for partition in self._scan.partitions]
        first_by_layout: dict[int, int] = {}
        for index in files_with_rows or range(len(self.files)):
            first_by_layout.setdefault(self._scan.layout_of_file[index], index)
        first_by_schema: dict[pa.Schema, File] = {}
        for layout, index in first_by_layout.items():
            first_by_schema.setdefault(self._schemas[layout].remove_metadata(), self.files[index])
        return first_by_schema

    def sizes(self, path: Path, field: Field) -> Sizes:
        totals = self._totals(path)
        rows_absent = np.array(self.partition_rows, np.int64) - totals.rows_present
        return Sizes(totals.values + rows_absent, totals.text_bytes)

    def partitions_with_nulls(
        self, path: Path, field: Field, is_wanted: Callable[[int], bool]
    ) -> Iterable[int]:
        if field.is_list:
            return
        totals = self._totals(path)
        has_nulls = totals.has_nulls > 0
        is_absent = totals.rows_present < np.array(self.partition_rows, np.int64)
        for partition in filter(is_wanted, np.flatnonzero(has_nulls | is_absent).tolist()):
            # A column that the file lacks is null, unless a Hive folder gives its value.
            hive_key = self._file_of(partition).keys.get(path[0])
            if has_nulls[partition] or hive_key is None or not hive_key.is_valid:
                yield partition

    def _totals(self, path: Path) -> LeafTotals:
        zeros = np.zeros(len(self.partition_rows), np.int64)
        return self._scan.totals.get(path, LeafTotals(zeros, zeros, zeros, zeros))

    def state_fingerprint(self) -> Iterable[bytes]:
        yield self._settings_fingerprint()
        for file, stretches in self._scan.partitions:
            hive_keys = self.files[file].keys.items()
            inner_keys = [(name, key.as_py()) for name, key in hive_keys if name not in self.outer]
            checksums = [stretch.checksum for stretch in stretches]
            yield repr((inner_keys, checksums)).encode()

    def fingerprint(self) -> Iterable[bytes] | None:
        versions = [repr((file.name, sorted(file.version.items()))) for file in self.files]
        types = [repr(list(schema)) for schema in self.schemas().values()]
        return [*self.state_fingerprint(), *map(str.encode, versions + types)]


def _file_at_fault(files: list[WatchedFile], error: Exception) -> BadFile | None:
    """Return the file that caused `error`, or None if several were surveyed together.

    A failure of the store, and not of a file, is raised.
    """
    for file in files:
        is_forbidden = isinstance(file.failure, PermissionError) and not file.store.is_remote
        if file.failure and not is_forbidden:
            raise file.failure from None
    if len(files) > 1:
        return None
    if files[0].failure:
        return forbidden_file(files[0].name)
    if isinstance(error, DataError):
        return BadFile.of(files[0].name, error)
    raise error


def _split_into_jobs(files: list[File]) -> list[slice]:
    """Return ranges of consecutive files, each limited in their number and their bytes."""
    jobs = []
    start = job_bytes = 0
    for stop, file in enumerate(files, 1):
        job_bytes += file.size
        is_full = job_bytes >= _BYTES_PER_JOB or stop - start == _FILES_PER_JOB
        if is_full or stop == len(files):
            jobs.append(slice(start, stop))
            start = stop
            job_bytes = 0
    return jobs
