"""Parquet: `opening` reads the footers, and `row_group` decodes."""
