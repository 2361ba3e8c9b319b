import json

import numpy as np
import pyarrow as pa
import pytest

from tests.helpers import run_python, run_script, write


@pytest.fixture
def data(tmp_path):
    columns = {
        "age": pa.array([1, None] * 500, pa.int32()),
        "items": [[1, 2]] * 1000,
        "vector": pa.array([[1, 2]] * 1000, pa.list_(pa.float32(), 2)),
        "\x1b[2Jwipe": [True] * 1000,
    }
    return write(tmp_path / "data.parquet", columns, row_group_size=300)


def gpuloader(*arguments):
    return run_python("-m", "gpuloader", *arguments)


def test_inspect(data):
    assert [" ".join(line.split()) for line in gpuloader("inspect", data).stdout.splitlines()] == [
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
    assert json.loads(gpuloader("inspect", data, data, "--columns=items", "--json").stdout) == {
        "files": 2,
        "row_groups": 8,
        "rows": 2000,
        "decoded_bytes": 48_000,
        "columns": {"items": "list<int64>"},
    }


def test_inspect_lists_the_columns_that_need_a_fill(tmp_path):
    write(tmp_path / "0.parquet", {"a": [1, None], "b": [1, 2], "c": [0.5, None], "d": [1, 2]})
    write(tmp_path / "1.parquet", {"a": [1], "b": [1], "c": [0.5]})
    assert json.loads(gpuloader("inspect", tmp_path, "--json").stdout)["need_fill"] == ["a", "d"]


def test_bad_files_take_a_line_each_or_are_skipped(data, tmp_path):
    for name in ("x.parquet", "y.parquet"):
        (tmp_path / name).touch()
    _, first, second = gpuloader("inspect", tmp_path).stderr.splitlines()
    assert "x.parquet is not" in first and "y.parquet is not" in second
    for command in (["inspect"], ["index", "--to", tmp_path / "data.index"]):
        result = gpuloader(*command, tmp_path, "--skip-bad-files", "--json")
        assert json.loads(result.stdout)["rows"] == 1000
        assert "x.parquet" in result.stderr and "y.parquet" in result.stderr


def test_nested_columns_times_and_tags_stay_text(tmp_path):
    columns = {"s": [{"[red]w": [["a"]]}], "at": pa.array([1], pa.timestamp("ms"))}
    write(tmp_path / "day=1" / "0.parquet", columns)
    tags = r'annotation { tag: ["categorical", "\033c"] }'
    (tmp_path / "schema.pbtxt").write_text(
        'feature { name: "day" int_domain { max: 6 }' + tags + "}"
    )
    lines = gpuloader("inspect", tmp_path).stdout.splitlines()
    assert [" ".join(line.split()) for line in lines[5:]] == [
        "s.[red]w__values string[items]",
        "s.[red]w__offsets int64[rows + 1]",
        "s.[red]w__offsets_1 int64[lists + 1]",
        "at int64[rows] timestamp in ms",
        r"day int64[rows] cardinality 7, \x1bc, categorical",
    ]
    assert json.loads(gpuloader("profile", tmp_path, "--shuffle", "--json").stdout)["rows"] == 1


@pytest.mark.parametrize("framework", ["none", "torch", "tensorflow", "jax"])
def test_profile_as_json(data, framework):
    flags = "--batch-size 64 --shuffle --device cpu --columns age,vector --fill-null -1 --json"
    result = gpuloader("profile", data, "--framework", framework, *flags.split())
    report = json.loads(result.stdout)
    assert (report["rows"], report["batches"], report["framework"]) == (1000, 16, framework)
    assert report["rows_per_second"] * report["seconds"] == pytest.approx(1000)
    assert report["megabytes_per_second"] * report["seconds"] == pytest.approx(0.012)
    assert 0 < report["first_batch_seconds"] < report["seconds"]
    assert report["peak_memory_bytes"] > 10**7
    assert list(report["stage_shares"]) == ["open", "read", "decode", "gather", "handover"]
    assert min(report["stage_shares"].values()) > 0


def test_advice_is_drawn_from_the_files(tmp_path):
    def advised(path, *flags):
        report = json.loads(gpuloader("profile", path, "--json", *flags).stdout)
        return report["column_shares"], " ".join(report["advice"])

    numbers = np.random.default_rng(0).random(2_000_000)
    columns = {name: range(2000) for name in "abc"} | {"heavy": list(numbers.reshape(2000, -1))}
    shares, text = advised(write(tmp_path / "1", columns, compression="gzip"), "--buffer-bytes=64M")
    assert next(iter(shares)) == "heavy" and sum(shares.values()) == pytest.approx(1)
    for phrase in ("Decoding 'heavy'", "are large, 16.1 MB", "use gzip", "16.1 MB"):
        assert phrase in text
    _, text = advised(write(tmp_path / "2", {"a": range(2000)}, row_group_size=10))
    assert "Row groups are small" in text and "cache" in text
    assert "large" not in text and "gzip" not in text and "Decoding" not in text


def test_profile_for_people(data, tmp_path):
    page = tmp_path / "report.html"
    result = gpuloader("profile", data, "--fill-null=0", "--buffer-bytes=1M", "--html", page)
    for phrase in ("1,000 rows", "rows/s", "MB/s", "first batch", "peak memory", "decode"):
        assert phrase in result.stdout
    assert "batch/s" not in result.stderr  # a pipe gets no progress bar
    assert "pyinstrument" in page.read_text()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("inspect {folder}/missing", "missing: no such file"),
        (f"profile {__file__}", "test_commands.py has no suffix that tells its format"),
        ("profile {data} --columns itmes", "did you mean 'items'?"),
        ("profile {data} --batch-size 0", "--batch-size"),
        ("profile {data} --buffer-bytes lots", "--buffer-bytes"),
        ("profile {data} --device cuda", "cuda"),
        ("profile {data} --json", "data.parquet: column 'age' has nulls"),
        ("profile {data} --html {folder}/missing/report.html", "report.html"),
    ],
)
def test_errors_take_one_line(data, arguments, complaint):
    result = gpuloader(*(word.format(data=data, folder=data.parent) for word in arguments.split()))
    assert result.returncode != 0
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert complaint in result.stderr


@pytest.mark.parametrize(
    ("package", "flag", "extra"),
    [
        ("torch", "--framework=torch", "torch"),
        ("tensorflow", "--framework=tensorflow", "tensorflow"),
        ("jax", "--framework=jax", "jax"),
        ("pyinstrument", "--html=unwritten.html", "profile"),
    ],
)
def test_a_missing_package_names_its_extra(data, package, flag, extra):
    script = f"import sys; sys.modules[{package!r}] = None; from gpuloader._cli import main; main()"
    result = run_script(script, "profile", data, flag)
    assert result.returncode == 1
    assert (
        result.stderr
        == f"error: {package} is not installed; install the extra gpuloader[{extra}]\n"
    )


def test_doctor_without_a_gpu():
    result = gpuloader("doctor")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 0
    assert f"pyarrow pyarrow {pa.__version__}" in lines
    assert "torch loader cpu (torch finds no GPU); the host decodes" in lines
    assert "a small epoch, tensorflow on cpu: ok" in lines
