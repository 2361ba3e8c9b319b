"""Our own decoder for the commonest Parquet columns: numbers, and lists of them.

It does in one call without the GIL what takes Arrow several passes. It reports no errors: whatever
is unusual or damaged is left to Arrow, which has the last word.

Its kernels trust no byte of a file. They may touch up to `SLACK` bytes past a buffer's contents.
"""

SLACK = 128
