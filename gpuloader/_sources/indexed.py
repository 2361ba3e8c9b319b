"""What the formats without a footer share: their rows must be counted in a pass of their own."""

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
    forbidden,
    require_skippable,
    unless_inaccessible,
    warn_of_skipped,
)
from gpuloader._sources.base import BaseSource, Sizes
from gpuloader._sources.pieces import in_pieces
from gpuloader._sources.scan import FileSurvey, Partition, Scan, Stretch, Totals, scan_of
from gpuloader._sources.storage.compression import COMPRESSED_SUFFIX
from gpuloader._sources.storage.file import File, is_index
from gpuloader._sources.storage.hive import keys_of, with_keys
from gpuloader._sources.storage.paths import FoundFiles, is_data, name_of
from gpuloader._sources.storage.saved import without_leftovers
from gpuloader._table import Field, Item, Path

IsWanted: TypeAlias = Callable[[str], bool]
_FILES_IN_A_JOB, _BYTES_IN_A_JOB = 256, 256 << 20
_FILES_AT_ONCE = 4  # when each is read on its own; a large one has further threads


class Scanned(NamedTuple):
    """`source` and `scan` have only the files that could be read."""

    source: FileSource
    scan: Scan
    bad_files: list[BadFile]


class FileSource(BaseSource):
    """It has no rows until it is `opened`, when a dataset says which columns it wants, as what."""

    suffixes: tuple[str, ...]
    _scan: Scan
    names: list[str]  # of all columns
    _schemas: list[pa.Schema]  # of the wanted columns, for each of the scan's layouts

    def __init__(self, searches: list[list[FoundFiles]]) -> None:
        if "arrow" in self.suffixes:
            searches = list(map(without_leftovers, searches))
        found = [file for search in searches for file in self._among(search)]
        keys = keys_of(found)
        self.files: list[File] = []
        self._inaccessible: list[BadFile] = []  # only a dataset knows whether to skip them
        for index, file in enumerate(found):
            try:
                self.files.append(File(file, keys.of(index)))
            except OSError as error:
                self._inaccessible.append(unless_inaccessible(file, error))
        if not self.files:
            require_skippable(self._inaccessible, has_good_files=False, skips=False)
        self.outer = keys.outer if len(searches) == 1 else set()
        self.is_remote = any(file.store.is_remote for file in found)

    def over(self, files: list[File], outer: set[str]) -> Self:
        """The same format and options, for other files."""
        source = copy.copy(self)
        source.files, source.outer, source._inaccessible = files, outer, []
        source.is_remote = any(file.store.is_remote for file in files)
        return source

    def over_searches(self, searches: list[list[FoundFiles]]) -> Self:
        source = copy.copy(self)
        FileSource.__init__(source, searches)
        return source

    def options(self) -> dict[str, Any]:
        """The arguments that make another source parse as this one does."""
        return {}

    @classmethod
    def claims(cls, file: FoundFiles) -> bool:
        pattern = rf"\.({'|'.join(cls.suffixes)}){COMPRESSED_SUFFIX}?$"
        return is_data(file) and bool(re.search(pattern, name_of(file), re.IGNORECASE))

    def _among(self, search: list[FoundFiles]) -> list[FoundFiles]:
        if claimed := list(filter(self.claims, search)):
            return claimed
        files = [file for file in search if file.was_named or not is_index(file)]
        return list(filter(is_data, files)) or files or search

    @abstractmethod
    def _survey_files(self, is_wanted: IsWanted) -> list[FileSurvey]: ...

    def _merge_types(self, surveys: list[FileSurvey]) -> Any:
        """All that `_settle` needs of the files' evidence, in JSON's types."""
        return None

    @abstractmethod
    def _settle(
        self, is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], list[pa.Schema]]:
        """Get ready to read what `_scan` describes. Returns `names` and `_schemas`."""

    @abstractmethod
    def _tables(self, partition: Partition, columns: list[str]) -> Iterator[pa.Table]:
        """One for each stretch, with those of `columns` that the file has."""

    def _settings(self) -> bytes:
        """All that decides the rows, besides the files' bytes."""
        return self.suffixes[0].encode()

    def opened(
        self, is_wanted: IsWanted, casts: Mapping[str, Item], skips_bad_files: bool = False
    ) -> FileSource:
        source, scan, bad_files = self.scanned(is_wanted, skips_bad_files)
        warn_of_skipped(bad_files)
        return source.to_column(scan, is_wanted, casts)

    def scanned(
        self, is_wanted: IsWanted, skips_bad_files: bool, run_jobs: RunJobs | None = None
    ) -> Scanned:
        """Read every file. One error names all the bad ones."""
        job = partial(self._survey_some, is_wanted)
        if run_jobs is None:
            outcomes = job(slice(None))
        else:
            results = run_jobs(job, _jobs_of(self.files), "Indexing")
            outcomes = [outcome for result in results for outcome in result]
        surveys = [outcome for outcome in outcomes if isinstance(outcome, FileSurvey)]
        bad_files = [outcome for outcome in outcomes if isinstance(outcome, BadFile)]
        bad_files += self._inaccessible
        require_skippable(bad_files, bool(surveys), skips_bad_files)
        is_good = (isinstance(outcome, FileSurvey) for outcome in outcomes)
        source = self.over(list(compress(self.files, is_good)), self.outer)
        return Scanned(source, scan_of(surveys, source._merge_types(surveys)), bad_files)

    def _survey_some(self, is_wanted: IsWanted, some: slice) -> Sequence[FileSurvey | BadFile]:
        """All together, which is fastest. If that fails, each on its own, to find the bad ones."""
        files = [WatchedFile(file) for file in self.files[some]]
        try:
            return self.over([*files], self.outer)._survey_files(is_wanted)
        except (DataError, OSError) as error:
            if bad_file := _blamed(files, error):
                return [bad_file]

        def survey_one(index: int) -> FileSurvey | BadFile:
            return self._survey_some(is_wanted, slice(index, index + 1))[0]

        indices = range(len(self.files))[some]
        return map_with_progress(survey_one, indices, _FILES_AT_ONCE, "Finding bad files")

    def with_checks_done(self, scan: Scan) -> Scan:
        """The scan, with the results of any further pass that `to_column` might have to make."""
        return scan

    def to_column(self, scan: Scan, is_wanted: IsWanted, casts: Mapping[str, Item]) -> Self:
        """With rows and types. The scan must have wanted at least these columns."""
        source = copy.copy(self)
        source._scan = scan
        source.names, source._schemas = source._settle(is_wanted, casts)
        if not source.names:
            raise DataError(
                f"{self.describe()} is empty, with not even a column's name; restore it"
            )
        source.optional = self.outer - set(source.names)
        source.schema = next(iter(source.schemas().values()))
        source.partition_rows = [sum(s.rows for s in p.stretches) for p in scan.partitions]
        return source

    def parsed_as(self, is_asked: IsWanted) -> dict[str, str]:
        """For these columns, all of their values that depends on the casts."""
        return {f.name: str(f.type) for schema in self._schemas for f in schema if is_asked(f.name)}

    def _all_names(self, by_layout: Sequence[Sequence[str]]) -> list[str]:
        """The columns of all files. One that shares none is other data, or lacks a header."""
        _, first_files = np.unique(self._scan.layout_of_file, return_index=True)
        seen: dict[str, File] = {}
        for index, own in zip(first_files.tolist(), by_layout, strict=True):
            file = self.files[index]
            if seen and own and seen.keys().isdisjoint(own):
                first = next(iter(seen.values())).name
                raise DataError(f"{file.name} shares no column with {first}; load them separately")
            seen = dict.fromkeys([*seen, *own], file) | seen
        return list(seen)

    def read(self, partition: int, columns: list[str]) -> pa.Table:
        return pa.concat_tables(self.stream(partition, columns, self.partition_rows[partition]))

    def stream(self, partition: int, columns: list[str], rows: int) -> Iterator[pa.Table]:
        part = self._scan.partitions[partition]
        keys, nothing = self.files[part.file].keys, pa.scalar(None)

        def completed(table: pa.Table, stretch: Stretch) -> pa.Table:
            own = dict(zip(table.column_names, table.columns, strict=True))
            lacking = {
                n: pa.repeat(keys.get(n, nothing), stretch.rows) for n in columns if n not in own
            }
            return pa.table(own | lacking)

        return in_pieces(map(completed, self._tables(part, columns), part.stretches), rows)

    def count_files(self) -> int:
        return len(self.files)

    def describe(self, partition: int | None = None) -> str:
        return self.files[0 if partition is None else self._scan.partitions[partition].file].name

    def schemas(self) -> Mapping[str, pa.Schema]:
        by_layout: dict[int, int] = {}
        for index in [each.file for each in self._scan.partitions] or range(len(self.files)):
            by_layout.setdefault(self._scan.layout_of_file[index], index)
        firsts: dict[pa.Schema, File] = {}
        for layout, index in by_layout.items():
            firsts.setdefault(self._schemas[layout].remove_metadata(), self.files[index])
        schemas = {file.name: with_keys(schema, file.keys) for schema, file in firsts.items()}
        # Unwanted columns are listed too, so that an error can suggest their names.
        first, schema = next(iter(schemas.items()))
        known = {name for each in schemas.values() for name in each.names}
        unwanted = [(name, pa.null()) for name in self.names if name not in known]
        return schemas | {first: pa.schema([*schema, *unwanted])}

    def sizes(self, path: Path, field: Field) -> Sizes:
        totals = self._totals(path)
        rows_absent = np.array(self.partition_rows, np.int64) - totals.rows_present
        return Sizes(totals.values + rows_absent, totals.text_bytes)

    def with_nulls(self, path: Path, field: Field) -> Iterable[int]:
        if field.is_list:
            return
        totals = self._totals(path)
        is_absent = totals.rows_present < np.array(self.partition_rows, np.int64)
        for index in np.flatnonzero((totals.has_nulls > 0) | is_absent).tolist():
            key = self.files[self._scan.partitions[index].file].keys.get(path[0])
            if totals.has_nulls[index] or key is None or not key.is_valid:
                yield index

    def _totals(self, path: Path) -> Totals:
        nothing = np.zeros(len(self.partition_rows), np.int64)
        return self._scan.totals.get(path, Totals(nothing, nothing, nothing, nothing))

    def state_fingerprint(self) -> Iterable[bytes]:
        yield self._settings()
        for file, stretches in self._scan.partitions:
            keys = self.files[file].keys.items()
            inner = [(name, key.as_py()) for name, key in keys if name not in self.outer]
            yield repr((inner, [stretch.checksum for stretch in stretches])).encode()

    def fingerprint(self) -> Iterable[bytes] | None:
        versions = [repr((file.name, sorted(file.version.items()))) for file in self.files]
        types = [repr(list(schema)) for schema in self.schemas().values()]
        return [*self.state_fingerprint(), *map(str.encode, versions + types)]


def _blamed(files: list[WatchedFile], error: Exception) -> BadFile | None:
    """The file at fault for `error`, if it was read alone. A fault of the store is raised."""
    for file in files:
        is_forbidden = isinstance(file.failure, PermissionError) and not file.store.is_remote
        if file.failure and not is_forbidden:
            raise file.failure from None
    if len(files) > 1:
        return None
    if files[0].failure:
        return forbidden(files[0].name)
    if isinstance(error, DataError):
        return BadFile.of(files[0].name, error)
    raise error


def _jobs_of(files: list[File]) -> list[slice]:
    jobs, first, size = [], 0, 0
    for stop, file in enumerate(files, 1):
        size += file.size
        if size >= _BYTES_IN_A_JOB or stop - first == _FILES_IN_A_JOB or stop == len(files):
            jobs.append(slice(first, stop))
            first, size = stop, 0
    return jobs
