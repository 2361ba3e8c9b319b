"""On damaged files, our decoder agrees with Arrow and stays inside its buffers."""

import ast
import contextlib
import itertools
import signal

import numpy as np
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader
from tests.guard_pages import MAGIC_BYTES, find_footer
from tests.helpers import ARROW_VERSION, column_of, run_python, run_script, write
from tests.oracle import FILL
from tests.parquet_files import NESTINGS, random_table, write_in_any_way
from tests.sources.parquet.reading import read_rows

ROWS = 40


def flip_bits(data, position, mask):
    """Return a copy of `data` with the bits of `mask` flipped in one byte."""
    damaged = bytearray(data)
    damaged[position] ^= mask
    return damaged


@pytest.mark.parametrize("size", [0, 5400, 5470, 5480, 6500, 13_003, 14_400, 100_001])
def test_checksums_catch_damage_in_pages_of_any_size(tmp_path, size):
    value = b"start" + np.random.default_rng(size).bytes(size)
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    path = write(tmp_path / "x.parquet", {"x": [value]}, write_page_checksum=True, **options)
    loader = Loader(path, 1)
    assert column_of(loader, "x") == [value]
    assert not loader.stats.fallbacks

    original = path.read_bytes()
    for position in original.index(value) + np.linspace(0, len(value) - 1, 5, dtype=int):
        path.write_bytes(flip_bits(original, position, 1))
        with pytest.raises(DataError, match="checksum"):
            list(Loader(path, 1))


def try_to_read(path, piece_rows):
    """Return the `repr` of a file's columns, or None if it is refused by name."""
    try:
        dataset = Dataset(path, fill_null=FILL, null_masks=True)
        return repr(read_rows(dataset, 0, ROWS, piece_rows))
    except DataError as error:
        assert str(path) in str(error)
        return None


@pytest.mark.skipif(ARROW_VERSION < 27, reason="earlier versions refuse other kinds of damage")
@pytest.mark.parametrize("seed", range(30))
def test_damage_gives_what_arrow_gives(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    # Arrow takes a struct's nulls from its first field, and we from each, so damage may part them.
    nestings = [nesting for nesting in NESTINGS if "struct" not in nesting and "map" not in nesting]
    table = random_table(rng, ROWS, columns=2, nestings=nestings)
    path = write_in_any_way(rng, table, tmp_path / "x.parquet", write_page_checksum=seed == 0)
    original = path.read_bytes()
    undamaged = try_to_read(path, ROWS)
    footer_start, _ = find_footer(original)
    for position in rng.integers(MAGIC_BYTES, footer_start, 60).tolist():
        path.write_bytes(flip_bits(original, position, 1 << int(rng.integers(8))))
        piece_rows = int(rng.choice([ROWS, ROWS, 7]))
        monkeypatch.setenv("GPULOADER_DECODER", "arrow")
        from_arrow = try_to_read(path, piece_rows)
        monkeypatch.delenv("GPULOADER_DECODER")
        ours = try_to_read(path, piece_rows)
        if from_arrow is None:
            # Arrow also refuses damage that changes no value, as to a page's statistics.
            assert ours in (None, undamaged), position
        else:
            assert ours == from_arrow, position


def test_damage_cannot_put_the_fields_of_a_list_out_of_step(tmp_path):
    rows = [[{"a": row, "b": row}] * (row % 4) for row in range(ROWS)]
    path = write(tmp_path / "x.parquet", {"x": rows}, compression="none", use_dictionary=False)
    original = path.read_bytes()
    page_start = pq.read_metadata(path).row_group(0).column(1).data_page_offset
    header_and_levels = range(page_start, page_start + 110)
    times_loaded = 0
    for position, mask in itertools.product(header_and_levels, (0b001, 0b110)):
        path.write_bytes(flip_bits(original, position, mask))
        with contextlib.suppress(DataError):
            (batch,) = Loader(Dataset(path, fill_null=0), ROWS)
            assert batch["x.a"].offsets.tolist() == batch["x.b"].offsets.tolist(), position
            times_loaded += 1
    assert times_loaded > 20


def test_no_damage_makes_a_kernel_leave_its_buffers():
    cases = 8000
    seed = 0
    result = run_python("-m", "tests.guard_pages", cases, seed)
    assert result.returncode == 0, result.stderr
    counts_by_outcome = ast.literal_eval(result.stdout)
    assert sum(counts_by_outcome.values()) == cases
    assert len(counts_by_outcome) == 5, counts_by_outcome
    assert min(counts_by_outcome.values()) > 5, counts_by_outcome


def test_the_guard_pages_catch_an_overrun():
    script = """
        import tempfile
        from tests import guard_pages
        from tests.parquet_files import write_in_any_way

        def write_uncompressed(rng, table, path, **_):
            return write_in_any_way(rng, table, path, compression="none")

        guard_pages.write_in_any_way = write_uncompressed
        guard_pages.SLACK_BYTES = 0  # the kernels count on this room after each buffer
        with tempfile.TemporaryDirectory() as folder:
            guard_pages.run(cases=8000, seed=0, folder=folder)
    """
    assert run_script(script).returncode in (-signal.SIGSEGV, -signal.SIGBUS)
