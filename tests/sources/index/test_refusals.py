"""An index is refused if it is damaged, or was built for other files or options."""

import os
import shutil

import pyarrow.compute as pc
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader.formats import Csv, ImageFolder, TextLines
from tests.helpers import (
    Counting,
    rows_of,
)
from tests.sources.index.helpers import (
    ID,
    assert_alike,
    traits_of,
    write_days_as,
)


def test_an_index_serves_only_the_format_options_that_it_was_built_with(tmp_path, index):
    path = tmp_path / "rents.dat"
    path.write_bytes(b"Rents\nst\xe4dt;rent\n01067;8,5\n")
    options = {"skip_rows": 1, "decimal": ",", "encoding": "latin-1"}
    dataset = Dataset(Csv(path, index=index, **options))
    assert rows_of([dataset[:]]) == [{"städt": "01067", "rent": 8.5}]
    assert_alike(Csv(path, **options), index, tmp_path / "caches")
    for other in [path, Csv(path, **options | {"decimal": "."}), TextLines(path)]:
        with pytest.raises(DataError, match=r"data\.index was made for .*csv with"):
            Dataset(other, index=index)
    with pytest.raises(ValueError, match="only once"):
        Dataset(Csv(path, index=index), index=index)
    with pytest.raises(FileNotFoundError, match="no such file"):
        Csv(tmp_path / "absent.csv")


def test_a_filter_on_text_holds_only_for_the_types_that_it_saw(tmp_path, index):
    path = tmp_path / "a.csv"
    path.write_text("id,code\n0,1\n1,NA\n2,\n")
    options = {"filter": pc.field("code").is_null(), "columns": "id", "index": index}
    assert Dataset(path, dtypes={"id": "i2"}, **options).column("id").tolist() == [1, 2]
    with pytest.raises(DataError, match="filter read 'code' as int64"):
        Dataset(path, dtypes={"code": str}, **options | {"columns": None})


def test_a_column_that_cannot_be_indexed_is_left_out(tmp_path, index):
    path = tmp_path / "a.jsonl"
    path.write_text('{"id": 0, "odd": 1}\n{"id": 1, "odd": "x"}\n')
    with pytest.raises(DataError, match="odd"):
        Dataset(path, index=index)
    assert os.listdir(index.parent) == []
    assert len(assert_alike(path, index, tmp_path / "caches", columns="id")) == 2
    with pytest.raises(DataError, match="built without the column 'odd'"):
        Dataset(path, index=index)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "arrow"])
def test_a_listed_file_that_has_changed_is_an_error(suffix, days, index, tmp_path, device):
    folder = days if suffix == "parquet" else write_days_as(tmp_path / "text", suffix)
    Dataset(folder, index=index)
    path = folder / "day=2" / f"part.{suffix}"
    shutil.copyfile(folder / "day=0" / f"part.{suffix}", path)
    with pytest.raises(DataError, match=r"day=2.*has changed since the index .*data\.index"):
        list(Loader(Dataset(folder, index=index), 7))
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"day=2.*was removed since the index"):
        list(Loader(Dataset(folder, index=index), 7))


def test_an_index_of_another_source_or_filter_is_refused(days, index):
    values = list(range(1000))
    Dataset(days, filter=ID.isin(values), index=index)
    assert len(Dataset(f"{days}/", filter=ID.isin(values), index=index)) == 80
    before = index.read_bytes()
    for source, expression, cause in [
        (days / "day=1", ID.isin(values), "another source"),
        ([days, days], ID.isin(values), "another source"),
        (days, None, "has no filter"),
        (days, ID > 3, r"has the filter \(id > 3\)"),
        (days, ID.isin([*values[:50], -1, *values[51:]]), "was made with the filter"),
    ]:
        with pytest.raises(DataError, match=cause):
            Dataset(source, filter=expression, index=index)
    assert index.read_bytes() == before


def test_an_unsuitable_source_or_path_is_refused(days, index, tmp_path):
    (tmp_path / "pets" / "dog").mkdir(parents=True)
    (tmp_path / "pets" / "dog" / "rex.png").touch()
    Dataset({"x": [1]}).cache(tmp_path / "cache")
    rows = ({"x": row} for row in range(3))
    sources = [
        {"x": [1]},
        [{"x": 1}],
        rows,
        Counting(),
        Dataset(days),
        tmp_path / "cache",
        tmp_path / "pets",
        ImageFolder(tmp_path / "pets"),
    ]
    for source in sources:
        with pytest.raises(ValueError, match=r"^index: "):
            Dataset(source, index=index)
    assert not index.exists()
    assert len(list(rows)) == 3  # the generator was not run
    with pytest.raises(TypeError, match="path of a file"):
        Dataset(days, index=True)
    with pytest.raises(IsADirectoryError, match="is a folder"):
        Dataset(days, index=tmp_path)
    with pytest.raises(PermissionError, match="cannot be written"):
        Dataset(days, index=tmp_path / "pets" / "dog" / "rex.png" / "a.index")


def test_a_foreign_or_damaged_file_is_refused_and_left_alone(days, index):
    expected = traits_of(Dataset(days, filter=ID != 5, index=index))
    intact = index.read_bytes()
    foreign = [b"", b"notes", (days / "day=0" / "part.parquet").read_bytes()]
    for content in [*foreign, intact[:60], intact[:-9]]:
        index.write_bytes(content)
        with pytest.raises(DataError, match=r"data\.index.* damaged"):
            Dataset(days, filter=ID != 5, index=index)
        assert index.read_bytes() == content

    positions = range(0, len(intact), 61)
    refused = 0
    for position in positions:
        damaged = bytearray(intact)
        damaged[position] ^= 0x41
        index.write_bytes(damaged)
        try:
            dataset = Dataset(days, filter=ID != 5, index=index)
        except DataError as error:
            if "data.index" in str(error):
                refused += 1
        else:  # the damage is to something that does not matter, such as a member's date
            assert traits_of(dataset) == expected
    assert refused > 0.8 * len(positions)
