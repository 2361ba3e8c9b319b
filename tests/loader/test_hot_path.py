"""What keeps loading fast: calls that do not grow with the columns, and work that is spared."""

import gc
import json
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import gpuloader
from gpuloader import DataError, Dataset, Loader
from gpuloader._base import workers
from gpuloader._sources.parquet.decoder.chunks import ChunkDecoder
from gpuloader._transforms import index, numbers
from gpuloader.torch import Loader as TorchLoader
from gpuloader.transforms import Hash, Vocabulary
from tests.helpers import column_of, run_python, write
from tests.oracle import loaded_columns

KINDS = {
    "float": pa.array([0.5, None] * 50, pa.float32()),
    "flag": pa.array([True, None] * 50),
    "list": pa.array([[1, 2], []] * 50),
    "events": pa.array([[{"item": 1, "tags": [2, 3]}], None] * 50),
    "vector": pa.array([[1, 2, 3]] * 100, pa.list_(pa.int16(), 3)),
    "word": pa.array(["a", "bc"] * 50),
}


def calls_in_tasks(loader, monkeypatch):
    """Of functions in Python and in C, during a second pass."""
    calls, run = [], workers._run

    def counting(task):
        sys.setprofile(lambda frame, event, _: event.endswith("call") and calls.append(event))
        try:
            run(task)
        finally:
            sys.setprofile(None)

    list(loader)
    with monkeypatch.context() as patch:
        patch.setattr(workers, "_run", counting)
        gc.disable()
        try:
            list(loader)
        finally:
            gc.enable()
    return len(calls)


@pytest.mark.parametrize("codec", ["snappy", "zstd"])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("form", ["flat", "padded"])
def test_a_task_s_calls_do_not_grow_with_the_columns(tmp_path, monkeypatch, codec, shuffle, form):
    from gpuloader.torch import Loader

    counts = []
    for copies in (3, 20):
        columns = {
            f"{kind}{copy}": array for copy in range(copies) for kind, array in KINDS.items()
        }
        for number in range(2):
            write(
                tmp_path / f"{copies}/{number}.parquet",
                columns,
                compression=codec,
                row_group_size=50,
            )
        dataset = Dataset(
            tmp_path / str(copies), fill_null=0, dtypes={"list0": "int32"}, null_masks=True
        )
        dataset = dataset.map(Hash([f"word{copy}" for copy in range(copies)], 9))
        lists = {f"list{copy}": form for copy in range(copies)}
        loader = Loader(dataset, 16, shuffle=shuffle, lists=lists, threads=1)
        counts.append(calls_in_tasks(loader, monkeypatch))
    assert counts[0] == counts[1] > 100


def test_small_files_are_read_many_to_a_task(tmp_path, monkeypatch):
    def counting(self, starts, stops, more_may_follow=False, decode=ChunkDecoder.decode):
        sizes.append(len(starts))
        return decode(self, starts, stops, more_may_follow)

    for number in range(100):
        write(
            tmp_path / f"day={number % 2}/{number}.parquet",
            {"id": range(10 * number, 10 * number + 10)},
        )
    sizes = []
    monkeypatch.setattr(ChunkDecoder, "decode", counting)
    data = Dataset(tmp_path)
    for dataset in (data, data.split([0.8, 0.2])[0], data.map(Hash("day", 2))):
        expected = dataset.column("id").tolist()
        sizes.clear()
        assert column_of(Loader(dataset, 7)) == expected
        assert sizes == [100]


def test_an_error_among_many_files_names_its_own(tmp_path):
    for number in range(9):
        write(
            tmp_path / f"{number}.parquet",
            {
                "x": [1.0] * 70 + [-5.0 if number == 6 else 1.0],
                "w": ["a"] * 70 + ["z" if number == 4 else "a"],
            },
        )
    with pytest.raises(DataError, match=r"6.parquet: .*column 'x' has a value of -1 or less"):
        list(Loader(Dataset(tmp_path).map(numbers.Normalize({"x": (0, 1)}, log1p=True)), 7))
    strict = Vocabulary("w", ["a"], unknown_id=None)
    with pytest.raises(DataError, match=r"4.parquet: transform Vocabulary: column 'w' holds 'z'"):
        list(Loader(Dataset(tmp_path).map(strict), 7))
    for others in (
        Dataset(tmp_path, filter=pc.field("w") == "a"),
        Dataset(tmp_path).subset([0, 284, 355]),
    ):
        assert set(column_of(Loader(others.map(strict), 7), "w")) == {2}


@pytest.mark.parametrize("where", ["map", "transforms"])
@pytest.mark.parametrize("use_dictionary", [True, False])
def test_ids_are_made_from_a_dictionary_s_entries(tmp_path, monkeypatch, where, use_dictionary):
    columns = {
        "word": ["a", "é", None, "a long word"] * 500,
        "filled": [["b", None], []] * 1000,
        "number": pa.array([-1, 7, None, 7] * 500, pa.int8()),
        "known": ["b", "z", None, "a"] * 500,
        "id": pa.array([2**64 - 1, 5] * 1000, pa.uint64()),
    }
    steps = [
        Hash(["word", "filled", "number"], 1000, first_id=1),
        Vocabulary("known", ["a", "b"]),
        Vocabulary("id", pa.array([2**64 - 1], pa.uint64())),
    ]
    fills = {"filled": "?", "number": -3}
    monkeypatch.setenv("GPULOADER_KERNELS", "never")
    expected = loaded_columns(Loader(Dataset(columns, fill_null=fills), 99, transforms=steps))
    assert expected["known"][:4] == [3, 1, 1, 2] and expected["id"][:2] == [2, 1]
    monkeypatch.delenv("GPULOADER_KERNELS")

    dataset = Dataset(
        write(tmp_path / "x.parquet", columns, use_dictionary=use_dictionary), fill_null=fills
    )
    for step in steps if where == "map" else ():
        dataset = dataset.map(step)
    loader, sizes = Loader(dataset, 99, transforms=steps if where == "transforms" else None), []
    hashed, words = numbers.hash_values, index._words
    monkeypatch.setattr(
        numbers,
        "hash_values",
        lambda values, *a, **k: sizes.append(len(values)) or hashed(values, *a, **k),
    )
    monkeypatch.setattr(
        index, "_words", lambda kernels, values: sizes.append(len(values)) or words(kernels, values)
    )
    monkeypatch.setattr("gpuloader._table.rows.forms.as_python", None)  # no Python string is made
    assert loaded_columns(loader) == expected
    assert (max(sizes) < 10) == use_dictionary


def test_a_kept_target_does_not_keep_the_features_alive(tmp_path):
    from gpuloader.torch import Loader

    columns = {f"x{index}": np.zeros(20_000, np.float32) for index in range(50)}
    dataset = Dataset(write(tmp_path / "x.parquet", columns), targets="x7")
    before = pa.total_allocated_bytes()
    targets = [target for _, target in Loader(dataset, 1000, shuffle=True)]
    assert 80_000 <= pa.total_allocated_bytes() - before < 100_000 and len(targets) == 20


def test_idle_threads_share_a_task_s_work():
    both_began, threads = threading.Barrier(2, timeout=60), workers.Workers(2)

    def meet(item):
        both_began.wait()
        if item == "bad":
            raise KeyError(item)

    def task(items):
        workers.run_with_helpers(meet, items, 1)
        return items

    try:
        assert threads.result(threads.submit(lambda: task(["a", "b"]))) == ["a", "b"]
        with pytest.raises(KeyError, match="bad"):
            threads.result(threads.submit(lambda: task(["a", "bad"])))
    finally:
        threads.close()


@pytest.mark.parametrize("shuffle", [False, True])
def test_one_large_row_group_on_many_threads(tmp_path, shuffle):
    ids = np.arange(600_000)
    columns = {f"c{index}": ids * 1_000_003 + index for index in range(8)}
    path = write(tmp_path / "x.parquet", columns, compression="zstd")
    batches = list(Loader(path, 8192, shuffle=shuffle, threads=8, buffer_bytes=200 << 20))
    order = np.concatenate([batch["c0"] for batch in batches]) // 1_000_003
    assert np.array_equal(np.sort(order), ids) and np.array_equal(order, ids) != shuffle
    for name, values in columns.items():
        assert np.array_equal(np.concatenate([batch[name] for batch in batches]), values[order])


def test_profile_names_what_arrow_decodes(tmp_path):
    path = write(tmp_path / "x.parquet", {"a": [1], "b": [2]}, compression={"a": "brotli"})
    printed = run_python("-m", "gpuloader", "profile", path, "--no-advice").stdout
    assert "Arrow's slower decoder reads 'a': it is compressed with Brotli." in printed
    report = json.loads(run_python("-m", "gpuloader", "profile", path, "--json").stdout)
    assert report["fallbacks"] == {"a": "it is compressed with Brotli"}


@pytest.mark.defaults
def test_a_process_takes_up_the_kernels_for_a_large_job_and_keeps_them(tmp_path):
    small = Loader(write(tmp_path / "small.parquet", {"id": range(99)}), 7, shuffle=True)
    ids = column_of(small)
    assert small.stats.fallbacks == {"id": "the job is too small to be worth the kernels"}
    large = Loader(write(tmp_path / "large.parquet", {"id": np.ones(9_000_000)}), 1 << 20)
    assert sum(batch["id"].sum() for batch in large) == 9_000_000 and not large.stats.fallbacks
    small.set_epoch(0)
    assert column_of(small) == ids and not small.stats.fallbacks


@pytest.mark.defaults
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("cached", [False, True])
def test_the_kernels_may_come_in_the_middle_of_a_pass(tmp_path, shuffle, cached):
    dataset = Dataset(write(tmp_path / "x.parquet", KINDS, row_group_size=7), fill_null=0)
    dataset = dataset.cache() if cached else dataset
    settings = {"shuffle": shuffle, "buffer_bytes": 20_000}
    batches = iter(Loader(dataset, 4, **settings))
    first = [next(batches), next(batches)]
    gpuloader._kernels.expect_job(1 << 40)
    assert loaded_columns([*first, *batches]) == loaded_columns(Loader(dataset, 4, **settings))


def test_large_columns_have_buffers_of_their_own(tmp_path):
    rows = 300_000
    columns = {name: np.arange(rows) * factor for factor, name in enumerate("abc", 1)}
    write(tmp_path / "0.parquet", columns)
    batches = list(TorchLoader(tmp_path, 1000, shuffle=True, device="cpu"))
    loaded = {name: np.concatenate([batch[name] for batch, _ in batches]) for name in columns}
    order = loaded["a"].argsort()
    assert all((loaded[name][order] == columns[name]).all() for name in columns)
    middle, _ = batches[len(batches) // 2]
    assert len({tensor.untyped_storage().data_ptr() for tensor in middle.values()}) == 3
