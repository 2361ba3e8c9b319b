"""Files load from `gs://` and `abfs://`, emulated on loopback by gcp-storage-emulator and Azurite.

The tests run if `gcsfs`, `adlfs` and `gcp-storage-emulator` are installed from PyPI, and npm's
`azurite` has put `azurite-blob` on the PATH.
"""

import base64
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from functools import partial

import fsspec
import pytest

from gpuloader import DataError
from tests.helpers import free_port, write
from tests.remote_stores import Remote, mirror
from tests.servers import Server, proxy_to
from tests.sources.storage.test_remote import (  # noqa: F401 (these run here too, on this file's `remote`)
    publish_and_open,
    table,
    test_a_damaged_object_is_named,
    test_a_folder_loads_as_it_does_from_disk,
    test_a_forked_child_can_load_and_a_script_can_exit_mid_epoch,
    test_an_object_changed_or_removed_mid_epoch_is_an_error,
    test_files_globs_lists_and_filters_select_the_right_rows,
    test_only_the_needed_bytes_are_fetched,
)

DUMMY_KEY = base64.b64encode(b"dummy").decode()


@contextmanager
def run_server(command, port, folder, **environment):
    """Run a server for the length of a `with` statement, which begins once it listens."""
    options = {"cwd": folder, "env": os.environ | environment, "stdout": subprocess.DEVNULL}
    with subprocess.Popen(command, **options) as process:
        try:
            while True:
                assert process.poll() is None
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield port
        finally:
            process.kill()


@pytest.fixture(scope="module")
def gs_port(tmp_path_factory):
    pytest.importorskip("gcp_storage_emulator")
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--quiet", "--in-memory"]
    command += ["--host=127.0.0.1", f"--port={port}"]
    with run_server(command, port, tmp_path_factory.mktemp("gs")):
        yield port


@pytest.fixture(scope="module")
def abfs_port(tmp_path_factory):
    if not shutil.which("azurite-blob"):
        pytest.skip("Azurite is not installed")
    port = free_port()
    command = ["azurite-blob", "--disableTelemetry", "--inMemoryPersistence", "--silent"]
    command += ["--skipApiVersionCheck", "--blobHost", "127.0.0.1", "--blobPort", str(port)]
    accounts = f"account:{DUMMY_KEY}"
    with run_server(command, port, tmp_path_factory.mktemp("abfs"), AZURITE_ACCOUNTS=accounts):
        yield port


def options_for(protocol, url):
    if protocol == "gs":
        return {"token": "anon", "project": "dummy", "endpoint_url": url}
    account = f"AccountName=account;AccountKey={DUMMY_KEY};BlobEndpoint={url}/account"
    return {"connection_string": f"DefaultEndpointsProtocol=http;{account}"}


@pytest.fixture(params=["gs", "abfs"])
def remote(request, tmp_path, monkeypatch, quick_retries_and_no_aws):
    """Provide a `Remote` for `tmp_path`, in each of the emulators."""
    # Without these, gcsfs may ask a metadata server where it runs.
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    protocol = request.param
    bucket = uuid.uuid4().hex
    pytest.importorskip({"gs": "gcsfs", "abfs": "adlfs"}[protocol])
    port = request.getfixturevalue(f"{protocol}_port")
    options = options_for(protocol, f"http://127.0.0.1:{port}")
    uploader = fsspec.filesystem(protocol, use_listings_cache=False, **options)
    uploader.mkdir(bucket)
    with Server(proxy_to(port)) as server:
        yield Remote(
            server=server,
            url=f"{protocol}://{bucket}/data",
            options=options_for(protocol, server.url),
            publish=partial(mirror, tmp_path, uploader, bucket),
        )


def test_a_refusal_is_not_tried_again(remote, tmp_path):
    write(tmp_path / "x.parquet", {"id": [1]})
    remote.server.fault = lambda *_: 403
    with pytest.raises(DataError, match="could not be read in 1 attempt"):
        publish_and_open(remote)
