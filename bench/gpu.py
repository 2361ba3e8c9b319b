"""Shuffled torch batches on a GPU: each route, 1 to 16 threads, and a DLRM's wait.

    python -m bench.gpu [--only routes threads resident dlrm] [--json gpu.json]

The clock covers building the dataset and loader and one whole epoch, until the GPU has all of it.
Figures are warm, as in `bench.speed`. The JSON is rewritten after each part.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq
import torch

from bench import dlrm
from bench.measure import Contender, make_parser, print_table, warm_seconds
from bench.workloads import USER_WORKLOADS, WORKLOADS
from gpuloader import TensorTable
from gpuloader._base.cores import cores_for_rank
from gpuloader._kernels import load_all_kernels
from gpuloader._loader.placement import why_no_cudf
from gpuloader._table.devices import why_no_cuda
from gpuloader.torch import Loader
from gpuloader.transforms import Stack

# The title of each part. A part is run by the method of `Benchmark` that has its name.
PARTS = {
    "routes": "From Parquet, with default settings.",
    "threads": "`clicks` from Parquet with `Stack`, by the number of threads.",
    "resident": "From a table on the GPU.",
    "dlrm": "A small DLRM on the long `clicks`: the time of a step, and the share spent waiting.",
}
GPU_WORKLOADS = {**WORKLOADS, "wide": USER_WORKLOADS["wide"]}
THREAD_COUNTS = 1, 2, 4, 8, 16
# The long epochs repeat `clicks`, so that the start of a pass counts for less.
FILE_COPIES = 4
RESIDENT_COPIES = 8  # on the GPU, these take 10 GB with their stacked copy
WARM_UP_STEPS = 50
STACK_COUNTS = Stack([f"count{i}" for i in range(13)], "count")
STACK_IDS = Stack([f"id{i}" for i in range(26)], "id")
STACKS = [STACK_COUNTS, STACK_IDS]

Measurement = dict[str, float]  # one cell's figures, by name
Column = dict[str, Measurement]  # by row label
Table = dict[str, Column]  # by column heading


class Route(NamedTuple):
    """One way for batches to reach the GPU. With `loop_copies`, the loop copies each tensor."""

    loader_arguments: dict[str, Any]
    cupy: bool = False
    cudf: bool = False
    loop_copies: bool = False

    def why_unavailable(self) -> str | None:
        """Return the reason why this machine cannot take the route, if there is one."""
        reason = why_no_cuda() if self.cupy else None
        if not reason and self.cudf:
            reason = why_no_cudf()
        return reason

    def epoch(self, source: Any, batch_size: int, **settings: Any) -> Iterator[Any]:
        """Yield a shuffled epoch, and then wait until the GPU has all of it."""
        os.environ["GPULOADER_CUPY"] = "1" if self.cupy else "0"
        os.environ["GPULOADER_CUDF"] = "always" if self.cudf else "0"
        loader = Loader(source, batch_size, shuffle=True, **self.loader_arguments, **settings)
        if self.loop_copies:
            yield from loader.map(_copy_to_gpu)
        else:
            yield from loader
        torch.cuda.synchronize()


ROUTES = {
    "CuPy": Route({"device": "cuda"}, cupy=True),
    "cuDF": Route({"device": "cuda"}, cupy=True, cudf=True),
    "torch alone": Route({"device": "cuda"}),
    "pinned, copied by the loop": Route({"pin_memory": True}, loop_copies=True),
    "host, copied by the loop": Route({"device": "cpu"}, loop_copies=True),
    "host, not copied": Route({"device": "cpu"}),
}


def _copy_to_gpu(features: dict[str, torch.Tensor], targets: None) -> Any:
    return {name: tensor.cuda(non_blocking=True) for name, tensor in features.items()}, targets


class Benchmark:
    """The parts of the benchmark, with the files and the available routes that they share."""

    def __init__(self, root: Path, rounds: int) -> None:
        self._rounds = rounds
        with ThreadPoolExecutor() as pool:
            files = pool.map(lambda workload: workload.files(root), GPU_WORKLOADS.values())
        self._files = dict(zip(GPU_WORKLOADS, files, strict=True))
        self._long_clicks = _link_copies(self._files["clicks"], root / "clicks-repeated")
        self._routes = {}
        for name, route in ROUTES.items():
            reason = route.why_unavailable()
            if reason:
                print(f"SKIPPED the route {name!r}: {reason}")
            else:
                self._routes[name] = route

    def routes(self) -> Table:
        """Time each route on each workload's files."""
        table = {}
        for name, workload in GPU_WORKLOADS.items():
            contenders = {
                label: partial(route.epoch, self._files[name], workload.batch_size)
                for label, route in self._routes.items()
            }
            table[name] = self._race(workload.rows, contenders)
        return table

    def threads(self) -> Table:
        """Time a short and a long epoch of `clicks` with each number of threads."""
        clicks = GPU_WORKLOADS["clicks"]
        files_by_rows = {
            clicks.rows: self._files["clicks"],
            FILE_COPIES * clicks.rows: self._long_clicks,
        }
        table = {}
        for label, route in self._routes.items():
            if route.loop_copies:
                continue
            for rows, files in files_by_rows.items():
                epoch = partial(route.epoch, files, clicks.batch_size, transforms=STACKS)
                contenders = {str(count): partial(epoch, threads=count) for count in THREAD_COUNTS}
                table[f"{label}, {rows // 10**6}M rows"] = self._race(rows, contenders)
        return table

    def resident(self) -> Table:
        """Time epochs of tables that are already on the GPU."""
        if "CuPy" not in self._routes:
            return {}
        import cupy

        def measure(source: TensorTable, batch_size: int) -> Column:
            epoch = partial(ROUTES["CuPy"].epoch, source)
            contenders = {
                "usual batch": partial(epoch, batch_size),
                "batch of 65,536": partial(epoch, 65_536),
            }
            return self._race(source.num_rows, contenders)

        table = {}
        for name, workload in GPU_WORKLOADS.items():
            table[name] = measure(self._read_to_gpu(name), workload.batch_size)

        clicks = self._read_to_gpu("clicks")
        batch_size = GPU_WORKLOADS["clicks"].batch_size
        repeated = TensorTable({name: cupy.tile(clicks[name], RESIDENT_COPIES) for name in clicks})
        label = f"clicks, {repeated.num_rows // 10**6}M rows"
        table[label] = measure(repeated, batch_size)
        table[f"{label}, stacked"] = measure(STACK_IDS(STACK_COUNTS(repeated)), batch_size)
        return table

    def dlrm(self) -> Table:
        """Train a small DLRM through each route that ends on the GPU, and with no loading."""
        model = dlrm.Dlrm().cuda()
        batch_size = GPU_WORKLOADS["clicks"].batch_size
        epochs: dict[str, Contender] = {
            label: partial(route.epoch, self._long_clicks, batch_size, transforms=STACKS)
            for label, route in self._routes.items()
            if route.loop_copies or route.loader_arguments["device"] == "cuda"
        }
        ready_batches = list(epochs["torch alone"]())
        dlrm.train(model, ready_batches[:WARM_UP_STEPS])
        epochs["batches made beforehand"] = lambda: ready_batches
        return {"DLRM": {label: dlrm.train(model, epoch()) for label, epoch in epochs.items()}}

    def _read_to_gpu(self, name: str) -> TensorTable:
        return TensorTable.from_arrow(pq.read_table(self._files[name])).to("cuda")

    def _race(self, rows: int, contenders: dict[str, Contender]) -> Column:
        """Return the warm time and speed of contenders that each load `rows` rows."""
        return {
            label: {"seconds": seconds, "rows_per_second": rows / seconds}
            for label, seconds in warm_seconds(contenders, self._rounds).items()
        }


def _link_copies(files: list[Path], folder: Path) -> list[Path]:
    """Make `FILE_COPIES` hard links to each file, and return them."""
    folder.mkdir(exist_ok=True)
    links = []
    for copy in range(FILE_COPIES):
        for file in files:
            link = folder / f"{copy}-{file.name}"
            link.unlink(missing_ok=True)
            link.hardlink_to(file)
            links.append(link)
    return links


def _format_cell(figures: Measurement) -> str:
    if "waiting_share" in figures:
        return f"{figures['step_seconds'] * 1e3:.2f} ms, {figures['waiting_share']:.1%}"
    return f"{figures['rows_per_second'] / 1e6:.1f}M/s ({figures['seconds']:.3f} s)"


def main() -> None:
    parser = make_parser(__doc__, PARTS)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--json", type=Path, help="by default, gpu.json beside the files")
    options = parser.parse_args()
    json_path = options.json or options.data / "gpu.json"
    benchmark = Benchmark(options.data, options.rounds)
    load_all_kernels()

    results: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "cores": cores_for_rank()}
    for part in options.only:
        table = getattr(benchmark, part)()
        results[part] = table
        json_path.write_text(json.dumps(results, indent=1))
        cells = {}
        for heading, column in table.items():
            cells[heading] = {label: _format_cell(figures) for label, figures in column.items()}
        print_table(f"{results['gpu']}, {results['cores']} cores. {PARTS[part]}", cells)


if __name__ == "__main__":
    main()
