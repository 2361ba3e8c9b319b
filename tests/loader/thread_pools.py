"""These functions wait until a loader's threads have done all the work that they can.

A test can then check that something has not happened, however slow the machine is.
"""

import threading
import time

from tests.helpers import loader_threads

HANG_SECONDS = 240


def wait_until_idle():
    """Wait, in the training loop, until no task is running or ready.

    Only the loop submits new work, so the threads then stay idle until it asks for a batch.
    """
    threads = loader_threads()
    assert threads, "no pass is running"
    for thread in threads:
        _wait_for(thread.workers(), _is_idle)


def wait_until_all_else_is_blocked():
    """Wait, in a task, until no other task can run and the training loop is waiting too."""
    _wait_for(threading.current_thread().workers(), _is_blocked_by_one_task)


def _is_idle(pool):
    return pool._busy_threads == 0 and not pool._ready


def _is_blocked_by_one_task(pool):
    loop_is_waiting = pool._awaited is not None and not pool._awaited.done
    return loop_is_waiting and pool._busy_threads == 1 and not pool._ready


def _wait_for(pool, condition):
    """Poll until `condition(pool)` holds. It is called with the pool's lock held."""
    deadline = time.monotonic() + HANG_SECONDS
    while True:
        with pool._work_arrived:
            if condition(pool):
                return
        assert time.monotonic() < deadline, "the loader's threads never came to rest"
        time.sleep(0.001)
