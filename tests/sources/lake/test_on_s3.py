"""Delta and Iceberg tables on S3, against moto on loopback."""

import uuid

import fsspec
import pytest

from gpuloader import DataError, Dataset, formats
from tests.lake_tables import assert_loads, events


@pytest.fixture(scope="module")
def endpoint():
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def options(endpoint, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    keys = {"key": "dummy", "secret": "dummy", "client_kwargs": {"region_name": "eu-west-1"}}
    return {"endpoint_url": endpoint, **keys}


@pytest.fixture
def bucket(options):
    name = uuid.uuid4().hex
    fsspec.filesystem("s3", **options).mkdir(name)
    return f"s3://{name}"


def test_delta(endpoint, options, bucket):
    deltalake = pytest.importorskip("deltalake")
    own = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    own |= {"AWS_REGION": "eu-west-1", "AWS_ENDPOINT_URL": endpoint, "AWS_ALLOW_HTTP": "true"}
    url = f"{bucket}/events"
    deltalake.write_deltalake(url, events(0, 30), partition_by="day", storage_options=own)
    table = deltalake.DeltaTable(url, storage_options=own)
    table.delete("id >= 20")
    assert_loads(table, events(0, 20))
    assert len(Dataset(url, storage_options=options)) == 20
    assert_loads(formats.Delta(url, version=0, storage_options=options), events(0, 30))
    with pytest.raises(DataError, match="events is a table in Delta Lake format"):
        Dataset(f"{url}/day=1", storage_options=options)

    options["default_block_size"] = 1 << 20
    with pytest.raises(ValueError, match="'default_block_size' cannot be passed on to deltalake"):
        Dataset(url, storage_options=options)
    assert len(Dataset(table, storage_options=options)) == 20


def test_iceberg(endpoint, options, bucket):
    load_catalog = pytest.importorskip("pyiceberg.catalog").load_catalog
    own = {"s3.access-key-id": "dummy", "s3.secret-access-key": "dummy"}
    own |= {"s3.region": "eu-west-1", "s3.endpoint": endpoint}
    with load_catalog("local", type="in-memory", warehouse=bucket, **own) as catalog:
        catalog.create_namespace("shop")
        table = catalog.create_table("shop.events", events(0, 2).schema)
        table.append(events(0, 30))
        table.delete("id >= 20")
    assert_loads(table, events(0, 20))
    assert len(Dataset(table.metadata_location, storage_options=options)) == 20
    with pytest.raises(DataError, match="does not say which Iceberg snapshot is current"):
        Dataset(table.location(), storage_options=options)
