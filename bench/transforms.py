"""Transforms beside the Python that they replace.

python -m bench.transforms [--rounds 3]
"""

from __future__ import annotations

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

from bench.measure import Comparison, fresh_process_pool, make_parser, print_table
from bench.workloads import WORKLOADS
from gpuloader import Dataset
from gpuloader._cli.profile import peak_memory
from gpuloader._kernels import load_all_kernels
from gpuloader.torch import Loader
from gpuloader.transforms import Pad, Stack, Vocabulary

SESSIONS = 200_000
BATCH_SIZE = 1024
MAX_LENGTH = 50
FIRST_ID = 2  # as in `Vocabulary`, where 0 is padding and 1 is an unknown value

make_loader = partial(Loader, device="cpu")


def pad_in_python(lists: pa.ListArray) -> Iterator[torch.Tensor]:
    """Yield batches of each list's last items, padded by `pad_sequence`.

    This is its best case: the rows are views of one tensor, and no value passes through a list.
    """
    values = torch.tensor(lists.values.to_numpy())
    offsets = lists.offsets.to_pylist()
    for first_row in range(0, len(lists), BATCH_SIZE):
        rows = range(first_row, min(first_row + BATCH_SIZE, len(lists)))
        bounds = ((offsets[row], offsets[row + 1]) for row in rows)
        yield pad_sequence(
            [values[max(start, stop - MAX_LENGTH) : stop] for start, stop in bounds],
            batch_first=True,
        )


def fit_in_python(lists: pa.ListArray) -> list[dict[Any, int]]:
    """Return a list of one dict, which numbers the values from the most common down."""
    counts = Counter(python_values(lists))
    return [{value: number for number, (value, _) in enumerate(counts.most_common(), FIRST_ID)}]


def look_up_in_python(lists: pa.ListArray, ids: dict[Any, int]) -> list[np.ndarray]:
    """Return a list of one array, which has each value's id, or 1 if it is unknown."""
    return [np.array([ids.get(value, 1) for value in python_values(lists)])]


def python_values(lists: pa.ListArray) -> list[Any]:
    """Return the items of all the lists as Python objects."""
    return lists.values.to_numpy(zero_copy_only=False).tolist()


def vocabulary_comparisons(kind: str, lists: pa.ListArray) -> Iterator[Comparison]:
    """Yield `Vocabulary` beside plain Python, for fitting and then for looking values up."""
    fit = partial(Vocabulary.fit, {"x": lists}, "x")
    yield Comparison(
        f"fit ÷ `Counter`, {kind}", ours=lambda: [fit()], theirs=partial(fit_in_python, lists)
    )
    dataset = Dataset({"x": lists}).map(fit())
    (ids,) = fit_in_python(lists)
    yield Comparison(
        f"lookup ÷ a dict, {kind}",
        ours=partial(make_loader, dataset, BATCH_SIZE),
        theirs=partial(look_up_in_python, lists, ids),
    )


def stack_comparison(root: Path) -> Comparison:
    """Return a shuffled epoch of `clicks` with its counts and ids stacked, beside a plain one."""
    clicks = WORKLOADS["clicks"]
    files = clicks.files(root)
    column_names = pq.read_schema(files[0]).names
    stacks = []
    for prefix in ("count", "id"):
        columns = [name for name in column_names if name.startswith(prefix)]
        stacks.append(Stack(columns, prefix))
    plain = partial(make_loader, files, clicks.batch_size, shuffle=True)
    return Comparison(
        "`clicks` with `Stack` ÷ without", ours=partial(plain, transforms=stacks), theirs=plain
    )


def comparisons(root: Path) -> Iterator[Comparison]:
    """Yield each comparison, making its data only when its turn comes."""
    items = WORKLOADS["sessions"].table(SESSIONS)["items"].chunk(0)
    pad = Pad("x", max_length=MAX_LENGTH, keep="last")
    yield Comparison(
        "`Pad` ÷ `pad_sequence`",
        ours=partial(make_loader, {"x": items}, BATCH_SIZE, transforms=pad),
        theirs=partial(pad_in_python, items),
    )
    words = pa.ListArray.from_arrays(items.offsets, items.values.cast(pa.string()))
    yield from vocabulary_comparisons("integers", items)
    yield from vocabulary_comparisons("strings", words)
    yield stack_comparison(root)


def padding_share(files: list[Path], bucket_by: str | None) -> float:
    """Return the share of the cells in a shuffled epoch's padded batches that are padding."""
    dataset = Dataset(files, columns="items")
    pad = Pad("items", mask=True)
    loader = make_loader(dataset, BATCH_SIZE, shuffle=True, bucket_by=bucket_by, transforms=pad)
    real_cells = 0
    all_cells = 0
    for features, _ in loader:
        mask = features["items__mask"]
        real_cells += int(mask.sum())
        all_cells += mask.numel()
    return 1 - real_cells / all_cells


def mib_to_fit(files: list[Path]) -> int:
    """Return the MiB that fitting a vocabulary of `items` adds to this process at its peak."""
    # A tiny fit and load come first, so that late imports are not counted.
    tiny_table = {"x": [1]}
    deque(make_loader(tiny_table, 1, transforms=Vocabulary.fit(tiny_table, "x")), maxlen=0)
    load_all_kernels()
    before = psutil.Process().memory_info().rss
    Vocabulary.fit(files, "items")
    return (peak_memory() - before) >> 20


def main() -> None:
    parser = make_parser(__doc__, cases=())
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    column = {}
    for comparison in comparisons(options.data):
        column[comparison.label] = f"{comparison.speedup(options.rounds):.2f}"

    files = WORKLOADS["sessions"].files(options.data)
    for order, bucket_by in [("shuffled", None), ("bucketed", "items")]:
        column[f"padding on `sessions`, {order}"] = f"{padding_share(files, bucket_by):.1%}"
    with fresh_process_pool() as pool:
        for copies in (1, 10):
            mebibytes = pool.apply(mib_to_fit, [files * copies])
            column[f"MiB to fit `items`, {copies}x the rows"] = str(mebibytes)
    print_table("Ratios are of speed", {"": column})


if __name__ == "__main__":
    main()
