"""Arrow IPC files, in the file format (Feather 2) or the stream format."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from gpuloader._base.cores import cores_for_rank
from gpuloader._base.errors import DataError, UnreadableError, error_context, one_line
from gpuloader._base.progress import map_with_progress
from gpuloader._sources.columns.hugging_face import ClassNames, class_names_in
from gpuloader._sources.indexed import FileSource, IsWanted
from gpuloader._sources.scan import (
    FileSurvey,
    Partition,
    Stretch,
    counts_of,
    schema_from_text,
    schema_to_text,
)
from gpuloader._sources.storage.file import File, Stream
from gpuloader._table import Item
from gpuloader._table.dataframes import require_unique

_PARTITION_BYTES = 4 << 20  # small record batches are read together
_BUFFER_BYTES = 1 << 18
_FILE_MAGIC, _MESSAGE_MARKER = b"ARROW1", b"\xff\xff\xff\xff"
_FILE_HEADER_BYTES = 8


class ArrowIpcSource(FileSource):
    suffixes = ("arrow", "arrows", "feather", "ipc")

    def _survey_files(self, is_wanted: IsWanted) -> list[FileSurvey]:
        survey, files = partial(self._survey, is_wanted), range(len(self.files))
        return map_with_progress(survey, files, cores_for_rank(), "Indexing")

    def _settle(
        self, is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], list[pa.Schema]]:
        schemas = [schema_from_text(layout["schema"]) for layout in self._scan.layouts]
        self._stored = [schema.names for schema in schemas]
        wanted = [pa.schema(f for f in schema if is_wanted(f.name)) for schema in schemas]
        return self._all_names(self._stored), wanted

    def _survey(self, is_wanted: IsWanted, file: int) -> FileSurvey:
        partitions, held = list[Any](), 0
        with self._reader(file, []) as (reader, stream):
            require_unique(wanted := list(filter(is_wanted, reader.schema.names)))
            is_seekable = isinstance(reader, pa.ipc.RecordBatchFileReader)
            batches = (
                map(reader.get_batch, range(reader.num_record_batches)) if is_seekable else reader
            )
            for number, batch in enumerate(batches):
                batch.validate(full=True)  # Arrow would follow a damaged offset anywhere
                if not batch.num_rows:
                    continue
                if not partitions or (is_seekable and held >= _PARTITION_BYTES):
                    partitions.append([])
                    held = 0
                counts = counts_of(pa.table(batch).select(wanted))
                data = batch.serialize()
                stretch = Stretch(number, number + 1, batch.num_rows, zlib.crc32(data))
                partitions[-1].append((stretch, counts))
                held += data.size
            _require_no_more_batches(stream, reader)
            layout: dict[str, Any] = {"schema": schema_to_text(reader.schema)}
            if class_names := class_names_in(reader.schema):
                layout["class_names"] = list(class_names.items())
            return FileSurvey(layout, partitions)

    def class_names(self) -> Mapping[str, ClassNames]:
        found = {}
        for number, layout in enumerate(self._scan.layouts):
            file = self.files[self._scan.layout_of_file.index(number)]
            pairs = layout.get("class_names", ())
            found[file.name] = {tuple(path): tuple(names) for path, names in pairs}
        return found

    def _tables(self, partition: Partition, columns: list[str]) -> Iterator[pa.Table]:
        wanted, stored = set(columns), self._stored[self._scan.layout_of_file[partition.file]]
        fields = [i for i, name in enumerate(stored) if name in wanted]
        with self._reader(partition.file, fields or [0]) as (reader, _):
            batches: Iterable[pa.RecordBatch]
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                batches = (reader.get_batch(stretch.start) for stretch in partition.stretches)
            else:
                batches = (batch for batch in reader if batch.num_rows)
            yield from map(pa.table, batches)

    @contextmanager
    def _reader(self, file: int, fields: list[int]) -> Iterator[tuple[Any, io.BufferedReader]]:
        name = self.files[file].name
        stream = _BoundedReader(self.files[file])
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        try:
            head = stream.peek(6)
            if head.startswith(_FILE_MAGIC):
                yield pa.ipc.open_file(stream, options=options), stream
            elif head.startswith(_MESSAGE_MARKER):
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
    """Python allocates all that a read asks for, and a damaged length can ask for terabytes."""

    def __init__(self, file: File) -> None:
        super().__init__(Stream(file), _BUFFER_BYTES)
        self._size = file.size

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size if size is None else min(size, self._size))


def _require_no_more_batches(stream: io.BufferedReader, reader: Any) -> None:
    """Damage can end a stream early, or shorten a file's list of batches. Arrow notices neither."""
    if not isinstance(reader, pa.ipc.RecordBatchFileReader):
        if stream.read(_BUFFER_BYTES).strip(b"\0"):
            raise pa.ArrowInvalid("more data follows the end of its stream")
        return
    if not reader.num_record_batches:
        stream.seek(_FILE_HEADER_BYTES)
    if stream.peek(4).startswith(_MESSAGE_MARKER) and _has_record_batch(stream):
        raise pa.ArrowInvalid("it has record batches that its footer does not list")


def _has_record_batch(stream: io.BufferedReader) -> bool:
    try:
        messages = pa.ipc.MessageReader.open_stream(stream)
        return any(message.type == "record batch" for message in messages)
    except DataError:
        raise
    except (pa.ArrowException, OSError):  # not all writers put a valid stream within a file
        return False
