"""Errors, early exits, leaks and bounds."""

import os
import signal
import subprocess
import textwrap
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuloader import Loader, Source
from gpuloader._loader.builder import BlockBuilder
from tests.helpers import column_of, loader_threads, python_command, run_script, write


class Counting(Source):
    schema = pa.schema({"id": pa.int64()})

    def __init__(self, partitions=200, on_read=lambda partition: None):
        self.partition_rows = [100] * partitions
        self.on_read = on_read

    def read(self, partition, columns):
        self.on_read(partition)
        return pa.table({"id": np.arange(100) + 100 * partition})


@pytest.fixture(scope="module")
def big_file(tmp_path_factory):
    ids = np.arange(400_000)
    items = pa.ListArray.from_arrays(np.arange(len(ids) + 1) * 4, ids.repeat(4))
    path = tmp_path_factory.mktemp("big") / "big.parquet"
    return write(path, {"id": ids, "x": ids * 0.5, "items": items}, row_group_size=20_000)


@pytest.mark.parametrize("shuffle", [False, "local"])
@pytest.mark.parametrize(
    "error",
    [RuntimeError("boom"), KeyError("k"), OSError(5, "I/O"), MemoryError(), ValueError(1, 2)],
)
def test_an_error_in_a_thread_arrives_as_itself_after_the_rows_before_it(error, shuffle):
    def fail(partition):
        if partition == 50:
            raise error

    seen = []
    with pytest.raises(type(error), match="partition 50 of Counting") as caught:
        for batch in Loader(Counting(on_read=fail), 100, shuffle=shuffle, buffer_bytes=32_000):
            seen += batch["id"].tolist()
    assert caught.value is error
    assert sorted(seen) == list(range(5000))
    assert not loader_threads()


def test_a_damaged_page_is_reported_with_its_file(device, tmp_path):
    path = write(tmp_path / "damaged.parquet", {"id": range(5000)}, row_group_size=1000)
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(3).column(0).data_page_offset)
        file.write(b"\xff" * 64)
    with pytest.raises((OSError, pa.ArrowInvalid)) as caught:
        list(Loader(path, 100, shuffle=True))
    assert "damaged.parquet" in str(caught.value)


def test_break_and_dropping_stop_the_threads(device):
    for _ in Loader(Counting(), 10):
        assert loader_threads()
        break
    assert not loader_threads()


def test_closing_stops_a_pass_loudly_and_leaves_the_loader_usable(device):
    with Loader(Counting(), 10, buffer_bytes=32_000) as loader:
        batches = iter(loader)
        first = next(batches)
    loader.close()
    assert not loader_threads()
    with pytest.raises(RuntimeError, match="closed"):
        list(batches)
    assert first["id"].tolist() == list(range(10))
    assert column_of(loader) == list(range(20_000))


def test_closing_from_another_thread_wakes_a_waiting_loop():
    def close_meanwhile(partition):
        threading.Thread(target=loader.close).start()
        assert woken.wait(60)

    woken = threading.Event()
    loader = Loader(Counting(1, close_meanwhile), 10)
    run = loader._start_epoch(loader._plan_next_epoch(), loader._placement())
    with pytest.raises(RuntimeError, match="closed"):
        run.first_block()
    woken.set()
    run.close()


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_slow_consumer_stops_the_reading(shuffle):
    read = []
    loader = Loader(Counting(on_read=read.append), 50, shuffle=shuffle, buffer_bytes=32_000)
    for step, _ in zip(range(60), loader, strict=False):
        time.sleep(0.002)
        assert len(read) * 800 - step * 400 <= 32_000 * 0.65
    assert len(read) == len(set(read)) >= 30


def test_a_third_window_is_not_read_while_the_first_is_in_use(monkeypatch):
    read, overran, outcomes, gather = [], threading.Event(), [], BlockBuilder.gather

    def on_read(partition):
        read.append(partition)
        if len(read) > 2 * 10 + 2:  # a window has ten partitions
            overran.set()

    def with_a_slow_last_block(builder, batches, window, *fragments):
        if batches.step + len(batches.sizes) == 20:  # the end of the first window
            outcomes.append(overran.wait(0.3))
        return gather(builder, batches, window, *fragments)

    monkeypatch.setattr(BlockBuilder, "gather", with_a_slow_last_block)
    loader = Loader(Counting(on_read=on_read), 50, shuffle="local", buffer_bytes=32_000, threads=4)
    assert sorted(column_of(loader)) == list(range(20_000))
    assert outcomes == [False]


@pytest.mark.parametrize(("shuffle", "megabytes"), [(False, 8), (True, 8), (True, 32)])
def test_live_memory_stays_within_the_buffer(big_file, shuffle, megabytes):
    before, peak = pa.total_allocated_bytes(), 0
    for _ in Loader([big_file] * 3, 2000, shuffle=shuffle, buffer_bytes=megabytes << 20, threads=2):
        peak = max(peak, pa.total_allocated_bytes() - before)
    # The allowance is for the pages that Arrow holds while it decodes.
    assert 0 < peak < (megabytes + 6) << 20


def test_half_read_and_failed_loaders_leave_nothing_behind(big_file):
    result = run_script(
        """
        import gc, sys, time, psutil, pyarrow as pa, gpuloader

        def half_read(count):
            for number in range(count):
                dtypes = {"id": "int16"} if number % 5 == 0 else {}  # overflows after a while
                data = gpuloader.Dataset(sys.argv[1], dtypes=dtypes)
                size = 1 << (23 if number % 3 else 26)
                batches = iter(gpuloader.Loader(data, 9000, shuffle=number % 2, buffer_bytes=size))
                try:
                    for _ in range(6):
                        next(batches)
                except gpuloader.DataError:
                    assert dtypes
            del batches
            return (process.num_fds(), pa.total_allocated_bytes()), process.memory_info().rss

        process = psutil.Process()
        half_read(20)
        gc.collect()
        gc.disable()
        before, threads = half_read(2), process.num_threads()
        after, deadline = half_read(100), time.monotonic() + 100
        while process.num_threads() > threads:  # a thread is counted for a moment after its end
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert after[0] == before[0] and after[0][1] == 0, (before, after)
        assert after[1] < before[1] + 40e6, (before, after)
        assert gc.collect() < 100
        """,
        big_file,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("module", ["gpuloader", "gpuloader.torch", "gpuloader.tensorflow"])
def test_a_script_can_end_in_mid_epoch(big_file, module):
    result = run_script(
        f"""
        import sys
        from {module} import Loader
        loaders = [Loader([sys.argv[1]] * 50, 100, shuffle=s, buffer_bytes=1 << 23) for s in (0, 1)]
        passes = [iter(loader) for loader in loaders]
        kept = [next(batches) for batches in passes]
        sys.exit(7)
        """,
        big_file,
    )
    assert result.returncode == 7
    assert "Traceback" not in result.stderr and "Exception ignored" not in result.stderr


@pytest.mark.parametrize("step_seconds", [0, 60])
def test_ctrl_c_ends_the_script(big_file, step_seconds):
    script = f"""
        import signal, sys, time, gpuloader
        signal.signal(signal.SIGINT, signal.default_int_handler)
        loader = gpuloader.Loader([sys.argv[1]] * 50, 50_000, shuffle=True, buffer_bytes=1 << 25)
        while True:
            for batch in loader:
                print(flush=True)
                time.sleep({step_seconds})
        """
    with subprocess.Popen(**python_command("-c", textwrap.dedent(script), big_file)) as process:
        try:
            process.stdout.readline()
            time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=40)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT
    assert errors.rstrip().endswith("KeyboardInterrupt")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_an_error_or_a_new_pass_but_never_hangs(big_file):
    result = run_script(
        """
        import os, sys, time, gpuloader
        loader = gpuloader.Loader(sys.argv[1], 1000, buffer_bytes=1 << 24)
        batches = iter(loader)
        next(batches)
        time.sleep(0.5)
        if child := os.fork():
            os.waitpid(child, 0)
            print("parent", 1 + len(list(batches)))
        else:
            try:
                list(batches)
            except RuntimeError as error:
                print("forked" in str(error), len(list(loader)))
        """,
        big_file,
    )
    assert result.stdout == "True 400\nparent 400\n", result.stderr
