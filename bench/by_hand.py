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

from bench.measure import Comparison, make_parser, print_table
from bench.workloads import WORKLOADS
from gpuloader import Loader, TensorTable
from gpuloader._kernels import load_all_kernels
from gpuloader._kernels.parquet.codecs import keep_pages
from gpuloader._kernels.parquet.records import PAGE, SLACK_BYTES, SNAPPY
from gpuloader._transforms.counting import count_values_in
from gpuloader._transforms.index import Index, argsort_keys, count_text

SESSIONS = 200_000
PAGE_BYTES = 1 << 20
BLOCK_ITEMS = 1 << 20


def compare_calls(label: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> Comparison:
    """Return a comparison of two plain calls, whose results are not iterated over."""
    return Comparison(label, lambda: [ours()], lambda: [theirs()])


def load_epoch(files: list[Path], decoder: str) -> None:
    """Load one shuffled epoch with the given value of `GPULOADER_DECODER`."""
    with patch.dict(os.environ, GPULOADER_DECODER=decoder):
        deque(Loader(files, 1024, shuffle=True, device="cpu"), maxlen=0)


def snappy_comparison(values: np.ndarray) -> Comparison:
    """Compress the values' bytes into pages, and return the two ways to decompress them."""
    codec = pa.Codec("snappy")
    data = values.view(np.uint8)
    starts = range(0, len(data) - PAGE_BYTES, PAGE_BYTES)
    pages = [codec.compress(data[start : start + PAGE_BYTES], asbytes=True) for start in starts]
    # Our kernel needs some slack after both its input and its output.
    padded_pages = [(pa.py_buffer(page + bytes(SLACK_BYTES)), len(page)) for page in pages]
    output = pa.allocate_buffer(PAGE_BYTES + SLACK_BYTES)

    def ours() -> None:
        records = np.zeros(len(pages), PAGE)
        addresses = [buffer.address for buffer, _ in padded_pages]
        records["levels"] = addresses
        records["body"] = addresses
        records["compressed_size"] = [size for _, size in padded_pages]
        records["codec"] = SNAPPY
        records["uncompressed_size"] = PAGE_BYTES
        keep_pages(records, np.full(len(pages), output.address))
        if not records["is_kept"].all():
            raise RuntimeError("a page was not decompressed")

    def theirs() -> list[int]:
        return [codec.decompress(page, PAGE_BYTES).size for page in pages]

    return compare_calls("snappy ÷ `Codec`", ours, theirs)


def lookup_comparison(kind: str, values: pa.Array, keys: pa.Array) -> Comparison:
    """Return the two ways to find the first block of `values` among `keys`."""
    block = values[:BLOCK_ITEMS]
    our_block = block if kind == "text" else block.to_numpy()
    first_id = 0
    unknown_id = -1
    return compare_calls(
        f"looking a block up ÷ `index_in`, {kind}",
        ours=partial(Index(keys, "").find, our_block, first_id, unknown_id),
        theirs=partial(pc.index_in, block, keys),
    )


def comparisons(root: Path) -> Iterator[Comparison]:
    """Yield each comparison, making its data only when its turn comes."""
    for name in ("clicks", "sessions"):
        files = WORKLOADS[name].files(root)
        yield compare_calls(
            f"an epoch of `{name}` ÷ with Arrow's decoder",
            ours=partial(load_epoch, files, "auto"),
            theirs=partial(load_epoch, files, "arrow"),
        )

    ids = WORKLOADS["sessions"].table(SESSIONS)["items"].chunk(0).values
    text = ids.cast(pa.large_string())
    yield snappy_comparison(ids.to_numpy())

    table = TensorTable({"x": ids.to_numpy()})
    yield compare_calls(
        "counting ÷ `value_counts`, ids",
        ours=lambda: count_values_in(iter([table])),
        theirs=ids.value_counts,
    )
    yield compare_calls(
        "counting ÷ `value_counts`, text",
        ours=partial(count_text, text, None),
        theirs=text.value_counts,
    )

    yield lookup_comparison("ids", ids, ids.unique())
    text_keys = text.unique()
    yield lookup_comparison("text", text, text_keys)
    yield compare_calls(
        "sorting text ÷ `sort_indices`",
        ours=partial(argsort_keys, text_keys),
        theirs=partial(pc.sort_indices, text_keys),
    )


def main() -> None:
    parser = make_parser(__doc__, cases=())
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    load_all_kernels()
    column = {}
    for comparison in comparisons(options.data):
        column[comparison.label] = f"{comparison.speedup(options.rounds):.2f}"
    print_table("Ratios are of speed", {"": column})


if __name__ == "__main__":
    main()
