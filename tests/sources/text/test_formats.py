"""CSV, JSON Lines, text lines and Arrow IPC, against Python's own `csv` and `json`."""

import csv
import gzip
import io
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
from gpuloader._sources.text import chunks
from gpuloader.formats import ArrowIpc, Csv, JsonLines, TextLines
from tests.helpers import column_of, rows_of, write
from tests.servers import Server, files_in
from tests.sources.text.samples import (
    NAMES,
    PAIRS,
    PAIRS_CSV,
    PAIRS_JSON,
    ROWS,
    as_csv,
    as_json,
    load_rows,
    quote,
    save,
    save_rows,
)


@pytest.mark.parametrize("name", NAMES)
def test_each_format_can_be_pickled_sharded_filtered_and_resumed(tmp_path, name):
    path = save_rows(tmp_path / name)
    dataset = pickle.loads(pickle.dumps(Dataset(path)))
    types = [field.type for field in dataset.schema.values()]
    assert types == ["int64", "float64", "string", "bool"]
    shards = [Loader(dataset, 8, rank=rank, world_size=3, buffer_bytes=8000) for rank in range(3)]
    assert [row for shard in shards for row in rows_of(shard)] == ROWS
    last_notes = load_rows(path, columns="note", filter=pc.field("id") > 100)
    assert last_notes == [{"note": row["note"]} for row in ROWS[101:]]

    settings = {"batch_size": 8, "shuffle": True, "buffer_bytes": 20_000}
    with Loader(dataset, **settings) as loader:
        batches = iter(loader)
        seen = column_of([next(batches) for _ in range(4)])
        state = loader.state_dict()
        rest = column_of(batches)
    assert sorted(seen + rest) == list(range(120))
    assert seen + rest != list(range(120))

    # The state suits a copy of the file, but not a file with other contents.
    (tmp_path / "moved").mkdir()
    resumed = Loader(shutil.copy(path, tmp_path / "moved"), **settings)
    resumed.load_state_dict(state)
    assert column_of(resumed) == rest
    save_rows(path, [{**ROWS[0], "id": 5}, *ROWS[1:]])
    with pytest.raises(ValueError, match="data"):
        Loader(path, **settings).load_state_dict(state)


def fingerprint_of(dataset):
    return list(dataset._reader.source.fingerprint())


@pytest.mark.parametrize("name", NAMES)
def test_a_changed_or_removed_file_is_refused(tmp_path, name):
    path = save_rows(tmp_path / name)
    dataset = Dataset(path)
    before = fingerprint_of(dataset)
    assert fingerprint_of(Dataset(path)) == before
    os.utime(path, (1, 1))
    assert fingerprint_of(Dataset(path)) != before
    with pytest.raises(DataError, match=f"{name} has changed"):
        list(Loader(dataset, 8))
    path.unlink()
    with pytest.raises(DataError, match=f"{name} was removed"):
        list(Loader(dataset, 8))


def test_options_change_a_caches_key(tmp_path):
    path = save(tmp_path / "a.csv", "a,b\n1,x\n")
    sources = [Csv(path), Csv(path, quoting=False), Csv(path, encoding="cp1252"), TextLines(path)]
    for dataset in [*map(Dataset, sources), Dataset(path, dtypes={"a": str})]:
        dataset.cache(tmp_path / "cache")
    assert len(list((tmp_path / "cache").iterdir())) == 5


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.csv.gz", "a.feather", "a.arrow"])
def test_each_format_loads_over_http(tmp_path, name):
    path = save_rows(tmp_path / name)
    with Server(files_in(tmp_path)) as server:
        assert load_rows(f"{server.url}/") == ROWS
        dataset = Dataset(f"{server.url}/{name}?signature=1")
        server.reset()
        assert rows_of(Loader(dataset, 5, rank=3, world_size=4)) == ROWS[90:]
        if name in ("a.csv", "a.jsonl"):  # a rank fetches only its own part of plain text
            assert server.sent < path.stat().st_size / 2


def test_a_gzipped_file_is_not_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1 << 16)
    path = save(tmp_path / "a.txt.gz", ("x" * 999 + "\n") * 10_000)
    Dataset(save(tmp_path / "imports.txt", "x"))  # so that imports are not counted
    tracemalloc.start()
    try:
        pieces = Dataset(path)._reader.source.stream(0, ["text"], 100)
        assert [piece.num_rows for piece in pieces] == [100] * 100
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < 2_000_000  # of 10 MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(12))
def test_random_csv_is_cut_only_between_records(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", rng.randrange(8, 90))

    def random_field():
        text = "".join(rng.choices('"\n\r,xé ', k=rng.randrange(5)))
        return rng.choice([quote("x" + text), 'x"', 'x""y', "x"])

    ending = rng.choice(["\n", "\r\n", "\r"])
    records = [f"{random_field()},{random_field()}" for _ in range(40)]
    text = ending.join(["a,b", *records])
    path = save(tmp_path / rng.choice(["a.csv", "a.csv.gz"]), text)
    assert load_rows(path) == list(csv.DictReader(io.StringIO(text, newline="")))


def gzip_in_two_members(text):
    return gzip.compress(text[:99].encode()) + gzip.compress(text[99:].encode())


ENCODINGS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "no last line break": lambda text: text[:-1],
    "gzip in two members": gzip_in_two_members,
}
CSV_SPELLINGS = {
    **{name: encode(as_csv()) for name, encode in ENCODINGS.items()},
    "CRLF": as_csv(lineterminator="\r\n"),
    "CR": as_csv(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons": as_csv(delimiter=";"),
    "bars": as_csv(delimiter="|"),
    "Excel's hint": "sep=:\n" + as_csv(delimiter=":"),
    "empty rows": "\n,,,\n" + as_csv().replace("\n7,", "\n\n,,,\n  \n7,") + ",,,\n" * 300,
    "a last delimiter": as_csv(lineterminator=",\n", quoting=csv.QUOTE_ALL),
    "padding": as_csv().replace("id,price", " id , price").replace("\n7,", "\n +7 , "),
}


@pytest.mark.parametrize("spelling", CSV_SPELLINGS)
def test_csv_loads_however_people_save_it(tmp_path, spelling):
    path = save(tmp_path / "a.csv", CSV_SPELLINGS[spelling])
    assert load_rows(path) == ROWS
    assert load_rows(path, columns="note") == [{"note": row["note"]} for row in ROWS]


@pytest.mark.parametrize("spelling", [*ENCODINGS, "CRLF"])
def test_lines_load_however_people_save_them(tmp_path, spelling):
    encode = ENCODINGS.get(spelling, lambda text: text.replace("\n", "\r\n"))
    with_blank_lines = as_json().replace("\n", "\n\n  \n", 9)
    assert load_rows(save(tmp_path / "a.jsonl", encode(with_blank_lines))) == ROWS
    lines = ["", ' "é", \u2028 ', "1"] * 90
    path = save(tmp_path / "a.txt", encode("\n".join(lines) + "\n"))
    assert column_of(Loader(path, 64), "text") == lines


# A text that is refused, a pattern for the error, and the options with which it loads.
REPAIRABLE = [
    (PAIRS_CSV.removeprefix("a,b\n"), "line 1: .*names=", {"names": ["a", "b"]}),
    (
        PAIRS_CSV.replace("a,b", "a,a"),
        "2 columns are called 'a'",
        {"names": ["a", "b"], "skip_rows": 1},
    ),
    ("a;b\n" + "1,0;2\n" * 200, "column 'a' has '1,0'.*decimal=", {"decimal": ","}),
    (PAIRS_CSV.encode("utf-16-le"), "UTF-16.*encoding=", {"encoding": "utf-16-le"}),
    (PAIRS_CSV.encode() + b"1\xa0,2", "line 202: byte 0xa0.*encoding=", {"encoding": "cp1252"}),
]


@pytest.mark.parametrize(("text", "cause", "options"), REPAIRABLE, ids=range(len(REPAIRABLE)))
def test_a_message_names_the_option_that_mends_it(tmp_path, text, cause, options):
    path = save(tmp_path / "a.csv", text)
    with pytest.raises(DataError, match=f"a.csv.*{cause}"):
        Dataset(path)
    assert load_rows(Csv(path, **options))[:200] == PAIRS


# A file's name, its contents, and a pattern for the error.
REFUSED = [
    ("a.csv", PAIRS_CSV + "1,2,3\n", "line 202: '1,2,3' has 3 field"),
    ("a.csv", PAIRS_CSV + "1\n", "line 202: '1' has 1 field"),
    ("a.csv", PAIRS_CSV + '1,"x\n2,y\n', "line 202: .*close its quote"),
    ("a.csv", PAIRS_CSV + '1,"x\n2,"y"\n', "line 202: a quote is left open"),
    ("a.csv", PAIRS_CSV + PAIRS_CSV, "line 202: the header comes again"),
    ("a.csv", PAIRS_CSV + '1,"1,234"\n', "column 'b' has '1,234'"),
    ("a.csv", gzip.compress(PAIRS_CSV.encode())[:-9], "truncated"),
    ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.csv.xz", lzma.compress(PAIRS_CSV.encode()), "not with gzip"),
    ("a.jsonl", PAIRS_JSON + '{"a": 1, "b"', "line 201: it is not JSON"),
    ("a.jsonl", PAIRS_JSON + "null\n", "line 201: .*one JSON object on each line"),
    ("a.jsonl", PAIRS_JSON + '{"a": 1, "a": 2}\n', "line 201: .*twice"),
    ("a.jsonl", PAIRS_JSON + '{"a": "x"}\n', "line 201: .*a.*one type"),
    ("a.jsonl", PAIRS_JSON + "\n" * 999 + '{"a": "x"}\n', "from line .*changes its type"),
    ("a.jsonl", PAIRS_JSON + as_json([{"a": 2**64}]), "(line 201: .*64 bits|would round)"),
    ("a.jsonl", as_json([{"a": [2**53 + 1]}, *[{}] * 400, {"a": [0.5]}]), "'a' .* would round"),
    ("a.jsonl", "\n", "is empty"),
    ("a.csv", "", "is empty"),
    ("a.arrow", PAIRS_CSV, "not a readable Arrow"),
    ("a.feather", b"ARROW1\0\0" + bytes(50), "not a readable Arrow"),
]


@pytest.mark.parametrize(("name", "data", "cause"), REFUSED, ids=range(len(REFUSED)))
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, data, cause):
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
def test_a_csv_column_gets_a_type_that_holds_its_late_values(tmp_path, early, late, expected):
    """Where `expected` is None, only text can hold both values as they are."""
    path = save(tmp_path / "a.csv", "id,x\n" + f"0,{early}\n" * 300 + f"0,{late}\n")
    first, last = expected or [early, late]
    assert column_of(Loader(Dataset(path, fill_null=-1), 99), "x") == [first] * 300 + [last]


@pytest.mark.parametrize("late", ["12 kg", "true", "0x1F"])
def test_numbers_that_turn_into_text_warn(tmp_path, late):
    path = save(tmp_path / "a.csv", PAIRS_CSV + f"1,{late}\n")
    with pytest.warns(UserWarning, match=f"column 'b' has '{late}' among its numbers"):
        assert [row["b"] for row in load_rows(path)] == ["2"] * 200 + [late]


@pytest.mark.parametrize(
    ("early", "late"),
    [(1, 2.5), (1, 2**64 - 1), (0.5, 1e300), ("2020-01-01", "soon"), ([], [1]), ([1], [0.5])],
)
def test_a_json_column_gets_a_type_that_holds_its_late_values(tmp_path, early, late):
    rows = [{"x": early}] * 200 + [{"x": late}]
    assert load_rows(save(tmp_path / "a.jsonl", as_json(rows))) == rows


def test_late_json_keys_are_loaded_and_unwanted_ones_ignored(tmp_path):
    late = [{"a": 1, "b": "x", "c": 2**70, "s": {"t": [None, 3]}}, {"a": 2**63 + 1}, {"a": -1}]
    path = save(tmp_path / "a.jsonl", PAIRS_JSON + as_json(late))
    rows = load_rows(path, columns=["a", "s"], fill_null=0, dtypes={"a": float})
    expected = [{"a": 1, "s.t": []}, {"a": 1, "s.t": [0, 3]}, {"a": 2.0**63, "s.t": []}]
    assert rows[199:202] == expected


def test_nan_in_json_is_null(tmp_path):
    rows = [{"x": float("nan"), "s": '\\" NaN'}, {"x": 0.5, "s": float("nan")}]
    filled = load_rows(save(tmp_path / "a.jsonl", as_json(rows)), fill_null={"x": 9, "s": "-"})
    assert filled == [{"x": 9, "s": '\\" NaN'}, {"x": 0.5, "s": "-"}]


def test_a_space_after_each_delimiter_is_dropped(tmp_path):
    path = save(tmp_path / "a.csv", "a, b, c\n1, x y, 2\n")
    assert load_rows(path) == [{"a": 1, "b": "x y", "c": 2}]


def test_dtypes_and_columns_reach_the_parser(tmp_path):
    path = save(tmp_path / "a.csv", 'zip,code,money\n1.50,007,"1,5"\n+20,,\n')
    options = {"columns": ["to", "code"], "rename": {"zip": "to"}, "fill_null": 0}
    for source in (path, Csv(path)):
        rows = load_rows(source, dtypes={"to": str, "code": "int32"}, **options)
        assert rows == [{"to": "1.50", "code": 7}, {"to": "+20", "code": 0}]
    with pytest.raises(ValueError, match="did you mean 'money'"):
        Dataset(path, columns="mony")


def test_quotes_may_be_plain_text_and_a_file_may_have_one_column(tmp_path):
    path = save(tmp_path / "a.tsv", 'a\tb\n"Hi," he said\t"\n')
    assert load_rows(Csv(path, quoting=False)) == [{"a": '"Hi," he said', "b": '"'}]
    with pytest.warns(UserWarning, match="one column, and its empty lines are passed over"):
        assert load_rows(save(tmp_path / "a.csv", "a\n1\n\n2\n")) == [{"a": 1}, {"a": 2}]
    assert load_rows(save(tmp_path / "a.csv", 'a\n""\n2\n'), fill_null=0) == [{"a": 0}, {"a": 2}]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "feather"])
def test_files_in_a_folder_may_differ_if_they_share_a_column(tmp_path, suffix):
    for day, row in {2: {"a": 1, "b": 2}, 10: {"c": 4, "a": 3}}.items():
        (tmp_path / f"day={day}").mkdir()
        save_rows(tmp_path / f"day={day}" / f"0.{suffix}", [row])
    for name in ("LICENSE.txt", "_SUCCESS", "labels.json"):
        save(tmp_path / name, "not data")
    expected = [{"a": 1, "b": 2, "c": 0, "day": 2}, {"a": 3, "b": 0, "c": 4, "day": 10}]
    assert load_rows(tmp_path, fill_null=0) == load_rows(f"{tmp_path}/*/*", fill_null=0) == expected
    with pytest.raises(DataError, match=r"day=10.*column 'b' has nulls"):
        list(Loader(tmp_path, 1))
    save_rows(tmp_path / f"other.{suffix}", [{"y": 1, "z": 1}])
    with pytest.raises(DataError, match="shares no column"):
        Dataset(tmp_path)


@pytest.mark.parametrize("parquet_name", ["a.parquet", "000000_0"])
def test_formats_do_not_mix_and_parquet_wins_its_folder(tmp_path, parquet_name):
    csv_path = save(tmp_path / "a.csv", PAIRS_CSV)
    save(tmp_path / "b.jsonl", PAIRS_JSON)
    with pytest.raises(DataError, match=r"a.csv and .*b.jsonl are in different formats"):
        Dataset(tmp_path)
    assert load_rows(JsonLines(tmp_path)) == PAIRS
    parquet_path = write(tmp_path / parquet_name, {"id": [1]})
    assert load_rows(tmp_path) == [{"id": 1}]
    with pytest.raises(DataError, match="different formats"):
        Dataset([csv_path, parquet_path])


def test_a_file_may_have_no_rows(tmp_path):
    empty = [save(tmp_path / "0.csv", ""), save(tmp_path / "1.csv", "a,b")]
    assert repr(Dataset(empty)) == "Dataset(0 rows, a: float64, b: float64)"
    assert load_rows([*empty, save(tmp_path / "2.csv", PAIRS_CSV)]) == PAIRS
    assert len(Dataset(save(tmp_path / "a.txt", ""))) == 0


def test_arrow_keeps_nested_and_dictionary_types(tmp_path):
    table = pa.table({"l": [[1], None, [2, 3]], "d": pa.array(["x", "y", "x"]).dictionary_encode()})
    with pa.ipc.new_file(tmp_path / "a.bin", table.schema) as writer:
        writer.write_table(table, 2)
    source = pickle.loads(pickle.dumps(ArrowIpc(tmp_path / "a.bin")))
    assert Dataset(source)._reader.source.read(0, ["l", "d"]).equals(table)
    assert Dataset(source).column("l").tolist() == [[1], [], [2, 3]]
    assert load_rows(source, columns="d") == [{"d": "x"}, {"d": "y"}, {"d": "x"}]


@pytest.mark.parametrize(
    "option",
    [{"delimiter": ""}, {"names": "ab"}, {"skip_rows": -1}, {"decimal": ";"}, {"encoding": "x"}],
)
def test_a_bad_option_is_refused_by_name(tmp_path, option):
    (option_name,) = option
    with pytest.raises(ValueError, match=option_name):
        Csv(save(tmp_path / "a.csv", PAIRS_CSV), **option)


def test_public_csv_and_text_load_as_in_python(shared_data, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 50_000)
    expected = []
    for name in ("test.csv.gz", "train.csv.gz"):
        with gzip.open(shared_data / "banking77" / name, "rt", newline="") as file:
            expected += csv.DictReader(file)
    assert load_rows(shared_data / "banking77") == expected
    path = shared_data / "movietweetings-100k" / "movies.dat.gz"
    with gzip.open(path, "rt") as file:
        assert column_of(Loader(TextLines(path), 999), "text") == [line[:-1] for line in file]
