"""Every kernel, in the module that `compiled_kernels` returns. Importing it imports numba."""

from gpuloader._kernels.batches import copy_runs, pad, restart_offsets
from gpuloader._kernels.gather import (
    copy_slices,
    find_uniform_lengths,
    gather_arrays,
    measure_rows,
    measure_slices,
    offsets_to_spans,
)
from gpuloader._kernels.hashing import hash_text, mix_words
from gpuloader._kernels.lookup import find_text, find_words, insert_words, text_to_words
from gpuloader._kernels.order import locate, permute
from gpuloader._kernels.parquet.codecs import chain_zstd_frames, join_gzip_members, keep_pages
from gpuloader._kernels.parquet.columns import decode_columns
from gpuloader._kernels.parquet.entries import concat_entries, expand_text, measure_text, take_ids
from gpuloader._kernels.parquet.files import read_ranges, walk_footer
from gpuloader._kernels.parquet.lists import find_unequal_offsets
from gpuloader._kernels.parquet.page_table import (
    count_rows,
    count_rows_from_prefixes,
    locate_pages,
    parse_pages,
)
from gpuloader._kernels.parquet.pages import find_pages
from gpuloader._kernels.parquet.sizes import plan_reads, size_buffers
from gpuloader._kernels.transpose import gather_records, interleave

__all__ = [
    "chain_zstd_frames",
    "concat_entries",
    "copy_runs",
    "copy_slices",
    "count_rows",
    "count_rows_from_prefixes",
    "decode_columns",
    "expand_text",
    "find_pages",
    "find_text",
    "find_unequal_offsets",
    "find_uniform_lengths",
    "find_words",
    "gather_arrays",
    "gather_records",
    "hash_text",
    "insert_words",
    "interleave",
    "join_gzip_members",
    "keep_pages",
    "locate",
    "locate_pages",
    "measure_rows",
    "measure_slices",
    "measure_text",
    "mix_words",
    "offsets_to_spans",
    "pad",
    "parse_pages",
    "permute",
    "plan_reads",
    "read_ranges",
    "restart_offsets",
    "size_buffers",
    "take_ids",
    "text_to_words",
    "walk_footer",
]
