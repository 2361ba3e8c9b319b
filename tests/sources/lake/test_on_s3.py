"""Delta and Iceberg tables load from S3, for which moto on loopback stands in."""

import uuid

import fsspec
import pytest

from gpuloader import DataError, Dataset, formats
from tests.lake_tables import assert_loads, events
from tests.remote_stores import s3_options


@pytest.fixture
def endpoint(moto_port, quick_retries_and_no_aws):
    return f"http://127.0.0.1:{moto_port}"


@pytest.fixture
def options(endpoint):
    """Provide fsspec's options, which gpuloader must pass on to the table's library."""
    return s3_options(endpoint)


@pytest.fixture
def bucket(options):
    name = uuid.uuid4().hex
    fsspec.filesystem("s3", **options).mkdir(name)
    return f"s3://{name}"


def test_a_delta_table_loads_from_s3(endpoint, options, bucket):
    deltalake = pytest.importorskip("deltalake")
    delta_options = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_REGION": "eu-west-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ALLOW_HTTP": "true",
    }
    url = f"{bucket}/events"
    deltalake.write_deltalake(url, events(0, 30), partition_by="day", storage_options=delta_options)
    table = deltalake.DeltaTable(url, storage_options=delta_options)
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


def test_an_iceberg_table_loads_from_s3(endpoint, options, bucket):
    load_catalog = pytest.importorskip("pyiceberg.catalog").load_catalog
    properties = {
        "s3.access-key-id": "dummy",
        "s3.secret-access-key": "dummy",
        "s3.region": "eu-west-1",
        "s3.endpoint": endpoint,
    }
    with load_catalog("local", type="in-memory", warehouse=bucket, **properties) as catalog:
        catalog.create_namespace("shop")
        table = catalog.create_table("shop.events", events(0, 2).schema)
        table.append(events(0, 30))
        table.delete("id >= 20")
    assert_loads(table, events(0, 20))
    assert len(Dataset(table.metadata_location, storage_options=options)) == 20
    with pytest.raises(DataError, match="does not say which Iceberg snapshot is current"):
        Dataset(table.location(), storage_options=options)
