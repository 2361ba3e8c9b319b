"""Reads a text file as chunks of whole records in UTF-8, whatever its encoding and compression."""

from __future__ import annotations

import codecs
import io
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from gpuloader._base.errors import DataError, UnreadableError, one_line
from gpuloader._sources.scan import Stretch
from gpuloader._sources.storage.compression import SIGNATURE_BYTES, is_damage, open_decompressed
from gpuloader._sources.storage.file import File, FileStream, read_checked

# How much text is read at once. It decides the partitions, and so the order of a shuffle.
CHUNK_BYTES = 4 << 20
# Without this limit, a quote that is left open would pull the whole file into memory.
_MAX_RECORD_BYTES = 256 << 20

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_WRONG_FORMAT_SIGNATURES = {
    b"version https://git-lfs": "is a Git LFS pointer; fetch the data with `git lfs pull`",
    b"PK\x03\x04": "is a zip archive or a spreadsheet; unpack it, or export it as text",
    b"PAR1\x15": "is Parquet; give it the suffix .parquet",
}
_ENCODING_REMEDY = "save the file as UTF-8, or pass encoding= to its class in gpuloader.formats"


class TextChunk(NamedTuple):
    """Consecutive bytes of a file's text, and where they lie in it.

    Attributes:
        data: The text, in UTF-8.
        start: How many bytes of text come before it.
        first_line: The number of its first line. A file's lines count from 1.
    """

    data: bytes
    start: int
    first_line: int
    file_name: str

    def after(self, offset: int) -> TextChunk:
        """Return the chunk without its first `offset` bytes."""
        return TextChunk(
            self.data[offset:], self.start + offset, self.line_at(offset), self.file_name
        )

    def line_at(self, offset: int) -> int:
        """Return the number of the line that holds the byte at `offset`."""
        return self.first_line + _count_line_breaks(self.data[:offset])

    def count_lines(self) -> int:
        return _count_line_breaks(self.data)

    def error(self, offset: int, cause: str) -> DataError:
        """Return an error that names the file and the line of the byte at `offset`."""
        return DataError(f"{self.file_name}, line {self.line_at(offset)}: {cause}")


class TextFile:
    """A file whose text is decompressed and converted to UTF-8 as it is read.

    Attributes:
        is_seekable: Whether it is uncompressed UTF-8, so that any chunk can be read on its own.
            Reading the file's start finds this out.
        bytes_read: How far reading has come in the file as it is stored.
    """

    def __init__(self, file: File, encoding: str, is_seekable: bool = False) -> None:
        self._file = file
        self._encoding = encoding
        self.is_seekable = is_seekable
        self.bytes_read = 0

    def chunks(self, find_end: Callable[[TextChunk], int]) -> Iterator[TextChunk]:
        """Yield the whole text in chunks. A last line that lacks a line break is given one.

        `find_end` is given the text that is still to be yielded. It returns where the last whole
        record in it ends, or 0 if it needs more text.
        """
        pending = TextChunk(b"", start=0, first_line=1, file_name=self._file.name)
        for data in chain(self._read_as_utf8(), [None]):
            is_at_end = data is None
            if data is None:
                if not pending.data:
                    return
                data = b"\n"
            pending = pending._replace(data=pending.data + data)
            if pending.start == 0 and pending.data.startswith(codecs.BOM_UTF8):
                pending = pending.after(len(codecs.BOM_UTF8))
            while pending.data and (end := find_end(pending)):
                yield _validate_utf8(pending._replace(data=pending.data[:end]))
                pending = pending.after(end)
            if len(pending.data) > _MAX_RECORD_BYTES or (is_at_end and pending.data):
                raise pending.error(
                    0, "this row does not end; close its quote, or split it if it is that long"
                )

    def read_again(self, stretches: list[Stretch]) -> Iterator[bytes]:
        """Yield the text of chunks that the scan has found. They must be in the file's order."""
        if self.is_seekable:
            for stretch in stretches:
                stop = min(stretch.stop, self._file.size)  # `chunks` may have added a line break
                yield _end_with_line_break(read_checked(self._file, stretch.start, stop))
            return

        reads = self._read_as_utf8()
        buffer = b""
        buffer_start = 0
        for stretch in stretches:
            start = stretch.start - buffer_start
            stop = stretch.stop - buffer_start
            while len(buffer) < stop and (data := next(reads, None)):
                buffer += data
            yield _end_with_line_break(buffer[start:stop])
            buffer = buffer[stop:]
            buffer_start = stretch.stop

    def _read_as_utf8(self) -> Iterator[bytes]:
        """Yield the text from its start, cut without regard to lines. No item is empty."""
        name = self._file.name
        raw = FileStream(self._file)
        buffered = io.BufferedReader(raw, max(CHUNK_BYTES, SIGNATURE_BYTES))
        is_compressed = False
        try:
            stream = open_decompressed(buffered, name)
            is_compressed = stream is not buffered
            head = stream.read(CHUNK_BYTES)
            _refuse_other_formats(head, name)
            encoding = _encoding_by_byte_order_mark(head) or self._encoding
            self.is_seekable = encoding == "utf-8" and not is_compressed

            later_reads = iter(partial(stream.read, CHUNK_BYTES), b"")
            reads: Iterable[bytes] = chain([head], later_reads)
            if encoding != "utf-8":
                reads = map(str.encode, codecs.iterdecode(reads, encoding))
            for data in filter(None, reads):
                self.bytes_read = raw.tell()
                yield data
        except UnicodeError as error:
            raise DataError(f"{name} cannot be decoded ({error}); {_ENCODING_REMEDY}") from None
        except Exception as error:
            if not (is_compressed and is_damage(error)):
                raise
            raise UnreadableError(
                f"{name} is truncated or damaged ({one_line(error)}); restore it or leave it out"
            ) from None


def last_line_end(chunk: TextChunk) -> int:
    """Return the offset after the last line break, or 0 if there is none.

    A carriage return at the very end does not count, since it may be half of a CRLF.
    """
    return max(chunk.data.rfind(b"\n"), chunk.data.rfind(b"\r", 0, -1)) + 1


def _count_line_breaks(data: bytes) -> int:
    count = data.count(b"\n")
    if b"\r" in data:
        count += data.count(b"\r") - data.count(b"\r\n")
    return count


def _end_with_line_break(data: bytes) -> bytes:
    return data if data.endswith((b"\n", b"\r")) else data + b"\n"


def _refuse_other_formats(head: bytes, file_name: str) -> None:
    for signature, cause in _WRONG_FORMAT_SIGNATURES.items():
        if head.startswith(signature):
            raise UnreadableError(f"{file_name} {cause}")


def _encoding_by_byte_order_mark(head: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    return None


def _validate_utf8(chunk: TextChunk) -> TextChunk:
    """Return the chunk, or raise an error if its text is in another encoding."""
    try:
        chunk.data.decode()
    except UnicodeDecodeError as error:
        byte = chunk.data[error.start]
        raise chunk.error(error.start, f"byte {byte:#x} is not UTF-8; {_ENCODING_REMEDY}") from None
    if chunk.first_line == 1 and b"\0" in chunk.data[:4]:
        raise chunk.error(0, f"it has zero bytes, as UTF-16 does; {_ENCODING_REMEDY}")
    return chunk
