"""Passes over a whole dataset: a function of each partition, on threads or on a Dask cluster."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from gpuloader._base.cores import cores_for_rank
from gpuloader._base.progress import on_threads, run_ahead, with_progress
from gpuloader._dataset.readers.base import Reader
from gpuloader._kernels import expect_job
from gpuloader._table import TensorTable
from gpuloader._table.devices import using_device
from gpuloader._table.rows import select_columns, to_plain

Item = TypeVar("Item")
Result = TypeVar("Result")
_TASKS_AHEAD = 64


def over_partitions(
    reader: Reader,
    names: Sequence[str],
    function: Callable[[Iterator[TensorTable]], Result],
    doing: str,
    client: Any = None,
) -> Iterator[Result]:
    """In order, what `function` makes of each partition's pieces, which are on the host."""
    reader = reader.in_pieces().project(names)
    reader.require_fills()
    expect_job(reader.work_bytes())
    partitions = [index for index, rows in enumerate(reader.partition_rows) if rows]
    return run_jobs(partial(_of_partition, reader, names, function), partitions, doing, client)


def run_jobs(
    job: Callable[[Item], Result], items: Sequence[Item], doing: str, client: Any
) -> Iterator[Result]:
    results = (
        on_threads(job, items, cores_for_rank())
        if client is None
        else _on_cluster(job, items, client)
    )
    return with_progress(results, len(items), doing)


def _of_partition(
    reader: Reader, names: Sequence[str], function: Callable[[Any], Result], partition: int
) -> Result:
    with using_device(reader.device):
        pieces = reader.span(*reader.first_rows[partition : partition + 2].tolist())
        pieces = (to_plain(select_columns(piece, names)) for piece in pieces)
        return function(pieces if reader.device is None else map(TensorTable._on_host, pieces))


def _on_cluster(job: Callable[[Item], Result], items: Iterable[Item], client: Any) -> Iterator[Any]:
    if not hasattr(client, "scatter"):
        raise TypeError(f"client must be a dask.distributed.Client, not {client!r}")
    (sent,) = client.scatter([job], hash=False)  # once, since it carries all the footers
    futures = (client.submit(_call, sent, item, pure=False) for item in items)
    running, count = deque[Any](), _TASKS_AHEAD + 2 * sum(client.nthreads().values())
    try:
        yield from (future.result() for future in run_ahead(futures, running, count))
    finally:
        client.cancel(list(running))


def _call(job: Callable[[Item], Result], item: Item) -> Result:
    return job(item)
