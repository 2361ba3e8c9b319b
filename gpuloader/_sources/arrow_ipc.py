"""Arrow IPC files, in the file format (Feather 2) or the stream format."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import pyarrow as pa

from gpuloader._base.cores import cores_for_rank
from gpuloader._base.errors import DataError, UnreadableError, error_context, one_line
from gpuloader._base.progress import map_with_progress
from gpuloader._sources.columns.hugging_face import ClassNames, class_names_in
from gpuloader._sources.file_source import FileSource, IsWanted
from gpuloader._sources.scan import (
    CountedStretch,
    FileSurvey,
    Partition,
    Stretch,
    counts_of,
    schema_from_text,
    schema_to_text,
)
from gpuloader._sources.storage.file import File, FileStream
from gpuloader._table import Item
from gpuloader._table.dataframes import require_unique

_PARTITION_BYTES = 4 << 20  # small record batches are read together
_BUFFER_BYTES = 1 << 18
_FILE_MAGIC = b"ARROW1"
_FILE_HEADER_BYTES = 8  # the magic and its padding
_CONTINUATION_MARKER = b"\xff\xff\xff\xff"  # begins every message

_IpcReader: TypeAlias = pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader


class ArrowIpcSource(FileSource):
    """Arrow IPC files. Each record batch that has rows is a stretch.

    The stream format cannot seek, so a file in it is a single partition.
    """

    suffixes = ("arrow", "arrows", "feather", "ipc")
    _reads_hugging_face_folders = True

    def _survey_files(self, is_wanted: IsWanted) -> list[FileSurvey]:
        survey = partial(self._survey_file, is_wanted)
        return map_with_progress(survey, range(len(self.files)), cores_for_rank(), "Indexing")

    def _survey_file(self, is_wanted: IsWanted, file: int) -> FileSurvey:
        with self._open_reader(file, included_fields=[]) as (reader, stream):
            wanted = list(filter(is_wanted, reader.schema.names))
            require_unique(wanted)
            partitions = _survey_record_batches(reader, wanted)
            _require_no_more_batches(stream, reader)
            layout: dict[str, Any] = {"schema": schema_to_text(reader.schema)}
            if class_names := class_names_in(reader.schema):
                layout["class_names"] = list(class_names.items())
            return FileSurvey(layout, partitions)

    def _resolve_schemas(
        self, is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], list[pa.Schema]]:
        schemas = [schema_from_text(layout["schema"]) for layout in self._scan.layouts]
        self._names_by_layout = [schema.names for schema in schemas]
        wanted_schemas = [
            pa.schema(field for field in schema if is_wanted(field.name)) for schema in schemas
        ]
        return self._all_names(self._names_by_layout), wanted_schemas

    def class_names(self) -> Mapping[str, ClassNames]:
        by_place = {}
        for index, layout in enumerate(self._scan.layouts):
            first_file = self.files[self._scan.layout_of_file.index(index)]
            pairs = layout.get("class_names", ())
            by_place[first_file.name] = {tuple(path): tuple(names) for path, names in pairs}
        return by_place

    def _tables(self, partition: Partition, columns: list[str]) -> Iterator[pa.Table]:
        wanted = set(columns)
        stored_names = self._names_by_layout[self._scan.layout_of_file[partition.file]]
        fields = [index for index, name in enumerate(stored_names) if name in wanted]
        # Arrow would take an empty list to mean every field, so ask for one.
        with self._open_reader(partition.file, included_fields=fields or [0]) as (reader, _):
            batches: Iterable[pa.RecordBatch]
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                batches = (reader.get_batch(stretch.start) for stretch in partition.stretches)
            else:
                batches = (batch for batch in reader if batch.num_rows)
            yield from map(pa.table, batches)

    @contextmanager
    def _open_reader(
        self, file: int, included_fields: list[int]
    ) -> Iterator[tuple[_IpcReader, io.BufferedReader]]:
        """Yield Arrow's reader of a file, and the stream under it. Errors get the file's name."""
        name = self.files[file].name
        stream = _BoundedReader(self.files[file])
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=included_fields)
        try:
            head = stream.peek(len(_FILE_MAGIC))
            if head.startswith(_FILE_MAGIC):
                yield pa.ipc.open_file(stream, options=options), stream
            elif head.startswith(_CONTINUATION_MARKER):
                yield pa.ipc.open_stream(stream, options=options), stream
            else:
                raise pa.ArrowInvalid("it does not begin as one")
        except DataError:
            with error_context(name):
                raise
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise UnreadableError(
                f"{name} is not a readable Arrow IPC file: {one_line(error)}; rewrite it or "
                "leave it out"
            ) from None


class _BoundedReader(io.BufferedReader):
    """A buffered stream that limits each read to the size of the file.

    Python allocates all that a read asks for, and a damaged length can ask for terabytes.
    """

    def __init__(self, file: File) -> None:
        super().__init__(FileStream(file), _BUFFER_BYTES)
        self._size = file.size

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size if size is None else min(size, self._size))


def _survey_record_batches(reader: _IpcReader, wanted: list[str]) -> list[list[CountedStretch]]:
    """Validate and count every record batch, and return them grouped into partitions."""
    is_seekable = isinstance(reader, pa.ipc.RecordBatchFileReader)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if is_seekable else reader
    partitions: list[list[CountedStretch]] = []
    partition_bytes = 0
    for index, batch in enumerate(batches):
        batch.validate(full=True)  # Arrow would follow a damaged offset anywhere
        if not batch.num_rows:
            continue
        if not partitions or (is_seekable and partition_bytes >= _PARTITION_BYTES):
            partitions.append([])
            partition_bytes = 0
        counts = counts_of(pa.table(batch).select(wanted))
        data = batch.serialize()
        stretch = Stretch(index, index + 1, batch.num_rows, zlib.crc32(data))
        partitions[-1].append((stretch, counts))
        partition_bytes += data.size
    return partitions


def _require_no_more_batches(stream: io.BufferedReader, reader: _IpcReader) -> None:
    """Raise if data follows the last record batch that `reader` gave.

    Damage can end a stream early, or shorten a footer's list of batches. Arrow notices neither.
    """
    if not isinstance(reader, pa.ipc.RecordBatchFileReader):
        if stream.read(_BUFFER_BYTES).strip(b"\0"):
            raise pa.ArrowInvalid("more data follows the end of its stream")
        return
    if not reader.num_record_batches:
        stream.seek(_FILE_HEADER_BYTES)
    is_at_message = stream.peek(len(_CONTINUATION_MARKER)).startswith(_CONTINUATION_MARKER)
    if is_at_message and _has_record_batch(stream):
        raise pa.ArrowInvalid("it has record batches that its footer does not list")


def _has_record_batch(stream: io.BufferedReader) -> bool:
    try:
        messages = pa.ipc.MessageReader.open_stream(stream)
        return any(message.type == "record batch" for message in messages)
    except DataError:
        raise
    except (pa.ArrowException, OSError):  # not all writers put a valid stream within a file
        return False
