"""Compressed text, files called `.json`, and `Infinity`."""

import bz2
import json
import math
import random

import pyarrow as pa
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._sources.text import chunks
from gpuloader.formats import JsonLines
from tests.helpers import column_of, rows_of, run_script, write
from tests.servers import Server, files_in
from tests.sources.text.test_formats import ROWS, as_csv, as_json, loaded, save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CODECS = {"gzip": "gzip", "bz2": "bz2", "zst": "zstd", "zstd": "zstd", "lz4": "lz4", "br": "brotli"}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 500)


def compressed(text, suffix):
    if suffix == "bz2":
        return bz2.compress(text.encode(), 1)
    return pa.compress(text.encode(), CODECS[suffix], asbytes=True)


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize("kind", ["csv", "jsonl", "json"])
def test_a_folder_of_compressed_files(tmp_path, kind, suffix):
    for part, rows in enumerate([ROWS[:50], ROWS[50:]]):
        text = as_csv(rows) if kind == "csv" else as_json(rows)
        two_frames = compressed(text[:99], suffix) + compressed(text[99:], suffix)
        save(tmp_path / "data" / f"{part}.{kind}.{suffix}", two_frames)
    save(tmp_path / "data" / "notes.md", "not data")
    data = Dataset(tmp_path / "data", index=tmp_path / "index")
    shares = [Loader(data, 8, rank=rank, world_size=3) for rank in range(3)]
    assert [row for share in shares for row in rows_of(share)] == ROWS


@pytest.mark.parametrize("suffix", CODECS)
def test_a_truncated_file_is_refused(tmp_path, suffix):
    path = save(tmp_path / f"a.csv.{suffix}", compressed(as_csv(), suffix)[:-5])
    with pytest.raises(DataError, match=f"a.csv.{suffix} is truncated"):
        Dataset(path)


def test_a_codec_over_http_and_a_file_that_changes(tmp_path):
    path = save(tmp_path / "a.csv.br", compressed(as_csv(), "br"))
    with Server(files_in(tmp_path)) as server:
        assert loaded(f"{server.url}/a.csv.br?signature=1") == ROWS
    data = Dataset(path)
    save(path, compressed(as_csv(ROWS[1:]), "br"))
    with pytest.raises(DataError, match="has changed"):
        list(Loader(data, 8))


def test_a_codec_that_cannot_be_streamed_is_not_missed(tmp_path):
    save(tmp_path / "a.csv", as_csv())
    save(tmp_path / "b.csv.snappy", pa.compress(as_csv().encode(), "snappy", asbytes=True))
    with pytest.raises(DataError, match=r"b.csv.snappy is compressed.*unpack"):
        Dataset(tmp_path)


def test_exit_in_the_middle_of_a_compressed_file(tmp_path):
    path = save(tmp_path / "a.txt.zst", compressed(("x" * 99 + "\n") * 300_000, "zst"))
    code = (
        "import sys, gpuloader\n"
        "batches = iter(gpuloader.Loader(sys.argv[1], 8, buffer_bytes=1 << 22))\n"
        "print(len(next(batches)['text']))"
    )
    result = run_script(code, path)
    assert (result.returncode, result.stdout) == (0, "8\n")


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_json_beside_other_data_is_passed_over(tmp_path, name):
    save(tmp_path / name, as_csv() if name == "a.csv" else as_json())
    save(tmp_path / "info.json", json.dumps({"id": 1, "rows": 120}, indent=1))
    save(tmp_path / "line.json", as_json(ROWS[:1]))
    assert loaded(tmp_path) == ROWS
    lines = save(tmp_path / "more.json", as_json())
    with pytest.warns(UserWarning, match=r"more.json holds JSON Lines.*name them"):
        assert loaded(tmp_path) == ROWS
    assert loaded([lines, save(tmp_path / "b.jsonl", as_json())]) == ROWS * 2


def test_json_never_displaces_what_is_named_otherwise(tmp_path):
    save(tmp_path / "a.json", as_json(ROWS[:50]))
    save(tmp_path / "a.json.1", as_json(ROWS[50:]))
    assert loaded(JsonLines(tmp_path)) == ROWS
    write(tmp_path / "000000_0", {"id": [1]})
    assert loaded(tmp_path) == [{"id": 1}]
    assert loaded(write(tmp_path / "parquet.json", {"id": [2]})) == [{"id": 2}]


def test_json_that_is_one_document(tmp_path):
    for text in (json.dumps(ROWS), json.dumps(ROWS[0], indent=1)):
        with pytest.raises(DataError, match=r"a.json, line \d.*one JSON object on each line"):
            Dataset(save(tmp_path / "a.json", text))
    path = save(tmp_path / "a.json", '{"x": {"0": 1, "1": 2}}')
    with pytest.warns(UserWarning, match="a.json has one JSON object"):
        assert len(Dataset(path)) == 1
    assert loaded(JsonLines(path)) == [{"x.0": 1, "x.1": 2}]


def test_infinity(tmp_path):
    rng = random.Random(0)
    numbers = [math.inf, -math.inf, 1.0, 0.0, -1.0, 3, 1.7976931348623157e308]
    rows = [
        {
            "x": rng.choice(numbers),
            "text": rng.choice(["Infinity", '" -Infinity', "a"]),
            "s": {"list": rng.choices(numbers, k=rng.randrange(3))} if row % 5 else None,
        }
        for row in range(90)
    ]
    path = save(tmp_path / "a.jsonl", as_json(rows))
    flat = [
        {"x": r["x"], "text": r["text"], "s.list": r["s"]["list"] if r["s"] else []} for r in rows
    ]
    assert loaded(path) == flat
    assert column_of(Loader(Dataset(path, columns="text"), 50), "text") == [r["text"] for r in rows]
    with pytest.raises(DataError, match="line 2: it is not JSON"):
        Dataset(save(path, '{"x": Infinity}\n{"x": 1Infinity}\n'))
