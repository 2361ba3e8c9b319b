"""A pass stays within its buffer, and leaves nothing behind however it ends."""

import os
import signal
import subprocess
import textwrap
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuloader import Loader, Source
from gpuloader._loader.builder import BlockBuilder
from tests.helpers import column_of, loader_threads, python_command, run_script, write
from tests.loader.thread_pools import HANG_SECONDS, wait_until_all_else_is_blocked, wait_until_idle

ROW_BYTES = 8
PARTITION_ROWS = 100
# A window takes a quarter of this buffer, which is ten partitions of a `HookedSource`.
SMALL_BUFFER_BYTES = 32_000


class HookedSource(Source):
    """A source whose `id` counts the rows. It calls `on_read` before it reads a partition."""

    schema = pa.schema({"id": pa.int64()})

    def __init__(self, partitions=200, on_read=lambda partition: None):
        self.partition_rows = [PARTITION_ROWS] * partitions
        self.on_read = on_read

    def read(self, partition, columns):
        self.on_read(partition)
        return pa.table({"id": np.arange(PARTITION_ROWS) + PARTITION_ROWS * partition})


@pytest.fixture(scope="module")
def big_file(tmp_path_factory):
    """Write 400,000 rows, each of two scalars and a list of four items."""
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
    def fail_at_partition_50(partition):
        if partition == 50:
            raise error

    source = HookedSource(on_read=fail_at_partition_50)
    seen = []
    with pytest.raises(type(error), match="partition 50 of HookedSource") as caught:
        for batch in Loader(source, 100, shuffle=shuffle, buffer_bytes=SMALL_BUFFER_BYTES):
            seen += batch["id"].tolist()
    assert caught.value is error
    assert sorted(seen) == list(range(50 * PARTITION_ROWS))
    assert not loader_threads()


def test_a_damaged_page_is_reported_with_its_file(device, tmp_path):
    path = write(tmp_path / "damaged.parquet", {"id": range(5000)}, row_group_size=1000)
    page_offset = pq.read_metadata(path).row_group(3).column(0).data_page_offset
    with path.open("r+b") as file:
        file.seek(page_offset)
        file.write(b"\xff" * 64)
    with pytest.raises((OSError, pa.ArrowInvalid)) as caught:
        list(Loader(path, 100, shuffle=True))
    assert "damaged.parquet" in str(caught.value)


def test_breaking_out_of_a_loop_stops_the_threads(device):
    for _ in Loader(HookedSource(), 10):
        assert loader_threads()
        break
    assert not loader_threads()


def test_closing_makes_a_pass_raise_and_leaves_the_loader_usable(device):
    with Loader(HookedSource(), 10, buffer_bytes=SMALL_BUFFER_BYTES) as loader:
        batches = iter(loader)
        first_batch = next(batches)
    loader.close()  # closing twice is harmless
    assert not loader_threads()
    with pytest.raises(RuntimeError, match="closed"):
        list(batches)
    assert first_batch["id"].tolist() == list(range(10))
    assert column_of(loader) == list(range(20_000))


def test_closing_from_another_thread_wakes_a_waiting_loop():
    loop_has_woken = threading.Event()
    woke_during_the_read = []

    def close_during_the_read(partition):
        wait_until_all_else_is_blocked()
        threading.Thread(target=loader.close).start()
        woke_during_the_read.append(loop_has_woken.wait(HANG_SECONDS))

    loader = Loader(HookedSource(1, close_during_the_read), 10)
    # A `for` loop would join the blocked thread before it let the error through.
    scheduler = loader._start_epoch(loader._plan_next_epoch(), loader._placement())
    with pytest.raises(RuntimeError, match="closed"):
        scheduler.first_block()
    loop_has_woken.set()
    scheduler.close()
    assert woke_during_the_read == [True]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_slow_consumer_stops_the_reading(shuffle):
    batch_size = 50
    partitions_read = []
    source = HookedSource(on_read=partitions_read.append)
    loader = Loader(source, batch_size, shuffle=shuffle, buffer_bytes=SMALL_BUFFER_BYTES)
    for step, _ in zip(range(60), loader, strict=False):
        wait_until_idle()
        rows_ahead = len(partitions_read) * PARTITION_ROWS - step * batch_size
        # Two windows and the pieces that reach over their ends get 5/8 of the buffer.
        assert rows_ahead * ROW_BYTES <= 0.65 * SMALL_BUFFER_BYTES
    assert len(partitions_read) == len(set(partitions_read))
    assert len(partitions_read) >= 30


def test_a_third_window_is_not_read_while_the_first_is_in_use(monkeypatch):
    window_partitions = 10
    window_steps = 20
    partitions_read = []
    reads_during_first_window = []
    real_gather = BlockBuilder.gather

    def gather_the_first_windows_last_block_late(builder, batches, window, *fragments):
        if batches.step + len(batches.sizes) == window_steps:
            wait_until_all_else_is_blocked()
            reads_during_first_window.append(len(partitions_read))
        return real_gather(builder, batches, window, *fragments)

    monkeypatch.setattr(BlockBuilder, "gather", gather_the_first_windows_last_block_late)
    source = HookedSource(on_read=partitions_read.append)
    loader = Loader(source, 50, shuffle="local", buffer_bytes=SMALL_BUFFER_BYTES, threads=4)
    assert sorted(column_of(loader)) == list(range(20_000))
    (reads,) = reads_during_first_window
    assert reads <= 2 * window_partitions + 2  # a piece may reach over the end of each window


@pytest.mark.parametrize(("shuffle", "buffer_mib"), [(False, 8), (True, 8), (True, 32)])
def test_live_memory_stays_within_the_buffer(big_file, shuffle, buffer_mib):
    bytes_before = pa.total_allocated_bytes()
    peak_bytes = 0
    loader = Loader([big_file] * 3, 2000, shuffle=shuffle, buffer_bytes=buffer_mib << 20, threads=2)
    for _ in loader:
        peak_bytes = max(peak_bytes, pa.total_allocated_bytes() - bytes_before)
    allowance_mib = 6  # for the pages that Arrow holds while it decodes
    assert 0 < peak_bytes < (buffer_mib + allowance_mib) << 20


def test_half_read_and_failed_loaders_leave_nothing_behind(big_file):
    script = """
        import gc, sys, time
        import psutil, pyarrow as pa
        from gpuloader import DataError, Dataset, Loader

        def abandon_loaders(count):
            for number in range(count):
                will_overflow = number % 5 == 0  # though not in its first rows
                dataset = Dataset(sys.argv[1], dtypes={"id": "int16"} if will_overflow else {})
                buffer_bytes = 64 << 20 if number % 3 == 0 else 8 << 20
                shuffle = number % 2 == 1
                batches = iter(Loader(dataset, 9000, shuffle=shuffle, buffer_bytes=buffer_bytes))
                try:
                    for _ in range(6):
                        next(batches)
                except DataError:
                    assert will_overflow

        def measure():
            return {
                "files": process.num_fds(),
                "arrow_bytes": pa.total_allocated_bytes(),
                "resident_bytes": process.memory_info().rss,
                "threads": process.num_threads(),
            }

        process = psutil.Process()
        abandon_loaders(20)  # warms up the imports and the allocators
        gc.collect()
        gc.disable()  # reference counting alone must free everything
        abandon_loaders(2)
        before = measure()
        abandon_loaders(100)
        after = measure()

        # The system counts a thread for a moment after its end.
        deadline = time.monotonic() + 100
        while process.num_threads() > before["threads"]:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert after["files"] == before["files"], (before, after)
        assert after["arrow_bytes"] == before["arrow_bytes"] == 0, (before, after)
        assert after["resident_bytes"] < before["resident_bytes"] + 40e6, (before, after)
        assert gc.collect() < 100  # less than one object for each loader
    """
    result = run_script(script, big_file)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("module", ["gpuloader", "gpuloader.torch", "gpuloader.tensorflow"])
def test_a_script_can_end_in_mid_epoch(big_file, module):
    script = f"""
        import sys
        from {module} import Loader

        paths = [sys.argv[1]] * 50
        loaders = [
            Loader(paths, 100, shuffle=shuffle, buffer_bytes=8 << 20) for shuffle in (False, True)
        ]
        passes = [iter(loader) for loader in loaders]
        first_batches = [next(batches) for batches in passes]
        sys.exit(7)
    """
    result = run_script(script, big_file)
    assert result.returncode == 7
    assert "Traceback" not in result.stderr
    assert "Exception ignored" not in result.stderr


@pytest.mark.parametrize("where", ["in the loader", "in a training step"])
def test_ctrl_c_ends_the_script(big_file, where):
    script = """
        import os, signal, sys, threading, time
        from gpuloader import Loader

        def ask_for_the_signal():
            # If the loop printed this itself, the signal could always arrive during the print.
            has_a_batch.wait()
            os.write(1, b"ready\\n")

        signal.signal(signal.SIGINT, signal.default_int_handler)
        has_a_batch = threading.Event()
        threading.Thread(target=ask_for_the_signal, daemon=True).start()
        loader = Loader([sys.argv[1]] * 50, 50_000, shuffle=True, buffer_bytes=32 << 20)
        while True:
            for batch in loader:
                has_a_batch.set()
                while sys.argv[2] == "in a training step":  # which never ends
                    time.sleep(0.01)
    """
    command = python_command("-c", textwrap.dedent(script), big_file, where)
    with subprocess.Popen(**command) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=HANG_SECONDS)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT
    assert errors.rstrip().endswith("KeyboardInterrupt")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_an_error_or_a_new_pass_but_never_hangs(big_file):
    script = """
        import os, sys
        from gpuloader import Loader
        from tests.loader.thread_pools import wait_until_idle

        loader = Loader(sys.argv[1], 1000, buffer_bytes=16 << 20)
        batches = iter(loader)
        next(batches)
        wait_until_idle()  # or the child could inherit a lock that a thread holds in a library
        child_pid = os.fork()
        if child_pid == 0:
            try:
                list(batches)
            except RuntimeError as error:
                assert "forked" in str(error)
                print("child", len(list(loader)))
        else:
            os.waitpid(child_pid, 0)
            print("parent", 1 + len(list(batches)))
    """
    result = run_script(script, big_file)
    assert result.stdout == "child 400\nparent 400\n", result.stderr
