"""Decodes damaged files with an unreadable page after every buffer, so that an overrun is a crash.

python -m tests.guard_pages CASES SEED
"""

import ctypes
import mmap
import os
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from gpuloader import DataError, Dataset
from gpuloader._kernels import compiled_kernels
from gpuloader._kernels.parquet import footer
from gpuloader._kernels.parquet.records import SLACK
from gpuloader._sources.parquet.decoder import chunks, memory
from gpuloader._sources.parquet.decoder.dictionaries import KeptDictionaries
from gpuloader._sources.parquet.decoder.plan import DecodePlan, FallBackToArrow, IdMap
from gpuloader._sources.parquet.decoder.slices import SliceDecoder
from gpuloader._sources.storage.file import File
from tests.parquet_files import random_table, write_in_any_way

CASES_FOR_A_FILE = 200
ROWS = 60
MOST_BYTES = 1 << 32


class GuardedMemory:
    """Stands in for the decoder's `memory`. Mappings are used again once a case is over."""

    def __init__(self):
        self._free, self._used = defaultdict(list), []
        self._decompress = memory.decompress

    def install(self):
        for name in ("one_buffer", "records", "many_buffers", "joint_buffers", "decompress"):
            setattr(memory, name, getattr(self, name))

    def exactly(self, size):
        if size > MOST_BYTES:
            raise MemoryError
        room = max(1 << size.bit_length(), mmap.PAGESIZE)
        if not self._free[room]:
            region = pa.py_buffer(mmap.mmap(-1, room + mmap.PAGESIZE, mmap.MAP_PRIVATE))
            guard = ctypes.c_void_p(region.address + room), ctypes.c_size_t(mmap.PAGESIZE)
            assert ctypes.CDLL(None).mprotect(*guard, 0) == 0
            self._free[room].append(region)
        self._used.append((room, self._free[room].pop()))
        return pa.py_buffer(np.frombuffer(self._used[-1][1], np.uint8)[room - size : room])

    def reset(self):
        for room, region in self._used:
            if room <= 1 << 20:
                self._free[room].append(region)
        self._used.clear()

    def one_buffer(self, size):
        return self.exactly(size + -size % 8 + SLACK)

    def records(self, count, dtype):
        return np.ndarray(count, dtype, self.exactly(count * np.dtype(dtype).itemsize))

    def many_buffers(self, sizes, _arenas=None):
        buffers = [self.one_buffer(size) for size in sizes.tolist()]
        return np.array([buffer.address for buffer in buffers], np.int64), np.fromiter(
            buffers, object
        )

    joint_buffers = many_buffers

    def decompress(self, *arguments):
        body = self._decompress(*arguments)
        guarded = self.exactly(body.size)
        np.frombuffer(guarded, np.uint8)[:] = np.frombuffer(body, np.uint8)
        return guarded


def damaged(rng, data, start, stop):
    """With a few bytes changed: by a bit, at random, or to what makes a number large or small."""
    data = bytearray(data)
    for at in rng.integers(start, stop, rng.choice([1, 1, 2, 5])).tolist():
        kind = rng.integers(4)
        if kind == 0:
            data[at] ^= 1 << rng.integers(8)
        elif kind == 1:
            data[at] = rng.integers(256)
        elif kind == 2:
            data[at] = (data[at] + rng.choice([-2, -1, 1, 2])) % 256
        else:
            count = min(rng.integers(1, 6), stop - at)
            data[at : at + count] = bytes([rng.choice([0, 0x7F, 0xFF])]) * count
    return bytes(data)


def tables_of(rng, plan, file, borders, page_table):
    """By a cursor, or through a table of pages: a new one, or one from before the damage."""
    way = rng.integers(4)
    if way < 2:
        row_groups = [chunks.RowGroupBytes(file, 0, None)]
        decoder = chunks.ChunkDecoder(compiled_kernels(), plan, row_groups)
        for start, stop in pairwise(borders):
            yield decoder.decode([start], [stop], goes_on=stop < borders[-1])
        return
    decoder = SliceDecoder(compiled_kernels(), plan, file, 0)
    page_table = decoder.page_table() if way == 2 or page_table is None else page_table
    dictionaries = KeptDictionaries(len(plan.selected)) if rng.integers(2) else None
    for _ in range(2 if dictionaries else 1):
        count = min(6, file.rows[0] + 1) // 2 * 2
        ends = np.sort(rng.choice(file.rows[0] + 1, count, replace=False)).tolist()
        yield decoder.decode_slices(page_table, ends[::2], ends[1::2], dictionaries)


def page_table_of(reader):
    plan, file = DecodePlan(reader._selected, {}), reader.source.files[0]
    with suppress(FallBackToArrow):
        if not plan.leaves_in(file.layout).reasons:
            return SliceDecoder(compiled_kernels(), plan, file, 0).page_table()
    return None


def decode(rng, reader, page_table=None):
    """Whole or in slices, as values or as ids. Whatever is decoded must be a sound table."""
    ids = IdMap(lambda entries: np.arange(len(entries)), may_fail=True)
    coded = [column.batch_name for column in reader._selected if column.field.dtype.kind in "biuO"]
    plan = DecodePlan(reader._selected, dict.fromkeys(coded, ids) if rng.integers(3) == 0 else {})
    file = reader.source.files[0]
    if not file.rows or not 0 < file.rows[0] <= 2 * ROWS or plan.leaves_in(file.layout).reasons:
        return "left to Arrow"
    borders = (
        [0, file.rows[0]]
        if rng.integers(2)
        else sorted({file.rows[0], *rng.integers(0, file.rows[0], 2).tolist()})
    )
    try:
        for table in tables_of(rng, plan, file, borders, page_table):
            for column in table.values():
                assert len(column) == table.num_rows
                while hasattr(column, "offsets"):
                    offsets, column = column.offsets, column.values
                    assert (
                        offsets[0] == 0
                        and offsets[-1] == len(column)
                        and (offsets[1:] >= offsets[:-1]).all()
                    )
                if isinstance(column, pa.Array):
                    column.validate(full=True)
    except (FallBackToArrow, MemoryError):
        return "left to Arrow"
    return "decoded"


def walk(guarded, tail):
    """The compiled walk must stay in its arrays, and agree with Python, which checks indices."""
    outcomes = []
    for is_compiled in (True, False):
        file, rows, found = (
            guarded.records(size, np.int64)
            for size in (footer.FILE_FIELDS, 1, 2 * len(footer.CHUNK_FIELDS))
        )
        stack = [guarded.records(footer.MAX_DEPTH, np.int64) for _ in range(3)]
        for array in (file, rows, found, *stack):
            array[:] = 0
        data = guarded.records(len(tail), np.int8)
        data[:] = np.frombuffer(tail, np.int8)
        outputs = file, rows, found.reshape(-1, 1, 2)
        if is_compiled:
            outcome = compiled_kernels().walk_footer(data, *stack, *outputs)
        else:
            outcome = footer.walk_footer(
                data.tolist(), *(each.tolist() for each in stack), *outputs
            )
        outcomes.append([outcome, *(each.tolist() for each in outputs)])
    assert outcomes[0] == outcomes[1]


def run(cases, seed, folder):
    os.environ["GPULOADER_KERNELS"] = "always"
    guarded, counts, path = GuardedMemory(), Counter(), Path(folder, "x.parquet")
    guarded.install()
    File.require_unchanged = lambda _: None  # pages are damaged under an open dataset
    for number in range(-(-cases // CASES_FOR_A_FILE)):
        rng = np.random.default_rng([seed, number])
        table = random_table(rng, ROWS, columns=1)
        # With checksums or compression, little damage would reach the values.
        plain = {"write_page_checksum": False} | ({"compression": "none"} if number % 2 else {})
        sound = write_in_any_way(
            rng, table, path, store_schema=number % 3 > 0, **plain if number % 9 else {}
        ).read_bytes()
        footer_start = len(sound) - 8 - int.from_bytes(sound[-8:-4], "little")
        options = {"fill_null": 1, "null_masks": bool(rng.integers(2))}
        reader, chunks.SPARE_BYTES = (
            Dataset(path, **options)._reader,
            int(rng.choice([16, 1 << 16])),
        )
        page_table = page_table_of(reader)
        with open(path, "r+b", 0) as file:
            for case in range(CASES_FOR_A_FILE):
                guarded.reset()
                if case % 10:
                    os.pwrite(file.fileno(), damaged(rng, sound, 4, footer_start), 0)
                    counts[f"pages {decode(rng, reader, page_table)}"] += 1
                    continue
                os.pwrite(
                    file.fileno(), data := damaged(rng, sound, footer_start, len(sound) - 8), 0
                )
                walk(guarded, data[footer_start:])
                try:
                    counts[f"footers {decode(rng, Dataset(path, **options)._reader)}"] += 1
                except (DataError, ValueError):
                    counts["footers refused"] += 1
    return counts


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(dict(sorted(run(int(sys.argv[1]), int(sys.argv[2]), folder).items())))
