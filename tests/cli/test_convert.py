"""`gpuloader convert` writes Parquet from any format, and the other commands read them all."""

import json
import os
import signal
from importlib import import_module

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import write
from tests.lake_tables import delta_delete, events
from tests.sources.text.samples import NAMES, ROWS, as_json, save, save_rows

# As an attribute of its package, this name is the command and not the module.
CONVERT_MODULE = import_module("gpuloader._cli.convert")


def report_of(result):
    """Return the JSON that a command printed. It must have printed nothing else."""
    assert result.stderr == ""
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", NAMES)
def test_every_format_converts_and_is_inspected(run, tmp_path, name):
    save_rows(tmp_path / name)
    result = run("convert", name, name, "out.parquet")
    assert result == (0, "out.parquet: 240 rows in 1 row group(s)\n", "")
    assert pq.read_table("out.parquet").equals(pa.Table.from_pylist(ROWS * 2))
    original = report_of(run("inspect", "--json", name))
    converted = report_of(run("inspect", "--json", "out.parquet"))
    assert original["rows"] == 120
    assert original["columns"] == converted["columns"]


def test_profile_reads_compressed_text(run, tmp_path):
    path = save(tmp_path / "a.txt.gz", "a\nb")
    assert report_of(run("profile", "--json", path))["rows"] == 2


def test_nulls_and_nesting_are_kept(run, tmp_path):
    rows = [
        {"number": None, "struct": {"list": [1, None]}, "null": None},
        {"number": 2**63, "struct": None, "null": None},
    ]
    assert run("convert", save(tmp_path / "a.jsonl", as_json(rows)), "out.parquet").status == 0
    assert pq.read_table("out.parquet").to_pylist() == rows


def test_a_table_s_deleted_rows_are_left_out(run, tmp_path):
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(tmp_path / "table", events(0, 3000))
    delta_delete(tmp_path / "table", lambda rows: [1, *range(1000, 2500)])
    result = run("convert", "table", "out.parquet")
    assert result == (0, "out.parquet: 1,499 rows in 1 row group(s)\n", "")
    kept = [0, *range(2, 1000), *range(2500, 3000)]
    assert pq.read_table("out.parquet").to_pylist() == events(0, 3000).take(kept).to_pylist()


def test_options_choose_the_columns_and_say_how_to_parse_them(run, tmp_path):
    save(tmp_path / "a.dat", "Title\nzip;x;y\n123;1,5;0\n45;;0\n")
    flags = ["--csv", '{"skip_rows": 1, "decimal": ","}', "--text=zip"]
    assert run("convert", "a.dat", "new/out.parquet", "--columns=x,zip", *flags).status == 0
    assert pq.read_table("new/out.parquet").to_pydict() == {"x": [1.5, None], "zip": ["123", "45"]}
    result = run("convert", "a.dat", "other.parquet", "--columns=zap", *flags)
    assert "did you mean 'zip'" in result.stderr


def test_row_groups_are_sized_by_bytes(run, tmp_path, monkeypatch):
    monkeypatch.setattr(CONVERT_MODULE, "ROW_GROUP_BYTES", 240_000)
    write(tmp_path / "in" / "0.parquet", {"id": range(50_000)}, row_group_size=700)
    write(tmp_path / "in" / "1.parquet", {"id": pa.array(range(50_000, 99_000), pa.int32())})
    assert run("convert", "in", "out.parquet").status == 0
    file = pq.ParquetFile("out.parquet")
    row_groups = map(file.metadata.row_group, range(file.num_row_groups))
    row_bytes = 8
    sizes = [row_bytes * row_group.num_rows for row_group in row_groups]
    assert len(sizes) == 4
    assert all(220_000 < size < 260_000 for size in sizes[:-1])
    assert file.read()["id"].to_pylist() == list(range(99_000))


def test_nothing_is_overwritten_unless_asked(run, tmp_path):
    source = save_rows(tmp_path / "a.csv")
    out = save(tmp_path / "out.parquet", "old")
    refusal = f"error: {out} exists; pass --overwrite to replace it\n"
    assert run("convert", source, out) == (1, "", refusal)
    assert "ends in .parquet" in run("convert", source, source, "--overwrite").stderr
    assert out.read_text() == "old"
    assert run("convert", source, out, "--overwrite").status == 0
    assert pq.read_table(out).to_pylist() == ROWS


@pytest.mark.parametrize(
    ("last_value", "interruption", "message"),
    [
        pytest.param(2**53 + 1, None, "1.parquet", id="an integer that a float would round"),
        pytest.param(1, signal.SIGINT, "interrupted", id="SIGINT"),
        pytest.param(1, signal.SIGTERM, "interrupted", id="SIGTERM"),
    ],
)
def test_a_failure_midway_leaves_only_the_old_file(
    run, tmp_path, monkeypatch, last_value, interruption, message
):
    write(tmp_path / "in" / "0.parquet", {"x": [0.5] * 99})
    write(tmp_path / "in" / "1.parquet", {"x": [last_value]})
    out = save(tmp_path / "out.parquet", "old")
    write_table = pq.ParquetWriter.write_table
    listings = []

    def write_and_interrupt(*arguments):
        write_table(*arguments)
        listings.append(sorted(os.listdir()))
        if interruption:
            signal.raise_signal(interruption)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` has it ignored
    monkeypatch.setattr(CONVERT_MODULE, "ROW_GROUP_BYTES", 400)
    monkeypatch.setattr(pq.ParquetWriter, "write_table", write_and_interrupt)
    result = run("convert", "in", out, "--overwrite")
    assert result.status != 0
    assert message in result.stderr

    # One row group had been written, to a hidden file beside the old one.
    assert len(listings) == 1
    partial_file, *others = listings[0]
    assert partial_file.startswith(".")
    assert others == ["in", "out.parquet"]
    assert sorted(os.listdir()) == ["in", "out.parquet"]
    assert out.read_text() == "old"
