"""A shuffle mixes sorted data whatever its row groups, and loses no row in doing so."""

import gzip
import itertools
import warnings

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from gpuloader import Dataset, Loader, mix
from gpuloader._dataset.readers import parquet_slices
from gpuloader._dataset.readers.source import SourceReader
from gpuloader._sources.parquet.decoder.chunks import ChunkDecoder
from gpuloader._sources.parquet.decoder.slices import SliceDecoder
from gpuloader.transforms import Hash
from tests.helpers import Counting, column_of, rows_of, write
from tests.loader.sorted_rows import ROWS, SMALL_SHUFFLE, sorted_table, write_sorted

pytestmark = pytest.mark.filterwarnings("error:the shuffle's mix is weak")


def csv_of_ids(rows):
    return "\n".join(["id", *map(str, range(rows))])


@pytest.fixture(scope="module")
def gzip_file(tmp_path_factory):
    """Write 100,000 ids in a gzipped CSV file, which can only be read from its start."""
    path = tmp_path_factory.mktemp("gzip") / "x.csv.gz"
    path.write_bytes(gzip.compress(csv_of_ids(100_000).encode()))
    return path


@pytest.fixture(scope="module")
def small_groups(tmp_path_factory):
    """Write the sorted rows in 400 small row groups."""
    return write_sorted(tmp_path_factory.mktemp("mixing") / "sorted.parquet", row_group_size=1000)


def label_distance(batches):
    """Return the mean total variation between a batch's labels and ten equally common ones.

    That is 0 for a perfect mix, and 0.9 if each batch has only one label.
    """
    distances = []
    for batch in batches:
        counts = np.bincount(batch["label"].ravel(), minlength=10)
        shares = counts / counts.sum()
        distances.append(abs(shares - 0.1).sum() / 2)
    return np.mean(distances)


def sorted_values(batches, name="id"):
    """Return all values of a dense column, as one sorted array."""
    return np.sort(np.concatenate([batch[name] for batch in batches]), axis=None)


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
    loader = Loader(write_sorted(tmp_path / "x.parquet", **options), 2048, **SMALL_SHUFFLE)
    batches = list(loader)
    assert label_distance(batches) < 0.12
    assert np.array_equal(sorted_values(batches), np.arange(ROWS))
    assert not loader.stats.fallbacks
    sample = batches[5]
    assert rows_of([sample]) == sorted_table().take(sample["id"]).to_pylist()


def test_data_of_half_the_buffer_is_shuffled_as_one_window(gzip_file):
    dataset = Dataset(gzip_file)
    settings = {"shuffle": True, "buffer_bytes": 2_000_000}
    loader = Loader(dataset, 1000, **settings)
    ids = column_of(loader)
    assert sorted(ids) == list(range(100_000))
    assert abs(np.corrcoef(ids, range(100_000))[0, 1]) < 0.02

    loader.set_epoch(0)
    loader.skip(30)
    ranks = [Loader(dataset, 700, rank=rank, world_size=2, **settings) for rank in range(2)]
    for resumed in ranks:
        resumed.load_state_dict(loader.state_dict())
    assert sorted(column_of(itertools.chain(*ranks))) == sorted(ids[30_000:])


def test_row_groups_of_one_page_are_kept_and_not_decoded_for_each_slice(
    tmp_path, keep_little, monkeypatch
):
    rows_decoded = []
    real_decode = ChunkDecoder.decode

    def counting_decode(decoder, starts, stops, more_may_follow=False):
        rows_decoded.append(sum(stops) - sum(starts))
        return real_decode(decoder, starts, stops, more_may_follow)

    monkeypatch.setattr(parquet_slices, "_FREE_WASTE_BYTES", 0)
    monkeypatch.setattr(ChunkDecoder, "decode", counting_decode)
    monkeypatch.setattr(SliceDecoder, "decode_slices", lambda *_: pytest.fail("a page was cut"))
    table = sorted_table().select(["id", "label"])
    path = write(tmp_path / "x.parquet", table, row_group_size=5000, use_dictionary=False)
    row_group_bytes = 5000 * 16
    settings = {"shuffle": True, "buffer_bytes": 16 * row_group_bytes}  # a window holds four

    batches = list(Loader(path, 500, **settings))
    assert np.array_equal(sorted_values(batches), np.arange(ROWS))
    assert label_distance(batches) < 0.35
    assert sum(rows_decoded) < 1.5 * ROWS

    loader = Loader(path, 500, **settings)
    loader.skip(333)
    resumed = Loader(path, 70, **settings)
    resumed.load_state_dict(loader.state_dict())
    assert np.array_equal(sorted_values(resumed), sorted_values(batches[333:]))


def test_text_that_becomes_ids_leaves_room_for_whole_row_groups(tmp_path, monkeypatch):
    ids = np.arange(100_000)
    columns = {"id": ids, "word": [f"word {number % 997}" for number in ids]}
    row_group_rows = 2500
    path = write(tmp_path / "x.parquet", columns, row_group_size=row_group_rows)
    window_bytes = 10 * row_group_rows * 16  # ten row groups, once the words are 8-byte ids

    def shuffled_ids():
        dataset = Dataset(path).map(Hash("word", 1000))
        return column_of(Loader(dataset, 500, shuffle=True, buffer_bytes=4 * window_bytes))

    found = shuffled_ids()
    assert sorted(found) == ids.tolist()
    row_groups_in_first_window = {row // row_group_rows for row in found[:20_000]}
    assert 8 <= len(row_groups_in_first_window) <= 11
    monkeypatch.setenv("GPULOADER_KERNELS", "never")
    assert shuffled_ids() == found


def test_files_that_are_each_sorted_are_mixed(tmp_path):
    for index in range(32):
        write(tmp_path / f"{index}.parquet", {"label": np.arange(50_000) // 5000})
    assert label_distance(Loader(tmp_path, 2048, **SMALL_SHUFFLE)) < 0.12


@pytest.mark.parametrize("kind", ["parquet", "csv", "source"])
def test_a_rank_gets_rows_from_all_over_and_others_in_each_epoch(tmp_path, kind):
    if kind == "parquet":
        source = write(tmp_path / "x.parquet", {"id": range(8000)})
    elif kind == "csv":
        source = tmp_path / "x.csv"
        source.write_text(csv_of_ids(8000))
    else:
        source = Counting(1, 8000)
    loader = Loader(source, 100, shuffle=True, rank=1, world_size=4)
    epochs = [np.array(column_of(loader)) for _ in range(5)]
    for ids in epochs:
        rows_from_each_thousand = np.bincount(ids // 1000, minlength=8)
        assert abs(rows_from_each_thousand - 250).max() < 5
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
@pytest.mark.parametrize("row_groups", ["large", "small"])
def test_a_view_mixes_as_well_as_its_source(large_groups, small_groups, view, row_groups):
    path = large_groups if row_groups == "large" else small_groups
    dataset = VIEWS[view](path)
    batches = list(Loader(dataset, 2048, shuffle=True, buffer_bytes=8 << 20))
    assert label_distance(batches) < 0.12
    name = "label" if view == "pack" else "id"  # packed rows have no id
    assert np.array_equal(sorted_values(batches, name), np.sort(dataset.column(name), axis=None))


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_permuted_subset_in_a_mix_is_decoded_about_once(is_mapped):
    partitions = 40
    source = Counting(partitions, 5000)
    subset = Dataset(source).subset(np.random.default_rng(0).permutation(200_000)[:180_000])
    if is_mapped:
        subset = subset.map(lambda table: table)
    dataset = mix([subset, Counting(partitions, 5000)], num_rows=350_000)
    source.reads.clear()
    ids = sorted_values(Loader(dataset, 1024, shuffle=True, buffer_bytes=1 << 20))
    assert len(source.reads) <= 2 * partitions
    assert np.array_equal(ids, np.sort(dataset.column("id")))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_stream_in_a_mix_is_opened_at_most_twice(gzip_file, keep_little, monkeypatch, shuffle):
    dataset = mix([gzip_file, {"id": [-1]}], [9, 1], num_rows=111_000)
    stream_openings = []
    real_read_afresh = SourceReader._read_afresh

    def counting_read_afresh(reader, *arguments):
        if not reader.is_seekable:
            stream_openings.append(arguments)
        return real_read_afresh(reader, *arguments)

    monkeypatch.setattr(SourceReader, "_read_afresh", counting_read_afresh)
    with warnings.catch_warnings(action="ignore"):  # a stream's mix is weak
        ids = column_of(Loader(dataset, 500, shuffle=shuffle, buffer_bytes=100_000, threads=2))
    assert len(ids) == 111_000
    assert 0 < len(stream_openings) <= 2


def test_only_a_plan_that_mixes_weakly_is_warned_of(gzip_file, large_groups, keep_little):
    # In this module the warning is an error, so these loaders must not give it.
    for source in (large_groups, pq.read_table(large_groups), mix([large_groups] * 2)):
        Loader(source, 100, **SMALL_SHUFFLE)
    Loader(gzip_file, 100, shuffle=True)
    Loader(gzip_file, 100, shuffle="local", buffer_bytes=100_000)

    for source in (gzip_file, mix([gzip_file] * 2)):
        with pytest.warns(UserWarning, match="mix is weak.* only 1 place in.*gzip.*convert"):
            Loader(source, 100, shuffle=True, buffer_bytes=100_000)
