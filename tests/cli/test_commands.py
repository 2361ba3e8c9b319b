"""The commands `inspect`, `profile` and `doctor` print what they should, and fail in one line."""

import json

import numpy as np
import pyarrow as pa
import pytest

from gpuloader._cli import advice
from gpuloader._dataset.readers import Reader
from tests.helpers import run_python, run_script, write

pytestmark = pytest.mark.defaults


@pytest.fixture
def data(tmp_path):
    """A file of 1,000 rows. One column's name has the escape code that clears a terminal."""
    columns = {
        "age": pa.array([1, None] * 500, pa.int32()),
        "items": [[1, 2]] * 1000,
        "vector": pa.array([[1, 2]] * 1000, pa.list_(pa.float32(), 2)),
        "\x1b[2Jwipe": [True] * 1000,
    }
    return write(tmp_path / "data.parquet", columns, row_group_size=300)


def lines_of(text):
    """Return the lines without the spaces that align their columns."""
    return [" ".join(line.split()) for line in text.splitlines()]


def test_inspect_describes_the_files_and_their_tensors(run, data):
    assert lines_of(run("inspect", data).stdout) == [
        "files 1",
        "row groups 4 of 100 to 300 rows",
        "rows 1,000",
        "decoded size about 0.0 MB",
        "",
        "age int32[rows] has nulls, needs fill_null",
        "items__values int64[items]",
        "items__offsets int64[rows + 1]",
        "vector float32[rows, 2]",
        r"\x1b[2Jwipe bool[rows]",
    ]
    assert json.loads(run("inspect", data, data, "--columns=items", "--json").stdout) == {
        "files": 2,
        "row_groups": 8,
        "rows": 2000,
        "decoded_bytes": 48_000,
        "columns": {"items": "list<int64>"},
    }


def test_inspect_lists_the_columns_that_need_a_fill(run, tmp_path):
    write(tmp_path / "0.parquet", {"a": [1, None], "b": [1, 2], "c": [0.5, None], "d": [1, 2]})
    write(tmp_path / "1.parquet", {"a": [1], "b": [1], "c": [0.5]})
    assert json.loads(run("inspect", tmp_path, "--json").stdout)["need_fill"] == ["a", "d"]


def test_bad_files_take_a_line_each_or_are_skipped(run, data, tmp_path):
    for name in ("x.parquet", "y.parquet"):
        (tmp_path / name).touch()
    _heading, first, second = run("inspect", tmp_path).stderr.splitlines()
    assert "x.parquet is not" in first
    assert "y.parquet is not" in second
    for command in (["inspect"], ["index", "--to", tmp_path / "data.index"]):
        result = run(*command, tmp_path, "--skip-bad-files", "--json")
        assert json.loads(result.stdout)["rows"] == 1000
        assert "x.parquet" in result.stderr
        assert "y.parquet" in result.stderr


def test_nested_columns_times_and_tags_stay_text(run, tmp_path):
    columns = {"s": [{"[red]w": [["a"]]}], "at": pa.array([1], pa.timestamp("ms"))}
    write(tmp_path / "day=1" / "0.parquet", columns)
    (tmp_path / "schema.pbtxt").write_text(
        r'feature { name: "day" int_domain { max: 6 }annotation { tag: ["categorical", "\033c"] }}'
    )
    summary_lines = 5
    assert lines_of(run("inspect", tmp_path).stdout)[summary_lines:] == [
        "s.[red]w__values string[items]",
        "s.[red]w__offsets int64[rows + 1]",
        "s.[red]w__offsets_1 int64[lists + 1]",
        "at int64[rows] timestamp in ms",
        r"day int64[rows] cardinality 7, \x1bc, categorical",
    ]
    assert json.loads(run("profile", tmp_path, "--shuffle", "--json").stdout)["rows"] == 1


@pytest.mark.parametrize("framework", ["none", "torch", "tensorflow", "jax"])
def test_the_figures_of_a_profile_agree_with_each_other(run, data, framework):
    flags = "--batch-size 64 --shuffle --device cpu --columns age,vector --fill-null -1 --json"
    report = json.loads(run("profile", data, "--framework", framework, *flags.split()).stdout)
    megabytes = 1000 * 12 / 1e6  # a row has one int32 and two float32
    assert (report["rows"], report["batches"], report["framework"]) == (1000, 16, framework)
    assert report["rows_per_second"] * report["seconds"] == pytest.approx(1000)
    assert report["megabytes_per_second"] * report["seconds"] == pytest.approx(megabytes)
    assert 0 < report["first_batch_seconds"] < report["seconds"]
    assert report["peak_memory_bytes"] > 10**7
    assert list(report["stage_shares"]) == ["open", "read", "decode", "gather", "handover"]
    assert min(report["stage_shares"].values()) > 0


@pytest.fixture
def clock_of_bytes_read(monkeypatch):
    """Give the advice a clock that runs on bytes read, so that a pause cannot change its text."""
    read_range = Reader.read_range
    now = 0

    def read_range_and_advance(*arguments, **options):
        nonlocal now
        for piece in read_range(*arguments, **options):
            now += piece.nbytes
            yield piece

    def tell_time():
        nonlocal now
        now += 1  # so that nothing takes no time
        return now

    monkeypatch.setattr(Reader, "read_range", read_range_and_advance)
    monkeypatch.setattr(advice, "perf_counter", tell_time)


def test_advice_names_a_heavy_column_large_row_groups_and_a_slow_codec(
    run, tmp_path, clock_of_bytes_read
):
    numbers = np.random.default_rng(0).random(2_000_000)
    columns = {name: range(2000) for name in "abc"} | {"heavy": list(numbers.reshape(2000, -1))}
    path = write(tmp_path / "large", columns, compression="gzip", compression_level=1)
    report = json.loads(run("profile", path, "--json", "--buffer-bytes=64M").stdout)
    shares = report["column_shares"]
    assert next(iter(shares)) == "heavy"
    assert sum(shares.values()) == pytest.approx(1)
    text = " ".join(report["advice"])
    for phrase in ("Decoding 'heavy'", "are large, 16.1 MB", "use gzip", "16.1 MB"):
        assert phrase in text


def test_advice_names_small_row_groups_and_nothing_that_is_fine(run, tmp_path):
    path = write(tmp_path / "small", {"a": range(2000)}, row_group_size=10)
    text = " ".join(json.loads(run("profile", path, "--json").stdout)["advice"])
    for phrase in ("Row groups are small", "cache"):
        assert phrase in text
    for phrase in ("large", "gzip", "Decoding"):
        assert phrase not in text


def test_profile_prints_a_report_for_people_and_writes_a_page(data, tmp_path):
    page = tmp_path / "report.html"
    flags = ["--fill-null=0", "--buffer-bytes=1M", "--html", page]
    result = run_python("-m", "gpuloader", "profile", data, *flags)
    for phrase in ("1,000 rows", "rows/s", "MB/s", "first batch", "peak memory", "decode"):
        assert phrase in result.stdout
    assert "batch/s" not in result.stderr  # a pipe gets no progress bar
    assert "pyinstrument" in page.read_text()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect {folder}/missing", "missing: no such file"),
        ("profile {this_file}", "test_commands.py has no suffix that tells its format"),
        ("profile {data} --columns itmes", "did you mean 'items'?"),
        ("profile {data} --batch-size 0", "--batch-size"),
        ("profile {data} --buffer-bytes lots", "--buffer-bytes"),
        ("profile {data} --device cuda", "cuda"),
        ("profile {data} --json", "data.parquet: column 'age' has nulls"),
        ("profile {data} --html {folder}/missing/report.html", "report.html"),
    ],
)
def test_errors_take_one_line(run, data, command, message):
    paths = {"data": data, "folder": data.parent, "this_file": __file__}
    result = run(*(word.format(**paths) for word in command.split()))
    assert result.status != 0
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1
    assert message in result.stderr


def test_a_missing_package_names_its_extra(data):
    """It takes a new process, in which the packages are missing before the command is imported."""
    script = """
        import sys

        sys.modules.update(torch=None, tensorflow=None, jax=None, pyinstrument=None)
        from gpuloader._cli import main

        path, *flags = sys.argv[1:]
        for flag in flags:
            sys.argv[1:] = ["profile", path, flag]
            try:
                main()
            except SystemExit as stopped:
                print(stopped.code)
    """
    flags = ["--framework=torch", "--framework=tensorflow", "--framework=jax"]
    result = run_script(script, data, *flags, "--html=unwritten.html")
    assert result.stderr == (
        "error: torch is not installed; install the extra gpuloader[torch]\n"
        "error: tensorflow is not installed; install the extra gpuloader[tensorflow]\n"
        "error: jax is not installed; install the extra gpuloader[jax]\n"
        "error: pyinstrument is not installed; install the extra gpuloader[profile]\n"
    )
    assert result.stdout.split() == ["1"] * 4


def test_doctor_finds_every_loader_working_without_a_gpu():
    """It takes a new process, to show that the frameworks can be imported in doctor's order."""
    result = run_python("-m", "gpuloader", "doctor")
    lines = lines_of(result.stdout)
    assert result.returncode == 0
    assert f"pyarrow pyarrow {pa.__version__}" in lines
    assert "torch loader cpu (torch finds no GPU); the host decodes" in lines
    assert "a small epoch, tensorflow on cpu: ok" in lines
