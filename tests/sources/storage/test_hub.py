"""Files load from `hf://`. The client is the real one, and the Hub is a mock on loopback."""

import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._sources.storage import hub as hub_store
from gpuloader._sources.storage import stores
from tests.helpers import column_of, loader_threads, run_script, write
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns
from tests.random_types import table_of_any_types

URL = "hf://datasets/me/data"


def open_dataset(hub, path="", **options):
    return Dataset(URL + path, storage_options=hub.options, **options)


def load_ids(hub, path="", **options):
    return column_of(Loader(open_dataset(hub, path, **options), 50))


def listing_requests(hub):
    return [path for _, path in hub.api.requests if "/tree/" in path]


def test_a_repository_loads_as_it_does_from_disk(device, hub, tmp_path):
    table = table_of_any_types(5, 120)
    names = ["day=2/a [1] é#%20@b.parquet", "day=10/part-2.parquet", "day=10/part-10.PQ"]
    for index, name in enumerate(names):
        write(tmp_path / name, table.slice(40 * index, 40), row_group_size=25)
    (tmp_path / "README.md").write_text("not data")
    (tmp_path / ".gitattributes").touch()
    dataset = pickle.loads(pickle.dumps(open_dataset(hub, fill_null=FILL)))
    expected = expected_columns(table.append_column("day", [[2] * 40 + [10] * 80]))
    assert_same(loaded_columns(Loader(dataset, 7)), expected)
    assert not loader_threads()


def test_files_folders_globs_and_filters_select_the_right_rows(hub, tmp_path):
    for index, name in enumerate(["a/train-0", "a/train-1", "b/train-0", "b/test-0"]):
        write(tmp_path / f"{name}.parquet", {"id": [2 * index, 2 * index + 1]})
    assert load_ids(hub, "/a/train-1.parquet") == [2, 3]
    assert (
        load_ids(hub, "/a") == load_ids(hub, "/a/") == load_ids(hub, "/a/*.parquet") == [0, 1, 2, 3]
    )
    assert load_ids(hub, "/**/train-0*") == load_ids(hub, "/*/train-0.parquet") == [0, 1, 4, 5]
    assert load_ids(hub, "/a", filter=pc.field("id") > 0) == [1, 2, 3]
    for missing in ("/c", "/c/d/e", "/a/*.csv", "/a/train-0.parquet/x"):
        with pytest.raises(FileNotFoundError, match=f"{URL}/.*: no (such|data) file"):
            load_ids(hub, missing)


def test_a_csv_file_loads_from_a_model_repository(hub, tmp_path):
    (tmp_path / "rows.csv").write_text("id\n1\n2\n")
    hub.kind = "model"
    assert column_of(Loader(Dataset("hf://me/data", storage_options=hub.options), 9)) == [1, 2]


@pytest.mark.parametrize(
    ("revision", "spelling"),
    [
        ("v1", "v1"),
        ("a/b", "a%2Fb"),
        ("refs/convert/parquet", "refs/convert/parquet"),
        ("refs/pr/3", "refs/pr/3"),
    ],
)
def test_a_url_can_name_a_revision(hub, tmp_path, revision, spelling):
    for name, value in [("main", 1), (revision, 2)]:
        hub.revisions[name] = write(tmp_path / str(value) / "x.parquet", {"id": [value]}).parent
    urls = [f"{URL}@{spelling}", f"{URL}/x.parquet", f"{URL}@{spelling}/*.parquet"]
    assert column_of(Loader(Dataset(urls, storage_options=hub.options), 9)) == [2, 1, 2]


def test_the_token_goes_to_the_hub_alone(hub, tmp_path):
    write(tmp_path / "x.parquet", {"id": [1, 2]})
    hub.token = "dummy"
    with pytest.raises(FileNotFoundError, match=r"or it is private.*'token'"):
        open_dataset(hub)
    hub.options["token"] = "dummy"
    assert load_ids(hub) == [1, 2]
    assert hub.tokens_at_links == {None}


def test_what_cannot_be_opened_says_why(hub, tmp_path):
    write(tmp_path / "x.parquet", {"id": [1, 2]})
    with pytest.raises(FileNotFoundError, match="no dataset repository 'me/data2'"):
        open_dataset(hub, "2/*.parquet")
    with pytest.raises(FileNotFoundError, match="no revision 'v9'"):
        open_dataset(hub, "@v9")
    for url in ("hf://datasets/data", "hf://datasets/me/*", "hf://buckets/me/data"):
        with pytest.raises(ValueError, match="write hf://datasets/OWNER/NAME"):
            Dataset(url, storage_options=hub.options)
    with pytest.raises(ValueError, match="a revision belongs in the URL"):
        Dataset(URL, storage_options=hub.options | {"revision": "v1"})
    hub.is_gated = True
    with pytest.raises(DataError, match=r"x.parquet could not be read in 1 attempt.*gated"):
        open_dataset(hub)


def test_a_missing_client_names_its_extra(hub):
    script = """
        import sys, gpuloader
        sys.modules["huggingface_hub"] = None
        gpuloader.Dataset(sys.argv[1], storage_options={"endpoint": sys.argv[2]})
    """
    assert "install the extra gpuloader[hub]" in run_script(script, URL, hub.api.url).stderr


@pytest.fixture(scope="module")
def wide_table():
    return pa.table({f"c{i}": np.random.default_rng(i).random(40_000) for i in range(20)})


@pytest.fixture(scope="module")
def wide_folder(wide_table, tmp_path_factory):
    """Write `wide_table` as four files of ten row groups. Each column chunk takes 8 kB."""
    folder = tmp_path_factory.mktemp("wide")
    for index in range(4):
        rows = wide_table.slice(10_000 * index, 10_000)
        write(folder / f"{index}.parquet", rows, row_group_size=1000, use_dictionary=False)
    return folder


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("columns", "chunks"), [(["c3"], 1), (["c3", "c5", "c7"], 5)])
def test_a_row_group_takes_one_request_and_few_bytes(
    device, hub, wide_table, wide_folder, columns, chunks, shuffle
):
    """`chunks` counts the columns from the first that is wanted to the last."""
    hub.revisions["main"] = wide_folder
    dataset = open_dataset(hub, columns=columns)
    assert len(hub.api.requests) == 1 + 4  # a listing, and the footers
    assert hub.links.sent == 4 * 65_536  # the last 64 KiB of each file
    hub.reset()
    loaded = column_of(Loader(dataset, 1000, shuffle=shuffle), "c3")
    assert sorted(loaded) == sorted(wide_table["c3"].to_pylist())
    assert not hub.api.requests
    assert len(hub.links.requests) == 40
    assert hub.links.sent < 40 * chunks * 8200


def test_neighbouring_row_groups_share_a_request(hub, tmp_path):
    write(tmp_path / "x.parquet", {"id": range(20_000)}, row_group_size=100)
    assert load_ids(hub) == list(range(20_000))
    assert len(hub.links.requests) < 20


def test_a_list_of_files_takes_one_listing(hub, tmp_path):
    paths = [write(tmp_path / f"{index}.parquet", {"id": [index]}) for index in range(60)]
    dataset = Dataset([f"{URL}/{path.name}" for path in paths], storage_options=hub.options)
    assert column_of(Loader(dataset, 9)) == list(range(60))
    assert len(listing_requests(hub)) == 2  # one for each page


def test_links_that_cannot_be_used_again_are_not_tried_again(hub, wide_table, wide_folder):
    hub.revisions["main"] = wide_folder
    hub.links_take_one_range = True
    dataset = open_dataset(hub, columns="c3")
    assert column_of(Loader(dataset, 1000), "c3") == wide_table["c3"].to_pylist()
    hub.reset()
    list(Loader(dataset, 1000))
    assert len(hub.api.requests) == len(hub.links.requests) == 40


def test_a_changed_file_is_read_as_it_was_while_its_link_lasts(hub, tmp_path):
    write(tmp_path / "x.parquet", {"id": range(500)})
    loader = Loader(open_dataset(hub), 100)
    write(tmp_path / "x.parquet", {"id": range(1, 501)})
    assert column_of(loader) == list(range(500))
    assert load_ids(hub) == list(range(1, 501))
    hub.blobs.clear()
    with pytest.raises(DataError, match=r"x.parquet has changed"):
        list(loader)


@pytest.mark.parametrize("has_own_ids", [False, True])
@pytest.mark.parametrize("name", ["x.parquet", "small.pq"])
def test_a_file_changed_or_removed_is_an_error(hub, tmp_path, monkeypatch, name, has_own_ids):
    monkeypatch.setattr(hub_store, "_LINK_SECONDS", 0)
    hub.has_own_ids = has_own_ids
    path = write(tmp_path / name, {"id": range(500)}, compression="none")
    size = path.stat().st_size
    loader = Loader(open_dataset(hub), 100)
    assert column_of(loader) == list(range(500))
    write(path, {"id": range(1, 501)}, compression="none")
    assert path.stat().st_size == size
    with pytest.raises(DataError, match=f"{name} has changed"):
        next(iter(loader))
    path.unlink()
    with pytest.raises(DataError, match=f"{name} was removed"):
        next(iter(loader))


def test_an_index_spares_the_listing_and_notices_a_change(hub, tmp_path):
    path = write(tmp_path / "a" / "x.parquet", {"id": [1, 2]})
    index = tmp_path / "index"
    open_dataset(hub, "/a", index=index)
    hub.reset()
    assert load_ids(hub, "/a", index=index) == [1, 2]
    assert not listing_requests(hub)
    shutil.move(write(tmp_path / "new", {"id": [3, 4]}), path)
    with pytest.raises(DataError, match="has changed since the index"):
        load_ids(hub, "/a", index=index)


@pytest.mark.parametrize("headers", [{"RateLimit": '"resolvers";r=0;t=1'}, {"Retry-After": "1"}])
def test_the_rate_limit_is_waited_out(hub, tmp_path, monkeypatch, headers):
    write(tmp_path / "small.pq", {"id": [1, 2]})
    loader = Loader(open_dataset(hub), 9)
    hub.refusals = [headers]
    pauses = []
    monkeypatch.setattr(stores, "pause", pauses.append)
    with pytest.warns(UserWarning, match="rate limit"):
        assert column_of(loader) == [1, 2]
    (seconds,) = pauses
    assert seconds >= 1


@pytest.mark.parametrize("fault", [503, 429, "cut"])
def test_failing_links_cost_no_row_and_show_no_signature(hub, tmp_path, fault):
    write(tmp_path / "x.parquet", {"id": [1, 2]})
    loader = Loader(open_dataset(hub), 9)
    faults = [fault] * 3
    hub.links.fault = lambda *_: faults.pop() if faults else None
    assert column_of(loader) == [1, 2]
    hub.links.fault = lambda *_: fault
    with pytest.raises(DataError, match=r"x.parquet could not be read in 7") as caught:
        list(loader)
    assert "secret" not in str(caught.value)
