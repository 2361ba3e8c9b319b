"""Building blocks of the digests that stored states and cache keys hold. They must not change."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from gpuloader._table import Array, Schema


class UnknownInput(NamedTuple):
    """A marker among `cache_key_parts` for something that could change without our seeing it.

    A cache of such rows needs a `version`. The error that asks for one quotes `description`.
    """

    description: str


def short_digest(parts: Iterable[bytes | Array]) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of these buffers, laid end to end."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()[:16]


def column_types(schema: Schema) -> list[tuple[object, ...]]:
    """Return each column's name and type as plain values, whose repr is hashed."""
    return [
        (field.name, field.dtype.name, field.shape, field.depth, field.unit)
        for field in schema.values()
    ]
