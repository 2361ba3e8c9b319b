"""The Parquet decoder's kernels."""
