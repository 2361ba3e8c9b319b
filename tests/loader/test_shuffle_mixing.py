"""A shuffle mixes sorted data whatever its row groups, and loses no row in doing so."""

import gzip
import itertools
import os
import warnings
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader, mix
from gpuloader._dataset.readers import parquet_slices
from gpuloader._dataset.readers.source import SourceReader
from gpuloader._plan import budget
from gpuloader._plan.lanes import Lanes
from gpuloader._sources.parquet.decoder.chunks import ChunkDecoder
from gpuloader._sources.parquet.decoder.slices import SliceDecoder
from gpuloader.transforms import Hash
from tests.helpers import Counting, check_ranks_and_resume, column_of, rows_of, write
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns
from tests.parquet_files import random_table, write_in_any_way
from tests.servers import Server, files_in

pytestmark = pytest.mark.filterwarnings("error:the shuffle's mix is weak")

ROWS = 400_000
SHUFFLED = {"shuffle": True, "buffer_bytes": 4 << 20}


@pytest.fixture
def little_kept(monkeypatch):
    """Or small files would be kept whole, and no slice be decoded from its pages."""
    monkeypatch.setattr(budget, "_MIN_KEEP_BYTES", 1)


def sorted_table(rows=ROWS):
    ids = np.arange(rows)
    labels, offsets = ids * 10 // rows, np.cumsum([0, *(1 + ids % 3)])
    items = pa.LargeListArray.from_arrays(offsets, np.repeat(labels, np.diff(offsets)))
    return pa.table({"id": ids, "label": labels, "items": items})


def write_sorted(path, **options):
    return write(path, sorted_table(), **{"row_group_size": ROWS // 4, **options})


@pytest.fixture(scope="module")
def large_groups(tmp_path_factory):
    return write_sorted(tmp_path_factory.mktemp("mixing") / "sorted.parquet")


def label_distance(batches, name="label"):
    """The mean total variation between a batch's labels and ten equally common ones."""
    counts = [np.bincount(batch[name].ravel(), minlength=10) for batch in batches]
    return np.mean([abs(each / each.sum() - 0.1).sum() / 2 for each in counts])


@pytest.mark.parametrize("seed", range(30))
def test_lanes_give_each_row_once(seed):
    rng = np.random.default_rng(seed)
    partition_rows = rng.choice([0, 1, 7, 300], rng.integers(1, 9)).tolist()
    firsts, lanes = np.cumsum([0, *partition_rows]), Lanes(partition_rows, seed + 1, seed)
    borders, found = [0, *sorted(rng.integers(0, firsts[-1] + 1, 5)), firsts[-1]], []
    for window in itertools.starmap(range, itertools.pairwise(borders)):
        slices = lanes.slices(window)
        assert all(0 <= start < stop <= partition_rows[at] for at, start, stop in slices)
        assert sum(stop - start for _, start, stop in slices) == len(window)
        found += [firsts[at] + row for at, start, stop in slices for row in range(start, stop)]
    assert sorted(found) == list(range(firsts[-1]))


def test_the_order_of_lanes_is_pinned():
    """States of format 2 depend on it."""
    assert Lanes([100, 0, 50, 200], 3, 7, 1, "lanes").slices(range(40, 100)) == [
        (0, 51, 71),
        (3, 28, 48),
        (3, 84, 86),
        (3, 182, 200),
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"row_group_size": ROWS},
        {"data_page_version": "2.0", "compression": "zstd"},
        {"write_page_index": True, "use_dictionary": False, "compression": "gzip"},
    ],
    ids=str,
)
def test_sorted_rows_in_large_row_groups_are_mixed(tmp_path, options):
    loader = Loader(write_sorted(tmp_path / "x.parquet", **options), 2048, **SHUFFLED)
    batches = list(loader)
    assert label_distance(batches) < 0.12
    assert sorted(column_of(batches)) == list(range(ROWS)) and not loader.stats.fallbacks
    assert rows_of(batches[5:6]) == sorted_table().take(batches[5]["id"]).to_pylist()


def test_data_of_half_the_buffer_is_shuffled_as_one_window(gzipped):
    dataset, settings = Dataset(gzipped), {"shuffle": True, "buffer_bytes": 2_000_000}
    found = column_of(loader := Loader(dataset, 1000, **settings))
    assert sorted(found) == list(range(100_000))
    assert abs(np.corrcoef(found, range(100_000))[0, 1]) < 0.02

    loader.set_epoch(0)
    loader.skip(30)
    ranks = [Loader(dataset, 700, rank=rank, world_size=2, **settings) for rank in range(2)]
    for rank in ranks:
        rank.load_state_dict(loader.state_dict())
    assert sorted(column_of(itertools.chain(*ranks))) == sorted(found[30_000:])


def test_row_groups_of_one_page_are_kept_and_not_decoded_for_each_slice(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_slices, "_FREE_WASTE_BYTES", 0)
    monkeypatch.setattr(budget, "_MIN_KEEP_BYTES", 1)
    decode, rows = ChunkDecoder.decode, []

    def counted(decoder, starts, stops, more_may_follow=False):
        rows.append(sum(stops) - sum(starts))
        return decode(decoder, starts, stops, more_may_follow)

    monkeypatch.setattr(ChunkDecoder, "decode", counted)
    monkeypatch.setattr(SliceDecoder, "decode_slices", lambda *_: pytest.fail("a page was cut"))
    ids = np.arange(ROWS)
    table = {"id": ids, "label": ids * 10 // ROWS}
    path = write(tmp_path / "x.parquet", table, row_group_size=5000, use_dictionary=False)
    settings = {"shuffle": True, "buffer_bytes": 16 * 5000 * 16}  # a window holds 4 row groups
    batches = list(Loader(path, 500, **settings))
    assert sorted(column_of(batches)) == ids.tolist() and label_distance(batches) < 0.35
    assert sum(rows) < 1.5 * ROWS

    (loader := Loader(path, 500, **settings)).skip(333)
    (resumed := Loader(path, 70, **settings)).load_state_dict(loader.state_dict())
    assert sorted(column_of(resumed)) == sorted(column_of(batches[333:]))


def test_text_that_becomes_ids_leaves_room_for_whole_row_groups(tmp_path, monkeypatch):
    ids = np.arange(100_000)
    table = {"id": ids, "word": [f"word {number % 997}" for number in ids]}
    path = write(tmp_path / "x.parquet", table, row_group_size=2500)

    def loader():
        dataset = Dataset(path).map(Hash("word", 1000))
        return Loader(dataset, 500, shuffle=True, buffer_bytes=4 * 10 * 2500 * 16)

    found = column_of(loader())
    assert sorted(found) == ids.tolist()
    groups = np.array(found[:20_000]) // 2500
    assert 8 <= len(set(groups.tolist())) <= 11
    monkeypatch.setenv("GPULOADER_KERNELS", "never")
    assert column_of(loader()) == found


def test_files_that_are_each_sorted_are_mixed(tmp_path):
    for index in range(32):
        write(tmp_path / f"{index}.parquet", {"label": np.arange(50_000) // 5000})
    assert label_distance(Loader(tmp_path, 2048, **SHUFFLED)) < 0.12


def test_a_remote_row_group_is_downloaded_about_once(large_groups, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Server(files_in(large_groups.parent)) as server:
        dataset = Dataset(f"{server.url}/{large_groups.name}")
        server.reset()
        batches = list(Loader(dataset, 2048, **SHUFFLED))
        assert server.sent < 1.1 * large_groups.stat().st_size
        assert [method for method, _ in server.requests] == ["GET"] * 4
    assert column_of(batches) == column_of(Loader(large_groups, 2048, **SHUFFLED))


def test_a_remote_file_that_changes_between_slices_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    path = write_sorted(tmp_path / "x.parquet")
    with Server(files_in(tmp_path)) as server:
        dataset = Dataset(f"{server.url}/x.parquet")
        path.write_bytes(path.read_bytes().replace(b"parquet-cpp", b"parquet-xyz"))
        with pytest.raises(DataError, match=r"x\.parquet has changed"):
            list(Loader(dataset, 2048, **SHUFFLED))


def test_a_full_temporary_disk_is_explained(large_groups, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(os, "pwrite", refuse)
    with Server(files_in(large_groups.parent)) as server, pytest.raises(OSError, match="TMPDIR"):
        list(Loader(f"{server.url}/{large_groups.name}", 2048, **SHUFFLED))


@pytest.mark.parametrize("source", ["parquet", "csv", "source"])
def test_a_rank_s_rows_come_from_all_over_and_change(tmp_path, source):
    data = Counting(1, 8000)
    if source == "parquet":
        data = write(tmp_path / "x.parquet", {"id": range(8000)})
    elif source == "csv":
        (data := tmp_path / "x.csv").write_text("\n".join(["id", *map(str, range(8000))]))
    loader = Loader(data, 100, shuffle=True, rank=1, world_size=4)
    epochs = [np.array(column_of(loader)) for _ in range(5)]
    assert all(abs(np.bincount(ids // 1000, minlength=8) - 250).max() < 5 for ids in epochs)
    assert len(set(np.concatenate(epochs))) > 0.7 * 8000  # permutations would give 76%


VIEWS = {
    "filter": lambda path: Dataset(path, filter=pc.bit_wise_and(pc.field("id"), 3) > 0),
    "split": lambda path: Dataset(path).split([0.7, 0.3])[0],
    "upsampled": lambda path: Dataset(path).resample(2 * ROWS, weight_column="weight"),
    "permuted": lambda path: Dataset(path).subset(np.random.default_rng(0).permutation(ROWS)),
    "mapped": lambda path: Dataset(path).map(Hash("id", 99)),
    "mix": lambda path: mix([path, path], [3, 1]),
    "split of a mix": lambda path: mix([path, path]).split([0.5, 0.5])[0],
    "part of a cache": lambda path: Dataset(path).cache(max_bytes=1 << 20),
    "pack": lambda path: Dataset(path, columns="items", rename={"items": "label"}).pack("label", 2),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("row_group_size", [ROWS // 4, 1000])
def test_a_view_mixes_as_well_as_its_source(tmp_path, view, row_group_size):
    dataset = VIEWS[view](write_sorted(tmp_path / "x.parquet", row_group_size=row_group_size))
    batches = list(Loader(dataset, 2048, shuffle=True, buffer_bytes=8 << 20))
    assert label_distance(batches) < 0.12
    name = "label" if view == "pack" else "id"
    found = np.concatenate([batch[name] for batch in batches])
    assert (np.sort(found, axis=None) == np.sort(dataset.column(name), axis=None)).all()


@pytest.mark.parametrize("mapped", [False, True])
def test_a_permuted_subset_in_a_mix_is_decoded_about_once(mapped):
    source = Counting(40, 5000)
    part = Dataset(source).subset(np.random.default_rng(0).permutation(200_000)[:180_000])
    part = part.map(lambda table: table) if mapped else part
    dataset = mix([part, Counting(40, 5000)], num_rows=350_000)
    source.reads.clear()
    found = column_of(Loader(dataset, 1024, shuffle=True, buffer_bytes=1 << 20))
    assert len(source.reads) <= 2 * 40
    assert sorted(found) == sorted(dataset.column("id").tolist())


@pytest.fixture
def gzipped(tmp_path):
    lines = "\n".join(["id", *map(str, range(100_000))])
    (tmp_path / "x.csv.gz").write_bytes(gzip.compress(lines.encode()))
    return tmp_path / "x.csv.gz"


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_stream_in_a_mix_is_not_begun_again_and_again(gzipped, little_kept, monkeypatch, shuffle):
    dataset, openings = mix([gzipped, {"id": [-1]}], [9, 1], num_rows=111_000), []
    read = SourceReader._read_afresh

    def counted(reader, *arguments):
        openings.append(not reader.is_seekable)
        return read(reader, *arguments)

    monkeypatch.setattr(SourceReader, "_read_afresh", counted)
    with warnings.catch_warnings(action="ignore"):
        found = column_of(Loader(dataset, 500, shuffle=shuffle, buffer_bytes=100_000, threads=2))
    assert len(found) == 111_000 and 0 < sum(openings) <= 2


def test_the_warning_goes_by_the_mix_that_the_plan_gives(gzipped, large_groups, little_kept):
    for data in (large_groups, pq.read_table(large_groups), mix([large_groups] * 2)):
        Loader(data, 100, **SHUFFLED)
    Loader(gzipped, 100, shuffle=True)
    Loader(gzipped, 100, shuffle="local", buffer_bytes=100_000)
    for data in (gzipped, mix([gzipped] * 2)):
        with pytest.warns(UserWarning, match="mix is weak.* only 1 place in.*gzip.*convert"):
            Loader(data, 100, shuffle=True, buffer_bytes=100_000)


@pytest.mark.parametrize("seed", range(12))
def test_any_columns_are_right_through_lanes(tmp_path, device, little_kept, seed):
    rng = np.random.default_rng(seed)
    table = random_table(rng, 1500, columns=4).append_column("id", pa.array(range(1500)))
    path = write_in_any_way(rng, table, tmp_path / "x.parquet", row_group_size=900)
    is_kept = pc.bit_wise_and(pc.field("id"), 5) != 1 if seed % 2 else None
    dataset = Dataset(path, fill_null=FILL, filter=is_kept, row_index="row")
    buffer_bytes = int(1.9 * dataset._reader._held_total)
    loader = Loader(dataset, 50, shuffle=True, buffer_bytes=buffer_bytes)
    found = loaded_columns(loader)
    loader.skip(1)
    assert loader.state_dict()["cut"][2]  # the number of lanes
    assert found.pop("row") == found["id"] != sorted(found["id"])
    assert sorted(found["id"]) == (table.filter(is_kept) if seed % 2 else table)["id"].to_pylist()
    assert_same(found, expected_columns(table.take(found["id"])))


def test_columns_that_arrow_decodes_stay_in_step(tmp_path, little_kept, monkeypatch):
    prices = pa.array([Decimal(number) for number in range(9000)], pa.decimal128(9, 0))
    path = write(tmp_path / "x.parquet", {"id": range(9000), "price": prices}, data_page_size=999)
    dataset = Dataset(path, dtypes={"price": "float64"})
    loader = Loader(dataset, 100, shuffle=True, buffer_bytes=100_000)
    found = loaded_columns(loader)
    assert found["price"] == found["id"] and list(loader.stats.fallbacks) == ["price"]
    monkeypatch.setenv("GPULOADER_DECODER", "arrow")
    assert loaded_columns(Loader(dataset, 100, shuffle=True, buffer_bytes=100_000)) == found


def test_damage_in_a_slice_is_reported(tmp_path, little_kept):
    path = write_sorted(tmp_path / "x.parquet", write_page_checksum=True)
    chunk, data = pq.read_metadata(path).row_group(2).column(0), bytearray(path.read_bytes())
    data[chunk.data_page_offset + 5000] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match=r"x\.parquet: column 'id' of row group 2"):
        list(Loader(path, 2048, **SHUFFLED))


@pytest.mark.parametrize("view", [lambda data: data, lambda data: mix([data, data.subset([5, 2])])])
@pytest.mark.parametrize("more", [{}, {"bucket_by": "items"}, {"threads": 3, "seed": 4}], ids=str)
def test_ranks_and_resume_through_lanes(tmp_path, little_kept, view, more):
    path = write(
        tmp_path / "x.parquet", sorted_table(3000), data_page_size=500, write_batch_size=50
    )
    dataset, settings = view(Dataset(path)), {"shuffle": True, "buffer_bytes": 100_000, **more}
    check_ranks_and_resume(dataset, dataset.column("id").tolist(), **settings)


def test_a_random_map_sees_each_row_once_and_resumes_exactly(large_groups):
    seen = []

    def jitter(table, rng):
        seen.append(table.num_rows)
        return {"id": table["id"] + rng.random(table.num_rows)}

    dataset = Dataset(large_groups, columns="id").map(jitter)
    seen.clear()
    whole = column_of(Loader(dataset, 1000, **SHUFFLED))
    assert sum(seen) == ROWS
    (resumed := Loader(dataset, 1000, **SHUFFLED)).skip(177)
    assert column_of(resumed) == whole[177_000:]


def test_resuming_decodes_no_more_than_starting(large_groups, monkeypatch):
    decode, rows = SliceDecoder.decode_slices, []

    def counted(decoder, table, starts, stops, dictionaries):
        rows.append(sum(stops) - sum(starts))
        return decode(decoder, table, starts, stops, dictionaries)

    monkeypatch.setattr(SliceDecoder, "decode_slices", counted)
    loader = Loader(large_groups, 100, **SHUFFLED)
    loader.peek()
    at_the_start, rows[:] = sum(rows), []
    loader.skip(3000)
    loader.peek()
    assert 0 < sum(rows) <= at_the_start + 100 < ROWS / 10
