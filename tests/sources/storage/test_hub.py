"""`hf://`, with the real client against a mock on loopback."""

import pickle
import shutil
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._sources.storage import hub as hub_store
from tests.helpers import column_of, loader_threads, run_script, write
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns
from tests.random_types import table_of_any_types

URL = "hf://datasets/me/data"


def opened(hub, path="", **options):
    return Dataset(URL + path, storage_options=hub.options, **options)


def ids(hub, path="", **options):
    return column_of(Loader(opened(hub, path, **options), 50))


def test_a_repository_loads_as_it_does_from_disk(device, hub, tmp_path):
    table = table_of_any_types(5, 120)
    names = ["day=2/a [1] é#%20@b.parquet", "day=10/part-2.parquet", "day=10/part-10.PQ"]
    for index, name in enumerate(names):
        write(tmp_path / name, table[40 * index :][:40], row_group_size=25)
    (tmp_path / "README.md").write_text("not data")
    (tmp_path / ".gitattributes").touch()
    dataset = pickle.loads(pickle.dumps(opened(hub, fill_null=FILL)))
    expected = expected_columns(table.append_column("day", [[2] * 40 + [10] * 80]))
    assert_same(loaded_columns(Loader(dataset, 7)), expected)
    assert not loader_threads()


def test_files_folders_globs_and_filters(hub, tmp_path):
    for index, name in enumerate(["a/train-0", "a/train-1", "b/train-0", "b/test-0"]):
        write(tmp_path / f"{name}.parquet", {"id": [2 * index, 2 * index + 1]})
    assert ids(hub, "/a/train-1.parquet") == [2, 3]
    assert ids(hub, "/a") == ids(hub, "/a/") == ids(hub, "/a/*.parquet") == [0, 1, 2, 3]
    assert ids(hub, "/**/train-0*") == ids(hub, "/*/train-0.parquet") == [0, 1, 4, 5]
    assert ids(hub, "/a", filter=pc.field("id") > 0) == [1, 2, 3]
    for missing in ("/c", "/c/d/e", "/a/*.csv", "/a/train-0.parquet/x"):
        with pytest.raises(FileNotFoundError, match=f"{URL}/.*: no (such|data) file"):
            ids(hub, missing)


def test_text_and_a_model_repository(hub, tmp_path):
    (tmp_path / "rows.csv").write_text("id\n1\n2\n")
    hub.kind = "model"
    assert column_of(Loader(Dataset("hf://me/data", storage_options=hub.options), 9)) == [1, 2]


@pytest.mark.parametrize(
    ("revision", "spelling"),
    [("v1", "v1"), ("a/b", "a%2Fb"), ("refs/convert/parquet",) * 2, ("refs/pr/3",) * 2],
)
def test_revisions(hub, tmp_path, revision, spelling):
    for name, value in [("main", 1), (revision, 2)]:
        hub.revisions[name] = write(tmp_path / str(value) / "x.parquet", {"id": [value]}).parent
    urls = [f"{URL}@{spelling}", f"{URL}/x.parquet", f"{URL}@{spelling}/*.parquet"]
    assert column_of(Loader(Dataset(urls, storage_options=hub.options), 9)) == [2, 1, 2]


def test_the_token_goes_to_the_hub_alone(hub, tmp_path):
    write(tmp_path / "x.parquet", {"id": [1, 2]})
    hub.token = "dummy"
    with pytest.raises(FileNotFoundError, match=r"or it is private.*'token'"):
        opened(hub)
    hub.options["token"] = "dummy"
    assert ids(hub) == [1, 2]
    assert hub.tokens_at_links == {None}


def test_what_cannot_be_opened_says_why(hub, tmp_path):
    write(tmp_path / "x.parquet", {"id": [1, 2]})
    with pytest.raises(FileNotFoundError, match="no dataset repository 'me/data2'"):
        opened(hub, "2/*.parquet")
    with pytest.raises(FileNotFoundError, match="no revision 'v9'"):
        opened(hub, "@v9")
    for url in ("hf://datasets/data", "hf://datasets/me/*", "hf://buckets/me/data"):
        with pytest.raises(ValueError, match="write hf://datasets/OWNER/NAME"):
            Dataset(url, storage_options=hub.options)
    with pytest.raises(ValueError, match="a revision belongs in the URL"):
        Dataset(URL, storage_options=hub.options | {"revision": "v1"})
    hub.is_gated = True
    with pytest.raises(DataError, match=r"x.parquet could not be read in 1 attempt.*gated"):
        opened(hub)


def test_a_missing_client_names_its_extra(hub):
    script = """
        import sys, gpuloader
        sys.modules["huggingface_hub"] = None
        gpuloader.Dataset(sys.argv[1], storage_options={"endpoint": sys.argv[2]})
    """
    assert "install the extra gpuloader[hub]" in run_script(script, URL, hub.api.url).stderr


@pytest.fixture
def wide(tmp_path):
    """Four files of ten row groups. Each of twenty columns has 8 kB in a row group."""
    table = pa.table({f"c{i}": np.random.default_rng(i).random(40_000) for i in range(20)})
    for index in range(4):
        path = tmp_path / f"{index}.parquet"
        write(path, table[10_000 * index :][:10_000], row_group_size=1000, use_dictionary=False)
    return table


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("columns", "chunks"), [(["c3"], 1), (["c3", "c5", "c7"], 5)])
def test_few_bytes_and_requests(device, hub, wide, columns, chunks, shuffle):
    dataset = opened(hub, columns=columns)
    assert (len(hub.api.requests), hub.links.sent) == (1 + 4, 4 << 16)  # a listing, and footers
    hub.reset()
    loaded = column_of(Loader(dataset, 1000, shuffle=shuffle), "c3")
    assert sorted(loaded) == sorted(wide["c3"].to_pylist())
    assert not hub.api.requests
    assert len(hub.links.requests) == 40
    assert hub.links.sent < 40 * chunks * 8200


def test_neighbouring_row_groups_share_a_request(hub, tmp_path):
    write(tmp_path / "x.parquet", {"id": range(20_000)}, row_group_size=100)
    assert ids(hub) == list(range(20_000))
    assert len(hub.links.requests) < 20


def test_a_list_of_files_takes_one_listing(hub, tmp_path):
    paths = [write(tmp_path / f"{index}.parquet", {"id": [index]}) for index in range(60)]
    dataset = Dataset([f"{URL}/{path.name}" for path in paths], storage_options=hub.options)
    assert column_of(Loader(dataset, 9)) == list(range(60))
    assert sum("/tree/" in path for _, path in hub.api.requests) == 2  # its pages


def test_links_that_cannot_be_used_again(hub, wide):
    hub.links_take_one_range = True
    dataset = opened(hub, columns="c3")
    assert column_of(Loader(dataset, 1000), "c3") == wide["c3"].to_pylist()
    hub.reset()
    list(Loader(dataset, 1000))
    assert len(hub.api.requests) == len(hub.links.requests) == 40


def test_a_changed_file_is_read_as_it_was_while_its_link_lasts(hub, tmp_path):
    write(tmp_path / "x.parquet", {"id": range(500)})
    loader = Loader(opened(hub), 100)
    write(tmp_path / "x.parquet", {"id": range(1, 501)})
    assert column_of(loader) == list(range(500))
    assert ids(hub) == list(range(1, 501))
    hub.blobs.clear()
    with pytest.raises(DataError, match=r"x.parquet has changed"):
        list(loader)


@pytest.mark.parametrize("has_own_ids", [False, True])
@pytest.mark.parametrize("name", ["x.parquet", "small.pq"])
def test_a_file_changed_or_removed(hub, tmp_path, monkeypatch, name, has_own_ids):
    monkeypatch.setattr(hub_store, "_LINK_SECONDS", 0)
    hub.has_own_ids = has_own_ids
    path = write(tmp_path / name, {"id": range(500)}, compression="none")
    loader, size = Loader(opened(hub), 100), path.stat().st_size
    assert column_of(loader) == list(range(500))
    assert write(path, {"id": range(1, 501)}, compression="none").stat().st_size == size
    with pytest.raises(DataError, match=f"{name} has changed"):
        next(iter(loader))
    path.unlink()
    with pytest.raises(DataError, match=f"{name} was removed"):
        next(iter(loader))


def test_an_index_spares_the_listing_and_notices_a_change(hub, tmp_path):
    path, index = write(tmp_path / "a" / "x.parquet", {"id": [1, 2]}), tmp_path / "index"
    opened(hub, "/a", index=index)
    hub.reset()
    assert ids(hub, "/a", index=index) == [1, 2]
    assert not any("/tree/" in path for _, path in hub.api.requests)
    shutil.move(write(tmp_path / "new", {"id": [3, 4]}), path)
    with pytest.raises(DataError, match="has changed since the index"):
        ids(hub, "/a", index=index)


@pytest.mark.parametrize("headers", [{"RateLimit": '"resolvers";r=0;t=1'}, {"Retry-After": "1"}])
def test_the_rate_limit_is_waited_out(hub, tmp_path, headers):
    write(tmp_path / "small.pq", {"id": [1, 2]})
    loader, hub.refusals = Loader(opened(hub), 9), [headers]
    began = time.monotonic()
    with pytest.warns(UserWarning, match="rate limit"):
        assert column_of(loader) == [1, 2]
    assert time.monotonic() - began >= 1


@pytest.mark.parametrize("fault", [503, 429, "cut"])
def test_failing_links_cost_no_row_and_show_no_signature(hub, tmp_path, fault):
    write(tmp_path / "x.parquet", {"id": [1, 2]})
    loader, faults = Loader(opened(hub), 9), [fault] * 3
    hub.links.fault = lambda *_: faults.pop() if faults else None
    assert column_of(loader) == [1, 2]
    hub.links.fault = lambda *_: fault
    with pytest.raises(DataError, match=r"x.parquet could not be read in 7") as caught:
        list(loader)
    assert "secret" not in str(caught.value)
