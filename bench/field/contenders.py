"""Each way of making shuffled torch batches, set up as its own documentation advises for speed.

A contender's `prepare` is called off the clock with the files, the batch size and a scratch folder.
It returns a function, which is timed, that yields one epoch of dicts of tensors.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from bench.baselines import decode, hand_loop, plain_copy, sliced_batches

Epoch = Callable[[], Iterable[Any]]
CORES = torch.get_num_threads()
SHUFFLE_ROWS = 250_000  # in the peers' buffers: two row groups, which is less than in ours
BULK_ROWS = 65_536


class Contender(NamedTuple):
    """One way of loading, with the environment that it runs in.

    If a whole workload would take it minutes, it gets only a `fraction` of the rows, or a
    `list_fraction` where the workload has lists.
    """

    prepare: Callable[[list[Path], int, Path], Epoch]
    role: str  # "ours", "peer", "loop", or "limit" for a bound on speed that makes no batches
    is_cached: bool = False
    environment: str | None = None
    fraction: float = 1
    list_fraction: float = 1


def prepare_gpuloader(
    files: list[Path], batch_size: int, scratch: Path, cached: bool = False
) -> Epoch:
    """Set up our loader, on the files or on a cache of them on disk."""
    from gpuloader import Dataset
    from gpuloader.torch import Loader

    data = Dataset(files).cache(scratch) if cached else files
    return lambda: (batch for batch, _ in Loader(data, batch_size, shuffle=True, device="cpu"))


def prepare_merlin(files: list[Path], batch_size: int, _: Path, cached: bool = False) -> Epoch:
    """Set up Merlin's loader, on the files or on a data frame in memory."""
    from merlin.dataloader.torch import Loader
    from merlin.io import Dataset

    paths = list(map(str, files))
    in_memory = Dataset(pq.read_table(paths).to_pandas(), cpu=True) if cached else None

    def epoch() -> Iterator[Any]:
        data = in_memory or Dataset(paths, engine="parquet", cpu=True)
        with Loader(data, batch_size, shuffle=True) as loader:
            yield from (batch for batch, _ in loader)

    return epoch


def prepare_datasets(
    files: list[Path], batch_size: int, scratch: Path, cached: bool = False
) -> Epoch:
    """Set up Hugging Face `datasets`, streaming or from its cache on disk.

    Arrow's format and an iterable dataset are its ways to avoid row-by-row work.
    """
    import datasets

    load = partial(
        datasets.load_dataset,
        "parquet",
        data_files=list(map(str, files)),
        split="train",
        cache_dir=str(scratch),
    )
    on_disk = load() if cached else None

    def epoch() -> Iterator[Any]:
        data = on_disk.to_iterable_dataset(len(files)) if cached else load(streaming=True)
        buffer_rows = 10_000 if cached else SHUFFLE_ROWS  # the faster of the two, in each case
        shuffled = data.with_format("arrow").shuffle(
            seed=0, buffer_size=buffer_rows, max_buffer_input_shards=1
        )
        return _slice_tables(shuffled.iter(_bulk_size(batch_size)), batch_size)

    return epoch


def _start_ray(scratch: Path) -> None:
    """Start a local Ray cluster that contacts no other host."""
    import ray

    # Even with usage reports off, Ray asks the clouds' metadata services where it is running,
    # unless it finds this file in the home folder.
    scratch.mkdir(exist_ok=True)
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    local = {"_node_ip_address": "127.0.0.1", "include_dashboard": False}
    with patch.dict(os.environ, HOME=str(scratch)):
        ray.init("local", num_cpus=CORES, num_gpus=0, logging_level="ERROR", **local)
    ray.data.DataContext.get_current().enable_progress_bars = False


def prepare_ray_data(
    files: list[Path], batch_size: int, scratch: Path, cached: bool = False
) -> Epoch:
    """Set up Ray Data on a local cluster, on the files or on blocks in memory."""
    import ray

    if not ray.is_initialized():
        _start_ray(scratch)
    read = partial(ray.data.read_parquet, list(map(str, files)), shuffle="files")
    in_memory = read().materialize() if cached else None

    def epoch() -> Iterator[Any]:
        data = in_memory.randomize_block_order() if cached else read()
        tables = data.iter_batches(
            batch_size=_bulk_size(batch_size),
            batch_format="pyarrow",
            local_shuffle_buffer_size=SHUFFLE_ROWS,
            prefetch_batches=2,
        )
        return _slice_tables(tables, batch_size)

    return epoch


def prepare_petastorm(files: list[Path], batch_size: int, _: Path, cached: bool = False) -> Epoch:
    """Set up Petastorm's batched loader, or the one that keeps all rows in memory."""
    from petastorm import make_batch_reader
    from petastorm.pytorch import BatchedDataLoader, InMemBatchedDataLoader

    urls = [path.as_uri() for path in files]
    make_reader = partial(make_batch_reader, urls, workers_count=CORES, shuffle_row_groups=True)
    if not cached:

        def epoch() -> Iterator[Any]:
            # Shuffling only within row groups is twice as fast as its shuffling queue.
            with BatchedDataLoader(make_reader(shuffle_rows=True), batch_size) as loader:
                yield from loader

        return epoch

    # This loader can be iterated only once, so each epoch takes its batches from one long pass.
    rows = sum(pq.read_metadata(path).num_rows for path in files)
    options = {"num_epochs": 1000, "rows_capacity": rows, "shuffle": True}
    batches = iter(InMemBatchedDataLoader(make_reader(), batch_size, **options))
    return lambda: (next(batches) for _ in range(0, rows, batch_size))


class RowDataset(torch.utils.data.Dataset):
    """A map-style dataset that holds the files in memory, and returns one row at a time."""

    def __init__(self, files: list[Path]) -> None:
        table = pq.read_table(files).combine_chunks()
        columns = zip(table.column_names, table.columns, strict=True)
        self.columns = {name: column.to_numpy() for name, column in columns}

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {name: column[row] for name, column in self.columns.items()}


def collate(rows: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Gather rows into a batch of arrays, which leave a worker faster than tensors do."""
    batch = {}
    for name in rows[0]:
        values = [row[name] for row in rows]
        if isinstance(values[0], np.ndarray):
            batch[f"{name}__values"] = np.concatenate(values)
            batch[f"{name}__offsets"] = np.cumsum([0, *map(len, values)])
        else:
            batch[name] = np.array(values)
    return batch


def prepare_dataloader(files: list[Path], batch_size: int, _: Path) -> Epoch:
    """Set up torch's `DataLoader`, with a worker for each core."""

    def epoch() -> Iterator[Any]:
        options = {"shuffle": True, "num_workers": CORES, "collate_fn": collate}
        for batch in torch.utils.data.DataLoader(RowDataset(files), batch_size, **options):
            yield {name: torch.from_numpy(array) for name, array in batch.items()}

    return epoch


def prepare_hand_loop(files: list[Path], batch_size: int, _: Path) -> Epoch:
    return partial(hand_loop, files, batch_size, shuffle=True)


def prepare_pyarrow_decode(files: list[Path], *_: Any) -> Epoch:
    return partial(decode, files)


def prepare_polars_decode(files: list[Path], *_: Any) -> Epoch:
    import polars

    return lambda: map(polars.read_parquet, files)


def prepare_plain_copy(files: list[Path], *_: Any) -> Epoch:
    return plain_copy(pq.read_table(files).nbytes)


def _bulk_size(batch_size: int) -> int:
    """Return how many rows to ask a peer for: many batches, to spare it its cost for each."""
    return batch_size * max(BULK_ROWS // batch_size, 1)


def _slice_tables(tables: Iterable[pa.Table], batch_size: int) -> Iterator[Any]:
    """Cut a peer's large tables into batches of tensors."""
    for table in tables:
        yield from sliced_batches(table, batch_size)


def _streaming_and_cached(
    name: str, cached_label: str, prepare: Any, role: str, **settings: Any
) -> dict[str, Contender]:
    """Return a library's two contenders: one that reads the files, and one that has cached them."""
    prepare_cached = partial(prepare, cached=True)
    return {
        name: Contender(prepare, role, **settings),
        f"{name}, {cached_label}": Contender(prepare_cached, role, is_cached=True, **settings),
    }


CONTENDERS = {
    **_streaming_and_cached("gpuloader", "cached", prepare_gpuloader, "ours"),
    "hand loop": Contender(prepare_hand_loop, "loop"),
    **_streaming_and_cached(
        "Merlin", "in memory", prepare_merlin, "peer", environment="merlin", list_fraction=1 / 64
    ),
    **_streaming_and_cached("datasets", "cached", prepare_datasets, "peer", environment="datasets"),
    **_streaming_and_cached("Ray Data", "in memory", prepare_ray_data, "peer", environment="ray"),
    **_streaming_and_cached(
        "Petastorm",
        "in memory",
        prepare_petastorm,
        "peer",
        environment="petastorm",
        fraction=1 / 2,
        list_fraction=1 / 4,
    ),
    "torch DataLoader": Contender(prepare_dataloader, "peer", fraction=1 / 16, list_fraction=1 / 8),
    "decode": Contender(prepare_pyarrow_decode, "limit"),
    "decode by Polars": Contender(prepare_polars_decode, "limit"),
    "plain copy": Contender(prepare_plain_copy, "limit"),
}
