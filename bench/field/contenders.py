"""Each way of making shuffled torch batches, set up as its own documentation advises for speed.

A contender is called off the clock with the files, the batch size and a scratch folder. It gives a
function, which is timed, that yields one epoch of dicts of tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from bench.baselines import decode, hand_loop, plain_copy, sliced_batches

Epoch = Callable[[], Iterable[Any]]
CORES = torch.get_num_threads()
SHUFFLE_ROWS = 250_000  # in the peers' buffers: two row groups, which is less than in ours


class Contender(NamedTuple):
    """`slow` has the part of a workload that it is given, where the whole would take minutes."""

    prepare: Callable[[list[Path], int, Path], Epoch]
    role: str  # "ours", "peer", "loop", or for what makes no batches, "limit"
    is_cached: bool = False
    environment: str | None = None
    slow: float = 1
    slow_on_lists: float = 1


def ours(files: list[Path], batch_size: int, scratch: Path, cached: bool = False) -> Epoch:
    from gpuloader import Dataset
    from gpuloader.torch import Loader

    data = Dataset(files).cache(scratch) if cached else files
    return lambda: (batch for batch, _ in Loader(data, batch_size, shuffle=True, device="cpu"))


def merlin(files: list[Path], batch_size: int, _: Path, cached: bool = False) -> Epoch:
    from merlin.dataloader.torch import Loader
    from merlin.io import Dataset

    paths = list(map(str, files))
    held = Dataset(pq.read_table(paths).to_pandas(), cpu=True) if cached else None

    def epoch() -> Iterator[Any]:
        data = held or Dataset(paths, engine="parquet", cpu=True)
        with Loader(data, batch_size, shuffle=True) as loader:
            yield from (batch for batch, _ in loader)

    return epoch


def datasets(files: list[Path], batch_size: int, scratch: Path, cached: bool = False) -> Epoch:
    """Arrow's format, and an iterable dataset, are its ways round row-by-row work."""
    import datasets

    load = partial(
        datasets.load_dataset,
        "parquet",
        data_files=list(map(str, files)),
        split="train",
        cache_dir=str(scratch),
    )
    held = load() if cached else None

    def epoch() -> Iterator[Any]:
        data = load(streaming=True) if held is None else held.to_iterable_dataset(len(files))
        rows = 10_000 if cached else SHUFFLE_ROWS  # the faster of the two, in each case
        shuffled = data.with_format("arrow").shuffle(0, buffer_size=rows, max_buffer_input_shards=1)
        return _wrapped(shuffled.iter(_in_bulk(batch_size)), batch_size)

    return epoch


def ray_data(files: list[Path], batch_size: int, _: Path, cached: bool = False) -> Epoch:
    import ray

    if not ray.is_initialized():
        local = {"_node_ip_address": "127.0.0.1", "include_dashboard": False}
        ray.init("local", num_cpus=CORES, num_gpus=0, logging_level="ERROR", **local)
        ray.data.DataContext.get_current().enable_progress_bars = False
    read = partial(ray.data.read_parquet, list(map(str, files)), shuffle="files")
    held = read().materialize() if cached else None

    def epoch() -> Iterator[Any]:
        tables = (read() if held is None else held.randomize_block_order()).iter_batches(
            batch_size=_in_bulk(batch_size),
            batch_format="pyarrow",
            local_shuffle_buffer_size=SHUFFLE_ROWS,
            prefetch_batches=2,
        )
        return _wrapped(tables, batch_size)

    return epoch


def petastorm(files: list[Path], batch_size: int, _: Path, cached: bool = False) -> Epoch:
    from petastorm import make_batch_reader
    from petastorm.pytorch import BatchedDataLoader, InMemBatchedDataLoader

    urls = [path.as_uri() for path in files]
    reader = partial(make_batch_reader, urls, workers_count=CORES, shuffle_row_groups=True)
    if not cached:

        def epoch() -> Iterator[Any]:
            # Within row groups alone, which is twice as fast as its shuffling queue.
            with BatchedDataLoader(reader(shuffle_rows=True), batch_size) as loader:
                yield from loader

        return epoch
    rows = sum(pq.read_metadata(path).num_rows for path in files)
    options = {"num_epochs": 1000, "rows_capacity": rows, "shuffle": True}
    batches = iter(InMemBatchedDataLoader(reader(), batch_size, **options))
    return lambda: (next(batches) for _ in range(0, rows, batch_size))


class Rows(torch.utils.data.Dataset):
    def __init__(self, files: list[Path]) -> None:
        table = pq.read_table(files).combine_chunks()
        columns = zip(table.column_names, table.columns, strict=True)
        self.columns = {name: column.to_numpy() for name, column in columns}

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {name: column[row] for name, column in self.columns.items()}


def collate(rows: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """As arrays, which leave a worker faster than tensors do."""
    batch = {}
    for name in rows[0]:
        values = [row[name] for row in rows]
        if isinstance(values[0], np.ndarray):
            batch[f"{name}__values"] = np.concatenate(values)
            batch[f"{name}__offsets"] = np.cumsum([0, *map(len, values)])
        else:
            batch[name] = np.array(values)
    return batch


def row_wise(files: list[Path], batch_size: int, _: Path) -> Epoch:
    def epoch() -> Iterator[Any]:
        options = {"shuffle": True, "num_workers": CORES, "collate_fn": collate}
        for batch in torch.utils.data.DataLoader(Rows(files), batch_size, **options):
            yield {name: torch.from_numpy(array) for name, array in batch.items()}

    return epoch


def polars_decode(files: list[Path], *_: Any) -> Epoch:
    import polars

    return lambda: map(polars.read_parquet, files)


def _in_bulk(batch_size: int) -> int:
    """A peer is asked for many batches at once, which spares it its cost for each."""
    return batch_size * max(65_536 // batch_size, 1)


def _wrapped(tables: Iterable[pa.Table], batch_size: int) -> Iterator[Any]:
    for table in tables:
        yield from sliced_batches(table, batch_size)


def _with_cache(name: str, kept: str, prepare: Any, role: str, **more: Any) -> dict[str, Contender]:
    return {
        name: Contender(prepare, role, **more),
        f"{name}, {kept}": Contender(partial(prepare, cached=True), role, True, **more),
    }


CONTENDERS = {
    **_with_cache("gpuloader", "cached", ours, "ours"),
    "hand loop": Contender(lambda files, size, _: partial(hand_loop, files, size, True), "loop"),
    **_with_cache(
        "Merlin", "in memory", merlin, "peer", environment="merlin", slow_on_lists=1 / 64
    ),
    **_with_cache("datasets", "cached", datasets, "peer", environment="datasets"),
    **_with_cache("Ray Data", "in memory", ray_data, "peer", environment="ray"),
    **_with_cache(
        "Petastorm",
        "in memory",
        petastorm,
        "peer",
        environment="petastorm",
        slow=1 / 2,
        slow_on_lists=1 / 4,
    ),
    "torch DataLoader": Contender(row_wise, "peer", slow=1 / 16, slow_on_lists=1 / 8),
    "decode": Contender(lambda files, *_: partial(decode, files), "limit"),
    "decode by Polars": Contender(polars_decode, "limit"),
    "plain copy": Contender(lambda files, *_: plain_copy(pq.read_table(files).nbytes), "limit"),
}
