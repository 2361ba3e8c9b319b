"""Blocking calls that a worker abandons when it is told to stop.

Closing a pass joins its workers, and Ctrl-C closes the pass. So no worker may block for as long as
a server likes: its requests run elsewhere, and it waits for them here.
"""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from time import monotonic
from typing import TypeVar

_CHECK_SECONDS = 0.1
_GRACE_AT_EXIT_SECONDS = 0.25
_REQUEST_THREAD = "gpuloader request"
_NEVER_SET = threading.Event()

Result = TypeVar("Result")


class Stopped(BaseException):
    """Unwinds a worker that was told to stop. It is no failure, so nothing retries or keeps it."""


def _stop_signal() -> threading.Event:
    """Return the event that tells this thread to stop. Only workers have one that is ever set."""
    return getattr(threading.current_thread(), "stopped", _NEVER_SET)


def pause(seconds: float) -> None:
    """Sleep, or raise `Stopped` as soon as this worker is told to stop."""
    if _stop_signal().wait(seconds):
        raise Stopped


def wait_until(has_happened: Callable[[float], bool]) -> None:
    """Call `has_happened` until it returns True, or raise `Stopped` if told to stop.

    `has_happened` takes a timeout in seconds, and must not block for longer.
    """
    while not has_happened(_CHECK_SECONDS):
        if _stop_signal().is_set():
            raise Stopped


def acquire(lock: threading.Lock) -> None:
    """Take a lock that others hold during a request. They may not have been told to stop."""
    wait_until(lambda seconds: lock.acquire(timeout=seconds))


@contextmanager
def hold_lock(lock: threading.Lock) -> Iterator[None]:
    """Hold a lock within the `with` statement. The wait for it can be stopped, as in `acquire`."""
    acquire(lock)
    try:
        yield
    finally:
        lock.release()


def result_of(future: Future[Result]) -> Result:
    """Wait for a future and return its result. The future is cancelled if the wait ends early."""
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    try:
        wait_until(done.wait)
        return future.result()
    finally:
        future.cancel()
        del future  # its error would make a cycle with this frame


def start_request(request: Callable[[], Result]) -> Future[Result]:
    """Start a blocking request on a daemon thread. An executor's thread would hold up the exit."""

    def run(future: Future[Result]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(request())
            except BaseException as error:
                future.set_exception(error)
                del future  # the error would make a cycle with this frame

    future: Future[Result] = Future()
    threading.Thread(target=run, args=[future], name=_REQUEST_THREAD, daemon=True).start()
    return future


@atexit.register
def _let_requests_finish() -> None:
    """Wait briefly for running requests.

    A native client, such as Arrow's, aborts the process if it returns while Python finalises.
    """
    deadline = monotonic() + _GRACE_AT_EXIT_SECONDS
    for thread in threading.enumerate():
        if thread.name == _REQUEST_THREAD and thread.is_alive():
            thread.join(max(deadline - monotonic(), 0))
