"""Reading compressed text files.

A file's first bytes tell its codec. Brotli has no signature, so it is known by its suffix.
"""

from __future__ import annotations

import gzip
import io
import re
import zlib
from typing import Any

import pyarrow as pa

from gpuloader._base.errors import UnreadableError

# Unsupported codecs are listed too, so that such a file is refused and not overlooked.
COMPRESSED_SUFFIX = r"(\.(gz|gzip|bz2|zstd?|lz4|br|brotli|snappy|xz|zip))"
SIGNATURE_BYTES = 10
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",  # a first block, or the end of an empty stream
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",  # pzstd begins with a frame to skip
    "lz4": rb"\x04\x22\x4d\x18",
}
_UNSUPPORTED_SIGNATURES = (b"\xfd7zXZ", b"\xff\x06\0\0sNaPpY")  # xz, and framed snappy


def open_decompressed(stream: io.BufferedReader[Any], name: str) -> Any:
    """Return a stream of the decompressed bytes, or `stream` itself if it is not compressed."""
    head = stream.peek()[:SIGNATURE_BYTES]
    for codec, signature in _SIGNATURES.items():
        if re.match(signature, head):
            if codec == "gzip":  # unlike Arrow, Python allows zeros after the last member
                return gzip.GzipFile(fileobj=stream)
            return pa.CompressedInputStream(stream, codec)
    if name.lower().endswith((".br", ".brotli")):
        return pa.CompressedInputStream(stream, "brotli")
    if head.startswith(_UNSUPPORTED_SIGNATURES) or name.lower().endswith(".snappy"):
        raise UnreadableError(
            f"{name} is compressed, but not with gzip, zstd, bzip2, LZ4 or Brotli; unpack it"
        )
    return stream


def is_damage(error: Exception) -> bool:
    """Tell whether a codec raised `error`. Arrow's codecs raise a plain OSError with no errno."""
    is_from_arrow = type(error) is OSError and error.errno is None
    return is_from_arrow or isinstance(error, EOFError | zlib.error | gzip.BadGzipFile)
