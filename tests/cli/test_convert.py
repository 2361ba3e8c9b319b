"""`gpuloader convert`, and the other commands on files that are not Parquet."""

import json
import os
import signal
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuloader._cli import main
from tests.helpers import write
from tests.lake_tables import delta_delete, events
from tests.sources.text.test_formats import NAMES, ROWS, as_json, save, save_rows

convert = sys.modules["gpuloader._cli.convert"]


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpuloader", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize("name", NAMES)
def test_every_format_converts_and_is_inspected(run, tmp_path, name):
    save_rows(tmp_path / name)
    assert run("convert", name, name, "o.parquet") == (0, "o.parquet: 240 rows in 1 row group(s)\n")
    assert pq.read_table("o.parquet").equals(pa.Table.from_pylist(ROWS * 2))
    text, parquet = (json.loads(run("inspect", "--json", each)[1]) for each in (name, "o.parquet"))
    assert (text["rows"], text["columns"]) == (120, parquet["columns"])


def test_profile(run, tmp_path):
    assert json.loads(run("profile", "--json", save(tmp_path / "a.txt.gz", "a\nb"))[1])["rows"] == 2


def test_nulls_and_nesting_are_kept(run, tmp_path):
    rows = [{"a": None, "s": {"l": [1, None]}, "n": None}, {"a": 2**63, "s": None, "n": None}]
    assert run("convert", save(tmp_path / "a.jsonl", as_json(rows)), "o.parquet")[0] == 0
    assert pq.read_table("o.parquet").to_pylist() == rows


def test_a_table_s_deleted_rows_are_left_out(run, tmp_path):
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(tmp_path / "table", events(0, 3000))
    delta_delete(tmp_path / "table", lambda rows: [1, *range(1000, 2500)])
    assert run("convert", "table", "o.parquet") == (0, "o.parquet: 1,499 rows in 1 row group(s)\n")
    kept = [0, *range(2, 1000), *range(2500, 3000)]
    assert pq.read_table("o.parquet").to_pylist() == events(0, 3000).take(kept).to_pylist()


def test_options(run, tmp_path):
    save(tmp_path / "a.dat", "Title\nzip;x;y\n123;1,5;0\n45;;0\n")
    flags = ["--csv", '{"skip_rows": 1, "decimal": ","}', "--text=zip"]
    assert run("convert", "a.dat", "new/o.parquet", "--columns=x,zip", *flags)[0] == 0
    assert pq.read_table("new/o.parquet").to_pydict() == {"x": [1.5, None], "zip": ["123", "45"]}
    assert "did you mean 'zip'" in run("convert", "a.dat", "p.parquet", "--columns=zap", *flags)[1]


def test_row_groups_are_sized_by_bytes(run, tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "ROW_GROUP_BYTES", 240_000)
    write(tmp_path / "in" / "0.parquet", {"id": range(50_000)}, row_group_size=700)
    write(tmp_path / "in" / "1.parquet", {"id": pa.array(range(50_000, 99_000), pa.int32())})
    assert run("convert", "in", "o.parquet")[0] == 0
    file = pq.ParquetFile("o.parquet")
    sizes = [8 * file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
    assert len(sizes) == 4 and all(220_000 < size < 260_000 for size in sizes[:-1])
    assert file.read()["id"].to_pylist() == list(range(99_000))


def test_nothing_is_overwritten_unless_asked(run, tmp_path):
    source, out = save_rows(tmp_path / "a.csv"), save(tmp_path / "o.parquet", "old")
    assert run("convert", source, out) == (
        1,
        f"error: {out} exists; pass --overwrite to replace it\n",
    )
    assert "ends in .parquet" in run("convert", source, source, "--overwrite")[1]
    assert out.read_text() == "old"
    assert run("convert", source, out, "--overwrite")[0] == 0
    assert pq.read_table(out).to_pylist() == ROWS


@pytest.mark.parametrize("fault", ["rounding", signal.SIGINT, signal.SIGTERM])
def test_a_failure_midway_leaves_only_the_old_file(run, tmp_path, monkeypatch, fault):
    write(tmp_path / "in" / "0.parquet", {"x": [0.5] * 99})
    write(tmp_path / "in" / "1.parquet", {"x": [2**53 + 1 if fault == "rounding" else 1]})
    out, write_table, seen = save(tmp_path / "o.parquet", "old"), pq.ParquetWriter.write_table, []

    def watched(*arguments):
        write_table(*arguments)
        seen.append(sorted(name[0] for name in os.listdir()))
        if fault != "rounding":
            signal.raise_signal(fault)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` has it ignored
    monkeypatch.setattr(convert, "ROW_GROUP_BYTES", 400)
    monkeypatch.setattr(pq.ParquetWriter, "write_table", watched)
    status, printed = run("convert", "in", out, "--overwrite")
    assert status and ("1.parquet" if fault == "rounding" else "interrupted") in printed
    assert seen == [[".", "i", "o"]]
    assert (sorted(os.listdir()), out.read_text()) == (["in", "o.parquet"], "old")
