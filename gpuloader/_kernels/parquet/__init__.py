"""The Parquet decoder's kernels. The names are those of the format's specification.

https://parquet.apache.org/docs/file-format/

They trust no byte of a file, and do trust the records that Python fills in. Every buffer must have
`SLACK` bytes of room after it, which they may read, and may write if the buffer is an output. They
raise no errors: what is unusual or damaged gets a status, and Arrow then has the last word.
"""
