"""Threads that run tasks once their inputs are ready.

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
from typing import Any, TypeAlias, TypeVar

from gpuloader._base.waiting import wait_until

# Requests in flight to a remote store. They wait on the network, so cores do not limit them.
FETCH_THREADS = 64

# Has a function called soon on another thread, as a hint: it may never run, and errors are lost.
Background: TypeAlias = Callable[[Callable[[], Any]], Any]

Item = TypeVar("Item")

_CLOSED = "the loader was closed during this pass; start a new pass"


def no_background(_: Callable[[], Any]) -> None:
    """The `Background` that takes no hints."""


class Task:
    """A call and its outcome. Its result lives as long as the task or a waiting dependent."""

    __slots__ = ("dependents", "done", "error", "function", "inputs", "priority", "result", "unmet")

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Task], priority: Any) -> None:
        self.function: Callable[..., Any] | None = function
        self.inputs = inputs
        self.priority = priority
        self.unmet = 0
        self.dependents: list[Task] = []
        self.done = False
        self.result: Any = None
        self.error: BaseException | None = None

    def forget_work(self) -> None:
        self.function, self.inputs, self.dependents = None, (), []


class _Worker(threading.Thread):
    def __init__(self, workers: Workers, stopped: threading.Event) -> None:
        # Daemons, or exit would join them before `atexit` could tell them to stop.
        super().__init__(target=workers._work, name="gpuloader", daemon=True)
        self.stopped, self.workers = stopped, weakref.ref(workers)


class Workers:
    """With no `threads`, tasks run on the thread that asks for a result."""

    def __init__(self, threads: int) -> None:
        self._limit = threads
        self._process = os.getpid()
        lock = threading.RLock()
        self._work_arrived = threading.Condition(lock)
        self._task_finished = threading.Condition(lock)
        self._threads: list[_Worker] = []
        self._ready: list[tuple[Any, Task]] = []
        self._unsettled: set[Task] = set()  # unfinished or failed: these can be part of a cycle
        self._busy = 0
        self._numbers = itertools.count()
        self._awaited: Task | None = None
        self._stopped = threading.Event()
        _OPEN.add(self)

    @property
    def has_started(self) -> bool:
        return bool(self._threads)

    @property
    def idle(self) -> int:
        """How many threads have nothing to do just now."""
        return max(self._limit - self._busy - len(self._ready), 0)

    def submit(
        self, function: Callable[..., Any], inputs: Sequence[Task] = (), *, urgent: bool = False
    ) -> Task:
        """Call `function` with the results of `inputs`. Urgent tasks go first, then older ones."""
        self._check_process()
        task = Task(function, inputs, (not urgent, next(self._numbers)))
        with self._work_arrived:
            self._check_open()
            self._unsettled.add(task)
            for needed in inputs:
                if not needed.done:
                    task.unmet += 1
                    needed.dependents.append(task)
            if not task.unmet:
                self._release(task)
            if len(self._threads) < self._limit:
                self._threads.append(_Worker(self, self._stopped))
                self._threads[-1].start()
        return task

    def result(self, task: Task) -> Any:
        """Wait for `task`. Its error, or that of an input, is raised here as itself."""
        self._check_process()
        while not (self._limit or task.done) and self._run_next():
            pass
        with self._task_finished:
            self._awaited = task
            if not task.done:
                wait_until(partial(self._task_finished.wait_for, partial(self._is_over, task)))
            self._awaited = None
            self._check_open()
            if task.error is not None:
                raise task.error
            return task.result

    def stop(self) -> None:
        """Start no more tasks."""
        if os.getpid() == self._process:
            with self._work_arrived:
                self._stopped.set()
                self._work_arrived.notify_all()
                self._task_finished.notify_all()

    def close(self) -> bool:
        """Drop what has not started and wait for what has. Safe to repeat, from any thread.

        Returns whether it could wait, which a worker and a forked child cannot.
        """
        self.stop()
        # The cycle collector can run this on a worker, which may hold the lock the others need.
        if os.getpid() != self._process or isinstance(threading.current_thread(), _Worker):
            return False
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
        with self._work_arrived:
            for task in self._unsettled:
                task.forget_work()
                task.error = None
            self._unsettled.clear()
            self._ready.clear()
            self._awaited = None
        return True

    def _is_over(self, task: Task) -> bool:
        return task.done or self._stopped.is_set()

    def _check_open(self) -> None:
        if self._stopped.is_set():
            raise RuntimeError(_CLOSED)

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("a pass cannot go on in a forked process; start a new pass there")

    def _release(self, task: Task) -> None:
        heapq.heappush(self._ready, (task.priority, task))
        self._work_arrived.notify()

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._work_arrived:
            while not (self._ready or self._stopped.is_set()):
                self._work_arrived.wait()
            if self._stopped.is_set():
                return False
            _, task = heapq.heappop(self._ready)
            self._busy += 1
        _run(task)
        with self._work_arrived:
            task.done = True
            self._busy -= 1
            for dependent in task.dependents:
                dependent.unmet -= 1
                if not dependent.unmet:
                    self._release(dependent)
            task.forget_work()
            if task.error is None:
                self._unsettled.discard(task)
            if task is self._awaited:
                self._task_finished.notify()
        return True


def _own_workers() -> Workers | None:
    thread = threading.current_thread()
    return thread.workers() if isinstance(thread, _Worker) else None


def idle_workers() -> int:
    """How many of this thread's fellow workers could help it."""
    workers = _own_workers()
    return workers.idle if workers else 0


def share_out(function: Callable[[Item], None], items: list[Item], helpers: int) -> None:
    """Call `function` with each item, here and on up to `helpers` of this thread's fellow workers.

    It waits only for calls that have begun, so helpers that never come cost nothing.
    """
    workers = _own_workers()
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
    for error in [outcomes.get() for _ in items]:
        if error is not None:
            raise error


def _run(task: Task) -> None:
    task.error = next((needed.error for needed in task.inputs if needed.error is not None), None)
    if task.error is None and task.function is not None:
        try:
            task.result = task.function(*[needed.result for needed in task.inputs])
        except BaseException as error:
            task.error = error


_OPEN: weakref.WeakSet[Workers] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    # A thread that is still inside Arrow or a kernel when Python finalises aborts the process.
    for workers in list(_OPEN):
        workers.stop()
    for workers in list(_OPEN):
        workers.close()
