"""Shuffled torch batches on a GPU: each route, 1 to 16 threads, and a DLRM's wait.

    python -m bench.gpu [--only routes threads resident dlrm] [--json gpu.json]

The clock covers building the dataset and loader and one whole epoch, until the GPU has all of it.
Figures are warm, as in `bench.speed`. The JSON is rewritten after each part.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq
import torch

from bench import dlrm
from bench.measure import Contender, parser_for, print_table, race
from bench.workloads import USER_WORKLOADS, WORKLOADS
from gpuloader import TensorTable
from gpuloader._base.cores import cores_for_rank
from gpuloader._kernels import load_all_kernels
from gpuloader._loader.placement import why_no_cudf
from gpuloader._table.devices import why_no_cuda
from gpuloader.torch import Loader
from gpuloader.transforms import Stack

TABLES = {**WORKLOADS, "wide": USER_WORKLOADS["wide"]}
THREADS = 1, 2, 4, 8, 16
COPIES = 4  # of `clicks` in the long epoch, in which the start of a pass counts for less
RESIDENT_COPIES = 8  # likewise on the GPU, where they take 10 GB with their stacked copy
STACKS = [
    Stack([f"count{i}" for i in range(13)], "count"),
    Stack([f"id{i}" for i in range(26)], "id"),
]

Figures = dict[str, dict[str, dict[str, float]]]  # by column and row


class Route(NamedTuple):
    """With `by_hand`, the loop copies each tensor to the GPU itself."""

    arguments: dict[str, Any]
    cupy: bool = False
    cudf: bool = False
    by_hand: bool = False

    def epoch(self, source: Any, batch_size: int, **settings: Any) -> Iterator[Any]:
        os.environ["GPULOADER_CUPY"] = str(int(self.cupy))
        os.environ["GPULOADER_CUDF"] = "always" if self.cudf else "0"
        loader = Loader(source, batch_size, shuffle=True, **self.arguments, **settings)
        yield from loader.map(_copied) if self.by_hand else loader
        torch.cuda.synchronize()


ROUTES = {
    "CuPy": Route({"device": "cuda"}, cupy=True),
    "cuDF": Route({"device": "cuda"}, cupy=True, cudf=True),
    "torch alone": Route({"device": "cuda"}),
    "pinned, copied by the loop": Route({"pin_memory": True}, by_hand=True),
    "host, copied by the loop": Route({"device": "cpu"}, by_hand=True),
    "host, not copied": Route({"device": "cpu"}),
}


def _copied(features: dict[str, torch.Tensor], targets: None) -> Any:
    return {name: tensor.cuda(non_blocking=True) for name, tensor in features.items()}, targets


class Benchmark:
    def __init__(self, data: Path, rounds: int) -> None:
        with ThreadPoolExecutor() as threads:
            files = threads.map(lambda workload: workload.files(data), TABLES.values())
        self._files, self._rounds = dict(zip(TABLES, files, strict=True)), rounds
        self._long_clicks = _linked(self._files["clicks"], data / "clicks-repeated")
        self._routes = {}
        for name, route in ROUTES.items():
            if reason := (route.cupy and why_no_cuda()) or (route.cudf and why_no_cudf()):
                print(f"SKIPPED the route {name!r}: {reason}")
            else:
                self._routes[name] = route

    def routes(self) -> Figures:
        """From Parquet, with default settings."""
        return {
            name: self._race(
                table.rows,
                {
                    label: partial(route.epoch, self._files[name], table.batch_size)
                    for label, route in self._routes.items()
                },
            )
            for name, table in TABLES.items()
        }

    def threads(self) -> Figures:
        """`clicks` from Parquet with `Stack`, by the number of threads."""
        clicks, figures = TABLES["clicks"], {}
        epochs = {clicks.rows: self._files["clicks"], COPIES * clicks.rows: self._long_clicks}
        for label, route in self._routes.items():
            for rows, files in () if route.by_hand else epochs.items():
                epoch = partial(route.epoch, files, clicks.batch_size, transforms=STACKS)
                contenders = {str(count): partial(epoch, threads=count) for count in THREADS}
                figures[f"{label}, {rows // 10**6}M rows"] = self._race(rows, contenders)
        return figures

    def resident(self) -> Figures:
        """From a table on the GPU."""
        if "CuPy" not in self._routes:
            return {}
        import cupy

        def measure(source: TensorTable, batch_size: int) -> dict[str, dict[str, float]]:
            epoch = partial(ROUTES["CuPy"].epoch, source)
            sizes = {"usual batch": batch_size, "batch of 65,536": 65_536}
            return self._race(source.num_rows, {at: partial(epoch, sizes[at]) for at in sizes})

        figures = {name: measure(self._on_gpu(name), TABLES[name].batch_size) for name in TABLES}
        clicks, size = self._on_gpu("clicks"), TABLES["clicks"].batch_size
        long = TensorTable({name: cupy.tile(clicks[name], RESIDENT_COPIES) for name in clicks})
        label = f"clicks, {long.num_rows // 10**6}M rows"
        figures[label] = measure(long, size)
        figures[f"{label}, stacked"] = measure(STACKS[1](STACKS[0](long)), size)
        return figures

    def dlrm(self) -> Figures:
        """A small DLRM on the long `clicks`: the time of a step, and the share spent waiting."""
        model, size = dlrm.Dlrm().cuda(), TABLES["clicks"].batch_size
        epochs: dict[str, Callable[[], Any]] = {
            label: partial(route.epoch, self._long_clicks, size, transforms=STACKS)
            for label, route in self._routes.items()
            if route.by_hand or route.arguments["device"] == "cuda"
        }
        ready = list(epochs["torch alone"]())
        dlrm.train(model, ready[:50])
        epochs["batches made beforehand"] = lambda: ready
        return {"DLRM": {label: dlrm.train(model, epoch()) for label, epoch in epochs.items()}}

    def _on_gpu(self, name: str) -> TensorTable:
        return TensorTable.from_arrow(pq.read_table(self._files[name])).to("cuda")

    def _race(self, rows: int, contenders: dict[str, Contender]) -> dict[str, dict[str, float]]:
        return {
            label: {"seconds": seconds.warm, "rows_per_second": rows / seconds.warm}
            for label, seconds in race(contenders, self._rounds).items()
        }


def _linked(files: list[Path], folder: Path) -> list[Path]:
    """The same files under `COPIES` names each."""
    folder.mkdir(exist_ok=True)
    links = {folder / f"{copy}-{file.name}": file for copy in range(COPIES) for file in files}
    for link, file in links.items():
        link.unlink(missing_ok=True)
        link.hardlink_to(file)
    return list(links)


def _cell(figure: dict[str, float]) -> str:
    if "waiting_share" in figure:
        return f"{figure['step_seconds'] * 1e3:.2f} ms, {figure['waiting_share']:.1%}"
    return f"{figure['rows_per_second'] / 1e6:.1f}M/s ({figure['seconds']:.3f} s)"


def main() -> None:
    parser = parser_for(__doc__, ["routes", "threads", "resident", "dlrm"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--json", type=Path, help="by default, gpu.json beside the files")
    options = parser.parse_args()
    benchmark = Benchmark(options.data, options.rounds)
    load_all_kernels()

    results: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "cores": cores_for_rank()}
    for name in options.only:
        part = getattr(benchmark, name)
        results[name] = figures = part()
        (options.json or options.data / "gpu.json").write_text(json.dumps(results, indent=1))
        print_table(
            f"{results['gpu']}, {results['cores']} cores. {part.__doc__}",
            {
                column: {label: _cell(figure) for label, figure in rows.items()}
                for column, rows in figures.items()
            },
        )


if __name__ == "__main__":
    main()
