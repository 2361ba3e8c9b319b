"""A Delta Lake table loads the rows that deltalake's own scan gives."""

import datetime
import decimal
import itertools
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader, formats
from tests.helpers import check_ranks_and_resume, column_of, rows_of
from tests.lake_tables import (
    assert_loads,
    delta_actions,
    delta_alter,
    delta_commit,
    delta_delete,
    delta_protocol,
    events,
)

deltalake = pytest.importorskip("deltalake")


def append(folder, table, column_mapping=None, **options):
    """Commit rows in row groups of 25. `column_mapping` is None, "name" or "id"."""
    configuration = {"delta.columnMapping.mode": column_mapping} if column_mapping else None
    deltalake.write_deltalake(
        folder,
        table,
        mode="append",
        configuration=configuration,
        writer_properties=deltalake.WriterProperties(max_row_group_size=25),
        **options,
    )


def scan_table(folder, version=None):
    """Return the rows that deltalake reads, sorted by `id`."""
    table = pa.table(deltalake.DeltaTable(folder, version).scan())
    # Arrow cannot sort or filter the string views that deltalake gives.
    schema = pa.schema(deltalake.DeltaTable(folder, version).schema().to_arrow())
    return pa.Table.from_pylist(table.to_pylist(), schema).sort_by("id")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my tåble"


def test_each_version_has_its_own_rows(device, folder):
    append(folder, events(0, 60))
    append(folder, events(60, 90))
    table = deltalake.DeltaTable(folder)
    assert column_of(Loader(folder, 7)) == list(range(90))
    table.delete("id % 7 = 0")
    table.update({"a": "-1"}, predicate="id > 80")
    for source in (folder, f"{folder}/", [folder], f"file://{folder}", table):
        assert_loads(source, scan_table(folder))
    for version in range(3):
        assert_loads(formats.Delta(folder, version=version), scan_table(folder, version))
    assert_loads(formats.Delta(table, version=0), scan_table(folder, 0))
    assert table.version() == 3
    assert_loads(deltalake.DeltaTable(folder, 1), scan_table(folder, 1))
    with pytest.raises(DataError, match="cannot read version 9 of the Delta table"):
        formats.Delta(folder, version=9)


def test_the_order_survives_a_checkpoint_and_a_move(folder, tmp_path):
    for start in range(0, 60, 10):
        append(folder, events(start, start + 10), partition_by="day")
    loader = Loader(folder, 7)
    before = column_of(loader)
    state = loader.state_dict()
    deltalake.DeltaTable(folder).create_checkpoint()
    moved = Loader(shutil.copytree(folder, tmp_path / "moved"), 7)
    moved.load_state_dict(state)
    moved.set_epoch(0)
    assert column_of(moved) == before
    assert column_of(Loader(tmp_path / "moved", 7)) == before


@pytest.mark.parametrize("column_mapping", [None, "name"])
def test_partitions_have_the_types_of_the_table(device, folder, column_mapping):
    keys = {
        "code": ["007", "a b/c=%20d", None, "é"],
        "day": [datetime.date(2024, 1, day) for day in (1, 2, 3, 4)],
        "small": pa.array([1, None, -3, 4], pa.int16()),
        "flag": [True, False, True, None],
        "at": pa.array([1, 2, 3, 10**15], pa.timestamp("us", "UTC")),
    }
    append(folder, pa.table({"id": range(4), **keys}), column_mapping, partition_by=list(keys))
    assert_loads(folder, scan_table(folder))
    assert Dataset(folder).schema["small"].dtype == np.int16
    assert Dataset(folder, filter=pc.field("code") == "007").column("id").tolist() == [0]


def test_a_filter_opens_no_partition_that_it_rules_out(folder):
    append(folder, events(0, 30), partition_by="day")
    shutil.rmtree(folder / "day=0")
    assert len(Dataset(folder, filter=pc.field("day") > 0)) == 20
    assert len(Dataset(folder, filter=pc.field("day") > 5)) == 0
    with pytest.raises(DataError, match=r"version 0 of .* gone: .*day=0.*vacuumed"):
        Dataset(folder)


def find_field(fields, name):
    """Return the field of this name, from a list in the JSON of a table's schema."""
    (field,) = [field for field in fields if field["name"] == name]
    return field


@pytest.mark.parametrize("column_mapping", ["name", "id"])
def test_columns_are_followed_through_renames_and_drops(device, folder, column_mapping):
    append(folder, events(0, 60), column_mapping)
    before = Loader(Dataset(folder, columns=["a", "b"]), 7)
    next(iter(before))

    def swap_names(fields):
        first, second = find_field(fields, "a"), find_field(fields, "b")
        first["name"], second["name"] = "b", "a"

    delta_alter(folder, swap_names)
    assert Dataset(folder).column("a").tolist() == [-i for i in range(60)]
    with pytest.raises(ValueError, match=r"formats.Delta\(path, version=0\)"):
        Loader(Dataset(folder, columns=["a", "b"]), 7).load_state_dict(before.state_dict())

    def drop_and_add_again(fields):
        age, tags = find_field(fields, "user")["type"]["fields"]
        tag_name, tag_rank = tags["type"]["elementType"]["fields"]
        age["name"] = "years"
        tag_name["name"] = "label"
        # A field that is dropped and added again has an id that no file knows.
        for number, field in [(90, find_field(fields, "b")), (91, tag_rank)]:
            field["metadata"] = {
                "delta.columnMapping.id": number,
                "delta.columnMapping.physicalName": f"col-{number}",
            }
        fields.remove(find_field(fields, "day"))

    delta_alter(folder, drop_and_add_again)
    expected = scan_table(folder)
    assert expected["b"].null_count == 60
    assert_loads(folder, expected)
    for condition in (pc.field("a") < -40, pc.field("user", "years") > 49, pc.field("b").is_null()):
        assert_loads(folder, expected.filter(condition), filter=condition)
    assert len(Dataset(folder, filter=pc.field("b") > 0)) == 0


def test_columns_can_be_added_and_widened(device, folder):
    append(folder, events(0, 30))
    more = events(30, 40).append_column("price", pa.array([decimal.Decimal("1.25")] * 10))
    append(folder, more, schema_mode="merge")
    delta_alter(folder, lambda fields: find_field(fields, "day").update(type="long"))
    expected = pa.concat_tables([events(0, 30), more], promote_options="default")
    assert_loads(folder, expected)
    assert Dataset(folder).schema["day"].dtype == np.int64
    overflows_int32 = pc.field("day") * pa.scalar(2**31 - 1, pa.int32()) > 2**31
    assert len(Dataset(folder, filter=overflows_int32)) == 13


def test_times_that_spark_stored_as_int96_keep_their_range(folder):
    times = [datetime.datetime(year, 1, 1, tzinfo=datetime.UTC) for year in (2024, 9999)]
    table = pa.table({"id": [0, 1], "until": times})
    append(folder, table)
    pq.write_table(table, next(folder.glob("*.parquet")), use_deprecated_int96_timestamps=True)
    assert_loads(folder, table)
    current = Dataset(folder, columns="id", filter=pc.field("until") > times[0])
    assert current.column("id").tolist() == [1]


@pytest.mark.parametrize("column_mapping", [None, "name"])
def test_the_rows_in_deletion_vectors_are_left_out(device, folder, column_mapping):
    table = events(0, 300).append_column("key", pa.array(["a b%", "c"] * 150))
    append(folder, table, column_mapping, partition_by="key")
    features = ["columnMapping"] if column_mapping else []
    deleted = [0, 3, *range(20, 55), 101]  # from each of the two files
    delta_delete(folder, lambda rows: deleted, *features)
    expected = scan_table(folder)
    assert len(expected) == 300 - 2 * len(deleted)
    assert_loads(folder, expected)
    conditions = [pc.field("id") > 150, pc.field("key") == "c", pc.scalar(True), pc.scalar(False)]
    for condition in conditions:
        found = column_of(Loader(Dataset(folder, filter=condition), 16))
        assert sorted(found) == expected.filter(condition)["id"].to_pylist()

    numbered = rows_of(Loader(Dataset(folder, columns="id", row_index="row"), 16))
    assert [row["row"] for row in numbered] == list(range(len(expected)))
    one_day = Dataset(folder, columns="id", row_index="row", filter=pc.field("day") == 1)
    assert rows_of(Loader(one_day, 16)) == [row for row in numbered if row["id"] % 3 == 1]


@pytest.mark.parametrize("settings", [{}, {"shuffle": True, "buffer_bytes": 1 << 16}])
def test_deleted_rows_stay_out_under_shuffle_ranks_and_resume(folder, settings):
    deltalake.write_deltalake(folder, events(0, 3000))
    deleted = np.random.default_rng(0).choice(3000, 700, replace=False).tolist()
    delta_delete(folder, lambda rows: deleted)
    data = pickle.loads(pickle.dumps(Dataset(folder, columns=["id", "items"])))
    check_ranks_and_resume(data, sorted(set(range(3000)) - set(deleted)), **settings)


def test_a_null_in_a_deleted_row_needs_no_fill(device, folder):
    append(folder, pa.table({"id": [0, None, 2]}))
    delta_delete(folder, lambda rows: [1])
    assert column_of(Loader(folder, 2)) == [0, 2]


def test_states_and_caches_tell_one_deletion_from_another(folder, tmp_path):
    append(folder, events(0, 20))
    other = shutil.copytree(folder, tmp_path / "other")
    delta_delete(folder, lambda rows: [1])
    delta_delete(other, lambda rows: [2])
    for path, deleted in ((folder, 1), (other, 2)):
        cached = Dataset(path).cache(tmp_path / "cache")
        assert column_of(Loader(cached, 7)) == [i for i in range(20) if i != deleted]
    with pytest.raises(ValueError, match="the data or the filter differs"):
        Loader(other, 7).load_state_dict(Loader(folder, 7).state_dict())


def test_a_refused_state_names_the_version_that_resumes_it(folder):
    append(folder, events(0, 30))
    append(folder, events(30, 60))
    loader = Loader(Dataset(folder).split([0.9, 0.1])[0], 7, shuffle=True)
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    state = loader.state_dict()
    rest = column_of(batches)
    append(folder, events(60, 90))
    with pytest.raises(ValueError, match=r"taken on version 1 .*formats.Delta\(path, version=1\)"):
        Loader(Dataset(folder).split([0.9, 0.1])[0], 7, shuffle=True).load_state_dict(state)
    pinned = Dataset(formats.Delta(folder, version=1))
    resumed = Loader(pinned.split([0.9, 0.1])[0], 7, shuffle=True)
    resumed.load_state_dict(state)
    assert column_of(resumed) == rest


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("x")])
def test_a_bad_file_can_be_skipped(folder, damage):
    append(folder, events(0, 30))
    (first,) = folder.glob("*.parquet")
    append(folder, events(30, 60))
    damage(first)
    with pytest.raises(DataError, match=first.name):
        Dataset(folder)
    with pytest.warns(UserWarning, match=first.name):
        data = Dataset(folder, skip_bad_files=True)
    assert column_of(Loader(data, 7)) == list(range(30, 60))


def test_a_list_column_can_be_made_dense(folder):
    vectors = [[row, -row] for row in range(40)]
    append(folder, pa.table({"v": vectors}))
    (batch,) = Loader(Dataset(folder, dense="v"), 40)
    assert batch["v"].tolist() == vectors


def test_an_empty_table_has_its_columns(folder):
    deltalake.DeltaTable.create(folder, events(0, 2).schema, partition_by=["day"])
    data = Dataset(folder, columns=["id", "items"])
    assert (len(data), list(data.schema)) == (0, ["id", "items"])


def test_a_shallow_clone_reads_the_files_of_its_source(folder, tmp_path):
    append(folder, events(0, 30))
    clone = tmp_path / "clone"
    deltalake.DeltaTable.create(clone, events(0, 2).schema)
    (add,) = delta_actions(folder, "add")
    delta_commit(clone, {"add": add | {"path": (folder / add["path"]).as_uri()}})
    assert_loads(clone, events(0, 30))


def test_what_cannot_be_honoured_is_refused(folder):
    append(folder, events(0, 30), partition_by="day")
    with pytest.raises(DataError, match=r"Delta Lake format.*no index"):
        Dataset(folder, index=folder.with_name("index"))
    with pytest.raises(ValueError, match="index: a Delta cannot have one"):
        Dataset(formats.Delta(folder), index=folder.with_name("index"))
    pq.write_table(events(0, 3), next(folder.glob("day=1/*.parquet")))
    with pytest.raises(DataError, match="has 3 rows, and so is not the file that version 0"):
        Dataset(folder)
    delta_commit(folder, delta_protocol("rowShuffling"))
    with pytest.raises(DataError, match="rowShuffling"):
        Dataset(folder)


def test_its_folders_are_never_taken_for_plain_parquet(folder, tmp_path):
    append(folder, events(0, 30), partition_by="day")
    deltalake.DeltaTable(folder).delete("id = 1")
    link = tmp_path.with_name(f"{tmp_path.name}-link")
    link.symlink_to(folder / "day=1")
    inside = [folder / "day=1", [folder / "day=0", folder / "day=1"], str(link)]
    for source in (*inside, tmp_path, [folder, folder]):
        with pytest.raises(DataError, match="tåble is a table in Delta Lake format"):
            Dataset(source)
    assert len(Dataset(folder / "day=1" / "*.parquet")) == 19
    assert len(Dataset(sorted(folder.glob("day=1/*.parquet")))) == 19
