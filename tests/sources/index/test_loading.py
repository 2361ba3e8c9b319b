"""A dataset opened through an index is the one opened without it, on the files as they were."""

import itertools
import json
import shutil

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._sources.parquet.footer_cache import FOOTER_CACHE
from gpuloader._sources.text import chunks
from gpuloader.formats import ArrowIpc, Csv, JsonLines, TextLines
from tests.helpers import (
    check_ranks_and_resume,
    column_of,
    run_script,
    write,
)
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns
from tests.random_types import table_of_any_types
from tests.sources.index.helpers import (
    DAY,
    ID,
    assert_alike,
    traits_of,
    write_day,
    write_days_as,
)


def test_columns_of_any_types_load(tmp_path, index, device):
    table = table_of_any_types(5, 90)
    for number in range(3):
        rows = table.slice(30 * number, 30)
        write(tmp_path / "data" / f"{number}.parquet", rows, row_group_size=13)
    dataset = Dataset(tmp_path / "data", fill_null=FILL, index=index)
    FOOTER_CACHE.clear()
    assert_same(loaded_columns(Loader(dataset, 7)), expected_columns(table))


def test_one_index_serves_any_options(days, index, tmp_path):
    empty = pq.read_table(days / "day=0" / "part.parquet", partitioning=None)[:0]
    pq.ParquetWriter(days / "day=0" / "no-row-groups.parquet", empty.schema).close()
    write(days / "day=2" / "no-rows.parquet", empty)
    (days / "README").write_text("not data")
    (days / "schema.pbtxt").write_text(
        'feature { name: "id" int_domain { max: 99 is_categorical: true } '
        'annotation { tag: "target" } } feature { name: "items" value_count { min: 2 max: 2 } }'
    )
    for options in [
        {"columns": "late"},
        {},
        {"columns": ["day", "word"], "targets": [], "row_index": "row"},
        {"dtypes": {"id": "f4"}, "rename": {"word": "w"}, "null_masks": True, "fill_null": 0},
    ]:
        assert_alike(days, index, tmp_path / "caches", **options)
    dataset = Dataset(days, index=index)
    assert dataset.targets == ("id",)
    assert dataset.schema["items"].shape == (2,)
    check_ranks_and_resume(dataset, list(range(80)), shuffle=True)


def test_lists_globs_and_keys_above_the_root_load_alike(days, tmp_path):
    sources = [
        days / "day=3",
        [days / "day=3"],
        [days / "day=2", days / "day=0" / "part.parquet"],
        f"{days}/day=[12]/*.parquet",
        [days / "day=0"] * 2,
    ]
    for number, source in enumerate(sources):
        assert_alike(source, tmp_path / f"{number}.index", tmp_path / "caches")
    # The first index was built for the bare folder, which has no column `day`. In a list it has.
    dataset = assert_alike([days / "day=3"], tmp_path / "0.index", tmp_path / "caches")
    assert "day" in dataset.schema


@pytest.mark.parametrize(
    ("expression", "keeps"),
    [
        (ID.isin([3, 4, 30, 79]), lambda row: row in (3, 4, 30, 79)),
        ((DAY >= 2) & (ID < 70), lambda row: 40 <= row < 70),
        (pc.field("word") == "w1", lambda row: row % 3 == 1 and row // 20 != 1),
        (DAY > 9, lambda row: False),
    ],
)
def test_a_filter_keeps_the_same_rows(days, index, tmp_path, expression, keeps):
    for options in [{"row_index": "row"}, {}, {"columns": "id"}]:
        dataset = assert_alike(days, index, tmp_path / "caches", filter=expression, **options)
        assert dataset.column("id").tolist() == list(filter(keeps, range(80)))


def test_files_that_a_filter_rules_out_are_not_indexed(days, index, tmp_path):
    (days / "day=1" / "part.parquet").write_text("damaged")
    assert len(assert_alike(days, index, tmp_path / "caches", filter=DAY >= 2)) == 40
    with pytest.raises(DataError, match="built without row_index"):
        Dataset(days, filter=DAY >= 2, row_index="row", index=index)


FORMATS = {"csv": Csv, "jsonl": JsonLines, "txt": TextLines, "arrow": ArrowIpc}


@pytest.mark.parametrize("suffix", FORMATS)
def test_files_without_footers_load_alike(suffix, tmp_path, index, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100)
    folder = write_days_as(tmp_path / "data", suffix)
    caches = tmp_path / "caches"
    name = "text" if suffix == "txt" else "id"
    choices = [{"columns": "day"}, {}, {"columns": name, "dtypes": {name: "f4"}}]
    if suffix != "txt":
        choices.append({"dtypes": {"code": str}, "row_index": "row"})
    for options in choices:
        assert_alike(folder, index, caches, **options)
    assert_alike(FORMATS[suffix](folder), index, caches)
    expression = pc.field(name).cast("int64").isin([1, 2, 44])
    filtered = assert_alike(folder, tmp_path / "filtered.index", caches, filter=expression)
    assert list(map(int, filtered.column(name).tolist())) == [1, 2, 44]

    # Opening through an index does not look at the files.
    expected = traits_of(Dataset(folder))
    folder.rename(tmp_path / "away")
    datasets = [Dataset(folder, index=index), Dataset(FORMATS[suffix](folder, index=index))]
    (tmp_path / "away").rename(folder)
    for dataset in datasets:
        assert traits_of(dataset) == expected


def test_a_rank_touches_only_its_own_files(days, index):
    Dataset(days, filter=ID != 5, index=index)
    script = """
        import os, sys, gpuloader, pyarrow.compute as pc
        def refuse_to_list(event, arguments):
            if event in ("os.scandir", "os.listdir") and sys.argv[1] in str(arguments[0]):
                raise AssertionError(arguments)
        sys.addaudithook(refuse_to_list)
        data = gpuloader.Dataset(sys.argv[1], filter=pc.field("id") != 5, index=sys.argv[2])
        loader = gpuloader.Loader(data, 5, rank=0, world_size=4)
        print(len(data), [row for batch in loader for row in batch["id"].tolist()])
    """
    shutil.rmtree(days / "day=2")
    shutil.rmtree(days / "day=3")
    result = run_script(script, days, index)
    count, rows = result.stdout.split(" ", 1)
    assert count == "79", result.stderr
    # A quarter of 79 rows is 19 or 20.
    first_rows = [i for i in range(80) if i != 5]
    assert json.loads(rows) in (first_rows[:19], first_rows[:20])


def test_a_folder_that_has_gained_a_day_still_resumes(days, index):
    loader = Loader(Dataset(days, index=index), 8, shuffle=True)
    seen = column_of(itertools.islice(loader, 3))
    write_day(days, 4)
    resumed = Loader(Dataset(days, index=index), 8, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert sorted(seen + column_of(resumed)) == list(range(80))
    assert len(Dataset(days)) == 100
