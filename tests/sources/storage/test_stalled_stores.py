"""Ctrl-C, `close` and exit all work while a server does not answer.

A stall lasts until its test is over, and a request's own time-out is longer than the limit here.
So whatever ends within the limit has given the request up, however busy the machine is.
"""

import json
import signal
import subprocess
import threading
from collections import Counter

import pytest

from gpuloader import Loader
from gpuloader._base.progress import map_with_progress
from gpuloader._base.waiting import pause
from gpuloader._base.workers import Workers
from tests.helpers import column_of, loader_threads, python_command, write
from tests.remote_stores import Remote

LIMIT_SECONDS = 50
PRELUDE = """
import json, signal, sys, time, gpuloader, pyarrow.compute as pc
signal.signal(signal.SIGINT, signal.default_int_handler)
def open_dataset(**options):
    return gpuloader.Dataset(sys.argv[1], storage_options=json.loads(sys.argv[2]), **options)
"""
# The code that is running at each moment when Ctrl-C may come.
SCRIPTS = {
    "listing": "len(open_dataset())",
    "footers": "len(open_dataset())",
    "filtering": "len(open_dataset(filter=pc.field('id') != 5))",
    "epoch": "list(gpuloader.Loader(open_dataset(), 100))",
    # The pass is still open as the interpreter exits.
    "exit": """
batches = iter(gpuloader.Loader(open_dataset(), 100, buffer_bytes=20_000))
next(batches)
print("in mid-epoch", flush=True)
time.sleep(999)
""",
}


@pytest.fixture(autouse=True)
def three_files(tmp_path):
    for index in range(3):
        write(tmp_path / f"{index}.parquet", {"id": range(100)})


def stall_the_last_file(server, reads_answered):
    """Make the last file stall after so many reads of it. The first read is of its footer."""
    reads = Counter()

    def fault(method, path):
        reads[method, path] += 1
        is_stalled = path.endswith("2.parquet") and reads["GET", path] > reads_answered
        return "stall" if is_stalled else None

    server.fault = fault


def check_ctrl_c(store, moment):
    """Interrupt a script while the store stalls, and assert that it ends in the usual way."""
    if moment == "listing":
        store.server.fault = lambda *_: "stall"
    elif moment == "footers":
        stall_the_last_file(store.server, reads_answered=0)
    else:
        stall_the_last_file(store.server, reads_answered=1)
    script = PRELUDE + SCRIPTS[moment]
    command = python_command("-c", script, store.url, json.dumps(store.options))
    with subprocess.Popen(**command) as process:
        try:
            assert store.server.has_stalled.wait(200)
            if moment == "exit":
                process.stdout.readline()
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=LIMIT_SECONDS)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT, errors
    assert errors.rstrip().endswith("KeyboardInterrupt")


def ends_in_time(function):
    """Call a function on a thread, and return whether it ends within the limit."""
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    thread.join(LIMIT_SECONDS)
    return not thread.is_alive()


@pytest.mark.parametrize("moment", SCRIPTS)
def test_ctrl_c_ends_the_script_at_any_moment(remote, moment):
    remote.publish()
    check_ctrl_c(remote, moment)


def test_ctrl_c_ends_the_script_even_if_the_client_blocks(hub):
    hub.links_take_one_range = True  # so that the Hub sees every read
    store = Remote(hub.api, "hf://datasets/me/data", hub.options)
    check_ctrl_c(store, "epoch")


def test_closing_gives_the_requests_up_and_leaves_the_loader_usable(remote):
    remote.publish()
    loader = Loader(remote.open(), 100, buffer_bytes=20_000)
    stall_the_last_file(remote.server, reads_answered=0)
    batches = iter(loader)
    next(batches)
    assert remote.server.has_stalled.wait(200)
    assert ends_in_time(loader.close)
    assert not loader_threads()
    remote.server.reset()
    assert column_of(loader) == 3 * list(range(100))


def test_stopping_reaches_the_workers_of_a_worker():
    has_begun = threading.Event()
    has_paused_to_the_end = threading.Event()

    def stall(_):
        has_begun.set()
        pause(999)
        has_paused_to_the_end.set()

    workers = Workers(1)
    workers.submit(lambda: map_with_progress(stall, [1, 2], 2, None))
    assert has_begun.wait(200)
    assert ends_in_time(workers.close)
    # A worker stops the workers that it has started, but does not wait for them.
    assert all(ends_in_time(thread.join) for thread in loader_threads())
    assert not has_paused_to_the_end.is_set()
