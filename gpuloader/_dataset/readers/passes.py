"""Passes over a whole dataset: a function of each partition, on threads or on a Dask cluster."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from gpuloader._base.cores import cores_for_rank
from gpuloader._base.progress import map_on_threads, run_ahead, with_progress
from gpuloader._dataset.readers.base import Reader
from gpuloader._kernels import expect_job
from gpuloader._table import TensorTable
from gpuloader._table.devices import using_device
from gpuloader._table.rows import select_columns, to_plain

Item = TypeVar("Item")
Result = TypeVar("Result")
_TASKS_AHEAD = 64  # submitted to a cluster, beyond two for each of its threads


def map_partitions(
    reader: Reader,
    names: Sequence[str],
    function: Callable[[Iterator[TensorTable]], Result],
    label: str,
    client: Any = None,
) -> Iterator[Result]:
    """Call `function` on the pieces of each partition that has rows, and give the results in order.

    The pieces are on the host, and have just the columns `names`. See `run_jobs` for the rest.
    """
    reader = reader.for_full_scan().project(names)
    reader.require_fills()
    expect_job(reader.work_bytes())
    partitions = [index for index, rows in enumerate(reader.partition_rows) if rows]
    return run_jobs(partial(_run_on_partition, reader, names, function), partitions, label, client)


def run_jobs(
    job: Callable[[Item], Result], items: Sequence[Item], label: str, client: Any
) -> Iterator[Result]:
    """Call `job` on each item, and give the results in order under a progress bar with `label`.

    The jobs run on the cluster of a Dask `client`, or on threads if that is None.
    """
    if client is None:
        results = map_on_threads(job, items, cores_for_rank())
    else:
        results = _run_on_cluster(job, items, client)
    return with_progress(results, len(items), label)


def _run_on_partition(
    reader: Reader,
    names: Sequence[str],
    function: Callable[[Iterator[TensorTable]], Result],
    partition: int,
) -> Result:
    start, stop = reader.first_rows[partition : partition + 2].tolist()
    with using_device(reader.device):
        pieces: Iterator[TensorTable] = (
            to_plain(select_columns(piece, names)) for piece in reader.read_range(start, stop)
        )
        if reader.device is not None:
            pieces = map(TensorTable._on_host, pieces)
        return function(pieces)


def _run_on_cluster(
    job: Callable[[Item], Result], items: Iterable[Item], client: Any
) -> Iterator[Result]:
    if not hasattr(client, "scatter"):
        raise TypeError(f"client must be a dask.distributed.Client, not {client!r}")
    # The job is sent only once, since it carries all the footers.
    (remote_job,) = client.scatter([job], hash=False)
    futures = (client.submit(_call, remote_job, item, pure=False) for item in items)
    tasks_ahead = _TASKS_AHEAD + 2 * sum(client.nthreads().values())
    running: deque[Any] = deque()
    try:
        for future in run_ahead(futures, running, tasks_ahead):
            yield future.result()
    finally:
        client.cancel(list(running))


def _call(job: Callable[[Item], Result], item: Item) -> Result:
    return job(item)
