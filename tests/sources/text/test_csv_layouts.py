"""CSV with titles, trailing and long delimiters, dates, and what can be read in two ways."""

import csv
import gzip
import io
import random
import warnings
from datetime import UTC, datetime, timedelta

import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._sources.text import chunks
from gpuloader.formats import Csv
from tests.helpers import column_of
from tests.sources.text.test_formats import GOOD, PAIRS, ROWS, as_csv, loaded, save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
EPOCH = datetime(1970, 1, 1)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 500)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.csv"


@pytest.fixture(params=["scanned", "indexed"])
def reopened(request, tmp_path):
    """Loads a source, if need be through an index that was built before."""

    def load(source, **options):
        if request.param == "indexed":
            options["index"] = index = tmp_path / "index"
            index.unlink(missing_ok=True)
            with warnings.catch_warnings(action="ignore"):
                Dataset(source, **options)
        return loaded(source, **options)

    return load


TITLES = [
    "Sales\n",
    "Sales\nof 2020\nby shop\n\n",
    "Sales, north, 2020\n",
    "Sales,,,\n,,,\n",
    '"Sales\nof 2020"\n',
    "\ufeff# Exported: 2020-01-01\r\n# Source: shop\r\n",
    '# a; b; c; d; e\n#\n# it leaves,"a quote open\n',
    "# made by us\n" * 30,
    "# made by us, for you\n",
]


@pytest.mark.parametrize("title", TITLES, ids=range(len(TITLES)))
def test_a_title_is_passed_over(path, title):
    assert loaded(save(path, title + GOOD)) == PAIRS
    if ",,," not in title:
        assert loaded(save(path, title + "a;b\n1;2\n")) == PAIRS[:1]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("# note\na,b\nx,y\n", [{"a": "x", "b": "y"}]),
        ("Note\n\na,b\nx,y\n", [{"a": "x", "b": "y"}]),
        ("# note\na\n1\n", [{"a": 1}]),
        ("## note\n#a\tb\nx\t1\n", [{"#a": "x", "b": 1}]),
        ("Note\n,a\n0,1\n", [{"column_0": 0, "a": 1}]),
        # These have no title.
        ("# a, b\n1,2\n", [{"# a": 1, "b": 2}]),
        ("#a,b\nx,y\n#z,w\n", [{"#a": "x", "b": "y"}, {"#a": "#z", "b": "w"}]),
        ('#a,"b,c"\nx,y\nz,w\n', [{"#a": "x", "b,c": "y"}, {"#a": "z", "b,c": "w"}]),
        ("#a,b\nx,y;z\nu,v;w\n", [{"#a": "x", "b": "y;z"}, {"#a": "u", "b": "v;w"}]),
        ("#tag\n#x\ny\n", [{"#tag": "#x"}, {"#tag": "y"}]),
        ('a\n"b,c\n1,2\n3,4"\n', [{"a": "b,c\n1,2\n3,4"}]),
    ],
)
def test_what_is_the_header(path, reopened, text, rows):
    assert reopened(save(path, text)) == rows


@pytest.mark.parametrize(
    "text",
    [
        "text\nhello, world\ngood, bye\n",
        "price\n1,5\n2,5\n",
        "a,b\nfirst,1,2\nsecond,3,4\n",
        "a,b\nx,y\nc,d,e\n1,2,3\n",
        "# note\nx,1\ny,2\n",
        "name,\nann,x\nbob,y\n",
        "# note\n# more, still\na,b\nx,y\n",
    ],
)
def test_a_top_with_two_readings_is_refused(path, text):
    with pytest.raises(DataError, match=r"line \d: .*skip_rows="):
        Dataset(save(path, text))


def test_a_title_as_wide_as_the_table(path):
    with pytest.warns(UserWarning, match="among its numbers.*skip_rows="):
        assert len(loaded(save(path, "Sales,north\n" + GOOD))) == 201
    assert loaded(Csv(path, skip_rows=1)) == PAIRS


def test_lines_are_counted_from_above_the_title(path):
    with pytest.raises(DataError, match="line 204: '1' has 1 field"):
        Dataset(save(path, "Sales\n\n" + GOOD + "1\n"))


@pytest.mark.parametrize("delimiter", [",", "\t", "::"])
@pytest.mark.parametrize(("in_header", "in_rows"), [(0, 1), (1, 0), (1, 1), (0, 3), (1, 2)])
def test_trailing_delimiters(path, reopened, delimiter, in_header, in_rows):
    header, rows = as_csv(delimiter="\2", lineterminator="\1").split("\1", 1)
    text = header + "\2" * in_header + "\n" + rows.replace("\1", "\2" * in_rows + "\r\n")
    text = text.replace("\2two\nlines\2", '\2"two\nlines"\2').replace("\2\n\2", '\2"\n"\2')
    text = text.replace("a,b;c", '"a,b;c"').replace("\2", delimiter)
    source = Csv(save(path, text), delimiter=delimiter if len(delimiter) > 1 else None)
    assert reopened(source) == ROWS


def test_trailing_delimiters_in_only_some_rows(path, reopened):
    for first, odd in [("1,2", "1,2,"), ("1,2,", "1,2")]:
        text = "a,b\n" + f"{first}\n" * 199 + f"{odd}\n"
        with pytest.warns(UserWarning, match="a.csv, line 201: this row ends in more delimiters"):
            assert reopened(save(path, text)) == PAIRS
        with pytest.raises(DataError, match="line 202: '1,2,3' has 3 field"):
            Dataset(save(path, text + "1,2,3\n"), columns="a")


@pytest.mark.filterwarnings("ignore:.*a quoted field runs over")
@pytest.mark.parametrize("seed", range(12))
def test_a_long_delimiter(path, monkeypatch, seed):
    warnings.filterwarnings("ignore", ".*a quoted field runs over lines")
    rng = random.Random(seed)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", rng.randrange(8, 90))
    delimiter = rng.choice(["::", "|~|", "¦", " | "])
    pieces = ['"', "\n", "\r", "\1", delimiter, delimiter[0], "é"]
    rows = [
        ["x" + "".join(rng.choices(pieces, k=rng.randrange(4))) + "y" for _ in "ab"]
        for _ in range(40)
    ]

    def field(text):
        is_plain = delimiter not in text and not {"\n", "\r"} & set(text)
        return text if is_plain and rng.random() < 0.7 else '"' + text.replace('"', '""') + '"'

    ending = rng.choice(["\n", "\r\n", "\r"])
    text = ending.join(delimiter.join(map(field, row)) for row in [["a", "b"], *rows])
    assert loaded(Csv(save(path, text), delimiter=delimiter)) == [{"a": a, "b": b} for a, b in rows]


def test_public_data_with_two_colons(shared_data, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 50_000)
    names, movies = ["id", "title", "genres"], shared_data / "movietweetings-100k" / "movies.dat.gz"
    with gzip.open(movies, "rt", encoding="utf-8") as file:
        expected = [dict(zip(names, line[:-1].split("::"), strict=True)) for line in file]
    assert loaded(Csv(movies, delimiter="::", names=names)) == expected


@pytest.mark.parametrize(
    "date_format",
    ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y%m%d", "%Y-%d-%m", "%d %b %Y %I:%M %p",
     "%d/%m/%Y %H:%M:%S.%f", "%d/%m/%Y %H:%M %z"],
)  # fmt: skip
def test_date_format(path, reopened, date_format):
    rng, start = random.Random(0), datetime(1990, 1, 1, tzinfo=UTC)
    times = [start + timedelta(seconds=rng.uniform(0, 1e9)) for _ in range(80)]
    texts = [time.strftime(date_format).replace("+0000", "-0830") for time in times]
    unit = timedelta(microseconds=1) if "%M" in date_format else timedelta(days=1)
    parsed = [datetime.strptime(text, date_format) for text in texts]
    expected = [(time - EPOCH.replace(tzinfo=time.tzinfo and UTC)) // unit for time in parsed]
    save(path, "n;day;word\n202411;NA;x\n" + "".join(f"202411; {text};x\n" for text in texts))
    rows = reopened(Csv(path, date_format=date_format, decimal=","), fill_null=-1)
    assert rows == [{"n": 202411, "day": day, "word": "x"} for day in [-1, *expected]]


@pytest.mark.parametrize("bad", ["31/02/2024", "1/2/24", "2024-01-15", "soon"])
def test_a_date_that_does_not_follow_its_format(path, reopened, bad):
    save(path, "n,day\n" + "1,15/01/2024\n" * 99 + f"1,{bad}\n")
    cause = f"line 101: column 'day' has '{bad}', which does not follow"
    with pytest.warns(UserWarning, match=cause):
        assert reopened(Csv(path, date_format="%d/%m/%Y"))[-1]["day"] == bad
    with pytest.raises(DataError, match=cause):
        Dataset(Csv(path, date_format={"day": "%d/%m/%Y"}))


def test_date_formats_by_column(path, reopened):
    save(path, "a,b,id\n02/01/1970,19700103,19700104\n")
    formats = {"b": "%Y%m%d", "a": "%d/%m/%Y"}
    assert reopened(Csv(path, date_format=formats)) == [{"a": 1, "b": 2, "id": 19700104}]
    assert reopened(Csv(path, date_format=formats), dtypes={"a": str})[0]["a"] == "02/01/1970"
    with pytest.raises(ValueError, match="date_format: no column 'c'"):
        Dataset(Csv(path, date_format={"c": "%Y"}))


@pytest.mark.parametrize(
    "option",
    [
        {"date_format": "dd/MM/yyyy"},
        {"date_format": "%Q"},
        {"date_format": ["%Y"]},
        {"delimiter": r"\s+"},
        {"skip_empty_rows": "no"},
    ],
)
def test_bad_options(path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Csv(save(path, GOOD), **option)


def test_options_tell_caches_and_indexes_apart(path, tmp_path):
    save(path, "a,b\n02/01/1970,1\n")
    day_first = {"date_format": "%d/%m/%Y"}
    options = [day_first, {"date_format": "%m/%d/%Y"}, day_first | {"skip_empty_rows": False}]
    cached = [Dataset(Csv(path, **each)).cache(tmp_path / "cache") for each in options]
    assert [data.column("a").tolist() for data in cached] == [[1], [31], [1]]
    assert len(list((tmp_path / "cache").iterdir())) == 3
    Dataset(Csv(path, **day_first, index=tmp_path / "index"))
    for other in [*options[1:], {}]:
        with pytest.raises(DataError, match="was made for csv with"):
            Dataset(Csv(path, **other, index=tmp_path / "index"))


@pytest.mark.parametrize(("above", "empty"), [(1, 1), (124, 1), (3, 600)])
def test_a_row_of_nulls(path, reopened, above, empty):
    save(path, "a,b\n" + "1,2\n" * above + ",\n" * empty + "1,2\n")
    with pytest.warns(UserWarning, match=f"a.csv, line {above + 2}: .*skip_empty_rows=False"):
        assert reopened(path, columns="b") == [{"b": 2}] * (above + 1)
    assert reopened(Csv(path, skip_empty_rows=True)) == PAIRS[: above + 1]
    kept = reopened(Csv(path, skip_empty_rows=False), fill_null=0)
    assert kept == PAIRS[:above] + [{"a": 0, "b": 0}] * empty + PAIRS[:1]


def test_empty_rows_that_are_no_data(path):
    assert loaded(save(path, GOOD.replace("\n", "\n\n", 9) + ",\n" * 600)) == PAIRS
    assert loaded(save(path, "a\n1\n\n\n")) == [{"a": 1}]


def test_an_empty_line_in_one_column(path, reopened):
    save(path, 'a\r\n"1"\r\n\r\n2\r\n')
    with pytest.warns(UserWarning, match="line 3: the file has one column.*skip_empty_rows"):
        assert reopened(path) == [{"a": 1}, {"a": 2}]
    assert reopened(Csv(path, skip_empty_rows=False), fill_null=0) == [{"a": n} for n in (1, 0, 2)]


def test_many_files_get_one_warning(tmp_path):
    for name in "abc":
        save(tmp_path / f"{name}.csv", "a,b\n1,2\n,\n1,2\n")
    with pytest.warns(UserWarning, match=r"a.csv, line 3 \(and in 2 more") as caught:
        Dataset(tmp_path)
    assert len(caught) == 1


def test_a_quote_that_swallows_rows(tmp_path, reopened):
    top = "n\ttext\n" + "0\tok\n" * 200
    text = top + '1\t"Great\n0\tbad\n1\t6 foot 2"\n0\tok\n'
    path = save(tmp_path / "a.tsv", text)
    with pytest.warns(UserWarning, match="a.tsv, line 202: .*quoting=False"):
        texts = [row["text"] for row in reopened(path)]
    assert texts == [row["text"] for row in csv.DictReader(io.StringIO(text), delimiter="\t")]
    assert len(reopened(Csv(path, quoting=False))) == 204
    assert reopened(save(path, top + '1\t"two\nlines"\n'))[-1]["text"] == "two\nlines"


def test_a_point_that_may_separate_thousands(path, reopened):
    text = "id;sum\n" + '"\n";950\n' * 99 + "x;1.200\n"
    with pytest.warns(UserWarning, match="line 200: column 'sum' has '1.200'.*decimal=\",\""):
        assert reopened(save(path, text))[-1]["sum"] == 1.2
    assert reopened(path, dtypes={"sum": float})[-1]["sum"] == 1.2
    assert reopened(Csv(path, decimal=","))[-1]["sum"] == 1200
    for unambiguous in (text + "x;2.5\n" * 99, text + "x;0.125\n", text.replace(";", ",")):
        assert reopened(save(path, unambiguous))[99]["sum"] == 1.2


def test_thousands_beside_a_decimal_comma(path):
    save(path, "a;b\n-1.234.567,5;1\n1\xa0234,25;1\n12,5;1\n")
    assert column_of(Loader(Csv(path, decimal=","), 9), "a") == [-1234567.5, 1234.25, 12.5]
    with pytest.raises(DataError, match=r"has '1\.5'"):
        Dataset(Csv(save(path, "a;b\n1.5;1\n"), decimal=","))


@pytest.mark.parametrize(
    ("usual", "last", "line", "remedy"),
    [
        ("15/01/2024", "1/2/2024", 2, "date_format="),
        ("15.01.2024 10:30", "NA", 2, "date_format="),
        ("Jan 3 2024", "3 February 2024", 2, "date_format="),
        ("2024-01-15", "2024-02-31", 101, "date_format="),
        ("2024-01-15", "unknown", 101, "date_format="),
        ("$1.50", "20 %", 2, "units"),
    ],
)
def test_values_that_stay_text(path, reopened, usual, last, line, remedy):
    save(path, "n,x\n" + f"1,{usual}\n" * 99 + f"1,{last}\n")
    with pytest.warns(UserWarning, match=f"a.csv, line {line}: column 'x' has .*{remedy}"):
        assert [row["x"] for row in reopened(path)] == [usual] * 99 + [last]
    assert reopened(path, dtypes={"x": str})[-1]["x"] == last
    assert reopened(path, columns="n") == [{"n": 1}] * 100


def test_text_that_is_no_date(path):
    texts = ["1.2.10", "10.0.0.1", "555-123-4567", "3/4", "May", "15/01/2024"]
    assert column_of(Loader(save(path, "\n".join(["x", *texts])), 9), "x") == texts
