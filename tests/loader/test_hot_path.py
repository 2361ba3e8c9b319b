"""Loading stays fast: calls do not grow with the columns, and needless work is not done."""

import gc
import json
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from click.testing import CliRunner

from gpuloader import DataError, Dataset, Loader
from gpuloader._base import workers
from gpuloader._cli.profile import profile
from gpuloader._kernels import expect_job
from gpuloader._sources.parquet.decoder.chunks import ChunkDecoder
from gpuloader._transforms import index, numbers
from gpuloader.torch import Loader as TorchLoader
from gpuloader.transforms import Hash, Normalize, Vocabulary
from tests.helpers import column_of, write
from tests.oracle import loaded_columns

COLUMN_OF_EACH_KIND = {
    "float": pa.array([0.5, None] * 50, pa.float32()),
    "flag": pa.array([True, None] * 50),
    "list": pa.array([[1, 2], []] * 50),
    "events": pa.array([[{"item": 1, "tags": [2, 3]}], None] * 50),
    "vector": pa.array([[1, 2, 3]] * 100, pa.list_(pa.int16(), 3)),
    "word": pa.array(["a", "bc"] * 50),
}


def count_calls_in_tasks(loader, monkeypatch):
    """Count the calls of Python and C functions that the tasks of a second pass make."""
    calls = []
    real_run = workers._run

    def record_call(frame, event, argument):
        if event in ("call", "c_call"):
            calls.append(event)

    def run_with_profiler(task):
        sys.setprofile(record_call)
        try:
            real_run(task)
        finally:
            sys.setprofile(None)

    list(loader)  # the first pass loads kernels and fills caches
    with monkeypatch.context() as patch:
        patch.setattr(workers, "_run", run_with_profiler)
        gc.disable()  # or a collection could add calls
        try:
            list(loader)
        finally:
            gc.enable()
    return len(calls)


@pytest.mark.parametrize("codec", ["snappy", "zstd"])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("form", ["flat", "padded"])
def test_the_calls_in_tasks_do_not_grow_with_the_columns(
    tmp_path, monkeypatch, codec, shuffle, form
):
    def calls_with(copies):
        """Count the calls for a table that has this many columns of each kind."""
        columns = {
            f"{kind}{copy}": array
            for copy in range(copies)
            for kind, array in COLUMN_OF_EACH_KIND.items()
        }
        folder = tmp_path / str(copies)
        for number in range(2):
            write(folder / f"{number}.parquet", columns, compression=codec, row_group_size=50)
        dataset = Dataset(folder, fill_null=0, dtypes={"list0": "int32"}, null_masks=True)
        dataset = dataset.map(Hash([f"word{copy}" for copy in range(copies)], 9))
        lists = {f"list{copy}": form for copy in range(copies)}
        loader = TorchLoader(dataset, 16, shuffle=shuffle, lists=lists, threads=1)
        return count_calls_in_tasks(loader, monkeypatch)

    narrow_calls = calls_with(copies=3)
    wide_calls = calls_with(copies=20)
    assert narrow_calls > 100
    assert wide_calls == narrow_calls


def test_small_files_are_read_many_to_a_task(tmp_path, monkeypatch):
    for number in range(100):
        ids = range(10 * number, 10 * number + 10)
        write(tmp_path / f"day={number % 2}" / f"{number}.parquet", {"id": ids})
    files_by_call = []
    real_decode = ChunkDecoder.decode

    def counting_decode(decoder, starts, stops, more_may_follow=False):
        files_by_call.append(len(starts))
        return real_decode(decoder, starts, stops, more_may_follow)

    monkeypatch.setattr(ChunkDecoder, "decode", counting_decode)
    whole = Dataset(tmp_path)
    for dataset in (whole, whole.split([0.8, 0.2])[0], whole.map(Hash("day", 2))):
        expected = dataset.column("id").tolist()
        files_by_call.clear()
        assert column_of(Loader(dataset, 7)) == expected
        assert files_by_call == [100]


def test_an_error_among_many_files_in_a_task_names_the_right_file(tmp_path):
    file_rows = 71
    for number in range(9):
        columns = {"x": [1.0] * file_rows, "w": ["a"] * file_rows}
        if number == 4:
            columns["w"][-1] = "z"
        if number == 6:
            columns["x"][-1] = -5.0
        write(tmp_path / f"{number}.parquet", columns)

    logarithm = Normalize({"x": (0, 1)}, log1p=True)
    with pytest.raises(DataError, match=r"6.parquet: .*column 'x' has a value of -1 or less"):
        list(Loader(Dataset(tmp_path).map(logarithm), 7))
    strict = Vocabulary("w", ["a"], unknown_id=None)
    with pytest.raises(DataError, match=r"4.parquet: transform Vocabulary: column 'w' holds 'z'"):
        list(Loader(Dataset(tmp_path).map(strict), 7))

    # The unknown word is no error if its row is left out.
    filtered = Dataset(tmp_path, filter=pc.field("w") == "a")
    first_rows_of_files = Dataset(tmp_path).subset([0, 4 * file_rows, 5 * file_rows])
    id_of_a = 2
    for dataset in (filtered, first_rows_of_files):
        assert set(column_of(Loader(dataset.map(strict), 7), "w")) == {id_of_a}


def record_sizes_turned_into_ids(monkeypatch):
    """Return a list that will get the length of each array that is hashed or looked up."""
    sizes = []
    real_hash_values = numbers.hash_values
    real_words = index._words

    def recording_hash_values(values, *arguments, **options):
        sizes.append(len(values))
        return real_hash_values(values, *arguments, **options)

    def recording_words(kernels, values):
        sizes.append(len(values))
        return real_words(kernels, values)

    monkeypatch.setattr(numbers, "hash_values", recording_hash_values)
    monkeypatch.setattr(index, "_words", recording_words)
    return sizes


@pytest.mark.parametrize("where", ["map", "transforms"])
@pytest.mark.parametrize("use_dictionary", [True, False])
def test_ids_are_made_from_the_entries_of_a_dictionary(
    tmp_path, monkeypatch, where, use_dictionary
):
    columns = {
        "word": ["a", "é", None, "a long word"] * 500,
        "filled": [["b", None], []] * 1000,
        "number": pa.array([-1, 7, None, 7] * 500, pa.int8()),
        "known": ["b", "z", None, "a"] * 500,
        "id": pa.array([2**64 - 1, 5] * 1000, pa.uint64()),
    }
    transforms = [
        Hash(["word", "filled", "number"], 1000, first_id=1),
        Vocabulary("known", ["a", "b"]),
        Vocabulary("id", pa.array([2**64 - 1], pa.uint64())),
    ]
    fills = {"filled": "?", "number": -3}
    monkeypatch.setenv("GPULOADER_KERNELS", "never")
    expected = loaded_columns(Loader(Dataset(columns, fill_null=fills), 99, transforms=transforms))
    assert expected["known"][:4] == [3, 1, 1, 2]
    assert expected["id"][:2] == [2, 1]
    monkeypatch.delenv("GPULOADER_KERNELS")

    path = write(tmp_path / "x.parquet", columns, use_dictionary=use_dictionary)
    dataset = Dataset(path, fill_null=fills)
    if where == "map":
        for transform in transforms:
            dataset = dataset.map(transform)
        loader = Loader(dataset, 99)
    else:
        loader = Loader(dataset, 99, transforms=transforms)
    sizes = record_sizes_turned_into_ids(monkeypatch)
    monkeypatch.setattr("gpuloader._table.rows.forms.as_python", None)  # no Python string is made
    assert loaded_columns(loader) == expected
    saw_only_entries = max(sizes) < 10
    assert saw_only_entries == use_dictionary


def test_a_kept_target_does_not_keep_the_features_alive(tmp_path):
    columns = {f"x{i}": np.zeros(20_000, np.float32) for i in range(50)}
    dataset = Dataset(write(tmp_path / "x.parquet", columns), targets="x7")
    bytes_before = pa.total_allocated_bytes()
    targets = [target for _, target in TorchLoader(dataset, 1000, shuffle=True)]
    bytes_kept = pa.total_allocated_bytes() - bytes_before
    column_bytes = columns["x7"].nbytes
    assert column_bytes <= bytes_kept < 1.25 * column_bytes
    assert len(targets) == 20


def test_idle_threads_share_the_work_of_a_task():
    both_have_begun = threading.Barrier(2, timeout=60)
    pool = workers.Workers(2)

    def meet_the_other_thread(item):
        both_have_begun.wait()
        if item == "bad":
            raise KeyError(item)

    def run_in_one_task(items):
        def task():
            workers.run_with_helpers(meet_the_other_thread, items, helpers=1)
            return items

        return pool.result(pool.submit(task))

    try:
        assert run_in_one_task(["a", "b"]) == ["a", "b"]
        with pytest.raises(KeyError, match="bad"):
            run_in_one_task(["a", "bad"])
    finally:
        pool.close()


@pytest.mark.parametrize("shuffle", [False, True])
def test_many_threads_decode_one_large_row_group_correctly(tmp_path, shuffle):
    ids = np.arange(600_000)
    factor = 1_000_003
    columns = {f"c{i}": ids * factor + i for i in range(8)}
    path = write(tmp_path / "x.parquet", columns, compression="zstd")
    batches = list(Loader(path, 8192, shuffle=shuffle, threads=8, buffer_bytes=200 << 20))

    order = np.concatenate([batch["c0"] for batch in batches]) // factor
    assert np.array_equal(np.sort(order), ids)
    is_shuffled = not np.array_equal(order, ids)
    assert is_shuffled == shuffle
    for name, values in columns.items():
        assert np.array_equal(np.concatenate([batch[name] for batch in batches]), values[order])


@pytest.mark.defaults
def test_the_profile_command_names_what_arrow_decodes(tmp_path):
    path = write(tmp_path / "x.parquet", {"a": [1], "b": [2]}, compression={"a": "brotli"})

    def run_profile(flag):
        return CliRunner().invoke(profile, [str(path), flag], catch_exceptions=False).stdout

    printed = run_profile("--no-advice")
    assert "Arrow's slower decoder reads 'a': it is compressed with Brotli." in printed
    report = json.loads(run_profile("--json"))
    assert report["fallbacks"] == {"a": "it is compressed with Brotli"}


@pytest.mark.defaults
def test_a_process_takes_up_the_kernels_for_a_large_job_and_keeps_them(tmp_path):
    small = Loader(write(tmp_path / "small.parquet", {"id": range(99)}), 7, shuffle=True)
    ids = column_of(small)
    assert small.stats.fallbacks == {"id": "the job is too small to be worth the kernels"}

    rows = 9_000_000  # 72 MB, and a job is large from 64 MiB
    large = Loader(write(tmp_path / "large.parquet", {"id": np.ones(rows)}), 1 << 20)
    assert sum(batch["id"].sum() for batch in large) == rows
    assert not large.stats.fallbacks

    small.set_epoch(0)
    assert column_of(small) == ids
    assert not small.stats.fallbacks


@pytest.mark.defaults
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("is_cached", [False, True])
def test_the_kernels_may_come_in_the_middle_of_a_pass(tmp_path, shuffle, is_cached):
    path = write(tmp_path / "x.parquet", COLUMN_OF_EACH_KIND, row_group_size=7)
    dataset = Dataset(path, fill_null=0)
    if is_cached:
        dataset = dataset.cache()
    settings = {"shuffle": shuffle, "buffer_bytes": 20_000}
    batches = iter(Loader(dataset, 4, **settings))
    before_the_kernels = [next(batches), next(batches)]
    expect_job(1 << 40)  # so large a job switches the process to the kernels
    found = loaded_columns([*before_the_kernels, *batches])
    assert found == loaded_columns(Loader(dataset, 4, **settings))


def test_large_columns_have_buffers_of_their_own(tmp_path):
    ids = np.arange(300_000)
    columns = {"a": ids, "b": 2 * ids, "c": 3 * ids}
    write(tmp_path / "0.parquet", columns)
    loader = TorchLoader(tmp_path, 1000, shuffle=True, device="cpu")
    batches = [features for features, _ in loader]

    found = {name: np.concatenate([batch[name] for batch in batches]) for name in columns}
    order = found["a"].argsort()
    for name, values in columns.items():
        assert np.array_equal(found[name][order], values)
    middle_batch = batches[len(batches) // 2]
    buffers = {tensor.untyped_storage().data_ptr() for tensor in middle_batch.values()}
    assert len(buffers) == 3
