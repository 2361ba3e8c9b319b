"""Ctrl-C, `close` and exit while a server does not answer.

A stall lasts until its test is over, and a request's own time-out is longer than the limit here.
So whatever ends within the limit has given the request up, however busy the machine is.
"""

import json
import signal
import subprocess
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from gpuloader import Dataset, Loader
from gpuloader._base.progress import map_with_progress
from gpuloader._base.waiting import pause
from gpuloader._base.workers import Workers
from tests.helpers import column_of, loader_threads, python_command, write

LIMIT_SECONDS = 50
PRELUDE = """
import json, signal, sys, time, gpuloader, pyarrow.compute as pc
signal.signal(signal.SIGINT, signal.default_int_handler)
def opened(**options):
    return gpuloader.Dataset(sys.argv[1], storage_options=json.loads(sys.argv[2]), **options)
"""
SCRIPTS = {
    "listing": "len(opened())",
    "footers": "len(opened())",
    "filtering": "len(opened(filter=pc.field('id') != 5))",
    "epoch": "list(gpuloader.Loader(opened(), 100))",
    # The pass is still open as the interpreter exits.
    "exit": "kept = iter(gpuloader.Loader(opened(), 100, buffer_bytes=20_000))\nnext(kept)\n"
    "print(flush=True)\ntime.sleep(999)",
}


@pytest.fixture(autouse=True)
def files(tmp_path):
    for index in range(3):
        write(tmp_path / f"{index}.parquet", {"id": range(100)})


def stall_the_last_file(server, answered):
    """After so many reads of it. The first is of its footer."""
    reads = Counter()

    def fault(method, path):
        reads[method, path] += 1
        is_stalled = path.endswith("2.parquet") and reads["GET", path] > answered
        return "stall" if is_stalled else None

    server.fault = fault


def check_ctrl_c(store, moment):
    if moment == "listing":
        store.server.fault = lambda *_: "stall"
    else:
        stall_the_last_file(store.server, answered=0 if moment == "footers" else 1)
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
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    thread.join(LIMIT_SECONDS)
    return not thread.is_alive()


@pytest.mark.parametrize("moment", SCRIPTS)
def test_ctrl_c(remote, moment):
    remote.publish()
    check_ctrl_c(remote, moment)


def test_ctrl_c_with_a_client_that_blocks(hub):
    hub.links_take_one_range = True  # so that the Hub sees every read
    store = SimpleNamespace(server=hub.api, url="hf://datasets/me/data", options=hub.options)
    check_ctrl_c(store, "epoch")


def test_closing_gives_the_requests_up_and_leaves_the_loader_usable(remote):
    remote.publish()
    loader = Loader(Dataset(remote.url, storage_options=remote.options), 100, buffer_bytes=20_000)
    stall_the_last_file(remote.server, answered=0)
    batches = iter(loader)
    next(batches)
    assert remote.server.has_stalled.wait(200)
    assert ends_in_time(loader.close)
    assert not loader_threads()
    remote.server.reset()
    assert column_of(loader) == 3 * list(range(100))


def test_stopping_reaches_the_workers_of_a_worker():
    has_begun = threading.Event()

    def stall(_):
        has_begun.set()
        pause(999)

    workers = Workers(1)
    workers.submit(lambda: map_with_progress(stall, [1, 2], 2, None))
    assert has_begun.wait(200)
    assert ends_in_time(workers.close)
    # A worker stops the workers that it has started, but does not wait for them.
    assert all(ends_in_time(thread.join) for thread in loader_threads())
