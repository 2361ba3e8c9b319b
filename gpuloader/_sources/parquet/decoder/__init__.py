"""Our own Parquet decoder, which takes many columns of many row groups to an arena in a few calls.

It reports no errors. Whatever is unusual or damaged is left to Arrow, which reads it or says what
is wrong. `_kernels/parquet/` has the loops, and the grammar of each part of the format.

    plan.py, leaves.py   describe the columns to the kernels, once
    chunks.py            decodes row groups from their start, with a cursor in each column chunk
    slices.py            decodes rows from anywhere in a row group, through a table of its pages
    base.py              has what those two share
    reading.py           reads pages, and decompresses them
    coded.py             turns dictionary entries and codes into text or ids
"""
