"""Fixtures that serve `tmp_path` as a remote store, on loopback."""

import uuid
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import fsspec
import pytest

from gpuloader import Dataset
from gpuloader._sources.storage import stores
from tests.hub import Hub
from tests.servers import Server, files_in, proxy_to


class Remote(NamedTuple):
    """A folder in a remote store.

    Attributes:
        server: The server through which every request for `url` goes.
        options: The `storage_options` that reach it.
        publish: A function that makes `url` show what `tmp_path` now holds.
    """

    server: Server
    url: str
    options: dict
    publish: Callable[[], None] = lambda: None

    def open(self, path="", **options):
        """Open what has been published at `path`, which is empty or begins with a slash."""
        return Dataset(self.url + path, storage_options=self.options, **options)


def mirror(folder, file_system, bucket):
    """Make the bucket's `data` hold what `folder` does."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    files = {f"{bucket}/data/{path.relative_to(folder)}": path.read_bytes() for path in paths}
    file_system.pipe(files | {f"{bucket}/keep": b""})
    for stale in set(file_system.find(f"{bucket}/data")) - set(files):
        file_system.rm_file(stale)


def s3_options(endpoint):
    """Return the `storage_options` for a mock of S3."""
    return {
        "endpoint_url": endpoint,
        "key": "dummy",
        "secret": "dummy",
        "client_kwargs": {"region_name": "eu-west-1"},
    }


@pytest.fixture
def quick_retries_and_no_aws(monkeypatch):
    monkeypatch.setattr(stores, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture(scope="session")
def moto_port():
    """Provide the port of moto's mock of S3."""
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    from botocore.loaders import create_loader

    with pytest.MonkeyPatch.context() as monkeypatch:
        # Each Dataset has its own client, and each client would parse S3's API description again.
        monkeypatch.setattr("botocore.session.create_loader", cache(create_loader))
        server.start()
        yield server.get_host_and_port()[1]
        server.stop()


@pytest.fixture(params=["http", "s3"])
def remote(request, tmp_path, quick_retries_and_no_aws):
    """Provide a `Remote` for `tmp_path`, on a web server and then on S3."""
    if request.param == "http":
        with Server(files_in(tmp_path.parent)) as server:
            yield Remote(server, f"{server.url}/{tmp_path.name}", options={})
        return

    port = request.getfixturevalue("moto_port")
    bucket = uuid.uuid4().hex
    # Uploads bypass the proxy, so that they meet no fault and are not counted.
    uploader = fsspec.filesystem("s3", **s3_options(f"http://127.0.0.1:{port}"))
    uploader.mkdir(bucket)
    publish = partial(mirror, tmp_path, uploader, bucket)
    with Server(proxy_to(port)) as server:
        options = s3_options(server.url)
        # With botocore's own retries off, ours are what is tested.
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
        yield Remote(server, f"s3://{bucket}/data", options, publish)


@pytest.fixture
def hub(tmp_path, monkeypatch, quick_retries_and_no_aws):
    """Provide a `Hub` that serves `tmp_path`, and make it the client's default endpoint."""
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    with Hub(tmp_path) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.api.url)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.api.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.api.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub
