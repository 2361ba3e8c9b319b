"""Parquet files as a source.

`opening` reads the footers. Row groups are decoded by our own `decoder`, by Arrow in `row_group`,
or on a GPU in `cudf`. Three words are used throughout:

- A file's **tail** is its footer and the eight bytes after it: the footer's length, and "PAR1".
- A **layout** is a `FileSchema`. Files that store the same columns in the same way share one.
- A **slot** is the number of a leaf column among those of a layout that the dataset wants.
"""
