"""A thread pool that runs each task once its inputs are ready.

A `ThreadPoolExecutor` will not do: a task that waits for another would idle a core, a block that
the loop needs could not overtake read-ahead, and exit would wait for everything queued.
"""

from __future__ import annotations

import atexit
import heapq
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeAlias, TypeVar, cast

from gpuloader._base.waiting import wait_until

# Requests in flight to a remote store. They wait on the network, so cores do not limit them.
FETCH_THREADS = 64

# Asks for a function to be called soon on another thread. It may never run, and errors are lost.
Background: TypeAlias = Callable[[Callable[[], Any]], Any]

# Whether a task is not urgent, and then its serial number. The lowest runs first.
_Priority: TypeAlias = tuple[bool, int]

Item = TypeVar("Item")
Result = TypeVar("Result")

_CLOSED_MESSAGE = "the loader was closed during this pass; start a new pass"


def no_background(_: Callable[[], Any]) -> None:
    """A `Background` that never calls the function."""


class Task(Generic[Result]):
    """A call and its outcome. Its result lives as long as the task or a waiting dependent."""

    __slots__ = (
        "dependents", "done", "error", "function", "inputs", "pending_inputs", "priority", "result"
    )  # fmt: skip

    def __init__(
        self, function: Callable[..., Result], inputs: Sequence[Task[Any]], priority: _Priority
    ) -> None:
        self.function: Callable[..., Result] | None = function
        self.inputs = inputs
        self.priority = priority
        self.pending_inputs = 0
        self.dependents: list[Task[Any]] = []
        self.done = False
        self.result: Result | None = None
        self.error: BaseException | None = None

    def forget_work(self) -> None:
        """Drops the references to the call and to other tasks, so that they can be freed."""
        self.function = None
        self.inputs = ()
        self.dependents = []


class _Worker(threading.Thread):
    """A thread of a pool. `waiting.py` reads its `stopped` to give up a stalled call."""

    def __init__(self, workers: Workers, stopped: threading.Event) -> None:
        # Daemons, or exit would join them before `atexit` could tell them to stop.
        super().__init__(target=workers._work, name="gpuloader", daemon=True)
        self.stopped = stopped
        self.workers = weakref.ref(workers)


class Workers:
    """A pool of up to `threads` threads. With 0, tasks run on the thread that asks for a result."""

    def __init__(self, threads: int) -> None:
        self._max_threads = threads
        self._pid = os.getpid()
        lock = threading.RLock()
        self._work_arrived = threading.Condition(lock)
        self._task_finished = threading.Condition(lock)
        self._threads: list[_Worker] = []
        self._ready: list[tuple[_Priority, Task[Any]]] = []  # a heap
        # These can be part of a reference cycle, which `close` breaks.
        self._unfinished_or_failed: set[Task[Any]] = set()
        self._busy_threads = 0
        self._serial_numbers = itertools.count()
        self._awaited: Task[Any] | None = None
        self._stopped = threading.Event()
        _OPEN_POOLS.add(self)

    @property
    def has_started(self) -> bool:
        return bool(self._threads)

    @property
    def idle(self) -> int:
        """The number of threads that have nothing to do just now."""
        return max(self._max_threads - self._busy_threads - len(self._ready), 0)

    def submit(
        self,
        function: Callable[..., Result],
        inputs: Sequence[Task[Any]] = (),
        *,
        urgent: bool = False,
    ) -> Task[Result]:
        """Schedules a call of `function` with the results of `inputs`.

        Of the tasks that are ready, urgent ones run first, and otherwise the oldest.
        """
        self._check_process()
        priority = (not urgent, next(self._serial_numbers))
        task = Task(function, inputs, priority)
        with self._work_arrived:
            self._check_open()
            self._unfinished_or_failed.add(task)
            for dependency in inputs:
                if not dependency.done:
                    task.pending_inputs += 1
                    dependency.dependents.append(task)
            if not task.pending_inputs:
                self._mark_ready(task)
            if len(self._threads) < self._max_threads:
                self._threads.append(_Worker(self, self._stopped))
                self._threads[-1].start()
        return task

    def result(self, task: Task[Result]) -> Result:
        """Waits for `task` and returns its result, or raises its error or that of an input."""
        self._check_process()
        if not self._max_threads:
            while not task.done and self._run_next():
                pass
        with self._task_finished:
            self._awaited = task
            if not task.done:
                is_over = partial(self._is_done_or_stopped, task)
                wait_until(partial(self._task_finished.wait_for, is_over))
            self._awaited = None
            self._check_open()
            if task.error is not None:
                raise task.error
            return cast(Result, task.result)

    def stop(self) -> None:
        """Lets no more tasks start, and wakes all threads that are waiting."""
        if os.getpid() == self._pid:
            with self._work_arrived:
                self._stopped.set()
                self._work_arrived.notify_all()
                self._task_finished.notify_all()

    def close(self) -> bool:
        """Drops the tasks that have not started, and waits for those that have.

        It may be called again, and from any thread. It returns whether it could wait, which a
        worker and a forked child cannot.
        """
        self.stop()
        # The cycle collector can run this on a worker, which may hold the lock the others need.
        if os.getpid() != self._pid or isinstance(threading.current_thread(), _Worker):
            return False
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
        with self._work_arrived:
            for task in self._unfinished_or_failed:
                task.forget_work()
                task.error = None
            self._unfinished_or_failed.clear()
            self._ready.clear()
            self._awaited = None
        return True

    def _is_done_or_stopped(self, task: Task[Any]) -> bool:
        return task.done or self._stopped.is_set()

    def _check_open(self) -> None:
        if self._stopped.is_set():
            raise RuntimeError(_CLOSED_MESSAGE)

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("a pass cannot go on in a forked process; start a new pass there")

    def _mark_ready(self, task: Task[Any]) -> None:
        heapq.heappush(self._ready, (task.priority, task))
        self._work_arrived.notify()

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """Waits for a task to be ready and runs it. Returns False once the pool is stopped."""
        with self._work_arrived:
            while not (self._ready or self._stopped.is_set()):
                self._work_arrived.wait()
            if self._stopped.is_set():
                return False
            _, task = heapq.heappop(self._ready)
            self._busy_threads += 1
        _run(task)
        with self._work_arrived:
            task.done = True
            self._busy_threads -= 1
            for dependent in task.dependents:
                dependent.pending_inputs -= 1
                if not dependent.pending_inputs:
                    self._mark_ready(dependent)
            task.forget_work()
            if task.error is None:
                self._unfinished_or_failed.discard(task)
            if task is self._awaited:
                self._task_finished.notify()
        return True


def _current_pool() -> Workers | None:
    """Returns the pool that this thread belongs to, if any."""
    thread = threading.current_thread()
    return thread.workers() if isinstance(thread, _Worker) else None


def idle_workers() -> int:
    """Returns how many other threads of this thread's pool could help it."""
    workers = _current_pool()
    return workers.idle if workers else 0


def run_with_helpers(function: Callable[[Item], None], items: list[Item], helpers: int) -> None:
    """Calls `function` with each item, here and on up to `helpers` other threads of this pool.

    It waits only for calls that have begun, so helpers that never come cost nothing.
    """
    workers = _current_pool()
    if workers is None or not helpers:
        for item in items:
            function(item)
        return
    waiting = deque(items)
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def work() -> None:
        while True:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            try:
                function(item)
                outcomes.put(None)
            except BaseException as error:
                outcomes.put(error)

    for _ in range(min(helpers, len(items) - 1)):
        workers.submit(work, urgent=True)
    work()
    errors = [outcomes.get() for _ in items]  # waits for all calls before any error is raised
    for error in errors:
        if error is not None:
            raise error


def _run(task: Task[Any]) -> None:
    """Stores the task's result or error. If an input has failed, the task gets that error."""
    for dependency in task.inputs:
        if dependency.error is not None:
            task.error = dependency.error
            return
    if task.function is not None:
        try:
            task.result = task.function(*[dependency.result for dependency in task.inputs])
        except BaseException as error:
            task.error = error


_OPEN_POOLS: weakref.WeakSet[Workers] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    # A thread that is still inside Arrow or a kernel when Python finalises aborts the process.
    for workers in list(_OPEN_POOLS):
        workers.stop()
    for workers in list(_OPEN_POOLS):
        workers.close()
