"""Transforms beside the Python that they replace.

python -m bench.transforms [--rounds 3]
"""

from __future__ import annotations

import multiprocessing
from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.nn.utils.rnn import pad_sequence

from bench.measure import Contender, parser_for, print_table, race
from bench.workloads import WORKLOADS
from gpuloader import Dataset
from gpuloader._cli.profile import peak_memory
from gpuloader._kernels import load_all_kernels
from gpuloader.torch import Loader
from gpuloader.transforms import Pad, Stack, Vocabulary

ROWS, BATCH, LENGTH = 200_000, 1024, 50
load = partial(Loader, device="cpu")


def pad_loop(lists: pa.ListArray) -> Iterator[torch.Tensor]:
    """The best case for it: the rows are views of one tensor, and none passes through a list."""
    values, offsets = torch.tensor(lists.values.to_numpy()), lists.offsets.to_pylist()
    for first in range(0, len(lists), BATCH):
        rows = range(first, min(first + BATCH, len(lists)))
        ends = ((offsets[row], offsets[row + 1]) for row in rows)
        yield pad_sequence([values[max(a, b - LENGTH) : b] for a, b in ends], batch_first=True)


def count(lists: pa.ListArray) -> list[dict[Any, int]]:
    counts = Counter(as_python(lists))
    return [{value: number for number, (value, _) in enumerate(counts.most_common(), 2)}]


def look_up(lists: pa.ListArray, ids: dict[Any, int]) -> list[np.ndarray]:
    return [np.array([ids.get(value, 1) for value in as_python(lists)])]


def as_python(lists: pa.ListArray) -> list[Any]:
    return lists.values.to_numpy(zero_copy_only=False).tolist()


def pairs(data: Path) -> Iterator[tuple[str, Contender, Contender]]:
    """A name, ours and theirs."""
    items = WORKLOADS["sessions"].table(ROWS)["items"].chunk(0)
    pad = Pad("x", max_length=LENGTH, keep="last")
    ours = partial(load, {"x": items}, BATCH, transforms=pad)
    yield "`Pad` ÷ `pad_sequence`", ours, partial(pad_loop, items)

    words = pa.ListArray.from_arrays(items.offsets, items.values.cast(pa.string()))
    for kind, lists in {"integers": items, "strings": words}.items():
        fit = partial(Vocabulary.fit, {"x": lists}, "x")
        yield f"fit ÷ `Counter`, {kind}", lambda fit=fit: [fit()], partial(count, lists)
        ours = partial(load, Dataset({"x": lists}).map(fit()), BATCH)
        yield f"lookup ÷ a dict, {kind}", ours, partial(look_up, lists, *count(lists))

    clicks = WORKLOADS["clicks"]
    plain = partial(load, clicks.files(data), clicks.batch_size, shuffle=True)
    names = pq.read_schema(clicks.files(data)[0]).names
    stacks = [Stack([n for n in names if n.startswith(kind)], kind) for kind in ("count", "id")]
    yield "`clicks` with `Stack` ÷ without", partial(plain, transforms=stacks), plain


def padding(files: list[Path], bucket_by: str | None) -> float:
    data = Dataset(files, columns="items")
    loader = load(
        data, BATCH, shuffle=True, bucket_by=bucket_by, transforms=Pad("items", mask=True)
    )
    cells = [(int(f["items__mask"].sum()), f["items__mask"].numel()) for f, _ in loader]
    return 1 - np.divide(*np.sum(cells, 0))


def fitting_mib(files: list[Path]) -> int:
    deque(load({"x": [1]}, 1, transforms=Vocabulary.fit({"x": [1]}, "x")), maxlen=0)
    load_all_kernels()
    before = psutil.Process().memory_info().rss
    Vocabulary.fit(files, "items")
    return (peak_memory() - before) >> 20


def main() -> None:
    parser = parser_for(__doc__, ())
    parser.add_argument("--rounds", type=int, default=3)
    options, rows = parser.parse_args(), {}
    for name, ours, theirs in pairs(options.data):
        seconds = race({"ours": ours, "theirs": theirs}, options.rounds)
        rows[name] = f"{seconds['theirs'].warm / seconds['ours'].warm:.2f}"
    files = WORKLOADS["sessions"].files(options.data)
    for name, column in {"shuffled": None, "bucketed": "items"}.items():
        rows[f"padding on `sessions`, {name}"] = f"{padding(files, column):.1%}"
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for times in (1, 10):
            rows[f"MiB to fit `items`, {times}x the rows"] = str(
                pool.apply(fitting_mib, [files * times])
            )
    print_table("Ratios are of speed", {"": rows})


if __name__ == "__main__":
    main()
