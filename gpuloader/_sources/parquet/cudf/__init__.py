"""Decoding Parquet on the GPU with cuDF. Only `columns` can be imported without cuDF.

This uses pylibcudf alone: importing `cudf` would swap CuPy's allocator for the whole process.
"""
