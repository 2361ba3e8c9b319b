"""Code of our own beside the Arrow call that could replace it.

python -m bench.by_hand [--rounds 3]
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bench.measure import parser_for, print_table, race
from bench.workloads import WORKLOADS
from gpuloader import Loader, TensorTable
from gpuloader._kernels import load_all_kernels
from gpuloader._kernels.parquet.codecs import keep_pages
from gpuloader._kernels.parquet.records import PAGE, SLACK_BYTES, SNAPPY
from gpuloader._transforms.counting import count_values_in
from gpuloader._transforms.index import Index, argsort_keys, count_text

PAGE_BYTES, BLOCK_ITEMS = 1 << 20, 1 << 20
Pair = tuple[str, Callable[[], Any], Callable[[], Any]]


def epoch(files: list[Path], decoder: str) -> None:
    with patch.dict(os.environ, GPULOADER_DECODER=decoder):
        deque(Loader(files, 1024, shuffle=True, device="cpu"), maxlen=0)


def snappy(values: np.ndarray) -> Pair:
    codec, data = pa.Codec("snappy"), values.view(np.uint8)
    starts = range(0, len(data) - PAGE_BYTES, PAGE_BYTES)
    pages = [codec.compress(data[at : at + PAGE_BYTES], asbytes=True) for at in starts]
    padded = [(pa.py_buffer(page + bytes(SLACK_BYTES)), len(page)) for page in pages]
    out = pa.allocate_buffer(PAGE_BYTES + SLACK_BYTES)

    def ours() -> None:
        described = np.zeros(len(padded), PAGE)
        described["levels"] = described["body"] = [page.address for page, _ in padded]
        described["compressed_size"] = [size for _, size in padded]
        described["codec"], described["uncompressed_size"] = SNAPPY, PAGE_BYTES
        keep_pages(described, np.full(len(padded), out.address))
        if not described["is_kept"].all():
            raise RuntimeError("a page was not decompressed")

    return (
        "snappy ÷ `Codec`",
        ours,
        lambda: [codec.decompress(page, PAGE_BYTES).size for page in pages],
    )


def pairs(data: Path) -> Iterator[Pair]:
    for name in ("clicks", "sessions"):
        load = partial(epoch, WORKLOADS[name].files(data))
        decoders = partial(load, "auto"), partial(load, "arrow")
        yield f"an epoch of `{name}` ÷ with Arrow's decoder", *decoders
    numbers = WORKLOADS["sessions"].table(200_000)["items"].chunk(0).values
    text = numbers.cast(pa.large_string())
    yield snappy(numbers.to_numpy())
    table = TensorTable({"x": numbers.to_numpy()})
    yield (
        "counting ÷ `value_counts`, ids",
        lambda: count_values_in(iter([table])),
        numbers.value_counts,
    )
    yield "counting ÷ `value_counts`, text", partial(count_text, text, None), text.value_counts
    for kind, values in {"ids": numbers, "text": text}.items():
        keys, block = values.unique(), values[:BLOCK_ITEMS]
        ours = partial(Index(keys, "").find, block if kind == "text" else block.to_numpy(), 0, -1)
        yield f"looking a block up ÷ `index_in`, {kind}", ours, partial(pc.index_in, block, keys)
    sorts = partial(argsort_keys, keys), partial(pc.sort_indices, keys)
    yield "sorting text ÷ `sort_indices`", *sorts


def main() -> None:
    parser = parser_for(__doc__, ())
    parser.add_argument("--rounds", type=int, default=3)
    options, rows = parser.parse_args(), {}
    load_all_kernels()
    for name, ours, theirs in pairs(options.data):
        contenders = {"ours": lambda call=ours: [call()], "theirs": lambda call=theirs: [call()]}
        seconds = race(contenders, options.rounds)
        rows[name] = f"{seconds['theirs'].warm / seconds['ours'].warm:.2f}"
    print_table("Ratios are of speed", {"": rows})


if __name__ == "__main__":
    main()
