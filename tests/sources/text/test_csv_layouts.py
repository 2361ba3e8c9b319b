"""CSV may have titles, unusual delimiters and dates. What has two readings is pointed out."""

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
from tests.sources.text.samples import PAIRS, PAIRS_CSV, ROWS, as_csv, load_rows, quote, save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.csv"


@pytest.fixture(params=["scanned", "indexed"])
def load_either_way(request, tmp_path):
    """A function like `load_rows`. In one of its two forms, it reads an index built before."""

    def load(source, **options):
        if request.param == "indexed":
            options["index"] = tmp_path / "index"
            options["index"].unlink(missing_ok=True)
            with warnings.catch_warnings(action="ignore"):
                Dataset(source, **options)
        return load_rows(source, **options)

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
    assert load_rows(save(path, title + PAIRS_CSV)) == PAIRS
    if ",,," not in title:
        assert load_rows(save(path, title + "a;b\n1;2\n")) == PAIRS[:1]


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
def test_the_header_is_told_from_a_title(path, load_either_way, text, rows):
    assert load_either_way(save(path, text)) == rows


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


def test_a_title_as_wide_as_the_table_gets_a_warning(path):
    with pytest.warns(UserWarning, match="among its numbers.*skip_rows="):
        assert len(load_rows(save(path, "Sales,north\n" + PAIRS_CSV))) == 201
    assert load_rows(Csv(path, skip_rows=1)) == PAIRS


def test_lines_are_counted_from_above_the_title(path):
    with pytest.raises(DataError, match="line 204: '1' has 1 field"):
        Dataset(save(path, "Sales\n\n" + PAIRS_CSV + "1\n"))


@pytest.mark.parametrize("delimiter", [",", "\t", "::"])
@pytest.mark.parametrize(
    ("extra_in_header", "extra_in_rows"), [(0, 1), (1, 0), (1, 1), (0, 3), (1, 2)]
)
def test_delimiters_at_the_ends_of_lines_are_ignored(
    path, load_either_way, delimiter, extra_in_header, extra_in_rows
):
    # The csv module takes no long delimiter, so placeholders are written and then replaced.
    end_mark = "\1"
    delimiter_mark = "\2"
    header, rows = as_csv(delimiter=delimiter_mark, lineterminator=end_mark).split(end_mark, 1)
    header += delimiter_mark * extra_in_header + "\n"
    rows = rows.replace(end_mark, delimiter_mark * extra_in_rows + "\r\n")
    # Given the placeholders, it saw no need to quote these.
    for word in ("two\nlines", "\n", "a,b;c"):
        unquoted = delimiter_mark + word + delimiter_mark
        rows = rows.replace(unquoted, delimiter_mark + quote(word) + delimiter_mark)
    save(path, (header + rows).replace(delimiter_mark, delimiter))
    is_guessed = len(delimiter) == 1
    assert load_either_way(Csv(path, delimiter=None if is_guessed else delimiter)) == ROWS


def test_trailing_delimiters_in_only_some_rows_get_a_warning(path, load_either_way):
    for usual, last in [("1,2", "1,2,"), ("1,2,", "1,2")]:
        text = "a,b\n" + f"{usual}\n" * 199 + f"{last}\n"
        with pytest.warns(UserWarning, match="a.csv, line 201: this row ends in more delimiters"):
            assert load_either_way(save(path, text)) == PAIRS
        with pytest.raises(DataError, match="line 202: '1,2,3' has 3 field"):
            Dataset(save(path, text + "1,2,3\n"), columns="a")


@pytest.mark.filterwarnings("ignore:.*a quoted field runs over")
@pytest.mark.parametrize("seed", range(12))
def test_a_delimiter_may_have_several_bytes(path, monkeypatch, seed):
    warnings.filterwarnings("ignore", ".*a quoted field runs over lines")
    rng = random.Random(seed)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", rng.randrange(8, 90))
    delimiter = rng.choice(["::", "|~|", "¦", " | "])
    pieces = ['"', "\n", "\r", "\1", delimiter, delimiter[0], "é"]

    def random_text():
        return "x" + "".join(rng.choices(pieces, k=rng.randrange(4))) + "y"

    def as_field(text):
        needs_quotes = delimiter in text or "\n" in text or "\r" in text
        if needs_quotes or rng.random() >= 0.7:
            return quote(text)
        return text

    rows = [{"a": random_text(), "b": random_text()} for _ in range(40)]
    ending = rng.choice(["\n", "\r\n", "\r"])
    records = [["a", "b"], *(row.values() for row in rows)]
    text = ending.join(delimiter.join(map(as_field, record)) for record in records)
    assert load_rows(Csv(save(path, text), delimiter=delimiter)) == rows


def test_public_data_split_by_two_colons_loads(shared_data, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 50_000)
    names = ["id", "title", "genres"]
    movies = shared_data / "movietweetings-100k" / "movies.dat.gz"
    with gzip.open(movies, "rt", encoding="utf-8") as file:
        expected = [dict(zip(names, line[:-1].split("::"), strict=True)) for line in file]
    assert load_rows(Csv(movies, delimiter="::", names=names)) == expected


@pytest.mark.parametrize(
    "date_format",
    ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y%m%d", "%Y-%d-%m", "%d %b %Y %I:%M %p",
     "%d/%m/%Y %H:%M:%S.%f", "%d/%m/%Y %H:%M %z"],
)  # fmt: skip
def test_dates_are_parsed_as_strptime_parses_them(path, load_either_way, date_format):
    rng = random.Random(0)
    start = datetime(1990, 1, 1, tzinfo=UTC)
    times = [start + timedelta(seconds=rng.uniform(0, 1e9)) for _ in range(80)]
    texts = [time.strftime(date_format).replace("+0000", "-0830") for time in times]
    unit = timedelta(microseconds=1) if "%M" in date_format else timedelta(days=1)
    epoch = datetime(1970, 1, 1, tzinfo=UTC if "%z" in date_format else None)
    expected = [(datetime.strptime(text, date_format) - epoch) // unit for text in texts]
    save(path, "n;day;word\n202411;NA;x\n" + "".join(f"202411; {text};x\n" for text in texts))
    rows = load_either_way(Csv(path, date_format=date_format, decimal=","), fill_null=-1)
    assert rows == [{"n": 202411, "day": day, "word": "x"} for day in [-1, *expected]]


@pytest.mark.parametrize("bad", ["31/02/2024", "1/2/24", "2024-01-15", "soon"])
def test_a_date_that_does_not_follow_its_format_is_pointed_out(path, load_either_way, bad):
    save(path, "n,day\n" + "1,15/01/2024\n" * 99 + f"1,{bad}\n")
    cause = f"line 101: column 'day' has '{bad}', which does not follow"
    with pytest.warns(UserWarning, match=cause):
        assert load_either_way(Csv(path, date_format="%d/%m/%Y"))[-1]["day"] == bad
    with pytest.raises(DataError, match=cause):
        Dataset(Csv(path, date_format={"day": "%d/%m/%Y"}))


def test_each_column_may_have_its_own_date_format(path, load_either_way):
    save(path, "a,b,id\n02/01/1970,19700103,19700104\n")
    formats = {"b": "%Y%m%d", "a": "%d/%m/%Y"}
    assert load_either_way(Csv(path, date_format=formats)) == [{"a": 1, "b": 2, "id": 19700104}]
    as_text = load_either_way(Csv(path, date_format=formats), dtypes={"a": str})
    assert as_text[0]["a"] == "02/01/1970"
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
def test_a_bad_option_is_refused_by_name(path, option):
    (option_name,) = option
    with pytest.raises(ValueError, match=option_name):
        Csv(save(path, PAIRS_CSV), **option)


def test_options_tell_caches_and_indexes_apart(path, tmp_path):
    save(path, "a,b\n02/01/1970,1\n")
    day_first = {"date_format": "%d/%m/%Y"}
    variants = [day_first, {"date_format": "%m/%d/%Y"}, day_first | {"skip_empty_rows": False}]
    cached = [Dataset(Csv(path, **options)).cache(tmp_path / "cache") for options in variants]
    assert [dataset.column("a").tolist() for dataset in cached] == [[1], [31], [1]]
    assert len(list((tmp_path / "cache").iterdir())) == 3
    Dataset(Csv(path, **day_first, index=tmp_path / "index"))
    for other in [*variants[1:], {}]:
        with pytest.raises(DataError, match="was made for csv with"):
            Dataset(Csv(path, **other, index=tmp_path / "index"))


@pytest.mark.parametrize(("rows_above", "empty_rows"), [(1, 1), (124, 1), (3, 600)])
def test_a_row_of_nulls_is_skipped_with_a_warning_unless_asked_for(
    path, load_either_way, rows_above, empty_rows
):
    save(path, "a,b\n" + "1,2\n" * rows_above + ",\n" * empty_rows + "1,2\n")
    with pytest.warns(UserWarning, match=f"a.csv, line {rows_above + 2}: .*skip_empty_rows=False"):
        assert load_either_way(path, columns="b") == [{"b": 2}] * (rows_above + 1)
    assert load_either_way(Csv(path, skip_empty_rows=True)) == PAIRS[: rows_above + 1]
    kept = load_either_way(Csv(path, skip_empty_rows=False), fill_null=0)
    assert kept == PAIRS[:rows_above] + [{"a": 0, "b": 0}] * empty_rows + PAIRS[:1]


def test_blank_lines_and_empty_last_rows_are_skipped_silently(path):
    assert load_rows(save(path, PAIRS_CSV.replace("\n", "\n\n", 9) + ",\n" * 600)) == PAIRS
    assert load_rows(save(path, "a\n1\n\n\n")) == [{"a": 1}]


def test_an_empty_line_in_a_file_of_one_column_gets_a_warning(path, load_either_way):
    save(path, 'a\r\n"1"\r\n\r\n2\r\n')
    with pytest.warns(UserWarning, match="line 3: the file has one column.*skip_empty_rows"):
        assert load_either_way(path) == [{"a": 1}, {"a": 2}]
    kept = load_either_way(Csv(path, skip_empty_rows=False), fill_null=0)
    assert kept == [{"a": 1}, {"a": 0}, {"a": 2}]


def test_many_files_get_one_warning(tmp_path):
    for name in "abc":
        save(tmp_path / f"{name}.csv", "a,b\n1,2\n,\n1,2\n")
    with pytest.warns(UserWarning, match=r"a.csv, line 3 \(and in 2 more") as caught:
        Dataset(tmp_path)
    assert len(caught) == 1


def test_a_quote_that_swallows_rows_gets_a_warning(tmp_path, load_either_way):
    top = "n\ttext\n" + "0\tok\n" * 200
    text = top + '1\t"Great\n0\tbad\n1\t6 foot 2"\n0\tok\n'
    path = save(tmp_path / "a.tsv", text)
    with pytest.warns(UserWarning, match="a.tsv, line 202: .*quoting=False"):
        texts = [row["text"] for row in load_either_way(path)]
    assert texts == [row["text"] for row in csv.DictReader(io.StringIO(text), delimiter="\t")]
    assert len(load_either_way(Csv(path, quoting=False))) == 204
    assert load_either_way(save(path, top + '1\t"two\nlines"\n'))[-1]["text"] == "two\nlines"


def test_a_point_that_may_separate_thousands_gets_a_warning(path, load_either_way):
    text = "id;sum\n" + '"\n";950\n' * 99 + "x;1.200\n"
    with pytest.warns(UserWarning, match="line 200: column 'sum' has '1.200'.*decimal=\",\""):
        assert load_either_way(save(path, text))[-1]["sum"] == 1.2
    assert load_either_way(path, dtypes={"sum": float})[-1]["sum"] == 1.2
    assert load_either_way(Csv(path, decimal=","))[-1]["sum"] == 1200
    for unambiguous in (text + "x;2.5\n" * 99, text + "x;0.125\n", text.replace(";", ",")):
        assert load_either_way(save(path, unambiguous))[99]["sum"] == 1.2


def test_thousands_may_be_separated_beside_a_decimal_comma(path):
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
def test_dates_and_amounts_that_stay_text_get_a_warning(
    path, load_either_way, usual, last, line, remedy
):
    save(path, "n,x\n" + f"1,{usual}\n" * 99 + f"1,{last}\n")
    with pytest.warns(UserWarning, match=f"a.csv, line {line}: column 'x' has .*{remedy}"):
        assert [row["x"] for row in load_either_way(path)] == [usual] * 99 + [last]
    assert load_either_way(path, dtypes={"x": str})[-1]["x"] == last
    assert load_either_way(path, columns="n") == [{"n": 1}] * 100


def test_text_that_is_no_date_gets_no_warning(path):
    texts = ["1.2.10", "10.0.0.1", "555-123-4567", "3/4", "May", "15/01/2024"]
    assert column_of(Loader(save(path, "\n".join(["x", *texts])), 9), "x") == texts
