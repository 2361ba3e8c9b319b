"""The Parquet decoder's kernels. The names are those of the format's specification.

https://parquet.apache.org/docs/file-format/

    file         := "PAR1" row-group* footer footer-length "PAR1"         footer.py
    row-group    := column-chunk*
    column-chunk := dictionary-page? data-page*                           columns.py
    data-page    := header repetition-levels? definition-levels? values   pages.py, data_page.py

Python calls `plan_reads`, `read_ranges`, `find_pages`, `size_buffers` and `decode_columns`, in that
order. To begin anywhere in a chunk, it finds the pages with the kernels of `page_table.py` instead.

The kernels trust no byte of a file, and do trust the records that Python fills in. The caller must
ensure that every buffer has `SLACK_BYTES` bytes of room after it, which they may read, and may
write if the buffer is an output. They raise no errors: what is unusual or damaged gets a status,
and Arrow then reads the column or reports the error.

In these modules, `start`, `stop`, `address` and `out` are addresses in memory, and a `position` is
an offset in a file.
"""
