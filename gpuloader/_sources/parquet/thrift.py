"""The numbers that a Parquet footer has for each column of each row group.

pyarrow's accessors will not do: they abort the process on an encrypted column or on statistics
that contradict the schema, hide the counts of null items and of decoded text, and are slow for
wide files. The footer is in Thrift's compact protocol, and `parquet.thrift` numbers its fields.
"""

from __future__ import annotations

import numpy as np

from gpuloader._kernels.compiler import kernel
from gpuloader._sources.parquet.footers import CONTRADICTORY, ENCRYPTED, Chunks
from gpuloader._table import Array


def _path(*fields: int) -> int:
    return sum(field << 5 * place for place, field in enumerate(reversed(fields)))


_ENCRYPTION, _GROUP, _ROWS, _CHUNK = _path(8), _path(4), _path(4, 3), _path(4, 1)
_LEVEL_COUNTS = _path(4, 1, 3, 16, 3)
_IN_COLUMN_METADATA = {
    "codec": (4,),
    "values": (5,),
    "uncompressed": (6,),
    "compressed": (7,),
    "data_page": (9,),
    "dictionary_page": (11,),
    "nulls": (12, 3),
    "max_length": (12, 5),
    "min_length": (12, 6),
    "text_bytes": (16, 1),
    "null_items": (16, 3),  # of the counts by definition level, the last but one
}
_WANTED = np.array([_path(4, 1, 3, *fields) for fields in _IN_COLUMN_METADATA.values()])
_BYTE, _DOUBLE, _BINARY, _LIST, _SET, _STRUCT = 3, 7, 8, 9, 10, 12
_MAX_DEPTH = 12
_OK, _ENCRYPTED, _MALFORMED = range(3)


def read_chunks(footer: bytes, groups: int, columns: int, chosen: Array) -> tuple[Array, Chunks]:
    """The rows of each row group, and the chunks of the `chosen` columns."""
    slots = np.full(columns, -1)
    slots[chosen] = np.arange(len(chosen))
    rows, table = (
        np.zeros(groups, np.int64),
        np.zeros((len(_WANTED), groups, len(chosen)), np.int64),
    )
    # Signed, since numba makes a float of what mixes signed and unsigned integers.
    data, stack = np.frombuffer(footer, np.int8), np.zeros((3, _MAX_DEPTH), np.int64)
    outcome = _walk(data, _WANTED, slots, *stack, rows, table)
    if outcome != _OK:
        raise ValueError(ENCRYPTED if outcome == _ENCRYPTED else CONTRADICTORY)
    found = dict(zip(_IN_COLUMN_METADATA, table, strict=True))
    page, dictionary = found["data_page"], found["dictionary_page"]
    start = np.where((dictionary > 0) & ((dictionary < page) | (page == 0)), dictionary, page)
    # Few writers count text, and a dictionary hides its size: two values then stand for the rest.
    guess = (found["min_length"] + found["max_length"]) // 2 * (found["values"] - found["nulls"])
    text = np.where(
        found["text_bytes"], found["text_bytes"], np.maximum(guess, found["uncompressed"])
    )
    kept = [found["codec"], start, start + found["compressed"], found["values"], found["nulls"]]
    return rows, Chunks(*np.array([*kept, found["null_items"], text]))


@kernel
def _varint(data: Array, at: int) -> tuple[int, int]:
    """The number, and where the next thing starts: past the end if the data runs out."""
    number = 0
    for shift in range(0, 70, 7):
        if at >= len(data):
            break
        number |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] >= 0:
            return number, at
    return 0, len(data) + 1


@kernel
def _walk(
    data: Array,
    wanted: Array,
    slots: Array,
    paths: Array,
    marks: Array,
    kinds: Array,
    rows: Array,
    table: Array,
) -> int:
    """For each open struct, `marks` has its latest field; for a list, how many `kinds` are left."""
    at, depth, group, column, earlier = 0, 0, -1, len(slots) - 1, 0
    while depth >= 0:
        if at + 1 >= len(data) or depth + 1 == len(paths):
            return _MALFORMED
        path, kind = paths[depth], kinds[depth]
        if kind:
            marks[depth] -= 1
        else:
            kind, step, at = data[at] & 15, data[at] >> 4 & 15, at + 1
            marks[depth] += step
            if kind and not step:
                zigzag, at = _varint(data, at)
                marks[depth] = zigzag >> 1
            path = path << 5 | min(max(marks[depth], 1), 31)
        if not kind or (kinds[depth] and marks[depth] < 0):
            depth -= 1
            continue

        number = 0
        if kind > _BINARY:
            depth, earlier = depth + 1, 0
            paths[depth], marks[depth], kinds[depth] = path, 0, 0
        if kind == _STRUCT:
            if path == _ENCRYPTION:
                return _ENCRYPTED
            if path == _GROUP and column == len(slots) - 1:
                group, column = group + 1, -1
            elif path == _CHUNK:
                column += 1
            if group >= len(rows) or column >= len(slots):
                return _MALFORMED
        elif kind > _SET or at >= len(data):
            return _MALFORMED
        elif kind >= _LIST:
            # In a list, a bool takes a byte.
            kinds[depth], marks[depth], at = max(data[at] & 15, _BYTE), data[at] >> 4 & 15, at + 1
            if marks[depth] == 15:
                marks[depth], at = _varint(data, at)
        elif kind == _BINARY:
            number, at = _varint(data, at)
            at += number if 0 <= number < len(data) else len(data)
        elif _BYTE < kind < _DOUBLE:
            zigzag, at = _varint(data, at)
            number = (zigzag >> 1) ^ -(zigzag & 1)
        elif kind >= _BYTE:
            at += 1 if kind == _BYTE else 8

        if path == _LEVEL_COUNTS:
            number, earlier = earlier, number
        if path == _ROWS and group >= 0:
            rows[group] = number
        elif column >= 0 and group >= 0 and slots[column] >= 0:
            for index in range(len(wanted)):
                if wanted[index] == path:
                    table[index, group, slots[column]] = number
    return _OK if group == len(rows) - 1 and column == len(slots) - 1 else _MALFORMED
