"""This module holds the simulated GPUs' settings, and the record of what they were asked to do."""

import gc
import sys
import threading
from collections import Counter, defaultdict

GPUS = 2


class State:
    """This holds the settings, and what has happened since `reset`.

    Memory, streams and events are kept elsewhere, and outlive a reset.
    """

    def reset(self):
        self.capacity = 16 << 30  # bytes, of each GPU
        self.pinned_capacity = 16 << 30
        self.ignored_waits = ()  # names of functions whose waits do nothing

        # The keys of these two are (event, whether a loader's thread caused it).
        self.counts = Counter()
        self.bytes = Counter()  # of allocations and copies
        self.threads = defaultdict(set)  # by event, the names of the threads that caused it
        self.contexts = defaultdict(set)  # by GPU, the names of the threads that needed one there
        self.calls = set()  # the names of the runtime's functions that were called
        self.used_gpus = set()  # those that allocated, copied or launched
        # Peaks are measured at each allocation.
        self.peak_bytes = 0
        self.peak_pinned_bytes = 0
        self.peak_cudf_bytes = 0  # without what its pool keeps for reuse
        self.cudf_reads = []  # for each, its stream's handle and its (path, row groups)
        self.overruns = []  # the size of each allocation whose guard bytes were overwritten
        self.ranges = []  # NVTX: a name for each start, and None for each end
        self.growing = {}  # what TensorFlow's `set_memory_growth` was told


class _Current(threading.local):
    """This holds the current GPU of each thread."""

    gpu = 0


class _Lock:
    """This reentrant lock keeps the garbage collector off while it is held.

    A collection may free CuPy's memory. That would run queued work in the middle of other work,
    or wait for a pool whose holder is waiting for this lock.
    """

    def __init__(self):
        self._lock = threading.RLock()
        self._was_collecting = []  # an entry for each nested `with`

    def __enter__(self):
        self._lock.acquire()
        self._was_collecting.append(gc.isenabled())
        gc.disable()

    def __exit__(self, *error):
        was_collecting = self._was_collecting.pop()
        # Enable it before the release, or the next holder would think that the program had
        # turned it off.
        if was_collecting:
            gc.enable()
        self._lock.release()


state = State()
state.reset()
current = _Current()
lock = _Lock()


def count(event, size=0):
    """Record that this thread caused an event, which involved `size` bytes."""
    thread_name = threading.current_thread().name
    is_loader_thread = thread_name.startswith("gpuloader")
    key = event, is_loader_thread
    with lock:
        state.counts[key] += 1
        state.bytes[key] += size
        state.threads[event].add(thread_name)


def callers():
    """Return the two nearest Python frames outside the stand-ins. CuPy's compiled code has none."""
    frame = sys._getframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    if frame is None:
        return []
    if frame.f_back is None:
        return [frame]
    return [frame, frame.f_back]


def wait_is_ignored():
    """Return whether a test has turned off the waits of the calling function."""
    return any(frame.f_code.co_name in state.ignored_waits for frame in callers())
