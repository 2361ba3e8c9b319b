"""Compressed text loads, files called `.json` are told apart, and JSON may hold `Infinity`."""

import bz2
import json
import math
import random

import pyarrow as pa
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader.formats import JsonLines
from tests.helpers import column_of, rows_of, run_script, write
from tests.servers import Server, files_in
from tests.sources.text.samples import ROWS, as_csv, as_json, load_rows, save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CODECS = {"gzip": "gzip", "bz2": "bz2", "zst": "zstd", "zstd": "zstd", "lz4": "lz4", "br": "brotli"}


def compress(text, suffix):
    if suffix == "bz2":
        return bz2.compress(text.encode(), compresslevel=1)
    return pa.compress(text.encode(), CODECS[suffix], asbytes=True)


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize("kind", ["csv", "jsonl", "json"])
def test_a_folder_of_compressed_files_loads(tmp_path, kind, suffix):
    for part, rows in enumerate([ROWS[:50], ROWS[50:]]):
        text = as_csv(rows) if kind == "csv" else as_json(rows)
        two_frames = compress(text[:99], suffix) + compress(text[99:], suffix)
        save(tmp_path / "data" / f"{part}.{kind}.{suffix}", two_frames)
    save(tmp_path / "data" / "notes.md", "not data")
    dataset = Dataset(tmp_path / "data", index=tmp_path / "index")
    shards = [Loader(dataset, 8, rank=rank, world_size=3) for rank in range(3)]
    assert [row for shard in shards for row in rows_of(shard)] == ROWS


@pytest.mark.parametrize("suffix", CODECS)
def test_a_truncated_file_is_refused(tmp_path, suffix):
    path = save(tmp_path / f"a.csv.{suffix}", compress(as_csv(), suffix)[:-5])
    with pytest.raises(DataError, match=f"a.csv.{suffix} is truncated"):
        Dataset(path)


def test_a_compressed_file_loads_over_http_and_is_refused_once_changed(tmp_path):
    path = save(tmp_path / "a.csv.br", compress(as_csv(), "br"))
    with Server(files_in(tmp_path)) as server:
        assert load_rows(f"{server.url}/a.csv.br?signature=1") == ROWS
    dataset = Dataset(path)
    save(path, compress(as_csv(ROWS[1:]), "br"))
    with pytest.raises(DataError, match="has changed"):
        list(Loader(dataset, 8))


def test_a_codec_that_cannot_be_streamed_is_not_missed(tmp_path):
    save(tmp_path / "a.csv", as_csv())
    save(tmp_path / "b.csv.snappy", pa.compress(as_csv().encode(), "snappy", asbytes=True))
    with pytest.raises(DataError, match=r"b.csv.snappy is compressed.*unpack"):
        Dataset(tmp_path)


def test_a_script_can_exit_in_the_middle_of_a_compressed_file(tmp_path):
    path = save(tmp_path / "a.txt.zst", compress(("x" * 99 + "\n") * 300_000, "zst"))
    script = """
        import sys, gpuloader
        batches = iter(gpuloader.Loader(sys.argv[1], 8, buffer_bytes=1 << 22))
        print(len(next(batches)["text"]))
    """
    result = run_script(script, path)
    assert (result.returncode, result.stdout) == (0, "8\n")


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_json_beside_other_data_is_passed_over(tmp_path, name):
    save(tmp_path / name, as_csv() if name == "a.csv" else as_json())
    save(tmp_path / "info.json", json.dumps({"id": 1, "rows": 120}, indent=1))
    save(tmp_path / "line.json", as_json(ROWS[:1]))
    assert load_rows(tmp_path) == ROWS
    json_lines = save(tmp_path / "more.json", as_json())
    with pytest.warns(UserWarning, match=r"more.json holds JSON Lines.*name them"):
        assert load_rows(tmp_path) == ROWS
    assert load_rows([json_lines, save(tmp_path / "b.jsonl", as_json())]) == ROWS * 2


def test_json_never_displaces_what_is_named_otherwise(tmp_path):
    save(tmp_path / "a.json", as_json(ROWS[:50]))
    save(tmp_path / "a.json.1", as_json(ROWS[50:]))
    assert load_rows(JsonLines(tmp_path)) == ROWS
    write(tmp_path / "000000_0", {"id": [1]})
    assert load_rows(tmp_path) == [{"id": 1}]
    assert load_rows(write(tmp_path / "parquet.json", {"id": [2]})) == [{"id": 2}]


def test_json_that_is_one_document_gets_an_error_or_a_warning(tmp_path):
    for text in (json.dumps(ROWS), json.dumps(ROWS[0], indent=1)):
        with pytest.raises(DataError, match=r"a.json, line \d.*one JSON object on each line"):
            Dataset(save(tmp_path / "a.json", text))
    path = save(tmp_path / "a.json", '{"x": {"0": 1, "1": 2}}')
    with pytest.warns(UserWarning, match="a.json has one JSON object"):
        assert len(Dataset(path)) == 1
    assert load_rows(JsonLines(path)) == [{"x.0": 1, "x.1": 2}]


def test_infinity_in_json_is_a_number_except_in_a_string(tmp_path):
    rng = random.Random(0)
    numbers = [math.inf, -math.inf, 1.0, 0.0, -1.0, 3, 1.7976931348623157e308]
    rows = [
        {
            "x": rng.choice(numbers),
            "text": rng.choice(["Infinity", '" -Infinity', "a"]),
            "s": {"list": rng.choices(numbers, k=rng.randrange(3))} if i % 5 else None,
        }
        for i in range(90)
    ]
    path = save(tmp_path / "a.jsonl", as_json(rows))
    expected = [
        {"x": row["x"], "text": row["text"], "s.list": row["s"]["list"] if row["s"] else []}
        for row in rows
    ]
    assert load_rows(path) == expected
    texts = column_of(Loader(Dataset(path, columns="text"), 50), "text")
    assert texts == [row["text"] for row in rows]
    with pytest.raises(DataError, match="line 2: it is not JSON"):
        Dataset(save(path, '{"x": Infinity}\n{"x": 1Infinity}\n'))
