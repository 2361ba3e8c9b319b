"""Decodes damaged files with an unreadable page after every buffer, so that an overrun is a crash.

python -m tests.guard_pages CASES SEED
"""

import ctypes
import math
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
from gpuloader._kernels.parquet.records import SLACK_BYTES
from gpuloader._sources.parquet.decoder import chunks, memory
from gpuloader._sources.parquet.decoder.dictionaries import KeptDictionaries
from gpuloader._sources.parquet.decoder.plan import DecodePlan, FallBackToArrow, IdMap
from gpuloader._sources.parquet.decoder.reading import RowGroupInput
from gpuloader._sources.parquet.decoder.slices import SliceDecoder
from gpuloader._sources.storage.file import File
from tests.parquet_files import random_table, write_in_any_way

CASES_PER_FILE = 200
ROWS = 60
MAX_BUFFER_BYTES = 1 << 32
MAX_REUSED_BYTES = 1 << 20
PROT_NONE = 0
MAGIC_BYTES = 4  # at each end of a file
TRAILER_BYTES = 8  # the footer's length and the magic


class GuardedMemory:
    """A stand-in for the decoder's `memory`. Mappings are used again once a case is over."""

    def __init__(self):
        self._free_regions = defaultdict(list)  # by capacity
        self._used_regions = []
        self._decompress = memory.decompress

    def install(self):
        memory.allocate_buffer = self.allocate_buffer
        memory.allocate_records = self.allocate_records
        memory.allocate_in_arenas = self.allocate_separately
        memory.allocate_jointly = self.allocate_separately
        memory.decompress = self.decompress

    def allocate_exactly(self, size):
        """Return a buffer that ends where an unreadable page begins."""
        if size > MAX_BUFFER_BYTES:
            raise MemoryError
        capacity = max(1 << size.bit_length(), mmap.PAGESIZE)
        free_regions = self._free_regions[capacity]
        region = free_regions.pop() if free_regions else map_with_guard_page(capacity)
        self._used_regions.append((capacity, region))
        return pa.py_buffer(np.frombuffer(region, np.uint8)[capacity - size : capacity])

    def reset(self):
        """Take back the memory of the case that is over."""
        for capacity, region in self._used_regions:
            if capacity <= MAX_REUSED_BYTES:
                self._free_regions[capacity].append(region)
        self._used_regions.clear()

    def allocate_buffer(self, size):
        alignment_bytes = -size % 8
        return self.allocate_exactly(size + alignment_bytes + SLACK_BYTES)

    def allocate_records(self, count, dtype):
        return np.ndarray(count, dtype, self.allocate_exactly(count * np.dtype(dtype).itemsize))

    def allocate_separately(self, sizes, _arenas=None):
        buffers = [self.allocate_buffer(size) for size in sizes.tolist()]
        addresses = np.array([buffer.address for buffer in buffers], np.int64)
        return addresses, np.fromiter(buffers, object)

    def decompress(self, *arguments):
        body = self._decompress(*arguments)
        guarded = self.allocate_exactly(body.size)
        np.frombuffer(guarded, np.uint8)[:] = np.frombuffer(body, np.uint8)
        return guarded


def map_with_guard_page(capacity):
    """Return new memory in which an unreadable page follows `capacity` bytes."""
    region = pa.py_buffer(mmap.mmap(-1, capacity + mmap.PAGESIZE, mmap.MAP_PRIVATE))
    guard_page = ctypes.c_void_p(region.address + capacity)
    assert ctypes.CDLL(None).mprotect(guard_page, ctypes.c_size_t(mmap.PAGESIZE), PROT_NONE) == 0
    return region


def find_footer(data):
    """Return the offsets at which the footer starts and stops in a file's bytes."""
    stop = len(data) - TRAILER_BYTES
    length = int.from_bytes(data[stop:-MAGIC_BYTES], "little")
    return stop - length, stop


def damage(rng, data, start, stop):
    """Return a copy of `data` with a few bytes between `start` and `stop` changed."""
    data = bytearray(data)
    for position in rng.integers(start, stop, rng.choice([1, 1, 2, 5])).tolist():
        kind = rng.integers(4)
        if kind == 0:
            data[position] ^= 1 << rng.integers(8)
        elif kind == 1:
            data[position] = rng.integers(256)
        elif kind == 2:
            data[position] = (data[position] + rng.choice([-2, -1, 1, 2])) % 256
        else:  # makes a number very large or very small
            count = min(rng.integers(1, 6), stop - position)
            data[position : position + count] = bytes([rng.choice([0, 0x7F, 0xFF])]) * count
    return bytes(data)


def decode_tables(rng, plan, file, bounds, page_table):
    """Yield tables, by a cursor or through a page table, which may be from before the damage."""
    method = rng.choice(["cursor", "cursor", "new page table", "old page table"])
    if method == "cursor":
        decoder = chunks.ChunkDecoder(compiled_kernels(), plan, [RowGroupInput(file, 0, None)])
        for start, stop in pairwise(bounds):
            yield decoder.decode([start], [stop], more_may_follow=stop < bounds[-1])
        return

    decoder = SliceDecoder(compiled_kernels(), plan, file, 0)
    if method == "new page table" or page_table is None:
        page_table = decoder.page_table()
    dictionaries = KeptDictionaries(len(plan.selected)) if rng.integers(2) else None
    num_bounds = file.rows[0] + 1
    num_slices = min(3, num_bounds // 2)
    num_reads = 2 if dictionaries else 1  # the second uses the dictionaries that the first kept
    for _ in range(num_reads):
        ends = np.sort(rng.choice(num_bounds, 2 * num_slices, replace=False)).tolist()
        yield decoder.decode_slices(page_table, ends[::2], ends[1::2], dictionaries)


def page_table_of(reader):
    """Return where the pages of the first row group lie, or None if Arrow must read it."""
    plan = DecodePlan(reader._selected, {})
    file = reader.source.files[0]
    with suppress(FallBackToArrow):
        if not plan.leaves_in(file.layout).reasons:
            return SliceDecoder(compiled_kernels(), plan, file, 0).page_table()
    return None


def random_plan(rng, selected):
    """Return a plan for the columns' values or, one time in three, for their ids."""
    if rng.integers(3):
        return DecodePlan(selected, {})
    id_map = IdMap(lambda entries: np.arange(len(entries)), may_fail=True)
    names = [column.batch_name for column in selected if column.field.dtype.kind in "biuO"]
    return DecodePlan(selected, dict.fromkeys(names, id_map))


def assert_valid(table):
    """Check the lengths, offsets and text of every column."""
    for column in table.values():
        assert len(column) == table.num_rows
        while hasattr(column, "offsets"):
            offsets = column.offsets
            column = column.values
            assert offsets[0] == 0
            assert offsets[-1] == len(column)
            assert (offsets[1:] >= offsets[:-1]).all()
        if isinstance(column, pa.Array):
            column.validate(full=True)


def decode(rng, reader, page_table=None):
    """Decode the first row group, whole or in slices, check the tables, and return the outcome."""
    plan = random_plan(rng, reader._selected)
    file = reader.source.files[0]
    num_rows = file.rows[0] if file.rows else 0
    if not 0 < num_rows <= 2 * ROWS or plan.leaves_in(file.layout).reasons:
        return "left to Arrow"
    if rng.integers(2):
        bounds = [0, num_rows]
    else:
        bounds = sorted({num_rows, *rng.integers(0, num_rows, 2).tolist()})
    try:
        for table in decode_tables(rng, plan, file, bounds, page_table):
            assert_valid(table)
    except (FallBackToArrow, MemoryError):
        return "left to Arrow"
    return "decoded"


def walk_footer(guarded, tail, is_compiled):
    """Return the outcome and the outputs of a walk that has room for two columns of a row group."""

    def zeros(count):
        array = guarded.allocate_records(count, np.int64)
        array[:] = 0
        return array

    file = zeros(footer.FILE_FIELDS)
    rows = zeros(1)
    chunk_fields = zeros(2 * len(footer.CHUNK_FIELDS)).reshape(-1, 1, 2)
    stack = [zeros(footer.MAX_DEPTH) for _ in range(3)]
    data = guarded.allocate_records(len(tail), np.int8)
    data[:] = np.frombuffer(tail, np.int8)
    if is_compiled:
        outcome = compiled_kernels().walk_footer(data, *stack, file, rows, chunk_fields)
    else:
        lists = [array.tolist() for array in stack]
        outcome = footer.walk_footer(data.tolist(), *lists, file, rows, chunk_fields)
    return outcome, file.tolist(), rows.tolist(), chunk_fields.tolist()


def write_file(rng, path, file_number):
    """Write a random file of one column, and return its bytes."""
    table = random_table(rng, ROWS, columns=1)
    options = {"store_schema": file_number % 3 > 0}
    # With checksums or compression, little damage would reach the values.
    if file_number % 9:
        options["write_page_checksum"] = False
        if file_number % 2:
            options["compression"] = "none"
    return write_in_any_way(rng, table, path, **options).read_bytes()


def run(cases, seed, folder):
    """Damage pages, or one time in ten a footer, and count the outcomes."""
    os.environ["GPULOADER_KERNELS"] = "always"
    guarded = GuardedMemory()
    guarded.install()
    File.require_unchanged = lambda _: None  # pages are damaged under an open dataset
    counts = Counter()
    path = Path(folder, "x.parquet")
    for file_number in range(math.ceil(cases / CASES_PER_FILE)):
        rng = np.random.default_rng([seed, file_number])
        original = write_file(rng, path, file_number)
        footer_start, footer_stop = find_footer(original)
        options = {"fill_null": 1, "null_masks": bool(rng.integers(2))}
        reader = Dataset(path, **options)._reader
        chunks.SPARE_BYTES = int(rng.choice([16, 1 << 16]))
        page_table = page_table_of(reader)
        with open(path, "r+b", buffering=0) as file:
            for case in range(CASES_PER_FILE):
                guarded.reset()
                if case % 10:
                    os.pwrite(file.fileno(), damage(rng, original, MAGIC_BYTES, footer_start), 0)
                    outcome = decode(rng, reader, page_table)
                    counts[f"pages {outcome}"] += 1
                    continue

                damaged = damage(rng, original, footer_start, footer_stop)
                os.pwrite(file.fileno(), damaged, 0)
                # The compiled walk must stay in its arrays, and agree with Python, which checks
                # indices.
                tail = damaged[footer_start:]
                compiled = walk_footer(guarded, tail, is_compiled=True)
                assert compiled == walk_footer(guarded, tail, is_compiled=False)
                try:
                    outcome = decode(rng, Dataset(path, **options)._reader)
                except (DataError, ValueError):
                    outcome = "refused"
                counts[f"footers {outcome}"] += 1
    return counts


if __name__ == "__main__":
    cases, seed = map(int, sys.argv[1:3])
    with tempfile.TemporaryDirectory() as folder:
        counts = run(cases, seed, folder)
    print(dict(sorted(counts.items())))
