"""Damaged, changed and oversized files give errors that name them, and never crash."""

import base64
import gzip
import os

import numpy as np
import pyarrow as pa
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._base import limits
from gpuloader.formats import Csv
from tests.helpers import column_of, run_script, write

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("b.parquet", lambda data: data[:-1], "truncated"),
        ("000001_0", lambda data: data[: len(data) // 2], "truncated"),
        ("b.parquet", lambda data: data[:6], "truncated"),
        ("b.parquet", lambda data: b"", "it is empty"),
        ("b.parquet", lambda data: LFS_POINTER, "git lfs pull"),
        ("000001_0", lambda data: LFS_POINTER, "git lfs pull"),
        ("b.PQ", lambda data: b"id,x\n1,2\n" * 9, "neither begins nor ends"),
        ("b.parquet", lambda data: b"PAR1" + bytes(40) + b"PAR1", "rewrite it"),
        ("b.parquet", lambda data: data[:-8] + b"\xff\xff\xff\x7fPAR1", "truncated"),
    ],
)
def test_a_part_that_is_not_parquet_is_named_with_its_cause(tmp_path, name, damage, cause):
    intact = write(tmp_path / "a.parquet", {"id": [1]}).read_bytes()
    (tmp_path / name).write_bytes(damage(intact))
    one_line = rf"^[^\n]*{name} is not a readable [^\n]*{cause}[^\n]*$"
    with pytest.raises(DataError, match=one_line):
        Dataset(tmp_path)


@pytest.mark.parametrize("name", ["clicks.inter", "part-00000", "clicks.dat.gz"])
def test_text_under_another_suffix_is_pointed_to_the_formats(tmp_path, name):
    text = b"id\titem\n1\t2\n"
    path = tmp_path / name
    path.write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    for source, kind in [(path, DataError), (tmp_path, OSError), (tmp_path / "*", OSError)]:
        with pytest.raises(kind, match=rf"{name}.*gpuloader\.formats") as caught:
            Dataset(source)
        assert "Parquet" not in str(caught.value)
        assert column_of(Loader(Csv(source), 1)) == [1]


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_an_encrypted_file_is_refused(tmp_path, plaintext_footer):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, master_key):
            return base64.b64encode(key)

    settings = encryption.EncryptionConfiguration(
        "footer", column_keys={"key": ["secret"]}, plaintext_footer=plaintext_footer
    )
    properties = encryption.CryptoFactory(lambda _: Keys()).file_encryption_properties(
        encryption.KmsConnectionConfig(), settings
    )
    write(tmp_path / "x.parquet", {"id": [1], "secret": [2]}, encryption_properties=properties)
    with pytest.raises(DataError, match=r"x.parquet .* it is encrypted"):
        Dataset(tmp_path)


@pytest.mark.parametrize("buffer_bytes", [20_000, 1 << 30])
def test_a_flipped_bit_fails_its_page_checksum(device, tmp_path, buffer_bytes):
    options = {"write_page_checksum": True, "compression": "none", "use_dictionary": False}
    path = write(tmp_path / "x.parquet", {"ok": range(900), "id": range(7000, 7900)}, **options)
    data = bytearray(path.read_bytes())
    data[data.index((7500).to_bytes(8, "little"))] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match=r"x.parquet: column 'id' of row group 0 .*checksum"):
        list(Loader(path, 100, buffer_bytes=buffer_bytes))


@pytest.mark.parametrize("row_group_size", [100, 10_000])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (os.remove, "was removed"),
        (lambda path: os.truncate(path, 100), "has changed"),
        (lambda path: write(path, {"id": range(1, 10_001)}), "has changed"),
    ],
)
def test_a_file_changed_or_removed_mid_epoch_is_an_error(
    device, tmp_path, change, cause, row_group_size
):
    path = write(tmp_path / "x.parquet", {"id": range(10_000)}, row_group_size=row_group_size)
    os.utime(path, (0, 0))  # so that a rewrite changes its time, however soon that comes
    seen = []
    with pytest.raises(DataError, match=f"x.parquet {cause}"):
        for batch in Loader(path, 100, buffer_bytes=20_000):
            if not seen:
                change(path)
            seen += batch["id"].tolist()
    assert seen == list(range(len(seen)))


def test_no_damage_to_a_footer_crashes_or_escapes_as_another_error(tmp_path):
    """It runs in a process of its own, since pyarrow aborts on some damage."""
    script = """
        import random, sys, pathlib
        from gpuloader import DataError, Dataset, Loader
        from tests.helpers import write

        columns = {"id": range(9), "l": [[1, 2]] * 9, "s": [{"t": "text"}] * 9}
        path = write(pathlib.Path(sys.argv[1]), columns, store_schema=False)
        intact = path.read_bytes()
        # A file ends with its footer, the footer's length and "PAR1".
        footer_start = len(intact) - 8 - int.from_bytes(intact[-8:-4], "little")
        rng = random.Random(0)
        refused = 0
        for position in range(footer_start, len(intact)):
            one_bit_flipped = intact[position] ^ (1 << rng.randrange(8))
            for byte in (one_bit_flipped, rng.randrange(256)):
                path.write_bytes(intact[:position] + bytes([byte]) + intact[position + 1 :])
                try:
                    assert sum(batch.num_rows for batch in Loader(path, 4, threads=1)) == 9
                except DataError as error:
                    assert path.name in str(error), error
                    refused += 1
        print(refused)
    """
    result = run_script(script, tmp_path / "x.parquet")
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 200


def test_no_damage_to_a_footer_crashes_a_filter(tmp_path):
    script = """
        import sys, pathlib, pyarrow.compute as pc
        from gpuloader import DataError, Dataset
        from tests.helpers import write

        path = write(pathlib.Path(sys.argv[1]), {"id": range(100)}, store_schema=False)
        intact = path.read_bytes()
        # A file ends with its footer, the footer's length and "PAR1".
        footer_start = len(intact) - 8 - int.from_bytes(intact[-8:-4], "little")
        refused = 0
        for position in range(footer_start, len(intact)):
            for flipped_bits in (0b010, 0b100, 0b110):
                byte = intact[position] ^ flipped_bits
                path.write_bytes(intact[:position] + bytes([byte]) + intact[position + 1 :])
                try:
                    Dataset(path, filter=pc.field("id") > 5)
                except DataError as error:
                    assert path.name in str(error), error
                    refused += 1
                except (KeyError, ValueError) as error:  # the column's name or type has changed
                    assert "filter" in str(error), error
        print(refused)
    """
    result = run_script(script, tmp_path / "x.parquet")
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 100


def test_any_damage_to_an_arrow_stream_is_a_data_error(tmp_path):
    script = """
        import sys, pathlib, pyarrow as pa
        from gpuloader import DataError, Loader

        path = pathlib.Path(sys.argv[1])
        table = pa.table({"a": range(9), "l": [[1]] * 9})
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
        intact = path.read_bytes()
        refused = 0
        for position in range(len(intact)):
            path.write_bytes(intact[:position] + bytes([255]) + intact[position + 1 :])
            try:
                list(Loader(path, 9, threads=1))
            except DataError as error:
                assert path.name in str(error), error
                refused += 1
        print(refused)
    """
    result = run_script(script, tmp_path / "x.arrows")
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 100


def nested_lists(depth):
    """Return a column whose one row is a number inside `depth` lists."""
    value = 1
    for _ in range(depth):
        value = [value]
    return [value]


def test_a_column_nested_beyond_the_limit_is_refused(tmp_path):
    deepest = nested_lists(limits.MAX_NESTING)
    assert column_of(Loader(write(tmp_path / "x.parquet", {"id": deepest}), 1)) == deepest
    path = write(tmp_path / "x.parquet", {"id": [1], "x": nested_lists(limits.MAX_NESTING + 1)})
    with pytest.raises(DataError, match=r"x.parquet: column 'x' is nested more than 32 deep"):
        Dataset(path)
    assert len(Dataset(path, columns="id")) == 1


def test_more_columns_than_the_limit_are_refused():
    table = pa.table([pa.array([1])] * 100_001, [f"c{i}" for i in range(100_001)])
    with pytest.raises(DataError, match=r"100,001 columns .* limit of 100,000.*columns="):
        Dataset(table)


def test_a_row_over_the_limit_is_refused_from_metadata():
    items = pa.ListArray.from_arrays([0, 2**28], pa.nulls(2**28))
    with pytest.raises(DataError, match=r"a row takes 2,147,483,656 bytes, over the limit"):
        Dataset({"x": items})


@pytest.mark.parametrize("huge", [np.zeros(200), ["a" * 1600]], ids=["numbers", "text"])
def test_one_oversized_row_among_many_is_refused_when_read(tmp_path, monkeypatch, huge):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 1000)
    empty = huge[:0]
    path = write(tmp_path / "x.parquet", {"id": range(900), "x": [empty] * 899 + [huge]})
    with pytest.raises(DataError, match=r"x.parquet: a row takes 1,608 bytes, .* column 'x'"):
        list(Loader(path, 10))


def test_a_schema_with_an_empty_group_is_refused(tmp_path):
    """The group loses its one field to the root, and would shift every later column by one."""
    path = write(tmp_path / "x.parquet", {"s": [{"a": 1}], "b": [2]}, store_schema=False)
    # In Thrift, each name is followed by twice the number of its children.
    damaged = path.read_bytes().replace(b"\x06schema\x15\x04", b"\x06schema\x15\x06")
    path.write_bytes(damaged.replace(b"\x01s\x15\x02", b"\x01s\x15\x00"))
    with pytest.raises(DataError, match=r"x\.parquet is not a readable.*3 leaves.*2 columns"):
        Dataset(path)
