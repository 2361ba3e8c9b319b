"""An Iceberg table loads the rows that pyiceberg's own scan gives."""

import datetime
import decimal
import shutil
import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader, formats
from tests.helpers import check_ranks_and_resume, column_of
from tests.lake_tables import assert_loads, events, iceberg_commit, iceberg_delete

pytest.importorskip("pyiceberg")

from pyiceberg import manifest, transforms, types
from pyiceberg.catalog import load_catalog
from pyiceberg.typedef import Record


@pytest.fixture
def create_table(tmp_path):
    """Provide a function that makes an empty table of a given schema, in a local catalog."""
    with load_catalog("local", type="in-memory", warehouse=f"file://{tmp_path}") as catalog:
        catalog.create_namespace("shop")
        small_groups = {"write.parquet.row-group-limit": "25"}
        yield lambda schema: catalog.create_table("shop.events", schema, properties=small_groups)


@pytest.fixture
def table(create_table):
    return create_table(events(0, 2).schema)


def scan_table(table, **options):
    """Return the rows that pyiceberg reads, sorted by `id`."""
    return table.scan(**options).to_arrow().sort_by("id")


def folder_of(table):
    return Path(table.location().removeprefix("file://"))


def partition_by(table, *names):
    with table.update_spec() as update:
        for name in names:
            update.add_identity(name)


def data_file(path, rows, *partition, file_format="PARQUET"):
    """Return a manifest's entry for a file, which has these values of the partition columns."""
    return manifest.DataFile.from_args(
        content=manifest.DataFileContent.DATA,
        file_path=f"file:{path}",
        file_format=manifest.FileFormat[file_format],
        partition=Record(*partition),
        record_count=rows,
        file_size_in_bytes=1,
    )


def test_each_snapshot_has_its_own_rows(device, table):
    empty = Dataset(table)
    assert len(empty) == 0
    assert next(iter(empty.schema)) == "id"
    for start in range(0, 90, 30):
        table.append(events(start, start + 30))
    assert column_of(Loader(table, 7)) == list(range(90))
    table.delete("id > 20 and id < 40")
    for source in (table, table.metadata_location, formats.Iceberg(table.metadata_location)):
        assert_loads(source, scan_table(table))
    for snapshot in table.snapshots():
        pinned = {"snapshot_id": snapshot.snapshot_id}
        assert_loads(formats.Iceberg(table, **pinned), scan_table(table, **pinned))
    with pytest.raises(DataError, match="Snapshot not found: 5"):
        formats.Iceberg(table, snapshot_id=5)


def test_columns_go_by_their_ids(device, table):
    table.append(events(0, 60))
    with table.update_schema() as update:
        update.delete_column("a").delete_column("user.tags.rank")
    with table.update_schema() as update:
        update.rename_column("b", "a").rename_column("user.age", "years")
        update.update_column("day", types.LongType()).move_first("items")
        update.add_column(("user", "height"), types.FloatType())
    with table.update_schema() as update:
        update.add_column("b", types.LongType())
    expected = scan_table(table)
    assert expected["a"].to_pylist() == [-i for i in range(60)]
    table.append(expected.set_column(1, "id", pa.array(range(60, 120))))
    expected = scan_table(table)
    assert_loads(table, expected)
    for condition in (pc.field("a") < -40, pc.field("user", "years") > 49, pc.field("b").is_null()):
        assert_loads(table, expected.filter(condition), filter=condition)


def test_maps_keep_their_values_through_a_rename(create_table):
    kind = pa.map_(pa.string(), pa.struct({"x": pa.int64(), "y": pa.int64()}))
    rows = pa.table({"id": [0, 1], "m": pa.array([{"k": {"x": 1, "y": 2}}, {}], kind)})
    table = create_table(rows.schema)
    table.append(rows)
    with table.update_schema() as update:
        update.rename_column(("m", "value", "x"), "z")
    assert_loads(table, scan_table(table))
    assert_loads(table, scan_table(table)[:1], filter=pc.field("id") < 1)


def test_a_missing_column_takes_its_partition_or_its_default(device, create_table, tmp_path):
    values = {
        "day": pa.scalar(datetime.date(2024, 5, 6)),
        "at": pa.scalar(10**15, pa.timestamp("us", "UTC")),
        "price": pa.scalar(decimal.Decimal("1.25")),
        "code": pa.scalar("007"),
    }
    partition_types = {name: value.type for name, value in values.items()}
    table = create_table(pa.schema({"id": pa.int64(), **partition_types}))
    partition_by(table, *values)
    stored = pa.schema([pa.field("id", pa.int64(), metadata={"PARQUET:field_id": "1"})])
    pq.write_table(pa.table({"id": [0, 1]}, stored), tmp_path / "hive.parquet")
    # A manifest has dates as days since 1970, and times as microseconds.
    partition = [values["day"].value, values["at"].value, values["price"].as_py(), "007"]
    file = data_file(tmp_path / "hive.parquet", 2, *partition)
    iceberg_commit(table, [file], manifest.ManifestContent.DATA)
    with table.update_schema() as update:
        update.add_column("weight", types.IntegerType(), default_value=5)
        update.add_column("since", types.DateType(), default_value=datetime.date(2020, 1, 1))
    values |= {"weight": pa.scalar(5), "since": pa.scalar(datetime.date(2020, 1, 1))}
    constant_columns = {name: pa.repeat(value, 2) for name, value in values.items()}
    expected = pa.table({"id": [0, 1], **constant_columns})
    assert_loads(table, expected)
    assert len(Dataset(table, filter=pc.field("weight") == 5)) == 2


def test_uuids_load_as_bytes(create_table):
    rows = pa.table({"id": [0], "key": pa.array([uuid.UUID(int=7).bytes], pa.uuid())})
    table = create_table(rows.schema)
    table.append(rows)
    assert Dataset(table).column("key").tolist() == [uuid.UUID(int=7).bytes]


def test_a_filter_rules_out_partitions_after_the_partitioning_has_changed(table):
    table.append(events(0, 30))
    partition_by(table, "day")
    table.append(events(30, 60))
    with table.update_spec() as update:
        update.add_field("id", transforms.BucketTransform(2))
    table.append(events(60, 90))
    expected = scan_table(table).filter(pc.field("day") == 1)
    shutil.rmtree(folder_of(table) / "data" / "day=0")
    found = Dataset(table, filter=pc.field("day") == 1).column("id").tolist()
    assert sorted(found) == expected["id"].to_pylist()


def test_files_with_no_ids_go_by_the_name_mapping(device, table, tmp_path):
    pq.write_table(events(0, 30), tmp_path / "plain.parquet")
    table.add_files([str(tmp_path / "plain.parquet")])
    with table.update_schema() as update:
        update.rename_column("a", "tens").rename_column("user.age", "years")
    assert_loads(table, scan_table(table))
    table.transaction().remove_properties("schema.name-mapping.default").commit_transaction()
    with pytest.raises(DataError, match=r"plain.parquet.*no field id.*name-mapping"):
        Dataset(table)


@pytest.mark.parametrize("file_format", ["PARQUET", "PUFFIN"])
def test_rows_deleted_by_position_are_left_out(device, table, file_format):
    partition_by(table, "day")
    table.append(events(0, 180))
    iceberg_delete(table, lambda rows: [0, 3, *range(20, 55)], file_format)
    iceberg_delete(table, lambda rows: [3, rows - 1], file_format)
    table.append(events(180, 200))
    expected = scan_table(table)
    assert len(expected) == 200 - 3 * 38  # each of the first three files has lost 38 distinct rows
    assert_loads(table, expected)
    assert_loads(table, expected.filter(pc.field("a") > 900), filter=pc.field("a") > 900)
    check_ranks_and_resume(Dataset(table), expected["id"].to_pylist(), shuffle=True)


def test_a_refused_state_names_the_snapshot_that_resumes_it(table):
    table.append(events(0, 30))
    first = table.current_snapshot().snapshot_id
    loader = Loader(table, 7)
    next(iter(loader))
    table.append(events(30, 60))
    with pytest.raises(ValueError, match=rf"formats.Iceberg\(table, snapshot_id={first}\)"):
        Loader(table, 7).load_state_dict(loader.state_dict())
    resumed = Loader(formats.Iceberg(table, snapshot_id=first), 7)
    resumed.load_state_dict(loader.state_dict())
    assert column_of(resumed) == list(range(7, 30))


def test_a_folder_needs_a_version_hint(table):
    table.append(events(0, 30))
    folder = folder_of(table)
    metadata = folder / "metadata"
    shutil.copy(table.metadata_location.removeprefix("file://"), metadata / "v1.metadata.json")
    table.delete("id = 3")
    with pytest.raises(DataError, match="does not say which Iceberg snapshot is current"):
        Dataset(folder)
    (metadata / "version-hint.text").write_text("1\n")
    assert len(Dataset(folder)) == 30
    # A writer that died before it could update the hint has still committed.
    shutil.copy(table.metadata_location.removeprefix("file://"), metadata / "v2.metadata.json")
    assert_loads(folder, scan_table(table))
    for source in (folder / "data", folder.parent):
        with pytest.raises(DataError, match="events is a table in Iceberg format"):
            Dataset(source)
    assert len(Dataset(folder / "data" / "*.parquet")) == 59


def test_equality_deletes_are_refused(table):
    table.append(events(0, 30))
    iceberg_delete(table, lambda rows: [0], content="EQUALITY_DELETES")
    with pytest.raises(DataError, match=r"equality deletes.*compact the table"):
        Dataset(table)


def test_files_in_other_formats_are_refused(table, tmp_path):
    file = data_file(tmp_path / "rows.orc", 2, file_format="ORC")
    iceberg_commit(table, [file], manifest.ManifestContent.DATA)
    with pytest.raises(DataError, match=r"rows.orc in ORC format"):
        Dataset(table)


def test_a_default_inside_a_struct_is_refused(table):
    table.append(events(0, 30))
    with table.update_schema() as update:
        update.add_column(("user", "height"), types.IntegerType(), default_value=170)
    with pytest.raises(DataError, match="'height', whose default value cannot be applied"):
        Dataset(table)
