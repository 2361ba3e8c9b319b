"""CSV, JSON Lines, text lines and Arrow IPC, against Python's own `csv` and `json`."""

import csv
import gzip
import io
import json
import lzma
import os
import pickle
import random
import shutil
import tracemalloc

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._sources import arrow_ipc
from gpuloader._sources.text import chunks
from gpuloader.formats import ArrowIpc, Csv, JsonLines, TextLines
from tests.helpers import column_of, rows_of, write
from tests.servers import Server, files_in

WORDS = ["plain", "a,b;c", 'say "hi"', "two\nlines", "\n", '"\n"', "naïve 東京", "", " pad ", "NA"]
ROWS = [
    {"id": i, "price": i / 4, "note": WORDS[i % len(WORDS)], "ok": i % 3 == 0} for i in range(120)
]
NAMES = ["a.csv", "a.csv.gz", "a.tsv", "a.jsonl", "a.ndjson.gz", "a.feather", "a.arrow"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 500)
    monkeypatch.setattr(arrow_ipc, "_PARTITION_BYTES", 1000)


def as_csv(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], **{"lineterminator": "\n", **dialect})
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_json(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def save(path, data):
    data = data.encode() if isinstance(data, str) else data
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def save_rows(path, rows=ROWS):
    if path.suffix in (".feather", ".arrow"):
        table = pa.Table.from_pylist(rows)
        new = pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(table, 7)
        return path
    delimiter = "\t" if ".tsv" in path.name else ","
    return save(path, as_json(rows) if "json" in path.name else as_csv(rows, delimiter=delimiter))


def loaded(source, **options):
    return rows_of(Loader(Dataset(source, **options), 50))


@pytest.mark.parametrize("name", NAMES)
def test_shards_resume_filters_and_pickles(tmp_path, name):
    path = save_rows(tmp_path / name)
    data = pickle.loads(pickle.dumps(Dataset(path)))
    assert [each.type for each in data.schema.values()] == ["int64", "float64", "string", "bool"]
    shares = [Loader(data, 8, rank=rank, world_size=3, buffer_bytes=8000) for rank in range(3)]
    assert [row for share in shares for row in rows_of(share)] == ROWS
    odd = loaded(path, columns="note", filter=pc.field("id") > 100)
    assert odd == [{"note": row["note"]} for row in ROWS[101:]]

    settings = {"batch_size": 8, "shuffle": True, "buffer_bytes": 20_000}
    with Loader(data, **settings) as loader:
        batches = iter(loader)
        seen = column_of([next(batches) for _ in range(4)])
        state, rest = loader.state_dict(), column_of(batches)
    (tmp_path / "moved").mkdir()
    resumed = Loader(shutil.copy(path, tmp_path / "moved"), **settings)
    resumed.load_state_dict(state)
    assert column_of(resumed) == rest
    assert sorted(seen + rest) == list(range(120)) != seen + rest
    save_rows(path, [{**ROWS[0], "id": 5}, *ROWS[1:]])
    with pytest.raises(ValueError, match="data"):
        Loader(path, **settings).load_state_dict(state)


@pytest.mark.parametrize("name", NAMES)
def test_a_changed_or_removed_file(tmp_path, name):
    data = Dataset(path := save_rows(tmp_path / name))
    before = list(data._reader.source.fingerprint())
    assert before == list(Dataset(path)._reader.source.fingerprint())
    os.utime(path, (1, 1))
    assert before != list(Dataset(path)._reader.source.fingerprint())
    with pytest.raises(DataError, match=f"{name} has changed"):
        list(Loader(data, 8))
    path.unlink()
    with pytest.raises(DataError, match=f"{name} was removed"):
        list(Loader(data, 8))


def test_options_change_a_caches_key(tmp_path):
    path = save(tmp_path / "a.csv", "a,b\n1,x\n")
    sources = [Csv(path), Csv(path, quoting=False), Csv(path, encoding="cp1252"), TextLines(path)]
    for data in [*map(Dataset, sources), Dataset(path, dtypes={"a": str})]:
        data.cache(tmp_path / "cache")
    assert len(list((tmp_path / "cache").iterdir())) == 5


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.csv.gz", "a.feather", "a.arrow"])
def test_urls(tmp_path, name):
    path = save_rows(tmp_path / name)
    with Server(files_in(tmp_path)) as server:
        assert loaded(f"{server.url}/") == ROWS
        data = Dataset(f"{server.url}/{name}?signature=1")
        server.reset()
        assert rows_of(Loader(data, 5, rank=3, world_size=4)) == ROWS[90:]
        assert server.sent < path.stat().st_size / 2 or name not in ("a.csv", "a.jsonl")


def test_a_gzipped_file_is_not_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1 << 16)
    path = save(tmp_path / "a.txt.gz", ("x" * 999 + "\n") * 10_000)
    Dataset(save(tmp_path / "imports.txt", "x"))
    tracemalloc.start()
    try:
        pieces = Dataset(path)._reader.source.stream(0, ["text"], 100)
        assert [piece.num_rows for piece in pieces] == [100] * 100
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(12))
def test_random_csv_is_cut_only_between_records(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", rng.randrange(8, 90))

    def field():
        text = "".join(rng.choices('"\n\r,xé ', k=rng.randrange(5)))
        return rng.choice(['"x' + text.replace('"', '""') + '"', 'x"', 'x""y', "x"])

    ending = rng.choice(["\n", "\r\n", "\r"])
    text = ending.join(["a,b", *(f"{field()},{field()}" for _ in range(40))])
    path = save(tmp_path / rng.choice(["a.csv", "a.csv.gz"]), text)
    assert loaded(path) == list(csv.DictReader(io.StringIO(text, newline="")))


ENCODINGS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "no last line break": lambda text: text[:-1],
    "gzip in two members": lambda text: b"".join(
        gzip.compress(part.encode()) for part in (text[:99], text[99:])
    ),
}
CSV_SPELLINGS = {
    **{name: encode(as_csv()) for name, encode in ENCODINGS.items()},
    "CRLF": as_csv(lineterminator="\r\n"),
    "CR": as_csv(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons": as_csv(delimiter=";"),
    "bars": as_csv(delimiter="|"),
    "Excel's hint": "sep=:\n" + as_csv(delimiter=":"),
    "empty rows": "\n,,,\n" + as_csv().replace("\n7,", "\n\n,,,\n  \n7,") + ",,,\n" * 300,
    "a last delimiter": as_csv(lineterminator="\1", quoting=csv.QUOTE_ALL).replace("\1", ",\n"),
    "padding": as_csv().replace("id,price", " id , price").replace("\n7,", "\n +7 , "),
}


@pytest.mark.parametrize("spelling", CSV_SPELLINGS)
def test_csv_as_people_save_it(tmp_path, spelling):
    path = save(tmp_path / "a.csv", CSV_SPELLINGS[spelling])
    assert loaded(path) == ROWS
    assert loaded(path, columns="note") == [{"note": row["note"]} for row in ROWS]


@pytest.mark.parametrize("spelling", [*ENCODINGS, "CRLF"])
def test_lines_as_people_save_them(tmp_path, spelling):
    encode = ENCODINGS.get(spelling, lambda text: text.replace("\n", "\r\n"))
    gaps = as_json().replace("\n", "\n\n  \n", 9)
    assert loaded(save(tmp_path / "a.jsonl", encode(gaps))) == ROWS
    lines = ["", ' "é", \u2028 ', "1"] * 90
    path = save(tmp_path / "a.txt", encode("\n".join(lines) + "\n"))
    assert column_of(Loader(path, 64), "text") == lines


GOOD, PAIRS = "a,b\n" + "1,2\n" * 200, [{"a": 1, "b": 2}] * 200
MENDED = [
    (GOOD[4:], "line 1: .*names=", {"names": ["a", "b"]}),
    ("a,a" + GOOD[3:], "2 columns are called 'a'", {"names": ["a", "b"], "skip_rows": 1}),
    ("a;b\n" + "1,0;2\n" * 200, "column 'a' has '1,0'.*decimal=", {"decimal": ","}),
    (GOOD.encode("utf-16-le"), "UTF-16.*encoding=", {"encoding": "utf-16-le"}),
    (GOOD.encode() + b"1\xa0,2", "line 202: byte 0xa0.*encoding=", {"encoding": "cp1252"}),
]


@pytest.mark.parametrize(("text", "cause", "options"), MENDED, ids=range(len(MENDED)))
def test_a_message_names_the_option_that_mends_it(tmp_path, text, cause, options):
    with pytest.raises(DataError, match=f"a.csv.*{cause}"):
        Dataset(path := save(tmp_path / "a.csv", text))
    assert loaded(Csv(path, **options))[:200] == PAIRS


OBJECTS = as_json(PAIRS)
REFUSED = [
    ("a.csv", GOOD + "1,2,3\n", "line 202: '1,2,3' has 3 field"),
    ("a.csv", GOOD + "1\n", "line 202: '1' has 1 field"),
    ("a.csv", GOOD + '1,"x\n2,y\n', "line 202: .*close its quote"),
    ("a.csv", GOOD + '1,"x\n2,"y"\n', "line 202: a quote is left open"),
    ("a.csv", GOOD + GOOD, "line 202: the header comes again"),
    ("a.csv", GOOD + '1,"1,234"\n', "column 'b' has '1,234'"),
    ("a.csv", gzip.compress(GOOD.encode())[:-9], "truncated"),
    ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.csv.xz", lzma.compress(GOOD.encode()), "not with gzip"),
    ("a.jsonl", OBJECTS + '{"a": 1, "b"', "line 201: it is not JSON"),
    ("a.jsonl", OBJECTS + "null\n", "line 201: .*one JSON object on each line"),
    ("a.jsonl", OBJECTS + '{"a": 1, "a": 2}\n', "line 201: .*twice"),
    ("a.jsonl", OBJECTS + '{"a": "x"}\n', "line 201: .*a.*one type"),
    ("a.jsonl", OBJECTS + "\n" * 999 + '{"a": "x"}\n', "from line .*changes its type"),
    ("a.jsonl", OBJECTS + as_json([{"a": 2**64}]), "(line 201: .*64 bits|would round)"),
    ("a.jsonl", as_json([{"a": [2**53 + 1]}, *[{}] * 400, {"a": [0.5]}]), "'a' .* would round"),
    ("a.jsonl", "\n", "is empty"),
    ("a.csv", "", "is empty"),
    ("a.arrow", GOOD, "not a readable Arrow"),
    ("a.feather", b"ARROW1\0\0" + bytes(50), "not a readable Arrow"),
]


@pytest.mark.parametrize(("name", "data", "cause"), REFUSED, ids=range(len(REFUSED)))
def test_bad_files(tmp_path, name, data, cause):
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        Dataset(save(tmp_path / name, data))


@pytest.mark.parametrize(
    ("early", "late", "expected"),
    [
        ("1", "2.5", [1.0, 2.5]),
        ("1", str(2**53 + 1), [1, 2**53 + 1]),
        ("1", str(2**64 - 1), [1, 2**64 - 1]),
        ("+1.", "-Infinity", [1.0, -float("inf")]),
        ("+inf", ".5E+1", [float("inf"), 5.0]),
        ("TRUE", "false", [True, False]),
        ("", "7", [-1, 7]),
        ("NA", "7", [-1, 7]),
        ("1970-01-02", "1970-01-01 00:00:01", [86_400 * 10**6, 10**6]),
        ("1970-01-01T01:00:00+01:00", "1970-01-01T00:00:00.000000001Z", [0, 1]),
        ("1", "007", None),
        ("1", str(2**64), None),
        ("-1", str(2**63), None),
        (str(2**53 + 1), "0.5", None),
        ("1.5", "12e999", None),
        ("NA", "NA", None),
        ("2020-01-01", "2020-02-31", None),
        ("2020-01-01 10:00", "2020-01-01 10:00Z", None),
    ],
)
def test_a_csv_type_that_changes_late(tmp_path, early, late, expected):
    """None: only text holds both as they are."""
    path = save(tmp_path / "a.csv", "id,x\n" + f"0,{early}\n" * 300 + f"0,{late}\n")
    first, last = expected or [early, late]
    assert column_of(Loader(Dataset(path, fill_null=-1), 99), "x") == [first] * 300 + [last]


@pytest.mark.parametrize("late", ["12 kg", "true", "0x1F"])
def test_numbers_that_turn_into_text_warn(tmp_path, late):
    path = save(tmp_path / "a.csv", GOOD + f"1,{late}\n")
    with pytest.warns(UserWarning, match=f"column 'b' has '{late}' among its numbers"):
        assert [row["b"] for row in loaded(path)] == ["2"] * 200 + [late]


@pytest.mark.parametrize(
    ("early", "late"),
    [(1, 2.5), (1, 2**64 - 1), (0.5, 1e300), ("2020-01-01", "soon"), ([], [1]), ([1], [0.5])],
)
def test_a_json_type_that_changes_late(tmp_path, early, late):
    rows = [{"x": early}] * 200 + [{"x": late}]
    assert loaded(save(tmp_path / "a.jsonl", as_json(rows))) == rows


def test_json_keys_that_come_late_or_are_not_wanted(tmp_path):
    late = [{"a": 1, "b": "x", "c": 2**70, "s": {"t": [None, 3]}}, {"a": 2**63 + 1}, {"a": -1}]
    path = save(tmp_path / "a.jsonl", OBJECTS + as_json(late))
    rows = loaded(path, columns=["a", "s"], fill_null=0, dtypes={"a": float})
    assert rows[199:202] == [
        {"a": 1, "s.t": []},
        {"a": 1, "s.t": [0, 3]},
        {"a": 2.0**63, "s.t": []},
    ]


def test_nan_in_json_is_null(tmp_path):
    rows = [{"x": float("nan"), "s": '\\" NaN'}, {"x": 0.5, "s": float("nan")}]
    filled = loaded(save(tmp_path / "a.jsonl", as_json(rows)), fill_null={"x": 9, "s": "-"})
    assert filled == [{"x": 9, "s": '\\" NaN'}, {"x": 0.5, "s": "-"}]


def test_a_space_after_each_delimiter(tmp_path):
    assert loaded(save(tmp_path / "a.csv", "a, b, c\n1, x y, 2\n")) == [
        {"a": 1, "b": "x y", "c": 2}
    ]


def test_dtypes_and_columns_reach_the_parser(tmp_path):
    path = save(tmp_path / "a.csv", 'zip,code,money\n1.50,007,"1,5"\n+20,,\n')
    options = {"columns": ["to", "code"], "rename": {"zip": "to"}, "fill_null": 0}
    for source in (path, Csv(path)):
        rows = loaded(source, dtypes={"to": str, "code": "int32"}, **options)
        assert rows == [{"to": "1.50", "code": 7}, {"to": "+20", "code": 0}]
    with pytest.raises(ValueError, match="did you mean 'money'"):
        Dataset(path, columns="mony")


def test_plain_quotes_and_one_column(tmp_path):
    path = save(tmp_path / "a.tsv", 'a\tb\n"Hi," he said\t"\n')
    assert loaded(Csv(path, quoting=False)) == [{"a": '"Hi," he said', "b": '"'}]
    with pytest.warns(UserWarning, match="one column, and its empty lines are passed over"):
        assert loaded(save(tmp_path / "a.csv", "a\n1\n\n2\n")) == [{"a": 1}, {"a": 2}]
    assert loaded(save(tmp_path / "a.csv", 'a\n""\n2\n'), fill_null=0) == [{"a": 0}, {"a": 2}]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "feather"])
def test_folders_of_files_that_differ(tmp_path, suffix):
    for day, row in {2: {"a": 1, "b": 2}, 10: {"c": 4, "a": 3}}.items():
        (tmp_path / f"day={day}").mkdir()
        save_rows(tmp_path / f"day={day}" / f"0.{suffix}", [row])
    for name in ("LICENSE.txt", "_SUCCESS", "labels.json"):
        save(tmp_path / name, "not data")
    expected = [{"a": 1, "b": 2, "c": 0, "day": 2}, {"a": 3, "b": 0, "c": 4, "day": 10}]
    assert loaded(tmp_path, fill_null=0) == loaded(f"{tmp_path}/*/*", fill_null=0) == expected
    with pytest.raises(DataError, match=r"day=10.*column 'b' has nulls"):
        list(Loader(tmp_path, 1))
    save_rows(tmp_path / f"other.{suffix}", [{"y": 1, "z": 1}])
    with pytest.raises(DataError, match="shares no column"):
        Dataset(tmp_path)


@pytest.mark.parametrize("parquet", ["a.parquet", "000000_0"])
def test_formats_do_not_mix_and_parquet_wins_its_folder(tmp_path, parquet):
    paths = [save(tmp_path / "a.csv", GOOD), save(tmp_path / "b.jsonl", OBJECTS)]
    with pytest.raises(DataError, match=r"a.csv and .*b.jsonl are in different formats"):
        Dataset(tmp_path)
    assert loaded(JsonLines(tmp_path)) == PAIRS
    paths[1] = write(tmp_path / parquet, {"id": [1]})
    assert loaded(tmp_path) == [{"id": 1}]
    with pytest.raises(DataError, match="different formats"):
        Dataset(paths)


def test_files_without_rows(tmp_path):
    empty = [save(tmp_path / "0.csv", ""), save(tmp_path / "1.csv", "a,b")]
    assert repr(Dataset(empty)) == "Dataset(0 rows, a: float64, b: float64)"
    assert loaded([*empty, save(tmp_path / "2.csv", GOOD)]) == PAIRS
    assert len(Dataset(save(tmp_path / "a.txt", ""))) == 0


def test_arrow_keeps_nested_and_dictionary_types(tmp_path):
    table = pa.table({"l": [[1], None, [2, 3]], "d": pa.array(["x", "y", "x"]).dictionary_encode()})
    with pa.ipc.new_file(tmp_path / "a.bin", table.schema) as writer:
        writer.write_table(table, 2)
    source = pickle.loads(pickle.dumps(ArrowIpc(tmp_path / "a.bin")))
    assert Dataset(source)._reader.source.read(0, ["l", "d"]).equals(table)
    assert Dataset(source).column("l").tolist() == [[1], [], [2, 3]]
    assert loaded(source, columns="d") == [{"d": "x"}, {"d": "y"}, {"d": "x"}]


@pytest.mark.parametrize(
    "option",
    [{"delimiter": ""}, {"names": "ab"}, {"skip_rows": -1}, {"decimal": ";"}, {"encoding": "x"}],
)
def test_bad_options(tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Csv(save(tmp_path / "a.csv", GOOD), **option)


def test_public_data(shared_data, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 50_000)
    expected = []
    for name in ("test.csv.gz", "train.csv.gz"):
        with gzip.open(shared_data / "banking77" / name, "rt", newline="") as file:
            expected += csv.DictReader(file)
    assert loaded(shared_data / "banking77") == expected
    with gzip.open(path := shared_data / "movietweetings-100k" / "movies.dat.gz", "rt") as file:
        assert column_of(Loader(TextLines(path), 999), "text") == [line[:-1] for line in file]
