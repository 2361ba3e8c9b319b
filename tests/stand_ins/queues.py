"""This module simulates streams, which run their work as late as CUDA's rules allow.

Nothing runs until a host thread waits for it, and then only that stream and what its events
depend on. So a missing wait shows as wrong data.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.stand_ins.machine import GPUS, current, lock

# These are the handles of CUDA's two built-in streams.
LEGACY_STREAM = 1
PER_THREAD_STREAM = 2
_PATIENCE_SECONDS = 60  # after this, a wait that would hang its test fails it

handles = itertools.count(100)  # for streams and events
by_handle = {}  # the queue of each stream that has not been destroyed
_busy = set()  # the queues that have work; a destroyed stream still finishes its work
_blocks = set()  # those that have not been released
_per_thread = threading.local()


class Point(NamedTuple):
    """This is the place in a queue after its first `position` steps. A recorded event is one."""

    queue: "Queue"
    position: int

    @property
    def is_reached(self):
        return self.queue.steps_done >= self.position

    def advance(self):
        """Run the work up to here. Return the `Block` that stops it short, if one does."""
        with lock, np.errstate(all="ignore"):
            while not self.is_reached:
                block = self.queue.step()
                if block:
                    return block
        return None

    def wait(self):
        """Run the work up to here, and wait for each `Block` on the way to be released."""
        while block := self.advance():
            block.wait()


class _Step(NamedTuple):
    """This is an entry of a queue, with the functions to call the moment that it is done."""

    work: "Callable[[], object] | Point | Block"
    callbacks: list


class Queue:
    """This holds the work of one stream that has not run yet."""

    def __init__(self, gpu, is_ordered_with_default=False):
        self.gpu = gpu
        self.handle = next(handles)
        self.is_ordered_with_default = is_ordered_with_default
        self.steps_done = 0
        self.polls = 0  # since the last step
        self._steps = deque()

    def end(self):
        """Return the point after all that is queued now."""
        with lock:
            return Point(self, self.steps_done + len(self._steps))

    def add(self, work):
        """Queue `work`, which is a function to call, a `Point` to wait for, or a `Block`."""
        with lock:
            queues_to_wait_for = [other for other in _busy if _are_ordered(self, other)]
            for other in queues_to_wait_for:
                self._steps.append(_Step(other.end(), callbacks=[]))
            self._steps.append(_Step(work, callbacks=[]))
            _busy.add(self)

    def when_done(self, function):
        """Call `function` the moment that what is queued now has run. No event can see it."""
        with lock:
            if self._steps:
                self._steps[-1].callbacks.append(function)
            else:
                function()

    def run(self):
        """Run all that is queued now."""
        self.end().wait()

    def step(self):
        """Take the next step, or return the `Block` that is in its way."""
        work, callbacks = self._steps[0]
        if isinstance(work, Point | Block):
            functions = list(callbacks)
            block = work.advance()
            if block:
                return block
        else:
            functions = [work, *callbacks]
        self._steps.popleft()
        self.steps_done += 1
        self.polls = 0
        if not self._steps:
            _busy.discard(self)
        for function in functions:
            function()
        return None


class Block:
    """This stands for long work on a CuPy stream. It ends at `release`, or with its `with` block.

    A thread that waits for it really blocks. `is_awaited` is then set, and `waiters` has its name.
    """

    def __init__(self, stream):
        self.is_awaited = threading.Event()
        self.waiters = []
        self._is_released = threading.Event()
        _blocks.add(self)
        queue_of(stream.ptr).add(self)

    def release(self):
        self._is_released.set()
        _blocks.discard(self)

    def advance(self):
        """Return itself while it holds up its queue, as `Point.advance` would."""
        return None if self._is_released.is_set() else self

    def wait(self):
        self.waiters.append(threading.current_thread().name)
        self.is_awaited.set()
        assert self._is_released.wait(_PATIENCE_SECONDS), "nobody released the blocked stream"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.release()


defaults = [Queue(gpu) for gpu in range(GPUS)]  # the default stream of each GPU


def _are_ordered(first, second):
    """Return whether each of two queues must wait for the earlier work of the other.

    The default stream takes turns with those that were not made with `non_blocking`.
    """
    if first is defaults[second.gpu]:
        return second.is_ordered_with_default
    if second is defaults[first.gpu]:
        return first.is_ordered_with_default
    return False


def queue_of(handle):
    """Return the queue of the stream with this handle."""
    if handle in (0, LEGACY_STREAM):
        return defaults[current.gpu]
    if handle == PER_THREAD_STREAM:
        this_threads_queues = vars(_per_thread)
        new_queue = Queue(current.gpu, is_ordered_with_default=True)
        return this_threads_queues.setdefault(str(current.gpu), new_queue)
    assert handle in by_handle, "this stream has been destroyed"
    return by_handle[handle]


def run_everything(gpu):
    """Run the work of every stream of one GPU."""
    with lock:
        ends = [queue.end() for queue in _busy if queue.gpu == gpu]
    # The default stream goes last, since it stands for the training loop, which is slow.
    for end in sorted(ends, key=lambda end: (end.queue in defaults, end.queue.handle)):
        end.wait()


def finish():
    """Release every block and run all work, so that the next test meets none."""
    for block in list(_blocks):
        block.release()
    for gpu in range(GPUS):
        run_everything(gpu)
