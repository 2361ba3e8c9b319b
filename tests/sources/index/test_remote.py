"""An index of remote files spares the requests, and holds no secrets."""

import datetime
import shutil

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from gpuloader import DataError, Dataset, Loader
from tests.servers import Server, files_in
from tests.sources.index.helpers import (
    ID,
    assert_alike,
    members_of,
    traits_of,
    write_day,
    write_days_as,
)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_remote_files_open_with_no_request_and_an_index_can_be_remote(
    remote, suffix, tmp_path, tmp_path_factory
):
    if suffix == "parquet":
        write_day(tmp_path, 0)
        write_day(tmp_path, 2)
    else:
        write_days_as(tmp_path, suffix)
    remote.publish()
    local = tmp_path_factory.mktemp("local")
    options = {"storage_options": remote.options, "filter": ID != 5}
    expected = traits_of(assert_alike(remote.url, local / "a.index", local / "caches", **options))
    assert not any(b"dummy" in data for data in members_of(local / "a.index").values())
    remote.server.reset()
    Loader(Dataset(remote.url, index=local / "a.index", **options), 4).state_dict()
    assert remote.server.requests == []

    with pytest.raises(FileNotFoundError, match="build it there and upload it"):
        Dataset(remote.url, index=f"{remote.url}/a.index", **options)
    shutil.copy(local / "a.index", tmp_path)
    remote.publish()
    dataset = Dataset(remote.url, index=f"{remote.url}/a.index", **options)
    assert traits_of(dataset) == expected
    shutil.copy(tmp_path / f"day=0/part.{suffix}", tmp_path / f"day=2/part.{suffix}")
    remote.publish()
    with pytest.raises(DataError, match="has changed since the index"):
        list(Loader(dataset, 4))


def test_secrets_in_urls_stay_out_and_may_change(days, index):
    with Server(files_in(days)) as server:

        def urls_with(secret):
            with_password = server.url.replace("://", f"://user:{secret}@")
            return [f"{server.url}/day=0/part.parquet?sig={secret}", f"{with_password}/day=1/"]

        Dataset(urls_with("hush1"), index=index)
        assert not any(b"hush1" in data for data in members_of(index).values())
        server.reset()
        dataset = Dataset(urls_with("hush2"), index=index)
        assert dataset.column("id").tolist() == list(range(40))
        signed_paths = {path for _, path in server.requests if "day=0" in path}
        assert signed_paths == {"/day=0/part.parquet?sig=hush2"}
        assert "user:hush2@" in dataset._reader.source.files[1].path


def test_a_version_that_is_a_datetime_is_stored_and_checked(days, index, tmp_path, monkeypatch):
    stamp = {"mtime": datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)}
    info = MemoryFileSystem.info
    monkeypatch.setattr(MemoryFileSystem, "info", lambda *arguments: info(*arguments) | stamp)
    url = "memory://stamped/a.parquet"
    with fsspec.open(url, "wb") as file:
        file.write((days / "day=0" / "part.parquet").read_bytes())
    dataset = assert_alike(url, index, tmp_path / "caches")
    stamp["mtime"] += datetime.timedelta(seconds=1)
    with pytest.raises(DataError, match="has changed"):
        dataset.column("id")
